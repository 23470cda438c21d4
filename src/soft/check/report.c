#include "soft/check/report.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/random.h"
#include "base/sleep.h"
#include "base/thread.h"
#include "config/settings.h"
#include "log/log.h"
#include "soft/check/site.h"

#define PLACES_MAX 1024U
#define FNV_PRIME UINT64_C(0x100000001b3)

static const struct {
    const char *name;
    bool is_error;
    const char *cure;
} mistakes[RP__MISTAKE_COUNT] = {
    [RP__MISTAKE_SOURCE_CHANGED] = {"source_changed", true,
                                    "leave the buffer alone until this request's completion, or a "
                                    "later one, has been polled, or send the data inline"},
    [RP__MISTAKE_TARGET_WRITTEN] = {"target_written", true,
                                    "fill the buffer before posting it, and then leave it alone "
                                    "until its completion has been polled"},
    [RP__MISTAKE_OVERLAP] = {"overlap", true,
                             "give each posted receive, read and atomic bytes of its own"},
    [RP__MISTAKE_MISSING_FENCE] = {"missing_fence", true,
                                   "poll the earlier request's completion first; on the same QP, "
                                   "the fence flag also serves, unless the data is inline"},
    [RP__MISTAKE_UNMAPPED] = {"unmapped", true,
                              "finish the requests and deregister the region before freeing its "
                              "memory, and register new memory again even at the same address"},
    [RP__MISTAKE_DEREGISTERED] = {"deregistered", true,
                                  "poll the completion, or destroy the QP, before the region goes"},
    [RP__MISTAKE_OVERFLOW] = {"overflow", true,
                              "stay within rp_mr_length(); AddressSanitizer or valgrind shows the "
                              "line"},
    [RP__MISTAKE_USE_AFTER_DESTROY] = {"use_after_destroy", true,
                                       "keep no pointer into a region after rp_mr_destroy(); "
                                       "AddressSanitizer or valgrind shows the line"},
    [RP__MISTAKE_NO_SIGNAL] = {"no_signal", true,
                               "signal at least one request in every send queue's worth, and poll "
                               "its completion"},
    [RP__MISTAKE_CQ_OVERRUN] = {"cq_overrun", true,
                                "make the CQ as deep as the queues that complete to it, or poll it "
                                "sooner"},
    [RP__MISTAKE_BLOCKED_DESTROY] = {"blocked_destroy", true,
                                     "acknowledge each event before destroying its object"},
    [RP__MISTAKE_SHARED_BUFFER] =
        {"shared_buffer", false, "use a buffer for one request at a time, if its contents matter"},
    [RP__MISTAKE_LONG_RECEIVE] =
        {"long_receive", false,
         "see whether the SGE is longer than the buffer that it is meant to cover"},
    [RP__MISTAKE_SMALL_CQ] = {"small_cq", false,
                              "make the CQ that deep, unless the program limits the completions "
                              "that can wait"},
    [RP__MISTAKE_LEAK] = {"leak", false, "destroy each object when it is no longer needed"},
    [RP__MISTAKE_UNACKED_EVENT] = {"unacked_event", false,
                                   "acknowledge each event that the program takes"},
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint32_t wanted; /* one bit for each kind; 0 until the mode starts */
static _Atomic uint32_t seed;
static bool seeded;
static uint64_t places[PLACES_MAX]; /* hashes; the oldest is overwritten */
static uint32_t place_count;

rp_status rp__mistakes_parse(struct rp__span text, uint32_t *kinds)
{
    while (text.length != 0) {
        struct rp__nearest nearest = {.wanted = rp__span_trim(rp__span_cut(&text, ", "))};
        uint32_t kind = 0;
        for (; kind < RP__MISTAKE_COUNT && !rp__span_is(nearest.wanted, mistakes[kind].name);
             kind++)
            rp__nearest_offer(&nearest, mistakes[kind].name);
        if (kind < RP__MISTAKE_COUNT)
            *kinds |= 1U << kind;
        else if (nearest.wanted.length != 0)
            return rp_fail(RP_ERR_CONFIG, "\"%.*s\" is no kind of mistake; the nearest is %s",
                           RP__SPAN_SHOWN(nearest.wanted), nearest.word);
    }
    return RP_OK;
}

static void recover_in_child(void)
{
    pthread_mutex_init(&mutex, NULL);
}

void rp__reports_open(void)
{
    static struct rp__fork_hook hook = {.in_child = recover_in_child};
    char text[RP_SETTING_VALUE_MAX];
    uint32_t ignored = 0;
    rp__setting_text(RP__SETTING_CHECK_IGNORE, text, sizeof text);
    rp__mistakes_parse(rp__span_of(text), &ignored); /* it was judged when it was set */
    const uint64_t chosen = rp__setting(RP__SETTING_CHECK_SEED);
    rp__on_fork(&hook);
    pthread_mutex_lock(&mutex);
    if (chosen != RP_SETTING_AUTO || !seeded)
        seed = (uint32_t)(chosen != RP_SETTING_AUTO ? chosen : rp__random());
    seeded = true;
    wanted = ~ignored;
    pthread_mutex_unlock(&mutex);
}

uint32_t rp__reports_seed(void)
{
    return seed;
}

bool rp__report_is_due(enum rp__mistake mistake, const struct rp__site *site)
{
    const uint32_t done = site != NULL ? site->reported : 0;
    return ((wanted & ~done) >> mistake & 1U) != 0;
}

/* Threads, and callers beyond the frames shown, give one place several sites. */
static bool is_new_place(enum rp__mistake mistake, const char *place)
{
    uint64_t hash = (mistake + UINT64_C(1)) * FNV_PRIME;
    for (; *place != '\0'; place++)
        hash = (hash ^ (uint8_t)*place) * FNV_PRIME;
    for (uint32_t i = 0; i < RP__MIN(place_count, PLACES_MAX); i++)
        if (places[i] == hash)
            return false;
    places[place_count++ % PLACES_MAX] = hash;
    return true;
}

/* `rdmaproxy run --check` learns of errors from this file. */
static void append_to_file(const char *report)
{
    static char path[RP_SETTING_VALUE_MAX];
    static char line[2048];
    rp__setting_text(RP__SETTING_CHECK_FILE, path, sizeof path);
    if (path[0] == '\0')
        return;
    rp__copy_printable(line, sizeof line - 1, report);
    size_t length = strlen(line);
    line[length++] = '\n';
    int fd = rp__fd_adopt(open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0644));
    if (fd < 0 || write(fd, line, length) < 0)
        RP_LOG(RP_LOG_ERROR, "cannot append to check_file %s: %s", path,
               rp__errno_text(errno).text);
    rp__fd_close(&fd);
}

static void emit(enum rp__mistake mistake, const char *what, const char *verb,
                 const struct rp__site *site)
{
    /* Static, as the mutex allows, to spare the small stacks of the application's threads. */
    static char place[1024];
    static char report[2048];
    const bool is_error = mistakes[mistake].is_error;
    struct rp__writer writer = rp__writer_on(place, sizeof place);
    if (site != NULL)
        rp__site_write(&writer, site);
    if (!is_new_place(mistake, site != NULL ? place : what))
        return;
    writer = rp__writer_on(report, sizeof report);
    rp__write(&writer, "rdmaproxy check: %s: %s: %s.", is_error ? "error" : "warning",
              mistakes[mistake].name, what);
    if (site != NULL)
        rp__write(&writer, " %s at %s.", verb, place);
    rp__write(&writer, " Cure: %s. [process %d, check_seed %u]", mistakes[mistake].cure,
              (int)getpid(), rp__reports_seed());
    rp__log_verbatim(is_error ? RP_LOG_ERROR : RP_LOG_WARN, __func__, report);
    if (is_error)
        append_to_file(report);
}

void rp__report(enum rp__mistake mistake, const char *verb, struct rp__site *site,
                const char *format, ...)
{
    static char what[512];
    if (!rp__report_is_due(mistake, site))
        return;
    const int saved_errno = errno;
    rp__cancel_defer();
    pthread_mutex_lock(&mutex);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    emit(mistake, what, verb, site);
    if (site != NULL)
        site->reported |= 1U << mistake;
    pthread_mutex_unlock(&mutex);
    rp__cancel_allow();
    errno = saved_errno;
}
