/* Posting and polling. */
#include <arpa/inet.h>
#include <pthread.h>

#include "core/post.h"
#include "fixture.h"

/* Enough posts for a thread to earn a lock's bias, and with it the fast paths. */
#define WARM_UP 1000

/* In a region that is as long as any request here. */
static rp_sge word;

static void empty_queues(void)
{
    fake.qp->sends.count = fake.qp->receives.count = 0;
    fake.post_calls = 0;
}

static void warm_up(void)
{
    for (int i = 0; i < WARM_UP; i++) {
        rp_wc wc;
        assert_ok(rp_post_send(rig.qp, &(rp_send_wr){.ah = rig.ah}, 1, NULL));
        post_receives(0, 1);
        assert_int_equal(rp_cq_poll(rig.cq, &wc, 1), 0);
        empty_queues();
    }
}

static void make_region(void)
{
    open_rig();
    if (rig.mr == NULL)
        assert_ok(rp_mr_alloc(rig.pd, (1U << 30) + 1, RP_ACCESS_LOCAL_WRITE, &rig.mr));
    word = rp_mr_sge(rig.mr, 0, 8);
}

static void make_ready_qp(rp_qp_attr attr)
{
    make_region();
    if (attr.type == RP_QP_RC) {
        make_connected_qp(attr);
        return;
    }
    make_qp(attr);
    if (rig.ah == NULL)
        make_ah();
}

/* Runs a check on each way into the provider: with the mutex, with the bias, and with
 * RP_QP_SINGLE_THREAD. */
static void in_each_mode(rp_qp_attr attr, void (*check)(void))
{
    make_ready_qp(attr);
    check();
    make_ready_qp(attr);
    warm_up();
    check();
    release_rig();
    const rp_cq_attr alone = {.size = sizeof alone, .flags = RP_CQ_SINGLE_THREAD};
    assert_ok(rp_device_open("fake0", NULL, &rig.device));
    assert_ok(rp_pd_create(rig.device, &rig.pd));
    assert_ok(rp_cq_create(rig.device, &alone, &rig.cq));
    attr.flags |= RP_QP_SINGLE_THREAD;
    make_ready_qp(attr);
    warm_up();
    check();
    release_rig();
}

static void assert_converted(const rp_send_wr *wr, const struct ibv_send_wr *out)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND,
                                                 IBV_WR_SEND_WITH_IMM,
                                                 IBV_WR_RDMA_WRITE,
                                                 IBV_WR_RDMA_WRITE_WITH_IMM,
                                                 IBV_WR_RDMA_READ,
                                                 IBV_WR_ATOMIC_CMP_AND_SWP,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD};
    assert_int_equal(out->wr_id, wr->id);
    assert_int_equal(out->opcode, opcodes[wr->opcode]);
    assert_int_equal(out->send_flags, wr->flags);
    assert_int_equal(rp__sge_bytes((const rp_sge *)out->sg_list, (uint32_t)out->num_sge),
                     rp__sge_bytes(wr->sges, wr->sge_count));
    if (wr->opcode == RP_OP_SEND_IMM || wr->opcode == RP_OP_WRITE_IMM)
        assert_int_equal(ntohl(out->imm_data), wr->imm);
    if (rig.qp->attr.type == RP_QP_UD) {
        assert_non_null(out->wr.ud.ah);
        assert_int_equal(out->wr.ud.remote_qpn, wr->remote_qp);
        assert_int_equal(out->wr.ud.remote_qkey, rp__datagram_qkey(rig.qp, wr));
    }
    if (wr->opcode >= RP_OP_WRITE) {
        assert_int_equal(out->wr.rdma.remote_addr, wr->remote_addr);
        assert_int_equal(wr->opcode > RP_OP_READ ? out->wr.atomic.rkey : out->wr.rdma.rkey,
                         wr->rkey);
    }
    if (wr->opcode == RP_OP_FETCH_ADD)
        assert_int_equal(out->wr.atomic.compare_add, wr->operand);
    if (wr->opcode == RP_OP_COMPARE_SWAP) {
        assert_int_equal(out->wr.atomic.compare_add, wr->compare);
        assert_int_equal(out->wr.atomic.swap, wr->operand);
    }
}

static rp_send_wr random_request(uint64_t *seed, rp_sge sges[3])
{
    static const uint32_t lengths[] = {8, 8, 8, 8, 0, 64, 65, 1U << 30, (1U << 30) + 1};
    static const uint32_t counts[] = {1, 1, 1, 1, 1, 1, 1, 0, 2, 3};
    for (int i = 0; i < 3; i++)
        sges[i] = rp_mr_sge(rig.mr, 0, lengths[random_below(seed, COUNT_OF(lengths))]);
    return (rp_send_wr){.id = random_next(seed),
                        .sges = random_below(seed, 30) == 0 ? NULL : sges,
                        .sge_count = counts[random_below(seed, COUNT_OF(counts))],
                        .opcode = (rp_opcode)random_below(seed, RP_OP_FETCH_ADD + 2),
                        .flags = random_below(seed, 17),
                        .imm = (uint32_t)random_next(seed),
                        .remote_addr = random_below(seed, 1000) * 4ULL,
                        .rkey = (uint32_t)random_next(seed),
                        .ah = random_below(seed, 30) == 0 ? NULL : rig.ah,
                        .remote_qp = RP_MULTICAST_QP + 1 - random_below(seed, 30),
                        .qkey = (uint32_t)random_next(seed),
                        .operand = random_next(seed),
                        .compare = random_next(seed)};
}

static bool core_allows(const rp_send_wr *wr, uint32_t *length)
{
    return rp__send_wr_valid(rig.qp, wr, length) &&
           (rig.qp->attr.type == RP_QP_RC || rp__datagram_wr_valid(rig.qp, wr));
}

static void check_random_batches(void)
{
    const struct rp__traffic *counted = rig.qp->counters.posted;
    struct rp__traffic wanted[RP__OPCODE_COUNT];
    uint64_t seed = 1;
    memcpy(wanted, counted, sizeof wanted);
    for (int round = 0; round < 20000; round++) {
        rp_sge sges[3][3];
        rp_send_wr wrs[3];
        const uint32_t count = 1 + random_below(&seed, 3);
        uint32_t valid = 0;
        uint32_t posted = 99;
        for (uint32_t i = 0; i < count; i++) {
            wrs[i] = random_request(&seed, sges[i]);
            if (i != 0 && random_below(&seed, 2) == 0)
                wrs[i].opcode = wrs[i - 1].opcode;
        }
        for (uint32_t length; valid < count && core_allows(&wrs[valid], &length); valid++)
            rp__count_traffic(&wanted[wrs[valid].opcode], length);
        empty_queues();
        assert_int_equal(rp_post_send(rig.qp, wrs, count, &posted) == RP_OK, valid == count);
        assert_int_equal(posted, valid);
        assert_int_equal(fake.qp->sends.count, valid);
        assert_int_equal(fake.post_calls, valid != 0);
        for (uint32_t i = 0; i < valid; i++)
            assert_converted(&wrs[i], &fake.sends[i]);
    }
    assert_memory_equal(counted, wanted, sizeof wanted);
}

static void posts_just_what_core_allows_in_one_call(void **state)
{
    (void)state;
    in_each_mode((rp_qp_attr){0}, check_random_batches);
    in_each_mode((rp_qp_attr){.type = RP_QP_UD, .qkey = 77}, check_random_batches);
    fake.device.atomic_cap = IBV_ATOMIC_NONE;
    in_each_mode((rp_qp_attr){0}, check_random_batches);
}

static void assert_posts_refused(rp_status status)
{
    const rp_send_wr send = {.sges = &word, .sge_count = 1};
    const rp_recv_wr receive = {.sges = &word, .sge_count = 1};
    for (uint32_t count = 1; count <= 2; count++) {
        assert_status(rp_post_send(rig.qp, (rp_send_wr[]){send, send}, count, NULL), status);
        assert_status(rp_post_recv(rig.qp, (rp_recv_wr[]){receive, receive}, count, NULL), status);
    }
    assert_int_equal(fake.post_calls, 0);
}

static void check_reset(void)
{
    empty_queues();
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RESET, NULL));
    assert_posts_refused(RP_ERR_STATE);
}

static void refuses_posts_after_a_reset_or_a_loss(void **state)
{
    (void)state;
    in_each_mode((rp_qp_attr){0}, check_reset);
    make_connected_qp((rp_qp_attr){0});
    warm_up();
    fake_raise((struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
    next_event(RP_EVENT_DEVICE_FATAL);
    assert_status(rp_qp_modify(rig.qp, RP_QP_RESET, NULL), RP_ERR_DEVICE_LOST);
    assert_posts_refused(RP_ERR_DEVICE_LOST);
}

static void check_full_queues(void)
{
    rp_send_wr sends[6];
    rp_recv_wr receives[6];
    uint32_t posted = 0;
    const uint64_t before = qp_counter(rig.qp, "recv.requests");
    for (uint32_t i = 0; i < 6; i++) {
        sends[i] = (rp_send_wr){.id = i, .opcode = RP_OP_READ, .sges = &word, .sge_count = 1};
        receives[i] = (rp_recv_wr){.id = i, .sges = &word, .sge_count = 1};
    }
    for (uint32_t count = 3; count <= 6; count += 3) {
        empty_queues();
        assert_ok(rp_post_send(rig.qp, sends, 2, NULL));
        assert_status(rp_post_send(rig.qp, sends, count, &posted), RP_ERR_QUEUE_FULL);
        assert_int_equal(posted, 2);
        assert_status(rp_post_send(rig.qp, sends, 1, &posted), RP_ERR_QUEUE_FULL);
        assert_int_equal(posted, 0);
    }
    assert_int_equal(qp_counter(rig.qp, "read.requests"), 8);

    assert_ok(rp_post_recv(rig.qp, &receives[5], 1, &posted));
    assert_int_equal(posted, 1);
    assert_int_equal(fake.receives[0].wr_id, 5);
    assert_status(rp_post_recv(rig.qp, receives, 6, &posted), RP_ERR_QUEUE_FULL);
    assert_int_equal(posted, 3);
    assert_int_equal(fake.receives[2].wr_id, 2);
    assert_int_equal(fake.receives[2].sg_list->addr, word.addr);
    assert_status(rp_post_recv(rig.qp, receives, 1, &posted), RP_ERR_QUEUE_FULL);
    assert_int_equal(posted, 0);
    assert_int_equal(qp_counter(rig.qp, "recv.requests"), before + 4);

    empty_queues();
    assert_ok(rp_post_recv(rig.qp, receives, 2, &posted));
    assert_int_equal(posted, 2);
    assert_status(rp_post_recv(rig.qp, receives, 3, &posted), RP_ERR_QUEUE_FULL);
    assert_int_equal(posted, 2);
    assert_int_equal(qp_counter(rig.qp, "recv.requests"), before + 8);
}

static void reports_a_full_queue_whatever_the_providers_sign(void **state)
{
    (void)state;
    for (fake.sign = FAKE_POSITIVE; fake.sign <= FAKE_MINUS_ONE; fake.sign++)
        in_each_mode((rp_qp_attr){.send_depth = 4, .recv_depth = 4}, check_full_queues);
}

static void stops_receives_at_the_first_bad_one(void **state)
{
    (void)state;
    const rp_recv_wr wrs[] = {{.id = 1}, {.id = 2, .sges = &word, .sge_count = 2}, {.id = 3}};
    const rp_srq_attr small = {.size = sizeof small, .depth = 1};
    uint32_t posted = 0;
    make_qp((rp_qp_attr){.flags = RP_QP_START_RESET});
    assert_status(rp_post_recv(rig.qp, wrs, 1, &posted), RP_ERR_STATE);
    assert_ok(rp_qp_modify(rig.qp, RP_QP_INIT, NULL));
    assert_status(rp_post_recv(rig.qp, wrs, 3, &posted), RP_ERR_LIMIT);
    assert_int_equal(posted, 1);
    assert_int_equal(fake.qp->receives.count, 1);

    assert_ok(rp_srq_create(rig.pd, &small, &rig.srq));
    assert_status(rp_post_srq_recv(rig.srq, wrs, 3, &posted), RP_ERR_LIMIT);
    assert_int_equal(posted, 1);
    assert_status(rp_post_srq_recv(rig.srq, wrs, 1, &posted), RP_ERR_QUEUE_FULL);
    assert_int_equal(posted, 0);
}

static void fills_an_srq_by_the_fast_path(void **state)
{
    (void)state;
    const rp_recv_wr wrs[] = {
        {.id = 1}, {.id = 2, .sges = &word, .sge_count = 1}, {.sge_count = 1}};
    const rp_srq_attr attr = {.size = sizeof attr, .depth = 4};
    uint32_t posted = 0;
    make_region();
    assert_ok(rp_srq_create(rig.pd, &attr, &rig.srq));
    for (int i = 0; i < WARM_UP; i++) {
        fake.srq->receives.count = 0;
        assert_ok(rp_post_srq_recv(rig.srq, wrs, 1, NULL));
    }
    assert_status(rp_post_srq_recv(rig.srq, wrs, 3, &posted), RP_ERR_INVALID);
    assert_int_equal(posted, 2);
    assert_int_equal(fake.receives[1].sg_list->addr, word.addr);
    assert_status(rp_post_srq_recv(rig.srq, wrs, 2, &posted), RP_ERR_QUEUE_FULL);
    assert_int_equal(posted, 1);
    assert_status(rp_post_srq_recv(rig.srq, wrs, 1, &posted), RP_ERR_QUEUE_FULL);
    assert_int_equal(posted, 0);
}

static void addresses_datagrams(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){.type = RP_QP_UD, .qkey = 77});
    make_ah();
    const rp_send_wr wrs[] = {{.ah = rig.ah, .remote_qp = 5}, {.ah = rig.ah, .qkey = 9}, {.id = 1}};
    uint32_t posted = 0;
    assert_refused(rp_post_send(rig.qp, wrs, 3, &posted), RP_ERR_INVALID, "address handle");
    assert_int_equal(posted, 2);
    assert_int_equal(fake.sends[0].wr.ud.remote_qpn, 5);
    assert_int_equal(fake.sends[0].wr.ud.remote_qkey, 77);
    assert_int_equal(fake.sends[1].wr.ud.remote_qkey, 9);
}

static void count_line(const rp_log_record *record, void *lines)
{
    *(int *)lines += record->category == RP_LOG_DATA;
}

static void logs_only_while_switched_on(void **state)
{
    (void)state;
    static int lines;
    rp_wc wc;
    make_connected_qp((rp_qp_attr){0});
    assert_ok(rp_srq_create(rig.pd, NULL, &rig.srq));
    warm_up();
    rp_log_set_callback(count_line, &lines);
    for (int round = 0; round < 3; round++) {
        assert_ok(rp_setting_set("log", round == 1 ? "data" : NULL));
        post_sends(0, 1);
        post_receives(0, 1);
        assert_ok(rp_post_srq_recv(rig.srq, &(rp_recv_wr){0}, 1, NULL));
        fake_complete(fake.cq, (struct ibv_wc){0});
        assert_int_equal(rp_cq_poll(rig.cq, &wc, 1), 1);
        assert_int_equal(lines, round == 0 ? 0 : 4);
    }
    rp_log_set_callback(NULL, NULL);
}

static void a_failure_explains_itself_and_the_flushes_after_it(void **state)
{
    (void)state;
    rp_wc wcs[2];
    char text[RP_TEXT_MAX];
    make_connected_qp((rp_qp_attr){.tuning.retries = 3});
    post_sends(5, 2);
    struct ibv_wc raw = {.wr_id = 5,
                         .status = IBV_WC_RETRY_EXC_ERR,
                         .vendor_err = 0x81,
                         .qp_num = rp_qp_num(rig.qp)};
    fake_complete(fake.cq, raw);
    raw.wr_id++;
    raw.status = IBV_WC_WR_FLUSH_ERR;
    fake_complete(fake.cq, raw);
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 2), 2);
    assert_true(rp_qp_explain(rig.qp, &wcs[0], text, sizeof text) > 0);
    assert_non_null(strstr(text, "retries 3) (vendor error 0x81)"));
    assert_true(rp_qp_explain(rig.qp, &wcs[1], text, sizeof text) > 0);
    assert_non_null(strstr(text, "flushed: request 5: the peer did not answer"));
}

/* Adds a random completion to the CQ, and returns what polling must make of it. */
static rp_wc complete_randomly(uint64_t *seed)
{
    const bool fails = random_below(seed, 8) == 0;
    const bool received = random_below(seed, 2) == 0;
    rp_wc wc = {.id = random_next(seed), .vendor_error = 3, .qp_num = rp_qp_num(rig.qp) + 1};
    struct ibv_wc raw;
    memset(&raw, 0xee, sizeof raw);
    raw.wr_id = wc.id;
    raw.vendor_err = wc.vendor_error;
    raw.qp_num = wc.qp_num;
    raw.status = fails ? IBV_WC_REM_INV_RD_REQ_ERR : IBV_WC_SUCCESS;
    const bool written = random_below(seed, 2) == 0;
    raw.opcode = !received ? IBV_WC_RDMA_READ : written ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV;
    raw.imm_data = received ? htonl(0x01020304) : 0;
    fake_complete(fake.cq, raw);
    if (fails) {
        wc.status = RP_WC_GENERAL_ERR;
        return wc;
    }
    wc.opcode = !received ? RP_WC_READ : written ? RP_WC_RECV_WRITE_IMM : RP_WC_RECV;
    wc.imm = received ? 0x01020304 : 0;
    wc.flags = received ? RP_WC_HAS_IMM | RP_WC_HAS_INVALIDATED : 0;
    wc.length = wc.source_qp = 0xeeeeeeee;
    wc.pkey_index = wc.source_lid = 0xeeee;
    wc.service_level = wc.path_bits = 0xee;
    return wc;
}

static void check_random_completions(void)
{
    uint64_t seed = 2;
    for (int round = 0; round < 200; round++) {
        rp_wc wanted[20];
        rp_wc found[21];
        const int count = 1 + round % 20;
        memset(found, 0x55, sizeof found);
        for (int i = 0; i < count; i++)
            wanted[i] = complete_randomly(&seed);
        assert_int_equal(rp_cq_poll(rig.cq, found, count), count);
        assert_memory_equal(found, wanted, (size_t)count * sizeof(rp_wc));
        assert_int_equal(found[count].id, 0x5555555555555555);
    }
}

static void widens_completions_in_place(void **state)
{
    (void)state;
    in_each_mode((rp_qp_attr){0}, check_random_completions);
}

static void counts_for_each_of_many_qps(void **state)
{
    (void)state;
    rp_qp *qps[50];
    rp_wc wcs[COUNT_OF(qps) * 2];
    open_rig();
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = rig.cq};
    for (uint32_t i = 0; i < COUNT_OF(qps); i++) {
        assert_ok(rp_qp_create(rig.pd, &attr, &qps[i]));
        const uint32_t number = rp_qp_num(qps[i]);
        fake_complete(fake.cq,
                      (struct ibv_wc){.opcode = IBV_WC_RECV, .byte_len = i, .qp_num = number});
        fake_complete(fake.cq, (struct ibv_wc){.status = IBV_WC_LOC_LEN_ERR, .qp_num = number});
    }
    for (uint32_t i = 0; i < COUNT_OF(qps); i += 2)
        assert_ok(rp_qp_destroy(qps[i]));
    assert_int_equal(rp_cq_poll(rig.cq, wcs, COUNT_OF(wcs)), COUNT_OF(wcs));
    for (uint32_t i = 1; i < COUNT_OF(qps); i += 2) {
        assert_int_equal(qp_counter(qps[i], "recv.messages"), 1);
        assert_int_equal(qp_counter(qps[i], "recv.bytes"), i);
        assert_int_equal(qp_counter(qps[i], "errors.loc_len_err"), 1);
        assert_ok(rp_qp_destroy(qps[i]));
    }
}

static void *post_and_poll(void *unused)
{
    const rp_send_wr wr = {.sges = &word, .sge_count = 1};
    rp_wc wc;
    for (int i = 0; i < WARM_UP; i++) {
        rp_post_send(rig.qp, &wr, 1, NULL);
        rp_cq_poll(rig.cq, &wc, 1);
    }
    return unused;
}

static void loses_no_count_between_threads(void **state)
{
    (void)state;
    pthread_t threads[4];
    fake.discards_work = true;
    make_ready_qp((rp_qp_attr){0});
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, post_and_poll, NULL), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(qp_counter(rig.qp, "send.requests"), COUNT_OF(threads) * WARM_UP);
}

static void arms_quiets_and_acknowledges(void **state)
{
    (void)state;
    const rp_cq_attr attr = {.size = sizeof attr, .depth = 65535, .vector = 6};
    rp_wc wc;
    assert_ok(rp_device_open("fake0", NULL, &rig.device));
    assert_ok(rp_cq_create(rig.device, &attr, &rig.cq));
    assert_int_equal(fake.cq->vector, 2);
    const int fd = rp_cq_fd(rig.cq);
    assert_ok(rp_cq_arm(rig.cq, RP_ARM_SOLICITED));
    assert_true(fake.cq->solicited_only);
    assert_false(is_readable(fd));
    fake_complete(fake.cq, (struct ibv_wc){.wr_id = 1});
    assert_true(is_readable(fd));
    assert_int_equal(rp_cq_wait(rig.cq, &wc, 1, 0), 1);
    assert_int_equal(rp_cq_wait(rig.cq, &wc, 1, 0), 0);
    assert_false(is_readable(fd));
    assert_true(fake.cq->armed && !fake.cq->solicited_only);
}

static void resizes_without_loss(void **state)
{
    (void)state;
    rp_wc wcs[120];
    open_rig();
    for (uint64_t id = 0; id < 100; id++)
        fake_complete(fake.cq, (struct ibv_wc){.wr_id = id});
    assert_refused(rp_cq_resize(rig.cq, 99), RP_ERR_BUSY, "holds 100");
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 10), 10);
    assert_ok(rp_cq_resize(rig.cq, 90));
    assert_int_equal(rp_cq_depth(rig.cq), fake.cq->verbs.cqe);
    fake_complete(fake.cq, (struct ibv_wc){.wr_id = 100});
    assert_int_equal(rp_cq_wait_many(rig.cq, wcs + 10, 91, 110, PATIENCE_MS), 91);
    for (uint64_t id = 0; id <= 100; id++)
        assert_int_equal(wcs[id].id, id);
}

enum { DRAINED_QPS = 300 };

/* Returns non-null if every call succeeded. */
static void *drain_qps(void *unused)
{
    (void)unused;
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = rig.cq};
    bool fine = true;
    for (uint64_t id = 0; id < DRAINED_QPS && fine; id++) {
        rp_qp *qp = NULL;
        fine = rp_qp_create(rig.pd, &attr, &qp) == RP_OK &&
               rp_post_recv(qp, &(rp_recv_wr){.id = id}, 1, NULL) == RP_OK &&
               rp_qp_drain(qp, PATIENCE_MS) == RP_OK;
        rp_qp_destroy(qp);
    }
    return fine ? &rig : NULL;
}

/* Without the lock, this is a data race that ThreadSanitizer reports. */
static void lets_another_thread_drain_into_a_single_thread_cq(void **state)
{
    (void)state;
    const rp_cq_attr alone = {.size = sizeof alone, .flags = RP_CQ_SINGLE_THREAD, .depth = 100};
    pthread_t thread;
    void *fine = NULL;
    uint64_t next = 0;
    rp_wc wc;
    open_rig();
    assert_ok(rp_cq_destroy(rig.cq));
    assert_ok(rp_cq_create(rig.device, &alone, &rig.cq));
    assert_int_equal(pthread_create(&thread, NULL, drain_qps, NULL), 0);
    while (next < DRAINED_QPS && rp_cq_wait(rig.cq, &wc, 1, PATIENCE_MS) == 1 && wc.id == next)
        next++;
    pthread_join(thread, &fine);
    assert_non_null(fine);
    assert_int_equal(next, DRAINED_QPS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(posts_just_what_core_allows_in_one_call),
        TEST(reports_a_full_queue_whatever_the_providers_sign),
        TEST(stops_receives_at_the_first_bad_one),
        TEST(refuses_posts_after_a_reset_or_a_loss),
        TEST(fills_an_srq_by_the_fast_path),
        TEST(addresses_datagrams),
        TEST(logs_only_while_switched_on),
        TEST(a_failure_explains_itself_and_the_flushes_after_it),
        TEST(widens_completions_in_place),
        TEST(counts_for_each_of_many_qps),
        TEST(loses_no_count_between_threads),
        TEST(arms_quiets_and_acknowledges),
        TEST(resizes_without_loss),
        TEST(lets_another_thread_drain_into_a_single_thread_cq),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
