/* Where lines go when no callback takes them. It owns the sink's descriptor, under the logger's
 * mutex. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <syslog.h>
#include <unistd.h>

#include <rdmaproxy/settings.h>

#include "base/fd.h"
#include "base/mutex.h"
#include "base/text.h"
#include "base/thread.h"
#include "log/log.h"

#define SYSLOG_FD (-1)

static char tried_name[RP_SETTING_VALUE_MAX];
static int sink_fd = STDERR_FILENO;
static bool sink_owned;

/* libc's own lock around syslog() is not released in a forked child, so fork must not find it held.
 */
static pthread_mutex_t syslog_mutex = PTHREAD_MUTEX_INITIALIZER;

bool rp__log_sink_tried(const char *name)
{
    return strcmp(name, tried_name) == 0;
}

int rp__log_sink_open(const char *name)
{
    static struct rp__fork_hook syslog_hook = {.mutex = &syslog_mutex};
    const struct rp__span word = rp__span_of(name);
    snprintf(tried_name, sizeof(tried_name), "%s", name);
    int fd = SYSLOG_FD;
    bool owned = false;
    if (rp__span_is(word, "stderr")) {
        fd = STDERR_FILENO;
    } else if (rp__span_is(word, "stdout")) {
        fd = STDOUT_FILENO;
    } else if (rp__span_is(word, "syslog")) {
        rp__on_fork(&syslog_hook);
    } else {
        fd = rp__fd_adopt(open(name, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0644));
        if (fd < 0)
            return errno;
        owned = true;
    }
    if (sink_owned)
        rp__fd_close(&sink_fd);
    sink_fd = fd;
    sink_owned = owned;
    return 0;
}

/* One system call, so that the lines of processes that share the sink stay whole too. */
static int write_line(const char *line)
{
    struct iovec parts[] = {{(char *)line, strlen(line)}, {(char *)"\n", 1}};
    for (;;) {
        const ssize_t written = writev(sink_fd, parts, 2);
        if (written < 0 && errno != EINTR)
            return errno;
        if (written > (ssize_t)parts[0].iov_len || written == 0)
            return 0;
        parts[0].iov_base = (char *)parts[0].iov_base + RP__MAX(written, 0);
        parts[0].iov_len -= (size_t)RP__MAX(written, 0);
    }
}

/* A closed pipe or a file at its size limit loses the line, and must not end the process. */
static void write_without_signals(const char *line)
{
    sigset_t signals;
    sigset_t before;
    sigset_t pending;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    sigaddset(&signals, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals, &before);
    sigpending(&pending);
    const int error = write_line(line);
    const int raised = error == EPIPE ? SIGPIPE : SIGXFSZ;
    if ((error == EPIPE || error == EFBIG) && !sigismember(&pending, raised)) {
        sigemptyset(&signals);
        sigaddset(&signals, raised);
        sigtimedwait(&signals, NULL, &(struct timespec){0});
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int syslog_priority(rp_log_category category)
{
    switch (category) {
    case RP_LOG_ERROR:
        return LOG_ERR;
    case RP_LOG_WARN:
        return LOG_WARNING;
    case RP_LOG_DATA:
    case RP_LOG_TRACE:
        return LOG_DEBUG;
    default:
        return LOG_INFO;
    }
}

void rp__log_sink_write(const rp_log_record *record)
{
    if (sink_fd != SYSLOG_FD) {
        write_without_signals(record->line);
        return;
    }
    /* syslog adds the time. The name and the facility are the program's to choose, by openlog(). */
    rp__mutex_take(&syslog_mutex);
    syslog(syslog_priority(record->category), "%s",
           record->line == record->message ? record->line : strchr(record->line, ' ') + 1);
    pthread_mutex_unlock(&syslog_mutex);
}
