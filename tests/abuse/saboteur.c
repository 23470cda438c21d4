#include "saboteur.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define BLOCKS_MAX 1024

static atomic_uint target;
static atomic_uint calls;
static atomic_bool memory_stays_short;
static const char *_Atomic failed_call;
static _Atomic uintptr_t blocks[BLOCKS_MAX];
static atomic_size_t block_count;

void saboteur_arm(uint32_t nth, bool lasting)
{
    failed_call = NULL;
    calls = 0;
    memory_stays_short = lasting;
    target = nth;
}

const char *saboteur_disarm(void)
{
    target = 0;
    return failed_call;
}

size_t saboteur_live_blocks(void)
{
    return block_count;
}

/* Relaxed while disarmed, so that it orders nothing in the eyes of the thread sanitizer. */
static bool is_armed(void)
{
    return atomic_load_explicit(&target, memory_order_relaxed) != 0;
}

static bool fails(const char *function, int error)
{
    if (!is_armed() || ++calls != target)
        return false;
    failed_call = function;
    errno = error;
    return true;
}

static bool allocation_fails(const char *function)
{
    if (!fails(function, ENOMEM) && !(is_armed() && memory_stays_short && failed_call != NULL))
        return false;
    errno = ENOMEM;
    return true;
}

static bool swap_block(uintptr_t old, uintptr_t new)
{
    for (size_t i = 0; i < BLOCKS_MAX; i++) {
        uintptr_t expected = old;
        if (blocks[i] == old && atomic_compare_exchange_strong(&blocks[i], &expected, new))
            return true;
    }
    return false;
}

static void *remember(void *block)
{
    if (block != NULL && is_armed()) {
        if (!swap_block(0, (uintptr_t)block))
            abort();
        block_count++;
    }
    return block;
}

static void forget(const void *block)
{
    if (block != NULL && atomic_load_explicit(&block_count, memory_order_relaxed) != 0 &&
        swap_block((uintptr_t)block, 0))
        block_count--;
}

/* Declares real_NAME and wrap_NAME under the names that the linker's --wrap gives them. */
#define DECLARE(type, name, parameters)                   \
    type real_##name parameters __asm__("__real_" #name); \
    type wrap_##name parameters __asm__("__wrap_" #name)

#define ALLOCATOR(name, parameters, arguments)                                   \
    DECLARE(void *, name, parameters);                                           \
    void *wrap_##name parameters                                                 \
    {                                                                            \
        return allocation_fails(#name) ? NULL : remember(real_##name arguments); \
    }

#define CALL(type, name, parameters, arguments, failure, error)       \
    DECLARE(type, name, parameters);                                  \
    type wrap_##name parameters                                       \
    {                                                                 \
        return fails(#name, error) ? failure : real_##name arguments; \
    }

/* clang-format off */
ALLOCATOR(malloc, (size_t size), (size))
ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(aligned_alloc, (size_t alignment, size_t size), (alignment, size))

CALL(void *, mmap, (void *at, size_t length, int rights, int flags, int fd, off_t offset),
     (at, length, rights, flags, fd, offset), MAP_FAILED, ENOMEM)
CALL(int, memfd_create, (const char *name, unsigned flags), (name, flags), -1, EMFILE)
CALL(int, ftruncate, (int fd, off_t length), (fd, length), -1, ENOMEM)
CALL(int, fallocate, (int fd, int mode, off_t offset, off_t length), (fd, mode, offset, length), -1,
     ENOSPC)
CALL(int, fstat, (int fd, struct stat *file), (fd, file), -1, ENOMEM)
CALL(int, madvise, (void *at, size_t length, int advice), (at, length, advice), -1, EAGAIN)
CALL(int, socket, (int family, int type, int protocol), (family, type, protocol), -1, EMFILE)
CALL(int, bind, (int fd, const void *address, socklen_t length), (fd, address, length), -1, ENOMEM)
CALL(int, listen, (int fd, int backlog), (fd, backlog), -1, ENOMEM)
CALL(int, accept4, (int fd, void *address, socklen_t *length, int flags),
     (fd, address, length, flags), -1, EMFILE)
CALL(int, connect, (int fd, const void *address, socklen_t length), (fd, address, length), -1,
     ENOMEM)
CALL(int, getsockopt, (int fd, int level, int name, void *value, socklen_t *length),
     (fd, level, name, value, length), -1, ENOMEM)
CALL(int, setsockopt, (int fd, int level, int name, const void *value, socklen_t length),
     (fd, level, name, value, length), -1, ENOMEM)
CALL(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags), (fd, message, flags), -1,
     ENOBUFS)
CALL(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags), (fd, message, flags), -1,
     ENOMEM)
CALL(int, epoll_create1, (int flags), (flags), -1, EMFILE)
CALL(int, eventfd, (unsigned count, int flags), (count, flags), -1, EMFILE)
CALL(FILE *, fopen, (const char *path, const char *mode), (path, mode), NULL, EMFILE)
CALL(DIR *, opendir, (const char *path), (path), NULL, EMFILE)
CALL(ssize_t, getrandom, (void *bytes, size_t length, unsigned flags), (bytes, length, flags), -1,
     ENOSYS)
CALL(int, pthread_create,
     (pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument),
     (thread, attr, run, argument), EAGAIN, EAGAIN)
CALL(ssize_t, process_vm_readv,
     (pid_t pid, const struct iovec *here, size_t here_count, const struct iovec *there,
      size_t there_count, unsigned long flags),
     (pid, here, here_count, there, there_count, flags), -1, ENOMEM)
CALL(ssize_t, process_vm_writev,
     (pid_t pid, const struct iovec *here, size_t here_count, const struct iovec *there,
      size_t there_count, unsigned long flags),
     (pid, here, here_count, there, there_count, flags), -1, ENOMEM)
/* clang-format on */

DECLARE(void, free, (void *block));
void wrap_free(void *block)
{
    forget(block);
    real_free(block);
}

DECLARE(void *, realloc, (void *block, size_t size));
void *wrap_realloc(void *block, size_t size)
{
    if (allocation_fails("realloc"))
        return NULL;
    forget(block);
    return remember(real_realloc(block, size));
}

/* Only adding needs memory. */
DECLARE(int, epoll_ctl, (int epoll, int operation, int fd, struct epoll_event *event));
int wrap_epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event)
{
    if (operation == EPOLL_CTL_ADD && fails("epoll_ctl", ENOSPC))
        return -1;
    return real_epoll_ctl(epoll, operation, fd, event);
}

DECLARE(int, fcntl, (int fd, int command, ...));
int wrap_fcntl(int fd, int command, ...)
{
    va_list args;
    va_start(args, command);
    const long argument = va_arg(args, long);
    va_end(args);
    return fails("fcntl", EMFILE) ? -1 : real_fcntl(fd, command, argument);
}

DECLARE(int, open, (const char *path, int flags, ...));
int wrap_open(const char *path, int flags, ...)
{
    va_list args;
    va_start(args, flags);
    const mode_t mode = va_arg(args, mode_t);
    va_end(args);
    return fails("open", EMFILE) ? -1 : real_open(path, flags, mode);
}
