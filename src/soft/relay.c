#include "soft/relay.h"

#include "soft/progress.h"

enum soft_reach rp__soft_fetch_relayed(struct soft_qp *qp, const rp_sge *sge,
                                       struct soft_spans *local)
{
    struct soft_relay *relay = &qp->rx.relay;
    struct soft_peer *peer = qp->binding.peer;
    struct soft_relay_note note = {.to_qp = qp->peer.qp_num};
    if (relay->state == SOFT_RELAY_IDLE) {
        note.entry = *sge;
        relay->state = SOFT_RELAY_ASKED;
        rp__soft_peer_send(peer, SOFT_RELAY_REQUEST, &note, sizeof note, -1);
    }
    if (relay->state == SOFT_RELAY_ASKED)
        return SOFT_REACH_PENDING;
    const struct soft_window *window = soft_window_find(peer, relay->segment);
    const bool copied =
        window != NULL && soft_range_within(relay->offset, sge->length, window->mapping.size) &&
        rp__soft_copy(qp, (struct soft_remote){.window = &window->mapping, .offset = relay->offset},
                      local, sge->length, SOFT_FROM_PEER);
    relay->state = SOFT_RELAY_IDLE;
    rp__soft_peer_send(peer, SOFT_RELAY_REQUEST, &note, sizeof note, -1);
    return copied ? SOFT_REACHED : SOFT_REACH_NO_WAY;
}

void rp__soft_relay_free(struct soft_qp *qp)
{
    if (qp->binding.relayed.segment != NULL)
        rp__soft_heap_free(qp->device, qp->binding.relayed);
    qp->binding.relayed.segment = NULL;
}

static void on_request(struct soft_qp *qp, struct soft_peer *peer, const rp_sge *entry)
{
    rp__soft_relay_free(qp);
    if (entry->length == 0)
        return;
    struct soft_relay_note answer = {.to_qp = qp->peer.qp_num};
    struct soft_block *block = &qp->binding.relayed;
    struct soft_spans source;
    if (rp__soft_spans_check(qp->device, qp->pd, entry, 1, 0, &source) &&
        rp__soft_heap_alloc(qp->device, entry->length, block) == RP_OK &&
        rp__soft_share_segment(peer, block->segment) == RP_OK) {
        rp__soft_spans_gather(&source, soft_block_data(*block), entry->length);
        answer.segment = block->segment->id;
        answer.offset = block->offset;
    }
    rp__soft_peer_send(peer, SOFT_RELAY, &answer, sizeof answer, -1);
}

bool rp__soft_on_relay_note(struct soft_peer *peer, const struct rp__wire_message *message)
{
    struct soft_relay_note note;
    if (!soft_decode(message, &note, sizeof note))
        return false;
    struct soft_qp *qp = soft_qp_find(peer->device, note.to_qp);
    if (qp == NULL || qp->binding.peer == NULL || !soft_gid_equal(&peer->gid, &qp->peer.gid))
        return true;
    const struct soft_hold held = soft_visit(qp->member.domain);
    if (message->type == SOFT_RELAY_REQUEST) {
        qp->binding.peer->reaches_our_process = false;
        on_request(qp, peer, &note.entry);
    } else if (qp->rx.relay.state == SOFT_RELAY_ASKED) {
        qp->rx.relay = (struct soft_relay){SOFT_RELAY_ANSWERED, note.segment, note.offset};
        rp__soft_serve_qp(qp);
    }
    soft_unlock(held);
    return true;
}
