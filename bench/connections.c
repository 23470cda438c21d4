/* What many connections between two processes cost on `shm`, with 1024 descriptors each.
 *
 *     connections CPU CPU COUNT IDLE_MILLISECONDS
 *
 * Each QP has the default sizes, is connected by a blocking call, carries one message each way and
 * then idles with a receive posted. Memory and CPU are those of the side that uses more. */
#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"
#include "common/json.h"
#include "support/support.h"

#define DESCRIPTOR_LIMIT 1024
#define TIMEOUT_MS 30000

struct side {
    bool listens;
    int socket;
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_mr *mr;
    rp_qp **qps;
    uint32_t count;
};

struct costs {
    double connections_per_s;
    double bytes_per_qp;
    double idle_cpu_percent;
};

static void meet(const struct side *side)
{
    char byte = 0;

    bench_write(side->socket, &byte, 1);
    bench_read(side->socket, &byte, 1);
}

static rp_qp *new_qp(const struct side *side)
{
    const rp_qp_attr attr = {.size = sizeof(attr), .send_cq = side->cq};
    const rp_sge sge = rp_mr_sge(side->mr, 0, sizeof(uint64_t));
    const rp_recv_wr wr = {.sges = &sge, .sge_count = 1};
    const rp_recv_wr wrs[] = {wr, wr};
    rp_qp *qp;

    bench_check(rp_qp_create(side->pd, &attr, &qp));
    bench_check(rp_post_recv(qp, wrs, 2, NULL));
    return qp;
}

static void accept_all(struct side *side)
{
    char address[RP_ADDRESS_MAX] = "";
    rp_listener *listener;

    bench_check(rp_listen(side->device, "127.0.0.1:0", NULL, &listener));
    snprintf(address, sizeof(address), "%s", rp_listener_address(listener));
    bench_write(side->socket, address, sizeof(address));
    for (uint32_t i = 0; i < side->count; i++) {
        rp_request *request;

        side->qps[i] = new_qp(side);
        bench_check(rp_listener_wait(listener, &request, TIMEOUT_MS));
        bench_check(rp_accept(request, side->qps[i], NULL));
    }
    bench_check(rp_listener_destroy(listener));
}

/* Returns how many it made a second, the making of the QPs included. */
static double connect_all(struct side *side)
{
    char address[RP_ADDRESS_MAX];

    bench_read(side->socket, address, sizeof(address));

    const uint64_t start = bench_now_ns();

    for (uint32_t i = 0; i < side->count; i++) {
        side->qps[i] = new_qp(side);
        bench_check(rp_connect(side->qps[i], address, NULL));
    }
    return side->count * 1e9 / (double)(bench_now_ns() - start);
}

static void use_all(const struct side *side)
{
    const rp_sge sge = rp_mr_sge(side->mr, sizeof(uint64_t), sizeof(uint64_t));
    const rp_send_wr wr = {.sges = &sge, .sge_count = 1, .flags = RP_SEND_SIGNALED};

    for (uint32_t i = 0; i < side->count; i++)
        bench_check(rp_post_send(side->qps[i], &wr, 1, NULL));
    for (uint32_t i = 0; i < 2 * side->count; i++) {
        rp_wc wc;

        if (bench_check(rp_cq_wait(side->cq, &wc, 1, TIMEOUT_MS)) != 1 ||
            wc.status != RP_WC_SUCCESS)
            exit(cli_fail("only %u of %u requests completed", i, 2 * side->count));
    }
}

static double idle_cpu_percent(const struct side *side, int idle_ms)
{
    const uint64_t start = bench_now_ns();
    const uint64_t cpu_start = bench_cpu_time_ns();
    rp_wc wc;

    if (bench_check(rp_cq_wait(side->cq, &wc, 1, idle_ms)) != 0)
        exit(cli_fail("an idle QP gave a completion"));
    return 100 * (double)(bench_cpu_time_ns() - cpu_start) / (double)(bench_now_ns() - start);
}

static struct costs measure(struct side *side, int idle_ms)
{
    const rp_cq_attr cq_attr = {.size = sizeof(cq_attr), .depth = 3 * side->count};
    struct costs costs = {0};

    bench_check(rp_device_open("shm", NULL, &side->device));
    bench_check(rp_pd_create(side->device, &side->pd));
    bench_check(rp_mr_alloc(side->pd, 2 * sizeof(uint64_t), RP_ACCESS_LOCAL_WRITE, &side->mr));

    const double resident_before = bench_resident_bytes();

    bench_check(rp_cq_create(side->device, &cq_attr, &side->cq));
    if (side->listens)
        accept_all(side);
    else
        costs.connections_per_s = connect_all(side);
    use_all(side);
    meet(side);
    idle_cpu_percent(side, idle_ms); /* the last timers run out, half a second after the traffic */
    costs.idle_cpu_percent = idle_cpu_percent(side, idle_ms);
    costs.bytes_per_qp = (bench_resident_bytes() - resident_before) / side->count;
    meet(side);

    for (uint32_t i = 0; i < side->count; i++)
        bench_check(rp_qp_destroy(side->qps[i]));
    bench_check(rp_cq_destroy(side->cq));
    bench_check(rp_mr_destroy(side->mr));
    bench_check(rp_pd_destroy(side->pd));
    bench_check(rp_device_close(side->device));
    return costs;
}

static double larger(double a, double b)
{
    return a > b ? a : b;
}

static void report(const struct costs *own, const struct costs *peer)
{
    struct json json = json_begin(stdout);

    json_double(&json, "connections_per_s", own->connections_per_s);
    json_double(&json, "bytes_per_qp", larger(own->bytes_per_qp, peer->bytes_per_qp));
    json_double(&json, "idle_cpu_percent", larger(own->idle_cpu_percent, peer->idle_cpu_percent));
    json_end(&json);
}

int main(int argc, char **argv)
{
    const struct rlimit limit = {DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT};
    int sockets[2];

    cli_set_name("connections");
    if (argc != 5) {
        fputs("Usage: connections CPU CPU COUNT IDLE_MILLISECONDS\n", stderr);
        return CLI_USAGE;
    }

    struct side side = {.count = (uint32_t)bench_argument("COUNT", argv[3], 1, 1000000)};
    const int idle_ms = (int)bench_argument("IDLE_MILLISECONDS", argv[4], 1, 3600000);

    bench_require(setrlimit(RLIMIT_NOFILE, &limit) == 0, "setrlimit");
    bench_require(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0, "socketpair");

    const pid_t peer = bench_fork(bench_argument("CPU", argv[1], 0, CPU_SETSIZE - 1),
                                  bench_argument("CPU", argv[2], 0, CPU_SETSIZE - 1));

    side.listens = peer == 0;
    side.socket = sockets[side.listens];
    close(sockets[!side.listens]);
    side.qps = calloc(side.count, sizeof(rp_qp *));
    bench_require(side.qps != NULL, "calloc");

    const struct costs costs = measure(&side, idle_ms);
    struct costs peer_costs;

    free(side.qps);
    if (side.listens) {
        bench_write(side.socket, &costs, sizeof(costs));
        return CLI_DONE;
    }
    bench_read(side.socket, &peer_costs, sizeof(peer_costs));
    bench_join(peer);
    report(&costs, &peer_costs);
    return cli_finish(CLI_DONE);
}
