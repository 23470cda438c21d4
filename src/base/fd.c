/* Owns the list of descriptors that a forked child closes, under `mutex`. */
#include "base/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/mutex.h"
#include "base/thread.h"
#include "base/util.h"

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list marks = {&marks, &marks};

int rp__fd_dup(int fd)
{
    const int copy = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    /* fcntl() says EINVAL when RLIMIT_NOFILE allows no descriptor above 2. */
    if (copy < 0 && errno == EINVAL)
        errno = EMFILE;
    return copy;
}

int rp__fd_adopt(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    const int moved = rp__fd_dup(fd);
    rp__fd_close(&fd);
    return moved;
}

int rp__pidfd_open(pid_t pid)
{
    return rp__fd_adopt((int)syscall(SYS_pidfd_open, pid, 0));
}

void rp__fd_close(int *fd)
{
    if (*fd < 0)
        return;
    const int saved_errno = errno;
    int cancellation = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    close(*fd);
    *fd = -1;
    pthread_setcancelstate(cancellation, NULL);
    errno = saved_errno;
}

static void close_marked(void)
{
    RP__LIST_EACH (node, &marks) {
        rp__fd_close(RP__CONTAINER(node, struct rp__parent_only, node)->fd);
        rp__list_remove(node);
    }
}

static void lock(void)
{
    static struct rp__fork_hook hook = {.mutex = &mutex, .in_child = close_marked};
    rp__on_fork(&hook);
    rp__mutex_take(&mutex);
}

void rp__parent_only_add(struct rp__parent_only *mark, int *fd)
{
    lock();
    mark->fd = fd;
    rp__list_append(&marks, &mark->node);
    pthread_mutex_unlock(&mutex);
}

void rp__parent_only_remove(struct rp__parent_only *mark)
{
    lock();
    rp__list_remove(&mark->node);
    pthread_mutex_unlock(&mutex);
}
