/* Which of the caller's pages regions use, on every device, and which of them have been moved onto
 * shared memory. Any thread may call these, without a device's mutex. */
#ifndef RP_CORE_REMAP_H
#define RP_CORE_REMAP_H

#include <rdmaproxy/status.h>

/* Keeps the pages of a range as they are, moved or not. */
struct rp__page_claim;

struct rp__page_file {
    int fd;          /* a sealed memfd, which the caller closes */
    uint64_t offset; /* of the range's first byte */
};

/* Finds the file that holds a range, and moves private pages into one. Leaves the results as they
 * are for shared memory that cannot be imported. */
rp_status rp__pages_share(const void *addr, size_t length, struct rp__page_file *file,
                          struct rp__page_claim **claim);
/* For a range that an adapter or a peer reaches by itself, which stopping threads would not halt.
 */
rp_status rp__pages_pin(const void *addr, size_t length, struct rp__page_claim **claim);
/* Moves back the pages that no other claim covers. `claim` may be null. */
void rp__pages_release(struct rp__page_claim *claim);

#endif
