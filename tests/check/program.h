/* What the two programs of wrong and corrected cases share. Each is run as `PROGRAM CASE wrong` or
 * `PROGRAM CASE right`, and ends with status 0 if the device behaved as the case expects. */
#ifndef RP_TESTS_CHECK_PROGRAM_H
#define RP_TESTS_CHECK_PROGRAM_H

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define AREA (64U << 10)
#define LENGTH 200U
#define DEPTH 8U
#define SKIPPED 77

#define REQUIRE(condition) require(condition, #condition, __LINE__)

/* Reports must name these functions, so each stays a function, and ends in no tail call. */
#define CASE(name) __attribute__((noinline)) static void name(bool wrong)

struct program_case {
    const char *name;
    void (*run)(bool wrong);
};

static inline void require(bool holds, const char *text, int line)
{
    if (holds)
        return;
    fprintf(stderr, "line %d: not true: %s\n", line, text);
    _exit(1);
}

/* A mistake that is left for the checking mode to find, even in a build with a sanitizer. */
__attribute__((noinline, unused, no_sanitize("address", "thread"))) static void
scribble(volatile uint8_t *byte)
{
    *byte = (uint8_t)(*byte + 1);
}

/* Reads a byte that the device may be writing, unseen by sanitizers. */
__attribute__((noinline, unused, no_sanitize("address", "thread"))) static uint8_t
peek(const volatile uint8_t *byte)
{
    return *byte;
}

static inline uint8_t *map_area(uint8_t *at)
{
    uint8_t *area = mmap(at, AREA, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | (at != NULL ? MAP_FIXED : 0), -1, 0);
    REQUIRE(area != MAP_FAILED);
    return area;
}

static inline bool is_filled(const uint8_t *data, uint8_t value, size_t length)
{
    return data[0] == value && memcmp(data, data + 1, length - 1) == 0;
}

/* Only a userfaultfd tells memory that was replaced from the original. */
static inline void skip_without_userfaultfd(void)
{
    const int user_mode_only = 1;
    const int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | user_mode_only);
    struct uffdio_api api = {.api = UFFD_API};
    struct uffdio_register range = {.range = {(uintptr_t)map_area(NULL), AREA},
                                    .mode = UFFDIO_REGISTER_MODE_WP};
    if (syscall(SYS_ioctl, fd, UFFDIO_API, &api) != 0 ||
        syscall(SYS_ioctl, fd, UFFDIO_REGISTER, &range) != 0)
        _exit(SKIPPED);
    close(fd);
}

static inline int run_case(const struct program_case *cases, int argc, char **argv)
{
    for (; argc == 3 && cases->name != NULL; cases++) {
        if (strcmp(cases->name, argv[1]) == 0) {
            cases->run(strcmp(argv[2], "wrong") == 0);
            return 0;
        }
    }
    fprintf(stderr, "usage: %s CASE wrong|right\n", argv[0]);
    return 2;
}

#endif
