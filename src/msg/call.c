#include "msg/call.h"

#include "base/mutex.h"
#include "base/sleep.h"
#include "base/wait.h"
#include "msg/hub.h"

/* The hub's lock is biased, so no condition variable can wait on it. Each sleeper has its own. */
struct sleeper {
    struct rp__list node; /* guarded by the hub's lock */
    struct rp__call *call;
    struct rp__wait_queue *queue;
    uint64_t until_ns; /* 0 to look for an interruption only */
    pthread_mutex_t mutex;
    struct rp__cond cond;
    bool woken;
};

rp_status rp__call_begin(struct rp__call *call, rp_hub *hub, int timeout_ms)
{
    RP__REQUIRE(hub);
    RP__TRY(rp__check_timeout(timeout_ms));
    RP__TRY(rp__hub_check_process(hub));
    *call = (struct rp__call){.hub = hub, .timeout_ms = timeout_ms};
    rp__cancel_defer();
    rp__hub_acquire(hub);
    return RP_OK;
}

void rp__call_end(struct rp__call *call)
{
    rp__hub_unlock(call->hub, call->hold);
    rp__cancel_allow();
}

void rp__call_drop_bias(struct rp__call *call)
{
    if (call->hold == NULL)
        return;
    rp__hub_unlock(call->hub, call->hold);
    rp__hub_acquire(call->hub);
    call->hold = NULL;
}

static void dequeue(rp_hub *hub, struct sleeper *sleeper)
{
    rp__list_remove(&sleeper->node);
    sleeper->queue->sleepers--;
    hub->sleepers -= sleeper->queue->needs_cqs;
}

void rp__wake_sleepers(rp_hub *hub, struct rp__wait_queue *queue)
{
    RP__LIST_EACH (node, &queue->list) {
        struct sleeper *sleeper = RP__CONTAINER(node, struct sleeper, node);
        dequeue(hub, sleeper);
        rp__mutex_take(&sleeper->mutex);
        sleeper->woken = true;
        rp__cond_signal(&sleeper->cond);
        pthread_mutex_unlock(&sleeper->mutex);
    }
}

static int block(void *argument)
{
    struct sleeper *sleeper = argument;
    if (sleeper->until_ns == 0)
        return rp__sleep_on_fds(NULL, 0, 0, NULL, NULL);
    rp_status status = RP_OK;
    rp__mutex_take(&sleeper->mutex);
    if (!sleeper->woken && sleeper->call->uninterruptible) {
        int state = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
        rp__cond_wait(&sleeper->cond.plain, &sleeper->mutex, sleeper->until_ns);
        pthread_setcancelstate(state, NULL);
    } else if (!sleeper->woken) {
        status = rp__sleep_on_cond(&sleeper->cond, &sleeper->mutex, sleeper->until_ns, NULL, NULL);
    }
    pthread_mutex_unlock(&sleeper->mutex);
    return status;
}

static void get_up(struct sleeper *sleeper)
{
    rp_hub *hub = sleeper->call->hub;
    rp__hub_acquire(hub);
    sleeper->call->hold = NULL;
    if (rp__list_linked(&sleeper->node))
        dequeue(hub, sleeper);
    rp__cond_close(&sleeper->cond);
    pthread_mutex_destroy(&sleeper->mutex);
}

static void on_cancel(void *argument)
{
    struct sleeper *sleeper = argument;
    struct rp__call *call = sleeper->call;
    get_up(sleeper);
    if (call->undo != NULL)
        call->undo(call, sleeper->queue);
    rp__hub_unlock(call->hub, call->hold);
}

static rp_status sleep_until(struct rp__call *call, struct rp__wait_queue *queue, uint64_t until_ns)
{
    struct sleeper sleeper = {.call = call, .queue = queue, .until_ns = until_ns};
    rp__mutex_init(&sleeper.mutex);
    rp__cond_open(&sleeper.cond);
    if (queue->sleepers++ == 0)
        rp__list_init(&queue->list);
    rp__list_append(&queue->list, &sleeper.node);
    call->hub->sleepers += queue->needs_cqs;
    rp__hub_unlock(call->hub, call->hold);
    const rp_status status = (rp_status)rp__with_undo(block, on_cancel, &sleeper);
    get_up(&sleeper);
    return status == RP_ERR_TIMEOUT ? RP_OK : status;
}

rp_status rp__call_read_clock(struct rp__call *call)
{
    if (call->timeout_ms == 0)
        return RP_ERR_AGAIN;
    call->now_ns = rp__now_ns();
    if (call->deadline_ns == 0)
        call->deadline_ns = call->timeout_ms < 0
                                ? RP__NEVER
                                : call->now_ns + (uint64_t)call->timeout_ms * RP__NS_PER_MS;
    return call->now_ns < call->deadline_ns ? RP_OK : RP_ERR_TIMEOUT;
}

rp_status rp__call_sleep(struct rp__call *call, struct rp__wait_queue *queue)
{
    RP__TRY(rp__call_read_clock(call));
    const uint64_t wake_ns = call->wake_ns != 0 ? call->wake_ns : RP__NEVER;
    return sleep_until(call, queue, RP__MIN(call->deadline_ns, wake_ns));
}

rp_status rp__call_check_interrupt(struct rp__call *call, struct rp__wait_queue *queue)
{
    return call->uninterruptible ? RP_OK : sleep_until(call, queue, 0);
}

rp_status rp__call_explain(const struct rp__call *call, rp_status status, const char *nothing)
{
    const bool ran_out = status == RP_ERR_TIMEOUT || status == RP_ERR_AGAIN;
    return ran_out ? rp__fail_waiting(call->timeout_ms, nothing) : status;
}
