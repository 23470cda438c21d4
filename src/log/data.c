#include "log/data.h"

#include <rdmaproxy/log.h>

/* Like rp_log_gate, it lets everything through to the logger until the settings are read. */
_Atomic uintptr_t rp__cold_ceiling = UINTPTR_MAX;

void rp__log_data_follow(uint32_t log_mask)
{
    const bool logged = (log_mask & (RP_LOG_TRACE | RP_LOG_DATA)) != 0;
    atomic_store_explicit(&rp__cold_ceiling, logged ? UINTPTR_MAX : 0, memory_order_relaxed);
}
