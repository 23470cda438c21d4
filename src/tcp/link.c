/* The tcp link: non-blocking TCP sockets over IPv4 and IPv6. A socket belongs to its caller, so
 * nothing here needs a lock. */
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include "base/api.h"
#include "base/network.h"
#include "base/random.h"
#include "config/settings.h"
#include "link/link.h"
#include "tcp/interface.h"

#define KEEPALIVE_PROBES 5
#define KEEPALIVE_MOST_S 32767U
/* A short message waits behind whatever the kernel has accepted and not yet sent. */
#define UNSENT_BYTES_MAX (512 << 10)
/* Anybody can connect and then not read, and all of the host's sockets share the kernel's memory.
 */
#define UNSENT_BYTES_AT_FIRST (16 << 10)

struct tcp_socket {
    struct rp__link_socket base;
    struct rp__link_address local;
    struct rp__link_address remote;
};

struct address_text {
    char text[RP_ADDRESS_MAX];
};

static struct address_text text_of(const struct rp__link_address *address)
{
    struct address_text result;
    rp__link_format(address, result.text);
    return result;
}

static struct rp__link_address address_of(const struct sockaddr_storage *address)
{
    in_port_t port = 0; /* both families keep it in the same place */
    memcpy(&port, (const uint8_t *)address + offsetof(struct sockaddr_in, sin_port), sizeof port);
    return (struct rp__link_address){.ip = rp__link_ip_of_socket(address), .port = ntohs(port)};
}

static void set_option(const struct tcp_socket *socket, int level, int name, int value)
{
    setsockopt(socket->base.fd, level, name, &value, sizeof value);
}

/* Takes the result of socket() or accept4(). Null, with the error message set, on failure. */
static struct tcp_socket *wrap(int fd, rp_status *status)
{
    fd = rp__fd_adopt(fd);
    struct tcp_socket *socket = fd >= 0 ? calloc(1, sizeof *socket) : NULL;
    if (socket == NULL) {
        *status = rp__fail_errno(errno, "cannot create a TCP socket");
        rp__fd_close(&fd);
        return NULL;
    }
    socket->base = (struct rp__link_socket){.link = &rp__tcp_link, .fd = fd};
    rp__parent_only_add(&socket->base.parent_only, &socket->base.fd);
    return socket;
}

static struct tcp_socket *create(const struct rp__link_ip *ip, rp_status *status)
{
    return wrap(socket((int)ip->family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), status);
}

static void close_socket(struct rp__link_socket *socket)
{
    rp__parent_only_remove(&socket->parent_only);
    rp__fd_close(&socket->fd);
    free(socket);
}

static void read_local_address(struct tcp_socket *socket)
{
    struct sockaddr_storage address = {0};
    getsockname(socket->base.fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    socket->local = address_of(&address);
}

/* ---- Listening ---- */

/* Returns 0 or an errno value. */
static int bind_port(const struct tcp_socket *socket, const struct rp__link_ip *ip, uint64_t port)
{
    struct sockaddr_storage address;
    const socklen_t length = rp__link_ip_to_socket(ip, (uint16_t)port, &address);
    return bind(socket->base.fd, (struct sockaddr *)&address, length) == 0 ? 0 : errno;
}

static rp_status fail_to_listen(int error, const struct rp__link_address *address)
{
    if (error == EADDRINUSE)
        return rp_fail(RP_ERR_ADDRESS_IN_USE, "cannot listen at %s: the port is in use",
                       text_of(address).text);
    if (error == EADDRNOTAVAIL)
        return rp_fail(RP_ERR_UNREACHABLE,
                       "cannot listen at %s: this host has no such address; check `ip address`",
                       text_of(address).text);
    return rp__fail_errno(error, "cannot listen at %s", text_of(address).text);
}

static rp_status start_listening(struct rp__link_socket *base)
{
    struct tcp_socket *socket = (struct tcp_socket *)base;
    /* Accepted connections inherit this, so that they do not hold the port once they are closed. */
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    return listen(base->fd, SOMAXCONN) == 0 ? RP_OK : fail_to_listen(errno, &socket->local);
}

static rp_status open_listener(struct rp__link_address *address, struct rp__link_socket **listener)
{
    rp_status status = RP_OK;
    struct tcp_socket *socket = create(&address->ip, &status);
    if (socket == NULL)
        return status;
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->ip.family == AF_INET6)
        set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    const int error = bind_port(socket, &address->ip, address->port);
    read_local_address(socket);
    status = error == 0 ? start_listening(&socket->base) : fail_to_listen(error, address);
    if (status != RP_OK) {
        close_socket(&socket->base);
        return status;
    }
    address->port = socket->local.port;
    *listener = &socket->base;
    return RP_OK;
}

/* Returns 0 or an errno value. A port that only closed connections still hold is free, and needs
 * SO_REUSEADDR. That must not be the first attempt: the kernel remembers that a port's first socket
 * had the option, and then lets any other device share the port. */
static int reserve_port(const struct tcp_socket *socket, const struct rp__link_ip *ip,
                        uint64_t port)
{
    int error = bind_port(socket, ip, port);
    if (error == EADDRINUSE && port != 0) {
        set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
        error = bind_port(socket, ip, port);
        set_option(socket, SOL_SOCKET, SO_REUSEADDR, 0);
    }
    return error;
}

static int bind_within(const struct tcp_socket *socket, const struct rp__link_ip *ip,
                       struct rp__port_range range)
{
    const uint32_t count = range.last - range.first + 1U;
    const uint64_t start = rp__random() % count;
    int error = EADDRINUSE;
    for (uint32_t i = 0; i < count && error == EADDRINUSE; i++)
        error = reserve_port(socket, ip, range.first + (start + i) % count);
    return error;
}

static rp_status reserve(struct rp__link_address *address, struct rp__link_socket **reserved)
{
    char ports[RP_SETTING_VALUE_MAX];
    struct rp__port_range range;
    rp__setting_text(RP__SETTING_TCP_PORTS, ports, sizeof ports);
    rp__port_range_parse(rp__span_of(ports), &range);
    *address = (struct rp__link_address){.port = range.first};
    rp_status status = rp__tcp_choose_ip(&address->ip);
    struct tcp_socket *socket = status == RP_OK ? create(&address->ip, &status) : NULL;
    if (socket == NULL)
        return status;
    const int error = bind_within(socket, &address->ip, range);
    if (error != 0) {
        close_socket(&socket->base);
        return error == EADDRINUSE && range.first != 0
                   ? rp_fail(RP_ERR_ADDRESS_IN_USE,
                             "every port in tcp_ports (%s) is in use; each open tcp device needs "
                             "one, so widen the range",
                             ports)
                   : fail_to_listen(error, address);
    }
    read_local_address(socket);
    *address = socket->local;
    *reserved = &socket->base;
    return RP_OK;
}

/* ---- Connecting ---- */

/* Keep-alive probes end an idle connection about `stall_timeout` after its peer's host is cut off.
 * TCP_USER_TIMEOUT would also end one whose job is merely suspended with data in flight. */
static void tune(const struct tcp_socket *socket)
{
    const uint64_t half_s = rp__setting(RP__SETTING_STALL_TIMEOUT) / RP__NS_PER_S / 2;
    const int idle_s = (int)RP__MIN(RP__MAX(half_s, 1), KEEPALIVE_MOST_S);
    set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, idle_s);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, RP__MAX(idle_s / KEEPALIVE_PROBES, 1));
    set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT,
               socket->base.dialled ? UNSENT_BYTES_MAX : UNSENT_BYTES_AT_FIRST);
}

static void widen(struct rp__link_socket *socket)
{
    set_option((struct tcp_socket *)socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES_MAX);
}

static RP__COLD rp_status fail_with(int error, const struct rp__link_socket *socket)
{
    const struct address_text peer = text_of(&((const struct tcp_socket *)socket)->remote);
    switch (error) {
    case ECONNREFUSED:
        return rp_fail(RP_ERR_REFUSED, "nothing listens at %s", peer.text);
    case ECONNRESET:
    case EPIPE:
        return rp_fail(RP_ERR_DISCONNECTED,
                       "the connection with %s was reset, by the peer or by a firewall", peer.text);
    case ETIMEDOUT:
        return rp_fail(RP_ERR_TIMEOUT,
                       "the host at %s does not answer; it is down, or the network is partitioned",
                       peer.text);
    case ENETUNREACH:
    case EHOSTUNREACH:
    case ENETDOWN:
    case EHOSTDOWN:
        return rp_fail(RP_ERR_UNREACHABLE, "cannot reach %s: %s; check the host and `ip route`",
                       peer.text, rp__errno_text(error).text);
    case EFAULT:
        return rp_fail(RP_ERR_BAD_MEMORY,
                       "a registered buffer was unmapped during a transfer with %s", peer.text);
    default:
        return rp__fail_errno(error, "cannot talk to %s", peer.text);
    }
}

static rp_status accept_peer(struct rp__link_socket *listener, struct rp__link_socket **accepted)
{
    struct sockaddr_storage address = {0};
    const int fd = accept4(listener->fd, (struct sockaddr *)&address, &(socklen_t){sizeof address},
                           SOCK_CLOEXEC | SOCK_NONBLOCK);
    /* Any error but a shortage belongs to a connection that has already ended. */
    if (fd < 0 && errno != EMFILE && errno != ENFILE && errno != ENOMEM && errno != ENOBUFS)
        return RP_ERR_AGAIN;
    rp_status status = RP_OK;
    struct tcp_socket *socket = wrap(fd, &status);
    if (socket == NULL)
        return status;
    socket->remote = address_of(&address);
    read_local_address(socket);
    tune(socket);
    *accepted = &socket->base;
    return RP_OK;
}

static rp_status dial(const struct rp__link_address *address, struct rp__link_socket **dialled)
{
    rp_status status = RP_OK;
    struct tcp_socket *socket = create(&address->ip, &status);
    if (socket == NULL)
        return status;
    socket->base.dialled = true;
    socket->remote = *address;
    tune(socket);
    struct sockaddr_storage target;
    const socklen_t length = rp__link_ip_to_socket(&address->ip, (uint16_t)address->port, &target);
    if (connect(socket->base.fd, (struct sockaddr *)&target, length) != 0 && errno != EINPROGRESS) {
        status = fail_with(errno, &socket->base);
        close_socket(&socket->base);
        return status;
    }
    *dialled = &socket->base;
    return RP_OK;
}

/* The socket becomes writable when it has connected, and the first send reports a failure. */
static rp_status finish_dial(struct rp__link_socket *socket)
{
    (void)socket;
    return RP_OK;
}

/* ---- Moving bytes ----
 *
 * libc's own send and receive calls are cancellation points, and these run under the data path's
 * lock. */

static int result_of(long moved, const struct rp__link_socket *socket)
{
    if (moved >= 0)
        return (int)moved;
    return errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS
               ? RP_ERR_AGAIN
               : fail_with(errno, socket);
}

static int send_vector(struct rp__link_socket *socket, struct iovec *buffers, size_t count,
                       bool more)
{
    const long flags = MSG_NOSIGNAL | (more ? MSG_MORE : 0);
    if (count == 1)
        return result_of(
            syscall(SYS_sendto, socket->fd, buffers->iov_base, buffers->iov_len, flags, NULL, 0L),
            socket);
    struct msghdr message = {.msg_iov = buffers, .msg_iovlen = (uint8_t)count};
    return result_of(syscall(SYS_sendmsg, socket->fd, &message, flags), socket);
}

static int recv_vector(struct rp__link_socket *socket, struct iovec *buffers, size_t count)
{
    return result_of(count == 1 ? syscall(SYS_recvfrom, socket->fd, buffers->iov_base,
                                          buffers->iov_len, 0L, NULL, NULL)
                                : syscall(SYS_readv, socket->fd, buffers, count),
                     socket);
}

/* Setting this option sends what is pending, even if it was set already. */
static void push(struct rp__link_socket *socket)
{
    set_option((struct tcp_socket *)socket, IPPROTO_TCP, TCP_NODELAY, 1);
}

static void reset_on_close(struct rp__link_socket *socket)
{
    const struct linger at_once = {.l_onoff = 1};
    setsockopt(socket->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

static bool is_cut_off(const struct rp__link_socket *socket, uint64_t duration_ns)
{
    struct tcp_info info = {0};
    getsockopt(socket->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_retransmits != 0 && info.tcpi_last_ack_recv * RP__NS_PER_MS >= duration_ns;
}

/* ---- The tables ---- */

static const struct rp__link_address *local_address(const struct rp__link_socket *socket)
{
    return &((const struct tcp_socket *)socket)->local;
}

static const struct rp__link_address *remote_address(const struct rp__link_socket *socket)
{
    return &((const struct tcp_socket *)socket)->remote;
}

static rp_status probe(uint32_t *node)
{
    *node = 0;
    return RP_OK;
}

static rp_status look_up(const char *fabric, struct rp__address *address)
{
    (void)fabric;
    return rp__address_resolve_ip(address);
}

static const struct rp__link_network network = {
    .reserve = reserve,
    .start_listening = start_listening,
    .local_address = local_address,
    .remote_address = remote_address,
    .send_vector = send_vector,
    .recv_vector = recv_vector,
    .push = push,
    .widen = widen,
    .reset_on_close = reset_on_close,
    .is_cut_off = is_cut_off,
};

const struct rp__link rp__tcp_link = {
    .name = "tcp",
    .layer = RP_LINK_TCP,
    .network = &network,
    .probe = probe,
    .look_up = look_up,
    .listen = open_listener,
    .accept = accept_peer,
    .dial = dial,
    .finish_dial = finish_dial,
    .close = close_socket,
};
