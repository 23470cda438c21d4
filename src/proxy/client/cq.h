/* The client's CQs: polling, arming and sleeping. The device's lock guards them. */
#ifndef RP_PROXY_CLIENT_CQ_H
#define RP_PROXY_CLIENT_CQ_H

#include "proxy/client/device.h"
#include "queue/cq.h"

struct proxy_cq {
    struct rp__swcq queue;
    struct rp__proxy_cq_waits *waits; /* shared with the daemon */
    _Atomic uint32_t private_futex;   /* for a link across which futexes do not work */
    uint32_t handle;
    uint32_t serial;
    /* How many more completions this library may ask of the real CQ on its own account. There is a
     * limit only where that CQ cannot grow with its QPs. */
    uint32_t spare_cqes;
    bool soliciting;            /* the real CQ is armed for solicited completions */
    _Atomic bool must_fail_qps; /* it overflowed here, where the real device cannot know */
};

rp_status rp__proxy_cq_create(rp_cq *base);
void rp__proxy_cq_destroy(rp_cq *base);
rp_status rp__proxy_cq_resize(rp_cq *base, uint32_t depth);
rp_status rp__proxy_cq_arm(rp_cq *base, rp_arm arm);
void rp__proxy_cq_sleep(rp_cq *base, uint64_t deadline_ns);

#endif
