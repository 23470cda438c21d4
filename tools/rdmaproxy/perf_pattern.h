/* The bytes that --verify sends: different for each message, and at each place in it. */
#ifndef RP_TOOLS_PERF_PATTERN_H
#define RP_TOOLS_PERF_PATTERN_H

#include <rdmaproxy/rdmaproxy.h>

struct perf_pattern {
    uint64_t message;
    uint32_t lane;
    bool from_listener;
};

void perf_pattern_fill(struct perf_pattern pattern, uint8_t *data, size_t length);
/* The failure names the first wrong byte. */
rp_status perf_pattern_check(struct perf_pattern pattern, const uint8_t *data, size_t length);
/* The failure of --touch for a message that does not add up. */
rp_status perf_pattern_wrong_sum(uint64_t message);

#endif
