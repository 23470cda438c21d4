#include "perf_side.h"

#include <stdio.h>
#include <time.h>

rp_status perf_side_open(struct perf_side *side, struct perf_session *session,
                         const struct perf_plan *plan, struct perf_target *target)
{
    side->kind = perf_tests[plan->test].on_hub ? PERF_ON_HUB : PERF_ON_QPS;
    if (side->kind == PERF_ON_HUB)
        return perf_hub_open(&side->hub, session, plan, target);
    PERF_TRY(perf_rig_open(&side->rig, session, plan));
    *target = perf_rig_target(&side->rig);
    return RP_OK;
}

rp_status perf_side_connect(struct perf_side *side, struct perf_target peer)
{
    return side->kind == PERF_ON_HUB ? perf_hub_connect(&side->hub, peer)
                                     : perf_rig_connect(&side->rig, peer);
}

void perf_side_close(struct perf_side *side)
{
    char cause[RP_TEXT_MAX];

    /* After a failure closing may fail too, and would take the blame. */
    snprintf(cause, sizeof(cause), "%s", rp_last_error());
    if (side->kind == PERF_ON_HUB)
        perf_hub_close(&side->hub);
    if (side->kind == PERF_ON_QPS)
        perf_rig_close(&side->rig);
    side->kind = PERF_CLOSED;
    rp_fail(RP_OK, "%s", cause);
}

uint64_t perf_side_pass_limit(const struct perf_side *side)
{
    return side->kind == PERF_ON_QPS ? perf_pass_limit(&side->rig) : PERF_MAX_COUNT;
}

void perf_side_begin(struct perf_side *side, uint64_t count)
{
    if (side->kind == PERF_ON_QPS)
        perf_pass_begin(&side->rig, count);
}

rp_status perf_side_run(struct perf_side *side, uint64_t count)
{
    return side->kind == PERF_ON_HUB ? perf_hub_run(&side->hub, count)
                                     : perf_pass_run(&side->rig, count);
}

rp_status perf_side_end(struct perf_side *side)
{
    return side->kind == PERF_ON_QPS ? perf_pass_end(&side->rig) : RP_OK;
}

uint64_t perf_cpu_ns(void)
{
    struct timespec used;

    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * 1000000000U + (uint64_t)used.tv_nsec;
}
