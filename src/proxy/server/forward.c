#include "proxy/server/forward.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define BATCH 16
/* A software device copies while it posts, and other clients wait meanwhile. */
#define BYTES_PER_TURN (UINT64_C(1) << 20)
/* A device that has more than this many completions to give has a live peer feeding it. */
#define COLLECT_ROUNDS_MAX (RP__RING_CELLS / BATCH)

/* Neighbouring requests for one queue, which the device gets in one call. */
struct batch {
    enum rp__entry_type type;
    struct served_object *queue;
    uint32_t count;
    uint32_t with_bad_sges; /* one bit for each request */
    uint64_t bytes;         /* of the whole turn */
    union {
        rp_send_wr sends[BATCH];
        rp_recv_wr recvs[BATCH];
    };
    rp_sge inline_sges[BATCH];
    union rp__entry entries[BATCH];
};

RP__INLINE void count(struct rp__session *session, enum rp__proxy_counter counter, uint64_t amount)
{
    rp__count(&session->counters[counter], amount);
}

void rp__start_polling(struct rp__session *session, struct served_object *object)
{
    object->cq.active = true;
    if (!rp__list_linked(&object->cq.polled_node) && !object->cq.broken)
        rp__list_append(&session->polled_cqs, &object->cq.polled_node);
}

void rp__cq_unsolicit(struct rp__session *session, struct served_object *object)
{
    session->solicited_cqs -= object->cq.solicited;
    object->cq.solicited = false;
}

/* A refused request must complete after those that the device took, and only a drain shows when
 * that is. So it waits here for the session's thread, as do the QP's later requests. */
static void keep_refusal(struct rp__session *session, struct served_qp *qp,
                         struct refused_request refusal)
{
    const uint32_t capacity = qp->send_depth + qp->recv_depth;
    if (qp->refusals == NULL && (qp->refusals = malloc(capacity * sizeof(refusal))) != NULL) {
        rp__list_append(&session->refusing_qps, &qp->refusing_node);
        rp__session_wake(session);
    }
    if (qp->refusals == NULL)
        rp__session_end(session, rp__fail_errno(ENOMEM, "the daemon cannot fail a request"));
    else if (qp->refusal_count == capacity)
        rp__session_drop(session, "the client posted more than its QP holds");
    else
        qp->refusals[qp->refusal_count++] = refusal;
}

RP__COLD static void refuse_from(struct rp__session *session, const struct batch *batch,
                                 uint32_t first)
{
    RP_LOG(RP_LOG_INFO, "client %u: %s", session->id, rp_last_error());
    if (batch->type == RP__ENTRY_SRQ_RECV) {
        /* An SRQ has no CQ in which a receive could fail. */
        struct rp__proxy_notice notice;
        rp__notice_init(&notice, RP__PROXY_SRQ_EVENT, batch->queue);
        notice.event = RP_EVENT_SRQ_ERR;
        rp__session_notify(session, &notice);
        return;
    }
    for (uint32_t i = first; i < batch->count; i++) {
        const bool is_send = batch->type == RP__ENTRY_SEND;
        const uint64_t id = is_send ? batch->sends[i].id : batch->recvs[i].id;
        const bool bad_sge = (batch->with_bad_sges >> i & 1) != 0;
        keep_refusal(session, &batch->queue->qp,
                     (struct refused_request){(uint32_t)id,
                                              bad_sge ? RP_WC_LOC_PROT_ERR : RP_WC_LOC_QP_OP_ERR,
                                              is_send});
    }
}

static void submit(struct rp__session *session, struct batch *batch)
{
    if (batch->count == 0)
        return;
    struct served_object *queue = batch->queue;
    const bool sends = batch->type == RP__ENTRY_SEND;
    uint32_t posted = 0;
    rp_status status;
    if (batch->type == RP__ENTRY_SRQ_RECV) {
        status = rp_post_srq_recv(queue->srq, batch->recvs, batch->count, &posted);
    } else if (RP__UNLIKELY(queue->qp.refusals != NULL)) {
        status = rp__fail_static(RP_ERR_STATE, "the QP has refused an earlier request");
    } else if (sends) {
        status = rp_post_send(queue->qp.real, batch->sends, batch->count, &posted);
        rp__start_polling(session, queue->qp.send_cq);
    } else {
        status = rp_post_recv(queue->qp.real, batch->recvs, batch->count, &posted);
    }
    if (RP__UNLIKELY(status != RP_OK) && status != RP_ERR_DEVICE_LOST)
        refuse_from(session, batch, posted);
    count(session, sends ? RP__PROXY_COUNT_SENDS : RP__PROXY_COUNT_RECEIVES, batch->count);
    batch->count = 0;
    batch->with_bad_sges = 0;
}

RP__INLINE uint64_t work_id(const struct rp__proxy_post *post)
{
    return (uint64_t)post->queue << RP__PROXY_TAG_BITS | post->tag;
}

/* Some providers use an SGE's address as a pointer, so the client's never reaches them. An SGE
 * outside its region points at scratch memory instead, and the device fails it in its turn. */
RP__INLINE void translate(struct rp__session *session, struct batch *batch, rp_sge *sge)
{
    const struct served_object *region =
        rp__handles_find(&session->tables[RP__PROXY_MR], sge->lkey);
    sge->lkey = 0;
    if (RP__LIKELY(region != NULL)) {
        const struct served_mr *mr = &region->mr;
        uint64_t offset = sge->addr - mr->remote_addr;
        if (RP__UNLIKELY(offset >= mr->length))
            offset = sge->addr - mr->iova;
        sge->lkey = mr->real_lkey;
        sge->addr = mr->real_addr + offset;
        if (RP__LIKELY(offset < mr->length && sge->length <= mr->length - offset))
            return;
    }
    sge->addr = (uintptr_t)session->scratch;
    batch->with_bad_sges |= 1U << batch->count;
}

RP__INLINE bool decode_sges(struct rp__session *session, struct batch *batch,
                            struct rp__proxy_post *post, size_t payload, uint32_t *sge_count)
{
    *sge_count = (uint32_t)(payload / sizeof(rp_sge));
    if (RP__UNLIKELY(payload % sizeof(rp_sge) != 0 || *sge_count > RP_MAX_SGE))
        return false;
    for (uint32_t i = 0; i < *sge_count; i++)
        translate(session, batch, &post->sges[i]);
    return true;
}

static bool decode_send(struct rp__session *session, struct batch *batch,
                        struct rp__proxy_post *post, size_t payload)
{
    rp_send_wr *wr = &batch->sends[batch->count];
    *wr = (rp_send_wr){.id = work_id(post),
                       .sges = post->sges,
                       .opcode = post->opcode,
                       .flags = post->flags,
                       .imm = post->imm};
    if (RP__UNLIKELY(batch->queue->qp.datagram)) {
        const struct served_object *ah = rp__handles_find(&session->tables[RP__PROXY_AH], post->ah);
        wr->ah = ah != NULL ? ah->ah : NULL; /* without one, the post is refused */
        wr->remote_qp = post->remote_qp;
        wr->qkey = post->qkey;
    } else {
        wr->remote_addr = post->remote_addr;
        wr->rkey = post->rkey;
    }
    if ((post->flags & RP_SEND_INLINE) != 0) {
        rp_sge *sge = &batch->inline_sges[batch->count];
        *sge = (rp_sge){.addr = (uintptr_t)post->bytes, .length = (uint32_t)payload};
        wr->sges = sge;
        wr->sge_count = 1;
    } else if (wr->opcode == RP_OP_COMPARE_SWAP || wr->opcode == RP_OP_FETCH_ADD) {
        if (payload != sizeof(post->atomic))
            return false;
        translate(session, batch, &post->atomic.sge);
        wr->sge_count = 1;
        wr->operand = post->atomic.operand;
        wr->compare = post->atomic.compare;
    } else if (!decode_sges(session, batch, post, payload, &wr->sge_count)) {
        return false;
    }
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < wr->sge_count; i++)
        bytes += wr->sges[i].length;
    batch->bytes += bytes;
    count(session, RP__PROXY_COUNT_SEND_BYTES, bytes);
    return bytes <= session->max_message;
}

static bool decode_recv(struct rp__session *session, struct batch *batch,
                        struct rp__proxy_post *post, size_t payload)
{
    rp_recv_wr *wr = &batch->recvs[batch->count];
    *wr = (rp_recv_wr){.id = work_id(post), .sges = post->sges};
    return decode_sges(session, batch, post, payload, &wr->sge_count);
}

static struct served_object *find_queue(const struct rp__session *session, uint32_t type,
                                        uint32_t handle)
{
    if (type == RP__ENTRY_SEND || type == RP__ENTRY_RECV)
        return rp__handles_find(&session->tables[RP__PROXY_QP], handle);
    if (type == RP__ENTRY_SRQ_RECV)
        return rp__handles_find(&session->tables[RP__PROXY_SRQ], handle);
    return type == RP__ENTRY_UNSOLICIT ? rp__handles_find(&session->tables[RP__PROXY_CQ], handle)
                                       : NULL;
}

static bool take_entry(struct rp__session *session, struct batch *batch, struct rp__entry_head head,
                       struct rp__proxy_post *post)
{
    struct served_object *queue = find_queue(session, head.type, post->queue);
    if (RP__UNLIKELY(queue == NULL || head.length < RP__POST_HEAD))
        return false;
    if (RP__UNLIKELY(head.type == RP__ENTRY_UNSOLICIT)) {
        rp__cq_unsolicit(session, queue);
        return true;
    }
    if (queue != batch->queue || head.type != batch->type)
        submit(session, batch);
    batch->queue = queue;
    batch->type = (enum rp__entry_type)head.type;
    const size_t payload = head.length - RP__POST_HEAD;
    if (!(head.type == RP__ENTRY_SEND ? decode_send(session, batch, post, payload)
                                      : decode_recv(session, batch, post, payload)))
        return false;
    batch->count++;
    return true;
}

/* Returns how many entries it took. */
static uint32_t take_batch(struct rp__session *session, uint32_t most, uint64_t *bytes)
{
    struct batch batch;
    batch.type = RP__ENTRY_SEND;
    batch.queue = NULL;
    batch.count = 0;
    batch.with_bad_sges = 0;
    batch.bytes = *bytes;
    uint32_t taken = 0;
    for (; taken < RP__MIN(most, BATCH) && batch.bytes < BYTES_PER_TURN && !session->ended;
         taken++) {
        struct rp__entry_head head;
        const enum rp__ring_result result =
            rp__ring_read(&session->posts, &head, &batch.entries[taken]);
        if (result == RP__RING_EMPTY)
            break;
        if (result == RP__RING_CORRUPT ||
            !take_entry(session, &batch, head, &batch.entries[taken].post))
            rp__session_drop(session, "the client's ring holds something that is not a request");
    }
    if (taken != 0) {
        submit(session, &batch);
        rp__ring_release(&session->posts);
        session->active = true;
    }
    *bytes = batch.bytes;
    return taken;
}

void rp__forward_all_posts(struct rp__session *session)
{
    for (uint32_t total = 0, taken = 1; total < RP__RING_CELLS && taken != 0; total += taken) {
        uint64_t bytes = 0;
        taken = take_batch(session, BATCH, &bytes);
    }
}

/* At most one wake-up is on its way. The caller has made the fence of the handshake. */
static void wake_client(struct rp__session *session)
{
    if (session->wakeups_sent !=
        atomic_load_explicit(&session->shared->wakeups_seen, memory_order_relaxed))
        return;
    session->wakeups_sent++;
    rp__session_send(session, RP__PROXY_WAKEUP, NULL, 0, -1);
}

static void wake_cq_waiters(struct rp__session *session, struct served_object *object)
{
    struct rp__proxy_cq_waits *cq_waits =
        &session->shared->cq_waits[rp__handle_index(object->handle)];
    rp__ring_fence(&session->completions);
    const uint32_t futex_request = atomic_load_explicit(&cq_waits->by_futex, memory_order_relaxed);
    if (futex_request != object->cq.futex_request) {
        object->cq.futex_request = futex_request;
        atomic_fetch_add(&cq_waits->wakes, 1);
        rp__futex_wake(&cq_waits->wakes);
    }
    if (atomic_load_explicit(&cq_waits->by_message, memory_order_relaxed) != 0)
        wake_client(session);
}

/* Field by field: what a device leaves undefined may hold anything. */
static void write_completion(struct rp__session *session, uint32_t cq, const rp_wc *wc)
{
    union rp__entry entry;
    entry.wc = (rp_wc){
        .id = wc->id, .status = wc->status, .vendor_error = wc->vendor_error, .qp_num = wc->qp_num};
    if (RP__LIKELY(wc->status == RP_WC_SUCCESS)) {
        entry.wc.opcode = wc->opcode;
        entry.wc.length = wc->length;
        entry.wc.flags = wc->flags;
        entry.wc.imm = (wc->flags & RP_WC_HAS_IMM) != 0 ? wc->imm : 0;
    } else {
        count(session, RP__PROXY_COUNT_ERRORS, 1);
    }
    if (entry.wc.opcode >= RP_WC_RECV) {
        entry.wc.source_qp = wc->source_qp;
        entry.wc.pkey_index = wc->pkey_index;
        entry.wc.source_lid = wc->source_lid;
        entry.wc.service_level = wc->service_level;
        entry.wc.path_bits = wc->path_bits;
        count(session, RP__PROXY_COUNT_RECEIVED_BYTES, wc->length);
    }
    entry.words[RP__COMPLETION_CQ_WORD] = cq;
    rp__ring_write(&session->completions, RP__ENTRY_COMPLETION, &entry, RP__CELL_BYTES);
}

/* Returns how many completions it took from the CQ. */
static uint32_t collect_batch(struct rp__session *session, struct served_object *object,
                              uint32_t most)
{
    struct rp__ring_writer *ring = &session->completions;
    if (RP__UNLIKELY(!rp__ring_has_room(ring, 1)))
        return 0;
    rp_wc wcs[BATCH];
    const int got =
        rp_cq_poll(object->cq.real, wcs, (int)RP__MIN(RP__MIN(most, BATCH), ring->room));
    if (got == 0)
        return 0;
    if (RP__UNLIKELY(got < 0)) {
        object->cq.broken = true; /* its event tells the client */
        rp__list_remove(&object->cq.polled_node);
        return 0;
    }
    for (int i = 0; i < got; i++)
        write_completion(session, object->handle, &wcs[i]);
    wake_cq_waiters(session, object);
    count(session, RP__PROXY_COUNT_COMPLETIONS, (uint64_t)got);
    object->cq.active = true;
    session->active = true;
    return (uint32_t)got;
}

bool rp__forward_completions(struct rp__session *session, struct served_object *object)
{
    /* Keep polling it: its arming may be spent, and it may hold more than the ring takes. */
    rp__start_polling(session, object);
    for (uint32_t round = 0; round < COLLECT_ROUNDS_MAX; round++) {
        if (object->cq.broken)
            return true;
        if (!rp__ring_has_room(&session->completions, 1))
            return false;
        if (collect_batch(session, object, BATCH) == 0)
            return true;
    }
    return false;
}

bool rp__collect(struct rp__session *session, uint32_t handle)
{
    const struct rp__handles *cqs = &session->tables[RP__PROXY_CQ];
    if (handle != 0) {
        struct served_object *cq = rp__handles_find(cqs, handle);
        return cq == NULL || rp__forward_completions(session, cq);
    }
    for (uint32_t i = 0; i < cqs->used; i++) {
        if (rp__handles_at(cqs, i) != NULL &&
            !rp__forward_completions(session, rp__handles_at(cqs, i)))
            return false;
    }
    return true;
}

void rp__forget_refusals(struct served_qp *qp)
{
    rp__list_remove(&qp->refusing_node);
    free(qp->refusals);
    qp->refusals = NULL;
    qp->refusal_count = 0;
    qp->failed_by_refusal = false;
}

static void complete_refusals(struct rp__session *session, struct served_object *object)
{
    struct served_qp *qp = &object->qp;
    rp_qp_info info = {.size = sizeof(info)};
    rp_qp_query(qp->real, &info);
    /* The first refusal is the cause, unless the QP had failed before it. */
    if (!qp->failed_by_refusal && info.state == RP_QP_ERROR)
        qp->refusals[0].status = RP_WC_FLUSH_ERR;
    qp->failed_by_refusal = true;
    const rp_status drained = rp_qp_drain(qp->real, 0);
    if (drained == RP_ERR_TIMEOUT || drained == RP_ERR_AGAIN ||
        !rp__forward_completions(session, qp->send_cq) ||
        !rp__forward_completions(session, qp->recv_cq))
        return;
    uint32_t done = 0;
    for (; done < qp->refusal_count && rp__ring_has_room(&session->completions, 1); done++) {
        const struct refused_request *refusal = &qp->refusals[done];
        const rp_wc wc = {.id = (uint64_t)object->handle << RP__PROXY_TAG_BITS | refusal->tag,
                          .status = done == 0 ? refusal->status : RP_WC_FLUSH_ERR,
                          .qp_num = rp_qp_num(qp->real)};
        write_completion(session, (refusal->is_send ? qp->send_cq : qp->recv_cq)->handle, &wc);
    }
    wake_cq_waiters(session, qp->send_cq);
    wake_cq_waiters(session, qp->recv_cq);
    wake_client(session); /* a client armed for solicited completions must see a failed one too */
    qp->refusal_count -= done;
    memmove(qp->refusals, qp->refusals + done, qp->refusal_count * sizeof(*qp->refusals));
    if (done != 0)
        qp->refusals[0].status = RP_WC_FLUSH_ERR;
    if (qp->refusal_count == 0)
        rp__forget_refusals(qp);
}

void rp__complete_refusals(struct rp__session *session)
{
    RP__LIST_EACH (node, &session->refusing_qps)
        complete_refusals(session, RP__CONTAINER(node, struct served_object, qp.refusing_node));
}

void rp__forward(struct rp__session *session)
{
    const struct rp__server_config *config = session->config;
    uint64_t bytes = 0;
    uint32_t taken = BATCH;
    if (rp__ring_has_entry(&session->posts)) {
        rp__ring_prepare(&session->completions);
        for (uint32_t left = config->post_batch; left != 0 && taken == BATCH; left -= taken)
            taken = take_batch(session, left, &bytes);
    }
    RP__LIST_EACH (node, &session->polled_cqs) {
        struct served_object *object = RP__CONTAINER(node, struct served_object, cq.polled_node);
        taken = BATCH;
        for (uint32_t left = config->completion_batch; left != 0 && taken == BATCH; left -= taken)
            taken = collect_batch(session, object, left);
    }
}

/* Arms a CQ and stops polling it; false if it was not empty. The ring has room. */
static bool stop_polling(struct rp__session *session, struct served_object *object)
{
    struct served_cq *cq = &object->cq;
    if (!cq->solicited) {
        rp_cq_arm(cq->real, RP_ARM_ANY);
        cq->armed_any = true;
    }
    if (collect_batch(session, object, BATCH) != 0)
        return false;
    if (!cq->solicited)
        rp__list_remove(&cq->polled_node);
    return true;
}

void rp__arm_idle_cqs(struct rp__session *session)
{
    RP__LIST_EACH (node, &session->polled_cqs) {
        struct served_object *object = RP__CONTAINER(node, struct served_object, cq.polled_node);
        const bool active = object->cq.active;
        object->cq.active = false;
        if (!active && rp__ring_has_room(&session->completions, 1))
            stop_polling(session, object);
    }
}

void rp__mark_awake(struct rp__session *session)
{
    session->sleep_sequence += session->sleep_sequence & 1;
    atomic_store_explicit(&session->shared->sleep_sequence, session->sleep_sequence,
                          memory_order_relaxed);
}

bool rp__prepare_sleep(struct rp__session *session)
{
    struct rp__proxy_shared *shared = session->shared;
    const bool full = !rp__ring_has_room(&session->completions, 1);
    RP__LIST_EACH (node, &session->polled_cqs) {
        if (!full &&
            !stop_polling(session, RP__CONTAINER(node, struct served_object, cq.polled_node)))
            return false;
    }
    atomic_store_explicit(&shared->daemon_needs_room, full, memory_order_relaxed);
    atomic_store_explicit(&shared->sleep_sequence, ++session->sleep_sequence, memory_order_release);
    rp__ring_fence(&session->completions);
    /* rp__ring_has_entry() would take a corrupt ring for an empty one, so read an entry. */
    uint64_t bytes = 0;
    if (take_batch(session, 1, &bytes) != 0 ||
        (full && rp__ring_has_room(&session->completions, 1))) {
        rp__mark_awake(session);
        return false;
    }
    /* A client that is not polling still has data to copy, work to post and overruns to find. */
    const uint32_t unread = rp__ring_unread(&session->completions);
    if (unread > RP__RING_CELLS)
        rp__session_drop(session, "the client claims completions that it was never given");
    else if (full || unread != 0 || atomic_load(&shared->client_needs_room) != 0)
        wake_client(session);
    return true;
}
