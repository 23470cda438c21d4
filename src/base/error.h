/* Building the messages that rp_last_error() returns, beyond the public rp_fail(). */
#ifndef RP_BASE_ERROR_H
#define RP_BASE_ERROR_H

#include <rdmaproxy/status.h>

#include "base/util.h"

/* Fails with the status for `error`, as "<format>: <cause>; <cure>". It knows the cures for the
 * usual limits: descriptors, locked memory, address space, mappings. */
rp_status rp__fail_errno(int error, const char *format, ...) RP__PRINTF(2, 3) __attribute__((cold));

/* Fails with a string literal, without formatting or copying: for full queues and the like. */
rp_status rp__fail_static(rp_status status, const char *message);

struct rp__last_error {
    const char *text;
    const char *callers_text; /* as the outermost public call found it */
    uint32_t depth;           /* of public calls */
};

extern _Thread_local struct rp__last_error rp__last_error;

/* A call that succeeds leaves the message as it found it, whatever failed on the way. */
RP__INLINE void rp__error_enter(void)
{
    if (rp__last_error.depth++ == 0)
        rp__last_error.callers_text = rp__last_error.text;
}

RP__INLINE void rp__error_leave(bool succeeded)
{
    if (--rp__last_error.depth == 0 && succeeded)
        rp__last_error.text = rp__last_error.callers_text;
}

/* A copy of the message, to put back with rp_fail() after clean-up that may itself fail. */
struct rp__saved_error {
    char text[RP_TEXT_MAX];
};
struct rp__saved_error rp__save_error(void);

/* Copies text with control characters and broken UTF-8 escaped, cut at a whole character. */
void rp__copy_printable(char *destination, size_t size, const char *source);

/* What strerror() says, but thread-safe, for use as `rp__errno_text(errno).text`. */
struct rp__errno_text {
    char text[128];
};
struct rp__errno_text rp__errno_text(int error);

/* Whether mlockall(MCL_FUTURE) is in force. */
bool rp__locks_all_memory(void);

/* A size as people write it ("1 GiB", "4097 bytes"), for use as `rp__size_text(n).text`. */
struct rp__size_text {
    char text[32];
};
struct rp__size_text rp__size_text(uint64_t bytes);

#endif
