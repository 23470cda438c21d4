/* The client's end of the two rings. These need the device's lock, unless they say otherwise. */
#ifndef RP_PROXY_CLIENT_RINGS_H
#define RP_PROXY_CLIENT_RINGS_H

#include "proxy/client/device.h"

/* A tag is the kind of queue that a request went to, then its place there. */
enum tag_kind { TAG_SEND, TAG_RECV, TAG_SRQ };
#define TAG_PLACE_BITS 30
#define TAG_PLACE_MASK ((1U << TAG_PLACE_BITS) - 1)

void rp__proxy_ring_doorbell(struct proxy_device *device);
/* Sorts the daemon's completions into the CQs, and issues what was waiting for them. */
void rp__proxy_take_completions(struct proxy_device *device);
/* Issues what it can of the requests that wait in any queue. */
void rp__proxy_advance(struct proxy_device *device);
/* Asks to be woken when the ring of posts has room. Returns false. */
bool rp__proxy_wait_for_room(struct proxy_device *device) RP__COLD;

/* Call these three without the lock. */

/* Takes the lock for rp__proxy_take_completions(). */
void rp__proxy_catch_up(struct proxy_device *device);
/* Takes all that the real CQ holds by now, or every CQ for handle 0. Needs the device's mutex. */
rp_status rp__proxy_collect(struct proxy_device *device, uint32_t cq_handle);
/* Yields if the daemon is waiting for this core, and says whether it did. */
bool rp__proxy_yield_to_daemon(const struct proxy_device *device);

RP__INLINE uint32_t make_tag(enum tag_kind kind, uint32_t place)
{
    return (uint32_t)kind << TAG_PLACE_BITS | (place & TAG_PLACE_MASK);
}

RP__INLINE bool has_room_to_post(struct proxy_device *device, size_t length)
{
    return RP__LIKELY(rp__ring_has_room(&device->posts, rp__entry_cells(length))) ||
           rp__proxy_wait_for_room(device);
}

/* Follows every write to the ring of posts. It rings once for each sleep of the daemon. */
RP__INLINE void wake_daemon(struct proxy_device *device)
{
    rp__ring_fence(&device->posts);
    const uint32_t sequence =
        atomic_load_explicit(&device->shared->sleep_sequence, memory_order_relaxed);
    if (RP__UNLIKELY((sequence & 1) != 0) && sequence != device->doorbell_sequence) {
        device->doorbell_sequence = sequence;
        rp__proxy_ring_doorbell(device);
    }
}

#endif
