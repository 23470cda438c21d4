#include "link/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* Maps the file, or reserves address space if `fd` is -1. It goes at `at` unless that is null. */
static uint8_t *map_unlocked(uint8_t *at, size_t size, int fd, off_t start, bool would_lock)
{
    const int protection = fd < 0 ? PROT_NONE : PROT_READ | PROT_WRITE;
    const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    if (!would_lock)
        return mmap(at, size, protection, flags | (at != NULL ? MAP_FIXED : 0), fd, start);
    /* mlockall(MCL_FUTURE) locks what mmap() makes, but not what mremap() adds to an unlocked
     * mapping. */
    const size_t page = rp__whole_pages(1);
    void *seed = mmap(NULL, page, protection, flags, fd, start);
    if (seed == MAP_FAILED)
        return seed;
    munlock(seed, page);
    void *grown = mremap(seed, page, size, MREMAP_MAYMOVE | (at != NULL ? MREMAP_FIXED : 0), at);
    if (grown == MAP_FAILED)
        munmap(seed, page);
    return grown;
}

/* Aligned to a huge page, because only then can the kernel map one with a single entry. */
static rp_status map_shared(int fd, off_t start, size_t size, uint8_t **base)
{
    const bool would_lock = rp__locks_all_memory();
    const size_t slack = size >= RP__HUGE_PAGE ? RP__HUGE_PAGE : 0;
    uint8_t *room = slack == 0 ? NULL : map_unlocked(NULL, size + slack, -1, 0, would_lock);
    if (room == MAP_FAILED)
        return rp__fail_errno(errno, "cannot map %s of shared memory", rp__size_text(size).text);
    const size_t lead = rp__align_up((uintptr_t)room, RP__HUGE_PAGE) - (uintptr_t)room;
    uint8_t *mapped = map_unlocked(room != NULL ? room + lead : NULL, size, fd, start, would_lock);
    if (mapped == MAP_FAILED) {
        const int error = errno;
        if (room != NULL)
            munmap(room, size + slack);
        return rp__fail_errno(error, "cannot map %s of shared memory", rp__size_text(size).text);
    }
    if (lead != 0)
        munmap(room, lead);
    if (slack != 0)
        munmap(mapped + size, slack - lead);
    madvise(mapped, size, MADV_DONTDUMP);
    *base = mapped;
    return RP_OK;
}

rp_status rp__segment_mark_used(uint8_t *start, size_t length)
{
    madvise(start, length, MADV_DODUMP);
    if (rp__locks_all_memory() && mlock(start, length) != 0)
        return rp__fail_errno(errno, "cannot lock %s of shared memory", rp__size_text(length).text);
    return RP_OK;
}

static rp_status size_and_seal(int fd, size_t size)
{
    /* Growing a file past the limit raises SIGXFSZ, which would end the host process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
        return rp_fail(RP_ERR_NO_RESOURCES,
                       "cannot create %s of shared memory: RLIMIT_FSIZE is %s; raise it with "
                       "`ulimit -f unlimited`",
                       rp__size_text(size).text, rp__size_text(limit.rlim_cur).text);
    if (ftruncate(fd, (off_t)size) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return rp__fail_errno(errno, "cannot create %s of shared memory", rp__size_text(size).text);
    return RP_OK;
}

rp_status rp__segment_create(const char *label, size_t size, struct rp__segment *segment)
{
    const int fd = rp__fd_adopt(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0 && (errno == EPERM || errno == ENOSYS || errno == EACCES))
        return rp_fail(RP_ERR_PERMISSION, "cannot create shared memory: memfd_create is blocked; "
                                          "allow it in the seccomp profile");
    if (fd < 0)
        return rp__fail_errno(errno, "cannot create shared memory");
    size = rp__whole_pages(size);
    uint8_t *base = NULL;
    rp_status status = size_and_seal(fd, size);
    if (status == RP_OK)
        status = map_shared(fd, 0, size, &base);
    if (status != RP_OK) {
        close(fd);
        return status;
    }
    *segment = (struct rp__segment){.base = base, .size = size, .fd = fd};
    return RP_OK;
}

rp_status rp__segment_map_sealed(int fd, uint64_t start, size_t size, uint8_t **base)
{
    if (fd == RP__FD_LOST)
        return rp__fail_errno(EMFILE, "cannot take a descriptor from the peer");
    struct stat file;
    const int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &file) != 0 || size == 0 ||
        start > (uint64_t)file.st_size || size > rp__whole_pages((uint64_t)file.st_size - start))
        return rp_fail(RP_ERR_PROTOCOL,
                       "cannot map %s of the peer's memory: it is not a sealed memfd of that size",
                       rp__size_text(size).text);
    return map_shared(fd, (off_t)start, rp__whole_pages(size), base);
}

void rp__segment_destroy(struct rp__segment *segment)
{
    if (segment->base == NULL)
        return;
    munmap(segment->base, segment->size);
    close(segment->fd);
    segment->base = NULL;
}

void rp__segment_discard(const struct rp__segment *segment, size_t offset, size_t length)
{
    if (fallocate(segment->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
                  (off_t)length) != 0 &&
        madvise(segment->base + offset, length, MADV_REMOVE) != 0)
        __builtin_memset(segment->base + offset, 0, length);
}

void rp__segment_make_huge(uint8_t *start, size_t length)
{
    /* The kernel collapses only ranges that have a page already. */
    for (size_t at = 0; at + RP__HUGE_PAGE <= length; at += RP__HUGE_PAGE) {
        (void)*(volatile uint8_t *)(start + at);
        if (madvise(start + at, RP__HUGE_PAGE, MADV_COLLAPSE) != 0)
            return;
    }
}
