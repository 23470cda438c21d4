/* The logger: builds each line and hands it to one sink at a time. It owns the callback and its
 * static buffers, under `mutex`, and the two words that let callers skip it. */
#include "log/log.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/api.h"
#include "base/mutex.h"
#include "base/sleep.h"
#include "base/thread.h"
#include "config/log_mask.h"
#include "config/store.h"
#include "log/data.h"

#define MESSAGE_MAX 2048
#define FUNCTION_MAX 128
#define CUT_MARK "..."

/* Both let every call through to the logger until the first one has read the settings. */
uint32_t rp_log_gate = UINT32_MAX;
_Atomic uintptr_t rp__cold_ceiling = UINTPTR_MAX;
static atomic_bool started;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static rp_log_callback callback;
static void *callback_context;
static _Thread_local bool holds_mutex;

static void init_mutex(void)
{
    rp__mutex_init_forkable(&mutex);
}

/* Fork must not wait for a sink, so the child replaces a mutex that another thread may have held.
 */
static void recover_in_child(void)
{
    if (holds_mutex) {
        rp__mutex_unlock_in_child(&mutex);
        rp__mutex_take(&mutex);
    } else {
        init_mutex();
    }
}

static void lock(void)
{
    static struct rp__fork_hook hook = {.set_up = init_mutex, .in_child = recover_in_child};
    rp__on_fork(&hook);
    rp__lock_uncancellable(&mutex);
    holds_mutex = true;
}

static void unlock(void)
{
    holds_mutex = false;
    rp__unlock_uncancellable(&mutex);
}

static unsigned days_in_year(unsigned year)
{
    return year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) ? 366 : 365;
}

/* By hand, because gmtime_r() takes a lock that a forked child may find held. */
static void write_time(struct rp__writer *writer, uint64_t time_ns)
{
    const unsigned second = (unsigned)(time_ns / RP__NS_PER_S % 86400);
    unsigned day = (unsigned)(time_ns / RP__NS_PER_S / 86400);
    unsigned year = 1970;
    unsigned month = 0;
    while (day >= days_in_year(year))
        day -= days_in_year(year++);
    const unsigned days[] = {31, days_in_year(year) - 337, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
    while (month < 11 && day >= days[month])
        day -= days[month++];
    rp__write(writer, "%u-%02u-%02uT%02u:%02u:%02u.%06uZ", year, month + 1, day + 1, second / 3600,
              second / 60 % 60, second % 60, (unsigned)(time_ns % RP__NS_PER_S / RP__NS_PER_US));
}

static void emit_line(rp_log_category category, const char *function, const char *message,
                      bool verbatim)
{
    /* Static, as the mutex allows, to spare the small stacks of the application's threads. */
    static char clean_function[FUNCTION_MAX];
    static char clean_message[MESSAGE_MAX];
    static char line[MESSAGE_MAX + FUNCTION_MAX + 96];
    rp__copy_printable(clean_function, sizeof(clean_function), function != NULL ? function : "-");
    rp__copy_printable(clean_message, sizeof(clean_message) - strlen(CUT_MARK), message);
    const size_t length = strlen(clean_message);
    if (length + sizeof("\\xff" CUT_MARK) > sizeof(clean_message))
        memcpy(clean_message + length, CUT_MARK, sizeof(CUT_MARK));

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const rp_log_record record = {
        .category = category,
        .pid = getpid(),
        .thread = rp__thread_id(),
        .time_ns = (uint64_t)now.tv_sec * RP__NS_PER_S + (uint64_t)now.tv_nsec,
        .function = clean_function,
        .message = clean_message,
        .line = verbatim ? clean_message : line,
    };
    struct rp__writer writer = rp__writer_on(line, sizeof(line));
    write_time(&writer, record.time_ns);
    rp__write(&writer, " [%" PRId32 ":%" PRId32 "] %s %s: %s", record.pid, record.thread,
              rp__log_category_word(category), clean_function, clean_message);
    if (callback != NULL)
        callback(&record, callback_context);
    else
        rp__log_sink_write(&record);
}

static void emit(rp_log_category category, const char *function, const char *message)
{
    emit_line(category, function, message, false);
}

static void follow_sink_setting(void)
{
    static char name[RP_SETTING_VALUE_MAX];
    static char complaint[RP_SETTING_VALUE_MAX + 192];
    if (callback != NULL)
        return;
    rp__setting_text(RP__SETTING_LOG_FILE, name, sizeof(name));
    const int error = rp__log_sink_tried(name) ? 0 : rp__log_sink_open(name);
    if (error != 0) {
        snprintf(complaint, sizeof(complaint), "cannot open the log file %s: %s", name,
                 rp__errno_text(error).text);
        emit(RP_LOG_ERROR, "rp_log_write", complaint);
    }
}

void rp__log_follow_settings(const struct rp__warnings *warnings)
{
    /* Repeated if another thread changed the mask meanwhile, so that the latest is what stays. */
    uint32_t mask = 0;
    do {
        mask = (uint32_t)rp__setting(RP__SETTING_LOG);
        __atomic_store_n(&rp_log_gate, mask, __ATOMIC_SEQ_CST);
        rp__cold_ceiling = (mask & (RP_LOG_TRACE | RP_LOG_DATA)) != 0 ? UINTPTR_MAX : 0;
    } while (mask != rp__setting(RP__SETTING_LOG));
    started = true;

    if (warnings == NULL || warnings->count == 0 || holds_mutex)
        return;
    /* With no mask chosen they are logged anyway: the misspelt name may be "log" itself. */
    if ((mask & RP_LOG_WARN) == 0 && rp__setting_origin(RP__SETTING_LOG) != RP_ORIGIN_DEFAULT)
        return;
    lock();
    follow_sink_setting();
    for (uint32_t i = 0; i < warnings->count; i++)
        emit(RP_LOG_WARN, "rp_settings_load", warnings->texts[i]);
    unlock();
}

RP__COLD static void read_settings(void)
{
    struct rp__warnings warnings;
    const int saved_errno = errno;
    rp__error_enter();
    rp__settings_read((struct rp__settings_source){0}, &warnings);
    rp__error_leave(true);
    rp__log_follow_settings(&warnings);
    errno = saved_errno;
}

void rp__log_start(void)
{
    if (!started)
        read_settings();
}

RP__PRINTF(3, 0)
static void write_limited(rp_log_category category, const char *function, const char *format,
                          va_list arguments, int error_for_percent_m)
{
    static char message[MESSAGE_MAX];
    const uint64_t limit = rp__setting(RP__SETTING_LOG_RATE_LIMIT);
    const struct rp__log_verdict verdict = rp__log_admit(function, format, limit, rp__now_ns());
    if (!verdict.admitted && !verdict.first_refusal)
        return;
    follow_sink_setting();
    if (verdict.dropped != 0) {
        snprintf(message, sizeof(message), "%" PRIu64 " lines like the next were dropped",
                 verdict.dropped);
        emit(category, function, message);
    }
    errno = error_for_percent_m;
    if (verdict.first_refusal)
        snprintf(message, sizeof(message),
                 "dropping lines from here: over %" PRIu64 " a second (see log_rate_limit)", limit);
    else if (vsnprintf(message, sizeof(message), format, arguments) < 0)
        snprintf(message, sizeof(message), "cannot format \"%s\"", format);
    const size_t length = strlen(message);
    if (length != 0 && message[length - 1] == '\n')
        message[length - 1] = '\0';
    emit(category, function, message);
}

void rp_log_write(rp_log_category category, const char *function, const char *format, ...)
{
    if (holds_mutex || format == NULL)
        return;
    const uint32_t mask = rp_log_mask();
    if (category != RP_LOG_ERROR && (mask & (uint32_t)category) == 0)
        return;
    const int saved_errno = errno;
    lock();
    va_list arguments;
    va_start(arguments, format);
    write_limited(category, function, format, arguments, saved_errno);
    va_end(arguments);
    unlock();
    errno = saved_errno;
}

void rp__log_verbatim(rp_log_category category, const char *function, const char *line)
{
    if (holds_mutex)
        return;
    lock();
    follow_sink_setting();
    emit_line(category, function, line, true);
    unlock();
}

void rp__trace_result(const char *function, int result)
{
    if (result > 0)
        rp_log_write(RP_LOG_TRACE, function, "exit %d", result);
    else if (result == 0)
        rp_log_write(RP_LOG_TRACE, function, "exit RP_OK");
    else
        rp_log_write(RP_LOG_TRACE, function, "exit %s: %s", rp_status_name(result),
                     rp_last_error());
}

uint32_t rp_log_mask(void)
{
    rp__log_start();
    return (uint32_t)rp__setting(RP__SETTING_LOG);
}

rp_status rp_log_set_mask(uint32_t mask)
{
    if ((mask & ~RP__LOG_ALL) != 0)
        return rp_fail(RP_ERR_INVALID, "the log mask %#" PRIx32 " has bits outside %#x", mask,
                       RP__LOG_ALL);
    struct rp__setting_value value = {.set = true, .number = mask};
    struct rp__writer text = rp__writer_on(value.text, sizeof(value.text));
    rp__log_mask_write(&text, mask);
    rp__log_start();
    rp__setting_store(RP__SETTING_LOG, &value);
    rp__log_follow_settings(NULL);
    return RP_OK;
}

void rp_log_set_callback(rp_log_callback new_callback, void *context)
{
    const bool from_callback = holds_mutex;
    if (!from_callback)
        lock();
    callback = new_callback;
    callback_context = context;
    if (!from_callback)
        unlock();
}

static rp_status reopen(void)
{
    if (holds_mutex)
        return rp_fail(RP_ERR_STATE, "cannot reopen the log from inside its callback");
    char name[RP_SETTING_VALUE_MAX];
    rp__setting_text(RP__SETTING_LOG_FILE, name, sizeof(name));
    lock();
    const int error = rp__log_sink_open(name);
    unlock();
    return error == 0 ? RP_OK : rp__fail_errno(error, "cannot open the log file %s", name);
}

rp_status rp_log_reopen(void)
{
    return RP__TRACED(reopen());
}
