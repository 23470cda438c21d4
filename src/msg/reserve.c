#include "msg/reserve.h"

#include "msg/progress.h"

/* Under mlockall(), malloc() would make a reserve resident. That is tolerable up to this size. */
#define MALLOC_MAX (UINT32_C(1) << 20)

static struct rp__copy *take_spare(rp_hub *hub)
{
    if (rp__list_empty(&hub->spare_reserves))
        return NULL;
    struct rp__list *node = hub->spare_reserves.prev;
    rp__list_remove(node);
    return RP__CONTAINER(node, struct rp__copy, job.node);
}

rp_status rp__reserve_get(rp_channel *channel, struct rp__call *call, uint32_t length,
                          struct rp__copy **reserve)
{
    rp__reserve_put(reserve);
    struct rp__copy *copy = take_spare(channel->hub);
    if (copy == NULL || copy->capacity < length) {
        rp__call_leave(call);
        rp__copy_free(copy);
        /* A call that cannot wait will probably write its reserve, and malloc() reuses pages. */
        copy = rp__copy_create(channel->hub, length, length > MALLOC_MAX && call->timeout_ms != 0);
        rp__call_relock(call);
    }
    *reserve = copy;
    call->lacks_memory = copy == NULL;
    if (copy != NULL)
        return RP_OK;
    call->wake_ns = rp__now_ns() + RP__MEMORY_RETRY_MS * RP__NS_PER_MS;
    const rp_status status = rp__call_sleep(call, &channel->waiters);
    call->wake_ns = 0;
    return status;
}

void rp__reserve_put(struct rp__copy **reserve)
{
    struct rp__copy *copy = *reserve;
    if (copy == NULL)
        return;
    *reserve = NULL;
    rp_hub *hub = copy->hub;
    rp__list_append(&hub->spare_reserves, &copy->job.node);
    if (!rp__timer_pending(&hub->reserve_timer))
        rp__hub_schedule(hub, &hub->reserve_timer, rp__now_ns() + RP__TIDY_INTERVAL_NS);
}

struct rp__copy *rp__reserve_use(rp_hub *hub, struct rp__copy *reserve, uint32_t length)
{
    if (reserve == NULL || reserve->capacity < length) {
        rp__copy_free(reserve);
        return rp__copy_create(hub, length, false);
    }
    rp__vector_of(&reserve->transfer.vector, reserve->bytes, length);
    return reserve;
}

void rp__reserves_expire(struct rp__timer *timer)
{
    rp_hub *hub = RP__CONTAINER(timer, rp_hub, reserve_timer);
    struct rp__list expired;
    rp__list_init(&expired);
    rp__list_move_all(&hub->spare_reserves, &expired);
    rp__hub_release(hub);
    rp__reserves_free(&expired);
    rp__hub_acquire(hub);
}

void rp__reserves_free(struct rp__list *reserves)
{
    RP__LIST_EACH (node, reserves)
        rp__copy_free(RP__CONTAINER(node, struct rp__copy, job.node));
}
