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
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <rdmaproxy/memory.h>

#include "base/api.h"
#include "base/fd.h"
#include "base/range_tree.h"
#include "base/remap.h"
#include "base/sleep.h"
#include "base/thread.h"
#include "config/settings.h"
#include "core/maps.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#define HUGE_PAGE ((uintptr_t)2 << 20)
#define FILE_SIZE (UINT64_C(1) << 57) /* the largest address space */
#define STACK_MARGIN 8192

/* The range tree can pick out ranges with this right, so it marks the pinned claims. */
#define PINNED RP_ACCESS_LOCAL_WRITE

/* Regions of the same kind on the same pages share a claim. */
struct rp__page_claim {
    struct rp__range range; /* on page boundaries; its `access` is PINNED or 0 */
    uint32_t users;
    /* It may be the last claim on a moved page. Releasing any other has nothing to move back. */
    bool keeps_moved;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__range *claims;
static size_t keepers;                        /* claims with `keeps_moved` */
static struct rp__remap_job job = {.fd = -1}; /* the file is open while a page may be in it */
static struct stat identity;                  /* of that file */
static bool stranded;                         /* some moved pages have no claim */
static bool following_fork;

static rp_status open_maps(FILE **maps)
{
    *maps = rp__maps_open();
    return *maps != NULL
               ? RP_OK
               : rp__fail_errno(errno, "cannot move pages without /proc/thread-self/maps");
}

/* A device in this process may map the file elsewhere too. */
static bool is_moved(const struct rp__map *map)
{
    return job.fd >= 0 && map->device == identity.st_dev && map->inode == identity.st_ino &&
           map->offset == map->start;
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

/* Goes up through a moved mapping, and lists the gaps between the claims. */
struct gap_search {
    uintptr_t at;
    int protection;
    rp_status status;
};

static void add_gap(struct gap_search *search, uintptr_t end)
{
    if (search->status == RP_OK && search->at < end)
        search->status = add_range(search->at, end, search->protection);
}

static void pass_claim(struct rp__range *claim, void *argument)
{
    struct gap_search *search = argument;
    add_gap(search, claim->start);
    search->at = RP__MAX(search->at, claim->end);
}

/* Lists the moved pages of a range that no claim covers. */
static rp_status list_moved(uintptr_t start, uintptr_t end, bool only_pinned)
{
    FILE *maps = NULL;
    rp_status status = open_maps(&maps);
    struct rp__map map;
    for (uintptr_t at = start;
         status == RP_OK && at < end && rp__maps_next(maps, at, &map) && map.start < end;
         at = map.end) {
        if (!is_moved(&map))
            continue;
        const uintptr_t last = RP__MIN(map.end, end);
        struct gap_search search = {RP__MAX(map.start, at), map.protection, RP_OK};
        rp__range_each_overlapping(claims, search.at, last, only_pinned, pass_claim, &search);
        add_gap(&search, last);
        status = search.status;
    }
    if (maps != NULL)
        fclose(maps);
    return status;
}

static void keep_moved(struct rp__range *range, void *unused)
{
    (void)unused;
    struct rp__page_claim *claim = RP__CONTAINER(range, struct rp__page_claim, range);
    keepers += !claim->keeps_moved;
    claim->keeps_moved = true;
}

/* Pages that a claim covers stay moved, and that claim then keeps the file open. */
static rp_status move_back(uintptr_t start, uintptr_t end)
{
    if (job.fd < 0)
        return RP_OK;
    if (stranded) {
        start = 0;
        end = UINTPTR_MAX;
    }
    rp__range_each_overlapping(claims, start, end, false, keep_moved, NULL);
    rp_status status = list_moved(start, end, false);
    if (status == RP_OK)
        status = rp__remap_to_private(&job);
    clear_ranges();
    stranded = status != RP_OK;
    if (!stranded && keepers == 0)
        rp__fd_close(&job.fd);
    return status;
}

/* Pinned pages are left for the child to copy, since a peer's write to the parent's stand-in pages
 * would be lost. */
static void before_fork(void)
{
    following_fork = job.fd >= 0 && list_moved(0, UINTPTR_MAX, true) == RP_OK;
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
    claims = NULL;
    keepers = 0;
    if (job.fd >= 0 &&
        (list_moved(0, UINTPTR_MAX, false) != RP_OK || rp__remap_to_copy(&job) != RP_OK))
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
static int find_sealed_file(const struct rp__map *map)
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
            (fstat(found, &file) != 0 || file.st_dev != map->device || file.st_ino != map->inode))
            rp__fd_close(&found);
    }
    if (folder != NULL)
        closedir(folder);
    return found;
}

/* A page that has been moved splits the stack for good, and only the lowest part grows. */
static bool stack_grows_from(const struct rp__map *map)
{
    unsigned char resident;
    return map->stack &&
           mincore((void *)(map->start - (uintptr_t)getpagesize()), 1, &resident) != 0;
}

static rp_status add_private(const struct rp__map *map, const struct rp__range *claim)
{
    const uintptr_t start = RP__MAX(map->start, claim->start);
    const uintptr_t end = RP__MIN(map->end, claim->end);
    if ((map->protection & PROT_EXEC) != 0 || (start == map->start && stack_grows_from(map)))
        return rp_fail(RP_ERR_BAD_MEMORY,
                       "cannot move the page at 0x%" PRIxPTR ": it is %s; use other memory", start,
                       map->stack ? "executable, or where the stack grows" : "executable");
    if (rp__range_find_spanning(claims, end - 1, start + 1, true) != NULL)
        return rp_fail(
            RP_ERR_BUSY,
            "cannot move %s at 0x%" PRIxPTR
            ": a region without RP_ACCESS_MOVE_PAGES shares a page, and its device could lose a "
            "write; destroy it first, or give the buffers pages of their own",
            rp__size_text(end - start).text, start);
    return add_range(start, end, map->protection);
}

/* Lists the private pages of a range, unless it meets a `foreign` shared mapping. */
static rp_status list_private(const struct rp__range *claim, struct rp__map *foreign)
{
    /* The main stack grows only from an ordinary page, so make sure that one lies below any buffer
     * of the caller's. */
    volatile char margin[STACK_MARGIN];
    margin[0] = 0;
    (void)margin[0];

    FILE *maps = NULL;
    rp_status status = open_maps(&maps);
    struct rp__map map;
    for (uintptr_t at = claim->start; status == RP_OK && !foreign->shared && at < claim->end &&
                                      rp__maps_next(maps, at, &map) && map.start < claim->end;
         at = map.end) {
        if (is_moved(&map))
            continue;
        if (map.shared)
            *foreign = map;
        else
            status = add_private(&map, claim);
    }
    if (maps != NULL)
        fclose(maps);
    return status;
}

static rp_status move(const struct rp__range *claim, int *fd)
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
        *claim =
            (struct rp__page_claim){.range = {.start = (uintptr_t)addr & ~(page - 1),
                                              .end = rp__align_up((uintptr_t)addr + length, page),
                                              .access = pinned ? PINNED : 0}};
    return claim;
}

/* Takes `made`, and returns the claim that stands for it. */
static struct rp__page_claim *add_claim(struct rp__page_claim *made)
{
    struct rp__range *equal = rp__range_find_equal(claims, &made->range);
    struct rp__page_claim *claim =
        equal != NULL ? RP__CONTAINER(equal, struct rp__page_claim, range) : made;
    if (equal != NULL)
        free(made);
    else
        claims = rp__range_insert(claims, &made->range);
    claim->users++;
    return claim;
}

rp_status rp__pages_share(const void *addr, size_t length, struct rp__page_file *file,
                          struct rp__page_claim **claim)
{
    struct rp__page_claim *made = new_claim(addr, length, false);
    if (made == NULL)
        return RP_ERR_NO_MEMORY;
    lock();
    struct rp__map foreign = {0};
    rp_status status = list_private(&made->range, &foreign);
    if (status == RP_OK && !foreign.shared)
        status = move(&made->range, &file->fd);
    clear_ranges();
    if (status != RP_OK) {
        const struct rp__saved_error error = rp__save_error();
        move_back(made->range.start, made->range.end);
        rp_fail(status, "%s", error.text);
    } else if (!foreign.shared) {
        file->offset = (uintptr_t)addr;
        *claim = add_claim(made);
        keep_moved(&(*claim)->range, NULL);
        made = NULL;
    } else if (foreign.start <= made->range.start && made->range.end <= foreign.end) {
        file->fd = find_sealed_file(&foreign);
        file->offset = foreign.offset + ((uintptr_t)addr - foreign.start);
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
    *claim = add_claim(*claim);
    rp__unlock_uncancellable(&mutex);
    return RP_OK;
}

static rp_status remove_claim(struct rp__page_claim *claim)
{
    const struct rp__page_claim removed = *claim;
    claims = rp__range_remove(claims, &claim->range);
    free(claim);
    keepers -= removed.keeps_moved;
    if (!removed.keeps_moved && !stranded)
        return RP_OK;
    return move_back(removed.range.start, removed.range.end);
}

void rp__pages_release(struct rp__page_claim *claim)
{
    if (claim == NULL)
        return;
    lock();
    const rp_status status = --claim->users == 0 ? remove_claim(claim) : RP_OK;
    rp__unlock_uncancellable(&mutex);
    if (status != RP_OK)
        RP_LOG(RP_LOG_WARN, "pages stay shared until another region is destroyed: %s",
               rp_last_error());
}
