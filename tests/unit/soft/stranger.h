/* A peer that speaks to a software device's socket by hand. */
#ifndef RP_TESTS_SOFT_STRANGER_H
#define RP_TESTS_SOFT_STRANGER_H

#include <poll.h>

#include "loopback.h"
#include "soft/peer.h"

struct stranger {
    struct rp__wire wire;
    struct rp__segment control;
};

static const rp_gid stranger_gid = {{0xfe, 0x80, 1}};

static inline void stranger_open(struct stranger *stranger, struct rp__link_socket *socket)
{
    rp__wire_init(&stranger->wire, socket, 0);
    must(rp__segment_create("stranger", mapped_control_size(rp__shm_link.memory),
                            &stranger->control));
}

static inline void stranger_dial(struct stranger *stranger, const rp_device *base)
{
    const struct soft_device *device = (const struct soft_device *)base;
    const struct rp__link_address address = soft_gid_address(device, &device->gid);
    struct rp__link_socket *socket = NULL;
    must(rp__shm_link.dial(&address, &socket));
    must(rp__shm_link.finish_dial(socket));
    stranger_open(stranger, socket);
}

static inline void stranger_greet(struct stranger *stranger, uint32_t version)
{
    const struct soft_hello hello = {.magic = SOFT_MAGIC, .version = version, .gid = stranger_gid};
    const struct mapped_segment_message control = {
        .size = stranger->control.size, .id = 1, .has_fd = 1};
    rp__wire_send(&stranger->wire, SOFT_HELLO, &hello, sizeof hello, -1);
    rp__wire_send(&stranger->wire, MAPPED_SEGMENT, &control, sizeof control, stranger->control.fd);
}

/* Reads until the device hangs up, which it must, and then closes. */
static inline void stranger_await_hang_up(struct stranger *stranger)
{
    struct rp__link_socket *socket = stranger->wire.socket;
    struct pollfd readable = {.fd = socket->fd, .events = POLLIN};
    uint8_t bytes[1024];
    for (int got = 1; got != RP_ERR_DISCONNECTED;) {
        must(poll(&readable, 1, LOOPBACK_PATIENCE_MS) != 0
                 ? RP_OK
                 : rp_fail(RP_ERR_TIMEOUT, "the device did not hang up"));
        int fd = -1;
        got = rp__shm_link.recv(socket, bytes, sizeof bytes, &fd);
        if (fd >= 0)
            close(fd);
    }
    rp__wire_destroy(&stranger->wire);
    rp__shm_link.close(socket);
    rp__segment_destroy(&stranger->control);
}

#endif
