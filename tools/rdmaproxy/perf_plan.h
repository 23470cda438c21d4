/* What `rdmaproxy perf` measures, and the messages by which its two sides agree on it. */
#ifndef RP_TOOLS_PERF_PLAN_H
#define RP_TOOLS_PERF_PLAN_H

#include <rdmaproxy/rdmaproxy.h>

#define PERF_MAX_SIZE (UINT64_C(1) << 31)
#define PERF_MAX_COUNT (UINT64_C(1) << 40)
#define PERF_MAX_QPS 65536
#define PERF_MAX_DEPTH 16384
#define PERF_MAX_BATCH 256
#define PERF_MAX_IN_FLIGHT (UINT64_C(1) << 20)    /* requests, over all QPs */
#define PERF_MAX_VERIFY_BYTES (UINT64_C(1) << 32) /* in flight, as each needs its own buffer */

enum perf_test {
    PERF_SEND_LAT,
    PERF_SEND_BW,
    PERF_WRITE_LAT,
    PERF_WRITE_BW,
    PERF_READ_LAT,
    PERF_READ_BW,
    PERF_ATOMIC_LAT,
    PERF_MSG_LAT,
    PERF_MSG_BW,
    PERF_STREAM_BW,
    PERF_RPC,
    PERF_TEST_COUNT
};

enum perf_shape {
    PERF_PING_PONG, /* the sides take turns; latency is half the round trip */
    PERF_FETCH,     /* one request at a time; latency is post to completion */
    PERF_FLOOD      /* one way, with many requests in flight */
};

struct perf_test_info {
    const char *name;
    enum perf_shape shape;
    rp_opcode opcode;
    bool on_hub; /* a channel or a stream, which manages its own QP */
};

extern const struct perf_test_info perf_tests[PERF_TEST_COUNT];

/* One test at one size. */
struct perf_plan {
    enum perf_test test;
    uint32_t size;
    uint32_t qps;
    uint32_t depth; /* requests in flight on each busy QP */
    uint32_t batch; /* requests in each post */
    bool heap;      /* register malloc's memory, not the device's */
    bool moved;     /* and move its pages */
    bool sleep;
    bool single_thread;
    bool verify;
    bool descriptors; /* rpc: epoll on a descriptor for each channel, not the hub's ready list */
    bool touch; /* write what is sent and read what arrives, in `depth` buffers taken in turn */
};

static inline enum perf_shape perf_plan_shape(const struct perf_plan *plan)
{
    return perf_tests[plan->test].shape;
}

static inline uint32_t perf_plan_busy_qps(const struct perf_plan *plan)
{
    return perf_plan_shape(plan) == PERF_FLOOD ? plan->qps : 1;
}

/* Chooses `depth` if it is zero. */
void perf_plan_complete(struct perf_plan *plan);
rp_status perf_plan_check(const struct perf_plan *plan);

/* The client asks, and the listener answers each message with PERF_OK. Either may send
 * PERF_FAILED at any time. */
enum perf_message_kind {
    PERF_PLAN = 1, /* set up for `plan`, and accept its QPs after answering */
    PERF_BEGIN,    /* serve `count` operations after answering */
    PERF_END,      /* they are complete; the answer's `count` is the listener's CPU time in ns */
    PERF_BYE,
    PERF_OK,
    PERF_FAILED
};

/* Memory that the other side may reach. */
struct perf_target {
    uint64_t addr;
    uint32_t rkey;
    bool not_heap; /* --mem malloc was asked for, but the device lets no peer reach such memory */
};

#define PERF_TEXT_SIZE 416
#define PERF_MESSAGE_SIZE 512

struct perf_message {
    enum perf_message_kind kind;
    struct perf_plan plan;
    struct perf_target target;
    uint64_t count;
    char text[PERF_TEXT_SIZE];
};

void perf_message_encode(const struct perf_message *message, uint8_t wire[PERF_MESSAGE_SIZE]);
/* What it accepts is safe to act on: the plan and the count are within their limits. */
rp_status perf_message_decode(const uint8_t *wire, size_t length, struct perf_message *message);

#endif
