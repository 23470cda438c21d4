/** @file
 * Logging by category, for the library and for applications.
 */
#ifndef RDMAPROXY_LOG_H
#define RDMAPROXY_LOG_H

#include <rdmaproxy/status.h>

RP_BEGIN_DECLS

#define RP_LOG_CATEGORY_LIST(X)      \
    X(RP_LOG_ERROR, 0x0, "error")    \
    X(RP_LOG_WARN, 0x1, "warn")      \
    X(RP_LOG_CM, 0x2, "cm")          \
    X(RP_LOG_DATA, 0x4, "data")      \
    X(RP_LOG_INFO, 0x8, "info")      \
    X(RP_LOG_PERF, 0x10, "perf")     \
    X(RP_LOG_THREAD, 0x20, "thread") \
    X(RP_LOG_TRACE, 0x40, "trace")   \
    X(RP_LOG_MEM, 0x80, "mem")       \
    X(RP_LOG_EVENT, 0x100, "event")

/** The bits of the log mask. RP_LOG_ERROR has none: it always prints. */
typedef enum rp_log_category { RP_LOG_CATEGORY_LIST(RP_ENUMERATOR) } rp_log_category;

/** The mask as RP_LOG() tests it. Only the library writes it. */
RP_API extern uint32_t rp_log_gate;

/** Whether a line in any of these categories may print: one load and one branch. */
#define RP_LOG_ENABLED(categories) \
    __builtin_expect((__atomic_load_n(&rp_log_gate, __ATOMIC_RELAXED) & (categories)) != 0, 0)

/** Logs one line. The arguments are not evaluated while the category is off. */
#define RP_LOG(category, ...)                               \
    ((category) == RP_LOG_ERROR || RP_LOG_ENABLED(category) \
         ? rp_log_write(category, __func__, __VA_ARGS__)    \
         : (void)0)

/**
 * Writes one line if its category is on; RP_LOG() is the usual way to call it.
 * Thread-safe; blocks only as the sink does; preserves errno; never fails.
 */
RP_API void rp_log_write(rp_log_category category, const char *function, const char *format, ...)
    __attribute__((format(printf, 3, 4), cold));

RP_END_DECLS

#endif
