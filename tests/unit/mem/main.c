/* Pools and the registration cache, on $RDMAPROXY_DEVICE. */
#include "cases.h"

rp_pd *new_pd(void)
{
    rp_pd *pd = NULL;
    expect_ok(rp_pd_create(side_here()->device, &pd));
    keep(KEPT_PD, pd);
    return pd;
}

void need(rp_cap cap)
{
    if ((side_here()->info.caps & cap) == 0)
        skip_because("the device lacks %s", rp_cap_name(cap));
}

void fail_registrations(uint64_t times)
{
    const rp_fault fault = {.size = sizeof fault,
                            .kind = RP_FAULT_FAIL_CREATE,
                            .objects = RP_FAULT_ON_MR,
                            .every = 1,
                            .times = times};
    expect_ok(rp_fault_inject(side_here()->info.name, &fault));
}

static void add_cases(void)
{
    add_pool_cases();
    add_cache_cases();
}

int main(int argc, char **argv)
{
    return suite_main(&(struct suite){.name = "memory layer", .add_cases = add_cases}, argc, argv);
}
