/* A completion queue in software: the ring, overrun, arming, sleeping and resizing.
 *
 * It has no lock of its own. The backend calls everything here under the data-path lock that also
 * guards the work queues that complete to it, unless a function says otherwise. */
#ifndef RP_QUEUE_CQ_H
#define RP_QUEUE_CQ_H

#include <string.h>

#include "base/lock.h"
#include "base/wait.h"
#include "core/object.h"
#include "queue/purges.h"

/* Queue positions start just short of wrapping, so that every busy queue exercises the wrap. */
#define RP__FIRST_POSITION (0U - 1024U)

#define RP__WC_PUBLIC_BYTES 48

/* As on an adapter, a request keeps its queue slot until a completion is polled. The CQE records
 * which slots to release in the completion's reserved bytes, which are not copied out. */
union rp__cqe {
    rp_wc wc;
    struct {
        uint8_t public_part[RP__WC_PUBLIC_BYTES];
        uint32_t *released;
        uint32_t release_to;
        uint32_t due_us; /* while it is delayed; the low bit says that it is solicited */
    } private_part;
};

/* Any of these takes a push off its fast path. */
enum rp__swcq_flag {
    RP__SWCQ_ARMED_ANY = 0x1,
    RP__SWCQ_ARMED_SOLICITED = 0x2,
    RP__SWCQ_ARMED = RP__SWCQ_ARMED_ANY | RP__SWCQ_ARMED_SOLICITED,
    RP__SWCQ_SLEEPER = 0x4,
    RP__SWCQ_DELAYING = 0x8,
    RP__SWCQ_BROKEN = 0x10,
};

struct rp__swcq;

/* Tells the backend, under its lock, that `flags` no longer equals `old_flags` or that a completion
 * was delayed. It may come in the middle of a QP's work. So when the CQ has just become BROKEN, the
 * backend only schedules what it owes: RP_EVENT_QP_FATAL and the error state for each of its QPs.
 */
typedef void rp__swcq_changed(struct rp__swcq *cq, uint32_t old_flags);

/* A backend's CQ has this as its first member. */
struct rp__swcq {
    rp_cq base;
    union rp__cqe *entries;
    uint32_t mask;
    uint32_t depth; /* 0 once it is broken, so that one test covers both on a push */
    uint32_t head;
    uint32_t visible; /* behind `tail` only while completions are delayed */
    uint32_t tail;
    uint32_t flags;
    /* Purged completions stay among the visible ones until they are skipped, but never at `head`.
     */
    struct rp__purges purges;
    uint32_t delay_us;
    uint32_t renumberings;   /* how often positions have jumped, or CQEs have changed theirs */
    _Atomic uint32_t *futex; /* where the sleeper waits */
    rp__swcq_changed *changed;
    struct rp__flag ready;
};

/* These three need no lock. The depth is `base.depth`, and `changed` may be null. */
rp_status rp__swcq_init(struct rp__swcq *cq, rp__swcq_changed *changed);
void rp__swcq_destroy(struct rp__swcq *cq);
/* Serves as the backend's `cq_open_fd`. */
int rp__swcq_open_fd(rp_cq *base);

/* Gives the CQ's data-path lock to a caller that holds the device's mutex. */
typedef struct rp__lock *rp__swcq_lock_of(struct rp__swcq *cq);
/* Needs the device's mutex instead of the data-path lock. It copies in steps, and holds neither in
 * between. Fails with RP_ERR_BUSY if the CQ holds more than `depth` completions. */
rp_status rp__swcq_resize(struct rp__swcq *cq, uint32_t depth, rp__swcq_lock_of *lock_of);
/* Discards the unpolled completions of a QP that is being reset or destroyed. Averaged over the
 * purges of a CQ, its cost does not depend on how many completions the CQ holds. */
void rp__swcq_purge(struct rp__swcq *cq, uint32_t qp_num);
/* Whether the CQE at a position has been purged. Code that reads `entries` must skip those. */
bool rp__swcq_is_purged(const struct rp__swcq *cq, uint32_t position);
/* Makes the CQ unusable, as an overrun does, but raises no event. */
void rp__swcq_break(struct rp__swcq *cq);
/* What a poll of a broken CQ returns. Needs no lock. */
rp_status rp__swcq_refuse_poll(const struct rp__swcq *cq) RP__COLD;

/* Quiets the descriptor, then arms. */
void rp__swcq_arm(struct rp__swcq *cq, rp_arm arm);
/* Wakes the sleeper and fires an arming that matches, as a completion of that kind would. */
void rp__swcq_signal(struct rp__swcq *cq, bool solicited);

/* To sleep, which one thread at a time does: read `*futex`, call the first of these, and if it
 * returns true, unlock, wait on the futex for the value read, lock, and call the second. It returns
 * false if there is something to report already. A waker increments the futex. */
bool rp__swcq_begin_sleep(struct rp__swcq *cq, _Atomic uint32_t *futex);
void rp__swcq_end_sleep(struct rp__swcq *cq);

/* For fault injection: later completions stay invisible for this long. */
void rp__swcq_set_delay(struct rp__swcq *cq, uint64_t delay_ns);
/* Shows the completions whose delay is over. True if some are still delayed. */
bool rp__swcq_release_delayed(struct rp__swcq *cq);

/* The slow halves of a push and of a take. An overrun raises RP_EVENT_CQ_ERR and breaks the CQ. */
uint32_t rp__swcq_take_among_purged(struct rp__swcq *cq, rp_wc *wcs, uint32_t max) RP__COLD;
void rp__swcq_push_to_full(struct rp__swcq *cq, const union rp__cqe *cqe, bool solicited) RP__COLD;
void rp__swcq_commit_flagged(struct rp__swcq *cq, bool solicited);

/* Copies the public fields in the same 16-byte pieces that a poll reads, because a wide load of
 * narrow stores stalls until they retire. */
RP__INLINE void rp__cqe_store(union rp__cqe *cqe, const rp_wc *wc)
{
    typedef uint32_t quad __attribute__((vector_size(16), aligned(8), may_alias));
    _Static_assert(offsetof(rp_wc, vendor_error) == 16 && offsetof(rp_wc, source_qp) == 32,
                   "the stores below follow the layout of rp_wc");
    quad *quads = (quad *)(void *)cqe;
    uint32_t id[2];
    uint32_t rest[2];
    memcpy(id, &wc->id, sizeof id);
    memcpy(rest, (const uint8_t *)wc + RP__WC_PUBLIC_BYTES - sizeof rest, sizeof rest);
    quads[0] = (quad){id[0], id[1], wc->status, wc->opcode};
    quads[1] = (quad){wc->vendor_error, wc->length, wc->imm, wc->qp_num};
    quads[2] = (quad){wc->source_qp, wc->flags, rest[0], rest[1]};
}

/* Polling the completion sets `*released` to `release_to`. A failed completion should be pushed as
 * solicited. */
RP__INLINE void rp__swcq_push(struct rp__swcq *cq, const rp_wc *wc, bool solicited,
                              uint32_t *released, uint32_t release_to)
{
    if (RP__UNLIKELY(cq->tail - cq->head >= cq->depth)) {
        union rp__cqe spare = {.private_part = {.released = released, .release_to = release_to}};
        rp__cqe_store(&spare, wc);
        rp__swcq_push_to_full(cq, &spare, solicited);
        return;
    }
    union rp__cqe *cqe = &cq->entries[cq->tail & cq->mask];
    rp__cqe_store(cqe, wc);
    cqe->private_part.released = released;
    cqe->private_part.release_to = release_to;
    if (RP__LIKELY(cq->flags == 0))
        cq->visible = ++cq->tail;
    else
        rp__swcq_commit_flagged(cq, solicited);
}

RP__INLINE bool rp__swcq_has_completions(const struct rp__swcq *cq)
{
    return cq->visible != cq->head;
}

RP__INLINE bool rp__swcq_is_broken(const struct rp__swcq *cq)
{
    return cq->depth == 0;
}

RP__INLINE void rp__cqe_deliver(const union rp__cqe *cqe, rp_wc *wc)
{
    memcpy(wc, cqe, RP__WC_PUBLIC_BYTES);
    memset((uint8_t *)wc + RP__WC_PUBLIC_BYTES, 0, sizeof *wc - RP__WC_PUBLIC_BYTES);
    *cqe->private_part.released = cqe->private_part.release_to;
}

/* Copies out up to `max` completions and releases their queue slots. A broken CQ has none. */
RP__INLINE uint32_t rp__swcq_take(struct rp__swcq *cq, rp_wc *wcs, uint32_t max)
{
    if (RP__UNLIKELY(cq->purges.count != 0))
        return rp__swcq_take_among_purged(cq, wcs, max);
    const uint32_t warm_entries = 64;
    const uint32_t head = cq->head;
    const uint32_t count = RP__MIN(cq->visible - head, max);
    for (uint32_t i = 0; i < count; i++)
        rp__cqe_deliver(&cq->entries[(head + i) & cq->mask], &wcs[i]);
    cq->head = head + count;
    /* An empty CQ returns to its first entry, so that a deep one stays in a few cache lines. */
    if (RP__UNLIKELY((cq->head & cq->mask) >= warm_entries) && cq->head == cq->tail) {
        cq->head = cq->visible = cq->tail = (cq->head | cq->mask) + 1;
        cq->renumberings++;
    }
    return count;
}

#endif
