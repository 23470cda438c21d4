/* Builds each line and hands it to one sink at a time. */
#include "log/log.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/api.h"
#include "config/settings.h"
#include "log/mask.h"

#define MESSAGE_MAX 2048
#define FUNCTION_MAX 128
#define CUT_MARK "..."

/* Open until the settings are read: the first line to get through has them read. */
uint32_t rp_log_gate = UINT32_MAX;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static rp_log_callback callback;
static void *callback_context;
static _Thread_local bool holds_mutex;

/* Fork must not wait for a sink, so the child replaces a mutex that another thread may have held.
 */
static void recover_in_child(void)
{
    if (!holds_mutex)
        pthread_mutex_init(&mutex, NULL);
}

static void set_up(void)
{
    pthread_atfork(NULL, NULL, recover_in_child);
}

/* Returns the cancellation state to restore: a sink's write must not end a thread that holds locks.
 */
static int lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int cancellation = 0;
    pthread_once(&once, set_up);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    pthread_mutex_lock(&mutex);
    holds_mutex = true;
    return cancellation;
}

static void unlock(int cancellation)
{
    holds_mutex = false;
    pthread_mutex_unlock(&mutex);
    pthread_setcancelstate(cancellation, NULL);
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

static void emit(rp_log_category category, const char *function, const char *message)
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
        .thread = gettid(),
        .time_ns = (uint64_t)now.tv_sec * RP__NS_PER_S + (uint64_t)now.tv_nsec,
        .function = clean_function,
        .message = clean_message,
        .line = line,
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

static void follow_sink_setting(void)
{
    static char name[RP_SETTING_VALUE_MAX];
    static char complaint[RP_SETTING_VALUE_MAX + 192];
    if (callback != NULL)
        return;
    rp__setting_text(RP__SETTING_LOG_FILE, name, sizeof(name));
    const int error = rp__log_sink_tried(name) ? 0 : rp__log_sink_open(name);
    if (error != 0) {
        char cause[128];
        snprintf(complaint, sizeof(complaint), "cannot open the log file %s: %s", name,
                 strerror_r(error, cause, sizeof(cause)));
        emit(RP_LOG_ERROR, "rp_log_write", complaint);
    }
}

void rp__log_regardless(rp_log_category category, const char *function, const char *message)
{
    if (holds_mutex)
        return;
    const int cancellation = lock();
    follow_sink_setting();
    emit(category, function, message);
    unlock(cancellation);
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
    const int cancellation = lock();
    va_list arguments;
    va_start(arguments, format);
    write_limited(category, function, format, arguments, saved_errno);
    va_end(arguments);
    unlock(cancellation);
    errno = saved_errno;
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
    return (uint32_t)rp__setting(RP__SETTING_LOG);
}

rp_status rp_log_set_mask(uint32_t mask)
{
    if ((mask & ~RP__LOG_ALL) != 0)
        return rp_fail(RP_ERR_INVALID, "the log mask %#" PRIx32 " has bits outside %#x", mask,
                       RP__LOG_ALL);
    char text[16];
    snprintf(text, sizeof(text), "%" PRIu32, mask);
    return rp_setting_set("log", text);
}

void rp_log_set_callback(rp_log_callback new_callback, void *context)
{
    const bool from_callback = holds_mutex;
    const int cancellation = from_callback ? 0 : lock();
    callback = new_callback;
    callback_context = context;
    if (!from_callback)
        unlock(cancellation);
}

static rp_status reopen(void)
{
    if (holds_mutex)
        return rp_fail(RP_ERR_STATE, "cannot reopen the log from inside its callback");
    char name[RP_SETTING_VALUE_MAX];
    rp__setting_text(RP__SETTING_LOG_FILE, name, sizeof(name));
    const int cancellation = lock();
    const int error = rp__log_sink_open(name);
    unlock(cancellation);
    return error == 0 ? RP_OK : rp__fail_errno(error, "cannot open the log file %s", name);
}

rp_status rp_log_reopen(void)
{
    return RP__TRACED(reopen());
}
