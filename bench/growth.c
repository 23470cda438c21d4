/* What an operation costs on `shm` while COUNT unrelated objects exist, as one line of JSON.
 *
 *     growth channels|completions|connections|cqs|mappings|peers|threads COUNT
 *
 * bench/run compares each figure with the same at ten times the count. Costs are this process's CPU
 * time, so that work which is handed to one of the library's threads still counts.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"
#include "common/json.h"
#include "support/support.h"

#define TIMEOUT_MS 30000
#define SAMPLE 200U
#define REPEATS 20U
#define WRITES 200000U
#define WRITERS 10U
#define FLUSHED_PER_QP 1000U
#define PAGE 4096U
#define ALL_RIGHTS (RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ)

static uint8_t memory[SAMPLE][PAGE];

static double microseconds_each(uint64_t cpu_ns, uint32_t count)
{
    return (double)cpu_ns / 1e3 / count;
}

static rp_channel_info query(rp_channel *channel)
{
    rp_channel_info info = {.size = sizeof(info)};

    bench_check(rp_channel_query(channel, &info));
    if (info.state == RP_CHANNEL_FAILED)
        exit(cli_fail("a channel failed for good"));
    return info;
}

_Noreturn static void accept_channels(const rp_hub_attr *attr, int address_fd)
{
    char paths[RP_ADDRESS_MAX * RP_HUB_DEVICES_MAX] = "";
    rp_hub *hub;
    rp_acceptor *acceptor;

    bench_check(rp_hub_open("shm,shm1", attr, &hub));
    bench_check(rp_channel_listen(hub, "127.0.0.1:0", attr->max_channels, &acceptor));
    snprintf(paths, sizeof(paths), "%s", rp_acceptor_address(acceptor));
    bench_write(address_fd, paths, sizeof(paths));
    for (rp_channel *channel;;)
        bench_check(rp_channel_accept(acceptor, &channel, RP_FOREVER));
}

static void time_hub_memory(struct json *json, rp_hub *hub)
{
    uint64_t registering = 0;
    uint64_t freeing = 0;

    for (uint32_t repeat = 0; repeat < REPEATS; repeat++) {
        const uint64_t start = bench_cpu_time_ns();

        for (uint32_t i = 0; i < SAMPLE; i++)
            bench_check(rp_hub_register(hub, memory[i], PAGE));

        const uint64_t middle = bench_cpu_time_ns();

        for (uint32_t i = 0; i < SAMPLE; i++)
            bench_check(rp_hub_free(hub, memory[i]));
        registering += middle - start;
        freeing += bench_cpu_time_ns() - middle;
    }
    json_double(json, "register_us", microseconds_each(registering, REPEATS * SAMPLE));
    json_double(json, "free_us", microseconds_each(freeing, REPEATS * SAMPLE));
}

/* From the failure of the port that the first channel uses until every channel is up elsewhere. */
static void time_failover(struct json *json, rp_channel **channels, uint32_t count)
{
    const rp_fault fault = {.size = sizeof(fault), .kind = RP_FAULT_PORT_DOWN};
    const rp_channel_info first = query(channels[0]);
    const uint64_t start = bench_now_ns();

    bench_check(rp_fault_inject(first.device_name, &fault));
    for (uint32_t i = 0; i < count;) {
        const rp_channel_info info = query(channels[i]);

        if (info.state == RP_CHANNEL_UP && strcmp(info.device_name, first.device_name) != 0)
            i++;
        else
            usleep(1000);
    }
    json_double(json, "resume_all_ms", (double)(bench_now_ns() - start) / 1e6);
    json_double(json, "resume_us", microseconds_each(bench_now_ns() - start, count));
}

static void among_channels(struct json *json, uint32_t count)
{
    const rp_hub_attr attr = {.size = sizeof(attr), .max_channels = count};
    const uint32_t sample = count < SAMPLE ? count : SAMPLE;
    rp_channel **channels = calloc(count, sizeof(rp_channel *));
    char paths[RP_ADDRESS_MAX * RP_HUB_DEVICES_MAX];
    int fds[2];
    rp_hub *hub;
    uint64_t start = 0;

    bench_require(channels != NULL && pipe(fds) == 0, "setting up");
    if (bench_fork_anywhere() == 0)
        accept_channels(&attr, fds[1]);
    close(fds[1]);
    bench_read(fds[0], paths, sizeof(paths));
    bench_check(rp_hub_open("shm,shm1", &attr, &hub));
    for (uint32_t i = 0; i < count; i++) {
        if (i == count - sample)
            start = bench_cpu_time_ns();
        bench_check(rp_channel_connect(hub, paths, &channels[i], TIMEOUT_MS));
    }
    json_double(json, "connect_us", microseconds_each(bench_cpu_time_ns() - start, sample));
    time_hub_memory(json, hub);
    time_failover(json, channels, count);
    free(channels);
}

/* What a process needs around its QPs, with a region that their peers may write. */
struct end {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_mr *mr;
};

struct target {
    uint64_t addr;
    uint32_t rkey;
};

static struct end open_end(void)
{
    struct end end;

    bench_check(rp_device_open("shm", NULL, &end.device));
    bench_check(rp_pd_create(end.device, &end.pd));
    bench_check(rp_cq_create(end.device, NULL, &end.cq));
    bench_check(rp_mr_alloc(end.pd, PAGE, ALL_RIGHTS, &end.mr));
    return end;
}

static rp_qp *create_qp(const struct end *end)
{
    const rp_qp_attr attr = {.size = sizeof(attr), .send_cq = end->cq};
    rp_qp *qp;

    bench_check(rp_qp_create(end->pd, &attr, &qp));
    return qp;
}

/* Two QPs that are connected to each other. Returns the first. */
static rp_qp *create_pair(const struct end *end)
{
    rp_qp *qps[] = {create_qp(end), create_qp(end)};
    rp_qp_info info[2] = {{.size = sizeof(info[0])}, {.size = sizeof(info[1])}};

    for (int i = 0; i < 2; i++)
        bench_check(rp_qp_query(qps[i], &info[i]));
    for (int i = 0; i < 2; i++)
        bench_check(rp_connect_endpoint(qps[i], &info[1 - i].local));
    return qps[0];
}

static void write_once(const struct end *end, rp_qp *qp, struct target target)
{
    const rp_sge sge = rp_mr_sge(end->mr, 0, 8);
    const rp_send_wr wr = {.sges = &sge,
                           .sge_count = 1,
                           .opcode = RP_OP_WRITE,
                           .flags = RP_SEND_SIGNALED,
                           .remote_addr = target.addr + 8,
                           .rkey = target.rkey};
    rp_wc wc;

    bench_check(rp_post_send(qp, &wr, 1, NULL));
    if (bench_check(rp_cq_wait(end->cq, &wc, 1, TIMEOUT_MS)) != 1 || wc.status != RP_WC_SUCCESS)
        exit(cli_fail("a write did not succeed"));
}

static void time_regions(struct json *json, rp_pd *pd)
{
    uint64_t registering = 0;
    uint64_t destroying = 0;
    rp_mr *regions[SAMPLE];

    for (uint32_t repeat = 0; repeat < REPEATS; repeat++) {
        const uint64_t start = bench_cpu_time_ns();

        for (uint32_t i = 0; i < SAMPLE; i++)
            bench_check(rp_mr_register(pd, memory[i], PAGE, ALL_RIGHTS, &regions[i]));

        const uint64_t middle = bench_cpu_time_ns();

        for (uint32_t i = 0; i < SAMPLE; i++)
            bench_check(rp_mr_destroy(regions[i]));
        registering += middle - start;
        destroying += bench_cpu_time_ns() - middle;
    }
    json_double(json, "register_us", microseconds_each(registering, REPEATS * SAMPLE));
    json_double(json, "deregister_us", microseconds_each(destroying, REPEATS * SAMPLE));
}

static void among_cqs(struct json *json, uint32_t count)
{
    const struct end end = open_end();
    const rp_cq_attr attr = {.size = sizeof(attr), .depth = 1};
    rp_cq *cq;

    for (uint32_t i = 1; i < count; i++)
        bench_check(rp_cq_create(end.device, &attr, &cq));
    time_regions(json, end.pd);
}

/* Each region is written by several connections, and all the others have written elsewhere. */
static void among_connections(struct json *json, uint32_t count)
{
    const struct end end = open_end();
    rp_qp *writers[WRITERS] = {0};
    uint64_t destroying = 0;

    for (uint32_t i = 0; i < WRITERS + count; i++) {
        writers[i % WRITERS] = create_pair(&end);
        write_once(&end, writers[i % WRITERS],
                   (struct target){rp_mr_addr(end.mr), rp_mr_rkey(end.mr)});
    }
    for (uint32_t repeat = 0; repeat < REPEATS * SAMPLE; repeat++) {
        rp_mr *mr;

        bench_check(rp_mr_register(end.pd, memory[0], PAGE, ALL_RIGHTS, &mr));
        for (uint32_t i = 0; i < WRITERS; i++)
            write_once(&end, writers[i], (struct target){rp_mr_addr(mr), rp_mr_rkey(mr)});

        const uint64_t start = bench_cpu_time_ns();

        bench_check(rp_mr_destroy(mr));
        destroying += bench_cpu_time_ns() - start;
    }
    json_double(json, "deregister_us", microseconds_each(destroying, REPEATS * SAMPLE));
}

/* A QP that has left this many completions in the CQ. */
static rp_qp *create_flushed_qp(const struct end *end, uint32_t completions)
{
    const rp_qp_attr attr = {.size = sizeof(attr), .send_cq = end->cq, .recv_depth = completions};
    const rp_sge sge = rp_mr_sge(end->mr, 0, 8);
    const rp_recv_wr wr = {.sges = &sge, .sge_count = 1};
    rp_qp *qp;

    bench_check(rp_qp_create(end->pd, &attr, &qp));
    for (uint32_t i = 0; i < completions; i++)
        bench_check(rp_post_recv(qp, &wr, 1, NULL));
    bench_check(rp_qp_drain(qp, TIMEOUT_MS));
    return qp;
}

static void add_completions(const struct end *end, uint32_t count)
{
    for (; count > FLUSHED_PER_QP; count -= FLUSHED_PER_QP)
        create_flushed_qp(end, FLUSHED_PER_QP);
    if (count != 0)
        create_flushed_qp(end, count);
}

static double time_destroying(rp_qp *qps[SAMPLE])
{
    const uint64_t start = bench_cpu_time_ns();

    for (uint32_t i = 0; i < SAMPLE; i++)
        bench_check(rp_qp_destroy(qps[i]));
    return microseconds_each(bench_cpu_time_ns() - start, SAMPLE);
}

/* The QPs that are destroyed have a completion in the middle of the CQ, or use an SRQ. */
static void among_completions(struct json *json, uint32_t count)
{
    const struct end end = open_end();
    rp_qp_attr attr = {.size = sizeof(attr), .send_cq = end.cq};
    rp_qp *qps[SAMPLE];

    bench_check(rp_cq_resize(end.cq, count + SAMPLE));
    add_completions(&end, count / 2);
    for (uint32_t i = 0; i < SAMPLE; i++)
        qps[i] = create_flushed_qp(&end, 1);
    add_completions(&end, count - count / 2);
    json_double(json, "destroy_us", time_destroying(qps));
    bench_check(rp_srq_create(end.pd, NULL, &attr.srq));
    for (uint32_t i = 0; i < SAMPLE; i++)
        bench_check(rp_qp_create(end.pd, &attr, &qps[i]));
    json_double(json, "destroy_with_srq_us", time_destroying(qps));
}

/* Each mapping has a region too. A helper process moves the pages, so this is wall-clock time. */
static void among_mappings(struct json *json, uint32_t count)
{
    const struct end end = open_end();
    const size_t page = (size_t)getpagesize();
    uint8_t *pages =
        mmap(NULL, (count + 1) * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint64_t registering = 0;
    uint64_t destroying = 0;
    rp_mr *mr;

    bench_require(pages != MAP_FAILED, "mmap");
    for (uint32_t i = 0; i < count; i++) {
        bench_require(i % 2 == 0 || mprotect(pages + i * page, page, PROT_READ) == 0, "mprotect");
        bench_check(rp_mr_register(end.pd, pages + i * page, page, RP_ACCESS_REMOTE_READ, &mr));
    }
    for (uint32_t i = 0; i < SAMPLE; i++) {
        const uint64_t start = bench_now_ns();

        bench_check(rp_mr_register(end.pd, pages + count * page, page,
                                   ALL_RIGHTS | RP_ACCESS_MOVE_PAGES, &mr));

        const uint64_t middle = bench_now_ns();

        bench_check(rp_mr_destroy(mr));
        registering += middle - start;
        destroying += bench_now_ns() - middle;
    }
    json_double(json, "register_us", microseconds_each(registering, SAMPLE));
    json_double(json, "deregister_us", microseconds_each(destroying, SAMPLE));
}

/* Connects, and writes to the listener's region so that it counts as a user of that memory. */
_Noreturn static void be_a_peer(const char *address, int ready_fd)
{
    const struct end end = open_end();
    rp_qp *qp = create_qp(&end);
    rp_conn_info info = {.size = sizeof(info)};
    struct target target;

    bench_check(rp_connect(qp, address, NULL));
    bench_check(rp_conn_query(qp, &info));
    memcpy(&target, info.private_data, sizeof(target));
    write_once(&end, qp, target);
    bench_write(ready_fd, "", 1);
    for (;;)
        pause();
}

/* The peers are forked before this process has any threads, and connect one at a time. */
static void among_peers(struct json *json, uint32_t count)
{
    char address[RP_ADDRESS_MAX] = "";
    int addresses[2];
    int ready[2];
    rp_listener *listener;
    uint64_t start = 0;

    bench_require(pipe(addresses) == 0 && pipe(ready) == 0, "pipe");
    for (uint32_t i = 0; i < count; i++) {
        if (bench_fork_anywhere() == 0) {
            bench_read(addresses[0], address, sizeof(address));
            be_a_peer(address, ready[1]);
        }
    }

    const struct end end = open_end();
    const struct target target = {rp_mr_addr(end.mr), rp_mr_rkey(end.mr)};
    const rp_conn_attr attr = {
        .size = sizeof(attr), .private_data = &target, .private_data_length = sizeof(target)};

    bench_check(rp_listen(end.device, "127.0.0.1:0", NULL, &listener));
    snprintf(address, sizeof(address), "%s", rp_listener_address(listener));
    for (uint32_t i = 0; i < count; i++) {
        rp_request *request;
        char done;

        if (i == count / 2)
            start = bench_cpu_time_ns();
        bench_write(addresses[1], address, sizeof(address));
        bench_check(rp_listener_wait(listener, &request, TIMEOUT_MS));
        bench_check(rp_accept(request, create_qp(&end), &attr));
        bench_read(ready[0], &done, 1);
    }
    json_double(json, "accept_us",
                microseconds_each(bench_cpu_time_ns() - start, count - count / 2));
    time_regions(json, end.pd);
}

struct turn {
    struct end end;
    rp_qp *qp;
    pthread_barrier_t done;
    uint64_t elapsed_ns;
};

/* Each thread stays alive after its turn, as the threads of a pool do. */
_Noreturn static void *take_turn(void *argument)
{
    struct turn *turn = argument;
    const struct target target = {rp_mr_addr(turn->end.mr), rp_mr_rkey(turn->end.mr)};
    const uint64_t start = bench_now_ns();

    for (uint32_t i = 0; i < WRITES; i++)
        write_once(&turn->end, turn->qp, target);
    turn->elapsed_ns = bench_now_ns() - start;
    pthread_barrier_wait(&turn->done);
    for (;;)
        pause();
}

/* Threads use one QP one after another, and the last one's cost is reported. */
static void among_threads(struct json *json, uint32_t count)
{
    static struct turn turn;

    turn.end = open_end();
    turn.qp = create_pair(&turn.end);
    pthread_barrier_init(&turn.done, NULL, 2);
    for (uint32_t i = 0; i < count; i++) {
        pthread_t thread;

        bench_require(pthread_create(&thread, NULL, take_turn, &turn) == 0, "pthread_create");
        pthread_barrier_wait(&turn.done);
    }
    json_double(json, "write_us", microseconds_each(turn.elapsed_ns, WRITES));
}

static void allow_all_descriptors(void)
{
    struct rlimit limit;

    bench_require(getrlimit(RLIMIT_NOFILE, &limit) == 0, "getrlimit");
    limit.rlim_cur = limit.rlim_max;
    bench_require(setrlimit(RLIMIT_NOFILE, &limit) == 0, "setrlimit");
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*measure)(struct json *json, uint32_t count);
        uint32_t most;
    } kinds[] = {
        {"channels", among_channels, 50000},       {"completions", among_completions, 1000000},
        {"connections", among_connections, 30000}, {"cqs", among_cqs, 50000},
        {"mappings", among_mappings, 50000},       {"peers", among_peers, 1000},
        {"threads", among_threads, 1000}};

    cli_set_name("growth");
    for (size_t i = 0; argc == 3 && i < sizeof(kinds) / sizeof(kinds[0]); i++) {
        if (strcmp(argv[1], kinds[i].name) != 0)
            continue;

        const uint32_t count = (uint32_t)bench_argument("COUNT", argv[2], 1, kinds[i].most);
        struct json json = json_begin(stdout);

        allow_all_descriptors();
        kinds[i].measure(&json, count);
        json_end(&json);
        /* Closing thousands of objects one by one would only lengthen the run. */
        _exit(cli_finish(CLI_DONE));
    }
    fputs("Usage: growth channels|completions|connections|cqs|mappings|peers|threads COUNT\n",
          stderr);
    return CLI_USAGE;
}
