/* The stand-in's bookkeeping: its lock, scripted failures, and the libc calls that it wraps. */
#include <errno.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "fake_internal.h"

/* The test programs are linked with --wrap, which fixes these names. This library is not, so its
 * own calls reach libc. */
void *wrap_malloc(size_t size) __asm__("__wrap_malloc");
void *wrap_calloc(size_t count, size_t size) __asm__("__wrap_calloc");
void *wrap_realloc(void *old, size_t size) __asm__("__wrap_realloc");
void *wrap_aligned_alloc(size_t alignment, size_t size) __asm__("__wrap_aligned_alloc");
int wrap_socket(int domain, int type, int protocol) __asm__("__wrap_socket");
int wrap_bind(int fd, const struct sockaddr *address, socklen_t length) __asm__("__wrap_bind");
int wrap_glob(const char *pattern, int flags, int (*on_error)(const char *, int),
              glob_t *found) __asm__("__wrap_glob");

struct fake fake;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static const char *held_call;
static int uevent_fd = -1;
static struct {
    const char *call;
    int countdown;
    int error;
    const char *failed;
} fault;

void fake_lock(void)
{
    pthread_mutex_lock(&mutex);
}

void fake_unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

int fake_enter(void)
{
    fake_lock();
    return 0;
}

void fake_leave(const int *held)
{
    (void)held;
    fake_unlock();
}

int fake_read(const int *counter)
{
    FAKE_LOCKED;
    return *counter;
}

void fake_fail(const char *call, int error)
{
    FAKE_LOCKED;
    fault.call = call;
    fault.error = error;
}

void fake_fail_nth(int n, int error)
{
    FAKE_LOCKED;
    fault.countdown = n;
    fault.error = error;
}

const char *fake_failed_call(void)
{
    FAKE_LOCKED;
    const char *failed = fault.failed;
    memset(&fault, 0, sizeof fault);
    return failed;
}

void fake_hold(const char *call)
{
    FAKE_LOCKED;
    held_call = call;
    pthread_cond_broadcast(&released);
}

void fake_wait(const char *call)
{
    while (held_call != NULL && strcmp(held_call, call) == 0) {
        fake.waiting++;
        pthread_cond_wait(&released, &mutex);
        fake.waiting--;
    }
}

bool fake_trips(const char *call)
{
    fake_wait(call);
    const bool named = fault.call != NULL && strcmp(fault.call, call) == 0;
    if (!named && (fault.countdown == 0 || --fault.countdown != 0))
        return false;
    fault.call = NULL;
    fault.failed = call;
    errno = fault.error;
    return true;
}

/* Only the convention that uses errno leaves the right value there. */
int fake_result(int error)
{
    errno = fake.sign == FAKE_MINUS_ONE ? error : ESRCH;
    if (fake.sign == FAKE_MINUS_ONE)
        return -1;
    return fake.sign == FAKE_NEGATIVE ? -error : error;
}

void fake_complain(const char *text)
{
    if (fake.complaint[0] == '\0')
        snprintf(fake.complaint, sizeof fake.complaint, "%s", text);
}

void *fake_new(size_t size)
{
    void *object = calloc(1, size);
    if (object == NULL)
        abort();
    fake.live++;
    return object;
}

int fake_delete(void *object)
{
    fake.live--;
    free(object);
    return fake.gone ? fake_result(EIO) : 0;
}

int fake_semaphore(void)
{
    return eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
}

void fake_post(int fd)
{
    eventfd_write(fd, 1);
}

bool fake_take(int fd)
{
    eventfd_t value;
    return eventfd_read(fd, &value) == 0;
}

void fake_close_uevents(void)
{
    FAKE_LOCKED;
    if (uevent_fd >= 0)
        close(uevent_fd);
    uevent_fd = -1;
}

static bool allocation_fails(const char *call)
{
    FAKE_LOCKED;
    fake.allocations++;
    if (!fake_trips(call))
        return false;
    errno = ENOMEM;
    return true;
}

void *wrap_malloc(size_t size)
{
    return allocation_fails("malloc") ? NULL : malloc(size);
}

void *wrap_calloc(size_t count, size_t size)
{
    return allocation_fails("calloc") ? NULL : calloc(count, size);
}

void *wrap_realloc(void *old, size_t size)
{
    return allocation_fails("realloc") ? NULL : realloc(old, size);
}

void *wrap_aligned_alloc(size_t alignment, size_t size)
{
    return allocation_fails("aligned_alloc") ? NULL : aligned_alloc(alignment, size);
}

int wrap_socket(int domain, int type, int protocol)
{
    if (domain != AF_NETLINK)
        return socket(domain, type, protocol);
    FAKE_CALL_AS("socket", -1);
    int ends[2];
    if (socketpair(AF_UNIX, type, 0, ends) != 0)
        return -1;
    fake_close_uevents();
    uevent_fd = ends[1];
    return ends[0];
}

int wrap_bind(int fd, const struct sockaddr *address, socklen_t length)
{
    if (address->sa_family != AF_NETLINK)
        return bind(fd, address, length);
    FAKE_CALL_AS("bind", -1);
    return 0;
}

void fake_uevent(const char *text)
{
    FAKE_LOCKED;
    send(uevent_fd, text, strlen(text) + 1, MSG_NOSIGNAL);
}

int wrap_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
    (void)flags;
    (void)on_error;
    (void)found;
    char word[128];
    snprintf(word, sizeof word, "%s ", pattern);
    return strstr(fake.files, word) != NULL ? 0 : GLOB_NOMATCH;
}
