/* RP_ACCESS_MOVE_PAGES keeps every byte and every write, and leaves ordinary memory behind. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/maps.h"
#include "support/buffer.h"
#include "support/check.h"

#define MOVED (ACCESS_ALL | RP_ACCESS_MOVE_PAGES)
#define PAGES 8U
#define REGIONS 5U
#define STEPS 60

static rp_device *devices[2];
static rp_pd *pds[2];
static size_t page;
static char **arguments;

static int open_devices(void **state)
{
    (void)state;
    page = (size_t)getpagesize();
    for (size_t i = 0; i < COUNT_OF(devices); i++) {
        expect_ok(rp_device_open("shm", NULL, &devices[i]));
        expect_ok(rp_pd_create(devices[i], &pds[i]));
    }
    return 0;
}

static int close_devices(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(devices); i++) {
        expect_ok(rp_pd_destroy(pds[i]));
        expect_ok(rp_device_close(devices[i]));
    }
    return 0;
}

static rp_mr *move_or_skip(void *addr, size_t length)
{
    rp_mr *mr = NULL;
    const rp_status status = rp_mr_register(pds[0], addr, length, MOVED, &mr);
    if (status == RP_ERR_UNSUPPORTED) {
        print_message("skipped: %s\n", rp_last_error());
        skip();
    }
    expect_ok(status);
    return mr;
}

static bool is_shared(const void *addr)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    bool shared = false;
    for (char line[512]; maps != NULL && fgets(line, sizeof line, maps) != NULL;) {
        char *rest = line;
        const uintptr_t start = strtoull(rest, &rest, 16);
        const uintptr_t end = strtoull(rest + 1, &rest, 16);
        if (start <= (uintptr_t)addr && (uintptr_t)addr < end)
            shared = rest[4] == 's';
    }
    return maps != NULL && fclose(maps) == 0 && shared;
}

static void *map_pages(size_t count, int protection)
{
    void *data = mmap(NULL, count * page, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(data, MAP_FAILED);
    return data;
}

static void expect_success(pid_t child)
{
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void moves_and_returns(volatile char *byte)
{
    *byte = 1;
    rp_mr *mr = move_or_skip((void *)(uintptr_t)byte, 1);
    assert_true(is_shared(rp_mr_data(mr)));
    const pid_t child = fork();
    if (child == 0)
        _exit((*byte)++ != 1);
    *byte += 2;
    expect_success(child);
    assert_true(is_shared(rp_mr_data(mr)));
    expect_ok(rp_mr_destroy(mr));
    assert_false(is_shared((void *)(uintptr_t)byte));
    assert_int_equal(*byte, 3);
}

static void heap_stack_and_static_data_move(void **state)
{
    (void)state;
    static char initialised = 1;
    char local;
    moves_and_returns(&initialised);
    moves_and_returns(&local);
    char *heap = malloc(1);
    moves_and_returns(heap);
    free(heap);
}

/* The kernel calls the mapping that holds this place the stack, even once it is a single page. */
static void the_page_of_the_arguments_moves_twice(void **state)
{
    (void)state;
    for (int i = 0; i < 2; i++)
        expect_ok(rp_mr_destroy(move_or_skip((void *)(arguments - 1), 1)));
}

/* Counts in every page, by stores and by system calls, and checks that no count is lost. */
struct writer {
    volatile uint64_t *words;
    _Atomic bool stop;
    bool lost;
};

static void *write_pages(void *argument)
{
    struct writer *writer = argument;
    int ends[2] = {-1, -1};
    writer->lost = pipe(ends) != 0;
    for (uint64_t round = 1; !writer->stop && !writer->lost; round++) {
        for (size_t i = 0; i < PAGES; i++) {
            volatile uint64_t *words = writer->words + i * page / sizeof *words;
            writer->lost |=
                ++words[0] != round || words[1] != round - 1 ||
                write(ends[1], &round, sizeof round) != sizeof round ||
                read(ends[0], (void *)(uintptr_t)&words[1], sizeof round) != sizeof round;
        }
    }
    close(ends[0]);
    close(ends[1]);
    return NULL;
}

/* The pages are private, and all show the same moment of the writer's work. */
__attribute__((no_sanitize("thread"))) static bool is_snapshot(uint64_t *words)
{
    const uint64_t first = words[0];
    for (size_t i = 0; i < PAGES; i++) {
        uint64_t *word = words + i * page / sizeof *words;
        if (is_shared(word) || first - *word > 1)
            return false;
        *word = 0;
    }
    return true;
}

static void overlapping_regions_lose_no_write(void **state)
{
    (void)state;
    static struct writer writer;
    char *data = map_pages(PAGES, PROT_READ | PROT_WRITE);
    rp_mr *regions[REGIONS] = {move_or_skip(data + 1, page)};
    writer.words = (void *)data;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, write_pages, &writer), 0);
    uint64_t seed = 15;
    for (int step = 0; step < STEPS; step++) {
        rp_mr **mr = &regions[random_below(&seed, REGIONS)];
        const uint32_t offset = random_below(&seed, (uint32_t)(PAGES * page));
        const size_t length = 1 + random_below(&seed, (uint32_t)(PAGES * page) - offset);
        if (*mr != NULL) {
            expect_ok(rp_mr_destroy(*mr));
            *mr = NULL;
        } else {
            expect_ok(rp_mr_register(pds[step % 2], data + offset, length, MOVED, mr));
        }
        if (step % 6 == 0) {
            const pid_t child = fork();
            if (child == 0)
                _exit(!is_snapshot((void *)data));
            expect_success(child);
        }
        for (char *at = data; at < data + PAGES * page; at += page) {
            bool covered = false;
            for (size_t i = 0; i < REGIONS; i++) {
                const uint64_t start = rp_mr_addr(regions[i]);
                covered |= start < (uintptr_t)at + page &&
                           (uintptr_t)at < start + rp_mr_length(regions[i]);
            }
            assert_int_equal(is_shared(at), covered);
        }
    }
    for (size_t i = 0; i < REGIONS; i++)
        expect_ok(rp_mr_destroy(regions[i]));
    writer.stop = true;
    pthread_join(thread, NULL);
    assert_false(writer.lost);
    munmap(data, PAGES * page);
}

static void an_ordinary_region_keeps_its_pages_as_they_are(void **state)
{
    (void)state;
    char *data = map_pages(1, PROT_READ | PROT_WRITE);
    rp_mr *moved = move_or_skip(data, 8);
    rp_mr *ordinary = NULL;
    expect_ok(rp_mr_register(pds[1], data + 8, 8, ACCESS_ALL, &ordinary));
    expect_ok(rp_mr_destroy(moved));
    const pid_t child = fork();
    if (child == 0)
        _exit(is_shared(data));
    expect_success(child);
    assert_true(is_shared(data));
    expect_ok(rp_mr_destroy(ordinary));
    assert_false(is_shared(data));

    expect_ok(rp_mr_register(pds[1], data + 8, 8, ACCESS_ALL, &ordinary));
    assert_int_equal(rp_mr_register(pds[0], data, 8, MOVED, &moved), RP_ERR_BUSY);
    expect_ok(rp_mr_destroy(ordinary));
    munmap(data, page);
}

static void a_page_that_could_not_move_back_does_so_with_its_next_region(void **state)
{
    (void)state;
    char *data = map_pages(2, PROT_READ | PROT_WRITE);
    rp_mr *moved = move_or_skip(data, 8);
    struct rlimit files;
    expect(getrlimit(RLIMIT_NOFILE, &files) == 0);
    expect(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}) == 0);
    const rp_status status = rp_mr_destroy(moved);
    expect(setrlimit(RLIMIT_NOFILE, &files) == 0);
    expect_ok(status);
    assert_true(is_shared(data));

    rp_mr *covering = NULL;
    rp_mr *unrelated = NULL;
    expect_ok(rp_mr_register(pds[1], data, 8, ACCESS_ALL, &covering));
    expect_ok(rp_mr_register(pds[1], data + page, 8, ACCESS_ALL, &unrelated));
    expect_ok(rp_mr_destroy(unrelated));
    expect_ok(rp_mr_destroy(covering));
    assert_false(is_shared(data));
    munmap(data, 2 * page);
}

static void the_last_of_several_ordinary_regions_moves_a_page_back(void **state)
{
    (void)state;
    char *data = map_pages(1, PROT_READ | PROT_WRITE);
    rp_mr *older = move_or_skip(data, 8);
    for (int i = 0; i < 3; i++) {
        rp_mr *newer = NULL;
        expect_ok(rp_mr_register(pds[1], data, 8, ACCESS_ALL, &newer));
        expect_ok(rp_mr_destroy(older));
        assert_true(is_shared(data));
        older = newer;
    }
    expect_ok(rp_mr_destroy(older));
    assert_false(is_shared(data));
    munmap(data, page);
}

static _Atomic int files_opened;
static _Atomic long bytes_read;
static bool queries_fail; /* as they do before Linux 6.11 */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);
int __real_fileno(FILE *file);
int __wrap_fileno(FILE *file);
int __real_fclose(FILE *file);
int __wrap_fclose(FILE *file);

int __wrap_fileno(FILE *file)
{
    return queries_fail ? -1 : __real_fileno(file);
}

int __wrap_fclose(FILE *file)
{
    bytes_read += ftell(file);
    return __real_fclose(file);
}

FILE *__wrap_fopen(const char *path, const char *mode)
{
    files_opened++;
    return __real_fopen(path, mode);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void an_unrelated_region_goes_without_a_look_at_the_mappings(void **state)
{
    (void)state;
    char *data = map_pages(2, PROT_READ | PROT_WRITE);
    rp_mr *moved = move_or_skip(data, 8);
    rp_mr *ordinary = NULL;
    expect_ok(rp_mr_register(pds[1], data + page, 8, ACCESS_ALL, &ordinary));
    const int opened = files_opened;
    expect_ok(rp_mr_destroy(ordinary));
    assert_int_equal(files_opened, opened);
    expect_ok(rp_mr_destroy(moved));
    assert_int_not_equal(files_opened, opened);
    munmap(data, 2 * page);
}

static void moving_does_not_read_the_other_mappings(void **state)
{
    (void)state;
    struct rp__map first;
    FILE *maps = rp__maps_open();
    assert_true(maps != NULL && rp__maps_next(maps, 0, &first));
    bytes_read = 0;
    fclose(maps);
    if (bytes_read != 0) {
        print_message("skipped: it needs PROCMAP_QUERY, from Linux 6.11\n");
        skip();
    }
    char *data = map_pages(1, PROT_READ | PROT_WRITE);
    expect_ok(rp_mr_destroy(move_or_skip(data, 8)));
    assert_int_equal(bytes_read, 0);
    assert_false(is_shared(data));
    munmap(data, page);
}

static struct rp__map map_at(const void *addr, bool as_text)
{
    const bool failed = queries_fail;
    struct rp__map map = {0};
    FILE *maps = rp__maps_open();
    queries_fail = as_text;
    assert_true(maps != NULL && rp__maps_next(maps, (uintptr_t)addr, &map));
    queries_fail = failed;
    fclose(maps);
    return map;
}

static void queries_agree_with_the_text(void **state)
{
    (void)state;
    char *data = map_pages(1, PROT_READ);
    rp_mr *allocated = NULL;
    expect_ok(rp_mr_alloc(pds[0], page, 0, &allocated));
    const void *places[] = {data, rp_mr_data(allocated), "constant", environ};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const struct rp__map asked = map_at(places[i], false);
        const struct rp__map text = map_at(places[i], true);
        assert_int_equal(asked.protection, text.protection);
        assert_int_equal(asked.shared, text.shared);
        assert_int_equal(asked.stack, text.stack);
        assert_int_equal(asked.offset, text.offset);
        assert_int_equal(asked.device, text.device);
        assert_int_equal(asked.inode, text.inode);
    }
    expect_ok(rp_mr_destroy(allocated));
    munmap(data, page);
}

static void executable_pages_are_refused(void **state)
{
    (void)state;
    void *code = map_pages(1, PROT_READ | PROT_WRITE);
    expect_ok(rp_mr_destroy(move_or_skip(code, 1)));
    assert_int_equal(mprotect(code, page, PROT_READ | PROT_EXEC), 0);
    rp_mr *mr = NULL;
    assert_int_equal(rp_mr_register(pds[0], code, 1, RP_ACCESS_MOVE_PAGES, &mr), RP_ERR_BAD_MEMORY);
    munmap(code, page);
}

int main(int argc, char **argv)
{
    (void)argc;
    arguments = argv;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(heap_stack_and_static_data_move),
        cmocka_unit_test(the_page_of_the_arguments_moves_twice),
        cmocka_unit_test(overlapping_regions_lose_no_write),
        cmocka_unit_test(an_ordinary_region_keeps_its_pages_as_they_are),
        cmocka_unit_test(a_page_that_could_not_move_back_does_so_with_its_next_region),
        cmocka_unit_test(the_last_of_several_ordinary_regions_moves_a_page_back),
        cmocka_unit_test(an_unrelated_region_goes_without_a_look_at_the_mappings),
        cmocka_unit_test(moving_does_not_read_the_other_mappings),
        cmocka_unit_test(queries_agree_with_the_text),
        cmocka_unit_test(executable_pages_are_refused),
    };
    const int failed = cmocka_run_group_tests_name("queries", tests, open_devices, close_devices);
    queries_fail = true;
    return failed + cmocka_run_group_tests_name("text", tests, open_devices, close_devices);
}
