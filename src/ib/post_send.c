/* Posting to the send queue. Requests are checked and converted in one pass into a chain that the
 * QP owns, and the whole chain goes to the provider in one call. */
#include <endian.h>
#include <errno.h>
#include <string.h>

#include "core/post.h"
#include "ib/ib.h"

_Static_assert(sizeof(rp_sge) == sizeof(struct ibv_sge) &&
                   offsetof(rp_sge, addr) == offsetof(struct ibv_sge, addr) &&
                   offsetof(rp_sge, length) == offsetof(struct ibv_sge, length) &&
                   offsetof(rp_sge, lkey) == offsetof(struct ibv_sge, lkey),
               "the provider reads the caller's entries in place");

#define SAME_FLAG(name) (RP_SEND_##name == IBV_SEND_##name)
_Static_assert(SAME_FLAG(FENCE) && SAME_FLAG(SIGNALED) && SAME_FLAG(SOLICITED) && SAME_FLAG(INLINE),
               "send flags are numbered as in verbs");

/* Two neighbouring fields of a verbs request with one buffer, to be copied as one. */
static const struct {
    int num_sge;
    enum ibv_wr_opcode opcode;
} shapes[RP__OPCODE_COUNT] = {
    [RP_OP_SEND] = {1, IBV_WR_SEND},
    [RP_OP_SEND_IMM] = {1, IBV_WR_SEND_WITH_IMM},
    [RP_OP_WRITE] = {1, IBV_WR_RDMA_WRITE},
    [RP_OP_WRITE_IMM] = {1, IBV_WR_RDMA_WRITE_WITH_IMM},
    [RP_OP_READ] = {1, IBV_WR_RDMA_READ},
    [RP_OP_COMPARE_SWAP] = {1, IBV_WR_ATOMIC_CMP_AND_SWP},
    [RP_OP_FETCH_ADD] = {1, IBV_WR_ATOMIC_FETCH_AND_ADD},
};

#define THEIRS(field) offsetof(struct ibv_send_wr, field)
#define OURS(field) offsetof(rp_send_wr, field)
_Static_assert(THEIRS(opcode) == THEIRS(num_sge) + sizeof(int) &&
                   THEIRS(wr.rdma.rkey) - THEIRS(wr.rdma) == OURS(rkey) - OURS(remote_addr) &&
                   THEIRS(wr.atomic.remote_addr) == THEIRS(wr.rdma.remote_addr),
               "neighbouring fields can be copied together");

/* All that a send, write or read of one buffer needs, but the link to the next. */
RP__INLINE void convert_plain(const rp_send_wr *restrict wr, struct ibv_send_wr *restrict out)
{
    out->wr_id = wr->id;
    out->sg_list = (struct ibv_sge *)wr->sges;
    memcpy((char *)out + THEIRS(num_sge), &shapes[(uint32_t)wr->opcode], sizeof shapes[0]);
    out->send_flags = wr->flags;
    out->imm_data = htobe32(wr->imm);
    memcpy(&out->wr.rdma, (const char *)wr + OURS(remote_addr), sizeof out->wr.rdma);
}

RP__INLINE void convert_atomic(const rp_send_wr *restrict wr, struct ibv_send_wr *restrict out)
{
    out->wr.atomic.rkey = wr->rkey;
    out->wr.atomic.compare_add = wr->opcode == RP_OP_FETCH_ADD ? wr->operand : wr->compare;
    out->wr.atomic.swap = wr->operand;
}

/* False if the request has to be refused. */
static bool convert(const rp_qp *qp, const rp_send_wr *wr, struct ibv_send_wr *out)
{
    const bool datagram = qp->attr.type == RP_QP_UD;
    uint32_t length = 0;
    if (!rp__send_wr_valid(qp, wr, &length) || (datagram && !rp__datagram_wr_valid(qp, wr)))
        return false;
    convert_plain(wr, out);
    out->num_sge = (int)wr->sge_count;
    if (datagram) {
        out->wr.ud.ah = ib_ah(wr->ah)->verbs;
        out->wr.ud.remote_qpn = wr->remote_qp;
        out->wr.ud.remote_qkey = rp__datagram_qkey(qp, wr);
    } else if (rp__opcode_is_atomic(wr->opcode)) {
        convert_atomic(wr, out);
    }
    return true;
}

/* Like convert(), for an RC request with one buffer: the part of rp__send_wr_valid() that most
 * posts need. `allowed` has a bit for each opcode that can be posted now. False for any other
 * request. */
RP__INLINE bool convert_quickly(const rp_qp *qp, uint32_t allowed, const rp_send_wr *restrict wr,
                                struct ibv_send_wr *restrict out)
{
    const uint32_t opcode = (uint32_t)wr->opcode;
    const uint32_t flags = wr->flags;
    if (RP__UNLIKELY(wr->sge_count != 1) || RP__UNLIKELY(wr->sges == NULL))
        return false;
    const uint32_t length = wr->sges->length;
    if (RP__UNLIKELY(opcode > RP_OP_READ)) {
        if (opcode >= RP__OPCODE_COUNT || (allowed >> opcode & 1U) == 0 ||
            flags >= RP_SEND_INLINE || length != sizeof(uint64_t) ||
            wr->remote_addr % sizeof(uint64_t) != 0)
            return false;
        convert_plain(wr, out);
        convert_atomic(wr, out);
        return true;
    }
    if (RP__UNLIKELY((allowed >> opcode & 1U) == 0))
        return false;
    if (RP__LIKELY(flags < RP_SEND_INLINE)) {
        if (RP__UNLIKELY(length > qp->max_message_size))
            return false;
    } else if (flags > RP__SEND_FLAGS || length > qp->attr.max_inline || opcode == RP_OP_READ) {
        return false;
    }
    convert_plain(wr, out);
    return true;
}

static void count_each(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++)
        rp__count_traffic(&qp->counters.posted[wr->opcode], rp__sge_bytes(wr->sges, wr->sge_count));
}

/* Counts the requests before the one that the provider refused, and adds them to `*done`. */
static RP__COLD rp_status stop_short(struct ib_qp *qp, const rp_send_wr *wrs, int result,
                                     uint32_t *done)
{
    const int error = rp__ib_errno(result);
    const uint32_t taken =
        qp->refused_send != NULL ? (uint32_t)(qp->refused_send - qp->send_chain) : 0;
    qp->refused_send = NULL;
    count_each(&qp->handle, wrs, taken);
    *done += taken;
    return error == ENOMEM ? rp__send_queue_full(&qp->handle)
                           : rp__ib_fail_post(&qp->handle.object, error, *done);
}

/* Posts up to one chain's worth, and adds what the provider took to `*done`. */
static rp_status post_chain(struct ib_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *done)
{
    struct ibv_send_wr *chain = qp->send_chain;
    uint32_t valid = 0;
    for (; valid < count && convert(&qp->handle, &wrs[valid], &chain[valid]); valid++)
        chain[valid].next = &chain[valid + 1];
    if (valid != 0) {
        chain[valid - 1].next = NULL;
        const int result = ibv_post_send(qp->verbs, chain, &qp->refused_send);
        if (result != 0)
            return stop_short(qp, wrs, result, done);
    }
    count_each(&qp->handle, wrs, valid);
    *done += valid;
    return valid == count ? RP_OK : rp__refuse_send(&qp->handle, &wrs[valid]);
}

/* Takes any batch. The functions below are short cuts, and leave the rest to this one. */
static RP__NOINLINE rp_status post_any(rp_qp *handle, const rp_send_wr *wrs, uint32_t count,
                                       uint32_t *posted)
{
    struct ib_qp *qp = ib_qp(handle);
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&qp->send_lock);
    while (status == RP_OK && done < count)
        status = post_chain(qp, wrs + done, RP__MIN(count - done, handle->attr.send_depth), &done);
    rp__unlock(&qp->send_lock, hold);
    if (posted != NULL)
        *posted = done;
    return status;
}

static RP__COLD rp_status fail_plain(struct ib_qp *qp, const rp_send_wr *wrs, int result,
                                     uint32_t *posted, rp__lock_hold hold)
{
    uint32_t done = 0;
    const rp_status status = stop_short(qp, wrs, result, &done);
    ib_leave(hold);
    if (posted != NULL)
        *posted = done;
    return status;
}

/* `count` is from 1 to the depth. `hold` is the biased lock, or null if the QP needs no lock. */
RP__INLINE rp_status post_plain(struct ib_qp *qp, const rp_send_wr *wrs, uint32_t count,
                                uint32_t *posted, rp__lock_hold hold)
{
    const uint32_t allowed = atomic_load_explicit(&qp->handle.send_opcodes, memory_order_relaxed);
    const rp_send_wr *const end = wrs + count;
    const rp_send_wr *wr = wrs;
    struct ibv_send_wr *const chain = qp->send_chain;
    struct ibv_send_wr *out = chain;
    for (;; out++) {
        if (RP__UNLIKELY(!convert_quickly(&qp->handle, allowed, wr, out))) {
            ib_leave(hold);
            return post_any(&qp->handle, wrs, count, posted);
        }
        if (++wr == end)
            break;
        out->next = out + 1;
    }
    out->next = NULL;
    const int result = ibv_post_send(qp->verbs, chain, &qp->refused_send);
    if (RP__UNLIKELY(result != 0))
        return fail_plain(qp, wrs, result, posted, hold);
    struct rp__traffic *const by_opcode = qp->handle.counters.posted;
    do
        rp__count_traffic(by_opcode + (uint32_t)wrs->opcode, wrs->sges->length);
    while (++wrs != end);
    ib_leave(hold);
    if (posted != NULL)
        *posted = count;
    return RP_OK;
}

static RP__NOINLINE rp_status post_several(rp_qp *handle, const rp_send_wr *wrs, uint32_t count,
                                           uint32_t *posted)
{
    struct ib_qp *qp = ib_qp(handle);
    rp__lock_hold hold =
        count - 1 < handle->attr.send_depth ? rp__lock_try_biased(&qp->send_lock) : NULL;
    return hold != NULL ? post_plain(qp, wrs, count, posted, hold)
                        : post_any(handle, wrs, count, posted);
}

static RP__NOINLINE rp_status post_one(rp_qp *handle, const rp_send_wr *wr, uint32_t *posted)
{
    rp__lock_hold hold = rp__lock_try_biased(&ib_qp(handle)->send_lock);
    return hold != NULL ? post_plain(ib_qp(handle), wr, 1, posted, hold)
                        : post_any(handle, wr, 1, posted);
}

static RP__NOINLINE rp_status post_one_unlocked(rp_qp *handle, const rp_send_wr *wr,
                                                uint32_t *posted)
{
    return post_plain(ib_qp(handle), wr, 1, posted, NULL);
}

static rp_status post_shared(rp_qp *handle, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    return count == 1 ? post_one(handle, wrs, posted) : post_several(handle, wrs, count, posted);
}

static rp_status post_single_thread(rp_qp *handle, const rp_send_wr *wrs, uint32_t count,
                                    uint32_t *posted)
{
    return count == 1 ? post_one_unlocked(handle, wrs, posted)
                      : post_several(handle, wrs, count, posted);
}

void rp__ib_post_send_install(struct ib_qp *qp)
{
    rp_qp *handle = &qp->handle;
    const bool single_thread = (handle->attr.flags & RP_QP_SINGLE_THREAD) != 0;
    if (handle->attr.type == RP_QP_UD)
        handle->post_send = post_any;
    else
        handle->post_send = single_thread ? post_single_thread : post_shared;
}
