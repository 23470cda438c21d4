/** @file
 * Logging by category, for the library and for applications.
 *
 * The settings `log`, `log_file` and `log_rate_limit` choose the categories, the sink and the limit
 * on floods: `rp_setting_set("log_file", "syslog")`.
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

/** Sets the mask, overriding the environment and the file. Control call. Errors: unknown bits. */
RP_API rp_status rp_log_set_mask(uint32_t mask);

/** The mask in force. Thread-safe; the first call may read the settings file. Never fails. */
RP_API uint32_t rp_log_mask(void);

/** One line, as a callback gets it. Its texts last until the callback returns. */
typedef struct rp_log_record {
    rp_log_category category;
    int32_t pid;
    int32_t thread;   /**< The kernel's thread id. */
    uint64_t time_ns; /**< Since 1970, UTC. */
    const char *function;
    const char *message; /**< With control characters and broken UTF-8 escaped. */
    const char *line;    /**< All of the above as the other sinks print it, without a newline. */
} rp_log_record;

/**
 * Gets one line at a time, on the thread that logs, which may hold the library's locks: it must not
 * call the library, except for names and texts. Lines that it logs itself are dropped.
 */
typedef void (*rp_log_callback)(const rp_log_record *record, void *context);

/**
 * Sends lines to `callback` in place of the `log_file` sink; null goes back to that sink.
 * Thread-safe; returns once the previous callback is no longer running. Never fails.
 */
RP_API void rp_log_set_callback(rp_log_callback callback, void *context);

/**
 * Opens the log file now, or again after it was rotated; otherwise the first line opens it. After a
 * failure lines go where they went before. Thread-safe, but not for use inside a signal handler.
 * Errors: the status for what open(2) reports.
 */
RP_API rp_status rp_log_reopen(void);

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_log_category_name(rp_log_category category);

RP_END_DECLS

#endif
