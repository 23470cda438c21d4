#include "perf_options.h"

#include <getopt.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/cli.h"

#define NS_PER_SECOND UINT64_C(1000000000)

void perf_options_print_help(void)
{
    fputs(
        "Usage: rdmaproxy perf TEST [OPTION]...\n"
        "Measures latency or bandwidth against a peer process, which it starts itself unless\n"
        "--listen or --connect is given.\n\n"
        "Tests:\n"
        "  send-lat, write-lat         half the round trip of a ping-pong\n"
        "  read-lat, atomic-lat        from post to completion\n"
        "  send-bw, write-bw, read-bw  one way, with many requests in flight\n"
        "  msg-lat, msg-bw, stream-bw  the same on a channel or a stream\n"
        "  rpc                         an echo on --qps channels, each with one call in flight\n\n"
        "Options:\n"
        "  -d, --device NAME       default: $RDMAPROXY_DEVICE, else an adapter, else shm\n"
        "  -s, --size BYTES        8, 4K, a doubling sweep such as 1:64M, or a list of these\n"
        "                          with commas (default: 8 for latency, 64K for bandwidth)\n"
        "  -n, --count COUNT       operations at each size (default: as many as fit --time)\n"
        "      --time SECONDS      time at each size (default: 1, or 0.2 with several sizes)\n"
        "      --mem alloc|malloc  the device's memory (default), or registered heap memory\n"
        "      --mem moved         heap memory whose pages move onto shared memory\n"
        "      --wait poll|sleep   spin on the CQ (default), or call rp_cq_wait\n"
        "      --threads safe|single  thread-safe objects (default), or ones without locks\n"
        "      --qps N             connect N QPs to one CQ; latency tests leave all but one idle\n"
        "      --depth N           bandwidth: requests in flight on each QP (default: up to 512)\n"
        "      --batch N           bandwidth: requests in each post (default: 1)\n"
        "      --cpus A,B|any      run the client on CPU A and the listener on CPU B\n"
        "                          (default: a CPU each if it starts the peer, else not pinned)\n"
        "      --verify            check every byte; the figures then include the checking\n"
        "      --touch             work as an application does: write each message, read it on\n"
        "                          arrival, and build and signal each request\n"
        "      --descriptors       rpc: epoll on a descriptor for each channel\n"
        "      --json              print one JSON object for each size\n"
        "      --timeout SECONDS   give up on a silent peer (default: 30)\n"
        "      --listen ADDR       serve one client at HOST:PORT; it chooses the test\n"
        "      --connect ADDR      run against the listener at HOST:PORT\n"
        "  -h, --help              print this text\n",
        stdout);
}

static bool parse_choice(const char *option, const char *text, const char *no, const char *yes,
                         bool *value)
{
    *value = strcmp(text, yes) == 0;
    if (*value || strcmp(text, no) == 0)
        return true;
    cli_usage("%s takes %s or %s, not \"%s\"", option, no, yes, text);
    return false;
}

static bool parse_positive(const char *option, const char *text, uint32_t most, uint32_t *value)
{
    uint64_t number = 0;
    const bool parsed = cli_number(option, text, 1, most, &number);

    *value = (uint32_t)number;
    return parsed;
}

static bool parse_seconds(const char *option, const char *text, uint64_t *ns)
{
    char *end;
    const double seconds = strtod(text, &end);

    if (*end != '\0' || !(seconds >= 0.001 && seconds <= 86400)) {
        cli_usage("%s takes 0.001 to 86400 seconds, not \"%s\"", option, text);
        return false;
    }
    *ns = (uint64_t)(seconds * (double)NS_PER_SECOND);
    return true;
}

static bool add_size(struct perf_options *options, uint64_t size)
{
    if (options->size_count == PERF_MAX_SIZES) {
        cli_usage("--size takes at most %d sizes", PERF_MAX_SIZES);
        return false;
    }
    options->sizes[options->size_count++] = (uint32_t)size;
    return true;
}

/* Adds SIZE, or FIRST:LAST. */
static bool add_sizes(struct perf_options *options, char *item)
{
    const char *first_text = strsep(&item, ":");
    uint64_t first;
    uint64_t last;

    if (!cli_size("--size", first_text, 1, PERF_MAX_SIZE, &first) ||
        !cli_size("--size", item != NULL ? item : first_text, first, PERF_MAX_SIZE, &last))
        return false;
    for (uint64_t size = first; size < last; size *= 2) {
        if (!add_size(options, size))
            return false;
    }
    return add_size(options, last);
}

static bool parse_sizes(struct perf_options *options, const char *text)
{
    char *copy = strdup(text);
    char *rest = copy;
    bool parsed = copy != NULL;

    options->size_count = 0;
    while (parsed && rest != NULL)
        parsed = add_sizes(options, strsep(&rest, ","));
    free(copy);
    return parsed;
}

static bool parse_cpus(struct perf_options *options, const char *text)
{
    const char *comma = strchr(text, ',');
    char first[32];
    uint64_t client;
    uint64_t listener;

    options->unpinned = strcmp(text, "any") == 0;
    if (options->unpinned) {
        options->client_cpu = options->listener_cpu = PERF_ANY_CPU;
        return true;
    }
    snprintf(first, sizeof(first), "%.*s", (int)strcspn(text, ","), text);
    if (!cli_number("--cpus", first, 0, CPU_SETSIZE - 1, &client) ||
        !cli_number("--cpus", comma != NULL ? comma + 1 : text, 0, CPU_SETSIZE - 1, &listener))
        return false;
    options->client_cpu = (int)client;
    options->listener_cpu = (int)listener;
    return true;
}

enum {
    TIME = 256,
    MEM,
    WAIT,
    THREADS,
    QPS,
    DEPTH,
    BATCH,
    CPUS,
    VERIFY,
    TOUCH,
    DESCRIPTORS,
    JSON,
    TIMEOUT,
    LISTEN,
    CONNECT
};

static const struct option long_options[] = {
    {"device", required_argument, NULL, 'd'},
    {"size", required_argument, NULL, 's'},
    {"count", required_argument, NULL, 'n'},
    {"time", required_argument, NULL, TIME},
    {"mem", required_argument, NULL, MEM},
    {"wait", required_argument, NULL, WAIT},
    {"threads", required_argument, NULL, THREADS},
    {"qps", required_argument, NULL, QPS},
    {"depth", required_argument, NULL, DEPTH},
    {"batch", required_argument, NULL, BATCH},
    {"cpus", required_argument, NULL, CPUS},
    {"verify", no_argument, NULL, VERIFY},
    {"touch", no_argument, NULL, TOUCH},
    {"descriptors", no_argument, NULL, DESCRIPTORS},
    {"json", no_argument, NULL, JSON},
    {"timeout", required_argument, NULL, TIMEOUT},
    {"listen", required_argument, NULL, LISTEN},
    {"connect", required_argument, NULL, CONNECT},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static bool take_option(struct perf_options *options, int option, char **argv)
{
    struct perf_plan *plan = &options->plan;

    switch (option) {
    case 's':
        return parse_sizes(options, optarg);
    case 'n':
        return cli_number("--count", optarg, 1, PERF_MAX_COUNT, &options->count);
    case TIME:
        return parse_seconds("--time", optarg, &options->duration_ns);
    case TIMEOUT:
        return parse_seconds("--timeout", optarg, &options->timeout_ns);
    case MEM:
        plan->moved = strcmp(optarg, "moved") == 0;
        plan->heap = plan->moved || strcmp(optarg, "malloc") == 0;
        if (plan->heap || strcmp(optarg, "alloc") == 0)
            return true;
        cli_usage("--mem takes alloc, malloc or moved, not \"%s\"", optarg);
        return false;
    case WAIT:
        return parse_choice("--wait", optarg, "poll", "sleep", &plan->sleep);
    case THREADS:
        return parse_choice("--threads", optarg, "safe", "single", &plan->single_thread);
    case QPS:
        return parse_positive("--qps", optarg, PERF_MAX_QPS, &plan->qps);
    case DEPTH:
        return parse_positive("--depth", optarg, PERF_MAX_DEPTH, &plan->depth);
    case BATCH:
        return parse_positive("--batch", optarg, PERF_MAX_BATCH, &plan->batch);
    case CPUS:
        return parse_cpus(options, optarg);
    case 'd':
        options->device = optarg;
        return true;
    case LISTEN:
        options->listen = optarg;
        return true;
    case CONNECT:
        options->connect = optarg;
        return true;
    case VERIFY:
        plan->verify = true;
        return true;
    case TOUCH:
        plan->touch = true;
        return true;
    case DESCRIPTORS:
        plan->descriptors = true;
        return true;
    case JSON:
        options->json = true;
        return true;
    case 'h':
        options->help = true;
        return true;
    default:
        cli_bad_option(option, argv);
        return false;
    }
}

static int take_test(struct perf_options *options, const char *name)
{
    for (enum perf_test test = 0; test < PERF_TEST_COUNT; test++) {
        if (strcmp(name, perf_tests[test].name) == 0) {
            options->plan.test = test;
            return CLI_DONE;
        }
    }
    return cli_usage("unknown test \"%s\"", name);
}

struct perf_plan perf_options_plan(const struct perf_options *options, uint32_t size)
{
    struct perf_plan plan = options->plan;

    plan.size = size;
    perf_plan_complete(&plan);
    return plan;
}

static int complete(struct perf_options *options)
{
    const struct perf_plan *plan = &options->plan;
    const bool floods = perf_plan_shape(plan) == PERF_FLOOD;

    if (options->listen != NULL && options->connect != NULL)
        return cli_usage("--listen and --connect do not go together");
    if (options->count != 0 && options->duration_ns != 0)
        return cli_usage("--count and --time do not go together");
    if (!floods && (plan->depth != 0 || plan->batch != 1))
        return cli_usage("--depth and --batch are for bandwidth tests");
    if (perf_tests[plan->test].on_hub &&
        (plan->depth != 0 || plan->batch != 1 || (plan->qps != 1 && plan->test != PERF_RPC) ||
         plan->single_thread))
        return cli_usage("--depth, --batch, --qps and --threads are not for channels and streams");
    if (plan->touch && plan->depth != 0)
        return cli_usage("--touch chooses the depth itself");
    if (options->size_count == 0)
        add_size(options, plan->test == PERF_RPC ? 128 : floods ? 64 << 10 : 8);
    if (options->duration_ns == 0)
        options->duration_ns = options->size_count == 1 ? NS_PER_SECOND : NS_PER_SECOND / 5;
    for (uint32_t i = 0; i < options->size_count; i++) {
        const struct perf_plan sized = perf_options_plan(options, options->sizes[i]);

        if (perf_plan_check(&sized) != RP_OK)
            return cli_usage("%s", rp_last_error());
    }
    return CLI_DONE;
}

int perf_options_parse(int argc, char **argv, struct perf_options *options)
{
    *options = (struct perf_options){.plan = {.qps = 1, .batch = 1},
                                     .timeout_ns = 30 * NS_PER_SECOND,
                                     .client_cpu = PERF_ANY_CPU,
                                     .listener_cpu = PERF_ANY_CPU};
    for (int option; (option = getopt_long(argc, argv, ":d:s:n:h", long_options, NULL)) != -1;) {
        if (!take_option(options, option, argv))
            return CLI_USAGE;
    }
    if (options->help)
        return CLI_DONE;
    if (argc - optind > 1)
        return cli_usage("unexpected argument \"%s\"", argv[optind + 1]);
    if (optind == argc && options->listen == NULL)
        return cli_usage("name a test, such as send-lat or send-bw");
    if (optind < argc && take_test(options, argv[optind]) != CLI_DONE)
        return CLI_USAGE;
    return complete(options);
}
