#include "msg/worker.h"

#include "msg/hub.h"

#define STALL_NS (500 * RP__NS_PER_MS)
/* A failover is taken to be over when no channel has tried to resume for this long. */
#define RESUMING_NS (100 * RP__NS_PER_MS)

static void *work(void *argument)
{
    struct rp__worker *worker = argument;
    rp_hub *hub = worker->hub;
    struct rp__call call = {.hub = hub, .timeout_ms = RP_FOREVER, .uninterruptible = true};
    rp__hub_acquire(hub);
    while (!worker->stopping) {
        const bool urgent = !rp__list_empty(&worker->urgent);
        const struct rp__list *queue = urgent ? &worker->urgent : &worker->normal;
        if (rp__list_empty(queue)) {
            rp__call_sleep(&call, &worker->idle);
            continue;
        }
        struct rp__job *job = RP__CONTAINER(queue->next, struct rp__job, node);
        rp__list_remove(&job->node);
        worker->busy_with_urgent = urgent;
        worker->busy_since_ns = rp__now_ns();
        job->run(job);
        worker->busy_with_urgent = false;
        worker->busy_since_ns = 0;
        rp__wake(hub, &worker->watchers);
        rp__hub_yield(hub);
    }
    rp__hub_release(hub);
    return NULL;
}

static void submit_delayed(struct rp__timer *timer)
{
    struct rp__worker *worker = RP__CONTAINER(timer, struct rp__worker, delay);
    rp__worker_submit_all(worker, &worker->delayed);
}

static bool others_are_resuming(const struct rp__worker *worker, uint64_t now_ns)
{
    for (uint32_t i = 0; i < worker->hub->names.count; i++) {
        const struct rp__worker *other = &worker->hub->devices[i].worker;
        if (other != worker && now_ns < other->resuming_at_ns + RESUMING_NS)
            return true;
    }
    return false;
}

static void on_postponement(struct rp__timer *timer)
{
    struct rp__worker *worker = RP__CONTAINER(timer, struct rp__worker, postponement);
    const uint64_t now_ns = rp__now_ns();
    if (others_are_resuming(worker, now_ns))
        rp__hub_schedule(worker->hub, timer, now_ns + RESUMING_NS);
    else
        rp__worker_submit_postponed(worker);
}

rp_status rp__worker_start(struct rp__worker *worker, rp_hub *hub)
{
    *worker = (struct rp__worker){
        .hub = hub, .delay.fire = submit_delayed, .postponement.fire = on_postponement};
    rp__list_init(&worker->urgent);
    rp__list_init(&worker->normal);
    rp__list_init(&worker->delayed);
    rp__list_init(&worker->postponed);
    RP__TRY(rp__thread_start(&worker->thread, "rp-hub-worker", work, worker));
    worker->started = true;
    return RP_OK;
}

void rp__worker_stop(struct rp__worker *worker)
{
    if (!worker->started)
        return;
    rp__hub_acquire(worker->hub);
    worker->stopping = true;
    rp__wake(worker->hub, &worker->idle);
    rp__hub_release(worker->hub);
    pthread_join(worker->thread, NULL);
}

static void enqueue(struct rp__worker *worker, struct rp__list *queue, struct rp__job *job)
{
    rp__list_remove(&job->node);
    rp__list_append(queue, &job->node);
    rp__wake(worker->hub, &worker->idle);
}

void rp__worker_submit(struct rp__worker *worker, struct rp__job *job)
{
    enqueue(worker, &worker->normal, job);
}

void rp__worker_submit_urgent(struct rp__worker *worker, struct rp__job *job)
{
    enqueue(worker, &worker->urgent, job);
}

void rp__worker_submit_later(struct rp__worker *worker, struct rp__job *job, uint64_t when_ns)
{
    if (rp__list_linked(&job->node))
        return;
    rp__list_append(&worker->delayed, &job->node);
    rp__hub_schedule(worker->hub, &worker->delay, when_ns);
}

void rp__worker_submit_all(struct rp__worker *worker, struct rp__list *jobs)
{
    rp__list_move_all(jobs, &worker->normal);
    rp__wake(worker->hub, &worker->idle);
}

bool rp__worker_postpone(struct rp__worker *worker, struct rp__job *job)
{
    const uint64_t now_ns = rp__now_ns();
    if (!others_are_resuming(worker, now_ns))
        return false;
    rp__list_remove(&job->node);
    rp__list_append(&worker->postponed, &job->node);
    rp__hub_schedule(worker->hub, &worker->postponement, now_ns + RESUMING_NS);
    return true;
}

void rp__worker_submit_postponed(struct rp__worker *worker)
{
    if (!rp__list_empty(&worker->postponed))
        rp__worker_submit_all(worker, &worker->postponed);
}

bool rp__worker_is_stalled(const struct rp__worker *worker)
{
    return worker->busy_since_ns != 0 && rp__now_ns() - worker->busy_since_ns >= STALL_NS;
}

static bool has_urgent(const struct rp__worker *worker)
{
    return worker->busy_with_urgent || !rp__list_empty(&worker->urgent);
}

void rp__workers_await_urgent(struct rp__call *call)
{
    call->uninterruptible = true;
    for (uint32_t i = 0; i < call->hub->names.count; i++) {
        struct rp__worker *worker = &call->hub->devices[i].worker;
        do
            call->wake_ns = rp__now_ns() + STALL_NS / 4;
        while (has_urgent(worker) && !rp__worker_is_stalled(worker) &&
               rp__call_sleep(call, &worker->watchers) == RP_OK);
    }
}

void rp__worker_flush(struct rp__worker *worker, struct rp__call *call)
{
    rp__call_restart_uninterruptible(call, RP_FOREVER);
    rp__worker_submit_all(worker, &worker->delayed);
    rp__worker_submit_postponed(worker);
    while (worker->busy_since_ns != 0 || has_urgent(worker) || !rp__list_empty(&worker->normal))
        rp__call_sleep(call, &worker->watchers);
}
