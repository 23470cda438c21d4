/* Low resource limits: each works, or fails with an error message that names the limit. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "session.h"

struct limit {
    int resource;
    rlim_t value;
};

static int run_set_limit(void *args)
{
    const struct limit *limit = args;
    struct rlimit pair;
    expect(getrlimit((unsigned)limit->resource, &pair) == 0);
    pair.rlim_cur = limit->value < pair.rlim_max ? limit->value : pair.rlim_max;
    expect(setrlimit((unsigned)limit->resource, &pair) == 0);
    return 0;
}

static void set_limit(struct side *side, int resource, rlim_t value)
{
    struct limit limit = {resource, value};
    SIDE_CALL(side, run_set_limit, &limit);
}

static rp_status open_and_call(struct side *side, struct side *server)
{
    rp_status status = side_open(side);
    if (status == RP_OK)
        status = converse(side, server, 8);
    return status;
}

/* Raises a limit step by step until a whole session fits. */
static void climb(int resource, rlim_t first, rlim_t step, const char *cure)
{
    struct side *side = side_spawn();
    struct side *server = side_spawn();
    /* Work waits this long for a segment that cannot be mapped. */
    char stall_timeout[32];
    snprintf(stall_timeout, sizeof stall_timeout, "%dms", scaled_ms(1000));
    set_setting(side, "stall_timeout", stall_timeout);
    set_setting(server, "stall_timeout", stall_timeout);
    expect_ok(side_open(server));
    capture_log(side);
    expect_ok(open_and_call(side, server));
    expect_ok(side_close(side));
    const struct footprint before = footprint_of(side);
    const rlim_t base = resource == RLIMIT_AS       ? before.address_space
                        : resource == RLIMIT_NOFILE ? (rlim_t)before.descriptors
                                                    : 0;
    uint32_t failures = 0;
    for (rlim_t value = first;; value += step + value / 8, failures++) {
        suite_step("with a limit of %lu over the base", (unsigned long)value);
        set_limit(side, resource, base + value);
        const rp_status status = open_and_call(side, server);
        /* What fails on the library's own thread can only be explained in the log. */
        if (!has_logged(side, cure) && status != RP_OK &&
            strstr(rp_last_error(), "the test's own") == NULL)
            expect_mention(cure);
        expect_ok(side_close(side));
        set_limit(side, resource, RLIM_INFINITY);
        expect_no_growth(side, before);
        if (status == RP_OK) {
            printf("a session needs at most %lu\n", (unsigned long)value);
            break;
        }
    }
    expect(failures > 0);
}

static void descriptors(void)
{
    climb(RLIMIT_NOFILE, 0, 1, "ulimit -n");
}

static void address_space(void)
{
    if (SANITIZED)
        skip_because("a sanitizer cannot run with little address space");
    climb(RLIMIT_AS, 256 * KIB, 256 * KIB, "ulimit -v");
}

/* The send waits until the receiver can map one more segment of its peer's. */
static void expect_send_after_shortage(const struct pair *pair)
{
    struct side *side = pair->responder.side;
    const struct work work = pair_prepare(pair, 1, 0, MIB);
    post_send(&pair->requester, work);
    for (const int64_t deadline = now_ms() + PATIENCE_MS; !has_logged(side, "ulimit -v");)
        expect(now_ms() < deadline);
    set_limit(side, RLIMIT_AS, RLIM_INFINITY);
    expect_done(pair, 1, 0, MIB);
}

/* First for the segment that holds the peer's ring, and then for the one with its data. */
static void address_space_comes_back(void)
{
    if (SANITIZED)
        skip_because("a sanitizer cannot run with little address space");
    const struct variant variant = {RP_OP_SEND, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
    for (int connected = 0; connected < 2; connected++) {
        struct side *side = side_spawn();
        capture_log(side);
        expect_ok(open_and_call(side, side_peer())); /* gives it an arena for its own rings */
        const struct pair pair = PAIR(&variant, .size = MIB, .peer = side, .unconnected = true);
        if (connected)
            ends_connect_managed(&pair.requester, &pair.responder);
        /* There is room for a control block, and not for an arena. */
        set_limit(side, RLIMIT_AS, footprint_of(side).address_space + 40 * MIB);
        if (!connected)
            ends_connect_managed(&pair.requester, &pair.responder);
        expect_send_after_shortage(&pair);
    }
}

/* Going over this one raises SIGXFSZ, which would end the process. */
static void file_size(void)
{
    climb(RLIMIT_FSIZE, 64 * KIB, 256 * KIB, "ulimit -f");
}

static void threads(void)
{
    struct side *side = side_spawn();
    if (!drop_root(side, NOBODY) && geteuid() == 0)
        skip_because("the limit does not bind root, who cannot become another user here");
    set_limit(side, RLIMIT_NPROC, 1);
    expect_status(side_open(side), RP_ERR_NO_RESOURCES);
    expect_mention("ulimit -u");
    set_limit(side, RLIMIT_NPROC, RLIM_INFINITY);
    expect_ok(side_open(side));
}

static void no_locked_memory(void)
{
    struct side *sides[] = {side_spawn(), side_spawn()};
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        drop_root(sides[i], NOBODY);
        set_limit(sides[i], RLIMIT_MEMLOCK, 0);
        expect_ok(side_open(sides[i]));
    }
    expect_ok(converse(sides[0], sides[1], 8));
}

/* A server that cannot take a new peer must neither spin nor lose those it has. */
static void server_out_of_descriptors(void)
{
    struct side *server = side_spawn();
    struct side *client = side_spawn();
    char address[RP_ADDRESS_MAX];
    expect_ok(side_open(server));
    expect_ok(side_open(client));
    const struct variant variant = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
    const struct pair pair = PAIR(&variant, .peer = server, .managed = true);
    const struct end late = end_create(client, NULL, (rp_qp_attr){0});
    side_listen(server, address);
    clockid_t clock;
    struct timespec start;
    struct timespec end;
    expect(clock_getcpuclockid(server->pid, &clock) == 0 && clock_gettime(clock, &start) == 0);
    capture_log(server);
    set_limit(server, RLIMIT_NOFILE, 3);
    expect(end_connect(&late, address, (rp_conn_attr){.timeout_ms = 300}) < 0);
    expect(clock_gettime(clock, &end) == 0);
    expect((end.tv_sec - start.tv_sec) * 1000 + (end.tv_nsec - start.tv_nsec) / 1000000 < 100);
    expect(has_logged(server, "ulimit -n"));
    expect_works(&pair, 0, PAIR_SIZE);
    set_limit(server, RLIMIT_NOFILE, RLIM_INFINITY);
    expect_ok(converse(client, server, 3));
}

#define CROWD 10000U

struct crowd {
    rp_listener *listener; /* null for the client */
    char address[RP_ADDRESS_MAX];
};

/* Every QP connects, and then sends its index to its partner. */
static int gather_crowd(void *args)
{
    const struct crowd *crowd = args;
    static rp_qp *qps[CROWD];
    rp_pd *pd = pd_create(side_here());
    const rp_qp_attr attr = {.size = sizeof attr,
                             .send_cq = cq_create(side_here(), 2 * CROWD),
                             .send_depth = 2,
                             .recv_depth = 2};
    for (uint32_t i = 0; i < CROWD; i++) {
        expect_ok(rp_qp_create(pd, &attr, &qps[i]));
        keep(KEPT_QP, qps[i]);
        expect_ok(rp_post_recv(qps[i], &(rp_recv_wr){.id = i}, 1, NULL));
        if (crowd->listener == NULL)
            expect_ok(rp_connect(qps[i], crowd->address, NULL));
        else
            expect_ok(
                rp_accept(side_take_request(side_here(), crowd->listener, NULL), qps[i], NULL));
    }
    for (uint32_t i = 0; i < CROWD; i++) {
        const rp_send_wr wr = {
            .id = i, .opcode = RP_OP_SEND_IMM, .flags = RP_SEND_SIGNALED, .imm = i};
        expect_ok(rp_post_send(qps[i], &wr, 1, NULL));
    }
    for (uint32_t i = 0; i < 2 * CROWD; i++) {
        rp_wc wc;
        expect_equal(rp_cq_wait(attr.send_cq, &wc, 1, PATIENCE_MS), 1);
        expect_equal(wc.status, RP_WC_SUCCESS);
        expect(wc.opcode == RP_WC_SEND || wc.imm == wc.id);
    }
    return 0;
}

static void ten_thousand_qps(void)
{
    struct side *sides[] = {side_spawn(), side_spawn()};
    struct crowd crowds[2] = {0};
    for (size_t i = 0; i < 2; i++) {
        set_limit(sides[i], RLIMIT_NOFILE, 1024);
        expect_ok(side_open(sides[i]));
    }
    crowds[0].listener = side_listen(sides[0], crowds[1].address);
    for (size_t i = 0; i < 2; i++)
        side_start(sides[i], gather_crowd, &crowds[i], sizeof crowds[i]);
    for (size_t i = 0; i < 2; i++)
        side_finish(sides[i], &crowds[i], sizeof crowds[i]);
    const struct footprint footprint = footprint_of(sides[0]);
    printf("%u QPs: %d descriptors, %d shared mappings, %zu MiB resident\n", CROWD,
           footprint.descriptors, footprint.shared_mappings, footprint.resident / MIB);
}

const struct abuse_case limit_cases[] = {
    CASE(descriptors),
    CASE(address_space),
    CASE(address_space_comes_back),
    CASE(file_size),
    CASE(threads),
    CASE(no_locked_memory),
    CASE(server_out_of_descriptors),
    CASE(ten_thousand_qps),
    {0},
};
