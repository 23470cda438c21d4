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
#include <unistd.h>

#define SCIF_PROT_ALL (SCIF_PROT_READ | SCIF_PROT_WRITE)
#define SCIF_MAP_FIXED 0x10
/* Where the driver starts, which catches a caller that keeps fewer than 64 bits. */
#define FIRST_OFFSET (INT64_C(1) << 62)

struct mapping {
    struct mapping *next;
    struct endpoint *endpoint;
    void *base;
    size_t length;
};

static struct mapping *mappings;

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

static int64_t add_window(struct endpoint *endpoint, uintptr_t addr, size_t length, int prot)
{
    struct side *own = endpoint->own;
    uint32_t slot = 0;
    while (slot < own->slots_used && own->windows[slot].offset != 0)
        slot++;
    if (slot == WINDOWS_MAX)
        return -ENOMEM;
    struct window *window = &own->windows[slot];
    window->length = length;
    window->prot = prot;
    int error = find_pages(addr, window);
    if (error == 0)
        error = pin_pages(window);
    if (error != 0)
        return error;
    /* A gap after each window turns an overrun into ENXIO. */
    const int64_t offset = FIRST_OFFSET + endpoint->offsets_used;
    endpoint->offsets_used += (int64_t)length + PAGE;
    window->offset = offset;
    if (slot == own->slots_used)
        own->slots_used++;
    return offset;
}

static int check_pages(uint64_t start, size_t length)
{
    return length == 0 || start % PAGE != 0 || length % PAGE != 0 ? -EINVAL : 0;
}

static int check_prot(int prot)
{
    return prot == 0 || (prot & ~SCIF_PROT_ALL) != 0 ? -EINVAL : 0;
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

/* Copies out the window that holds the whole range, and returns its slot or -ENXIO. */
static int find_window(const struct side *side, off_t offset, size_t length, struct window *copy)
{
    for (uint32_t slot = 0; slot < side->slots_used; slot++) {
        const struct window *window = &side->windows[slot];
        const int64_t start = window->offset;
        if (start == 0 || offset < start)
            continue;
        memcpy(copy, window, sizeof(*copy));
        const uint64_t skipped = (uint64_t)(offset - start);
        if (skipped < copy->length && length <= copy->length - skipped && window->offset == start)
            return (int)slot;
    }
    return -ENXIO;
}

static int unregister_window(struct endpoint *endpoint, off_t offset, size_t length)
{
    struct window window;
    const int slot = find_window(endpoint->own, offset, length, &window);
    if (slot < 0 || window.length != length)
        return -ENXIO;
    endpoint->own->windows[slot].offset = 0;
    endpoint->own->removals++;
    close(window.fd);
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

/* Returns the address, or a negative errno value. */
static int64_t map_remote(const struct endpoint *endpoint, const struct window *window,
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
        void *base = mmap(NULL, length, prot, MAP_SHARED, fd, start);
        result = base != MAP_FAILED ? (int64_t)(uintptr_t)base : -ENOMEM;
        if (base != MAP_FAILED)
            madvise(base, length, MADV_DONTFORK);
    } else {
        /* It was unregistered just now, or its process is on the way out. */
        struct window again;
        result = find_window(endpoint->peer, offset, length, &again) < 0 ? -ENXIO : -ECONNRESET;
    }
    if (fd >= 0)
        close(fd);
    return result;
}

static int64_t add_mapping(struct endpoint *endpoint, off_t offset, size_t length, int prot)
{
    struct window window;
    if (find_window(endpoint->peer, offset, length, &window) < 0)
        return -ENXIO;
    if ((prot & ~window.prot) != 0)
        return -EPERM;
    struct mapping *mapping = malloc(sizeof(*mapping));
    const int64_t base =
        mapping != NULL ? map_remote(endpoint, &window, offset, length, prot) : -ENOMEM;
    if (base < 0) {
        free(mapping);
        return base;
    }
    *mapping = (struct mapping){mappings, endpoint, (void *)(uintptr_t)base, length};
    mappings = mapping;
    endpoint->mappings++;
    return base;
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
    mapping->endpoint->mappings--;
    release_if_unused(mapping->endpoint);
    free(mapping);
    return (int)unlock_library(0);
}

static void drop_views(struct endpoint *endpoint, bool all)
{
    for (struct view **link = &endpoint->views; *link != NULL;) {
        struct view *view = *link;
        if (!all && endpoint->peer->windows[view->slot].offset == view->offset) {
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
        if (own->windows[slot].offset != 0)
            close(own->windows[slot].fd);
    }
}

static int find_view(struct endpoint *endpoint, int slot, const struct window *window,
                     struct view **view)
{
    for (*view = endpoint->views; *view != NULL; *view = (*view)->next) {
        if ((*view)->offset == window->offset)
            return 0;
    }
    *view = malloc(sizeof(**view));
    const int64_t base =
        *view != NULL ? map_remote(endpoint, window, window->offset, window->length, SCIF_PROT_ALL)
                      : -ENOMEM;
    if (base < 0) {
        free(*view);
        *view = NULL;
        return (int)base;
    }
    **view = (struct view){endpoint->views, (uint32_t)slot, window->offset, window->length,
                           (uint8_t *)(uintptr_t)base};
    endpoint->views = *view;
    return 0;
}

int reach_remote(struct endpoint *endpoint, off_t offset, size_t length, int prot, uint8_t **at)
{
    /* Pages stay pinned while a transfer may still use them. */
    const uint32_t removals = endpoint->peer->removals;
    if (removals != endpoint->removals_seen && endpoint->transfer_count == 0) {
        endpoint->removals_seen = removals;
        drop_views(endpoint, false);
    }
    struct window window;
    const int slot = find_window(endpoint->peer, offset, length, &window);
    if (slot < 0)
        return slot;
    if ((window.prot & prot) == 0)
        return -EPERM;
    struct view *view = NULL;
    const int error = find_view(endpoint, slot, &window, &view);
    if (view != NULL)
        *at = view->base + (offset - view->offset);
    return error;
}
