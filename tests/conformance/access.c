/* Wrong keys, ranges, domains and rights: who sees which error, and that no memory changes. */
#include "conformance.h"

/* Long enough for any path that a device keeps for bulk data. */
#define LENGTH (12 * KIB)

static void expect_memory_intact(const struct pair *pair)
{
    expect_intact(&pair->local);
    expect_intact(&pair->remote);
}

static void fails_locally_at(struct where where, const struct pair *pair, struct work work)
{
    post_send(&pair->requester, work);
    expect_completion_at(where, &pair->requester, QUEUE_SEND, work.wr.id, RP_WC_LOC_PROT_ERR);
    expect_state_at(where, &pair->requester, RP_QP_ERROR);
    expect_idle_at(where, &pair->responder);
    expect_state_at(where, &pair->responder, RP_QP_RTS);
    expect_intact_around_at(where, &pair->local, 0, 0);
    /* An atomic may have run before its result turned out to have nowhere to go. */
    expect_intact_around_at(where, &pair->remote, 0, opcode_is_atomic(pair->opcode) ? 8 : 0);
}
#define fails_locally(...) fails_locally_at(HERE, __VA_ARGS__)

static void fails_remotely_at(struct where where, const struct pair *pair, struct work work,
                              rp_wc_status status)
{
    post_send(&pair->requester, work);
    expect_completion_at(where, &pair->requester, QUEUE_SEND, work.wr.id, status);
    expect_state_at(where, &pair->requester, RP_QP_ERROR);
    expect_state_at(where, &pair->responder, RP_QP_ERROR);
    expect_memory_intact(pair);
}
#define fails_remotely(...) fails_remotely_at(HERE, __VA_ARGS__)

static void bad_lkey(const struct variant *variant)
{
    const size_t lengths[] = {8, LENGTH};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        const struct pair pair = PLAIN_PAIR(variant);
        struct work work = pair_prepare(&pair, 1, 0, lengths[i]);
        work.sges[0].lkey = BAD_KEY(pair.local.lkey);
        fails_locally(&pair, work);
    }
    expect_no_event(side_here());
}

static void bad_lkey_in_later_entry(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.max_send_sge = 2);
    struct work work = pair_prepare(&pair, 1, 0, SMALL);
    work.wr.sge_count = 2;
    work.sges[0].length = SMALL / 2;
    work.sges[1] = (rp_sge){pair.local.addr, SMALL / 2, BAD_KEY(pair.local.lkey)};
    fails_locally(&pair, work);
}

static void local_range_past_end(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = pair_prepare(&pair, 1, 0, SMALL);
    work.sges[0].addr += PAIR_SIZE - work.sges[0].length + 1;
    fails_locally(&pair, work);
}

static void local_range_before_start(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = pair_prepare(&pair, 1, 0, SMALL);
    work.sges[0].addr--;
    fails_locally(&pair, work);
}

static void local_region_of_other_pd(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    pair.local = buffer_create(side_here(), pd_create(side_here()), variant->local, PAIR_SIZE,
                               RP_ACCESS_LOCAL_WRITE);
    fails_locally(&pair, pair_prepare(&pair, 1, 0, SMALL));
}

static void fetch_without_local_write(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    pair.local = buffer_create(side_here(), pair.requester.pd, variant->local, PAIR_SIZE, 0);
    fails_locally(&pair, pair_prepare(&pair, 1, 0, SMALL));
}

static struct work with_bad_rkey(const struct pair *pair)
{
    struct work work = pair_prepare(pair, 1, 0, LENGTH);
    work.wr.rkey = BAD_KEY(pair->remote.rkey);
    return work;
}

static void bad_rkey(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    fails_remotely(&pair, with_bad_rkey(&pair), RP_WC_REM_ACCESS_ERR);
    expect_idle(&pair.responder);
}

static void bad_rkey_flushes_responder(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    post_receive(&pair.responder, 7, buffer_sge(&pair.remote, 0, SMALL));
    post_receive(&pair.responder, 8, buffer_sge(&pair.remote, 0, SMALL));
    fails_remotely(&pair, with_bad_rkey(&pair), RP_WC_REM_ACCESS_ERR);
    expect_received(&pair.responder, 7, RP_WC_FLUSH_ERR);
    expect_received(&pair.responder, 8, RP_WC_FLUSH_ERR);
}

static void expect_responder_event(const struct pair *pair, rp_event_type type)
{
    const rp_event event = expect_event(pair->responder.side, type);
    if (event.type == type)
        expect(event.qp == pair->responder.qp && event.fatal);
    expect_no_event(pair->responder.side);
    expect_no_event(pair->requester.side);
}

static void bad_rkey_event(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    fails_remotely(&pair, with_bad_rkey(&pair), RP_WC_REM_ACCESS_ERR);
    expect_responder_event(&pair, RP_EVENT_QP_ACCESS_ERR);
}

static void bad_rkey_with_immediate(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = with_bad_rkey(&pair);
    work.sges[0].length = SMALL;
    fails_remotely(&pair, work, RP_WC_REM_ACCESS_ERR);
    expect_received(&pair.responder, 1, RP_WC_LOC_ACCESS_ERR);
    expect_no_event(pair.responder.side);
}

static void both_keys_bad(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = with_bad_rkey(&pair);
    work.sges[0].lkey = BAD_KEY(pair.local.lkey);
    if (opcode_fetches(variant->opcode))
        fails_remotely(&pair, work, RP_WC_REM_ACCESS_ERR);
    else
        fails_locally(&pair, work);
}

/* A success comes first, in case the device remembers the region. */
static void fails_at_address(const struct variant *variant, bool relative, uint64_t address)
{
    struct pair pair = PLAIN_PAIR(variant);
    expect_works(&pair, 0, SMALL);
    buffer_refill(&pair.local);
    buffer_refill(&pair.remote);
    struct work work = pair_work(&pair, 1, 0, LENGTH);
    work.wr.remote_addr = address + (relative ? pair.remote.addr : 0);
    fails_remotely(&pair, work, RP_WC_REM_ACCESS_ERR);
}

static void remote_range_past_end(const struct variant *variant)
{
    fails_at_address(variant, true,
                     opcode_is_atomic(variant->opcode) ? PAIR_SIZE : PAIR_SIZE - LENGTH + 1);
}

static void remote_range_before_start(const struct variant *variant)
{
    fails_at_address(variant, true, opcode_is_atomic(variant->opcode) ? -8ULL : -1ULL);
}

static void remote_range_wraps(const struct variant *variant)
{
    fails_at_address(variant, false, -8ULL);
}

/* The rest of the last page is mapped, but not part of the region. */
static void remote_range_in_last_page(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .size = 100);
    struct work work = pair_work(&pair, 1, 0, 8);
    work.wr.remote_addr += 96;
    fails_remotely(&pair, work, RP_WC_REM_ACCESS_ERR);
}

static void remote_region_of_other_pd(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    pair.remote =
        buffer_create(side_peer(), pd_create(side_peer()), variant->remote, PAIR_SIZE, ACCESS_ALL);
    fails_remotely(&pair, pair_work(&pair, 1, 0, SMALL), RP_WC_REM_ACCESS_ERR);
}

static void rkey_used_through_another_qp(const struct variant *variant)
{
    const struct pair rightful = PLAIN_PAIR(variant);
    struct pair pair = PLAIN_PAIR(variant);
    expect_works(&rightful, 0, SMALL);
    pair.remote = rightful.remote;
    buffer_refill(&pair.remote);
    fails_remotely(&pair, pair_work(&pair, 1, 0, SMALL), RP_WC_REM_ACCESS_ERR);
    expect_state(&rightful.responder, RP_QP_RTS);
}

static void region_lacks_right(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    pair.remote = buffer_create(side_peer(), pair.responder.pd, variant->remote, PAIR_SIZE,
                                ACCESS_ALL & ~opcode_right(variant->opcode));
    fails_remotely(&pair, pair_work(&pair, 1, 0, SMALL), RP_WC_REM_ACCESS_ERR);
}

static void region_has_no_remote_rights(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    pair.remote = buffer_create(side_peer(), pair.responder.pd, variant->remote, PAIR_SIZE,
                                RP_ACCESS_LOCAL_WRITE);
    struct work work = pair_work(&pair, 1, 0, SMALL);
    work.wr.rkey = pair.remote.lkey;
    fails_remotely(&pair, work, RP_WC_REM_ACCESS_ERR);
}

static void qp_denies_right(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .responder.tuning.deny_access = opcode_right(variant->opcode));
    fails_remotely(&pair, pair_work(&pair, 1, 0, SMALL), RP_WC_REM_INV_REQ_ERR);
}

static void qp_withdraws_right_event(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    const rp_qp_tuning others = {.deny_access = ACCESS_REMOTE & ~opcode_right(variant->opcode)};
    expect_ok(end_modify(&pair.responder, RP_QP_RTS, NULL, &others));
    expect_works(&pair, 0, SMALL);
    buffer_refill(&pair.local);
    buffer_refill(&pair.remote);
    const rp_qp_tuning all = {.deny_access = ACCESS_REMOTE};
    expect_ok(end_modify(&pair.responder, RP_QP_RTS, NULL, &all));
    fails_remotely(&pair, pair_work(&pair, 1, 0, SMALL), RP_WC_REM_INV_REQ_ERR);
    expect_responder_event(&pair, RP_EVENT_QP_REQ_ERR);
}

static void receive_fails(const struct pair *pair, rp_sge sge, size_t length)
{
    post_receive(&pair->responder, 1, sge);
    expect_idle(&pair->responder);
    fails_remotely(pair, pair_work(pair, 1, 0, length), RP_WC_REM_OP_ERR);
    expect_received(&pair->responder, 1, RP_WC_LOC_PROT_ERR);
    expect_no_event(pair->responder.side);
}

static void receive_bad_lkey(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    receive_fails(&pair, (rp_sge){pair.remote.addr, LENGTH, BAD_KEY(pair.remote.lkey)}, LENGTH);
}

static void receive_bad_address(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    receive_fails(&pair, buffer_sge(&pair.remote, PAIR_SIZE - SMALL + 1, SMALL), SMALL);
}

static void receive_exceeds_region(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    post_receive(&pair.responder, 1, buffer_sge(&pair.remote, 0, PAIR_SIZE + 1));
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_REM_OP_ERR);
    expect_received(&pair.responder, 1, RP_WC_LOC_PROT_ERR);
}

static void receive_without_local_write(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    pair.remote = buffer_create(side_peer(), pair.responder.pd, variant->remote, PAIR_SIZE, 0);
    receive_fails(&pair, buffer_sge(&pair.remote, 0, SMALL), SMALL);
}

static void receive_region_of_other_pd(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    pair.remote = buffer_create(side_peer(), pd_create(side_peer()), variant->remote, PAIR_SIZE,
                                RP_ACCESS_LOCAL_WRITE);
    receive_fails(&pair, buffer_sge(&pair.remote, 0, SMALL), SMALL);
}

static void receive_region_deregistered(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    const struct work work = pair_prepare(&pair, 1, 0, SMALL);
    buffer_deregister(&pair.remote);
    expect_idle(&pair.responder);
    post_send(&pair.requester, work);
    expect_sent(&pair.requester, 1, RP_WC_REM_OP_ERR);
    expect_received(&pair.responder, 1, RP_WC_LOC_PROT_ERR);
    if (variant->remote == MEMORY_HEAP)
        expect_intact(&pair.remote);
}

static void receive_too_small(const struct variant *variant)
{
    const size_t rooms[] = {7, LENGTH};
    for (size_t i = 0; i < COUNT_OF(rooms); i++) {
        const struct pair pair = PLAIN_PAIR(variant);
        post_receive(&pair.responder, 1, buffer_sge(&pair.remote, 0, rooms[i]));
        post_receive(&pair.responder, 2, buffer_sge(&pair.remote, 0, PAIR_SIZE));
        post_send(&pair.requester, pair_work(&pair, 1, 0, rooms[i] + 1));
        expect_sent(&pair.requester, 1, RP_WC_REM_INV_REQ_ERR);
        expect_received(&pair.responder, 1, RP_WC_LOC_LEN_ERR);
        expect_received(&pair.responder, 2, RP_WC_FLUSH_ERR);
        expect_state(&pair.requester, RP_QP_ERROR);
        expect_state(&pair.responder, RP_QP_ERROR);
        expect_intact_around(&pair.remote, 0, rooms[i]);
    }
    expect_no_event(side_peer());
}

const struct conformance_case access_cases[] = {
    CASE(bad_lkey, ON_EACH_PATH, IN_BOTH),
    CASE(bad_lkey_in_later_entry, ON_SEND | ON_WRITE),
    CASE(local_range_past_end, ON_EACH_PATH, IN_BOTH),
    CASE(local_range_before_start, ON_TRANSFERS, IN_BOTH),
    CASE(local_region_of_other_pd, ON_EACH_PATH, IN_BOTH),
    CASE(fetch_without_local_write, ON_READ | ON_ATOMICS, IN_BOTH),
    CASE(bad_rkey, ON_ONE_SIDED | ON_COMPARE_SWAP, IN_BOTH),
    CASE(bad_rkey_flushes_responder, ON_ONE_SIDED),
    CASE(bad_rkey_event, ON_ONE_SIDED),
    CASE(bad_rkey_with_immediate, ON_WRITE_IMM, IN_BOTH),
    CASE(both_keys_bad, ON_ONE_SIDED, IN_BOTH),
    CASE(remote_range_past_end, ON_ONE_SIDED, IN_BOTH),
    CASE(remote_range_before_start, ON_ONE_SIDED, IN_BOTH),
    CASE(remote_range_wraps, ON_ONE_SIDED, IN_BOTH),
    CASE(remote_range_in_last_page, ON_ONE_SIDED, IN_BOTH),
    CASE(remote_region_of_other_pd, ON_ONE_SIDED, IN_BOTH),
    CASE(rkey_used_through_another_qp, ON_ONE_SIDED, IN_BOTH),
    CASE(region_lacks_right, ON_ONE_SIDED, IN_BOTH),
    CASE(region_has_no_remote_rights, ON_ONE_SIDED, IN_BOTH),
    CASE(qp_denies_right, ON_ONE_SIDED, IN_BOTH),
    CASE(qp_withdraws_right_event, ON_ONE_SIDED),
    CASE(receive_bad_lkey, 0, IN_BOTH),
    CASE(receive_bad_address, 0, IN_BOTH),
    CASE(receive_exceeds_region, 0, IN_BOTH),
    CASE(receive_without_local_write, 0, IN_BOTH),
    CASE(receive_region_of_other_pd, 0, IN_BOTH),
    CASE(receive_region_deregistered, 0, IN_BOTH),
    CASE(receive_too_small, 0, IN_BOTH),
    {0},
};
