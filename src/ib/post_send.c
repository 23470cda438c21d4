/* Posting to the send queue. Requests are checked and converted in one pass into a chain that the
 * QP owns, and the whole chain goes to the provider in one call.
 *
 * post_any() takes everything. The rest are short cuts for plain requests, which are valid and have
 * one buffer, from a thread that need not wait for the lock. */
#include <errno.h>

#include "ib/send_wr.h"

/* False if the request has to be refused. */
static bool convert(const rp_qp *qp, const rp_send_wr *wr, struct ibv_send_wr *out)
{
    const bool datagram = qp->attr.type == RP_QP_UD;
    uint32_t length = 0;
    if (!rp__send_wr_valid(qp, wr, &length) || (datagram && !rp__datagram_wr_valid(qp, wr)))
        return false;
    ib_set_shape(out, wr->opcode, wr->sge_count);
    out->send_flags = wr->flags;
    ib_set_operands(out, wr->opcode, wr);
    if (datagram)
        ib_set_destination(out, qp, wr);
    return true;
}

static void count_each(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++)
        rp__count_traffic(&qp->counters.posted[wr->opcode], rp__sge_bytes(wr->sges, wr->sge_count));
}

static rp_status refusal(struct ib_qp *qp, int result, uint32_t index)
{
    const int error = rp__ib_errno(result);
    qp->sender.refused = NULL;
    return error == ENOMEM ? rp__send_queue_full(&qp->handle)
                           : rp__ib_fail_post(&qp->handle.object, error, index);
}

/* Counts the requests before the one that the provider refused, and adds them to `*done`. */
static RP__COLD rp_status stop_short(struct ib_qp *qp, const rp_send_wr *wrs, int result,
                                     uint32_t *done)
{
    const struct ib_sender *sender = &qp->sender;
    const uint32_t taken =
        sender->refused != NULL ? (uint32_t)(sender->refused - sender->chain) : 0;
    count_each(&qp->handle, wrs, taken);
    *done += taken;
    return refusal(qp, result, *done);
}

/* Posts up to one chain's worth, and adds what the provider took to `*done`. */
static rp_status post_chain(struct ib_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *done)
{
    struct ibv_send_wr *chain = qp->sender.chain;
    uint32_t valid = 0;
    for (; valid < count && convert(&qp->handle, &wrs[valid], &chain[valid]); valid++)
        chain[valid].next = &chain[valid + 1];
    if (valid != 0) {
        chain[valid - 1].next = NULL;
        const int result = qp->sender.provider(qp->verbs, chain, &qp->sender.refused);
        if (result != 0)
            return stop_short(qp, wrs, result, done);
    }
    count_each(&qp->handle, wrs, valid);
    *done += valid;
    return valid == count ? RP_OK : rp__refuse_send(&qp->handle, &wrs[valid]);
}

static RP__NOINLINE rp_status post_any(struct ib_qp *qp, const rp_send_wr *wrs, uint32_t count,
                                       uint32_t *posted)
{
    const uint32_t room = qp->handle.attr.send_depth;
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&qp->sender.lock);
    while (status == RP_OK && done < count)
        status = post_chain(qp, wrs + done, RP__MIN(count - done, room), &done);
    rp__unlock(&qp->sender.lock, hold);
    ib_report(posted, done);
    return status;
}

/* What rp__send_wr_valid() comes to for one buffer, once the QP is known to take the opcode. */
RP__INLINE bool is_plain(const struct ib_qp *qp, rp_opcode opcode, const rp_send_wr *wr)
{
    const size_t flags = wr->flags;
    if (RP__UNLIKELY(wr->sge_count != 1) || RP__UNLIKELY(wr->sges == NULL))
        return false;
    if (!rp__opcode_fetches(opcode))
        return RP__LIKELY(flags <= RP__SEND_FLAGS) &&
               RP__LIKELY(wr->sges->length <= qp->sender.longest[flags]);
    if (RP__UNLIKELY(flags >= RP_SEND_INLINE))
        return false;
    if (opcode == RP_OP_READ)
        return RP__LIKELY(wr->sges->length <= qp->handle.max_message_size);
    return RP__LIKELY(wr->sges->length == sizeof(uint64_t)) &&
           RP__LIKELY(wr->remote_addr % sizeof(uint64_t) == 0);
}

/* Like convert(), but leaves the shape alone. False unless the request is plain. */
RP__INLINE bool convert_plain(const struct ib_qp *qp, rp_qp_type type, rp_opcode opcode,
                              const rp_send_wr *restrict wr, struct ibv_send_wr *restrict out)
{
    const bool datagram = type == RP_QP_UD && opcode <= RP_OP_SEND_IMM;
    out->send_flags = wr->flags; /* here, the checks share its register */
    if (!is_plain(qp, opcode, wr) ||
        (datagram && RP__UNLIKELY(!rp__datagram_wr_valid(&qp->handle, wr))))
        return false;
    ib_set_operands(out, opcode, wr);
    if (datagram)
        ib_set_destination(out, &qp->handle, wr);
    return true;
}

/* Reports success ahead of the provider's answer, so that no register has to keep `posted`. */
RP__INLINE void expect_posted(struct ib_sender *sender, uint32_t *posted, uint32_t count)
{
    sender->posted = posted;
    ib_report(posted, count);
}

static RP__COLD rp_status fail_one(struct ib_qp *qp, int result)
{
    ib_report(qp->sender.posted, 0);
    return refusal(qp, result, 0);
}

static RP__COLD rp_status fail_several(struct ib_qp *qp, const rp_send_wr *wrs, int result)
{
    uint32_t done = 0;
    const rp_status status = stop_short(qp, wrs, result, &done);
    ib_report(qp->sender.posted, done);
    return status;
}

/* The QP takes the opcode now. Without `shared`, it has promised one thread at a time. */
RP__INLINE rp_status post_one(struct ib_qp *qp, rp_qp_type type, rp_opcode opcode, bool shared,
                              const rp_send_wr *wr, uint32_t *posted)
{
    struct ib_sender *sender = &qp->sender;
    struct ibv_send_wr *out = &sender->singles[opcode];
    if (shared && RP__UNLIKELY(rp__lock_try_biased(&sender->lock) == NULL))
        return post_any(qp, wr, 1, posted);
    if (!convert_plain(qp, type, opcode, wr, out)) {
        if (shared)
            ib_leave(&sender->lock);
        return post_any(qp, wr, 1, posted);
    }
    expect_posted(sender, posted, 1);
    int result = sender->provider(qp->verbs, out, &sender->refused);
    if (RP__LIKELY(result == 0))
        rp__count_traffic(&qp->handle.counters.posted[opcode],
                          rp__opcode_is_atomic(opcode) ? sizeof(uint64_t) : out->sg_list->length);
    else
        result = fail_one(qp, result);
    if (shared)
        ib_leave(&sender->lock);
    return (rp_status)result;
}

/* Each type of QP and opcode has its own copy of post_one(), with the lock and without. */
#define SHORT_CUTS(X)   \
    X(RC, SEND)         \
    X(RC, SEND_IMM)     \
    X(RC, WRITE)        \
    X(RC, WRITE_IMM)    \
    X(RC, READ)         \
    X(RC, COMPARE_SWAP) \
    X(RC, FETCH_ADD)    \
    X(UD, SEND)         \
    X(UD, SEND_IMM)

#define DEFINE_POST_ONE(name, type, opcode, shared)                                               \
    static rp_status name(struct ib_qp *qp, const rp_send_wr *wr, size_t index, uint32_t *posted) \
    {                                                                                             \
        (void)index;                                                                              \
        return post_one(qp, type, opcode, shared, wr, posted);                                    \
    }
#define DEFINE_BOTH(type, opcode)                                                      \
    DEFINE_POST_ONE(post_shared_##type##_##opcode, RP_QP_##type, RP_OP_##opcode, true) \
    DEFINE_POST_ONE(post_alone_##type##_##opcode, RP_QP_##type, RP_OP_##opcode, false)
SHORT_CUTS(DEFINE_BOTH)

static rp_status post_unsupported(struct ib_qp *qp, const rp_send_wr *wr, size_t index,
                                  uint32_t *posted)
{
    (void)index;
    return post_any(qp, wr, 1, posted);
}

/* How far a batch has been converted. */
struct cursor {
    const rp_send_wr *wr;
    const rp_send_wr *end;
    struct ibv_send_wr *out;
};

/* Converts requests for as long as they have this opcode. False if one is not plain. */
RP__INLINE bool convert_run(const struct ib_qp *qp, rp_qp_type type, rp_opcode opcode,
                            struct cursor *at)
{
    if (RP__UNLIKELY(!rp__takes_opcode(&qp->handle, opcode)))
        return false;
    do {
        if (!convert_plain(qp, type, opcode, at->wr, at->out))
            return false;
        ib_set_shape(at->out, opcode, 1);
        at->out->next = at->out + 1;
        at->out++;
    } while (++at->wr != at->end && at->wr->opcode == opcode);
    return true;
}

RP__INLINE bool convert_next_run(const struct ib_qp *qp, rp_qp_type type, struct cursor *at)
{
#define RUN_CASE(opcode, value, text) \
    case opcode:                      \
        return convert_run(qp, type, opcode, at);
    switch (at->wr->opcode) {
        RP_OPCODE_LIST(RUN_CASE)
    }
    return false;
}

RP__INLINE rp_status post_several(struct ib_qp *qp, rp_qp_type type, const rp_send_wr *wrs,
                                  uint32_t count, uint32_t *posted)
{
    struct ib_sender *sender = &qp->sender;
    if (RP__UNLIKELY(count - 1 >= qp->handle.attr.send_depth) ||
        RP__UNLIKELY(rp__lock_try_biased(&sender->lock) == NULL))
        return post_any(qp, wrs, count, posted);
    struct cursor at = {.wr = wrs, .end = wrs + count, .out = sender->chain};
    do {
        if (RP__UNLIKELY(!convert_next_run(qp, type, &at))) {
            ib_leave(&sender->lock);
            return post_any(qp, wrs, count, posted);
        }
    } while (at.wr != at.end);
    at.out[-1].next = NULL;
    expect_posted(sender, posted, count);
    int result = sender->provider(qp->verbs, sender->chain, &sender->refused);
    if (RP__LIKELY(result == 0)) {
        struct rp__traffic *const by_opcode = qp->handle.counters.posted;
        do
            rp__count_traffic(by_opcode + (uint32_t)wrs->opcode, wrs->sges->length);
        while (++wrs != at.end);
    } else {
        result = fail_several(qp, wrs, result);
    }
    ib_leave(&sender->lock);
    return (rp_status)result;
}

static RP__NOINLINE rp_status post_several_rc(struct ib_qp *qp, const rp_send_wr *wrs,
                                              uint32_t count, uint32_t *posted)
{
    return post_several(qp, RP_QP_RC, wrs, count, posted);
}

static RP__NOINLINE rp_status post_several_ud(struct ib_qp *qp, const rp_send_wr *wrs,
                                              uint32_t count, uint32_t *posted)
{
    return post_several(qp, RP_QP_UD, wrs, count, posted);
}

RP__INLINE rp_status dispatch_one(struct ib_qp *qp, const rp_send_wr *wr, uint32_t *posted)
{
    const uint32_t opcode = (uint32_t)wr->opcode;
    if (RP__UNLIKELY(opcode >=
                     atomic_load_explicit(&qp->handle.opcode_bound, memory_order_relaxed)))
        return post_any(qp, wr, 1, posted);
    return qp->sender.post_one[opcode](qp, wr, opcode, posted);
}

static rp_status post_rc(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    return RP__LIKELY(count == 1) ? dispatch_one(ib_qp(qp), wrs, posted)
                                  : post_several_rc(ib_qp(qp), wrs, count, posted);
}

static rp_status post_ud(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    return RP__LIKELY(count == 1) ? dispatch_one(ib_qp(qp), wrs, posted)
                                  : post_several_ud(ib_qp(qp), wrs, count, posted);
}

static ib_post_one_fn *choose_post_one(const rp_qp *qp, rp_opcode opcode)
{
#define ROW(type, opcode) \
    [RP_QP_##type][RP_OP_##opcode] = {post_shared_##type##_##opcode, post_alone_##type##_##opcode},
    static ib_post_one_fn *const copies[][RP__OPCODE_COUNT][2] = {SHORT_CUTS(ROW)};
    if ((rp__qp_supported_opcodes(qp) >> opcode & 1U) == 0)
        return post_unsupported;
    return copies[qp->attr.type][opcode][(qp->attr.flags & RP_QP_SINGLE_THREAD) != 0];
}

void rp__ib_post_send_install(struct ib_qp *qp)
{
    rp_qp *handle = &qp->handle;
    struct ib_sender *sender = &qp->sender;
    sender->provider = qp->verbs->context->ops.post_send;
    for (rp_opcode opcode = RP_OP_SEND; opcode < RP__OPCODE_COUNT; opcode++) {
        sender->post_one[opcode] = choose_post_one(handle, opcode);
        ib_set_shape(&sender->singles[opcode], opcode, 1);
    }
    for (uint32_t flags = 0; flags <= RP__SEND_FLAGS; flags++)
        sender->longest[flags] =
            (flags & RP_SEND_INLINE) != 0 ? handle->attr.max_inline : handle->max_message_size;
    handle->post_send = handle->attr.type == RP_QP_UD ? post_ud : post_rc;
}
