#include "soft/check/send_queue.h"

#include <inttypes.h>

#include "base/api.h"
#include "core/qp.h"
#include "soft/check/report.h"

#define START_BATCH 16U

void rp__check_sq_init(struct check_sq *sq, struct soft_qp *soft)
{
    *sq = (struct check_sq){.soft = soft, .post_send = soft->base.post_send};
    sq->released = sq->signaled_tail = sq->last_fence = RP__FIRST_POSITION;
    rp__check_ring_init(&sq->ring);
    rp__list_init(&sq->held);
    rp__list_init(&sq->answered);
}

void rp__check_sq_clear(struct check_sq *sq)
{
    rp__list_move_all(&sq->held, &sq->ring.posted);
    rp__list_move_all(&sq->answered, &sq->ring.posted);
    rp__check_ring_clear(&sq->ring);
    sq->released = sq->signaled_tail = sq->last_fence = RP__FIRST_POSITION;
}

/* ---- Starting ---- */

static void start_bind(struct check_sq *sq, struct check_request *request)
{
    rp_mr mr = {.lkey = request->bind.lkey};
    rp_bind_wr wr = request->bind.wr;
    wr.mr = &mr;
    check_device_of(&sq->soft->base.object)
        ->inner->post_bind(&sq->soft->base, &wr, &request->bind.key);
}

/* The transport has slots for them, and refuses none unless the device is lost. */
void rp__check_sq_start(struct check_sq *sq, bool unprompted)
{
    rp_send_wr batch[START_BATCH];
    uint32_t count = 0;
    RP__LIST_EACH (node, &sq->held) {
        struct check_request *request = check_request_at(node);
        if (request->awaits_fetches)
            break;
        if (count == START_BATCH || (count != 0 && request->opcode == RP_OP_BIND)) {
            sq->post_send(&sq->soft->base, batch, count, NULL);
            count = 0;
        }
        request->peer_writes = atomic_load_explicit(&sq->peer_writes, memory_order_relaxed);
        rp__request_start(request, unprompted);
        check_move_to(&sq->ring.posted, request);
        if (request->opcode == RP_OP_BIND)
            start_bind(sq, request);
        else
            batch[count++] = request->wr;
    }
    if (count != 0)
        sq->post_send(&sq->soft->base, batch, count, NULL);
}

/* False if the memory of one is gone. */
static bool deliver_fetches(struct rp__list *requests)
{
    bool intact = true;
    RP__LIST_EACH (node, requests)
        if (check_request_at(node)->has_targets)
            intact &= rp__request_finish(check_request_at(node), UINT32_MAX,
                                         CHECK_VERIFY | CHECK_UNPROMPTED);
    return intact;
}

/* Once the transport has finished all that comes before a fenced request, the data that it sends
 * can be put in place. */
bool rp__check_sq_pass_fence(struct check_sq *sq)
{
    struct rp__qp_backlog backlog;
    struct check_request *request = check_request_at(sq->held.next);
    check_device_of(&sq->soft->base.object)->inner->qp_backlog(&sq->soft->base, &backlog);
    if (backlog.sends != 0)
        return false;
    request->awaits_fetches = false;
    if (soft_qp_state(sq->soft) != RP_QP_ERROR &&
        !(deliver_fetches(&sq->answered) && deliver_fetches(&sq->ring.posted)))
        request->sges[0].lkey = 0;
    return true;
}

/* ---- Posting ---- */

static rp_status refuse_when_full(struct check_sq *sq, struct rp__site *site, uint64_t id)
{
    rp_qp *base = &sq->soft->base;
    if (sq->ring.tail - sq->signaled_tail >= base->attr.send_depth && base->state == RP_QP_RTS)
        rp__report(RP__MISTAKE_NO_SIGNAL, "Posted", site,
                   "QP %u, request %" PRIu64 ": all %u slots of the send queue hold requests that "
                   "are not signalled, so it can never drain",
                   base->core.number, id, base->attr.send_depth);
    return rp__send_queue_full(base);
}

/* Takes a slot in the send queue, and appends a request with no buffers to `held`. */
static rp_status add_send(struct check_sq *sq, struct rp__site *site, const rp_send_wr *wr)
{
    const rp_qp *base = &sq->soft->base;
    if (sq->ring.tail - sq->released >= base->attr.send_depth)
        return refuse_when_full(sq, site, wr->id);
    struct check_request *request = rp__check_ring_prepare(
        &sq->ring, &base->object, base->attr.max_send_sge, base->attr.max_inline);
    if (request == NULL)
        return RP_ERR_NO_MEMORY;
    if ((wr->flags & RP_SEND_FENCE) != 0 || check_is_before(sq->last_fence, sq->released))
        sq->last_fence = (wr->flags & RP_SEND_FENCE) != 0 ? sq->ring.tail : sq->released;
    request->site = site;
    request->id = wr->id;
    request->opcode = wr->opcode;
    request->has_targets = rp__opcode_fetches(wr->opcode);
    request->signaled = rp__sq_signals(&sq->soft->sq, wr);
    request->awaits_fetches = false;
    request->last_fence = sq->last_fence;
    request->wr = *wr;
    request->wr.sges = request->sges;
    check_move_to(&sq->held, request);
    sq->ring.tail++;
    if (request->signaled)
        sq->signaled_tail = sq->ring.tail;
    return RP_OK;
}

rp_status rp__check_sq_post(struct check_sq *sq, struct rp__site *site, const rp_send_wr *wr)
{
    const rp_qp *base = &sq->soft->base;
    uint32_t length = 0;
    if (!rp__send_wr_valid(base, wr, &length) ||
        (base->attr.type == RP_QP_UD && !rp__datagram_wr_valid(base, wr)))
        return rp__refuse_send(base, wr);
    RP__TRY(add_send(sq, site, wr));
    struct check_request *request = check_request_at(sq->held.prev);
    if ((wr->flags & RP_SEND_INLINE) != 0) {
        rp__request_copy_inline(request, wr->sges, wr->sge_count, length);
    } else {
        rp__request_locate(request, base->pd, wr->sges, wr->sge_count);
        rp__request_claim(request);
    }
    return RP_OK;
}

rp_status rp__check_sq_post_bind(struct check_sq *sq, struct rp__site *site, const rp_bind_wr *wr,
                                 uint32_t key)
{
    RP__TRY(
        add_send(sq, site, &(rp_send_wr){.id = wr->id, .opcode = RP_OP_BIND, .flags = wr->flags}));
    struct check_request *request = check_request_at(sq->held.prev);
    request->bind.wr = *wr;
    request->bind.key = key;
    request->bind.lkey = rp_mr_lkey(wr->mr);
    return RP_OK;
}

/* ---- Completions ---- */

/* A peer that answers, by a send or by a write, may have shown the program that it has the data. */
static bool finish_send(struct check_sq *sq, struct check_request *request)
{
    const bool answered = atomic_load(&sq->peer_writes) != request->peer_writes;
    return rp__request_finish(request, UINT32_MAX,
                              request->has_targets || !answered ? CHECK_VERIFY : 0);
}

void rp__check_sq_take_answer(struct check_sq *sq)
{
    RP__LIST_EACH (node, &sq->ring.posted) {
        struct check_request *request = check_request_at(node);
        if (!request->has_targets)
            finish_send(sq, request);
        check_move_to(&sq->answered, request);
    }
}

static struct check_request *oldest_send(const struct check_sq *sq, uint32_t limit)
{
    const struct rp__list *list = rp__list_empty(&sq->answered) ? &sq->ring.posted : &sq->answered;
    return !rp__list_empty(list) && check_is_before(check_request_at(list->next)->position, limit)
               ? check_request_at(list->next)
               : NULL;
}

bool rp__check_sq_match(struct check_sq *sq, uint32_t limit)
{
    bool intact = true;
    for (struct check_request *request; (request = oldest_send(sq, limit)) != NULL;) {
        intact &= finish_send(sq, request);
        check_retire(&sq->ring, request);
        if (request->signaled)
            break;
    }
    return intact;
}

/* The unsignalled requests before the one that failed have succeeded. */
bool rp__check_sq_match_failure(struct check_sq *sq, const rp_wc *wc, uint32_t limit)
{
    bool found = false;
    bool failed = false;
    for (struct check_request *request; (request = oldest_send(sq, limit)) != NULL;) {
        found |= request->id == wc->id;
        failed |= found || request->signaled;
        if (failed)
            rp__request_fail(request);
        else
            rp__request_finish(request, UINT32_MAX, 0);
        check_retire(&sq->ring, request);
    }
    return found;
}
