/* QP states: the transitions, what each state takes, and peers that are not ready. */
#include "conformance.h"

static void initial_states(const struct variant *variant)
{
    (void)variant;
    const struct end usual = end_create(side_here(), NULL, (rp_qp_attr){0});
    const struct end reset =
        end_create(side_here(), NULL, (rp_qp_attr){.flags = RP_QP_START_RESET});
    expect_equal(usual.info.state, RP_QP_INIT);
    expect_equal(reset.info.state, RP_QP_RESET);
    expect_equal(usual.info.local.qp_num, rp_qp_num(usual.qp));
    expect(rp_qp_num(usual.qp) != rp_qp_num(reset.qp) && rp_qp_num(usual.qp) < RP_MULTICAST_QP);
    expect(usual.info.send_depth >= 128 && usual.info.recv_depth >= 128);
    expect_equal(usual.info.peer.qp_num, 0);
}

static void impossible_sizes(const struct variant *variant)
{
    (void)variant;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    const rp_device_info *limits = &side_here()->info;
    rp_qp_attr attrs[] = {{.send_depth = limits->max_qp_depth + 1},
                          {.recv_depth = limits->max_qp_depth + 1},
                          {.max_send_sge = limits->max_sge + 1},
                          {.max_recv_sge = limits->max_sge + 1}};
    for (size_t i = 0; i < COUNT_OF(attrs); i++) {
        rp_qp *qp;
        attrs[i].size = sizeof attrs[i];
        attrs[i].send_cq = end.send_cq;
        expect_status(rp_qp_create(end.pd, &attrs[i], &qp), RP_ERR_LIMIT);
    }
}

static void inline_size_is_a_hint(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.max_inline = MIB);
    expect(pair.requester.info.max_inline < MIB);
    expect_works(&pair, 0, SMALL);
}

static void raw_transitions(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.flags = RP_QP_START_RESET,
                                  .responder.flags = RP_QP_START_RESET, .unconnected = true);
    const struct end *ends[] = {&pair.requester, &pair.responder};
    const rp_qp_state path[] = {RP_QP_INIT, RP_QP_INIT, RP_QP_RTR, RP_QP_RTS, RP_QP_RTS};
    for (size_t step = 0; step < COUNT_OF(path); step++) {
        for (size_t i = 0; i < 2; i++) {
            const struct end *peer = path[step] == RP_QP_RTR ? ends[1 - i] : NULL;
            expect_ok(end_modify(ends[i], path[step], peer, NULL));
            expect_equal(end_query(ends[i]).state, path[step]);
        }
    }
    const rp_endpoint peer = end_query(&pair.requester).peer;
    expect_equal(peer.qp_num, pair.responder.info.local.qp_num);
    expect(memcmp(&peer.gid, &pair.responder.info.local.gid, sizeof peer.gid) == 0);
    expect_works(&pair, 0, SMALL);
}

static void expect_illegal(const struct end *end, rp_qp_state state, const struct end *peer,
                           rp_status status)
{
    const rp_qp_state before = end_query(end).state;
    suite_step("%s to %s", rp_qp_state_name(before), rp_qp_state_name(state));
    expect_status(end_modify(end, state, peer, NULL), status);
    expect_equal(end_query(end).state, before);
}

static void illegal_transitions(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .requester.flags = RP_QP_START_RESET, .unconnected = true);
    const struct end *end = &pair.requester;
    expect_illegal(end, RP_QP_RTR, &pair.responder, RP_ERR_STATE);
    expect_illegal(end, RP_QP_RTS, NULL, RP_ERR_STATE);
    expect_ok(end_modify(end, RP_QP_INIT, NULL, NULL));
    expect_illegal(end, RP_QP_RTS, NULL, RP_ERR_STATE);
    expect_illegal(end, RP_QP_RTR, NULL, RP_ERR_INVALID);
    ends_connect(end, &pair.responder);
    expect_illegal(end, RP_QP_INIT, NULL, RP_ERR_STATE);
    expect_illegal(end, RP_QP_RTR, &pair.responder, RP_ERR_STATE);
    expect_works(&pair, 0, SMALL);
    expect_ok(end_modify(end, RP_QP_ERROR, NULL, NULL));
    expect_illegal(end, RP_QP_INIT, NULL, RP_ERR_STATE);
    expect_illegal(end, RP_QP_RTS, NULL, RP_ERR_STATE);
}

static void tuning_is_rounded_up(const struct variant *variant)
{
    const rp_qp_tuning asked = {.ack_timeout_us = 300000,
                                .retries = 3,
                                .rnr_delay_us = 5000,
                                .rnr_retries = RP_RETRY_FOREVER,
                                .reads_in_flight = 2,
                                .deny_access = RP_ACCESS_REMOTE_READ};
    const struct pair pair = PAIR(variant, .requester.tuning = asked);
    const rp_qp_tuning got = end_query(&pair.requester).tuning;
    expect(got.ack_timeout_us >= 300000 && got.ack_timeout_us <= 600000);
    expect(got.rnr_delay_us >= 5000 && got.rnr_delay_us <= 10000);
    expect_equal(got.retries, 3);
    expect_equal(got.rnr_retries, RP_RETRY_FOREVER);
    expect_equal(got.reads_in_flight, 2);
    expect_equal(got.deny_access, RP_ACCESS_REMOTE_READ);
}

static void posts_before_rts(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .requester.flags = RP_QP_START_RESET, .unconnected = true);
    const struct end *end = &pair.requester;
    const struct work work = pair_work(&pair, 1, 0, SMALL);
    expect_status(end_post_sends(end, &work, 1, NULL), RP_ERR_STATE);
    expect_status(end_post_receive(end, 1, work.sges, 1), RP_ERR_STATE);
    expect_ok(end_modify(end, RP_QP_INIT, NULL, NULL));
    expect_status(end_post_sends(end, &work, 1, NULL), RP_ERR_STATE);
    post_receive(end, 2, work.sges[0]);
    expect_ok(end_modify(end, RP_QP_RTR, &pair.responder, NULL));
    expect_status(end_post_sends(end, &work, 1, NULL), RP_ERR_STATE);
    post_receive(end, 3, work.sges[0]);
    expect_ok(end_modify(end, RP_QP_RTS, NULL, NULL));
    end_aim(&pair.responder, end);
    expect_idle(end);
    for (uint64_t id = 2; id <= 3; id++) {
        post_send(&pair.responder, work_create(id, RP_OP_SEND, buffer_sge(&pair.remote, 0, 1)));
        expect_received(end, id, RP_WC_SUCCESS);
    }
}

static void error_flushes_pending_work(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning.rnr_retries = RP_RETRY_FOREVER);
    for (uint64_t id = 0; id < 3; id++) {
        post_receive(&pair.requester, id, buffer_sge(&pair.local, 0, SMALL));
        post_send(&pair.requester, pair_work(&pair, id, 0, SMALL));
    }
    expect_ok(end_modify(&pair.requester, RP_QP_ERROR, NULL, NULL));
    for (uint64_t id = 0; id < 3; id++) {
        expect_sent(&pair.requester, id, RP_WC_FLUSH_ERR);
        expect_received(&pair.requester, id, RP_WC_FLUSH_ERR);
    }
    expect_state(&pair.responder, RP_QP_RTS);
    expect_no_event(side_here());
}

static void send_posted_in_error(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    expect_ok(end_modify(&pair.requester, RP_QP_ERROR, NULL, NULL));
    post_send(&pair.requester, pair_prepare(&pair, 1, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_FLUSH_ERR);
    expect_idle(&pair.responder);
    expect_intact(&pair.remote);
    expect_intact(&pair.local);
}

static void receive_posted_in_error(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    expect_ok(end_modify(&pair.requester, RP_QP_ERROR, NULL, NULL));
    post_receive(&pair.requester, 1, buffer_sge(&pair.local, 0, SMALL));
    expect_received(&pair.requester, 1, RP_WC_FLUSH_ERR);
}

static void responder_in_rtr(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    expect_ok(end_modify(&pair.responder, RP_QP_RTR, &pair.requester, NULL));
    end_aim(&pair.requester, &pair.responder);
    expect_works(&pair, 0, SMALL);
    expect_works(&pair, SMALL, SMALL);
    const rp_event event = expect_event(side_peer(), RP_EVENT_COMM_EST);
    expect(event.type != RP_EVENT_COMM_EST || (event.qp == pair.responder.qp && !event.fatal));
    expect_no_event(side_peer());
    expect_state(&pair.responder, RP_QP_RTR);
}

static void expect_no_answer(const struct pair *pair, rp_qp_state responder_state)
{
    post_send(&pair->requester, pair_work(pair, 1, 0, SMALL));
    expect_sent(&pair->requester, 1, RP_WC_RETRY_EXC_ERR);
    expect_state(&pair->requester, RP_QP_ERROR);
    expect_state(&pair->responder, responder_state);
    expect_intact(&pair->remote);
    expect_intact(&pair->local);
}

static void responder_in_init(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning = IMPATIENT, .unconnected = true);
    pair_prepare(&pair, 1, 0, SMALL);
    end_aim(&pair.requester, &pair.responder);
    expect_no_answer(&pair, RP_QP_INIT);
    expect_idle(&pair.responder);
}

static void responder_leaves_rts(const struct variant *variant, rp_qp_state state)
{
    const struct pair pair = PAIR(variant, .requester.tuning = IMPATIENT);
    expect_ok(end_modify(&pair.responder, state, NULL, NULL));
    expect_no_answer(&pair, state);
}

static void responder_in_reset(const struct variant *variant)
{
    responder_leaves_rts(variant, RP_QP_RESET);
}

static void responder_in_error(const struct variant *variant)
{
    responder_leaves_rts(variant, RP_QP_ERROR);
}

static void responder_ready_within_retries(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .unconnected = true,
             .requester.tuning.ack_timeout_us = (uint32_t)scaled_ms(130) * 1000);
    const struct work work = pair_prepare(&pair, 1, 0, SMALL);
    end_aim(&pair.requester, &pair.responder);
    post_send(&pair.requester, work);
    expect_idle(&pair.requester);
    end_aim(&pair.responder, &pair.requester);
    expect_done(&pair, 1, 0, SMALL);
}

static void runs_out_of_patience(const struct variant *variant, int32_t retries)
{
    const struct pair pair = PAIR(variant, .requester.tuning.rnr_retries = retries,
                                  .responder.tuning.rnr_delay_us = 2000);
    const int64_t start = now_ms();
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_RNR_RETRY_EXC_ERR);
    expect(now_ms() - start >= retries);
    expect_state(&pair.requester, RP_QP_ERROR);
    expect_state(&pair.responder, RP_QP_RTS);
    /* The failed message must not turn up later. */
    pair_prepare(&pair, 1, 0, SMALL);
    expect_idle(&pair.responder);
    if (variant->opcode == RP_OP_SEND)
        expect_intact(&pair.remote);
}

static void no_receive(const struct variant *variant)
{
    runs_out_of_patience(variant, 3);
}

static void no_receive_no_retries(const struct variant *variant)
{
    runs_out_of_patience(variant, RP_RETRY_NONE);
}

static void no_receive_waits_forever(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning.rnr_retries = RP_RETRY_FOREVER,
                                  .responder.tuning.rnr_delay_us = 1000);
    rp_wc wc;
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    expect_equal(rp_cq_wait(pair.requester.send_cq, &wc, 1, 10 * QUIET_MS), 0);
    pair_prepare(&pair, 1, 0, SMALL);
    expect_done(&pair, 1, 0, SMALL);
}

static void receive_within_retries(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder.tuning.rnr_delay_us = 240000);
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    expect_idle(&pair.requester);
    pair_prepare(&pair, 1, 0, SMALL);
    expect_done(&pair, 1, 0, SMALL);
}

static void reuse_after_error(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    for (int round = 0; round < 3; round++) {
        struct work work = work_create(1, RP_OP_WRITE, buffer_sge(&pair.local, 0, SMALL));
        work.wr.rkey = BAD_KEY(pair.remote.rkey);
        post_send(&pair.requester, work);
        expect_sent(&pair.requester, 1, RP_WC_REM_ACCESS_ERR);
        pair_reconnect(&pair);
        pair_refill(&pair);
        expect_works(&pair, 0, PAIR_SIZE);
    }
}

/* Nothing marks the first connection as used, so only its end tells it from the second. */
static void reuse_without_traffic(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    for (int round = 0; round < 8; round++) {
        pair_reconnect(&pair);
        sleep_us(QUIET_MS * 1000);
        pair_reconnect(&pair);
        expect_works(&pair, 0, SMALL);
    }
}

static void reset_drops_pending_work(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning.rnr_retries = RP_RETRY_FOREVER);
    post_receive(&pair.requester, 1, buffer_sge(&pair.local, 0, SMALL));
    post_send(&pair.requester, pair_work(&pair, 2, 0, SMALL));
    expect_idle(&pair.requester);
    pair_reconnect(&pair);
    expect_idle(&pair.requester);
    expect_works(&pair, KIB, SMALL);
    post_receive(&pair.requester, 3, buffer_sge(&pair.local, 0, SMALL));
    post_send(&pair.responder, work_create(4, RP_OP_SEND, buffer_sge(&pair.remote, 0, SMALL)));
    expect_received(&pair.requester, 3, RP_WC_SUCCESS);
    expect_intact_around(&pair.remote, KIB, SMALL);
}

static void reuse_with_another_peer(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    expect_works(&pair, 0, SMALL);
    const struct pair other = PAIR(variant, .peer = side_here(), .unconnected = true);
    pair.responder = other.responder;
    pair.remote = other.remote;
    pair_reconnect(&pair);
    expect_works(&pair, 0, SMALL);
}

const struct conformance_case state_cases[] = {
    PLAIN_CASE(initial_states),
    PLAIN_CASE(impossible_sizes),
    PLAIN_CASE(inline_size_is_a_hint),
    PLAIN_CASE(raw_transitions),
    PLAIN_CASE(illegal_transitions),
    PLAIN_CASE(tuning_is_rounded_up),
    PLAIN_CASE(posts_before_rts),
    CASE(error_flushes_pending_work, 0, IN_BOTH),
    CASE(send_posted_in_error, ON_EACH_PATH),
    PLAIN_CASE(receive_posted_in_error),
    CASE(responder_in_rtr, ON_TRANSFERS),
    CASE(responder_in_init, ON_EACH_PATH),
    CASE(responder_in_reset, ON_EACH_PATH),
    CASE(responder_in_error, ON_EACH_PATH, IN_BOTH),
    CASE(responder_ready_within_retries, ON_SEND | ON_WRITE),
    CASE(no_receive, ON_SEND | ON_WRITE_IMM, IN_BOTH),
    PLAIN_CASE(no_receive_no_retries),
    CASE(no_receive_waits_forever, ON_SEND | ON_WRITE_IMM),
    PLAIN_CASE(receive_within_retries),
    CASE(reuse_after_error, ON_TRANSFERS, IN_BOTH, RP_CAP_QP_RESET),
    CASE(reuse_without_traffic, ON_SEND | ON_READ),
    CASE(reset_drops_pending_work, 0, IN_BOTH),
    CASE(reuse_with_another_peer, ON_TRANSFERS),
    {0},
};
