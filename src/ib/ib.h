/* The verbs backend's objects, and what its files offer each other. Locks nest as the device's
 * mutex, a work queue's lock, a CQ's lock. */
#ifndef RP_IB_IB_H
#define RP_IB_IB_H

#include "base/api.h"
#include "base/fd.h"
#include "base/lock.h"
#include "core/backend.h"
#include "core/post.h"
#include "ib/keys.h"
#include "ib/members.h"
#include "ib/providers.h"

struct ib_conn;
struct ib_qp;

struct ib_cm_channel {
    struct rdma_event_channel *verbs; /* null until it is open */
    struct rp__parent_only mark; /* a forked child would keep its ports and connections alive */
};

struct ib_device {
    rp_device handle;
    struct ibv_context *verbs;
    uint32_t gid_capacity;                /* the lengths of all ports' tables together */
    uint32_t quirks;                      /* ib_quirk bits */
    ib_mlx5_create_qp_fn *mlx5_create_qp; /* null on other providers */
    struct ib_keys keys;
    bool iwarp;
    bool removed;
    struct rp__watch async_watch;
    struct rp__watch uevent_watch;

    /* The connection manager starts on first use, so that raw QPs work without it. */
    struct ib_cm_channel cm_channel;
    struct rp__watch cm_watch;
    struct rdma_cm_id *cm_monitor;
    struct rp__list conns;
    struct rp__list abandoned; /* connections that a thread is ending; see cm.c */
    pthread_cond_t abandoned_ended;
};

struct ib_pd {
    rp_pd handle;
    struct ibv_pd *verbs;
    struct ibv_mr *_Atomic guard; /* one byte with no rights, made for the first bad SGE */
};

struct ib_mr {
    rp_mr handle;
    struct ibv_mr *verbs;   /* at its address in this process, unless it is a dma-buf */
    struct ibv_mr *at_iova; /* a second registration, if peers know it by another address */
};

struct ib_mw {
    rp_mw handle;
    struct ibv_mw *verbs;
};

struct ib_ah {
    rp_ah handle;
    struct ibv_ah *verbs;
};

/* What posting needs for a send queue, a receive queue or an SRQ. See post.c. */
struct ib_queue {
    uint32_t depth;
    uint64_t pd_tag;
    const struct ib_keys *keys;
    struct ib_pd *pd;
    struct ibv_sge *sges; /* those of the chain, translated */
    /* Room for a whole queue's requests, so that a batch is one call. One of the two is null. */
    struct ibv_send_wr *sends;
    struct ibv_recv_wr *receives;
    struct rp__lock lock;
};

struct ib_srq {
    rp_srq handle;
    struct ibv_srq *verbs;
    uint32_t limit; /* as armed, for providers that cannot be asked */
    struct ib_queue queue;
};

enum ib_side { IB_SEND, IB_RECV, IB_SIDES };

/* Completions taken from the adapter on the caller's behalf, oldest first. */
struct ib_held {
    rp_wc *wcs;
    uint32_t first;
    uint32_t count;
    uint32_t capacity;
};

struct ib_cq {
    rp_cq handle;
    struct ibv_cq *verbs;
    _Atomic uint8_t flags; /* IB_CQ_ bits: reasons to leave the fast path */
    struct ib_members members[IB_SIDES];
    struct rp__lock lock;
    struct ib_held held;
    struct ibv_comp_channel *channel;
    /* Where we flush requests ourselves, the CQ's descriptor is an epoll set of the channel and an
     * eventfd. Both are -1 until they are needed. */
    int epoll_fd;
    int flushed_fd;
    _Atomic bool armed; /* `flushed_fd` is to be signalled */
};

#define IB_CQ_HOLDING 0x1U
#define IB_CQ_OVERRUN 0x2U
#define IB_CQ_TRACKING 0x4U /* its members may keep their pending requests */

struct ib_listener {
    rp_listener handle;
    bool this_host_only;
    /* See listen.c. */
    struct ib_binding *binding;
    struct rp__list node; /* among the binding's listeners */
    struct rp__list arrivals;
    struct rp__flag has_arrivals;
    struct rp__watch channel_watch;
    struct rp__watch arrivals_watch;
};

struct ib_request {
    rp_request handle;
    struct ib_conn *conn;
};

struct ib_qp {
    rp_qp handle;
    struct ibv_qp *verbs;
    struct ib_queue queues[IB_SIDES];
    struct ib_member members[IB_SIDES];
    _Atomic bool left_srq;      /* RP_EVENT_QP_LAST_WQE_REACHED has been raised */
    _Atomic bool flushed;       /* the provider has been told to move it to the error state */
    unsigned int carried_fence; /* IBV_SEND_FENCE, from a read; under the send queue's lock */
    /* The caller's bounds, which a connection lowers to suit its peer; 0 before one does. */
    uint32_t own_mtu;
    uint32_t own_reads_in_flight;
    struct ib_conn *conn;
    struct ib_conn *abandoned; /* an attempt that the driver has not let go of yet */
};

/* Each of our objects starts with its handle. */
static inline struct ib_device *ib_device(const rp_device *handle)
{
    return (struct ib_device *)handle;
}

static inline struct ib_pd *ib_pd(const rp_pd *handle)
{
    return (struct ib_pd *)handle;
}

static inline struct ib_mr *ib_mr(const rp_mr *handle)
{
    return (struct ib_mr *)handle;
}

static inline struct ib_mw *ib_mw(const rp_mw *handle)
{
    return (struct ib_mw *)handle;
}

static inline struct ib_ah *ib_ah(const rp_ah *handle)
{
    return (struct ib_ah *)handle;
}

static inline struct ib_srq *ib_srq(const rp_srq *handle)
{
    return (struct ib_srq *)handle;
}

static inline struct ib_cq *ib_cq(const rp_cq *handle)
{
    return (struct ib_cq *)handle;
}

static inline struct ib_qp *ib_qp(const rp_qp *handle)
{
    return (struct ib_qp *)handle;
}

static inline struct ib_device *ib_device_of(const struct rp__object *object)
{
    return ib_device(object->device);
}

/* Whether the object's provider has any of these ib_quirk bits. */
static inline bool ib_has_quirk(const struct rp__object *object, uint32_t quirks)
{
    return (ib_device_of(object)->quirks & quirks) != 0;
}

static inline struct ib_cq *ib_cq_of(const struct ib_qp *qp, enum ib_side side)
{
    return ib_cq(side == IB_SEND ? qp->handle.attr.send_cq : qp->handle.attr.recv_cq);
}

/* errors.c */

/* The errno behind a failing result, which providers give as errno, its negative, or -1. */
int rp__ib_errno(int result);
/* For a call that locks `bytes` of memory (0 if only the provider knows) and failed with errno. */
rp_status rp__ib_fail_locking(uint64_t bytes, const char *format, ...) RP__PRINTF(2, 3);
/* On RoCE, a call that is given a peer's GID looks up its Ethernet address, and can fail in that.
 */
bool rp__ib_means_no_route(int error);
rp_status rp__ib_fail_no_route(const rp_device *device, const char *step);
/* Logs a failed release, which has no caller to tell. A lost device is expected to fail them. */
void rp__ib_released(const rp_device *device, int result, const char *what);

/* units.c: times and sizes to InfiniBand's codes, rounded up, and back. */

uint8_t rp__ib_ack_timeout_code(uint32_t us);
uint32_t rp__ib_ack_timeout_us(uint8_t code);
uint8_t rp__ib_rnr_delay_code(uint32_t us);
uint32_t rp__ib_rnr_delay_us(uint8_t code);
uint8_t rp__ib_retry_code(int32_t retries);
enum ibv_mtu rp__ib_mtu_code(uint32_t bytes);
uint32_t rp__ib_mtu_bytes(enum ibv_mtu code);
uint32_t rp__ib_speed_mbps(uint32_t width, uint32_t speed);
/* The smaller of two MTUs in bytes, where 0 stands for no bound. */
uint32_t rp__ib_mtu_within(uint32_t mtu, uint32_t bound);

/* discover.c */

int rp__ib_list(rp_device_entry *entries, int max);
int rp__ib_list_names(rp_device_entry *entries, int max);
bool rp__ib_claims(const char *name);
rp_status rp__ib_open_context(const char *name, struct ibv_context **context);
bool rp__ib_still_present(const struct ib_device *device);

/* device.c */

rp_status rp__ib_open(rp_device *handle);
void rp__ib_close(rp_device *handle);

/* port.c */

rp_status rp__ib_port_attr(const struct ib_device *device, uint32_t port,
                           struct ibv_port_attr *attr);
bool rp__ib_uses_lids(const struct ib_device *device, const struct ibv_port_attr *port);
rp_status rp__ib_port_query(rp_device *device, uint32_t port, rp_port_info *info);
rp_status rp__ib_port_gid(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                          rp_gid_type *type);
rp_status rp__ib_port_pkey(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey);

/* path.c */

/* Picks the GID to send from. `peer`, and `announced` which it was given, may be null.
 * RP_ERR_NOT_FOUND, with no error message, if none will do. */
rp_status rp__ib_choose_gid(const struct ib_device *device, uint32_t port, const rp_gid *peer,
                            const rp_gid *announced, struct ibv_gid_entry *chosen);
/* Works out how to reach `to`, and gives the GID that packets will come from. */
rp_status rp__ib_find_path(const struct ib_device *device, const rp_ah_attr *to,
                           const rp_gid *announced, struct ibv_ah_attr *path, rp_gid *source);
/* The RoCE port's own IP address that suits `peer` best, with port 0. */
bool rp__ib_own_address(const struct ib_device *device, uint32_t port,
                        const struct sockaddr_storage *peer, struct sockaddr_storage *own);

/* events.c */

rp_status rp__ib_events_start(struct ib_device *device);
void rp__ib_events_stop(struct ib_device *device);
/* Makes `fd` non-blocking and gives it to the device's loop. Unwatching is harmless without this.
 */
rp_status rp__ib_watch(struct ib_device *device, struct rp__watch *watch, int fd,
                       void (*ready)(struct rp__watch *watch, uint32_t epoll_events));
void rp__ib_unwatch(struct ib_device *device, struct rp__watch *watch);
void rp__ib_lose(struct ib_device *device, rp_event_type type);

/* memory.c */

rp_status rp__ib_pd_create(rp_pd *pd);
void rp__ib_pd_destroy(rp_pd *pd);
rp_status rp__ib_mr_alloc(rp_mr *mr);
rp_status rp__ib_mr_register(rp_mr *mr);
rp_status rp__ib_mr_register_fd(rp_mr *handle, int fd); /* imported, or a dma-buf */
rp_status rp__ib_mr_destroy(rp_mr *mr);
rp_status rp__ib_mw_create(rp_mw *mw);
rp_status rp__ib_mw_destroy(rp_mw *mw);
/* Any thread, any lock. Makes an SGE at an address of our own that the adapter fails with
 * LOC_PROT_ERR, to stand in for a caller's bad one. */
rp_status rp__ib_faulting_sge(struct ib_pd *pd, uint32_t length, struct ibv_sge *sge);

/* cq.c */

rp_status rp__ib_cq_create(rp_cq *handle);
void rp__ib_cq_destroy(rp_cq *handle);
rp_status rp__ib_cq_resize(rp_cq *handle, uint32_t depth);
int rp__ib_cq_open_fd(rp_cq *handle);
rp_status rp__ib_cq_arm(rp_cq *handle, rp_arm arm);
void rp__ib_cq_join(struct ib_qp *qp, enum ib_side side);
/* Forgets the pending requests. If the QP is flushed, their CQEs are then dropped. */
void rp__ib_cq_drop_pending(struct ib_qp *qp, enum ib_side side);
void rp__ib_cq_leave(struct ib_qp *qp, enum ib_side side);

/* Needs the CQ's lock. Moves all that the adapter has completed to `held`. */
rp_status rp__ib_cq_collect(struct ib_cq *cq);
/* Needs the work queue's lock, and the QP flushed. Completes what is still pending on it. */
rp_status rp__ib_cq_flush_pending(struct ib_qp *qp, enum ib_side side);
/* The id of a drain marker, which polling absorbs. No caller's id points at our statics. */
uint64_t rp__ib_marker_id(enum ib_side side);

/* post.c */

/* False if memory ran out. The queue must be destroyed either way. */
bool rp__ib_queue_init(struct ib_queue *queue, enum ib_side side, rp_pd *pd, uint32_t depth,
                       uint32_t max_sge);
void rp__ib_queue_destroy(struct ib_queue *queue);
/* Sets the QP's post functions. */
void rp__ib_post_install(struct ib_qp *qp);
rp_status rp__ib_post_bind(rp_qp *handle, const rp_bind_wr *wr, uint32_t *key);
rp_status rp__ib_post_srq_recv(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count,
                               uint32_t *posted);

/* qp.c */

rp_status rp__ib_qp_create(rp_qp *handle);
void rp__ib_qp_destroy(rp_qp *handle);

/* qp_state.c */

/* Picks a new first PSN, so that packets from before a reset are not taken for new. */
void rp__ib_qp_renumber(struct ib_qp *qp);

rp_status rp__ib_qp_modify(rp_qp *handle, struct rp__transition *transition);
rp_status rp__ib_qp_refresh(rp_qp *handle);
/* Asks the adapter whether the QP has failed. Any thread, any lock. */
rp_status rp__ib_qp_read_state(struct ib_qp *qp);
/* Describes `local` as the port now stands. */
rp_status rp__ib_qp_locate(struct ib_qp *qp);
/* Adds what `tuning` says about the step to `attr->qp_state`, and takes the step. */
rp_status rp__ib_qp_step(struct ib_qp *qp, struct ibv_qp_attr *attr, int mask,
                         rp_qp_tuning *tuning);
/* Records that the adapter has the QP in the error state. Any thread, any lock. */
void rp__ib_qp_failed(struct ib_qp *qp);
/* Tells the adapter to flush the QP. Any thread, any lock. */
void rp__ib_qp_flush(struct ib_qp *qp);
void rp__ib_qp_left_srq(struct ib_qp *qp);

/* drain.c */

rp_status rp__ib_qp_drain(rp_qp *handle, uint64_t deadline_ns);
/* The QP is in the error state. Completes what its provider would leave pending. */
rp_status rp__ib_qp_flush_pending(struct ib_qp *qp);
/* After a reset: settles what the QP has left in its CQs. */
void rp__ib_forget_drain(struct ib_qp *qp);

/* srq.c */

rp_status rp__ib_srq_create(rp_srq *handle);
void rp__ib_srq_destroy(rp_srq *handle);
rp_status rp__ib_srq_arm(rp_srq *handle, uint32_t limit);
rp_status rp__ib_srq_limit(rp_srq *handle, uint32_t *limit);

/* cm.c */

rp_status rp__ib_connect(rp_qp *qp, const struct rp__address *address,
                         struct rp__private_data data);
rp_status rp__ib_connect_from(rp_qp *qp, const struct rp__address *source,
                              const struct rp__address *address, struct rp__private_data data);
rp_status rp__ib_accept(rp_request *request, rp_qp *qp, struct rp__private_data data);
void rp__ib_reject(rp_request *request, struct rp__private_data data);
rp_status rp__ib_confirm(rp_qp *qp);
void rp__ib_disconnect(rp_qp *qp);
/* For a QP being destroyed. True if an abandoned attempt takes over destroying `qp->verbs`. */
bool rp__ib_cm_takes_qp(struct ib_qp *qp);
/* Releases the device's mutex until no QP that was taken over uses this PD, CQ or SRQ. */
void rp__ib_await_abandoned(const struct rp__object *object);
void rp__ib_cm_stop(struct ib_device *device);

/* cm_id.c */

rp_status rp__ib_route(const struct rp__address *address, char device_name[RP_NAME_MAX]);

/* listen.c */

rp_status rp__ib_listen(rp_listener *handle, const struct rp__address *address);
void rp__ib_unlisten(rp_listener *handle);

/* datagram.c */

rp_status rp__ib_make_ah(const rp_pd *pd, const rp_ah_attr *to, struct ibv_ah **ah);
rp_status rp__ib_ah_create(rp_ah *ah);
void rp__ib_ah_destroy(rp_ah *ah);
rp_status rp__ib_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                               rp_ah_attr *attr);
rp_status rp__ib_multicast_attach(rp_qp *qp, const rp_gid *group, uint16_t lid);
void rp__ib_multicast_detach(rp_qp *qp, const rp_gid *group, uint16_t lid);

#endif
