/* The two sides of a test: this process, and a peer process that runs one function at a time for it
 * and otherwise makes no library calls. A handle is valid only on the side that made it. */
#ifndef RP_TESTS_SIDE_H
#define RP_TESTS_SIDE_H

#include <spawn.h>
#include <sys/types.h>

#include "support/check.h"

#define SIDE_ARGS_MAX (16 * KIB)

struct side {
    pid_t pid; /* 0 for this process */
    int channel;
    rp_device *device;
    rp_device_info info;
};

/* Works on a copy of `args`, which is copied back. A negative result brings its error message
 * along. */
typedef int side_function(void *args);

/* An environment variable with the words that go before a peer's command, to start it on another
 * host. They must leave no process in between, since tests signal the peer. */
#define PEER_PREFIX "RP_TEST_PEER_PREFIX"
bool peers_are_remote(void);
/* Skips the case if they are. */
void need_local_peers(void);

/* This process and its usual peer, each with the device open. They last from case to case. */
struct side *side_here(void);
struct side *side_peer(void);

/* A further peer, for this case only, that has not opened the device yet. */
struct side *side_spawn(void);
/* The same under unshare(1), with these options. Skips the case where that is not allowed. */
struct side *side_spawn_unshared(const char *options);
rp_status side_open(struct side *side);

int side_call(struct side *side, side_function *function, void *args, size_t size);
#define SIDE_CALL(side, function, args) side_call(side, function, args, sizeof *(args))

/* side_call() in two halves, for a peer that is to work while the test does. */
void side_start(struct side *side, side_function *function, const void *args, size_t size);
int side_finish(struct side *side, void *args, size_t size);

/* As posix_spawnp(3), for a child that a test may stop. The child must end with its parent. */
int spawn_stoppable(pid_t *pid, const char *const *words,
                    const posix_spawn_file_actions_t *actions);

/* Each returns once it has taken effect. */
void side_kill(struct side *side);
void side_stop(struct side *side);
void side_continue(struct side *side);
/* Releases the side's objects and closes its device. */
rp_status side_close(struct side *side);
/* side_close(), after which the peer must exit cleanly. */
void side_exit(struct side *side);

/* In the order of release. */
enum kept_kind {
    KEPT_LISTENER,
    KEPT_MW,
    KEPT_QP,
    KEPT_AH,
    KEPT_SRQ,
    KEPT_CQ,
    KEPT_CQ_GROUP,
    KEPT_MR,
    KEPT_PD,
    KEPT_DEVICE,
    KEPT_EVENT_QUEUE,
    KEPT_MEMORY, /* from buffer.c */
    KEPT_KIND_COUNT
};

/* Has an object of the calling process released, and the result checked, when the case ends. */
void keep(enum kept_kind kind, void *handle);
/* Releases a kept object now. */
rp_status side_release(struct side *side, void *handle);

/* For suite.c: after a case that passed, after one that failed, and at the end. */
void sides_clear(void);
void sides_abandon(void);
void sides_close(void);
bool side_is_peer(int argc, char **argv);
int side_serve(void);

#endif
