/* Posted receives, of one QP or of an SRQ. Guarded by the domain's lock. */
#ifndef RP_SOFT_RECV_QUEUE_H
#define RP_SOFT_RECV_QUEUE_H

#include "soft/domain.h"

struct soft_recv {
    uint64_t id;
    uint32_t sge_count;
    rp_sge sges[];
};

struct soft_recv_queue {
    uint8_t *entries;
    uint32_t stride;
    uint32_t mask;
    uint32_t depth;
    uint32_t released; /* a QP's slots are freed by polling; an SRQ's as they are taken */
    uint32_t head;
    uint32_t tail;
    uint32_t pd;
    uint32_t limit; /* an SRQ's */
};

struct soft_srq {
    rp_srq base;
    struct soft_member member;
    struct soft_recv_queue queue;
    struct rp__list starved; /* QPs whose next message waits for a buffer */
    bool broken;
};

RP__INLINE struct soft_recv *soft_recv_at(const struct soft_recv_queue *queue, uint32_t position)
{
    return (struct soft_recv *)(void *)(queue->entries +
                                        (size_t)(position & queue->mask) * queue->stride);
}

/* The caller sees to the wrap at the end of `entries`. */
RP__INLINE struct soft_recv *soft_recv_after(const struct soft_recv_queue *queue,
                                             const struct soft_recv *recv)
{
    return (struct soft_recv *)((uintptr_t)recv + queue->stride);
}

void rp__soft_srq_limit_reached(struct soft_recv_queue *queue) RP__COLD;

RP__INLINE void soft_recv_pop(struct soft_recv_queue *queue, uint32_t count)
{
    queue->head += count;
    if (RP__UNLIKELY(queue->tail - queue->head < queue->limit))
        rp__soft_srq_limit_reached(queue);
}

/* Returns the size of `entries`, which the caller provides. */
size_t rp__soft_recv_queue_init(struct soft_recv_queue *queue, const rp_pd *pd, uint32_t depth,
                                uint32_t max_sge);
rp_status rp__soft_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);

rp_status rp__soft_srq_create(rp_srq *base);
void rp__soft_srq_destroy(rp_srq *base);
rp_status rp__soft_srq_arm(rp_srq *base, uint32_t limit);
rp_status rp__soft_srq_limit(rp_srq *base, uint32_t *limit);
void rp__soft_srq_break(rp_srq *base);

#endif
