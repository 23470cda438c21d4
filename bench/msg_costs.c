/* What the messaging layer costs on the default device, as one line of JSON.
 *
 * Usage: msg_costs cache [REGIONS] | heap [MESSAGES] | failover [ROUNDS]
 */
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "support/support.h"

#define TIMEOUT_MS 30000
#define REGION_SIZE 4096
#define LOOKUPS 1000000
#define LARGEST 65536
#define ROUNDS_MAX 1000

enum order { ECHO, IGNORE, FAIL_PORT, QUIT };

static uint32_t random_below(uint64_t *state, uint64_t bound)
{
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return (uint32_t)((*state >> 32) * bound >> 32);
}

/* Each lookup is of a random region. With `spread`, it starts at one of that many places in it. */
static double time_hits(rp_mr_cache *cache, uint8_t *memory, uint64_t regions, uint32_t spread)
{
    uint64_t dice = 1;
    const uint64_t start = bench_now_ns();
    for (int i = 0; i < LOOKUPS; i++) {
        uint8_t *data = memory + (size_t)random_below(&dice, regions) * REGION_SIZE;
        const rp_cached_mr *region = NULL;
        data += random_below(&dice, spread);
        bench_check(rp_mr_cache_acquire(cache, data, 64, RP_ACCESS_LOCAL_WRITE, &region));
        bench_check(rp_mr_cache_release(cache, region));
    }
    return (double)(bench_now_ns() - start) / LOOKUPS;
}

static void measure_cache(uint64_t regions)
{
    rp_device *device = NULL;
    rp_pd *pd = NULL;
    rp_mr_cache *cache = NULL;
    const rp_mr_cache_attr attr = {
        .size = sizeof(attr), .max_bytes = UINT64_MAX, .max_regions = (uint32_t)regions};
    uint8_t *memory = mmap(NULL, regions * REGION_SIZE, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    bench_require(memory != MAP_FAILED, "mmap");
    bench_check(rp_device_open(NULL, NULL, &device));
    bench_check(rp_pd_create(device, &pd));
    bench_check(rp_mr_cache_create(pd, &attr, &cache));
    for (uint64_t i = 0; i < regions; i++) {
        const rp_cached_mr *region = NULL;
        bench_check(rp_mr_cache_acquire(cache, memory + i * REGION_SIZE, REGION_SIZE,
                                        RP_ACCESS_LOCAL_WRITE, &region));
        bench_check(rp_mr_cache_release(cache, region));
    }
    const double again = time_hits(cache, memory, regions, 1);
    const double anywhere = time_hits(cache, memory, regions, REGION_SIZE - 64);
    rp_mr_cache_info info = {.size = sizeof(info)};
    bench_check(rp_mr_cache_query(cache, &info));
    printf("{\"cache_regions\":%u,\"cache_misses\":%" PRIu64
           ",\"cache_hit_ns\":%.1f,\"cache_hit_new_address_ns\":%.1f}\n",
           info.regions, info.misses - regions, again, anywhere);
    bench_check(rp_mr_cache_destroy(cache));
    bench_check(rp_pd_destroy(pd));
    bench_check(rp_device_close(device));
}

struct end {
    rp_hub *hub;
    rp_acceptor *acceptor;
    rp_channel *channel;
    uint8_t *buffer;
    pid_t peer;
};

static void fail_port(const struct end *end)
{
    rp_channel_info info = {.size = sizeof(info)};
    const rp_fault fault = {.size = sizeof(fault), .kind = RP_FAULT_PORT_DOWN};
    bench_check(rp_channel_query(end->channel, &info));
    rp_fault_clear(NULL);
    bench_check(rp_fault_inject(info.device_name, &fault));
}

static void close_end(const struct end *end)
{
    bench_check(rp_channel_close(end->channel, TIMEOUT_MS));
    bench_check(rp_acceptor_close(end->acceptor));
    bench_check(rp_hub_free(end->hub, end->buffer));
    bench_check(rp_hub_close(end->hub));
}

static int64_t heap_bytes(void)
{
    const struct mallinfo2 info = mallinfo2();
    return (int64_t)(info.uordblks + info.hblkhd);
}

/* Answers with its own heap use. */
_Noreturn static void obey(const struct end *end)
{
    for (;;) {
        bench_check(rp_channel_recv(end->channel, end->buffer, LARGEST, TIMEOUT_MS));
        if (end->buffer[0] == QUIT)
            break;
        if (end->buffer[0] == FAIL_PORT)
            fail_port(end);
        if (end->buffer[0] != IGNORE) {
            const int64_t heap = heap_bytes();
            bench_check(rp_channel_send(end->channel, &heap, sizeof(heap), TIMEOUT_MS));
        }
    }
    close_end(end);
    exit(0);
}

/* Returns only in the first process, which dials. */
static struct end connect_to_peer(const char *devices)
{
    struct end end = {0};
    char address[RP_ADDRESS_MAX * RP_HUB_DEVICES_MAX] = "";
    int fds[2];
    void *memory = NULL;
    bench_require(pipe(fds) == 0, "pipe");
    end.peer = bench_fork(0, 1);
    bench_check(rp_hub_open(devices, NULL, &end.hub));
    bench_check(rp_hub_alloc(end.hub, LARGEST, &memory));
    end.buffer = memory;
    if (end.peer == 0) {
        bench_check(rp_channel_listen(end.hub, "127.0.0.1:0", 0, &end.acceptor));
        snprintf(address, sizeof(address), "%s", rp_acceptor_address(end.acceptor));
        bench_write(fds[1], address, sizeof(address));
        bench_check(rp_channel_accept(end.acceptor, &end.channel, TIMEOUT_MS));
        obey(&end);
    }
    close(fds[1]);
    bench_read(fds[0], address, sizeof(address));
    bench_check(rp_channel_connect(end.hub, address, &end.channel, TIMEOUT_MS));
    return end;
}

static int64_t tell(const struct end *end, enum order order, size_t length)
{
    int64_t answer = 0;
    end->buffer[0] = (uint8_t)order;
    bench_check(rp_channel_send(end->channel, end->buffer, length, TIMEOUT_MS));
    if (order == ECHO || order == FAIL_PORT)
        bench_check(rp_channel_recv(end->channel, &answer, sizeof(answer), TIMEOUT_MS));
    return answer;
}

static void disconnect(const struct end *end)
{
    tell(end, QUIT, 1);
    close_end(end);
    bench_join(end->peer);
}

/* Returns the heap use of both processes afterwards. */
static int64_t send_mixed(const struct end *end, uint64_t messages)
{
    for (uint64_t i = 0; i < messages; i++)
        tell(end, IGNORE, i % 1024 == 0 ? LARGEST : i % 16 == 0 ? 1000 : 8);
    const int64_t theirs = tell(end, ECHO, 1);
    return theirs + heap_bytes();
}

static void measure_heap(uint64_t messages)
{
    const struct end end = connect_to_peer(NULL);
    const int64_t before = send_mixed(&end, 10000);
    const int64_t after = send_mixed(&end, messages);
    disconnect(&end);
    printf("{\"heap_messages\":%" PRIu64 ",\"heap_bytes\":%" PRId64
           ",\"heap_growth_bytes\":%" PRId64 "}\n",
           messages, before, after - before);
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

struct resume {
    double median_ms;
    double worst_ms;
};

/* From a port's failure until a round trip has been made on the other device. */
static struct resume time_failovers(uint64_t rounds, bool at_listener)
{
    static double ms[ROUNDS_MAX];
    const struct end end = connect_to_peer("shm,shm1");
    for (uint64_t i = 0; i < rounds; i++) {
        send_mixed(&end, 1000);
        const uint64_t start = bench_now_ns();
        if (!at_listener)
            fail_port(&end);
        tell(&end, at_listener ? FAIL_PORT : ECHO, 1);
        ms[i] = (double)(bench_now_ns() - start) / 1e6;
    }
    disconnect(&end);
    rp_fault_clear(NULL);
    qsort(ms, rounds, sizeof(ms[0]), compare);
    return (struct resume){ms[rounds / 2], ms[rounds - 1]};
}

int main(int argc, char **argv)
{
    const char *mode = argc == 2 || argc == 3 ? argv[1] : "";
    const char *count = argc == 3 ? argv[2] : NULL;
    if (strcmp(mode, "cache") == 0) {
        measure_cache(count != NULL ? bench_argument("REGIONS", count, 1, 1 << 24) : 100000);
    } else if (strcmp(mode, "heap") == 0) {
        measure_heap(count != NULL ? bench_argument("MESSAGES", count, 1, UINT64_MAX) : 10000000);
    } else if (strcmp(mode, "failover") == 0) {
        const uint64_t rounds = count != NULL ? bench_argument("ROUNDS", count, 1, ROUNDS_MAX) : 30;
        const struct resume near = time_failovers(rounds, false);
        const struct resume far = time_failovers(rounds, true);
        printf("{\"resume_ms\":%.2f,\"resume_worst_ms\":%.2f,\"resume_far_ms\":%.2f,"
               "\"resume_far_worst_ms\":%.2f}\n",
               near.median_ms, near.worst_ms, far.median_ms, far.worst_ms);
    } else {
        fputs("usage: msg_costs cache [REGIONS] | heap [MESSAGES] | failover [ROUNDS]\n", stderr);
        return 2;
    }
    return 0;
}
