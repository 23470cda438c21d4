/* Tells the data path, in one atomic word, whether its calls are being logged. */
#ifndef RP_LOG_DATA_H
#define RP_LOG_DATA_H

#include <stdatomic.h>

#include "base/util.h"

/* Data-path calls take their slow paths for an array at or below this address: 0, or the highest
 * while they are logged. So one comparison tests for both null and logging. */
extern _Atomic uintptr_t rp__cold_ceiling __attribute__((visibility("hidden")));

RP__INLINE bool rp__null_or_logged(const void *array)
{
    return (uintptr_t)array <= atomic_load_explicit(&rp__cold_ceiling, memory_order_relaxed);
}

#endif
