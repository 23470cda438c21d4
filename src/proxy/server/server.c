/* Listening, admitting clients and keeping the list of them, all under the server's mutex. */
#include "proxy/server/server.h"

#include <errno.h>
#include <libgen.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "link/listener.h"
#include "proxy/protocol/control.h"
#include "proxy/server/hangup.h"
#include "proxy/server/lockfile.h"
#include "proxy/server/thread.h"
#include "proxy/server/worker.h"

#define STOP_TIMEOUT_NS (30 * RP__NS_PER_S)
#define LOCK_PATH_MAX (RP_SETTING_VALUE_MAX + 8)

enum { SOCKET_LOCK, NAMED_LOCK };

struct rp__server {
    struct rp__server_config config;
    pthread_mutex_t mutex;
    pthread_cond_t emptied;
    struct rp__loop *loop;
    struct rp__link_listener unix_listener;
    struct rp__link_listener scif_listener;
    uint32_t own_node;
    int locks[2];
    struct rp__server_worker *workers;
    uint32_t worker_count;
    struct rp__list sessions; /* by rising id */
    struct rp__list finished; /* their threads wait to be joined */
    struct rp__flag reap;
    struct rp__watch reaper;
    uint32_t session_count;
    uint64_t started_ns;
    uint64_t served;
    uint64_t refused;
    uint64_t dropped;
    char description[RP_SETTING_VALUE_MAX + 64];
};

static bool same_owner(const struct rp__link_socket *a, const struct rp__link_socket *b)
{
    return a->has_credentials == b->has_credentials &&
           (a->has_credentials ? a->uid == b->uid : a->node == b->node);
}

static rp_status check_room(const struct rp__server *server, const struct rp__link_socket *peer)
{
    if (server->session_count >= server->config.max_clients)
        return rp_fail(RP_ERR_NO_RESOURCES, "it serves %u clients already; raise max_clients",
                       server->session_count);
    uint32_t alike = 0;
    RP__LIST_EACH (node, &server->sessions)
        alike += same_owner(RP__CONTAINER(node, struct rp__session, node)->socket, peer);
    if (alike >= server->config.max_clients_per_user)
        return rp_fail(RP_ERR_NO_RESOURCES,
                       "it serves %u clients of this user already; raise max_clients_per_user",
                       alike);
    return RP_OK;
}

static void refuse(struct rp__server *server, struct rp__link_socket *peer, rp_status status)
{
    const struct rp__proxy_failure hangup = rp__failure_of(status);
    RP_LOG(RP_LOG_WARN, "refused a client: %s", hangup.text);
    server->refused++;
    struct rp__wire wire;
    rp__wire_init(&wire, peer, 0);
    rp__wire_send(&wire, RP__PROXY_HANGUP, &hangup, sizeof(hangup), -1);
    rp__wire_destroy(&wire);
    rp__socket_discard(peer);
}

static void admit(struct rp__server *server, struct rp__link_socket *peer)
{
    struct rp__session *session = NULL;
    rp_status status = rp__server_config_admit(&server->config, peer, server->own_node);
    if (status == RP_OK)
        status = check_room(server, peer);
    if (status == RP_OK)
        status = rp__session_start(server, &server->config, peer, &session);
    if (status != RP_OK) {
        refuse(server, peer, status);
        return;
    }
    rp__list_append(&server->sessions, &session->node);
    server->session_count++;
}

static rp_status on_unix_client(struct rp__link_listener *listener, struct rp__link_socket *peer)
{
    admit(RP__CONTAINER(listener, struct rp__server, unix_listener), peer);
    return RP_OK;
}

static rp_status on_scif_client(struct rp__link_listener *listener, struct rp__link_socket *peer)
{
    admit(RP__CONTAINER(listener, struct rp__server, scif_listener), peer);
    return RP_OK;
}

static rp_status check_can_refuse(struct rp__link_listener *listener)
{
    (void)listener;
    return rp__socket_can_discard()
               ? RP_OK
               : rp_fail(RP_ERR_NO_RESOURCES, "too many refused clients are still being closed");
}

static rp_status listen_on_unix(struct rp__server *server)
{
    const struct rp__server_config *config = &server->config;
    const char *path = config->socket_path;
    server->unix_listener.accepted = on_unix_client;
    server->unix_listener.check_room = check_can_refuse;
    RP__TRY(rp__link_listener_open(&server->unix_listener, server->loop, &rp__shm_link,
                                   &(struct rp__link_address){.path = path}));
    if (config->socket_group != RP__NO_GROUP && lchown(path, (uid_t)-1, config->socket_group) != 0)
        return rp__fail_errno(errno,
                              "cannot give \"%s\" to group %u, of which the daemon must be a "
                              "member (under systemd, by SupplementaryGroups=)",
                              path, config->socket_group);
    if (chmod(path, config->socket_mode) != 0)
        return rp__fail_errno(errno, "cannot set the permissions of \"%s\"", path);
    snprintf(server->description, sizeof(server->description), "%s", path);
    return RP_OK;
}

static rp_status listen_on_scif(struct rp__server *server)
{
    const uint16_t port = server->config.scif_port;
    if (port == 0)
        return RP_OK;
    if (rp__scif_link.probe(&server->own_node) != RP_OK) {
        RP_LOG(RP_LOG_ERROR, "not serving SCIF port %u: %s", port, rp_last_error());
        return RP_OK;
    }
    struct rp__link_address address = {.node = server->own_node, .port = port};
    server->scif_listener.accepted = on_scif_client;
    const rp_status status =
        rp__link_listener_open(&server->scif_listener, server->loop, &rp__scif_link, &address);
    const size_t used = strlen(server->description);
    snprintf(server->description + used, sizeof(server->description) - used,
             " and " RP__PROXY_SCIF_PREFIX "%u:%u", server->own_node, port);
    return status;
}

static void socket_lock_path(const struct rp__server *server, char path[LOCK_PATH_MAX])
{
    snprintf(path, LOCK_PATH_MAX, "%s.lock", server->config.socket_path);
}

static rp_status take_locks(struct rp__server *server)
{
    char path[LOCK_PATH_MAX];
    socket_lock_path(server, path);
    if (strcmp(server->config.socket_path, RP__PROXY_DEFAULT_SOCKET) == 0) {
        char folder[] = RP__PROXY_DEFAULT_SOCKET;
        mkdir(dirname(folder), 0755);
    }
    const rp_status status = rp__lock_file_take(path, &server->locks[SOCKET_LOCK]);
    if (status != RP_OK || server->config.lock_path[0] == '\0' ||
        strcmp(server->config.lock_path, path) == 0)
        return status;
    return rp__lock_file_take(server->config.lock_path, &server->locks[NAMED_LOCK]);
}

static void reap(struct rp__server *server)
{
    RP__LIST_EACH (node, &server->finished) {
        rp__list_remove(node);
        rp__session_free(RP__CONTAINER(node, struct rp__session, node));
    }
}

static void on_finished(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct rp__server *server = RP__CONTAINER(watch, struct rp__server, reaper);
    rp__flag_set(&server->reap, false);
    reap(server);
#ifdef __GLIBC__
    if (server->session_count == 0)
        malloc_trim(0);
#endif
}

void rp__server_enrol(struct rp__session *session, const char *device_name)
{
    struct rp__server *server = session->server;
    pthread_mutex_lock(&server->mutex);
    struct rp__server_worker *idlest = server->workers;
    for (uint32_t i = 1; i < server->worker_count; i++) {
        if (server->workers[i].sessions < idlest->sessions)
            idlest = &server->workers[i];
    }
    idlest->sessions++;
    session->worker = idlest;
    snprintf(session->device_name, sizeof(session->device_name), "%s", device_name);
    server->served++;
    pthread_mutex_unlock(&server->mutex);
}

void rp__server_retire(struct rp__session *session)
{
    struct rp__server *server = session->server;
    pthread_mutex_lock(&server->mutex);
    if (session->worker != NULL)
        session->worker->sessions--;
    server->dropped += session->at_fault;
    server->session_count--;
    rp__list_remove(&session->node);
    rp__list_append(&server->finished, &session->node);
    rp__flag_set(&server->reap, true);
    pthread_cond_broadcast(&server->emptied);
    pthread_mutex_unlock(&server->mutex);
}

static void load_all(uint64_t *values, const _Atomic uint64_t *counters, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] = atomic_load_explicit(&counters[i], memory_order_relaxed);
}

static void describe_client(const struct rp__session *client, struct rp__proxy_client_record *out)
{
    out->id = client->id;
    out->has_credentials = client->socket->has_credentials;
    out->uid = client->socket->uid;
    out->gid = client->socket->gid;
    out->pid = client->socket->pid;
    out->node = client->socket->node;
    out->worker = client->worker->index;
    out->age_s = (uint32_t)((rp__now_ns() - client->started_ns) / RP__NS_PER_S);
    memcpy(out->device, client->device_name, sizeof(out->device));
    load_all(out->objects, client->object_count, RP__PROXY_KIND_COUNT);
    load_all(out->used, client->used, RP__PROXY_RESOURCE_COUNT);
    load_all(out->counters, client->counters, RP__PROXY_COUNTER_COUNT);
}

rp_status rp__serve_stat(struct rp__session *session, struct served_object *object,
                         const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)object;
    struct rp__server *server = session->server;
    const struct rp__link_socket *asker = session->socket;
    const bool sees_all = asker->has_credentials && (asker->uid == 0 || asker->uid == geteuid());
    struct rp__proxy_daemon_record *daemon = &reply->stat.daemon;
    daemon->pid = getpid();
    daemon->uptime_s = (uint32_t)((rp__now_ns() - server->started_ns) / RP__NS_PER_S);
    daemon->workers = server->config.workers;
    memcpy(daemon->quota, server->config.quota, sizeof(daemon->quota));

    pthread_mutex_lock(&server->mutex);
    daemon->served = server->served;
    daemon->refused = server->refused;
    daemon->dropped = server->dropped;
    RP__LIST_EACH (node, &server->sessions) {
        const struct rp__session *client = RP__CONTAINER(node, struct rp__session, node);
        if (client->worker == NULL)
            continue;
        daemon->clients++;
        if (reply->stat.client.id == 0 && client->id > call->number &&
            (sees_all || same_owner(client->socket, asker)))
            describe_client(client, &reply->stat.client);
    }
    pthread_mutex_unlock(&server->mutex);
    return RP_OK;
}

static rp_status start_workers(struct rp__server *server)
{
    server->workers = calloc(server->config.workers, sizeof(*server->workers));
    if (server->workers == NULL)
        return rp__fail_errno(ENOMEM, "cannot start the workers");
    for (; server->worker_count < server->config.workers; server->worker_count++)
        RP__TRY(rp__server_worker_start(&server->workers[server->worker_count],
                                        server->worker_count, &server->config.cpus));
    return RP_OK;
}

static rp_status bring_up(struct rp__server *server)
{
    RP__TRY(rp__flag_open(&server->reap));
    RP__TRY(rp__server_config_load(&server->config));
    const struct rp__server_config *config = &server->config;
    if (strncmp(config->socket_path, RP__PROXY_SCIF_PREFIX, strlen(RP__PROXY_SCIF_PREFIX)) == 0)
        return rp_fail(RP_ERR_CONFIG,
                       "the daemon's socket is a path, not \"%s\"; set scif_port to serve SCIF too",
                       config->socket_path);
    RP__TRY(take_locks(server));
    RP__TRY(start_workers(server));
    RP__TRY(rp__loop_start(&server->mutex, "rp-accept", &server->loop));
    pthread_mutex_lock(&server->mutex);
    server->reaper = (struct rp__watch){server->reap.fd, on_finished};
    rp_status status = rp__loop_watch(server->loop, &server->reaper, EPOLLIN);
    if (status == RP_OK)
        status = listen_on_unix(server);
    if (status == RP_OK)
        status = listen_on_scif(server);
    pthread_mutex_unlock(&server->mutex);
    return status;
}

rp_status rp__server_start(struct rp__server **started)
{
    struct rp__server *server = calloc(1, sizeof(*server));
    if (server == NULL)
        return rp__fail_errno(ENOMEM, "cannot start the server");
    rp__control_forbid();
    pthread_mutex_init(&server->mutex, NULL);
    rp__cond_init(&server->emptied);
    rp__list_init(&server->sessions);
    rp__list_init(&server->finished);
    server->locks[SOCKET_LOCK] = -1;
    server->locks[NAMED_LOCK] = -1;
    server->started_ns = rp__now_ns();
    const rp_status status = bring_up(server);
    if (status != RP_OK) {
        const struct rp__proxy_failure failure = rp__failure_of(status);
        rp__server_stop(server);
        return rp_fail(status, "%s", failure.text);
    }
    *started = server;
    return RP_OK;
}

const char *rp__server_describe(const struct rp__server *server)
{
    return server->description;
}

void rp__server_stop(struct rp__server *server)
{
    pthread_mutex_lock(&server->mutex);
    rp__link_listener_close(&server->unix_listener);
    rp__link_listener_close(&server->scif_listener);
    RP__LIST_EACH (node, &server->sessions) {
        struct rp__session *session = RP__CONTAINER(node, struct rp__session, node);
        session->stopping = true;
        rp__session_wake(session);
    }
    const uint64_t deadline = rp__now_ns() + STOP_TIMEOUT_NS;
    while (server->session_count != 0 && rp__cond_wait(&server->emptied, &server->mutex, deadline))
        continue;
    reap(server);
    const uint32_t stuck = server->session_count;
    pthread_mutex_unlock(&server->mutex);

    char path[LOCK_PATH_MAX];
    socket_lock_path(server, path);
    rp__lock_file_release(server->config.lock_path, server->locks[NAMED_LOCK]);
    rp__lock_file_release(path, server->locks[SOCKET_LOCK]);
    if (stuck != 0) {
        RP_LOG(RP_LOG_ERROR, "leaving %u stuck clients to the end of the process", stuck);
        return;
    }
    if (server->loop != NULL)
        rp__loop_stop(server->loop);
    for (uint32_t i = 0; i < server->worker_count; i++)
        rp__server_worker_stop(&server->workers[i]);
    rp__flag_close(&server->reap);
    pthread_cond_destroy(&server->emptied);
    pthread_mutex_destroy(&server->mutex);
    free(server->workers);
    free(server);
}
