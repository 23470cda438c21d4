/* Verbs' own rules, as a program linked to the layer meets them. Two QPs of this process talk. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <cmocka.h>
#include <infiniband/verbs.h>

#define DEPTH 8
#define PATIENCE_MS 30000
#define ALL_RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)
#define TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define TO_RTR                                                                      \
    (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | \
     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define TO_RTS                                                                             \
    (IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | \
     IBV_QP_MAX_QP_RD_ATOMIC)

#define assert_fails(call, result, error) \
    (errno = 0, assert_true((call) == (result)), assert_int_equal(errno, error))

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_qp *sender;
static struct ibv_qp *receiver;
static char memory[4096];

static struct ibv_context *open_context(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *opened = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    return opened;
}

static struct ibv_qp *create_qp(enum ibv_qp_type type)
{
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {DEPTH, DEPTH, 1, 1, 16},
        .qp_type = type,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE};
    return ibv_create_qp_ex(context, &attr);
}

static struct ibv_qp_attr attr_towards(const struct ibv_qp *peer)
{
    struct ibv_qp_attr attr = {.path_mtu = IBV_MTU_1024,
                               .rq_psn = 77,
                               .sq_psn = 77,
                               .dest_qp_num = peer->qp_num,
                               .qp_access_flags = ALL_RIGHTS,
                               .ah_attr = {.is_global = 1, .port_num = 1},
                               .max_rd_atomic = 1,
                               .max_dest_rd_atomic = 1,
                               .min_rnr_timer = 1,
                               .port_num = 1,
                               .timeout = 20,
                               .retry_cnt = 7,
                               .rnr_retry = 7};
    assert_int_equal(ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid), 0);
    return attr;
}

static int modify(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state state, int mask)
{
    attr.qp_state = state;
    return ibv_modify_qp(qp, &attr, mask);
}

static void start(struct ibv_qp *qp, struct ibv_qp_attr attr)
{
    assert_int_equal(modify(qp, attr, IBV_QPS_INIT, TO_INIT), 0);
    assert_int_equal(modify(qp, attr, IBV_QPS_RTR, TO_RTR), 0);
    assert_int_equal(modify(qp, attr, IBV_QPS_RTS, TO_RTS), 0);
}

static int set_up(void **state)
{
    (void)state;
    assert_non_null(context = open_context());
    assert_non_null(pd = ibv_alloc_pd(context));
    assert_non_null(channel = ibv_create_comp_channel(context));
    assert_non_null(cq = ibv_create_cq(context, 8 * DEPTH, memory, channel, 0));
    assert_non_null(mr = ibv_reg_mr(pd, memory, sizeof(memory), ALL_RIGHTS));
    assert_non_null(sender = create_qp(IBV_QPT_RC));
    assert_non_null(receiver = create_qp(IBV_QPT_RC));
    start(sender, attr_towards(receiver));
    start(receiver, attr_towards(sender));
    memset(memory, 0, sizeof(memory));
    return 0;
}

/* Closing the context must destroy whatever a test has left in it. */
static int tear_down(void **state)
{
    (void)state;
    return ibv_close_device(context);
}

static bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

static struct ibv_wc next_completion(void)
{
    struct ibv_wc wc = {0};
    int count = 0;
    for (int waited = 0; waited < PATIENCE_MS && (count = ibv_poll_cq(cq, 1, &wc)) == 0; waited++)
        usleep(1000);
    assert_int_equal(count, 1);
    return wc;
}

/* Writes "data" to an address of the receiver. */
static enum ibv_wc_status write_to(uint64_t addr, uint32_t rkey)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, rkey, addr);
    ibv_wr_set_inline_data(qp, (char[]){"data"}, 4);
    assert_int_equal(ibv_wr_complete(qp), 0);
    return next_completion().status;
}

static void write_once(void)
{
    assert_int_equal(write_to((uintptr_t)memory, mr->rkey), IBV_WC_SUCCESS);
    assert_string_equal(memory, "data");
}

static void masks_must_fit_the_step(void **state)
{
    struct ibv_qp *qp = create_qp(IBV_QPT_RC);
    struct ibv_qp_attr attr = attr_towards(receiver);
    (void)state;
    assert_fails(modify(qp, attr, IBV_QPS_RTR, TO_RTR), EINVAL, EINVAL);
    assert_int_equal(modify(qp, attr, IBV_QPS_INIT, TO_INIT & ~IBV_QP_PORT), EINVAL);
    assert_int_equal(modify(qp, attr, IBV_QPS_INIT, TO_INIT | IBV_QP_QKEY), EINVAL);
    assert_int_equal(qp->state, IBV_QPS_RESET);
    assert_int_equal(modify(qp, attr, IBV_QPS_INIT, TO_INIT), 0);
    attr.min_rnr_timer = 32;
    assert_int_equal(modify(qp, attr, IBV_QPS_RTR, TO_RTR), EINVAL);
    assert_int_equal(modify(sender, attr, IBV_QPS_SQD, IBV_QP_STATE), EOPNOTSUPP);
}

static void attributes_read_back_as_set(void **state)
{
    struct ibv_qp_attr attr = {.min_rnr_timer = 9};
    struct ibv_qp_init_attr init;
    (void)state;
    assert_int_equal(ibv_modify_qp(sender, &attr, IBV_QP_MIN_RNR_TIMER), 0);
    assert_int_equal(ibv_query_qp(sender, &attr, IBV_QP_STATE, &init), 0);
    assert_int_equal(attr.qp_state, IBV_QPS_RTS);
    assert_int_equal(attr.min_rnr_timer, 9);
    assert_int_equal(attr.timeout, 20);
    assert_int_equal(attr.sq_psn, 77);
    assert_int_equal(attr.dest_qp_num, receiver->qp_num);
    assert_ptr_equal(init.send_cq, cq);
}

static void each_call_fails_in_its_own_convention(void **state)
{
    struct ibv_port_attr port;
    union ibv_gid gid;
    (void)state;
    assert_fails(ibv_create_cq(context, 0, NULL, NULL, 0), NULL, EINVAL);
    assert_fails(ibv_reg_mr(pd, memory, 1, IBV_ACCESS_REMOTE_WRITE), NULL, EINVAL);
    assert_fails(ibv_query_gid(context, 2, 0, &gid), -1, EINVAL);
    assert_int_equal(ibv_query_port(context, 2, &port), EINVAL);
    assert_int_equal(ibv_dealloc_pd(pd), EBUSY);
    assert_int_equal(ibv_destroy_cq(cq), EBUSY);
    assert_int_equal(ibv_destroy_comp_channel(channel), EBUSY);
    write_once();
}

static void a_full_queue_names_the_first_request_left(void **state)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    struct ibv_recv_wr wrs[8 * DEPTH] = {0};
    struct ibv_recv_wr *bad = NULL;
    (void)state;
    for (size_t i = 1; i < sizeof(wrs) / sizeof(wrs[0]); i++)
        wrs[i - 1].next = &wrs[i];
    assert_int_equal(ibv_query_qp(receiver, &attr, IBV_QP_CAP, &init), 0);
    assert_int_equal(ibv_post_recv(receiver, wrs, &bad), ENOMEM);
    assert_ptr_equal(bad, &wrs[init.cap.max_recv_wr]);
}

static void one_poll_takes_many_completions_in_order(void **state)
{
    struct ibv_wc wcs[8 * DEPTH];
    const int count = 5 * DEPTH;
    (void)state;
    struct ibv_qp *qp = NULL;
    for (int i = 0; i < count; i++) {
        struct ibv_recv_wr *bad;
        if (i % DEPTH == 0) {
            assert_non_null(qp = create_qp(IBV_QPT_RC));
            assert_int_equal(modify(qp, attr_towards(sender), IBV_QPS_ERR, IBV_QP_STATE), 0);
        }
        assert_int_equal(ibv_post_recv(qp, &(struct ibv_recv_wr){.wr_id = (uint64_t)i}, &bad), 0);
    }
    assert_int_equal(ibv_poll_cq(cq, 0, NULL), 0);
    assert_int_equal(ibv_poll_cq(cq, count - 1, wcs), count - 1);
    assert_int_equal(ibv_poll_cq(cq, DEPTH, &wcs[count - 1]), 1);
    for (int i = 0; i < count; i++)
        assert_int_equal(wcs[i].wr_id, i);
}

static void a_batch_with_a_mistake_posts_nothing(void **state)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender);
    (void)state;
    ibv_wr_start(qp);
    ibv_wr_rdma_write(qp, mr->rkey, (uintptr_t)memory + 100);
    ibv_wr_set_inline_data(qp, (char[]){"lost"}, 4);
    ibv_wr_send(qp);
    ibv_wr_set_inline_data(qp, memory, sizeof(memory));
    assert_int_equal(ibv_wr_complete(qp), EINVAL);
    write_once();
    assert_string_equal(memory + 100, "");
}

/* Builds a batch of empty writes, and leaves it open. */
static struct ibv_qp_ex *start_writes(uint32_t count, uint64_t id)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender);
    ibv_wr_start(qp);
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    for (uint32_t i = 0; i < count; i++)
        ibv_wr_rdma_write(qp, mr->rkey, (uintptr_t)memory);
    return qp;
}

static void a_batch_that_the_device_would_cut_short_posts_nothing(void **state)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    (void)state;
    assert_int_equal(ibv_query_qp(sender, &attr, IBV_QP_CAP, &init), 0);
    const uint32_t depth = init.cap.max_send_wr;
    assert_int_equal(ibv_wr_complete(start_writes(depth - 2, 1)), 0);
    assert_int_equal(ibv_wr_complete(start_writes(3, 2)), ENOMEM);
    struct ibv_qp_ex *qp = start_writes(1, 2);
    ibv_wr_atomic_fetch_add(qp, mr->rkey, (uintptr_t)memory, 1);
    assert_int_equal(ibv_wr_complete(qp), EINVAL);
    qp = start_writes(1, 2);
    ibv_wr_bind_mw(qp, NULL, 0, &(struct ibv_mw_bind_info){0});
    assert_int_equal(ibv_wr_complete(qp), EINVAL);
    assert_int_equal(ibv_wr_complete(start_writes(2, 1)), 0);
    for (uint32_t i = 0; i < depth; i++)
        assert_int_equal(next_completion().wr_id, 1);
}

static void take_cq_event(void)
{
    struct ibv_cq *fired = NULL;
    void *cq_context = NULL;
    assert_true(is_readable(channel->fd, PATIENCE_MS));
    assert_int_equal(ibv_get_cq_event(channel, &fired, &cq_context), 0);
    assert_ptr_equal(fired, cq);
    assert_ptr_equal(cq_context, memory);
}

static void completion_events_queue_one_for_each_arming(void **state)
{
    struct ibv_cq *fired;
    void *cq_context;
    (void)state;
    assert_int_equal(fcntl(channel->fd, F_SETFL, O_NONBLOCK), 0);
    assert_fails(ibv_get_cq_event(channel, &fired, &cq_context), -1, EAGAIN);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(ibv_req_notify_cq(cq, 0), 0);
        write_once();
        assert_true(is_readable(channel->fd, PATIENCE_MS));
    }
    write_once();
    take_cq_event();
    take_cq_event();
    assert_false(is_readable(channel->fd, 0));
    assert_fails(ibv_get_cq_event(channel, &fired, &cq_context), -1, EAGAIN);
    ibv_ack_cq_events(cq, 2);
}

static void *acknowledge_later(void *acknowledged)
{
    usleep(50000);
    atomic_store((atomic_bool *)acknowledged, true);
    ibv_ack_cq_events(cq, 1);
    return NULL;
}

static void a_destroy_waits_for_the_acknowledgement(void **state)
{
    atomic_bool acknowledged = false;
    pthread_t thread;
    (void)state;
    assert_int_equal(ibv_req_notify_cq(cq, 0), 0);
    write_once();
    take_cq_event();
    assert_int_equal(ibv_destroy_qp(sender), 0);
    assert_int_equal(ibv_destroy_qp(receiver), 0);
    assert_int_equal(pthread_create(&thread, NULL, acknowledge_later, &acknowledged), 0);
    assert_int_equal(ibv_destroy_cq(cq), 0);
    assert_true(atomic_load(&acknowledged));
    pthread_join(thread, NULL);
}

static void a_bad_key_fails_in_the_completion_and_raises_an_event(void **state)
{
    struct ibv_async_event event;
    (void)state;
    assert_int_equal(fcntl(context->async_fd, F_SETFL, O_NONBLOCK), 0);
    assert_fails(ibv_get_async_event(context, &event), -1, EAGAIN);
    assert_int_equal(write_to((uintptr_t)memory, ~mr->rkey), IBV_WC_REM_ACCESS_ERR);
    assert_true(is_readable(context->async_fd, PATIENCE_MS));
    assert_int_equal(ibv_get_async_event(context, &event), 0);
    assert_int_equal(event.event_type, IBV_EVENT_QP_ACCESS_ERR);
    assert_ptr_equal(event.element.qp, receiver);
    ibv_ack_async_event(&event);
}

static void an_empty_region_gives_access_to_nothing(void **state)
{
    const struct ibv_mr *empty = ibv_reg_mr(pd, memory, 0, ALL_RIGHTS);
    (void)state;
    assert_non_null(empty);
    assert_int_equal(empty->length, 0);
    assert_int_equal(write_to((uintptr_t)memory, empty->rkey), IBV_WC_REM_ACCESS_ERR);
    assert_string_equal(memory, "");
}

static void a_region_can_be_addressed_from_zero(void **state)
{
    static _Alignas(65536) char page[64];
    const struct ibv_mr *based = ibv_reg_mr_iova(pd, page, sizeof(page), 0, ALL_RIGHTS);
    (void)state;
    assert_non_null(based);
    assert_int_equal(write_to(8, based->rkey), IBV_WC_SUCCESS);
    assert_string_equal(page + 8, "data");
}

static void reregistering_moves_a_region(void **state)
{
    (void)state;
    assert_int_equal(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory + 8, 8, 0), 0);
    assert_int_equal(write_to((uintptr_t)memory + 8, mr->rkey), IBV_WC_SUCCESS);
    assert_int_equal(write_to((uintptr_t)memory, mr->rkey), IBV_WC_REM_ACCESS_ERR);
}

static void restart(struct ibv_qp *qp, struct ibv_qp_attr attr)
{
    assert_int_equal(modify(qp, attr, IBV_QPS_RESET, IBV_QP_STATE), 0);
    start(qp, attr);
}

static void a_lid_is_address_enough(void **state)
{
    struct ibv_qp_attr attr = attr_towards(receiver);
    struct ibv_port_attr port;
    (void)state;
    assert_int_equal(ibv_query_port(context, 1, &port), 0);
    assert_int_equal(port.link_layer, IBV_LINK_LAYER_INFINIBAND);
    attr.ah_attr = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1};
    restart(sender, attr);
    restart(receiver, attr_towards(sender));
    write_once();
}

static void a_wrong_psn_gets_no_answer(void **state)
{
    struct ibv_qp_attr attr = attr_towards(receiver);
    (void)state;
    attr.sq_psn += 1000;
    attr.timeout = 8;
    restart(sender, attr);
    restart(receiver, attr_towards(sender));
    assert_int_equal(write_to((uintptr_t)memory, mr->rkey), IBV_WC_RETRY_EXC_ERR);
    assert_string_equal(memory, "");
}

static double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* ibv_srq_pingpong fails if it sees such an error along with its last successes. */
static void a_missing_peer_shows_only_after_the_retries(void **state)
{
    struct ibv_qp_attr attr = attr_towards(receiver);
    (void)state;
    attr.ah_attr.grh.dgid.raw[sizeof(attr.ah_attr.grh.dgid.raw) - 1] ^= 0xff;
    attr.timeout = 12;
    restart(sender, attr);
    const double began = now_seconds();
    assert_int_equal(write_to((uintptr_t)memory, mr->rkey), IBV_WC_RETRY_EXC_ERR);
    assert_true(now_seconds() - began >= attr.retry_cnt * 4.096e-6 * (1 << attr.timeout));
}

static enum ibv_wc_status post_to(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t lkey)
{
    struct ibv_sge sge = {(uintptr_t)memory, 8, lkey};
    struct ibv_send_wr wr = {.sg_list = &sge,
                             .num_sge = 1,
                             .opcode = opcode,
                             .send_flags = IBV_SEND_SIGNALED,
                             .wr.rdma = {(uintptr_t)memory + 8, mr->rkey}};
    struct ibv_send_wr *bad;
    assert_int_equal(ibv_post_send(qp, &wr, &bad), 0);
    return next_completion().status;
}

static void a_qp_without_responder_resources_refuses_reads(void **state)
{
    struct ibv_qp_attr attr = attr_towards(sender);
    (void)state;
    assert_int_equal(post_to(sender, IBV_WR_RDMA_READ, mr->lkey), IBV_WC_SUCCESS);
    attr.max_dest_rd_atomic = 0;
    restart(receiver, attr);
    restart(sender, attr_towards(receiver));
    assert_int_equal(ibv_modify_qp(receiver, &attr, IBV_QP_ACCESS_FLAGS), 0);
    write_once();
    assert_int_equal(post_to(sender, IBV_WR_RDMA_READ, mr->lkey), IBV_WC_REM_INV_REQ_ERR);
}

static void a_failure_on_a_uc_qp_stops_only_its_sends(void **state)
{
    struct ibv_qp *qps[] = {create_qp(IBV_QPT_UC), create_qp(IBV_QPT_UC)};
    const int to_rtr = TO_RTR & ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    struct ibv_qp_attr attr;
    (void)state;
    for (int i = 0; i < 2; i++) {
        attr = attr_towards(qps[1 - i]);
        assert_int_equal(modify(qps[i], attr, IBV_QPS_INIT, TO_INIT), 0);
        assert_int_equal(modify(qps[i], attr, IBV_QPS_RTR, to_rtr), 0);
        assert_int_equal(modify(qps[i], attr, IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN), 0);
    }
    assert_int_equal(post_to(qps[0], IBV_WR_SEND, ~mr->lkey), IBV_WC_LOC_PROT_ERR);
    assert_int_equal(post_to(qps[0], IBV_WR_SEND, mr->lkey), IBV_WC_WR_FLUSH_ERR);
    assert_int_equal(ibv_query_qp(qps[0], &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}), 0);
    assert_int_equal(attr.qp_state, IBV_QPS_SQE);
    for (int to = 0; to < 2; to++) {
        struct ibv_sge sge = {(uintptr_t)memory + 64, 8, mr->lkey};
        struct ibv_recv_wr *bad;
        assert_int_equal(
            ibv_post_recv(qps[to], &(struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1}, &bad), 0);
        assert_int_equal(post_to(qps[1 - to], IBV_WR_SEND, mr->lkey), IBV_WC_SUCCESS);
        assert_int_equal(next_completion().status, IBV_WC_SUCCESS);
        assert_int_equal(modify(qps[0], attr, IBV_QPS_RTS, IBV_QP_STATE), 0);
    }
}

static void a_bind_takes_its_turn_in_a_list(void **state)
{
    struct ibv_mr *bindable =
        ibv_reg_mr(pd, memory, 64, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
    struct ibv_send_wr *bad = NULL;
    (void)state;
    assert_non_null(mw);
    const uint32_t key = ibv_inc_rkey(mw->rkey);
    struct ibv_send_wr wrs[] = {
        {.wr_id = 0, .next = &wrs[1], .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED},
        {.wr_id = 1,
         .next = &wrs[2],
         .opcode = IBV_WR_BIND_MW,
         .send_flags = IBV_SEND_SIGNALED,
         .bind_mw = {mw, key, {bindable, (uintptr_t)memory, 4, IBV_ACCESS_REMOTE_WRITE}}},
        {.opcode = IBV_WR_BIND_MW}};
    assert_int_equal(ibv_post_send(receiver, wrs, &bad), EINVAL);
    assert_ptr_equal(bad, &wrs[2]);
    assert_int_equal(next_completion().opcode, IBV_WC_RDMA_WRITE);
    assert_int_equal(next_completion().opcode, IBV_WC_BIND_MW);
    assert_int_equal(write_to((uintptr_t)memory, key), IBV_WC_SUCCESS);
    assert_int_equal(write_to((uintptr_t)memory + 1, key), IBV_WC_REM_ACCESS_ERR);
}

static void wrong_and_stale_handles_are_refused(void **state)
{
    struct ibv_pd invented = *pd;
    struct ibv_recv_wr wr = {0};
    struct ibv_recv_wr *bad = NULL;
    (void)state;
    assert_fails(ibv_reg_mr(&invented, memory, 1, 0), NULL, EINVAL);
    assert_fails(ibv_alloc_pd(NULL), NULL, EINVAL);
    assert_fails(ibv_open_device((struct ibv_device *)memory), NULL, EINVAL);
    assert_int_equal(ibv_destroy_qp((struct ibv_qp *)cq), EINVAL);
    assert_int_equal(ibv_dereg_mr(mr), 0);
    assert_int_equal(ibv_dereg_mr(mr), EINVAL);
    assert_int_equal(ibv_destroy_qp(receiver), 0);
    assert_int_equal(ibv_post_recv(receiver, &wr, &bad), EINVAL);
    assert_ptr_equal(bad, &wr);
}

static void what_is_missing_is_reported_as_unsupported(void **state)
{
    (void)state;
    assert_fails(create_qp(IBV_QPT_RAW_PACKET), NULL, EOPNOTSUPP);
    assert_fails(ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){0}), NULL, EOPNOTSUPP);
    assert_fails(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){0}), NULL, EOPNOTSUPP);
    assert_fails(ibv_create_flow(sender, &(struct ibv_flow_attr){0}), NULL, EOPNOTSUPP);
    assert_fails(ibv_import_pd(context, 0), NULL, EOPNOTSUPP);
}

static void lookups_on_the_stock_names_find_the_layer(void **state)
{
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    void *cm = dlopen("librdmacm.so", RTLD_NOW);
    struct stat node;
    (void)state;
    assert_non_null(verbs);
    assert_ptr_equal(cm, verbs);
    assert_true((uintptr_t)dlvsym(verbs, "ibv_alloc_pd", "IBVERBS_1.1") == (uintptr_t)ibv_alloc_pd);
    assert_non_null(dlvsym(cm, "rdma_establish", "RDMACM_1.2"));
    assert_null(dlopen("libibverbs-of-another-name.so", RTLD_NOW));
    assert_int_equal(stat("/dev/infiniband/rp0", &node), 0);
    assert_true(S_ISCHR(node.st_mode));
    assert_fails(stat("/dev/infiniband/rp1", &node), -1, ENOENT);
}

static bool child_meets_its_own_fault(void)
{
    struct ibv_async_event event;
    setenv("RDMAPROXY_FAULTS", "port_down,nth=1", 1);
    if (ibv_reg_mr(pd, memory, 1, 0) != NULL)
        return false;
    set_up(NULL);
    struct ibv_send_wr wr = {.opcode = IBV_WR_SEND};
    struct ibv_send_wr *bad;
    return ibv_post_send(sender, &wr, &bad) == 0 && is_readable(context->async_fd, PATIENCE_MS) &&
           ibv_get_async_event(context, &event) == 0 && event.event_type == IBV_EVENT_PORT_ERR &&
           event.element.port_num == 1;
}

static void a_forked_child_opens_a_device_of_its_own(void **state)
{
    int status = -1;
    (void)state;
#ifdef __SANITIZE_THREAD__
    print_message("ThreadSanitizer cannot start threads after a fork\n");
    skip();
#endif
    const pid_t child = fork();
    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        _exit(child_meets_its_own_fault() ? 0 : 1);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    write_once();
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(masks_must_fit_the_step),
        TEST(attributes_read_back_as_set),
        TEST(each_call_fails_in_its_own_convention),
        TEST(a_full_queue_names_the_first_request_left),
        TEST(one_poll_takes_many_completions_in_order),
        TEST(a_batch_with_a_mistake_posts_nothing),
        TEST(a_batch_that_the_device_would_cut_short_posts_nothing),
        TEST(completion_events_queue_one_for_each_arming),
        TEST(a_destroy_waits_for_the_acknowledgement),
        TEST(a_bad_key_fails_in_the_completion_and_raises_an_event),
        TEST(an_empty_region_gives_access_to_nothing),
        TEST(a_region_can_be_addressed_from_zero),
        TEST(reregistering_moves_a_region),
        TEST(a_lid_is_address_enough),
        TEST(a_wrong_psn_gets_no_answer),
        TEST(a_missing_peer_shows_only_after_the_retries),
        TEST(a_qp_without_responder_resources_refuses_reads),
        TEST(a_failure_on_a_uc_qp_stops_only_its_sends),
        TEST(a_bind_takes_its_turn_in_a_list),
        TEST(wrong_and_stale_handles_are_refused),
        TEST(what_is_missing_is_reported_as_unsupported),
        TEST(lookups_on_the_stock_names_find_the_layer),
        TEST(a_forked_child_opens_a_device_of_its_own),
    };
    setenv("RDMAPROXY_DEVICE", "shm", 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
