/* The command line of `rdmaproxy perf`. */
#ifndef RP_TOOLS_PERF_OPTIONS_H
#define RP_TOOLS_PERF_OPTIONS_H

#include "perf_plan.h"

#define PERF_MAX_SIZES 256
#define PERF_ANY_CPU (-1)

struct perf_options {
    struct perf_plan plan; /* its size is not set, nor is its depth unless one was asked for */
    uint32_t sizes[PERF_MAX_SIZES];
    uint32_t size_count;
    uint64_t count; /* 0 to run for `duration_ns` */
    uint64_t duration_ns;
    uint64_t timeout_ns;
    const char *device;
    const char *listen;
    const char *connect;
    int client_cpu;
    int listener_cpu;
    bool unpinned; /* even with a peer of its own */
    bool json;
    bool help;
};

/* Returns CLI_DONE, or CLI_USAGE after a complaint. */
int perf_options_parse(int argc, char **argv, struct perf_options *options);
void perf_options_print_help(void);
struct perf_plan perf_options_plan(const struct perf_options *options, uint32_t size);

#endif
