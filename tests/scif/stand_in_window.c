/* Registered windows, and mappings of the peer's. */
#include "scif/stand_in.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SCIF_PROT_ALL (SCIF_PROT_READ | SCIF_PROT_WRITE)
#define SCIF_MAP_FIXED 0x10
/* Where the driver starts, which catches a caller that keeps fewer than 64 bits. */
#define FIRST_OFFSET (INT64_C(1) << 62)

struct mapping {
    struct mapping *next;
    struct endpoint *endpoint;
    uint8_t *base;
    off_t offset;
    size_t length;
};

static struct mapping *mappings;

bool overlaps_mapping(const void *addr, size_t length)
{
    const uintptr_t start = (uintptr_t)addr;
    for (const struct mapping *mapping = mappings; mapping != NULL; mapping = mapping->next) {
        const uintptr_t base = (uintptr_t)mapping->base;
        if (start < base + mapping->length && base < start + length)
            return true;
    }
    return false;
}

void forget_mappings(void)
{
    while (mappings != NULL) {
        struct mapping *mapping = mappings;
        mappings = mapping->next;
        mapping->endpoint->users--;
        release_if_unused(mapping->endpoint);
        free(mapping);
    }
}

/* Sets the window's inode and file offset. Lines read "start-end perms offset device inode name".
 */
static int find_pages(uintptr_t addr, struct window *window)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (maps == NULL)
        return -ENOMEM;
    int error = -EFAULT;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, maps) > 0;) {
        char *rest = line;
        const uintptr_t start = strtoull(rest, &rest, 16);
        const uintptr_t end = strtoull(rest + 1, &rest, 16);
        if (addr < start || addr >= end)
            continue;
        const bool is_shared_memfd = rest[4] == 's' && strstr(rest, "/memfd:") != NULL;
        window->file_offset = strtoull(rest + 5, &rest, 16) + (addr - start);
        window->inode = strtoull(strchrnul(rest + 1, ' '), NULL, 10);
        error = is_shared_memfd ? 0 : -ENOTSUP;
        break;
    }
    free(line);
    fclose(maps);
    return error;
}

static bool is_windows_file(int fd, const struct window *window)
{
    struct stat file;
    return fstat(fd, &file) == 0 && file.st_ino == window->inode && fcntl(fd, F_GET_SEALS) >= 0 &&
           window->file_offset + window->length <= (uint64_t)file.st_size;
}

/* A descriptor of its own pins the pages, whatever the caller does with the mapping. */
static int pin_pages(struct window *window)
{
    DIR *folder = opendir("/proc/self/fd");
    if (folder == NULL)
        return -ENOMEM;
    int error = -EFAULT;
    for (const struct dirent *entry; error == -EFAULT && (entry = readdir(folder)) != NULL;) {
        const int fd = (int)strtol(entry->d_name, NULL, 10);
        char target[sizeof("/memfd:")] = "";
        /* By name first: the other descriptors are not ours to touch. */
        struct stat file;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof(target) - 1) < 0 ||
            strcmp(target, "/memfd:") != 0 ||
            fstatat(dirfd(folder), entry->d_name, &file, 0) != 0 || file.st_ino != window->inode ||
            !is_windows_file(fd, window))
            continue;
        window->fd = openat(dirfd(folder), entry->d_name, O_RDWR | O_CLOEXEC);
        error = window->fd >= 0 ? 0 : -ENOMEM;
    }
    closedir(folder);
    return error;
}

static bool is_usable(const struct window *window)
{
    return window->serial != 0 && (!window->unregistered || window->mappings != 0);
}

void reap_windows(struct endpoint *endpoint)
{
    struct side *own = endpoint->own;
    for (uint32_t slot = 0; endpoint->unregistered_windows != 0 && slot < own->slots_used; slot++) {
        struct window *window = &own->windows[slot];
        if (window->serial == 0 || is_usable(window))
            continue;
        window->serial = 0;
        own->removals++;
        endpoint->unregistered_windows--;
        close(window->fd);
    }
}

/* Like the driver, it packs windows together and reuses the lowest gap. */
static int64_t free_offset(const struct side *own, size_t length)
{
    int64_t offset = FIRST_OFFSET;
    for (bool moved = true; moved;) {
        moved = false;
        for (uint32_t slot = 0; slot < own->slots_used; slot++) {
            const struct window *window = &own->windows[slot];
            const int64_t end = window->offset + (int64_t)window->length;
            if (window->serial != 0 && offset < end && window->offset < offset + (int64_t)length) {
                offset = end;
                moved = true;
            }
        }
    }
    return offset;
}

static int64_t add_window(struct endpoint *endpoint, uintptr_t addr, size_t length, int prot)
{
    struct side *own = endpoint->own;
    uint32_t slot = 0;
    while (slot < own->slots_used && own->windows[slot].serial != 0)
        slot++;
    if (slot == WINDOWS_MAX)
        return -ENOMEM;
    struct window *window = &own->windows[slot];
    window->length = length;
    window->prot = prot;
    int error = overlaps_mapping((void *)addr, length) ? -EFAULT : find_pages(addr, window);
    if (error == 0)
        error = pin_pages(window);
    if (error != 0)
        return error;
    /* Pinning makes every page resident. */
    if (fallocate(window->fd, FALLOC_FL_KEEP_SIZE, (off_t)window->file_offset, (off_t)length) !=
            0 &&
        errno != EINTR) {
        close(window->fd);
        return -ENOMEM;
    }
    window->offset = free_offset(own, length);
    window->unregistered = false;
    window->mappings = 0;
    window->serial = ++endpoint->windows_made;
    if (slot == own->slots_used)
        own->slots_used++;
    return window->offset;
}

static int check_pages(uint64_t start, size_t length)
{
    return length == 0 || start % PAGE != 0 || length % PAGE != 0 ? -EINVAL : 0;
}

static int check_prot(int prot)
{
    return (prot & ~SCIF_PROT_ALL) != 0 ? -EINVAL : 0;
}

off_t scif_register(int endpoint, void *addr, size_t length, off_t at, int prot, int flags)
{
    (void)at; /* only a hint without SCIF_MAP_FIXED */
    lock_library();
    if (check_pages((uintptr_t)addr, length) != 0 || check_prot(prot) != 0 || flags != 0)
        return unlock_library(flags == SCIF_MAP_FIXED ? -ENOTSUP : -EINVAL);
    struct endpoint *found = NULL;
    const int error = find_live(endpoint, &found);
    return unlock_library(error != 0 ? error : add_window(found, (uintptr_t)addr, length, prot));
}

/* Copies out the window that holds the offset, and returns its slot or -ENXIO. */
static int find_window(const struct side *side, off_t offset, struct window *copy)
{
    for (uint32_t slot = 0; slot < side->slots_used; slot++) {
        const struct window *window = &side->windows[slot];
        const uint64_t serial = window->serial;
        if (serial == 0 || !is_usable(window))
            continue;
        memcpy(copy, window, sizeof(*copy));
        if (offset >= copy->offset && (uint64_t)(offset - copy->offset) < copy->length &&
            window->serial == serial)
            return (int)slot;
    }
    return -ENXIO;
}

static off_t end_of(const struct window *window)
{
    return window->offset + (off_t)window->length;
}

int check_remote(const struct endpoint *endpoint, off_t offset, size_t length, int prot)
{
    struct window window;
    for (off_t at = offset; (size_t)(at - offset) < length; at = end_of(&window)) {
        if (find_window(endpoint->peer, at, &window) < 0)
            return -ENXIO;
        if ((prot & ~window.prot) != 0)
            return -EPERM;
    }
    return 0;
}

static int unregister_window(struct endpoint *endpoint, off_t offset, size_t length)
{
    struct window window;
    const int slot = find_window(endpoint->own, offset, &window);
    if (slot < 0 || window.offset != offset || window.length != length)
        return -ENXIO;
    endpoint->unregistered_windows += !window.unregistered;
    endpoint->own->windows[slot].unregistered = true;
    reap_windows(endpoint);
    return 0;
}

int scif_unregister(int endpoint, off_t offset, size_t length)
{
    lock_library();
    struct endpoint *found = NULL;
    int error = check_pages((uint64_t)offset, length);
    if (error == 0)
        error = find_live(endpoint, &found);
    return (int)unlock_library(error != 0 ? error : unregister_window(found, offset, length));
}

/* Maps part of one window at `at`, or anywhere if that is null. Returns the address, or a negative
 * errno value. */
static int64_t map_remote(const struct endpoint *endpoint, const struct window *window, void *at,
                          off_t offset, size_t length, int prot)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", endpoint->peer->pid, window->fd);
    const int fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return -ENOMEM;
    int64_t result = 0;
    if (fd >= 0 && is_windows_file(fd, window)) {
        const off_t start = (off_t)window->file_offset + (offset - window->offset);
        void *base = mmap(at, length, prot, MAP_SHARED | (at != NULL ? MAP_FIXED : 0), fd, start);
        result = base != MAP_FAILED ? (int64_t)(uintptr_t)base : -ENOMEM;
        if (base != MAP_FAILED)
            syscall(SYS_madvise, base, length, MADV_DONTFORK);
    } else {
        /* It was unregistered just now, or its process is on the way out. */
        struct window again;
        const bool present =
            find_window(endpoint->peer, offset, &again) >= 0 && again.serial == window->serial;
        result = present ? -ECONNRESET : -ENXIO;
    }
    if (fd >= 0)
        close(fd);
    return result;
}

/* Lets go of the windows behind the first `length` bytes of a mapping. */
static void release_windows(const struct mapping *mapping, size_t length)
{
    struct side *peer = mapping->endpoint->peer;
    struct window window;
    for (off_t at = mapping->offset; (size_t)(at - mapping->offset) < length;
         at = end_of(&window)) {
        const int slot = find_window(peer, at, &window);
        if (slot < 0)
            return;
        peer->windows[slot].mappings--;
    }
}

static int map_windows(const struct mapping *mapping, int prot)
{
    struct side *peer = mapping->endpoint->peer;
    for (size_t done = 0; done < mapping->length;) {
        const off_t at = mapping->offset + (off_t)done;
        struct window window;
        const int slot = find_window(peer, at, &window);
        const size_t left = slot < 0 ? 0 : (size_t)(end_of(&window) - at);
        const size_t piece = left < mapping->length - done ? left : mapping->length - done;
        const int64_t result = slot < 0 ? slot
                                        : map_remote(mapping->endpoint, &window,
                                                     mapping->base + done, at, piece, prot);
        if (result < 0) {
            release_windows(mapping, done);
            return (int)result;
        }
        peer->windows[slot].mappings++;
        done += piece;
    }
    return 0;
}

static int64_t add_mapping(struct endpoint *endpoint, off_t offset, size_t length, int prot)
{
    int error = check_remote(endpoint, offset, length, prot);
    if (error != 0)
        return error;
    uint8_t *base = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return -ENOMEM;
    const struct mapping made = {mappings, endpoint, base, offset, length};
    struct mapping *mapping = malloc(sizeof(*mapping));
    error = mapping != NULL ? map_windows(&made, prot) : -ENOMEM;
    if (error != 0 || mapping == NULL) {
        free(mapping);
        munmap(base, length);
        return error;
    }
    *mapping = made;
    mappings = mapping;
    endpoint->users++;
    return (int64_t)(uintptr_t)base;
}

void *scif_mmap(void *addr, size_t length, int prot, int flags, int endpoint, off_t offset)
{
    lock_library();
    struct endpoint *found = NULL;
    int64_t result = check_pages((uint64_t)offset, length);
    if (result == 0)
        result = addr != NULL || flags != 0 ? -ENOTSUP : check_prot(prot);
    if (result == 0)
        result = find_live(endpoint, &found);
    if (result == 0)
        result = add_mapping(found, offset, length, prot);
    return (void *)(intptr_t)unlock_library(result);
}

int scif_munmap(void *addr, size_t length)
{
    lock_library();
    struct mapping **link = &mappings;
    while (*link != NULL && ((*link)->base != addr || (*link)->length != length))
        link = &(*link)->next;
    struct mapping *mapping = *link;
    if (mapping == NULL)
        return (int)unlock_library(-EINVAL);
    *link = mapping->next;
    munmap(addr, length);
    release_windows(mapping, length);
    mapping->endpoint->users--;
    release_if_unused(mapping->endpoint);
    free(mapping);
    return (int)unlock_library(0);
}

static void drop_views(struct endpoint *endpoint, bool all)
{
    for (struct view **link = &endpoint->views; *link != NULL;) {
        struct view *view = *link;
        if (!all && endpoint->peer->windows[view->slot].serial == view->serial) {
            link = &view->next;
            continue;
        }
        *link = view->next;
        munmap(view->base, view->length);
        free(view);
    }
}

void drop_windows(struct endpoint *endpoint)
{
    drop_views(endpoint, true);
    struct side *own = endpoint->own;
    for (uint32_t slot = 0; slot < own->slots_used; slot++) {
        /* The peer may be about to look: it should find a connection reset, not a bad offset. */
        if (own->windows[slot].serial != 0)
            close(own->windows[slot].fd);
    }
}

static int find_view(struct endpoint *endpoint, int slot, const struct window *window,
                     struct view **view)
{
    for (*view = endpoint->views; *view != NULL; *view = (*view)->next) {
        if ((*view)->serial == window->serial)
            return 0;
    }
    *view = malloc(sizeof(**view));
    const int64_t base = *view != NULL ? map_remote(endpoint, window, NULL, window->offset,
                                                    window->length, SCIF_PROT_ALL)
                                       : -ENOMEM;
    if (base < 0) {
        free(*view);
        *view = NULL;
        return (int)base;
    }
    **view = (struct view){endpoint->views, (uint32_t)slot, window->serial, window->length,
                           (uint8_t *)(uintptr_t)base};
    endpoint->views = *view;
    return 0;
}

int64_t reach_remote(struct endpoint *endpoint, off_t offset, uint8_t **at)
{
    /* Pages stay pinned while a transfer may still use them. */
    const uint32_t removals = endpoint->peer->removals;
    if (removals != endpoint->removals_seen && endpoint->transfer_count == 0) {
        endpoint->removals_seen = removals;
        drop_views(endpoint, false);
    }
    struct window window;
    const int slot = find_window(endpoint->peer, offset, &window);
    if (slot < 0)
        return slot;
    struct view *view = NULL;
    const int error = find_view(endpoint, slot, &window, &view);
    if (view == NULL)
        return error;
    *at = view->base + (offset - window.offset);
    return end_of(&window) - offset;
}
