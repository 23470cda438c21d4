#include "core/maps.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* PROCMAP_QUERY of <linux/fs.h>, which older headers lack. */
struct procmap {
    uint64_t size;
    uint64_t query;
    uint64_t address;
    uint64_t start;
    uint64_t end;
    uint64_t flags;
    uint64_t page_size;
    uint64_t offset;
    uint64_t inode;
    uint32_t major_number;
    uint32_t minor_number;
    uint32_t name_size;
    uint32_t build_id_size;
    uint64_t name;
    uint64_t build_id;
};
#define QUERY_MAPS _IOWR('f', 17, struct procmap)
#define QUERY_THIS_OR_NEXT 0x10U
#define FLAG_READ 0x1U
#define FLAG_WRITE 0x2U
#define FLAG_EXECUTE 0x4U
#define FLAG_SHARED 0x8U

#define STACK_NAME "[stack]"

FILE *rp__maps_open(void)
{
    /* /proc/self is the main thread's, and its list is empty once that thread has exited. */
    return fopen("/proc/thread-self/maps", "re");
}

static int protection_of(bool reads, bool writes, bool executes)
{
    return (reads ? PROT_READ : 0) | (writes ? PROT_WRITE : 0) | (executes ? PROT_EXEC : 0);
}

/* It is a query of its own, because a name that does not fit fails the whole query. */
static bool is_stack(FILE *maps, uintptr_t at)
{
    char name[sizeof STACK_NAME] = "";
    struct procmap query = {
        .size = sizeof query, .address = at, .name_size = sizeof name, .name = (uintptr_t)name};
    return syscall(SYS_ioctl, fileno(maps), QUERY_MAPS, &query) == 0 &&
           strcmp(name, STACK_NAME) == 0;
}

bool rp__maps_are_searchable(void)
{
    static _Atomic int known; /* 0 until probed, then 1 or -1 */
    if (atomic_load_explicit(&known, memory_order_relaxed) == 0) {
        FILE *maps = rp__maps_open();
        if (maps == NULL)
            return false;
        struct procmap first = {.size = sizeof first, .query = QUERY_THIS_OR_NEXT};
        const bool works = syscall(SYS_ioctl, fileno(maps), QUERY_MAPS, &first) == 0;
        fclose(maps);
        atomic_store_explicit(&known, works ? 1 : -1, memory_order_relaxed);
    }
    return atomic_load_explicit(&known, memory_order_relaxed) > 0;
}

/* Lines read "start-end rwxp offset major:minor inode name", in rising order. */
static bool read_line(FILE *maps, struct rp__map *map)
{
    char text[256];
    if (fgets(text, sizeof text, maps) == NULL)
        return false;
    for (int skipped = strchr(text, '\n') != NULL ? '\n' : 0; skipped != '\n' && skipped != EOF;)
        skipped = getc(maps);
    char *rest = text;
    map->start = strtoull(rest, &rest, 16);
    map->end = strtoull(rest + 1, &rest, 16);
    map->protection = protection_of(rest[1] == 'r', rest[2] == 'w', rest[3] == 'x');
    map->shared = rest[4] == 's';
    map->offset = strtoull(rest + 5, &rest, 16);
    const unsigned major_number = (unsigned)strtoul(rest, &rest, 16);
    map->device = makedev(major_number, (unsigned)strtoul(rest + 1, &rest, 16));
    map->inode = strtoull(rest, &rest, 10);
    map->stack = strcmp(rest + strspn(rest, " "), STACK_NAME "\n") == 0;
    return true;
}

bool rp__maps_next(FILE *maps, uintptr_t at, struct rp__map *map)
{
    struct procmap found = {.size = sizeof found, .query = QUERY_THIS_OR_NEXT, .address = at};
    if (syscall(SYS_ioctl, fileno(maps), QUERY_MAPS, &found) == 0) {
        *map = (struct rp__map){
            .start = found.start,
            .end = found.end,
            .protection = protection_of(found.flags & FLAG_READ, found.flags & FLAG_WRITE,
                                        found.flags & FLAG_EXECUTE),
            .shared = (found.flags & FLAG_SHARED) != 0,
            .stack = found.inode == 0 && is_stack(maps, found.start),
            .offset = found.offset,
            .device = makedev(found.major_number, found.minor_number),
            .inode = found.inode,
        };
        return true;
    }
    if (errno == ENOENT)
        return false;
    while (read_line(maps, map)) {
        if (map->end > at)
            return true;
    }
    return false;
}
