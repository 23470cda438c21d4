/* Taking a send that fits its slot into a receive of one buffer, which is inline so that a poll can
 * do it without a call. The QP has `rx.quick`, and the caller holds its domain's lock. */
#ifndef RP_SOFT_DELIVER_H
#define RP_SOFT_DELIVER_H

#include "soft/progress.h"
#include "soft/ring.h"

/* Takes sends of any length for as long as that is simple. Returns how many completions it wrote.
 */
uint32_t rp__soft_deliver(struct soft_qp *qp, rp_wc *restrict wcs, uint32_t max);
/* The same, without first trying for a run of short ones. */
uint32_t rp__soft_deliver_long(struct soft_qp *qp, rp_wc *restrict wcs, uint32_t max);

RP__INLINE bool soft_is_short_send(uint64_t word, uint32_t position)
{
    const uint64_t free_bits = soft_header_pack((struct soft_header){
        .imm = UINT32_MAX, .opcode = RP_OP_SEND_IMM, .form = SOFT_FORM_SOLICITED | SOFT_FORM_HALF});
    const uint64_t length = (word & ~free_bits) >> 32;
    return RP__LIKELY(length <= SOFT_HALF_SLOT_BODY) || length <= soft_first_body(position);
}

RP__INLINE void soft_write_received(rp_wc *wc, uint64_t id, uint32_t qp_num, uint64_t word,
                                    uint32_t length)
{
    const struct soft_header header = soft_header_unpack(word);
    *wc = (rp_wc){.id = id, .opcode = RP_WC_RECV, .length = length, .qp_num = qp_num};
    if ((header.opcode & RP_OP_SEND_IMM) != 0) {
        wc->imm = header.imm;
        wc->flags = RP_WC_HAS_IMM;
    }
}

/* The region of a receive's one buffer; null if it has not just one, or may not write there. */
RP__INLINE const struct soft_key *soft_region_of(const struct soft_qp *qp,
                                                 const struct soft_recv *recv)
{
    return RP__LIKELY(recv->sge_count == 1)
               ? soft_key_find(qp->device, qp->rx.queue->pd, recv->sges[0].lkey,
                               RP_ACCESS_LOCAL_WRITE)
               : NULL;
}

/* Moves the message at `*position`, which has arrived, into `recv`, whose region is `key`, and
 * steps past it. False, with nothing done, unless it is short and fits. */
RP__INLINE bool soft_take_short(const struct soft_qp *qp, const struct soft_slot *slot,
                                uint32_t *position, const struct soft_recv *recv,
                                const struct soft_key *key, rp_wc *restrict wc)
{
    const uint64_t word = atomic_load_explicit(&slot->first.header, memory_order_relaxed);
    const uint32_t length = soft_header_unpack(word).body_length;
    const rp_sge *sge = &recv->sges[0];
    if (RP__UNLIKELY(!soft_is_short_send(word, *position)) || RP__UNLIKELY(length > sge->length) ||
        RP__UNLIKELY(!soft_key_covers(key, sge->addr, sge->length)))
        return false;
    soft_copy_small(soft_key_data(key, sge->addr), slot->first.body, length);
    soft_write_received(wc, recv->id, qp->base.local.qp_num, word, length);
    if ((*position)++ % 2 == 0 && (soft_header_unpack(word).form & SOFT_FORM_HALF) == 0) {
        ++*position;
        /* Keeps this a branch, so that the next slot's load need not wait for this one's. */
        atomic_signal_fence(memory_order_seq_cst);
    }
    return true;
}

#endif
