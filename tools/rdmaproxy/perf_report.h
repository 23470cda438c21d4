/* What `rdmaproxy perf` prints. */
#ifndef RP_TOOLS_PERF_REPORT_H
#define RP_TOOLS_PERF_REPORT_H

#include "perf_plan.h"

struct perf_result {
    struct perf_plan plan;
    const char *device;
    const char *address; /* the listener's */
    uint64_t count;
    uint64_t elapsed_ns;
    uint64_t cpu_ns; /* of both processes */
    uint64_t p50_ns; /* of whole operations: round trips, in a ping-pong */
    uint64_t p99_ns;
    bool target_not_heap;
};

void perf_report_json(const struct perf_result *result);
void perf_report_heading(const struct perf_result *result);
void perf_report_row(const struct perf_result *result);

/* These write to stderr, and only if it is a terminal. */
void perf_progress_show(const struct perf_plan *plan, const char *stage, double fraction);
void perf_progress_clear(void);

#endif
