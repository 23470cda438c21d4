/* What the server's parts share.
 *
 * Each client has a session, and each session a thread that sleeps on the client's socket and
 * serves its calls. Whatever blocks there holds up that client alone. While work flows, the thread
 * lends the session to a worker, which polls it beside others and never blocks. Exactly one of the
 * two owns a session at a time, so its fields need no lock; others read only the atomic ones. */
#ifndef RP_PROXY_SERVER_SESSION_H
#define RP_PROXY_SERVER_SESSION_H

#include "base/handles.h"
#include "base/loop.h"
#include "base/wait.h"
#include "core/counters.h"
#include "link/wire.h"
#include "proxy/protocol/ring.h"
#include "proxy/server/config.h"

struct rp__cost {
    uint64_t of[RP__PROXY_RESOURCE_COUNT];
};

struct rp__held;

struct rp__held_cq {
    rp_cq *real;
    struct rp__list hot_node; /* linked while it is polled; otherwise it is armed */
    int fd;
    bool stirred; /* it has seen traffic since the last sweep */
    bool broken;
    bool solicited; /* armed for solicited completions, and so not for others */
    bool armed_any; /* an arming for any completion may be pending */
    uint32_t futex_alarm;
    uint32_t client_depth;
    uint64_t send_slots; /* of its QPs: a client may signal more requests than it shows */
};

/* A request that the real QP would not take. */
struct rp__refusal {
    uint32_t tag;
    rp_wc_status status;
    bool is_send;
};

struct rp__held_qp {
    rp_qp *real;
    struct rp__held *send_cq;
    struct rp__held *recv_cq;
    bool datagram;
    bool connected_by_endpoint;
    uint32_t send_depth;
    uint32_t recv_depth;
    struct rp__list groups;
    /* Refused requests that have yet to be completed, oldest first; null if there are none. */
    struct rp__refusal *refusals;
    uint32_t refusal_count;
    bool failed_by_refusal;
    struct rp__list refusing_node;
};

/* The client's lkey for a region is its handle. */
struct rp__held_mr {
    rp_mr *real;
    struct rp__held *memory;
    uint64_t length;
    uint64_t iova;        /* of its first byte, in the client */
    uint64_t remote_addr; /* as peers know it; SGEs may use either */
    uint64_t real_addr;
    uint32_t real_lkey;
};

struct rp__held_memory {
    struct rp__segment segment; /* with no mapping if the client made it */
    uint64_t token;
    bool shared;
    uint32_t regions;
};

/* One object of a client. */
struct rp__held {
    enum rp__proxy_kind kind;
    uint32_t handle;
    uint32_t serial;
    struct rp__cost cost;
    union {
        rp_pd *pd;
        rp_srq *srq;
        rp_ah *ah;
        rp_listener *listener;
        rp_request *request;
        struct rp__held_cq cq;
        struct rp__held_qp qp;
        struct rp__held_memory memory;
        struct rp__held_mr mr;
    };
};

struct rp__worker {
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t work;
    struct rp__list arrivals;
    _Atomic bool has_arrivals;
    bool stopping;
    uint32_t index;
    uint32_t sessions; /* guarded by the server's mutex */
};

struct rp__door {
    struct rp__watch watch;
    struct rp__timer pause;
    struct rp__link_socket *socket;
    struct rp__server *server;
};

struct rp__server {
    struct rp__server_config config;
    pthread_mutex_t mutex;
    pthread_cond_t emptied;
    struct rp__loop *loop;
    struct rp__door unix_door;
    struct rp__door scif_door;
    uint32_t own_node;
    int locks[2];
    struct rp__worker *workers;
    uint32_t worker_count;
    struct rp__list sessions; /* by rising id */
    struct rp__list finished; /* their threads wait to be joined */
    struct rp__flag reap;
    struct rp__watch reaper;
    uint32_t session_count;
    uint32_t last_id;
    uint64_t started_ns;
    uint64_t served;
    uint64_t refused;
    uint64_t dropped;
    _Atomic uint64_t descriptors;
    _Atomic bool stopping;
    char description[RP_SETTING_VALUE_MAX + 64];
};

/* What wakes a session's thread. */
enum rp__source {
    RP__SOURCE_SOCKET,
    RP__SOURCE_WAKE,
    RP__SOURCE_DEATH,
    RP__SOURCE_EVENTS,
    RP__SOURCE_CQ,
    RP__SOURCE_LISTENER,
};

struct rp__session {
    /* The data path. */
    struct rp__proxy_shared *shared;
    struct rp__ring_reader posts;
    struct rp__ring_writer completions;
    struct rp__list hot_cqs;
    uint32_t sleep_sequence;
    uint32_t nudges;
    uint32_t max_message;
    bool stirred; /* it has seen traffic since the worker last read the clock */
    uint64_t stirred_ns;
    uint64_t swept_ns;
    _Atomic bool recalled;
    struct rp__handles tables[RP__PROXY_KIND_COUNT];

    /* Lending, guarded by the worker's mutex. */
    struct rp__worker *worker;
    struct rp__list worker_node;
    pthread_cond_t returned;
    bool lent;

    struct rp__server *server;
    struct rp__link_socket *socket;
    pthread_t thread;
    int epoll_fd;
    int wake_fd;
    int death_fd;
    bool greeted;
    bool congested; /* messages wait for the client to read */
    bool ended;
    bool at_fault;
    struct rp__proxy_failure dismissal; /* status 0: say nothing */
    uint64_t unfinished_since_ns;
    uint32_t solicited_cqs;
    int reply_fd;
    rp_device *device;
    uint64_t caps;
    uint32_t revision; /* the client's RP__PROXY_REVISION */
    rp_pd *own_pd;
    struct rp__list refusing_qps;
    uint8_t scratch[256]; /* where a bad SGE points: more than a provider copies out of a CQE */
    struct rp__held_memory rings;

    /* For `rdmaproxy stat`. The first three are guarded by the server's mutex. */
    struct rp__list node;
    uint32_t id;
    char device_name[RP_NAME_MAX];
    uint64_t started_ns;
    _Atomic uint64_t object_count[RP__PROXY_KIND_COUNT];
    _Atomic uint64_t used[RP__PROXY_RESOURCE_COUNT];
    _Atomic uint64_t counters[RP__PROXY_COUNTER_COUNT];

    struct rp__wire wire;
};

/* Serves one call. `object` is what its handle names, for the calls that have one. */
typedef rp_status rp__handler(struct rp__session *session, struct rp__held *object,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply);

/* server.c */
rp__handler rp__serve_stat;
/* Names the session's device and gives it a worker. */
void rp__server_enrol(struct rp__session *session, const char *device_name);
/* The last thing that a session's thread does. */
void rp__server_retire(struct rp__session *session);

/* hangup.c */
/* Ends the stream and drops what is unread, after which closing cannot block. This may. */
void rp__socket_empty(struct rp__link_socket *socket);
/* Closes a socket without blocking, so long as rp__socket_can_discard(). */
void rp__socket_discard(struct rp__link_socket *socket);
bool rp__socket_can_discard(void);

/* lockfile.c */
rp_status rp__lock_file_take(const char *path, int *fd);
void rp__lock_file_release(const char *path, int fd);

/* session.c */
/* On success the session owns the socket. */
rp_status rp__session_start(struct rp__server *server, struct rp__link_socket *socket,
                            struct rp__session **started);
/* Joins its thread and frees it. */
void rp__session_free(struct rp__session *session);
/* From any thread. */
void rp__session_wake(struct rp__session *session);
rp_status rp__session_watch(struct rp__session *session, int fd, enum rp__source source,
                            uint32_t handle);
void rp__session_unwatch(struct rp__session *session, int fd);
void rp__session_send(struct rp__session *session, enum rp__proxy_message type, const void *body,
                      size_t length, int fd);
/* Takes nothing more from the client or its device until the client has read what waits. */
void rp__session_wait_until_read(struct rp__session *session);
/* The client will be told `status` and this thread's error message. */
void rp__session_end(struct rp__session *session, rp_status status);
/* Ends the session because of something that the client did. */
void rp__session_drop(struct rp__session *session, const char *format, ...) RP__PRINTF(2, 3)
    __attribute__((cold));
/* Copies a error message for a client, without anything that looks like an address. */
void rp__copy_sentence(char text[RP_TEXT_MAX], const char *error message);
/* This thread's latest failure. */
struct rp__proxy_failure rp__failure_of(rp_status status);

/* calls.c */
void rp__serve_call(struct rp__session *session, const struct rp__proxy_call *call);
/* A PD for the daemon's own short-lived objects. */
rp_status rp__own_pd(struct rp__session *session, rp_pd **pd);
/* Fails unless the client could do this with the device in its own hands. */
rp_status rp__require_root(const struct rp__session *session, const char *what);

/* held.c */
/* Reserves what an idle session takes, out of what all clients may have. */
rp_status rp__charge_session(struct rp__server *server);
void rp__refund_session(struct rp__server *server);
/* Changes what an object costs. Lowering it never fails. */
rp_status rp__recharge(struct rp__session *session, struct rp__held *object,
                       enum rp__proxy_resource resource, uint64_t amount);
/* Makes an empty object, if the quotas allow. */
rp_status rp__hold(struct rp__session *session, enum rp__proxy_kind kind, uint64_t bytes,
                   struct rp__held **held);
/* Ends a creation: names the object in the reply, or releases what there is of it. */
rp_status rp__conclude(struct rp__session *session, struct rp__held *object, rp_status status,
                       struct rp__proxy_reply *reply);
/* Null, with the error message set, if the client has no such object. */
struct rp__held *rp__find(struct rp__session *session, enum rp__proxy_kind kind, uint32_t handle);
rp_status rp__release(struct rp__session *session, struct rp__held *object);
/* False if the daemon stops before a peer lets go of a region. */
bool rp__release_all(struct rp__session *session);

/* memory.c */
rp__handler rp__serve_pd_create, rp__serve_memory_create, rp__serve_memory_adopt,
    rp__serve_mr_create;
/* Creates memory and puts its ticket in the reply. */
rp_status rp__memory_share(struct rp__session *session, struct rp__held_memory *memory, size_t size,
                           struct rp__proxy_reply *reply);
void rp__memory_free(struct rp__session *session, struct rp__held_memory *memory);

/* queues.c */
rp__handler rp__serve_cq_create, rp__serve_cq_resize, rp__serve_cq_solicit, rp__serve_cq_collect,
    rp__serve_qp_create, rp__serve_qp_modify, rp__serve_qp_query, rp__serve_qp_drain,
    rp__serve_srq_create, rp__serve_srq_arm, rp__serve_srq_query;
/* Forwards what a CQ holds, or every CQ for handle 0; false if the ring filled first. */
bool rp__collect(struct rp__session *session, uint32_t handle);
/* Its descriptor became readable. */
void rp__cq_fired(struct rp__session *session, struct rp__held *object);
void rp__cq_unsolicit(struct rp__session *session, struct rp__held *object);
rp_status rp__cq_release(struct rp__session *session, struct rp__held *object);
rp_status rp__qp_release(struct rp__session *session, struct rp__held *object);
/* Also forwards the completions that led to the state it reports. */
rp_status rp__qp_view(struct rp__session *session, struct rp__held *object,
                      struct rp__proxy_qp_view *view);

/* datagrams.c */
rp__handler rp__serve_ah_create, rp__serve_ah_reply, rp__serve_multicast_attach,
    rp__serve_multicast_detach;
void rp__leave_groups(struct rp__held *qp);

/* connections.c */
rp__handler rp__serve_listen, rp__serve_connect, rp__serve_accept, rp__serve_reject,
    rp__serve_disconnect;
void rp__forward_requests(struct rp__session *session, struct rp__held *listener);

/* events.c */
void rp__notice_init(struct rp__proxy_notice *notice, enum rp__proxy_topic topic,
                     const struct rp__held *object);
void rp__forward_events(struct rp__session *session);
void rp__forward_all_events(struct rp__session *session);

/* pump.c */
/* One bounded pass over the posts and the hot CQs. */
void rp__pump(struct rp__session *session);
/* Hands the device everything that was posted before a call. */
void rp__pump_all_posts(struct rp__session *session);
/* Fails the QPs that refused requests, and completes those. It may leave some for the next call. */
void rp__complete_refusals(struct rp__session *session);
void rp__forget_refusals(struct rp__held_qp *qp);
/* Forwards all that a CQ holds; false if the ring filled first. */
bool rp__pump_all_completions(struct rp__session *session, struct rp__held *cq);
void rp__pump_heat(struct rp__session *session, struct rp__held *object);
/* Stops polling the CQs that saw nothing since the last sweep. */
void rp__pump_sweep(struct rp__session *session);
/* Arranges to be woken for whatever comes next; false if something came already. */
bool rp__pump_rest(struct rp__session *session);
void rp__pump_rouse(struct rp__session *session);

/* worker.c */
rp_status rp__worker_start(struct rp__worker *worker, uint32_t index, const cpu_set_t *cpus);
void rp__worker_stop(struct rp__worker *worker);
void rp__worker_lend(struct rp__session *session);
/* Makes the calling thread the session's owner; true if a worker had it. */
bool rp__worker_recall(struct rp__session *session);

#endif
