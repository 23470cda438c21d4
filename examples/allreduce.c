/* Sums a vector over several processes, on one host or many, so that each ends with the total.
 * Every rank is given its own number and the addresses of all:
 *
 *     allreduce 0 alpha:7471 beta:7471      # on the host alpha
 *     allreduce 1 alpha:7471 beta:7471      # on the host beta
 *
 * The ranks form a ring of channels. Neighbours on one host use shared memory and the others use
 * TCP, unless $RDMAPROXY_DEVICE names a device.
 */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

enum { ELEMENTS = 1 << 18, TIMEOUT_MS = 60000, RETRY_MS = 100 };

static size_t rank;
static size_t ranks;
static rp_channel *next;
static rp_channel *previous;

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "allreduce: %s\n", rp_last_error());
        _exit(1);
    }
    return result;
}

/* The ranks start in any order, so the next one, or even its host, may not be there yet. */
static void join_ring(rp_hub *hub, char **addresses)
{
    const char *next_address = addresses[(rank + 1) % ranks];
    rp_acceptor *acceptor;
    rp_status status;

    check(rp_channel_listen(hub, addresses[rank], 1, &acceptor));
    for (int waited_ms = 0; waited_ms < TIMEOUT_MS; waited_ms += RETRY_MS) {
        status = rp_channel_connect(hub, next_address, &next, TIMEOUT_MS);
        if (status != RP_ERR_REFUSED && status != RP_ERR_UNREACHABLE)
            break;
        poll(NULL, 0, RETRY_MS);
    }
    check(status);
    check(rp_channel_accept(acceptor, &previous, TIMEOUT_MS));
    check(rp_acceptor_close(acceptor));
}

/* The vector is cut into one chunk for each rank. */
struct chunk {
    uint64_t *values;
    size_t count;
};

static struct chunk chunk_of(uint64_t *vector, size_t index)
{
    const size_t start = index % ranks * ELEMENTS / ranks;
    const size_t end = (index % ranks + 1) * ELEMENTS / ranks;

    return (struct chunk){vector + start, end - start};
}

/* A large send waits for its receiver, so a ring in which all sent first would stand still. */
static void exchange(struct chunk out, struct chunk in)
{
    struct pollfd arrival = {.fd = check(rp_channel_fd(previous)), .events = POLLIN};
    int result;

    check(rp_channel_start_recv(previous, in.values, in.count * sizeof(uint64_t)));
    check(rp_channel_send(next, out.values, out.count * sizeof(uint64_t), RP_FOREVER));
    while ((result = rp_channel_finish(previous, RP_RECEIVING)) == RP_ERR_AGAIN)
        poll(&arrival, 1, -1);
    check(result);
}

/* Each chunk goes round the ring twice: first it collects the sum, and then it hands it out. */
static void all_reduce(uint64_t *vector, uint64_t *scratch)
{
    size_t index = rank + 2 * ranks;

    for (size_t step = 1; step < ranks; step++, index--) {
        const struct chunk sum = chunk_of(vector, index - 1);
        exchange(chunk_of(vector, index), (struct chunk){scratch, sum.count});
        for (size_t i = 0; i < sum.count; i++)
            sum.values[i] += scratch[i];
    }
    for (size_t step = 1; step < ranks; step++, index--)
        exchange(chunk_of(vector, index), chunk_of(vector, index - 1));
}

int main(int argc, char **argv)
{
    rp_channel_info info = {.size = sizeof info};
    rp_hub *hub;
    void *memory;
    char *end = NULL;

    if (argc > 2) {
        rank = strtoul(argv[1], &end, 10);
        ranks = (size_t)argc - 2;
    }
    if (argc <= 2 || rank >= ranks || end == argv[1] || *end != '\0') {
        fputs("usage: allreduce RANK ADDRESS..., with one address for each rank from 0\n", stderr);
        return 2;
    }
    check(rp_hub_open(getenv("RDMAPROXY_DEVICE") != NULL ? NULL : "shm,tcp", NULL, &hub));
    check(rp_hub_alloc(hub, sizeof(uint64_t[2][ELEMENTS]), &memory));
    join_ring(hub, argv + 2);
    check(rp_channel_query(next, &info));

    uint64_t *vector = memory;
    for (size_t i = 0; i < ELEMENTS; i++)
        vector[i] = (rank + 1) * i;
    all_reduce(vector, vector + ELEMENTS);
    for (size_t i = 0; i < ELEMENTS; i++) {
        if (vector[i] != ranks * (ranks + 1) / 2 * i)
            check(rp_fail(RP_ERR_PROTOCOL, "sum %zu is wrong: %" PRIu64, i, vector[i]));
    }
    printf("rank %zu of %zu: all %d sums are right; it sent over %s\n", rank, ranks, ELEMENTS,
           info.device_name);

    check(rp_channel_close(next, TIMEOUT_MS));
    check(rp_channel_close(previous, TIMEOUT_MS));
    check(rp_hub_free(hub, memory));
    check(rp_hub_close(hub));
    return 0;
}
