/* Event queues: storing events, delivering each once, and dropping those of destroyed objects.
 * Owns every queue, watch and undelivered event of the process, under one mutex. */
#include "core/event.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "base/mutex.h"
#include "base/text.h"
#include "core/device.h"
#include "core/hotplug.h"
#include "core/names.h"

#define QUEUE_BASE_CAPACITY 4096
#define QUEUE_CAPACITY_PER_USER 4
#define CALLBACK_TIMEOUT_MS 2000

/* An event as it waits: an rp_event cut off after its text, since most texts are short. */
struct record {
    struct rp__list in_queue;
    struct rp__list in_source; /* unlinked for an arrival or a departure */
    rp_event_queue *queue;
    struct rp__event_source *source;
    size_t size;
    uint8_t event[];
};

struct watcher {
    struct rp__list in_queue;
    struct rp__list in_subject; /* the device's watchers, or `presence_watchers` */
    rp_event_queue *queue;
    const rp_device *device;
};

struct rp_event_queue {
    rp_event_callback callback;
    void *context;
    uint32_t fork_generation;
    pthread_t thread; /* runs the callback */
    struct rp__flag ready;
    struct rp__cond changed;
    struct rp__list records;
    size_t record_count;
    uint32_t dropped;       /* not yet reported */
    size_t ahead_of_report; /* records that were waiting when the first was dropped */
    size_t users;
    struct rp__list watches;
    bool paused;
    bool stopping;
    bool frees_itself; /* its own callback destroyed it */
    /* While the callback runs: linked in `delivering`, with what its event names. */
    struct rp__list in_delivering;
    const struct rp__event_source *current_source;
    const struct rp__event_source *current_device;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t callback_returned;
static struct rp__list delivering;
static struct rp__list presence_watchers = {&presence_watchers, &presence_watchers};

void rp__events_reset(void)
{
    rp__mutex_init(&mutex);
    rp__cond_init(&callback_returned);
    rp__list_init(&delivering);
    rp__list_init(&presence_watchers);
}

rp_status rp__events_check_queue(const rp_event_queue *queue)
{
    if (queue != NULL && queue->fork_generation != rp__fork_generation())
        return rp_fail(RP_ERR_STATE, "the event queue belongs to the parent process; create "
                                     "another after fork()");
    return RP_OK;
}

/* Meanings. */

static rp_event_class class_of(rp_event_type type)
{
    switch (type) {
    case RP_EVENT_CQ_ERR:
        return RP_CLASS_OVERFLOW;
    case RP_EVENT_DEVICE_FATAL:
    case RP_EVENT_PORT_ERR:
    case RP_EVENT_LID_CHANGE:
    case RP_EVENT_PKEY_CHANGE:
    case RP_EVENT_SM_CHANGE:
    case RP_EVENT_GID_CHANGE:
    case RP_EVENT_DEVICE_ADDED:
    case RP_EVENT_DEVICE_REMOVED:
        return RP_CLASS_DEVICE;
    case RP_EVENT_QP_FATAL:
    case RP_EVENT_QP_REQ_ERR:
    case RP_EVENT_QP_ACCESS_ERR:
    case RP_EVENT_SQ_DRAINED:
    case RP_EVENT_QP_LAST_WQE_REACHED:
    case RP_EVENT_SRQ_ERR:
    case RP_EVENT_SRQ_LIMIT_REACHED:
    case RP_EVENT_WQ_FATAL:
        return RP_CLASS_ENDPOINT;
    case RP_EVENT_COMM_EST:
        return RP_CLASS_ESTABLISHED;
    case RP_EVENT_CONNECTED:
    case RP_EVENT_CONNECT_FAILED:
    case RP_EVENT_DISCONNECTED:
        return RP_CLASS_CONNECTION;
    default:
        return RP_CLASS_NOTICE;
    }
}

static bool is_fatal(rp_event_type type)
{
    switch (type) {
    case RP_EVENT_CQ_ERR:
    case RP_EVENT_QP_FATAL:
    case RP_EVENT_QP_REQ_ERR:
    case RP_EVENT_QP_ACCESS_ERR:
    case RP_EVENT_DEVICE_FATAL:
    case RP_EVENT_SRQ_ERR:
    case RP_EVENT_WQ_FATAL:
    case RP_EVENT_DISCONNECTED:
    case RP_EVENT_DEVICE_REMOVED:
        return true;
    default:
        return false;
    }
}

static void classify(rp_event *event)
{
    event->event_class = class_of(event->type);
    /* A failed attempt is fatal only if the QP had already left INIT. */
    event->fatal = is_fatal(event->type) || (event->type == RP_EVENT_CONNECT_FAILED &&
                                             event->qp != NULL && event->qp->state != RP_QP_INIT);
}

/* Storing. */

static void update_flag(rp_event_queue *queue)
{
    rp__flag_set(&queue->ready,
                 queue->callback == NULL && (queue->record_count != 0 || queue->dropped != 0));
}

static void store(rp_event_queue *queue, struct rp__event_source *source, const rp_event *event)
{
    const size_t size = offsetof(rp_event, text) + strlen(event->text) + 1;
    const bool has_room =
        queue->record_count < QUEUE_BASE_CAPACITY + QUEUE_CAPACITY_PER_USER * queue->users;
    struct record *record = has_room ? malloc(sizeof(*record) + size) : NULL;
    if (record != NULL) {
        *record = (struct record){.queue = queue, .source = source, .size = size};
        memcpy(record->event, event, size);
        rp__list_append(&queue->records, &record->in_queue);
        if (source != NULL)
            rp__list_append(&source->pending, &record->in_source);
        queue->record_count++;
    } else if (queue->dropped == 0) {
        queue->dropped = 1;
        queue->ahead_of_report = queue->record_count;
    } else if (queue->dropped != UINT32_MAX) {
        queue->dropped++;
    }
    update_flag(queue);
    rp__cond_signal(&queue->changed);
}

static void discard(struct record *record)
{
    rp_event_queue *queue = record->queue;
    rp__list_remove(&record->in_queue);
    rp__list_remove(&record->in_source);
    queue->record_count--;
    if (queue->ahead_of_report != 0)
        queue->ahead_of_report--;
    update_flag(queue);
    free(record);
}

static void compose(rp_event *event, const char *device_name, const struct rp__event_note *note)
{
    event->type = note->type;
    event->status = note->status;
    event->code = note->code;
    event->port = note->port;
    classify(event);
    snprintf(event->device_name, sizeof(event->device_name), "%s", device_name);
    rp__copy_printable(event->text, sizeof(event->text), note->text);
    if (event->device != NULL)
        atomic_fetch_add_explicit(&event->device->counters.events, 1, memory_order_relaxed);
    RP_LOG(RP_LOG_EVENT, "%s: %s", rp_event_type_name(event->type), event->text);
}

void rp__events_post_object(struct rp__object *object, const struct rp__event_note *note)
{
    rp_event event = {
        .device = object->device,
        .qp = object->kind == RP__KIND_QP ? RP__HANDLE(object, rp_qp) : NULL,
        .cq = object->kind == RP__KIND_CQ ? RP__HANDLE(object, rp_cq) : NULL,
        .srq = object->kind == RP__KIND_SRQ ? RP__HANDLE(object, rp_srq) : NULL,
        .context = object->context,
    };
    compose(&event, object->device->info.name, note);
    rp__mutex_take(&mutex);
    store(object->events, &object->source, &event);
    pthread_mutex_unlock(&mutex);
}

void rp__events_post_device(rp_device *device, const struct rp__event_note *note)
{
    rp_event event = {.device = device, .context = device->context};
    compose(&event, device->info.name, note);
    rp__mutex_take(&mutex);
    store(device->events, &device->core.source, &event);
    RP__LIST_EACH (node, &device->core.watchers) {
        rp_event_queue *queue = RP__CONTAINER(node, struct watcher, in_subject)->queue;
        if (queue != device->events)
            store(queue, &device->core.source, &event);
    }
    pthread_mutex_unlock(&mutex);
}

void rp__raise_presence_event(rp_event_type type, const char *device_name)
{
    char text[RP_TEXT_MAX];
    snprintf(text, sizeof(text), "%s: %s", device_name, rp__event_type_text(type));
    rp_event event = {0};
    compose(&event, device_name, &(struct rp__event_note){.type = type, .text = text});
    rp__mutex_take(&mutex);
    RP__LIST_EACH (node, &presence_watchers)
        store(RP__CONTAINER(node, struct watcher, in_subject)->queue, NULL, &event);
    pthread_mutex_unlock(&mutex);
}

void rp__raise_explained_event(struct rp__object *object, rp_event_type type, const char *message)
{
    char text[RP_TEXT_MAX];
    struct rp__writer writer = rp__writer_on(text, sizeof(text));
    rp__write(&writer, "%s on %s: %s", rp__object_name(object).text, object->device->info.name,
              message);
    rp__events_post_object(object, &(struct rp__event_note){.type = type, .text = text});
}

void rp__raise_object_event(struct rp__object *object, rp_event_type type)
{
    rp__raise_explained_event(object, type, rp__event_type_text(type));
}

void rp__raise_device_event(rp_device *device, rp_event_type type, uint32_t port, uint32_t code)
{
    char where[sizeof(" port 4294967295")] = "";
    char number[sizeof(" (code 4294967295)")] = "";
    char text[RP_TEXT_MAX];
    if (port != 0)
        snprintf(where, sizeof(where), " port %u", port);
    if (type == RP_EVENT_UNKNOWN)
        snprintf(number, sizeof(number), " (code %u)", code);
    snprintf(text, sizeof(text), "%s%s: %s%s", device->info.name, where, rp__event_type_text(type),
             number);
    const struct rp__event_note note = {.type = type, .code = code, .port = port, .text = text};
    rp__events_post_device(device, &note);
}

/* Delivering. */

static void report_overflow(rp_event_queue *queue, rp_event *event)
{
    *event = (rp_event){.type = RP_EVENT_QUEUE_OVERFLOW, .code = queue->dropped};
    classify(event);
    snprintf(event->text, sizeof(event->text), "%u %s", event->code,
             rp__event_type_text(event->type));
    queue->dropped = 0;
    update_flag(queue);
}

/* Takes the oldest event whose source is not being destroyed. */
static bool take(rp_event_queue *queue, rp_event *event, const struct rp__event_source **source)
{
    *source = NULL;
    if (queue->dropped != 0 && queue->ahead_of_report == 0) {
        report_overflow(queue, event);
        return true;
    }
    RP__LIST_EACH (node, &queue->records) {
        struct record *record = RP__CONTAINER(node, struct record, in_queue);
        if (record->source != NULL && record->source->held)
            continue;
        memset(event, 0, sizeof(*event));
        memcpy(event, record->event, record->size);
        *source = record->source;
        discard(record);
        return true;
    }
    return false;
}

static void free_queue(rp_event_queue *queue)
{
    rp__flag_close(&queue->ready);
    rp__cond_close(&queue->changed);
    free(queue);
}

static void *run_callbacks(void *argument)
{
    rp_event_queue *queue = argument;
    rp__mutex_take(&mutex);
    while (!queue->stopping) {
        rp_event event;
        if (queue->paused || !take(queue, &event, &queue->current_source)) {
            pthread_cond_wait(&queue->changed.plain, &mutex);
            continue;
        }
        queue->current_device = event.device != NULL ? &event.device->core.source : NULL;
        rp__list_append(&delivering, &queue->in_delivering);
        pthread_mutex_unlock(&mutex);
        queue->callback(&event, queue->context);
        rp__mutex_take(&mutex);
        rp__list_remove(&queue->in_delivering);
        pthread_cond_broadcast(&callback_returned);
    }
    const bool frees_itself = queue->frees_itself;
    pthread_mutex_unlock(&mutex);
    if (frees_itself)
        free_queue(queue);
    return NULL;
}

static rp_status wait_for_event(rp_event_queue *queue, rp_event *event, int timeout_ms)
{
    RP__REQUIRE(queue);
    RP__REQUIRE(event);
    RP__TRY(rp__check_timeout(timeout_ms));
    RP__TRY(rp__events_check_queue(queue));
    if (queue->callback != NULL)
        return rp_fail(RP_ERR_STATE, "cannot wait on this queue: its events go to its callback");

    const uint64_t deadline = rp__deadline(timeout_ms);
    const struct rp__event_source *source = NULL;
    rp__mutex_take(&mutex);
    bool taken = take(queue, event, &source);
    rp_status slept = RP_OK;
    for (; !taken && slept == RP_OK; taken = take(queue, event, &source))
        slept = rp__sleep_on_cond(&queue->changed, &mutex, deadline, NULL, NULL);
    pthread_mutex_unlock(&mutex);
    if (taken)
        return RP_OK;
    return slept == RP_ERR_TIMEOUT ? rp__fail_waiting(timeout_ms, "no event is waiting") : slept;
}

rp_status rp_event_wait(rp_event_queue *queue, rp_event *event, int timeout_ms)
{
    return RP__CONTROL(wait_for_event(queue, event, timeout_ms));
}

/* Adding and removing sources. */

void rp__events_bind(rp_event_queue *queue)
{
    rp__mutex_take(&mutex);
    queue->users++;
    pthread_mutex_unlock(&mutex);
}

void rp__events_unbind(rp_event_queue *queue, struct rp__event_source *source)
{
    rp__mutex_take(&mutex);
    RP__LIST_EACH (node, &source->pending)
        discard(RP__CONTAINER(node, struct record, in_source));
    /* A running callback may have destroyed its own source. Forget that address, or a new object
     * allocated there would wait for the callback. */
    RP__LIST_EACH (node, &delivering) {
        rp_event_queue *busy = RP__CONTAINER(node, rp_event_queue, in_delivering);
        if (busy->current_source == source)
            busy->current_source = NULL;
        if (busy->current_device == source)
            busy->current_device = NULL;
    }
    queue->users--;
    pthread_mutex_unlock(&mutex);
}

static bool in_own_callback(const rp_event_queue *queue)
{
    return queue->callback != NULL && pthread_equal(queue->thread, pthread_self());
}

static bool other_callback_has(const struct rp__event_source *source)
{
    RP__LIST_EACH (node, &delivering) {
        const rp_event_queue *queue = RP__CONTAINER(node, rp_event_queue, in_delivering);
        if ((queue->current_source == source || queue->current_device == source) &&
            !in_own_callback(queue))
            return true;
    }
    return false;
}

static void resume(struct rp__event_source *source)
{
    source->held = false;
    RP__LIST_EACH (node, &source->pending)
        rp__cond_broadcast(&RP__CONTAINER(node, struct record, in_source)->queue->changed);
}

bool rp__events_hold(struct rp__event_source *source)
{
    rp__mutex_take(&mutex);
    source->held = true;
    bool in_use = other_callback_has(source);
    const uint64_t deadline = in_use ? rp__deadline(CALLBACK_TIMEOUT_MS) : 0;
    for (bool in_time = true; in_use && in_time; in_use = other_callback_has(source))
        in_time = rp__cond_wait(&callback_returned, &mutex, deadline);
    if (in_use)
        resume(source);
    pthread_mutex_unlock(&mutex);
    return !in_use;
}

bool rp__events_in_callback(const struct rp__event_source *source)
{
    rp__mutex_take(&mutex);
    const bool in_use = other_callback_has(source);
    pthread_mutex_unlock(&mutex);
    return in_use;
}

void rp__events_resume(struct rp__event_source *source)
{
    rp__mutex_take(&mutex);
    resume(source);
    pthread_mutex_unlock(&mutex);
}

rp_status rp__fail_callback_stuck(const char *name)
{
    return rp_fail(RP_ERR_BUSY,
                   "cannot release %s: its event callback has not returned in %d ms; let go of "
                   "any lock that the callback needs, and try again",
                   name, CALLBACK_TIMEOUT_MS);
}

/* Watching. */

static void end_watch(struct watcher *watcher)
{
    rp__list_remove(&watcher->in_queue);
    rp__list_remove(&watcher->in_subject);
    free(watcher);
}

void rp__events_drop_watchers(rp_device *device)
{
    rp__mutex_take(&mutex);
    RP__LIST_EACH (node, &device->core.watchers)
        end_watch(RP__CONTAINER(node, struct watcher, in_subject));
    pthread_mutex_unlock(&mutex);
}

static bool is_watching(const rp_event_queue *queue, const rp_device *device)
{
    RP__LIST_EACH (node, &queue->watches) {
        if (RP__CONTAINER(node, struct watcher, in_queue)->device == device)
            return true;
    }
    return false;
}

static rp_status watch(rp_event_queue *queue, rp_device *device)
{
    RP__REQUIRE(queue);
    RP__TRY(rp__events_check_queue(queue));
    if (device != NULL) {
        RP__TRY(rp__device_check_process(device));
        RP__TRY(rp__device_check_alive(device));
    }
    struct watcher *watcher = malloc(sizeof(*watcher));
    if (watcher == NULL)
        return rp__fail_errno(ENOMEM, "cannot allocate a watch");
    const rp_status status = device == NULL ? rp__hotplug_retain() : RP_OK;
    if (status != RP_OK) {
        free(watcher);
        return status;
    }

    *watcher = (struct watcher){.queue = queue, .device = device};
    rp__mutex_take(&mutex);
    const bool repeated = is_watching(queue, device);
    if (repeated) {
        free(watcher);
    } else {
        rp__list_append(&queue->watches, &watcher->in_queue);
        rp__list_append(device != NULL ? &device->core.watchers : &presence_watchers,
                        &watcher->in_subject);
    }
    pthread_mutex_unlock(&mutex);
    if (repeated && device == NULL)
        rp__hotplug_release();
    return RP_OK;
}

rp_status rp_event_queue_watch(rp_event_queue *queue, rp_device *device)
{
    return RP__CONTROL(watch(queue, device));
}

/* Creating and destroying queues. */

static rp_status create_queue(const rp_event_queue_attr *attr, rp_event_queue **queue)
{
    RP__REQUIRE(queue);
    rp_event_queue_attr wanted;
    RP__TRY(RP__READ_ATTR(rp_event_queue_attr, &wanted, attr, 0));
    rp_event_queue *made = calloc(1, sizeof(*made));
    if (made == NULL)
        return rp__fail_errno(ENOMEM, "cannot allocate an event queue");
    made->callback = wanted.callback;
    made->context = wanted.context;
    made->fork_generation = rp__fork_generation();
    rp__cond_open(&made->changed);
    rp__list_init(&made->records);
    rp__list_init(&made->watches);

    rp_status status = rp__flag_open(&made->ready);
    if (status == RP_OK && made->callback != NULL)
        status = rp__thread_start(&made->thread, "rp-events", run_callbacks, made);
    if (status != RP_OK) {
        free_queue(made);
        return status;
    }
    if (made->callback != NULL)
        RP_LOG(RP_LOG_THREAD, "started thread rp-events");
    *queue = made;
    return RP_OK;
}

rp_status rp_event_queue_create(const rp_event_queue_attr *attr, rp_event_queue **queue)
{
    return RP__CONTROL(create_queue(attr, queue));
}

/* Leaves the queue with no callback running but the caller's own, and none about to start. */
static bool pause_callbacks(rp_event_queue *queue)
{
    if (in_own_callback(queue))
        return true;
    queue->paused = true;
    const uint64_t deadline = rp__deadline(CALLBACK_TIMEOUT_MS);
    bool in_time = true;
    while (rp__list_linked(&queue->in_delivering) && in_time)
        in_time = rp__cond_wait(&callback_returned, &mutex, deadline);
    queue->paused = false;
    rp__cond_signal(&queue->changed);
    return !rp__list_linked(&queue->in_delivering);
}

struct user_search {
    const rp_event_queue *queue;
    char name[sizeof(struct rp__object_name) + RP_NAME_MAX + sizeof(" on ")];
};

static void find_queue_user(rp_device *device, void *argument)
{
    struct user_search *search = argument;
    if (device->events == search->queue) {
        snprintf(search->name, sizeof(search->name), "device %s", device->info.name);
        return;
    }
    for (size_t kind = 0; kind < RP__KIND_COUNT; kind++) {
        RP__LIST_EACH (node, &device->objects[kind]) {
            const struct rp__object *object = RP__CONTAINER(node, struct rp__object, node);
            if (object->events != search->queue)
                continue;
            snprintf(search->name, sizeof(search->name), "%s on %s", rp__object_name(object).text,
                     device->info.name);
            return;
        }
    }
}

static rp_status fail_in_use(const rp_event_queue *queue)
{
    struct user_search search = {.queue = queue, .name = "an object"};
    rp__devices_each(find_queue_user, &search);
    return rp_fail(RP_ERR_BUSY, "cannot destroy the event queue: %s uses it; release that first",
                   search.name);
}

rp_status rp__events_check_sole_user(const rp_device *device)
{
    rp__mutex_take(&mutex);
    const size_t others = device->events->users - 1;
    pthread_mutex_unlock(&mutex);
    if (others != 0)
        return rp_fail(RP_ERR_BUSY,
                       "cannot close %s: %zu other devices or objects use its event queue; release "
                       "them first",
                       device->info.name, others);
    return RP_OK;
}

static rp_status destroy_queue(rp_event_queue *queue)
{
    if (queue == NULL)
        return RP_OK;
    RP__TRY(rp__events_check_queue(queue));
    rp__mutex_take(&mutex);
    /* The callback may be releasing the last user, so wait for it before counting them. */
    const bool paused = pause_callbacks(queue);
    if (!paused || queue->users != 0) {
        pthread_mutex_unlock(&mutex);
        return paused ? fail_in_use(queue) : rp__fail_callback_stuck("the event queue");
    }
    const bool watched_presence = is_watching(queue, NULL);
    RP__LIST_EACH (node, &queue->watches)
        end_watch(RP__CONTAINER(node, struct watcher, in_queue));
    RP__LIST_EACH (node, &queue->records)
        discard(RP__CONTAINER(node, struct record, in_queue));
    const bool frees_itself = in_own_callback(queue);
    queue->frees_itself = frees_itself;
    queue->stopping = true;
    rp__cond_signal(&queue->changed);
    pthread_mutex_unlock(&mutex);

    if (watched_presence)
        rp__hotplug_release();
    if (frees_itself) {
        pthread_detach(pthread_self());
        return RP_OK;
    }
    if (queue->callback != NULL)
        pthread_join(queue->thread, NULL);
    free_queue(queue);
    return RP_OK;
}

rp_status rp_event_queue_destroy(rp_event_queue *queue)
{
    return RP__CONTROL(destroy_queue(queue));
}

int rp_event_queue_fd(const rp_event_queue *queue)
{
    RP__REQUIRE(queue);
    return queue->ready.fd;
}
