/* A server in this process, and a client of it that has one of everything. Its `shm` device meets
 * peers only in a private folder, so no input can reach another process. */
#ifndef RP_TESTS_PROXY_RIG_H
#define RP_TESTS_PROXY_RIG_H

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "link/wire.h"
#include "proxy/protocol/ring.h"
#include "proxy/server/server.h"

#define RIG_IOVA 0x10000U
#define RIG_PATIENCE_MS 60000

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static char rig_folder[] = "/tmp/rdmaproxy-fuzz.XXXXXX";
static char rig_path[sizeof rig_folder + sizeof "/socket"];
static struct rp__server *rig_server;

struct rig {
    struct rp__link_socket *socket;
    struct rp__link_mapping mapping;
    struct rp__proxy_shared *shared;
    struct rp__proxy_reply reply;
    struct rp__wire wire;
};

static inline void require(bool condition)
{
    if (!condition) {
        fprintf(stderr, "the server misbehaved; the last failure here was: %s\n", rp_last_error());
        abort();
    }
}

static inline void rig_stop_server(void)
{
    rp__server_stop(rig_server);
    rmdir(rig_folder);
}

static inline void rig_start_server(void)
{
    require(mkdtemp(rig_folder) != NULL);
    snprintf(rig_path, sizeof rig_path, "%s/socket", rig_folder);
    const char *const settings[][2] = {{"proxy", rig_path},
                                       {"shm_dir", rig_folder},
                                       {"serve_devices", "shm"},
                                       {"client_memory", "16MiB"},
                                       {"worker_spin", "0"}};
    for (size_t i = 0; i < RP__COUNT(settings); i++)
        require(rp_setting_set(settings[i][0], settings[i][1]) == RP_OK);
    require(rp__server_start(&rig_server) == RP_OK);
    atexit(rig_stop_server);
}

/* The next message that answers the client, or 0 once the server has hung up. It must do either. */
static inline uint32_t rig_answer(struct rig *rig)
{
    for (;;) {
        struct rp__wire_message message;
        const bool unsent = rp__wire_flush(&rig->wire) == RP_ERR_AGAIN;
        const rp_status status = rp__wire_receive(&rig->wire, &message);
        struct pollfd socket = {rig->socket->fd, unsent ? POLLIN | POLLOUT : POLLIN, 0};
        if (status == RP_ERR_AGAIN) {
            require(poll(&socket, 1, RIG_PATIENCE_MS) != 0);
            continue;
        }
        require(status == RP_OK || status == RP_ERR_DISCONNECTED);
        if (status != RP_OK)
            return 0;
        if (message.type == RP__PROXY_REPLY) {
            require(message.length == sizeof rig->reply);
            memcpy(&rig->reply, message.body, sizeof rig->reply);
        }
        const int fd = rig->shared != NULL ? rp__wire_take_fd(&rig->wire) : -1;
        if (fd >= 0)
            close(fd);
        if (message.type != RP__PROXY_NOTICE && message.type != RP__PROXY_WAKEUP &&
            message.type != RP__PROXY_HANGUP)
            return message.type;
    }
}

static inline uint32_t rig_call(struct rig *rig, const struct rp__proxy_call *call)
{
    rp__wire_send(&rig->wire, RP__PROXY_CALL, call, sizeof *call, -1);
    return rig_answer(rig);
}

#define RIG_MAKE(rig, ...)                                                             \
    (require(rig_call(rig, &(struct rp__proxy_call){__VA_ARGS__}) == RP__PROXY_REPLY), \
     (rig)->reply.handle)

/* An RC QP is connected to itself. */
static inline void rig_make_qp(struct rig *rig, rp_qp_type type, uint32_t srq)
{
    const uint32_t qp = RIG_MAKE(rig, .op = RP__PROXY_QP_CREATE, .handle = 1,
                                 .qp = {.send_cq = 1,
                                        .recv_cq = 1,
                                        .srq = srq,
                                        .type = type,
                                        .send_depth = 16,
                                        .max_send_sge = 4,
                                        .max_recv_sge = 4});
    const rp_endpoint self = rig->reply.qp.info.local;
    for (uint32_t state = RP_QP_INIT; state <= RP_QP_RTS; state++)
        (void)RIG_MAKE(
            rig, .op = RP__PROXY_QP_MODIFY, .handle = qp,
            .change = {state, .has_peer = type == RP_QP_RC && state == RP_QP_RTR, .peer = self});
}

/* The first of each kind has handle 1. QP 0x1001 is UD and takes its receives from the SRQ. */
static inline void rig_enter(struct rig *rig)
{
    if (rig_server == NULL)
        rig_start_server();
    const struct rp__proxy_greeting greeting = {RP__PROXY_MAGIC, RP__PROXY_VERSION};
    rig->shared = NULL;
    require(rp__shm_link.dial(&(struct rp__link_address){.path = rig_path}, &rig->socket) ==
                RP_OK &&
            rp__shm_link.finish_dial(rig->socket) == RP_OK);
    rp__wire_init(&rig->wire, rig->socket, SIZE_MAX);
    rp__wire_send(&rig->wire, RP__PROXY_GREETING, &greeting, sizeof greeting, -1);
    require(rig_answer(rig) == RP__PROXY_GREETING);
    (void)RIG_MAKE(rig, .op = RP__PROXY_OPEN, .device = "shm");
    const struct rp__link_ticket ticket = {.fd = rp__wire_take_fd(&rig->wire)};
    require(rp__shm_link.memory->map(rig->socket, &ticket, sizeof *rig->shared, &rig->mapping) ==
            RP_OK);
    close(ticket.fd);
    rig->shared = (struct rp__proxy_shared *)(void *)rig->mapping.base;

    (void)RIG_MAKE(rig, .op = RP__PROXY_PD_CREATE);
    (void)RIG_MAKE(rig, .op = RP__PROXY_CQ_CREATE, .number = 16);
    (void)RIG_MAKE(rig, .op = RP__PROXY_SRQ_CREATE, .handle = 1, .number = 16);
    (void)RIG_MAKE(rig, .op = RP__PROXY_MEMORY_CREATE, .memory_size = RIG_IOVA);
    rig_make_qp(rig, RP_QP_RC, 0);
    rig_make_qp(rig, RP_QP_UD, 1);
    (void)RIG_MAKE(rig, .op = RP__PROXY_AH_CREATE, .handle = 1,
                   .ah.gid = rig->reply.qp.info.local.gid);
    (void)RIG_MAKE(rig, .op = RP__PROXY_MR_CREATE, .handle = 1,
                   .mr = {.length = RIG_IOVA, .iova = RIG_IOVA, .memory = 1, .access = 0xf});
}

/* Waits until the server has released everything, so that a fault is laid to this input. */
static inline void rig_leave(struct rig *rig)
{
    shutdown(rig->socket->fd, SHUT_WR);
    while (rig_answer(rig) != 0)
        continue;
    rp__shm_link.memory->unmap(&rig->mapping);
    rp__wire_destroy(&rig->wire);
    rp__shm_link.close(rig->socket);
}

struct record {
    uint8_t kind;
    size_t length;
    const uint8_t *bytes;
};

/* An input is records: a kind, a length and that many bytes. */
static inline bool next_record(const uint8_t **data, size_t *size, struct record *record)
{
    if (*size < 2)
        return false;
    *record = (struct record){(*data)[0], RP__MIN((*data)[1], *size - 2), *data + 2};
    *data += 2 + record->length;
    *size -= 2 + record->length;
    return true;
}

#endif
