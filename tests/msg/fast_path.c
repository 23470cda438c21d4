/* Messages that arrive while their receiver spins, which have a path of their own. */
#include <string.h>

#include "msg/progress.h"
#include "party.h"

#define LONGEST 40
#define PAYLOAD 8

static struct side *pair_up_spinning(struct setup *setup)
{
    setup->attr.spin_us = 100000;
    return pair_up(setup);
}

static int echo(void *args)
{
    uint8_t data[LONGEST];
    for (uint32_t left = *(uint32_t *)args; left > 0; left--) {
        const int length = expect_ok(rp_channel_recv(me.channel, data, sizeof data, PATIENCE_MS));
        expect_ok(rp_channel_send(me.channel, data, (size_t)length, PATIENCE_MS));
    }
    return RP_OK;
}

static void exchange(struct side *peer, uint32_t count)
{
    side_start(peer, echo, &count, sizeof count);
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t length = i % (LONGEST + 1);
        uint8_t data[LONGEST + 1];
        fill(data, length, i, 0);
        expect_ok(rp_channel_send(me.channel, data, length, PATIENCE_MS));
        memset(data, 0, sizeof data);
        expect_equal(rp_channel_recv(me.channel, data, length, PATIENCE_MS), length);
        expect(matches(data, length, i, 0) && data[length] == 0);
    }
    side_finish(peer, &count, sizeof count);
}

static void ping_pong(const void *unused)
{
    static const uint32_t windows[] = {1, 3, 5, 32};
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(windows); i++) {
        suite_step("a window of %u", windows[i]);
        struct side *peer = pair_up(&(struct setup){.attr.window = windows[i]});
        exchange(peer, 2 * LONGEST);
        expect_equal(my_info().resumes, 0);
        part(peer);
    }
}

/* The pause lets the receiver start to spin. If it is late, it must come to the same. */
static void let_the_receiver_wait(void)
{
    sleep_us(1000 * (int64_t)QUIET_MS);
}

static int send_late(void *args)
{
    let_the_receiver_wait();
    return send_parcel(args);
}

static void short_buffer(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up_spinning(&(struct setup){0});
    struct parcel parcel = {.length = PAYLOAD + 1};
    uint8_t data[PAYLOAD];
    exchange(peer, 2);
    side_start(peer, send_late, &parcel, sizeof parcel);
    expect_status(rp_channel_recv(me.channel, data, sizeof data, PATIENCE_MS), RP_ERR_LIMIT);
    expect_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
    part(peer);
}

static int send_on_a_second_channel_first(void *args)
{
    rp_channel *first = me.channel;
    expect_ok(party_accept(args));
    send_late(&(struct parcel){.length = PAYLOAD, .tag = 2});
    rp_channel *second = me.channel;
    me.channel = first;
    send_late(&(struct parcel){.length = PAYLOAD, .tag = 1});
    return rp_channel_close(second, PATIENCE_MS);
}

/* The two channels' frames have the same header, and share the CQ. */
static void other_channels_message(const void *unused)
{
    (void)unused;
    struct setup setup = {0};
    struct side *peer = pair_up_spinning(&setup);
    rp_channel *second = NULL;
    expect_ok(rp_channel_connect(me.hub, setup.address, &second, PATIENCE_MS));
    side_start(peer, send_on_a_second_channel_first, &setup, sizeof setup);
    expect_parcel(&(struct parcel){.length = PAYLOAD, .tag = 1});
    expect_ok(party_close_channel(NULL));
    me.channel = second;
    expect_parcel(&(struct parcel){.length = PAYLOAD, .tag = 2});
    expect_ok(side_finish(peer, &setup, sizeof setup));
    part(peer);
}

/* Sends a data frame whose header is off by the one in `args`. */
static int lie_late(void *args)
{
    const struct rp__header *error = args;
    let_the_receiver_wait();
    struct rp__call call = rp__call_enter(me.hub, 0);
    struct {
        struct rp__header header;
        uint8_t payload[PAYLOAD];
    } frame = {.header = rp__header_for(me.channel, RP__FRAME_DATA, PAYLOAD + error->remaining)};
    frame.header.kind = (uint8_t)(frame.header.kind + error->kind);
    frame.header.controls_seen = (uint8_t)(frame.header.controls_seen + error->controls_seen);
    frame.header.sequence += error->sequence;
    frame.header.consumed += error->consumed;
    frame.header = rp__header_swap(frame.header);
    const rp_sge sge = {.addr = (uintptr_t)&frame, .length = sizeof frame};
    rp__frames_post(me.channel,
                    &(rp_send_wr){.sges = &sge, .sge_count = 1, .flags = RP_SEND_INLINE});
    rp__call_leave(&call);
    return RP_OK;
}

static int leave_after_lying(void *unused)
{
    (void)unused;
    leave_alone();
    return RP_OK;
}

static void lies_are_caught(const void *unused)
{
    static const struct rp__header errors[] = {
        {.kind = 100}, {.controls_seen = 9}, {.sequence = 1}, {.consumed = 9}, {.remaining = 1}};
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        suite_step("lie %zu", i);
        struct side *peer = pair_up_spinning(&(struct setup){0});
        struct rp__header error = errors[i];
        uint8_t data[LONGEST];
        exchange(peer, 2);
        side_start(peer, lie_late, &error, sizeof error);
        expect_status(rp_channel_recv(me.channel, data, sizeof data, PATIENCE_MS), RP_ERR_PROTOCOL);
        side_finish(peer, &error, sizeof error);
        side_call(peer, leave_after_lying, NULL, 0);
        side_exit(peer);
        leave_alone();
    }
}

static int send_after_resuming(void *args)
{
    await_event(RP_HUB_PATH_UP);
    return send_parcel(args);
}

/* Every poll then fails, and the receiver must still let the hub's thread in to mend that. */
static void cq_breaks(const void *unused)
{
    (void)unused;
    need_faults();
    struct side *peer = pair_up_spinning(&(struct setup){0});
    struct parcel parcel = {.length = PAYLOAD};
    const rp_fault fault = {.size = sizeof fault,
                            .kind = RP_FAULT_EVENT,
                            .event = RP_EVENT_CQ_ERR,
                            .after_us = 1000 * (uint64_t)QUIET_MS};
    exchange(peer, 2);
    side_start(peer, send_after_resuming, &parcel, sizeof parcel);
    expect_ok(rp_fault_inject(my_info().device_name, &fault));
    expect_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
    part(peer);
}

void add_fast_path_cases(void)
{
    CASE("fast_path", ping_pong);
    CASE("fast_path", short_buffer);
    CASE("fast_path", other_channels_message);
    CASE("fast_path", lies_are_caught);
    CASE("fast_path", cq_breaks);
}
