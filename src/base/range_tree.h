/* An AVL tree of address ranges that may overlap. Every operation is O(log n). */
#ifndef RP_BASE_RANGE_TREE_H
#define RP_BASE_RANGE_TREE_H

#include <stdbool.h>
#include <stdint.h>

/* Ordered by start, end and access, which together are unique in a tree. */
struct rp__range {
    uintptr_t start;
    uintptr_t end;
    uint32_t access; /* rp_access bits */
    int32_t height;
    struct rp__range *child[2];
    /* The furthest end in this subtree: of any range, and of a range with local write. */
    uintptr_t max_end[2];
};

/* These two return the new root. */
struct rp__range *rp__range_insert(struct rp__range *root, struct rp__range *range);
struct rp__range *rp__range_remove(struct rp__range *root, const struct rp__range *range);

struct rp__range *rp__range_find_equal(struct rp__range *root, const struct rp__range *wanted);

/* Any range that starts at or before `latest_start` and ends at or after `earliest_end`, which is
 * not 0. That finds both the ranges that cover another and those that overlap it. */
struct rp__range *rp__range_find_spanning(struct rp__range *root, uintptr_t latest_start,
                                          uintptr_t earliest_end, bool writable);

/* Visits each range that overlaps [start, end), in O(log n) for each. `visit` leaves the tree
 * alone.
 */
void rp__range_each_overlapping(struct rp__range *root, uintptr_t start, uintptr_t end,
                                bool writable,
                                void (*visit)(struct rp__range *range, void *argument),
                                void *argument);

#endif
