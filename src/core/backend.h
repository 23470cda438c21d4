/* The contract between core and a backend. docs/writing-a-backend.md is the guide to it.
 *
 * Core has checked arguments, limits, capabilities, states and lifetimes before it calls an
 * operation. A failing operation sets the error message and leaves nothing behind.
 *
 * Locking. Core calls an operation with the device's mutex held and thread cancellation off, unless
 * it is marked "unlocked". Nothing may sleep, wait for a peer or do work of unbounded size under
 * that mutex, so an operation brackets such work with rp__device_unlock() and rp__device_relock().
 * Those marked "atomic" must not, because core also calls them from the loop's callbacks and while
 * it walks its lists. While an operation has the mutex released:
 * - Its object stays valid. One that is being created or destroyed is not in `device->objects`.
 * - No other operation starts on the same QP, except atomic and unlocked ones. So the QP may have
 *   failed, or its connection attempt ended, by the time that the mutex is taken again.
 *
 * The data path takes no lock in core: a backend makes its own post, poll and arm thread-safe, and
 * calls nothing in them that is a cancellation point. Locks nest as device mutex, backend locks,
 * event queue.
 *
 * Queues. A backend owes the following, all of which src/queue provides for software queues:
 * - It checks each request with core/post.h, and keeps `qp->counters` (core/counters.h).
 * - It honours RP_QP_SIGNAL_ALL, and frees a request's slot only when its completion, or a later
 *   one, is polled.
 * - In the error state it takes posts and flushes them. A failed UD send moves the QP to SQE.
 * - After a QP is reset or destroyed, polling its old completions touches nothing of the QP.
 * - It says why a QP fails with core/failure.h. Without that, explanations tell only the status.
 * - When a CQ overruns, it raises RP_EVENT_CQ_ERR once, fails every poll with RP_ERR_OVERRUN, and
 *   calls rp__cq_fail_qps().
 * - When a QP on an SRQ has failed and will take no more receives, it reports
 *   RP_EVENT_QP_LAST_WQE_REACHED with rp__qp_raise_once(). */
#ifndef RP_CORE_BACKEND_H
#define RP_CORE_BACKEND_H

#include <sys/socket.h>

#include "base/address.h"
#include "config/settings.h"
#include "core/object.h"

/* What a device offers if it follows InfiniBand's rules for RC. */
#define RP__CAPS_FULL_RC                                                                      \
    ((uint64_t)(RP_CAP_RC | RP_CAP_CONNECT_ENDPOINT | RP_CAP_RNR_RETRY | RP_CAP_DENY_ACCESS | \
                RP_CAP_QP_RESET | RP_CAP_ARM_SOLICITED | RP_CAP_READ_TO_LOCAL))

#define RP__PSN_MASK 0xffffffU

struct rp__private_data {
    const uint8_t *bytes;
    uint32_t length;
};

/* A state change with every value resolved. Core stores them in the QP once it succeeds. */
struct rp__transition {
    rp_qp_state from;
    rp_qp_state to;
    uint32_t qkey;
    rp_qp_tuning tuning; /* the backend may round these to what it granted */
    rp_endpoint peer;
};

/* What is queued on a QP, for dumps. */
struct rp__qp_backlog {
    uint32_t sends;
    uint32_t receives;
    bool known;               /* false where only the adapter can tell */
    char detail[RP_TEXT_MAX]; /* anything else worth showing */
};

/* How an injected fault impairs a device with RP_CAP_FAULTS. */
struct rp__impairment {
    bool port_down;
    bool silent;      /* it neither sends nor answers, and nobody is told */
    bool screen_work; /* ask rp__fault_screen_work() about each send-queue request */
    uint64_t completion_delay_ns;
    uint64_t read_delay_ns;
};

/* The memory that a peer's write, read or atomic is about to reach. */
struct rp__access {
    rp_opcode opcode;
    uint32_t lkey; /* of the region, even if the peer named a window */
    uint8_t *data;
    uint32_t length;
    bool continues; /* an earlier part of the same request has been let through */
    bool suspect;   /* a system call has failed, perhaps because of this memory */
};

enum rp__screening {
    RP__ACCESS_REFUSED,
    RP__ACCESS_DIRECT,
    RP__ACCESS_BY_KERNEL, /* the memory may go at any moment, so only system calls may touch it */
};

/* Any entry may be null. The call that needs it then gives RP_ERR_UNSUPPORTED, unless it has a
 * default named here or returns nothing. Core withdraws a capability if any of its operations is
 * missing. */
struct rp__device_ops {
    size_t device_size;
    size_t object_size[RP__KIND_COUNT]; /* 0: the handle alone */

    /* The loop runs and `info.name` is set. Fills in the rest of `info`, where a `max_` field left
     * at 0 allows none. The daemon lends only devices with RP_CAP_MR_IMPORT. */
    rp_status (*open)(rp_device *device);
    /* No objects are left. Removes the backend's watches and timers. */
    void (*close)(rp_device *device);
    /* Unlocked. Waits until the device has carried out what atomic operations only started. It ends
     * rp_disconnect(), rp_reject() and rp_qp_modify(). */
    void (*sync)(rp_device *device);
    rp_status (*port_query)(rp_device *device, uint32_t port, rp_port_info *info);
    rp_status (*port_gid)(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                          rp_gid_type *type);
    rp_status (*port_pkey)(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey);

    rp_status (*pd_create)(rp_pd *pd); /* default: nothing to do */
    void (*pd_destroy)(rp_pd *pd);

    /* Each sets the keys. Alloc also sets `data` and `addr`. For the others, core has set them:
     * it maps an imported file itself, and unmaps it after mr_destroy. Without
     * RP_CAP_REMOTE_REGISTERED, mr_register refuses the remote rights that it cannot grant. */
    rp_status (*mr_alloc)(rp_mr *mr);
    rp_status (*mr_register)(rp_mr *mr);
    rp_status (*mr_import)(rp_mr *mr, int fd);
    rp_status (*mr_register_dmabuf)(rp_mr *mr, int fd); /* `data` is null */
    rp_status (*mr_destroy)(rp_mr *mr);                 /* default: nothing to do */

    rp_status (*mw_create)(rp_mw *mw); /* sets `rkey` */
    rp_status (*mw_destroy)(rp_mw *mw);
    /* Unlocked, and on the data path. `*key` is the new key, which it may change for type 1. */
    rp_status (*post_bind)(rp_qp *qp, const rp_bind_wr *wr, uint32_t *key);

    /* Sets `poll`, and may raise `depth`. */
    rp_status (*cq_create)(rp_cq *cq);
    void (*cq_destroy)(rp_cq *cq);
    rp_status (*cq_resize)(rp_cq *cq, uint32_t depth); /* stores the depth granted */
    /* Atomic. Called once, before the first cq_arm. Returns the descriptor, or a status. */
    int (*cq_open_fd)(rp_cq *cq);
    /* Unlocked. Quiets the descriptor, then arms. */
    rp_status (*cq_arm)(rp_cq *cq, rp_arm arm);
    /* Unlocked. Returns at once if the CQ holds a completion, else when one may have arrived, the
     * device is lost or the deadline passes. It sleeps in rp__sleep_on_futex(), where the thread
     * can be cancelled. One thread at a time is in it, while others may poll and arm. Default: core
     * arms the CQ and sleeps on the descriptor, as it also does for rp_interrupt_on(). */
    void (*cq_sleep)(rp_cq *cq, uint64_t deadline_ns);

    /* Makes a QP in RESET. Sets the post functions and `local`, and writes grants to `attr`. */
    rp_status (*qp_create)(rp_qp *qp);
    void (*qp_destroy)(rp_qp *qp);
    /* Atomic for the step to the error state. Calls rp__qp_set_state() itself, under whatever lock
     * orders it with the data path. */
    rp_status (*qp_modify)(rp_qp *qp, struct rp__transition *transition);
    /* Brings `state` and `local` up to date with the device. Default: they always are. */
    rp_status (*qp_refresh)(rp_qp *qp);
    /* The application is about to be given `local`, with which a peer may connect to the QP. */
    rp_status (*qp_open_endpoint)(rp_qp *qp);
    /* Unlocked. The QP is in the error state; waits as rp_qp_drain() promises. Core cuts a long
     * wait into calls of 100 ms, between which it can be interrupted, so a call must carry on from
     * where the last one timed out. Default: moving to the error state has flushed everything. */
    rp_status (*qp_drain)(rp_qp *qp, uint64_t deadline_ns);
    void (*qp_backlog)(rp_qp *qp, struct rp__qp_backlog *backlog); /* atomic */
    /* Unlocked, and on the data path. The send queue's slots that are not free. Default: 0. */
    uint32_t (*qp_sends_held)(rp_qp *qp);
    /* Atomic. Brings `counters.served_directly` up to date, where peers reach memory unseen. */
    void (*qp_count_served)(rp_qp *qp);

    /* Sets `post_recv`, and may raise `depth` and `max_sge`. */
    rp_status (*srq_create)(rp_srq *srq);
    void (*srq_destroy)(rp_srq *srq);
    rp_status (*srq_arm)(rp_srq *srq, uint32_t limit); /* atomic with RP_CAP_FAULTS */
    rp_status (*srq_limit)(rp_srq *srq, uint32_t *limit);

    rp_status (*ah_create)(rp_ah *ah); /* default: nothing to do */
    void (*ah_destroy)(rp_ah *ah);
    /* Fills in the way back to a datagram's sender; `attr->port` is set. */
    rp_status (*ah_reply_attr)(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                               rp_ah_attr *attr);
    /* Core tracks membership, so these see each pair of QP and group once. */
    rp_status (*multicast_attach)(rp_qp *qp, const rp_gid *group, uint16_t lid);
    void (*multicast_detach)(rp_qp *qp, const rp_gid *group, uint16_t lid);

    /* Unlocked; may block on a name. Default: rp__address_resolve_ip(). */
    rp_status (*resolve)(rp_device *device, struct rp__address *address);
    /* Sets `port` and `address`. Core rejects the requests that are left after `unlisten`. */
    rp_status (*listen)(rp_listener *listener, const struct rp__address *address);
    void (*unlisten)(rp_listener *listener);
    /* These three start an exchange and never wait for the peer. The backend takes the QP from INIT
     * to RTS by itself, so here it is the backend that writes `peer`, the addresses in `conn`, and
     * the port and tuning granted in `attr`. It reports the outcome below, possibly before it
     * returns RP_OK. Core keeps the timeout. The error message of a failure is a `cause`, as below.
     * A failed accept leaves the request to be rejected; core frees it either way. */
    rp_status (*connect)(rp_qp *qp, const struct rp__address *address,
                         struct rp__private_data data);
    rp_status (*connect_from)(rp_qp *qp, const struct rp__address *source,
                              const struct rp__address *address, struct rp__private_data data);
    rp_status (*accept)(rp_request *request, rp_qp *qp, struct rp__private_data data);
    void (*reject)(rp_request *request, struct rp__private_data data);
    /* With RP_CAP_CONNECT_FOR the backend fills in each request's `conn.terms`. If `for_qp` is set,
     * it offers the peer that number, leaves the QP in INIT, and fills in `conn.terms` before it
     * reports the connection. The connecting side then tells the peer nothing until this call. */
    rp_status (*confirm)(rp_qp *qp);
    /* Atomic. Ends the connection or the attempt, tells the peer, and reports nothing more about
     * it. Core then moves the QP to the error state, unless it is still in INIT. */
    void (*disconnect)(rp_qp *qp);

    /* With RP_CAP_FAULTS; all atomic. The caller raises the events that go with these. */
    void (*impair)(rp_device *device, const struct rp__impairment *impairment);
    /* Makes a CQ or an SRQ unusable and fails its QPs, as the real error would. */
    void (*cq_break)(rp_cq *cq);
    void (*srq_break)(rp_srq *srq);
    /* Stops all work for good: fails every QP, wakes every sleeper and drops every peer. */
    void (*unplug)(rp_device *device);

    /* Only the checking mode sets these. A software device's responder calls them, under any of its
     * locks. The last two copy to or from memory that is RP__ACCESS_BY_KERNEL, and fail if it is
     * gone. */
    enum rp__screening (*screen_access)(rp_qp *qp, const struct rp__access *access);
    bool (*load_screened)(rp_qp *qp, const struct rp__access *access, uint8_t *destination);
    bool (*store_screened)(rp_qp *qp, const struct rp__access *access, const uint8_t *source);
};

struct rp__backend {
    const char *name;
    const struct rp__device_ops *ops;
    /* As rp_device_list(). With no devices it fails, saying why and what would cure it. */
    int (*list)(rp_device_entry *entries, int max);
    /* The same without `active_ports`, for looking often. Null if `list` is as cheap. */
    int (*list_names)(rp_device_entry *entries, int max);
    /* Whether the name is this backend's to open. The last in the list that claims it wins. */
    bool (*claims)(const char *device_name);
    /* Names the device that reaches an IP address, or fails. Null if it routes nothing. */
    rp_status (*route)(const struct rp__address *address, char device_name[RP_NAME_MAX]);
};

/* In order of preference, and ending with null. */
extern const struct rp__backend *const rp__backends[];
/* The backend that claims a name, or null. */
const struct rp__backend *rp__backend_for(const char *device_name);

/* Where core consults fault injection; soft/fault/fault.h describes each. */
extern const struct rp__fault_hooks {
    rp_status (*attach)(rp_device *device);
    void (*detach)(rp_device *device);
    bool (*amend_entry)(rp_device_entry *entry);
    rp_status (*screen_create)(rp_device *device, enum rp__kind kind);
    rp_status (*follow_setting)(void);
} rp__faults;
/* Turns on the checking mode for a new device, if the settings ask; see soft/check/check.h. */
extern rp_status (*const rp__attach_checker)(rp_device *device);
/* Fails if the setting's grammar belongs to a device, and the text breaks it. Reads no setting. */
extern rp_status (*const rp__judge_setting)(enum rp__setting setting, const char *text);

static inline void rp__device_unlock(rp_device *device)
{
    rp__mutex_unlock(&device->mutex);
}

static inline void rp__device_relock(rp_device *device)
{
    rp__mutex_lock(&device->mutex);
}

/* The most reads and atomics that a QP starts at once. */
static inline uint32_t rp__reads_issued(const rp_qp_tuning *tuning)
{
    return tuning->reads_issued != 0 ? tuning->reads_issued : tuning->reads_in_flight;
}

/* The PSN that the tuning asks for, else `chosen`. */
static inline uint32_t rp__first_psn(const rp_qp_tuning *tuning, uint32_t chosen)
{
    return tuning->first_psn != 0 ? tuning->first_psn & RP__PSN_MASK : chosen;
}

/* One bit for each opcode that rp_post_send() takes on this QP's type and device, in any state. */
uint32_t rp__qp_supported_opcodes(const rp_qp *qp);

/* What a backend reports to core. These may be called from any thread, under any backend lock. */

void rp__qp_set_state(rp_qp *qp, rp_qp_state state);
/* `object` is a QP's, a CQ's or an SRQ's. */
void rp__raise_object_event(struct rp__object *object, rp_event_type type);
/* The same, with a message that is more exact than the type's meaning. */
void rp__raise_explained_event(struct rp__object *object, rp_event_type type, const char *message);
/* Like rp__raise_object_event(), unless it has raised `type` for this QP since the QP was last in
 * RESET. It is for RP_EVENT_QP_FATAL and RP_EVENT_QP_LAST_WQE_REACHED. */
void rp__qp_raise_once(rp_qp *qp, rp_event_type type);
/* `port` is 0 for the whole device; `code` goes with RP_EVENT_UNKNOWN. */
void rp__raise_device_event(rp_device *device, rp_event_type type, uint32_t port, uint32_t code);
/* The status that an injected fault gives this request; RP_WC_SUCCESS lets it run. */
rp_wc_status rp__fault_screen_work(rp_qp *qp, rp_opcode opcode);

/* These need the device's mutex, and no backend lock. */

/* Marks the device lost, raises `type` (RP_EVENT_DEVICE_FATAL or RP_EVENT_DEVICE_REMOVED) and wakes
 * its waiters. With `lost` set, it calls `disconnect` for each connection and `qp_modify` to the
 * error state for each QP, ignoring failures. The backend flushes the work. Repeats are ignored. */
void rp__device_lose(rp_device *device, rp_event_type type, const char *reason);

/* Wakes those who wait on a CQ whose `poll` now fails, where its descriptor cannot. */
void rp__cq_failed(rp_cq *cq);
/* What follows an overrun: each QP that completes to the CQ, unless it is in RESET, moves to the
 * error state and gets RP_EVENT_QP_FATAL once. Then it calls rp__cq_failed(). */
void rp__cq_fail_qps(rp_cq *cq);

/* Queues a request. The backend fills in its own state and the addresses before it releases the
 * mutex, since a waiter has already been woken. Null if the backlog is full or memory ran out: the
 * backend then rejects it. */
rp_request *rp__request_arrived(rp_listener *listener, struct rp__private_data data);
void rp__conn_established(rp_qp *qp, struct rp__private_data data);
/* After any of these the backend has already let go of the exchange: `disconnect` is not called.
 * Core moves the QP to the error state, unless it is still in INIT. `cause` ends a message such as
 * "cannot connect to host:1: ...", or is all of it if the backend has just set `cause_is_whole`.
 * A connection that closes before it stands counts as failed. */
void rp__conn_failed(rp_qp *qp, rp_status status, struct rp__private_data data, const char *cause);
void rp__conn_closed(rp_qp *qp, const char *cause);
/* As rp__conn_closed(), with RP_CONN_PEER_DIED. */
void rp__conn_peer_died(rp_qp *qp, const char *cause);

#endif
