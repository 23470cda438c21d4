/* A channel's descriptor is an epoll set of its CQs' own descriptors, each of which reports once
 * for each arming, so no thread stands between a completion and the program. Arming a CQ quiets its
 * descriptor, so an event that the program has not taken yet first moves to the channel's queue. */
#include "cq.h"

#include <endian.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/fd.h"

#define POLL_BATCH 32

_Static_assert(RP_WC_HAS_GRH == IBV_WC_GRH && RP_WC_HAS_IMM == IBV_WC_WITH_IMM &&
                   RP_WC_HAS_INVALIDATED == IBV_WC_WITH_INV && (int)RP_WC_RECV == IBV_WC_RECV &&
                   (int)RP_WC_GENERAL_ERR == IBV_WC_GENERAL_ERR,
               "the library numbers flags, opcodes and statuses as verbs does");

struct layer_channel {
    struct layer_object object;
    struct layer_queue fired;
    struct ibv_comp_channel verbs; /* its `refcnt` is under the layer's mutex */
};

static struct layer_channel *channel_of(const struct layer_cq *cq)
{
    return RP__CONTAINER(cq->verbs.channel, struct layer_channel, verbs);
}

static void close_channel(struct layer_channel *channel)
{
    rp__fd_close(&channel->verbs.fd);
    layer_queue_close(&channel->fired);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context_handle)
{
    struct layer_context *context = LAYER_FIND(layer_context, context_handle, LAYER_CONTEXT);
    struct layer_channel *channel = context != NULL ? calloc(1, sizeof(*channel)) : NULL;
    struct epoll_event readable = {.events = EPOLLIN};
    if (channel == NULL)
        return NULL;
    channel->verbs.context = context_handle;
    channel->verbs.fd = rp__fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    if (layer_queue_open(&channel->fired) && channel->verbs.fd >= 0 &&
        epoll_ctl(channel->verbs.fd, EPOLL_CTL_ADD, channel->fired.fd, &readable) == 0 &&
        layer_register(&channel->object, LAYER_CHANNEL, &channel->verbs, &context->children))
        return &channel->verbs;
    close_channel(channel);
    free(channel);
    return NULL;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel_handle)
{
    struct layer_channel *channel = LAYER_FIND(layer_channel, channel_handle, LAYER_CHANNEL);
    if (channel == NULL)
        return EINVAL;
    layer_lock();
    const int users = channel_handle->refcnt;
    layer_unlock();
    if (users != 0)
        return layer_refuse(EBUSY, "%d CQs still use the completion channel", users);
    close_channel(channel);
    layer_retire(&channel->object);
    return 0;
}

static int watch(struct layer_cq *cq, int operation, uint32_t events)
{
    struct epoll_event event = {.events = events | EPOLLONESHOT, .data.ptr = cq};
    return epoll_ctl(cq->verbs.channel->fd, operation, rp_cq_fd(cq->rp), &event) == 0 ? 0 : errno;
}

/* If the armed CQ has fired, queues that event. Needs the mutex. */
static void collect(struct layer_cq *cq)
{
    if (cq->object.kind != LAYER_CQ || cq->armed == LAYER_UNARMED ||
        poll(&(struct pollfd){rp_cq_fd(cq->rp), POLLIN, 0}, 1, 0) != 1)
        return;
    cq->armed = LAYER_UNARMED;
    if (cq->fired_count++ == 0)
        layer_queue_push(&channel_of(cq)->fired, &cq->fired);
}

int layer_req_notify_cq(struct ibv_cq *handle, int solicited_only)
{
    struct layer_cq *cq = RP__CONTAINER(handle, struct layer_cq, verbs);
    const unsigned wanted = solicited_only ? LAYER_ARMED_SOLICITED : LAYER_ARMED_ANY;
    if (cq->object.kind != LAYER_CQ)
        return errno = EINVAL;
    if (handle->channel == NULL)
        return 0;
    layer_lock();
    collect(cq);
    const bool changes = cq->armed < wanted;
    if (changes)
        cq->armed = wanted;
    layer_unlock();
    if (!changes)
        return 0;
    const rp_status status = rp_cq_arm(cq->rp, solicited_only ? RP_ARM_SOLICITED : RP_ARM_ANY);
    return status == RP_OK ? watch(cq, EPOLL_CTL_MOD, EPOLLIN) : layer_failed(status);
}

/* Stock verbs waits in read(2), which goes on after a signal whose handler has SA_RESTART, and
 * epoll_wait(2) never does. Which signal came is unknown, so any other handler ends the wait. */
static bool every_handler_restarts(void)
{
    for (int number = 1; number < SIGRTMAX; number++) {
        struct sigaction action;
        if (number != SIGSEGV && number != SIGBUS && number != SIGILL && number != SIGFPE &&
            sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_DFL &&
            action.sa_handler != SIG_IGN && (action.sa_flags & SA_RESTART) == 0)
            return false;
    }
    return true;
}

/* `ready` is what epoll reported: a CQ, or null for the queue. Another thread may have taken the
 * event, or destroyed the CQ, since. */
static struct layer_cq *take_event(struct layer_channel *channel, struct layer_cq *ready)
{
    struct layer_cq *cq = NULL;
    layer_lock();
    struct layer_event *event = ready == NULL ? layer_queue_pop(&channel->fired) : NULL;
    if (event != NULL) {
        cq = RP__CONTAINER(event, struct layer_cq, fired);
        if (--cq->fired_count != 0)
            layer_queue_push(&channel->fired, event);
    } else if (ready != NULL && ready->object.kind == LAYER_CQ && ready->armed != LAYER_UNARMED) {
        cq = ready;
        cq->armed = LAYER_UNARMED;
        cq->object.unacknowledged++;
    }
    layer_unlock();
    return cq;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel_handle, struct ibv_cq **cq, void **cq_context)
{
    struct layer_channel *channel = LAYER_FIND(layer_channel, channel_handle, LAYER_CHANNEL);
    if (channel == NULL || cq == NULL || cq_context == NULL)
        return layer_minus_one(EINVAL);
    const int timeout = (fcntl(channel_handle->fd, F_GETFL) & O_NONBLOCK) != 0 ? 0 : -1;
    for (;;) {
        struct epoll_event event;
        const int count = epoll_wait(channel_handle->fd, &event, 1, timeout);
        const int error = count == 0 ? EAGAIN : errno;
        if (count < 0 && error == EINTR && every_handler_restarts())
            continue;
        if (count <= 0)
            return layer_minus_one(error);
        struct layer_cq *fired = take_event(channel, event.data.ptr);
        if (fired != NULL) {
            *cq = &fired->verbs;
            *cq_context = fired->verbs.cq_context;
            return 0;
        }
    }
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
    layer_acknowledge(layer_find(cq, LAYER_CQ), nevents);
}

RP__INLINE void convert_wc(const rp_wc *wc, struct ibv_wc *to)
{
    *to = (struct ibv_wc){.wr_id = wc->id,
                          .status = (enum ibv_wc_status)wc->status,
                          .opcode = (enum ibv_wc_opcode)wc->opcode,
                          .vendor_err = wc->vendor_error,
                          .byte_len = wc->length,
                          .imm_data = (wc->flags & RP_WC_HAS_IMM) != 0 ? htobe32(wc->imm) : wc->imm,
                          .qp_num = wc->qp_num,
                          .src_qp = wc->source_qp,
                          .wc_flags = wc->flags,
                          .pkey_index = wc->pkey_index,
                          .slid = wc->source_lid,
                          .sl = wc->service_level,
                          .dlid_path_bits = wc->path_bits};
}

/* Returns the completions already copied even if the CQ fails now. It stays failed, so the next
 * poll reports that. */
static RP__NOINLINE int poll_further(const struct layer_cq *cq, int max, struct ibv_wc *wcs)
{
    int total = POLL_BATCH;
    for (int count = POLL_BATCH; count == POLL_BATCH && total < max;) {
        rp_wc polled[POLL_BATCH];
        count = rp_cq_poll(cq->rp, polled, RP__MIN(max - total, POLL_BATCH));
        for (int i = 0; i < count; i++)
            convert_wc(&polled[i], &wcs[total++]);
    }
    return total;
}

int layer_poll_cq(struct ibv_cq *handle, int max, struct ibv_wc *wcs)
{
    const struct layer_cq *cq = RP__CONTAINER(handle, struct layer_cq, verbs);
    if (RP__UNLIKELY(cq->object.kind != LAYER_CQ || max <= 0 || wcs == NULL))
        return cq->object.kind == LAYER_CQ && max == 0 ? 0 : -(errno = EINVAL);
    rp_wc polled[POLL_BATCH];
    const int count = rp_cq_poll(cq->rp, polled, RP__MIN(max, POLL_BATCH));
    if (count <= 0)
        return -layer_result((rp_status)count);
    for (int i = 0; i < count; i++)
        convert_wc(&polled[i], &wcs[i]);
    return RP__UNLIKELY(count == POLL_BATCH) ? poll_further(cq, max, wcs) : count;
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    return rp_wc_status_text((rp_wc_status)status);
}

static struct ibv_wc *current(struct ibv_cq_ex *handle)
{
    return &RP__CONTAINER(handle, struct layer_cq, extended)->current;
}

static int next_poll(struct ibv_cq_ex *handle)
{
    const int count = layer_poll_cq(ibv_cq_ex_to_cq(handle), 1, current(handle));
    if (count <= 0)
        return count == 0 ? ENOENT : -count;
    handle->wr_id = current(handle)->wr_id;
    handle->status = current(handle)->status;
    return 0;
}

static void end_poll(struct ibv_cq_ex *handle)
{
    pthread_mutex_unlock(&handle->mutex);
}

static int start_poll(struct ibv_cq_ex *handle, struct ibv_poll_cq_attr *attr)
{
    if (attr != NULL && attr->comp_mask != 0)
        return EINVAL;
    pthread_mutex_lock(&handle->mutex);
    const int error = next_poll(handle);
    if (error != 0)
        end_poll(handle);
    return error;
}

static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq)
{
    return current(cq)->opcode;
}

static uint32_t read_vendor_err(struct ibv_cq_ex *cq)
{
    return current(cq)->vendor_err;
}

static uint32_t read_byte_len(struct ibv_cq_ex *cq)
{
    return current(cq)->byte_len;
}

static __be32 read_imm_data(struct ibv_cq_ex *cq)
{
    return current(cq)->imm_data;
}

static uint32_t read_qp_num(struct ibv_cq_ex *cq)
{
    return current(cq)->qp_num;
}

static uint32_t read_src_qp(struct ibv_cq_ex *cq)
{
    return current(cq)->src_qp;
}

static unsigned int read_wc_flags(struct ibv_cq_ex *cq)
{
    return current(cq)->wc_flags;
}

static uint32_t read_slid(struct ibv_cq_ex *cq)
{
    return current(cq)->slid;
}

static uint8_t read_sl(struct ibv_cq_ex *cq)
{
    return current(cq)->sl;
}

static uint8_t read_dlid_path_bits(struct ibv_cq_ex *cq)
{
    return current(cq)->dlid_path_bits;
}

static int check_cq_attr(const struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr)
{
    const bool has_flags = (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0;
    if ((attr->comp_mask & ~(uint32_t)IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ||
        (attr->wc_flags & ~(uint64_t)IBV_WC_STANDARD_FLAGS) != 0 ||
        (has_flags && (attr->flags & ~(uint32_t)IBV_CREATE_CQ_ATTR_SINGLE_THREADED) != 0))
        return layer_refuse(EOPNOTSUPP, "a CQ offers only the standard fields of a completion, and "
                                        "has no parent domain and no way to ignore an overrun");
    if (attr->cqe == 0 || attr->comp_vector >= (uint32_t)context->num_comp_vectors)
        return layer_refuse(EINVAL, "a CQ needs at least one entry, and a vector below %d",
                            context->num_comp_vectors);
    return attr->channel == NULL || layer_find(attr->channel, LAYER_CHANNEL) != NULL ? 0 : EINVAL;
}

static int join_channel(struct layer_cq *cq)
{
    const int fd = rp_cq_fd(cq->rp);
    return errno = fd < 0 ? layer_failed((rp_status)fd) : watch(cq, EPOLL_CTL_ADD, 0);
}

struct ibv_cq_ex *layer_create_cq_ex(struct ibv_context *handle, struct ibv_cq_init_attr_ex *attr)
{
    struct layer_context *context =
        LAYER_FIND(layer_context, attr != NULL ? handle : NULL, LAYER_CONTEXT);
    struct layer_cq *cq =
        context != NULL && check_cq_attr(handle, attr) == 0 ? calloc(1, sizeof(*cq)) : NULL;
    if (cq == NULL)
        return NULL;
    const rp_cq_attr sizes = {.size = sizeof(sizes),
                              .depth = attr->cqe,
                              .vector = attr->comp_vector,
                              .context = &cq->target};
    cq->target = (struct layer_event_target){.object = &cq->object, .context = context};
    cq->fired.subject = &cq->object;
    cq->extended = (struct ibv_cq_ex){.context = handle,
                                      .channel = attr->channel,
                                      .cq_context = attr->cq_context,
                                      .mutex = PTHREAD_MUTEX_INITIALIZER,
                                      .start_poll = start_poll,
                                      .next_poll = next_poll,
                                      .end_poll = end_poll,
                                      .read_opcode = read_opcode,
                                      .read_vendor_err = read_vendor_err,
                                      .read_byte_len = read_byte_len,
                                      .read_imm_data = read_imm_data,
                                      .read_qp_num = read_qp_num,
                                      .read_src_qp = read_src_qp,
                                      .read_wc_flags = read_wc_flags,
                                      .read_slid = read_slid,
                                      .read_sl = read_sl,
                                      .read_dlid_path_bits = read_dlid_path_bits};
    if (layer_result(rp_cq_create(context->device->rp, &sizes, &cq->rp)) != 0 ||
        (attr->channel != NULL && join_channel(cq) != 0) ||
        !layer_register(&cq->object, LAYER_CQ, &cq->verbs, &context->children)) {
        rp_cq_destroy(cq->rp);
        free(cq);
        return NULL;
    }
    cq->verbs.cqe = (int)rp_cq_depth(cq->rp);
    layer_lock();
    if (attr->channel != NULL)
        attr->channel->refcnt++;
    layer_unlock();
    return &cq->extended;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    struct ibv_cq_init_attr_ex attr = {.cqe = (uint32_t)RP__MAX(cqe, 0),
                                       .cq_context = cq_context,
                                       .channel = channel,
                                       .comp_vector = (uint32_t)vector};
    return ibv_cq_ex_to_cq(layer_create_cq_ex(context, &attr));
}

int ibv_resize_cq(struct ibv_cq *cq_handle, int cqe)
{
    const struct layer_cq *cq = LAYER_FIND(layer_cq, cq_handle, LAYER_CQ);
    if (cq == NULL || cqe < 1)
        return errno = EINVAL;
    const rp_status status = rp_cq_resize(cq->rp, (uint32_t)cqe);
    cq_handle->cqe = (int)rp_cq_depth(cq->rp);
    return status == RP_ERR_BUSY ? layer_refuse(EINVAL, "%s", rp_last_error())
                                 : layer_result(status);
}

int ibv_destroy_cq(struct ibv_cq *cq_handle)
{
    struct layer_cq *cq = LAYER_FIND(layer_cq, cq_handle, LAYER_CQ);
    /* Closing the CQ's descriptor takes it out of the channel's epoll set. */
    const int error = cq != NULL ? layer_result(rp_cq_destroy(cq->rp)) : EINVAL;
    if (error != 0)
        return error;
    layer_lock();
    cq->armed = LAYER_UNARMED;
    if (cq->fired_count != 0)
        layer_queue_remove(&channel_of(cq)->fired, &cq->fired);
    if (cq_handle->channel != NULL)
        cq_handle->channel->refcnt--;
    layer_unlock();
    layer_forget_events(&cq->target, __func__);
    layer_retire(&cq->object);
    return 0;
}
