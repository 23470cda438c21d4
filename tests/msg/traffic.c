#include "traffic.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

static struct traffic plan;
static pthread_t threads[2];
static atomic_bool stopping;
static _Atomic uint64_t sent;
static _Atomic uint64_t received;

/* A channel ends with a message of this length, which is otherwise never drawn. */
#define LAST_LENGTH 13

static uint32_t draw_length(uint64_t *state)
{
    static const uint32_t bounds[] = {40, 40, 40, 300, 300, 9 * KIB, 70 * KIB, UINT32_MAX};
    const uint32_t bound = bounds[random_below(state, COUNT_OF(bounds))];
    const uint32_t length = random_below(state, 1 + (bound < plan.largest ? bound : plan.largest));
    return length == LAST_LENGTH ? 0 : length;
}

static int draw_timeout(uint64_t *state)
{
    const uint32_t choice = plan.impatient ? random_below(state, 3) : 2;
    return choice < 2 ? (int)choice : lending_timeout_ms();
}

static bool ran_out(int result, int timeout_ms)
{
    return (timeout_ms == 0 || timeout_ms == 1) &&
           result == (timeout_ms == 0 ? RP_ERR_AGAIN : RP_ERR_TIMEOUT);
}

static uint32_t send_some(uint8_t *data, uint32_t length, uint64_t tag, uint64_t offset,
                          uint64_t *dice)
{
    for (;;) {
        const int timeout_ms = draw_timeout(dice);
        fill(data, length, tag, offset);
        const int result = me.stream != NULL
                               ? rp_stream_write(me.stream, data, length, timeout_ms)
                               : rp_channel_send(me.channel, data, length, timeout_ms);
        memset(data, 0xee, length);
        if (!ran_out(result, timeout_ms))
            return (uint32_t)expect_ok(result);
    }
}

static uint32_t receive_some(uint8_t *data, uint32_t capacity, uint64_t *dice)
{
    for (;;) {
        const int timeout_ms = draw_timeout(dice);
        const int result = me.stream != NULL
                               ? rp_stream_read(me.stream, data, capacity, timeout_ms)
                               : rp_channel_recv(me.channel, data, capacity, timeout_ms);
        if (!ran_out(result, timeout_ms))
            return (uint32_t)expect_ok(result);
        memset(data, 0xee, capacity);
    }
}

static void *send_all(void *unused)
{
    uint8_t *buffers[2] = {memory_get(plan.largest, false), memory_get(plan.largest, true)};
    uint64_t lengths = plan.seed_out;
    uint64_t dice = ~plan.seed_out;
    for (uint64_t offset = 0; !stopping; sent++) {
        uint8_t *data = buffers[random_below(&dice, 2)];
        const uint32_t length = draw_length(&lengths);
        if (me.stream != NULL)
            offset += send_some(data, length, plan.seed_out, offset, &dice);
        else
            send_some(data, length, plan.seed_out + sent, 0, &dice);
        plan.sent = me.stream != NULL ? offset : sent + 1;
    }
    if (me.stream != NULL)
        expect_ok(rp_stream_shutdown(me.stream));
    else
        send_some(buffers[0], LAST_LENGTH, 0, 0, &dice);
    memory_put(buffers[0], false);
    memory_put(buffers[1], true);
    return unused;
}

static void *receive_all(void *unused)
{
    uint8_t *buffers[2] = {memory_get(plan.largest, false), memory_get(plan.largest, true)};
    uint64_t lengths = plan.seed_in;
    uint64_t dice = ~plan.seed_in;
    for (;; received++) {
        uint8_t *data = buffers[random_below(&dice, 2)];
        const uint32_t drawn = draw_length(&lengths);
        const bool partial = me.stream != NULL && drawn > 0 && random_below(&dice, 2) == 0;
        const uint32_t length = receive_some(data, partial ? drawn : plan.largest, &dice);
        if (length == (me.stream != NULL ? 0 : LAST_LENGTH))
            break;
        if (me.stream != NULL) {
            expect(matches(data, length, plan.seed_in, plan.received));
            plan.received += length;
        } else {
            expect_equal(length, drawn);
            expect(matches(data, length, plan.seed_in + plan.received++, 0));
        }
    }
    memory_put(buffers[0], false);
    memory_put(buffers[1], true);
    return unused;
}

int traffic_start(void *args)
{
    plan = *(struct traffic *)args;
    stopping = false;
    sent = 0;
    received = 0;
    expect(pthread_create(&threads[0], NULL, send_all, NULL) == 0);
    expect(pthread_create(&threads[1], NULL, receive_all, NULL) == 0);
    return RP_OK;
}

int traffic_stop(void *args)
{
    stopping = true;
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    *(struct traffic *)args = plan;
    return RP_OK;
}

void traffic_begin(struct side *peer, struct traffic traffic)
{
    traffic.seed_out = suite_options.seed;
    traffic.seed_in = suite_options.seed + 1000003;
    traffic_start(&traffic);
    traffic.seed_out = traffic.seed_in;
    traffic.seed_in = suite_options.seed;
    SIDE_CALL(peer, traffic_start, &traffic);
}

void traffic_await(uint64_t messages)
{
    const uint64_t goals[2] = {sent + messages, received + messages};
    uint64_t done = 0;
    for (int64_t deadline = 0; sent < goals[0] || received < goals[1]; sleep_us(100)) {
        const uint64_t now = (sent < goals[0] ? sent : 0) + (received < goals[1] ? received : 0);
        if (deadline == 0 || now != done)
            deadline = now_ms() + PATIENCE_MS;
        done = now;
        if (now_ms() > deadline)
            await_dump("that traffic flows");
    }
}

void traffic_end(struct side *peer)
{
    struct traffic mine = {0};
    struct traffic theirs = {0};
    side_start(peer, traffic_stop, &theirs, sizeof theirs);
    traffic_stop(&mine);
    side_finish(peer, &theirs, sizeof theirs);
    expect(mine.sent > 0 && theirs.sent > 0);
    expect_equal(mine.received, theirs.sent);
    expect_equal(theirs.received, mine.sent);
}
