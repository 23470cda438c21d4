#include "proxy/server/worker.h"

#include <errno.h>

#include "proxy/server/forward.h"

#define PASSES_PER_CLOCK_READ 32
#define IDLE_SCAN_NS (10 * RP__NS_PER_MS)

static void give_back(struct rp__server_worker *worker, struct rp__session *session)
{
    rp__list_remove(&session->worker_node);
    pthread_mutex_lock(&worker->mutex);
    session->lent = false;
    pthread_cond_signal(&session->returned);
    pthread_mutex_unlock(&worker->mutex);
}

/* False once the session has gone to sleep. */
static bool review(struct rp__session *session, uint64_t now)
{
    struct rp__proxy_shared *shared = session->shared;
    const uint32_t cpu = rp__cpu_mark();
    if (atomic_load_explicit(&shared->daemon_cpu, memory_order_relaxed) != cpu)
        atomic_store_explicit(&shared->daemon_cpu, cpu, memory_order_relaxed);
    if (now - session->scanned_ns >= IDLE_SCAN_NS) {
        session->scanned_ns = now;
        rp__arm_idle_cqs(session);
    }
    if (session->active) {
        session->active = false;
        session->active_ns = now;
        return true;
    }
    const bool worth_spinning =
        now - session->active_ns < session->config->spin_ns &&
        atomic_load_explicit(&shared->client_cpu, memory_order_relaxed) != cpu;
    return worth_spinning || !rp__prepare_sleep(session);
}

/* Sleeps while there is nothing to poll. False when it is time to stop. */
static bool take_arrivals(struct rp__server_worker *worker, struct rp__list *sessions)
{
    pthread_mutex_lock(&worker->mutex);
    while (rp__list_empty(sessions) && rp__list_empty(&worker->arrivals) && !worker->stopping)
        pthread_cond_wait(&worker->work, &worker->mutex);
    RP__LIST_EACH (node, &worker->arrivals) {
        rp__list_remove(node);
        rp__list_append(sessions, node);
    }
    atomic_store_explicit(&worker->has_arrivals, false, memory_order_relaxed);
    const bool stopping = worker->stopping;
    pthread_mutex_unlock(&worker->mutex);
    return !stopping;
}

static void *run(void *argument)
{
    struct rp__server_worker *worker = argument;
    struct rp__list sessions;
    rp__list_init(&sessions);
    RP_LOG(RP_LOG_THREAD, "worker %u started", worker->index);
    for (uint32_t pass = 1;; pass++) {
        if ((rp__list_empty(&sessions) ||
             atomic_load_explicit(&worker->has_arrivals, memory_order_relaxed)) &&
            !take_arrivals(worker, &sessions))
            return NULL;
        const uint64_t now = pass % PASSES_PER_CLOCK_READ == 0 ? rp__now_ns() : 0;
        RP__LIST_EACH (node, &sessions) {
            struct rp__session *session = RP__CONTAINER(node, struct rp__session, worker_node);
            rp__forward(session);
            if (atomic_load_explicit(&session->recalled, memory_order_relaxed) || session->ended ||
                (now != 0 && !review(session, now)))
                give_back(worker, session);
        }
        rp__cpu_relax();
    }
}

void rp__server_worker_lend(struct rp__session *session)
{
    struct rp__server_worker *worker = session->worker;
    session->active = true;
    pthread_mutex_lock(&worker->mutex);
    session->lent = true;
    rp__list_append(&worker->arrivals, &session->worker_node);
    atomic_store_explicit(&worker->has_arrivals, true, memory_order_relaxed);
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->work);
}

bool rp__server_worker_recall(struct rp__session *session)
{
    struct rp__server_worker *worker = session->worker;
    if (worker == NULL)
        return false;
    pthread_mutex_lock(&worker->mutex);
    const bool was_lent = session->lent;
    atomic_store_explicit(&session->recalled, true, memory_order_relaxed);
    while (session->lent)
        pthread_cond_wait(&session->returned, &worker->mutex);
    atomic_store_explicit(&session->recalled, false, memory_order_relaxed);
    pthread_mutex_unlock(&worker->mutex);
    return was_lent;
}

static rp_status pin(struct rp__server_worker *worker, const cpu_set_t *cpus)
{
    if (CPU_COUNT(cpus) == 0)
        return RP_OK;
    uint32_t skip = worker->index % (uint32_t)CPU_COUNT(cpus);
    uint32_t cpu = 0;
    while (!CPU_ISSET(cpu, cpus) || skip-- != 0)
        cpu++;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    const int error = pthread_setaffinity_np(worker->thread, sizeof(one), &one);
    return error == 0 ? RP_OK
                      : rp__fail_errno(error, "cannot pin worker %u to CPU %u", worker->index, cpu);
}

rp_status rp__server_worker_start(struct rp__server_worker *worker, uint32_t index,
                                  const cpu_set_t *cpus)
{
    *worker = (struct rp__server_worker){
        .mutex = PTHREAD_MUTEX_INITIALIZER, .work = PTHREAD_COND_INITIALIZER, .index = index};
    rp__list_init(&worker->arrivals);
    rp_status status = rp__thread_start(&worker->thread, "rp-worker", run, worker);
    if (status != RP_OK)
        return status;
    status = pin(worker, cpus);
    if (status != RP_OK)
        rp__server_worker_stop(worker);
    return status;
}

void rp__server_worker_stop(struct rp__server_worker *worker)
{
    pthread_mutex_lock(&worker->mutex);
    worker->stopping = true;
    pthread_cond_signal(&worker->work);
    pthread_mutex_unlock(&worker->mutex);
    pthread_join(worker->thread, NULL);
    pthread_cond_destroy(&worker->work);
    pthread_mutex_destroy(&worker->mutex);
}
