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

static void note_failure(struct ib_cq *cq, rp_wc *wc)
{
    if (is_marker(wc)) {
        const enum ib_side side = wc->id == rp__ib_marker_id(IB_SEND) ? IB_SEND : IB_RECV;
        struct ib_member *marked = ib_member(cq, wc->qp_num, side);
        if (marked != NULL)
            marked->marker_pending = false;
        return;
    }
    *wc = (rp_wc){.id = wc->id,
                  .status = status_is_ours(wc->status) ? wc->status : RP_WC_GENERAL_ERR,
                  .vendor_error = wc->vendor_error,
                  .qp_num = wc->qp_num};
    const struct ib_member *member = ib_member(cq, wc->qp_num, IB_SEND);
    if (member == NULL)
        member = ib_member(cq, wc->qp_num, IB_RECV);
    if (member == NULL)
        return;
    rp_qp *qp = &member->qp->handle;
    /* The QP's other CQ may be counting too. */
    atomic_fetch_add_explicit(&qp->counters.errors[wc->status], 1, memory_order_relaxed);
    if (qp->attr.type == RP_QP_RC)
        rp__ib_qp_failed(member->qp);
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

RP__INLINE struct rp__traffic *receiver(struct ib_cq *cq, uint32_t qp_num)
{
    if (RP__UNLIKELY(qp_num != cq->recent_qp_num)) {
        const struct ib_member *member = ib_member(cq, qp_num, IB_RECV);
        cq->recent_qp_num = qp_num;
        cq->recent_received = member != NULL ? &member->qp->handle.counters.received : &cq->unowned;
    }
    return cq->recent_received;
}

/* Finishes a completion that has its full width. False if it is a failure, which sift() must see.
 */
RP__INLINE bool finish(struct ib_cq *cq, rp_wc *wc)
{
    if (RP__UNLIKELY(wc->status != RP_WC_SUCCESS))
        return false;
    if (wc->opcode < RP_WC_RECV) {
        wc->flags = 0;
        return true;
    }
    if (RP__UNLIKELY((wc->flags & RP_WC_HAS_IMM) != 0))
        wc->imm = be32toh(wc->imm);
    rp__count_traffic(receiver(cq, wc->qp_num), wc->length);
    return true;
}

/* Moves an entry to its place, which it may overlap, without the bits that we do not define. It
 * goes in pieces that compilers keep in registers. */
RP__INLINE void widen(rp_wc *wc, const char *entry)
{
    typedef uint8_t piece __attribute__((vector_size(16), aligned(1), may_alias));
    _Static_assert(sizeof(struct ibv_wc) == 3 * sizeof(piece), "an entry has three pieces");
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

/* From the last to the first, so that none is overwritten before it has moved. */
RP__INLINE bool finish_all(struct ib_cq *cq, rp_wc *wcs, uint32_t count)
{
    const char *entry = (const char *)wcs + (count - 1) * sizeof(struct ibv_wc);
    bool fine = true;
    for (rp_wc *wc = &wcs[count - 1]; wc != wcs; wc--, entry -= sizeof(struct ibv_wc)) {
        widen(wc, entry);
        if (!finish(cq, wc))
            fine = false;
    }
    wcs->flags &= OUR_FLAGS;
    memset(wcs->reserved, 0, sizeof wcs->reserved);
    return finish(cq, wcs) && fine;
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
        const int kept = finish_all(cq, wcs, (uint32_t)count) ? count : sift(cq, wcs, count);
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

static RP__COLD int sift_or_poll_again(struct ib_cq *cq, rp_wc *wcs, int count)
{
    const int kept = sift(cq, wcs, count);
    return kept != 0 ? kept : poll_adapter(cq, wcs, count);
}

RP__INLINE int poll_locked(struct ib_cq *cq, rp_wc *wcs, int max)
{
    if (RP__UNLIKELY(atomic_load_explicit(&cq->detours, memory_order_relaxed) != 0))
        return poll_detour(cq, wcs, max);
    const int count = ibv_poll_cq(cq->verbs, max, (struct ibv_wc *)wcs);
    if (count == 1)
        return finish_all(cq, wcs, 1) ? 1 : sift_or_poll_again(cq, wcs, 1);
    if (count <= 0)
        return RP__LIKELY(count == 0) ? 0 : fail_poll(cq, count);
    return finish_all(cq, wcs, (uint32_t)count) ? count : sift_or_poll_again(cq, wcs, count);
}

static RP__NOINLINE int poll_contended(rp_cq *handle, rp_wc *wcs, int max)
{
    rp__lock_contended(&ib_cq(handle)->lock);
    const int count = poll_locked(ib_cq(handle), wcs, max);
    rp__unlock(&ib_cq(handle)->lock, NULL);
    return count;
}

/* Even a CQ that one thread polls needs the lock: another may create, drain or destroy its QPs. */
int rp__ib_poll(rp_cq *handle, rp_wc *wcs, int max)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__lock_hold hold = rp__lock_try_biased(&cq->lock);
    if (RP__UNLIKELY(hold == NULL))
        return poll_contended(handle, wcs, max);
    const int count = poll_locked(cq, wcs, max);
    rp__unlock(&cq->lock, hold);
    return count;
}
