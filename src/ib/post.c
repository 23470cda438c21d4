/* Posting to send queues, receive queues and SRQs. Requests are checked and converted into a chain
 * that the queue owns, and the whole chain goes to the provider in one call. The queue's lock
 * guards the chain and the queue's counters.
 *
 * Each operation has a general path, and a fast path for valid requests with one SGE each from the
 * thread that holds the lock's bias. */
#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>

#include "base/sleep.h"
#include "ib/ib.h"

#define IB_SMALLEST_PAGE 4096

_Static_assert(sizeof(rp_sge) == sizeof(struct ibv_sge) &&
                   offsetof(rp_sge, addr) == offsetof(struct ibv_sge, addr) &&
                   offsetof(rp_sge, length) == offsetof(struct ibv_sge, length),
               "the provider reads the SGEs of inline data in place");

#define SAME_FLAG(name) (RP_SEND_##name == IBV_SEND_##name)
_Static_assert(SAME_FLAG(FENCE) && SAME_FLAG(SIGNALED) && SAME_FLAG(SOLICITED) && SAME_FLAG(INLINE),
               "send flags are numbered as in verbs");

RP__INLINE void report_posted(uint32_t *posted, uint32_t count)
{
    if (posted != NULL)
        *posted = count;
}

/* `index` counts from the start of the caller's batch. */
static RP__COLD rp_status fail_post(const struct rp__object *queue, int error, uint32_t index)
{
    const char *name = queue->device->info.name;
    if (atomic_load(&queue->device->lost))
        return rp_fail(RP_ERR_DEVICE_LOST, "cannot post: %s has failed or been removed", name);
    return rp__fail_errno(error, "%s refused request %u of the batch", name, index);
}

/* Checks and translates a request's SGEs into `out`, leaving out the empty ones. Returns how many
 * that leaves, or a status. `out[0]` is always set, since some providers read it regardless. */
static int translate_sges(const struct ib_queue *queue, bool writes, const rp_sge *sges,
                          uint32_t count, struct ibv_sge *out)
{
    const struct rp__object *pd = &queue->pd->handle.object;
    int used = 0;
    out[0] = (struct ibv_sge){0};
    for (uint32_t i = 0; i < count; i++) {
        const rp_sge sge = sges[i];
        if (sge.length == 0 ||
            ib_translate_sge(queue->keys, queue->pd_tag, writes, sge, &out[used++]))
            continue;
        /* One kind of provider would copy the data to a stand-in SGE and report success, and
         * another would refuse it with no explanation. */
        if ((writes && ib_has_quirk(pd, IB_COPIES_IN_POLL)) ||
            (queue->sends != NULL && ib_has_quirk(pd, IB_CHECKS_SENDS_AT_POST)))
            return rp_fail(RP_ERR_INVALID,
                           "cannot post: SGE %u, %u bytes at 0x%" PRIx64
                           " with lkey 0x%x, is not within a region of this PD%s",
                           i, sge.length, sge.addr, sge.lkey,
                           writes ? " that allows local writes" : "");
        rp__cancel_defer();
        const rp_status status = rp__ib_faulting_sge(queue->pd, sge.length, &out[used - 1]);
        rp__cancel_allow();
        if (status != RP_OK)
            return status;
    }
    return used == 0 && ib_has_quirk(pd, IB_NEEDS_AN_SGE) ? 1 : used;
}

RP__NOINLINE static int post_without_sigpipe(struct ibv_qp *qp, struct ibv_send_wr *chain,
                                             struct ibv_send_wr **refused)
{
    sigset_t sigpipe;
    sigset_t before;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
    const int result = ibv_post_send(qp, chain, refused);
    if (!sigismember(&before, SIGPIPE)) {
        const int error = errno;
        rp__cancel_defer();
        sigtimedwait(&sigpipe, NULL, &(struct timespec){0});
        rp__cancel_allow();
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        errno = error;
    }
    return result;
}

/* Gives the provider the first `*count` requests of the chain. Returns 0 or an errno, with `*count`
 * lowered to the number taken. */
RP__INLINE int submit_sends(struct ib_qp *qp, uint32_t *count)
{
    struct ibv_send_wr *chain = qp->queues[IB_SEND].sends;
    struct ibv_send_wr *refused = chain;
    chain[*count - 1].next = NULL;
    const int result = RP__UNLIKELY(ib_has_quirk(&qp->handle.object, IB_RAISES_SIGPIPE))
                           ? post_without_sigpipe(qp->verbs, chain, &refused)
                           : ibv_post_send(qp->verbs, chain, &refused);
    if (RP__LIKELY(result == 0))
        return 0;
    *count = refused != NULL ? (uint32_t)(refused - chain) : 0;
    return rp__ib_errno(result);
}

/* Wherever both are passed, either `qp` or `srq` is null. */
RP__INLINE struct ib_queue *receive_queue(struct ib_qp *qp, struct ib_srq *srq)
{
    return qp != NULL ? &qp->queues[IB_RECV] : &srq->queue;
}

/* As submit_sends(). */
RP__INLINE int submit_receives(struct ib_qp *qp, struct ib_srq *srq, uint32_t *count)
{
    struct ibv_recv_wr *chain = receive_queue(qp, srq)->receives;
    struct ibv_recv_wr *refused = chain;
    chain[*count - 1].next = NULL;
    const int result = qp != NULL ? ibv_post_recv(qp->verbs, chain, &refused)
                                  : ibv_post_srq_recv(srq->verbs, chain, &refused);
    if (RP__LIKELY(result == 0))
        return 0;
    *count = refused != NULL ? (uint32_t)(refused - chain) : 0;
    return rp__ib_errno(result);
}

/* How many of `count` more requests the queue has room for. */
static uint32_t room_for(const struct ib_qp *qp, enum ib_side side, uint32_t count)
{
    const struct ib_pending *pending = &qp->members[side].pending;
    if (pending->wrs == NULL)
        return count;
    return RP__MIN(count, qp->queues[side].depth - (pending->head - pending->tail));
}

static void add_pending(struct ib_pending *pending, struct ib_pending_wr wr)
{
    if (pending->wrs == NULL)
        return;
    const uint32_t head = atomic_load_explicit(&pending->head, memory_order_relaxed);
    pending->wrs[head & pending->mask] = wr;
    atomic_store_explicit(&pending->head, head + 1, memory_order_release);
}

/* As submit_sends(), for either queue of a QP on any provider. A queue that keeps its pending
 * requests has had these added, and flushes them itself once the QP has failed. */
static int submit(struct ib_qp *qp, enum ib_side side, uint32_t *count)
{
    struct ib_pending *pending = &qp->members[side].pending;
    const uint32_t all = *count;
    if (pending->wrs == NULL || atomic_load(&qp->handle.state) != RP_QP_ERROR) {
        const int error =
            side == IB_SEND ? submit_sends(qp, count) : submit_receives(qp, NULL, count);
        if (side == IB_RECV && ib_has_quirk(&qp->handle.object, IB_FLUSHES_ON_MODIFY) &&
            atomic_load(&qp->handle.state) == RP_QP_ERROR)
            rp__ib_qp_flush(qp);
        if (pending->wrs == NULL || error == 0)
            return error;
        /* A refusal may be the first sign that the QP has failed. */
        if (error != ENOMEM)
            rp__ib_qp_read_state(qp);
        if (atomic_load(&qp->handle.state) != RP_QP_ERROR) {
            pending->head -= all - *count;
            return error;
        }
    }
    if (!atomic_load(&qp->flushed))
        rp__ib_qp_flush(qp);
    rp__ib_cq_flush_pending(qp, side); /* what this fails to complete is left for a drain */
    *count = all;
    return 0;
}

/* Sends. */

static bool is_ud(const rp_qp *qp)
{
    return qp->attr.type == RP_QP_UD;
}

/* Wherever it is passed, `ud` is is_ud(), which the fast path knows as a constant. */
RP__INLINE bool send_is_valid(const rp_qp *qp, bool ud, const rp_send_wr *wr)
{
    uint32_t length = 0;
    return rp__send_wr_valid(qp, wr, &length) && (!ud || rp__datagram_wr_valid(qp, wr));
}

/* Converts all but the SGEs, and links the request to the next in the chain. */
RP__INLINE void convert_send(const rp_qp *qp, bool ud, const rp_send_wr *restrict wr,
                             struct ibv_send_wr *restrict out)
{
    static const enum ibv_wr_opcode opcodes[RP__OPCODE_COUNT] = {
        [RP_OP_SEND] = IBV_WR_SEND,
        [RP_OP_SEND_IMM] = IBV_WR_SEND_WITH_IMM,
        [RP_OP_WRITE] = IBV_WR_RDMA_WRITE,
        [RP_OP_WRITE_IMM] = IBV_WR_RDMA_WRITE_WITH_IMM,
        [RP_OP_READ] = IBV_WR_RDMA_READ,
        [RP_OP_COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
        [RP_OP_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
        [RP_OP_SEND_INVALIDATE] = IBV_WR_SEND_WITH_INV,
        [RP_OP_INVALIDATE] = IBV_WR_LOCAL_INV,
    };
    out->wr_id = wr->id;
    out->next = out + 1;
    out->opcode = opcodes[wr->opcode];
    out->send_flags = wr->flags;
    out->imm_data = htobe32(wr->imm);
    if (ud) {
        out->wr.ud.ah = ib_ah(wr->ah)->verbs;
        out->wr.ud.remote_qpn = wr->remote_qp;
        out->wr.ud.remote_qkey = rp__datagram_qkey(qp, wr);
    } else if (RP__UNLIKELY(wr->opcode >= RP_OP_COMPARE_SWAP)) {
        out->invalidate_rkey = wr->rkey; /* for the opcodes after the atomics */
        out->wr.atomic.remote_addr = wr->remote_addr;
        out->wr.atomic.compare_add = wr->opcode == RP_OP_FETCH_ADD ? wr->operand : wr->compare;
        out->wr.atomic.swap = wr->operand;
        out->wr.atomic.rkey = wr->rkey;
    } else {
        out->wr.rdma.remote_addr = wr->remote_addr;
        out->wr.rdma.rkey = wr->rkey;
    }
}

static void count_sends(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++)
        rp__count_traffic(&qp->counters.posted[wr->opcode], rp__sge_bytes(wr->sges, wr->sge_count));
}

static rp_status fail_send(rp_qp *qp, int error, uint32_t index)
{
    return error == ENOMEM ? rp__send_queue_full(qp) : fail_post(&qp->object, error, index);
}

static void adapt_flags(struct ib_qp *qp, uint64_t length, struct ibv_send_wr *wr)
{
    const struct rp__object *object = &qp->handle.object;
    const bool is_read = wr->opcode == IBV_WR_RDMA_READ;
    if (ib_has_quirk(object, IB_SIGNALED_ONLY))
        wr->send_flags = (wr->send_flags & IBV_SEND_INLINE) | IBV_SEND_SIGNALED;
    /* Later completions are kept back until the read has its own. */
    if (is_read && ib_has_quirk(object, IB_OVERTAKES_READS))
        wr->send_flags |= IBV_SEND_SIGNALED;
    if (length >= IB_SMALLEST_PAGE && ib_has_quirk(object, IB_LENDS_UNSIGNALED_PAGES))
        wr->send_flags |= IBV_SEND_SIGNALED;
    /* Reads keep their order without a fence, so it moves to the next request of another kind. */
    if (ib_has_quirk(object, IB_NO_FENCED_READS)) {
        const unsigned int fence = (wr->send_flags | qp->carried_fence) & IBV_SEND_FENCE;
        qp->carried_fence = is_read ? fence : 0;
        wr->send_flags = is_read ? wr->send_flags & ~fence : wr->send_flags | fence;
    }
}

/* Puts a request in the chain, with its SGEs at `*sges`, which it advances. */
static rp_status chain_send(struct ib_qp *qp, const rp_send_wr *wr, struct ibv_send_wr *out,
                            struct ibv_sge **sges)
{
    if (!send_is_valid(&qp->handle, is_ud(&qp->handle), wr))
        return rp__refuse_send(&qp->handle, wr);
    convert_send(&qp->handle, is_ud(&qp->handle), wr, out);
    if ((wr->flags & RP_SEND_INLINE) != 0 && wr->sge_count != 0) {
        out->sg_list = (struct ibv_sge *)wr->sges; /* plain pointers, by the API */
        out->num_sge = (int)wr->sge_count;
    } else {
        out->sg_list = *sges;
        out->num_sge = translate_sges(&qp->queues[IB_SEND], rp__opcode_fetches(wr->opcode),
                                      wr->sges, wr->sge_count, *sges);
        if (out->num_sge < 0)
            return (rp_status)out->num_sge;
        *sges += RP__MAX(out->num_sge, 1);
    }
    adapt_flags(qp, rp__sge_bytes(wr->sges, wr->sge_count), out);
    const bool all = (qp->handle.attr.flags & RP_QP_SIGNAL_ALL) != 0;
    const bool signaled = all || (out->send_flags & IBV_SEND_SIGNALED) != 0;
    add_pending(&qp->members[IB_SEND].pending,
                (struct ib_pending_wr){.id = wr->id,
                                       .signaled = signaled,
                                       .hidden = !all && (wr->flags & RP_SEND_SIGNALED) == 0,
                                       .is_read = wr->opcode == RP_OP_READ});
    return RP_OK;
}

/* Posts up to one chain's worth, and adds the number taken to `*done`. */
static rp_status post_send_chain(struct ib_qp *qp, const rp_send_wr *wrs, uint32_t count,
                                 uint32_t *done)
{
    struct ib_queue *queue = &qp->queues[IB_SEND];
    struct ibv_sge *sges = queue->sges;
    const uint32_t room = room_for(qp, IB_SEND, count);
    if (room == 0)
        return send_is_valid(&qp->handle, is_ud(&qp->handle), wrs)
                   ? rp__send_queue_full(&qp->handle)
                   : rp__refuse_send(&qp->handle, wrs);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < room &&
           (status = chain_send(qp, &wrs[taken], &queue->sends[taken], &sges)) == RP_OK)
        taken++;
    const int error = taken != 0 ? submit(qp, IB_SEND, &taken) : 0;
    count_sends(&qp->handle, wrs, taken);
    *done += taken;
    return error != 0 ? fail_send(&qp->handle, error, *done) : status;
}

static RP__NOINLINE rp_status post_send_general(rp_qp *handle, const rp_send_wr *wrs,
                                                uint32_t count, uint32_t *posted)
{
    struct ib_queue *queue = &ib_qp(handle)->queues[IB_SEND];
    uint32_t done = 0;
    rp_status status = RP_OK;
    const bool syscall = ib_has_quirk(&handle->object, IB_SENDS_BY_SYSCALL);
    if (syscall)
        rp__cancel_defer();
    rp__lock_hold hold = rp__lock(&queue->lock);
    while (status == RP_OK && done < count)
        status =
            post_send_chain(ib_qp(handle), wrs + done, RP__MIN(count - done, queue->depth), &done);
    rp__unlock(&queue->lock, hold);
    if (syscall)
        rp__cancel_allow();
    report_posted(posted, done);
    return status;
}

/* Ends a fast path in which the provider took only `taken` requests. */
static RP__COLD rp_status fail_fast_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t taken,
                                         int error, uint32_t *posted)
{
    count_sends(qp, wrs, taken);
    const rp_status status = fail_send(qp, error, taken);
    rp__unlock_biased(rp__lock_biased_hold(&ib_qp(qp)->queues[IB_SEND].lock));
    report_posted(posted, taken);
    return status;
}

/* As chain_send(), for a valid request with one valid SGE. False for any other. */
RP__INLINE bool chain_simple_send(const struct ib_qp *qp, bool ud, const rp_send_wr *restrict wr,
                                  struct ibv_send_wr *restrict out, struct ibv_sge *restrict sge)
{
    const struct ib_queue *queue = &qp->queues[IB_SEND];
    const rp_qp *handle = &qp->handle;
    const uint32_t allowed = atomic_load_explicit(&handle->send_opcodes, memory_order_relaxed);
    const rp_sge *local = wr->sges;
    if (RP__UNLIKELY(wr->sge_count != 1 || local == NULL))
        return false;
    /* Few of the rules apply to a send, write or read that is not inline. */
    if (RP__LIKELY((uint32_t)wr->opcode <= RP_OP_READ && wr->flags < RP_SEND_INLINE)) {
        if (RP__UNLIKELY((allowed >> wr->opcode & 1U) == 0 ||
                         local->length > handle->max_message_size ||
                         (ud && !rp__datagram_wr_valid(handle, wr))))
            return false;
        convert_send(handle, ud, wr, out);
        if (wr->opcode == RP_OP_READ)
            return ib_translate_sge(queue->keys, queue->pd_tag, true, *local, sge);
        return ib_translate_sge(queue->keys, queue->pd_tag, false, *local, sge);
    }
    if (RP__UNLIKELY(!send_is_valid(handle, ud, wr)))
        return false;
    convert_send(handle, ud, wr, out);
    if ((wr->flags & RP_SEND_INLINE) == 0)
        return ib_translate_sge(queue->keys, queue->pd_tag, rp__opcode_fetches(wr->opcode), *local,
                                sge);
    *sge = (struct ibv_sge){local->addr, local->length, 0};
    return true;
}

/* `count` is from 1 to the queue's depth. */
RP__INLINE rp_status post_send_fast(rp_qp *handle, bool ud, const rp_send_wr *wrs, uint32_t count,
                                    uint32_t *posted)
{
    struct ib_queue *queue = &ib_qp(handle)->queues[IB_SEND];
    if (RP__UNLIKELY(rp__lock_try_biased(&queue->lock) == NULL))
        return post_send_general(handle, wrs, count, posted);
    struct ibv_send_wr *out = queue->sends;
    struct ibv_sge *sge = queue->sges;
    const rp_send_wr *wr = wrs;
    do {
        out->sg_list = sge;
        out->num_sge = 1;
        if (RP__UNLIKELY(!chain_simple_send(ib_qp(handle), ud, wr, out++, sge++))) {
            rp__unlock_biased(rp__lock_biased_hold(&queue->lock));
            return post_send_general(handle, wrs, count, posted);
        }
    } while (++wr != wrs + count);
    uint32_t taken = count;
    const int error = submit_sends(ib_qp(handle), &taken);
    if (RP__UNLIKELY(error != 0))
        return fail_fast_send(handle, wrs, taken, error, posted);
    wr = wrs;
    do
        rp__count_traffic(&handle->counters.posted[wr->opcode], wr->sges->length);
    while (++wr != wrs + count);
    rp__unlock_biased(rp__lock_biased_hold(&queue->lock));
    report_posted(posted, count);
    return RP_OK;
}

static RP__NOINLINE rp_status post_send_batch(rp_qp *qp, const rp_send_wr *wrs, uint32_t count,
                                              uint32_t *posted)
{
    if (RP__UNLIKELY(count - 1 >= ib_qp(qp)->queues[IB_SEND].depth))
        return post_send_general(qp, wrs, count, posted);
    return is_ud(qp) ? post_send_fast(qp, true, wrs, count, posted)
                     : post_send_fast(qp, false, wrs, count, posted);
}

/* With a constant count, the fast path compiles to straight-line code. */
static rp_status post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    return RP__LIKELY(count == 1) ? post_send_fast(qp, false, wrs, 1, posted)
                                  : post_send_batch(qp, wrs, count, posted);
}

static rp_status post_datagram(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    return RP__LIKELY(count == 1) ? post_send_fast(qp, true, wrs, 1, posted)
                                  : post_send_batch(qp, wrs, count, posted);
}

/* Returns 0 or an errno. */
static int submit_bind(struct ib_qp *qp, const rp_bind_wr *wr, struct ibv_mr *region, uint32_t key)
{
    struct ibv_mw *mw = ib_mw(wr->mw)->verbs;
    const struct ibv_mw_bind_info info = {region, wr->addr, wr->length, wr->access};
    if (wr->mw->type == RP_MW_TYPE_1)
        return rp__ib_errno(
            ibv_bind_mw(qp->verbs, mw, &(struct ibv_mw_bind){wr->id, wr->flags, info}));
    struct ibv_send_wr *refused = NULL;
    struct ibv_send_wr bind = {.wr_id = wr->id,
                               .opcode = IBV_WR_BIND_MW,
                               .send_flags = wr->flags,
                               .bind_mw = {mw, key, info}};
    const int error = rp__ib_errno(ibv_post_send(qp->verbs, &bind, &refused));
    if (error == 0)
        mw->rkey = key; /* providers name the window by this at the next bind */
    return error;
}

rp_status rp__ib_post_bind(rp_qp *handle, const rp_bind_wr *wr, uint32_t *key)
{
    struct ib_queue *queue = &ib_qp(handle)->queues[IB_SEND];
    const struct ib_mr *mr = ib_mr(wr->mr);
    rp__cancel_defer();
    /* Some providers read the region even to unbind, so the PD's guard region stands in for none.
     */
    rp_status status = mr != NULL ? RP_OK : rp__ib_faulting_sge(queue->pd, 0, &(struct ibv_sge){0});
    if (status == RP_OK) {
        struct ibv_mr *region = mr == NULL            ? queue->pd->guard
                                : mr->at_iova != NULL ? mr->at_iova
                                                      : mr->verbs;
        rp__lock_hold hold = rp__lock(&queue->lock);
        const int error = submit_bind(ib_qp(handle), wr, region, *key);
        if (error == 0)
            rp__count_traffic(&handle->counters.posted[RP_OP_BIND], 0);
        else
            status = fail_send(handle, error, 0);
        rp__unlock(&queue->lock, hold);
        *key = ib_mw(wr->mw)->verbs->rkey;
    }
    rp__cancel_allow();
    return status;
}

/* Receives. */

RP__INLINE bool receive_is_valid(const struct ib_qp *qp, const struct ib_srq *srq,
                                 const rp_recv_wr *wr)
{
    return qp != NULL ? rp__recv_wr_valid(&qp->handle, wr)
                      : rp__recv_shape_valid(wr, srq->handle.max_sge);
}

static rp_status fail_receive(struct ib_qp *qp, const struct ib_srq *srq, int error, uint32_t index)
{
    if (error != ENOMEM)
        return fail_post(qp != NULL ? &qp->handle.object : &srq->handle.object, error, index);
    return qp != NULL ? rp__recv_queue_full(&qp->handle)
                      : rp__fail_static(RP_ERR_QUEUE_FULL, "the SRQ is full");
}

/* As chain_send(). */
static rp_status chain_receive(struct ib_qp *qp, struct ib_srq *srq, const rp_recv_wr *wr,
                               struct ibv_recv_wr *out, struct ibv_sge **sges)
{
    if (!receive_is_valid(qp, srq, wr))
        return qp != NULL ? rp__refuse_recv(&qp->handle, wr)
                          : rp__refuse_srq_recv(&srq->handle, wr);
    const int used = translate_sges(receive_queue(qp, srq), true, wr->sges, wr->sge_count, *sges);
    if (used < 0)
        return (rp_status)used;
    *out = (struct ibv_recv_wr){wr->id, out + 1, *sges, used};
    *sges += RP__MAX(used, 1);
    if (qp != NULL)
        add_pending(&qp->members[IB_RECV].pending,
                    (struct ib_pending_wr){.id = wr->id, .signaled = true});
    return RP_OK;
}

/* As post_send_chain(). */
static rp_status post_recv_chain(struct ib_qp *qp, struct ib_srq *srq, const rp_recv_wr *wrs,
                                 uint32_t count, uint32_t *done)
{
    struct ib_queue *queue = receive_queue(qp, srq);
    struct ibv_sge *sges = queue->sges;
    const uint32_t room = qp != NULL ? room_for(qp, IB_RECV, count) : count;
    if (room == 0)
        return fail_receive(qp, srq, ENOMEM, *done);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < room &&
           (status = chain_receive(qp, srq, &wrs[taken], &queue->receives[taken], &sges)) == RP_OK)
        taken++;
    int error = 0;
    if (taken != 0)
        error = qp != NULL ? submit(qp, IB_RECV, &taken) : submit_receives(NULL, srq, &taken);
    if (qp != NULL)
        rp__count(&qp->handle.counters.receives_posted, taken);
    *done += taken;
    return error != 0 ? fail_receive(qp, srq, error, *done) : status;
}

static RP__NOINLINE rp_status post_recv_general(struct ib_qp *qp, struct ib_srq *srq,
                                                const rp_recv_wr *wrs, uint32_t count,
                                                uint32_t *posted)
{
    struct ib_queue *queue = receive_queue(qp, srq);
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&queue->lock);
    while (status == RP_OK && done < count)
        status = post_recv_chain(qp, srq, wrs + done, RP__MIN(count - done, queue->depth), &done);
    rp__unlock(&queue->lock, hold);
    report_posted(posted, done);
    return status;
}

/* As fail_fast_send(). */
static RP__COLD rp_status fail_fast_receive(struct ib_qp *qp, struct ib_srq *srq, uint32_t taken,
                                            int error, uint32_t *posted)
{
    if (qp != NULL)
        rp__count(&qp->handle.counters.receives_posted, taken);
    const rp_status status = fail_receive(qp, srq, error, taken);
    rp__unlock_biased(rp__lock_biased_hold(&receive_queue(qp, srq)->lock));
    report_posted(posted, taken);
    return status;
}

/* `count` is from 1 to the queue's depth. Every queue allows one SGE. */
RP__INLINE rp_status post_recv_fast(struct ib_qp *qp, struct ib_srq *srq, const rp_recv_wr *wrs,
                                    uint32_t count, uint32_t *posted)
{
    struct ib_queue *queue = receive_queue(qp, srq);
    if (RP__UNLIKELY((qp != NULL &&
                      !atomic_load_explicit(&qp->handle.takes_receives, memory_order_relaxed)) ||
                     rp__lock_try_biased(&queue->lock) == NULL))
        return post_recv_general(qp, srq, wrs, count, posted);
    struct ibv_recv_wr *out = queue->receives;
    struct ibv_sge *sge = queue->sges;
    const rp_recv_wr *wr = wrs;
    do {
        if (RP__UNLIKELY(wr->sge_count != 1 || wr->sges == NULL ||
                         !ib_translate_sge(queue->keys, queue->pd_tag, true, *wr->sges, sge))) {
            rp__unlock_biased(rp__lock_biased_hold(&queue->lock));
            return post_recv_general(qp, srq, wrs, count, posted);
        }
        *out = (struct ibv_recv_wr){wr->id, out + 1, sge++, 1};
        out++;
    } while (++wr != wrs + count);
    uint32_t taken = count;
    const int error = submit_receives(qp, srq, &taken);
    if (RP__UNLIKELY(error != 0))
        return fail_fast_receive(qp, srq, taken, error, posted);
    if (qp != NULL)
        rp__count(&qp->handle.counters.receives_posted, count);
    rp__unlock_biased(rp__lock_biased_hold(&queue->lock));
    report_posted(posted, count);
    return RP_OK;
}

static RP__NOINLINE rp_status post_recv_batch(struct ib_qp *qp, struct ib_srq *srq,
                                              const rp_recv_wr *wrs, uint32_t count,
                                              uint32_t *posted)
{
    return count - 1 < receive_queue(qp, srq)->depth
               ? post_recv_fast(qp, srq, wrs, count, posted)
               : post_recv_general(qp, srq, wrs, count, posted);
}

static __attribute__((nonnull(1))) rp_status post_qp_recv(rp_qp *qp, const rp_recv_wr *wrs,
                                                          uint32_t count, uint32_t *posted)
{
    return RP__LIKELY(count == 1) ? post_recv_fast(ib_qp(qp), NULL, wrs, 1, posted)
                                  : post_recv_batch(ib_qp(qp), NULL, wrs, count, posted);
}

static rp_status post_qp_recv_general(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                                      uint32_t *posted)
{
    return post_recv_general(ib_qp(qp), NULL, wrs, count, posted);
}

rp_status rp__ib_post_srq_recv(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    return RP__LIKELY(count == 1) ? post_recv_fast(NULL, ib_srq(srq), wrs, 1, posted)
                                  : post_recv_batch(NULL, ib_srq(srq), wrs, count, posted);
}

void rp__ib_post_install(struct ib_qp *qp)
{
    rp_qp *handle = &qp->handle;
    if (ib_has_quirk(&handle->object, IB_LOSES_LATE_SENDS | IB_SENDS_BY_SYSCALL))
        handle->post_send = post_send_general;
    else
        handle->post_send = is_ud(handle) ? post_datagram : post_send;
    handle->post_recv = ib_has_quirk(&handle->object, IB_LOSES_LATE_RECEIVES | IB_FLUSHES_ON_MODIFY)
                            ? post_qp_recv_general
                            : post_qp_recv;
}

/* The chain is left uninitialised, so that only the part that batches reach takes up memory. */
bool rp__ib_queue_init(struct ib_queue *queue, enum ib_side side, rp_pd *pd, uint32_t depth,
                       uint32_t max_sge)
{
    rp__lock_init(&queue->lock, false);
    queue->depth = RP__MAX(depth, 1);
    queue->pd = ib_pd(pd);
    queue->pd_tag = ib_key_tag(pd->object.id, 0);
    queue->keys = &ib_device_of(&pd->object)->keys;
    queue->sges = malloc((size_t)queue->depth * RP__MAX(max_sge, 1) * sizeof *queue->sges);
    if (side == IB_SEND)
        queue->sends = malloc(queue->depth * sizeof *queue->sends);
    else
        queue->receives = malloc(queue->depth * sizeof *queue->receives);
    return queue->sges != NULL && (queue->sends != NULL || queue->receives != NULL);
}

void rp__ib_queue_destroy(struct ib_queue *queue)
{
    rp__lock_destroy(&queue->lock);
    free(queue->sges);
    free(queue->sends);
    free(queue->receives);
}
