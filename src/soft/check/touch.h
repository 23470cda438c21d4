/* How the checking mode reads and writes a posted buffer: through the kernel, which survives memory
 * that has been unmapped or protected, or directly.
 *
 * A system call costs several times what a short request does. So posts and polls have an allowance
 * of them, and a program that has used it up has its buffers touched directly until it is renewed.
 * The module owns the allowance and the buffer behind views, under rp__check_lock. */
#ifndef RP_SOFT_CHECK_TOUCH_H
#define RP_SOFT_CHECK_TOUCH_H

#include "soft/check/region.h"

#define CHECK_VIEW_MAX (64U << 10)

enum check_route { CHECK_DIRECT, CHECK_BY_KERNEL };

/* The route for one visit to a buffer in the program's own memory, charged to the allowance. */
enum check_route rp__touch_route(const struct check_span *span);

/* These fail, with false or null, if the memory does not allow the access. */
bool rp__touch_load(enum check_route route, uint8_t *to, const uint8_t *buffer, uint32_t length);
bool rp__touch_store(enum check_route route, uint8_t *buffer, const uint8_t *from, uint32_t length);
bool rp__touch_fill(enum check_route route, uint8_t *buffer, uint8_t value, uint32_t length);
/* A copy of up to CHECK_VIEW_MAX bytes, which lasts until the next call of this module. */
const uint8_t *rp__touch_copy(const uint8_t *buffer, uint32_t length);

/* `unprompted` says that no post or poll has caused the visit, so the allowance does not apply. */
static inline enum check_route check_route_to(const struct check_span *span, bool unprompted)
{
    if (!span->region->foreign)
        return CHECK_DIRECT;
    return unprompted ? CHECK_BY_KERNEL : rp__touch_route(span);
}

/* The buffer itself, or a copy. */
static inline const uint8_t *check_view(enum check_route route, const uint8_t *buffer,
                                        uint32_t length)
{
    return route == CHECK_DIRECT ? buffer : rp__touch_copy(buffer, length);
}

#endif
