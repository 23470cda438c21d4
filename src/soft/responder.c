#include "soft/responder.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "soft/window.h"

/* ---- The claimed receive ---- */

bool rp__soft_claim_receive(struct soft_qp *qp)
{
    struct rp__rq *queue = qp->rx.queue;
    if (qp->rx.has_claim)
        return true;
    if (rp__rq_count(queue) == 0)
        return false;
    const struct rp__rqe *rqe = rp__rq_entry(queue, queue->head);
    *qp->rx.claimed = *rqe;
    for (uint32_t i = 0; i < rqe->sge_count; i++)
        qp->rx.claimed->sges[i] = rqe->sges[i];
    qp->rx.has_claim = true;
    rp__rq_consume(queue, 1);
    return true;
}

void rp__soft_complete_claimed(struct soft_qp *qp, const rp_wc *wc, bool solicited)
{
    qp->rx.has_claim = false;
    rp__rq_complete(qp->rx.queue, &qp->base, wc, solicited);
}

static void fail_claimed(struct soft_qp *qp, rp_wc_status status)
{
    const rp_wc wc = {.id = qp->rx.claimed->id, .status = status, .qp_num = qp->base.local.qp_num};
    rp__soft_complete_claimed(qp, &wc, true);
}

static RP__COLD void record_unfit_receive(struct soft_qp *qp, uint64_t length, rp_wc_status status)
{
    const struct rp__rqe *rqe = qp->rx.claimed;
    const bool datagram = qp->base.attr.type == RP_QP_UD;
    const struct rp__cause cause =
        status == RP_WC_LOC_LEN_ERR
            ? rp__cause("the message has %" PRIu64 " bytes%s, but the receive holds %" PRIu64,
                        length, datagram ? " with its routing header" : "",
                        rp__sge_bytes(rqe->sges, rqe->sge_count))
            : rp__cause("the receive's %s",
                        rp__sges_explain(&qp->device->regions, qp->rx.queue->pd, rqe->sges,
                                         rqe->sge_count, RP_ACCESS_LOCAL_WRITE)
                            .text);
    if (datagram && status == RP_WC_LOC_LEN_ERR)
        rp__failure_record_datagram(&qp->base, rqe->id, cause.text);
    else
        rp__failure_record(&qp->base, status, rp__subject_receive(rqe->id).text, cause.text);
}

rp_wc_status rp__soft_check_claimed(struct soft_qp *qp, uint64_t length, struct rp__iov *iov)
{
    const rp_wc_status status =
        rp__rqe_check(qp->rx.claimed, &qp->device->regions, qp->rx.queue->pd, length, iov);
    if (RP__UNLIKELY(status != RP_WC_SUCCESS)) {
        record_unfit_receive(qp, length, status);
        fail_claimed(qp, status);
    }
    return status;
}

static void set_rnr(struct soft_qp *qp, bool rnr)
{
    struct soft_srq *srq = (struct soft_srq *)qp->base.attr.srq;
    if (!rnr)
        rp__list_remove(&qp->rx.rnr_node);
    else if (srq != NULL && !rp__list_linked(&qp->rx.rnr_node))
        rp__list_append(&srq->rnr_qps, &qp->rx.rnr_node);
    if (rnr && !qp->rx.rnr)
        rp__count(&qp->base.counters.stalls[RP__STALL_NO_RECEIVE], 1);
    qp->rx.rnr = rnr;
}

void rp__soft_flush_receives(struct soft_qp *qp)
{
    set_rnr(qp, false);
    if (qp->rx.has_claim)
        fail_claimed(qp, RP_WC_FLUSH_ERR);
    rp__rq_flush(qp->rx.queue, &qp->base);
}

/* ---- Arriving requests ---- */

/* Without an event, for when a failed receive has told the application. */
static bool refuse(struct soft_qp *qp, rp_wc_status nak)
{
    qp->rx.nak = nak;
    rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR);
    return false;
}

/* Tells the application by an event, since no receive of its own has failed. */
static bool refuse_with_event(struct soft_qp *qp, rp_wc_status nak, struct rp__subject subject,
                              struct rp__cause cause)
{
    rp__failure_record(&qp->base, RP_WC_FLUSH_ERR, subject.text, cause.text);
    rp__raise_explained_event(
        &qp->base.object,
        nak == RP_WC_REM_ACCESS_ERR ? RP_EVENT_QP_ACCESS_ERR : RP_EVENT_QP_REQ_ERR,
        rp__failure_text(&(struct rp__failure){.subject = subject, .cause = cause}).text);
    return refuse(qp, nak);
}

void rp__soft_refuse_invalid(struct soft_qp *qp)
{
    refuse_with_event(qp, RP_WC_REM_INV_REQ_ERR, (struct rp__subject){"the peer's request"},
                      rp__cause("it is malformed"));
}

static RP__COLD bool refuse_key(struct soft_qp *qp, const struct soft_request *request)
{
    const struct rp__subject subject = rp__subject_arrival(request->opcode);
    const struct rp__cause cause = rp__soft_window_explain_access(
        qp, (rp_sge){request->remote_addr, request->length, request->rkey},
        soft_right_needed(request->opcode));
    if (request->opcode != RP_OP_WRITE_IMM)
        return refuse_with_event(qp, RP_WC_REM_ACCESS_ERR, subject, cause);
    rp__failure_record(&qp->base, RP_WC_LOC_ACCESS_ERR, subject.text, cause.text);
    fail_claimed(qp, RP_WC_LOC_ACCESS_ERR);
    return refuse(qp, RP_WC_REM_ACCESS_ERR);
}

static RP__COLD bool refuse_denied(struct soft_qp *qp, rp_opcode opcode)
{
    return refuse_with_event(qp, RP_WC_REM_INV_REQ_ERR, rp__subject_arrival(opcode),
                             rp__cause("the target QP's deny_access has %s",
                                       rp_access_name((rp_access)soft_right_needed(opcode))));
}

static RP__COLD bool refuse_misaligned(struct soft_qp *qp, const struct soft_request *request)
{
    return refuse_with_event(
        qp, RP_WC_REM_INV_REQ_ERR, rp__subject_arrival(request->opcode),
        rp__cause("address %#" PRIx64 " is not 8-byte aligned", request->remote_addr));
}

static RP__COLD bool refuse_invalidation(struct soft_qp *qp, uint32_t key)
{
    rp__failure_record(
        &qp->base, RP_WC_REM_INV_REQ_ERR, rp__subject_arrival(RP_OP_SEND_INVALIDATE).text,
        rp__cause("key %#x names no type 2 window that was bound through the target QP", key).text);
    fail_claimed(qp, RP_WC_REM_INV_REQ_ERR);
    return refuse(qp, RP_WC_REM_INV_REQ_ERR);
}

struct rp__cause rp__soft_nak_cause(const struct soft_qp *qp)
{
    struct rp__failure failure;
    return rp__failure_find(&qp->base, NULL, &failure) ? failure.cause : (struct rp__cause){""};
}

/* ---- Memory that the checking mode screens ---- */

bool rp__soft_screen(struct soft_qp *qp, rp_opcode opcode, uint32_t lkey, bool continues,
                     struct rp__iov *target)
{
    if (target->count == 0)
        return true;
    const struct rp__access access = {.opcode = opcode,
                                      .lkey = lkey,
                                      .data = target->spans[0].data,
                                      .length = target->spans[0].length,
                                      .continues = continues};
    const enum rp__screening verdict = qp->device->base.ops->screen_access(&qp->base, &access);
    target->screened_key = verdict == RP__ACCESS_BY_KERNEL ? lkey : 0;
    return verdict != RP__ACCESS_REFUSED;
}

static struct rp__access take_screened(struct rp__iov *target, rp_opcode opcode, uint32_t length)
{
    return (struct rp__access){.opcode = opcode,
                               .lkey = target->screened_key,
                               .data = rp__iov_take(target, length).data,
                               .length = length};
}

bool rp__soft_load_screened(struct soft_qp *qp, struct rp__iov *target, uint8_t *destination,
                            uint32_t length)
{
    if (length == 0)
        return true;
    const struct rp__access access = take_screened(target, RP_OP_READ, length);
    return qp->device->base.ops->load_screened(&qp->base, &access, destination);
}

bool rp__soft_store_screened(struct soft_qp *qp, struct rp__iov *target, const uint8_t *source,
                             uint32_t length)
{
    if (length == 0)
        return true;
    const struct rp__access access = take_screened(target, RP_OP_WRITE, length);
    return qp->device->base.ops->store_screened(&qp->base, &access, source);
}

bool rp__soft_is_gone(struct soft_qp *qp, uint32_t screened_key, struct rp__iov_span span)
{
    const struct rp__access access = {.opcode = RP_OP_WRITE,
                                      .lkey = screened_key,
                                      .data = span.data,
                                      .length = span.length,
                                      .suspect = true};
    return screened_key != 0 &&
           qp->device->base.ops->screen_access(&qp->base, &access) == RP__ACCESS_REFUSED;
}

bool rp__soft_refuse_gone(struct soft_qp *qp, rp_opcode opcode)
{
    qp->rx.dropping = qp->base.attr.type == RP_QP_UC;
    return !qp->rx.dropping &&
           refuse_with_event(qp, RP_WC_REM_ACCESS_ERR, rp__subject_arrival(opcode),
                             rp__cause(SOFT_MEMORY_GONE));
}

/* ---- Admission ---- */

/* The one place where a remote key is judged. A transport that checks keys at the requester sends
 * every request that fails there on to here. */
static bool find_target(struct soft_qp *qp, const struct soft_request *request,
                        struct rp__iov *target)
{
    const uint32_t right = soft_right_needed(request->opcode);
    rp_sge range = {request->remote_addr, request->length, request->rkey};
    if (!rp__iov_check(target, &qp->device->regions, qp->pd, &range, 1, right) &&
        !(rp__soft_window_translate(qp, &range, right) &&
          rp__iov_check(target, &qp->device->regions, qp->pd, &range, 1, 0)))
        return false;
    return qp->device->base.ops->screen_access == NULL ||
           rp__soft_screen(qp, request->opcode, range.lkey, request->continues, target);
}

static bool is_denied(const struct soft_qp *qp, rp_opcode opcode)
{
    return (qp->tuning.deny_access & soft_right_needed(opcode)) != 0;
}

static bool admit_one_sided(struct soft_qp *qp, const struct soft_request *request,
                            struct rp__iov *target)
{
    if (is_denied(qp, request->opcode))
        return refuse_denied(qp, request->opcode);
    if (!find_target(qp, request, target))
        return refuse_key(qp, request);
    if (rp__opcode_is_atomic(request->opcode) &&
        (uintptr_t)target->spans[0].data % sizeof(uint64_t) != 0)
        return refuse_misaligned(qp, request);
    return true;
}

/* A UC responder answers nothing. It drops a message that it cannot take, and fails only if one of
 * its own receives does. */
static bool admit_unreliable(struct soft_qp *qp, const struct soft_request *request,
                             struct rp__iov *target)
{
    const bool is_send = request->opcode <= RP_OP_SEND_IMM;
    qp->rx.dropping =
        (qp->rx.dropping && request->continues) || request->opcode > RP_OP_WRITE_IMM ||
        (!is_send && (is_denied(qp, request->opcode) || !find_target(qp, request, target)));
    if (!qp->rx.dropping && soft_needs_receive(request->opcode) && !rp__soft_claim_receive(qp)) {
        rp__count(&qp->base.counters.stalls[RP__STALL_NO_RECEIVE], 1);
        qp->rx.dropping = true;
    }
    if (qp->rx.dropping || !is_send)
        return !qp->rx.dropping;
    return rp__soft_check_claimed(qp, request->length, target) == RP_WC_SUCCESS ||
           refuse(qp, RP_WC_SUCCESS);
}

bool rp__soft_admit(struct soft_qp *qp, const struct soft_request *request, struct rp__iov *target)
{
    if (!qp->rx.established && soft_qp_state(qp) == RP_QP_RTR)
        rp__raise_object_event(&qp->base.object, RP_EVENT_COMM_EST);
    qp->rx.established = true;
    if (qp->base.attr.type == RP_QP_UC)
        return admit_unreliable(qp, request, target);
    if (request->opcode > RP_OP_SEND_INVALIDATE) {
        rp__soft_refuse_invalid(qp);
        return false;
    }
    set_rnr(qp, soft_needs_receive(request->opcode) && !rp__soft_claim_receive(qp));
    if (qp->rx.rnr)
        return false;
    if (rp__opcode_is_one_sided(request->opcode))
        return admit_one_sided(qp, request, target);
    if (request->opcode == RP_OP_SEND_INVALIDATE &&
        !rp__soft_window_is_revocable(qp, request->rkey))
        return refuse_invalidation(qp, request->rkey);
    const rp_wc_status status = rp__soft_check_claimed(qp, request->length, target);
    return status == RP_WC_SUCCESS ||
           refuse(qp, status == RP_WC_LOC_LEN_ERR ? RP_WC_REM_INV_REQ_ERR : RP_WC_REM_OP_ERR);
}

void rp__soft_complete_request(struct soft_qp *qp, const struct soft_request *request)
{
    rp_wc wc;
    soft_write_receive_wc(&wc, qp, qp->rx.claimed->id, request->opcode, request->length,
                          request->imm);
    if (request->opcode == RP_OP_SEND_INVALIDATE) {
        rp__soft_window_execute(qp,
                                &(rp_send_wr){.opcode = RP_OP_INVALIDATE, .rkey = request->rkey});
        wc.imm = request->rkey;
        wc.flags = RP_WC_HAS_INVALIDATED;
    }
    rp__soft_complete_claimed(qp, &wc, request->solicited);
}

/* ---- Posting receives ---- */

static RP__NOINLINE rp_status post_recv_general(struct soft_qp *qp, const rp_recv_wr *wrs,
                                                uint32_t count, uint32_t *posted)
{
    uint32_t unwanted;
    const struct soft_hold held = soft_lock(&qp->member);
    const rp_status status =
        rp__rq_post(&qp->rq, &qp->base, wrs, count, posted != NULL ? posted : &unwanted);
    if (RP__UNLIKELY(soft_qp_state(qp) == RP_QP_ERROR))
        rp__soft_flush_receives(qp);
    else if (RP__UNLIKELY(qp->rx.rnr))
        qp->device->transport->receive(qp);
    soft_unlock(held);
    return status;
}

rp_status rp__soft_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    rp__lock_hold hold = soft_try_biased(&qp->member);
    if (RP__UNLIKELY(hold == NULL))
        return post_recv_general(qp, wrs, count, posted);
    if (RP__UNLIKELY(soft_qp_state(qp) == RP_QP_ERROR) || RP__UNLIKELY(qp->rx.rnr) ||
        RP__UNLIKELY(!atomic_load_explicit(&base->takes_receives, memory_order_relaxed)) ||
        RP__UNLIKELY(!rp__rq_append_plain(&qp->rq, qp->rq.released, wrs, count))) {
        rp__unlock_biased(hold);
        return post_recv_general(qp, wrs, count, posted);
    }
    rp__count(&base->counters.receives_posted, count);
    rp__unlock_biased(hold);
    if (posted != NULL)
        *posted = count;
    return RP_OK;
}

/* ---- SRQs ---- */

static rp_status post_srq_recv(rp_srq *base, const rp_recv_wr *wrs, uint32_t count,
                               uint32_t *posted)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_lock(&srq->member);
    *posted = 0;
    const rp_status status =
        RP__UNLIKELY(srq->broken) && count != 0
            ? rp_fail(RP_ERR_STATE, "cannot post to SRQ %u: it has failed; destroy it",
                      base->object.id)
            : rp__rq_post_shared(&srq->queue, wrs, count, posted);
    /* A QP that still lacks a receive afterwards has emptied the queue, and is last in line again.
     */
    while (!rp__list_empty(&srq->rnr_qps) && rp__rq_count(&srq->queue) != 0) {
        struct soft_qp *qp = RP__CONTAINER(srq->rnr_qps.next, struct soft_qp, rx.rnr_node);
        rp__list_remove(&qp->rx.rnr_node);
        qp->device->transport->receive(qp);
    }
    soft_unlock(held);
    return status;
}

rp_status rp__soft_srq_create(rp_srq *base)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    uint8_t *memory = malloc(rp__rq_size(base->depth, base->max_sge));
    if (memory == NULL)
        return rp__fail_errno(ENOMEM, "cannot create a queue of %u receives", base->depth);
    base->post_recv = post_srq_recv;
    rp__list_init(&srq->rnr_qps);
    rp__rq_init(&srq->queue, base->pd, base->depth, base->max_sge, memory);
    srq->queue.srq = base;
    const rp_status status =
        rp__soft_group_create(soft_device_of(&base->object), &srq->member, SOFT_MEMBER_SRQ, false);
    if (status != RP_OK)
        free(memory);
    return status;
}

void rp__soft_srq_destroy(rp_srq *base)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    rp__soft_group_leave(&srq->member);
    free(srq->queue.entries);
}

rp_status rp__soft_srq_arm(rp_srq *base, uint32_t limit)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(srq->member.group);
    srq->queue.limit = limit;
    soft_unlock(held);
    return RP_OK;
}

rp_status rp__soft_srq_limit(rp_srq *base, uint32_t *limit)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(srq->member.group);
    *limit = srq->queue.limit;
    soft_unlock(held);
    return RP_OK;
}

void rp__soft_srq_break(rp_srq *base)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(srq->member.group);
    srq->broken = true;
    srq->queue.head = srq->queue.tail;
    RP__LIST_EACH (node, &held.group->members[SOFT_MEMBER_QP]) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, member.node);
        if (qp->base.attr.srq == base)
            rp__soft_qp_fail_fatally(qp, rp__cause("its SRQ %u failed", base->object.id).text);
    }
    soft_unlock(held);
}
