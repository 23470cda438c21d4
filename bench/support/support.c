#include "support.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"

#define PAGE 4096
#define WARM_UP_NS 20000000U /* as in rdmaproxy perf */

int bench_check(int result)
{
    if (result < 0)
        exit(cli_fail("%s", rp_last_error()));
    return result;
}

void bench_fail(const char *what)
{
    exit(cli_fail("%s: %s", what, strerror(errno)));
}

uint64_t bench_argument(const char *name, const char *text, uint64_t least, uint64_t most)
{
    uint64_t value;

    if (!cli_number(name, text, least, most, &value))
        exit(CLI_USAGE);
    return value;
}

static uint64_t read_clock(clockid_t clock)
{
    struct timespec time;

    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000U + (uint64_t)time.tv_nsec;
}

uint64_t bench_now_ns(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

uint64_t bench_cpu_time_ns(void)
{
    return read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

double bench_resident_bytes(void)
{
    FILE *file = fopen("/proc/self/statm", "re");
    char text[128];
    char *resident;

    bench_require(file != NULL && fgets(text, sizeof(text), file) != NULL, "/proc/self/statm");
    fclose(file);
    strtod(text, &resident);
    return strtod(resident, NULL) * (double)sysconf(_SC_PAGESIZE);
}

void bench_pin(uint64_t cpu)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    bench_require(sched_setaffinity(0, sizeof(cpus), &cpus) == 0, "cannot move to that CPU");
}

pid_t bench_fork_anywhere(void)
{
    const pid_t peer = fork();

    bench_require(peer >= 0, "fork");
    if (peer == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return peer;
}

pid_t bench_fork(uint64_t own_cpu, uint64_t peer_cpu)
{
    /* The peer inherits its CPU, so that a wrong one fails here and leaves nobody waiting. */
    bench_pin(peer_cpu);

    const pid_t peer = bench_fork_anywhere();

    if (peer != 0)
        bench_pin(own_cpu);
    return peer;
}

void bench_join(pid_t peer)
{
    int status;

    if (waitpid(peer, &status, 0) != peer || status != 0)
        exit(cli_fail("the peer process failed"));
}

void *bench_heap(size_t length)
{
    void *memory = NULL;

    errno = posix_memalign(&memory, PAGE, length);
    bench_require(errno == 0, "posix_memalign");
    return memset(memory, 1, length);
}

struct bench_pair bench_pair_start(const char *own_cpu, const char *peer_cpu)
{
    int sockets[2];

    bench_require(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0, "socketpair");

    const pid_t peer = strcmp(own_cpu, "any") == 0
                           ? bench_fork_anywhere()
                           : bench_fork(bench_argument("CPU-A", own_cpu, 0, CPU_SETSIZE - 1),
                                        bench_argument("CPU-B", peer_cpu, 0, CPU_SETSIZE - 1));

    close(sockets[peer != 0]);
    return (struct bench_pair){peer, sockets[peer == 0]};
}

/* The clock starts once the peer has said that it is ready. A count of 0 ends the peer. */
static uint64_t time_pass(const struct bench_pair *pair, uint64_t count, bench_pass pass,
                          void *side)
{
    bench_write(pair->socket, &count, sizeof(count));
    bench_read(pair->socket, &count, sizeof(count));

    const uint64_t start = bench_now_ns();

    if (count != 0)
        pass(side, count);
    return bench_now_ns() - start + 1;
}

double bench_pair_measure(const struct bench_pair *pair, uint64_t milliseconds, bench_pass pass,
                          void *side)
{
    uint64_t count = 1;
    uint64_t latest_ns = 0;

    while (pair->peer == 0) {
        bench_read(pair->socket, &count, sizeof(count));
        bench_write(pair->socket, &count, sizeof(count));
        if (count == 0)
            _exit(0);
        pass(side, count);
    }
    time_pass(pair, count, pass, side);
    for (uint64_t warm_ns = 0; warm_ns < WARM_UP_NS; warm_ns += latest_ns) {
        count *= 2;
        latest_ns = time_pass(pair, count, pass, side);
    }

    const uint64_t goal_ns = milliseconds * 1000000;
    uint64_t total = 0;
    uint64_t total_ns = 0;

    while (total_ns < goal_ns) {
        count = (uint64_t)((double)(goal_ns - total_ns) / (double)latest_ns * (double)count) + 1;
        latest_ns = time_pass(pair, count, pass, side);
        total += count;
        total_ns += latest_ns;
    }
    time_pass(pair, 0, pass, side);
    bench_join(pair->peer);
    return (double)total * 1e9 / (double)total_ns;
}

void bench_write(int fd, const void *data, size_t length)
{
    for (size_t done = 0; done < length;) {
        const ssize_t count = write(fd, (const char *)data + done, length - done);

        bench_require(count > 0, "write");
        done += (size_t)count;
    }
}

void bench_read(int fd, void *data, size_t length)
{
    for (size_t done = 0; done < length;) {
        const ssize_t count = read(fd, (char *)data + done, length - done);

        if (count == 0)
            exit(cli_fail("the peer process has gone"));
        bench_require(count > 0, "read");
        done += (size_t)count;
    }
}
