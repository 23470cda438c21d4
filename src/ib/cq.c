/* Completion queues: polling, notification, and the QPs that complete to each. The provider writes
 * CQEs straight into the caller's array, where they are widened. The CQ's lock guards its members
 * and its held completions, and is taken after a work queue's lock. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/sleep.h"
#include "core/failure.h"
#include "ib/ib.h"

#define COLLECT_BATCH 64
#define OUR_FLAGS (RP_WC_HAS_GRH | RP_WC_HAS_IMM | RP_WC_HAS_INVALIDATED)

#define SAME_FIELD(ours, theirs) (offsetof(rp_wc, ours) == offsetof(struct ibv_wc, theirs))
_Static_assert(SAME_FIELD(id, wr_id) && SAME_FIELD(status, status) && SAME_FIELD(opcode, opcode) &&
                   SAME_FIELD(vendor_error, vendor_err) && SAME_FIELD(length, byte_len) &&
                   SAME_FIELD(imm, imm_data) && SAME_FIELD(qp_num, qp_num) &&
                   SAME_FIELD(source_qp, src_qp) && SAME_FIELD(flags, wc_flags) &&
                   SAME_FIELD(pkey_index, pkey_index) && SAME_FIELD(source_lid, slid) &&
                   SAME_FIELD(service_level, sl) && SAME_FIELD(path_bits, dlid_path_bits) &&
                   sizeof(struct ibv_wc) <= sizeof(rp_wc),
               "a completion starts as in verbs");

#define SAME_WC(ours, theirs) ((int)RP_WC_##ours == IBV_WC_##theirs)
_Static_assert(SAME_WC(SEND, SEND) && SAME_WC(WRITE, RDMA_WRITE) && SAME_WC(READ, RDMA_READ) &&
                   SAME_WC(COMPARE_SWAP, COMP_SWAP) && SAME_WC(FETCH_ADD, FETCH_ADD) &&
                   SAME_WC(RECV, RECV) && SAME_WC(RECV_WRITE_IMM, RECV_RDMA_WITH_IMM) &&
                   SAME_WC(HAS_GRH, GRH) && SAME_WC(HAS_IMM, WITH_IMM) && SAME_WC(BIND, BIND_MW) &&
                   SAME_WC(INVALIDATE, LOCAL_INV) && SAME_WC(HAS_INVALIDATED, WITH_INV),
               "opcodes and flags are numbered as in verbs");

#define SAME_STATUS(name) SAME_WC(name, name)
_Static_assert(SAME_STATUS(SUCCESS) && SAME_STATUS(LOC_LEN_ERR) && SAME_STATUS(LOC_QP_OP_ERR) &&
                   SAME_STATUS(LOC_PROT_ERR) && SAME_WC(FLUSH_ERR, WR_FLUSH_ERR) &&
                   SAME_WC(BIND_ERR, MW_BIND_ERR) && SAME_STATUS(BAD_RESP_ERR) &&
                   SAME_STATUS(LOC_ACCESS_ERR) && SAME_STATUS(REM_INV_REQ_ERR) &&
                   SAME_STATUS(REM_ACCESS_ERR) && SAME_STATUS(REM_OP_ERR) &&
                   SAME_STATUS(RETRY_EXC_ERR) && SAME_STATUS(RNR_RETRY_EXC_ERR) &&
                   SAME_STATUS(REM_ABORT_ERR) && SAME_STATUS(FATAL_ERR) &&
                   SAME_STATUS(RESP_TIMEOUT_ERR) && SAME_STATUS(GENERAL_ERR),
               "statuses are numbered as in verbs");

uint64_t rp__ib_marker_id(enum ib_side side)
{
    static const char markers[IB_SIDES];
    return (uintptr_t)&markers[side];
}

static bool status_is_ours(rp_wc_status status)
{
#define STATUS_BIT(name, value, text) | 1U << (value)
    const uint32_t ours = 0 RP_WC_STATUS_LIST(STATUS_BIT);
    return (uint32_t)status < RP__WC_STATUS_COUNT && (ours >> status & 1U) != 0;
}

static bool is_marker(const rp_wc *wc)
{
    return wc->status != RP_WC_SUCCESS &&
           (wc->id == rp__ib_marker_id(IB_SEND) || wc->id == rp__ib_marker_id(IB_RECV));
}

/* Null once the QP has been destroyed. */
RP__INLINE struct ib_qp *find_qp(const struct ib_members *members, enum ib_side side,
                                 uint32_t qp_num)
{
    struct ib_member *member = ib_find_member(members, qp_num);
    return member != NULL ? RP__CONTAINER(member - side, struct ib_qp, members) : NULL;
}

static void note_failure(struct ib_cq *cq, rp_wc *wc)
{
    if (is_marker(wc)) {
        const enum ib_side side = wc->id == rp__ib_marker_id(IB_SEND) ? IB_SEND : IB_RECV;
        struct ib_member *marked = ib_find_member(&cq->members[side], wc->qp_num);
        if (marked != NULL)
            marked->marker_pending = false;
        return;
    }
    *wc = (rp_wc){.id = wc->id,
                  .status = status_is_ours(wc->status) ? wc->status : RP_WC_GENERAL_ERR,
                  .vendor_error = wc->vendor_error,
                  .qp_num = wc->qp_num};
    struct ib_qp *qp = find_qp(&cq->members[IB_SEND], IB_SEND, wc->qp_num);
    if (qp == NULL)
        qp = find_qp(&cq->members[IB_RECV], IB_RECV, wc->qp_num);
    if (qp == NULL)
        return;
    /* The QP's other CQ may be counting too. */
    atomic_fetch_add_explicit(&qp->handle.counters.errors[wc->status], 1, memory_order_relaxed);
    if (wc->status != RP_WC_FLUSH_ERR)
        rp__failure_record_completion(&qp->handle, wc);
    if (qp->handle.attr.type == RP_QP_RC)
        rp__ib_qp_failed(qp);
}

static bool make_room(struct ib_held *held, uint32_t count)
{
    if (held->capacity - held->first - held->count >= count)
        return true;
    if (held->first != 0)
        memmove(held->wcs, held->wcs + held->first, held->count * sizeof(rp_wc));
    held->first = 0;
    if (held->capacity - held->count >= count)
        return true;
    const uint32_t capacity = held->capacity * 2 + count;
    rp_wc *wcs = realloc(held->wcs, capacity * sizeof(rp_wc));
    if (wcs == NULL)
        return false;
    held->wcs = wcs;
    held->capacity = capacity;
    return true;
}

/* The part of a caller's array that completions may go to. The rest are held. */
struct ib_output {
    rp_wc *wcs;
    int count;
    int room;
};

static void deliver(struct ib_cq *cq, struct ib_output *out, rp_wc wc)
{
    struct ib_held *held = &cq->held;
    if (wc.status != RP_WC_SUCCESS)
        note_failure(cq, &wc);
    if (is_marker(&wc))
        return;
    if (held->count == 0 && out->count < out->room) {
        out->wcs[out->count++] = wc;
    } else if (make_room(held, 1)) {
        held->wcs[held->first + held->count++] = wc;
        atomic_fetch_or(&cq->flags, IB_CQ_HOLDING);
    } else {
        atomic_fetch_or(&cq->flags, IB_CQ_OVERRUN);
    }
}

/* The pending request that `wc` completes, or null. */
static struct ib_pending_wr *find_request(const struct ib_pending *pending, enum ib_side side,
                                          const rp_wc *wc)
{
    const uint32_t head = atomic_load_explicit(&pending->head, memory_order_acquire);
    for (uint32_t next = pending->tail; next != head; next++) {
        struct ib_pending_wr *wr = &pending->wrs[next & pending->mask];
        if (!wr->done && wr->id == wc->id &&
            (wc->status != RP_WC_SUCCESS ||
             (wr->signaled && wr->is_read == (wc->opcode == RP_WC_READ))))
            return wr;
        if (side == IB_RECV)
            break;
    }
    return NULL;
}

static void mark_done(struct ib_pending *pending, struct ib_pending_wr *wr, const rp_wc *wc)
{
    wr->done = true;
    wr->status = (uint8_t)wc->status;
    wr->opcode = (uint8_t)wc->opcode;
    wr->length = wc->length;
    wr->vendor_error = wc->vendor_error;
    pending->done_count++;
}

/* Delivers the requests that are done, up to the first that is still owed a completion. Those that
 * overtook a request which then failed count as flushed. */
static void retire(struct ib_cq *cq, struct ib_member *queue, struct ib_output *out)
{
    struct ib_pending *pending = &queue->pending;
    for (uint32_t next = pending->tail; pending->done_count != 0;) {
        const struct ib_pending_wr wr = pending->wrs[next++ & pending->mask];
        if (!wr.done && (wr.signaled || pending->failed))
            return;
        if (!wr.done)
            continue;
        const rp_wc wc = {.id = wr.id,
                          .status = pending->failed && wr.status == RP_WC_SUCCESS ? RP_WC_FLUSH_ERR
                                                                                  : wr.status,
                          .opcode = wr.opcode,
                          .vendor_error = wr.vendor_error,
                          .length = wr.length,
                          .qp_num = queue->qp_num};
        pending->failed = wc.status != RP_WC_SUCCESS;
        pending->done_count--;
        atomic_store_explicit(&pending->tail, next, memory_order_release);
        if (pending->failed || !wr.hidden)
            deliver(cq, out, wc);
    }
}

/* Keeps the pending requests up to date, and delivers what is due. The completion of a request that
 * we have reported as flushed already is dropped. */
static void track(struct ib_cq *cq, const rp_wc *wc, struct ib_output *out)
{
    /* A failure's opcode need not be valid, so its request may be on either queue. */
    enum ib_side side = (wc->opcode & RP_WC_RECV) != 0 ? IB_RECV : IB_SEND;
    bool flushed = false;
    bool tracked = true;
    for (int tries = wc->status != RP_WC_SUCCESS ? 2 : 1; tries > 0;
         tries--, side = side == IB_SEND ? IB_RECV : IB_SEND) {
        struct ib_qp *qp = find_qp(&cq->members[side], side, wc->qp_num);
        if (qp == NULL)
            continue;
        struct ib_pending *pending = &qp->members[side].pending;
        struct ib_pending_wr *wr = find_request(pending, side, wc);
        if (wr == NULL) {
            flushed = qp->flushed;
            tracked &= pending->wrs != NULL;
            continue;
        }
        if (side == IB_SEND) {
            mark_done(pending, wr, wc);
            retire(cq, &qp->members[side], out);
        } else {
            atomic_store_explicit(&pending->tail, pending->tail + 1, memory_order_release);
            deliver(cq, out, *wc);
        }
        return;
    }
    if (!(flushed && tracked))
        deliver(cq, out, *wc);
}

/* Deals with failures, markers and the order of `count` completions. Returns how many are left in
 * `wcs` for the caller, which is none if they are to be held. */
static int sift(struct ib_cq *cq, rp_wc *wcs, int count, bool hold)
{
    const bool tracking = (atomic_load(&cq->flags) & IB_CQ_TRACKING) != 0;
    struct ib_output out = {.wcs = wcs};
    for (int i = 0; i < count; i++) {
        const rp_wc wc = wcs[i];
        out.room = hold ? 0 : i + 1;
        if (tracking)
            track(cq, &wc, &out);
        else
            deliver(cq, &out, wc);
    }
    return out.count;
}

/* Entries are handled in pieces that compilers keep in registers. */
typedef uint8_t piece __attribute__((vector_size(16), aligned(1), may_alias));
_Static_assert(sizeof(struct ibv_wc) == 3 * sizeof(piece) && sizeof(rp_wc) == 4 * sizeof(piece),
               "widening adds a fourth piece");

/* Moves an entry to its place, which it may overlap, without the bits that we do not define. */
RP__INLINE void widen(rp_wc *wc, const char *entry)
{
    static const rp_wc defined = {.source_qp = UINT32_MAX,
                                  .flags = OUR_FLAGS,
                                  .pkey_index = UINT16_MAX,
                                  .source_lid = UINT16_MAX,
                                  .service_level = UINT8_MAX,
                                  .path_bits = UINT8_MAX};
    const piece *from = (const piece *)entry;
    piece *to = (piece *)wc;
    to[3] = (piece){0};
    to[2] = from[2] & ((const piece *)&defined)[2];
    to[1] = from[1];
    to[0] = from[0];
    /* Loading a field again is cheaper than picking it out of a piece. */
    atomic_signal_fence(memory_order_seq_cst);
}

/* Widens the provider's `count` CQEs, last to first so that none is overwritten before it has
 * moved, and counts the receives. False if there is a failure among them. */
RP__INLINE bool widen_all(const struct ib_cq *cq, rp_wc *wcs, int count)
{
    const char *cqe = (const char *)wcs + (size_t)count * sizeof(struct ibv_wc);
    bool all_succeeded = true;
    for (rp_wc *wc = wcs + count; wc != wcs;) {
        cqe -= sizeof(struct ibv_wc);
        widen(--wc, cqe);
        if (RP__UNLIKELY(wc->status != RP_WC_SUCCESS)) {
            all_succeeded = false;
        } else if (wc->opcode < RP_WC_RECV) {
            wc->flags = 0;
        } else {
            if (RP__UNLIKELY((wc->flags & RP_WC_HAS_IMM) != 0))
                wc->imm = be32toh(wc->imm);
            struct ib_qp *qp = find_qp(&cq->members[IB_RECV], IB_RECV, wc->qp_num);
            if (RP__LIKELY(qp != NULL))
                rp__count_traffic(&qp->handle.counters.received, wc->length);
        }
    }
    return all_succeeded;
}

static RP__COLD rp_status fail_poll(const struct ib_cq *cq, int result)
{
    const rp_device *device = cq->handle.object.device;
    if (atomic_load(&device->lost))
        return RP_OK; /* nothing more will come, which waiting reports */
    /* Some providers return a code of their own here, so the number is not read as an errno. */
    return rp_fail(RP_ERR_SYSTEM, "cannot poll a CQ on %s: the provider returned %d",
                   device->info.name, result);
}

/* Returns 0 only if the adapter has nothing, since a caller may go to sleep on that. */
static int poll_adapter(struct ib_cq *cq, rp_wc *wcs, int max)
{
    for (;;) {
        const int count = ibv_poll_cq(cq->verbs, max, (struct ibv_wc *)wcs);
        if (count <= 0)
            return count == 0 ? 0 : fail_poll(cq, count);
        widen_all(cq, wcs, count);
        const int kept = sift(cq, wcs, count, false);
        if (kept != 0)
            return kept;
    }
}

static rp_status fail_overrun(void)
{
    return rp__fail_static(RP_ERR_OVERRUN, "the CQ overflowed and lost completions; make it as "
                                           "deep as all the queues that complete to it");
}

static rp_status reserve(struct ib_cq *cq, uint32_t count)
{
    return make_room(&cq->held, count)
               ? RP_OK
               : rp__fail_errno(ENOMEM, "cannot set aside %u completions", cq->held.count + count);
}

rp_status rp__ib_cq_collect(struct ib_cq *cq)
{
    if ((atomic_load(&cq->flags) & IB_CQ_OVERRUN) != 0)
        return fail_overrun();
    /* One CQ's worth is all that was there at the start, however busy its other QPs are. */
    for (uint32_t taken = 0; taken <= cq->handle.depth;) {
        rp_wc wcs[COLLECT_BATCH];
        RP__TRY(reserve(cq, COLLECT_BATCH));
        const int count = ibv_poll_cq(cq->verbs, COLLECT_BATCH, (struct ibv_wc *)wcs);
        if (count <= 0)
            return count == 0 ? RP_OK : fail_poll(cq, count);
        widen_all(cq, wcs, count);
        sift(cq, wcs, count, true);
        taken += (uint32_t)count;
    }
    return RP_OK;
}

static rp_status hold_as_flushed(struct ib_cq *cq, struct ib_member *queue)
{
    struct ib_pending *pending = &queue->pending;
    if (pending->tail == pending->head)
        return RP_OK;
    RP__TRY(reserve(cq, pending->head - pending->tail));
    for (uint32_t next = pending->tail; next != pending->head; next++) {
        struct ib_pending_wr *wr = &pending->wrs[next & pending->mask];
        if (!wr->done)
            mark_done(pending, wr, &(rp_wc){.status = RP_WC_FLUSH_ERR});
    }
    retire(cq, queue, &(struct ib_output){0});
    if (atomic_exchange(&cq->armed, false))
        eventfd_write(cq->flushed_fd, 1);
    return RP_OK;
}

/* The provider's completions go first, which keeps the order. Any that it gives later are dropped.
 */
rp_status rp__ib_cq_flush_pending(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    rp__cancel_defer();
    rp__lock_visit(&cq->lock);
    rp_status status = rp__ib_cq_collect(cq);
    if (status == RP_OK)
        status = hold_as_flushed(cq, &qp->members[side]);
    rp__unlock(&cq->lock, NULL);
    rp__cancel_allow();
    /* No completion reaches a CQ that has overflowed. */
    return status == RP_ERR_OVERRUN ? RP_OK : status;
}

static RP__COLD int poll_held(struct ib_cq *cq, rp_wc *wcs, int max)
{
    if ((atomic_load(&cq->flags) & IB_CQ_OVERRUN) != 0)
        return fail_overrun();
    struct ib_held *held = &cq->held;
    const uint32_t count = RP__MIN(held->count, (uint32_t)max);
    memcpy(wcs, held->wcs + held->first, count * sizeof(rp_wc));
    held->first += count;
    held->count -= count;
    if (held->count == 0)
        atomic_fetch_and(&cq->flags, (uint8_t)~IB_CQ_HOLDING);
    return (int)count;
}

static RP__NOINLINE int poll_general(struct ib_cq *cq, rp_wc *wcs, int max)
{
    rp__lock_hold hold = rp__lock(&cq->lock);
    const int count = (atomic_load(&cq->flags) & (IB_CQ_HOLDING | IB_CQ_OVERRUN)) != 0
                          ? poll_held(cq, wcs, max)
                          : poll_adapter(cq, wcs, max);
    rp__unlock(&cq->lock, hold);
    return count;
}

/* Finishes a poll that the provider refused, or that found a failed completion. */
static RP__COLD int finish_failed_poll(struct ib_cq *cq, rp_wc *wcs, int count)
{
    if (count < 0)
        return fail_poll(cq, count);
    const int kept = sift(cq, wcs, count, false);
    return kept != 0 ? kept : poll_adapter(cq, wcs, count);
}

/* The fast path, for the thread that holds the lock's bias. Even a CQ that only one thread polls
 * needs the lock, because another thread may create, drain or destroy its QPs. */
static int poll_fast(rp_cq *handle, rp_wc *wcs, int max)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__lock_hold hold = rp__lock_try_biased(&cq->lock);
    if (RP__UNLIKELY(hold == NULL))
        return poll_general(cq, wcs, max);
    if (RP__UNLIKELY(atomic_load_explicit(&cq->flags, memory_order_relaxed) != 0)) {
        rp__unlock_biased(hold);
        return poll_general(cq, wcs, max);
    }
    int count = ibv_poll_cq(cq->verbs, max, (struct ibv_wc *)wcs);
    /* With a constant count, widening compiles to straight-line code. */
    if (RP__UNLIKELY(count == 1 ? !widen_all(cq, wcs, 1) : count < 0 || !widen_all(cq, wcs, count)))
        count = finish_failed_poll(cq, wcs, count);
    rp__unlock_biased(rp__lock_biased_hold(&cq->lock));
    return count;
}

/* One more than asked for, so that a drain's marker cannot overflow a CQ that is sized exactly. */
static int entries_for(const rp_device *device, uint32_t depth)
{
    return (int)RP__MIN(depth + 1, device->info.max_cq_depth);
}

static rp_status create_verbs_cq(struct ib_cq *cq)
{
    const rp_device *device = cq->handle.object.device;
    struct ibv_context *context = ib_device(device)->verbs;
    const uint32_t depth = cq->handle.depth;
    struct ib_stdio_placeholders stdio = rp__ib_hold_stdio();
    cq->channel = rp__rdma.ibv_create_comp_channel(context);
    rp__ib_release_stdio(&stdio);
    if (cq->channel == NULL)
        return rp__fail_errno(rp__ib_errno(-1), "cannot create a CQ's descriptor on %s",
                              device->info.name);
    fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK);
    const uint32_t vector = cq->handle.vector % (uint32_t)RP__MAX(context->num_comp_vectors, 1);
    cq->verbs =
        rp__rdma.ibv_create_cq(context, entries_for(device, depth), cq, cq->channel, (int)vector);
    if (cq->verbs != NULL)
        return RP_OK;
    const rp_status status =
        errno == EOPNOTSUPP
            ? rp_fail(RP_ERR_UNSUPPORTED,
                      "cannot create a CQ on %s: it has no completion events, which waiting needs; "
                      "on EFA, use a newer instance type and driver",
                      device->info.name)
            : rp__ib_fail_locking((uint64_t)depth * sizeof(rp_wc),
                                  "cannot create a CQ of depth %u on %s", depth, device->info.name);
    rp__rdma.ibv_destroy_comp_channel(cq->channel);
    return status;
}

static void destroy_members(struct ib_cq *cq)
{
    rp__ib_members_destroy(&cq->members[IB_SEND]);
    rp__ib_members_destroy(&cq->members[IB_RECV]);
}

rp_status rp__ib_cq_create(rp_cq *handle)
{
    struct ib_cq *cq = ib_cq(handle);
    const bool has_tables =
        rp__ib_members_init(&cq->members[IB_SEND]) && rp__ib_members_init(&cq->members[IB_RECV]);
    const rp_status status =
        has_tables ? create_verbs_cq(cq) : rp__fail_errno(ENOMEM, "cannot create a CQ");
    if (status != RP_OK) {
        destroy_members(cq);
        return status;
    }
    handle->depth = (uint32_t)cq->verbs->cqe;
    rp__lock_init(&cq->lock, (handle->flags & RP_CQ_SINGLE_THREAD) != 0);
    cq->epoll_fd = cq->flushed_fd = -1;
    if (ib_has_quirk(&handle->object, IB_LOSES_LATE_SENDS | IB_LOSES_LATE_RECEIVES))
        cq->flags = IB_CQ_TRACKING;
    handle->poll = poll_fast;
    return RP_OK;
}

void rp__ib_cq_destroy(rp_cq *handle)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__ib_await_abandoned(&handle->object);
    rp__fd_close(&cq->epoll_fd);
    rp__fd_close(&cq->flushed_fd);
    rp__ib_released(handle->object.device, rp__rdma.ibv_destroy_cq(cq->verbs), "a CQ");
    rp__ib_released(handle->object.device, rp__rdma.ibv_destroy_comp_channel(cq->channel),
                    "a CQ's descriptor");
    rp__lock_destroy(&cq->lock);
    free(cq->held.wcs);
    destroy_members(cq);
}

/* Emptying the CQ first gives an exact count, whatever the provider does with a full one. */
static rp_status resize_locked(struct ib_cq *cq, uint32_t depth)
{
    const rp_device *device = cq->handle.object.device;
    const rp_status status = rp__ib_cq_collect(cq);
    if (status != RP_OK)
        return status;
    if (cq->held.count > depth)
        return rp_fail(RP_ERR_BUSY, "cannot resize a CQ to %u: it holds %u completions; poll first",
                       depth, cq->held.count);
    const int result = rp__rdma.ibv_resize_cq(cq->verbs, entries_for(device, depth));
    if (result != 0) {
        errno = rp__ib_errno(result);
        return rp__ib_fail_locking((uint64_t)depth * sizeof(rp_wc),
                                   "cannot resize a CQ to %u on %s", depth, device->info.name);
    }
    cq->handle.depth = (uint32_t)cq->verbs->cqe;
    return RP_OK;
}

rp_status rp__ib_cq_resize(rp_cq *handle, uint32_t depth)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__lock_visit(&cq->lock);
    const rp_status status = resize_locked(cq, depth);
    rp__unlock(&cq->lock, NULL);
    return status;
}

int rp__ib_cq_open_fd(rp_cq *handle)
{
    struct ib_cq *cq = ib_cq(handle);
    if ((cq->flags & IB_CQ_TRACKING) == 0)
        return cq->channel->fd;
    struct epoll_event readable = {.events = EPOLLIN};
    cq->epoll_fd = rp__fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    cq->flushed_fd = rp__fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (cq->epoll_fd >= 0 && cq->flushed_fd >= 0 &&
        epoll_ctl(cq->epoll_fd, EPOLL_CTL_ADD, cq->channel->fd, &readable) == 0 &&
        epoll_ctl(cq->epoll_fd, EPOLL_CTL_ADD, cq->flushed_fd, &readable) == 0)
        return cq->epoll_fd;
    const rp_status status = rp__fail_errno(errno, "cannot create a CQ's descriptor");
    rp__fd_close(&cq->epoll_fd);
    rp__fd_close(&cq->flushed_fd);
    return status;
}

rp_status rp__ib_cq_arm(rp_cq *handle, rp_arm arm)
{
    struct ib_cq *cq = ib_cq(handle);
    struct ibv_cq *fired = NULL;
    void *context = NULL;
    rp__cancel_defer();
    while (rp__rdma.ibv_get_cq_event(cq->channel, &fired, &context) == 0)
        rp__rdma.ibv_ack_cq_events(fired, 1);
    if (cq->flushed_fd >= 0) {
        eventfd_t signals;
        eventfd_read(cq->flushed_fd, &signals);
        atomic_store(&cq->armed, true);
    }
    const int result = ibv_req_notify_cq(cq->verbs, arm == RP_ARM_SOLICITED);
    rp__cancel_allow();
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot arm a CQ on %s",
                              handle->object.device->info.name);
    return RP_OK;
}

void rp__ib_cq_join(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    qp->members[side].qp_num = qp->verbs->qp_num;
    rp__lock_visit(&cq->lock);
    rp__ib_members_add(&cq->members[side], &qp->members[side]);
    rp__unlock(&cq->lock, NULL);
}

void rp__ib_cq_drop_pending(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    struct ib_pending *pending = &qp->members[side].pending;
    rp__lock_visit(&cq->lock);
    pending->tail = pending->head;
    pending->done_count = 0;
    pending->failed = false;
    rp__unlock(&cq->lock, NULL);
}

void rp__ib_cq_leave(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    rp__lock_visit(&cq->lock);
    /* These providers reuse a QP's number at once, and may leave its CQEs behind. Take them now, or
     * they would pass for the next QP's. */
    if ((cq->flags & IB_CQ_TRACKING) != 0)
        rp__ib_cq_collect(cq);
    rp__ib_members_remove(&cq->members[side], &qp->members[side]);
    rp__unlock(&cq->lock, NULL);
}
