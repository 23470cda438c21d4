/* Nameless memory that can be shared over a link: a sealed memfd and its mapping. */
#ifndef RP_LINK_SEGMENT_H
#define RP_LINK_SEGMENT_H

#include <rdmaproxy/status.h>

struct rp__segment {
    uint8_t *base;
    size_t size;
    int fd;
};

/* Zeroed, and resident only where touched. The size is rounded up to whole pages. */
rp_status rp__segment_create(const char *label, size_t size, struct rp__segment *segment);
/* Harmless on a zeroed segment. */
void rp__segment_destroy(struct rp__segment *segment);
/* Gives whole pages back to the system, in every process; they read as zero afterwards. */
void rp__segment_discard(const struct rp__segment *segment, size_t offset, size_t length);

#endif
