/* rdmaproxy info: devices, ports and limits, and why a backend has none. */
#include <arpa/inet.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include <rdmaproxy/rdmaproxy.h>

#include "commands.h"
#include "common/cli.h"
#include "common/json.h"

#define DEVICES_MAX 512
#define BACKENDS_MAX 16
#define WRAP_COLUMN 80
#define LIMIT_COUNT 15
#define WORD_ROW(name, value, text) {name, #name, text},

static const char help[] =
    "Usage: rdmaproxy info [-d DEVICE] [--json]\n"
    "Lists devices with their ports and limits, and says why a backend has no devices.\n\n"
    "  -d, --device DEVICE  show only this device\n"
    "      --json           print one JSON object\n";

struct word {
    int value;
    const char *name;
    const char *text;
};

static const struct word caps[] = {RP_CAP_LIST(WORD_ROW){0}};
static const struct word port_states[] = {RP_PORT_STATE_LIST(WORD_ROW){0}};
static const struct word link_layers[] = {RP_LINK_LAYER_LIST(WORD_ROW){0}};
static const struct word gid_types[] = {RP_GID_TYPE_LIST(WORD_ROW){0}};

static const char *text_of(const struct word *words, int value)
{
    while (words->name != NULL && words->value != value)
        words++;
    return words->name != NULL ? words->text : "unknown";
}

struct limits {
    struct {
        const char *name;
        uint64_t value;
    } each[LIMIT_COUNT];
};

static struct limits limits_of(const rp_device_info *info)
{
#define LIMIT(field)        \
    {                       \
#field, info->field \
    }
    return (struct limits){{LIMIT(max_mr_size), LIMIT(max_message_size), LIMIT(max_pds),
                            LIMIT(max_mrs), LIMIT(max_cqs), LIMIT(max_cq_depth), LIMIT(max_qps),
                            LIMIT(max_qp_depth), LIMIT(max_sge), LIMIT(max_srqs),
                            LIMIT(max_srq_depth), LIMIT(max_ahs), LIMIT(max_reads_in_flight),
                            LIMIT(max_read_sge), LIMIT(cq_vectors)}};
}

/* The show_ functions print text when `json` is null. */

static void show_gids(struct json *json, rp_device *device, uint32_t port, uint32_t count)
{
    for (uint32_t index = 0; index < count; index++) {
        rp_gid gid;
        rp_gid_type type;
        char text[INET6_ADDRSTRLEN] = "";
        if (rp_port_gid(device, port, index, &gid, &type) != RP_OK)
            continue; /* the table has holes */
        inet_ntop(AF_INET6, gid.bytes, text, sizeof(text));
        if (json == NULL) {
            printf("    GID %" PRIu32 ": %s (%s)\n", index, text, text_of(gid_types, (int)type));
            continue;
        }
        json_object(json, NULL);
        json_uint(json, "index", index);
        json_string(json, "gid", text);
        json_string(json, "type", rp_gid_type_name(type));
        json_close(json);
    }
}

static void print_port(rp_device *device, uint32_t port)
{
    rp_port_info info = {.size = sizeof(info)};
    if (rp_port_query(device, port, &info) != RP_OK) {
        printf("  port %" PRIu32 ": %s\n", port, rp_last_error());
        return;
    }
    printf("  port %" PRIu32 ": %s, %s, MTU %" PRIu32, port, text_of(port_states, (int)info.state),
           text_of(link_layers, (int)info.link_layer), info.mtu);
    if (info.speed_mbps != 0)
        printf(", %g Gb/s", info.speed_mbps / 1000.0);
    if (info.lid != 0)
        printf(", LID %" PRIu32, info.lid);
    putchar('\n');
    show_gids(NULL, device, port, info.gid_count);
}

static void write_port(struct json *json, rp_device *device, uint32_t port)
{
    rp_port_info info = {.size = sizeof(info)};
    json_object(json, NULL);
    json_uint(json, "port", port);
    if (rp_port_query(device, port, &info) != RP_OK) {
        json_string(json, "problem", rp_last_error());
    } else {
        json_string(json, "state", rp_port_state_name(info.state));
        json_string(json, "link_layer", rp_link_layer_name(info.link_layer));
        json_uint(json, "mtu", info.mtu);
        json_uint(json, "speed_mbps", info.speed_mbps);
        json_uint(json, "lid", info.lid);
        json_array(json, "gids");
        show_gids(json, device, port, info.gid_count);
        json_close(json);
    }
    json_close(json);
}

static void print_device(rp_device *device, const rp_device_info *info)
{
    printf("  backend %s, GUID %016" PRIx64 "%s%s\n", info->backend, info->guid,
           info->firmware[0] != '\0' ? ", firmware " : "", info->firmware);
    for (uint32_t port = 1; port <= info->port_count; port++)
        print_port(device, port);
    const int indent = printf("  capabilities:");
    int column = indent;
    for (const struct word *cap = caps; cap->name != NULL; cap++) {
        if ((info->caps & (uint64_t)cap->value) == 0)
            continue;
        if (column > WRAP_COLUMN)
            column = printf("\n%*s", indent, "") - 1;
        column += printf(" %s", cap->name + strlen("RP_CAP_"));
    }
    printf("\n  limits:");
    const struct limits limits = limits_of(info);
    for (size_t i = 0; i < LIMIT_COUNT; i++)
        printf("%s%-20s %-*" PRIu64, i % 2 == 0 ? "\n    " : " ", limits.each[i].name,
               i % 2 == 0 && i + 1 < LIMIT_COUNT ? 20 : 0, limits.each[i].value);
    putchar('\n');
}

static void write_device(struct json *json, rp_device *device, const rp_device_info *info)
{
    char guid[17];
    snprintf(guid, sizeof(guid), "%016" PRIx64, info->guid);
    json_string(json, "backend", info->backend);
    json_string(json, "guid", guid);
    json_string(json, "firmware", info->firmware);
    json_uint(json, "vendor_id", info->vendor_id);
    json_array(json, "ports");
    for (uint32_t port = 1; port <= info->port_count; port++)
        write_port(json, device, port);
    json_close(json);
    json_array(json, "capabilities");
    for (const struct word *cap = caps; cap->name != NULL; cap++) {
        if ((info->caps & (uint64_t)cap->value) != 0)
            json_string(json, NULL, cap->name);
    }
    json_close(json);
    json_object(json, "limits");
    const struct limits limits = limits_of(info);
    for (size_t i = 0; i < LIMIT_COUNT; i++)
        json_uint(json, limits.each[i].name, limits.each[i].value);
    json_close(json);
}

/* A null device is one that did not open; the last error says why. */
static void show_device(struct json *json, const char *name, rp_device *device, bool is_default)
{
    rp_device_info info = {.size = sizeof(info)};
    const bool known = device != NULL && rp_device_query(device, &info) == RP_OK;
    if (json == NULL) {
        printf("%s%s\n", name, is_default ? " (default)" : "");
        if (known)
            print_device(device, &info);
        else
            printf("  %s\n", rp_last_error());
        putchar('\n');
        return;
    }
    json_object(json, NULL);
    json_string(json, "name", name);
    json_bool(json, "default", is_default);
    if (known)
        write_device(json, device, &info);
    else
        json_string(json, "problem", rp_last_error());
    json_close(json);
}

static void show_backends(struct json *json)
{
    rp_backend_entry backends[BACKENDS_MAX];
    const int count = rp_backend_list(backends, BACKENDS_MAX);
    for (int i = 0; i < count && i < BACKENDS_MAX; i++) {
        const rp_backend_entry *backend = &backends[i];
        if (json != NULL) {
            json_object(json, NULL);
            json_string(json, "name", backend->name);
            json_uint(json, "devices", backend->device_count);
            json_string(json, "problem", backend->problem[0] != '\0' ? backend->problem : NULL);
            json_close(json);
        } else if (backend->problem[0] != '\0') {
            printf("No %s devices: %s\n", backend->name, backend->problem);
        }
    }
}

/* The default device comes first and apart, as it need not be a listed one: shm1, say. */
static void show_other_devices(struct json *json, const rp_device_entry *entries, int count,
                               rp_device *chosen)
{
    for (int i = 0; i < count && i < DEVICES_MAX; i++) {
        rp_device *device = NULL;
        if (chosen != NULL && strcmp(entries[i].name, rp_device_name(chosen)) == 0)
            continue;
        rp_device_open(entries[i].name, NULL, &device);
        show_device(json, entries[i].name, device, false);
        rp_device_close(device);
    }
}

static int show(const char *only, bool as_json)
{
    static rp_device_entry entries[DEVICES_MAX];
    const int count = only == NULL ? rp_device_list(entries, DEVICES_MAX) : 0;
    rp_device *chosen = NULL;
    if (count < 0 || (only != NULL && rp_device_open(only, NULL, &chosen) != RP_OK))
        return cli_fail("%s", rp_last_error());
    char no_default[RP_TEXT_MAX] = "";
    if (only == NULL && rp_device_open(NULL, NULL, &chosen) != RP_OK)
        snprintf(no_default, sizeof(no_default), "%s", rp_last_error());

    struct json document = as_json ? json_begin(stdout) : (struct json){0};
    struct json *json = as_json ? &document : NULL;
    if (as_json) {
        json_string(json, "version", rp_version());
        json_array(json, "devices");
    }
    if (chosen != NULL)
        show_device(json, rp_device_name(chosen), chosen, only == NULL);
    show_other_devices(json, entries, count, chosen);
    rp_device_close(chosen);
    if (as_json) {
        json_close(json);
        json_array(json, "backends");
    }
    if (only == NULL)
        show_backends(json);
    if (as_json) {
        json_close(json);
        json_string(json, "default_problem", no_default[0] != '\0' ? no_default : NULL);
        json_end(json);
    } else if (no_default[0] != '\0') {
        printf("No default device: %s\n", no_default);
    }
    return CLI_DONE;
}

int info_main(int argc, char **argv)
{
    static const struct option options[] = {
        {"device", required_argument, NULL, 'd'},
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    const char *only = NULL;
    bool as_json = false;
    for (int option; (option = getopt_long(argc, argv, ":d:h", options, NULL)) != -1;) {
        switch (option) {
        case 'd':
            only = optarg;
            break;
        case 'j':
            as_json = true;
            break;
        case 'h':
            fputs(help, stdout);
            return CLI_DONE;
        default:
            return cli_bad_option(option, argv);
        }
    }
    if (optind < argc)
        return cli_usage("unexpected argument \"%s\"", argv[optind]);
    return show(only, as_json);
}
