/* Opening and closing contexts. Inline verbs reach the layer through the operations set here, and
 * report any that is left null as unsupported. */
#include <stdlib.h>

#include "cq.h"
#include "post.h"
#include "query.h"

/* Closing a context destroys what the program left in it, as the kernel would. */
static int destroy(const struct layer_object *object)
{
    void *handle = (void *)object->handle;
    switch (object->kind) {
    case LAYER_QP:
        layer_qp_leave_groups((struct layer_qp *)object);
        return ibv_destroy_qp(handle);
    case LAYER_AH:
        return ibv_destroy_ah(handle);
    case LAYER_SRQ:
        return ibv_destroy_srq(handle);
    case LAYER_MW:
        return layer_dealloc_mw(handle);
    case LAYER_MR:
        return ibv_dereg_mr(handle);
    case LAYER_CQ:
        return ibv_destroy_cq(handle);
    case LAYER_CHANNEL:
        return ibv_destroy_comp_channel(handle);
    default:
        return ibv_dealloc_pd(handle);
    }
}

struct ibv_context *ibv_open_device(struct ibv_device *listed_device)
{
    struct layer_device *device =
        ibv_get_device_name(listed_device) != NULL ? layer_device() : NULL;
    struct layer_context *context = device != NULL ? calloc(1, sizeof(*context)) : NULL;
    if (context == NULL || !layer_queue_open(&context->async_events)) {
        free(context);
        return NULL;
    }
    context->device = device;
    rp__list_init(&context->children);
    context->verbs = (struct verbs_context){
        .query_port = layer_query_port,
        .query_device_ex = layer_query_device_ex,
        .create_cq_ex = layer_create_cq_ex,
        .create_qp_ex = layer_create_qp_ex,
        .create_srq_ex = layer_create_srq_ex,
        .sz = sizeof(struct verbs_context),
        .context = {.device = listed_device,
                    .ops = {.alloc_mw = layer_alloc_mw,
                            .bind_mw = layer_bind_mw,
                            .dealloc_mw = layer_dealloc_mw,
                            .poll_cq = layer_poll_cq,
                            .req_notify_cq = layer_req_notify_cq,
                            .post_send = layer_post_send,
                            .post_recv = layer_post_recv,
                            .post_srq_recv = layer_post_srq_recv},
                    .cmd_fd = -1,
                    .async_fd = context->async_events.fd,
                    .num_comp_vectors = (int)device->info.cq_vectors,
                    .mutex = PTHREAD_MUTEX_INITIALIZER,
                    .abi_compat = __VERBS_ABI_IS_EXTENDED}, // NOLINT(performance-no-int-to-ptr)
    };
    if (layer_register(&context->object, LAYER_CONTEXT, &context->verbs.context, &device->contexts))
        return &context->verbs.context;
    layer_queue_close(&context->async_events);
    free(context);
    return NULL;
}

int ibv_close_device(struct ibv_context *context_handle)
{
    struct layer_context *context = LAYER_FIND(layer_context, context_handle, LAYER_CONTEXT);
    if (context == NULL)
        return -1;
    for (enum layer_kind kind = LAYER_QP; kind < LAYER_CONTEXT; kind++) {
        RP__LIST_EACH (node, &context->children) {
            struct layer_object *object = RP__CONTAINER(node, struct layer_object, node);
            layer_acknowledge(object, UINT32_MAX);
            if (object->kind == kind && destroy(object) != 0)
                return -1;
        }
    }
    layer_lock();
    rp__list_remove(&context->object.node);
    layer_unlock();
    layer_queue_drop(&context->async_events, NULL);
    layer_queue_close(&context->async_events);
    layer_retire(&context->object);
    return 0;
}
