#include "proxy/client/rings.h"

#include "base/api.h"
#include "proxy/client/calls.h"
#include "proxy/client/qp.h"

void rp__proxy_ring_doorbell(struct proxy_device *device)
{
    if (device->posts.flush == NULL)
        atomic_store_explicit(&device->shared->client_cpu, rp__cpu_mark(), memory_order_relaxed);
    rp__proxy_send_doorbell(device);
}

/* Yielding to anyone else would lose a whole time slice for nothing. */
bool rp__proxy_yield_to_daemon(const struct proxy_device *device)
{
    const struct rp__proxy_shared *shared = device->shared;
    return device->posts.flush == NULL &&
           (atomic_load_explicit(&shared->sleep_sequence, memory_order_relaxed) & 1) == 0 &&
           atomic_load_explicit(&shared->daemon_cpu, memory_order_relaxed) == rp__cpu_mark() &&
           sched_yield() == 0;
}

static void set_needs_room(struct proxy_device *device, bool needs_room)
{
    device->needs_room = needs_room;
    atomic_store_explicit(&device->shared->client_needs_room, needs_room, memory_order_relaxed);
}

/* The daemon wakes a client that needs room before it sleeps, and it may be asleep by now. */
bool rp__proxy_wait_for_room(struct proxy_device *device)
{
    if (!device->needs_room) {
        set_needs_room(device, true);
        wake_daemon(device);
    }
    return false;
}

void rp__proxy_advance(struct proxy_device *device)
{
    const uint32_t position = device->posts.position;
    if (device->needs_room)
        set_needs_room(device, false);
    RP__LIST_EACH (node, &device->stalled_receives)
        rp__recv_queue_advance(RP__CONTAINER(node, struct recv_queue, stalled));
    RP__LIST_EACH (node, &device->stalled_sends)
        rp__send_queue_advance(RP__CONTAINER(node, struct proxy_qp, sends.stalled));
    if (device->posts.position != position)
        wake_daemon(device);
}

/* A completion whose queue is gone finds nothing, and is dropped. */
static void route(struct proxy_device *device, union rp__entry *entry)
{
    const uint32_t cq_handle = (uint32_t)entry->words[RP__COMPLETION_CQ_WORD];
    const uint32_t handle = (uint32_t)(entry->wc.id >> RP__PROXY_TAG_BITS);
    const uint32_t kind = (uint32_t)entry->wc.id >> TAG_PLACE_BITS;
    const uint32_t place = (uint32_t)entry->wc.id & TAG_PLACE_MASK;
    entry->words[RP__COMPLETION_CQ_WORD] = 0;
    entry->words[RP__COMPLETION_CQ_WORD + 1] = 0;
    if (kind == TAG_SRQ) {
        struct proxy_srq *srq = rp__handles_find(&device->mirrors[RP__PROXY_SRQ], handle);
        if (srq != NULL)
            rp__recv_queue_complete(&srq->receives, place,
                                    rp__handles_find(&device->mirrors[RP__PROXY_CQ], cq_handle),
                                    &entry->wc);
        return;
    }
    struct proxy_qp *qp = rp__handles_find(&device->mirrors[RP__PROXY_QP], handle);
    if (RP__UNLIKELY(qp == NULL))
        return;
    if (kind == TAG_SEND)
        rp__send_queue_complete(qp, place, &entry->wc);
    else
        rp__recv_queue_complete(&qp->receives, place, (struct proxy_cq *)qp->base.attr.recv_cq,
                                &entry->wc);
}

void rp__proxy_take_completions(struct proxy_device *device)
{
    if (RP__UNLIKELY(device->abandoned))
        return;
    union rp__entry entry;
    struct rp__entry_head head;
    uint32_t taken = 0;
    for (; taken < RP__RING_CELLS &&
           rp__ring_read(&device->completions, &head, &entry) == RP__RING_ENTRY;
         taken++)
        route(device, &entry);
    if (taken != 0)
        rp__ring_release(&device->completions);
    const bool stalled =
        !rp__list_empty(&device->stalled_sends) || !rp__list_empty(&device->stalled_receives);
    if (RP__UNLIKELY(device->needs_room
                         ? taken != 0 || rp__ring_has_room(&device->posts, RP__ENTRY_CELLS_MAX)
                         : taken != 0 && stalled))
        rp__proxy_advance(device);
}

void rp__proxy_catch_up(struct proxy_device *device)
{
    rp__lock_visit(&device->lock);
    rp__proxy_take_completions(device);
    rp__unlock(&device->lock, NULL);
}

rp_status rp__proxy_collect(struct proxy_device *device, uint32_t cq_handle)
{
    /* A peer that never stops sending must not keep the caller here. */
    const uint32_t rounds_max = 1 + device->base.info.max_cq_depth / RP__RING_CELLS;
    struct rp__proxy_call call;
    struct rp__proxy_reply reply = {.more = true};
    for (uint32_t round = 0; reply.more && round < rounds_max; round++) {
        RP__TRY(rp__proxy_call(device, rp__proxy_prepare(&call, RP__PROXY_CQ_COLLECT, cq_handle),
                               &reply));
        rp__proxy_catch_up(device);
    }
    return RP_OK;
}
