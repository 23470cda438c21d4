#include "soft/check/touch.h"

#include <string.h>

#include "soft/check/copy.h"

/* A visit counts once, and once more for each BYTES_PER_VISIT, which take about as long to copy as
 * a system call takes to make. At a microsecond each, the allowance is a tenth of the time. */
#define VISITS_PER_PERIOD 10000
#define BYTES_PER_VISIT 8192U
#define PERIOD_NS (100 * RP__NS_PER_MS)

static int32_t visits_left;
static uint64_t renewal_ns;
static uint8_t scratch[CHECK_VIEW_MAX];

enum check_route rp__touch_route(const struct check_span *span)
{
    /* Without a watch, nothing else would notice memory that was unmapped long ago. */
    if (!span->region->watch.active || check_device_of(&span->region->mr->object)->safe_access)
        return CHECK_BY_KERNEL;
    const uint64_t now_ns = rp__coarse_now_ns();
    if (now_ns >= renewal_ns) {
        renewal_ns = now_ns + PERIOD_NS;
        visits_left = VISITS_PER_PERIOD;
    }
    if (visits_left <= 0)
        return CHECK_DIRECT;
    visits_left -= (int32_t)(1 + span->length / BYTES_PER_VISIT);
    return CHECK_BY_KERNEL;
}

bool rp__touch_load(enum check_route route, uint8_t *to, const uint8_t *buffer, uint32_t length)
{
    if (route == CHECK_BY_KERNEL)
        return rp__copy_from_program(to, buffer, length);
    memcpy(to, buffer, length);
    return true;
}

bool rp__touch_store(enum check_route route, uint8_t *buffer, const uint8_t *from, uint32_t length)
{
    if (route == CHECK_BY_KERNEL)
        return rp__copy_to_program(buffer, from, length);
    memcpy(buffer, from, length);
    return true;
}

bool rp__touch_fill(enum check_route route, uint8_t *buffer, uint8_t value, uint32_t length)
{
    if (route == CHECK_DIRECT) {
        memset(buffer, value, length);
        return true;
    }
    memset(scratch, value, RP__MIN(length, CHECK_VIEW_MAX));
    for (uint32_t at = 0, part; at < length; at += part) {
        part = RP__MIN(length - at, CHECK_VIEW_MAX);
        if (!rp__copy_to_program(buffer + at, scratch, part))
            return false;
    }
    return true;
}

const uint8_t *rp__touch_copy(const uint8_t *buffer, uint32_t length)
{
    return rp__copy_from_program(scratch, buffer, length) ? scratch : NULL;
}
