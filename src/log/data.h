/* The lines of the `data` category, for the cold twins of the data path's calls. */
#ifndef RP_LOG_DATA_H
#define RP_LOG_DATA_H

#include "core/object.h"

/* Data-path calls take their cold twins for an array at or below this address: 0, or the highest
 * while they are logged. So one comparison tests for both null and logging. */
extern _Atomic uintptr_t rp__cold_ceiling __attribute__((visibility("hidden")));

RP__INLINE bool rp__null_or_logged(const void *array)
{
    return (uintptr_t)array <= atomic_load_explicit(&rp__cold_ceiling, memory_order_relaxed);
}

void rp__log_data_follow(uint32_t log_mask);

/* Each logs one line an entry while the category is on. */
void rp__log_sends(const char *function, const rp_qp *qp, const rp_send_wr *wrs, uint32_t count);
void rp__log_receives(const char *function, const struct rp__object *queue, const rp_recv_wr *wrs,
                      uint32_t count);
/* Passes `count` through, which may be a status. */
int rp__log_completions(const char *function, const rp_wc *wcs, int count);

#endif
