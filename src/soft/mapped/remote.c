#include "soft/mapped/remote.h"

#include "base/api.h"
#include "soft/mapped/marks.h"
#include "soft/responder.h"

/* On a link that is not coherent, and so has no compare-and-swap, `has_more_writers` starts set. */
static void add_writer(struct mapped_qp *qp, struct mapped_key *entry)
{
    if (mapped_memory_of(qp)->coherent) {
        for (size_t i = 0; i < MAPPED_KEY_WRITERS; i++) {
            uint32_t vacant = 0;
            if (atomic_load(&entry->writers[i]) == 0 &&
                atomic_compare_exchange_strong(&entry->writers[i], &vacant, qp->remote_id))
                return;
        }
        if (atomic_load(&entry->has_more_writers) == 0)
            atomic_store(&entry->has_more_writers, 1);
    }
    rp__mapped_mark_remote(qp);
}

static void announce_write(struct mapped_qp *qp, uint32_t key)
{
    struct mapped_key *entry = mapped_peer_key(qp, key);
    atomic_store_explicit(&qp->remote->hazard, key, memory_order_relaxed);
    if (!mapped_memory_of(qp)->coherent)
        mapped_memory_of(qp)->flush();
    mapped_full_fence();
    if (!mapped_is_writer(qp, entry) && atomic_load(&entry->key) == key)
        add_writer(qp, entry);
}

enum mapped_lookup rp__mapped_enter(struct mapped_qp *qp, rp_sge range, uint32_t access,
                                    struct mapped_place *place)
{
    if ((access & (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)) != 0)
        announce_write(qp, range.lkey);
    const enum mapped_lookup result = mapped_look_up(qp, range, access, place);
    if (RP__LIKELY(result != MAPPED_PENDING))
        return result;
    if (atomic_exchange(&qp->wanted_segment, place->segment) != place->segment) {
        const struct mapped_segment_message message = {.id = place->segment};
        qp->peer->segment_wanted = true;
        /* One that is here, but could not be mapped, is asked for by a timer. */
        if (mapped_mapping_find(qp->peer, place->segment) == NULL)
            rp__soft_peer_send(&qp->peer->soft, MAPPED_WANT_SEGMENT, &message, sizeof message, -1);
    }
    /* The segment may have come just before the service thread could see that this QP waits. */
    return mapped_look_up(qp, range, access, place);
}

static rp_status copy_span(struct mapped_qp *qp, struct mapped_place place,
                           struct rp__iov_span span, enum mapped_direction direction)
{
    const struct mapped_device *device = mapped_device_of(qp->soft.device);
    if (place.range != NULL)
        return direction == MAPPED_TO_PEER
                   ? device->memory->write(place.range, place.offset, span.data, span.length)
                   : device->memory->read(place.range, place.offset, span.data, span.length);
    struct rp__link_socket *socket = qp->peer->soft.socket;
    const rp_status status =
        direction == MAPPED_TO_PEER
            ? device->process->write(socket, place.offset, span.data, span.length)
            : device->process->read(socket, place.offset, span.data, span.length);
    if (status != RP_OK && status != RP_ERR_BAD_MEMORY) {
        RP_LOG(RP_LOG_PERF, "%s; staging from now on", rp_last_error());
        qp->peer->we_reach_process = false;
    }
    return status;
}

/* Fills memory that only the kernel may touch from a mapping of the peer's. */
static RP__NOINLINE rp_status fetch_screened(struct mapped_qp *qp, struct mapped_place place,
                                             struct rp__iov *target, uint32_t length)
{
    const struct rp__link_memory *memory = mapped_memory_of(qp);
    if (memory->coherent)
        return rp__soft_store_screened(&qp->soft, target, place.range->base + place.offset, length)
                   ? RP_OK
                   : RP_ERR_BAD_MEMORY;
    uint8_t piece[1024];
    for (uint32_t done = 0, part; done < length; done += part) {
        /* Only the first piece is short, so that the last word is never split. */
        part = (length - done - 1) % (uint32_t)sizeof piece + 1;
        RP__TRY(memory->read(place.range, place.offset + done, piece, part));
        if (!rp__soft_store_screened(&qp->soft, target, piece, part))
            return RP_ERR_BAD_MEMORY;
    }
    return RP_OK;
}

rp_status rp__mapped_copy(struct mapped_qp *qp, struct mapped_place place, struct rp__iov *local,
                          size_t length, enum mapped_direction direction)
{
    if (RP__UNLIKELY(local->screened_key != 0) && place.range != NULL)
        return fetch_screened(qp, place, local, (uint32_t)length);
    rp_status status = RP_OK;
    rp__dma_begin();
    while (length != 0 && status == RP_OK) {
        const struct rp__iov_span span = rp__iov_take(local, length);
        status = copy_span(qp, place, span, direction);
        place.offset += span.length;
        length -= span.length;
    }
    rp__dma_end();
    return status;
}
