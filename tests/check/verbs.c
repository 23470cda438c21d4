/* Mistakes made in a plain libibverbs program, which knows nothing of rdmaproxy. Two QPs of this
 * process talk, and the request that matters has the id 42. */
#include <errno.h>
#include <infiniband/verbs.h>

#include "program.h"

#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

/* Macros, so that each case is the caller of the verb. */
#define TRY_POST(id, op, flags, sge)                                                   \
    ibv_post_send(qps[0],                                                              \
                  &(struct ibv_send_wr){.wr_id = (id),                                 \
                                        .opcode = (op),                                \
                                        .send_flags = (flags),                         \
                                        .sg_list = (struct ibv_sge[]){sge},            \
                                        .num_sge = 1,                                  \
                                        .wr.rdma = {(uintptr_t)far->addr, far->rkey}}, \
                  &(struct ibv_send_wr *){NULL})
#define POST(...) REQUIRE(TRY_POST(__VA_ARGS__) == 0)
#define RECEIVE_ON(verb, queue, id, sge)                                               \
    REQUIRE(verb(queue,                                                                \
                 &(struct ibv_recv_wr){                                                \
                     .wr_id = (id), .sg_list = (struct ibv_sge[]){sge}, .num_sge = 1}, \
                 &(struct ibv_recv_wr *){NULL}) == 0)
#define RECEIVE(id, sge) RECEIVE_ON(ibv_post_recv, qps[1], id, sge)

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_srq *srq;
static struct ibv_cq *cqs[2];
static struct ibv_qp *qps[2];
static struct ibv_mr *near;
static struct ibv_mr *far;
static uint8_t *near_data;
static uint8_t *far_data;

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .port_num = 1,
                               .qp_access_flags = RIGHTS,
                               .path_mtu = IBV_MTU_1024,
                               .dest_qp_num = peer->qp_num,
                               .ah_attr = {.is_global = 1, .port_num = 1},
                               .max_dest_rd_atomic = 4,
                               .max_rd_atomic = 4,
                               .timeout = 20,
                               .retry_cnt = 7,
                               .rnr_retry = 7};
    REQUIRE(ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid) == 0);
    REQUIRE(ibv_modify_qp(qp, &attr,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) ==
            0);
    attr.qp_state = IBV_QPS_RTR;
    REQUIRE(ibv_modify_qp(qp, &attr,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) ==
            0);
    attr.qp_state = IBV_QPS_RTS;
    REQUIRE(ibv_modify_qp(qp, &attr,
                          IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                              IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

static void set_up_with(int cq_depth, bool shared_receives)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    REQUIRE(devices != NULL && devices[0] != NULL);
    REQUIRE((context = ibv_open_device(devices[0])) != NULL);
    ibv_free_device_list(devices);
    REQUIRE((pd = ibv_alloc_pd(context)) != NULL);
    REQUIRE((channel = ibv_create_comp_channel(context)) != NULL);
    if (shared_receives)
        REQUIRE((srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}})) !=
                NULL);
    for (int i = 0; i < 2; i++) {
        REQUIRE((cqs[i] = ibv_create_cq(context, cq_depth, NULL, channel, 0)) != NULL);
        struct ibv_qp_init_attr attr = {.send_cq = cqs[i],
                                        .recv_cq = cqs[i],
                                        .srq = srq,
                                        .cap = {DEPTH, DEPTH, 1, 1, LENGTH},
                                        .qp_type = IBV_QPT_RC};
        REQUIRE((qps[i] = ibv_create_qp(pd, &attr)) != NULL);
    }
    connect_to(qps[0], qps[1]);
    connect_to(qps[1], qps[0]);
    near_data = memset(map_area(NULL), 'n', AREA);
    far_data = memset(map_area(NULL), 'f', AREA);
    REQUIRE((near = ibv_reg_mr(pd, near_data, AREA, RIGHTS)) != NULL);
    REQUIRE((far = ibv_reg_mr(pd, far_data, AREA, RIGHTS)) != NULL);
}

static void set_up(void)
{
    set_up_with(2 * DEPTH, false);
}

static void tear_down(void)
{
    for (int i = 0; i < 2; i++)
        REQUIRE(ibv_destroy_qp(qps[i]) == 0 && ibv_destroy_cq(cqs[i]) == 0);
    REQUIRE(srq == NULL || ibv_destroy_srq(srq) == 0);
    REQUIRE(ibv_dereg_mr(near) == 0 && ibv_dereg_mr(far) == 0);
    REQUIRE(ibv_destroy_comp_channel(channel) == 0);
    REQUIRE(ibv_dealloc_pd(pd) == 0 && ibv_close_device(context) == 0);
}

static void expect(int side, uint64_t id, enum ibv_wc_status status)
{
    struct ibv_wc wc;
    int count;
    while ((count = ibv_poll_cq(cqs[side], 1, &wc)) == 0)
        usleep(50);
    REQUIRE(count == 1);
    REQUIRE(wc.wr_id == id);
    REQUIRE(wc.status == status);
}

static struct ibv_sge part(const struct ibv_mr *mr, size_t offset)
{
    return (struct ibv_sge){(uintptr_t)mr->addr + offset, LENGTH, mr->lkey};
}

static struct ibv_sge first_bytes(const struct ibv_mr *mr, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)mr->addr, length, mr->lkey};
}

static struct ibv_cq *take_event(void)
{
    struct ibv_cq *cq = NULL;
    void *cq_context;
    REQUIRE(ibv_req_notify_cq(cqs[0], 0) == 0);
    POST(1, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, part(near, 0));
    REQUIRE(ibv_get_cq_event(channel, &cq, &cq_context) == 0);
    expect(0, 1, IBV_WC_SUCCESS);
    return cq;
}

CASE(send_source_changed)
{
    set_up();
    RECEIVE(1, part(far, 0));
    POST(42, IBV_WR_SEND, IBV_SEND_SIGNALED, part(near, 0));
    if (wrong)
        scribble(near_data);
    expect(0, 42, IBV_WC_SUCCESS);
    expect(1, 1, IBV_WC_SUCCESS);
    scribble(near_data);
    tear_down();
}

CASE(receive_written)
{
    set_up();
    if (!wrong)
        scribble(far_data);
    RECEIVE(42, part(far, 0));
    if (wrong)
        scribble(far_data);
    POST(1, IBV_WR_SEND, 0, part(near, 0));
    expect(1, 42, IBV_WC_SUCCESS);
    REQUIRE(is_filled(far_data, 'n', LENGTH));
    tear_down();
}

CASE(receive_too_long)
{
    set_up();
    RECEIVE(42, first_bytes(far, AREA / 2 + (wrong ? 1 : 0)));
    scribble(far_data + AREA / 2);
    POST(1, IBV_WR_SEND, 0, first_bytes(near, AREA / 2));
    expect(1, 42, IBV_WC_SUCCESS);
    tear_down();
}

CASE(filled_receive_written)
{
    set_up();
    RECEIVE(42, first_bytes(far, AREA / 2));
    scribble(far_data + AREA / 2 - (wrong ? 1 : 0));
    POST(1, IBV_WR_SEND, 0, first_bytes(near, AREA / 2));
    expect(1, 42, IBV_WC_SUCCESS);
    tear_down();
}

CASE(receives_overlap)
{
    set_up();
    RECEIVE(41, part(far, LENGTH));
    RECEIVE(42, part(far, wrong ? 1 : 0));
    tear_down();
}

CASE(shared_receive_written)
{
    set_up_with(2 * DEPTH, true);
    RECEIVE_ON(ibv_post_srq_recv, srq, 42, part(far, 0));
    if (wrong)
        scribble(far_data + LENGTH - 1);
    POST(1, IBV_WR_SEND, 0, part(near, 0));
    expect(1, 42, IBV_WC_SUCCESS);
    REQUIRE(is_filled(far_data, 'n', LENGTH));
    tear_down();
}

CASE(write_without_fence)
{
    set_up();
    POST(41, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, part(near, 0));
    POST(42, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED | (wrong ? 0 : IBV_SEND_FENCE), part(near, 0));
    expect(0, 41, IBV_WC_SUCCESS);
    expect(0, 42, IBV_WC_SUCCESS);
    REQUIRE(wrong || is_filled(far_data, 'f', LENGTH));
    tear_down();
}

CASE(inline_behind_fence)
{
    set_up();
    POST(41, IBV_WR_RDMA_READ, 0, part(near, 0));
    POST(42, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED | IBV_SEND_FENCE | (wrong ? IBV_SEND_INLINE : 0),
         part(near, 0));
    expect(0, 42, IBV_WC_SUCCESS);
    tear_down();
}

CASE(posted_source_unmapped)
{
    set_up();
    POST(42, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, part(near, 0));
    if (wrong)
        munmap(near_data, AREA);
    expect(0, 42, wrong ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS);
    tear_down();
}

CASE(posted_receive_unmapped)
{
    set_up();
    RECEIVE(42, part(far, 0));
    if (wrong)
        munmap(far_data, AREA);
    POST(1, IBV_WR_SEND, 0, part(near, 0));
    expect(1, 42, wrong ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS);
    tear_down();
}

/* As a registration cache does that has missed a free(). */
CASE(stale_registration)
{
    skip_without_userfaultfd();
    set_up();
    munmap(near_data, AREA);
    map_area(near_data);
    if (!wrong)
        REQUIRE(ibv_dereg_mr(near) == 0 &&
                (near = ibv_reg_mr(pd, near_data, AREA, RIGHTS)) != NULL);
    POST(42, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, part(near, 0));
    expect(0, 42, wrong ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS);
    tear_down();
}

CASE(peer_writes_to_unmapped)
{
    set_up();
    for (int i = 0; i < 3; i++) {
        if (wrong && i == 2)
            munmap(far_data, AREA);
        POST(42, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, first_bytes(near, 8));
        expect(0, 42, wrong && i == 2 ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
    }
    tear_down();
}

CASE(never_signaled)
{
    set_up();
    for (uint32_t i = 1; i <= DEPTH; i++)
        POST(i, IBV_WR_RDMA_WRITE, !wrong && i == DEPTH ? IBV_SEND_SIGNALED : 0, part(near, 0));
    if (!wrong)
        expect(0, DEPTH, IBV_WC_SUCCESS);
    REQUIRE(TRY_POST(42, IBV_WR_RDMA_WRITE, 0, part(near, 0)) == (wrong ? ENOMEM : 0));
    tear_down();
}

CASE(cq_overruns)
{
    set_up_with(wrong ? 2 : 2 * DEPTH, false);
    struct ibv_async_event event;
    for (uint32_t i = 0; i < DEPTH; i++)
        POST(i, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, part(near, 0));
    if (wrong) {
        REQUIRE(ibv_get_async_event(context, &event) == 0 && event.event_type == IBV_EVENT_CQ_ERR);
        ibv_ack_async_event(&event);
    }
    tear_down();
}

CASE(region_left)
{
    set_up();
    if (!wrong)
        tear_down();
    REQUIRE(context != NULL);
}

CASE(event_left)
{
    set_up();
    struct ibv_cq *cq = take_event();
    if (wrong)
        return;
    ibv_ack_cq_events(cq, 1);
    tear_down();
}

CASE(destroy_with_event)
{
    set_up();
    ibv_ack_cq_events(take_event(), wrong ? 0 : 1);
    tear_down();
}

int main(int argc, char **argv)
{
    static const struct program_case cases[] = {
        {"send_source_changed", send_source_changed},
        {"receive_written", receive_written},
        {"receive_too_long", receive_too_long},
        {"filled_receive_written", filled_receive_written},
        {"receives_overlap", receives_overlap},
        {"shared_receive_written", shared_receive_written},
        {"write_without_fence", write_without_fence},
        {"inline_behind_fence", inline_behind_fence},
        {"posted_source_unmapped", posted_source_unmapped},
        {"posted_receive_unmapped", posted_receive_unmapped},
        {"stale_registration", stale_registration},
        {"peer_writes_to_unmapped", peer_writes_to_unmapped},
        {"never_signaled", never_signaled},
        {"cq_overruns", cq_overruns},
        {"region_left", region_left},
        {"event_left", event_left},
        {"destroy_with_event", destroy_with_event},
        {0}};
    return run_case(cases, argc, argv);
}
