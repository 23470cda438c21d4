/* The system calls are made directly, because libc's wrappers are cancellation points, and the
 * sanitizers would take their accesses for the program's own. */
#include "soft/check/copy.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "base/error.h"
#include "base/thread.h"
#include "link/segment.h"
#include "queue/sge.h"
#include "soft/check/annotate.h"

/* Long enough to spread the cost of a call, and short enough to stay in the cache. */
#define CHUNK_BYTES ((size_t)64 << 10)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint32_t users;
static struct rp__segment file;

/* The parent goes on using the file. */
static void reset_in_child(void)
{
    rp__segment_destroy(&file);
    users = 0;
    pthread_mutex_init(&mutex, NULL);
}

rp_status rp__copies_open(void)
{
    static struct rp__fork_hook hook = {.in_child = reset_in_child};
    rp__on_fork(&hook);
    pthread_mutex_lock(&mutex);
    const rp_status status = users == 0 ? rp__segment_create("copies", CHUNK_BYTES, &file) : RP_OK;
    if (status == RP_OK && users++ == 0)
        fcntl(file.fd, F_SETFL, O_NOATIME); /* so that a read need not look at the clock */
    pthread_mutex_unlock(&mutex);
    return status;
}

void rp__copies_close(void)
{
    pthread_mutex_lock(&mutex);
    if (--users == 0)
        rp__segment_destroy(&file);
    pthread_mutex_unlock(&mutex);
}

/* Fills or empties the start of the file. Valgrind would object to bytes that are uninitialised, or
 * that a posted request owns. */
static bool transfer(long call, const struct iovec *parts, long count, size_t length)
{
    const int saved_errno = errno;
    VALGRIND_DISABLE_ERROR_REPORTING;
    const long moved = syscall(call, (long)file.fd, parts, count, 0L, 0L);
    VALGRIND_ENABLE_ERROR_REPORTING;
    errno = saved_errno;
    return moved == (long)length;
}

static bool load_chunk(uint8_t *to, const uint8_t *from, size_t length)
{
    if (!transfer(SYS_pwritev, &(struct iovec){(void *)(uintptr_t)from, length}, 1, length))
        return false;
    check_define(file.base, length);
    memcpy(to, file.base, length);
    return true;
}

/* The kernel fills the parts in order. */
static bool store_chunk(uint8_t *to, const uint8_t *from, size_t length)
{
    const size_t body = length - RP__MIN(length, sizeof(uint64_t));
    const struct iovec parts[] = {{to, body}, {to + body, length - body}};
    memcpy(file.base, from, length);
    return transfer(SYS_preadv, parts, RP__COUNT(parts), length);
}

static bool copy(bool (*copy_chunk)(uint8_t *, const uint8_t *, size_t), uint8_t *to,
                 const uint8_t *from, size_t length)
{
    bool copied = true;
    for (size_t done = 0, part; copied && done < length; done += part) {
        /* Only the first chunk is short, so that the last word is never split. */
        part = (length - done - 1) % CHUNK_BYTES + 1;
        pthread_mutex_lock(&mutex);
        rp__dma_begin();
        copied = copy_chunk(to + done, from + done, part);
        rp__dma_end();
        pthread_mutex_unlock(&mutex);
    }
    return copied;
}

bool rp__copy_from_program(uint8_t *to, const uint8_t *from, size_t length)
{
    return copy(load_chunk, to, from, length);
}

bool rp__copy_to_program(uint8_t *to, const uint8_t *from, size_t length)
{
    return copy(store_chunk, to, from, length);
}
