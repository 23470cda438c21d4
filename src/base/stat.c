/* `life_mutex` guards the thread and the socket, and the thread never takes it. `list_mutex`, which
 * is taken after it, guards the sources and `current`. */
#include "base/stat.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "base/random.h"
#include "base/stat_protocol.h"
#include "base/thread.h"

#define BACKLOG 16
#define RETRY_MS 100
#define FIELD_MAX (2 * RP_TEXT_MAX)
/* What the kernel reports for every user that this process's user namespace does not map. */
#define OVERFLOW_UID 65534

static pthread_mutex_t life_mutex = PTHREAD_MUTEX_INITIALIZER;
static int listener = -1;
static struct rp__parent_only listener_mark;
static pthread_t thread;

static pthread_mutex_t list_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t described = PTHREAD_COND_INITIALIZER;
static struct rp__list sources = {&sources, &sources};
static const struct rp__stat_source *current;
static uint64_t last_serial;

/* ---- Writing a snapshot ---- */

struct rp__snapshot {
    int fd;
    int error;
    size_t used;
    char buffer[16 * FIELD_MAX];
};

static void flush(struct rp__snapshot *snapshot)
{
    for (size_t done = 0; done < snapshot->used && snapshot->error == 0;) {
        const ssize_t written = write(snapshot->fd, snapshot->buffer + done, snapshot->used - done);
        if (written < 0)
            snapshot->error = errno;
        else
            done += (size_t)written;
    }
    snapshot->used = 0;
}

static void append(struct rp__snapshot *snapshot, const char *text)
{
    const size_t length = strlen(text);
    if (snapshot->used + length > sizeof snapshot->buffer)
        flush(snapshot);
    memcpy(snapshot->buffer + snapshot->used, text, length);
    snapshot->used += length;
}

void rp__snapshot_record(struct rp__snapshot *snapshot, const char *kind)
{
    append(snapshot, "\n");
    append(snapshot, kind);
}

void rp__snapshot_text(struct rp__snapshot *snapshot, const char *name, const char *value)
{
    char field[FIELD_MAX];
    const size_t head = (size_t)snprintf(field, sizeof field, "\t%s%c", name, RP__STAT_TEXT);
    rp__copy_printable(field + head, sizeof field - head, value);
    append(snapshot, field);
}

void rp__snapshot_hex(struct rp__snapshot *snapshot, const char *name, uint64_t value)
{
    char text[sizeof "0xffffffffffffffff"];
    snprintf(text, sizeof text, "0x%" PRIx64, value);
    rp__snapshot_text(snapshot, name, text);
}

static void put_number(struct rp__snapshot *snapshot, const char *name, enum rp__stat_type type,
                       uint64_t value)
{
    char field[FIELD_MAX];
    snprintf(field, sizeof field, "\t%s%c%" PRIu64, name, (char)type, value);
    append(snapshot, field);
}

void rp__snapshot_number(struct rp__snapshot *snapshot, const char *name, uint64_t value)
{
    put_number(snapshot, name, RP__STAT_NUMBER, value);
}

void rp__snapshot_counter(struct rp__snapshot *snapshot, const char *name, uint64_t value)
{
    const bool may_fall = strncmp(name, "objects.", strlen("objects.")) == 0;
    put_number(snapshot, name, may_fall ? RP__STAT_NUMBER : RP__STAT_COUNTER, value);
}

/* `current` cannot be removed, so the walk can go on from it. Sources that are added meanwhile are
 * left out, or a process that keeps opening devices could make it endless. */
static void describe_sources(struct rp__snapshot *snapshot)
{
    rp__mutex_take(&list_mutex);
    const uint64_t newest = last_serial;
    for (struct rp__list *node = sources.next; node != &sources; node = node->next) {
        struct rp__stat_source *source = RP__CONTAINER(node, struct rp__stat_source, node);
        if (source->serial > newest)
            break;
        current = source;
        pthread_mutex_unlock(&list_mutex);
        source->describe(source, snapshot);
        rp__mutex_take(&list_mutex);
        current = NULL;
        pthread_cond_broadcast(&described);
    }
    pthread_mutex_unlock(&list_mutex);
}

/* Returns 0 or an errno. */
static int write_snapshot(int fd)
{
    struct rp__snapshot snapshot = {.fd = fd};
    append(&snapshot, "process");
    rp__snapshot_text(&snapshot, "name", program_invocation_short_name);
    rp__snapshot_text(&snapshot, "version", rp_version());
    describe_sources(&snapshot);
    append(&snapshot, "\n");
    flush(&snapshot);
    return snapshot.error;
}

/* ---- The thread ---- */

static bool may_read(int reader)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(reader, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           (peer.uid == 0 || (peer.uid == geteuid() && peer.uid != OVERFLOW_UID));
}

static void send_answer(int reader, int32_t error, int fd)
{
    union {
        struct cmsghdr header;
        uint8_t bytes[CMSG_SPACE(sizeof fd)];
    } control = {.bytes = {0}};
    struct iovec body = {&error, sizeof error};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    if (error == 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    sendmsg(reader, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* The snapshot goes in a memfd, so that one short packet is all that is ever sent. */
static void answer(int reader)
{
    if (!may_read(reader)) {
        send_answer(reader, EACCES, -1);
        return;
    }
    struct rp__parent_only mark;
    int fd = rp__fd_adopt(memfd_create("rdmaproxy-stat", MFD_CLOEXEC));
    int error = fd < 0 ? errno : 0;
    rp__parent_only_add(&mark, &fd);
    if (error == 0)
        error = write_snapshot(fd);
    send_answer(reader, error, fd);
    rp__parent_only_remove(&mark);
    rp__fd_close(&fd);
}

/* Shutting the listener down ends it. It sleeps in poll(), since a blocked accept() would hold a
 * descriptor number. */
static void *serve(void *unused)
{
    struct pollfd waiting = {.fd = listener, .events = POLLIN};
    while (poll(&waiting, 1, -1) < 0 || waiting.revents == POLLIN) {
        int reader = rp__fd_adopt(accept4(waiting.fd, NULL, NULL, SOCK_CLOEXEC));
        if (reader < 0) {
            /* Descriptors have run out, and the reader is still queued. */
            poll(&(struct pollfd){.fd = waiting.fd}, 1, RETRY_MS);
            continue;
        }
        struct rp__parent_only mark;
        rp__parent_only_add(&mark, &reader);
        answer(reader);
        rp__parent_only_remove(&mark);
        rp__fd_close(&reader);
    }
    return unused;
}

static rp_status start(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
                 RP__STAT_SOCKET_PREFIX "%d/%016" PRIx64, (int)getpid(), rp__random());
    const socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    listener = rp__fd_adopt(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, size) != 0 ||
        listen(listener, BACKLOG) != 0)
        return rp__fail_errno(errno, "cannot listen on a Unix socket");
    rp__parent_only_add(&listener_mark, &listener);
    return rp__thread_start(&thread, "rp-stat", serve, NULL);
}

static void close_listener(void)
{
    rp__parent_only_remove(&listener_mark);
    rp__fd_close(&listener);
}

/* ---- Sources ---- */

static void init_mutexes(void)
{
    rp__mutex_init(&life_mutex);
    rp__mutex_init(&list_mutex);
}

/* A child has no thread, and cannot use its parent's devices and hubs. */
static void start_afresh_in_child(void)
{
    init_mutexes();
    pthread_cond_init(&described, NULL);
    rp__list_init(&sources);
    current = NULL;
    last_serial = 0;
    /* A marked listener is closed by base/fd.c, before or after this. */
    if (!rp__list_linked(&listener_mark.node))
        listener = -1;
}

void rp__stat_add(struct rp__stat_source *source)
{
    static struct rp__fork_hook hook = {.set_up = init_mutexes, .in_child = start_afresh_in_child};
    rp__on_fork(&hook);
    rp__mutex_take(&list_mutex);
    source->serial = ++last_serial;
    rp__list_append(&sources, &source->node);
    pthread_mutex_unlock(&list_mutex);
}

rp_status rp__stat_serve(void)
{
    rp__mutex_take(&life_mutex);
    const rp_status status = listener < 0 ? start() : RP_OK;
    if (status != RP_OK)
        close_listener();
    pthread_mutex_unlock(&life_mutex);
    return status;
}

static bool has_sources(void)
{
    rp__mutex_take(&list_mutex);
    const bool any = !rp__list_empty(&sources);
    pthread_mutex_unlock(&list_mutex);
    return any;
}

void rp__stat_remove(struct rp__stat_source *source)
{
    if (source->serial == 0)
        return;
    rp__mutex_take(&list_mutex);
    while (current == source)
        pthread_cond_wait(&described, &list_mutex);
    rp__list_remove(&source->node);
    pthread_mutex_unlock(&list_mutex);

    rp__mutex_take(&life_mutex);
    if (listener >= 0 && !has_sources()) {
        shutdown(listener, SHUT_RDWR);
        pthread_join(thread, NULL);
        close_listener();
    }
    pthread_mutex_unlock(&life_mutex);
}
