/* Credits: no deadlock, no receiver-not-ready and bounded memory, however hard the peers push. */
#include <stdio.h>
#include <string.h>

#include "msg/progress.h"
#include "traffic.h"

#define CROWD 24

static rp_pool_info my_pool(void)
{
    rp_pool_info pool = {.size = sizeof pool};
    expect_ok(rp_pool_query(me.hub->contexts[0]->pool, &pool));
    return pool;
}

/* A QP that failed for want of a receive would show as a resumption, even without counters. */
static int expect_never_unready(void *unused)
{
    rp_counter counters[128];
    const int count =
        expect_ok(rp_device_counters(me.hub->contexts[0]->device, counters, COUNT_OF(counters)));
    int checked = 0;
    for (int i = 0; i < count && i < (int)COUNT_OF(counters); i++) {
        if (strstr(counters[i].name, "rnr") != NULL ||
            strstr(counters[i].name, "no_receive") != NULL) {
            expect_equal(counters[i].value, 0);
            checked++;
        }
    }
    (void)unused;
    expect(checked >= 2);
    expect_equal(my_info().resumes, 0);
    return RP_OK;
}

static void saturate(const void *argument)
{
    struct setup setup = *(const struct setup *)argument;
    struct side *peer = pair_up(&setup);
    traffic_begin(peer, (struct traffic){.largest = 300 * KIB});
    traffic_await(rounds(300));
    traffic_end(peer);
    expect(my_pool().buffers <= 3 * setup.attr.window + RP__CONTROL_SLOTS + 64);
    expect_never_unready(NULL);
    side_call(peer, expect_never_unready, NULL, 0);
    part(peer);
}

static uint32_t send_until_refused(uint32_t length)
{
    uint8_t data[RP_HUB_FRAME_SIZE];
    for (uint32_t count = 0;; count++) {
        fill(data, length, count, 0);
        const rp_status status = rp_channel_send(me.channel, data, length, 20);
        if (status == RP_ERR_TIMEOUT)
            return count;
        expect(status == RP_OK && count < 2 * RP_HUB_WINDOW_MAX);
    }
}

/* `argument` is not null if the receiver's whole process stops, rather than just its reading. */
static void receiver_pauses(const void *argument)
{
    struct side *peer = pair_up(&(struct setup){.attr.window = 8});
    if (argument != NULL)
        side_stop(peer);
    struct parcel parcel = {.length = RP_HUB_FRAME_SIZE};
    parcel.count = send_until_refused(parcel.length);
    expect_equal(parcel.count, 16);
    expect_equal(my_info().credits, 0);
    expect_equal(my_pool().in_use, 16 + 8 + RP__CONTROL_SLOTS);
    sleep_us(100000);
    if (argument != NULL)
        side_continue(peer);
    SIDE_CALL(peer, expect_parcel, &parcel);
    expect_never_unready(NULL);
    side_call(peer, expect_never_unready, NULL, 0);
    part(peer);
}

static void smaller_window_holds(const void *unused)
{
    (void)unused;
    struct side *peer = side_spawn();
    struct setup setup = {.attr.window = 3};
    SIDE_CALL(peer, party_listen, &setup);
    setup.attr.window = 100;
    expect_ok(party_open(&setup));
    expect_ok(party_connect(&setup));
    expect_ok(SIDE_CALL(peer, party_accept, &setup));
    expect_equal(my_info().window, 3);
    struct parcel parcel = {.length = 5000, .count = send_until_refused(5000)};
    expect_equal(parcel.count, 6);
    SIDE_CALL(peer, expect_parcel, &parcel);
    part(peer);
}

static void dump_shows_queues(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    SIDE_CALL(peer, send_parcel, (&(struct parcel){.length = 77}));
    send_parcel(&(struct parcel){.length = 5000, .count = 3});
    uint8_t *memory = memory_get(MIB, true);
    expect_ok(rp_channel_start_send(me.channel, memory, MIB));
    await_dump("credits: 0 of 2");
    await_dump("sent, not consumed: #0(5000) #1(5000)\n  waiting to be sent: #2(5000)\n");
    await_dump("received, not read: #0(77)\n  sending: 0 of 1048576 bytes");
    char cut[10];
    expect(rp_hub_dump(me.hub, cut, sizeof cut) > 100 && strcmp(cut, "hub: chan") == 0);
    expect_status(rp_channel_cancel(me.channel, RP_SENDING), RP_ERR_CANCELED);
    memory_put(memory, true);
    part(peer);
}

/* Both ends of every channel share one hub, whose queues are then exactly full. */
static void crowd_shares_queues(const void *unused)
{
    (void)unused;
    struct setup setup = {.attr = {.window = 2, .max_channels = 2 * CROWD}};
    rp_channel *ends[CROWD][2];
    char words[64];
    party_listen(&setup);
    for (uint32_t i = 0; i < CROWD; i++) {
        expect_ok(rp_channel_connect(me.hub, setup.address, &ends[i][0], PATIENCE_MS));
        expect_ok(rp_channel_accept(me.acceptor, &ends[i][1], PATIENCE_MS));
        snprintf(words, sizeof words, "QPs %u of", (i + 1) * 2);
        await_dump(words);
    }
    expect_status(rp_channel_connect(me.hub, setup.address, &me.channel, 0), RP_ERR_LIMIT);
    for (uint32_t i = 0; i < 2 * CROWD; i++) {
        me.channel = ends[i / 2][i % 2];
        send_parcel(&(struct parcel){.length = 1000, .count = 4, .tag = 4 * i});
    }
    for (uint32_t i = 2 * CROWD; i-- > 0;) {
        me.channel = ends[i / 2][1 - i % 2];
        expect_parcel(&(struct parcel){.length = 1000, .count = 4, .tag = 4 * i});
        expect_never_unready(NULL);
    }
    for (uint32_t i = 0; i < 2 * CROWD; i++)
        expect_ok(rp_channel_close(ends[i / 2][i % 2], PATIENCE_MS));
    me.channel = NULL;
    await_dump("QPs 0 of");
    party_leave(NULL);
}

static void inject_registration_failures(uint64_t times)
{
    const rp_fault fault = {.size = sizeof fault,
                            .kind = RP_FAULT_FAIL_CREATE,
                            .objects = RP_FAULT_ON_MR,
                            .every = 1,
                            .times = times};
    expect_ok(rp_fault_inject(side_here()->info.name, &fault));
}

static void registration_fails(const void *unused)
{
    (void)unused;
    need_faults();
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = MIB};
    /* The segment cannot be lent, and then the pool cannot grow for the frames. */
    inject_registration_failures(2);
    side_start(peer, expect_parcel, &parcel, sizeof parcel);
    send_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
    rp_fault_clear(NULL);

    inject_registration_failures(1);
    side_start(peer, send_parcel, &parcel, sizeof parcel);
    expect_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
    expect_equal(my_info().zero_copy_sent + my_info().zero_copy_received, 0);
    expect_equal(my_info().resumes, 0);
    part(peer);
}

void add_flow_cases(void)
{
    static const struct setup smallest = {.attr.window = 1};
    static const struct setup smallest_stream = {.attr.window = 1, .stream = true};
    static const struct setup frames_only = {
        .attr = {.window = 1, .zero_copy_threshold = UINT32_MAX}};
    static const struct setup sleepy = {.attr = {.window = 32, .spin_us = RP_HUB_SPIN_NONE}};
    suite_add("flow.saturate/smallest_window", saturate, &smallest);
    suite_add("flow.saturate/smallest_window_frames_only", saturate, &frames_only);
    suite_add("flow.saturate/smallest_window_stream", saturate, &smallest_stream);
    suite_add("flow.saturate/without_spinning", saturate, &sleepy);
    suite_add("flow.receiver_pauses/not_reading", receiver_pauses, NULL);
    suite_add("flow.receiver_pauses/stopped", receiver_pauses, "stopped");
    CASE("flow", smaller_window_holds);
    CASE("flow", dump_shows_queues);
    CASE("flow", crowd_shares_queues);
    CASE("flow", registration_fails);
}
