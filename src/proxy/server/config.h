/* The daemon's settings, parsed and checked once at the start. */
#ifndef RP_PROXY_SERVER_CONFIG_H
#define RP_PROXY_SERVER_CONFIG_H

#include <sched.h>
#include <sys/types.h>

#include "link/link.h"
#include "proxy/protocol/protocol.h"

#define RP__ID_LIST_MAX 256
#define RP__NO_GROUP ((gid_t)-1)

struct rp__id_list {
    uint32_t count;
    uint32_t ids[RP__ID_LIST_MAX];
};

struct rp__server_config {
    char socket_path[RP_SETTING_VALUE_MAX];
    char lock_path[RP_SETTING_VALUE_MAX];
    char devices[RP_SETTING_VALUE_MAX];
    mode_t socket_mode;
    gid_t socket_group;
    uint16_t scif_port;
    struct rp__id_list users;
    struct rp__id_list groups;
    struct rp__id_list nodes;
    struct rp__id_list pkey_indexes;

    uint32_t workers;
    uint64_t spin_ns;
    cpu_set_t cpus; /* workers are pinned to these in turn; empty for no pinning */
    uint32_t post_batch;
    uint32_t completion_batch;

    uint32_t max_clients;
    uint32_t max_clients_per_user;
    uint64_t quota[RP__PROXY_RESOURCE_COUNT];
    uint64_t descriptors; /* for all clients together */
    uint64_t client_timeout_ns;
    uint32_t max_message;
    bool log_counters;
    struct rp__proxy_staging staging;
};

rp_status rp__server_config_load(struct rp__server_config *config);

/* Fails with the error message that the peer is to be told. */
rp_status rp__server_config_admit(const struct rp__server_config *config,
                                  const struct rp__link_socket *peer, uint32_t own_node);
bool rp__id_listed(const struct rp__id_list *list, uint32_t id);
bool rp__server_config_serves(const struct rp__server_config *config, const char *device);

#endif
