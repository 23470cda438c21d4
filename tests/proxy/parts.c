/* The proxy's containers, against simple models. */
#include <stdlib.h>
#include <string.h>

#include "base/handles.h"
#include "proxy.h"
#include "proxy/client/bitmap.h"
#include "proxy/protocol/ring.h"

#define ROW 1000U

/* The lowest run that fits, or ROW. */
static uint32_t first_fit(const bool *taken, uint32_t count)
{
    for (uint32_t at = 0, run = 0; at < ROW; at++) {
        run = taken[at] ? 0 : run + 1;
        if (run == count)
            return at + 1 - count;
    }
    return ROW;
}

static void the_bitmap_allocator_is_first_fit(void)
{
    static struct rp__bitmap row = {.count = ROW};
    bool taken[ROW] = {0};
    struct {
        uint32_t first, count;
    } runs[24] = {0};
    uint64_t state = suite_options.seed;
    for (uint32_t round = 0; round < suite_rounds(20000); round++) {
        const uint32_t i = random_below(&state, COUNT_OF(runs));
        if (runs[i].count != 0) {
            rp__bitmap_give(&row, runs[i].first, runs[i].count);
            memset(&taken[runs[i].first], false, runs[i].count);
            runs[i].count = 0;
            continue;
        }
        const uint32_t count = 1 + random_below(&state, round % 3 == 0 ? 300 : 66);
        const uint32_t wanted = first_fit(taken, count);
        expect_equal(rp__bitmap_take(&row, count, &runs[i].first), wanted != ROW);
        if (wanted != ROW) {
            expect_equal(runs[i].first, wanted);
            memset(&taken[wanted], true, count);
            runs[i].count = count;
        }
    }
}

static void stale_handles_find_nothing(void)
{
    struct rp__handles table = {0};
    int items[2];
    uint32_t kept = 0;
    uint32_t handle = 0;
    expect(rp__handles_find(&table, 0) == NULL);
    expect_ok(rp__handles_add(&table, &items[0], &kept));
    for (uint32_t round = 0; round < 3U << RP__HANDLE_GENERATION_BITS; round++) {
        const uint32_t stale = handle;
        expect_ok(rp__handles_add(&table, &items[1], &handle));
        expect(handle != 0 && rp__handle_index(handle) == 1);
        rp__handles_remove(&table, stale);
        expect(rp__handles_find(&table, stale) == NULL);
        expect(rp__handles_find(&table, handle) == &items[1]);
        rp__handles_remove(&table, handle);
    }
    expect(rp__handles_find(&table, kept) == &items[0]);
    expect(rp__handles_find(&table, UINT32_MAX) == NULL);
    rp__handles_destroy(&table);
}

static size_t make_entry(uint64_t *state, union rp__entry *entry)
{
    const size_t length = random_below(state, sizeof entry->post + 1);
    for (size_t i = 0; i < COUNT_OF(entry->words); i++)
        entry->words[i] = random_next(state);
    return length;
}

static void ring_carries_entries_past_the_wrap(void)
{
    static struct rp__ring ring;
    struct rp__ring_writer writer = rp__ring_writer(&ring, NULL);
    struct rp__ring_reader reader = rp__ring_reader(&ring);
    uint64_t written = suite_options.seed;
    uint64_t read = written;
    union rp__entry entry;
    union rp__entry wanted;
    struct rp__entry_head head = {0};
    for (int lap = 0; lap < 8; lap++) {
        uint32_t count = 0;
        for (; rp__ring_has_room(&writer, RP__ENTRY_CELLS_MAX); count++) {
            const size_t length = make_entry(&written, &entry);
            rp__ring_write(&writer, RP__ENTRY_SEND, &entry, length);
        }
        expect(rp__ring_unread(&writer) > RP__RING_CELLS - RP__ENTRY_CELLS_MAX);
        for (; count > 0; count--) {
            expect_equal(rp__ring_read(&reader, &head, &entry), RP__RING_ENTRY);
            expect_equal(head.length, make_entry(&read, &wanted));
            expect(memcmp(entry.words, wanted.words, head.length) == 0);
        }
        expect_equal(rp__ring_read(&reader, &head, &entry), RP__RING_EMPTY);
        rp__ring_release(&reader);
    }
    expect(reader.position < RP__RING_START);
}

const struct proxy_case parts_cases[] = {
    CASE(the_bitmap_allocator_is_first_fit),
    CASE(stale_handles_find_nothing),
    CASE(ring_carries_entries_past_the_wrap),
    {0},
};
