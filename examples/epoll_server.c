/* An echo server for many clients, in one thread around epoll. It stops at SIGINT or SIGTERM.
 *
 *     epoll_server 127.0.0.1:7471 &
 *     echo hello | netcat 127.0.0.1:7471
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>

#include <rdmaproxy/rdmaproxy.h>

enum { CLIENTS = 256, BUFFER_SIZE = 32768, ACCEPTOR = CLIENTS, SIGNALS };

struct client {
    rp_stream *stream; /* null while the place is free */
    size_t length;     /* of what was read */
    size_t echoed;
    char buffer[BUFFER_SIZE];
};

static struct client clients[CLIENTS];
static int epoll_fd;

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "epoll_server: %s\n", rp_last_error());
        exit(1);
    }
    return result;
}

static void watch(int operation, int fd, uint32_t events, uint32_t id)
{
    struct epoll_event event = {.events = events, .data.u32 = id};

    if (epoll_ctl(epoll_fd, operation, fd, &event) != 0) {
        perror("epoll_server: epoll");
        exit(1);
    }
}

/* With timeout 0 the hub delivers the rest in the background. Closing also ends the watch. */
static void drop(struct client *client)
{
    rp_stream_close(client->stream, 0);
    client->stream = NULL;
}

static void admit(rp_acceptor *acceptor)
{
    rp_stream *stream;

    /* The hub holds at most CLIENTS streams, so there is always a free place. */
    for (uint32_t id = 0; id < CLIENTS; id++) {
        if (clients[id].stream != NULL)
            continue;
        if (rp_stream_accept(acceptor, &stream, 0) != RP_OK)
            return;
        clients[id].stream = stream;
        clients[id].length = clients[id].echoed = 0;
        const int fd = rp_stream_fd(stream);
        if (fd >= 0) {
            watch(EPOLL_CTL_ADD, fd, EPOLLIN, id);
        } else {
            fprintf(stderr, "epoll_server: %s\n", rp_last_error());
            drop(&clients[id]);
        }
    }
}

/* One buffer a turn, so that no client holds up the others. One that does not read is not read. */
static void serve(uint32_t id)
{
    struct client *client = &clients[id];
    const bool was_blocked = client->echoed < client->length;
    int result = 0;

    if (!was_blocked) {
        result = rp_stream_read(client->stream, client->buffer, BUFFER_SIZE, 0);
        client->length = result > 0 ? (size_t)result : 0;
        client->echoed = 0;
    }
    if (client->echoed < client->length) {
        result = rp_stream_write(client->stream, client->buffer + client->echoed,
                                 client->length - client->echoed, 0);
        client->echoed += result > 0 ? (size_t)result : 0;
    }
    if (result <= 0 && result != RP_ERR_AGAIN) {
        if (result < 0)
            fprintf(stderr, "epoll_server: %s\n", rp_last_error());
        drop(client);
    } else if (was_blocked != (client->echoed < client->length)) {
        watch(EPOLL_CTL_MOD, rp_stream_fd(client->stream), was_blocked ? EPOLLIN : EPOLLOUT, id);
    }
}

static void run(rp_acceptor *acceptor)
{
    for (;;) {
        struct epoll_event events[64];
        const int count = epoll_wait(epoll_fd, events, 64, -1);

        for (int i = 0; i < count; i++) {
            if (events[i].data.u32 == SIGNALS)
                return;
            if (events[i].data.u32 == ACCEPTOR)
                admit(acceptor);
            else
                serve(events[i].data.u32);
        }
    }
}

int main(int argc, char **argv)
{
    rp_hub *hub;
    rp_acceptor *acceptor;
    sigset_t signals;

    if (argc != 2 || argv[1][0] == '-') {
        fputs("usage: epoll_server PATHS\n", stderr);
        return 2;
    }
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    watch(EPOLL_CTL_ADD, signalfd(-1, &signals, SFD_CLOEXEC), EPOLLIN, SIGNALS);

    const rp_hub_attr attr = {.size = sizeof(attr), .max_channels = CLIENTS, .window = 8};
    check(rp_hub_open(NULL, &attr, &hub));
    check(rp_stream_listen(hub, argv[1], CLIENTS, &acceptor));
    watch(EPOLL_CTL_ADD, check(rp_acceptor_fd(acceptor)), EPOLLIN, ACCEPTOR);
    printf("listening on %s\n", rp_acceptor_address(acceptor));
    fflush(stdout);

    run(acceptor);

    for (uint32_t id = 0; id < CLIENTS; id++)
        drop(&clients[id]);
    check(rp_acceptor_close(acceptor));
    check(rp_hub_close(hub));
    return 0;
}
