/* What the parts of the proxy's client share.
 *
 * One ring carries all of a device's posts and one all its completions, which the client sorts into
 * private CQs. It keeps the queues' depths itself, and stages memory that the daemon cannot reach.
 * `lock` guards that data path, and nests inside the device's mutex, which guards the line. */
#ifndef RP_PROXY_CLIENT_CLIENT_H
#define RP_PROXY_CLIENT_CLIENT_H

#include "base/handles.h"
#include "base/lock.h"
#include "core/backend.h"
#include "proxy/client/granules.h"
#include "proxy/protocol/line.h"
#include "proxy/protocol/ring.h"

#define QP_BUCKETS 256

/* A tag is the queue that a request went to, then its place there. */
enum tag_kind { TAG_SEND, TAG_RECV, TAG_SRQ };
#define TAG_PLACE_BITS 30
#define TAG_PLACE_MASK ((1U << TAG_PLACE_BITS) - 1)
/* A receive's place is a slot and that slot's generation. */
#define RECV_SLOT_BITS 20
#define QUEUE_DEPTH_MAX (1U << RECV_SLOT_BITS)

struct proxy_device {
    rp_device base;
    struct rp__lock lock;
    struct rp__proxy_shared *shared;
    struct rp__ring_writer posts;
    struct rp__ring_reader completions;
    uint32_t rung_nap;
    uint32_t empty_polls;
    bool needs_room;             /* something waits for room in the ring of posts */
    bool abandoned;              /* the daemon is gone, and the rings mean nothing any more */
    _Atomic uint32_t stalled_at; /* where the daemon last failed to take a receive in time */
    struct rp__list stalled_sends;
    struct rp__list stalled_receives;
    struct rp__handles regions; /* by lkey */
    struct rp__handles mirrors[RP__PROXY_KIND_COUNT];
    struct rp__proxy_staging staging;
    struct proxy_qp *qps_by_number[QP_BUCKETS];

    /* What the data path leaves to a thread that may make calls. */
    struct rp__watch chores;
    bool pools_want_room;
    bool queues_failed;
    struct rp__timer pool_timer;

    uint32_t revision; /* the daemon's RP__PROXY_REVISION */
    bool nodes_for_hosts;
    void *shared_regions; /* a search tree, by address, of those that the daemon can reach */
    struct rp__link_window window;
    struct rp__watch socket_watch;
    bool watches_output;
    struct rp__line line;
};

/* Pages that the daemon has too. */
struct proxy_memory {
    uint32_t handle;
    uint32_t users;
    struct rp__link_window window; /* unused for an imported file */
};

struct proxy_mr {
    rp_mr base;
    struct proxy_memory *memory; /* null if the region is staged */
    uint64_t offset;
    /* The daemon's region. A staged one may have a key of its own to its PD's receive pool. */
    uint32_t handle;
    uint32_t real_lkey;
};

struct chunk {
    struct rp__list node;
    struct proxy_memory *memory;
    uint32_t handle;
    uint32_t lkey;
    uint32_t shift; /* a granule's size */
    bool idle;      /* unused since the last trim */
    struct rp__granules granules;
};

/* Room in a chunk; none if `chunk` is null. */
struct stage {
    struct chunk *chunk;
    uint32_t first;
    uint32_t count;
};

/* The home chunk is the pool proper. A queue that has nothing staged and finds no room there may
 * borrow from an extra chunk, so that no message is too long and no queue starves another. */
struct pool {
    struct chunk *home;
    struct rp__list extras;
    uint64_t wanted;  /* the size of an extra chunk that a queue waits for */
    uint64_t refused; /* the daemon gave no chunk this large; 0 for no such limit */
};

struct proxy_pd {
    rp_pd base;
    uint32_t handle;
    uint32_t receive_keys;
    /* Apart, since receives hold their room for as long as the peer likes. */
    struct pool sends;
    struct pool receives;
};

enum arming { DISARMED, ARMED_SOLICITED, ARMED_ANY };

struct completion {
    rp_wc wc;
    struct proxy_qp *sender; /* polling it frees this QP's slots, up to `request` */
    uint32_t request;
};

struct proxy_cq {
    rp_cq base;
    struct completion *entries;
    uint32_t capacity;
    uint32_t head;
    uint32_t count;
    enum arming arming;
    bool has_sleeper;
    bool wants_nudges;
    bool broken;
    bool unreported; /* the overrun's events have yet to be raised */
    bool soliciting; /* the real CQ is armed for solicited completions */
    uint32_t handle;
    uint32_t serial;
    struct rp__flag ready;
    struct rp__proxy_alarms *alarms;
    _Atomic uint32_t *wakes; /* the futex that sleepers wait on */
    _Atomic uint32_t private_wakes;
};

/* One request on the real send queue: a whole request of the caller's, or a segment of one. */
struct piece {
    uint64_t id;
    uint32_t request;
    uint32_t flags;
    uint32_t offset;
    uint32_t length;
    struct stage stage;
};

/* Requests and pieces are numbered as they come, and the numbers wrap. */
struct send_queue {
    uint32_t posted;
    uint32_t issued;   /* requests from here on wait, whole or in part, in `backlog` */
    uint32_t reported; /* requests before this have had their completion, or need none */
    uint32_t released;
    uint32_t next_piece;
    uint32_t oldest_piece;
    uint32_t real_depth;
    uint32_t mask; /* for both arrays */
    struct piece *pieces;
    uint8_t *backlog;
    size_t stride;
    uint32_t inline_limit; /* for staged data */
    uint32_t fetches;      /* pieces in flight that bring data back */
    uint32_t unreported;   /* pieces in flight whose completion the caller may yet be given */
    uint32_t unsignalled;  /* segments since the last signalled one */
    uint64_t staged_bytes;
    struct rp__list stalled;
};

struct recv_queue {
    struct proxy_pd *pd;
    struct proxy_qp *qp; /* null in an SRQ */
    uint32_t handle;
    uint32_t depth;
    uint32_t count;
    uint32_t fresh; /* slots from here on were never used */
    uint32_t staged;
    uint8_t *slots;
    size_t stride;
    struct rp__list free;
    struct rp__list issued;
    struct rp__list backlog;
    struct rp__list stalled;
};

struct proxy_qp {
    rp_qp base;
    struct send_queue sends;
    struct recv_queue receives;
    uint32_t handle;
    uint32_t number;
    uint32_t serial;
    /* It failed here rather than in the device. Nothing is issued while the real QP has yet to be
     * told, and whatever still succeeds there counts as flushed. */
    bool condemned;
    bool spoiled;
    _Atomic bool dialled; /* a connection may take the real QP out of INIT at any moment */
    struct proxy_qp *next_by_number;
};

struct proxy_srq {
    rp_srq base;
    struct recv_queue receives;
};

struct proxy_ah {
    rp_ah base;
    uint32_t handle;
};

struct proxy_listener {
    rp_listener base;
    uint32_t handle;
};

struct proxy_request {
    rp_request base;
    uint32_t handle;
};

RP__INLINE struct proxy_device *device_of(const struct rp__object *object)
{
    return (struct proxy_device *)object->device;
}

RP__INLINE uint32_t make_tag(enum tag_kind kind, uint32_t place)
{
    return (uint32_t)kind << TAG_PLACE_BITS | (place & TAG_PLACE_MASK);
}

/* An entry that no region covers, so that the device fails the request in its own way and turn.
 * Some devices tell a bad range from a bad key, so it has the key of `chunk` unless that is null.
 */
RP__INLINE rp_sge void_sge(const struct chunk *chunk, uint32_t length)
{
    return (rp_sge){.length = length, .lkey = chunk != NULL ? chunk->lkey : 0};
}

/* device.c. These need the device's mutex. */

/* `reply` may be null. */
rp_status rp__proxy_call(struct proxy_device *device, const struct rp__proxy_call *call,
                         struct rp__proxy_reply *reply);
rp_status rp__proxy_call_with(struct proxy_device *device, const struct rp__proxy_call *call,
                              int fd, struct rp__proxy_reply *reply);
/* Succeeds, too, if the daemon is gone. Leaves the sentence alone unless it fails. */
rp_status rp__proxy_destroy(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle);
/* Maps what a reply's ticket stands for. */
rp_status rp__proxy_attach(struct proxy_device *device, const struct rp__proxy_reply *reply,
                           size_t size, struct rp__link_window *window);
/* Makes the daemon's handle find `item`; if it cannot, it destroys the daemon's object. */
rp_status rp__proxy_mirror(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle,
                           void *item);

/* service.c */

rp_status rp__proxy_service_start(struct proxy_device *device);
void rp__proxy_service_stop(struct proxy_device *device);
/* Wakes the device's thread. Needs no lock. */
void rp__proxy_summon(struct proxy_device *device);
/* These need the device's mutex. The second is for a live device whose line is dead. */
void rp__proxy_do_chores(struct proxy_device *device);
void rp__proxy_lose(struct proxy_device *device);

/* rings.c. These need the lock, unless they say otherwise. */

void rp__proxy_ring_bell(struct proxy_device *device);
/* Takes in the completions that the daemon has sent, and issues what was waiting for them. */
void rp__proxy_harvest(struct proxy_device *device);
void rp__proxy_advance(struct proxy_device *device);
bool rp__proxy_wait_for_room(struct proxy_device *device) RP__COLD;
/* Without the lock: harvests all that the real CQ holds by now, or all CQs' for handle 0. */
rp_status rp__proxy_collect(struct proxy_device *device, uint32_t cq_handle);
/* Without the lock: yields if the daemon is waiting for this core, and says whether it did. */
bool rp__proxy_give_way(const struct proxy_device *device);
/* Without the lock. */
void rp__proxy_catch_up(struct proxy_device *device);

RP__INLINE bool has_room_to_post(struct proxy_device *device, size_t length)
{
    return RP__LIKELY(rp__ring_has_room(&device->posts, rp__entry_cells(length))) ||
           rp__proxy_wait_for_room(device);
}

/* Follows every write to the ring of posts. */
RP__INLINE void wake_daemon(struct proxy_device *device)
{
    rp__ring_fence(&device->posts);
    const uint32_t naps = atomic_load_explicit(&device->shared->naps, memory_order_relaxed);
    if (RP__UNLIKELY((naps & 1) != 0) && naps != device->rung_nap) {
        device->rung_nap = naps;
        rp__proxy_ring_bell(device);
    }
}

/* memory.c */

rp_status rp__proxy_pd_create(rp_pd *base);
void rp__proxy_pd_destroy(rp_pd *base);
rp_status rp__proxy_mr_alloc(rp_mr *base);
rp_status rp__proxy_mr_register(rp_mr *base);
rp_status rp__proxy_mr_import(rp_mr *base, int fd);
rp_status rp__proxy_mr_destroy(rp_mr *base);
rp_status rp__proxy_memory_create(struct proxy_device *device, size_t size,
                                  struct proxy_memory **memory);
void rp__proxy_memory_drop(struct proxy_device *device, struct proxy_memory *memory);
/* Registers a whole window with the daemon, for local use. */
rp_status rp__proxy_bind_window(struct proxy_pd *pd, const struct proxy_memory *memory,
                                uint32_t access, uint32_t *handle, uint32_t *lkey);

/* staging.c. These need the lock, but for the first three, which need the device's mutex. */

rp_status rp__pool_open(struct proxy_pd *pd, struct pool *pool);
void rp__pool_close(struct proxy_pd *pd, struct pool *pool);
/* Makes the extra chunks that queues wait for and, with `trim`, frees those that lie idle. */
void rp__pools_tend(struct proxy_device *device, bool trim);
bool rp__pool_in_use(const struct pool *pool);
/* `starving` says that the queue has nothing staged. */
bool rp__stage_take(struct proxy_device *device, struct pool *pool, uint32_t length, bool starving,
                    struct stage *stage);
void rp__stage_give(struct stage *stage);
rp_sge rp__stage_sge(const struct stage *stage, uint32_t length);

/* A request's local buffer. */
struct buffer {
    const rp_pd *pd;
    const rp_sge *sges;
    uint32_t sge_count;
    bool written;
};

/* Whether every entry lies in a region that allows the use. */
bool rp__buffer_valid(const struct buffer *buffer);
/* Each needs a valid buffer. The first two copy its bytes from `offset` on. */
bool rp__buffer_stage(const struct buffer *buffer, uint32_t offset, uint32_t length,
                      const struct stage *stage);
bool rp__buffer_unstage(const struct buffer *buffer, uint32_t offset, uint32_t length,
                        const struct stage *stage);
void rp__buffer_gather(const struct buffer *buffer, uint8_t *bytes);

/* Puts the daemon's keys in place of the caller's, and leaves out empty entries. Returns how many
 * there are, or -1 if the buffer must be staged. */
RP__INLINE int translate_sges(const struct proxy_device *device, const rp_sge *sges, uint32_t count,
                              rp_sge *translated)
{
    int kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        const struct proxy_mr *mr = rp__handles_find(&device->regions, sges[i].lkey);
        if (RP__UNLIKELY(sges[i].length == 0))
            continue;
        if (RP__UNLIKELY(mr == NULL))
            translated[kept++] = void_sge(NULL, sges[i].length);
        else if (RP__LIKELY(mr->memory != NULL))
            translated[kept++] = (rp_sge){sges[i].addr, sges[i].length, mr->real_lkey};
        else
            return -1;
    }
    return kept;
}

/* cq.c */

rp_status rp__proxy_cq_create(rp_cq *base);
void rp__proxy_cq_destroy(rp_cq *base);
rp_status rp__proxy_cq_resize(rp_cq *base, uint32_t depth);
int rp__proxy_cq_open_fd(rp_cq *base);
rp_status rp__proxy_cq_arm(rp_cq *base, rp_arm arm);
void rp__proxy_cq_sleep(rp_cq *base, uint64_t deadline_ns);
/* These need the lock. */
void rp__proxy_cq_push(struct proxy_cq *cq, const rp_wc *wc, struct proxy_qp *sender,
                       uint32_t request);
/* Wakes whoever waits on it, in whichever way. */
void rp__proxy_cq_wake(struct proxy_cq *cq);
void rp__proxy_cq_disown(struct proxy_cq *cq, const struct proxy_qp *sender);

/* send.c. All but the first two need the lock. */

rp_status rp__send_queue_init(struct proxy_qp *qp, uint32_t real_depth);
rp_status rp__proxy_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted);
void rp__send_queue_advance(struct proxy_qp *qp);
void rp__send_queue_complete(struct proxy_qp *qp, uint32_t place, rp_wc *wc);
/* Empties the queue, with a flushed completion for each request or with none. */
void rp__send_queue_clear(struct proxy_qp *qp, bool flush);

/* receive.c. All but the first three need the lock. */

rp_status rp__recv_queue_init(struct recv_queue *queue, rp_pd *pd, uint32_t depth,
                              uint32_t max_sge);
rp_status rp__proxy_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
rp_status rp__proxy_post_srq_recv(rp_srq *base, const rp_recv_wr *wrs, uint32_t count,
                                  uint32_t *posted);
void rp__recv_queue_advance(struct recv_queue *queue);
void rp__recv_queue_complete(struct recv_queue *queue, uint32_t place, struct proxy_cq *cq,
                             rp_wc *wc);
void rp__recv_queue_clear(struct recv_queue *queue, bool flush);

/* qp.c */

rp_status rp__proxy_qp_create(rp_qp *base);
void rp__proxy_qp_destroy(rp_qp *base);
rp_status rp__proxy_qp_modify(rp_qp *base, struct rp__transition *transition);
rp_status rp__proxy_qp_refresh(rp_qp *base);
rp_status rp__proxy_qp_drain(rp_qp *base, uint64_t deadline_ns);
void rp__proxy_qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog);
rp_status rp__proxy_srq_create(rp_srq *base);
void rp__proxy_srq_destroy(rp_srq *base);
rp_status rp__proxy_srq_arm(rp_srq *srq, uint32_t limit);
rp_status rp__proxy_srq_limit(rp_srq *srq, uint32_t *limit);
/* These need the device's mutex. */
struct rp__proxy_call *rp__proxy_prepare_qp(struct rp__proxy_call *call, enum rp__proxy_op op,
                                            const struct proxy_qp *qp);
void rp__proxy_qp_adopt(struct proxy_qp *qp, const struct rp__proxy_qp_view *view);
/* Fails the real QP of one that was condemned. */
void rp__proxy_qp_execute(struct proxy_qp *qp);
/* These need the lock. */
struct proxy_qp *rp__proxy_qp_by_number(const struct proxy_device *device, uint32_t number);
void rp__proxy_qp_condemn(struct proxy_qp *qp);
/* Counts a failed completion, and follows the state that it implies. */
void rp__proxy_qp_note_failure(struct proxy_qp *qp, rp_wc_status status, bool send) RP__COLD;

/* datagram.c */

rp_status rp__proxy_ah_create(rp_ah *base);
void rp__proxy_ah_destroy(rp_ah *base);
rp_status rp__proxy_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                                  rp_ah_attr *attr);
rp_status rp__proxy_multicast_attach(rp_qp *qp, const rp_gid *group, uint16_t lid);
void rp__proxy_multicast_detach(rp_qp *qp, const rp_gid *group, uint16_t lid);

/* connection.c */

rp_status rp__proxy_resolve(rp_device *device, struct rp__address *address);
rp_status rp__proxy_listen(rp_listener *base, const struct rp__address *address);
void rp__proxy_unlisten(rp_listener *base);
rp_status rp__proxy_connect(rp_qp *base, const struct rp__address *address,
                            struct rp__private_data data);
rp_status rp__proxy_connect_from(rp_qp *base, const struct rp__address *source,
                                 const struct rp__address *address, struct rp__private_data data);
rp_status rp__proxy_accept(rp_request *request, rp_qp *base, struct rp__private_data data);
void rp__proxy_reject(rp_request *base, struct rp__private_data data);
void rp__proxy_disconnect(rp_qp *base);
void rp__proxy_on_arrival(struct proxy_device *device, const struct rp__proxy_notice *notice);
void rp__proxy_on_connection_event(struct proxy_qp *qp, const struct rp__proxy_notice *notice);

#endif
