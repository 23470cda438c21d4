/* rdmaproxyd: lends this host's RDMA devices to processes that have none. */
#include <getopt.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/cli.h"
#include "proxy/server/server.h"

/* malloc_trim() does not shrink the arenas of threads, nor does a moving threshold, so either would
 * keep memory long after its client left. */
#define MALLOC_ARENAS 1
#define MALLOC_MMAP_THRESHOLD (128 * 1024)

enum { GO_ON = -1 };

static const char usage[] =
    "Usage: rdmaproxyd [-c FILE] [--socket PATH] [--device NAME]...\n"
    "Lends this host's RDMA devices to other processes, which open them as proxy:NAME.\n"
    "\n"
    "  -c, --config FILE   read settings from FILE; an mpxyd.conf will do\n"
    "  -s, --socket PATH   listen here (default " RP__PROXY_DEFAULT_SOCKET ")\n"
    "  -d, --device NAME   serve this device; repeat it for more (default: all)\n"
    "  -h, --help          show this text\n"
    "  -V, --version       show the version\n"
    "\n"
    "It runs in the foreground. SIGTERM stops it; SIGHUP reloads the log settings and reopens the\n"
    "log. `rdmaproxy config` lists the settings, and `rdmaproxy stat` the clients.\n";

struct options {
    const char *config;
    const char *socket;
    char devices[RP_SETTING_VALUE_MAX];
};

static int add_device(struct options *options, const char *name)
{
    const size_t used = strlen(options->devices);
    if (name[0] == '\0' || strpbrk(name, ", \t") != NULL || strlen(name) >= RP_NAME_MAX ||
        strncmp(name, RP__PROXY_PREFIX, strlen(RP__PROXY_PREFIX)) == 0)
        return cli_usage("--device takes the name of one of this host's devices, such as mlx5_0");
    if (used + strlen(name) + 2 > sizeof(options->devices))
        return cli_usage("too many devices; leave --device out to serve them all");
    snprintf(options->devices + used, sizeof(options->devices) - used, "%s%s", used != 0 ? "," : "",
             name);
    return GO_ON;
}

static int parse_options(int argc, char **argv, struct options *options)
{
    static const struct option known[] = {
        {"config", required_argument, NULL, 'c'}, {"socket", required_argument, NULL, 's'},
        {"device", required_argument, NULL, 'd'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},      {0},
    };
    for (int option; (option = getopt_long(argc, argv, ":c:s:d:hV", known, NULL)) != -1;) {
        switch (option) {
        case 'c':
            options->config = optarg;
            break;
        case 's':
            options->socket = optarg;
            break;
        case 'd':
            if (add_device(options, optarg) != GO_ON)
                return CLI_USAGE;
            break;
        case 'h':
            fputs(usage, stdout);
            return cli_finish(CLI_DONE);
        case 'V':
            printf("rdmaproxyd %s (protocol %u)\n", rp_version(), RP__PROXY_VERSION);
            return cli_finish(CLI_DONE);
        default:
            return cli_bad_option(option, argv);
        }
    }
    if (options->socket != NULL && options->socket[0] == '\0')
        return cli_usage("--socket takes a path");
    return optind < argc ? cli_usage("unexpected argument \"%s\"", argv[optind]) : GO_ON;
}

static void show_warning(const char *text, void *context)
{
    (void)context;
    fprintf(stderr, "rdmaproxyd: %s\n", text);
}

static rp_status configure(const struct options *options)
{
    rp_status status = rp_settings_load(options->config, show_warning, NULL);
    if (status == RP_OK && options->socket != NULL)
        status = rp_setting_set("proxy", options->socket);
    if (status == RP_OK && options->devices[0] != '\0')
        status = rp_setting_set("serve_devices", options->devices);
    return status == RP_OK ? rp_log_reopen() : status;
}

/* The server read its own settings at the start, so only the log follows a reload. */
static void reload(const struct options *options)
{
    if (rp_settings_load(options->config, show_warning, NULL) != RP_OK)
        RP_LOG(RP_LOG_ERROR, "keeping the old settings: %s", rp_last_error());
    if (rp_log_reopen() != RP_OK)
        RP_LOG(RP_LOG_ERROR, "keeping the old log: %s", rp_last_error());
    RP_LOG(RP_LOG_INFO, "reloaded the log settings");
}

/* An adapter may well arrive after the daemon has started, so a missing one is no failure. */
static void warn_of_missing_devices(void)
{
    rp_setting_info served = {.size = sizeof(served)};
    rp_setting_query("serve_devices", &served);
    char *rest = served.value;
    for (const char *name; (name = strtok_r(rest, ", \t", &rest)) != NULL;) {
        rp_device *device = NULL;
        if (strncmp(name, RP__PROXY_PREFIX, strlen(RP__PROXY_PREFIX)) == 0)
            fprintf(stderr, "rdmaproxyd: %s is not a device of this host\n", name);
        else if (rp_device_open(name, NULL, &device) != RP_OK)
            fprintf(stderr, "rdmaproxyd: cannot serve %s yet: %s\n", name, rp_last_error());
        rp_device_close(device);
    }
}

static void raise_soft_limits(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0)
        setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

/* The protocol of sd_notify(3), which is one datagram. */
static void notify_systemd(const char *state)
{
    const char *path = getenv("NOTIFY_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (path == NULL || (path[0] != '/' && path[0] != '@') ||
        strlen(path) >= sizeof(address.sun_path))
        return;
    memcpy(address.sun_path, path, strlen(path));
    if (path[0] == '@')
        address.sun_path[0] = '\0';
    const int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return;
    sendto(fd, state, strlen(state), MSG_NOSIGNAL, (const struct sockaddr *)&address,
           (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(path)));
    close(fd);
}

static int serve(const struct options *options)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, MALLOC_ARENAS);
    mallopt(M_MMAP_THRESHOLD, MALLOC_MMAP_THRESHOLD);
#endif
    raise_soft_limits();

    struct rp__server *server = NULL;
    if (configure(options) != RP_OK || rp__server_start(&server) != RP_OK)
        return cli_fail("%s", rp_last_error());
    warn_of_missing_devices();
    printf("rdmaproxyd: ready on %s\n", rp__server_describe(server));
    fflush(stdout);
    notify_systemd("READY=1");

    int received = 0;
    while (sigwait(&signals, &received) == 0 && received == SIGHUP)
        reload(options);
    notify_systemd("STOPPING=1");
    RP_LOG(RP_LOG_INFO, "stopping on signal %d", received);
    rp__server_stop(server);
    return CLI_DONE;
}

int main(int argc, char **argv)
{
    cli_set_name("rdmaproxyd");
    struct options options = {0};
    const int code = parse_options(argc, argv, &options);
    return code != GO_ON ? code : serve(&options);
}
