/* Nameless memory that can be shared over a link: a sealed memfd and its mapping. Any thread may
 * call these, and none needs a lock.
 *
 * Segments are large and mostly untouched, and a core dump or mlockall(MCL_FUTURE) would make every
 * page resident. So mappings are left out of both, except for the ranges marked as used. */
#ifndef RP_LINK_SEGMENT_H
#define RP_LINK_SEGMENT_H

#include <unistd.h>

#include <rdmaproxy/status.h>

#include "base/util.h"

#define RP__HUGE_PAGE ((size_t)2 << 20)

/* Stands for a descriptor that a peer sent and this process had no room for. */
#define RP__FD_LOST (-2)

struct rp__segment {
    uint8_t *base;
    size_t size;
    int fd;
    uint64_t start; /* in the file; 0 unless the segment is part of an imported one */
};

static inline size_t rp__whole_pages(size_t size)
{
    return rp__align_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
}

/* Zeroed, and resident only where touched. The size is rounded up to whole pages. */
rp_status rp__segment_create(const char *label, size_t size, struct rp__segment *segment);
/* Maps someone else's memfd, once it is sure that the range is there and cannot shrink. */
rp_status rp__segment_map_sealed(int fd, uint64_t start, size_t size, uint8_t **base);
/* For whole pages of a mapping that hold the program's own data: puts them in core dumps, and locks
 * them if the program has asked for that. Fails with RP_ERR_NO_MEMORY at RLIMIT_MEMLOCK. */
rp_status rp__segment_mark_used(uint8_t *start, size_t length);
/* Harmless on a zeroed segment. */
void rp__segment_destroy(struct rp__segment *segment);
/* Gives whole pages back to the system, in every process; they read as zero afterwards. */
void rp__segment_discard(const struct rp__segment *segment, size_t offset, size_t length);
/* Backs an aligned range with huge pages now, if the kernel will. */
void rp__segment_make_huge(uint8_t *start, size_t length);

#endif
