/* What a bare TCP socket does when both sides poll it, as the limit for the tcp device.
 *
 *     tcp_socket listen|connect IPV4 PORT lat|bw MILLISECONDS SIZE
 *
 * `lat` counts one-way trips of a ping-pong, and `bw` messages sent one way, each with a system
 * call of its own. The listener prints a line when it is ready. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/cli.h"
#include "common/json.h"
#include "support/support.h"

struct side {
    int socket;
    bool listens;
    bool ping_pong;
    uint8_t *buffer;
    size_t size;
};

static void move(const struct side *side, bool sending, size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t moved =
            sending ? send(side->socket, side->buffer + done, size - done, MSG_DONTWAIT)
                    : recv(side->socket, side->buffer + done, size - done, MSG_DONTWAIT);

        bench_require(moved > 0 || (moved < 0 && errno == EAGAIN), sending ? "send" : "recv");
        done += moved > 0 ? (size_t)moved : 0;
    }
}

static void pass(const struct side *side, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        move(side, !side->listens, side->size);
        if (side->ping_pong)
            move(side, side->listens, side->size);
    }
    if (!side->ping_pong)
        move(side, side->listens, 1);
}

static void serve(const struct side *side)
{
    for (uint64_t count = 1; count != 0; pass(side, count))
        bench_read(side->socket, &count, sizeof(count));
}

/* Doubles the count until a pass takes long enough. The shorter passes warm up. */
static double measure(const struct side *side, uint64_t milliseconds)
{
    for (uint64_t count = 1;; count *= 2) {
        bench_write(side->socket, &count, sizeof(count));

        const uint64_t start = bench_now_ns();

        pass(side, count);

        const uint64_t elapsed = bench_now_ns() - start;

        if (elapsed >= milliseconds * 1000000 / 2) {
            bench_write(side->socket, &(uint64_t){0}, sizeof(count));
            pass(side, 0);
            return (double)count * (side->ping_pong ? 2e9 : 1e9) / (double)elapsed;
        }
    }
}

static int meet(bool listens, const struct sockaddr_in *address)
{
    const int on = 1;
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    if (listens) {
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
        bench_require(bind(fd, (const struct sockaddr *)address, sizeof(*address)) == 0, "bind");
        bench_require(listen(fd, 1) == 0, "listen");
        puts("ready");
        fflush(stdout);
        fd = accept(fd, NULL, NULL);
    } else {
        bench_require(connect(fd, (const struct sockaddr *)address, sizeof(*address)) == 0,
                      "connect");
    }
    bench_require(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0, "setsockopt");
    return fd;
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = {.sin_family = AF_INET};

    cli_set_name("tcp_socket");
    if (argc != 7 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1) {
        fputs("Usage: tcp_socket listen|connect IPV4 PORT lat|bw MILLISECONDS SIZE\n", stderr);
        return CLI_USAGE;
    }
    address.sin_port = htons((uint16_t)bench_argument("PORT", argv[3], 1, UINT16_MAX));

    const uint64_t milliseconds = bench_argument("MILLISECONDS", argv[5], 1, 3600000);
    struct side side = {.listens = strcmp(argv[1], "listen") == 0,
                        .ping_pong = strcmp(argv[4], "lat") == 0,
                        .size = bench_argument("SIZE", argv[6], 1, 1U << 30)};

    side.buffer = bench_heap(side.size);
    side.socket = meet(side.listens, &address);
    if (side.listens) {
        serve(&side);
    } else {
        const double rate = measure(&side, milliseconds);
        struct json json = json_begin(stdout);

        json_double(&json, "msgs_per_s", rate);
        json_end(&json);
    }
    free(side.buffer);
    return cli_finish(CLI_DONE);
}
