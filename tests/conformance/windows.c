/* Memory windows, and their invalidation from either side. The responder is in this process, and
 * its region grants no remote right of its own. */
#include "conformance.h"

#define START KIB
#define LENGTH (8 * KIB)
#define BIND_ID 7

struct view {
    struct pair pair; /* `remote.rkey` is the window's */
    rp_mw *mw;
};

static struct view unbound(const struct variant *variant, rp_mw_type type)
{
    struct view view = {PAIR(variant, .responder_here = true), NULL};
    view.pair.remote = buffer_create(side_here(), view.pair.responder.pd, variant->remote,
                                     PAIR_SIZE, RP_ACCESS_LOCAL_WRITE | RP_ACCESS_BIND);
    expect_ok(rp_mw_create(view.pair.responder.pd, type, &view.mw));
    keep(KEPT_MW, view.mw);
    return view;
}

static rp_bind_wr bind_of(const struct view *view)
{
    return (rp_bind_wr){.id = BIND_ID,
                        .mw = view->mw,
                        .mr = view->pair.remote.mr,
                        .addr = view->pair.remote.addr + START,
                        .length = LENGTH,
                        .access = opcode_right(view->pair.opcode),
                        .flags = RP_SEND_SIGNALED,
                        .tag = (rp_mw_rkey(view->mw) + 1) & RP_MW_KEY_TAG};
}

static void bind_window(struct view *view, rp_bind_wr wr)
{
    const uint32_t before = rp_mw_rkey(view->mw);
    expect_ok(rp_post_bind(view->pair.responder.qp, &wr));
    expect_equal(expect_sent(&view->pair.responder, BIND_ID, RP_WC_SUCCESS).opcode, RP_WC_BIND);
    view->pair.remote.rkey = rp_mw_rkey(view->mw);
    expect_equal(view->pair.remote.rkey, (before & ~RP_MW_KEY_TAG) | wr.tag);
}

static struct view bound(const struct variant *variant, rp_mw_type type)
{
    struct view view = unbound(variant, type);
    bind_window(&view, bind_of(&view));
    return view;
}

static void expect_refused(const struct pair *pair, size_t offset)
{
    post_send(&pair->requester, pair_work(pair, 1, offset, SMALL));
    expect_sent(&pair->requester, 1, RP_WC_REM_ACCESS_ERR);
}

static struct work invalidation(const struct view *view, rp_opcode opcode)
{
    struct work work = work_create(2, opcode, buffer_sge(&view->pair.local, 0, SMALL));
    work.wr.sge_count = opcode == RP_OP_SEND_INVALIDATE;
    work.wr.rkey = view->pair.remote.rkey;
    return work;
}

static void grants_its_range_and_no_more(const struct variant *variant)
{
    for (rp_mw_type type = RP_MW_TYPE_1; type <= RP_MW_TYPE_2; type++) {
        const struct view view = bound(variant, type);
        expect_works(&view.pair, START, LENGTH);
        expect_refused(&view.pair, type == RP_MW_TYPE_1 ? START - SMALL : START + LENGTH);
    }
}

static void grants_its_rights_and_no_more(const struct variant *variant)
{
    struct view view = unbound(variant, RP_MW_TYPE_2);
    rp_bind_wr wr = bind_of(&view);
    wr.access = (RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_WRITE) & ~wr.access;
    bind_window(&view, wr);
    expect_refused(&view.pair, START);
    expect_intact(&view.pair.remote);
}

static void a_new_bind_voids_the_last_key(const struct variant *variant)
{
    struct view view = bound(variant, RP_MW_TYPE_1);
    const struct pair before = view.pair;
    bind_window(&view, bind_of(&view));
    expect_works(&view.pair, START, SMALL);
    expect_refused(&before, START);
}

static void an_empty_bind_unbinds(const struct variant *variant)
{
    struct view view = bound(variant, RP_MW_TYPE_1);
    rp_bind_wr wr = bind_of(&view);
    wr.length = 0;
    bind_window(&view, wr);
    expect_refused(&view.pair, START);
}

static void only_type_1_serves_other_qps(const struct variant *variant)
{
    for (rp_mw_type type = RP_MW_TYPE_1; type <= RP_MW_TYPE_2; type++) {
        struct pair other = bound(variant, type).pair;
        other.requester = end_create(other.requester.side, other.requester.pd, (rp_qp_attr){0});
        other.responder = end_create(side_here(), other.responder.pd, (rp_qp_attr){0});
        ends_connect(&other.requester, &other.responder);
        if (type == RP_MW_TYPE_1)
            expect_works(&other, START, SMALL);
        else
            expect_refused(&other, START);
    }
}

static void local_invalidation(const struct variant *variant)
{
    struct view view = bound(variant, RP_MW_TYPE_2);
    for (int round = 0; round < 2; round++) {
        if (round != 0)
            bind_window(&view, bind_of(&view));
        expect_works(&view.pair, START, SMALL);
        post_send(&view.pair.responder, invalidation(&view, RP_OP_INVALIDATE));
        expect_equal(expect_sent(&view.pair.responder, 2, RP_WC_SUCCESS).opcode, RP_WC_INVALIDATE);
    }
    expect_refused(&view.pair, START);
}

static void remote_invalidation(const struct variant *variant)
{
    const struct view view = bound(variant, RP_MW_TYPE_2);
    const struct pair *pair = &view.pair;
    expect_works(pair, START, SMALL);
    post_receive(&pair->responder, 2, buffer_sge(&pair->remote, 0, SMALL));
    post_send(&pair->requester, invalidation(&view, RP_OP_SEND_INVALIDATE));
    expect_equal(expect_sent(&pair->requester, 2, RP_WC_SUCCESS).opcode, RP_WC_SEND);
    const rp_wc wc = expect_received(&pair->responder, 2, RP_WC_SUCCESS);
    expect_equal(wc.opcode, RP_WC_RECV);
    if (compare_result(HERE, "key",
                       (wc.flags & RP_WC_HAS_INVALIDATED) != 0 ? "reported" : "unreported",
                       "reported"))
        expect_equal(wc.imm, pair->remote.rkey);
    expect_copied(&pair->remote, 0, &pair->local, 0, SMALL);
    expect_refused(pair, START);
}

static void a_peer_cannot_invalidate_type_1(const struct variant *variant)
{
    const struct view view = bound(variant, RP_MW_TYPE_1);
    post_receive(&view.pair.responder, 2, buffer_sge(&view.pair.remote, 0, SMALL));
    post_send(&view.pair.requester, invalidation(&view, RP_OP_SEND_INVALIDATE));
    expect_sent(&view.pair.requester, 2, RP_WC_REM_INV_REQ_ERR);
}

static void destroying_it_voids_its_key(const struct variant *variant)
{
    const struct view view = bound(variant, RP_MW_TYPE_2);
    expect_ok(side_release(side_here(), view.mw));
    const struct buffer next =
        buffer_create(side_here(), view.pair.responder.pd, variant->remote, PAIR_SIZE, ACCESS_ALL);
    expect(next.rkey != view.pair.remote.rkey);
    expect_refused(&view.pair, START);
}

static void a_wrong_bind_fails(const struct variant *variant)
{
    enum { PAST_THE_END, REGION_FORBIDS_IT, STILL_BOUND, WAYS };
    for (int way = 0; way < WAYS; way++) {
        const struct view view = (way == STILL_BOUND ? bound : unbound)(variant, RP_MW_TYPE_2);
        rp_bind_wr wr = bind_of(&view);
        if (way == PAST_THE_END)
            wr.length = PAIR_SIZE;
        if (way == REGION_FORBIDS_IT) {
            const struct buffer plain = buffer_create(side_here(), view.pair.responder.pd,
                                                      variant->remote, PAIR_SIZE, ACCESS_ALL);
            wr.mr = plain.mr;
            wr.addr = plain.addr;
        }
        expect_ok(rp_post_bind(view.pair.responder.qp, &wr));
        expect_sent(&view.pair.responder, BIND_ID, RP_WC_BIND_ERR);
        expect_state(&view.pair.responder, RP_QP_ERROR);
    }
}

static void malformed_requests_are_refused(const struct variant *variant)
{
    const struct view view = unbound(variant, RP_MW_TYPE_2);
    const struct end *end = &view.pair.responder;
    rp_mw *mw;
    expect_status(rp_mw_create(end->pd, (rp_mw_type)3, &mw), RP_ERR_INVALID);
    rp_bind_wr wr = bind_of(&view);
    expect_status(rp_post_bind(end_create(side_here(), end->pd, (rp_qp_attr){0}).qp, &wr),
                  RP_ERR_STATE);
    expect_status(rp_post_bind(end_create(side_here(), NULL, (rp_qp_attr){0}).qp, &wr),
                  RP_ERR_INVALID);
    wr.mr = NULL;
    expect_status(rp_post_bind(end->qp, &wr), RP_ERR_INVALID);
    for (rp_opcode opcode = RP_OP_INVALIDATE; opcode <= RP_OP_BIND; opcode++) {
        const struct work work =
            work_create(1, opcode, buffer_sge(&view.pair.remote, 0, sizeof(uint64_t)));
        expect_status(end_post_sends(end, &work, 1, NULL), RP_ERR_INVALID);
    }
}

#define WINDOW_CASE(function, on) CASE(function, .opcodes = (on), .needs = RP_CAP_WINDOWS)

const struct conformance_case window_cases[] = {
    CASE(grants_its_range_and_no_more, .opcodes = ON_ONE_SIDED, .memory = IN_BOTH,
         .needs = RP_CAP_WINDOWS),
    WINDOW_CASE(grants_its_rights_and_no_more, ON_ONE_SIDED),
    WINDOW_CASE(a_new_bind_voids_the_last_key, ON_WRITE),
    WINDOW_CASE(an_empty_bind_unbinds, ON_WRITE),
    WINDOW_CASE(only_type_1_serves_other_qps, ON_WRITE),
    WINDOW_CASE(local_invalidation, ON_WRITE),
    WINDOW_CASE(remote_invalidation, ON_WRITE),
    WINDOW_CASE(a_peer_cannot_invalidate_type_1, ON_WRITE),
    WINDOW_CASE(destroying_it_voids_its_key, ON_WRITE),
    WINDOW_CASE(a_wrong_bind_fails, ON_WRITE),
    WINDOW_CASE(malformed_requests_are_refused, ON_WRITE),
    {0},
};
