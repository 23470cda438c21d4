/* The QPs whose completions a CQ has yet to skip: a hash table from a QP's number to the CQ's tail
 * at that QP's latest purge. Whatever guards the CQ guards this. A zeroed table is empty. */
#ifndef RP_QUEUE_PURGES_H
#define RP_QUEUE_PURGES_H

#include "base/util.h"

struct rp__purges {
    uint32_t count;       /* of additions, including repeated ones */
    uint32_t first_tail;  /* the CQ's tail at the first addition */
    uint32_t latest_tail; /* the CQ's tail at the latest addition */
    uint32_t capacity;
    struct rp__purge *slots;
};

/* False if memory is short. The tails of one table lie within 2^31 of each other. */
bool rp__purges_add(struct rp__purges *purges, uint32_t qp_num, uint32_t tail);
/* Whether the QP has been purged since it pushed the completion at this position. */
bool rp__purges_cover(const struct rp__purges *purges, uint32_t qp_num, uint32_t position);
void rp__purges_destroy(struct rp__purges *purges);

/* The memory stays until the next addition, so that a poll frees nothing. */
static inline void rp__purges_clear(struct rp__purges *purges)
{
    purges->count = 0;
}

#endif
