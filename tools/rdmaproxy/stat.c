/* rdmaproxy stat: its options, and the proxy daemon's clients, what they hold and have done. */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdmaproxy/rdmaproxy.h>

#include "commands.h"
#include "common/cli.h"
#include "common/json.h"
#include "stat_process.h"

#define FIRST_GUESS 16

static const char usage[] =
    "Usage: rdmaproxy stat --pid PID [--json | --prometheus]\n"
    "       rdmaproxy stat [--socket PATH] [--json]\n"
    "Shows a process's devices, regions, QPs, channels, counters and latest failures.\n"
    "Without --pid, shows the proxy daemon's clients, their resources and their counters.\n"
    "\n"
    "  --pid PID       look into this process, as its user or as root\n"
    "  --socket PATH   ask this daemon, or scif:NODE:PORT (default: $RDMAPROXY_PROXY)\n"
    "  --json          print one JSON object, with every counter\n"
    "  --prometheus    print the process's counters in Prometheus's text format\n";

static const struct column {
    const char *heading;
    const char *counter;
    int width;
    bool bytes;
} columns[] = {
    {"MEMORY", "memory", 9, true},      {"MRS", "mrs", 5, false},
    {"CQS", "cqs", 4, false},           {"QPS", "qps", 5, false},
    {"CONNS", "connections", 5, false}, {"REQUESTS", "sends", 10, false},
    {"MOVED", "send_bytes", 9, true},   {"RECEIVED", "received_bytes", 9, true},
    {"ERRORS", "errors", 6, false},
};

#define COLUMN_COUNT (sizeof(columns) / sizeof(columns[0]))

struct amount {
    char text[32];
};

static struct amount amount(const rp_proxy_entry *entry, const char *name, bool bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    uint64_t value = 0;
    for (uint32_t i = 0; i < entry->counter_count; i++) {
        if (strcmp(entry->counters[i].name, name) == 0)
            value = entry->counters[i].value;
    }
    struct amount shown;
    size_t unit = 0;
    double scaled = (double)value;
    for (; scaled >= 1024; unit++)
        scaled /= 1024;
    if (bytes)
        snprintf(shown.text, sizeof(shown.text), "%.*f %s", unit != 0 && scaled < 100, scaled,
                 units[unit]);
    else
        snprintf(shown.text, sizeof(shown.text), "%" PRIu64, value);
    return shown;
}

static void print_client(const rp_proxy_entry *client)
{
    char who[32];
    if (client->node >= 0)
        snprintf(who, sizeof(who), "node %d", client->node);
    else
        snprintf(who, sizeof(who), "%u/%d", client->uid, client->pid);
    printf("%6u %-14s %-8s", client->id, who, client->device);
    for (const struct column *column = columns; column < columns + COLUMN_COUNT; column++)
        printf(" %*s", column->width, amount(client, column->counter, column->bytes).text);
    putchar('\n');
}

static void print_table(const rp_proxy_entry *entries, int count)
{
    const rp_proxy_entry *daemon = entries;
    printf("daemon:  pid %d, up %s s, workers %s\n", daemon->pid,
           amount(daemon, "age_s", false).text, amount(daemon, "workers", false).text);
    printf("clients: %s now, %s served, %s refused, %s dropped\n",
           amount(daemon, "clients_now", false).text, amount(daemon, "clients_served", false).text,
           amount(daemon, "clients_refused", false).text,
           amount(daemon, "clients_dropped", false).text);
    printf("quotas:  %s of memory, %s objects, %s connections, %s descriptors for each\n",
           amount(daemon, "quota_memory", true).text, amount(daemon, "quota_objects", false).text,
           amount(daemon, "quota_connections", false).text,
           amount(daemon, "quota_descriptors", false).text);
    if (count == 1)
        return;
    printf("\n%6s %-14s %-8s", "CLIENT", "UID/PID", "DEVICE");
    for (const struct column *column = columns; column < columns + COLUMN_COUNT; column++)
        printf(" %*s", column->width, column->heading);
    putchar('\n');
    for (int i = 1; i < count; i++)
        print_client(&entries[i]);
}

static void write_entry(struct json *json, const rp_proxy_entry *entry)
{
    if (entry->id != 0) {
        json_uint(json, "id", entry->id);
        json_string(json, "device", entry->device);
    }
    json_int(json, "pid", entry->pid);
    if (entry->node >= 0) {
        json_int(json, "node", entry->node);
    } else {
        json_uint(json, "uid", entry->uid);
        json_uint(json, "gid", entry->gid);
    }
    for (uint32_t i = 0; i < entry->counter_count; i++)
        json_uint(json, entry->counters[i].name, entry->counters[i].value);
}

static void print_json(const rp_proxy_entry *entries, int count)
{
    struct json json = json_begin(stdout);
    write_entry(&json, entries);
    json_array(&json, "clients");
    for (int i = 1; i < count; i++) {
        json_object(&json, NULL);
        write_entry(&json, &entries[i]);
        json_close(&json);
    }
    json_close(&json);
    json_end(&json);
}

static int show(bool as_json)
{
    for (int room = FIRST_GUESS;;) {
        rp_proxy_entry *entries = calloc((size_t)room, sizeof(*entries));
        if (entries == NULL)
            return cli_fail("no memory for %d clients", room);
        const int count = rp_proxy_stat(entries, room);
        if (count > 0 && count <= room)
            (as_json ? print_json : print_table)(entries, count);
        free(entries);
        if (count <= room)
            return count > 0 ? CLI_DONE : cli_fail("%s", rp_last_error());
        room = count + FIRST_GUESS;
    }
}

int stat_main(int argc, char **argv)
{
    static const struct option known[] = {
        {"pid", required_argument, NULL, 'p'}, {"socket", required_argument, NULL, 's'},
        {"json", no_argument, NULL, 'j'},      {"prometheus", no_argument, NULL, 'm'},
        {"help", no_argument, NULL, 'h'},      {0}};
    uint64_t pid = 0;
    const char *socket = NULL;
    bool as_json = false;
    bool as_metrics = false;
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (option == 'h') {
            fputs(usage, stdout);
            return CLI_DONE;
        }
        if (option == 'j')
            as_json = true;
        else if (option == 'm')
            as_metrics = true;
        else if (option == 's')
            socket = optarg;
        else if (option != 'p')
            return cli_bad_option(option, argv);
        else if (!cli_number("--pid", optarg, 1, INT32_MAX, &pid))
            return CLI_USAGE;
    }
    if (optind < argc)
        return cli_usage("unexpected argument \"%s\"", argv[optind]);
    if (as_metrics && (as_json || pid == 0))
        return cli_usage("--prometheus needs --pid, and does not go with --json");
    if (pid != 0 && socket != NULL)
        return cli_usage("--pid and --socket do not go together");
    if (pid != 0)
        return stat_process((pid_t)pid, as_json      ? STAT_JSON
                                        : as_metrics ? STAT_PROMETHEUS
                                                     : STAT_TABLE);
    if (socket != NULL && rp_setting_set("proxy", socket) != RP_OK)
        return cli_usage("%s", rp_last_error());
    return show(as_json);
}
