/* What the public handles are. Core allocates each one zeroed and cache-aligned, at the size that
 * the backend asks for, and a backend's own type has the handle as its first member. Fields are
 * fixed after creation, or guarded by the device's mutex, unless they are atomic. Backends do not
 * use those under `core`. */
#ifndef RP_CORE_OBJECT_H
#define RP_CORE_OBJECT_H

#include <pthread.h>
#include <stdatomic.h>

#include <rdmaproxy/rdmaproxy.h>

#include "base/list.h"
#include "base/loop.h"
#include "base/sleep.h"
#include "base/spin.h"
#include "base/stat.h"
#include "base/wait.h"
#include "core/counters.h"

enum rp__kind {
    RP__KIND_PD,
    RP__KIND_MR,
    RP__KIND_CQ,
    RP__KIND_QP,
    RP__KIND_SRQ,
    RP__KIND_AH,
    RP__KIND_LISTENER,
    RP__KIND_REQUEST,
    RP__KIND_MW,
    RP__KIND_COUNT,
};

/* An object's or a device's undelivered events; guarded by the dispatcher's mutex. */
struct rp__event_source {
    struct rp__list pending;
    bool held; /* the source is being destroyed, so its events stay undelivered */
};

struct rp__object {
    rp_device *device;
    struct rp__list node; /* in device->objects[kind] */
    enum rp__kind kind;
    uint32_t id;    /* unique on the device and never 0, for error messages and PD checks */
    uint32_t users; /* objects that must be destroyed first */
    rp_event_queue *events;
    void *context;
    struct rp__event_source source;
};

struct rp_device {
    const struct rp__backend *backend;
    const struct rp__device_ops *ops;
    pthread_mutex_t mutex; /* held by every control call and by the loop's callbacks */
    struct rp__loop *loop;
    rp_device_info info;
    _Atomic bool lost;
    rp_event_queue *events;
    void *context;
    struct rp__list objects[RP__KIND_COUNT];
    uint32_t object_count[RP__KIND_COUNT];
    struct rp__device_counters counters;
    /* Set by `open` if a driver may accept memory that the CPU cannot read. */
    bool driver_judges_memory;
    /* Peers map imported memory, so they reach it faster than registered memory. */
    bool peers_map_imports;
    struct {
        struct rp__list node; /* among this process's open devices */
        uint32_t fork_generation;
        uint64_t last_id;
        bool owns_events;
        struct rp__event_source source;
        struct rp__list watchers;
        pthread_cond_t qp_idle;   /* a QP's `busy` has been cleared */
        struct rp__flag alarm;    /* wakes threads asleep on a CQ's descriptor */
        uint32_t failed_sleepers; /* threads on failed CQs, for which `alarm` stays raised */
        char loss_message[RP_TEXT_MAX];
        pthread_mutex_t failure_mutex; /* see core/failure.h */
        struct rp__latest_failures *latest_failures;
        struct rp__stat_source stat_source;
        struct rp__list *snapshot_cursor; /* the next object that core/snapshot.c will describe */
    } core;
};

struct rp_pd {
    struct rp__object object;
};

enum rp__mr_origin { RP__MR_ALLOCATED, RP__MR_REGISTERED, RP__MR_IMPORTED, RP__MR_DMABUF };

struct rp_mr {
    struct rp__object object;
    rp_pd *pd;
    enum rp__mr_origin origin;
    uint32_t access;
    uint8_t *data;
    uint64_t addr;
    size_t length;
    uint32_t lkey;
    uint32_t rkey;
    uint64_t file_offset; /* of the first byte, in an imported file or a dma-buf */
    bool in_place;        /* imported, but `data` is the caller's own mapping of the file */
    bool cpu_unreadable;  /* only the device can reach the memory */
    struct {
        int fd;        /* the caller's, while the region is being made */
        void *mapping; /* of an imported file */
        size_t mapped_length;
        struct rp__page_claim *claim; /* on the caller's pages; see core/remap.h */
    } core;
};

struct rp_mw {
    struct rp__object object;
    rp_pd *pd;
    rp_mw_type type;
    _Atomic uint32_t rkey;
};

struct rp_cq {
    /* `wcs` is not null and `max` is positive. */
    int (*poll)(rp_cq *cq, rp_wc *wcs, int max);
    struct rp__object object;
    uint32_t flags;
    uint32_t vector;
    _Atomic uint32_t depth;
    struct {
        uint64_t spin_ns;
        struct rp__spin_history spins;
        _Atomic int fd;            /* -1 until something needs it */
        _Atomic bool fd_shared;    /* an event loop may be watching it */
        _Atomic bool sleeps_on_fd; /* waiters use `fd` and not `cq_sleep`; never cleared */
        /* One thread at a time arms and sleeps; `turn_mutex` guards the flags. */
        bool turn_taken;
        bool alarmed; /* the device's alarm is raised for the thread whose turn it is */
        pthread_mutex_t turn_mutex;
        struct rp__cond turn_free;
        rp_cq_group *group;
        struct rp__list notice; /* linked while the group must report it; the group guards it */
    } core;
};

struct rp_srq {
    /* `wrs` and `posted` are not null; `*posted` is always written. */
    rp_status (*post_recv)(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
    struct rp__object object;
    rp_pd *pd;
    uint32_t depth;
    uint32_t max_sge;
};

struct rp_ah {
    struct rp__object object;
    rp_pd *pd;
    rp_ah_attr attr;
};

struct rp_qp {
    /* `wrs` is not null. `posted` may be; otherwise it is always written. See core/post.h. */
    rp_status (*post_send)(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted);
    rp_status (*post_recv)(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
    /* One bit per opcode that can be posted now, so that one test covers state, type and device. */
    _Atomic uint32_t send_opcodes;
    _Atomic bool takes_receives;
    _Atomic rp_qp_state state; /* set with rp__qp_set_state() */
    uint32_t max_message_size;
    uint32_t max_read_sge;
    rp_qp_attr attr; /* with defaults filled in, then as granted */
    struct rp__qp_counters counters;
    struct rp__object object;
    rp_pd *pd;
    rp_endpoint local;
    rp_endpoint peer;
    rp_conn_info conn;   /* the backend fills in the two addresses, core the rest */
    uint32_t for_qp;     /* if not 0, the QP that this one stands in for when it connects */
    bool cause_is_whole; /* see rp__conn_failed(), which clears it */
    struct {
        uint32_t number; /* from `local`, which a refresh may rewrite while another thread reads */
        bool busy;       /* a control call has it, and may have released the device's mutex */
        _Atomic uint32_t raised_once; /* one bit for each event type */
        struct rp__list groups;       /* multicast */
        struct rp__timer conn_timer;
        struct rp__conn_waiter *conn_waiter; /* the blocked caller; null if it wants an event */
        int32_t conn_timeout_ms;
        bool accepting;
        bool failed_by_caller;            /* a modify or a drain began the error state */
        struct rp__qp_failures *failures; /* see core/failure.h */
    } core;
};

struct rp_listener {
    struct rp__object object;
    uint32_t backlog;
    uint16_t port;
    char address[RP_ADDRESS_MAX];
    struct {
        const struct rp__address *asked; /* while the listener is being made */
        struct rp__list requests;
        uint32_t request_count;
        struct rp__flag ready;
        struct rp__cond changed;
    } core;
};

struct rp_request {
    struct rp__object object;
    rp_conn_info conn;
    struct {
        struct rp__list node; /* in its listener's queue, until it is taken */
    } core;
};

#endif
