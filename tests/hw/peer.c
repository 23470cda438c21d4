/* One end of a connection between two nodes, for the scenarios that disturb the wire between them.
 *
 * Usage: hw_peer traffic|lossy|crossed|orphan listen|connect ADDRESS ROUNDS
 *
 * It keeps the device open until its input ends, because a lost disconnect request is sent again
 * only while the device is open.
 */
#include <rdmaproxy/rdmaproxy.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    PATIENCE_MS = 120000,
    BLOCK = 24 * 1024 + 13, /* Several packets at any MTU, and a short last one. */
    /* Each packet that goes astray uses up one of its request's six retries, so on a bad wire a
     * request of many packets would fail now and then. This is three at an MTU of 1024. */
    LOSSY_BLOCK = 2 * 1024 + 13,
    STEPS = 16,             /* At most. */
    WIRE_DELAY_US = 200000, /* What the crossed-disconnects scenario adds in each direction. */
};

struct memory {
    uint64_t counter;
    uint64_t fetched;
    uint8_t source[BLOCK];
    uint8_t target[BLOCK];
    uint8_t inbox[STEPS + 1][BLOCK];
};

struct window {
    uint64_t addr;
    uint64_t rkey;
};

struct peer {
    const char *address;
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr;
    struct memory *memory;
    rp_listener *listener; /* Null on the side that connects. */
    rp_cq *sends;
    rp_cq *receives;
    rp_qp *qp;
    struct window remote;
    uint32_t round;
    uint32_t length; /* Of each block. */
    uint32_t steps;
};

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define MUST(call) EXPECT((call) >= 0)
#define FIELD(name) offsetof(struct memory, name)

static void expect(bool holds, const char *text, int line)
{
    if (holds)
        return;
    fprintf(stderr, "hw_peer: line %d: %s failed. Last error: %s\n", line, text, rp_last_error());
    exit(1);
}

static uint8_t pattern(const struct peer *peer, uint32_t step, uint32_t index)
{
    return (uint8_t)(((index + 7919 * (peer->round * STEPS + step)) * 2654435761U) >> 24);
}

static bool holds_pattern(const struct peer *peer, uint32_t step, const uint8_t *block)
{
    for (uint32_t i = 0; i < peer->length; i++) {
        if (block[i] != pattern(peer, step, i))
            return false;
    }
    return true;
}

static rp_wc next_completion(rp_cq *cq)
{
    rp_wc wc;
    EXPECT(rp_cq_wait(cq, &wc, 1, PATIENCE_MS) == 1);
    return wc;
}

static rp_wc_status try_operation(struct peer *peer, rp_opcode opcode, size_t local, size_t remote)
{
    bool atomic = opcode == RP_OP_FETCH_ADD;
    rp_sge sge = rp_mr_sge(peer->mr, local, atomic ? sizeof(uint64_t) : peer->length);
    rp_send_wr wr = {.sges = &sge, .sge_count = 1, .opcode = opcode, .operand = atomic};
    if (opcode != RP_OP_SEND) {
        wr.remote_addr = peer->remote.addr + remote;
        wr.rkey = (uint32_t)peer->remote.rkey;
    }
    MUST(rp_post_send(peer->qp, &wr, 1, NULL));
    return next_completion(peer->sends).status;
}

static void operate(struct peer *peer, rp_opcode opcode, size_t local, size_t remote)
{
    rp_wc_status status = try_operation(peer, opcode, local, remote);
    if (status != RP_WC_SUCCESS)
        fprintf(stderr, "%s: %s\n", rp_opcode_name(opcode), rp_wc_status_text(status));
    EXPECT(status == RP_WC_SUCCESS);
}

static void create_qp(struct peer *peer)
{
    memset(peer->memory, 0, sizeof *peer->memory);
    rp_qp_attr attr = {.size = sizeof attr,
                       .flags = RP_QP_SIGNAL_ALL,
                       .send_cq = peer->sends,
                       .recv_cq = peer->receives};
    MUST(rp_qp_create(peer->pd, &attr, &peer->qp));
    for (uint32_t i = 0; i <= STEPS; i++) {
        rp_sge sge = rp_mr_sge(peer->mr, FIELD(inbox) + (size_t)i * BLOCK, BLOCK);
        MUST(rp_post_recv(peer->qp, &(rp_recv_wr){.id = i, .sges = &sge, .sge_count = 1}, 1, NULL));
    }
}

static void establish(struct peer *peer)
{
    create_qp(peer);
    struct window local = {rp_mr_addr(peer->mr), rp_mr_rkey(peer->mr)};
    rp_conn_attr attr = {.size = sizeof attr,
                         .private_data = &local,
                         .private_data_length = sizeof local,
                         .timeout_ms = PATIENCE_MS};
    if (peer->listener) {
        rp_request *request;
        MUST(rp_listener_wait(peer->listener, &request, PATIENCE_MS));
        MUST(rp_accept(request, peer->qp, &attr));
    } else {
        MUST(rp_connect(peer->qp, peer->address, &attr));
    }
    rp_conn_info info = {.size = sizeof info};
    MUST(rp_conn_query(peer->qp, &info));
    memcpy(&peer->remote, info.private_data, sizeof peer->remote);
}

/* Counts the disconnect events: it waits for a first one, and takes whatever else is queued. */
static uint32_t count_disconnects(struct peer *peer, int timeout_ms)
{
    uint32_t count = 0;
    rp_event event;
    while (rp_event_wait(rp_device_events(peer->device), &event, count ? 0 : timeout_ms) == RP_OK)
        count += event.type == RP_EVENT_DISCONNECTED;
    return count;
}

/* However the connection ended, each unused receive flushes once and in order. */
static void tear_down(struct peer *peer, uint32_t received)
{
    MUST(rp_qp_drain(peer->qp, PATIENCE_MS));
    for (uint32_t i = received; i <= STEPS; i++) {
        rp_wc wc = next_completion(peer->receives);
        EXPECT(wc.status == RP_WC_FLUSH_ERR && wc.id == i);
    }
    rp_wc extra;
    EXPECT(rp_cq_poll(peer->receives, &extra, 1) == 0 && rp_cq_poll(peer->sends, &extra, 1) == 0);
    MUST(rp_qp_destroy(peer->qp));
}

/* The counter shows that a repeated packet does not repeat its operation. */
static void drive_traffic(struct peer *peer)
{
    for (uint32_t step = 0; step < peer->steps; step++) {
        for (uint32_t i = 0; i < peer->length; i++)
            peer->memory->source[i] = pattern(peer, step, i);
        operate(peer, RP_OP_WRITE, FIELD(source), FIELD(target));
        operate(peer, RP_OP_READ, FIELD(target), FIELD(target));
        EXPECT(holds_pattern(peer, step, peer->memory->target));
        operate(peer, RP_OP_FETCH_ADD, FIELD(fetched), FIELD(counter));
        EXPECT(peer->memory->fetched == step);
        operate(peer, RP_OP_SEND, FIELD(source), 0);
    }
}

static void check_traffic(struct peer *peer)
{
    for (uint32_t step = 0; step < peer->steps; step++) {
        rp_wc wc = next_completion(peer->receives);
        EXPECT(wc.status == RP_WC_SUCCESS && wc.id == step && wc.length == peer->length);
        EXPECT(holds_pattern(peer, step, peer->memory->inbox[step]));
    }
    EXPECT(peer->memory->counter == peer->steps);
    EXPECT(holds_pattern(peer, peer->steps - 1, peer->memory->target));
}

static void run_traffic(struct peer *peer)
{
    if (peer->listener) {
        check_traffic(peer);
    } else {
        drive_traffic(peer);
        MUST(rp_disconnect(peer->qp));
    }
    EXPECT(count_disconnects(peer, PATIENCE_MS) == 1);
    tear_down(peer, peer->listener ? peer->steps : 0);
}

/* The sender's completion comes one wire delay after the receiver's. The receiver waits that long,
 * so both disconnect together and their requests pass each other on the wire. */
static void run_crossed(struct peer *peer)
{
    if (peer->listener) {
        EXPECT(next_completion(peer->receives).status == RP_WC_SUCCESS);
        usleep(WIRE_DELAY_US);
    } else {
        operate(peer, RP_OP_SEND, FIELD(source), 0);
    }
    MUST(rp_disconnect(peer->qp));
    EXPECT(count_disconnects(peer, PATIENCE_MS) == 1);
    EXPECT(count_disconnects(peer, 3 * WIRE_DELAY_US / 1000) == 0);
    tear_down(peer, peer->listener ? 1 : 0);
}

/* The listener's node loses power once it has printed its line. */
static void run_orphan(struct peer *peer)
{
    if (peer->listener) {
        check_traffic(peer);
        puts("traffic flows");
        fflush(stdout);
        for (;;)
            pause();
    }
    drive_traffic(peer);
    rp_wc_status status;
    while ((status = try_operation(peer, RP_OP_WRITE, FIELD(source), FIELD(source))) ==
           RP_WC_SUCCESS)
        usleep(10000);
    EXPECT(status == RP_WC_RETRY_EXC_ERR);
    MUST(rp_disconnect(peer->qp));
    EXPECT(count_disconnects(peer, PATIENCE_MS) == 1);
    tear_down(peer, 0);

    create_qp(peer);
    rp_conn_attr attr = {.size = sizeof attr, .timeout_ms = 1000};
    rp_status again = rp_connect(peer->qp, peer->address, &attr);
    EXPECT(again == RP_ERR_TIMEOUT || again == RP_ERR_UNREACHABLE);
    printf("connecting again: %s\n", rp_last_error());
    tear_down(peer, 0);
}

static void open_peer(struct peer *peer, bool listens)
{
    uint32_t access = RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ |
                      RP_ACCESS_REMOTE_ATOMIC;
    MUST(rp_device_open(NULL, NULL, &peer->device));
    MUST(rp_pd_create(peer->device, &peer->pd));
    MUST(rp_mr_alloc(peer->pd, sizeof *peer->memory, access, &peer->mr));
    peer->memory = rp_mr_data(peer->mr);
    MUST(rp_cq_create(peer->device, NULL, &peer->sends));
    MUST(rp_cq_create(peer->device, NULL, &peer->receives));
    if (listens)
        MUST(rp_listen(peer->device, peer->address, NULL, &peer->listener));
}

static void close_peer(struct peer *peer)
{
    MUST(rp_listener_destroy(peer->listener));
    MUST(rp_cq_destroy(peer->receives));
    MUST(rp_cq_destroy(peer->sends));
    MUST(rp_mr_destroy(peer->mr));
    MUST(rp_pd_destroy(peer->pd));
    MUST(rp_device_close(peer->device));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(struct peer *peer);
        uint32_t length;
        uint32_t steps;
    } tests[] = {{"traffic", run_traffic, BLOCK, 4},
                 {"lossy", run_traffic, LOSSY_BLOCK, STEPS},
                 {"crossed", run_crossed, BLOCK, 1},
                 {"orphan", run_orphan, BLOCK, 4}};

    for (size_t i = 0; argc == 5 && i < sizeof tests / sizeof *tests; i++) {
        unsigned long rounds = strtoul(argv[4], NULL, 10);
        if (strcmp(argv[1], tests[i].name) != 0 || rounds == 0)
            continue;
        struct peer peer = {.address = argv[3], .length = tests[i].length, .steps = tests[i].steps};
        open_peer(&peer, strcmp(argv[2], "listen") == 0);
        for (; peer.round < rounds; peer.round++) {
            establish(&peer);
            tests[i].run(&peer);
        }
        while (getchar() != EOF) {
        }
        close_peer(&peer);
        printf("%s: %" PRIu32 " connections came and went\n", argv[1], peer.round);
        return 0;
    }
    fputs("usage: hw_peer traffic|lossy|crossed|orphan listen|connect ADDRESS ROUNDS\n", stderr);
    return 2;
}
