#include "soft/stream/connection.h"

#include <stdio.h>

#include "base/error.h"

#define BACKLOG_LIMIT (16U << 20)
/* A queue of this size takes any one datagram, and is no part of the backlog. */
#define QUEUE_ALLOWANCE (4 * SOFT_MTU)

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

static void set_backlog(struct stream_peer *peer, uint32_t bytes)
{
    struct stream_backlog *backlog = &stream_device_of(peer->soft.device)->backlog;
    backlog->bytes += bytes - peer->backlog_bytes;
    peer->backlog_bytes = bytes;
    if (bytes == 0)
        rp__list_remove(&peer->backlog_node);
    else if (!rp__list_linked(&peer->backlog_node))
        rp__list_append(&backlog->connections, &peer->backlog_node);
}

void rp__stream_abandon_output(struct stream_peer *peer)
{
    peer->send_failed = true;
    rp__stream_output_clear(&peer->output);
    set_backlog(peer, 0);
}

/* The cause is this thread's error message. */
static RP__COLD void give_up(struct stream_peer *peer, rp_status status)
{
    rp__stream_abandon_output(peer);
    rp__stream_fail(peer, rp_fail(status, "giving up on %s: %s", rp__stream_address(peer).text,
                                  rp_last_error()));
}

void rp__stream_limit_backlog(struct stream_peer *peer)
{
    const bool counts = peer->output.capacity > QUEUE_ALLOWANCE && stream_is_stranger(peer);
    if (RP__LIKELY(!counts && peer->backlog_bytes == 0))
        return;
    if (counts && (stream_output_size(&peer->output) == 0 || peer->send_failed))
        rp__stream_output_clear(&peer->output);
    set_backlog(peer, counts ? peer->output.capacity : 0);
    const struct stream_backlog *backlog = &stream_device_of(peer->soft.device)->backlog;
    while (backlog->bytes > BACKLOG_LIMIT) {
        struct stream_peer *oldest =
            RP__CONTAINER(backlog->connections.next, struct stream_peer, backlog_node);
        if (stream_is_stranger(oldest))
            give_up(oldest, rp__fail_static(RP_ERR_LIMIT, "it is behind in reading its answers, "
                                                          "and others need the room"));
        else
            set_backlog(oldest, 0);
    }
}

static void check_queued(struct stream_peer *peer, rp_status status)
{
    if (RP__LIKELY(status == RP_OK))
        rp__stream_limit_backlog(peer);
    else
        give_up(peer, status);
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
