/* Polling. The provider writes straight into the caller's array, and each entry is widened there.
 */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "ib/ib.h"

#define COLLECT_BATCH 64
#define OUR_FLAGS (RP_WC_HAS_GRH | RP_WC_HAS_IMM)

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
                   SAME_WC(HAS_GRH, GRH) && SAME_WC(HAS_IMM, WITH_IMM),
               "opcodes and flags are numbered as in verbs");

#define SAME_STATUS(name) SAME_WC(name, name)
_Static_assert(SAME_STATUS(SUCCESS) && SAME_STATUS(LOC_LEN_ERR) && SAME_STATUS(LOC_QP_OP_ERR) &&
                   SAME_STATUS(LOC_PROT_ERR) && SAME_WC(FLUSH_ERR, WR_FLUSH_ERR) &&
                   SAME_STATUS(BAD_RESP_ERR) && SAME_STATUS(LOC_ACCESS_ERR) &&
                   SAME_STATUS(REM_INV_REQ_ERR) && SAME_STATUS(REM_ACCESS_ERR) &&
                   SAME_STATUS(REM_OP_ERR) && SAME_STATUS(RETRY_EXC_ERR) &&
                   SAME_STATUS(RNR_RETRY_EXC_ERR) && SAME_STATUS(REM_ABORT_ERR) &&
                   SAME_STATUS(FATAL_ERR) && SAME_STATUS(RESP_TIMEOUT_ERR) &&
                   SAME_STATUS(GENERAL_ERR),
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
    if (qp->handle.attr.type == RP_QP_RC)
        rp__ib_qp_failed(qp);
}

/* Deals with the failures among `count` completions, and returns how many are for the caller. */
static RP__COLD int sift(struct ib_cq *cq, rp_wc *wcs, int count)
{
    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (wcs[i].status != RP_WC_SUCCESS)
            note_failure(cq, &wcs[i]);
        if (!is_marker(&wcs[i]))
            memmove(&wcs[kept++], &wcs[i], sizeof *wcs);
    }
    return kept;
}

/* The status and the opcode are neighbours, so one comparison tests both. */
RP__INLINE bool is_good_receive(const rp_wc *wc)
{
    static const uint32_t wanted[] = {RP_WC_SUCCESS, RP_WC_RECV};
    _Static_assert(offsetof(rp_wc, opcode) == offsetof(rp_wc, status) + sizeof wanted[0],
                   "the opcode follows the status");
    return memcmp((const char *)wc + offsetof(rp_wc, status), wanted, sizeof wanted) == 0;
}

RP__INLINE void finish_receive(const struct ib_members *receivers, rp_wc *wc)
{
    if (RP__UNLIKELY((wc->flags & RP_WC_HAS_IMM) != 0))
        wc->imm = be32toh(wc->imm);
    struct ib_qp *qp = find_qp(receivers, IB_RECV, wc->qp_num);
    if (RP__LIKELY(qp != NULL))
        rp__count_traffic(&qp->handle.counters.received, wc->length);
}

/* Finishes a completion that has its full width. False if it is a failure, which sift() must see.
 */
RP__INLINE bool finish(const struct ib_members *receivers, rp_wc *wc)
{
    if (RP__UNLIKELY(wc->status != RP_WC_SUCCESS))
        return false;
    if (wc->opcode < RP_WC_RECV)
        wc->flags = 0;
    else
        finish_receive(receivers, wc);
    return true;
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

/* The first entry is in its place already. The two pieces overlap to clear the reserved room. */
RP__INLINE bool finish_first(const struct ib_members *receivers, rp_wc *wc)
{
    wc->flags &= OUR_FLAGS;
    *(piece *)wc->reserved = (piece){0};
    ((piece *)wc)[3] = (piece){0};
    atomic_signal_fence(memory_order_seq_cst); /* as in widen() */
    return finish(receivers, wc);
}

/* Goes from the last to the first, so that none is overwritten before it has moved. Stops at a
 * failure and returns it; null if there is none. */
RP__INLINE rp_wc *finish_until_failure(const struct ib_cq *cq, rp_wc *wcs, size_t count)
{
    const struct ib_members receivers = cq->members[IB_RECV]; /* a copy stays in registers */
    const char *entry = (const char *)wcs + (count - 1) * sizeof(struct ibv_wc);
    for (rp_wc *wc = &wcs[count - 1]; wc != wcs; wc--, entry -= sizeof(struct ibv_wc)) {
        widen(wc, entry);
        if (is_good_receive(wc)) /* they have the most to do, so they get there first */
            finish_receive(&receivers, wc);
        else if (!finish(&receivers, wc))
            return wc;
    }
    return finish_first(&receivers, wcs) ? NULL : wcs;
}

/* Finishes those before a failure, then sifts all `count`. */
static RP__COLD int finish_and_sift(struct ib_cq *cq, rp_wc *wcs, int count, const rp_wc *failure)
{
    while (failure != NULL && failure != wcs)
        failure = finish_until_failure(cq, wcs, (size_t)(failure - wcs));
    return sift(cq, wcs, count);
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
        const rp_wc *failure = finish_until_failure(cq, wcs, (size_t)count);
        const int kept = failure == NULL ? count : finish_and_sift(cq, wcs, count, failure);
        if (kept != 0)
            return kept;
    }
}

static rp_status fail_overrun(void)
{
    return rp__fail_static(RP_ERR_OVERRUN, "the CQ overflowed and lost completions; make it as "
                                           "deep as all the queues that complete to it");
}

static bool make_room(struct ib_held *held)
{
    if (held->first != 0)
        memmove(held->wcs, held->wcs + held->first, held->count * sizeof(rp_wc));
    held->first = 0;
    if (held->capacity - held->count >= COLLECT_BATCH)
        return true;
    const uint32_t capacity = held->capacity * 2 + COLLECT_BATCH;
    rp_wc *wcs = realloc(held->wcs, capacity * sizeof(rp_wc));
    if (wcs == NULL)
        return false;
    held->wcs = wcs;
    held->capacity = capacity;
    return true;
}

rp_status rp__ib_cq_collect(struct ib_cq *cq)
{
    if ((atomic_load(&cq->detours) & IB_CQ_OVERRUN) != 0)
        return fail_overrun();
    /* One CQ's worth is all that was there at the start, however busy its other QPs are. */
    for (uint32_t taken = 0; taken <= cq->handle.depth;) {
        if (!make_room(&cq->held))
            return rp__fail_errno(ENOMEM, "cannot set aside %u completions", cq->held.count);
        const int count = poll_adapter(cq, cq->held.wcs + cq->held.count, COLLECT_BATCH);
        if (count <= 0)
            return (rp_status)count;
        cq->held.count += (uint32_t)count;
        taken += (uint32_t)count;
        atomic_fetch_or(&cq->detours, IB_CQ_HOLDING);
    }
    return RP_OK;
}

static RP__COLD int poll_detour(struct ib_cq *cq, rp_wc *wcs, int max)
{
    if ((atomic_load(&cq->detours) & IB_CQ_OVERRUN) != 0)
        return fail_overrun();
    struct ib_held *held = &cq->held;
    const uint32_t count = RP__MIN(held->count, (uint32_t)max);
    memcpy(wcs, held->wcs + held->first, count * sizeof(rp_wc));
    held->first += count;
    held->count -= count;
    if (held->count == 0)
        atomic_fetch_and(&cq->detours, (uint8_t)~IB_CQ_HOLDING);
    return (int)count;
}

static int poll_locked(struct ib_cq *cq, rp_wc *wcs, int max)
{
    return atomic_load(&cq->detours) != 0 ? poll_detour(cq, wcs, max) : poll_adapter(cq, wcs, max);
}

static RP__NOINLINE int poll_any(struct ib_cq *cq, rp_wc *wcs, int max)
{
    rp__lock_hold hold = rp__lock(&cq->lock);
    const int count = poll_locked(cq, wcs, max);
    rp__unlock(&cq->lock, hold);
    return count;
}

/* Undoes rp__lock_try_biased(), and passes a result through. */
RP__INLINE int leave_with(struct ib_cq *cq, int result)
{
    ib_leave(&cq->lock);
    return result;
}

static RP__COLD int leave_after_error(struct ib_cq *cq, int result)
{
    return leave_with(cq, fail_poll(cq, result));
}

static RP__COLD int leave_after_failure(struct ib_cq *cq, rp_wc *wcs, int count,
                                        const rp_wc *failure)
{
    const int kept = finish_and_sift(cq, wcs, count, failure);
    return leave_with(cq, kept != 0 ? kept : poll_adapter(cq, wcs, count));
}

/* A short cut of poll_any() for the thread that the lock favours. Even a CQ that one thread polls
 * needs the lock: another may create, drain or destroy its QPs. */
int rp__ib_poll(rp_cq *handle, rp_wc *wcs, int max)
{
    struct ib_cq *cq = ib_cq(handle);
    if (RP__UNLIKELY(rp__lock_try_biased(&cq->lock) == NULL))
        return poll_any(cq, wcs, max);
    if (RP__UNLIKELY(atomic_load_explicit(&cq->detours, memory_order_relaxed) != 0)) {
        ib_leave(&cq->lock);
        return poll_any(cq, wcs, max);
    }
    cq->filling = wcs;
    const int count = ibv_poll_cq(cq->verbs, max, (struct ibv_wc *)wcs);
    wcs = cq->filling;
    const rp_wc *failure = NULL;
    if (count > 1)
        failure = finish_until_failure(cq, wcs, (size_t)count);
    else if (count == 1)
        failure = finish_first(&cq->members[IB_RECV], wcs) ? NULL : wcs;
    else if (RP__UNLIKELY(count < 0))
        return leave_after_error(cq, count);
    return failure == NULL ? leave_with(cq, count) : leave_after_failure(cq, wcs, count, failure);
}
