/* Holds COUNT idle clients of a device until its input ends, so that what they cost the proxy
 * daemon can be measured from outside. Each has a PD, a CQ and a QP of the default sizes, and a
 * page of memory. It prints a line once they all exist.
 *
 *     idle_clients DEVICE COUNT
 */
#include <stdio.h>

#include <rdmaproxy/rdmaproxy.h>

#include "common/cli.h"
#include "support/support.h"

static void hold(const char *name, uint64_t count)
{
    rp_qp_attr attr = {.size = sizeof(attr)};
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr;
    rp_qp *qp;

    if (count == 0) {
        puts("ready");
        fflush(stdout);
        while (getchar() != EOF)
            continue;
        return;
    }
    bench_check(rp_device_open(name, NULL, &device));
    bench_check(rp_pd_create(device, &pd));
    bench_check(rp_cq_create(device, NULL, &attr.send_cq));
    bench_check(rp_mr_alloc(pd, 4096, RP_ACCESS_LOCAL_WRITE, &mr));
    bench_check(rp_qp_create(pd, &attr, &qp));
    hold(name, count - 1);
    bench_check(rp_qp_destroy(qp));
    bench_check(rp_mr_destroy(mr));
    bench_check(rp_cq_destroy(attr.send_cq));
    bench_check(rp_pd_destroy(pd));
    bench_check(rp_device_close(device));
}

int main(int argc, char **argv)
{
    cli_set_name("idle_clients");
    if (argc != 3) {
        fputs("Usage: idle_clients DEVICE COUNT\n", stderr);
        return CLI_USAGE;
    }
    hold(argv[1], bench_argument("COUNT", argv[2], 1, 1000));
    return cli_finish(CLI_DONE);
}
