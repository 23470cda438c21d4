/* The model's requests: what a provider accepts, and what the adapters then do. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/ip.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define GRH_SIZE 40U
#define OWN_QKEY 0x80000000U

/* The data of one request, on its way between two QPs. */
struct message {
    const struct ibv_send_wr *wr;
    uint8_t *data;
    uint32_t length;
};

static uint32_t total_length(const struct ibv_send_wr *wr)
{
    uint32_t length = 0;
    for (int i = 0; i < wr->num_sge; i++)
        length += wr->sg_list[i].length;
    return length;
}

static bool is_atomic(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static bool fetches(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
}

static bool is_send(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static bool has_immediate(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool is_inline(const struct profile *profile, const struct ibv_send_wr *wr)
{
    return (wr->send_flags & IBV_SEND_INLINE) != 0 && profile->max_inline != 0;
}

/* The response to an iWARP read is a tagged write, so its target needs the right to be written
 * remotely (RFC 5040; in Linux, core/rw.c). */
static unsigned int local_rights(const struct model_qp *qp, enum ibv_wr_opcode opcode)
{
    if (opcode == IBV_WR_RDMA_READ && is_iwarp(qp->verbs.context))
        return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    return fetches(opcode) ? IBV_ACCESS_LOCAL_WRITE : 0;
}

static bool keys_are_valid(const struct ibv_pd *pd, const struct ibv_send_wr *wr,
                           unsigned int rights)
{
    for (int i = 0; i < wr->num_sge; i++)
        if (wr->sg_list[i].length != 0 && memory_local(pd, &wr->sg_list[i], rights) == NULL)
            return false;
    return true;
}

/* Copies between a message and a request's buffers, whose keys have been checked. */
static void copy_by_keys(const struct ibv_pd *pd, const struct ibv_sge *sge,
                         const struct message *message, bool to_buffers)
{
    for (uint32_t done = 0, part; done < message->length; done += part, sge++) {
        part = message->length - done < sge->length ? message->length - done : sge->length;
        if (part == 0)
            continue;
        uint8_t *buffer = memory_local(pd, sge, 0);
        memcpy(to_buffers ? buffer : message->data + done,
               to_buffers ? message->data + done : buffer, part);
    }
}

/* Data that travels in the CQE never meets the adapter's key table. */
static enum ibv_wc_status place(struct request *request, const struct ibv_pd *pd,
                                unsigned int rights, const struct message *message,
                                bool may_scatter)
{
    if (message->length > total_length(&request->wr))
        return IBV_WC_LOC_LEN_ERR;
    if (may_scatter && message->length <= CQE_DATA_MAX) {
        request->cqe_data_length = message->length;
        memcpy(request->cqe_data, message->data, message->length);
    } else if (keys_are_valid(pd, &request->wr, rights)) {
        copy_by_keys(pd, request->sges, message, true);
    } else {
        return IBV_WC_LOC_PROT_ERR;
    }
    return IBV_WC_SUCCESS;
}

static struct work_queue *receives_of(struct model_qp *qp)
{
    return qp->verbs.srq != NULL ? &((struct model_srq *)qp->verbs.srq)->receives : &qp->receives;
}

static void check_srq_limit(struct model_srq *srq)
{
    uint32_t left = 0;
    for (const struct request *r = TAILQ_FIRST(&srq->receives.pending);
         r != NULL && left < srq->limit; r = TAILQ_NEXT(r, link))
        left++;
    if (left < srq->limit) {
        srq->limit = 0;
        async_raise(srq->verbs.context, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    }
}

/* Completes the responder's oldest receive. `wc` brings the fields of a datagram. */
static enum ibv_wc_status receive(struct model_qp *qp, const struct message *message,
                                  struct ibv_wc wc)
{
    struct work_queue *queue = receives_of(qp);
    struct ibv_srq *srq = qp->verbs.srq;
    const struct ibv_send_wr *wr = message->wr;
    wc.opcode = is_send(wr->opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM;
    wc.byte_len = message->length;
    if (has_immediate(wr->opcode)) {
        wc.wc_flags |= IBV_WC_WITH_IMM;
        wc.imm_data = wr->imm_data;
    }
    if (is_send(wr->opcode))
        wc.status = place(TAILQ_FIRST(&queue->pending), srq != NULL ? srq->pd : qp->verbs.pd,
                          IBV_ACCESS_LOCAL_WRITE, message, qp->scatters);
    qp_complete(qp, queue, wc, (wr->send_flags & IBV_SEND_SOLICITED) != 0);
    if (srq != NULL)
        check_srq_limit((struct model_srq *)srq);
    return wc.status;
}

static unsigned int remote_right(enum ibv_wr_opcode opcode)
{
    if (is_atomic(opcode))
        return IBV_ACCESS_REMOTE_ATOMIC;
    return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
}

/* The responder's part in a write, a read or an atomic. */
static bool access_memory(const struct model_qp *qp, const struct message *message)
{
    const struct ibv_send_wr *wr = message->wr;
    const bool atomic = is_atomic(wr->opcode);
    const struct ibv_sge range = {atomic ? wr->wr.atomic.remote_addr : wr->wr.rdma.remote_addr,
                                  message->length, atomic ? wr->wr.atomic.rkey : wr->wr.rdma.rkey};
    uint8_t *memory = memory_remote(qp->verbs.pd, &range, remote_right(wr->opcode));
    if (memory == NULL)
        return message->length == 0;
    if (fetches(wr->opcode))
        memcpy(message->data, memory, message->length);
    else
        memcpy(memory, message->data, message->length);
    if (atomic) {
        uint64_t value;
        memcpy(&value, memory, sizeof value);
        if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
            value += wr->wr.atomic.compare_add;
        else if (value == wr->wr.atomic.compare_add)
            value = wr->wr.atomic.swap;
        memcpy(memory, &value, sizeof value);
    }
    return true;
}

static bool takes_receive(enum ibv_wr_opcode opcode)
{
    return is_send(opcode) || has_immediate(opcode);
}

/* Returns the status for the requester. Unless that is success, the responder is to fail. */
static enum ibv_wc_status respond(struct model_qp *qp, const struct message *message)
{
    const enum ibv_wr_opcode opcode = message->wr->opcode;
    if (takes_receive(opcode) && TAILQ_EMPTY(&receives_of(qp)->pending)) {
        async_raise(qp->verbs.context, IBV_EVENT_QP_FATAL, qp); /* iWARP has no RNR NAK */
        return IBV_WC_REM_OP_ERR;
    }
    if (!is_send(opcode) && !profile_of(qp->verbs.context)->ignores_qp_access &&
        (qp->attr.qp_access_flags & remote_right(opcode)) == 0) {
        async_raise(qp->verbs.context, IBV_EVENT_QP_REQ_ERR, qp);
        return IBV_WC_REM_INV_REQ_ERR;
    }
    if (!is_send(opcode) && !access_memory(qp, message)) {
        if (takes_receive(opcode))
            receive(qp, message, (struct ibv_wc){.status = IBV_WC_LOC_ACCESS_ERR});
        else
            async_raise(qp->verbs.context, IBV_EVENT_QP_ACCESS_ERR, qp);
        return IBV_WC_REM_ACCESS_ERR;
    }
    const enum ibv_wc_status status =
        takes_receive(opcode) ? receive(qp, message, (struct ibv_wc){0}) : IBV_WC_SUCCESS;
    if (status == IBV_WC_LOC_LEN_ERR)
        return IBV_WC_REM_INV_REQ_ERR;
    return status == IBV_WC_SUCCESS ? status : IBV_WC_REM_OP_ERR;
}

static bool can_receive(const struct model_qp *qp)
{
    return qp->attr.qp_state == IBV_QPS_RTR || qp->attr.qp_state == IBV_QPS_RTS;
}

/* RoCE v2 over IPv4 leaves the IP header at the end of the space for the routing header. */
static void write_routing_header(uint8_t *space, const struct adapter *from,
                                 const struct adapter *to)
{
    if (from->profile->link_layer == IBV_LINK_LAYER_ETHERNET) {
        struct iphdr ip = {.version = 4,
                           .ihl = 5,
                           .ttl = IPDEFTTL,
                           .protocol = IPPROTO_UDP,
                           .saddr = from->ip.s_addr,
                           .daddr = to->ip.s_addr};
        uint16_t words[sizeof ip / 2];
        uint32_t sum = 0;
        memcpy(words, &ip, sizeof ip);
        for (size_t i = 0; i < sizeof ip / 2; i++)
            sum += words[i];
        ip.check = (uint16_t) ~(sum % 0xffff);
        memcpy(space + GRH_SIZE - sizeof ip, &ip, sizeof ip);
    } else {
        const struct ibv_grh grh = {htonl(6U << 28), .sgid = from->gid, .dgid = to->gid};
        memcpy(space, &grh, sizeof grh);
    }
}

/* The message has room for a routing header ahead of its data. */
static void send_datagram(const struct model_qp *qp, const struct request *request,
                          const struct message *message)
{
    const struct adapter *from = adapter_of(qp->verbs.context);
    const uint32_t qkey = request->wr.wr.ud.remote_qkey;
    struct model_qp *peer = qp_find(request->wr.wr.ud.remote_qpn);
    if (peer == NULL || peer->verbs.qp_type != IBV_QPT_UD || !can_receive(peer) ||
        !path_leads_to(&request->path, adapter_of(peer->verbs.context)) ||
        peer->attr.qkey != ((qkey & OWN_QKEY) != 0 ? qp->attr.qkey : qkey) ||
        TAILQ_EMPTY(&receives_of(peer)->pending))
        return;
    const struct message whole = {message->wr, message->data - GRH_SIZE,
                                  message->length + GRH_SIZE};
    struct ibv_wc wc = {.src_qp = qp->verbs.qp_num, .slid = from->lid};
    if (request->path.is_global && !from->profile->no_grh_flag) {
        write_routing_header(whole.data, from, adapter_of(peer->verbs.context));
        wc.wc_flags = IBV_WC_GRH;
    }
    if (receive(peer, &whole, wc) != IBV_WC_SUCCESS && peer != qp)
        qp_fail(peer);
}

/* The QP at the other end of a connected one, if that exists and is connected to it. */
static struct model_qp *responder_of(const struct model_qp *qp)
{
    struct model_qp *peer = qp_find(qp->attr.dest_qp_num);
    if (peer == NULL || !can_receive(peer) || peer->attr.dest_qp_num != qp->verbs.qp_num)
        return NULL;
    if (is_iwarp(qp->verbs.context))
        return peer;
    return path_leads_to(&qp->attr.ah_attr, adapter_of(peer->verbs.context)) ? peer : NULL;
}

static bool receiver_not_ready(const struct model_qp *qp, enum ibv_wr_opcode opcode)
{
    struct model_qp *peer = responder_of(qp);
    return peer != NULL && !is_iwarp(qp->verbs.context) && takes_receive(opcode) &&
           TAILQ_EMPTY(&receives_of(peer)->pending);
}

static bool must_wait(const struct model_qp *qp, enum ibv_wr_opcode opcode)
{
    const struct model_qp *peer = qp_find(qp->attr.dest_qp_num);
    return (peer != NULL && peer->attr.qp_state == IBV_QPS_INIT) ||
           (receiver_not_ready(qp, opcode) && qp->attr.rnr_retry != 0);
}

/* `*broken` receives a responder that is to fail once the requester has its completion. */
static enum ibv_wc_status transmit(struct model_qp *qp, struct request *request,
                                   const struct message *message, struct model_qp **broken)
{
    const enum ibv_wr_opcode opcode = request->wr.opcode;
    if (request->inline_data != NULL)
        memcpy(message->data, request->inline_data, message->length);
    else if (!fetches(opcode) && !keys_are_valid(qp->verbs.pd, &request->wr, 0))
        return IBV_WC_LOC_PROT_ERR;
    else if (!fetches(opcode))
        copy_by_keys(qp->verbs.pd, request->sges, message, false);
    if (qp->verbs.qp_type == IBV_QPT_UD) {
        if (message->length > MODEL_MTU_BYTES)
            return IBV_WC_LOC_LEN_ERR;
        send_datagram(qp, request, message);
        return IBV_WC_SUCCESS;
    }
    struct model_qp *peer = responder_of(qp);
    if (peer == NULL)
        return IBV_WC_RETRY_EXC_ERR;
    if (receiver_not_ready(qp, opcode))
        return IBV_WC_RNR_RETRY_EXC_ERR;
    const enum ibv_wc_status status = respond(peer, message);
    if (status != IBV_WC_SUCCESS) {
        *broken = peer;
        /* An iWARP send or write has completed by the time that the peer looks at it. */
        return is_iwarp(qp->verbs.context) && !fetches(opcode) ? IBV_WC_SUCCESS : status;
    }
    return fetches(opcode) ? place(request, qp->verbs.pd, local_rights(qp, opcode), message,
                                   qp->scatters && qp->init.sq_sig_all)
                           : IBV_WC_SUCCESS;
}

static void carry_out(struct model_qp *qp, struct request *request)
{
    static const enum ibv_wc_opcode completions[] = {
        [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
        [IBV_WR_SEND] = IBV_WC_SEND,
        [IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
        [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
        [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
    };
    struct ibv_wc wc = {.opcode = completions[request->wr.opcode],
                        .byte_len = total_length(&request->wr)};
    uint8_t *space = model_alloc((size_t)GRH_SIZE + wc.byte_len);
    const struct message message = {&request->wr, space + GRH_SIZE, wc.byte_len};
    struct model_qp *broken = NULL;
    wc.status = transmit(qp, request, &message, &broken);
    free(space);
    qp_complete(qp, &qp->sends, wc, false);
    if (broken != NULL)
        qp_fail(broken);
    if (wc.status != IBV_WC_SUCCESS)
        qp_fail(qp);
}

void traffic_run(void)
{
    for (struct model_qp *qp = LIST_FIRST(&model_qps); qp != NULL;) {
        struct request *request = TAILQ_FIRST(&qp->sends.pending);
        if (request == NULL || qp->attr.qp_state != IBV_QPS_RTS ||
            must_wait(qp, request->wr.opcode)) {
            qp = LIST_NEXT(qp, link);
        } else {
            carry_out(qp, request);
            qp = LIST_FIRST(&model_qps); /* its failure may have ended another's wait */
        }
    }
}

static struct request *enqueue(struct work_queue *queue, const struct ibv_send_wr *wr)
{
    const size_t sge_bytes = (size_t)wr->num_sge * sizeof(struct ibv_sge);
    struct request *request = model_alloc(sizeof *request + sge_bytes);
    request->wr = *wr;
    request->wr.sg_list = request->sges;
    if (sge_bytes != 0)
        memcpy(request->sges, wr->sg_list, sge_bytes);
    TAILQ_INSERT_TAIL(&queue->pending, request, link);
    queue->used++;
    return request;
}

/* What the provider will do with a request for this queue, should the QP have failed. */
static enum late_post fate_of_late_post(const struct model_qp *qp, const struct work_queue *queue,
                                        struct late_posts rule)
{
    const enum late_post fate = qp->verbs.state == IBV_QPS_ERR ? rule.noticed : rule.unnoticed;
    if (fate == LATE_JOINS_FLUSH)
        return queue->unpolled_errors != 0 ? LATE_FLUSHED : LATE_STRANDED;
    return fate == LATE_FLUSHED && !TAILQ_EMPTY(&queue->pending) ? LATE_STRANDED : fate;
}

static bool provider_accepts(const struct model_qp *qp, const struct ibv_send_wr *wr)
{
    const struct profile *profile = profile_of(qp->verbs.context);
    if (wr->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD ||
        (qp->verbs.qp_type == IBV_QPT_UD && !is_send(wr->opcode)) ||
        (wr->opcode == IBV_WR_SEND_WITH_IMM && profile->no_send_immediate) ||
        (is_atomic(wr->opcode) &&
         (profile->device.atomic_cap == IBV_ATOMIC_NONE || total_length(wr) != sizeof(uint64_t))))
        return false;
    const unsigned int flags = wr->send_flags | (qp->init.sq_sig_all ? IBV_SEND_SIGNALED : 0);
    if (profile->only_signaled_sends && (flags & ~(unsigned)IBV_SEND_INLINE) != IBV_SEND_SIGNALED)
        return false;
    if (is_inline(profile, wr))
        return total_length(wr) <= qp->init.cap.max_inline_data;
    if (wr->opcode == IBV_WR_RDMA_READ && wr->num_sge > profile->device.max_sge_rd)
        return false;
    return (uint32_t)wr->num_sge <= qp->sends.max_sge &&
           (!profile->checks_lkey_at_post ||
            keys_are_valid(qp->verbs.pd, wr, local_rights(qp, wr->opcode)));
}

static uint8_t *copy_inline_data(const struct ibv_send_wr *wr)
{
    uint8_t *data = model_alloc(total_length(wr));
    uint32_t done = 0;
    for (int i = 0; i < wr->num_sge; done += wr->sg_list[i++].length)
        if (wr->sg_list[i].length != 0)
            memcpy(data + done, (const void *)(uintptr_t)wr->sg_list[i].addr,
                   wr->sg_list[i].length);
    return data;
}

static int post_one_send(struct model_qp *qp, struct ibv_send_wr wr)
{
    const struct profile *profile = profile_of(qp->verbs.context);
    const bool failed = qp->attr.qp_state == IBV_QPS_ERR;
    const enum late_post fate = fate_of_late_post(qp, &qp->sends, profile->late_sends);
    if (failed && fate == LATE_REFUSED)
        return profile->late_error;
    if (wr.opcode == IBV_WR_RDMA_READ && profile->reads_into_first_sge) {
        if (wr.sg_list == NULL)
            model_abort("the provider follows the null SGE list of a read");
        wr.num_sge = 1;
    }
    if (qp->verbs.qp_type == IBV_QPT_UD && wr.wr.ud.ah == NULL)
        model_abort("the provider follows the null address handle of a datagram");
    if (qp->attr.qp_state < IBV_QPS_RTS || !provider_accepts(qp, &wr))
        return EINVAL;
    if (qp->sends.used == qp->sends.depth)
        return ENOMEM;
    struct request *request = enqueue(&qp->sends, &wr);
    if (is_inline(profile, &wr))
        request->inline_data = copy_inline_data(&wr);
    if (qp->verbs.qp_type == IBV_QPT_UD)
        request->path = ((const struct address_handle *)wr.wr.ud.ah)->path;
    if (failed && fate == LATE_FLUSHED)
        qp_flush(qp, &qp->sends);
    return 0;
}

static int finish_post(const struct ibv_context *context, int error)
{
    traffic_run();
    return profile_of(context)->negative_errors ? -error : error;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    MODEL_LOCKED;
    const struct ibv_send_wr *second = wr->next;
    if (profile_of(verbs->context)->peeks_write_send_pairs && second != NULL &&
        second->next == NULL && wr->opcode == IBV_WR_RDMA_WRITE &&
        (wr->sg_list == NULL || (second->opcode == IBV_WR_SEND && second->sg_list == NULL)))
        model_abort("the provider follows the null SGE list of a write or of the send behind it");
    int error = 0;
    while (wr != NULL && (error = post_one_send((struct model_qp *)verbs, *wr)) == 0)
        wr = wr->next;
    if (error != 0)
        *bad = wr;
    return finish_post(verbs->context, error);
}

static int post_receives(struct work_queue *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    for (; wr != NULL; wr = wr->next) {
        if ((uint32_t)wr->num_sge > queue->max_sge || queue->used == queue->depth) {
            *bad = wr;
            return queue->used == queue->depth ? ENOMEM : EINVAL;
        }
        enqueue(queue, &(struct ibv_send_wr){
                           .wr_id = wr->wr_id, .sg_list = wr->sg_list, .num_sge = wr->num_sge});
    }
    return 0;
}

int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    MODEL_LOCKED;
    struct model_qp *qp = (struct model_qp *)verbs;
    const struct profile *profile = profile_of(verbs->context);
    const bool failed = qp->attr.qp_state == IBV_QPS_ERR;
    const enum late_post fate = fate_of_late_post(qp, &qp->receives, profile->late_receives);
    if (verbs->srq != NULL || (failed && fate == LATE_REFUSED)) {
        *bad = wr;
        return finish_post(verbs->context, verbs->srq != NULL ? EINVAL : profile->late_error);
    }
    const int error = post_receives(&qp->receives, wr, bad);
    if (failed && fate == LATE_FLUSHED)
        qp_flush(qp, &qp->receives);
    return finish_post(verbs->context, error);
}

int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    MODEL_LOCKED;
    return finish_post(verbs->context,
                       post_receives(&((struct model_srq *)verbs)->receives, wr, bad));
}
