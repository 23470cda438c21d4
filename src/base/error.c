#include "base/error.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define CURE_MAX 192

_Thread_local struct rp__last_error rp__last_error;
/* Two buffers, so that a call that fails inside but succeeds in the end has not overwritten the
 * message that its caller last saw. */
static _Thread_local char formatted[2][RP_TEXT_MAX];

const char *rp_last_error(void)
{
    return rp__last_error.text != NULL ? rp__last_error.text : "";
}

/* The length of the printable character at `text`, or 0 if there is none. */
static size_t printable_length(const unsigned char *text)
{
    const unsigned char lead = text[0];
    if (lead < 0x80)
        return lead >= ' ' && lead != 0x7f;
    if (lead < 0xc2 || lead > 0xf4)
        return 0;
    const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    uint32_t code = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    /* Below these lie the C1 controls and overlong forms. */
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    const bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= least[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

void rp__copy_printable(char *destination, size_t size, const char *source)
{
    size_t used = 0;
    for (const unsigned char *next = (const unsigned char *)source; *next != '\0';) {
        char escape[sizeof("\\xff")];
        const size_t length = printable_length(next);
        const size_t written =
            length != 0 ? length : (size_t)snprintf(escape, sizeof(escape), "\\x%02x", *next);
        if (used + written >= size)
            break;
        memcpy(destination + used, length != 0 ? (const char *)next : escape, written);
        used += written;
        next += RP__MAX(length, 1);
    }
    destination[used] = '\0';
}

rp_status rp_fail(rp_status status, const char *format, ...)
{
    if (format == NULL)
        return rp__fail_static(status, rp_status_text(status));
    const int saved_errno = errno;
    char raw[RP_TEXT_MAX + 4]; /* so that the cut never splits a character that would fit */
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(raw, sizeof(raw), format, arguments) < 0)
        snprintf(raw, sizeof(raw), "%s", rp_status_text(status));
    va_end(arguments);
    char *spare = formatted[rp__last_error.callers_text == formatted[0]];
    rp__copy_printable(spare, RP_TEXT_MAX, raw);
    rp__last_error.text = spare;
    errno = saved_errno;
    return status;
}

rp_status rp__fail_static(rp_status status, const char *message)
{
    rp__last_error.text = message;
    return status;
}

struct rp__saved_error rp__save_error(void)
{
    struct rp__saved_error saved;
    snprintf(saved.text, sizeof(saved.text), "%s", rp_last_error());
    return saved;
}

static bool limited(uint8_t resource, uint64_t *limit)
{
    struct rlimit limits;
    if (getrlimit(resource, &limits) != 0 || limits.rlim_cur == RLIM_INFINITY)
        return false;
    *limit = limits.rlim_cur;
    return true;
}

static const char *general_cure(int error)
{
    switch (error) {
    case ENOMEM:
        return "; free some memory, or check the cgroup's limit and vm.max_map_count";
    case ENFILE:
        return "; the system is out of descriptors: raise fs.file-max";
    case ETOOMANYREFS:
        return "; too many descriptors are in flight: raise `ulimit -n`";
    case ENOSYS:
        return "; the kernel is too old, or a seccomp filter forbids the call";
    default:
        return "";
    }
}

bool rp__locks_all_memory(void)
{
    void *page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return errno == EAGAIN;
    /* The kernel refuses to discard locked pages. */
    const bool locked = madvise(page, 1, MADV_DONTNEED) != 0 && errno == EINVAL;
    munmap(page, 1);
    return locked;
}

static void find_cure(int error, char cure[CURE_MAX])
{
    uint64_t limit = 0;
    if (error == EMFILE && limited(RLIMIT_NOFILE, &limit))
        snprintf(cure, CURE_MAX, "; RLIMIT_NOFILE is %" PRIu64 ": raise it with `ulimit -n`",
                 limit);
    else if ((error == ENOMEM || error == EAGAIN) && limited(RLIMIT_MEMLOCK, &limit) &&
             rp__locks_all_memory())
        snprintf(cure, CURE_MAX,
                 "; mlockall is on and RLIMIT_MEMLOCK is %s: raise it with `ulimit -l`",
                 rp__size_text(limit).text);
    else if (error == ENOMEM && limited(RLIMIT_AS, &limit))
        snprintf(cure, CURE_MAX, "; RLIMIT_AS is %s: raise it with `ulimit -v`",
                 rp__size_text(limit).text);
    else if (error == EFBIG && limited(RLIMIT_FSIZE, &limit))
        snprintf(cure, CURE_MAX, "; RLIMIT_FSIZE is %s: raise it with `ulimit -f`",
                 rp__size_text(limit).text);
    else
        snprintf(cure, CURE_MAX, "%s", general_cure(error));
}

struct rp__errno_text rp__errno_text(int error)
{
    /* strerror_r() has two signatures, and which one is declared depends on the C library. */
    struct rp__errno_text cause;
    const int saved_errno = errno;
    errno = error;
    __extension__ snprintf(cause.text, sizeof(cause.text), "%m");
    errno = saved_errno;
    return cause;
}

rp_status rp__fail_errno(int error, const char *format, ...)
{
    const int saved_errno = errno;
    char step[RP_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(step, sizeof(step), format, arguments);
    va_end(arguments);

    /* A call that failed without setting errno must not pass for a success. */
    error = error == 0 ? EIO : error < 0 ? -error : error;
    char cure[CURE_MAX];
    find_cure(error, cure);
    const rp_status status =
        rp_fail(rp_status_from_errno(error), "%s: %s%s", step, rp__errno_text(error).text, cure);
    errno = saved_errno;
    return status;
}

struct rp__size_text rp__size_text(uint64_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    for (; bytes != 0 && bytes % 1024 == 0; bytes /= 1024)
        unit++;
    struct rp__size_text size;
    snprintf(size.text, sizeof(size.text), "%" PRIu64 " %s", bytes,
             bytes == 1 && unit == 0 ? "byte" : units[unit]);
    return size;
}
