/* What the machine does without RDMA: its physical limits, and Unix sockets.
 *
 *     baseline cacheline|memcpy|socket-lat|socket-bw CPU CPU MILLISECONDS SIZE
 *     baseline socket-rpc CPU CPU MILLISECONDS SIZE CONNECTIONS
 *
 * Prints `size`, `msgs_per_s` and `cpu_us` as rdmaproxy perf does: a round trip is two messages,
 * and an RPC is one. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/cli.h"
#include "common/json.h"
#include "support/support.h"

#define HUGE_PAGE (2U << 20)
#define BATCH 64
#define CONNECTIONS_MAX 65536
#define RPC_SIZE_MAX 8192

/* Far enough from the next that no prefetcher pairs them. */
struct line {
    _Alignas(256) _Atomic uint64_t value;
};

struct side {
    bool answers;
    int socket;
    struct line *lines; /* shared: one for each direction */
    uint64_t turn;
    size_t size;
    char *source;
    char *sink;
    uint64_t connections;
    int (*pairs)[2]; /* a pair of sockets for each connection */
    int epoll_fd;
    uint64_t cpu_ns; /* of both processes, in the latest pass */
};

/* A loop that loads without a break keeps taking the line from its writer. */
static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void bounce_line(struct side *side, uint64_t count)
{
    _Atomic uint64_t *in = &side->lines[side->answers].value;
    _Atomic uint64_t *out = &side->lines[!side->answers].value;
    const bool answers = side->answers;

    for (uint64_t turn = side->turn + 1; turn <= side->turn + count; turn++) {
        if (!answers)
            atomic_store_explicit(out, turn, memory_order_release);
        for (uint16_t spins = 1; atomic_load_explicit(in, memory_order_acquire) != turn; spins++) {
            if (spins == 0)
                sched_yield();
            relax();
        }
        if (answers)
            atomic_store_explicit(out, turn, memory_order_release);
    }
    side->turn += count;
}

static void copy_memory(struct side *side, uint64_t count)
{
    for (; count > 0 && !side->answers; count--) {
        memcpy(side->sink, side->source, side->size);
        __asm__ volatile("" : : "r"(side->sink) : "memory"); /* so that every copy is made */
    }
}

static void bounce_over_socket(struct side *side, uint64_t count)
{
    for (; count > 0; count--) {
        if (side->answers)
            bench_read(side->socket, side->sink, side->size);
        bench_write(side->socket, side->source, side->size);
        if (!side->answers)
            bench_read(side->socket, side->sink, side->size);
    }
}

static void flood_socket(struct side *side, uint64_t count)
{
    for (; count > 0; count--) {
        if (side->answers)
            bench_read(side->socket, side->sink, side->size);
        else
            bench_write(side->socket, side->source, side->size);
    }
    if (side->answers)
        bench_write(side->socket, side->source, 1);
    else
        bench_read(side->socket, side->sink, 1);
}

/* An echo, with one request in flight on each connection. */
static void call_over_sockets(struct side *side, uint64_t count)
{
    uint64_t to_call = side->answers ? 0 : count;
    struct epoll_event events[BATCH];

    for (uint64_t i = 0; i < side->connections && to_call > 0; i++, to_call--)
        bench_write(side->pairs[i][0], side->source, side->size);
    while (count > 0) {
        const int found = epoll_wait(side->epoll_fd, events, BATCH, -1);

        for (int i = 0; i < found; i++, count--) {
            bench_read(events[i].data.fd, side->sink, side->size);
            if (side->answers) {
                bench_write(events[i].data.fd, side->sink, side->size);
            } else if (to_call > 0) {
                bench_write(events[i].data.fd, side->source, side->size);
                to_call--;
            }
        }
    }
}

static void open_connections(struct side *side)
{
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    side->pairs = calloc(side->connections + 1, sizeof(*side->pairs));
    bench_require(side->pairs != NULL, "calloc");
    for (uint64_t i = 0; i < side->connections; i++)
        bench_require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, side->pairs[i]) == 0, "socketpair");
}

static void watch_connections(struct side *side)
{
    side->epoll_fd = epoll_create1(0);
    for (uint64_t i = 0; i < side->connections; i++) {
        struct epoll_event event = {.events = EPOLLIN, .data.fd = side->pairs[i][side->answers]};

        close(side->pairs[i][!side->answers]);
        bench_require(epoll_ctl(side->epoll_fd, EPOLL_CTL_ADD, event.data.fd, &event) == 0,
                      "epoll");
    }
}

static const struct test {
    const char *name;
    void (*run)(struct side *side, uint64_t count);
    unsigned messages_per_operation;
} tests[] = {
    {"cacheline", bounce_line, 2},         {"memcpy", copy_memory, 1},
    {"socket-lat", bounce_over_socket, 2}, {"socket-bw", flood_socket, 1},
    {"socket-rpc", call_over_sockets, 1},
};

/* In huge pages where the system allows: a limit should be the best that the machine can do. */
static char *new_buffer(size_t size)
{
    const size_t length = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    char *buffer = aligned_alloc(HUGE_PAGE, length);

    if (buffer == NULL)
        exit(cli_fail("cannot allocate %zu bytes", length));
    madvise(buffer, length, MADV_HUGEPAGE);
    return memset(buffer, 1, length);
}

static void answer(const struct test *test, struct side *side)
{
    for (;;) {
        uint64_t count;

        bench_read(side->socket, &count, sizeof(count));
        if (count == 0)
            return;
        side->cpu_ns = bench_cpu_time_ns();
        test->run(side, count);
        side->cpu_ns = bench_cpu_time_ns() - side->cpu_ns;
        bench_write(side->socket, &side->cpu_ns, sizeof(side->cpu_ns));
    }
}

static double time_pass(const struct test *test, struct side *side, uint64_t count)
{
    bench_write(side->socket, &count, sizeof(count));

    const uint64_t cpu_start = bench_cpu_time_ns();
    const uint64_t start = bench_now_ns();

    test->run(side, count);

    const uint64_t elapsed_ns = bench_now_ns() - start;
    const uint64_t cpu_ns = bench_cpu_time_ns() - cpu_start;

    bench_read(side->socket, &side->cpu_ns, sizeof(side->cpu_ns));
    side->cpu_ns += cpu_ns;
    return (double)elapsed_ns;
}

static void measure(const struct test *test, struct side *side, double duration_ns)
{
    uint64_t count = 1;
    double elapsed_ns;

    time_pass(test, side, 1);
    while ((elapsed_ns = time_pass(test, side, count)) < duration_ns / 8)
        count *= 2;
    count = (uint64_t)((double)count * duration_ns / elapsed_ns) + 1;
    elapsed_ns = time_pass(test, side, count);
    bench_write(side->socket, &(uint64_t){0}, sizeof(uint64_t));

    struct json json = json_begin(stdout);

    json_uint(&json, "size", side->size);
    json_double(&json, "msgs_per_s",
                (double)(count * test->messages_per_operation) * 1e9 / elapsed_ns);
    json_double(&json, "cpu_us",
                (double)side->cpu_ns / (double)(count * test->messages_per_operation) / 1e3);
    json_end(&json);
}

static int run(const struct test *test, char **argv)
{
    const uint64_t own_cpu = bench_argument("CPU", argv[0], 0, CPU_SETSIZE - 1);
    const uint64_t peer_cpu = bench_argument("CPU", argv[1], 0, CPU_SETSIZE - 1);
    const uint64_t milliseconds = bench_argument("MILLISECONDS", argv[2], 1, 3600000);
    const bool is_rpc = test->run == call_over_sockets;
    struct side side = {
        .size = bench_argument("SIZE", argv[3], 1, is_rpc ? RPC_SIZE_MAX : 1 << 30),
        .connections = is_rpc ? bench_argument("CONNECTIONS", argv[4], 1, CONNECTIONS_MAX) : 0};
    int sockets[2];

    side.lines = mmap(NULL, 2 * sizeof(struct line), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    bench_require(side.lines != MAP_FAILED, "mmap");
    bench_require(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0, "socketpair");
    open_connections(&side);

    const pid_t peer = bench_fork(own_cpu, peer_cpu);

    side.answers = peer == 0;
    side.socket = sockets[side.answers];
    close(sockets[!side.answers]);
    watch_connections(&side);
    side.source = new_buffer(side.size);
    side.sink = new_buffer(side.size);
    if (side.answers) {
        answer(test, &side);
    } else {
        measure(test, &side, (double)milliseconds * 1e6);
        bench_join(peer);
    }
    free(side.source);
    free(side.sink);
    free(side.pairs);
    return cli_finish(CLI_DONE);
}

int main(int argc, char **argv)
{
    cli_set_name("baseline");
    for (size_t i = 0; i < sizeof(tests) / sizeof(tests[0]); i++) {
        if (argc == (tests[i].run == call_over_sockets ? 7 : 6) &&
            strcmp(argv[1], tests[i].name) == 0)
            return run(&tests[i], argv + 2);
    }
    fputs("Usage: baseline cacheline|memcpy|socket-lat|socket-bw CPU CPU MILLISECONDS SIZE\n"
          "       baseline socket-rpc CPU CPU MILLISECONDS SIZE CONNECTIONS\n",
          stderr);
    return CLI_USAGE;
}
