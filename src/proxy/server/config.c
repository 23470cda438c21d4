#include "proxy/server/config.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "config/settings.h"
#include "core/settings.h"

#define SEPARATORS ", \t"
#define NAME_BUFFER 16384
#define DEFAULT_MAX_MAP_COUNT 65530
#define MAPPINGS_PER_DESCRIPTOR 2

enum affinity { UNPINNED, CPU_EACH, ONE_CPU };

typedef bool id_parser(const char *word, uint32_t *id);

static bool parse_number(const char *word, int base, uint32_t most, uint32_t *number)
{
    char *end = NULL;
    const unsigned long long value = strtoull(word, &end, base);
    *number = (uint32_t)value;
    return *word >= '0' && *word <= '9' && *end == '\0' && value <= most;
}

static bool parse_user(const char *word, uint32_t *id)
{
    if (parse_number(word, 10, UINT32_MAX - 1, id))
        return true;
    char buffer[NAME_BUFFER];
    struct passwd entry;
    struct passwd *found = NULL;
    getpwnam_r(word, &entry, buffer, sizeof(buffer), &found);
    if (found != NULL)
        *id = found->pw_uid;
    return found != NULL;
}

static bool parse_group(const char *word, uint32_t *id)
{
    if (parse_number(word, 10, UINT32_MAX - 1, id))
        return true;
    char buffer[NAME_BUFFER];
    struct group entry;
    struct group *found = NULL;
    getgrnam_r(word, &entry, buffer, sizeof(buffer), &found);
    if (found != NULL)
        *id = found->gr_gid;
    return found != NULL;
}

static bool parse_16_bits(const char *word, uint32_t *id)
{
    return parse_number(word, 10, UINT16_MAX, id);
}

static rp_status load_ids(enum rp__setting setting, id_parser *parse, const char *expected,
                          struct rp__id_list *list)
{
    char text[RP_SETTING_VALUE_MAX];
    char *rest = text;
    rp__setting_text(setting, text, sizeof(text));
    for (const char *word; (word = strtok_r(rest, SEPARATORS, &rest)) != NULL; list->count++) {
        if (list->count == RP__ID_LIST_MAX)
            return rp_fail(RP_ERR_CONFIG, "%s takes at most %d entries", rp_setting_name(setting),
                           RP__ID_LIST_MAX);
        if (!parse(word, &list->ids[list->count]))
            return rp_fail(RP_ERR_CONFIG, "%s: \"%s\" is not %s", rp_setting_name(setting), word,
                           expected);
    }
    return RP_OK;
}

static rp_status load_socket(struct rp__server_config *config)
{
    rp__setting_text(RP__SETTING_PROXY, config->socket_path, sizeof(config->socket_path));
    if (config->socket_path[0] == '\0')
        snprintf(config->socket_path, sizeof(config->socket_path), RP__PROXY_DEFAULT_SOCKET);
    const size_t longest = sizeof(((struct sockaddr_un *)NULL)->sun_path) - 1;
    if (strlen(config->socket_path) > longest)
        return rp_fail(RP_ERR_CONFIG, "proxy: a socket's path has at most %zu bytes, not %zu",
                       longest, strlen(config->socket_path));

    char text[RP_SETTING_VALUE_MAX];
    uint32_t number = config->users.count + config->groups.count == 0 ? 0600 : 0666;
    rp__setting_text(RP__SETTING_SOCKET_MODE, text, sizeof(text));
    if (strcmp(text, "auto") != 0 && !parse_number(text, 8, 0777, &number))
        return rp_fail(RP_ERR_CONFIG, "socket_mode: \"%s\" is not auto or octal from 0 to 0777",
                       text);
    config->socket_mode = number;

    number = RP__NO_GROUP;
    rp__setting_text(RP__SETTING_SOCKET_GROUP, text, sizeof(text));
    if (text[0] != '\0' && !parse_group(text, &number))
        return rp_fail(RP_ERR_CONFIG, "socket_group: \"%s\" is not a known group", text);
    config->socket_group = number;
    return RP_OK;
}

static rp_status parse_cpus(char *text, const cpu_set_t *allowed, cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    for (char *word; (word = strtok_r(text, SEPARATORS, &text)) != NULL;) {
        char *dash = strchr(word, '-');
        if (dash != NULL)
            *dash = '\0';
        uint32_t first = 0;
        uint32_t last = 0;
        if (!parse_number(word, 10, CPU_SETSIZE - 1, &first) ||
            !parse_number(dash != NULL ? dash + 1 : word, 10, CPU_SETSIZE - 1, &last) ||
            last < first)
            return rp_fail(RP_ERR_CONFIG,
                           "worker_cpus is a list of CPUs and ranges, such as 2,4-7");
        for (uint32_t cpu = first; cpu <= last; cpu++) {
            if (!CPU_ISSET(cpu, allowed))
                return rp_fail(RP_ERR_CONFIG, "worker_cpus: this process may not run on CPU %u",
                               cpu);
            CPU_SET(cpu, cpus);
        }
    }
    return RP_OK;
}

static rp_status load_cpus(struct rp__server_config *config)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        memset(&allowed, 0xff, sizeof(allowed));
    char text[RP_SETTING_VALUE_MAX];
    rp__setting_text(RP__SETTING_WORKER_CPUS, text, sizeof(text));
    uint64_t affinity = rp__setting(RP__SETTING_WORKER_AFFINITY);
    if (affinity == RP_SETTING_AUTO)
        affinity = text[0] != '\0' ? CPU_EACH : UNPINNED;
    cpu_set_t wanted = allowed;
    const rp_status status = text[0] != '\0' ? parse_cpus(text, &allowed, &wanted) : RP_OK;
    if (status != RP_OK || affinity == UNPINNED)
        return status;

    const uint32_t first = (uint32_t)rp__setting(RP__SETTING_WORKER_FIRST_CPU);
    for (uint32_t cpu = first; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &wanted) && (affinity == CPU_EACH || CPU_COUNT(&config->cpus) == 0))
            CPU_SET(cpu, &config->cpus);
    }
    if (CPU_COUNT(&config->cpus) == 0)
        return rp_fail(RP_ERR_CONFIG, "no CPU from %u up is left to pin the workers to", first);
    return RP_OK;
}

static uint64_t max_map_count(void)
{
    char text[32] = "";
    FILE *file = fopen("/proc/sys/vm/max_map_count", "re");
    if (file != NULL) {
        if (fgets(text, sizeof(text), file) == NULL)
            text[0] = '\0';
        fclose(file);
    }
    const uint64_t count = strtoull(text, NULL, 10);
    return count != 0 ? count : DEFAULT_MAX_MAP_COUNT;
}

static void load_quotas(struct rp__server_config *config)
{
    uint64_t memory = rp__setting(RP__SETTING_CLIENT_MEMORY);
    if (memory == RP_SETTING_AUTO)
        memory = (uint64_t)sysconf(_SC_PHYS_PAGES) / 4 * (uint64_t)sysconf(_SC_PAGESIZE);
    /* An eighth is kept back for what devices open on their own, such as sockets to peers. */
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    const uint64_t limit = RP__MIN(files.rlim_cur, max_map_count() / MAPPINGS_PER_DESCRIPTOR);
    config->descriptors = limit - limit / 8;
    config->quota[RP__PROXY_BYTES] = memory;
    config->quota[RP__PROXY_OBJECTS] = rp__setting(RP__SETTING_CLIENT_OBJECTS);
    config->quota[RP__PROXY_CONNECTIONS] = rp__setting(RP__SETTING_CLIENT_CONNECTIONS);
    config->quota[RP__PROXY_DESCRIPTORS] = config->descriptors / 4;
    config->max_clients = (uint32_t)rp__setting(RP__SETTING_MAX_CLIENTS);
    config->max_clients_per_user = (uint32_t)rp__setting(RP__SETTING_MAX_CLIENTS_PER_USER);
    config->client_timeout_ns = rp__setting(RP__SETTING_CLIENT_TIMEOUT);
    config->max_message = (uint32_t)RP__MIN(rp__setting(RP__SETTING_MAX_MESSAGE), UINT32_MAX);
}

static struct rp__proxy_staging load_staging(void)
{
    const uint64_t pool = rp__setting(RP__SETTING_STAGING_POOL);
    return (struct rp__proxy_staging){
        .pool_size = pool,
        .segment_size = (uint32_t)RP__MIN(rp__setting(RP__SETTING_STAGING_SEGMENT), pool / 2),
        .segments_in_flight = (uint32_t)rp__setting(RP__SETTING_STAGING_SEGMENTS),
        .inline_threshold = (uint32_t)rp__setting(RP__SETTING_INLINE_THRESHOLD),
        .write_signal_rate = (uint32_t)rp__setting(RP__SETTING_WRITE_SIGNAL_RATE),
        .read_signal_rate = (uint32_t)rp__setting(RP__SETTING_READ_SIGNAL_RATE),
        .eager_completion = (uint32_t)rp__setting(RP__SETTING_EAGER_COMPLETION),
    };
}

rp_status rp__server_config_load(struct rp__server_config *config)
{
    rp_status status = rp__settings_load();
    if (status != RP_OK)
        return status;
    *config = (struct rp__server_config){
        .scif_port = (uint16_t)rp__setting(RP__SETTING_SCIF_PORT),
        .workers = (uint32_t)rp__setting(RP__SETTING_WORKERS),
        .spin_ns = rp__setting(RP__SETTING_WORKER_SPIN),
        .post_batch = (uint32_t)rp__setting(RP__SETTING_POST_BATCH),
        .completion_batch = (uint32_t)rp__setting(RP__SETTING_COMPLETION_BATCH),
        .log_counters = rp__setting(RP__SETTING_LOG_CLIENT_COUNTERS) != 0,
        .staging = load_staging(),
    };
    rp__setting_text(RP__SETTING_LOCK_FILE, config->lock_path, sizeof(config->lock_path));
    rp__setting_text(RP__SETTING_SERVE_DEVICES, config->devices, sizeof(config->devices));
    load_quotas(config);
    status = load_ids(RP__SETTING_ALLOW_USERS, parse_user, "a known user", &config->users);
    if (status == RP_OK)
        status = load_ids(RP__SETTING_ALLOW_GROUPS, parse_group, "a known group", &config->groups);
    if (status == RP_OK)
        status =
            load_ids(RP__SETTING_ALLOW_NODES, parse_16_bits, "a node's number", &config->nodes);
    if (status == RP_OK)
        status = load_ids(RP__SETTING_ALLOW_PKEY_INDEXES, parse_16_bits, "an index",
                          &config->pkey_indexes);
    if (status == RP_OK)
        status = load_socket(config);
    return status == RP_OK ? load_cpus(config) : status;
}

bool rp__id_listed(const struct rp__id_list *list, uint32_t id)
{
    for (uint32_t i = 0; i < list->count; i++) {
        if (list->ids[i] == id)
            return true;
    }
    return false;
}

/* The kernel's record of the peer's groups, because looking them up by name could block. */
static bool in_listed_group(const struct rp__id_list *list, const struct rp__link_socket *peer)
{
    if (list->count == 0 || rp__id_listed(list, peer->gid))
        return list->count != 0;
    socklen_t size = 0;
    if (getsockopt(peer->fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) == 0 || errno != ERANGE)
        return false;
    gid_t *groups = malloc(size);
    bool found = false;
    if (groups != NULL && getsockopt(peer->fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) == 0) {
        for (size_t i = 0; i < size / sizeof(*groups) && !found; i++)
            found = rp__id_listed(list, groups[i]);
    }
    free(groups);
    return found;
}

rp_status rp__server_config_admit(const struct rp__server_config *config,
                                  const struct rp__link_socket *peer, uint32_t own_node)
{
    if (!peer->has_credentials) {
        /* Any user of this host could come in through the loopback, around the allow-list. */
        if (config->nodes.count == 0 ? peer->node != own_node
                                     : rp__id_listed(&config->nodes, peer->node))
            return RP_OK;
        return rp_fail(RP_ERR_PERMISSION,
                       "SCIF node %u is not admitted; add it to the daemon's allow_nodes",
                       peer->node);
    }
    if (peer->uid == geteuid() || rp__id_listed(&config->users, peer->uid) ||
        in_listed_group(&config->groups, peer))
        return RP_OK;
    return rp_fail(RP_ERR_PERMISSION,
                   "uid %u with gid %u is not admitted; add it to the daemon's allow_users or "
                   "allow_groups",
                   peer->uid, peer->gid);
}

bool rp__server_config_serves(const struct rp__server_config *config, const char *device)
{
    if (device[0] == '\0' || strncmp(device, RP__PROXY_PREFIX, strlen(RP__PROXY_PREFIX)) == 0)
        return false;
    const char *word = config->devices + strspn(config->devices, SEPARATORS);
    if (*word == '\0')
        return true;
    while (*word != '\0') {
        const size_t length = strcspn(word, SEPARATORS);
        if (length == strlen(device) && memcmp(word, device, length) == 0)
            return true;
        word += length;
        word += strspn(word, SEPARATORS);
    }
    return false;
}
