#include "support/side.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/buffer.h"

#define PEER_OPTION "--serve-as-peer"
#define PEER_CHANNEL STDIN_FILENO
#define SPAWNED_MAX 8

struct message {
    uintptr_t function; /* an offset, since the peer is the same program at another address */
    int result;
    char error[RP_TEXT_MAX];
    alignas(max_align_t) uint8_t args[SIDE_ARGS_MAX];
};
#define MESSAGE_SIZE(args_size) (offsetof(struct message, args) + (args_size))

struct kept {
    enum kept_kind kind;
    void *handle;
};

static struct side here;
static struct side usual_peer;
static struct side spawned[SPAWNED_MAX];
static struct kept *kept;
static size_t kept_count;
static size_t kept_room;

void keep(enum kept_kind kind, void *handle)
{
    if (kept_count == kept_room) {
        kept_room = 2 * kept_room + 64;
        struct kept *grown = realloc(kept, kept_room * sizeof *kept);
        expect(grown != NULL);
        kept = grown;
    }
    kept[kept_count++] = (struct kept){kind, handle};
}

static rp_status call_destroy(struct kept object)
{
    switch (object.kind) {
    case KEPT_LISTENER:
        return rp_listener_destroy(object.handle);
    case KEPT_QP:
        return rp_qp_destroy(object.handle);
    case KEPT_MW:
        return rp_mw_destroy(object.handle);
    case KEPT_AH:
        return rp_ah_destroy(object.handle);
    case KEPT_SRQ:
        return rp_srq_destroy(object.handle);
    case KEPT_CQ:
        return rp_cq_destroy(object.handle);
    case KEPT_CQ_GROUP:
        return rp_cq_group_destroy(object.handle);
    case KEPT_MR:
        return rp_mr_destroy(object.handle);
    case KEPT_PD:
        return rp_pd_destroy(object.handle);
    case KEPT_DEVICE:
        return rp_device_close(object.handle);
    case KEPT_EVENT_QUEUE:
        return rp_event_queue_destroy(object.handle);
    default:
        buffer_free_memory(object.handle);
        return RP_OK;
    }
}

/* However the case left the object, releasing it must not lose the caller's error message. */
static rp_status destroy(struct kept object)
{
    const char *const earlier = "an earlier failure";
    rp_fail(RP_ERR_INVALID, "%s", earlier);
    const rp_status status = call_destroy(object);
    expect(status != RP_OK || strcmp(rp_last_error(), earlier) == 0);
    return status;
}

static int release_one(void *args)
{
    void *const *handle = args;
    for (size_t i = kept_count; i-- > 0;) {
        if (kept[i].handle != *handle)
            continue;
        const rp_status status = destroy(kept[i]);
        if (status == RP_OK)
            kept[i] = kept[--kept_count];
        return status;
    }
    fail_at(HERE, "%p is not a kept object", *handle);
}

rp_status side_release(struct side *side, void *handle)
{
    return SIDE_CALL(side, release_one, &handle);
}

/* What follows an object that cannot be released may still be in use, so it is left alone. */
static int release_all(void *args)
{
    (void)args;
    rp_status status = RP_OK;
    for (enum kept_kind kind = 0; kind < KEPT_KIND_COUNT; kind++)
        for (size_t i = 0; i < kept_count && status == RP_OK; i++)
            if (kept[i].kind == kind)
                status = destroy(kept[i]);
    kept_count = 0;
    return status;
}

static int open_device(void *args)
{
    struct side *side = args;
    const rp_status status = rp_device_open(NULL, NULL, &here.device);
    if (status != RP_OK)
        return status;
    here.info.size = sizeof here.info;
    expect_ok(rp_device_query(here.device, &here.info));
    side->device = here.device;
    side->info = here.info;
    return RP_OK;
}

static int close_device(void *args)
{
    const rp_status status = release_all(args);
    rp_device *device = here.device;
    here.device = NULL;
    return status != RP_OK ? status : rp_device_close(device);
}

rp_status side_open(struct side *side)
{
    return SIDE_CALL(side, open_device, side);
}

/* When a process group is orphaned, as by a shell that leaves the tests in the background, the
 * kernel continues its stopped members. A group of its own keeps a child out of that. */
int spawn_stoppable(pid_t *pid, const char *const *words, const posix_spawn_file_actions_t *actions)
{
    posix_spawnattr_t attr;
    posix_spawnattr_init(&attr);
    posix_spawnattr_setflags(&attr, POSIX_SPAWN_SETPGROUP);
    const int error = posix_spawnp(pid, words[0], actions, &attr, (char *const *)words, environ);
    posix_spawnattr_destroy(&attr);
    return error;
}

bool peers_are_remote(void)
{
    return getenv(PEER_PREFIX) != NULL;
}

void need_local_peers(void)
{
    if (peers_are_remote())
        skip_because("it needs both processes on one host");
}

/* A new program rather than a fork, because the sanitizers cannot follow a fork with threads. */
static void start_peer(struct side *side, const char *unshare_options)
{
    char program[PATH_MAX] = "";
    expect(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    const char *plain[] = {program, PEER_OPTION, NULL};
    const char *script = "exec $" PEER_PREFIX " \"$0\" " PEER_OPTION;
    const char *prefixed[] = {"sh", "-c", script, program, NULL};
    const char *unshared[] = {
        "unshare", unshare_options, "--kill-child", "--mount-proc", program, PEER_OPTION, NULL};
    const char *const *argv = unshare_options != NULL ? unshared
                              : peers_are_remote()    ? prefixed
                                                      : plain;
    int channel[2];
    expect(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, channel[1], PEER_CHANNEL);
    *side = (struct side){.channel = channel[0]};
    const int error = spawn_stoppable(&side->pid, argv, &actions);
    posix_spawn_file_actions_destroy(&actions);
    close(channel[1]);
    if (error == 0)
        return;
    close(channel[0]);
    *side = (struct side){0};
    if (unshare_options != NULL)
        skip_because("cannot run unshare: %s", strerror(error));
    fail_at(HERE, "cannot start a peer: %s", strerror(error));
}

struct side *side_here(void)
{
    if (here.device == NULL)
        expect_ok(side_open(&here));
    return &here;
}

struct side *side_peer(void)
{
    if (usual_peer.pid == 0) {
        start_peer(&usual_peer, NULL);
        expect_ok(side_open(&usual_peer));
    }
    return &usual_peer;
}

static struct side *vacant_side(void)
{
    struct side *side = spawned;
    while (side->pid != 0)
        expect(++side < spawned + SPAWNED_MAX);
    return side;
}

struct side *side_spawn(void)
{
    struct side *side = vacant_side();
    start_peer(side, NULL);
    return side;
}

static int await_change(const struct side *side, int options)
{
    int status = 0;
    while (waitpid(side->pid, &status, options) < 0)
        expect(errno == EINTR);
    return status;
}

static int reap(struct side *side)
{
    close(side->channel);
    const int status = await_change(side, 0);
    *side = (struct side){0};
    return status;
}

struct side *side_spawn_unshared(const char *options)
{
    struct side *side = vacant_side();
    start_peer(side, options);
    struct message message = {.function = (uintptr_t)release_all - (uintptr_t)side_serve};
    if (send(side->channel, &message, MESSAGE_SIZE(0), MSG_NOSIGNAL) < 0 ||
        recv(side->channel, &message, sizeof message, 0) <= 0) {
        reap(side);
        skip_because("this host does not allow unshare %s", options);
    }
    return side;
}

void side_start(struct side *side, side_function *function, const void *args, size_t size)
{
    struct message message;
    expect(side->pid != 0 && size <= SIDE_ARGS_MAX);
    memset(&message, 0, MESSAGE_SIZE(0));
    message.function = (uintptr_t)function - (uintptr_t)side_serve;
    if (size != 0)
        memcpy(message.args, args, size);
    while (send(side->channel, &message, MESSAGE_SIZE(size), MSG_NOSIGNAL) < 0)
        if (errno != EINTR)
            fail_at(HERE, "the peer has died, with wait status %#x", (unsigned)reap(side));
}

int side_finish(struct side *side, void *args, size_t size)
{
    struct message message;
    struct pollfd answer = {.fd = side->channel, .events = POLLIN};
    int ready;
    while ((ready = poll(&answer, 1, 4 * PATIENCE_MS)) < 0)
        expect(errno == EINTR);
    if (ready == 0)
        fail_at(HERE, "the peer hangs in a call");
    if (recv(side->channel, &message, sizeof message, 0) != (ssize_t)MESSAGE_SIZE(size))
        fail_at(HERE, "the peer died in a call, with wait status %#x", (unsigned)reap(side));
    if (size != 0)
        memcpy(args, message.args, size);
    return message.result < 0 ? rp_fail(message.result, "%s", message.error) : message.result;
}

int side_call(struct side *side, side_function *function, void *args, size_t size)
{
    if (side == &here)
        return function(args);
    side_start(side, function, args, size);
    return side_finish(side, args, size);
}

void side_kill(struct side *side)
{
    expect(side->pid > 0 && kill(side->pid, SIGKILL) == 0);
    reap(side);
}

void side_stop(struct side *side)
{
    expect(side->pid > 0 && kill(side->pid, SIGSTOP) == 0);
    const int status = await_change(side, WUNTRACED);
    expect(WIFSTOPPED(status));
}

void side_continue(struct side *side)
{
    expect(side->pid > 0 && kill(side->pid, SIGCONT) == 0);
}

rp_status side_close(struct side *side)
{
    return side_call(side, close_device, NULL, 0);
}

void side_exit(struct side *side)
{
    expect_ok(side_close(side));
    expect_equal(reap(side), 0);
}

void sides_clear(void)
{
    if (usual_peer.pid != 0)
        side_start(&usual_peer, release_all, NULL, 0);
    expect_ok(release_all(NULL));
    if (usual_peer.pid != 0)
        expect_ok(side_finish(&usual_peer, NULL, 0));
    for (size_t i = 0; i < SPAWNED_MAX; i++)
        if (spawned[i].pid != 0)
            side_exit(&spawned[i]);
}

void sides_abandon(void)
{
    if (usual_peer.pid != 0)
        side_kill(&usual_peer);
    for (size_t i = 0; i < SPAWNED_MAX; i++)
        if (spawned[i].pid != 0)
            side_kill(&spawned[i]);
    close_device(NULL);
}

void sides_close(void)
{
    if (usual_peer.pid != 0)
        side_exit(&usual_peer);
    expect_ok(close_device(NULL));
}

bool side_is_peer(int argc, char **argv)
{
    return argc == 2 && strcmp(argv[1], PEER_OPTION) == 0;
}

int side_serve(void)
{
    struct message message;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (;;) {
        const ssize_t size = recv(PEER_CHANNEL, &message, sizeof message, 0);
        if (size < 0 && errno == EINTR)
            continue;
        if (size <= 0)
            return 0;
        side_function *function = (side_function *)((uintptr_t)side_serve + message.function);
        message.result = function(message.args);
        if (message.result < 0)
            snprintf(message.error, sizeof message.error, "%s", rp_last_error());
        while (send(PEER_CHANNEL, &message, (size_t)size, MSG_NOSIGNAL) < 0)
            if (errno != EINTR)
                return 1;
    }
}
