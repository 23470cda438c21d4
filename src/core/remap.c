/* Owns the claims and the file of moved pages, under `mutex`.
 *
 * One sparse memfd holds every moved page, at the offset that equals its address. So any range is
 * contiguous in the file, however regions overlap. The kernel's list of mappings is the only record
 * of what has moved, and stays right if a program unmaps memory before it destroys the region. */
#include "core/remap.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/api.h"
#include "base/fd.h"
#include "base/remap.h"
#include "base/sleep.h"
#include "base/thread.h"
#include "config/settings.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#define HUGE_PAGE ((uintptr_t)2 << 20)
#define FILE_SIZE (UINT64_C(1) << 57) /* the largest address space */
#define STACK_MARGIN 8192

struct rp__page_claim {
    struct rp__list node;
    uintptr_t start; /* both on page boundaries */
    uintptr_t end;
    bool pinned;
    /* It may be the last claim on a moved page. Releasing any other has nothing to move back. */
    bool keeps_moved;
};

struct map_line {
    struct rp__remap_range range;
    uint64_t offset;
    dev_t device;
    ino_t inode;
    bool shared;
    bool moved;
    bool stack;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list claims = {&claims, &claims};
static struct rp__remap_job job = {.fd = -1}; /* the file is open while any page is in it */
static struct stat identity;                  /* of that file */
static bool stranded;                         /* some moved pages have no claim */
static bool following_fork;

static rp_status open_maps(FILE **maps)
{
    *maps = fopen("/proc/thread-self/maps", "re");
    return *maps != NULL
               ? RP_OK
               : rp__fail_errno(errno, "cannot move pages without /proc/thread-self/maps");
}

/* Lines read "start-end rwxp offset major:minor inode name", in rising order. */
static bool read_map_line(FILE *maps, struct map_line *line)
{
    char text[256];
    if (fgets(text, sizeof text, maps) == NULL)
        return false;
    for (int skipped = strchr(text, '\n') != NULL ? '\n' : 0; skipped != '\n' && skipped != EOF;)
        skipped = getc(maps);
    char *rest = text;
    line->range.start = strtoull(rest, &rest, 16);
    line->range.end = strtoull(rest + 1, &rest, 16);
    line->range.protection = (rest[1] == 'r' ? PROT_READ : 0) | (rest[2] == 'w' ? PROT_WRITE : 0) |
                             (rest[3] == 'x' ? PROT_EXEC : 0);
    line->shared = rest[4] == 's';
    line->offset = strtoull(rest + 5, &rest, 16);
    const unsigned major_number = (unsigned)strtoul(rest, &rest, 16);
    line->device = makedev(major_number, (unsigned)strtoul(rest + 1, &rest, 16));
    line->inode = strtoull(rest, &rest, 10);
    line->stack = strcmp(rest + strspn(rest, " "), "[stack]\n") == 0;
    /* A device in this process may map the file elsewhere too. */
    line->moved = job.fd >= 0 && line->device == identity.st_dev &&
                  line->inode == identity.st_ino && line->offset == line->range.start;
    return true;
}

static rp_status add_range(uintptr_t start, uintptr_t end, int protection)
{
    struct rp__remap_range *ranges =
        realloc(job.ranges, rp__next_power_of_two(job.count + 1) * sizeof *ranges);
    if (ranges == NULL)
        return rp__fail_errno(ENOMEM, "cannot move pages");
    job.ranges = ranges;
    ranges[job.count++] = (struct rp__remap_range){start, end, protection};
    return RP_OK;
}

static void clear_ranges(void)
{
    free(job.ranges);
    job.ranges = NULL;
    job.count = 0;
}

/* The lowest claim that overlaps a range, or null. */
static const struct rp__page_claim *first_claim(uintptr_t start, uintptr_t end, bool only_pinned)
{
    const struct rp__page_claim *first = NULL;
    RP__LIST_EACH (node, &claims) {
        const struct rp__page_claim *claim = RP__CONTAINER(node, struct rp__page_claim, node);
        if ((claim->pinned || !only_pinned) && claim->start < end && claim->end > start &&
            (first == NULL || claim->start < first->start))
            first = claim;
    }
    return first;
}

/* Lists the moved pages of a range that no claim covers, and counts all that have moved. */
static rp_status list_moved(uintptr_t start, uintptr_t end, bool only_pinned, size_t *all_bytes)
{
    FILE *maps = NULL;
    rp_status status = open_maps(&maps);
    for (struct map_line line; status == RP_OK && read_map_line(maps, &line);) {
        if (!line.moved)
            continue;
        *all_bytes += line.range.end - line.range.start;
        const uintptr_t last = RP__MIN(line.range.end, end);
        for (uintptr_t at = RP__MAX(line.range.start, start); status == RP_OK && at < last;) {
            const struct rp__page_claim *claim = first_claim(at, last, only_pinned);
            if (claim == NULL || claim->start > at)
                status = add_range(at, claim != NULL ? claim->start : last, line.range.protection);
            at = claim != NULL ? claim->end : last;
        }
    }
    if (maps != NULL)
        fclose(maps);
    return status;
}

static rp_status move_back(uintptr_t start, uintptr_t end)
{
    if (job.fd < 0)
        return RP_OK;
    size_t left = 0;
    rp_status status = list_moved(stranded ? 0 : start, stranded ? UINTPTR_MAX : end, false, &left);
    if (status == RP_OK)
        status = rp__remap_to_private(&job);
    for (size_t i = 0; i < job.count; i++)
        left -= job.ranges[i].end - job.ranges[i].start;
    clear_ranges();
    stranded = status != RP_OK;
    if (!stranded && left == 0)
        rp__fd_close(&job.fd);
    return status;
}

/* Pinned pages are left for the child to copy, since a peer's write to the parent's stand-in pages
 * would be lost. */
static void before_fork(void)
{
    size_t bytes = 0;
    following_fork = job.fd >= 0 && list_moved(0, UINTPTR_MAX, true, &bytes) == RP_OK;
    if (following_fork)
        rp__remap_before_fork(&job);
}

static void in_parent(void)
{
    if (following_fork)
        rp__remap_after_fork(true);
    clear_ranges();
}

/* A child cannot use its parent's regions, so it starts with no claims. */
static void in_child(void)
{
    if (following_fork)
        rp__remap_after_fork(false);
    clear_ranges();
    rp__list_init(&claims);
    size_t bytes = 0;
    if (job.fd >= 0 &&
        (list_moved(0, UINTPTR_MAX, false, &bytes) != RP_OK || rp__remap_to_copy(&job) != RP_OK))
        RP_LOG(RP_LOG_ERROR, "a forked child shares moved pages with its parent: %s",
               rp_last_error());
    clear_ranges();
    rp__fd_close(&job.fd);
    stranded = false;
}

static void lock(void)
{
    static struct rp__fork_hook hook = {
        .mutex = &mutex, .before = before_fork, .in_parent = in_parent, .in_child = in_child};
    rp__on_fork(&hook);
    rp__lock_uncancellable(&mutex);
}

static rp_status open_file(void)
{
    /* Writing past the limit raises SIGXFSZ, which would end the host process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < FILE_SIZE)
        return rp_fail(RP_ERR_NO_RESOURCES,
                       "cannot move pages: RLIMIT_FSIZE is %s; raise it with `ulimit -f unlimited`",
                       rp__size_text(limit.rlim_cur).text);
    if (job.fd >= 0)
        return RP_OK;
    job.fd = rp__fd_adopt(memfd_create("rdmaproxy-moved", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (job.fd >= 0 && ftruncate(job.fd, (off_t)FILE_SIZE) == 0 &&
        fcntl(job.fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 &&
        fstat(job.fd, &identity) == 0)
        return RP_OK;
    rp__fd_close(&job.fd);
    return rp__fail_errno(errno, "cannot create shared memory for moved pages");
}

/* A new descriptor for a mapping's file, if that is a sealed memfd that is still open; else -1. */
static int find_sealed_file(const struct map_line *line)
{
    DIR *folder = opendir("/proc/thread-self/fd");
    int found = -1;
    for (const struct dirent *entry;
         folder != NULL && found < 0 && (entry = readdir(folder)) != NULL;) {
        /* Only memfds are duplicated: closing a copy of another file would drop its POSIX locks. */
        const int fd = (int)strtol(entry->d_name, NULL, 10);
        const int seals = fcntl(fd, F_GET_SEALS);
        struct stat file;
        found = seals > 0 && (seals & F_SEAL_SHRINK) != 0 ? rp__fd_dup(fd) : -1;
        if (found >= 0 &&
            (fstat(found, &file) != 0 || file.st_dev != line->device || file.st_ino != line->inode))
            rp__fd_close(&found);
    }
    if (folder != NULL)
        closedir(folder);
    return found;
}

static rp_status add_private(const struct map_line *line, const struct rp__page_claim *claim)
{
    const uintptr_t start = RP__MAX(line->range.start, claim->start);
    const uintptr_t end = RP__MIN(line->range.end, claim->end);
    if ((line->range.protection & PROT_EXEC) != 0 || (line->stack && start == line->range.start))
        return rp_fail(RP_ERR_BAD_MEMORY,
                       "cannot move the page at 0x%" PRIxPTR ": it is %s; use other memory", start,
                       line->stack ? "executable, or where the stack grows" : "executable");
    if (first_claim(start, end, true) != NULL)
        return rp_fail(
            RP_ERR_BUSY,
            "cannot move %s at 0x%" PRIxPTR
            ": a region without RP_ACCESS_MOVE_PAGES shares a page, and its device could lose a "
            "write; destroy it first, or give the buffers pages of their own",
            rp__size_text(end - start).text, start);
    return add_range(start, end, line->range.protection);
}

/* Lists the private pages of a range, unless it meets a `foreign` shared mapping. */
static rp_status list_private(const struct rp__page_claim *claim, struct map_line *foreign)
{
    /* The main stack grows only from an ordinary page, so make sure that one lies below any buffer
     * of the caller's. */
    volatile char margin[STACK_MARGIN];
    margin[0] = 0;
    (void)margin[0];

    FILE *maps = NULL;
    rp_status status = open_maps(&maps);
    for (struct map_line line; status == RP_OK && !foreign->shared && read_map_line(maps, &line) &&
                               line.range.start < claim->end;) {
        if (line.range.end <= claim->start || line.moved)
            continue;
        if (line.shared)
            *foreign = line;
        else
            status = add_private(&line, claim);
    }
    if (maps != NULL)
        fclose(maps);
    return status;
}

static rp_status move(const struct rp__page_claim *claim, int *fd)
{
    RP__TRY(open_file());
    RP__TRY(rp__remap_to_file(&job));
    *fd = rp__fd_dup(job.fd);
    if (*fd < 0)
        return rp__fail_errno(errno, "cannot move pages");
    const uintptr_t first = rp__align_up(claim->start, HUGE_PAGE);
    const uintptr_t last = claim->end & ~(HUGE_PAGE - 1);
    if (first < last && rp__setting(RP__SETTING_SHM_HUGE_PAGES) != 0)
        madvise((void *)first, last - first, MADV_COLLAPSE);
    return RP_OK;
}

/* Null, with an error message, if memory is short. */
static struct rp__page_claim *new_claim(const void *addr, size_t length, bool pinned)
{
    const uintptr_t page = (uintptr_t)getpagesize();
    struct rp__page_claim *claim = malloc(sizeof *claim);
    if (claim == NULL)
        rp__fail_errno(ENOMEM, "cannot make a region");
    else
        *claim = (struct rp__page_claim){.start = (uintptr_t)addr & ~(page - 1),
                                         .end = rp__align_up((uintptr_t)addr + length, page),
                                         .pinned = pinned,
                                         .keeps_moved = !pinned};
    return claim;
}

rp_status rp__pages_share(const void *addr, size_t length, struct rp__page_file *file,
                          struct rp__page_claim **claim)
{
    struct rp__page_claim *made = new_claim(addr, length, false);
    if (made == NULL)
        return RP_ERR_NO_MEMORY;
    lock();
    struct map_line foreign = {0};
    rp_status status = list_private(made, &foreign);
    if (status == RP_OK && !foreign.shared)
        status = move(made, &file->fd);
    clear_ranges();
    if (status != RP_OK) {
        const struct rp__saved_error error = rp__save_error();
        move_back(made->start, made->end);
        rp_fail(status, "%s", error.text);
    } else if (!foreign.shared) {
        file->offset = (uintptr_t)addr;
        rp__list_append(&claims, &made->node);
        *claim = made;
        made = NULL;
    } else if (foreign.range.start <= made->start && made->end <= foreign.range.end) {
        file->fd = find_sealed_file(&foreign);
        file->offset = foreign.offset + ((uintptr_t)addr - foreign.range.start);
    }
    rp__unlock_uncancellable(&mutex);
    free(made);
    return status;
}

rp_status rp__pages_pin(const void *addr, size_t length, struct rp__page_claim **claim)
{
    *claim = new_claim(addr, length, true);
    if (*claim == NULL)
        return RP_ERR_NO_MEMORY;
    lock();
    rp__list_append(&claims, &(*claim)->node);
    rp__unlock_uncancellable(&mutex);
    return RP_OK;
}

/* The claims that share pages with one that is released now keep those pages moved. */
static void pass_on_pages(const struct rp__page_claim *released)
{
    RP__LIST_EACH (node, &claims) {
        struct rp__page_claim *claim = RP__CONTAINER(node, struct rp__page_claim, node);
        claim->keeps_moved |= claim->start < released->end && claim->end > released->start;
    }
}

void rp__pages_release(struct rp__page_claim *claim)
{
    if (claim == NULL)
        return;
    lock();
    rp__list_remove(&claim->node);
    rp_status status = RP_OK;
    if (claim->keeps_moved || stranded) {
        pass_on_pages(claim);
        status = move_back(claim->start, claim->end);
    }
    rp__unlock_uncancellable(&mutex);
    free(claim);
    if (status != RP_OK)
        RP_LOG(RP_LOG_WARN, "pages stay shared until another region is destroyed: %s",
               rp_last_error());
}
