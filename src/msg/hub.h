/* The state that a hub's channels share, and the lock that guards all of src/msg.
 *
 * Nothing sleeps under the lock. The only device calls made under it are posts, polls and taking an
 * event. Every other one is made with the lock released, by the caller that asked for it or by the
 * device's worker (worker.h). Functions in src/msg need the lock unless they say otherwise. */
#ifndef RP_MSG_HUB_H
#define RP_MSG_HUB_H

#include <rdmaproxy/event.h>

#include "base/api.h"
#include "base/handles.h"
#include "base/lock.h"
#include "base/stat.h"
#include "msg/events.h"
#include "msg/paths.h"
#include "msg/ready.h"
#include "msg/worker.h"

/* One of the devices that a hub was opened on. It outlives each opening of the device. */
struct rp__hub_device {
    struct rp__worker worker;
    struct rp__list retired; /* contexts of earlier openings that are still in use */
    struct rp__list parked;  /* jobs to run again when a port is active */
    struct rp__job maintenance;
    struct rp__timer timer; /* starts the maintenance */
    uint64_t lost_at_ns;
};

/* Channels by id. */
struct rp__channel_table {
    struct rp__list *buckets;
    uint64_t multiplier; /* random and odd, since peers choose ids */
    uint32_t mask;
    uint32_t count;
    uint32_t held; /* by the application */
};

/* The ranges from rp_hub_alloc() and rp_hub_register(). */
struct rp__hub_memory {
    struct rp__range *tree;
    struct rp__list regions;
    uint32_t count;
    uint32_t threshold; /* for zero copy */
    uint32_t other_threshold;
};

/* The calls that have succeeded in one direction, and their bytes. */
struct rp__messages {
    uint64_t count;
    uint64_t bytes;
};

struct rp_hub {
    struct rp__lock lock;
    _Atomic uint32_t contenders; /* threads that wait for the lock */
    _Atomic bool polled;         /* tells the hub's thread that the application is polling */
    uint64_t acquired_ns;        /* by rp__hub_acquire() */
    uint64_t spin_ns;
    /* While either is above 0, the CQs are kept armed. */
    uint32_t sleepers;
    uint32_t descriptors;
    struct rp__messages messages[2]; /* by direction, of all its channels so far */
    struct rp__hub_context *contexts[RP_HUB_DEVICES_MAX]; /* null while the device is lost */
    struct rp__ready_list ready;
    struct rp__list spare_transfers; /* records of started transfers, to be used again */
    struct rp__list spare_reserves;
    struct rp__handles connections;
    struct rp__hub_memory memory;
    struct rp__channel_table channels;
    struct rp__device_names names;
    rp_hub_attr attr; /* with the defaults filled in, but for the threshold */

    pid_t process;
    bool closing;
    struct rp__loop *loop;
    struct rp__service *service;
    rp_event_queue *device_events;
    struct rp__hub_device devices[RP_HUB_DEVICES_MAX];
    struct rp__list acceptors;
    struct rp__list active_channels; /* those to probe when they fall quiet */
    struct rp__timer probe_timer;
    struct rp__timer reserve_timer;
    struct rp__hub_events events;
    struct rp__stat_source stat_source;
};

/* dump.c */

/* Without the lock: shows the hub to `rdmaproxy stat`, until rp__stat_remove(). */
void rp__hub_show(rp_hub *hub);

/* lock.c */

/* Without the lock, which a forked child may find held for ever: refuses such a child, whose calls
 * would act on descriptors and rings that it shares with its parent. */
rp_status rp__hub_check_process(const rp_hub *hub);
void rp__hub_lock_contended(rp_hub *hub);

/* For the data path, where a thread earns the lock's bias. */
__attribute__((nonnull)) RP__INLINE rp__lock_hold rp__hub_lock(rp_hub *hub)
{
    rp__lock_hold hold = rp__lock_try_biased(&hub->lock);
    if (RP__UNLIKELY(hold == NULL))
        rp__hub_lock_contended(hub);
    rp__forbid_sleep(hub);
    return hold;
}

RP__INLINE void rp__hub_unlock(rp_hub *hub, rp__lock_hold hold)
{
    rp__permit_sleep();
    rp__unlock(&hub->lock, hold);
}

/* For the hub's own threads and for control calls. A function that "releases the lock" needs it to
 * have been taken in this way. */
void rp__hub_acquire(rp_hub *hub);
void rp__hub_release(rp_hub *hub);
/* For each step of a long loop: releases the lock for a moment if another thread has waited. */
void rp__hub_yield(rp_hub *hub);
/* Without the lock: lets the threads that wait for it go first. */
void rp__hub_let_others_in(rp_hub *hub);

/* Has the hub's thread fire the timer no later than `when_ns`; 0 is now. */
void rp__hub_schedule(rp_hub *hub, struct rp__timer *timer, uint64_t when_ns);
/* When to try again something that has been failing since `since_ns`. */
uint64_t rp__retry_time(uint64_t since_ns);

#endif
