#include "soft/mapped/segment.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/fd.h"

#define ARENA_BLOCKS_MAX 4096U
#define ARENA_BLOCKS_MIN 4U
#define RETRY_FIRST_NS (10 * RP__NS_PER_MS)
#define RETRY_LONGEST_NS (500 * RP__NS_PER_MS)

/* That a peer has been sent a segment. */
struct share {
    struct rp__list segment_node;
    struct rp__list peer_node;
    struct mapped_peer *peer;
    struct mapped_segment *segment;
    struct rp__link_ticket ticket;
};

/* ---- Sharing our segments ---- */

/* Walks both lists in step, so the cost is that of the shorter. */
static const struct share *find_share(const struct mapped_peer *peer,
                                      const struct mapped_segment *segment)
{
    for (const struct rp__list *a = peer->shares.next, *b = segment->shares.next;
         a != &peer->shares && b != &segment->shares; a = a->next, b = b->next) {
        if (RP__CONTAINER(a, struct share, peer_node)->segment == segment)
            return RP__CONTAINER(a, struct share, peer_node);
        if (RP__CONTAINER(b, struct share, segment_node)->peer == peer)
            return RP__CONTAINER(b, struct share, segment_node);
    }
    return NULL;
}

static void send_share(const struct share *share)
{
    const struct mapped_device *device = mapped_device_of(share->peer->soft.device);
    const bool invites_copies =
        share->segment == device->control_segment && device->process != NULL;
    const struct mapped_segment_message message = {
        .token = share->ticket.token,
        .size = share->segment->memory.size,
        .id = share->segment->id,
        .has_fd = share->ticket.fd >= 0,
        .process_token = invites_copies ? device->process->token() : 0,
    };
    rp__soft_peer_send(&share->peer->soft, MAPPED_SEGMENT, &message, sizeof message,
                       share->ticket.fd);
}

rp_status rp__mapped_share(struct mapped_peer *peer, struct mapped_segment *segment)
{
    const struct mapped_device *device = mapped_device_of(peer->soft.device);
    if (find_share(peer, segment) != NULL)
        return RP_OK;
    struct share *share = malloc(sizeof *share);
    if (share == NULL)
        return rp__fail_errno(ENOMEM, "cannot share memory with the peer");
    *share = (struct share){.peer = peer, .segment = segment};
    const rp_status status =
        device->memory->share(peer->soft.socket, &segment->memory, &share->ticket);
    if (status != RP_OK) {
        free(share);
        return status;
    }
    rp__list_append(&segment->shares, &share->segment_node);
    rp__list_append(&peer->shares, &share->peer_node);
    send_share(share);
    return RP_OK;
}

static void share_free(struct share *share)
{
    rp__list_remove(&share->segment_node);
    rp__list_remove(&share->peer_node);
    free(share);
}

static void stop_sharing(struct mapped_device *device, struct mapped_segment *segment)
{
    const struct mapped_segment_message message = {.id = segment->id};
    RP__LIST_EACH (node, &segment->shares) {
        struct share *share = RP__CONTAINER(node, struct share, segment_node);
        rp__soft_peer_send(&share->peer->soft, MAPPED_DROP_SEGMENT, &message, sizeof message, -1);
        device->memory->unshare(share->peer->soft.socket, share->ticket.token,
                                segment->memory.size);
        share_free(share);
    }
}

/* ---- Segments and arenas ---- */

/* Null, with `*status` set, on failure. */
static struct mapped_segment *segment_new(struct mapped_device *device, size_t block_count,
                                          rp_status *status)
{
    struct mapped_segment *segment =
        calloc(1, sizeof *segment + block_count * sizeof *segment->free_blocks);
    *status = segment == NULL ? rp__fail_errno(ENOMEM, "cannot add shared memory")
                              : rp__handles_add(&device->segments, segment, &segment->id);
    if (*status == RP_ERR_LIMIT)
        rp_fail(RP_ERR_LIMIT,
                "cannot add shared memory: the device has %u large or imported regions, the limit; "
                "use fewer, larger ones",
                MAPPED_MAX_SEGMENTS);
    if (segment == NULL || *status != RP_OK) {
        free(segment);
        return NULL;
    }
    while (block_count != 0)
        segment->free_blocks[segment->free_count++] = (uint16_t)--block_count;
    rp__list_init(&segment->shares);
    rp__list_append(&device->all_segments, &segment->node);
    return segment;
}

static void segment_free(struct mapped_device *device, struct mapped_segment *segment)
{
    stop_sharing(device, segment);
    rp__list_remove(&segment->node);
    rp__list_remove(&segment->open_node);
    if (segment->imported)
        close(segment->memory.fd);
    else
        rp__segment_destroy(&segment->memory);
    rp__handles_remove(&device->segments, segment->id);
    free(segment);
}

/* With a `block_size`, it is an arena. */
static rp_status segment_create(struct mapped_device *device, size_t size, size_t block_size,
                                struct mapped_segment **created)
{
    rp_status status;
    struct mapped_segment *segment =
        segment_new(device, block_size != 0 ? size / block_size : 0, &status);
    if (segment == NULL)
        return status;
    segment->block_size = block_size;
    status = rp__segment_create("rdmaproxy", size, &segment->memory);
    if (status == RP_OK)
        *created = segment;
    else
        segment_free(device, segment);
    return status;
}

static struct rp__list *open_arenas(struct mapped_device *device, size_t block_size)
{
    return &device->open_arenas[__builtin_ctzll(block_size)];
}

static struct mapped_block next_block(const struct rp__list *open)
{
    struct mapped_segment *arena = RP__CONTAINER(open->next, struct mapped_segment, open_node);
    return (struct mapped_block){arena,
                                 arena->free_blocks[arena->free_count - 1] * arena->block_size};
}

rp_status rp__mapped_alloc(struct mapped_device *device, size_t size, struct mapped_block *block)
{
    const size_t arena_size = device->memory->arena_size;
    /* Rounding up wastes only address space, since untouched pages are not there. */
    const size_t block_size = rp__next_power_of_two(RP__MAX(size, (size_t)getpagesize()));
    *block = (struct mapped_block){NULL, 0};
    if (block_size > arena_size / ARENA_BLOCKS_MIN || block_size >> MAPPED_SIZE_CLASSES != 0)
        return segment_create(device, size, 0, &block->segment);
    struct rp__list *open = open_arenas(device, block_size);
    if (rp__list_empty(open)) {
        struct mapped_segment *arena = NULL;
        const rp_status status = segment_create(
            device, RP__MIN(arena_size, block_size * ARENA_BLOCKS_MAX), block_size, &arena);
        if (arena == NULL)
            return status;
        rp__list_append(open, &arena->open_node);
    }
    *block = next_block(open);
    if (--block->segment->free_count == 0)
        rp__list_remove(&block->segment->open_node);
    return RP_OK;
}

void rp__mapped_prefault(struct mapped_device *device, size_t block_size)
{
    const struct rp__list *open = open_arenas(device, block_size);
    if (!rp__list_empty(open))
        *mapped_block_data(next_block(open)) = 0;
}

rp_status rp__mapped_import(struct mapped_device *device, int fd, uint64_t offset, size_t length,
                            struct mapped_block *block)
{
    /* Peers map only this part of the file, from a boundary that lets them use huge pages. */
    struct stat file;
    if (fstat(fd, &file) != 0)
        return rp__fail_errno(errno, "cannot import descriptor %d", fd);
    const size_t lead = offset % RP__MAX((uint64_t)file.st_blksize, RP__HUGE_PAGE);
    const int copy = rp__fd_dup(fd);
    if (copy < 0)
        return rp__fail_errno(errno, "cannot keep the descriptor of an imported region");
    rp_status status;
    *block = (struct mapped_block){segment_new(device, 0, &status), lead};
    if (block->segment == NULL) {
        close(copy);
        return status;
    }
    block->segment->imported = true;
    block->segment->memory =
        (struct rp__segment){.size = lead + length, .fd = copy, .start = offset - lead};
    return RP_OK;
}

static bool has_live_blocks(const struct mapped_segment *arena)
{
    return (arena->free_count + arena->abandoned) * arena->block_size < arena->memory.size;
}

/* Peers may keep their mappings a while longer, but not the pages. A link that pins the pages would
 * go on using the old ones, so there they are only zeroed. */
void rp__mapped_clear(const struct mapped_device *device, struct mapped_block block)
{
    if (device->memory->coherent)
        rp__segment_discard(&block.segment->memory, block.offset, mapped_block_size(block));
    else
        memset(mapped_block_data(block), 0, block.segment->block_size);
}

void rp__mapped_free(struct mapped_device *device, struct mapped_block block)
{
    if (block.segment != NULL && !block.segment->imported)
        rp__mapped_clear(device, block);
    rp__mapped_free_cleared(device, block);
}

/* Whether any process has touched this part of a segment; true if the kernel cannot tell. */
static bool has_pages(const struct mapped_segment *segment, size_t start, size_t end)
{
    const off_t first = lseek(segment->memory.fd, (off_t)start, SEEK_DATA);
    return first < 0 ? errno != ENXIO : (size_t)first < end;
}

/* Zeroing the first page costs far less than giving it back and faulting it in again. */
void rp__mapped_free_ring(struct mapped_device *device, struct mapped_block block)
{
    const size_t page = (size_t)getpagesize();
    if (block.segment == NULL || !device->memory->coherent ||
        has_pages(block.segment, block.offset + page, block.offset + mapped_block_size(block))) {
        rp__mapped_free(device, block);
        return;
    }
    memset(mapped_block_data(block), 0, page);
    rp__mapped_free_cleared(device, block);
}

void rp__mapped_free_cleared(struct mapped_device *device, struct mapped_block block)
{
    struct mapped_segment *segment = block.segment;
    if (segment == NULL)
        return;
    if (segment->block_size == 0) {
        segment_free(device, segment);
        return;
    }
    struct rp__list *open = open_arenas(device, segment->block_size);
    segment->free_blocks[segment->free_count++] = (uint16_t)(block.offset / segment->block_size);
    if (!rp__list_linked(&segment->open_node))
        rp__list_append(open, &segment->open_node);
    /* One empty arena of each size stays, so that a loop of allocating and freeing makes none. */
    const bool has_sibling = open->next != open->prev;
    if (!has_live_blocks(segment) && (has_sibling || segment->abandoned != 0))
        segment_free(device, segment);
}

void rp__mapped_abandon(struct mapped_device *device, struct mapped_block block)
{
    block.segment->abandoned++;
    if (!has_live_blocks(block.segment))
        segment_free(device, block.segment);
}

rp_status rp__mapped_segments_open(struct mapped_device *device)
{
    rp__handles_init(&device->segments, MAPPED_MAX_SEGMENTS, MAPPED_SEGMENT_GENERATION_BITS);
    rp__list_init(&device->all_segments);
    for (size_t i = 0; i < MAPPED_SIZE_CLASSES; i++)
        rp__list_init(&device->open_arenas[i]);
    const rp_status status =
        segment_create(device, mapped_control_size(device->memory), 0, &device->control_segment);
    if (device->control_segment != NULL)
        device->control = (struct mapped_control *)(void *)device->control_segment->memory.base;
    return status;
}

void rp__mapped_segments_close(struct mapped_device *device)
{
    RP__LIST_EACH (node, &device->all_segments)
        segment_free(device, RP__CONTAINER(node, struct mapped_segment, node));
    rp__handles_destroy(&device->segments);
}

/* ---- Mapping a peer's segments ---- */

static void mapping_free(const struct mapped_peer *peer, struct mapped_mapping *mapping)
{
    if (mapping != NULL && mapping->range.size != 0)
        mapped_device_of(peer->soft.device)->memory->unmap(&mapping->range);
    free(mapping);
}

/* Takes `mapping`, which may be null, also on failure. */
static rp_status replace_mapping(struct mapped_peer *peer, uint32_t id,
                                 struct mapped_mapping *mapping)
{
    const uint32_t index = MAPPED_SEGMENT_INDEX(id);
    struct mapped_mapping *old = peer->mappings[index];
    if (old != NULL && old->users != 0) {
        mapping_free(peer, mapping);
        return rp_fail(RP_ERR_PROTOCOL, "the peer took back memory that is still in use");
    }
    peer->mappings[index] = mapping;
    peer->mapping_count = RP__MAX(peer->mapping_count, index + 1);
    if (old != NULL)
        rp__soft_quiesce(peer->soft.device);
    mapping_free(peer, old);
    return RP_OK;
}

/* `*mapping` is null if memory is short. If it is empty, the status says why. */
static rp_status map(struct mapped_peer *peer, const struct mapped_segment_message *message,
                     struct mapped_mapping **mapping)
{
    const struct rp__link_ticket ticket = {
        .token = message->token,
        .fd = message->has_fd != 0 ? rp__wire_take_fd(peer->soft.wire) : -1};
    rp_status status = RP_OK;
    *mapping = calloc(1, sizeof **mapping);
    if (*mapping == NULL) {
        status = rp__fail_errno(ENOMEM, "cannot map the peer's memory");
    } else {
        (*mapping)->id = message->id;
        if (message->size != 0)
            status =
                mapped_device_of(peer->soft.device)
                    ->memory->map(peer->soft.socket, &ticket, message->size, &(*mapping)->range);
    }
    if (ticket.fd >= 0)
        close(ticket.fd);
    return status;
}

rp_status rp__mapped_on_control_block(struct mapped_peer *peer,
                                      const struct rp__wire_message *wire_message)
{
    const struct mapped_device *device = mapped_device_of(peer->soft.device);
    struct mapped_segment_message message;
    if (wire_message->type != MAPPED_SEGMENT ||
        !soft_decode(wire_message, &message, sizeof message) ||
        message.size < mapped_control_size(device->memory))
        return rp_fail(RP_ERR_PROTOCOL, "the peer did not send its key table");
    peer->mappings = calloc(MAPPED_MAX_SEGMENTS, sizeof *peer->mappings);
    if (peer->mappings == NULL)
        return rp__fail_errno(ENOMEM, "cannot map the peer's memory");
    struct mapped_mapping *mapping;
    const rp_status status = map(peer, &message, &mapping);
    if (mapping == NULL || status != RP_OK) {
        free(mapping);
        return status;
    }
    mapping->users = 1;
    peer->key_mask = mapped_key_capacity(device->memory) - 1;
    peer->control = (struct mapped_control *)(void *)mapping->range.base;
    peer->we_reach_process = device->process != NULL && message.process_token != 0 &&
                             device->process->probe(peer->soft.socket, message.process_token);
    if (peer->we_reach_process)
        rp__soft_peer_send(&peer->soft, MAPPED_CAN_READ, NULL, 0, -1);
    RP_LOG(peer->we_reach_process ? RP_LOG_INFO : RP_LOG_PERF,
           "%s: met process %d; its registered memory is %s", device->soft.base.info.name,
           peer->soft.socket->pid,
           peer->we_reach_process ? "copied directly" : "staged through shared memory");
    return replace_mapping(peer, message.id, mapping);
}

static bool is_shortage(rp_status status)
{
    return status == RP_ERR_NO_MEMORY || status == RP_ERR_NO_RESOURCES;
}

static void ask_again(struct rp__timer *timer)
{
    struct mapped_peer *peer = RP__CONTAINER(timer, struct mapped_peer, retry_timer);
    for (uint32_t i = 0; i < peer->mapping_count; i++) {
        const struct mapped_mapping *mapping = peer->mappings[i];
        if (mapping == NULL || !mapping->retrying)
            continue;
        const struct mapped_segment_message message = {.id = mapping->id, .retry = 1};
        rp__soft_peer_send(&peer->soft, MAPPED_WANT_SEGMENT, &message, sizeof message, -1);
    }
}

/* Pauses longer each time that the same segment fails `again`. */
static void retry_later(struct mapped_peer *peer, bool again)
{
    peer->retry_timer.fire = ask_again;
    peer->retry_ns = again ? RP__MIN(2 * peer->retry_ns, RETRY_LONGEST_NS) : RETRY_FIRST_NS;
    rp__timer_start(peer->soft.device->base.loop, &peer->retry_timer, peer->retry_ns);
}

static rp_status on_segment(struct mapped_peer *peer, const struct mapped_segment_message *message)
{
    struct mapped_mapping *mapping;
    const rp_status status = map(peer, message, &mapping);
    const struct mapped_mapping *present = peer->mappings[MAPPED_SEGMENT_INDEX(message->id)];
    const bool same = present != NULL && present->id == message->id;
    if (status != RP_OK && status != RP_ERR_DISCONNECTED && !same)
        RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
    /* With no record of the segment, a QP whose ring is in it would wait in vain. */
    if (mapping == NULL)
        return status;
    /* Neither a repeat nor a late refusal may displace a segment that is mapped. */
    if (present != NULL && present->range.size != 0 && (same || message->size == 0)) {
        mapping_free(peer, mapping);
        return RP_OK;
    }
    mapping->retrying = is_shortage(status) || (message->size == 0 && message->retry != 0);
    if (mapping->retrying)
        retry_later(peer, same && present->retrying);
    return replace_mapping(peer, message->id, mapping);
}

static void on_want(struct mapped_peer *peer, const struct mapped_segment_message *request)
{
    struct mapped_segment *segment =
        rp__handles_find(&mapped_device_of(peer->soft.device)->segments, request->id);
    const struct share *share = segment != NULL ? find_share(peer, segment) : NULL;
    if (share != NULL && request->retry != 0)
        send_share(share);
    const rp_status status = segment != NULL ? rp__mapped_share(peer, segment) : RP_ERR_NOT_FOUND;
    if (status == RP_OK || status == RP_ERR_DISCONNECTED)
        return;
    if (segment != NULL && request->retry == 0)
        RP_LOG(RP_LOG_ERROR, "%s", rp_last_error());
    const struct mapped_segment_message refusal = {.id = request->id, .retry = is_shortage(status)};
    rp__soft_peer_send(&peer->soft, MAPPED_SEGMENT, &refusal, sizeof refusal, -1);
}

rp_status rp__mapped_on_segment_message(struct mapped_peer *peer,
                                        const struct rp__wire_message *wire_message)
{
    struct mapped_segment_message message;
    if (!soft_decode(wire_message, &message, sizeof message))
        return rp__soft_malformed(wire_message);
    if (wire_message->type == MAPPED_SEGMENT)
        return on_segment(peer, &message);
    if (wire_message->type == MAPPED_WANT_SEGMENT)
        on_want(peer, &message);
    else if (mapped_mapping_find(peer, message.id) != NULL)
        return replace_mapping(peer, message.id, NULL);
    return RP_OK;
}

void rp__mapped_segments_lose_peer(struct mapped_peer *peer)
{
    rp__timer_stop(&peer->retry_timer);
    RP__LIST_EACH (node, &peer->shares)
        share_free(RP__CONTAINER(node, struct share, peer_node));
    for (uint32_t i = 0; i < peer->mapping_count; i++)
        mapping_free(peer, peer->mappings[i]);
    free((void *)peer->mappings);
}
