/* Two QPs of one software device, joined to each other, for tests that look inside it. */
#ifndef RP_TESTS_SOFT_LOOPBACK_H
#define RP_TESTS_SOFT_LOOPBACK_H

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "soft/mapped/qp.h"

#define LOOPBACK_BYTES (1U << 20)
#define LOOPBACK_PATIENCE_MS 20000
#define LOOPBACK_RIGHTS                                                       \
    (RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | \
     RP_ACCESS_REMOTE_ATOMIC)

struct loopback {
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr;
    rp_cq *cqs[2];
    rp_qp *qps[2];
    rp_qp_type type;
};

/* It aborts rather than fails a test, since fuzz targets use it too. */
static inline void must(int result)
{
    if (result >= 0)
        return;
    fprintf(stderr, "%s: %s\n", rp_status_name(result), rp_last_error());
    abort();
}

static inline void loopback_open(struct loopback *loop)
{
    *loop = (struct loopback){.type = RP_QP_RC};
    must(rp_device_open("shm", NULL, &loop->device));
    must(rp_pd_create(loop->device, &loop->pd));
    must(rp_mr_alloc(loop->pd, LOOPBACK_BYTES, LOOPBACK_RIGHTS, &loop->mr));
}

static inline void loopback_close(struct loopback *loop)
{
    must(rp_mr_destroy(loop->mr));
    must(rp_pd_destroy(loop->pd));
    must(rp_device_close(loop->device));
}

static inline struct mapped_qp *loopback_qp(const struct loopback *loop, int side)
{
    return (struct mapped_qp *)loop->qps[side];
}

static inline bool loopback_attached(const struct loopback *loop)
{
    rp__mutex_lock(&loop->device->mutex);
    const bool attached = loopback_qp(loop, 0)->peer != NULL && loopback_qp(loop, 1)->peer != NULL;
    rp__mutex_unlock(&loop->device->mutex);
    return attached;
}

static inline void loopback_connect(struct loopback *loop)
{
    rp_qp_info info[2] = {{.size = sizeof info[0]}, {.size = sizeof info[1]}};
    for (int side = 0; side < 2; side++) {
        must(rp_cq_create(loop->device, NULL, &loop->cqs[side]));
        const rp_qp_attr attr = {.size = sizeof attr,
                                 .type = loop->type,
                                 .send_cq = loop->cqs[side],
                                 .max_send_sge = 2,
                                 .max_recv_sge = 2,
                                 .tuning.rnr_retries = RP_RETRY_FOREVER};
        must(rp_qp_create(loop->pd, &attr, &loop->qps[side]));
        must(rp_qp_query(loop->qps[side], &info[side]));
    }
    for (int side = 0; side < 2; side++)
        must(rp_connect_endpoint(loop->qps[side], &info[1 - side].local));
    const uint64_t deadline_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
    while (!loopback_attached(loop)) {
        must(rp__now_ns() < deadline_ns ? RP_OK
                                        : rp_fail(RP_ERR_TIMEOUT, "the QPs never attached"));
        usleep(10);
    }
}

static inline void loopback_disconnect(struct loopback *loop)
{
    for (int side = 0; side < 2; side++) {
        must(rp_qp_destroy(loop->qps[side]));
        must(rp_cq_destroy(loop->cqs[side]));
    }
}

static inline rp_status loopback_post_recv(const struct loopback *loop, int side, size_t offset,
                                           uint32_t length)
{
    const rp_sge sge = rp_mr_sge(loop->mr, offset, length);
    const rp_recv_wr wr = {.id = offset, .sges = &sge, .sge_count = 1};
    return rp_post_recv(loop->qps[side], &wr, 1, NULL);
}

/* Aimed, if it is one-sided, at the second half of the region. */
static inline rp_status loopback_post(const struct loopback *loop, int side, rp_opcode opcode,
                                      rp_sge sge)
{
    const rp_send_wr wr = {
        .sges = &sge,
        .sge_count = 1,
        .opcode = opcode,
        .flags = RP_SEND_SIGNALED,
        .remote_addr = rp_mr_addr(loop->mr) + LOOPBACK_BYTES / 2,
        .rkey = rp_mr_rkey(loop->mr),
    };
    return rp_post_send(loop->qps[side], &wr, 1, NULL);
}

#endif
