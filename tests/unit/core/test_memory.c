/* What core checks before a backend sees a region. */
#include "fake.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))
#define LONG_RANGE ((size_t)64 * MIB)
#define WRITE RP_ACCESS_LOCAL_WRITE

static bool hide_proc;
static bool proc_is_only_text; /* as before Linux 6.11 */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode)
{
    errno = ENOENT;
    FILE *file = hide_proc ? NULL : __real_fopen(path, mode);
    if (file == NULL || !proc_is_only_text)
        return file;
    static char text[MIB];
    const size_t length = fread(text, 1, sizeof(text), file);
    fclose(file);
    return fmemopen(text, length, "r");
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static rp_status try_register(const struct rig *rig, void *addr, size_t length, uint32_t access)
{
    rp_mr *mr = NULL;
    const rp_status status = rp_mr_register(rig->pd, addr, length, access, &mr);
    expect(status != RP_OK || (rp_mr_data(mr) == addr && rp_mr_length(mr) == length));
    assert_ok(rp_mr_destroy(mr));
    return status;
}

static uint8_t *map(size_t length, int fd)
{
    const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    uint8_t *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, flags, fd, 0);
    expect(pages != MAP_FAILED);
    return pages;
}

static int make_file(size_t length, int seals)
{
    const int fd = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    expect(ftruncate(fd, (off_t)length) == 0 && fcntl(fd, F_ADD_SEALS, seals) == 0);
    return fd;
}

static void rights_and_sizes_are_checked(void **state)
{
    const struct rig *rig = *state;
    rp_mr *mr = NULL;
    assert_fails(rp_mr_alloc(rig->pd, 1, RP_ACCESS_REMOTE_WRITE, &mr), RP_ERR_ACCESS,
                 "add RP_ACCESS_LOCAL_WRITE");
    assert_fails(rp_mr_alloc(rig->pd, 1, RP_ACCESS_REMOTE_ATOMIC, &mr), RP_ERR_ACCESS, "atomic");
    assert_fails(rp_mr_alloc(rig->pd, 1, 0x8000, &mr), RP_ERR_INVALID, "unknown bits");
    assert_fails(rp_mr_alloc(rig->pd, 0, 0, &mr), RP_ERR_INVALID, "length 0");
    assert_fails(rp_mr_alloc(rig->pd, SIZE_MAX, 0, &mr), RP_ERR_LIMIT, "up to 1 TiB");
    assert_fails(try_register(rig, (void *)(UINTPTR_MAX - 9), 20, 0), RP_ERR_BAD_MEMORY, "leaves");
}

static void any_mapped_memory_registers(void **state)
{
    static const char constant[] = "in a read-only segment";
    char stack[100];
    char *heap = malloc(100000);
    assert_ok(try_register(*state, stack + 1, 99, WRITE));
    assert_ok(try_register(*state, heap + 3, 99997, WRITE));
    assert_ok(try_register(*state, (void *)(uintptr_t)constant, sizeof(constant), 0));
    assert_fails(try_register(*state, (void *)(uintptr_t)constant, sizeof(constant), WRITE),
                 RP_ERR_BAD_MEMORY, "read-only");
    free(heap);
}

static void one_bad_page_is_found_in_a_range_of_any_length(void **state)
{
    const size_t lengths[] = {4 * PAGE, MIB, LONG_RANGE};
    for (size_t i = 0; i < 2 * COUNT_OF(lengths); i++) {
        const size_t length = lengths[i / 2];
        proc_is_only_text = i % 2 != 0;
        uint8_t *pages = map(length, -1);
        uint8_t *middle = pages + length / 2;
        char where[32];
        snprintf(where, sizeof(where), "page at %p", (void *)middle);
        mprotect(middle, PAGE, PROT_READ);
        assert_ok(try_register(*state, pages, length, 0));
        assert_ok(try_register(*state, pages + 1, length / 2 - 1, WRITE));
        assert_fails(try_register(*state, pages + 1, length / 2, WRITE), RP_ERR_BAD_MEMORY, where);
        mprotect(middle, PAGE, PROT_NONE);
        assert_fails(try_register(*state, pages, length, 0), RP_ERR_BAD_MEMORY, "not readable");
        munmap(middle, PAGE);
        assert_fails(try_register(*state, pages, length, 0), RP_ERR_BAD_MEMORY, "not mapped");

        hide_proc = true;
        assert_ok(try_register(*state, pages, length / 2, WRITE));
        expect_status(try_register(*state, pages, length, 0), RP_ERR_BAD_MEMORY);
        hide_proc = false;
        munmap(pages, length);
    }
    proc_is_only_text = false;
}

static void a_short_ranges_rights_are_checked_without_proc(void **state)
{
    if (madvise(NULL, 1, MADV_POPULATE_READ) == 0 || errno != ENOMEM)
        skip_for("only MADV_POPULATE_READ, from Linux 5.14, can tell");
    uint8_t *pages = map(MIB, -1);
    assert_ok(try_register(*state, pages, MIB, WRITE));
    mprotect(pages + PAGE, PAGE, PROT_READ);
    hide_proc = true;
    const rp_status status = try_register(*state, pages, MIB, WRITE);
    hide_proc = false;
    expect_status(status, RP_ERR_BAD_MEMORY);
    munmap(pages, MIB);
}

static void a_long_range_stays_out_of_memory(void **state)
{
    uint8_t *pages = map(LONG_RANGE, -1);
    unsigned char resident = 1;
    assert_ok(try_register(*state, pages, LONG_RANGE, WRITE));
    expect_equal(mincore(pages + LONG_RANGE / 2, PAGE, &resident), 0);
    expect_equal(resident & 1, 0);
    munmap(pages, LONG_RANGE);
}

static void a_mapping_past_its_files_end_raises_no_signal(void **state)
{
    if (madvise(NULL, 1, MADV_POPULATE_READ) == 0 || errno != ENOMEM)
        skip_for("only MADV_POPULATE_READ, from Linux 5.14, can tell");
    const int fd = make_file(PAGE, 0);
    uint8_t *pages = map(LONG_RANGE, fd);
    assert_ok(try_register(*state, pages, PAGE, WRITE));
    assert_fails(try_register(*state, pages, PAGE + 1, 0), RP_ERR_BAD_MEMORY, "too short");
    assert_fails(try_register(*state, pages, LONG_RANGE, 0), RP_ERR_BAD_MEMORY, "too short");
    expect(mmap(pages + 2 * PAGE, MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
           MAP_FAILED);
    assert_fails(try_register(*state, pages, MIB, 0), RP_ERR_BAD_MEMORY, "too short");
    munmap(pages, LONG_RANGE);
    close(fd);
}

static void import_maps_any_range_of_a_sealed_file(void **state)
{
    const struct rig *rig = *state;
    const int fd = make_file(3 * PAGE, F_SEAL_SHRINK);
    rp_mr *mr = NULL;
    expect_equal(pwrite(fd, "shared", 6, (off_t)PAGE + 5), 6);
    assert_ok(rp_mr_import(rig->pd, fd, PAGE + 5, 2 * PAGE - 5, 16 * PAGE + 5, WRITE, &mr));
    assert_memory_equal(rp_mr_data(mr), "shared", 6);
    expect_equal(rp_mr_sge(mr, 2, 1).addr, 16 * PAGE + 7);

    uint8_t *first_page = (uint8_t *)rp_mr_data(mr) - 5;
    fake.failing = "mr_destroy";
    expect_status(rp_mr_destroy(mr), RP_ERR_SYSTEM);
    expect_equal(msync(first_page, PAGE, MS_ASYNC), 0);
    fake.failing = "mr_create";
    assert_ok(rp_mr_destroy(mr));
    expect(msync(first_page, PAGE, MS_ASYNC) != 0);

    expect_status(rp_mr_import(rig->pd, fd, 0, 1, 0, 0, &mr), RP_ERR_SYSTEM);
    assert_fails(rp_mr_import(rig->pd, fd, 1, 3 * PAGE, 0, 0, &mr), RP_ERR_BAD_MEMORY, "only");
    assert_fails(rp_mr_import(rig->pd, fd, UINT64_MAX, 2, 0, 0, &mr), RP_ERR_BAD_MEMORY, "only");
    assert_fails(rp_mr_import(rig->pd, fd, 0, 1, 5, 0, &mr), RP_ERR_INVALID, "into a page");
    assert_fails(rp_mr_import(rig->pd, fd, 0, 2 * PAGE, -PAGE, 0, &mr), RP_ERR_INVALID, "wrap");
    close(fd);
    assert_fails(rp_mr_import(rig->pd, -1, 0, 1, 0, 0, &mr), RP_ERR_INVALID, "descriptor -1");
}

static void import_respects_seals(void **state)
{
    const struct rig *rig = *state;
    const int unsealed = make_file(PAGE, F_SEAL_GROW);
    const int frozen = make_file(PAGE, F_SEAL_SHRINK | F_SEAL_FUTURE_WRITE);
    rp_mr *mr = NULL;
    assert_fails(rp_mr_import(rig->pd, unsealed, 0, 1, 0, 0, &mr), RP_ERR_BAD_MEMORY, "SHRINK");
    assert_fails(rp_mr_import(rig->pd, frozen, 0, 1, 0, WRITE, &mr), RP_ERR_BAD_MEMORY,
                 "read-only");
    assert_ok(rp_mr_import(rig->pd, frozen, 0, 1, 0, 0, &mr));
    expect_equal(rp_mr_addr(mr), (uintptr_t)rp_mr_data(mr));
    assert_ok(rp_mr_destroy(mr));
    close(unsealed);
    close(frozen);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(rights_and_sizes_are_checked),
        RIG_TEST(any_mapped_memory_registers),
        RIG_TEST(one_bad_page_is_found_in_a_range_of_any_length),
        RIG_TEST(a_short_ranges_rights_are_checked_without_proc),
        RIG_TEST(a_long_range_stays_out_of_memory),
        RIG_TEST(a_mapping_past_its_files_end_raises_no_signal),
        RIG_TEST(import_maps_any_range_of_a_sealed_file),
        RIG_TEST(import_respects_seals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
