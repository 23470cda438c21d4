#include "support.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"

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

void bench_pin(uint64_t cpu)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    bench_require(sched_setaffinity(0, sizeof(cpus), &cpus) == 0, "cannot move to that CPU");
}

pid_t bench_fork(uint64_t own_cpu, uint64_t peer_cpu)
{
    /* The peer inherits its CPU, so that a wrong one fails here and leaves nobody waiting. */
    bench_pin(peer_cpu);

    const pid_t peer = fork();

    bench_require(peer >= 0, "fork");
    if (peer == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    else
        bench_pin(own_cpu);
    return peer;
}

void bench_join(pid_t peer)
{
    int status;

    if (waitpid(peer, &status, 0) != peer || status != 0)
        exit(cli_fail("the peer process failed"));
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
