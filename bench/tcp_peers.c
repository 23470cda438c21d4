/* What many peers and QPs cost a server on `tcp`.
 *
 *     tcp_peers listen|connect ADDRESS MILLISECONDS PEERS QPS_EACH
 *
 * The client opens a device for each peer. Each QP carries one message each way and then idles with
 * a receive posted, while the last plays ping-pong. The server prints a line when it is ready, and
 * its own memory at the end. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"
#include "common/json.h"
#include "support/support.h"

#define TIMEOUT_MS 30000
#define DEPTH 4

struct host {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_mr *mr;
};

static struct host open_host(uint32_t qp_count)
{
    const rp_cq_attr attr = {.size = sizeof(attr), .depth = 2 * DEPTH * qp_count};
    struct host host;

    bench_check(rp_device_open("tcp", NULL, &host.device));
    bench_check(rp_pd_create(host.device, &host.pd));
    bench_check(rp_cq_create(host.device, &attr, &host.cq));
    bench_check(rp_mr_alloc(host.pd, sizeof(uint64_t), RP_ACCESS_LOCAL_WRITE, &host.mr));
    return host;
}

static void post_receive(const struct host *host, rp_qp *qp)
{
    const rp_sge sge = rp_mr_sge(host->mr, 0, sizeof(uint64_t));

    bench_check(rp_post_recv(qp, &(rp_recv_wr){.id = (uintptr_t)qp, .sges = &sge, .sge_count = 1},
                             1, NULL));
}

static void post_send(const struct host *host, rp_qp *qp, uint32_t length)
{
    const rp_sge sge = rp_mr_sge(host->mr, 0, length);

    bench_check(rp_post_send(
        qp, &(rp_send_wr){.sges = &sge, .sge_count = 1, .flags = RP_SEND_SIGNALED}, 1, NULL));
}

static rp_qp *new_qp(const struct host *host)
{
    const rp_qp_attr attr = {
        .size = sizeof(attr), .send_cq = host->cq, .send_depth = DEPTH, .recv_depth = DEPTH};
    rp_qp *qp;

    bench_check(rp_qp_create(host->pd, &attr, &qp));
    post_receive(host, qp);
    return qp;
}

static rp_wc receive(const struct host *host)
{
    rp_wc wc = {0};

    while (wc.opcode != RP_WC_RECV) {
        if (bench_check(rp_cq_wait(host->cq, &wc, 1, TIMEOUT_MS)) != 1 ||
            wc.status != RP_WC_SUCCESS)
            exit(cli_fail("a message did not arrive"));
    }
    post_receive(host, (rp_qp *)(uintptr_t)wc.id);
    return wc;
}

static void serve(const char *address, uint32_t qp_count, struct json *json)
{
    const struct host host = open_host(qp_count);
    rp_listener *listener;

    bench_check(rp_listen(host.device, address, NULL, &listener));

    const double before = bench_resident_bytes();

    puts("ready");
    fflush(stdout);
    for (uint32_t i = 0; i < qp_count; i++) {
        rp_request *request;

        bench_check(rp_listener_wait(listener, &request, TIMEOUT_MS));
        bench_check(rp_accept(request, new_qp(&host), NULL));
    }
    for (rp_wc wc = receive(&host); wc.length != 0; wc = receive(&host))
        post_send(&host, (rp_qp *)(uintptr_t)wc.id, wc.length);
    *json = json_begin(stdout);
    json_double(json, "bytes_per_qp", (bench_resident_bytes() - before) / qp_count);
}

static uint64_t round_trips(const struct host *host, rp_qp *qp, uint64_t until_ns)
{
    uint64_t count = 0;

    do {
        post_send(host, qp, sizeof(uint64_t));
        receive(host);
        count++;
    } while (bench_now_ns() < until_ns);
    return count;
}

static void call(const char *address, uint64_t duration_ns, uint32_t peers, uint32_t each,
                 struct json *json)
{
    const uint32_t count = peers * each;
    struct host *hosts = calloc(peers, sizeof(*hosts));
    rp_qp **qps = calloc(count, sizeof(rp_qp *));

    bench_require(hosts != NULL && qps != NULL, "calloc");
    for (uint32_t i = 0; i < peers; i++)
        hosts[i] = open_host(each);

    const uint64_t start = bench_now_ns();

    for (uint32_t i = 0; i < count; i++) {
        qps[i] = new_qp(&hosts[i / each]);
        bench_check(rp_connect(qps[i], address, NULL));
    }

    const uint64_t connecting_ns = bench_now_ns() - start;

    for (uint32_t i = 0; i < count; i++)
        round_trips(&hosts[i / each], qps[i], 0);

    const uint64_t trips =
        round_trips(&hosts[peers - 1], qps[count - 1], bench_now_ns() + duration_ns);

    post_send(&hosts[peers - 1], qps[count - 1], 0);
    bench_check(rp_cq_wait(hosts[peers - 1].cq, &(rp_wc){0}, 1, TIMEOUT_MS));
    *json = json_begin(stdout);
    json_double(json, "connect_us", (double)connecting_ns / 1e3 / count);
    json_double(json, "latency_us", (double)duration_ns / 2e3 / (double)trips);
    free(qps);
    free(hosts);
}

int main(int argc, char **argv)
{
    struct rlimit descriptors;
    struct json json;

    cli_set_name("tcp_peers");
    if (argc != 6) {
        fputs("Usage: tcp_peers listen|connect ADDRESS MILLISECONDS PEERS QPS_EACH\n", stderr);
        return CLI_USAGE;
    }

    const uint64_t milliseconds = bench_argument("MILLISECONDS", argv[3], 1, 3600000);
    const uint32_t peers = (uint32_t)bench_argument("PEERS", argv[4], 1, 10000);
    const uint32_t each = (uint32_t)bench_argument("QPS_EACH", argv[5], 1, 65000 / peers);

    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    bench_require(setrlimit(RLIMIT_NOFILE, &descriptors) == 0, "setrlimit");
    if (strcmp(argv[1], "listen") == 0)
        serve(argv[2], peers * each, &json);
    else
        call(argv[2], milliseconds * 1000000, peers, each, &json);
    json_end(&json);
    return cli_finish(CLI_DONE);
}
