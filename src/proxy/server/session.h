/* One client of the daemon, and the messages sent to it.
 *
 * Each session has a thread that sleeps on the client's socket and serves its calls. Whatever
 * blocks there holds up that client alone. While work flows, the thread lends the session to a
 * worker, which polls it beside others and never blocks. Exactly one of the two owns a session at a
 * time, so its fields need no lock; other threads read only the atomic ones. */
#ifndef RP_PROXY_SERVER_SESSION_H
#define RP_PROXY_SERVER_SESSION_H

#include "base/api.h"
#include "base/handles.h"
#include "base/loop.h"
#include "core/counters.h"
#include "link/wire.h"
#include "proxy/protocol/ring.h"
#include "proxy/server/config.h"

/* Memory that the daemon and its client both map. */
struct shared_memory {
    struct rp__segment segment; /* with no mapping if the client made it */
    uint64_t token;
    bool shared;
    uint32_t regions;
};

struct rp__session {
    /* The data path. */
    struct rp__proxy_shared *shared;
    struct rp__ring_reader posts;
    struct rp__ring_writer completions;
    struct rp__list polled_cqs;
    uint32_t sleep_sequence;
    uint32_t wakeups_sent;
    uint32_t max_message;
    bool active; /* it has seen traffic since the worker last read the clock */
    uint64_t active_ns;
    uint64_t scanned_ns;
    _Atomic bool recalled;
    const struct rp__server_config *config;
    struct rp__handles tables[RP__PROXY_KIND_COUNT];
    struct rp__list refusing_qps;
    uint32_t solicited_cqs;

    /* Lending, guarded by the worker's mutex. */
    struct rp__server_worker *worker;
    struct rp__list worker_node;
    pthread_cond_t returned;
    bool lent;

    /* The thread. */
    pthread_t thread;
    struct rp__loop *loop;
    struct rp__watch socket_watch;
    struct rp__watch wake_watch;
    struct rp__watch death_watch;
    struct rp__watch event_watch;
    struct rp__timer timeout; /* runs until a device is open, and while a message is incomplete */
    struct rp__timer repoll;
    _Atomic bool stopping;

    /* The control connection. */
    struct rp__link_socket *socket;
    uint32_t revision; /* the client's RP__PROXY_REVISION */
    bool greeted;
    bool congested; /* messages wait for the client to read */
    bool ended;
    bool at_fault;
    struct rp__proxy_failure hangup; /* status 0: say nothing */
    int reply_fd;

    /* The device. */
    rp_device *device;
    uint64_t caps;
    rp_pd *own_pd;
    struct shared_memory rings;
    uint8_t scratch[256]; /* where a bad SGE points: more than a provider copies out of a CQE */

    /* For `rdmaproxy stat`. The server's mutex guards those that are not atomic. */
    struct rp__server *server;
    struct rp__list node;
    uint32_t id;
    char device_name[RP_NAME_MAX];
    uint64_t started_ns;
    _Atomic uint64_t object_count[RP__PROXY_KIND_COUNT];
    _Atomic uint64_t used[RP__PROXY_RESOURCE_COUNT];
    _Atomic uint64_t counters[RP__PROXY_COUNTER_COUNT];

    struct rp__wire wire;
};

/* Wakes the session's thread. Any thread may call it. */
void rp__session_wake(struct rp__session *session);
/* False once the session has ended, which it does here if the daemon is stopping. */
bool rp__session_alive(struct rp__session *session);
/* The client will be told `status` and this thread's error message. */
void rp__session_end(struct rp__session *session, rp_status status);
/* Ends the session because of something that the client did. */
void rp__session_drop(struct rp__session *session, const char *format, ...) RP__PRINTF(2, 3)
    __attribute__((cold));

void rp__session_send(struct rp__session *session, enum rp__proxy_message type, const void *body,
                      size_t length, int fd);
void rp__session_notify(struct rp__session *session, const struct rp__proxy_notice *notice);
/* Takes nothing more from the client or its device until the client has read what waits. */
void rp__session_wait_until_read(struct rp__session *session);

/* A PD for the daemon's own short-lived objects. */
rp_status rp__own_pd(struct rp__session *session, rp_pd **pd);
/* Fails unless the client could do this with the device in its own hands. */
rp_status rp__require_root(const struct rp__session *session, const char *what);

/* Copies an error message for a client, without anything that looks like an address. */
void rp__copy_message(char text[RP_TEXT_MAX], const char *message);
/* This thread's latest failure. */
struct rp__proxy_failure rp__failure_of(rp_status status);

#endif
