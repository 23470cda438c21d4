/* Arenas and segments, seen from inside. */
#include <sys/mman.h>

#include "loopback.h"
#include "soft/mapped/remote.h"
#include "unit.h"

static uint32_t segment_count(const struct loopback *loop)
{
    return ((const struct mapped_device *)loop->device)->segments.count;
}

static void regions_never_overlap_and_come_back_zeroed(void **state)
{
    (void)state;
    struct loopback loop;
    loopback_open(&loop);
    rp_mr *mrs[64] = {NULL};
    uint64_t seed = 7;
    for (int step = 0; step < 2000; step++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        const uint8_t at = (uint8_t)((seed >> 33) % RP__COUNT(mrs));
        if (mrs[at] != NULL) {
            const uint8_t *data = rp_mr_data(mrs[at]);
            assert_int_equal(data[0], at + 1);
            assert_int_equal(data[rp_mr_length(mrs[at]) - 1], at + 1);
            assert_ok(rp_mr_destroy(mrs[at]));
        }
        const size_t length = 1 + (seed >> 20) % (1U << (seed >> 50) % 20);
        assert_ok(rp_mr_alloc(loop.pd, length, 0, &mrs[at]));
        uint8_t *data = rp_mr_data(mrs[at]);
        assert_int_equal(data[0] | data[length - 1], 0);
        data[0] = data[length - 1] = (uint8_t)(at + 1);
    }
    for (size_t i = 0; i < RP__COUNT(mrs); i++)
        assert_ok(rp_mr_destroy(mrs[i]));
    loopback_close(&loop);
}

static void many_regions_share_few_segments_which_are_given_back(void **state)
{
    (void)state;
    enum { REGIONS = 10000 };
    static rp_mr *mrs[REGIONS];
    struct loopback loop;
    loopback_open(&loop);
    const uint32_t before = segment_count(&loop);
    for (size_t i = 0; i < REGIONS; i++)
        assert_ok(rp_mr_alloc(loop.pd, 100, 0, &mrs[i]));
    assert_in_range(segment_count(&loop), before + 2, before + 10);
    for (size_t i = 0; i < REGIONS; i++)
        assert_ok(rp_mr_destroy(mrs[i]));
    assert_int_equal(segment_count(&loop), before + 1);
    loopback_close(&loop);
}

static void a_segment_that_takes_a_freed_index_is_mapped_afresh(void **state)
{
    (void)state;
    assert_ok(rp_setting_set("shm_huge_pages", "off"));
    struct loopback loop;
    loopback_open(&loop);
    loopback_connect(&loop);
    for (uint8_t round = 1; round <= 5; round++) {
        rp_mr *large = NULL;
        rp_wc wc;
        assert_ok(rp_mr_alloc(loop.pd, 17 << 20, 0, &large));
        memset(rp_mr_data(large), round, 1000);
        assert_ok(loopback_post_recv(&loop, 1, 0, 1000));
        assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(large, 0, 1000)));
        for (int side = 0; side < 2; side++) {
            assert_int_equal(rp_cq_wait(loop.cqs[side], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
            assert_int_equal(wc.status, RP_WC_SUCCESS);
        }
        assert_memory_equal(rp_mr_data(loop.mr), rp_mr_data(large), 1000);
        assert_ok(rp_mr_destroy(large));
    }
    loopback_disconnect(&loop);
    loopback_close(&loop);
}

static enum mapped_lookup look_up_source(const struct loopback *loop, rp_sge range)
{
    struct mapped_qp *qp = loopback_qp(loop, 0);
    struct mapped_place place;
    const struct soft_hold held = soft_lock(&qp->soft.member);
    const enum mapped_lookup result = rp__mapped_enter(qp, range, 0, &place);
    soft_unlock(held);
    return result;
}

static void not_even_an_empty_range_is_found_in_a_refused_segment(void **state)
{
    (void)state;
    struct loopback loop;
    loopback_open(&loop);
    loopback_connect(&loop);
    const rp_sge empty = rp_mr_sge(loop.mr, 0, 0);
    struct mapped_key *key =
        &((struct mapped_device *)loop.device)->control->keys[rp__key_index(empty.lkey)];
    const uint32_t segment = atomic_fetch_add(&key->segment, 100);
    const uint64_t offset = atomic_exchange(&key->offset, 0);
    const uint64_t deadline_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
    while (look_up_source(&loop, empty) == MAPPED_PENDING && rp__now_ns() < deadline_ns)
        usleep(100);
    assert_int_equal(look_up_source(&loop, empty), MAPPED_UNREACHABLE);
    key->segment = segment;
    key->offset = offset;
    loopback_disconnect(&loop);
    loopback_close(&loop);
}

static bool is_resident(struct mapped_block block)
{
    unsigned char state = 0;
    assert_int_equal(mincore(mapped_block_data(block), 1, &state), 0);
    return (state & 1) != 0;
}

/* With no arena, a fresh block, a freed block and a full arena. */
static void prefaulting_touches_the_next_block_and_none_in_use(void **state)
{
    (void)state;
    struct loopback loop;
    loopback_open(&loop);
    struct mapped_device *device = (struct mapped_device *)loop.device;
    struct mapped_block blocks[5];
    const size_t size = device->memory->arena_size / (RP__COUNT(blocks) - 1);
    rp__mutex_lock(&loop.device->mutex);
    for (size_t i = 0; i < RP__COUNT(blocks); i++) {
        rp__mapped_prefault(device, size);
        assert_ok(rp__mapped_alloc(device, size, &blocks[i]));
        assert_true(blocks[i].offset == 0 || is_resident(blocks[i]));
        *mapped_block_data(blocks[i]) = 1;
    }
    rp__mapped_free(device, blocks[RP__COUNT(blocks) - 1]);
    rp__mapped_prefault(device, size);
    assert_ok(rp__mapped_alloc(device, size, &blocks[RP__COUNT(blocks) - 1]));
    assert_true(is_resident(blocks[RP__COUNT(blocks) - 1]));
    for (size_t i = 0; i < RP__COUNT(blocks); i++) {
        assert_int_equal(*mapped_block_data(blocks[i]), i < RP__COUNT(blocks) - 1);
        rp__mapped_free(device, blocks[i]);
    }
    rp__mutex_unlock(&loop.device->mutex);
    loopback_close(&loop);
}

static void a_freed_ring_is_zeroed_and_keeps_at_most_its_first_page(void **state)
{
    (void)state;
    const size_t page = (size_t)getpagesize();
    struct loopback loop;
    loopback_open(&loop);
    struct mapped_device *device = (struct mapped_device *)loop.device;
    rp__mutex_lock(&loop.device->mutex);
    for (size_t at = 0; at < MAPPED_RING_BYTES; at += page) {
        struct mapped_block block;
        unsigned char resident[MAPPED_RING_BYTES / 4096];
        assert_ok(rp__mapped_alloc(device, MAPPED_RING_BYTES, &block));
        uint8_t *data = mapped_block_data(block);
        data[0] = data[at + page - 1] = 1;
        rp__mapped_free_ring(device, block);
        assert_int_equal(mincore(data, MAPPED_RING_BYTES, resident), 0);
        assert_int_equal(resident[at / page] & 1, at == 0);
        assert_int_equal(data[0] | data[at + page - 1], 0);
    }
    rp__mutex_unlock(&loop.device->mutex);
    loopback_close(&loop);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(regions_never_overlap_and_come_back_zeroed),
        cmocka_unit_test(many_regions_share_few_segments_which_are_given_back),
        cmocka_unit_test(a_segment_that_takes_a_freed_index_is_mapped_afresh),
        cmocka_unit_test(not_even_an_empty_range_is_found_in_a_refused_segment),
        cmocka_unit_test(a_freed_ring_is_zeroed_and_keeps_at_most_its_first_page),
        cmocka_unit_test(prefaulting_touches_the_next_block_and_none_in_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
