/* rdmaproxy watch: device and port events as they come, following devices that arrive and leave. */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <time.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "commands.h"
#include "common/cli.h"
#include "common/json.h"

#define DEVICES_MAX 512
#define RETRY_MS 1000

static const char help[] =
    "Usage: rdmaproxy watch [-d DEVICE] [-n COUNT] [--json]\n"
    "Prints device and port events as they come, until it is interrupted.\n\n"
    "  -d, --device DEVICE  watch only this device\n"
    "  -n, --count COUNT    stop after this many events\n"
    "      --json           print one JSON object an event\n";

/* A device that is present. It has no handle while it cannot be opened. */
struct watched {
    char name[RP_NAME_MAX];
    rp_device *device;
    bool complained;
    bool removed; /* and that was printed */
};

struct watch {
    const char *only;
    uint64_t events_left;
    bool as_json;
    rp_event_queue *queue;
    size_t count;
    struct watched devices[DEVICES_MAX];
};

static void print_event(const rp_event *event, bool as_json)
{
    struct timespec now;
    struct tm utc;
    char time[48];
    clock_gettime(CLOCK_REALTIME, &now);
    const size_t length = strftime(time, sizeof(time), "%FT%T", gmtime_r(&now.tv_sec, &utc));
    snprintf(time + length, sizeof(time) - length, ".%06ldZ", now.tv_nsec / 1000);
    if (!as_json) {
        printf("%s %s%s %s\n", time, rp_event_type_name(event->type),
               event->fatal ? " (fatal)" : "", event->text);
        fflush(stdout);
        return;
    }
    struct json json = json_begin(stdout);
    json_string(&json, "time", time);
    json_string(&json, "device", event->device_name);
    json_uint(&json, "port", event->port);
    json_string(&json, "event", rp_event_type_name(event->type));
    json_string(&json, "class", rp_event_class_name(event->event_class));
    json_bool(&json, "fatal", event->fatal);
    json_uint(&json, "code", event->code);
    json_string(&json, "text", event->text);
    json_end(&json);
}

static struct watched *find(struct watch *watch, const char *name)
{
    for (size_t i = 0; i < watch->count; i++) {
        if (strcmp(watch->devices[i].name, name) == 0)
            return &watch->devices[i];
    }
    return NULL;
}

static void add(struct watch *watch, const char *name)
{
    if (find(watch, name) != NULL || watch->count == DEVICES_MAX)
        return;
    struct watched *watched = &watch->devices[watch->count++];
    *watched = (struct watched){0};
    snprintf(watched->name, sizeof(watched->name), "%.*s", RP_NAME_MAX - 1, name);
}

/* A device that has just arrived or failed may not open at once. Returns how many did not. */
static size_t open_devices(struct watch *watch)
{
    const rp_device_attr attr = {.size = sizeof(attr), .events = watch->queue};
    size_t closed = 0;
    for (struct watched *each = watch->devices; each < watch->devices + watch->count; each++) {
        if (each->device != NULL || rp_device_open(each->name, &attr, &each->device) == RP_OK) {
            each->removed = false;
            continue;
        }
        if (!each->complained)
            cli_fail("%s", rp_last_error());
        each->complained = true;
        closed++;
    }
    return closed;
}

static void handle_event(struct watch *watch, const rp_event *event)
{
    if (watch->only != NULL && event->device_name[0] != '\0' &&
        strcmp(event->device_name, watch->only) != 0)
        return;
    struct watched *watched = find(watch, event->device_name);
    const bool by_name = event->device == NULL;
    if (event->type == RP_EVENT_DEVICE_ADDED)
        add(watch, event->device_name);
    if (watched != NULL &&
        (event->type == RP_EVENT_DEVICE_REMOVED || event->type == RP_EVENT_DEVICE_FATAL)) {
        rp_device_close(watched->device);
        watched->device = NULL;
        watched->complained = true;
    }
    /* An open device's removal comes twice, with its handle and then by name. */
    if (event->type == RP_EVENT_DEVICE_REMOVED) {
        const bool told = watched != NULL && watched->removed;
        if (watched != NULL && by_name)
            *watched = watch->devices[--watch->count];
        else if (watched != NULL)
            watched->removed = true;
        if (told)
            return;
    }
    print_event(event, watch->as_json);
    watch->events_left--;
}

static int follow(struct watch *watch, int signal_fd)
{
    struct pollfd fds[] = {{rp_event_queue_fd(watch->queue), POLLIN, 0}, {signal_fd, POLLIN, 0}};
    while (watch->events_left != 0 && fds[1].revents == 0 && !ferror(stdout)) {
        rp_event event;
        if (rp_event_wait(watch->queue, &event, 0) == RP_OK)
            handle_event(watch, &event);
        else if (poll(fds, 2, open_devices(watch) != 0 ? RETRY_MS : -1) < 0 && errno != EINTR)
            return cli_fail("cannot wait for events: %s", strerror(errno));
    }
    return CLI_DONE;
}

static int start(struct watch *watch)
{
    static rp_device_entry entries[DEVICES_MAX];
    if (rp_event_queue_create(NULL, &watch->queue) != RP_OK ||
        rp_event_queue_watch(watch->queue, NULL) != RP_OK)
        return cli_fail("%s", rp_last_error());
    const int count = watch->only == NULL ? rp_device_list(entries, DEVICES_MAX) : 0;
    if (count < 0)
        return cli_fail("%s", rp_last_error());
    for (int i = 0; i < count && i < DEVICES_MAX; i++)
        add(watch, entries[i].name);

    rp_setting_info named = {.size = sizeof(named)};
    if (watch->only != NULL)
        add(watch, watch->only);
    else if (rp_setting_query("device", &named) == RP_OK && named.value[0] != '\0')
        add(watch, named.value);
    if (open_devices(watch) != 0 && watch->only != NULL)
        return CLI_FAILED;

    if (isatty(STDERR_FILENO)) {
        fprintf(stderr, "Watching");
        for (size_t i = 0; i < watch->count; i++)
            fprintf(stderr, " %s", watch->devices[i].name);
        fprintf(stderr, ". Press Ctrl-C to stop.\n");
    }
    return CLI_DONE;
}

static int run(struct watch *watch)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    const int signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
    if (signal_fd < 0)
        return cli_fail("cannot wait for signals: %s", strerror(errno));
    int code = start(watch);
    if (code == CLI_DONE)
        code = follow(watch, signal_fd);
    for (size_t i = 0; i < watch->count; i++)
        rp_device_close(watch->devices[i].device);
    rp_event_queue_destroy(watch->queue);
    close(signal_fd);
    return code;
}

int watch_main(int argc, char **argv)
{
    static const struct option options[] = {
        {"device", required_argument, NULL, 'd'},
        {"count", required_argument, NULL, 'n'},
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    static struct watch watch;
    watch.events_left = UINT64_MAX;
    for (int option; (option = getopt_long(argc, argv, ":d:n:h", options, NULL)) != -1;) {
        switch (option) {
        case 'd':
            watch.only = optarg;
            break;
        case 'n':
            if (!cli_number("--count", optarg, 1, UINT32_MAX, &watch.events_left))
                return CLI_USAGE;
            break;
        case 'j':
            watch.as_json = true;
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
    return run(&watch);
}
