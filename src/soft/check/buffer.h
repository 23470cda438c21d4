/* The index of posted buffers, which finds those that overlap. It also tells the sanitizers which
 * bytes the device owns. rp__check_lock guards it.
 *
 * A target is a buffer that the device will write: a receive's, a read's or an atomic's. Any other
 * is a source. Requests that use the same bytes in the same role share one entry. */
#ifndef RP_SOFT_CHECK_BUFFER_H
#define RP_SOFT_CHECK_BUFFER_H

#include "base/list.h"
#include "base/range_tree.h"
#include "base/util.h"

struct check_buffer {
    struct rp__range range; /* with RP_ACCESS_LOCAL_WRITE for a target */
    struct rp__list claims; /* oldest first */
    struct rp__list idle_node;
    bool overlapped; /* it has met another entry, and one of the two is a target */
    bool contended;  /* another request may write there, so its contents prove nothing */
    bool forbidden;  /* the sanitizers report any access */
};

/* One request's use of a buffer. */
struct check_claim {
    struct rp__list node;
    struct check_buffer *buffer; /* null if there was no memory for an entry */
};

/* `other` is the latest claim on a target that `claim` overlaps. */
typedef void check_conflict(const struct check_claim *claim, const struct check_claim *other);

/* Before any other call, and again in a forked child. It also prepares rp__check_lock. */
void rp__buffers_reset(void);
/* Frees the entries that are kept for buffers that may be posted again. */
void rp__buffers_trim(void);

void rp__buffer_claim(struct check_claim *claim, const uint8_t *data, uint32_t length,
                      bool is_target, check_conflict *conflict);
void rp__buffer_release(struct check_claim *claim);
/* Forbidding does nothing to a buffer that is contended. */
void rp__buffer_set_forbidden(const struct check_claim *claim, bool forbidden);

static inline bool check_claim_is_exclusive(const struct check_claim *claim)
{
    return claim->buffer != NULL && !claim->buffer->contended;
}

#endif
