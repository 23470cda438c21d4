/* What every object of the layer has in common: a registry that tells a live handle from a stale or
 * invented one, a count of unacknowledged events, and the queues that events wait in.
 *
 * One mutex guards all of that, and the state of connection identifiers. It is never held across a
 * call of the library that can wait, and the data path does not take it. */
#ifndef RP_COMPAT_OBJECT_H
#define RP_COMPAT_OBJECT_H

#include <errno.h>

#include <infiniband/verbs.h>
#include <rdmaproxy/rdmaproxy.h>

#include "base/loop.h"
#include "base/util.h"

/* A context's leftover objects are destroyed in this order, so users precede what they use. */
enum layer_kind {
    LAYER_DESTROYED,
    LAYER_QP,
    LAYER_AH,
    LAYER_SRQ,
    LAYER_MW,
    LAYER_MR,
    LAYER_CQ,
    LAYER_CHANNEL,
    LAYER_PD,
    LAYER_CONTEXT,
    LAYER_CM_EVENT,
    LAYER_CM_ID,
    LAYER_CM_CHANNEL
};

/* The first member of each object. */
struct layer_object {
    enum layer_kind kind;
    const void *handle;   /* the member that the program holds */
    struct rp__list node; /* among its context's objects, and later among the destroyed */
    uint32_t unacknowledged;
};

void layer_lock(void);
void layer_unlock(void);
/* Starts a loop whose callbacks run under the mutex. Null sets errno. */
struct rp__loop *layer_loop_start(void);

/* Makes the handle valid. `siblings` may be null. Sets errno if it returns false. */
bool layer_register(struct layer_object *object, enum layer_kind kind, const void *handle,
                    struct rp__list *siblings);
/* Makes the handle invalid, and takes over the object's memory. */
void layer_retire(struct layer_object *object);
/* The object behind a handle. Null unless it is live and of that kind. */
struct layer_object *layer_look_up(const void *handle, enum layer_kind kind);

void layer_acknowledge(struct layer_object *object, uint32_t count);
/* Verbs makes a destroy wait until the object's events are acknowledged. This gives up after some
 * seconds, with a message. */
void layer_await_acknowledgements(struct layer_object *object, const char *call);
/* For the checking mode, when the process exits. */
void layer_report_unacknowledged(void);

/* Events that wait for the program. The descriptor is readable while there is one. */
struct layer_queue {
    int fd;
    int writer_fd;
    struct rp__list events;
};

struct layer_event {
    struct rp__list node;
    struct layer_object *subject; /* whose destroy waits for the acknowledgement; may be null */
};

bool layer_queue_open(struct layer_queue *queue);
/* Queued events stay with their owners. */
void layer_queue_close(struct layer_queue *queue);
/* These three need the mutex. Popping counts the event as unacknowledged, and may give null. */
void layer_queue_push(struct layer_queue *queue, struct layer_event *event);
void layer_queue_remove(struct layer_queue *queue, struct layer_event *event);
struct layer_event *layer_queue_pop(struct layer_queue *queue);
/* Waits as read(2) on the descriptor would, so O_NONBLOCK, signals and cancellation all apply.
 * Null with errno set, which is EBADF if another thread has closed the queue. */
struct layer_event *layer_queue_take(struct layer_queue *queue);
/* Frees the queued events about one object, or all of them for null. Each must begin a block. */
void layer_queue_drop(struct layer_queue *queue, const struct layer_object *subject);

/* Each logs why a call failed, sets errno and returns that value. */
int layer_failed(rp_status status);
int layer_refuse(int error, const char *format, ...) RP__PRINTF(2, 3);

/* As layer_look_up(), but null comes with a log message and with errno set to EINVAL. */
static inline struct layer_object *layer_find(const void *handle, enum layer_kind kind)
{
    struct layer_object *object = handle != NULL ? layer_look_up(handle, kind) : NULL;
    if (object == NULL)
        layer_refuse(EINVAL, "%p is not a live object of the kind that the call takes", handle);
    return object;
}
#define LAYER_FIND(type, handle, kind) ((struct type *)layer_find(handle, kind))

/* For the calls that return an errno value, and for those that return -1. */
static inline int layer_result(rp_status status)
{
    return status == RP_OK ? 0 : layer_failed(status);
}

static inline int layer_minus_one(int error)
{
    if (error != 0)
        errno = error;
    return error != 0 ? -1 : 0;
}

#endif
