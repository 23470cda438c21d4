/* Reading this process's mappings. From Linux 6.11 the kernel finds each one that is asked for;
 * before that, all the lower ones are read too. One thread at a time uses a stream. */
#ifndef RP_CORE_MAPS_H
#define RP_CORE_MAPS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

struct rp__map {
    uintptr_t start;
    uintptr_t end;
    int protection; /* PROT_ bits */
    bool shared;
    bool stack; /* the main thread's */
    uint64_t offset;
    dev_t device;
    ino_t inode;
};

/* Null, with errno set, on failure. The caller closes it with fclose(). */
FILE *rp__maps_open(void);
/* Finds the first mapping that ends above `at`, which is no lower than the end of the last one
 * found. False if there is none. */
bool rp__maps_next(FILE *maps, uintptr_t at, struct rp__map *map);
/* Whether the kernel finds a mapping without the lower ones being read. */
bool rp__maps_are_searchable(void);

#endif
