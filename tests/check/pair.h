/* Two connected QPs of one process, each with a region, for the programs that use rdmaproxy's API.
 */
#ifndef RP_TESTS_CHECK_PAIR_H
#define RP_TESTS_CHECK_PAIR_H

#include <rdmaproxy/rdmaproxy.h>

#include "program.h"

#define RIGHTS                                                                \
    (RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | \
     RP_ACCESS_REMOTE_ATOMIC)
#define WAIT_MS 60000
#define OK(call) REQUIRE((call) == RP_OK)

/* A macro, so that each case is the caller of rp_post_send(). */
#define POST(request_id, op, post_flags, sge, target)                \
    OK(rp_post_send(qps[0],                                          \
                    &(rp_send_wr){.id = (request_id),                \
                                  .opcode = (op),                    \
                                  .flags = (post_flags),             \
                                  .sges = (rp_sge[]){sge},           \
                                  .sge_count = 1,                    \
                                  .remote_addr = rp_mr_addr(target), \
                                  .rkey = rp_mr_rkey(target)},       \
                    1, NULL))
#define RECEIVE(request_id, sge)                                                                   \
    OK(rp_post_recv(qps[1],                                                                        \
                    &(rp_recv_wr){.id = (request_id), .sges = (rp_sge[]){sge}, .sge_count = 1}, 1, \
                    NULL))

static rp_device *device;
static rp_pd *pd;
static rp_cq *cqs[2];
static rp_qp *qps[2];
static rp_mr *near;
static rp_mr *far;
static uint8_t *near_data;
static uint8_t *far_data;

static void set_up_with(rp_qp_type type, uint32_t cq_depth)
{
    rp_qp_info infos[2] = {{.size = sizeof *infos}, {.size = sizeof *infos}};
    OK(rp_device_open(NULL, NULL, &device));
    OK(rp_pd_create(device, &pd));
    for (int i = 0; i < 2; i++) {
        OK(rp_cq_create(device, &(rp_cq_attr){.size = sizeof(rp_cq_attr), .depth = cq_depth},
                        &cqs[i]));
        const rp_qp_attr attr = {.size = sizeof attr,
                                 .type = type,
                                 .send_cq = cqs[i],
                                 .send_depth = DEPTH,
                                 .recv_depth = DEPTH,
                                 .tuning.ack_timeout_us = 4000000};
        OK(rp_qp_create(pd, &attr, &qps[i]));
        OK(rp_qp_query(qps[i], &infos[i]));
    }
    for (int i = 0; i < 2; i++)
        OK(rp_connect_endpoint(qps[i], &infos[1 - i].local));
    OK(rp_mr_alloc(pd, AREA, RIGHTS, &near));
    OK(rp_mr_alloc(pd, AREA, RIGHTS, &far));
    near_data = memset(rp_mr_data(near), 'n', AREA);
    far_data = memset(rp_mr_data(far), 'f', AREA);
}

static void tear_down(void)
{
    for (int i = 0; i < 2; i++) {
        OK(rp_qp_destroy(qps[i]));
        OK(rp_cq_destroy(cqs[i]));
    }
    OK(rp_mr_destroy(near));
    OK(rp_mr_destroy(far));
    OK(rp_pd_destroy(pd));
    OK(rp_device_close(device));
}

static void expect(int side, uint64_t id, rp_wc_status status)
{
    rp_wc wc;
    REQUIRE(rp_cq_wait(cqs[side], &wc, 1, WAIT_MS) == 1);
    REQUIRE(wc.id == id);
    REQUIRE(wc.status == status);
}

#endif
