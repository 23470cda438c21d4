/* Sharing segments with a peer, and mapping the peer's. A segment is sent when it is first needed,
 * and the QP that needs it waits as for a page fault. */
#ifndef RP_SOFT_WINDOW_H
#define RP_SOFT_WINDOW_H

#include "soft/heap.h"
#include "soft/peer.h"

struct soft_window {
    uint32_t id;
    struct rp__link_window mapping; /* of size 0 if the segment cannot be had */
};

/* Null until the peer has answered. The peer is ready; the caller holds a domain's lock. */
RP__INLINE const struct soft_window *soft_window_find(const struct soft_peer *peer, uint32_t id)
{
    const struct soft_window *window =
        atomic_load_explicit(&peer->windows[SOFT_SEGMENT_INDEX(id)], memory_order_acquire);
    return window != NULL && window->id == id ? window : NULL;
}

RP__INLINE bool soft_range_within(uint64_t offset, uint64_t length, uint64_t size)
{
    return length <= size && offset <= size - length;
}

/* These need the device's mutex. Sharing twice is the same as once. */
rp_status rp__soft_share_segment(struct soft_peer *peer, struct soft_segment *segment);
void rp__soft_unshare_segment(struct soft_segment *segment);
rp_status rp__soft_on_board(struct soft_peer *peer, const struct rp__wire_message *message);
bool rp__soft_on_segment_note(struct soft_peer *peer, const struct rp__wire_message *message);
void rp__soft_windows_close(struct soft_peer *peer);

#endif
