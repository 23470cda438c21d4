#include "perf_plan.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "common/touch.h"

const struct perf_test_info perf_tests[PERF_TEST_COUNT] = {
    [PERF_SEND_LAT] = {"send-lat", PERF_PING_PONG, RP_OP_SEND, false},
    [PERF_SEND_BW] = {"send-bw", PERF_FLOOD, RP_OP_SEND, false},
    [PERF_WRITE_LAT] = {"write-lat", PERF_PING_PONG, RP_OP_WRITE, false},
    [PERF_WRITE_BW] = {"write-bw", PERF_FLOOD, RP_OP_WRITE, false},
    [PERF_READ_LAT] = {"read-lat", PERF_FETCH, RP_OP_READ, false},
    [PERF_READ_BW] = {"read-bw", PERF_FLOOD, RP_OP_READ, false},
    [PERF_ATOMIC_LAT] = {"atomic-lat", PERF_FETCH, RP_OP_FETCH_ADD, false},
    [PERF_MSG_LAT] = {"msg-lat", PERF_PING_PONG, RP_OP_SEND, true},
    [PERF_MSG_BW] = {"msg-bw", PERF_FLOOD, RP_OP_SEND, true},
    [PERF_STREAM_BW] = {"stream-bw", PERF_FLOOD, RP_OP_SEND, true},
    [PERF_RPC] = {"rpc", PERF_FLOOD, RP_OP_SEND, true},
};

/* A message is these little-endian 64-bit words, then the text. */
enum word {
    KIND,
    TEST,
    SIZE,
    QPS,
    DEPTH,
    BATCH,
    OPTIONS,
    ADDR,
    RKEY,
    NOT_HEAP,
    COUNT,
    SPARE,
    WORD_COUNT
};
enum option {
    HEAP = 1,
    SLEEP = 2,
    SINGLE_THREAD = 4,
    VERIFY = 8,
    TOUCH = 16,
    DESCRIPTORS = 32,
    MOVED = 64,
    ALL_OPTIONS = 127
};

_Static_assert(WORD_COUNT * sizeof(uint64_t) + PERF_TEXT_SIZE == PERF_MESSAGE_SIZE, "wire layout");

void perf_plan_complete(struct perf_plan *plan)
{
    const uint64_t bytes_in_flight = 32 << 20;
    const uint32_t requests_in_flight = 4096;
    const uint32_t busy_qps = perf_plan_busy_qps(plan);
    uint32_t depth = perf_plan_shape(plan) == PERF_FLOOD ? 512 : 64;

    if (plan->touch)
        plan->depth = touch_buffers(plan->size);
    if (plan->depth != 0)
        return;
    while (depth > 2 && ((uint64_t)depth * busy_qps > requests_in_flight ||
                         (uint64_t)depth * busy_qps * plan->size > bytes_in_flight))
        depth /= 2;
    plan->depth = depth > plan->batch ? depth : plan->batch;
}

static bool within(const char *what, uint64_t value, uint64_t min, uint64_t max)
{
    if (value >= min && value <= max)
        return true;
    rp_fail(RP_ERR_LIMIT, "%s must be %" PRIu64 " to %" PRIu64 ", not %" PRIu64, what, min, max,
            value);
    return false;
}

rp_status perf_plan_check(const struct perf_plan *plan)
{
    /* A ping-pong needs a second receive, as it reposts the first only after answering. */
    const uint32_t min_depth = perf_plan_shape(plan) == PERF_PING_PONG ? 2 : 1;
    const uint64_t in_flight = (uint64_t)plan->depth * perf_plan_busy_qps(plan);
    const uint64_t max_size = perf_tests[plan->test].on_hub ? RP_MESSAGE_MAX : PERF_MAX_SIZE;

    if (!within("the size", plan->size, 1, max_size) ||
        !within("the number of QPs", plan->qps, 1, PERF_MAX_QPS) ||
        !within("the depth", plan->depth, min_depth, PERF_MAX_DEPTH) ||
        !within("the batch", plan->batch, 1, PERF_MAX_BATCH) ||
        !within("the depth times the number of QPs", in_flight, 1, PERF_MAX_IN_FLIGHT))
        return RP_ERR_LIMIT;
    if (plan->batch > plan->depth)
        return rp_fail(RP_ERR_LIMIT, "a batch of %u does not fit a depth of %u", plan->batch,
                       plan->depth);
    if (plan->verify && !within("with --verify, the bytes in flight (size times depth times QPs)",
                                in_flight * plan->size, 1, PERF_MAX_VERIFY_BYTES))
        return RP_ERR_LIMIT;
    if (plan->touch && perf_tests[plan->test].opcode != RP_OP_SEND)
        return rp_fail(RP_ERR_INVALID, "--touch is for the tests of sends, channels and streams");
    if (plan->touch && (plan->verify || plan->qps != 1 || plan->batch != 1 ||
                        plan->depth != touch_buffers(plan->size)))
        return rp_fail(RP_ERR_INVALID, "--touch goes with none of --verify, --qps and --batch");
    if (plan->test == PERF_RPC && !within("an RPC's size", plan->size, 1, RP_HUB_FRAME_SIZE))
        return RP_ERR_LIMIT;
    if (plan->test == PERF_RPC ? plan->touch : plan->descriptors)
        return rp_fail(RP_ERR_INVALID, "only rpc takes --descriptors, and it takes no --touch");
    if (plan->test == PERF_ATOMIC_LAT && plan->size != sizeof(uint64_t))
        return rp_fail(RP_ERR_INVALID, "an atomic operation is 8 bytes, not %u", plan->size);
    return RP_OK;
}

void perf_message_encode(const struct perf_message *message, uint8_t wire[PERF_MESSAGE_SIZE])
{
    const struct perf_plan *plan = &message->plan;
    uint64_t words[WORD_COUNT] = {
        [KIND] = message->kind,
        [TEST] = plan->test,
        [SIZE] = plan->size,
        [QPS] = plan->qps,
        [DEPTH] = plan->depth,
        [BATCH] = plan->batch,
        [OPTIONS] = (plan->heap ? HEAP : 0U) | (plan->sleep ? SLEEP : 0U) |
                    (plan->single_thread ? SINGLE_THREAD : 0U) | (plan->verify ? VERIFY : 0U) |
                    (plan->touch ? TOUCH : 0U) | (plan->descriptors ? DESCRIPTORS : 0U) |
                    (plan->moved ? MOVED : 0U),
        [ADDR] = message->target.addr,
        [RKEY] = message->target.rkey,
        [NOT_HEAP] = message->target.not_heap,
        [COUNT] = message->count,
    };

    for (size_t i = 0; i < WORD_COUNT; i++)
        words[i] = htole64(words[i]);
    memcpy(wire, words, sizeof(words));
    memcpy(wire + sizeof(words), message->text, PERF_TEXT_SIZE);
}

static rp_status decode_plan(const uint64_t words[WORD_COUNT], struct perf_plan *plan)
{
    if (words[TEST] >= PERF_TEST_COUNT || words[OPTIONS] > ALL_OPTIONS ||
        (words[SIZE] | words[QPS] | words[DEPTH] | words[BATCH]) > UINT32_MAX)
        return rp_fail(RP_ERR_PROTOCOL, "the client asks for a test that this version lacks");
    *plan = (struct perf_plan){
        .test = (enum perf_test)words[TEST],
        .size = (uint32_t)words[SIZE],
        .qps = (uint32_t)words[QPS],
        .depth = (uint32_t)words[DEPTH],
        .batch = (uint32_t)words[BATCH],
        .heap = words[OPTIONS] & HEAP,
        .moved = words[OPTIONS] & MOVED,
        .sleep = words[OPTIONS] & SLEEP,
        .single_thread = words[OPTIONS] & SINGLE_THREAD,
        .verify = words[OPTIONS] & VERIFY,
        .touch = words[OPTIONS] & TOUCH,
        .descriptors = words[OPTIONS] & DESCRIPTORS,
    };
    return perf_plan_check(plan);
}

rp_status perf_message_decode(const uint8_t *wire, size_t length, struct perf_message *message)
{
    uint64_t words[WORD_COUNT];

    if (length != PERF_MESSAGE_SIZE)
        return rp_fail(RP_ERR_PROTOCOL, "the peer sent a control message of %zu bytes", length);
    memcpy(words, wire, sizeof(words));
    for (size_t i = 0; i < WORD_COUNT; i++)
        words[i] = le64toh(words[i]);
    if (words[KIND] < PERF_PLAN || words[KIND] > PERF_FAILED)
        return rp_fail(RP_ERR_PROTOCOL, "the peer sent a control message of an unknown kind");

    *message = (struct perf_message){
        .kind = (enum perf_message_kind)words[KIND],
        .target = {words[ADDR], (uint32_t)words[RKEY], words[NOT_HEAP] != 0},
        .count = words[COUNT],
    };
    memcpy(message->text, wire + sizeof(words), PERF_TEXT_SIZE - 1);
    if (message->kind == PERF_BEGIN && !within("the count", message->count, 1, PERF_MAX_COUNT))
        return RP_ERR_LIMIT;
    return message->kind == PERF_PLAN ? decode_plan(words, &message->plan) : RP_OK;
}
