/* DMA at its worst: a queued transfer neither reads nor writes until something must wait for it,
 * and then the newest runs first, from its last page to its first. */
#include "scif/stand_in.h"

#include <errno.h>
#include <limits.h>
#include <string.h>

#define SCIF_RMA_SYNC 4
#define SCIF_RMA_FLAGS 0xf
#define SCIF_FENCE_INIT_PEER 2

static void run_transfer(const struct transfer *transfer)
{
    for (size_t left = transfer->length; left != 0;) {
        const size_t piece = left < PAGE ? left : PAGE;
        left -= piece;
        memmove(transfer->to + left, transfer->from + left, piece);
    }
}

void finish_transfers(struct endpoint *endpoint, int up_to_mark)
{
    unsigned due = 0;
    while (due < endpoint->transfer_count && endpoint->transfers[due].mark <= up_to_mark)
        due++;
    for (unsigned i = due; i-- > 0;)
        run_transfer(&endpoint->transfers[i]);
    endpoint->transfer_count -= due;
    memmove(endpoint->transfers, endpoint->transfers + due,
            endpoint->transfer_count * sizeof(*endpoint->transfers));
}

static void queue_transfer(struct endpoint *endpoint, struct transfer transfer, int flags)
{
    if ((flags & (SCIF_RMA_USECPU | SCIF_RMA_SYNC)) != 0) {
        run_transfer(&transfer);
        return;
    }
    if (endpoint->transfer_count == TRANSFERS_MAX)
        finish_transfers(endpoint, INT_MAX);
    endpoint->transfers[endpoint->transfer_count++] = transfer;
}

static int start_transfer(int fd, uint8_t *local, size_t length, off_t offset, int flags, int prot)
{
    if (length == 0 || (flags & ~SCIF_RMA_FLAGS) != 0)
        return -EINVAL;
    /* The driver pins the local side, and cannot pin what scif_mmap made. */
    if (local == NULL || overlaps_mapping(local, length))
        return -EFAULT;
    struct endpoint *endpoint = NULL;
    int error = find_live(fd, &endpoint);
    if (error == 0)
        error = check_remote(endpoint, offset, length, prot);
    const bool writes = prot == SCIF_PROT_WRITE;
    for (size_t done = 0; error == 0 && done < length;) {
        uint8_t *remote = NULL;
        const int64_t left = reach_remote(endpoint, offset + (off_t)done, &remote);
        if (left < 0)
            return (int)left;
        const size_t piece = (size_t)left < length - done ? (size_t)left : length - done;
        queue_transfer(endpoint,
                       (struct transfer){writes ? remote : local + done,
                                         writes ? local + done : remote, piece,
                                         endpoint->next_mark},
                       flags);
        done += piece;
    }
    return error;
}

int scif_vwriteto(int endpoint, void *addr, size_t length, off_t offset, int flags)
{
    lock_library();
    return (int)unlock_library(
        start_transfer(endpoint, addr, length, offset, flags, SCIF_PROT_WRITE));
}

int scif_vreadfrom(int endpoint, void *addr, size_t length, off_t offset, int flags)
{
    lock_library();
    return (int)unlock_library(
        start_transfer(endpoint, addr, length, offset, flags, SCIF_PROT_READ));
}

/* The driver ends a dead peer's transfers before it reports the death. */
static int find_for_fence(int fd, struct endpoint **endpoint)
{
    const int error = find_live(fd, endpoint);
    if (error == -ECONNRESET)
        (*endpoint)->transfer_count = 0;
    return error;
}

int scif_fence_mark(int endpoint, int flags, int *mark)
{
    lock_library();
    if (flags != SCIF_FENCE_INIT_SELF || mark == NULL)
        return (int)unlock_library(flags == SCIF_FENCE_INIT_PEER ? -ENOTSUP : -EINVAL);
    struct endpoint *found = NULL;
    const int error = find_for_fence(endpoint, &found);
    if (error == 0)
        *mark = found->next_mark++;
    return (int)unlock_library(error);
}

int scif_fence_wait(int endpoint, int mark)
{
    lock_library();
    struct endpoint *found = NULL;
    int error = find_for_fence(endpoint, &found);
    if (error == 0 && (mark < 0 || mark >= found->next_mark))
        error = -EINVAL;
    if (error == 0)
        finish_transfers(found, mark);
    return (int)unlock_library(error);
}
