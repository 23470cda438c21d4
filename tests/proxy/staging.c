/* Registered memory, through pools far smaller than the traffic. */
#include <signal.h>

#include "proxy.h"
#include "proxy/client/cq.h"

#define SEGMENT (4 * KIB)
#define POOL (64 * KIB)
#define TINY_POOL "staging_pool 64KiB\nstaging_segment 4KiB\nstaging_segments 4\n"

static const rp_qp_attr plain;

static struct pair staged(rp_opcode opcode, size_t size)
{
    return client_requests(client_spawn(), opcode, MEMORY_UNALIGNED, size, plain);
}

static void every_size_gives_one_completion(void)
{
    static const size_t sizes[] = {1,           256,         257,  SEGMENT - 1, SEGMENT,
                                   SEGMENT + 1, 5 * SEGMENT, POOL, POOL + 1,    5 * POOL + 3};
    daemon_start(TINY_POOL);
    struct pair pair = staged(RP_OP_SEND, 6 * POOL);
    for (pair.opcode = RP_OP_SEND; pair.opcode <= RP_OP_READ; pair.opcode++) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            suite_step("%s of %zu bytes", rp_opcode_name(pair.opcode), sizes[i]);
            pair_refill(&pair);
            expect_works(&pair, 3, sizes[i]);
        }
    }
    expect_idle(&pair.requester);
}

static void segments_are_signalled_at_the_set_rate(void)
{
    daemon_start("staging_segment 4KiB\nstaging_segments 64\nwrite_signal_rate 8\n"
                 "read_signal_rate 16\n");
    struct pair pair = staged(RP_OP_WRITE, 32 * SEGMENT);
    expect_works(&pair, 0, 32 * SEGMENT);
    await_counter("sends", 32);
    await_counter("completions", 4);
    pair.opcode = RP_OP_READ;
    pair_refill(&pair);
    expect_works(&pair, 0, 32 * SEGMENT);
    await_counter("sends", 64);
    await_counter("completions", 6);
}

static int swap_spare_cqes(void *args)
{
    struct proxy_cq *cq = *(struct proxy_cq **)args;
    struct proxy_device *device = device_of(&cq->queue.base.object);
    rp__lock_visit(&device->lock);
    const uint32_t before = cq->spare_cqes;
    cq->spare_cqes = 1;
    rp__unlock(&device->lock, NULL);
    return (int)RP__MIN(before, INT32_MAX);
}

/* Returns how many there were. */
static int leave_one_spare_cqe(struct end *end)
{
    return side_call(end->side, swap_spare_cqes, &end->send_cq, sizeof(rp_cq *));
}

/* shm can resize a CQ, so this sets the limit that a device which cannot would have. */
static void segments_wait_for_spare_cqes(void)
{
    daemon_start(TINY_POOL);
    struct pair pair = staged(RP_OP_READ, 8 * SEGMENT);
    leave_one_spare_cqe(&pair.requester);
    daemon_signal(SIGSTOP);
    post_send(&pair.requester, pair_work(&pair, 1, 0, 8 * SEGMENT));
    const int left = leave_one_spare_cqe(&pair.requester);
    daemon_signal(SIGCONT);
    expect_equal(left, 0);
    expect_done(&pair, 1, 0, 8 * SEGMENT);
    /* The first segment has given its entry back, beside the one that was added meanwhile. */
    expect_equal(leave_one_spare_cqe(&pair.requester), 2);
}

/* Neither `staging_segments` nor the send queue has room for a whole run of unsignalled segments.
 */
static void a_signal_rate_above_the_room_does_not_stall(void)
{
    daemon_start("staging_pool 64KiB\nstaging_segment 4KiB\nstaging_segments 12\n"
                 "write_signal_rate 4096\nread_signal_rate 4096\n");
    struct side *client = client_spawn();
    for (uint32_t depth = 1; depth <= 64; depth *= 64) {
        struct pair pair = client_requests(client, RP_OP_WRITE, MEMORY_HEAP, MIB,
                                           (rp_qp_attr){.send_depth = depth});
        expect_works(&pair, 0, MIB);
        pair.opcode = RP_OP_READ;
        pair_refill(&pair);
        expect_works(&pair, 0, MIB);
    }
}

static void a_full_pool_is_back_pressure(void)
{
    const uint32_t count = 40;
    const uint32_t size = POOL / 3;
    daemon_start(TINY_POOL);
    struct side *client = client_spawn();
    const struct pair pairs[] = {
        client_requests(client, RP_OP_SEND, MEMORY_HEAP, count * size, plain),
        client_responds(client, MEMORY_HEAP, count * size, plain)};
    const uint64_t memory = daemon_counter("memory");
    for (const struct pair *pair = pairs; pair < pairs + COUNT_OF(pairs); pair++) {
        for (uint32_t i = 0; i < count; i++)
            post_receive(&pair->responder, i, buffer_sge(&pair->remote, i * size, size));
        for (uint32_t i = 0; i < count; i++)
            post_send(&pair->requester, pair_work(pair, i, i * size, size));
        for (uint32_t i = 0; i < count; i++)
            expect_done(pair, i, i * size, size);
    }
    expect_equal(daemon_counter("memory"), memory);
}

static void room_for_a_long_message_is_given_back(void)
{
    daemon_start(TINY_POOL);
    const struct pair pair = client_responds(client_spawn(), MEMORY_HEAP, MIB, plain);
    const uint64_t memory = daemon_counter("memory");
    const struct work work = pair_prepare(&pair, 1, 0, MIB);
    expect_equal(daemon_counter("memory"), memory + MIB);
    post_send(&pair.requester, work);
    expect_done(&pair, 1, 0, MIB);
    await_counter("memory", memory);
}

static void a_message_beyond_the_quota_fails(void)
{
    daemon_start(TINY_POOL "client_memory 4MiB\n");
    struct side *client = client_spawn();
    const struct pair out = client_requests(client, RP_OP_SEND, MEMORY_HEAP, 5 * MIB, plain);
    post_send(&out.requester, pair_prepare(&out, 1, 0, 5 * MIB));
    expect_sent(&out.requester, 1, RP_WC_LOC_LEN_ERR);

    /* A buffer that long still takes a message that fits the pool. */
    const struct pair in = client_responds(client, MEMORY_HEAP, 5 * MIB, plain);
    post_receive(&in.responder, 2, buffer_sge(&in.remote, 0, 5 * MIB));
    post_send(&in.requester, pair_work(&in, 2, 0, POOL));
    expect_done(&in, 2, 0, POOL);
}

static void a_stalled_qp_starves_no_other(void)
{
    daemon_start(TINY_POOL);
    struct pair stalled = staged(RP_OP_SEND, POOL);
    post_send(&stalled.requester, pair_work(&stalled, 1, 0, POOL));

    struct pair other = stalled;
    other.opcode = RP_OP_WRITE;
    other.requester = end_create(stalled.requester.side, stalled.requester.pd, plain);
    other.responder = end_create(side_here(), stalled.responder.pd, plain);
    ends_connect(&other.requester, &other.responder);
    expect_works(&other, 0, POOL);

    post_receive(&stalled.responder, 1, buffer_sge(&stalled.remote, 0, POOL));
    expect_done(&stalled, 1, 0, POOL);
}

static void work_goes_on_while_the_client_makes_no_calls(void)
{
    daemon_start(TINY_POOL);
    const struct pair pair = staged(RP_OP_WRITE, MIB);
    post_send(&pair.requester, pair_work(&pair, 1, 0, MIB));
    struct pair marker = pair;
    marker.opcode = RP_OP_SEND;
    post_send(&pair.requester, pair_prepare(&marker, 2, 0, 0));
    expect_received(&pair.responder, 2, RP_WC_SUCCESS);
    expect_copied(&pair.remote, 0, &pair.local, 0, MIB);
}

/* More posts, and more completions, than the rings hold. */
static void deep_queues_outlast_the_rings(void)
{
    const uint32_t depth = 3 * 1024;
    daemon_start("");
    struct side *client = client_spawn();
    const rp_qp_attr deep = {.send_depth = depth};
    const struct pair pair = client_requests(client, RP_OP_WRITE, MEMORY_ALLOCATED, depth, deep);
    daemon_signal(SIGSTOP);
    struct work works[WORK_BATCH_MAX];
    for (uint32_t i = 0; i < depth; i++) {
        works[i % WORK_BATCH_MAX] = pair_work(&pair, i, i, 1);
        if ((i + 1) % WORK_BATCH_MAX == 0)
            expect_ok(end_post_sends(&pair.requester, works, WORK_BATCH_MAX, NULL));
    }
    expect_status(end_post_sends(&pair.requester, works, 1, NULL), RP_ERR_QUEUE_FULL);
    daemon_signal(SIGCONT);
    await_counter("completions", depth);
    for (uint32_t i = 0; i < depth; i++)
        expect_sent(&pair.requester, i, RP_WC_SUCCESS);
    expect_copied(&pair.remote, 0, &pair.local, 0, depth);
}

static void a_stopped_client_gets_every_completion(void)
{
    const uint32_t depth = 1536;
    daemon_start("");
    struct side *client = client_spawn();
    const rp_qp_attr deep = {.send_depth = depth, .recv_depth = depth};
    const struct pair pair = client_responds(client, MEMORY_HEAP, depth, deep);
    for (uint32_t i = 0; i < depth; i++)
        post_receive(&pair.responder, i, buffer_sge(&pair.remote, i, 1));
    await_counter("receives", depth);
    side_stop(client);
    for (uint32_t i = 0; i < depth; i++)
        post_send(&pair.requester, pair_work(&pair, i, i, 1));
    for (uint32_t i = 0; i < depth; i++)
        expect_sent(&pair.requester, i, RP_WC_SUCCESS);
    side_continue(client);
    for (uint32_t i = 0; i < depth; i++)
        expect_received(&pair.responder, i, RP_WC_SUCCESS);
    expect_copied(&pair.remote, 0, &pair.local, 0, depth);
}

static void a_fence_waits_for_a_staged_read(void)
{
    const size_t size = 3 * POOL;
    daemon_start(TINY_POOL);
    const struct pair pair = staged(RP_OP_READ, size);
    const struct buffer echo =
        buffer_create(side_here(), pair.responder.pd, MEMORY_ALLOCATED, size, ACCESS_ALL);
    struct work works[] = {pair_work(&pair, 1, 0, size),
                           work_create(2, RP_OP_WRITE, buffer_sge(&pair.local, size - 100, 100))};
    works[0].wr.flags = 0;
    works[1].wr.flags |= RP_SEND_FENCE;
    work_aim(&works[1], &echo, 0);
    expect_ok(end_post_sends(&pair.requester, works, 2, NULL));
    expect_sent(&pair.requester, 2, RP_WC_SUCCESS);
    expect_copied(&echo, 0, &pair.remote, size - 100, 100);
}

static void a_request_fails_once_however_many_segments_it_has(void)
{
    daemon_start(TINY_POOL);
    const struct pair pair = staged(RP_OP_WRITE, MIB);
    struct work works[] = {pair_work(&pair, 1, 0, MIB), pair_work(&pair, 2, 0, MIB)};
    works[0].wr.rkey ^= 1;
    expect_ok(end_post_sends(&pair.requester, works, 2, NULL));
    expect_sent(&pair.requester, 1, RP_WC_REM_ACCESS_ERR);
    expect_sent(&pair.requester, 2, RP_WC_FLUSH_ERR);
    expect_idle(&pair.requester);
    expect_intact(&pair.remote);
    pair_reconnect(&pair);
    expect_works(&pair, 0, MIB);
}

static void completion_waits_for_the_peer_by_default(void)
{
    daemon_start("");
    const struct pair pair = staged(RP_OP_SEND, POOL);
    post_send(&pair.requester, pair_work(&pair, 1, 0, POOL));
    await_counter("sends", 1);
    expect_idle(&pair.requester);
    post_receive(&pair.responder, 1, buffer_sge(&pair.remote, 0, POOL));
    expect_done(&pair, 1, 0, POOL);
}

static void eager_completion_comes_before_the_peer_has_the_data(void)
{
    daemon_start("eager_completion on\n");
    struct pair pair = staged(RP_OP_SEND, POOL);
    const struct buffer sent = pair.local;
    post_send(&pair.requester, pair_work(&pair, 1, 0, POOL));
    post_send(&pair.requester, pair_work(&pair, 2, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_sent(&pair.requester, 2, RP_WC_SUCCESS);
    buffer_refill(&pair.local);
    post_receive(&pair.responder, 1, buffer_sge(&pair.remote, 0, POOL));
    expect_received(&pair.responder, 1, RP_WC_SUCCESS);
    expect_copied(&pair.remote, 0, &sent, 0, POOL);

    /* The second now fails, and has no completion left to say so. */
    post_receive(&pair.responder, 2, buffer_sge(&pair.remote, 0, 1));
    expect_event(pair.requester.side, RP_EVENT_QP_FATAL);
    expect_state(&pair.requester, RP_QP_ERROR);
    expect_idle(&pair.requester);
}

static void eager_completion_does_not_overtake_shared_memory(void)
{
    daemon_start("eager_completion on\n");
    const struct pair pair = staged(RP_OP_SEND, POOL);
    const struct buffer shared =
        buffer_create(pair.requester.side, pair.requester.pd, MEMORY_ALLOCATED, POOL, 0);
    post_send(&pair.requester, work_create(1, RP_OP_SEND, buffer_sge(&shared, 0, POOL)));
    post_send(&pair.requester, pair_work(&pair, 2, 0, POOL));
    expect_idle(&pair.requester);
    for (uint64_t id = 1; id <= 2; id++) {
        post_receive(&pair.responder, id, buffer_sge(&pair.remote, 0, POOL));
        expect_sent(&pair.requester, id, RP_WC_SUCCESS);
    }
}

/* So many regions that the last has no key of its own, and only the client can notice. */
static void a_destroyed_region_is_never_written(void)
{
    daemon_start("");
    struct side *client = client_spawn();
    struct pair pair = client_responds(client, MEMORY_HEAP, SMALL, plain);
    const struct buffer kept = pair.remote;
    for (int i = 0; i < 40; i++)
        pair.remote =
            buffer_create(client, pair.responder.pd, MEMORY_HEAP, SMALL, RP_ACCESS_LOCAL_WRITE);
    const struct work work = pair_prepare(&pair, 1, 0, SMALL);
    post_receive(&pair.responder, 2, buffer_sge(&kept, 0, SMALL));
    buffer_deregister(&pair.remote);
    post_send(&pair.requester, work);
    expect_received(&pair.responder, 1, RP_WC_LOC_PROT_ERR);
    expect_received(&pair.responder, 2, RP_WC_FLUSH_ERR);
    expect_state(&pair.responder, RP_QP_ERROR);
    expect_intact(&pair.remote);
}

struct registration {
    rp_pd *pd;
    struct buffer buffer;
};

static int register_for_peers(void *args)
{
    struct registration *call = args;
    struct buffer *buffer = &call->buffer;
    const rp_status status =
        rp_mr_register(call->pd, buffer->data, buffer->length, ACCESS_ALL, &buffer->mr);
    if (status == RP_OK) {
        keep(KEPT_MR, buffer->mr);
        buffer->rkey = rp_mr_rkey(buffer->mr);
    }
    return status;
}

static void peers_reach_a_range_inside_allocated_memory(void)
{
    const size_t offset = 5000;
    const size_t length = 3000;
    daemon_start("");
    struct side *client = client_spawn();
    const struct pair pair = client_responds(client, MEMORY_ALLOCATED, PAIR_SIZE, plain);
    struct registration part = {pair.responder.pd, pair.remote};
    part.buffer.data += offset;
    part.buffer.addr += offset;
    part.buffer.length = length;
    expect_ok(SIDE_CALL(client, register_for_peers, &part));
    for (size_t beyond = 0; beyond <= 1; beyond++) {
        struct work work = work_create(1, RP_OP_WRITE, buffer_sge(&pair.local, 0, length + beyond));
        work_aim(&work, &part.buffer, 0);
        post_send(&pair.requester, work);
        expect_sent(&pair.requester, 1, beyond ? RP_WC_REM_ACCESS_ERR : RP_WC_SUCCESS);
    }
    expect_copied(&pair.remote, offset, &pair.local, 0, length);
    expect_intact_around(&pair.remote, offset, length);
}

static void private_memory_is_refused_to_peers(void)
{
    daemon_start("");
    struct side *client = client_spawn();
    struct registration call = {.pd = pd_create(client)};
    call.buffer = buffer_create(client, call.pd, MEMORY_HEAP, PAIR_SIZE, 0);
    expect_status(SIDE_CALL(client, register_for_peers, &call), RP_ERR_UNSUPPORTED);
    expect_mention("rp_mr_alloc");
    expect_equal(client->info.caps & (RP_CAP_REMOTE_REGISTERED | RP_CAP_FAULTS), 0);
    expect_equal((client->info.caps & RP_CAP_MR_IMPORT) == 0, over_scif());
}

/* Batches of every opcode and of any size, each in a slot of its own, from scattered entries. */
static void random_traffic(void)
{
    enum { SLOTS = 12, SLOT = 100 * KIB };
    uint64_t state = suite_options.seed;
    daemon_start(TINY_POOL "write_signal_rate 3\nread_signal_rate 2\n");
    struct pair pair = client_requests(client_spawn(), RP_OP_SEND, MEMORY_UNALIGNED, SLOTS * SLOT,
                                       (rp_qp_attr){.send_depth = SLOTS, .max_send_sge = 2});
    for (uint32_t round = 0; round < suite_rounds(25); round++) {
        suite_step("round %u", round);
        buffer_refill(&pair.local);
        buffer_refill(&pair.remote);
        struct work works[SLOTS];
        uint32_t lengths[SLOTS];
        for (uint32_t i = 0; i < SLOTS; i++) {
            pair.opcode = (rp_opcode)random_below(&state, RP_OP_READ + 1);
            lengths[i] = random_below(&state, SLOT >> 3 * random_below(&state, 4));
            works[i] = pair_prepare(&pair, i, i * SLOT, lengths[i]);
            const uint32_t cut = random_below(&state, lengths[i] + 1);
            works[i].sges[0] = buffer_sge(&pair.local, i * SLOT, cut);
            works[i].sges[1] = buffer_sge(&pair.local, i * SLOT + cut, lengths[i] - cut);
            works[i].wr.sge_count = 2;
            if (i != SLOTS - 1 && random_below(&state, 2) == 0)
                works[i].wr.flags = 0;
        }
        expect_ok(end_post_sends(&pair.requester, works, SLOTS, NULL));
        for (uint32_t i = 0; i < SLOTS; i++) {
            if (works[i].wr.flags != 0)
                expect_sent(&pair.requester, i, RP_WC_SUCCESS);
        }
        for (uint32_t i = 0; i < SLOTS; i++) {
            pair.opcode = works[i].wr.opcode;
            expect_arrival(&pair, i, i * SLOT, lengths[i]);
        }
    }
}

const struct proxy_case staging_cases[] = {
    CASE(every_size_gives_one_completion),
    CASE(segments_are_signalled_at_the_set_rate),
    CASE(segments_wait_for_spare_cqes),
    CASE(a_signal_rate_above_the_room_does_not_stall),
    CASE(a_full_pool_is_back_pressure),
    CASE(room_for_a_long_message_is_given_back),
    CASE(a_message_beyond_the_quota_fails),
    CASE(a_stalled_qp_starves_no_other),
    CASE(work_goes_on_while_the_client_makes_no_calls),
    CASE(deep_queues_outlast_the_rings),
    CASE(a_stopped_client_gets_every_completion),
    CASE(a_fence_waits_for_a_staged_read),
    CASE(a_request_fails_once_however_many_segments_it_has),
    CASE(completion_waits_for_the_peer_by_default),
    CASE(eager_completion_comes_before_the_peer_has_the_data),
    CASE(eager_completion_does_not_overtake_shared_memory),
    CASE(a_destroyed_region_is_never_written),
    CASE(peers_reach_a_range_inside_allocated_memory),
    CASE(private_memory_is_refused_to_peers),
    CASE(random_traffic),
    {0},
};
