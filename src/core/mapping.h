/* Whether a range of this process's memory can be registered. Keeps no state and takes no lock. */
#ifndef RP_CORE_MAPPING_H
#define RP_CORE_MAPPING_H

#include <rdmaproxy/memory.h>

struct rp__mapping_flaw {
    const char *what; /* ends "the page at 0x1000 ..."; null if the range is sound */
    uintptr_t at;
    bool unreadable; /* the page is mapped, but not for the CPU, as a GPU's memory is */
};

/* The first page that does not allow `access`, a set of rp_access bits. */
struct rp__mapping_flaw rp__mapping_check(const void *addr, size_t length, uint32_t access);

#endif
