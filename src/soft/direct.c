/* One-sided operations that the requester does itself. This path only ever succeeds: a request that
 * the peer would refuse goes through the ring, so that the peer fails as an adapter would. */
#include "core/post.h"
#include "soft/ring.h"

static enum soft_step do_atomic(const rp_send_wr *wr, struct soft_remote remote,
                                struct soft_spans *local)
{
    if (remote.offset % sizeof(uint64_t) != 0)
        return SOFT_STEP_BY_RING;
    const uint64_t old = soft_apply_atomic(remote.window->base + remote.offset, wr->opcode,
                                           wr->operand, wr->compare);
    rp__soft_spans_scatter(local, (const uint8_t *)&old, sizeof old);
    return SOFT_STEP_DONE;
}

static enum soft_step do_reached(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length,
                                 struct soft_remote remote, struct soft_spans *local)
{
    if (wr->opcode == RP_OP_WRITE)
        return rp__soft_copy(qp, remote, local, length, SOFT_TO_PEER) ? SOFT_STEP_DONE
                                                                      : SOFT_STEP_BY_RING;
    /* A fetch's own buffer is checked after the peer's key, as its answer would arrive. */
    if (!rp__soft_spans_check(qp->device, qp->pd, wr->sges, wr->sge_count, RP_ACCESS_LOCAL_WRITE,
                              local))
        return soft_step_fail(qp, RP_WC_LOC_PROT_ERR);
    if (wr->opcode == RP_OP_READ)
        return rp__soft_copy(qp, remote, local, length, SOFT_FROM_PEER) &&
                       soft_still_lent(qp, wr->rkey)
                   ? SOFT_STEP_DONE
                   : SOFT_STEP_BY_RING;
    return remote.window != NULL && qp->device->link->coherent ? do_atomic(wr, remote, local)
                                                               : SOFT_STEP_BY_RING;
}

enum soft_step rp__soft_do_directly(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    if (length == 0)
        return (atomic_load(&qp->tx.mailbox->direct_access) & soft_right_needed(wr->opcode)) != 0
                   ? SOFT_STEP_DONE
                   : SOFT_STEP_BY_RING;
    struct soft_spans local;
    if (wr->opcode == RP_OP_WRITE && !rp__soft_spans_of_source(qp->device, qp->pd, wr, &local))
        return soft_step_fail(qp, RP_WC_LOC_PROT_ERR);
    struct soft_remote remote;
    const rp_sge range = {wr->remote_addr, length, wr->rkey};
    const enum soft_reach reach =
        rp__soft_reach_or_ask(qp, &range, soft_right_needed(wr->opcode), &remote);
    const enum soft_step step = reach == SOFT_REACHED ? do_reached(qp, wr, length, remote, &local)
                                : reach == SOFT_REACH_PENDING ? SOFT_STEP_BLOCKED
                                                              : SOFT_STEP_BY_RING;
    soft_leave(qp);
    return step;
}
