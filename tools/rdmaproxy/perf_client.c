/* Decides how much to run, and holds the clock. */
#include "perf_report.h"
#include "perf_roles.h"
#include "perf_side.h"

#include <stdlib.h>

#define WARM_UP_NS 20000000U
#define PASS_NS                                                                       \
    250000000U /* passes are this short so that progress shows and silence stands out \
                */
#define WARM_UP_RPCS UINT64_C(64) /* on each channel, so that it has used all its buffers */
#define MAX_SAMPLES 100000U

struct run {
    struct perf_session *session;
    const struct perf_plan *plan;
    struct perf_side side;
    double operation_ns; /* in the latest pass */
    uint64_t cpu_ns;     /* of both processes, in timed passes */
};

static rp_status begin_pass(struct run *run, uint64_t count)
{
    struct perf_message message = {.kind = PERF_BEGIN, .count = count};

    perf_side_begin(&run->side, count);
    return perf_session_ask(run->session, &message);
}

static rp_status end_pass(struct run *run)
{
    struct perf_message message = {.kind = PERF_END};

    PERF_TRY(perf_session_ask(run->session, &message));
    run->cpu_ns += message.count;
    return RP_OK;
}

static rp_status time_pass(struct run *run, uint64_t count, uint64_t *elapsed_ns)
{
    PERF_TRY(begin_pass(run, count));

    const uint64_t cpu_start = perf_cpu_ns();
    const uint64_t start = perf_now_ns();

    PERF_TRY(perf_side_run(&run->side, count));

    const uint64_t elapsed = perf_now_ns() - start + 1; /* never 0, whatever the clock's step */

    run->operation_ns = (double)elapsed / (double)count;
    run->cpu_ns += perf_cpu_ns() - cpu_start;
    *elapsed_ns += elapsed;
    return end_pass(run);
}

/* How many operations, from 1 to `most`, make a pass that takes no longer than `time_ns`. */
static uint64_t pass_length(const struct run *run, uint64_t time_ns, uint64_t most)
{
    const uint64_t limit = perf_side_pass_limit(&run->side);
    const double fits = (double)(time_ns < PASS_NS ? time_ns : PASS_NS) / run->operation_ns + 1;

    if (most > limit)
        most = limit;
    return fits < (double)most ? (uint64_t)fits : most;
}

/* Faults pages in, fills caches, and learns how long an operation takes. */
static rp_status warm_up(struct run *run, uint64_t most)
{
    const uint64_t first = run->plan->test == PERF_RPC ? WARM_UP_RPCS * run->plan->qps : 1;
    uint64_t elapsed_ns = 0;

    perf_progress_show(run->plan, "warming up", 0);
    PERF_TRY(time_pass(run, first < most ? first : most, &elapsed_ns));
    elapsed_ns = 0;
    if (most > perf_side_pass_limit(&run->side))
        most = perf_side_pass_limit(&run->side);
    for (uint64_t count = 2; elapsed_ns < WARM_UP_NS && count <= most; count *= 2)
        PERF_TRY(time_pass(run, count, &elapsed_ns));
    return RP_OK;
}

static rp_status measure_mean(struct run *run, const struct perf_options *options,
                              struct perf_result *result)
{
    const uint64_t count = options->count != 0 ? options->count : PERF_MAX_COUNT;
    const uint64_t time_ns = options->count != 0 ? UINT64_MAX : options->duration_ns;

    PERF_TRY(warm_up(run, count));
    run->cpu_ns = 0;
    while (result->count < count && result->elapsed_ns < time_ns) {
        const uint64_t length =
            pass_length(run, time_ns - result->elapsed_ns, count - result->count);

        perf_progress_show(&result->plan, "measuring",
                           options->count != 0 ? (double)result->count / (double)count
                                               : (double)result->elapsed_ns / (double)time_ns);
        PERF_TRY(time_pass(run, length, &result->elapsed_ns));
        result->count += length;
    }
    result->cpu_ns = run->cpu_ns;
    return RP_OK;
}

static rp_status take_samples(struct run *run, uint64_t *samples, uint64_t count)
{
    for (uint64_t taken = 0; taken < count;) {
        const uint64_t end = taken + pass_length(run, PASS_NS, count - taken);

        perf_progress_show(run->plan, "sampling", (double)taken / (double)count);
        PERF_TRY(begin_pass(run, end - taken));
        for (uint64_t before = perf_now_ns(); taken < end; taken++) {
            PERF_TRY(perf_side_run(&run->side, 1));
            samples[taken] = perf_now_ns() - before;
            before += samples[taken];
        }
        PERF_TRY(end_pass(run));
    }
    return RP_OK;
}

static int compare_samples(const void *left, const void *right)
{
    const uint64_t a = *(const uint64_t *)left;
    const uint64_t b = *(const uint64_t *)right;

    return (a > b) - (a < b);
}

/* A run of its own, as reading the clock for each operation would spoil the mean. */
static rp_status measure_percentiles(struct run *run, struct perf_result *result)
{
    static uint64_t samples[MAX_SAMPLES];
    const uint64_t count = result->count < MAX_SAMPLES ? result->count : MAX_SAMPLES;

    PERF_TRY(take_samples(run, samples, count));
    qsort(samples, count, sizeof(*samples), compare_samples);
    result->p50_ns = samples[(count * 50 - 1) / 100];
    result->p99_ns = samples[(count * 99 - 1) / 100];
    return RP_OK;
}

static rp_status measure(struct run *run, const struct perf_options *options,
                         struct perf_result *result)
{
    struct perf_message message = {.kind = PERF_PLAN, .plan = result->plan};

    perf_progress_show(&result->plan, "connecting", 0);
    PERF_TRY(perf_side_open(&run->side, run->session, run->plan, &message.target));
    result->target_not_heap = message.target.not_heap;
    PERF_TRY(perf_session_ask(run->session, &message));
    result->target_not_heap |= message.target.not_heap;
    PERF_TRY(perf_side_connect(&run->side, message.target));
    PERF_TRY(measure_mean(run, options, result));
    return perf_plan_shape(&result->plan) == PERF_FLOOD ? RP_OK : measure_percentiles(run, result);
}

rp_status perf_client_run(struct perf_session *session, const struct perf_options *options)
{
    struct perf_message goodbye = {.kind = PERF_BYE};

    for (uint32_t i = 0; i < options->size_count; i++) {
        struct perf_result result = {.plan = perf_options_plan(options, options->sizes[i]),
                                     .device = rp_device_name(session->device),
                                     .address = session->address};
        struct run run = {.session = session, .plan = &result.plan};
        const rp_status status = measure(&run, options, &result);

        perf_progress_clear();
        if (status != RP_OK)
            perf_session_finish(session, status);
        perf_side_close(&run.side);
        PERF_TRY(status);
        if (options->json) {
            perf_report_json(&result);
            continue;
        }
        if (i == 0)
            perf_report_heading(&result);
        perf_report_row(&result);
    }
    return perf_session_ask(session, &goodbye);
}
