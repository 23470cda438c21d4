#include "perf_report.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "common/json.h"

#define SIZE_TEXT_MAX 16

static const char *size_text(uint32_t size, char text[SIZE_TEXT_MAX])
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
    size_t unit = 0;

    for (; size >= 1024 && size % 1024 == 0; size /= 1024)
        unit++;
    snprintf(text, SIZE_TEXT_MAX, "%u %s", size, units[unit]);
    return text;
}

static bool has_latency(const struct perf_result *result)
{
    return perf_plan_shape(&result->plan) != PERF_FLOOD;
}

static double messages_per_operation(const struct perf_result *result)
{
    return perf_plan_shape(&result->plan) == PERF_PING_PONG ? 2 : 1;
}

static double latency_us(const struct perf_result *result, double operation_ns)
{
    return operation_ns / messages_per_operation(result) / 1e3;
}

static double mean_us(const struct perf_result *result)
{
    return latency_us(result, (double)result->elapsed_ns / (double)result->count);
}

static double messages_per_second(const struct perf_result *result)
{
    return 1e6 / mean_us(result);
}

static double cpu_us(const struct perf_result *result)
{
    return (double)result->cpu_ns / (double)result->count / 1e3;
}

void perf_report_json(const struct perf_result *result)
{
    const struct perf_plan *plan = &result->plan;
    struct json json = json_begin(stdout);

    json_string(&json, "test", perf_tests[plan->test].name);
    json_string(&json, "device", result->device);
    json_uint(&json, "size", plan->size);
    json_uint(&json, "count", result->count);
    json_double(&json, "msgs_per_s", messages_per_second(result));
    json_double(&json, "bytes_per_s", messages_per_second(result) * plan->size);
    if (has_latency(result)) {
        json_double(&json, "mean_us", mean_us(result));
        json_double(&json, "p50_us", latency_us(result, (double)result->p50_ns));
        json_double(&json, "p99_us", latency_us(result, (double)result->p99_ns));
    } else if (plan->test == PERF_RPC) {
        json_double(&json, "cpu_us", cpu_us(result));
        json_bool(&json, "descriptors", plan->descriptors);
    } else if (!perf_tests[plan->test].on_hub) {
        json_uint(&json, "depth", plan->depth);
        json_uint(&json, "batch", plan->batch);
    }
    json_double(&json, "seconds", (double)result->elapsed_ns / 1e9);
    json_string(&json, "address", result->address);
    json_string(&json, "mem", plan->moved ? "moved" : plan->heap ? "malloc" : "alloc");
    if (result->target_not_heap)
        json_string(&json, "target_mem", "alloc");
    json_string(&json, "wait", plan->sleep ? "sleep" : "poll");
    json_string(&json, "threads", plan->single_thread ? "single" : "safe");
    json_uint(&json, "qps", plan->qps);
    json_bool(&json, "verified", plan->verify);
    json_bool(&json, "touched", plan->touch);
    json_end(&json);
}

void perf_report_heading(const struct perf_result *result)
{
    const struct perf_plan *plan = &result->plan;

    printf("%s on %s: %s memory%s, %s, %s", perf_tests[plan->test].name, result->device,
           plan->moved  ? "moved"
           : plan->heap ? "heap"
                        : "allocated",
           result->target_not_heap ? " (allocated where the peer reaches it)" : "",
           plan->sleep ? "sleeping" : "polling",
           plan->single_thread ? "single-thread" : "thread-safe");
    if (plan->touch)
        printf(", data written and read");
    if (plan->qps > 1)
        printf(", %u QPs", plan->qps);
    if (plan->descriptors)
        printf(", a descriptor each");
    if (plan->batch > 1)
        printf(", batches of %u", plan->batch);
    printf("%s\n%12s %12s", plan->verify ? ", every byte verified" : "", "size", "count");
    if (has_latency(result))
        printf(" %12s %12s %12s\n", "mean (us)", "p50 (us)", "p99 (us)");
    else if (plan->test == PERF_RPC)
        printf(" %12s %12s\n", "CPU (us)", "RPCs/s");
    else
        printf(" %12s %12s\n", "MiB/s", "messages/s");
}

void perf_report_row(const struct perf_result *result)
{
    char size[SIZE_TEXT_MAX];

    printf("%12s %12" PRIu64, size_text(result->plan.size, size), result->count);
    if (has_latency(result))
        printf(" %12.3f %12.3f %12.3f\n", mean_us(result),
               latency_us(result, (double)result->p50_ns),
               latency_us(result, (double)result->p99_ns));
    else if (result->plan.test == PERF_RPC)
        printf(" %12.3f %12.0f\n", cpu_us(result), messages_per_second(result));
    else
        printf(" %12.2f %12.0f\n", messages_per_second(result) * result->plan.size / (1 << 20),
               messages_per_second(result));
    fflush(stdout);
}

void perf_progress_show(const struct perf_plan *plan, const char *stage, double fraction)
{
    char size[SIZE_TEXT_MAX];

    if (isatty(STDERR_FILENO))
        fprintf(stderr, "\r%12s  %s %3.0f%%\033[K", size_text(plan->size, size), stage,
                100 * fraction);
}

void perf_progress_clear(void)
{
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}
