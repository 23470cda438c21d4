/* Descriptors, arming and groups: no wake-up is lost, and none comes unasked. */
#include <fcntl.h>

#include "conformance.h"

/* A pair whose receives complete in this process, with the descriptor of their CQ. */
struct watched {
    struct pair pair;
    rp_cq *cq;
    int fd;
};

static struct watched watch_receives(const struct variant *variant)
{
    struct watched watched = {.pair = PAIR(variant, .responder_here = true)};
    watched.cq = watched.pair.responder.recv_cq;
    watched.fd = expect_ok(rp_cq_fd(watched.cq));
    return watched;
}

static void deliver(const struct pair *pair, uint32_t flags)
{
    struct work work = pair_prepare(pair, 1, 0, SMALL);
    work.wr.flags |= flags;
    post_send(&pair->requester, work);
    expect_sent(&pair->requester, 1, RP_WC_SUCCESS);
}

/* With rp_cq_poll(), which does not arm. */
static void poll_one(rp_cq *cq)
{
    rp_wc wc;
    for (const int64_t deadline = now_ms() + PATIENCE_MS; expect_ok(rp_cq_poll(cq, &wc, 1)) == 0;
         sleep_us(100))
        expect(now_ms() < deadline);
}

static const char *descriptor_state(int fd, int timeout_ms)
{
    return is_readable(fd, timeout_ms) ? "readable" : "quiet";
}
#define expect_fires(fd)               \
    compare_result(HERE, "descriptor", \
                   descriptor_state(fd, patience_unless("descriptor", "quiet")), "readable")
#define expect_quiet(fd) compare_result(HERE, "descriptor", descriptor_state(fd, QUIET_MS), "quiet")

static void unarmed_is_quiet(const struct variant *variant)
{
    const struct watched watched = watch_receives(variant);
    expect_equal(rp_cq_fd(watched.cq), watched.fd);
    expect_equal(fcntl(watched.fd, F_GETFD), FD_CLOEXEC);
    deliver(&watched.pair, RP_SEND_SOLICITED);
    expect_quiet(watched.fd);
}

static void fires_for_a_receive(const struct variant *variant)
{
    const struct watched watched = watch_receives(variant);
    for (int round = 0; round < 3; round++) {
        rp_wc wc;
        expect_ok(rp_cq_arm(watched.cq, RP_ARM_ANY));
        expect_quiet(watched.fd);
        post_send(&watched.pair.requester, pair_prepare(&watched.pair, 1, 0, PAIR_SIZE));
        expect_fires(watched.fd);
        expect_equal(rp_cq_wait(watched.cq, &wc, 1, PATIENCE_MS), 1);
    }
}

static void fires_for_a_request(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    const int fd = expect_ok(rp_cq_fd(pair.requester.send_cq));
    expect_ok(rp_cq_arm(pair.requester.send_cq, RP_ARM_ANY));
    post_send(&pair.requester, pair_prepare(&pair, 1, 0, PAIR_SIZE));
    expect_fires(fd);
    expect_done(&pair, 1, 0, PAIR_SIZE);
}

static void only_new_entries_fire(const struct variant *variant)
{
    const struct watched watched = watch_receives(variant);
    deliver(&watched.pair, 0);
    sleep_us(QUIET_MS * 1000);
    expect_ok(rp_cq_arm(watched.cq, RP_ARM_ANY));
    expect_quiet(watched.fd);
    deliver(&watched.pair, 0);
    expect_fires(watched.fd);
}

static void solicited_only(const struct variant *variant)
{
    const struct watched watched = watch_receives(variant);
    expect_ok(rp_cq_arm(watched.cq, RP_ARM_SOLICITED));
    deliver(&watched.pair, 0);
    expect_quiet(watched.fd);
    poll_one(watched.cq);
    deliver(&watched.pair, RP_SEND_SOLICITED);
    expect_fires(watched.fd);
}

static void solicited_ignores_own_sends(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    const int fd = expect_ok(rp_cq_fd(pair.requester.send_cq));
    struct work work = pair_prepare(&pair, 1, 0, SMALL);
    work.wr.flags |= RP_SEND_SOLICITED;
    expect_ok(rp_cq_arm(pair.requester.send_cq, RP_ARM_SOLICITED));
    post_send(&pair.requester, work);
    poll_one(pair.requester.send_cq);
    expect_quiet(fd);
}

static void solicited_fires_for_failures(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .peer = side_here());
    rp_cq *cqs[] = {pair.requester.send_cq, pair.responder.recv_cq};
    for (size_t i = 0; i < COUNT_OF(cqs); i++) {
        expect_ok(rp_cq_fd(cqs[i]));
        expect_ok(rp_cq_arm(cqs[i], RP_ARM_SOLICITED));
    }
    pair_prepare(&pair, 1, 0, 1);
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    for (size_t i = 0; i < COUNT_OF(cqs); i++)
        expect_fires(rp_cq_fd(cqs[i]));
}

static void armed_twice(const struct variant *variant, rp_arm first, rp_arm second)
{
    const struct watched watched = watch_receives(variant);
    expect_ok(rp_cq_arm(watched.cq, first));
    expect_ok(rp_cq_arm(watched.cq, second));
    deliver(&watched.pair, 0);
    expect_fires(watched.fd);

    /* That used up the wider arming. */
    poll_one(watched.cq);
    expect_ok(rp_cq_arm(watched.cq, RP_ARM_SOLICITED));
    deliver(&watched.pair, 0);
    expect_quiet(watched.fd);
}

static void any_overrides_solicited(const struct variant *variant)
{
    armed_twice(variant, RP_ARM_SOLICITED, RP_ARM_ANY);
}

static void solicited_does_not_narrow_any(const struct variant *variant)
{
    armed_twice(variant, RP_ARM_ANY, RP_ARM_SOLICITED);
}

static void destroy_needs_no_acknowledgement(const struct variant *variant)
{
    const struct watched watched = watch_receives(variant);
    expect_ok(rp_cq_arm(watched.cq, RP_ARM_ANY));
    deliver(&watched.pair, 0);
    expect_fires(watched.fd);
    expect_ok(side_release(side_here(), watched.pair.responder.qp));
    expect_ok(side_release(side_here(), watched.cq));
}

#define BURST 100U

struct burst {
    struct end end;
    struct work work;
};

/* Pauses of every length, to hit each moment of the receiver's way into sleep. */
static int send_burst(void *args)
{
    struct burst *call = args;
    call->work.wr.sges = call->work.sges;
    for (uint32_t i = 0; i < BURST; i++) {
        expect_ok(rp_post_send(call->end.qp, &call->work.wr, 1, NULL));
        if (i % 3 != 0)
            sleep_us(i);
    }
    return 0;
}

static void event_loop(const struct variant *variant)
{
    const struct watched watched = watch_receives(variant);
    struct burst call = {watched.pair.requester, pair_work(&watched.pair, 0, 0, SMALL)};
    for (uint64_t id = 0; id < BURST; id++)
        pair_prepare(&watched.pair, id, 0, SMALL);
    side_start(side_peer(), send_burst, &call, sizeof call);
    for (uint64_t due = 0;;) {
        rp_wc wc;
        while (expect_ok(rp_cq_wait(watched.cq, &wc, 1, 0)) == 1)
            expect_equal(wc.id, due++);
        if (due == BURST)
            break;
        expect_fires(watched.fd);
    }
    side_finish(side_peer(), &call, sizeof call);
}

static rp_cq_group *group_create(void)
{
    rp_cq_group *group;
    expect_ok(rp_cq_group_create(&group));
    keep(KEPT_CQ_GROUP, group);
    return group;
}

/* Empties the members that need attention until `count` completions came, all from `cq`. */
static void expect_from_group(rp_cq_group *group, const rp_cq *cq, int count)
{
    rp_cq *ready[4];
    for (int found;
         (found = rp_cq_group_wait(group, ready, 4, count > 0 ? PATIENCE_MS : 0)) != 0;) {
        for (int i = 0; i < expect_ok(found); i++) {
            rp_wc wc;
            for (; expect_ok(rp_cq_wait(ready[i], &wc, 1, 0)) == 1; count--)
                expect(ready[i] == cq);
        }
    }
    expect_equal(count, 0);
}

static void group_names_the_ready_member(const struct variant *variant)
{
    rp_cq_group *group = group_create();
    struct pair pairs[3];
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        pairs[i] = PAIR(variant, .responder_here = true);
        expect_ok(rp_cq_group_add(group, pairs[i].responder.recv_cq));
    }
    expect_from_group(group, NULL, 0);
    for (size_t i = 0; i < 2 * COUNT_OF(pairs); i++) {
        const struct pair *pair = &pairs[i % COUNT_OF(pairs)];
        expect_quiet(rp_cq_group_fd(group));
        deliver(pair, 0);
        expect_fires(rp_cq_group_fd(group));
        expect_from_group(group, pair->responder.recv_cq, 1);
    }
}

static void group_membership(const struct variant *variant)
{
    const struct watched watched = watch_receives(variant);
    rp_cq_group *group = group_create();
    deliver(&watched.pair, 0);
    expect_ok(rp_cq_group_add(group, watched.cq));
    expect_status(rp_cq_group_add(group_create(), watched.cq), RP_ERR_BUSY);
    expect_status(rp_cq_group_destroy(group), RP_ERR_BUSY);
    expect_from_group(group, watched.cq, 1);
    expect_ok(rp_cq_group_remove(group, watched.cq));
    expect_status(rp_cq_group_remove(group, watched.cq), RP_ERR_NOT_FOUND);
    deliver(&watched.pair, 0);
    expect_quiet(rp_cq_group_fd(group));
}

const struct conformance_case notification_cases[] = {
    PLAIN_CASE(unarmed_is_quiet),
    CASE(fires_for_a_receive, ON_SEND | ON_WRITE_IMM, IN_BOTH),
    CASE(fires_for_a_request, ON_EACH_PATH, IN_BOTH),
    PLAIN_CASE(only_new_entries_fire),
    CASE(solicited_only, ON_SEND | ON_WRITE_IMM, .needs = RP_CAP_ARM_SOLICITED),
    CASE(solicited_ignores_own_sends, .needs = RP_CAP_ARM_SOLICITED),
    CASE(solicited_fires_for_failures, .needs = RP_CAP_ARM_SOLICITED),
    CASE(any_overrides_solicited, .needs = RP_CAP_ARM_SOLICITED),
    CASE(solicited_does_not_narrow_any, .needs = RP_CAP_ARM_SOLICITED),
    PLAIN_CASE(destroy_needs_no_acknowledgement),
    CASE(event_loop, 0, IN_BOTH),
    PLAIN_CASE(group_names_the_ready_member),
    PLAIN_CASE(group_membership),
    {0},
};
