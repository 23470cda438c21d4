/* Sharing memory: SCIF's registered windows, their mappings, and DMA to and from them. This file
 * owns the index of the process's mappings, under `index_mutex`. */
#include "scif/scif.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/api.h"
#include "base/mutex.h"
#include "base/thread.h"

/* Below these, setting up DMA costs more than the processor's own copy. Stores to a card combine,
 * but each load is a round trip over PCIe. */
#define MAPPED_WRITE_MAX 1024
#define MAPPED_READ_MAX 64

typedef int transfer_call(int endpoint, void *addr, size_t length, off_t offset, int flags);

struct range {
    uintptr_t start;
    uintptr_t end;
};

/* The driver cannot pin a mapping, so one cannot be the local side of DMA. This tree of ranges
 * tells such memory from any other. */
static pthread_mutex_t index_mutex = PTHREAD_MUTEX_INITIALIZER;
static void *index_root;

/* Ranges that overlap are equal. */
static int compare_ranges(const void *first, const void *second)
{
    const struct range *a = first;
    const struct range *b = second;
    return (a->start >= b->end) - (a->end <= b->start);
}

/* A forked child does not inherit the mappings. */
static void index_forget(void)
{
    tdestroy(index_root, free);
    index_root = NULL;
}

static void index_lock(void)
{
    static struct rp__fork_hook hook = {.mutex = &index_mutex, .in_child = index_forget};
    rp__on_fork(&hook);
    rp__mutex_take(&index_mutex);
}

static bool index_add(const uint8_t *base, size_t size)
{
    struct range *range = malloc(sizeof(*range));
    if (range == NULL)
        return false;
    *range = (struct range){(uintptr_t)base, (uintptr_t)base + size};
    index_lock();
    const bool added = tsearch(range, &index_root, compare_ranges) != NULL;
    pthread_mutex_unlock(&index_mutex);
    if (!added)
        free(range);
    return added;
}

/* Whether a mapping overlaps the range. With `remove`, it then leaves the index. */
static bool index_find(const uint8_t *start, size_t length, bool remove)
{
    const struct range wanted = {(uintptr_t)start, (uintptr_t)start + length};
    index_lock();
    struct range **node = tfind(&wanted, &index_root, compare_ranges);
    if (node != NULL && remove) {
        struct range *found = *node;
        tdelete(found, &index_root, compare_ranges);
        free(found);
    }
    pthread_mutex_unlock(&index_mutex);
    return node != NULL;
}

rp_status rp__scif_share(struct rp__link_socket *socket, const struct rp__segment *segment,
                         struct rp__link_ticket *ticket)
{
    /* A segment is a shared mapping, so no fork can copy its pages from under the window. */
    const off_t offset = rp__scif.scif_register(socket->fd, segment->base, segment->size, 0,
                                                SCIF_PROT_READ | SCIF_PROT_WRITE, 0);
    if (offset == -1 && (errno == ENOMEM || errno == EAGAIN))
        return rp_fail(RP_ERR_NO_MEMORY,
                       "cannot pin %s for SCIF node %u: memory or RLIMIT_MEMLOCK ran out; raise "
                       "it with `ulimit -l`",
                       rp__size_text(segment->size).text, socket->node);
    if (offset == -1)
        return rp__scif_fail(socket, errno, "share memory with");
    *ticket = (struct rp__link_ticket){.token = (uint64_t)offset, .fd = -1};
    return RP_OK;
}

/* It fails only when the peer has gone, and closing then frees the window. */
void rp__scif_unshare(struct rp__link_socket *socket, uint64_t token, size_t size)
{
    rp__scif.scif_unregister(socket->fd, (off_t)token, rp__whole_pages(size));
}

rp_status rp__scif_map(struct rp__link_socket *socket, const struct rp__link_ticket *ticket,
                       size_t size, struct rp__link_mapping *mapping)
{
    const bool plausible = size != 0 && ticket->token <= INT64_MAX &&
                           size <= (INT64_MAX - ticket->token) / 2; /* room to round up */
    uint8_t *base = plausible ? rp__scif.scif_mmap(NULL, rp__whole_pages(size),
                                                   SCIF_PROT_READ | SCIF_PROT_WRITE, 0, socket->fd,
                                                   (off_t)ticket->token)
                              : MAP_FAILED;
    if (base != MAP_FAILED && !index_add(base, size)) {
        rp__scif.scif_munmap(base, rp__whole_pages(size));
        return rp__fail_errno(ENOMEM, "cannot map the peer's memory");
    }
    if (base != MAP_FAILED) {
        *mapping = (struct rp__link_mapping){
            .socket = socket, .base = base, .size = size, .token = ticket->token};
        return RP_OK;
    }
    if (!plausible || errno == ENXIO || errno == EINVAL || errno == EPERM || errno == EACCES)
        return rp_fail(RP_ERR_PROTOCOL,
                       "cannot map %s of the peer's memory: it has no writable window of that size",
                       rp__size_text(size).text);
    return rp__scif_fail(socket, errno, "map memory of");
}

void rp__scif_unmap(struct rp__link_mapping *mapping)
{
    index_find(mapping->base, mapping->size, true);
    rp__scif.scif_munmap(mapping->base, rp__whole_pages(mapping->size));
    mapping->base = NULL;
}

/* A card's memory is write-combining, which a C11 release fence does not order. */
void rp__scif_flush(void)
{
#if defined(__x86_64__)
    __asm__ volatile("sfence" ::: "memory");
#elif defined(__aarch64__)
    __asm__ volatile("dsb st" ::: "memory");
#else
    __sync_synchronize();
#endif
}

/* Queued DMA is ordered with nothing, and uses the buffer until a fence has passed. */
static int await_transfers(int endpoint)
{
    int mark = 0;
    if (rp__scif.scif_fence_mark(endpoint, SCIF_FENCE_INIT_SELF, &mark) != 0)
        return errno;
    while (rp__scif.scif_fence_wait(endpoint, mark) != 0) {
        if (errno != EINTR)
            return errno;
    }
    return 0;
}

/* DMA is fastest on whole cache lines, so the processor moves the ragged ends meanwhile. Where the
 * two sides are out of step within a line, the driver bounces the data whatever is done here. */
static rp_status transfer(transfer_call *call, const struct rp__link_mapping *mapping,
                          size_t offset, uintptr_t local, size_t length, const char *step)
{
    const size_t head = RP__MIN((size_t)-offset % RP__CACHE_LINE, length);
    const size_t tail = (length - head) % RP__CACHE_LINE;
    const struct {
        size_t start;
        size_t length;
        int flags;
    } parts[] = {
        {head, length - head - tail, 0},
        {0, head, SCIF_RMA_USECPU},
        {length - tail, tail, SCIF_RMA_USECPU},
    };
    const int endpoint = mapping->socket->fd;
    int error = 0;
    rp__scif_flush(); /* DMA must not pass stores that are still combining */
    for (size_t i = 0; i < RP__COUNT(parts) && error == 0; i++) {
        const off_t remote = (off_t)(mapping->token + offset + parts[i].start);
        if (parts[i].length != 0 && call(endpoint, (void *)(local + parts[i].start),
                                         parts[i].length, remote, parts[i].flags) != 0)
            error = errno;
    }
    const int fence_error = await_transfers(endpoint);
    error = error != 0 ? error : fence_error;
    return error == 0 ? RP_OK : rp__scif_fail(mapping->socket, error, step);
}

rp_status rp__scif_write(const struct rp__link_mapping *mapping, size_t offset,
                         const uint8_t *source, size_t length)
{
    const size_t body = rp__link_before_last_word(length);
    if (length > MAPPED_WRITE_MAX && !index_find(source, length, false))
        RP__TRY(
            transfer(rp__scif.scif_vwriteto, mapping, offset, (uintptr_t)source, body, "write to"));
    else if (body != 0)
        memcpy(mapping->base + offset, source, body);
    rp__scif_flush();
    if (length != 0)
        memcpy(mapping->base + offset + body, source + body, length - body);
    rp__scif_flush();
    return RP_OK;
}

rp_status rp__scif_read(const struct rp__link_mapping *mapping, size_t offset, uint8_t *destination,
                        size_t length)
{
    if (length > MAPPED_READ_MAX && !index_find(destination, length, false))
        return transfer(rp__scif.scif_vreadfrom, mapping, offset, (uintptr_t)destination, length,
                        "read from");
    if (length != 0)
        memcpy(destination, mapping->base + offset, length);
    return RP_OK;
}
