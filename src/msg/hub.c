/* Opening and closing a hub. */
#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/sleep.h"
#include "mem/defaults.h"
#include "msg/acceptor.h"
#include "msg/reserve.h"
#include "msg/service.h"

#define DEFAULT_CHANNELS 256
#define DEFAULT_WINDOW 32
#define DEFAULT_HUB_MEMORY_THRESHOLD (UINT32_C(32) << 10)
#define DEFAULT_OTHER_MEMORY_THRESHOLD (UINT32_C(256) << 10)
#define DEFAULT_KEEPALIVE_MS 5000
#define DEFAULT_FAILOVER_MS 10000
#define DEFAULT_SPIN_US 50
#define TRAFFIC_CLASS_MAX 255
#define SERVICE_LEVEL_MAX 15

static rp_status complete_attr(rp_hub *hub)
{
    rp_hub_attr *attr = &hub->attr;

    attr->max_channels = RP__OR_DEFAULT(attr->max_channels, DEFAULT_CHANNELS);
    attr->window = RP__OR_DEFAULT(attr->window, DEFAULT_WINDOW);
    attr->keepalive_ms = RP__OR_DEFAULT(attr->keepalive_ms, DEFAULT_KEEPALIVE_MS);
    attr->failover_ms = RP__OR_DEFAULT(attr->failover_ms, DEFAULT_FAILOVER_MS);
    attr->spin_us = RP__OR_DEFAULT(attr->spin_us, DEFAULT_SPIN_US);
    if (attr->window > RP_HUB_WINDOW_MAX)
        return rp_fail(RP_ERR_LIMIT, "a window of %u is over the limit of %d", attr->window,
                       RP_HUB_WINDOW_MAX);
    if (attr->keepalive_ms < RP__KEEPALIVE_MIN_MS)
        return rp_fail(RP_ERR_INVALID, "keepalive_ms is %u; the least is %d", attr->keepalive_ms,
                       RP__KEEPALIVE_MIN_MS);
    if (attr->spin_us < RP_HUB_SPIN_NONE)
        return rp_fail(RP_ERR_INVALID, "spin_us is %d; use RP_HUB_SPIN_NONE, 0 or more",
                       attr->spin_us);
    if (attr->traffic_class < RP_PATH_ZERO || attr->traffic_class > TRAFFIC_CLASS_MAX ||
        attr->service_level < RP_PATH_ZERO || attr->service_level > SERVICE_LEVEL_MAX)
        return rp_fail(
            RP_ERR_INVALID, "traffic_class is %d and service_level %d; they go up to %d and %d",
            attr->traffic_class, attr->service_level, TRAFFIC_CLASS_MAX, SERVICE_LEVEL_MAX);
    hub->spin_ns = attr->spin_us > 0 ? (uint64_t)attr->spin_us * RP__NS_PER_US : 0;
    if (attr->zero_copy_threshold != 0)
        attr->zero_copy_threshold = RP__MAX(attr->zero_copy_threshold, RP__INLINE_PAYLOAD + 1);
    hub->memory.threshold = RP__OR_DEFAULT(attr->zero_copy_threshold, DEFAULT_HUB_MEMORY_THRESHOLD);
    hub->memory.other_threshold =
        RP__OR_DEFAULT(attr->zero_copy_threshold, DEFAULT_OTHER_MEMORY_THRESHOLD);
    return RP_OK;
}

static rp_status create_channel_table(struct rp__channel_table *table, uint32_t channels)
{
    const size_t buckets = rp__next_power_of_two(RP__MIN(channels, RP__HANDLES_MAX));
    if (getrandom(&table->multiplier, sizeof(table->multiplier), 0) < 0)
        return rp__fail_errno(errno, "cannot draw a random number");
    table->multiplier |= 1;
    table->buckets = malloc(buckets * sizeof(*table->buckets));
    if (table->buckets == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for a table of %u channels", channels);
    table->mask = (uint32_t)buckets - 1;
    for (size_t i = 0; i < buckets; i++)
        rp__list_init(&table->buckets[i]);
    return RP_OK;
}

static rp_status start(rp_hub *hub, const char *devices, const rp_hub_attr *attr)
{
    RP__TRY(RP__READ_ATTR(rp_hub_attr, &hub->attr, attr, 0));
    const bool may_shrink = hub->attr.max_channels == 0;
    RP__TRY(complete_attr(hub));
    RP__TRY(rp__device_names_parse(devices, &hub->names));
    RP__TRY(create_channel_table(&hub->channels, hub->attr.max_channels));
    RP__TRY(rp__loop_open(&hub->loop));
    RP__TRY(rp_event_queue_create(NULL, &hub->device_events));
    return rp__service_start(hub, may_shrink);
}

/* It can be repeated after RP_ERR_BUSY. */
static rp_status destroy(rp_hub *hub)
{
    rp__stat_remove(&hub->stat_source);
    rp__service_stop(hub);
    RP__TRY(rp__service_close(hub));
    RP__TRY(rp_event_queue_destroy(hub->device_events));
    if (hub->loop != NULL)
        rp__loop_close(hub->loop);
    rp__flag_close(&hub->events.flag);
    rp__flag_close(&hub->ready.flag);
    RP__LIST_EACH (node, &hub->spare_transfers)
        free(RP__CONTAINER(node, struct rp__transfer, started_node));
    rp__reserves_free(&hub->spare_reserves);
    rp__handles_destroy(&hub->connections);
    rp__lock_destroy(&hub->lock);
    free(hub->channels.buckets);
    free(hub);
    return RP_OK;
}

static rp_status open_hub(const char *devices, const rp_hub_attr *attr, rp_hub **opened)
{
    RP__REQUIRE(opened);
    rp_hub *hub = calloc(1, sizeof(*hub));
    if (hub == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "cannot open a hub: memory ran out");
    hub->process = getpid();
    hub->events.flag.fd = hub->ready.flag.fd = -1;
    hub->ready.waiters.needs_cqs = true;
    hub->probe_timer.fire = rp__channels_probe;
    hub->reserve_timer.fire = rp__reserves_expire;
    rp__lock_init(&hub->lock, false);
    rp__list_init(&hub->ready.entries);
    rp__list_init(&hub->spare_transfers);
    rp__list_init(&hub->spare_reserves);
    rp__list_init(&hub->acceptors);
    rp__list_init(&hub->memory.regions);
    rp__list_init(&hub->active_channels);
    const rp_status status = start(hub, devices, attr);
    if (status != RP_OK) {
        const struct rp__saved_error cause = rp__save_error();
        destroy(hub);
        return rp_fail(status, "cannot open a hub: %s", cause.text);
    }
    rp__hub_show(hub);
    *opened = hub;
    return RP_OK;
}

rp_status rp_hub_open(const char *devices, const rp_hub_attr *attr, rp_hub **hub)
{
    rp__cancel_defer();
    const rp_status status = RP__TRACED(open_hub(devices, attr, hub));
    rp__cancel_allow();
    return status;
}

static rp_status close_hub(rp_hub *hub)
{
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    const uint32_t channels = hub->channels.held;
    const uint32_t regions = hub->memory.count;
    uint32_t acceptors = 0;
    RP__LIST_EACH (node, &hub->acceptors)
        acceptors += !RP__CONTAINER(node, rp_acceptor, hub_node)->closed;
    rp__call_end(&call);
    if (channels + acceptors + regions > 0)
        return rp_fail(RP_ERR_BUSY,
                       "cannot close the hub: it still has channels or streams (%u), acceptors "
                       "(%u) and pieces of hub memory (%u)",
                       channels, acceptors, regions);
    return destroy(hub);
}

rp_status rp_hub_close(rp_hub *hub)
{
    if (hub == NULL)
        return RP_OK;
    rp__cancel_defer();
    const rp_status status = RP__TRACED(close_hub(hub));
    rp__cancel_allow();
    return status;
}
