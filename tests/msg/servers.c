/* What a server needs: the ready list, messages in pieces, and queues of started transfers. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "party.h"

#define PIECES_MESSAGES 48U
#define CROWD 5

static void expect_ready(const void *context, uint32_t events)
{
    rp_ready ready[2];
    expect_equal(rp_hub_wait_ready(me.hub, ready, 2, PATIENCE_MS), 1);
    expect(ready[0].context == context);
    expect_equal(ready[0].events, events);
}

static void expect_none_ready(int timeout_ms)
{
    rp_ready ready;
    expect_equal(rp_hub_wait_ready(me.hub, &ready, 1, timeout_ms), 0);
}

static void ready_list_follows_the_channel(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    struct parcel parcel = {.length = RP_HUB_FRAME_SIZE};
    expect_ok(rp_channel_watch(me.channel, RP_READY_IN, &parcel));
    expect_none_ready(QUIET_MS);
    SIDE_CALL(peer, send_parcel, &parcel);
    expect_ready(&parcel, RP_READY_IN);
    expect_ready(&parcel, RP_READY_IN);
    expect_ok(rp_channel_watch(me.channel, RP_READY_IN | RP_READY_OUT, peer));
    expect_ready(peer, RP_READY_IN | RP_READY_OUT);
    expect_ok(rp_channel_watch(me.channel, 0, NULL));
    expect_none_ready(0);
    expect_ok(rp_channel_watch(me.channel, RP_READY_IN | RP_READY_OUT, peer));
    expect_parcel(&parcel);
    expect_ready(peer, RP_READY_OUT);

    parcel.count = 4;
    send_parcel(&parcel);
    expect_none_ready(QUIET_MS);
    SIDE_CALL(peer, expect_parcel, &parcel);
    expect_ready(peer, RP_READY_OUT);

    expect_ok(rp_channel_watch(me.channel, RP_READY_IN, peer));
    side_call(peer, party_close_channel, NULL, 0);
    expect_ready(peer, RP_READY_IN);
    expect_status(rp_channel_recv(me.channel, NULL, 0, 0), RP_ERR_DISCONNECTED);
    expect_ok(party_close_channel(NULL));
    expect_none_ready(0);
    part(peer);
}

static void ready_descriptor_loses_no_wake_up(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    const int fd = rp_hub_ready_fd(me.hub);
    expect_ok(rp_channel_watch(me.channel, RP_READY_IN, peer));
    expect(!polls(fd, POLLIN, QUIET_MS));
    for (uint32_t i = 0; i < suite_rounds(50); i++) {
        struct parcel parcel = {.length = 100, .tag = i};
        side_start(peer, send_parcel, &parcel, sizeof parcel);
        expect(polls(fd, POLLIN, PATIENCE_MS));
        expect_ready(peer, RP_READY_IN);
        expect_parcel(&parcel);
        side_finish(peer, &parcel, sizeof parcel);
        for (uint32_t waits = 0; polls(fd, POLLIN, 0); waits++) {
            expect(waits < 10);
            expect_none_ready(0);
        }
    }
    part(peer);
}

static void ready_channels_take_turns(const void *unused)
{
    (void)unused;
    struct setup setup = {0};
    rp_channel *ends[CROWD][2];
    uint32_t turns[CROWD] = {0};
    rp_ready ready[CROWD];
    party_listen(&setup);
    expect_ok(rp_acceptor_watch(me.acceptor, RP_READY_IN, &setup));
    for (uint32_t i = 0; i < CROWD; i++) {
        expect_none_ready(0);
        expect_ok(rp_channel_connect(me.hub, setup.address, &ends[i][0], PATIENCE_MS));
        expect_ready(&setup, RP_READY_IN);
        expect_ok(rp_channel_accept(me.acceptor, &ends[i][1], 0));
    }
    for (uint32_t i = 0; i < CROWD; i++) {
        expect_ok(rp_channel_watch(ends[i][1], RP_READY_IN, &turns[i]));
        expect_ok(rp_channel_send(ends[i][0], "x", 1, PATIENCE_MS));
        expect_equal(rp_channel_peek(ends[i][1], PATIENCE_MS), 1);
    }
    for (uint32_t i = 0; i < CROWD; i++) {
        expect_equal(rp_hub_wait_ready(me.hub, ready, 2, 0), 2);
        ++*(uint32_t *)ready[0].context;
        ++*(uint32_t *)ready[1].context;
    }
    for (uint32_t i = 0; i < CROWD; i++) {
        expect_equal(turns[i], 2);
        expect_equal(rp_hub_wait_ready(me.hub, ready, CROWD, 0), CROWD - i);
        expect_ok(rp_channel_close(ends[i][1], PATIENCE_MS));
        expect_ok(rp_channel_close(ends[i][0], PATIENCE_MS));
    }
    party_leave(NULL);
}

/* Cuts the bytes at random places. The pieces lie in reverse order, so that none follows on. */
static uint32_t cut_up(struct iovec *pieces, uint8_t *data, uint32_t length, uint64_t *dice)
{
    const uint32_t count = 1 + (uint32_t)(random_next(dice) % RP_CHANNEL_PIECES_MAX);
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t most = length >> (random_next(dice) % 2 * 12);
        const uint32_t size = i + 1 == count ? length : (uint32_t)(random_next(dice) % (most + 1));
        length -= size;
        pieces[i] = (struct iovec){data + length, size};
    }
    return count;
}

/* Sends, or receives, messages whose lengths both ends draw alike, and whose cuts differ. */
static int move_pieces(void *args)
{
    const bool sends = *(const bool *)args;
    uint64_t lengths = 1;
    uint64_t dice = sends ? 2 : 3;
    for (uint32_t tag = 0; tag < PIECES_MESSAGES; tag++) {
        const uint32_t length = (uint32_t)(random_next(&lengths) % (2 * MIB)) >> tag % 3 * 8;
        const bool from_hub = random_next(&dice) % 2;
        uint8_t *data = memory_get(length, from_hub);
        struct iovec pieces[RP_CHANNEL_PIECES_MAX];
        const uint32_t count = cut_up(pieces, data, length, &dice);
        if (!sends)
            expect_equal(rp_channel_recvv(me.channel, pieces, count, lending_timeout_ms()), length);
        for (size_t i = 0, offset = 0; i < count; offset += pieces[i++].iov_len) {
            if (sends)
                fill(pieces[i].iov_base, pieces[i].iov_len, tag, offset);
            else
                expect(matches(pieces[i].iov_base, pieces[i].iov_len, tag, offset));
        }
        /* With timeout 0 the channel copies what it cannot send at once. */
        if (sends && (tag % 4 != 0 || rp_channel_sendv(me.channel, pieces, count, 0) != RP_OK))
            expect_ok(rp_channel_sendv(me.channel, pieces, count, lending_timeout_ms()));
        if (sends && tag % 16 == 8)
            cut_path(NULL);
        memory_put(data, from_hub);
    }
    return RP_OK;
}

static void messages_in_pieces(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    bool sends = true;
    side_start(peer, move_pieces, &sends, sizeof sends);
    move_pieces(&(bool){false});
    side_finish(peer, &sends, sizeof sends);
    expect(my_info().zero_copy_received > 0);
    part(peer);
}

static int finish_when_ready(rp_direction direction)
{
    const uint32_t event = direction == RP_SENDING ? RP_READY_OUT : RP_READY_IN;
    expect_ok(rp_channel_watch(me.channel, event, NULL));
    expect_ready(NULL, event);
    return rp_channel_finish(me.channel, direction);
}

/* The peer gets through all of them while this end makes no call. */
static void started_transfers_run_in_order(const void *from_hub)
{
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = 300 * KIB, .count = RP_CHANNEL_STARTED_MAX};
    uint8_t *data = memory_get((size_t)parcel.length * parcel.count, from_hub != NULL);
    struct iovec pieces[RP_CHANNEL_STARTED_MAX];
    for (uint32_t i = 0; i < parcel.count; i++) {
        pieces[i] = (struct iovec){data + (size_t)i * parcel.length, parcel.length};
        fill(pieces[i].iov_base, parcel.length, i, 0);
        expect_ok(rp_channel_start_sendv(me.channel, &pieces[i], 1));
    }
    expect_status(rp_channel_start_sendv(me.channel, pieces, 1), RP_ERR_AGAIN);
    SIDE_CALL(peer, expect_parcel, &parcel);
    for (uint32_t i = 0; i < parcel.count; i++) {
        expect_status(rp_channel_start_send(me.channel, "x", 1), RP_ERR_AGAIN);
        expect_ok(finish_when_ready(RP_SENDING));
        expect_ok(rp_channel_start_recvv(me.channel, &pieces[i], 1));
    }
    expect_status(rp_channel_finish(me.channel, RP_SENDING), RP_ERR_STATE);
    parcel.tag = 100;
    SIDE_CALL(peer, send_parcel, &parcel);
    for (uint32_t i = 0; i < parcel.count; i++) {
        expect_equal(finish_when_ready(RP_RECEIVING), parcel.length);
        expect(matches(pieces[i].iov_base, parcel.length, parcel.tag + i, 0));
    }
    expect_none_ready(0);
    memory_put(data, from_hub != NULL);
    part(peer);
}

static void small_messages_queue_behind_a_large_one(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 4});
    struct parcel large = {.length = MIB};
    struct parcel small = {.length = 100, .count = 4};
    uint8_t *data = memory_get(large.length, true);
    fill(data, large.length, 0, 0);
    expect_ok(rp_channel_start_send(me.channel, data, large.length));
    send_parcel(&small);
    expect_status(rp_channel_send(me.channel, "x", 1, 0), RP_ERR_AGAIN);
    SIDE_CALL(peer, expect_parcel, &large);
    SIDE_CALL(peer, expect_parcel, &small);
    expect_ok(finish_when_ready(RP_SENDING));

    /* Closing takes the started one back, and delivers those behind it. */
    expect_ok(rp_channel_start_send(me.channel, data, large.length));
    send_parcel(&small);
    expect_ok(party_close_channel(NULL));
    SIDE_CALL(peer, expect_parcel, &small);
    memory_put(data, true);
    part(peer);
}

/* With a window of 2, only batches can hold so many. One is half read when the path fails. */
static void small_messages_wait_in_batches(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    const struct parcel parcels[] = {{.length = 9, .count = 1000}, {.count = 3}, {.length = 2048}};
    for (size_t i = 0; i < COUNT_OF(parcels); i++)
        send_parcel((void *)&parcels[i]);
    SIDE_CALL(peer, expect_parcel, (&(struct parcel){.length = 9, .count = 10}));
    cut_path(NULL);
    SIDE_CALL(peer, expect_parcel, (&(struct parcel){.length = 9, .count = 990, .tag = 10}));
    SIDE_CALL(peer, expect_parcel, (&(struct parcel){.count = 3}));
    SIDE_CALL(peer, expect_parcel, (&(struct parcel){.length = 2048}));
    part(peer);
}

/* The offer of a large message may be seen before its withdrawal, so the buffer could hold it. */
static int expect_in_a_large_buffer(void *args)
{
    const struct parcel *parcel = args;
    uint8_t *data = memory_get(MIB, false);
    expect_equal(rp_channel_recv(me.channel, data, MIB, PATIENCE_MS), parcel->length);
    expect(matches(data, parcel->length, parcel->tag, 0));
    memory_put(data, false);
    return RP_OK;
}

static void cancel_ends_every_started_transfer(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel small = {.length = 5};
    uint8_t *data = memory_get(MIB, true);
    fill(data, MIB, 0, 0);
    expect_ok(rp_channel_start_sendv(me.channel, &(struct iovec){data, small.length}, 1));
    expect_ok(rp_channel_start_sendv(me.channel, &(struct iovec){data, MIB}, 1));
    expect_ok(rp_channel_start_sendv(me.channel, &(struct iovec){data, 1}, 1));
    send_parcel(&small);
    expect_ok(rp_channel_cancel(me.channel, RP_SENDING));
    expect_status(rp_hub_free(me.hub, data), RP_ERR_BUSY);
    expect_status(rp_channel_finish(me.channel, RP_SENDING), RP_ERR_CANCELED);
    expect_status(rp_channel_finish(me.channel, RP_SENDING), RP_ERR_CANCELED);
    expect_status(rp_channel_finish(me.channel, RP_SENDING), RP_ERR_STATE);
    SIDE_CALL(peer, expect_parcel, &small);
    SIDE_CALL(peer, expect_in_a_large_buffer, &small);

    /* A message that is too long for one started receive goes to the next. */
    for (size_t length = 4; length < 8; length++)
        expect_ok(rp_channel_start_recvv(me.channel, &(struct iovec){data, length}, 1));
    SIDE_CALL(peer, send_parcel, &small);
    expect_status(finish_when_ready(RP_RECEIVING), RP_ERR_LIMIT);
    expect_equal(finish_when_ready(RP_RECEIVING), small.length);
    expect_ok(party_close_channel(NULL));
    memory_put(data, true);
    part(peer);
}

static void bad_arguments(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.accept_here = true});
    struct iovec pieces[RP_CHANNEL_PIECES_MAX + 1] = {{peer, RP_MESSAGE_MAX}, {peer, 1}, {NULL, 1}};
    rp_ready ready;
    expect_status(rp_channel_sendv(me.channel, pieces, 2, 0), RP_ERR_LIMIT);
    expect_status(rp_channel_start_sendv(me.channel, pieces, 2), RP_ERR_LIMIT);
    expect_status(rp_channel_recvv(me.channel, pieces, 3, 0), RP_ERR_INVALID);
    expect_status(rp_channel_recvv(me.channel, pieces, COUNT_OF(pieces), 0), RP_ERR_LIMIT);
    expect_status(rp_channel_start_recvv(me.channel, NULL, 1), RP_ERR_INVALID);
    expect_status(rp_channel_watch(me.channel, 4, NULL), RP_ERR_INVALID);
    expect_status(rp_acceptor_watch(me.acceptor, RP_READY_OUT, NULL), RP_ERR_INVALID);
    expect_status(rp_hub_wait_ready(me.hub, &ready, 0, 0), RP_ERR_INVALID);
    expect_status(rp_hub_wait_ready(me.hub, &ready, 1, -2), RP_ERR_INVALID);
    expect_ok(rp_channel_sendv(me.channel, NULL, 0, PATIENCE_MS));
    SIDE_CALL(peer, expect_parcel, &(struct parcel){.length = 0});
    part(peer);
}

void add_server_cases(void)
{
    CASE("server", ready_list_follows_the_channel);
    CASE("server", ready_descriptor_loses_no_wake_up);
    CASE("server", ready_channels_take_turns);
    CASE("server", messages_in_pieces);
    suite_add("server.started_transfers_run_in_order/heap", started_transfers_run_in_order, NULL);
    suite_add("server.started_transfers_run_in_order/hub", started_transfers_run_in_order, "hub");
    CASE("server", small_messages_queue_behind_a_large_one);
    CASE("server", small_messages_wait_in_batches);
    CASE("server", cancel_ends_every_started_transfer);
    CASE("server", bad_arguments);
}
