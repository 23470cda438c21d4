/* Making regions, and what deregistration guarantees. */
#include <sys/mman.h>
#include <unistd.h>

#include "conformance.h"

#define STREAM_LENGTH (64 * KIB)
#define STREAM_COUNT 16U

static void allocated_is_zeroed_and_aligned(const struct variant *variant)
{
    (void)variant;
    static const uint8_t zeros[5000];
    rp_pd *pd = pd_create(side_here());
    for (int round = 0; round < 2; round++) {
        rp_mr *mr;
        expect_ok(rp_mr_alloc(pd, sizeof zeros, RP_ACCESS_LOCAL_WRITE, &mr));
        keep(KEPT_MR, mr);
        expect_equal(rp_mr_length(mr), sizeof zeros);
        expect_equal(rp_mr_addr(mr), (uintptr_t)rp_mr_data(mr));
        expect_equal(rp_mr_addr(mr) % (uint64_t)sysconf(_SC_PAGESIZE), 0);
        expect(memcmp(rp_mr_data(mr), zeros, sizeof zeros) == 0);
        memset(rp_mr_data(mr), 1, sizeof zeros);
        expect_ok(side_release(side_here(), mr));
    }
}

static void remote_write_needs_local_write(const struct variant *variant)
{
    rp_pd *pd = pd_create(side_here());
    uint8_t bytes[SMALL] = {0};
    rp_mr *mr;
    expect_status(rp_mr_alloc(pd, SMALL, opcode_right(variant->opcode), &mr), RP_ERR_ACCESS);
    expect_mention("local");
    expect_status(rp_mr_register(pd, bytes, SMALL, opcode_right(variant->opcode), &mr),
                  RP_ERR_ACCESS);
}

static void impossible_sizes(const struct variant *variant)
{
    (void)variant;
    rp_pd *pd = pd_create(side_here());
    uint8_t bytes[SMALL] = {0};
    rp_mr *mr;
    expect_status(rp_mr_alloc(pd, 0, 0, &mr), RP_ERR_INVALID);
    expect_status(rp_mr_register(pd, bytes, 0, 0, &mr), RP_ERR_INVALID);
    expect_status(rp_mr_alloc(pd, SIZE_MAX, 0, &mr), RP_ERR_LIMIT);
    expect_status(rp_mr_register(pd, bytes, SIZE_MAX, 0, &mr), RP_ERR_LIMIT);
}

static void mapping_must_allow_the_rights(const struct variant *variant)
{
    (void)variant;
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    rp_pd *pd = pd_create(side_here());
    rp_mr *mr;
    uint8_t *pages = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect(pages != MAP_FAILED && munmap(pages + page, page) == 0);
    expect_status(rp_mr_register(pd, pages, 3 * page, 0, &mr), RP_ERR_BAD_MEMORY);
    expect_status(rp_mr_register(pd, pages, page, RP_ACCESS_LOCAL_WRITE, &mr), RP_ERR_BAD_MEMORY);
    expect_ok(rp_mr_register(pd, pages, page, 0, &mr));
    expect_ok(rp_mr_destroy(mr));
    munmap(pages, page);
    munmap(pages + 2 * page, page);
}

static struct buffer register_part(rp_pd *pd, const struct buffer *whole, size_t length)
{
    struct buffer part = *whole;
    expect_ok(rp_mr_register(pd, whole->data, length, RP_ACCESS_LOCAL_WRITE, &part.mr));
    keep(KEPT_MR, part.mr);
    part.lkey = rp_mr_lkey(part.mr);
    return part;
}

static void registered_twice(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    const struct buffer whole = pair.local;
    const struct buffer part = register_part(pair.requester.pd, &whole, KIB);
    expect(part.lkey != whole.lkey);
    pair.local = part;
    expect_works(&pair, 0, KIB);
    buffer_deregister(&part);
    pair.local = whole;
    expect_works(&pair, 0, PAIR_SIZE);
}

static void import_shares_the_file(const struct variant *variant)
{
    struct pair pair = PAIR(variant, .responder_here = true);
    const int fd = sealed_memfd(2 * PAIR_SIZE);
    rp_mr *mr;
    expect_ok(rp_mr_import(pair.responder.pd, fd, 0, PAIR_SIZE, 0, RP_ACCESS_LOCAL_WRITE, &mr));
    keep(KEPT_MR, mr);
    expect_equal(rp_mr_addr(mr), (uintptr_t)rp_mr_data(mr));
    post_receive(&pair.responder, 1, rp_mr_sge(mr, 0, 8));
    post_send(&pair.requester, pair_work(&pair, 1, 0, 8));
    expect_received(&pair.responder, 1, RP_WC_SUCCESS);
    uint64_t word = 0;
    expect_equal(pread(fd, &word, sizeof word, 0), sizeof word);
    close(fd);
    expect_equal(word, buffer_load(&pair.local, 0));
}

static void import_needs_a_sealed_file(const struct variant *variant)
{
    (void)variant;
    rp_pd *pd = pd_create(side_here());
    const int sealed = sealed_memfd(PAIR_SIZE);
    const int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
    rp_mr *mr;
    expect(unsealed >= 0 && ftruncate(unsealed, PAIR_SIZE) == 0);
    expect_status(rp_mr_import(pd, unsealed, 0, PAIR_SIZE, 0, 0, &mr), RP_ERR_BAD_MEMORY);
    expect_status(rp_mr_import(pd, sealed, 0, 8 * PAIR_SIZE, 0, 0, &mr), RP_ERR_BAD_MEMORY);
    expect_status(rp_mr_import(pd, sealed, 0, PAIR_SIZE, 8, 0, &mr), RP_ERR_INVALID);
    close(sealed);
    close(unsealed);
}

static void stale_lkey(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    expect_works(&pair, 0, SMALL);
    buffer_deregister(&pair.local);
    post_send(&pair.requester, pair_prepare(&pair, 1, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_LOC_PROT_ERR);
}

static void stale_rkey(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    expect_works(&pair, 0, SMALL);
    buffer_deregister(&pair.remote);
    const struct buffer successor =
        buffer_create(side_peer(), pair.responder.pd, variant->remote, PAIR_SIZE, ACCESS_ALL);
    struct work work = pair_work(&pair, 1, 0, SMALL);
    work.wr.remote_addr = successor.addr;
    post_send(&pair.requester, work);
    expect_sent(&pair.requester, 1, RP_WC_REM_ACCESS_ERR);
    expect_state(&pair.responder, RP_QP_ERROR);
    expect_intact(&successor);
}

static void regions_come_and_go(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    for (size_t round = 1; round <= 8; round++) {
        buffer_deregister(&pair.remote);
        pair.remote = buffer_create(side_peer(), pair.responder.pd, variant->remote, round * 2000,
                                    RP_ACCESS_LOCAL_WRITE | opcode_right(variant->opcode));
        expect_works(&pair, 0, pair.remote.length);
    }
}

static void start_stream(const struct pair *pair)
{
    struct work works[STREAM_COUNT];
    for (size_t i = 0; i < STREAM_COUNT; i++)
        works[i] = pair_prepare(pair, i, i * STREAM_LENGTH, STREAM_LENGTH);
    expect_ok(end_post_sends(&pair->requester, works, STREAM_COUNT, NULL));
}

/* Successes, then at most one request with `failure`, then flushes. */
static void expect_stream_ends(const struct pair *pair, rp_wc_status failure)
{
    bool failed = false;
    for (size_t i = 0; i < STREAM_COUNT; i++) {
        const rp_wc wc = next_completion(&pair->requester, QUEUE_SEND);
        expect_equal(wc.id, i);
        if (failed || wc.status != RP_WC_SUCCESS)
            compare_result(HERE, "send", rp_wc_status_name(wc.status),
                           rp_wc_status_name(failed ? RP_WC_FLUSH_ERR : failure));
        failed = wc.status != RP_WC_SUCCESS;
    }
}

/* Where a quirk lets one copy outlast its region, what comes after that copy is still checked. */
static void deregister_and_settle(const struct buffer *buffer)
{
    buffer_deregister(buffer);
    if (suite_accepts("deregistration early"))
        sleep_us(scaled_ms(50) * 1000);
}

/* Heap memory outlives its region, so it can show that nothing lands late. */
static void deregister_in_flight(const struct pair *pair, struct buffer *buffer,
                                 enum memory_kind kind, rp_wc_status failure)
{
    start_stream(pair);
    deregister_and_settle(buffer);
    if (kind == MEMORY_HEAP)
        buffer_refill(buffer);
    expect_stream_ends(pair, failure);
    if (kind == MEMORY_HEAP)
        expect_intact(buffer);
}

static void local_deregistered_in_flight(const struct variant *variant)
{
    struct pair pair = PAIR(variant, .size = STREAM_COUNT * STREAM_LENGTH);
    deregister_in_flight(&pair, &pair.local, variant->local, RP_WC_LOC_PROT_ERR);
}

static void remote_deregistered_in_flight(const struct variant *variant)
{
    struct pair pair = PAIR(variant, .size = STREAM_COUNT * STREAM_LENGTH, .responder_here = true);
    deregister_in_flight(&pair, &pair.remote, variant->remote,
                         variant->opcode == RP_OP_SEND ? RP_WC_REM_OP_ERR : RP_WC_REM_ACCESS_ERR);
}

/* The request waits behind a send that has no receive yet. */
static void local_deregistered_while_queued(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning.rnr_retries = RP_RETRY_FOREVER,
                                  .responder.tuning.rnr_delay_us = 1000);
    struct work blocker = work_create(1, RP_OP_SEND, (rp_sge){0});
    blocker.wr.sge_count = 0;
    post_send(&pair.requester, blocker);
    post_send(&pair.requester, pair_work(&pair, 2, 0, PAIR_SIZE));
    buffer_deregister(&pair.local);
    expect_ok(end_post_receive(&pair.responder, 1, NULL, 0));
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_sent(&pair.requester, 2, RP_WC_LOC_PROT_ERR);
    if (variant->local == MEMORY_HEAP)
        expect_intact(&pair.local);
}

struct flood {
    rp_qp *qp;
    rp_cq *cq;
    struct work work;
};

/* Repeats one request until it fails, and returns how. */
static int flood(void *args)
{
    struct flood *call = args;
    rp_wc wc = {0};
    call->work.wr.sges = call->work.sges;
    for (const int64_t deadline = now_ms() + PATIENCE_MS; wc.status == RP_WC_SUCCESS;) {
        expect(now_ms() < deadline);
        expect_ok(rp_post_send(call->qp, &call->work.wr, 1, NULL));
        expect_equal(rp_cq_wait(call->cq, &wc, 1, PATIENCE_MS), 1);
    }
    return (int)wc.status;
}

/* A second mapping of the file shows the memory after its region has gone. */
static void deregistered_under_a_flood(const struct variant *variant)
{
    const size_t length = 256 * KIB;
    struct pair pair = PAIR(variant, .size = length, .responder_here = true);
    const int fd = sealed_memfd(length);
    struct buffer view = {.side = side_here(), .length = length};
    view.data = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    expect(view.data != MAP_FAILED);
    const uint32_t access = RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE;
    expect_ok(rp_mr_import(pair.responder.pd, fd, 0, length, 0, access, &view.mr));
    keep(KEPT_MR, view.mr);
    close(fd);

    struct flood call = {pair.requester.qp, pair.requester.send_cq, pair_work(&pair, 1, 0, length)};
    call.work.wr.remote_addr = rp_mr_addr(view.mr);
    call.work.wr.rkey = rp_mr_rkey(view.mr);
    side_start(side_peer(), flood, &call, sizeof call);
    for (const int64_t deadline = now_ms() + PATIENCE_MS;
         !buffer_holds(&view, 0, &pair.local, 0, SMALL); sleep_us(200))
        expect(now_ms() < deadline);
    deregister_and_settle(&view);
    buffer_refill(&view);
    const rp_wc_status status = (rp_wc_status)side_finish(side_peer(), &call, sizeof call);
    compare_result(HERE, "send", rp_wc_status_name(status), "RP_WC_REM_ACCESS_ERR");
    expect_intact(&view);
    munmap(view.data, length);
}

const struct conformance_case memory_cases[] = {
    PLAIN_CASE(allocated_is_zeroed_and_aligned),
    CASE(remote_write_needs_local_write, ON_WRITE | ON_FETCH_ADD),
    PLAIN_CASE(impossible_sizes),
    PLAIN_CASE(mapping_must_allow_the_rights),
    CASE(registered_twice, ON_SEND | ON_READ, IN_BOTH),
    CASE(import_shares_the_file, .needs = RP_CAP_MR_IMPORT),
    CASE(import_needs_a_sealed_file, .needs = RP_CAP_MR_IMPORT),
    CASE(stale_lkey, ON_TRANSFERS, IN_BOTH),
    CASE(stale_rkey, ON_ONE_SIDED, IN_BOTH),
    CASE(regions_come_and_go, ON_TRANSFERS, IN_BOTH),
    CASE(local_deregistered_in_flight, ON_TRANSFERS, IN_BOTH),
    CASE(remote_deregistered_in_flight, ON_TRANSFERS, IN_BOTH),
    CASE(local_deregistered_while_queued, ON_READ, IN_BOTH),
    CASE(deregistered_under_a_flood, ON_WRITE, .needs = RP_CAP_MR_IMPORT),
    {0},
};
