#include "soft/window.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "soft/binding.h"
#include "soft/domain.h"

struct share {
    struct rp__list segment_node;
    struct rp__list peer_node;
    struct soft_peer *peer;
    uint64_t token;
};

rp_status rp__soft_share_segment(struct soft_peer *peer, struct soft_segment *segment)
{
    RP__LIST_EACH (node, &segment->shares)
        if (RP__CONTAINER(node, struct share, segment_node)->peer == peer)
            return RP_OK;
    struct share *share = malloc(sizeof *share);
    if (share == NULL)
        return rp__fail_errno(ENOMEM, "cannot share memory with the peer");
    struct rp__link_ticket ticket;
    const rp_status status = peer->device->link->share(peer->socket, &segment->memory, &ticket);
    if (status != RP_OK) {
        free(share);
        return status;
    }
    *share = (struct share){.peer = peer, .token = ticket.token};
    rp__list_append(&segment->shares, &share->segment_node);
    rp__list_append(&peer->shares, &share->peer_node);
    const struct soft_segment_note note = {
        .token = ticket.token,
        .size = segment->memory.size,
        .id = segment->id,
        .has_fd = ticket.fd >= 0,
    };
    rp__soft_peer_send(peer, SOFT_SEGMENT, &note, sizeof note, ticket.fd);
    return RP_OK;
}

static void share_free(struct share *share)
{
    rp__list_remove(&share->segment_node);
    rp__list_remove(&share->peer_node);
    free(share);
}

void rp__soft_unshare_segment(struct soft_segment *segment)
{
    RP__LIST_EACH (node, &segment->shares) {
        struct share *share = RP__CONTAINER(node, struct share, segment_node);
        struct soft_peer *peer = share->peer;
        const struct soft_segment_note note = {.id = segment->id};
        rp__soft_peer_send(peer, SOFT_DROP_SEGMENT, &note, sizeof note, -1);
        peer->device->link->unshare(peer->socket, share->token, segment->memory.size);
        share_free(share);
    }
}

static void window_free(struct soft_peer *peer, struct soft_window *window)
{
    if (window != NULL && window->mapping.size != 0)
        peer->device->link->detach(&window->mapping);
    free(window);
}

/* False if the peer is trying to take away a mailbox or its board. */
static bool replace_window(struct soft_peer *peer, uint32_t id, struct soft_window *window)
{
    const uint32_t index = SOFT_SEGMENT_INDEX(id);
    struct soft_window *old = peer->windows[index];
    if (old != NULL &&
        (old->mapping.base == (uint8_t *)peer->board || rp__soft_binding_uses_window(peer, old)))
        return false;
    peer->windows[index] = window;
    peer->window_high_water = RP__MAX(peer->window_high_water, index + 1);
    if (old != NULL)
        rp__soft_quiesce(peer->device);
    window_free(peer, old);
    return true;
}

/* Without a window there is no memory; with an empty one, the status says why it is empty. */
static rp_status attach(struct soft_peer *peer, const struct soft_segment_note *note,
                        struct soft_window **window)
{
    const struct rp__link_ticket ticket = {
        .token = note->token, .fd = note->has_fd != 0 ? rp__wire_take_fd(&peer->wire) : -1};
    rp_status status = RP_OK;
    *window = calloc(1, sizeof **window);
    if (*window == NULL) {
        status = rp__fail_errno(ENOMEM, "cannot map the peer's memory");
    } else {
        (*window)->id = note->id;
        if (note->size != 0)
            status =
                peer->device->link->attach(peer->socket, &ticket, note->size, &(*window)->mapping);
    }
    if (ticket.fd >= 0)
        close(ticket.fd);
    return status;
}

rp_status rp__soft_on_board(struct soft_peer *peer, const struct rp__wire_message *message)
{
    struct soft_segment_note note;
    if (message->type != SOFT_SEGMENT || !soft_decode(message, &note, sizeof note) ||
        note.size < soft_board_size(peer->device->link))
        return rp_fail(RP_ERR_PROTOCOL, "the peer did not send its key table");
    peer->windows = rp__soft_pointer_table_new(SOFT_MAX_SEGMENTS);
    if (peer->windows == NULL)
        return RP_ERR_NO_MEMORY;
    struct soft_window *window;
    const rp_status status = attach(peer, &note, &window);
    if (window == NULL || status != RP_OK) {
        free(window);
        return status;
    }
    replace_window(peer, note.id, window);
    peer->key_mask = soft_key_capacity(peer->device->link) - 1;
    peer->board = (struct soft_board *)(void *)window->mapping.base;
    return RP_OK;
}

static bool on_segment(struct soft_peer *peer, const struct soft_segment_note *note)
{
    struct soft_window *window;
    const rp_status status = attach(peer, note, &window);
    if (status != RP_OK && status != RP_ERR_DISCONNECTED)
        RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
    /* It may have held a mailbox, whose QP would wait in vain. */
    if (window == NULL || status == RP_ERR_NO_RESOURCES) {
        free(window);
        peer->broken = true;
        return true;
    }
    /* A late refusal must not displace the segment that has since taken the index. */
    const struct soft_window *present = peer->windows[SOFT_SEGMENT_INDEX(note->id)];
    if (note->size == 0 && present != NULL && present->mapping.size != 0) {
        free(window);
    } else if (!replace_window(peer, note->id, window)) {
        window_free(peer, window);
        return false;
    }
    rp__soft_binding_resume_waiters(peer);
    return true;
}

static void on_want(struct soft_peer *peer, uint32_t id)
{
    struct soft_segment *segment = rp__soft_segment_find(peer->device, id);
    const rp_status status =
        segment != NULL ? rp__soft_share_segment(peer, segment) : RP_ERR_NOT_FOUND;
    if (status == RP_OK || status == RP_ERR_DISCONNECTED)
        return;
    if (segment != NULL)
        RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
    const struct soft_segment_note refusal = {.id = id};
    rp__soft_peer_send(peer, SOFT_SEGMENT, &refusal, sizeof refusal, -1);
}

bool rp__soft_on_segment_note(struct soft_peer *peer, const struct rp__wire_message *message)
{
    struct soft_segment_note note;
    if (!soft_decode(message, &note, sizeof note))
        return false;
    if (message->type == SOFT_SEGMENT)
        return on_segment(peer, &note);
    if (message->type == SOFT_WANT_SEGMENT) {
        on_want(peer, note.id);
        return true;
    }
    return soft_window_find(peer, note.id) == NULL || replace_window(peer, note.id, NULL);
}

void rp__soft_windows_close(struct soft_peer *peer)
{
    RP__LIST_EACH (node, &peer->shares)
        share_free(RP__CONTAINER(node, struct share, peer_node));
    for (uint32_t i = 0; i < peer->window_high_water; i++)
        window_free(peer, peer->windows[i]);
    free((void *)peer->windows);
}
