/* The thread that makes one device's control calls for a hub. Such a call can take long, so no
 * other device, no timer and no traffic waits behind it. The hub's lock guards the queues. */
#ifndef RP_MSG_WORKER_H
#define RP_MSG_WORKER_H

#include "base/loop.h"
#include "msg/call.h"

/* `run` is called with the hub's lock, which it releases around the slow part. It may free the job.
 * A job that is submitted while it runs runs again, and one that is queued is queued only once. */
struct rp__job {
    void (*run)(struct rp__job *job);
    struct rp__list node; /* linked while it is queued, here or on a list for later */
};

struct rp__worker {
    rp_hub *hub;
    struct rp__list urgent;
    struct rp__list normal;
    struct rp__list delayed;
    struct rp__timer delay;
    struct rp__list postponed;
    struct rp__timer postponement;
    uint64_t resuming_at_ns; /* when a channel last took a step to resume on this device */
    uint64_t busy_since_ns;  /* 0 unless a job is running */
    bool busy_with_urgent;
    bool started;
    bool stopping;
    struct rp__wait_queue idle;     /* where the thread sleeps */
    struct rp__wait_queue watchers; /* woken after each job */
    pthread_t thread;
};

/* These two run without the lock. Stopping is harmless on a zeroed worker. */
rp_status rp__worker_start(struct rp__worker *worker, rp_hub *hub);
void rp__worker_stop(struct rp__worker *worker);

void rp__worker_submit(struct rp__worker *worker, struct rp__job *job);
/* Ahead of the ordinary jobs, for one that a caller or a peer is waiting for. */
void rp__worker_submit_urgent(struct rp__worker *worker, struct rp__job *job);
/* Runs the job no later than `when_ns`, unless it is queued already. */
void rp__worker_submit_later(struct rp__worker *worker, struct rp__job *job, uint64_t when_ns);
void rp__worker_submit_all(struct rp__worker *worker, struct rp__list *jobs);
/* While channels are resuming on another device, keeps the job back until they have stopped, so
 * that it takes no CPU time from them. False, with nothing done, at any other time. */
bool rp__worker_postpone(struct rp__worker *worker, struct rp__job *job);
void rp__worker_submit_postponed(struct rp__worker *worker);

/* Whether the running job has taken so long that the device has probably stopped answering. */
bool rp__worker_is_stalled(const struct rp__worker *worker);
/* Waits, within the call's time, for the urgent jobs of each worker that is not stalled. */
void rp__workers_await_urgent(struct rp__call *call);
/* Runs the delayed and postponed jobs now, and waits until the worker has nothing left to do. */
void rp__worker_flush(struct rp__worker *worker, struct rp__call *call);

#endif
