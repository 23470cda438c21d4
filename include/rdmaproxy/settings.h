/** @file
 * Process-wide settings. The API overrides the environment (`RDMAPROXY_` and the name in capitals),
 * which overrides the file, which overrides the default.
 *
 * The library reads the environment, and the file named by `$RDMAPROXY_CONFIG`, when devices are
 * listed or opened. A change reaches the log and injected faults at once, and otherwise the objects
 * created after it.
 */
#ifndef RDMAPROXY_SETTINGS_H
#define RDMAPROXY_SETTINGS_H

#include <rdmaproxy/status.h>

RP_BEGIN_DECLS

#define RP_SETTING_VALUE_MAX 1024  /**< Room for a value as text, with its terminator. */
#define RP_SETTING_AUTO UINT64_MAX /**< The number that the word `auto` stands for. */

#define RP_ORIGIN_LIST(X)                      \
    X(RP_ORIGIN_DEFAULT, 0, "default")         \
    X(RP_ORIGIN_FILE, 1, "file")               \
    X(RP_ORIGIN_ENVIRONMENT, 2, "environment") \
    X(RP_ORIGIN_API, 3, "api")

/** Where a value came from. Later ones override earlier ones. */
typedef enum rp_origin { RP_ORIGIN_LIST(RP_ENUMERATOR) } rp_origin;

/** A setting and its effective value. The pointers are to static text. */
typedef struct rp_setting_info {
    uint32_t size;
    rp_origin origin;
    const char *name;
    const char *type; /**< "boolean", "number", "size", "time", "text", "log mask" or "faults". */
    const char *help;
    const char *default_value;
    uint64_t number;                  /**< Nanoseconds, bytes, bits, 0 or 1; 0 for text. */
    char value[RP_SETTING_VALUE_MAX]; /**< In its plainest spelling, such as "50us". */
    char allowed[256];                /**< The range, in words. */
    char source[RP_TEXT_MAX];         /**< `FILE:LINE` or the variable's name; else empty. */
} rp_setting_info;

/** Receives one message about something that was skipped, such as an unknown name. */
typedef void (*rp_settings_warning)(const char *text, void *context);

/**
 * Reads the environment and a settings file, which replaces any file read before. A null path means
 * `$RDMAPROXY_CONFIG`, if that is set. Warnings go to `warning` before the call returns, or to the
 * log if it is null. A failure changes nothing. Thread-safe; blocks as reading the file does.
 * Errors: RP_ERR_CONFIG, naming the file, the line, the setting and what is allowed.
 */
RP_API rp_status rp_settings_load(const char *path, rp_settings_warning warning, void *context);

/**
 * Sets a value, written as in a file; a null value withdraws what this call set before.
 * Control call. Errors: RP_ERR_NOT_FOUND, naming the nearest match; RP_ERR_CONFIG.
 */
RP_API rp_status rp_setting_set(const char *name, const char *value);

/** Copies out a setting. Control call. Errors: RP_ERR_NOT_FOUND, naming the nearest match. */
RP_API rp_status rp_setting_query(const char *name, rp_setting_info *info);

/** The name of each setting in turn, then null. Static text; thread-safe, never blocks. */
RP_API const char *rp_setting_name(uint32_t index);

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_origin_name(rp_origin origin);

RP_END_DECLS

#endif
