/* What registration and key lookup cost on `shm` while COUNT regions exist.
 *
 *     regions CPU COUNT
 *
 * Lookup is timed as an 8-byte write between two QPs of this process, from post to completion. The
 * source is one of 1000 regions spread evenly over them all, so the work is the same at any COUNT.
 */
#include <sched.h>
#include <stdlib.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"
#include "common/json.h"
#include "support/support.h"

#define SAMPLE 1000U
#define REPEATS 50U

struct rig {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_qp *qps[2];
    rp_mr *target;
    rp_mr **regions;
    uint32_t count;
};

/* Every region covers this, so that only the keys differ. */
static uint64_t memory;

static void register_range(struct rig *rig, uint32_t first, uint32_t end)
{
    for (uint32_t i = first; i < end; i++)
        bench_check(rp_mr_register(rig->pd, &memory, sizeof(memory),
                                   RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE,
                                   &rig->regions[i]));
}

static void destroy_range(struct rig *rig, uint32_t first, uint32_t end)
{
    for (uint32_t i = first; i < end; i++)
        bench_check(rp_mr_destroy(rig->regions[i]));
}

static void open_rig(struct rig *rig)
{
    rp_qp_attr attr = {.size = sizeof(attr)};
    rp_qp_info info[2] = {{.size = sizeof(info[0])}, {.size = sizeof(info[1])}};

    bench_check(rp_device_open("shm", NULL, &rig->device));
    bench_check(rp_pd_create(rig->device, &rig->pd));
    bench_check(rp_cq_create(rig->device, NULL, &rig->cq));
    bench_check(rp_mr_alloc(rig->pd, sizeof(memory), RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE,
                            &rig->target));
    attr.send_cq = rig->cq;
    for (int i = 0; i < 2; i++) {
        bench_check(rp_qp_create(rig->pd, &attr, &rig->qps[i]));
        bench_check(rp_qp_query(rig->qps[i], &info[i]));
    }
    for (int i = 0; i < 2; i++)
        bench_check(rp_connect_endpoint(rig->qps[i], &info[1 - i].local));
    register_range(rig, 0, rig->count);
}

static void close_rig(struct rig *rig)
{
    for (int i = 0; i < 2; i++)
        bench_check(rp_qp_destroy(rig->qps[i]));
    destroy_range(rig, 0, rig->count);
    bench_check(rp_mr_destroy(rig->target));
    bench_check(rp_cq_destroy(rig->cq));
    bench_check(rp_pd_destroy(rig->pd));
    bench_check(rp_device_close(rig->device));
}

static double registration_ns(struct rig *rig)
{
    uint64_t elapsed = 0;

    for (uint32_t repeat = 0; repeat < REPEATS; repeat++) {
        const uint64_t start = bench_now_ns();

        register_range(rig, rig->count, rig->count + SAMPLE);
        elapsed += bench_now_ns() - start;
        destroy_range(rig, rig->count, rig->count + SAMPLE);
    }
    return (double)elapsed / (REPEATS * SAMPLE);
}

static double write_ns(const struct rig *rig, uint32_t repeats)
{
    static rp_sge sges[SAMPLE];
    rp_send_wr wr = {.sge_count = 1,
                     .opcode = RP_OP_WRITE,
                     .flags = RP_SEND_SIGNALED,
                     .remote_addr = rp_mr_addr(rig->target),
                     .rkey = rp_mr_rkey(rig->target)};

    for (uint32_t i = 0; i < SAMPLE; i++)
        sges[i] = rp_mr_sge(rig->regions[i * (rig->count / SAMPLE)], 0, sizeof(memory));

    const uint64_t start = bench_now_ns();

    for (uint32_t i = 0; i < repeats * SAMPLE; i++) {
        rp_wc wc;

        wr.sges = &sges[i % SAMPLE];
        bench_check(rp_post_send(rig->qps[0], &wr, 1, NULL));
        if (bench_check(rp_cq_wait(rig->cq, &wc, 1, 30000)) != 1 || wc.status != RP_WC_SUCCESS)
            exit(cli_fail("a write did not succeed"));
    }
    return (double)(bench_now_ns() - start) / (repeats * SAMPLE);
}

int main(int argc, char **argv)
{
    cli_set_name("regions");
    if (argc != 3) {
        fputs("Usage: regions CPU COUNT\n", stderr);
        return CLI_USAGE;
    }

    struct rig rig = {.count = (uint32_t)bench_argument("COUNT", argv[2], SAMPLE, 1000000)};

    bench_pin(bench_argument("CPU", argv[1], 0, CPU_SETSIZE - 1));
    rig.regions = calloc(rig.count + SAMPLE, sizeof(rp_mr *));
    bench_require(rig.regions != NULL, "calloc");
    open_rig(&rig);
    write_ns(&rig, REPEATS);

    struct json json = json_begin(stdout);

    json_double(&json, "write_ns", write_ns(&rig, 20 * REPEATS));
    json_double(&json, "registration_ns", registration_ns(&rig));
    json_end(&json);
    close_rig(&rig);
    free(rig.regions);
    return cli_finish(CLI_DONE);
}
