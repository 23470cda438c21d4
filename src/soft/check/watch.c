#include "soft/check/watch.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/thread.h"
#include "base/wait.h"
#include "soft/check/annotate.h"

/* UFFD_USER_MODE_ONLY, which older headers lack. It lets a process without privilege do this. */
#define USER_MODE_ONLY 1
#define SERIALS (1U << 29)

/* Guards the users and the thread's life, and is taken before `mutex`. */
static pthread_mutex_t life_mutex = PTHREAD_MUTEX_INITIALIZER;
static uint32_t users;
static bool tried;
static pthread_t thread;
static struct rp__flag stop = {.fd = -1};
static int fd = -1;
static _Atomic bool suspended;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__range *watches;
static uint32_t serial;
/* munmap(2) returns as soon as its event is read, which is before the watches are marked. */
static _Atomic bool reading;

static void mark_lost(struct rp__range *pages, void *argument)
{
    const struct uffd_msg *event = argument;
    struct rp__page_watch *watch = RP__CONTAINER(pages, struct rp__page_watch, pages);
    if (watch->lost_end == 0 || event->arg.remove.start < watch->lost_start)
        watch->lost_start = (uintptr_t)event->arg.remove.start;
    if (event->arg.remove.end > watch->lost_end)
        watch->lost_end = (uintptr_t)event->arg.remove.end;
}

static void *read_events(void *unused)
{
    struct pollfd fds[] = {{.fd = fd, .events = POLLIN}, {.fd = stop.fd, .events = POLLIN}};
    while (fds[1].revents == 0 && (fds[0].revents & POLLNVAL) == 0) {
        struct uffd_msg event;
        rp__poll(fds, RP__COUNT(fds), RP__NEVER);
        pthread_mutex_lock(&mutex);
        reading = true;
        while (read(fds[0].fd, &event, sizeof event) == sizeof event)
            rp__range_each_overlapping(watches, (uintptr_t)event.arg.remove.start,
                                       (uintptr_t)event.arg.remove.end, false, mark_lost, &event);
        reading = false;
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

static void close_descriptors(void)
{
    rp__fd_close(&fd);
    rp__flag_close(&stop);
    stop.raised = false;
    tried = false;
}

static void start_thread(void)
{
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE};
    /* Valgrind does not know the call, and says so at length. */
    if (!check_under_valgrind())
        fd = rp__fd_adopt((int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | USER_MODE_ONLY));
    if (fd < 0 || syscall(SYS_ioctl, fd, UFFDIO_API, &api) != 0 || rp__flag_open(&stop) != RP_OK ||
        rp__thread_start(&thread, "rp-check", read_events, NULL) != RP_OK)
        close_descriptors();
    tried = true;
}

/* The child has no thread, and the kernel watches none of its pages. */
static void reset_in_child(void)
{
    pthread_mutex_init(&life_mutex, NULL);
    pthread_mutex_init(&mutex, NULL);
    close_descriptors();
    users = 0;
    watches = NULL;
    reading = false;
}

void rp__page_watches_open(void)
{
    static struct rp__fork_hook hook = {.in_child = reset_in_child};
    rp__on_fork(&hook);
    pthread_mutex_lock(&life_mutex);
    users++;
    if (!tried)
        start_thread();
    pthread_mutex_unlock(&life_mutex);
}

void rp__page_watches_close(void)
{
    pthread_mutex_lock(&life_mutex);
    if (--users == 0 && fd >= 0) {
        rp__flag_set(&stop, true);
        pthread_join(thread, NULL);
    }
    if (users == 0)
        close_descriptors();
    pthread_mutex_unlock(&life_mutex);
}

void rp__page_watches_suspend(void)
{
    suspended = true;
}

void rp__page_watch_start(struct rp__page_watch *watch, const uint8_t *data, size_t length)
{
    const uintptr_t page = (uintptr_t)getpagesize();
    const uintptr_t start = (uintptr_t)data & ~(page - 1);
    const uintptr_t end = rp__align_up((uintptr_t)data + length, page);
    struct uffdio_register request = {.range = {start, end - start},
                                      .mode = UFFDIO_REGISTER_MODE_WP};
    pthread_mutex_lock(&mutex);
    /* Ranges in a tree must differ, and `access` is the only other part of the key. */
    watch->pages = (struct rp__range){.start = start, .end = end};
    do
        watch->pages.access = serial++ % SERIALS;
    while (rp__range_find_equal(watches, &watch->pages) != NULL);
    watch->active = fd >= 0 && !suspended && syscall(SYS_ioctl, fd, UFFDIO_REGISTER, &request) == 0;
    if (watch->active)
        watches = rp__range_insert(watches, &watch->pages);
    pthread_mutex_unlock(&mutex);
}

/* Leaves out the pages that other watches share. */
static void unregister(uintptr_t start, uintptr_t end)
{
    while (start < end) {
        const struct rp__range *other = rp__range_find_spanning(watches, end - 1, start + 1, false);
        if (other == NULL) {
            syscall(SYS_ioctl, fd, UFFDIO_UNREGISTER, &(struct uffdio_range){start, end - start});
            return;
        }
        unregister(start, other->start);
        start = other->end;
    }
}

void rp__page_watch_stop(struct rp__page_watch *watch)
{
    if (!watch->active)
        return;
    pthread_mutex_lock(&mutex);
    watches = rp__range_remove(watches, &watch->pages);
    unregister(watch->pages.start, watch->pages.end);
    pthread_mutex_unlock(&mutex);
}

bool rp__page_watch_lost(const struct rp__page_watch *watch, const uint8_t *data, size_t length)
{
    if (RP__UNLIKELY(reading)) {
        pthread_mutex_lock(&mutex);
        pthread_mutex_unlock(&mutex);
    }
    return (uintptr_t)data < watch->lost_end && (uintptr_t)data + length > watch->lost_start;
}
