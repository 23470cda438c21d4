/* Paths that fail, peers that fall silent, and the events and deadlines that go with them. */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "traffic.h"

static int inject_here(void *args)
{
    rp_fault *fault = args;
    fault->size = sizeof *fault;
    return rp_fault_inject(my_info().device_name, fault);
}

static int await_resumes(void *args)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    while (my_info().resumes < *(uint64_t *)args || my_info().state != RP_CHANNEL_UP) {
        if (now_ms() > deadline)
            await_dump("that the channel has resumed");
        sleep_us(100);
    }
    return RP_OK;
}

/* Each fault lasts until it has cost the channel its path, so that every one counts. */
static int break_path(void *args)
{
    static const rp_fault faults[] = {
        {.kind = RP_FAULT_PORT_DOWN},
        {.kind = RP_FAULT_PORT_DOWN},
        {.kind = RP_FAULT_FAIL_WORK},
        {.kind = RP_FAULT_FAIL_WORK, .nth = 3},
        {.kind = RP_FAULT_EVENT, .event = RP_EVENT_QP_FATAL},
        {.kind = RP_FAULT_EVENT, .event = RP_EVENT_CQ_ERR},

        {.kind = RP_FAULT_REMOVE},
    };
    const uint32_t choice = *(uint32_t *)args % (COUNT_OF(faults) + 1);
    uint64_t resumes = 0;
    await_resumes(&resumes);
    resumes = my_info().resumes;
    if (choice == COUNT_OF(faults)) {
        cut_path(NULL);
    } else {
        rp_fault fault = faults[choice];
        const rp_status status = inject_here(&fault);
        expect_ok(status == RP_ERR_UNSUPPORTED ? cut_path(NULL) : status);
    }
    const int64_t deadline = now_ms() + PATIENCE_MS;
    for (; my_info().state == RP_CHANNEL_UP && my_info().resumes == resumes; sleep_us(50))
        expect(now_ms() < deadline);
    rp_fault_clear(NULL);
    return RP_OK;
}

static void storm(struct setup setup, struct traffic traffic, uint32_t failures)
{
    setup.two_devices = true;
    struct side *peer = pair_up(&setup);
    uint64_t dice = suite_options.seed;
    traffic_begin(peer, traffic);
    for (uint32_t i = 1; i <= failures; i++) {
        suite_step("failure %u of seed %" PRIu64, i, suite_options.seed);
        struct side *victim = random_below(&dice, 2) == 0 ? peer : side_here();
        uint64_t resumes = my_info().resumes + 1;
        uint32_t choice = (uint32_t)random_next(&dice);
        SIDE_CALL(victim, break_path, &choice);
        await_resumes(&resumes);
        /* Now and then the next failure comes before anything has got through. */
        traffic_await(random_below(&dice, 3));
    }
    traffic_await(20);
    traffic_end(peer);
    expect(my_info().resumes >= failures);
    part(peer);
    expect_ok(side_close(side_here()));
}

static void seeded_failures(const void *unused)
{
    (void)unused;
    const bool on_shm = strcmp(side_here()->info.name, "shm") == 0;
    storm((struct setup){.attr.window = 8}, (struct traffic){.largest = 300 * KIB},
          rounds(on_shm ? 1000 : 50));
}

static void failures_and_timeouts(const void *argument)
{
    storm((struct setup){.attr.window = 2, .stream = argument != NULL},
          (struct traffic){.largest = 300 * KIB, .impatient = true}, rounds(40));
}

static void ping(struct side *peer)
{
    struct parcel parcel = {.length = 20 * KIB};
    side_start(peer, expect_parcel, &parcel, sizeof parcel);
    send_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
}

/* That status may mean a port that is going down, so the old QP is kept for a while. */
static void a_faulty_request_costs_one_qp_for_a_while(const void *unused)
{
    (void)unused;
    need_faults();
    struct side *peer = pair_up(&(struct setup){0});
    ping(peer);
    expect_ok(inject_here(
        &(rp_fault){.kind = RP_FAULT_FAIL_WORK, .work_status = RP_WC_LOC_QP_OP_ERR, .nth = 1}));
    ping(peer);
    await_resumes(&(uint64_t){1});
    rp_fault_clear(NULL);
    await_dump("QPs 1 of");
    ping(peer);
    part(peer);
}

static void a_shortage_passes(const void *unused)
{
    (void)unused;
    need_faults();
    struct setup setup = {0};
    struct side *peer = pair_up(&setup);
    rp_fault shortage = {
        .kind = RP_FAULT_FAIL_CREATE, .objects = RP_FAULT_ON_QP, .every = 1, .times = 3};
    expect_ok(inject_here(&shortage));
    expect_ok(SIDE_CALL(peer, inject_here, &shortage));
    cut_path(NULL);
    await_event(RP_HUB_PATH_UP);
    ping(peer);

    /* A first connection is told at once which side is short, and the next one works. */
    rp_channel *second = NULL;
    shortage.times = 1;
    expect_ok(SIDE_CALL(peer, inject_here, &shortage));
    expect_status(rp_channel_connect(me.hub, setup.address, &second, PATIENCE_MS), RP_ERR_REJECTED);
    expect_mention("the listener could not make a QP");
    expect_ok(rp_channel_connect(me.hub, setup.address, &second, PATIENCE_MS));
    expect_ok(rp_channel_close(second, PATIENCE_MS));
    rp_fault_clear(NULL);
    part(peer);
}

/* Both ends of every channel are in one hub, whose first device loses its port. */
static void many_channels_move_at_once(const void *unused)
{
    enum { ENDS = 600 };
    (void)unused;
    if (strcmp(side_here()->info.name, "shm") != 0)
        skip_because("it needs RDMAPROXY_DEVICE=shm, which has a sibling device");
    struct setup setup = {.two_devices = true, .attr = {.max_channels = ENDS, .window = 2}};
    rp_channel *ends[ENDS];
    party_listen(&setup);
    for (uint32_t i = 0; i < ENDS; i += 2) {
        expect_ok(rp_channel_connect(me.hub, setup.address, &ends[i], PATIENCE_MS));
        expect_ok(rp_channel_accept(me.acceptor, &ends[i + 1], PATIENCE_MS));
        me.channel = ends[i];
        send_parcel(&(struct parcel){.length = 100, .count = 3, .tag = i});
    }
    expect_ok(inject_here(&(rp_fault){.kind = RP_FAULT_PORT_DOWN}));
    for (uint32_t i = 0; i < ENDS; i += 2) {
        me.channel = ends[i + 1];
        expect_parcel(&(struct parcel){.length = 100, .count = 3, .tag = i});
        expect(strcmp(my_info().device_name, "shm1") == 0);
    }
    rp_fault_clear(NULL);
    for (uint32_t i = 0; i < ENDS; i++)
        expect_ok(rp_channel_close(ends[i], PATIENCE_MS));
    me.channel = NULL;
    party_leave(NULL);
}

/* The port stays up, so the old QPs can stop at once, and only their destruction is put off. */
static void old_qps_go_after_many_channels_have_moved(const void *unused)
{
    enum { ENDS = 200 };
    (void)unused;
    if (strcmp(side_here()->info.name, "shm") != 0)
        skip_because("it needs RDMAPROXY_DEVICE=shm, which has a sibling device");
    struct setup setup = {.two_devices = true, .attr = {.max_channels = ENDS, .window = 2}};
    rp_channel *ends[ENDS];
    party_listen(&setup);
    for (uint32_t i = 0; i < ENDS; i += 2) {
        expect_ok(rp_channel_connect(me.hub, setup.address, &ends[i], PATIENCE_MS));
        expect_ok(rp_channel_accept(me.acceptor, &ends[i + 1], PATIENCE_MS));
    }
    for (uint32_t i = 0; i < ENDS; i += 2) {
        me.channel = ends[i];
        cut_path(NULL);
        send_parcel(&(struct parcel){.length = 100, .tag = i});
        me.channel = ends[i + 1];
        expect_parcel(&(struct parcel){.length = 100, .tag = i});
    }
    await_dump("device shm: QPs 0 of");
    for (uint32_t i = 0; i < ENDS; i++)
        expect_ok(rp_channel_close(ends[i], PATIENCE_MS));
    me.channel = NULL;
    party_leave(NULL);
}

static void moves_to_another_device(const void *unused)
{
    (void)unused;
    const char *device = getenv("RDMAPROXY_DEVICE");
    if (device == NULL || strcmp(device, "shm") != 0)
        skip_because("it needs RDMAPROXY_DEVICE=shm, which has a sibling device");
    struct side *peer = pair_up(&(struct setup){.two_devices = true});
    const int fd = rp_hub_fd(me.hub);
    expect(strcmp(my_info().device_name, "shm") == 0 && !polls(fd, POLLIN, 0));
    expect_ok(inject_here(&(rp_fault){.kind = RP_FAULT_PORT_DOWN}));
    expect(polls(fd, POLLIN, PATIENCE_MS));
    const rp_hub_event down = await_event(RP_HUB_PATH_DOWN);
    const rp_hub_event up = await_event(RP_HUB_PATH_UP);
    expect(strcmp(down.device_name, "shm") == 0 && strcmp(up.device_name, "shm1") == 0);
    expect(down.channel_id == my_info().id && up.channel_id == my_info().id && down.dropped == 0);
    expect(!polls(fd, POLLIN, 0));
    ping(peer);
    rp_fault_clear(NULL);
    part(peer);
}

/* The listener, hub memory and unread messages all outlast the device they were made on. */
static void device_returns(const void *unused)
{
    (void)unused;
    need_faults();
    struct setup setup = {.accept_here = true};
    struct side *peer = pair_up(&setup);
    struct parcel unread = {.length = 1000, .count = 3};
    struct parcel large = {.length = MIB, .tag = 8};
    uint8_t *memory = memory_get(MIB, true);
    fill(memory, MIB, large.tag, 0);
    SIDE_CALL(peer, send_parcel, &unread);
    await_dump("#2(1000)");

    expect_ok(inject_here(&(rp_fault){.kind = RP_FAULT_REMOVE}));
    await_event(RP_HUB_DEVICE_DOWN);
    await_dump(": lost");
    void *more = NULL;
    expect_status(rp_hub_alloc(me.hub, 1, &more), RP_ERR_DEVICE_LOST);
    expect_status(rp_channel_send(me.channel, "x", 1, 2), RP_ERR_TIMEOUT);
    expect_equal(my_info().state, RP_CHANNEL_RESUMING);
    rp_fault_clear(NULL);
    await_event(RP_HUB_DEVICE_UP);
    await_event(RP_HUB_PATH_UP);

    expect_parcel(&unread);
    side_start(peer, expect_parcel, &large, sizeof large);
    expect_ok(rp_channel_send(me.channel, memory, MIB, PATIENCE_MS));
    side_finish(peer, &large, sizeof large);
    memory_put(memory, true);
    expect_ok(side_call(peer, party_close_channel, NULL, 0));
    expect_ok(party_close_channel(NULL));
    expect_ok(SIDE_CALL(peer, party_connect, &setup));
    expect_ok(party_accept(&setup));
    ping(peer);
    part(peer);
    /* The suite's own handle on the device was lost too. */
    expect_ok(side_close(side_here()));
}

static void resumes_after_the_acceptor_closed(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.accept_here = true});
    expect_ok(rp_acceptor_close(me.acceptor));
    me.acceptor = NULL;
    cut_path(NULL);
    await_event(RP_HUB_PATH_UP);
    ping(peer);
    part(peer);
}

static void old_events_make_way(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    for (uint64_t resumes = 1; resumes <= 33; resumes++) {
        cut_path(NULL);
        await_resumes(&resumes);
    }
    expect_equal(await_event(RP_HUB_PATH_DOWN).dropped, 2);
    expect_equal(await_event(RP_HUB_PATH_UP).dropped, 0);
    part(peer);
}

/* A software device knows when a process has died. Elsewhere that looks like a failed path. On TCP
 * it may be either, since a process that dies with input unread resets its connection. */
static void dead_peer(const void *argument)
{
    bool certain = death_is_certain();
    const int failover_ms = scaled_ms(400);
    struct side *peer = pair_up(&(struct setup){.accept_here = argument != NULL});
    struct parcel parcel = {.length = 50};
    SIDE_CALL(peer, send_parcel, &parcel);
    expect_equal(rp_channel_peek(me.channel, PATIENCE_MS), 50);
    if (!certain)
        shorten_failover(failover_ms);
    const int64_t start = now_ms();
    side_kill(peer);
    const rp_hub_event failure = await_event(RP_HUB_CHANNEL_FAILED);
    if (strstr(side_here()->info.name, "tcp") != NULL)
        certain = strstr(failure.text, "ended without closing") != NULL;
    expect(certain || now_ms() - start >= failover_ms);
    expect_parcel(&parcel);
    expect_status(rp_channel_recv(me.channel, NULL, 0, RP_FOREVER), RP_ERR_UNREACHABLE);
    expect_mention(certain ? "ended without closing" : "no path");
    expect_status(rp_channel_send(me.channel, "x", 1, RP_FOREVER), RP_ERR_UNREACHABLE);
    expect_status(party_close_channel(NULL), RP_ERR_UNREACHABLE);
    party_leave(NULL);
}

static void idle_peer_stays_alive(const void *unused)
{
    (void)unused;
    const int keepalive_ms = scaled_ms(400);
    struct side *peer = pair_up(&(struct setup){.attr.keepalive_ms = (uint32_t)keepalive_ms});
    sleep_us(1000 * (int64_t)keepalive_ms * 3 / 2);
    rp_hub_event event;
    expect_status(rp_hub_wait_event(me.hub, &event, 0), RP_ERR_AGAIN);
    ping(peer);
    part(peer);
}

static void silent_peer_is_found(const void *unused)
{
    (void)unused;
    struct side *peer = side_spawn();
    struct setup setup = {0};
    /* The peer is patient, and the stricter end's time still holds. */
    SIDE_CALL(peer, party_listen, &setup);
    setup.attr.keepalive_ms = (uint32_t)scaled_ms(200);
    expect_ok(party_open(&setup));
    expect_ok(party_connect(&setup));
    expect_ok(SIDE_CALL(peer, party_accept, &setup));
    side_stop(peer);
    const rp_hub_event event = await_event(RP_HUB_PATH_DOWN);
    /* An adapter answers for a stopped process; a software device may give up first. */
    expect(strstr(event.text, "silent") != NULL || strstr(event.text, "did not answer") != NULL);
    side_continue(peer);
    await_event(RP_HUB_PATH_UP);
    ping(peer);
    part(peer);
}

void add_failover_cases(void)
{
    CASE("failover", moves_to_another_device);
    CASE("failover", a_faulty_request_costs_one_qp_for_a_while);
    CASE("failover", many_channels_move_at_once);
    CASE("failover", old_qps_go_after_many_channels_have_moved);
    CASE("failover", a_shortage_passes);
    CASE("failover", device_returns);
    CASE("failover", resumes_after_the_acceptor_closed);
    CASE("failover", old_events_make_way);
    suite_add("failover.dead_peer/acceptor", dead_peer, NULL);
    suite_add("failover.dead_peer/opener", dead_peer, "opener");
    CASE("failover", idle_peer_stays_alive);
    CASE("failover", silent_peer_is_found);
    CASE("failover", seeded_failures);
    suite_add("failover.failures_and_timeouts/channel", failures_and_timeouts, NULL);
    suite_add("failover.failures_and_timeouts/stream", failures_and_timeouts, "stream");
}
