/* Endpoints, ports, the handshake and the byte stream. */
#include "scif/stand_in.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define FIRST_PICKED_PORT 1088
#define GREETING_TIMEOUT_MS 5000
#define CONNECT_TIMEOUT_MS 30000
/* The kernel doubles this, and reports a socket writable while under a quarter of that is unread.
 * So a full stream is not writable, and nor is a socket whose greeting has not been accepted. */
#define SEND_BUFFER (2 * (STREAM_CAPACITY + 1))
#define GREETING_SIZE (STREAM_CAPACITY + 1)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct endpoint *endpoints;
/* While one of this process's threads is at the head of the node's queue of connects. */
static int queue_head = -1;

void lock_library(void)
{
    pthread_mutex_lock(&mutex);
}

int64_t unlock_library(int64_t result)
{
    pthread_mutex_unlock(&mutex);
    if (result >= 0)
        return result;
    errno = (int)-result;
    return -1;
}

static void unlock_after_fork(void)
{
    unlock_library(0);
}

static void start_child(void)
{
    if (queue_head >= 0)
        close(queue_head);
    queue_head = -1;
    forget_mappings();
    unlock_library(0);
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(lock_library, unlock_after_fork, start_child);
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value != NULL ? value : "";
}

static uint16_t own_node(void)
{
    return (uint16_t)(strtoul(variable("SCIF_STAND_IN_NODE"), NULL, 10) % NODE_COUNT);
}

static int check_driver(void)
{
    const char *driver = variable("SCIF_STAND_IN_DRIVER");
    if (strcmp(driver, "missing") == 0)
        return -ENOENT;
    if (strcmp(driver, "denied") == 0)
        return -EACCES;
    return strcmp(driver, "mismatched") == 0 ? -ENXIO : 0;
}

int scif_get_nodeIDs(uint16_t *nodes, int length, uint16_t *self)
{
    lock_library();
    const int error = self == NULL || (nodes == NULL && length > 0) ? -EFAULT : check_driver();
    if (error != 0)
        return (int)unlock_library(error);
    for (int node = 0; node < NODE_COUNT && node < length; node++)
        nodes[node] = (uint16_t)node;
    *self = own_node();
    return (int)unlock_library(NODE_COUNT);
}

static ino_t socket_inode(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

int find_endpoint(int fd, struct endpoint **endpoint)
{
    const ino_t inode = socket_inode(fd);
    for (*endpoint = endpoints; *endpoint != NULL; *endpoint = (*endpoint)->next) {
        if ((*endpoint)->inode != inode || (*endpoint)->closed)
            continue;
        if ((*endpoint)->fd != fd && socket_inode((*endpoint)->fd) != inode)
            (*endpoint)->fd = fd; /* the caller has moved it */
        return 0;
    }
    return fcntl(fd, F_GETFD) < 0 ? -EBADF : -ENOTTY;
}

int find_connected(int fd, struct endpoint **endpoint)
{
    const int error = find_endpoint(fd, endpoint);
    if (error != 0 || (*endpoint)->state != CONNECTED)
        return error != 0 ? error : -ENOTCONN;
    reap_windows(*endpoint);
    return 0;
}

/* By ppoll(), because poll() may be the stand-in's own. */
int socket_events(int fd, short events, int timeout_ms)
{
    struct pollfd state = {.fd = fd, .events = events};
    const struct timespec timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    return ppoll(&state, 1, &timeout, NULL) < 0 ? -1 : state.revents;
}

static bool hung_up(const struct endpoint *endpoint)
{
    return socket_events(endpoint->fd, 0, 0) > 0;
}

int find_live(int fd, struct endpoint **endpoint)
{
    const int error = find_connected(fd, endpoint);
    return error != 0 ? error : hung_up(*endpoint) ? -ECONNRESET : 0;
}

/* Takes over the socket. */
static struct endpoint *add_endpoint(int fd)
{
    struct endpoint *endpoint = calloc(1, sizeof(*endpoint));
    if (endpoint == NULL) {
        close(fd);
        return NULL;
    }
    const int size = SEND_BUFFER;
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
    endpoint->fd = fd;
    endpoint->inode = socket_inode(fd);
    endpoint->port.node = own_node();
    snprintf(endpoint->fabric, sizeof(endpoint->fabric), "%s", variable("SCIF_STAND_IN_FABRIC"));
    endpoint->next = endpoints;
    endpoints = endpoint;
    return endpoint;
}

static int open_endpoint(void)
{
    const int error = check_driver();
    if (error != 0)
        return error;
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    return add_endpoint(fd) != NULL ? fd : -ENOMEM;
}

int scif_open(void)
{
    lock_library();
    return (int)unlock_library(open_endpoint());
}

void release_if_unused(struct endpoint *endpoint)
{
    if (!endpoint->closed || endpoint->users != 0)
        return;
    close(endpoint->fd);
    if (endpoint->connection != NULL) {
        drop_windows(endpoint);
        munmap(endpoint->connection, sizeof(*endpoint->connection));
    }
    struct endpoint **link = &endpoints;
    while (*link != endpoint)
        link = &(*link)->next;
    *link = endpoint->next;
    free(endpoint);
}

static socklen_t name_port(const struct endpoint *endpoint, struct scif_port_id port,
                           struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    const int length =
        snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "scif-stand-in/%u/%.60s/%u:%u",
                 getuid(), endpoint->fabric, port.node, port.port);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static void sleep_unlocked(void)
{
    unlock_library(0);
    usleep(200);
    lock_library();
}

/* The driver runs all of a node's non-blocking connects on one thread, and each holds it until it
 * is answered. Here, whoever has bound the name of the node's port 0 has that thread. */
static void enter_queue(const struct endpoint *endpoint)
{
    struct sockaddr_un name;
    const socklen_t length =
        name_port(endpoint, (struct scif_port_id){endpoint->port.node, 0}, &name);
    for (;; sleep_unlocked()) {
        if (queue_head >= 0)
            continue;
        queue_head = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (queue_head < 0 || bind(queue_head, (struct sockaddr *)&name, length) == 0)
            return;
        close(queue_head);
        queue_head = -1;
    }
}

static void leave_queue(void)
{
    close(queue_head);
    queue_head = -1;
}

/* Collecting or closing a non-blocking connect waits, deaf to signals, for the whole queue. */
static void flush_queue(const struct endpoint *endpoint)
{
    while (endpoint->state == CONNECTING)
        sleep_unlocked();
    enter_queue(endpoint);
    leave_queue();
}

/* As with the driver, a mapping that outlives the close keeps the connection up. */
static int close_endpoint(struct endpoint *endpoint, int fd)
{
    if (fd != endpoint->fd) {
        if (endpoint->state == LISTENING && endpoint->acceptor == getpid())
            endpoint->state = ENDED;
        return close(fd);
    }
    if (endpoint->state == CONNECTING || endpoint->state == ANSWERED)
        flush_queue(endpoint);
    finish_transfers(endpoint, INT_MAX);
    endpoint->closed = true;
    release_if_unused(endpoint);
    return 0;
}

int scif_close(int endpoint)
{
    lock_library();
    struct endpoint *found = NULL;
    const int error = find_endpoint(endpoint, &found);
    return (int)unlock_library(error != 0 ? error : close_endpoint(found, endpoint));
}

static bool claim_port(struct endpoint *endpoint, uint16_t port)
{
    struct sockaddr_un name;
    endpoint->port.port = port;
    const socklen_t length = name_port(endpoint, endpoint->port, &name);
    if (bind(endpoint->fd, (struct sockaddr *)&name, length) != 0)
        return false;
    endpoint->state = BOUND;
    return true;
}

/* Like the driver, it hands out the lowest free port, so a stale address soon means someone else.
 */
static int pick_port(struct endpoint *endpoint)
{
    for (int port = FIRST_PICKED_PORT; port <= UINT16_MAX; port++) {
        if (claim_port(endpoint, (uint16_t)port))
            return port;
    }
    return -ENOSPC;
}

static int bind_endpoint(struct endpoint *endpoint, uint16_t port)
{
    if (endpoint->state != UNBOUND)
        return endpoint->state == BOUND ? -EINVAL : -EISCONN;
    if (port == 0)
        return pick_port(endpoint);
    if (port < SCIF_ADMIN_PORT_END && geteuid() != 0)
        return -EACCES;
    return claim_port(endpoint, port) ? port : -EINVAL;
}

int scif_bind(int endpoint, uint16_t port)
{
    lock_library();
    struct endpoint *found = NULL;
    const int error = find_endpoint(endpoint, &found);
    return (int)unlock_library(error != 0 ? error : bind_endpoint(found, port));
}

static int start_listening(struct endpoint *endpoint, int backlog)
{
    if (endpoint->state != BOUND)
        return endpoint->state == UNBOUND ? -EINVAL : -EISCONN;
    /* Backlog 0 refuses everyone, and a Unix socket queues one more than it is told to. */
    if (backlog > 0 && listen(endpoint->fd, backlog - 1) != 0)
        return -errno;
    endpoint->state = LISTENING;
    return 0;
}

int scif_listen(int endpoint, int backlog)
{
    lock_library();
    struct endpoint *found = NULL;
    const int error = find_endpoint(endpoint, &found);
    return (int)unlock_library(error != 0 ? error : start_listening(found, backlog));
}

/* The handshake: the caller sends the connection's memory, and a greeting that fills its buffer. */

static int join_connection(struct endpoint *endpoint, int memory, int side)
{
    struct connection *connection =
        mmap(NULL, sizeof(*connection), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (connection == MAP_FAILED)
        return -ENOMEM;
    endpoint->connection = connection;
    endpoint->own = &connection->sides[side];
    endpoint->peer = &connection->sides[!side];
    endpoint->own->port = endpoint->port;
    endpoint->own->pid = getpid();
    return 0;
}

struct greeting {
    alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof(int))];
    uint8_t bytes[GREETING_SIZE];
    struct iovec data;
    struct msghdr message;
};

static void prepare_greeting(struct greeting *greeting, size_t length)
{
    memset(greeting, 0, sizeof(*greeting));
    greeting->data = (struct iovec){greeting->bytes, length};
    greeting->message = (struct msghdr){.msg_iov = &greeting->data,
                                        .msg_iovlen = 1,
                                        .msg_control = greeting->control,
                                        .msg_controllen = sizeof(greeting->control)};
}

static int send_greeting(struct endpoint *endpoint)
{
    const int memory = memfd_create("scif-stand-in", MFD_CLOEXEC);
    if (memory < 0)
        return -ENOMEM;
    int error = ftruncate(memory, sizeof(struct connection)) == 0
                    ? join_connection(endpoint, memory, 0)
                    : -ENOMEM;
    struct greeting greeting;
    prepare_greeting(&greeting, GREETING_SIZE);
    const struct cmsghdr header = {
        .cmsg_len = CMSG_LEN(sizeof(memory)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(greeting.control, &header, sizeof(header));
    memcpy(greeting.control + CMSG_LEN(0), &memory, sizeof(memory));
    if (error == 0 && sendmsg(endpoint->fd, &greeting.message, MSG_NOSIGNAL) != GREETING_SIZE)
        error = -ECONNREFUSED;
    close(memory);
    return error;
}

/* Waits, unlocked, until the listener has accepted or refused. A signal withdraws the request. */
static int shake_hands(struct endpoint *endpoint)
{
    struct sockaddr_un name;
    const socklen_t length = name_port(endpoint, endpoint->target, &name);
    const int fd = endpoint->fd;
    const int flags = fcntl(fd, F_GETFL);
    fcntl(fd, F_SETFL, flags | O_NONBLOCK); /* so that a full backlog refuses */
    const bool queued = connect(fd, (struct sockaddr *)&name, length) == 0;
    fcntl(fd, F_SETFL, flags);
    int error = queued ? send_greeting(endpoint) : -ECONNREFUSED;
    if (error == 0) {
        unlock_library(0);
        const int events = socket_events(fd, POLLOUT, CONNECT_TIMEOUT_MS);
        lock_library();
        if (!endpoint->connection->accepted)
            error = events < 0 ? -EINTR : events == 0 ? -ENODEV : -ECONNREFUSED;
    }
    if (error != 0)
        shutdown(fd, SHUT_RDWR);
    return error;
}

static void *run_queued_connect(void *argument)
{
    struct endpoint *endpoint = argument;
    lock_library();
    enter_queue(endpoint);
    endpoint->connect_error = shake_hands(endpoint);
    endpoint->state = ANSWERED;
    leave_queue();
    unlock_library(0);
    return NULL;
}

static int queue_connect(struct endpoint *endpoint)
{
    sigset_t all;
    sigset_t previous;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const int error = pthread_create(&thread, NULL, run_queued_connect, endpoint);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error != 0)
        return -ENOMEM;
    pthread_detach(thread);
    endpoint->state = CONNECTING;
    return -EINPROGRESS;
}

static int finish_connect(struct endpoint *endpoint, int error)
{
    endpoint->state = error == 0 ? CONNECTED : ENDED;
    return error == 0 ? endpoint->port.port : error;
}

static int connect_endpoint(struct endpoint *endpoint, const struct scif_port_id *peer)
{
    if (peer == NULL || endpoint->state == ENDED)
        return -EINVAL;
    if (endpoint->state == LISTENING || endpoint->state == CONNECTED)
        return endpoint->state == LISTENING ? -EOPNOTSUPP : -EISCONN;
    if (endpoint->state == CONNECTING)
        return -EINPROGRESS;
    if (endpoint->state == ANSWERED) {
        flush_queue(endpoint);
        return finish_connect(endpoint, endpoint->connect_error);
    }
    if (peer->node >= NODE_COUNT)
        return -ENODEV;
    if (endpoint->state == UNBOUND && pick_port(endpoint) < 0)
        return -ENOSPC;
    endpoint->target = *peer;
    if ((fcntl(endpoint->fd, F_GETFL) & O_NONBLOCK) != 0)
        return queue_connect(endpoint);
    /* A blocking connect runs in its caller, and so passes the queue. */
    endpoint->users++;
    const int result = finish_connect(endpoint, shake_hands(endpoint));
    endpoint->users--;
    release_if_unused(endpoint);
    return result;
}

int scif_connect(int endpoint, struct scif_port_id *peer)
{
    lock_library();
    struct endpoint *found = NULL;
    const int error = find_endpoint(endpoint, &found);
    return (int)unlock_library(error != 0 ? error : connect_endpoint(found, peer));
}

static int answer_greeting(struct endpoint *endpoint)
{
    struct greeting greeting;
    prepare_greeting(&greeting, 1);
    while (socket_events(endpoint->fd, POLLIN, GREETING_TIMEOUT_MS) < 0 && errno == EINTR)
        continue;
    if (recvmsg(endpoint->fd, &greeting.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) != 1 ||
        greeting.message.msg_controllen == 0)
        return -ENOENT;
    int memory = -1;
    memcpy(&memory, greeting.control + CMSG_LEN(0), sizeof(memory));
    const int error = join_connection(endpoint, memory, 1);
    close(memory);
    if (error != 0)
        return error;
    endpoint->state = CONNECTED;
    endpoint->connection->accepted = true;
    /* Taking the rest makes the caller's endpoint writable. */
    return recv(endpoint->fd, greeting.bytes, GREETING_SIZE - 1, MSG_DONTWAIT) == GREETING_SIZE - 1
               ? 0
               : -ENOENT;
}

static int accept_peer(struct endpoint *listener, struct scif_port_id *peer, int *accepted,
                       int flags)
{
    if (listener->state != LISTENING || peer == NULL || accepted == NULL || (flags & ~1) != 0)
        return -EINVAL;
    if (flags != 0)
        return -ENOTSUP;
    listener->acceptor = getpid();
    if (socket_events(listener->fd, POLLIN, 0) != POLLIN)
        return -EAGAIN;
    /* Not close-on-exec, as in the real library. */
    const int fd = accept4(listener->fd, NULL, NULL, 0);
    if (fd < 0)
        return -errno;
    struct endpoint *endpoint = add_endpoint(fd);
    if (endpoint == NULL)
        return -ENOMEM;
    endpoint->port = listener->port;
    const int error = answer_greeting(endpoint);
    if (error != 0) {
        endpoint->closed = true;
        release_if_unused(endpoint);
        return error;
    }
    *peer = endpoint->peer->port;
    *accepted = fd;
    return 0;
}

int scif_accept(int endpoint, struct scif_port_id *peer, int *accepted, int flags)
{
    lock_library();
    struct endpoint *found = NULL;
    const int error = find_endpoint(endpoint, &found);
    return (int)unlock_library(error != 0 ? error : accept_peer(found, peer, accepted, flags));
}

/* The stream. Full and empty are 0, not EAGAIN. */

static int check_stream_call(int length, int flags)
{
    return length < 0 || (flags & ~1) != 0 ? -EINVAL : flags != 0 ? -ENOTSUP : 0;
}

static int stream_failure(void)
{
    return errno == EAGAIN ? 0 : errno == EFAULT ? -EFAULT : -ECONNRESET;
}

static int send_bytes(struct endpoint *endpoint, const void *bytes, int length)
{
    const int room = STREAM_CAPACITY - endpoint->own->unread;
    const int wanted = length < room ? length : room;
    if (wanted <= 0)
        return hung_up(endpoint) ? -ECONNRESET : 0;
    const ssize_t sent = send(endpoint->fd, bytes, (size_t)wanted, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0)
        return stream_failure();
    endpoint->own->unread += (int32_t)sent;
    return (int)sent;
}

int scif_send(int endpoint, void *bytes, int length, int flags)
{
    lock_library();
    struct endpoint *found = NULL;
    int result = check_stream_call(length, flags);
    if (result == 0)
        result = find_connected(endpoint, &found);
    return (int)unlock_library(result != 0 ? result : send_bytes(found, bytes, length));
}

static int receive_bytes(struct endpoint *endpoint, void *bytes, int length)
{
    if (length == 0)
        return 0;
    /* Room is counted before the kernel reports it, so a sender that it wakes can send. */
    const ssize_t got = recv(endpoint->fd, bytes, (size_t)length, MSG_DONTWAIT | MSG_PEEK);
    if (got <= 0)
        return got == 0 ? -ECONNRESET : stream_failure();
    endpoint->peer->unread -= (int32_t)got;
    return (int)recv(endpoint->fd, bytes, (size_t)got, MSG_DONTWAIT);
}

int scif_recv(int endpoint, void *bytes, int length, int flags)
{
    lock_library();
    struct endpoint *found = NULL;
    int result = check_stream_call(length, flags);
    if (result == 0)
        result = find_connected(endpoint, &found);
    return (int)unlock_library(result != 0 ? result : receive_bytes(found, bytes, length));
}
