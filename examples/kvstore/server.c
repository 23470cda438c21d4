/* One thread serves every client from one epoll loop, until SIGINT or SIGTERM. */
#include <endian.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "kvstore.h"

enum { CLIENTS_MAX = 256, QP_DEPTH = 4, BATCH = 32 };
enum source { REQUESTS, COMPLETIONS, EVENTS, SIGNALS, SOURCE_COUNT };

struct client {
    rp_qp *qp;   /* null while the place is free */
    uint64_t id; /* of its requests: the place, plus CLIENTS_MAX for each who has held it */
};

struct server {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_listener *listener;
    rp_mr *table;
    rp_mr *inboxes; /* a record for each client */
    struct client clients[CLIENTS_MAX];
};

static void drop(struct client *client)
{
    check(rp_qp_destroy(client->qp));
    client->qp = NULL;
}

static rp_status post_inbox(const struct server *server, const struct client *client)
{
    const size_t offset = (size_t)(client->id % CLIENTS_MAX) * sizeof(struct record);
    const rp_sge sge = rp_mr_sge(server->inboxes, offset, sizeof(struct record));
    const rp_recv_wr wr = {.id = client->id, .sges = &sge, .sge_count = 1};

    return rp_post_recv(client->qp, &wr, 1, NULL);
}

static struct client *new_client(struct server *server)
{
    for (struct client *client = server->clients; client < server->clients + CLIENTS_MAX;
         client++) {
        const rp_qp_attr attr = {.size = sizeof(attr),
                                 .send_cq = server->cq,
                                 .context = client,
                                 .send_depth = QP_DEPTH,
                                 .recv_depth = QP_DEPTH};

        if (client->qp != NULL)
            continue;
        client->id += CLIENTS_MAX;
        return rp_qp_create(server->pd, &attr, &client->qp) == RP_OK ? client : NULL;
    }
    return NULL;
}

static void answer_request(struct server *server, rp_request *request)
{
    const struct table_address table = {htole64(rp_mr_addr(server->table)),
                                        htole64(rp_mr_rkey(server->table))};
    const rp_conn_attr attr = {.size = sizeof(attr),
                               .flags = RP_CONN_NONBLOCK,
                               .private_data = &table,
                               .private_data_length = sizeof(table)};
    rp_conn_info info = {.size = sizeof(info)};
    struct client *client = NULL;

    check(rp_request_query(request, &info));
    if (memcmp(info.private_data, KVSTORE_GREETING, sizeof(KVSTORE_GREETING)) == 0)
        client = new_client(server);
    if (client == NULL) {
        rp_reject(request, NULL, 0);
        return;
    }
    check(post_inbox(server, client));
    if (rp_accept(request, client->qp, &attr) != RP_OK)
        drop(client);
}

static enum put_answer store(const struct server *server, const struct record *record)
{
    struct record *table = rp_mr_data(server->table);

    for (size_t attempt = 0; attempt < TABLE_SLOTS; attempt++) {
        struct record *slot = &table[record_slot(record, attempt)];

        if (record_is_free(slot) || memcmp(slot->key, record->key, KEY_MAX) == 0) {
            *slot = *record;
            return PUT_STORED;
        }
    }
    return PUT_TABLE_FULL;
}

/* Returns false if the client has failed or has broken the rules. */
static bool serve_put(const struct server *server, const struct client *client, const rp_wc *wc)
{
    const struct record *inboxes = rp_mr_data(server->inboxes);
    const struct record *record = &inboxes[client->id % CLIENTS_MAX];

    if (wc->length != sizeof(*record) || !record_is_whole(record))
        return false;

    const rp_send_wr answer = {.id = client->id,
                               .opcode = RP_OP_SEND_IMM,
                               .flags = RP_SEND_SIGNALED,
                               .imm = store(server, record)};

    return post_inbox(server, client) == RP_OK &&
           rp_post_send(client->qp, &answer, 1, NULL) == RP_OK;
}

static void take_completions(struct server *server)
{
    rp_wc wcs[BATCH];

    /* The wait that finds nothing arms the descriptor again. */
    for (int count; (count = check(rp_cq_wait(server->cq, wcs, BATCH, 0))) > 0;) {
        for (const rp_wc *wc = wcs; wc < wcs + count; wc++) {
            struct client *client = &server->clients[wc->id % CLIENTS_MAX];

            if (client->qp == NULL || client->id != wc->id)
                continue; /* completions can outlive their QP */
            if (wc->status != RP_WC_SUCCESS ||
                (wc->opcode == RP_WC_RECV && !serve_put(server, client, wc)))
                drop(client);
        }
    }
}

static void take_events(const struct server *server)
{
    for (rp_event event; rp_event_wait(rp_device_events(server->device), &event, 0) == RP_OK;) {
        if (event.type == RP_EVENT_CONNECT_FAILED || event.type == RP_EVENT_DISCONNECTED)
            drop(event.context);
        else if (event.fatal && event.qp == NULL)
            die(event.text);
    }
}

static void take_requests(struct server *server)
{
    for (rp_request *request; rp_listener_wait(server->listener, &request, 0) == RP_OK;)
        answer_request(server, request);
}

static void loop(struct server *server, int signal_fd)
{
    const int fds[SOURCE_COUNT] = {
        [REQUESTS] = check(rp_listener_fd(server->listener)),
        [COMPLETIONS] = check(rp_cq_fd(server->cq)),
        [EVENTS] = check(rp_event_queue_fd(rp_device_events(server->device))),
        [SIGNALS] = signal_fd,
    };
    const int epoll_fd = epoll_create1(EPOLL_CLOEXEC);

    for (enum source source = 0; source < SOURCE_COUNT; source++) {
        struct epoll_event interest = {.events = EPOLLIN, .data.u32 = source};

        if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fds[source], &interest) != 0)
            die(strerror(errno));
    }
    take_completions(server); /* arms the CQ for the first time */
    for (;;) {
        struct epoll_event ready;

        if (epoll_wait(epoll_fd, &ready, 1, -1) != 1)
            continue;
        if (ready.data.u32 == REQUESTS)
            take_requests(server);
        else if (ready.data.u32 == COMPLETIONS)
            take_completions(server);
        else if (ready.data.u32 == EVENTS)
            take_events(server);
        else
            break;
    }
    close(epoll_fd);
}

void run_server(const char *address)
{
    struct server server = {0};
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    for (uint64_t i = 0; i < CLIENTS_MAX; i++)
        server.clients[i].id = i;

    check(rp_device_open(NULL, NULL, &server.device));
    check(rp_pd_create(server.device, &server.pd));
    check(rp_cq_create(server.device, NULL, &server.cq));
    check(rp_mr_alloc(server.pd, TABLE_SLOTS * sizeof(struct record), RP_ACCESS_REMOTE_READ,
                      &server.table));
    check(rp_mr_alloc(server.pd, CLIENTS_MAX * sizeof(struct record), RP_ACCESS_LOCAL_WRITE,
                      &server.inboxes));
    check(rp_listen(server.device, address, NULL, &server.listener));
    printf("listening on %s\n", rp_listener_address(server.listener));

    loop(&server, signalfd(-1, &signals, SFD_CLOEXEC));

    check(rp_listener_destroy(server.listener));
    for (int i = 0; i < CLIENTS_MAX; i++)
        drop(&server.clients[i]);
    check(rp_mr_destroy(server.inboxes));
    check(rp_mr_destroy(server.table));
    check(rp_cq_destroy(server.cq));
    check(rp_pd_destroy(server.pd));
    check(rp_device_close(server.device));
}
