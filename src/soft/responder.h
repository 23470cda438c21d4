/* The responder: posting receives, SRQs, and the checks and failures that an arriving request meets
 * on an adapter. It owns a QP's `rq` and `rx`, under the group's lock. It never copies a payload:
 * it tells the transport where the payload belongs. */
#ifndef RP_SOFT_RESPONDER_H
#define RP_SOFT_RESPONDER_H

#include "soft/qp.h"

struct soft_srq {
    rp_srq base;
    struct soft_member member;
    struct rp__rq queue;
    struct rp__list rnr_qps; /* those whose next message waits for a receive */
    bool broken;
};

/* A peer's request, whose opcode is valid. An atomic's length is 8. */
struct soft_request {
    rp_opcode opcode;
    uint32_t length;
    uint32_t imm;
    bool solicited;
    bool continues; /* it is a fragment, and not the first */
    uint32_t rkey;
    uint64_t remote_addr;
};

/* Checks a request, claims a receive if it needs one, and gives the buffers that it may touch. A
 * request in fragments is admitted again for each. If it returns false, the QP has failed with
 * `rx.nak` set; or `rx.rnr` is set and the transport's `receive` is called after a post; or
 * `rx.dropping` is set and the transport acknowledges the fragment without touching its data. */
bool rp__soft_admit(struct soft_qp *qp, const struct soft_request *request, struct rp__iov *target);
/* Follows the last byte of a request that needs a receive. */
void rp__soft_complete_request(struct soft_qp *qp, const struct soft_request *request);
/* Fails the QP because of a request that no adapter would have sent. */
void rp__soft_refuse_invalid(struct soft_qp *qp);
/* Why `rx.nak` is set, for the peer's rp__soft_take_nak(). It shows keys and addresses, so a
 * transport sends it only to a peer of the same user. */
struct rp__cause rp__soft_nak_cause(const struct soft_qp *qp) RP__COLD;

#define SOFT_MEMORY_GONE "its memory was unmapped or protected after it was registered"

/* For a device that has `screen_access`. False if the peer may not touch the target, which is in
 * the region `lkey`. It may set the target's `screened_key`, as admitting a request does. */
bool rp__soft_screen(struct soft_qp *qp, rp_opcode opcode, uint32_t lkey, bool continues,
                     struct rp__iov *target);
/* rp__iov_gather() and rp__iov_scatter() for a target that has a `screened_key`. False if its
 * memory is gone. */
bool rp__soft_load_screened(struct soft_qp *qp, struct rp__iov *target, uint8_t *destination,
                            uint32_t length);
bool rp__soft_store_screened(struct soft_qp *qp, struct rp__iov *target, const uint8_t *source,
                             uint32_t length);
/* After a system call of the transport's own has failed to fill part of a target: whether that is
 * screened and its memory is gone. */
bool rp__soft_is_gone(struct soft_qp *qp, uint32_t screened_key, struct rp__iov_span span) RP__COLD;
/* Refuses an admitted request whose memory is gone. Returns false, as rp__soft_admit() would. */
bool rp__soft_refuse_gone(struct soft_qp *qp, rp_opcode opcode) RP__COLD;

/* These move the data of an admitted request. False means what it does from rp__soft_admit(). */
RP__INLINE bool soft_load(struct soft_qp *qp, struct rp__iov *target, uint8_t *destination,
                          uint32_t length)
{
    if (RP__UNLIKELY(target->screened_key != 0))
        return rp__soft_load_screened(qp, target, destination, length) ||
               rp__soft_refuse_gone(qp, RP_OP_READ);
    rp__iov_gather(target, destination, length);
    return true;
}

RP__INLINE bool soft_store(struct soft_qp *qp, struct rp__iov *target, const uint8_t *source,
                           uint32_t length)
{
    if (RP__UNLIKELY(target->screened_key != 0))
        return rp__soft_store_screened(qp, target, source, length) ||
               rp__soft_refuse_gone(qp, RP_OP_WRITE);
    rp__iov_scatter(target, source, length);
    return true;
}

/* Moves the next receive to `rx.claimed`, unless one is there. False if there is none. */
bool rp__soft_claim_receive(struct soft_qp *qp);
/* Why the claimed receive cannot take `length` bytes, in which case it has been completed with that
 * status, or RP_WC_SUCCESS and its buffers. */
rp_wc_status rp__soft_check_claimed(struct soft_qp *qp, uint64_t length, struct rp__iov *iov);
void rp__soft_complete_claimed(struct soft_qp *qp, const rp_wc *wc, bool solicited);
/* For a QP in the error state. */
void rp__soft_flush_receives(struct soft_qp *qp);

RP__INLINE bool soft_needs_receive(rp_opcode opcode)
{
    return opcode <= RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM || opcode == RP_OP_SEND_INVALIDATE;
}

/* For a write, a read or an atomic. */
RP__INLINE uint32_t soft_right_needed(rp_opcode opcode)
{
    return opcode < RP_OP_READ    ? RP_ACCESS_REMOTE_WRITE
           : opcode == RP_OP_READ ? RP_ACCESS_REMOTE_READ
                                  : RP_ACCESS_REMOTE_ATOMIC;
}

/* A transport calls this once for each write, read or atomic of the peer that it has carried out.
 */
RP__INLINE void soft_count_served(struct soft_qp *qp, rp_opcode opcode, uint32_t length)
{
    rp__count_traffic(&qp->base.counters.served[rp__served_as(opcode)], length);
}

/* Returns the old value. `word` is aligned. */
RP__INLINE uint64_t soft_apply_atomic(uint8_t *word, rp_opcode opcode, uint64_t operand,
                                      uint64_t compare)
{
    _Atomic uint64_t *target = (_Atomic uint64_t *)(void *)word;
    if (opcode == RP_OP_FETCH_ADD)
        return atomic_fetch_add(target, operand);
    atomic_compare_exchange_strong(target, &compare, operand);
    return compare;
}

/* Writes the completion of the receive `id`, which a request has consumed. */
RP__INLINE void soft_write_receive_wc(rp_wc *wc, const struct soft_qp *qp, uint64_t id,
                                      rp_opcode opcode, uint32_t length, uint32_t imm)
{
    *wc = (rp_wc){.id = id,
                  .opcode = opcode == RP_OP_WRITE_IMM ? RP_WC_RECV_WRITE_IMM : RP_WC_RECV,
                  .length = length,
                  .qp_num = qp->base.local.qp_num};
    if (opcode != RP_OP_SEND) {
        wc->imm = imm;
        wc->flags = RP_WC_HAS_IMM;
    }
}

/* These take the locks that they need. */
rp_status rp__soft_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
rp_status rp__soft_srq_create(rp_srq *base);
void rp__soft_srq_destroy(rp_srq *base);
rp_status rp__soft_srq_arm(rp_srq *base, uint32_t limit);
rp_status rp__soft_srq_limit(rp_srq *base, uint32_t *limit);
void rp__soft_srq_break(rp_srq *base);

#endif
