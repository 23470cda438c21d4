/* What every public call does on entry and exit: tracing, keeping the caller's error message, null
 * checks and sized structs. The tracing expands in the caller, so base itself never calls the log.
 */
#ifndef RP_BASE_API_H
#define RP_BASE_API_H

#include <rdmaproxy/log.h>

#include "base/error.h"

/* The body of a public call: `return RP__TRACED(create(device, attr));`. */
#define RP__TRACED(call) RP__TRACED_AS(__func__, call)
#define RP__TRACED_AS(function, call) (rp__trace_entry(function), rp__trace_exit(function, call))

/* Returns from the function unless the call gives RP_OK. For use before anything is acquired. */
#define RP__TRY(call)                       \
    do {                                    \
        const rp_status rp__tried = (call); \
        if (rp__tried != RP_OK)             \
            return rp__tried;               \
    } while (0)

/* Returns from the function if an argument is null. */
#define RP__REQUIRE(argument)            \
    do {                                 \
        if ((argument) == NULL) {        \
            rp__explain_null(#argument); \
            return RP_ERR_INVALID;       \
        }                                \
    } while (0)

/* Copies a caller's attributes, which may be null or of another release, into a whole struct. */
#define RP__READ_ATTR(type, copy, attr, known_flags) \
    rp__read_attr(#type, sizeof(type), _Alignof(type), copy, attr, known_flags)

/* Fills in as much of a caller's struct as both releases know, and zeroes the rest. */
#define RP__WRITE_INFO(type, info, value) \
    rp__write_info(#type, sizeof(type), _Alignof(type), info, value)

/* For a sized struct whose second field is not `flags`. */
#define RP__NO_FLAGS_FIELD UINT32_MAX

void rp__explain_null(const char *argument) RP__COLD;
rp_status rp__read_attr(const char *type, size_t size, size_t alignment, void *copy,
                        const void *attr, uint32_t known_flags);
rp_status rp__write_info(const char *type, size_t size, size_t alignment, void *info,
                         const void *value);
bool rp__all_zero(const void *bytes, size_t length);
rp_status rp__check_timeout(int timeout_ms);
/* RP_ERR_AGAIN for timeout 0, else RP_ERR_TIMEOUT. `nothing` is a literal: "no event is waiting".
 */
rp_status rp__fail_waiting(int timeout_ms, const char *nothing);
void rp__trace_result(const char *function, int result) RP__COLD;

RP__INLINE void rp__trace_entry(const char *function)
{
    if (RP_LOG_ENABLED(RP_LOG_TRACE))
        rp_log_write(RP_LOG_TRACE, function, "enter");
    rp__error_enter();
}

RP__INLINE int rp__trace_exit(const char *function, int result)
{
    if (RP_LOG_ENABLED(RP_LOG_TRACE))
        rp__trace_result(function, result);
    rp__error_leave(result >= 0);
    return result;
}

#endif
