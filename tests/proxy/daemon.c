/* Starting, watching and stopping a daemon, and its clients. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proxy.h"

#define FOLDER_TEMPLATE "/tmp/rdmaproxy-test.XXXXXX"
#define SCIF_SETTINGS "scif_port 2068\n"
#define SCIF_ADDRESS "scif:0:2068"
#define CLIENTS_MAX 256

static pid_t pid;
static char folder[sizeof FOLDER_TEMPLATE];

struct path {
    char text[64];
};

static struct path in_folder(const char *name)
{
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

bool over_scif(void)
{
    const char *link = getenv("RP_TEST_PROXY_LINK");
    return link != NULL && strcmp(link, "scif") == 0;
}

pid_t daemon_pid(void)
{
    return pid;
}

const char *daemon_socket(void)
{
    static struct path path;
    path = in_folder("socket");
    return path.text;
}

const char *daemon_address(void)
{
    return over_scif() ? SCIF_ADDRESS : daemon_socket();
}

void daemon_start(const char *settings)
{
    daemon_start_under("--core=0", settings);
}

void daemon_start_under(const char *limit, const char *settings)
{
    daemon_kill();
    memcpy(folder, FOLDER_TEMPLATE, sizeof folder);
    expect(mkdtemp(folder) != NULL && chmod(folder, 0755) == 0);
    struct path config = in_folder("conf");
    FILE *file = fopen(config.text, "we");
    expect(file != NULL);
    fprintf(file, "proxy %s\nserve_devices shm\n%s%s", daemon_socket(),
            over_scif() ? SCIF_SETTINGS : "", settings);
    if (strstr(settings, "allow_nodes") == NULL)
        fputs("allow_nodes 0\n", file);
    expect(fclose(file) == 0);

    int output[2];
    expect(pipe2(output, O_CLOEXEC) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    const char *words[] = {"prlimit",      limit, "setpriv",   "--pdeathsig=KILL",
                           DAEMON_PROGRAM, "-c",  config.text, NULL};
    expect_equal(spawn_stoppable(&pid, words, &actions), 0);
    posix_spawn_file_actions_destroy(&actions);
    close(output[1]);
    char line[256] = "";
    const bool spoke =
        is_readable(output[0], PATIENCE_MS) && read(output[0], line, sizeof line - 1) > 0;
    close(output[0]);
    expect(spoke && strstr(line, "ready") != NULL);
    expect_ok(rp_setting_set("proxy", daemon_address()));
}

static int end_with(int signal)
{
    int status = 0;
    /* In this order: a SIGCONT that finds LeakSanitizer stopping the threads hangs the exit. */
    kill(pid, SIGCONT);
    kill(pid, signal);
    waitpid(pid, &status, 0);
    pid = 0;
    const char *const leftovers[] = {"conf", "socket", "socket.lock"};
    for (size_t i = 0; i < (signal == SIGKILL ? COUNT_OF(leftovers) : 1); i++)
        unlink(in_folder(leftovers[i]).text);
    return rmdir(folder) == 0 ? status : -1;
}

void daemon_stop(void)
{
    if (pid != 0)
        expect_equal(end_with(SIGTERM), 0);
}

void daemon_kill(void)
{
    if (pid != 0)
        end_with(SIGKILL);
}

void daemon_signal(int signal)
{
    expect(kill(pid, signal) == 0);
    if (signal == SIGSTOP)
        expect(waitpid(pid, NULL, WUNTRACED) == pid);
}

uint64_t daemon_counter(const char *name)
{
    static rp_proxy_entry entries[CLIENTS_MAX];
    const int count = expect_ok(rp_proxy_stat(entries, CLIENTS_MAX));
    expect(count <= CLIENTS_MAX);
    uint64_t sum = 0;
    for (const rp_proxy_entry *entry = entries; entry < entries + count; entry++) {
        for (uint32_t i = 0; i < entry->counter_count; i++)
            sum += strcmp(entry->counters[i].name, name) == 0 ? entry->counters[i].value : 0;
    }
    return sum;
}

void await_counter(const char *name, uint64_t value)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    while (daemon_counter(name) != value && now_ms() < deadline)
        sleep_us(2000);
    expect_equal_at(HERE, name, daemon_counter(name), value);
}

/* Sums the number after `key`, or counts the lines that hold it. */
static uint64_t scan(const char *path, const char *key, bool count_lines)
{
    uint64_t total = 0;
    char line[512];
    FILE *file = fopen(path, "re");
    while (file != NULL && fgets(line, sizeof line, file) != NULL) {
        const char *found = strstr(line, key);
        if (found != NULL)
            total += count_lines ? 1 : strtoull(found + strlen(key), NULL, 10);
    }
    if (file != NULL)
        fclose(file);
    return total;
}

static uint64_t count_entries(const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    DIR *entries = opendir(path);
    expect(entries != NULL);
    uint64_t count = 0;
    for (const struct dirent *entry; (entry = readdir(entries)) != NULL;)
        count += entry->d_name[0] != '.';
    closedir(entries);
    return count;
}

struct footprint daemon_footprint(void)
{
    char path[64];
    struct footprint footprint = {.descriptors = count_entries("fd"),
                                  .threads = count_entries("task")};
    snprintf(path, sizeof path, "/proc/%d/maps", pid);
    footprint.shared_mappings = scan(path, "/memfd:", true);
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    footprint.resident_kib = scan(path, "RssAnon:", false) + scan(path, "RssShmem:", false);
    return footprint;
}

struct client_settings {
    char proxy[64];
    char stall_timeout[16];
};

static int become_client(void *args)
{
    const struct client_settings *settings = args;
    expect_ok(rp_setting_set("proxy", settings->proxy));
    expect_ok(rp_setting_set("stall_timeout", settings->stall_timeout));
    return rp_setting_set("device", "proxy:shm");
}

struct side *client_spawn_impatient(const char *stall_timeout)
{
    struct client_settings settings = {0};
    snprintf(settings.proxy, sizeof settings.proxy, "%s", daemon_address());
    snprintf(settings.stall_timeout, sizeof settings.stall_timeout, "%s", stall_timeout);
    struct side *side = side_spawn();
    expect_ok(SIDE_CALL(side, become_client, &settings));
    expect_ok(side_open(side));
    return side;
}

struct side *client_spawn(void)
{
    return client_spawn_impatient("60s");
}

static struct pair join(struct side *requester, struct side *responder, rp_opcode opcode,
                        const enum memory_kind kinds[2], size_t size, rp_qp_attr attr)
{
    attr.tuning.rnr_retries = RP_RETRY_FOREVER;
    attr.tuning.rnr_delay_us = 100;
    struct pair pair = {.opcode = opcode,
                        .requester = end_create(requester, NULL, attr),
                        .responder = end_create(responder, NULL, attr)};
    pair.local = buffer_create(requester, pair.requester.pd, kinds[0], size, RP_ACCESS_LOCAL_WRITE);
    pair.remote = buffer_create(responder, pair.responder.pd, kinds[1], size,
                                responder == side_here() ? ACCESS_ALL : RP_ACCESS_LOCAL_WRITE);
    ends_connect(&pair.requester, &pair.responder);
    return pair;
}

struct pair client_requests(struct side *client, rp_opcode opcode, enum memory_kind kind,
                            size_t size, rp_qp_attr attr)
{
    return join(client, side_here(), opcode, (enum memory_kind[]){kind, MEMORY_ALLOCATED}, size,
                attr);
}

struct pair client_responds(struct side *client, enum memory_kind kind, size_t size,
                            rp_qp_attr attr)
{
    return join(side_here(), client, RP_OP_SEND, (enum memory_kind[]){MEMORY_ALLOCATED, kind}, size,
                attr);
}
