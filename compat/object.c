#include "object.h"

#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/mutex.h"
#include "base/thread.h"
#include "base/wait.h"
#include "soft/check/report.h"

/* Inline verbs follow a handle's pointers before they reach the layer, so a destroyed object stays
 * in memory until this many more have been destroyed. */
#define DESTROYED_KEPT 4096
#define ACKNOWLEDGEMENT_WAIT_MS 10000
#define ACKNOWLEDGEMENT_POLL_NS RP__NS_PER_MS

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int callers_cancel_state;
static void *registry;
static struct rp__list destroyed = {&destroyed, &destroyed};
static size_t destroyed_count;

static void prepare_mutex(void)
{
    static struct rp__fork_hook hook = {.mutex = &mutex};
    rp__on_fork(&hook);
}

void layer_lock(void)
{
    prepare_mutex();
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &callers_cancel_state);
    rp__mutex_take(&mutex);
}

void layer_unlock(void)
{
    pthread_mutex_unlock(&mutex);
    pthread_setcancelstate(callers_cancel_state, NULL);
}

struct rp__loop *layer_loop_start(void)
{
    struct rp__loop *loop = NULL;
    prepare_mutex();
    return layer_result(rp__loop_start(&mutex, "rp-timewait", &loop)) == 0 ? loop : NULL;
}

static int compare_handles(const void *left, const void *right)
{
    const uintptr_t a = (uintptr_t)((const struct layer_object *)left)->handle;
    const uintptr_t b = (uintptr_t)((const struct layer_object *)right)->handle;
    return (a > b) - (a < b);
}

bool layer_register(struct layer_object *object, enum layer_kind kind, const void *handle,
                    struct rp__list *siblings)
{
    layer_lock();
    object->kind = kind;
    object->handle = handle;
    const bool added = tsearch(object, &registry, compare_handles) != NULL;
    if (added && siblings != NULL)
        rp__list_append(siblings, &object->node);
    layer_unlock();
    if (!added)
        errno = ENOMEM;
    return added;
}

void layer_retire(struct layer_object *object)
{
    const int error = errno;
    layer_lock();
    tdelete(object, &registry, compare_handles);
    object->kind = LAYER_DESTROYED;
    rp__list_remove(&object->node);
    rp__list_append(&destroyed, &object->node);
    if (destroyed_count == DESTROYED_KEPT) {
        struct layer_object *oldest = RP__CONTAINER(destroyed.next, struct layer_object, node);
        rp__list_remove(&oldest->node);
        free(oldest);
    } else {
        destroyed_count++;
    }
    layer_unlock();
    errno = error;
}

struct layer_object *layer_look_up(const void *handle, enum layer_kind kind)
{
    const struct layer_object key = {.handle = handle};
    layer_lock();
    struct layer_object *const *found = tfind(&key, &registry, compare_handles);
    struct layer_object *object = found != NULL && (*found)->kind == kind ? *found : NULL;
    layer_unlock();
    return object;
}

void layer_acknowledge(struct layer_object *object, uint32_t count)
{
    if (object == NULL)
        return;
    layer_lock();
    object->unacknowledged -= RP__MIN(count, object->unacknowledged);
    layer_unlock();
}

void layer_await_acknowledgements(struct layer_object *object, const char *call)
{
    const uint64_t deadline = rp__deadline(ACKNOWLEDGEMENT_WAIT_MS);
    for (;;) {
        layer_lock();
        const uint32_t count = object->unacknowledged;
        layer_unlock();
        if (count == 0)
            return;
        if (rp__now_ns() >= deadline) {
            RP_LOG(RP_LOG_ERROR,
                   "%s: %u events of %p were never acknowledged, so on an adapter this call would "
                   "wait for ever; acknowledge each event that the program takes",
                   call, count, object->handle);
            rp__report(RP__MISTAKE_BLOCKED_DESTROY, NULL, NULL,
                       "%s would wait for ever, since events were never acknowledged", call);
            return;
        }
        rp__pause(ACKNOWLEDGEMENT_POLL_NS);
    }
}

static void report_if_unacknowledged(const void *node, VISIT visit, int depth)
{
    (void)depth;
    static const char *const names[LAYER_CM_CHANNEL + 1] = {
        [LAYER_QP] = "QP", [LAYER_SRQ] = "SRQ", [LAYER_CQ] = "CQ", [LAYER_CM_ID] = "rdma_cm_id"};
    const struct layer_object *object = *(struct layer_object *const *)node;
    if ((visit == postorder || visit == leaf) && object->unacknowledged != 0)
        rp__report(
            RP__MISTAKE_UNACKED_EVENT, NULL, NULL,
            "the %s at %p has %u unacknowledged event%s at exit, so destroying it would wait "
            "for ever",
            names[object->kind] != NULL ? names[object->kind] : "object", object->handle,
            object->unacknowledged, object->unacknowledged == 1 ? "" : "s");
}

void layer_report_unacknowledged(void)
{
    /* exit() may come from a signal handler that has interrupted the mutex's holder. */
    if (!rp__report_is_due(RP__MISTAKE_UNACKED_EVENT, NULL) || pthread_mutex_trylock(&mutex) != 0)
        return;
    twalk(registry, report_if_unacknowledged);
    pthread_mutex_unlock(&mutex);
}

/* A socket holds one byte while events wait. Unlike an eventfd, it can be waited on without
 * consuming that byte, and emptied without blocking, whatever flags the program has given it. */
bool layer_queue_open(struct layer_queue *queue)
{
    int fds[2];
    rp__list_init(&queue->events);
    queue->fd = queue->writer_fd = -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) != 0)
        return false;
    queue->fd = rp__fd_adopt(fds[0]);
    queue->writer_fd = rp__fd_adopt(fds[1]);
    if (queue->fd < 0 || queue->writer_fd < 0)
        layer_queue_close(queue);
    return queue->fd >= 0;
}

void layer_queue_close(struct layer_queue *queue)
{
    layer_lock();
    rp__fd_close(&queue->fd);
    rp__fd_close(&queue->writer_fd);
    layer_unlock();
}

void layer_queue_push(struct layer_queue *queue, struct layer_event *event)
{
    if (rp__list_empty(&queue->events))
        send(queue->writer_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    rp__list_append(&queue->events, &event->node);
}

void layer_queue_remove(struct layer_queue *queue, struct layer_event *event)
{
    char byte;
    rp__list_remove(&event->node);
    if (rp__list_empty(&queue->events))
        recv(queue->fd, &byte, 1, MSG_DONTWAIT);
}

struct layer_event *layer_queue_pop(struct layer_queue *queue)
{
    if (rp__list_empty(&queue->events))
        return NULL;
    struct layer_event *event = RP__CONTAINER(queue->events.next, struct layer_event, node);
    layer_queue_remove(queue, event);
    if (event->subject != NULL)
        event->subject->unacknowledged++;
    return event;
}

struct layer_event *layer_queue_take(struct layer_queue *queue)
{
    for (;;) {
        char byte;
        layer_lock();
        struct layer_event *event = layer_queue_pop(queue);
        const int fd = queue->fd;
        layer_unlock();
        if (event != NULL)
            return event;
        const ssize_t count = recv(fd, &byte, 1, MSG_PEEK);
        if (count == 0 || (count < 0 && errno == ECONNRESET))
            errno = EBADF;
        if (count <= 0)
            return NULL;
    }
}

void layer_queue_drop(struct layer_queue *queue, const struct layer_object *subject)
{
    layer_lock();
    RP__LIST_EACH (node, &queue->events) {
        struct layer_event *event = RP__CONTAINER(node, struct layer_event, node);
        if (subject == NULL || event->subject == subject) {
            layer_queue_remove(queue, event);
            free(event);
        }
    }
    layer_unlock();
}

int layer_failed(rp_status status)
{
    /* Verbs reports a full queue as ENOMEM, and programs expect it often. */
    if (status == RP_ERR_QUEUE_FULL)
        return errno = ENOMEM;
    const bool invalid = status == RP_ERR_LIMIT || status == RP_ERR_STATE ||
                         status == RP_ERR_ACCESS || status == RP_ERR_NOT_FOUND;
    return layer_refuse(invalid ? EINVAL : rp_status_to_errno(status), "%s", rp_last_error());
}

int layer_refuse(int error, const char *format, ...)
{
    if (RP_LOG_ENABLED(RP_LOG_WARN)) {
        char text[RP_TEXT_MAX];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(text, sizeof(text), format, arguments);
        va_end(arguments);
        rp_log_write(RP_LOG_WARN, "verbs", "%s", text);
    }
    return errno = error;
}
