#include "soft/check/guard.h"

#include <string.h>
#include <sys/mman.h>

#include "base/fd.h"
#include "base/thread.h"
#include "link/segment.h"
#include "soft/check/annotate.h"
#include "soft/check/report.h"

/* Each costs the transport a descriptor. */
#define GUARDED_MAX 256U
#define QUARANTINE_LENGTH 64U
#define REDZONE_BYTE 0xfb
#define PAGES_PER_QUERY 4096U

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__guarded quarantine[QUARANTINE_LENGTH];
static uint32_t quarantined;
static _Atomic uint32_t guarded_count;

static size_t page_size(void)
{
    return rp__whole_pages(1);
}

static size_t mapped_size(const struct rp__guarded *memory)
{
    return rp__whole_pages(memory->length) + 2 * page_size();
}

/* The rest of the last page, and one more. */
static size_t tail_size(const struct rp__guarded *memory)
{
    return mapped_size(memory) - page_size() - memory->length;
}

static void unmap(const struct rp__guarded *memory)
{
    check_permit(memory->data - page_size(), mapped_size(memory));
    munmap(memory->data - page_size(), mapped_size(memory));
}

static uint8_t *map_private(uint8_t *at, size_t size)
{
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != NULL ? MAP_FIXED : 0);
    uint8_t *mapping = mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    return mapping != MAP_FAILED ? mapping : NULL;
}

static void fill_redzone(uint8_t *start, size_t length)
{
    memset(start, REDZONE_BYTE, length);
    check_forbid(start, length);
}

static bool map_between_redzones(struct rp__guarded *memory, int fd)
{
    uint8_t *mapping = map_private(NULL, mapped_size(memory));
    if (mapping == NULL)
        return false;
    memory->data = mapping + page_size();
    if (mmap(memory->data, memory->length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
        MAP_FAILED) {
        unmap(memory);
        memory->data = NULL;
        return false;
    }
    fill_redzone(mapping, page_size());
    fill_redzone(memory->data + memory->length, tail_size(memory));
    return true;
}

static void reset_in_child(void)
{
    pthread_mutex_init(&mutex, NULL);
    quarantined = 0;
    guarded_count = 0;
}

int rp__guarded_create(struct rp__guarded *memory)
{
    static struct rp__fork_hook hook = {.in_child = reset_in_child};
    struct rp__segment segment = {0};
    int fd = -1;
    rp__on_fork(&hook);
    if (guarded_count++ < GUARDED_MAX &&
        rp__segment_create("checked", memory->length, &segment) == RP_OK)
        fd = rp__fd_dup(segment.fd);
    rp__segment_destroy(&segment);
    if (fd >= 0 && map_between_redzones(memory, fd))
        return fd;
    rp__fd_close(&fd);
    guarded_count--;
    return -1;
}

static void verify_redzone(const struct rp__guarded *memory, const uint8_t *start, size_t length)
{
    size_t at = 0;
    check_permit(start, length);
    while (at < length && start[at] == REDZONE_BYTE)
        at++;
    check_forbid(start, length);
    if (at < length)
        rp__report(RP__MISTAKE_OVERFLOW, "Allocated", memory->site,
                   "MR %u, %zu bytes at %p: the program wrote outside it, at offset %td",
                   memory->id, memory->length, (void *)memory->data, start + at - memory->data);
}

void rp__guarded_verify(const struct rp__guarded *memory)
{
    if (memory->data == NULL)
        return;
    verify_redzone(memory, memory->data + memory->length, tail_size(memory));
    verify_redzone(memory, memory->data - page_size(), page_size());
}

/* The offset of the first page that is in memory, or SIZE_MAX. A read of fresh private memory maps
 * a page as a write does, so this shows both. */
static size_t first_touched(const struct rp__guarded *memory)
{
    static unsigned char resident[PAGES_PER_QUERY];
    const size_t page = page_size();
    for (size_t at = 0; at < memory->length; at += PAGES_PER_QUERY * page) {
        const size_t length = RP__MIN(memory->length - at, PAGES_PER_QUERY * page);
        if (mincore(memory->data + at, length, resident) != 0)
            break;
        for (size_t i = 0; i * page < length; i++)
            if ((resident[i] & 1) != 0)
                return at + i * page;
    }
    return SIZE_MAX;
}

static void verify_untouched(const struct rp__guarded *memory)
{
    const size_t offset = first_touched(memory);
    if (offset != SIZE_MAX)
        rp__report(RP__MISTAKE_USE_AFTER_DESTROY, "Allocated", memory->site,
                   "MR %u, %zu bytes at %p: the program used the page at offset %zu after it had "
                   "destroyed the region",
                   memory->id, memory->length, (void *)memory->data, offset);
}

void rp__guarded_destroy(const struct rp__guarded *memory)
{
    rp__guarded_verify(memory);
    guarded_count--;
    /* Peers may keep the file mapped a while longer, but need not keep its pages. */
    madvise(memory->data, memory->length, MADV_REMOVE);
    const bool replaced = map_private(memory->data, memory->length) != NULL;
    madvise(memory->data, memory->length, MADV_NOHUGEPAGE);
    pthread_mutex_lock(&mutex);
    /* Under mlockall() the new pages are in memory already, and would seem to have been used. */
    if (replaced && first_touched(memory) == SIZE_MAX) {
        struct rp__guarded *slot = &quarantine[quarantined % QUARANTINE_LENGTH];
        if (quarantined++ >= QUARANTINE_LENGTH) {
            verify_untouched(slot);
            unmap(slot);
        }
        *slot = *memory;
        check_forbid(memory->data, rp__whole_pages(memory->length));
    } else {
        unmap(memory);
    }
    pthread_mutex_unlock(&mutex);
}

void rp__quarantine_verify(void)
{
    pthread_mutex_lock(&mutex);
    for (uint32_t i = 0; i < RP__MIN(quarantined, QUARANTINE_LENGTH); i++)
        verify_untouched(&quarantine[i]);
    pthread_mutex_unlock(&mutex);
}
