/* Registering the caller's memory with RP_ACCESS_MOVE_PAGES, or at an iova. */
#include <sys/mman.h>
#include <unistd.h>

#include "conformance.h"

#define LENGTH 9001U
#define IOVA UINT64_C(0x7700000000)

/* The pair's buffer in this process is replaced with a region at `data`. */
static rp_mr *use(struct pair *pair, uint8_t *data, uint64_t iova, uint32_t flags)
{
    const bool responder_here = pair->remote.side == side_here();
    const uint32_t access =
        RP_ACCESS_LOCAL_WRITE | flags |
        (responder_here ? opcode_right(pair->opcode) : read_target_right(pair->opcode));
    rp_pd *pd = responder_here ? pair->responder.pd : pair->requester.pd;
    rp_mr *mr = NULL;
    const rp_status status = rp_mr_register_iova(pd, data, LENGTH, iova, access, &mr);
    if (status == RP_ERR_UNSUPPORTED)
        skip_because("%s", rp_last_error());
    expect_ok(status);
    struct buffer *buffer = responder_here ? &pair->remote : &pair->local;
    *buffer = (struct buffer){side_here(),    mr, data, rp_mr_addr(mr), LENGTH, rp_mr_lkey(mr),
                              rp_mr_rkey(mr), 0};
    buffer_refill(buffer);
    return mr;
}

static uint8_t *static_memory(void)
{
    static _Alignas(8) uint8_t memory[2 * LENGTH];
    return memory;
}

static void overlapping_targets(const struct variant *variant)
{
    struct pair pair = PAIR(variant, .responder_here = true);
    uint8_t *low = static_memory();
    uint8_t *high = low + LENGTH - 1;
    rp_mr *first = use(&pair, low, (uintptr_t)low, RP_ACCESS_MOVE_PAGES);
    expect_works(&pair, 0, LENGTH);
    rp_mr *second = use(&pair, high, (uintptr_t)high, RP_ACCESS_MOVE_PAGES);
    expect_ok(rp_mr_destroy(first));
    expect_works(&pair, 0, LENGTH);
    expect_ok(rp_mr_destroy(second));
    if (variant->opcode == RP_OP_WRITE)
        expect_copied(&pair.remote, 0, &pair.local, 0, LENGTH);
}

static void sealed_file_as_target(const struct variant *variant)
{
    struct pair pair = PAIR(variant, .responder_here = true);
    const int fd = sealed_memfd(PAIR_SIZE);
    uint8_t *data = mmap(NULL, PAIR_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    expect(data != MAP_FAILED);
    rp_mr *mr = use(&pair, data + 5000, (uintptr_t)data + 5000, RP_ACCESS_MOVE_PAGES);
    expect_works(&pair, 0, LENGTH);
    static uint8_t in_file[LENGTH];
    expect_equal(pread(fd, in_file, LENGTH, 5000), LENGTH);
    expect(buffer_equals(&pair.remote, in_file, LENGTH));
    expect_ok(rp_mr_destroy(mr));
    munmap(data, PAIR_SIZE);
    close(fd);
}

static void at_iova(const struct variant *variant, bool responder_here, uint32_t flags)
{
    struct pair pair = PAIR(variant, .responder_here = responder_here);
    const uint64_t iova = IOVA + (uintptr_t)static_memory() % (uintptr_t)getpagesize();
    rp_mr *mr = use(&pair, static_memory(), iova, flags);
    expect_equal(rp_mr_addr(mr), iova);
    expect_works(&pair, 0, LENGTH);
    expect_ok(rp_mr_destroy(mr));
}

static void source_at_iova(const struct variant *variant)
{
    at_iova(variant, false, 0);
}

static void target_at_iova(const struct variant *variant)
{
    at_iova(variant, true, 0);
}

static void moved_target_at_iova(const struct variant *variant)
{
    at_iova(variant, true, RP_ACCESS_MOVE_PAGES);
}

const struct conformance_case moved_cases[] = {
    CASE(overlapping_targets, ON_EACH_PATH),
    CASE(sealed_file_as_target, ON_WRITE),
    CASE(source_at_iova, ON_TRANSFERS, .needs = RP_CAP_IOVA),
    CASE(target_at_iova, ON_EACH_PATH, .needs = RP_CAP_IOVA | RP_CAP_REMOTE_REGISTERED),
    CASE(moved_target_at_iova, ON_WRITE, .needs = RP_CAP_IOVA),
    {0},
};
