/* Converting a send-queue request to its verbs form. Given a constant opcode, each function shrinks
 * to what that opcode needs. */
#ifndef RP_IB_SEND_WR_H
#define RP_IB_SEND_WR_H

#include <endian.h>
#include <string.h>

#include "ib/ib.h"

#define THEIRS(field) offsetof(struct ibv_send_wr, field)
#define OURS(field) offsetof(rp_send_wr, field)
_Static_assert(THEIRS(wr.rdma.rkey) - THEIRS(wr.rdma) == OURS(rkey) - OURS(remote_addr) &&
                   THEIRS(wr.atomic.swap) - THEIRS(wr.atomic.compare_add) ==
                       OURS(operand) - OURS(compare),
               "neighbouring fields can be copied together");

_Static_assert(sizeof(rp_sge) == sizeof(struct ibv_sge) &&
                   offsetof(rp_sge, addr) == offsetof(struct ibv_sge, addr) &&
                   offsetof(rp_sge, length) == offsetof(struct ibv_sge, length) &&
                   offsetof(rp_sge, lkey) == offsetof(struct ibv_sge, lkey),
               "the provider reads the caller's entries in place");

#define SAME_FLAG(name) (RP_SEND_##name == IBV_SEND_##name)
_Static_assert(SAME_FLAG(FENCE) && SAME_FLAG(SIGNALED) && SAME_FLAG(SOLICITED) && SAME_FLAG(INLINE),
               "send flags are numbered as in verbs");

RP__INLINE void ib_set_shape(struct ibv_send_wr *out, rp_opcode opcode, uint32_t sge_count)
{
    static const enum ibv_wr_opcode verbs_opcodes[RP__OPCODE_COUNT] = {
        [RP_OP_SEND] = IBV_WR_SEND,
        [RP_OP_SEND_IMM] = IBV_WR_SEND_WITH_IMM,
        [RP_OP_WRITE] = IBV_WR_RDMA_WRITE,
        [RP_OP_WRITE_IMM] = IBV_WR_RDMA_WRITE_WITH_IMM,
        [RP_OP_READ] = IBV_WR_RDMA_READ,
        [RP_OP_COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
        [RP_OP_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
    };
    out->num_sge = (int)sge_count;
    out->opcode = verbs_opcodes[opcode];
}

/* Leaves the flags, the link to the next, and whatever the opcode does not use. */
RP__INLINE void ib_set_operands(struct ibv_send_wr *restrict out, rp_opcode opcode,
                                const rp_send_wr *restrict wr)
{
    out->wr_id = wr->id;
    out->sg_list = (struct ibv_sge *)wr->sges;
    if (opcode == RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM)
        out->imm_data = htobe32(wr->imm);
    if (rp__opcode_is_atomic(opcode)) {
        out->wr.atomic.remote_addr = wr->remote_addr;
        out->wr.atomic.rkey = wr->rkey;
        if (opcode == RP_OP_FETCH_ADD)
            out->wr.atomic.compare_add = wr->operand;
        else
            memcpy((char *)out + THEIRS(wr.atomic.compare_add), (const char *)wr + OURS(compare),
                   sizeof wr->compare + sizeof wr->operand);
    } else if (opcode >= RP_OP_WRITE) {
        memcpy(&out->wr.rdma, (const char *)wr + OURS(remote_addr), sizeof out->wr.rdma);
    }
}

RP__INLINE void ib_set_destination(struct ibv_send_wr *restrict out, const rp_qp *qp,
                                   const rp_send_wr *restrict wr)
{
    out->wr.ud.ah = ib_ah(wr->ah)->verbs;
    out->wr.ud.remote_qpn = wr->remote_qp;
    out->wr.ud.remote_qkey = rp__datagram_qkey(qp, wr);
}

#endif
