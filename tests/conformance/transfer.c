/* Data arrives whole, where it should, and nowhere else. */
#include "conformance.h"

static const struct buffer *destination(const struct pair *pair)
{
    return opcode_fetches(pair->opcode) ? &pair->local : &pair->remote;
}

static const struct buffer *source(const struct pair *pair)
{
    return opcode_fetches(pair->opcode) ? &pair->remote : &pair->local;
}

static void basic(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    const bool atomic = opcode_is_atomic(variant->opcode);
    expect_works(&pair, 13, 9001);
    expect_intact_around(destination(&pair), 13, atomic ? 8 : 9001);
    expect_intact_around(source(&pair), buffer_aligned(&pair.remote, 13), atomic ? 8 : 0);
    expect_idle(&pair.responder);
}

static void whole_region(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .size = 70001);
    expect_works(&pair, 0, 70001);
}

/* Sizes and offsets both rise, so the byte after each transfer has never been written. */
static void each_size(const struct variant *variant, const uint32_t *sizes, size_t count)
{
    const size_t margin = 8;
    struct pair pair = PAIR(variant, .size = sizes[count - 1] + 2 * margin);
    for (size_t i = 0; i < count; i++) {
        const size_t offset = i * margin / count;
        const size_t end = offset + sizes[i];
        suite_step("%u bytes", sizes[i]);
        if (i != 0)
            pair_refill(&pair);
        expect_works(&pair, offset, sizes[i]);
        expect_copied(destination(&pair), end, destination(&pair), end, 1);
    }
}

/* Around the sizes at which a device may change its method. */
static void small_sizes(const struct variant *variant)
{
    static const uint32_t sizes[] = {
        1,    2,    3,    7,    8,    9,    16,   24,   32,   33,   40,   41,   48,   49,
        56,   57,   63,   64,   65,   96,   127,  128,  129,  255,  256,  257,  512,  513,
        1023, 1024, 1025, 2047, 2048, 2049, 3000, 4032, 4095, 4096, 4097, 8191, 8192, 8193};
    each_size(variant, sizes, COUNT_OF(sizes));
}

static void medium_sizes(const struct variant *variant)
{
    static const uint32_t sizes[] = {16 * KIB, 16 * KIB + 1, 32 * KIB + 1,  64 * KIB - 1,
                                     64 * KIB, 64 * KIB + 1, 128 * KIB + 1, 256 * KIB + 1};
    each_size(variant, sizes, COUNT_OF(sizes));
}

static void large(const struct variant *variant)
{
    static const uint32_t sizes[] = {MIB + 1};
    each_size(variant, sizes, COUNT_OF(sizes));
}

/* Larger than any ring or staging pool, and so slow under emulation that it shrinks there. */
static void huge(const struct variant *variant)
{
    uint32_t size = (uint32_t)(48 * MIB * 1000ULL / (unsigned)scaled_ms(1000)) + 4097;
    if (size > side_here()->info.max_message_size)
        size = side_here()->info.max_message_size;
    each_size(variant, &size, 1);
}

static void zero_length(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    for (uint32_t entries = 0; entries <= 1; entries++) {
        struct work work = pair_prepare(&pair, entries, 0, SMALL);
        work.wr.sge_count = entries;
        work.sges[0].length = 0;
        work.sges[0].addr -= 4 * KIB;
        if (opcode_right(variant->opcode) != 0) {
            work.wr.remote_addr = 1;
            work.wr.rkey = BAD_KEY(work.wr.rkey);
        }
        post_send(&pair.requester, work);
        expect_done(&pair, entries, 0, 0);
    }
    expect_idle(&pair.responder);
    expect_intact(destination(&pair));
}

static void empty_receive(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    expect_ok(end_post_receive(&pair.responder, 1, NULL, 0));
    post_send(&pair.requester, pair_work(&pair, 1, 0, 0));
    expect_done(&pair, 1, 0, 0);
}

static void receive_larger_than_message(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    post_receive(&pair.responder, 1, buffer_sge(&pair.remote, 0, PAIR_SIZE));
    post_send(&pair.requester, pair_work(&pair, 1, 0, 21));
    expect_done(&pair, 1, 0, 21);
    expect_intact_around(&pair.remote, 0, 21);
}

static void write_leaves_receive_buffer(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    post_receive(&pair.responder, 1, buffer_sge(&pair.remote, 8 * KIB, 4));
    post_send(&pair.requester, pair_work(&pair, 1, 0, 5000));
    expect_done(&pair, 1, 0, 5000);
    expect_intact_around(&pair.remote, 0, 5000);
}

static void one_sided_takes_no_receive(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    post_receive(&pair.responder, 7, buffer_sge(&pair.remote, KIB, SMALL));
    expect_works(&pair, 0, SMALL);
    expect_idle(&pair.responder);
    post_send(&pair.requester, work_create(2, RP_OP_SEND, buffer_sge(&pair.local, KIB, SMALL)));
    expect_received(&pair.responder, 7, RP_WC_SUCCESS);
}

/* Pieces of two regions, out of address order, one of them empty. */
static void gather_scaled(const struct variant *variant, uint32_t scale)
{
    const uint32_t lengths[] = {5 * scale, 0, 17 * scale + 1, 3};
    const size_t size = 128 * (size_t)scale;
    const struct pair pair = PAIR(variant, .size = size, .requester.max_send_sge = 4);
    const struct buffer second =
        buffer_create(pair.local.side, pair.requester.pd, MEMORY_HEAP, size, RP_ACCESS_LOCAL_WRITE);
    const struct buffer *parts[] = {&pair.local, &pair.local, &second, &pair.local};
    struct work work = pair_prepare(&pair, 1, 0, size);
    work.wr.sge_count = 4;
    for (size_t i = 0; i < 4; i++)
        work.sges[i] = buffer_sge(parts[i], (3 - i) * 32 * scale, lengths[i]);
    post_send(&pair.requester, work);
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    if (opcode_takes_receive(variant->opcode))
        expect_equal(expect_received(&pair.responder, 1, RP_WC_SUCCESS).length, 22 * scale + 4);
    size_t done = 0;
    for (size_t i = 0; i < 4; done += lengths[i++]) {
        if (variant->opcode == RP_OP_READ)
            expect_copied(parts[i], (3 - i) * 32 * scale, &pair.remote, done, lengths[i]);
        else
            expect_copied(&pair.remote, done, parts[i], (3 - i) * 32 * scale, lengths[i]);
    }
    expect_intact_around(&pair.remote, 0, done);
}

static void entries(const struct variant *variant)
{
    if (variant->opcode == RP_OP_READ && side_here()->info.max_read_sge < 4)
        skip_because("the device's max_read_sge is %u", side_here()->info.max_read_sge);
    gather_scaled(variant, 1);
    gather_scaled(variant, 5003);
}

static void scatter_scaled(const struct variant *variant, uint32_t scale)
{
    const struct pair pair =
        PAIR(variant, .size = 128 * (size_t)scale, .responder.max_recv_sge = 4);
    const rp_sge sges[] = {
        buffer_sge(&pair.remote, 96 * scale, 7 * scale), buffer_sge(&pair.remote, 64 * scale, 0),
        buffer_sge(&pair.remote, 32 * scale, 20 * scale), buffer_sge(&pair.remote, 0, 9 * scale)};
    expect_ok(end_post_receive(&pair.responder, 1, sges, 4));
    post_send(&pair.requester, pair_work(&pair, 1, 0, 20 * scale));
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_equal(expect_received(&pair.responder, 1, RP_WC_SUCCESS).length, 20 * scale);
    expect_copied(&pair.remote, 96 * scale, &pair.local, 0, 7 * scale);
    expect_copied(&pair.remote, 32 * scale, &pair.local, 7 * scale, 13 * scale);
    expect_copied(&pair.remote, 45 * scale, &pair.remote, 45 * scale, 51 * scale);
    expect_copied(&pair.remote, 0, &pair.remote, 0, 32 * scale);
}

static void scatter(const struct variant *variant)
{
    scatter_scaled(variant, 1);
    scatter_scaled(variant, 5003);
}

static void most_entries(const struct variant *variant)
{
    const rp_device_info *info = &side_here()->info;
    const uint32_t count = variant->opcode == RP_OP_READ ? info->max_read_sge : info->max_sge;
    const struct pair pair = PAIR(variant, .requester.max_send_sge = count);
    struct work work = pair_prepare(&pair, 1, 0, count * 100);
    work.wr.sge_count = count;
    for (uint32_t i = 0; i < count; i++)
        work.sges[i] = buffer_sge(&pair.local, i * 100, 100);
    post_send(&pair.requester, work);
    expect_done(&pair, 1, 0, count * 100);
}

/* The request waits for a receive while its source changes, so only a copy made at posting passes.
 */
static void inline_data(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .requester = {.max_send_sge = 2, .tuning.rnr_retries = RP_RETRY_FOREVER},
             .responder.tuning.rnr_delay_us = 1000);
    uint8_t bytes[PAIR_SIZE / 2];
    const uint32_t granted = pair.requester.info.max_inline;
    const uint32_t length = granted < sizeof bytes ? granted : sizeof bytes;
    if (length < 2)
        skip_because("the device grants no inline data");
    buffer_read(&pair.local, 0, bytes, length);
    struct work work = pair_work(&pair, 2, 0, length);
    work.wr.flags |= RP_SEND_INLINE;
    work.wr.sge_count = 2;
    work.sges[0] = (rp_sge){(uintptr_t)bytes, 1, 0};
    work.sges[1] = (rp_sge){(uintptr_t)bytes + 1, length - 1, BAD_KEY(pair.local.lkey)};
    post_send(&pair.requester, work_create(1, RP_OP_SEND, buffer_sge(&pair.local, 0, 0)));
    post_send(&pair.requester, work);
    explicit_bzero(bytes, length);

    expect_ok(end_post_receive(&pair.responder, 1, NULL, 0));
    pair_prepare(&pair, 2, 0, length);
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_received(&pair.responder, 1, RP_WC_SUCCESS);
    expect_done(&pair, 2, 0, length);
}

static void batch(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work works[WORK_BATCH_MAX];
    uint32_t posted;
    for (uint32_t i = 0; i < WORK_BATCH_MAX; i++)
        works[i] = pair_prepare(&pair, i, i * 256, 8 * i + 1);
    expect_ok(end_post_sends(&pair.requester, works, WORK_BATCH_MAX, &posted));
    expect_equal(posted, WORK_BATCH_MAX);
    for (uint32_t i = 0; i < WORK_BATCH_MAX; i++)
        expect_done(&pair, i, i * 256, 8 * i + 1);
}

static void read_only_source(const struct variant *variant)
{
    struct pair pair = PLAIN_PAIR(variant);
    if (variant->opcode == RP_OP_READ)
        pair.remote = buffer_create(pair.remote.side, pair.responder.pd, variant->remote, PAIR_SIZE,
                                    RP_ACCESS_REMOTE_READ);
    else
        pair.local =
            buffer_create(pair.local.side, pair.requester.pd, variant->local, PAIR_SIZE, 0);
    expect_works(&pair, 0, PAIR_SIZE);
}

static void within_one_process(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .size = 100 * KIB, .peer = side_here());
    expect_works(&pair, 0, SMALL);
    expect_works(&pair, KIB, 99 * KIB);
}

static void qp_connected_to_itself(const struct variant *variant)
{
    struct pair pair = PAIR(variant, .peer = side_here(), .unconnected = true);
    pair.responder = pair.requester;
    pair.remote = buffer_create(side_here(), pair.requester.pd, variant->remote, PAIR_SIZE,
                                RP_ACCESS_LOCAL_WRITE | opcode_right(variant->opcode));
    end_aim(&pair.requester, &pair.requester);
    expect_works(&pair, 0, PAIR_SIZE);
}

static void smallest_mtu(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning.mtu = 256);
    expect(end_query(&pair.requester).tuning.mtu <= 256);
    expect_works(&pair, 0, 5000);
}

const struct conformance_case transfer_cases[] = {
    CASE(basic, ON_ALL, IN_EVERY),
    CASE(whole_region, ON_TRANSFERS, IN_EVERY),
    CASE(small_sizes, ON_TRANSFERS, IN_BOTH),
    CASE(medium_sizes, ON_TRANSFERS, IN_MIXED),
    CASE(large, ON_TRANSFERS | ON_WRITE_IMM, IN_MIXED),
    CASE(huge, ON_TRANSFERS, IN_BOTH),
    CASE(zero_length, ON_ALL & ~ON_ATOMICS),
    CASE(empty_receive, ON_SEND | ON_SEND_IMM),
    CASE(receive_larger_than_message, ON_SEND, IN_BOTH),
    CASE(write_leaves_receive_buffer, ON_WRITE_IMM, IN_BOTH),
    CASE(one_sided_takes_no_receive, ON_ONE_SIDED),
    CASE(entries, ON_TRANSFERS, IN_BOTH),
    CASE(scatter, ON_SEND, IN_MIXED),
    CASE(most_entries, ON_TRANSFERS),
    CASE(inline_data, ON_SEND | ON_SEND_IMM | ON_WRITE | ON_WRITE_IMM, IN_BOTH),
    CASE(batch, ON_EACH_PATH, IN_BOTH),
    CASE(read_only_source, ON_TRANSFERS, IN_BOTH),
    CASE(within_one_process, ON_EACH_PATH, IN_BOTH),
    CASE(qp_connected_to_itself, ON_TRANSFERS),
    CASE(smallest_mtu, ON_TRANSFERS),
    {0},
};
