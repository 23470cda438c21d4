/* Both C and C++. It reaches a backend, so that every dependency has to be on the link line. */
#include <rdmaproxy/rdmaproxy.h>

#include <stdio.h>

int main(void)
{
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr;
    if (rp_device_open("shm", NULL, &device) < 0 || rp_pd_create(device, &pd) < 0 ||
        rp_mr_alloc(pd, 4096, RP_ACCESS_LOCAL_WRITE, &mr) < 0 || rp_mr_destroy(mr) < 0 ||
        rp_pd_destroy(pd) < 0 || rp_device_close(device) < 0) {
        fprintf(stderr, "%s\n", rp_last_error());
        return 1;
    }
    /* The program and a shared library must agree on where the exported variable is. */
    return rp_log_set_mask(RP_LOG_PERF) == RP_OK && RP_LOG_ENABLED(RP_LOG_PERF) ? 0 : 1;
}
