/* The data path's way into a backend, and the error messages for the posts that it refuses.
 * Each public call is a few tests and a jump; null arguments and logging take a slow path. That is
 * a function of its own, or the public call would save registers for it. This file keeps no state
 * and takes no lock. */
#include "core/post.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/api.h"
#include "core/cq.h"
#include "core/device.h"
#include "log/data.h"

static void log_sends(const rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (uint32_t i = 0; i < count && RP_LOG_ENABLED(RP_LOG_DATA); i++) {
        const rp_send_wr *wr = &wrs[i];
        char remote[64] = "";
        if (wr->opcode >= RP_OP_WRITE)
            snprintf(remote, sizeof(remote), ", remote %#" PRIx64 " key %#" PRIx32, wr->remote_addr,
                     wr->rkey);
        rp_log_write(RP_LOG_DATA, "rp_post_send",
                     "%s: id %#" PRIx64 " posted: %s, %" PRIu64 " bytes, flags %#" PRIx32 "%s",
                     rp__object_name(&qp->object).text, wr->id, rp_opcode_name(wr->opcode),
                     rp__sge_bytes(wr->sges, wr->sge_count), wr->flags, remote);
    }
}

static void log_receives(const char *function, const struct rp__object *queue,
                         const rp_recv_wr *wrs, uint32_t count)
{
    for (uint32_t i = 0; i < count && RP_LOG_ENABLED(RP_LOG_DATA); i++)
        rp_log_write(
            RP_LOG_DATA, function, "%s: id %#" PRIx64 " posted: room for %" PRIu64 " bytes",
            rp__object_name(queue).text, wrs[i].id, rp__sge_bytes(wrs[i].sges, wrs[i].sge_count));
}

int rp__cq_log(const char *function, const rp_wc *wcs, int count)
{
    for (int i = 0; i < count && RP_LOG_ENABLED(RP_LOG_DATA); i++) {
        const rp_wc *wc = &wcs[i];
        if (wc->status != RP_WC_SUCCESS)
            rp_log_write(RP_LOG_DATA, function, "QP %" PRIu32 ": id %#" PRIx64 " failed: %s",
                         wc->qp_num, wc->id, rp_wc_status_name(wc->status));
        else if (wc->opcode == RP_WC_SEND || wc->opcode == RP_WC_WRITE)
            rp_log_write(RP_LOG_DATA, function, "QP %" PRIu32 ": id %#" PRIx64 " completed: %s",
                         wc->qp_num, wc->id, rp_wc_opcode_name(wc->opcode));
        else
            rp_log_write(RP_LOG_DATA, function,
                         "QP %" PRIu32 ": id %#" PRIx64 " completed: %s, %" PRIu32 " bytes",
                         wc->qp_num, wc->id, rp_wc_opcode_name(wc->opcode), wc->length);
    }
    return count;
}

static rp_status post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    uint32_t unwanted;
    posted = posted != NULL ? posted : &unwanted;
    *posted = 0;
    RP__REQUIRE(qp);
    if (wrs == NULL && count == 0)
        return RP_OK;
    RP__REQUIRE(wrs);
    const rp_status status = qp->post_send(qp, wrs, count, posted);
    log_sends(qp, wrs, *posted);
    return status;
}

RP__COLD static rp_status post_send_traced(rp_qp *qp, const rp_send_wr *wrs, uint32_t count,
                                           uint32_t *posted)
{
    return RP__TRACED_AS("rp_post_send", post_send(qp, wrs, count, posted));
}

rp_status rp_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    if (RP__UNLIKELY(qp == NULL) || RP__UNLIKELY(rp__null_or_logged(wrs)))
        return post_send_traced(qp, wrs, count, posted);
    return qp->post_send(qp, wrs, count, posted);
}

static rp_status can_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    RP__REQUIRE(qp);
    if (count != 0)
        RP__REQUIRE(wrs);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t length;
        if (!rp__send_wr_valid(qp, &wrs[i], &length) ||
            (qp->attr.type == RP_QP_UD && !rp__datagram_wr_valid(qp, &wrs[i])))
            return rp__refuse_send(qp, &wrs[i]);
    }
    const struct rp__device_ops *ops = qp->object.device->ops;
    const uint32_t held = ops->qp_sends_held != NULL ? ops->qp_sends_held(qp) : 0;
    return (uint64_t)held + count <= qp->attr.send_depth ? RP_OK : rp__send_queue_full(qp);
}

rp_status rp_can_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    return RP__TRACED(can_post_send(qp, wrs, count));
}

static rp_status post_recv(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    uint32_t unwanted;
    posted = posted != NULL ? posted : &unwanted;
    *posted = 0;
    RP__REQUIRE(qp);
    if (wrs == NULL && count == 0)
        return RP_OK;
    RP__REQUIRE(wrs);
    const rp_status status = qp->post_recv(qp, wrs, count, posted);
    log_receives("rp_post_recv", &qp->object, wrs, *posted);
    return status;
}

RP__COLD static rp_status post_recv_traced(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                                           uint32_t *posted)
{
    return RP__TRACED_AS("rp_post_recv", post_recv(qp, wrs, count, posted));
}

rp_status rp_post_recv(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    if (RP__UNLIKELY(qp == NULL) || RP__UNLIKELY(rp__null_or_logged(wrs)))
        return post_recv_traced(qp, wrs, count, posted);
    return qp->post_recv(qp, wrs, count, posted);
}

static rp_status post_srq_recv(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    uint32_t unwanted;
    posted = posted != NULL ? posted : &unwanted;
    *posted = 0;
    RP__REQUIRE(srq);
    if (wrs == NULL && count == 0)
        return RP_OK;
    RP__REQUIRE(wrs);
    RP__TRY(rp__device_check_alive(srq->object.device));
    const rp_status status = srq->post_recv(srq, wrs, count, posted);
    log_receives("rp_post_srq_recv", &srq->object, wrs, *posted);
    return status;
}

RP__COLD static rp_status post_srq_recv_traced(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count,
                                               uint32_t *posted)
{
    return RP__TRACED_AS("rp_post_srq_recv", post_srq_recv(srq, wrs, count, posted));
}

rp_status rp_post_srq_recv(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    if (RP__UNLIKELY(srq == NULL) || RP__UNLIKELY(rp__null_or_logged(wrs)) ||
        RP__UNLIKELY(atomic_load_explicit(&srq->object.device->lost, memory_order_relaxed)))
        return post_srq_recv_traced(srq, wrs, count, posted);
    uint32_t unwanted;
    return srq->post_recv(srq, wrs, count, posted != NULL ? posted : &unwanted);
}

static int poll_cq(rp_cq *cq, rp_wc *wcs, int max)
{
    RP__REQUIRE(cq);
    if (max < 0)
        return rp_fail(RP_ERR_INVALID, "cannot poll for at most %d completions", max);
    if (max == 0)
        return 0;
    RP__REQUIRE(wcs);
    return rp__cq_log("rp_cq_poll", wcs, cq->poll(cq, wcs, max));
}

RP__COLD static int poll_cq_traced(rp_cq *cq, rp_wc *wcs, int max)
{
    return RP__TRACED_AS("rp_cq_poll", poll_cq(cq, wcs, max));
}

int rp_cq_poll(rp_cq *cq, rp_wc *wcs, int max)
{
    if (RP__UNLIKELY(cq == NULL) || RP__UNLIKELY(rp__null_or_logged(wcs)) || RP__UNLIKELY(max <= 0))
        return poll_cq_traced(cq, wcs, max);
    return cq->poll(cq, wcs, max);
}

/* The two queues have separate locks, so these two may count at the same time. */
rp_status rp__send_queue_full(rp_qp *qp)
{
    atomic_fetch_add_explicit(&qp->counters.stalls[RP__STALL_QUEUE_FULL], 1, memory_order_relaxed);
    return rp__fail_static(RP_ERR_QUEUE_FULL,
                           "the send queue is full; poll its CQ, and signal at least one request "
                           "in every send_depth, since only a completion frees slots");
}

rp_status rp__recv_queue_full(rp_qp *qp)
{
    atomic_fetch_add_explicit(&qp->counters.stalls[RP__STALL_QUEUE_FULL], 1, memory_order_relaxed);
    return rp__fail_static(RP_ERR_QUEUE_FULL,
                           "the receive queue is full; poll its CQ, or raise recv_depth");
}

static rp_status check_sges(const rp_sge *sges, uint32_t count, uint32_t limit,
                            const char *limit_name)
{
    if (count > limit)
        return rp_fail(RP_ERR_LIMIT, "it has %u entries and the limit is %u; raise %s", count,
                       limit, limit_name);
    if (sges == NULL && count != 0)
        return rp_fail(RP_ERR_INVALID, "`sge_count` is %u but `sges` is null", count);
    return RP_OK;
}

static rp_status check_opcode(const rp_qp *qp, rp_opcode opcode)
{
    if ((uint32_t)opcode >= RP__OPCODE_COUNT)
        return rp_fail(RP_ERR_INVALID, "%d is not an rp_opcode", opcode);
    if (qp->attr.type == RP_QP_UD && opcode > RP_OP_SEND_IMM)
        return rp_fail(RP_ERR_INVALID, "a UD QP takes only sends, not %s", rp_opcode_name(opcode));
    if (qp->attr.type == RP_QP_UC && opcode >= RP_OP_READ && opcode <= RP_OP_SEND_INVALIDATE)
        return rp_fail(RP_ERR_INVALID, "a UC QP does not take %s", rp_opcode_name(opcode));
    if (opcode == RP_OP_BIND)
        return rp_fail(RP_ERR_INVALID, "only rp_post_bind posts RP_OP_BIND");
    if (opcode >= RP_OP_SEND_INVALIDATE)
        return rp__device_check_cap(qp->object.device, RP_CAP_WINDOWS);
    if (opcode == RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM)
        return rp__device_check_cap(qp->object.device, RP_CAP_IMMEDIATE);
    return rp__opcode_is_atomic(opcode) ? rp__device_check_cap(qp->object.device, RP_CAP_ATOMIC)
                                        : RP_OK;
}

static rp_status check_length(const rp_qp *qp, const rp_send_wr *wr)
{
    const uint64_t bytes = rp__sge_bytes(wr->sges, wr->sge_count);
    const bool is_inline = (wr->flags & RP_SEND_INLINE) != 0;
    if (wr->opcode == RP_OP_INVALIDATE && (is_inline || wr->sge_count != 0))
        return rp_fail(RP_ERR_INVALID, "RP_OP_INVALIDATE has no data, inline or not");
    if (is_inline && rp__opcode_fetches(wr->opcode))
        return rp_fail(RP_ERR_INVALID, "%s cannot be inline", rp_opcode_name(wr->opcode));
    if (is_inline && bytes > qp->attr.max_inline)
        return rp_fail(RP_ERR_LIMIT,
                       "it has %" PRIu64 " bytes inline and the limit is %u; raise max_inline, or "
                       "send from a region",
                       bytes, qp->attr.max_inline);
    if (rp__opcode_is_atomic(wr->opcode) && (wr->sge_count != 1 || bytes != sizeof(uint64_t)))
        return rp_fail(RP_ERR_INVALID,
                       "an atomic needs one entry of 8 bytes, not %u of %" PRIu64 " in all",
                       wr->sge_count, bytes);
    if (rp__opcode_is_atomic(wr->opcode) && !rp__atomic_address_valid(qp, wr))
        return rp_fail(RP_ERR_INVALID, "an atomic's address must be 8-byte aligned, not 0x%" PRIx64,
                       wr->remote_addr);
    if (bytes > qp->max_message_size)
        return rp_fail(RP_ERR_LIMIT, "it is %s long and the limit is %s; split it",
                       rp__size_text(bytes).text, rp__size_text(qp->max_message_size).text);
    return RP_OK;
}

static rp_status check_destination(const rp_qp *qp, const rp_send_wr *wr)
{
    if (wr->ah == NULL)
        return rp_fail(RP_ERR_INVALID, "a datagram needs an address handle in `ah`");
    if (wr->ah->pd != qp->pd)
        return rp_fail(RP_ERR_INVALID, "its address handle belongs to another PD");
    if (wr->remote_qp > RP_MULTICAST_QP)
        return rp_fail(RP_ERR_INVALID, "`remote_qp` 0x%x has more than 24 bits", wr->remote_qp);
    return RP_OK;
}

static rp_status diagnose_send(const rp_qp *qp, const rp_send_wr *wr)
{
    RP__TRY(rp__device_check_alive(qp->object.device));
    RP__TRY(check_opcode(qp, wr->opcode));
    if (wr->flags > RP__SEND_FLAGS)
        return rp_fail(RP_ERR_INVALID, "`flags` has the unknown bits 0x%x",
                       wr->flags & ~RP__SEND_FLAGS);
    RP__TRY(check_sges(wr->sges, wr->sge_count, qp->attr.max_send_sge, "max_send_sge"));
    if (wr->opcode == RP_OP_READ && wr->sge_count > qp->max_read_sge)
        return rp_fail(
            RP_ERR_LIMIT,
            "it reads into %u SGEs and the device's max_read_sge is %u; post a read for each",
            wr->sge_count, qp->max_read_sge);
    RP__TRY(check_length(qp, wr));
    if (qp->attr.type == RP_QP_UD)
        RP__TRY(check_destination(qp, wr));
    return rp_fail(RP_ERR_STATE, "the QP is in %s and sends need RTS; connect it first",
                   rp_qp_state_name(qp->state));
}

static rp_status diagnose_recv(const rp_qp *qp, const rp_recv_wr *wr)
{
    RP__TRY(rp__device_check_alive(qp->object.device));
    if (qp->attr.srq != NULL)
        return rp_fail(RP_ERR_INVALID, "the QP takes its receives from SRQ %u; post it there",
                       qp->attr.srq->object.id);
    RP__TRY(check_sges(wr->sges, wr->sge_count, qp->attr.max_recv_sge, "max_recv_sge"));
    return rp_fail(RP_ERR_STATE, "the QP is in RP_QP_RESET; move it to INIT first");
}

static rp_status refuse(const struct rp__object *queue, uint64_t id, rp_status status)
{
    return rp_fail(status, "cannot post request %" PRIu64 " to %s: %s", id,
                   rp__object_name(queue).text, rp_last_error());
}

rp_status rp__refuse_send(const rp_qp *qp, const rp_send_wr *wr)
{
    return refuse(&qp->object, wr->id, diagnose_send(qp, wr));
}

rp_status rp__refuse_recv(const rp_qp *qp, const rp_recv_wr *wr)
{
    return refuse(&qp->object, wr->id, diagnose_recv(qp, wr));
}

rp_status rp__refuse_srq_recv(const rp_srq *srq, const rp_recv_wr *wr)
{
    return refuse(&srq->object, wr->id,
                  check_sges(wr->sges, wr->sge_count, srq->max_sge, "max_sge"));
}
