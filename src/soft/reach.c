#include "soft/reach.h"

#include <unistd.h>

/* Enough for the largest copy on a busy machine; a peer that takes longer has been stopped. */
#define LANE_WAIT_NS (3 * RP__NS_PER_S)
#define LANE_PAUSE_US 20

enum soft_reach rp__soft_reach_or_ask(struct soft_qp *qp, const rp_sge *range, uint32_t access,
                                      struct soft_remote *remote)
{
    const enum soft_reach reach =
        soft_reach(qp, range->lkey, range->addr, range->length, access, remote);
    if (RP__LIKELY(reach != SOFT_REACH_PENDING))
        return reach;
    if (atomic_exchange(&qp->wanted_segment, remote->segment) != remote->segment) {
        const struct soft_segment_note note = {.id = remote->segment};
        qp->binding.peer->segment_wanted = true;
        rp__soft_peer_send(qp->binding.peer, SOFT_WANT_SEGMENT, &note, sizeof note, -1);
    }
    /* It may have come just before the service thread could see that this QP waits. */
    return soft_reach(qp, range->lkey, range->addr, range->length, access, remote);
}

static rp_status copy_span(struct soft_qp *qp, struct soft_remote remote, struct soft_span span,
                           enum soft_direction direction)
{
    const struct rp__link *link = qp->device->link;
    if (remote.window != NULL)
        return direction == SOFT_TO_PEER
                   ? link->write(remote.window, remote.offset, span.data, span.length)
                   : link->read(remote.window, remote.offset, span.data, span.length);
    struct soft_peer *peer = qp->binding.peer;
    const rp_status status =
        direction == SOFT_TO_PEER
            ? link->write_process(peer->socket, remote.offset, span.data, span.length)
            : link->read_process(peer->socket, remote.offset, span.data, span.length);
    if (status != RP_OK && status != RP_ERR_BAD_MEMORY) {
        RP_LOG(RP_LOG_PERF, "%s; staging from now on", rp_last_error());
        peer->we_reach_process = false;
    }
    return status;
}

bool rp__soft_copy(struct soft_qp *qp, struct soft_remote remote, struct soft_spans *local,
                   size_t length, enum soft_direction direction)
{
    while (length != 0) {
        const struct soft_span span = soft_spans_take(local, length);
        rp__soft_dma_begin();
        const rp_status status = copy_span(qp, remote, span, direction);
        rp__soft_dma_end();
        if (status != RP_OK)
            return false;
        remote.offset += span.length;
        length -= span.length;
    }
    return true;
}

static bool peer_is_in(const struct soft_peer *peer, struct soft_lane_match match)
{
    const uint32_t count = atomic_load(&peer->board->domain_count);
    for (uint32_t i = 0; i < RP__MIN(count, SOFT_MAX_DOMAINS); i++)
        if ((atomic_load(&peer->board->domains[i].lane) & match.mask) == match.value)
            return !rp__soft_peer_has_exited(peer);
    return false;
}

bool rp__soft_lane_busy(struct soft_device *device, struct soft_lane_match match)
{
    RP__LIST_EACH (node, &device->peers) {
        const struct soft_peer *peer = RP__CONTAINER(node, struct soft_peer, node);
        if (peer->state == SOFT_PEER_READY && peer_is_in(peer, match))
            return true;
    }
    return false;
}

void rp__soft_lane_pause(void)
{
    usleep(LANE_PAUSE_US);
}

bool rp__soft_await_lanes(struct soft_device *device, struct soft_lane_match match)
{
    uint64_t deadline_ns = 0;
    while (rp__soft_lane_busy(device, match)) {
        const uint64_t now_ns = rp__now_ns();
        if (deadline_ns == 0)
            deadline_ns = now_ns + RP__MIN(LANE_WAIT_NS, device->stall_timeout_ns);
        if (now_ns >= deadline_ns)
            return false;
        rp__soft_lane_pause();
    }
    return true;
}
