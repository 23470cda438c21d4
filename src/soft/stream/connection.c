#include "soft/stream/connection.h"

#include <stdio.h>

struct stream_address_text rp__stream_address(const struct stream_peer *peer)
{
    struct stream_address_text result;
    rp__link_format(stream_network(peer)->remote_address(peer->soft.socket), result.text);
    return result;
}

void rp__stream_park(struct stream_peer *peer)
{
    if (!rp__list_linked(&peer->parked_node) && peer->open)
        rp__list_append(&stream_device_of(peer->soft.device)->parked, &peer->parked_node);
}

void rp__stream_fail(struct stream_peer *peer, rp_status status)
{
    if (peer->failure == RP_OK) {
        peer->failure = status;
        snprintf(peer->cause, sizeof peer->cause, "%s", rp_last_error());
    }
    rp__stream_park(peer);
}

/* Frames that follow a lost one would be misread, so nothing more is sent. */
static void check_queued(struct stream_peer *peer, rp_status status)
{
    if (RP__LIKELY(status == RP_OK))
        return;
    peer->send_failed = true;
    rp__stream_fail(peer, rp_fail(status, "giving up on %s: %s", rp__stream_address(peer).text,
                                  rp_last_error()));
}

void rp__stream_queue(struct stream_peer *peer, const struct stream_frame *frame,
                      const void *payload)
{
    check_queued(peer, rp__stream_output_add_bytes(&peer->output, frame, payload));
    stream_mark_busy(peer);
}

void rp__stream_queue_data(struct stream_qp *qp, const struct stream_frame *frame,
                           struct rp__iov *source)
{
    struct stream_peer *peer = qp->peer;
    check_queued(peer, rp__stream_output_add(&peer->output, frame, source));
    if (frame->length <= STREAM_COPY_MAX)
        return;
    peer->payload_qp = qp;
    peer->payload_sequence = frame->sequence;
    peer->payload_is_request = frame->type == STREAM_REQUEST;
    if (!rp__list_linked(&peer->sending_node))
        rp__list_append(&stream_device_of(peer->soft.device)->sending, &peer->sending_node);
}

void rp__stream_release_payload(struct stream_peer *peer)
{
    check_queued(peer, rp__stream_output_copy_payload(&peer->output));
    peer->payload_qp = NULL;
    rp__list_remove(&peer->sending_node);
}

bool rp__stream_is_same_device(const struct stream_peer *own, const struct stream_peer *accepted)
{
    return own->open && own->identity.by_endpoint && accepted->open &&
           !accepted->soft.socket->dialled &&
           rp__digest_equal(&own->identity.token_hash, &accepted->identity.token_hash);
}

bool rp__stream_is_partner(const struct stream_qp *qp, const struct stream_peer *arrival,
                           const struct stream_frame *frame)
{
    const struct stream_peer *own = qp->peer;
    if (own == NULL || frame->from_qp != qp->soft.peer.qp_num)
        return false;
    return own == arrival || rp__stream_is_same_device(own, arrival);
}
