#include "msg/context.h"

#include <stdlib.h>

#define CHUNK_BUFFERS_MIN 64
/* Just below a huge page, with which a chunk would be resident whether it is used or not. */
#define CHUNK_BUFFERS_MAX 250
#define CLOSING_CONNECTIONS_MIN 16

/* A flush completes unsignalled sends too, so the CQ has room for whole send queues. */
static uint32_t completions_per_connection(const rp_hub *hub)
{
    return rp__receive_depth(hub) + rp__send_depth(hub);
}

static uint32_t spare_buffers(const rp_hub *hub)
{
    return 2 * hub->attr.window;
}

/* Each chunk is a registration, so a hub for many channels grows its pool in larger steps. */
static uint32_t chunk_buffers(const rp_hub *hub)
{
    return RP__MIN(RP__MAX(hub->attr.max_channels / 4, CHUNK_BUFFERS_MIN), CHUNK_BUFFERS_MAX);
}

static rp_status check_device(struct rp__hub_context *context, bool may_shrink)
{
    rp_hub *hub = context->hub;
    rp_device_info info = {.size = sizeof(info)};
    RP__TRY(rp_device_query(context->device, &info));
    if ((info.caps & RP_CAP_RC) == 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "channels need reliable connected QPs, which %s lacks",
                       info.name);
    if (hub->names.sources[context->index][0] != '\0' && (info.caps & RP_CAP_SOURCE_ADDRESS) == 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "%s cannot be given a source address", info.name);
    rp_port_info port = {.size = sizeof(port)};
    context->caps = info.caps;
    context->is_proxied = strcmp(info.backend, "proxy") == 0;
    context->is_software = rp_port_query(context->device, 0, &port) == RP_OK &&
                           (port.link_layer == RP_LINK_SHM || port.link_layer == RP_LINK_SCIF);
    context->is_tcp = port.link_layer == RP_LINK_TCP;
    /* On a software device the CPU writes the CQ, and in a long one each CQE is a cache miss. */
    context->cq_grows = context->is_software && (info.caps & RP_CAP_CQ_RESIZE) != 0;
    const uint32_t fits = info.max_cq_depth / completions_per_connection(hub);
    if (may_shrink && fits > 0)
        hub->attr.max_channels = RP__MIN(hub->attr.max_channels, fits);
    const uint32_t channels = hub->attr.max_channels;
    if (channels > fits)
        return rp_fail(RP_ERR_LIMIT,
                       "the CQ of %s holds %u channels with a window of %u, not %u; lower one, or "
                       "use several hubs",
                       info.name, fits, hub->attr.window, channels);
    /* Old QPs are destroyed in the background, and new ones should not have to wait for that. */
    context->connections_max =
        RP__MIN(fits, channels + RP__MAX(channels / 4, CLOSING_CONNECTIONS_MIN));
    return RP_OK;
}

static rp_status create_queues(struct rp__hub_context *context)
{
    const rp_hub *hub = context->hub;
    const uint32_t connections = context->cq_grows ? 1 : context->connections_max;
    const rp_cq_attr cq = {.size = sizeof(cq),
                           .flags = RP_CQ_SINGLE_THREAD,
                           .depth = connections * completions_per_connection(hub),
                           .context = context->owner};
    /* Besides its receives, a channel may hold an unread window from an earlier connection, and two
     * windows to send. */
    const rp_pool_attr pool = {.size = sizeof(pool),
                               .buffer_size = sizeof(struct rp__header) + RP_HUB_FRAME_SIZE,
                               .chunk_buffers = chunk_buffers(hub),
                               .max_buffers =
                                   4 * context->connections_max * rp__receive_depth(hub)};
    RP__TRY(rp_pd_create(context->device, &context->pd));
    RP__TRY(rp_cq_create(context->device, &cq, &context->cq));
    RP__TRY(rp_pool_create(context->pd, &pool, &context->pool));
    context->cq_watch.fd = rp_cq_fd(context->cq);
    return context->cq_watch.fd < 0 ? (rp_status)context->cq_watch.fd : RP_OK;
}

rp_status rp__context_open(rp_hub *hub, uint32_t index, bool may_shrink,
                           struct rp__hub_context **context)
{
    const char *name = hub->names.devices[index];
    struct rp__hub_context *opened = malloc(sizeof(*opened));
    if (opened == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for a device of a hub");
    *opened = (struct rp__hub_context){
        .hub = hub, .batch = 1, .index = index, .owner = &hub->devices[index]};
    const rp_device_attr attr = {
        .size = sizeof(attr), .events = hub->device_events, .context = opened->owner};
    rp_status status = rp_device_open(name[0] != '\0' ? name : NULL, &attr, &opened->device);
    if (status == RP_OK)
        status = check_device(opened, may_shrink);
    if (status == RP_OK)
        status = create_queues(opened);
    if (status != RP_OK) {
        const struct rp__saved_error cause = rp__save_error();
        rp__context_close(opened);
        return rp_fail(status, "%s", cause.text);
    }
    *context = opened;
    return RP_OK;
}

rp_status rp__context_close(struct rp__hub_context *context)
{
    RP__TRY(rp_cq_destroy(context->cq));
    context->cq = NULL;
    RP__TRY(rp_pool_destroy(context->pool));
    context->pool = NULL;
    RP__TRY(rp_pd_destroy(context->pd));
    context->pd = NULL;
    RP__TRY(rp_device_close(context->device));
    free(context);
    return RP_OK;
}

bool rp__context_has_active_port(const struct rp__hub_context *context)
{
    rp_port_info port = {.size = sizeof(port)};
    for (uint32_t number = 1; rp_port_query(context->device, number, &port) == RP_OK; number++) {
        if (port.state == RP_PORT_ACTIVE)
            return true;
    }
    return false;
}

rp_status rp__context_grow_cq(struct rp__hub_context *context, uint32_t connections)
{
    const uint32_t each = completions_per_connection(context->hub);
    if (rp_cq_depth(context->cq) >= connections * each)
        return RP_OK;
    return rp_cq_resize(context->cq, RP__MIN(2 * connections, context->connections_max) * each);
}

rp_status rp__context_grow_pool(struct rp__hub_context *context)
{
    return rp__pool_reserve(context->pool, spare_buffers(context->hub));
}

static rp_pool_info query_pool(const struct rp__hub_context *context)
{
    rp_pool_info pool = {.size = sizeof(pool)};
    if (context->pool != NULL)
        rp_pool_query(context->pool, &pool);
    return pool;
}

bool rp__context_trim(struct rp__hub_context *context)
{
    rp_hub *hub = context->hub;
    const uint32_t spare = context->connections > 0 ? spare_buffers(hub) : 0;
    rp__hub_release(hub);
    rp__pool_trim_to(context->pool, spare);
    rp__hub_acquire(hub);
    return query_pool(context).buffers >=
           context->connections * rp__receive_depth(hub) + spare + chunk_buffers(hub);
}

bool rp__context_is_unused(const struct rp__hub_context *context)
{
    return context->connections == 0 && context->users == 0 && query_pool(context).in_use == 0;
}

void rp__context_tidy(struct rp__hub_context *context)
{
    const bool can_close = context->retired && rp__context_is_unused(context);
    rp__hub_schedule(context->hub, &context->owner->timer,
                     can_close ? 0 : rp__now_ns() + RP__TIDY_INTERVAL_NS);
}

void rp__context_put(struct rp__hub_context *context)
{
    if (--context->users == 0 && context->retired)
        rp__context_tidy(context);
}

void rp__context_mark_broken(struct rp__hub_context *context)
{
    context->broken = true;
    rp__hub_schedule(context->hub, &context->owner->timer, 0);
}

struct rp__hub_context *rp__context_get_any(const rp_hub *hub)
{
    for (uint32_t i = 0; i < hub->names.count; i++) {
        if (hub->contexts[i] != NULL) {
            hub->contexts[i]->users++;
            return hub->contexts[i];
        }
    }
    rp_fail(RP_ERR_DEVICE_LOST, "every device of the hub is lost; try again when one is back");
    return NULL;
}
