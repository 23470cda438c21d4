/* The memory of rp_mr_alloc() in the checking mode: a memfd between two redzones, whose addresses
 * stay in quarantine after the region is destroyed. The module owns the quarantine and the count of
 * guarded regions, under a mutex of its own. */
#ifndef RP_SOFT_CHECK_GUARD_H
#define RP_SOFT_CHECK_GUARD_H

#include "base/util.h"

struct rp__site;

struct rp__guarded {
    uint8_t *data; /* page-aligned; null if the region has no redzones */
    size_t length;
    uint32_t id; /* the region's */
    struct rp__site *site;
};

/* The caller sets all but `data`. Returns the memfd, whose first byte is at `data`, or -1 if that
 * failed or too many regions are guarded. Nothing is left then, and no message is set. */
int rp__guarded_create(struct rp__guarded *memory);
/* Reports a write to either redzone. */
void rp__guarded_verify(const struct rp__guarded *memory);
/* Verifies it, frees its pages, and puts its addresses in quarantine. */
void rp__guarded_destroy(const struct rp__guarded *memory);
/* Reports each region in quarantine that has been read or written. */
void rp__quarantine_verify(void);

#endif
