/* Workers poll the sessions that are busy, and sleep when there are none. */
#ifndef RP_PROXY_SERVER_WORKER_H
#define RP_PROXY_SERVER_WORKER_H

#include "proxy/server/session.h"

struct rp__server_worker {
    pthread_t thread;
    pthread_mutex_t mutex; /* guards `arrivals`, `stopping` and the lending of its sessions */
    pthread_cond_t work;
    struct rp__list arrivals;
    _Atomic bool has_arrivals;
    bool stopping;
    uint32_t index;
    uint32_t sessions; /* guarded by the server's mutex */
};

rp_status rp__server_worker_start(struct rp__server_worker *worker, uint32_t index,
                                  const cpu_set_t *cpus);
void rp__server_worker_stop(struct rp__server_worker *worker);
void rp__server_worker_lend(struct rp__session *session);
/* Makes the calling thread the session's owner; true if a worker had it. */
bool rp__server_worker_recall(struct rp__session *session);

#endif
