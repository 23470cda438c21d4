/* What the benchmark programs share. A failure prints a complaint and ends the process. */
#ifndef RP_BENCH_SUPPORT_H
#define RP_BENCH_SUPPORT_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Passes on a result of the library that is not a failure. */
int bench_check(int result);
/* For system calls: `what` failed, as errno says. */
_Noreturn void bench_fail(const char *what);

static inline void bench_require(bool done, const char *what)
{
    if (!done)
        bench_fail(what);
}

uint64_t bench_argument(const char *name, const char *text, uint64_t least, uint64_t most);

uint64_t bench_now_ns(void);
uint64_t bench_cpu_time_ns(void);
double bench_resident_bytes(void);

void bench_pin(uint64_t cpu);
/* Forks a peer that ends if this process does. Returns 0 in the peer. */
pid_t bench_fork_anywhere(void);
/* The same, and pins both. */
pid_t bench_fork(uint64_t own_cpu, uint64_t peer_cpu);
void bench_join(pid_t peer);

/* Page-aligned heap memory whose pages are all present. */
void *bench_heap(size_t length);

/* Two processes that run the same passes. */
struct bench_pair {
    pid_t peer; /* 0 in the peer */
    int socket;
};
/* Runs `count` operations on one side. */
typedef void (*bench_pass)(void *side, uint64_t count);

/* Each CPU is a number, or both are "any". */
struct bench_pair bench_pair_start(const char *own_cpu, const char *peer_cpu);
/* Warms up, then runs passes for about that long, and returns the operations a second. The peer
 * ends in this call. */
double bench_pair_measure(const struct bench_pair *pair, uint64_t milliseconds, bench_pass pass,
                          void *side);

void bench_write(int fd, const void *data, size_t length);
void bench_read(int fd, void *data, size_t length);

#endif
