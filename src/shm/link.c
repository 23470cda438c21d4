/* The link's table, and the mapping of a peer's segments. Nothing here has state. */
#include "shm/shm.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

static rp_status probe(uint32_t *node)
{
    *node = 0;
    return RP_OK;
}

static rp_status share(struct rp__link_socket *socket, const struct rp__segment *segment,
                       struct rp__link_ticket *ticket)
{
    (void)socket;
    *ticket = (struct rp__link_ticket){.token = segment->start, .fd = segment->fd};
    return RP_OK;
}

/* A descriptor that has been sent cannot be taken back. */
static void unshare_nothing(struct rp__link_socket *socket, uint64_t token, size_t size)
{
    (void)socket;
    (void)token;
    (void)size;
}

static rp_status map(struct rp__link_socket *socket, const struct rp__link_ticket *ticket,
                     size_t size, struct rp__link_mapping *mapping)
{
    uint8_t *base = NULL;
    const rp_status status = rp__segment_map_sealed(ticket->fd, ticket->token, size, &base);
    if (status == RP_OK)
        *mapping = (struct rp__link_mapping){.socket = socket, .base = base, .size = size};
    return status;
}

static void unmap(struct rp__link_mapping *mapping)
{
    munmap(mapping->base, mapping->size);
    mapping->base = NULL;
}

static rp_status write_mapping(const struct rp__link_mapping *mapping, size_t offset,
                               const uint8_t *source, size_t length)
{
    const size_t body = rp__link_before_last_word(length);
    memcpy(mapping->base + offset, source, body);
    atomic_thread_fence(memory_order_release);
    memcpy(mapping->base + offset + body, source + body, length - body);
    return RP_OK;
}

static rp_status read_mapping(const struct rp__link_mapping *mapping, size_t offset,
                              uint8_t *destination, size_t length)
{
    memcpy(destination, mapping->base + offset, length);
    return RP_OK;
}

/* Cached memory needs no more than the release stores that callers make anyway. */
static void flush(void)
{
    atomic_signal_fence(memory_order_release);
}

static const struct rp__link_memory memory = {
    .coherent = true,
    .arena_size = (size_t)64 << 20,
    .share = share,
    .unshare = unshare_nothing,
    .map = map,
    .unmap = unmap,
    .write = write_mapping,
    .read = read_mapping,
    .flush = flush,
};

const struct rp__link rp__shm_link = {
    .name = "shm",
    .layer = RP_LINK_SHM,
    .memory = &memory,
    .process = &rp__shm_process,
    .groups = &rp__shm_groups,
    .probe = probe,
    .look_up = rp__shm_look_up,
    .listen = rp__shm_listen,
    .accept = rp__shm_accept,
    .dial = rp__shm_dial,
    .finish_dial = rp__shm_finish_dial,
    .close = rp__shm_close,
    .send = rp__shm_send,
    .recv = rp__shm_recv,
};
