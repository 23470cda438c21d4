/* The control messages of `rdmaproxy perf`: what is accepted is within limits, and encodes back. */
#include <stdlib.h>

#include "rdmaproxy/perf_plan.c" /* NOLINT(bugprone-suspicious-include): it is in no library */

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t wire[PERF_MESSAGE_SIZE];
    uint8_t again[PERF_MESSAGE_SIZE];
    struct perf_message message = {0};

    if (perf_message_decode(data, size, &message) != RP_OK)
        return 0;
    if (memchr(message.text, '\0', sizeof(message.text)) == NULL)
        abort();
    if (message.kind == PERF_PLAN &&
        (message.plan.test >= PERF_TEST_COUNT || message.plan.qps > PERF_MAX_QPS ||
         message.plan.batch == 0 || message.plan.batch > message.plan.depth))
        abort();
    perf_message_encode(&message, wire);
    if (perf_message_decode(wire, sizeof(wire), &message) != RP_OK)
        abort();
    perf_message_encode(&message, again);
    if (memcmp(wire, again, sizeof(wire)) != 0)
        abort();
    return 0;
}
