/* A pipe between two processes: each one's input becomes the other's output.
 *
 *     netcat --listen 127.0.0.1:7471 >copy </dev/null &
 *     netcat 127.0.0.1:7471 <file
 *
 * A further argument names the devices. With several, or several addresses, the pipe survives the
 * loss of one: netcat rxe0@10.0.0.1:7471,rxe1@10.0.1.1:7471 rxe0,rxe1
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

enum { BUFFER_SIZE = 1 << 20, TIMEOUT_MS = 30000 };

static rp_hub *hub;
static rp_stream *stream;

static int check(int result)
{
    if (result < 0) {
        fprintf(stderr, "netcat: %s\n", rp_last_error());
        _exit(1);
    }
    return result;
}

static size_t check_io(ssize_t result, const char *what)
{
    if (result < 0) {
        perror(what);
        _exit(1);
    }
    return (size_t)result;
}

static void *copy_input(void *memory)
{
    const char *buffer = memory;
    size_t length;

    while ((length = check_io(read(STDIN_FILENO, memory, BUFFER_SIZE), "netcat: input")) > 0) {
        for (size_t done = 0; done < length;)
            done +=
                (size_t)check(rp_stream_write(stream, buffer + done, length - done, RP_FOREVER));
    }
    check(rp_stream_shutdown(stream));
    return NULL;
}

static void copy_output(char *buffer)
{
    size_t length;

    while ((length = (size_t)check(rp_stream_read(stream, buffer, BUFFER_SIZE, RP_FOREVER))) > 0) {
        for (size_t done = 0; done < length;)
            done += check_io(write(STDOUT_FILENO, buffer + done, length - done), "netcat: output");
    }
}

static void accept_one(const char *paths)
{
    rp_acceptor *acceptor;

    check(rp_stream_listen(hub, paths, 1, &acceptor));
    fprintf(stderr, "listening on %s\n", rp_acceptor_address(acceptor));
    check(rp_stream_accept(acceptor, &stream, RP_FOREVER));
    check(rp_acceptor_close(acceptor));
}

int main(int argc, char **argv)
{
    const int listening = argc > 1 && strcmp(argv[1], "--listen") == 0;
    char **arguments = argv + 1 + listening;
    const int count = argc - 1 - listening;
    void *memory;
    pthread_t input;

    if (count < 1 || count > 2 || arguments[0][0] == '-') {
        fputs("usage: netcat [--listen] PATHS [DEVICES]\n", stderr);
        return 2;
    }
    check(rp_hub_open(arguments[1], NULL, &hub));
    check(rp_hub_alloc(hub, 2 * BUFFER_SIZE, &memory));
    if (listening)
        accept_one(arguments[0]);
    else
        check(rp_stream_connect(hub, arguments[0], &stream, TIMEOUT_MS));

    if (pthread_create(&input, NULL, copy_input, memory) != 0)
        check(rp_fail(RP_ERR_NO_RESOURCES, "cannot start a thread"));
    copy_output((char *)memory + BUFFER_SIZE);
    pthread_join(input, NULL);

    check(rp_stream_close(stream, RP_FOREVER));
    check(rp_hub_free(hub, memory));
    check(rp_hub_close(hub));
    return 0;
}
