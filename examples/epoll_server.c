/* An echo server for many clients, in one thread around epoll. One descriptor stands for all of
 * them, and the hub lists those that are ready. It stops at SIGINT or SIGTERM.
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

enum { CLIENTS = 256, BUFFER_SIZE = 32768, BATCH = 64 };

struct client {
    rp_stream *stream; /* null while the place is free */
    size_t length;     /* of what was read */
    size_t echoed;
    char buffer[BUFFER_SIZE];
};

static struct client clients[CLIENTS];

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "epoll_server: %s\n", rp_last_error());
        exit(1);
    }
    return result;
}

static void add_to_epoll(int epoll_fd, int fd)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};

    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) != 0) {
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
    /* The hub holds at most CLIENTS streams, so there is always a free place. */
    for (struct client *client = clients; client < clients + CLIENTS; client++) {
        if (client->stream != NULL)
            continue;
        if (rp_stream_accept(acceptor, &client->stream, 0) != RP_OK)
            return;
        client->length = client->echoed = 0;
        check(rp_stream_watch(client->stream, RP_READY_IN, client));
    }
}

/* One buffer a turn, so that no client holds up the others. One that does not read is not read. */
static void serve(struct client *client)
{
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
        check(rp_stream_watch(client->stream, was_blocked ? RP_READY_IN : RP_READY_OUT, client));
    }
}

static void serve_those_ready(rp_hub *hub, rp_acceptor *acceptor)
{
    rp_ready ready[BATCH];
    const int count = check(rp_hub_wait_ready(hub, ready, BATCH, 0));

    for (int i = 0; i < count; i++) {
        if (ready[i].context == acceptor)
            admit(acceptor);
        else
            serve(ready[i].context);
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
    const int epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    const int signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
    add_to_epoll(epoll_fd, signal_fd);

    const rp_hub_attr attr = {.size = sizeof(attr), .max_channels = CLIENTS, .window = 8};
    check(rp_hub_open(NULL, &attr, &hub));
    check(rp_stream_listen(hub, argv[1], CLIENTS, &acceptor));
    check(rp_acceptor_watch(acceptor, RP_READY_IN, acceptor));
    add_to_epoll(epoll_fd, check(rp_hub_ready_fd(hub)));
    printf("listening on %s\n", rp_acceptor_address(acceptor));
    fflush(stdout);

    for (struct epoll_event event;
         epoll_wait(epoll_fd, &event, 1, -1) != 1 || event.data.fd != signal_fd;)
        serve_those_ready(hub, acceptor);

    for (uint32_t id = 0; id < CLIENTS; id++)
        drop(&clients[id]);
    check(rp_acceptor_close(acceptor));
    check(rp_hub_close(hub));
    return 0;
}
