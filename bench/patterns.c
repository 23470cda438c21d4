/* Habits of existing verbs programs, between two processes on the default device, as one line of
 * JSON. Requests are built at each post and signalled, and every object is thread-safe.
 *
 *     patterns PATTERN CPU-A CPU-B MILLISECONDS       (a CPU may be "any")
 */
#include <stdlib.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"
#include "common/json.h"
#include "common/touch.h"
#include "support/scatter.h"
#include "support/support.h"

#define SIZE 8U
#define DEPTH 256U
#define SLOT 64U /* of a message, with room for a datagram's GRH */
#define POLL_BATCH 16

enum { CREDIT = DEPTH / 4 }; /* messages that one answer makes room for */

struct pattern {
    const char *name;
    bench_pass pass;
    double messages; /* in one operation */
    rp_qp_type type;
    bool heap;
    bool armed_cq; /* see add_armed_cq() */
    size_t pool;
};

/* What the other side needs to know. */
struct address {
    rp_endpoint endpoint;
    uint64_t addr;
    uint32_t rkey;
};

struct side {
    const struct pattern *pattern;
    bool answers;
    rp_cq *cq;
    rp_qp *qp;
    rp_ah *ah;
    rp_mr *messages; /* DEPTH slots to send from, then DEPTH to receive into */
    rp_mr *pool;     /* what the peer writes or reads */
    rp_mr *sink;
    struct address peer;
    uint64_t posted;
    uint64_t completed;
    uint64_t sent;
    uint64_t arrived;
    uint64_t taken;
    uint64_t random;
};

static void poll_once(struct side *side)
{
    rp_wc wcs[POLL_BATCH];
    const int count = bench_check(rp_cq_poll(side->cq, wcs, POLL_BATCH));

    for (int i = 0; i < count; i++) {
        if (wcs[i].status != RP_WC_SUCCESS)
            exit(cli_fail("a request failed: %s", rp_wc_status_text(wcs[i].status)));
        if (wcs[i].opcode == RP_WC_RECV)
            side->arrived++;
        else
            side->completed++;
    }
}

static void await_outstanding(struct side *side, uint64_t most)
{
    while (side->posted - side->completed > most)
        poll_once(side);
}

static void post(struct side *side, rp_opcode opcode, rp_sge sge, uint64_t offset)
{
    const rp_send_wr wr = {.sges = &sge,
                           .sge_count = 1,
                           .opcode = opcode,
                           .flags = RP_SEND_SIGNALED,
                           .remote_addr = side->peer.addr + offset,
                           .rkey = side->peer.rkey,
                           .remote_qp = side->peer.endpoint.qp_num,
                           .ah = side->ah};

    bench_check(rp_post_send(side->qp, &wr, 1, NULL));
    side->posted++;
}

/* Waits for a free slot, and writes a message into it. */
static rp_sge fresh_message(struct side *side, uint64_t number)
{
    const size_t offset = side->posted % DEPTH * SLOT;

    await_outstanding(side, DEPTH - 1);
    touch_write((uint8_t *)rp_mr_data(side->messages) + offset, SIZE, number);
    return rp_mr_sge(side->messages, offset, SIZE);
}

static void produce(struct side *side)
{
    post(side, RP_OP_SEND, fresh_message(side, side->sent++), 0);
}

static void post_receive(const struct side *side, uint64_t number)
{
    const rp_sge sge = rp_mr_sge(side->messages, (DEPTH + number % DEPTH) * SLOT, SLOT);

    bench_check(rp_post_recv(side->qp, &(rp_recv_wr){.sges = &sge, .sge_count = 1}, 1, NULL));
}

static void consume(struct side *side)
{
    const uint8_t *data = (uint8_t *)rp_mr_data(side->messages) +
                          (DEPTH + side->taken % DEPTH) * SLOT + (side->ah ? RP_GRH_SIZE : 0);

    while (side->arrived == side->taken)
        poll_once(side);
    if (!touch_read(data, SIZE, side->taken))
        exit(cli_fail("a message was lost or arrived wrong"));
    post_receive(side, side->taken++);
}

static void ping_pong(void *argument, uint64_t count)
{
    struct side *side = argument;

    for (; count > 0; count--) {
        if (side->answers)
            consume(side);
        produce(side);
        if (!side->answers)
            consume(side);
    }
}

/* A datagram that finds no receive is dropped, so the receiver returns credits. An operation is one
 * credit's worth of messages. */
static void stream(void *argument, uint64_t count)
{
    struct side *side = argument;
    uint64_t unanswered = 0;

    for (; count > 0; count--) {
        for (uint32_t i = 0; i < CREDIT; i++)
            (side->answers ? consume : produce)(side);
        if (side->answers)
            produce(side);
        else if (unanswered == DEPTH / CREDIT - 1)
            consume(side);
        else
            unanswered++;
    }
    for (; unanswered > 0; unanswered--)
        consume(side);
}

/* The target polls its CQ until a send ends the pass. */
static void end_pass(struct side *side)
{
    (side->answers ? consume : produce)(side);
    await_outstanding(side, 0);
}

static void writes(void *argument, uint64_t count)
{
    struct side *side = argument;

    for (uint64_t i = 0; i < count && !side->answers; i++)
        post(side, RP_OP_WRITE, fresh_message(side, i), i % DEPTH * SIZE);
    end_pass(side);
    if (side->answers && !touch_read((uint8_t *)rp_mr_data(side->pool) + (count - 1) % DEPTH * SIZE,
                                     SIZE, count - 1))
        exit(cli_fail("the last write did not arrive"));
}

static void scattered_reads(void *argument, uint64_t count)
{
    struct side *side = argument;

    for (; count > 0 && !side->answers; count--) {
        struct scatter_read reads[SCATTER_BATCH];
        rp_sge sges[SCATTER_BATCH];
        rp_send_wr wrs[SCATTER_BATCH];

        scatter_plan(&side->random, reads);
        for (size_t i = 0; i < SCATTER_BATCH; i++) {
            sges[i] = rp_mr_sge(side->sink, reads[i].to, reads[i].length);
            wrs[i] = (rp_send_wr){.sges = &sges[i],
                                  .sge_count = 1,
                                  .opcode = RP_OP_READ,
                                  .flags = RP_SEND_SIGNALED,
                                  .remote_addr = side->peer.addr + reads[i].from,
                                  .rkey = side->peer.rkey};
        }
        bench_check(rp_post_send(side->qp, wrs, SCATTER_BATCH, NULL));
        side->posted += SCATTER_BATCH;
        await_outstanding(side, 0);
        if (!scatter_arrived(rp_mr_data(side->sink), reads))
            exit(cli_fail("a read brought the wrong bytes"));
    }
    end_pass(side);
}

static rp_mr *make_region(rp_pd *pd, bool heap, size_t length)
{
    const uint32_t access = RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ;
    rp_mr *mr;

    bench_check(heap ? rp_mr_register(pd, bench_heap(length), length, access, &mr)
                     : rp_mr_alloc(pd, length, access, &mr));
    return mr;
}

/* An idle QP ties an armed CQ to the polled one, as a program's event-driven control QP would. */
static void add_armed_cq(const struct side *side, rp_device *device, rp_pd *pd)
{
    rp_qp_attr attr = {.size = sizeof(attr), .recv_cq = side->cq};
    rp_qp *idle;

    bench_check(rp_cq_create(device, NULL, &attr.send_cq));
    bench_check(rp_qp_create(pd, &attr, &idle));
    bench_check(rp_cq_fd(attr.send_cq));
    bench_check(rp_cq_arm(attr.send_cq, RP_ARM_ANY));
}

static void open_side(struct side *side, int socket)
{
    const struct pattern *pattern = side->pattern;
    const rp_cq_attr cq_attr = {.size = sizeof(cq_attr), .depth = 2 * DEPTH};
    rp_qp_attr attr = {
        .size = sizeof(attr), .type = pattern->type, .send_depth = DEPTH, .recv_depth = DEPTH};
    rp_qp_info info = {.size = sizeof(info)};
    rp_device *device;
    rp_pd *pd;

    bench_check(rp_device_open(NULL, NULL, &device));
    bench_check(rp_pd_create(device, &pd));
    bench_check(rp_cq_create(device, &cq_attr, &side->cq));
    attr.send_cq = side->cq;
    bench_check(rp_qp_create(pd, &attr, &side->qp));
    bench_check(rp_qp_query(side->qp, &info));
    side->messages = make_region(pd, pattern->heap, (size_t)2 * DEPTH * SLOT);
    side->pool = make_region(pd, pattern->heap, pattern->pool + (size_t)DEPTH * SIZE);
    if (pattern->pool != 0) {
        scatter_fill(rp_mr_data(side->pool));
        side->sink = make_region(pd, pattern->heap, SCATTER_SINK);
    }
    for (uint32_t i = 0; i < DEPTH; i++)
        post_receive(side, i);

    const struct address ours = {info.local, rp_mr_addr(side->pool), rp_mr_rkey(side->pool)};

    bench_write(socket, &ours, sizeof(ours));
    bench_read(socket, &side->peer, sizeof(side->peer));

    const rp_ah_attr ah_attr = {
        .size = sizeof(ah_attr), .gid = side->peer.endpoint.gid, .lid = side->peer.endpoint.lid};

    bench_check(pattern->type == RP_QP_UD ? rp_ah_create(pd, &ah_attr, &side->ah)
                                          : rp_connect_endpoint(side->qp, &side->peer.endpoint));
    if (pattern->armed_cq)
        add_armed_cq(side, device, pd);
}

int main(int argc, char **argv)
{
    static const struct pattern patterns[] = {
        {"send-lat", ping_pong, 2, .type = RP_QP_RC},
        {"send-rate", stream, CREDIT, .type = RP_QP_RC},
        {"datagram-lat", ping_pong, 2, .type = RP_QP_UD},
        {"datagram-rate", stream, CREDIT, .type = RP_QP_UD},
        {"send-lat-beside-armed", ping_pong, 2, .armed_cq = true},
        {"writes", writes, 1, .heap = false},
        {"heap-writes", writes, 1, .heap = true},
        {"scattered-reads", scattered_reads, SCATTER_BATCH, .heap = true, .pool = SCATTER_POOL},
    };
    static struct side side;

    cli_set_name("patterns");
    for (size_t i = 0; argc == 5 && i < sizeof(patterns) / sizeof(patterns[0]); i++) {
        if (strcmp(argv[1], patterns[i].name) == 0)
            side.pattern = &patterns[i];
    }
    if (side.pattern == NULL) {
        fputs("Usage: patterns PATTERN CPU-A CPU-B MILLISECONDS\nPatterns:", stderr);
        for (size_t i = 0; i < sizeof(patterns) / sizeof(patterns[0]); i++)
            fprintf(stderr, " %s", patterns[i].name);
        fputs("\n", stderr);
        return CLI_USAGE;
    }

    const uint64_t milliseconds = bench_argument("MILLISECONDS", argv[4], 1, 60000);
    const struct bench_pair pair = bench_pair_start(argv[2], argv[3]);

    side.answers = pair.peer == 0;
    open_side(&side, pair.socket);

    const double rate = bench_pair_measure(&pair, milliseconds, side.pattern->pass, &side);
    struct json json = json_begin(stdout);

    json_double(&json, "msgs_per_s", rate * side.pattern->messages);
    json_end(&json);
    return cli_finish(CLI_DONE);
}
