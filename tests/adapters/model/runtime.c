/* The model's lock, and the mailboxes behind its three kinds of event descriptor. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "model.h"

#define ACKNOWLEDGE_SECONDS 30

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct notice_list delivered = TAILQ_HEAD_INITIALIZER(delivered);

int model_lock(void)
{
    return pthread_mutex_lock(&mutex);
}

void model_unlock(const int *held)
{
    (void)held;
    pthread_mutex_unlock(&mutex);
}

bool model_wait(int seconds)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    return pthread_cond_timedwait(&changed, &mutex, &deadline) == 0;
}

void model_wake(void)
{
    pthread_cond_broadcast(&changed);
}

void model_abort(const char *why)
{
    fprintf(stderr, "adapter model: %s\n", why);
    abort();
}

void *model_alloc(size_t size)
{
    void *memory = calloc(1, size != 0 ? size : 1);
    if (memory == NULL)
        model_abort("memory ran out");
    return memory;
}

void *null_with(int error)
{
    errno = error;
    return NULL;
}

int minus_one_with(int error)
{
    errno = error;
    return -1;
}

int mailbox_open(struct mailbox *box)
{
    TAILQ_INIT(&box->waiting);
    box->fd = eventfd(0, EFD_CLOEXEC);
    if (box->fd < 0)
        model_abort("descriptors ran out");
    return box->fd;
}

static void link_waiting(struct mailbox *box, struct notice *notice)
{
    TAILQ_INSERT_TAIL(&box->waiting, notice, link);
    eventfd_write(box->fd, 1);
}

struct notice *mailbox_post(struct mailbox *box, void *subject)
{
    struct notice *notice = model_alloc(sizeof *notice);
    notice->subject = subject;
    link_waiting(box, notice);
    return notice;
}

static void unlink_waiting(struct mailbox *box, struct notice *notice)
{
    eventfd_t count;
    TAILQ_REMOVE(&box->waiting, notice, link);
    if (TAILQ_EMPTY(&box->waiting))
        eventfd_read(box->fd, &count);
}

struct notice *mailbox_take(struct mailbox *box)
{
    while (TAILQ_EMPTY(&box->waiting)) {
        if ((fcntl(box->fd, F_GETFL) & O_NONBLOCK) != 0)
            return null_with(EAGAIN);
        pthread_mutex_unlock(&mutex);
        poll(&(struct pollfd){.fd = box->fd, .events = POLLIN}, 1, -1);
        pthread_mutex_lock(&mutex);
    }
    struct notice *notice = TAILQ_FIRST(&box->waiting);
    unlink_waiting(box, notice);
    TAILQ_INSERT_TAIL(&delivered, notice, link);
    return notice;
}

struct notice *notice_delivered(const void *subject, bool is_async)
{
    struct notice *notice = TAILQ_FIRST(&delivered);
    while (notice != NULL && (notice->subject != subject || notice->is_async != is_async))
        notice = TAILQ_NEXT(notice, link);
    return notice;
}

void notice_acknowledge(struct notice *notice)
{
    if (notice == NULL)
        model_abort("an event was acknowledged that had not been delivered");
    TAILQ_REMOVE(&delivered, notice, link);
    free(notice);
    model_wake();
}

void mailbox_move(struct mailbox *from, struct mailbox *to, const void *subject)
{
    for (struct notice *notice = TAILQ_FIRST(&from->waiting), *next; notice != NULL;
         notice = next) {
        next = TAILQ_NEXT(notice, link);
        if (notice->subject != subject)
            continue;
        unlink_waiting(from, notice);
        if (to != NULL)
            link_waiting(to, notice);
        else
            free(notice);
    }
}

void notices_await(const void *subject)
{
    while (notice_delivered(subject, true) != NULL || notice_delivered(subject, false) != NULL)
        if (!model_wait(ACKNOWLEDGE_SECONDS))
            model_abort("a call hangs on an event that is not acknowledged");
}

void mailbox_forget(struct mailbox *box, const void *subject)
{
    mailbox_move(box, NULL, subject);
    notices_await(subject);
}
