/* Owns the scanner thread and its count of watchers, under `mutex`. Fault injection announces its
 * own removals, which do not pass through here. */
#include "core/hotplug.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "base/mutex.h"
#include "core/backend.h"

#define PERIOD_NS (500 * RP__NS_PER_MS)
#define DEVICES_MAX 512

struct snapshot {
    int count;
    rp_device_entry entries[DEVICES_MAX];
};

struct scanner {
    pthread_mutex_t mutex;
    struct rp__loop *loop;
    struct rp__timer timer;
    struct snapshot *known;
    struct snapshot snapshots[2];
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct scanner *running;
static uint32_t watchers;

/* False if the process is too short of something to tell: that must not pass for a removal. */
static bool take_snapshot(struct snapshot *snapshot)
{
    bool complete = true;
    snapshot->count = 0;
    for (const struct rp__backend *const *backend = rp__backends; *backend != NULL; backend++) {
        const int room = DEVICES_MAX - snapshot->count;
        rp_device_entry *next = snapshot->entries + snapshot->count;
        const int found = (*backend)->list_names != NULL ? (*backend)->list_names(next, room)
                                                         : (*backend)->list(next, room);
        complete &= found != RP_ERR_NO_MEMORY && found != RP_ERR_NO_RESOURCES;
        snapshot->count += found > 0 ? RP__MIN(found, room) : 0;
    }
    return complete;
}

static void announce_missing(const struct snapshot *these, const struct snapshot *from,
                             rp_event_type type)
{
    for (const rp_device_entry *entry = these->entries; entry < these->entries + these->count;
         entry++) {
        int i = 0;
        while (i < from->count && strcmp(from->entries[i].name, entry->name) != 0)
            i++;
        if (i == from->count)
            rp__raise_presence_event(type, entry->name);
    }
}

static void scan(struct rp__timer *timer)
{
    struct scanner *scanner = RP__CONTAINER(timer, struct scanner, timer);
    struct snapshot *fresh = &scanner->snapshots[scanner->known == &scanner->snapshots[0]];
    if (take_snapshot(fresh)) {
        announce_missing(scanner->known, fresh, RP_EVENT_DEVICE_REMOVED);
        announce_missing(fresh, scanner->known, RP_EVENT_DEVICE_ADDED);
        scanner->known = fresh;
    }
    rp__timer_start(scanner->loop, timer, PERIOD_NS);
}

static rp_status start_scanner(void)
{
    struct scanner *scanner = calloc(1, sizeof(*scanner));
    if (scanner == NULL)
        return rp__fail_errno(ENOMEM, "cannot watch for devices");
    rp__mutex_init(&scanner->mutex);
    scanner->timer.fire = scan;
    scanner->known = &scanner->snapshots[0];
    take_snapshot(scanner->known);
    const rp_status status = rp__loop_start(&scanner->mutex, "rp-hotplug", &scanner->loop);
    if (status != RP_OK) {
        free(scanner);
        return status;
    }
    rp__mutex_take(&scanner->mutex);
    rp__timer_start(scanner->loop, &scanner->timer, PERIOD_NS);
    pthread_mutex_unlock(&scanner->mutex);
    RP_LOG(RP_LOG_THREAD, "started thread rp-hotplug");
    running = scanner;
    return RP_OK;
}

/* A forked child has no thread, and its first watcher starts a scanner of its own. */
static void reset(void)
{
    rp__mutex_init(&mutex);
    watchers = 0;
}

rp_status rp__hotplug_retain(void)
{
    static struct rp__fork_hook hook = {.set_up = reset, .in_child = reset};
    rp__on_fork(&hook);
    rp__mutex_take(&mutex);
    const rp_status status = watchers == 0 ? start_scanner() : RP_OK;
    watchers += status == RP_OK;
    pthread_mutex_unlock(&mutex);
    return status;
}

void rp__hotplug_release(void)
{
    rp__mutex_take(&mutex);
    if (watchers != 0 && --watchers == 0) {
        rp__loop_stop(running->loop);
        pthread_mutex_destroy(&running->mutex);
        free(running);
        running = NULL;
    }
    pthread_mutex_unlock(&mutex);
}
