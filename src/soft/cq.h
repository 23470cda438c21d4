/* Completion queues. Their fields are guarded by their domain's lock. */
#ifndef RP_SOFT_CQ_H
#define RP_SOFT_CQ_H

#include "base/wait.h"
#include "soft/domain.h"

/* As on an adapter, a request keeps its queue slot until a completion is polled. What that takes
 * rides in the completion's reserved bytes, which are not copied out. */
#define SOFT_WC_PUBLIC_BYTES 48

union soft_cqe {
    rp_wc wc;
    struct {
        uint8_t public_part[SOFT_WC_PUBLIC_BYTES];
        uint32_t *released;
        uint32_t release_to;
        uint32_t due_us; /* while it is held back */
    } private_part;
};

/* Reasons to do more than append. */
#define SOFT_CQ_ARMED_ANY 0x1U
#define SOFT_CQ_ARMED_SOLICITED 0x2U
#define SOFT_CQ_ARMED (SOFT_CQ_ARMED_ANY | SOFT_CQ_ARMED_SOLICITED)
#define SOFT_CQ_SLEPT_ON 0x4U
#define SOFT_CQ_DELAYING 0x8U
#define SOFT_CQ_BROKEN 0x10U

struct soft_cq {
    rp_cq base;
    struct soft_member member;
    union soft_cqe *entries;
    uint32_t mask;
    uint32_t depth;
    uint32_t head;
    uint32_t visible; /* behind `tail` only while completions are held back */
    uint32_t tail;
    uint32_t alerts;
    uint32_t skipped_polls;
    uint32_t sleepers;
    uint32_t delay_us;
    struct rp__flag flag;
};

void rp__soft_cq_overrun(struct soft_cq *cq) RP__COLD;
void rp__soft_cq_alert(struct soft_cq *cq, bool solicited);

typedef uint32_t soft_quad __attribute__((vector_size(16), aligned(8), may_alias));

/* Stores the fields that every kind of completion has, and zeroes the rest. It goes in the same
 * pieces that a poll copies, since a wide load of narrow stores stalls until they retire. */
RP__INLINE void soft_wc_store(rp_wc *to, const rp_wc *wc)
{
    soft_quad *quads = (soft_quad *)(void *)to;
    uint32_t id[2];
    __builtin_memcpy(id, &wc->id, sizeof id);
    quads[0] = (soft_quad){id[0], id[1], wc->status, wc->opcode};
    quads[1] = (soft_quad){0, wc->length, wc->imm, wc->qp_num};
    quads[2] = (soft_quad){wc->source_qp, wc->flags, 0, 0};
}

_Static_assert(offsetof(rp_wc, vendor_error) == 16 && offsetof(rp_wc, source_qp) == 32,
               "soft_wc_store() follows the layout");

/* Polling the completion sets `*released` to `release_to`. */
RP__INLINE void soft_cq_push(struct soft_cq *cq, const rp_wc *wc, bool solicited,
                             uint32_t *released, uint32_t release_to)
{
    if (RP__UNLIKELY(cq->tail - cq->head >= cq->depth)) {
        rp__soft_cq_overrun(cq);
        return;
    }
    union soft_cqe *entry = &cq->entries[cq->tail & cq->mask];
    soft_wc_store(&entry->wc, wc);
    entry->private_part.released = released;
    entry->private_part.release_to = release_to;
    if (RP__LIKELY(cq->alerts == 0))
        cq->visible = ++cq->tail;
    else
        rp__soft_cq_alert(cq, solicited);
}

/* With the domain's lock. */
void rp__soft_cq_purge(struct soft_cq *cq, uint32_t qp_num);
/* Shows the completions whose delay is over; true if some are still held. */
bool rp__soft_cq_release_due(struct soft_cq *cq);
void rp__soft_cq_set_delay(struct soft_cq *cq, uint64_t delay_ns);
/* Wakes whoever waits on it, as a failed completion would. */
void rp__soft_cq_signal(struct soft_cq *cq, bool solicited);

int rp__soft_cq_poll(rp_cq *base, rp_wc *wcs, int max);
rp_status rp__soft_cq_create(rp_cq *base);
void rp__soft_cq_destroy(rp_cq *base);
rp_status rp__soft_cq_resize(rp_cq *base, uint32_t depth);
int rp__soft_cq_open_fd(rp_cq *base);
rp_status rp__soft_cq_arm(rp_cq *base, rp_arm arm);
void rp__soft_cq_sleep(rp_cq *base, uint64_t deadline_ns);
void rp__soft_cq_break(rp_cq *base);

#endif
