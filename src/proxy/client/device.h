/* The state of a proxied device.
 *
 * One ring carries all of its posts and one all its completions, which the client sorts into CQs
 * of its own. The queues of src/queue keep the depths, so they behave as on the software device.
 * `lock` guards the whole data path, and nests inside the device's mutex, which guards the rest. */
#ifndef RP_PROXY_CLIENT_DEVICE_H
#define RP_PROXY_CLIENT_DEVICE_H

#include "base/handles.h"
#include "base/lock.h"
#include "core/backend.h"
#include "proxy/protocol/control.h"
#include "proxy/protocol/ring.h"
#include "queue/sge.h"

#define QP_BUCKETS 256

struct proxy_device {
    rp_device base;

    /* Guarded by `lock`. */
    struct rp__lock lock;
    struct rp__proxy_shared *shared;
    struct rp__ring_writer posts;
    struct rp__ring_reader completions;
    uint32_t doorbell_sequence; /* the daemon's `sleep_sequence` at the last doorbell */
    uint32_t empty_polls;
    bool needs_room;             /* something waits for room in the ring of posts */
    bool abandoned;              /* the daemon is gone, and the rings mean nothing any more */
    _Atomic uint32_t stalled_at; /* where the daemon last failed to take a receive in time */
    uint32_t srq_released;       /* never read: an SRQ's CQEs release no slot, but must name one */
    struct rp__list stalled_sends;
    struct rp__list stalled_receives;
    struct rp__regions regions;
    struct rp__handles mrs;                           /* chooses the lkeys */
    struct rp__handles mirrors[RP__PROXY_KIND_COUNT]; /* objects by the daemon's handles */
    struct proxy_qp *qps_by_number[QP_BUCKETS];
    /* Work that the data path leaves to the device's thread, since it takes calls. */
    struct rp__list pools_wanting_room;
    struct rp__list failed_qps;
    bool cq_overran;

    /* Fixed once the device is open. */
    struct rp__proxy_staging staging;
    const struct rp__link_memory *link;
    struct rp__link_mapping mapping; /* of `shared` */
    uint32_t revision;               /* the daemon's RP__PROXY_REVISION */
    bool nodes_for_hosts;            /* addresses name SCIF nodes */

    /* Guarded by the device's mutex. */
    void *shared_regions; /* a search tree, by address, of those that the daemon can reach */
    uint64_t calls_sent;
    uint64_t calls_answered;
    struct rp__list pending_calls; /* those whose answers are wanted, oldest first */
    uint64_t waiting_since_ns;     /* when the daemon last answered, or was last owed nothing */
    uint64_t bytes_to_pin;         /* by the calls sent since it was last owed nothing */
    pthread_cond_t answered;
    struct rp__timer flush_timer;
    struct rp__watch wakeup;
    struct rp__watch socket_watch;
    bool watches_output;
    struct rp__control control;
};

RP__INLINE struct proxy_device *device_of(const struct rp__object *object)
{
    return (struct proxy_device *)object->device;
}

#endif
