/* Long transfers: what they may hold up, and what happens when their QP or memory goes midway. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "guards.h"
#include "mock.h"

/* More than the sockets' buffers hold while nobody reads. */
#define LONG_BYTES (16 * MIB)
#define OLD_BYTE 0x11U
#define NEW_BYTE 0x22U

/* ---- Two QPs on one connection ---- */

/* A pair that sends, and completes into the same CQ as `first`. */
static struct pair second_pair(const struct pair *first)
{
    static const struct variant sends = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
    const struct pair pair = PAIR(&sends, .requester.send_cq = first->requester.send_cq);
    expect_works(&pair, 0, SMALL);
    return pair;
}

static void a_long_transfer_is_overtaken(const void *argument)
{
    const struct pair slow = PAIR(argument, .size = LONG_BYTES);
    const struct pair quick = second_pair(&slow);
    const struct work long_work = pair_prepare(&slow, 1, 0, LONG_BYTES);
    const struct work short_work = pair_prepare(&quick, 2, 0, SMALL);
    /* So that the long transfer cannot finish before the short one is posted. */
    side_stop(side_peer());
    post_send(&slow.requester, long_work);
    post_send(&quick.requester, short_work);
    side_continue(side_peer());
    expect_done(&quick, 2, 0, SMALL);
    expect_done(&slow, 1, 0, LONG_BYTES);
}

static void a_send_that_lacks_a_receive_is_overtaken(const void *unused)
{
    (void)unused;
    const struct variant sends = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
    const struct pair stuck =
        PAIR(&sends, .size = MIB, .requester.tuning.rnr_retries = RP_RETRY_FOREVER);
    const struct pair quick = second_pair(&stuck);
    post_send(&stuck.requester, pair_work(&stuck, 1, 0, MIB));
    for (int i = 0; i < 8; i++)
        expect_works(&quick, 0, SMALL);
    post_receive(&stuck.responder, 1, buffer_sge(&stuck.remote, 0, MIB));
    expect_done(&stuck, 1, 0, MIB);
}

/* ---- Taking things away midway ---- */

enum removal { DEREGISTER, DESTROY_QP, DRAIN_QP };

static const char *const removal_names[] = {"deregistering", "destroying", "draining"};

static void take_away(enum removal removal, const struct mock *mock, const struct buffer *buffer)
{
    if (removal == DEREGISTER)
        buffer_deregister(buffer);
    else if (removal == DESTROY_QP)
        expect_ok(side_release(side_here(), mock->end.qp));
    else
        expect_ok(end_drain(&mock->end));
}

static void an_arriving_write_stops(const void *unused)
{
    (void)unused;
    for (enum removal removal = DEREGISTER; removal <= DRAIN_QP; removal++) {
        suite_step("%s", removal_names[removal]);
        const struct mock mock = mock_open((rp_qp_attr){0});
        const struct buffer target =
            buffer_create(side_here(), mock.end.pd, MEMORY_HEAP, FRAGMENT_MAX, ACCESS_ALL);
        const struct frame write = mock_request(&mock, RP_OP_WRITE, &target, FRAGMENT_MAX);
        expect(send_header(mock.fd, &write) && send_filler(mock.fd, FRAGMENT_MAX / 2));
        await_frame(mock.fd, HEARTBEAT);
        take_away(removal, &mock, &target);
        expect(send_filler(mock.fd, FRAGMENT_MAX / 2));
        expect_answers(mock.fd, removal == DEREGISTER ? "NAK 4" : "NAK 0");
        expect_intact_around(&target, 0, FRAGMENT_MAX / 2);
        socket_reset(mock.fd);
    }
}

static struct buffer long_source(const struct mock *mock)
{
    const struct buffer source =
        buffer_create(side_here(), mock->end.pd, MEMORY_HEAP, LONG_BYTES, ACCESS_ALL);
    memset(source.data, OLD_BYTE, LONG_BYTES);
    return source;
}

/* The program uses the buffer for something else, and none of that may reach the peer. Returns the
 * first NAK that follows the data; a probe sees to it that there is one. */
static struct frame reuse_and_read_on(const struct mock *mock, const struct buffer *source,
                                      bool probe)
{
    struct frame frame = {{[TYPE] = PROBE}};
    memset(source->data, NEW_BYTE, LONG_BYTES);
    expect(!probe || send_frame(mock->fd, &frame));
    do {
        expect(receive_frame(mock->fd, &frame));
        expect(memchr(last_payload, NEW_BYTE, frame.at[LENGTH]) == NULL);
    } while (frame.at[TYPE] != NAK);
    expect_answers(mock->fd, "");
    return frame;
}

static void a_leaving_send_stops(const void *unused)
{
    (void)unused;
    for (enum removal removal = DEREGISTER; removal <= DRAIN_QP; removal++) {
        suite_step("%s", removal_names[removal]);
        const struct mock mock = mock_open((rp_qp_attr){0});
        const struct buffer source = long_source(&mock);
        post_send(&mock.end, work_create(1, RP_OP_SEND, buffer_sge(&source, 0, LONG_BYTES)));
        await_frame(mock.fd, REQUEST);
        take_away(removal, &mock, &source);
        reuse_and_read_on(&mock, &source, true);
        if (removal != DESTROY_QP)
            expect_sent(&mock.end, 1, removal == DEREGISTER ? RP_WC_LOC_PROT_ERR : RP_WC_FLUSH_ERR);
        socket_reset(mock.fd);
    }
}

/* A QP that has refused a request goes on answering the reads before it, but not once it is
 * drained.
 */
static void a_leaving_response_stops(const void *argument)
{
    const bool *has_failed = argument;
    for (enum removal removal = DEREGISTER; removal <= DRAIN_QP; removal++) {
        suite_step("%s", removal_names[removal]);
        const struct mock mock = mock_open((rp_qp_attr){0});
        const struct buffer source = long_source(&mock);
        const struct frame read = mock_request(&mock, RP_OP_READ, &source, LONG_BYTES);
        expect(send_frame(mock.fd, &read));
        await_frame(mock.fd, RESPONSE);
        if (*has_failed) {
            struct frame bad = read;
            bad.at[SEQUENCE]++;
            bad.at[KEY]++;
            expect(send_frame(mock.fd, &bad));
            expect_state(&mock.end, RP_QP_ERROR);
        }
        take_away(removal, &mock, &source);
        const struct frame nak = reuse_and_read_on(&mock, &source, false);
        expect_equal(nak.at[CODE], removal == DEREGISTER ? ACCESS : ABSENT);
        expect_equal(nak.at[SEQUENCE], read.at[SEQUENCE]);
        socket_reset(mock.fd);
    }
}

/* A new device has only this connection, and so tries to read it whether or not bytes have come. */
static void silence_within_a_payload_is_timed(const void *unused)
{
    (void)unused;
    char limit[32];
    snprintf(limit, sizeof limit, "%dms", scaled_ms(500));
    expect_ok(side_close(side_here()));
    expect_ok(rp_setting_set("stall_timeout", limit));
    const struct mock mock = mock_open((rp_qp_attr){0});
    expect_ok(rp_setting_set("stall_timeout", NULL));
    const struct buffer target =
        buffer_create(side_here(), mock.end.pd, MEMORY_HEAP, FRAGMENT_MAX, ACCESS_ALL);
    const struct frame write = mock_request(&mock, RP_OP_WRITE, &target, FRAGMENT_MAX);
    expect(send_header(mock.fd, &write) && send_filler(mock.fd, FRAGMENT_MAX / 2));
    await_frame(mock.fd, HEARTBEAT);
    post_send(&mock.end, work_create(1, RP_OP_SEND, (rp_sge){0}));
    const rp_wc wc = expect_sent(&mock.end, 1, RP_WC_RETRY_EXC_ERR);
    char cause[RP_TEXT_MAX];
    expect_ok(rp_qp_explain(mock.end.qp, &wc, cause, sizeof cause));
    expect(strstr(cause, "stall_timeout") != NULL);
    socket_reset(mock.fd);
    expect_ok(side_close(side_here()));
}

/* ---- Memory that is registered and gone ---- */

/* One fragment's worth, whose second quarter no longer has pages. An inaccessible mapping takes
 * their place, so that nothing else is put there. */
static struct buffer buffer_with_hole(const struct mock *mock)
{
    const struct buffer buffer =
        buffer_create(side_here(), mock->end.pd, MEMORY_ALLOCATED, FRAGMENT_MAX, ACCESS_ALL);
    expect(mmap(buffer.data + FRAGMENT_MAX / 4, FRAGMENT_MAX / 4, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    return buffer;
}

static void an_unmapped_target_fails_only_its_qp(const void *unused)
{
    (void)unused;
    static const rp_qp_type types[] = {RP_QP_RC, RP_QP_UC};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        const struct mock mock = mock_open((rp_qp_attr){.type = types[i]});
        const struct buffer target = buffer_with_hole(&mock);
        const struct frame write = mock_request(&mock, RP_OP_WRITE, &target, FRAGMENT_MAX);
        expect(send_frame(mock.fd, &write));
        expect_answers(mock.fd, types[i] == RP_QP_RC ? "NAK 5" : "ACK");
        expect_event(side_here(), RP_EVENT_QP_FATAL);
        char cause[RP_TEXT_MAX];
        expect_ok(rp_qp_explain(mock.end.qp, NULL, cause, sizeof cause));
        expect(strstr(cause, "no longer mapped") != NULL);
        socket_reset(mock.fd);
    }
}

static void an_unmapped_buffer_fails_its_request(const void *unused)
{
    (void)unused;
    struct mock mock = mock_open((rp_qp_attr){0});
    struct buffer buffer = buffer_with_hole(&mock);
    post_send(&mock.end, work_create(1, RP_OP_READ, buffer_sge(&buffer, 0, FRAGMENT_MAX)));
    struct frame response = mock_frame(&mock, RESPONSE, await_frame(mock.fd, REQUEST).at[SEQUENCE]);
    response.at[LENGTH] = response.at[TOTAL] = FRAGMENT_MAX;
    expect(send_frame(mock.fd, &response));
    expect_sent(&mock.end, 1, RP_WC_LOC_PROT_ERR);
    expect_answers(mock.fd, "");
    socket_reset(mock.fd);

    /* A frame that has started to leave cannot be finished, so its connection ends too. */
    mock = mock_open((rp_qp_attr){0});
    buffer = buffer_with_hole(&mock);
    post_send(&mock.end, work_create(2, RP_OP_SEND, buffer_sge(&buffer, 0, FRAGMENT_MAX)));
    await_hang_up(mock.fd);
    expect_sent(&mock.end, 2, RP_WC_LOC_PROT_ERR);
    socket_reset(mock.fd);
}

void add_transfer_cases(void)
{
    static const struct variant writes = {RP_OP_WRITE, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
    static const struct variant reads = {RP_OP_READ, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
    static const bool has_failed[] = {false, true};
    suite_add("turns.a_long_write_is_overtaken", a_long_transfer_is_overtaken, &writes);
    suite_add("turns.a_long_read_is_overtaken", a_long_transfer_is_overtaken, &reads);
    CASE("turns", a_send_that_lacks_a_receive_is_overtaken);
    CASE("midway", an_arriving_write_stops);
    CASE("midway", a_leaving_send_stops);
    suite_add("midway.a_leaving_response_stops", a_leaving_response_stops, &has_failed[0]);
    suite_add("midway.a_failed_qps_response_stops", a_leaving_response_stops, &has_failed[1]);
    CASE("midway", silence_within_a_payload_is_timed);
    CASE("unmapped", an_unmapped_target_fails_only_its_qp);
    CASE("unmapped", an_unmapped_buffer_fails_its_request);
}
