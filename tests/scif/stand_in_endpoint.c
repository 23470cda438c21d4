/* Endpoints, ports, the handshake and the byte stream. */
#include "scif/stand_in.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define FIRST_PICKED_PORT 1088
#define HANDSHAKE_PATIENCE_MS 5000
/* The kernel doubles this, and reports a socket writable while under a quarter of that is unread.
 * So a full stream is not writable, and nor is a socket whose greeting has not been accepted. */
#define SEND_BUFFER (2 * (STREAM_CAPACITY + 1))
#define GREETING_SIZE (STREAM_CAPACITY + 1)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct endpoint *endpoints;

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

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(lock_library, unlock_after_fork, unlock_after_fork);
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

int find_endpoint(int fd, struct endpoint **endpoint)
{
    for (*endpoint = endpoints; *endpoint != NULL; *endpoint = (*endpoint)->next) {
        if ((*endpoint)->fd == fd && !(*endpoint)->closed)
            return 0;
    }
    return fcntl(fd, F_GETFD) < 0 ? -EBADF : -ENOTTY;
}

int find_connected(int fd, struct endpoint **endpoint)
{
    const int error = find_endpoint(fd, endpoint);
    return error != 0 ? error : (*endpoint)->state == CONNECTED ? 0 : -ENOTCONN;
}

static bool hung_up(const struct endpoint *endpoint)
{
    struct pollfd state = {.fd = endpoint->fd};
    return poll(&state, 1, 0) > 0;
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
    if (!endpoint->closed || endpoint->mappings != 0)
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

/* As with the driver, a mapping that outlives the close keeps the connection up. */
int scif_close(int endpoint)
{
    lock_library();
    struct endpoint *found = NULL;
    const int error = find_endpoint(endpoint, &found);
    if (error == 0) {
        finish_transfers(found, INT_MAX);
        found->closed = true;
        release_if_unused(found);
    }
    return (int)unlock_library(error);
}

static socklen_t name_port(struct scif_port_id port, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    const int length =
        snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "scif-stand-in/%u/%.60s/%u:%u",
                 getuid(), variable("SCIF_STAND_IN_FABRIC"), port.node, port.port);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static bool claim_port(struct endpoint *endpoint, uint16_t port)
{
    struct sockaddr_un name;
    endpoint->port = (struct scif_port_id){own_node(), port};
    const socklen_t length = name_port(endpoint->port, &name);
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

static int start_handshake(struct endpoint *endpoint, struct scif_port_id peer)
{
    struct sockaddr_un name;
    const socklen_t length = name_port(peer, &name);
    if (connect(endpoint->fd, (struct sockaddr *)&name, length) != 0)
        return -ECONNREFUSED;
    const int error = send_greeting(endpoint);
    if (error != 0)
        shutdown(endpoint->fd, SHUT_RDWR);
    return error;
}

static int finish_handshake(struct endpoint *endpoint)
{
    if (endpoint->connect_error != 0)
        return endpoint->connect_error;
    const bool gone = hung_up(endpoint);
    if (!endpoint->connection->accepted)
        return gone ? -ECONNREFUSED : -EINPROGRESS;
    endpoint->state = CONNECTED;
    return endpoint->port.port;
}

static int connect_endpoint(struct endpoint *endpoint, const struct scif_port_id *peer)
{
    if (peer == NULL)
        return -EINVAL;
    if (endpoint->state == LISTENING || endpoint->state == CONNECTED)
        return endpoint->state == LISTENING ? -EOPNOTSUPP : -EISCONN;
    if (endpoint->state == CONNECTING)
        return finish_handshake(endpoint);
    if ((fcntl(endpoint->fd, F_GETFL) & O_NONBLOCK) == 0)
        return -ENOTSUP;
    if (peer->node >= NODE_COUNT)
        return -ENODEV;
    if (endpoint->state == UNBOUND && pick_port(endpoint) < 0)
        return -ENOSPC;
    /* Even a refusal is known only to the second call. */
    endpoint->connect_error = start_handshake(endpoint, *peer);
    endpoint->state = CONNECTING;
    return -EINPROGRESS;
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
    struct pollfd arrival = {.fd = endpoint->fd, .events = POLLIN};
    struct greeting greeting;
    prepare_greeting(&greeting, 1);
    while (poll(&arrival, 1, HANDSHAKE_PATIENCE_MS) < 0 && errno == EINTR)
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
    struct pollfd request = {.fd = listener->fd, .events = POLLIN};
    if (poll(&request, 1, 0) <= 0 || (request.revents & POLLIN) == 0)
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
