/* Call sites: the stack at which the program posted a request or created an object.
 *
 * Unwinding takes microseconds, so each stack is unwound once. Its site remembers where every
 * return address lay, and is recognised again by reading those few words. The caller of
 * rp__site_here() holds the checker's lock. Sites last as long as the process. */
#ifndef RP_SOFT_CHECK_SITE_H
#define RP_SOFT_CHECK_SITE_H

#include <stdatomic.h>

#include "base/text.h"

#define RP__SITE_FRAMES 16

struct rp__site {
    struct rp__site *next;
    uintptr_t stack;           /* the frame address of rp__site_here() */
    _Atomic uint32_t reported; /* one bit for each enum rp__mistake */
    uint32_t count;
    struct {
        uintptr_t address;
        const uintptr_t *slot; /* where the stack held it; null if that is not known */
    } frames[RP__SITE_FRAMES];
};

/* Loads the compiler's unwinder. Without one, a site has one frame. Call it once, with no lock. */
void rp__sites_open(void);
/* `caller` is the return address of the function that asks. Never null: past the limit on sites, or
 * with no memory, it gives one without frames. */
struct rp__site *rp__site_here(const void *caller);
/* The same, for a caller that does not hold rp__check_lock. */
struct rp__site *rp__site_of_creation(const void *caller);
/* Names the program's innermost frames, leaving out the library's. It reads symbol tables from
 * disk, and needs no lock. */
void rp__site_write(struct rp__writer *writer, const struct rp__site *site);

#endif
