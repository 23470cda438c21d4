/* Speaks the protocol of rdma-core's ibv_rc_pingpong, in either role. It shows how to connect QPs
 * without the connection manager: the endpoints travel over a TCP socket.
 *
 *     rc_pingpong [-p PORT] [-s BYTES] [-n ROUNDS] [-m MTU] [-a LISTEN_HOST]
 *     rc_pingpong [-p PORT] [-s BYTES] [-n ROUNDS] [-m MTU] SERVER_HOST
 *
 * Give both ends the same size, rounds and MTU. On RoCE the original also needs `-g GID_INDEX`.
 */
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

/* An endpoint on the wire is "LID:QPN:PSN:GID" in fixed-width hexadecimal, with a terminator. */
enum { LID_AT = 0, QPN_AT = 5, PSN_AT = 12, GID_AT = 19, WIRE_SIZE = 52 };
enum { TIMEOUT_S = 60 };

static const char goodbye[] = "done";

struct options {
    bool listens;
    const char *host;
    const char *port;
    uint32_t size;
    uint32_t rounds;
    uint32_t mtu;
};

static _Noreturn void stop(const char *step, const char *why)
{
    fprintf(stderr, "rc_pingpong: %s: %s\n", step, why);
    exit(1);
}

static int rdma(int result)
{
    if (result < 0)
        stop(rp_status_name(result), rp_last_error());
    return result;
}

static int posix(int result, const char *step)
{
    if (result < 0)
        stop(step, strerror(errno));
    return result;
}

static int accept_one(int fd, const struct addrinfo *address)
{
    struct sockaddr_storage bound;
    socklen_t length = sizeof bound;
    char port[NI_MAXSERV] = "";

    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    posix(bind(fd, address->ai_addr, address->ai_addrlen), "bind");
    posix(listen(fd, 1), "listen");
    posix(getsockname(fd, (struct sockaddr *)&bound, &length), "getsockname");
    getnameinfo((struct sockaddr *)&bound, length, NULL, 0, port, sizeof port, NI_NUMERICSERV);
    printf("listening on port %s\n", port);
    fflush(stdout);
    const int peer = posix(accept(fd, NULL, NULL), "accept");
    close(fd);
    return peer;
}

static int open_socket(const struct options *options)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE};
    const struct timeval patience = {.tv_sec = TIMEOUT_S};
    struct addrinfo *address;
    const int error = getaddrinfo(options->host, options->port, &hints, &address);

    if (error != 0)
        stop("address", gai_strerror(error));
    int fd = posix(socket(address->ai_family, SOCK_STREAM, 0), "socket");
    if (options->listens)
        fd = accept_one(fd, address);
    else
        posix(connect(fd, address->ai_addr, address->ai_addrlen), "connect");
    freeaddrinfo(address);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    return fd;
}

static void put(int fd, const char *bytes, size_t length)
{
    posix((int)send(fd, bytes, length, MSG_NOSIGNAL), "send");
}

static void get(int fd, char *bytes, size_t length)
{
    if (posix((int)recv(fd, bytes, length, MSG_WAITALL), "recv") != (int)length)
        stop("recv", "the peer hung up");
}

static void put_endpoint(int fd, const rp_endpoint *endpoint)
{
    char wire[WIRE_SIZE];

    snprintf(wire, sizeof wire, "%04x:%06x:%06x:", endpoint->lid, endpoint->qp_num, endpoint->psn);
    for (size_t i = 0; i < sizeof endpoint->gid.bytes; i++)
        snprintf(&wire[GID_AT + 2 * i], 3, "%02x", endpoint->gid.bytes[i]);
    put(fd, wire, sizeof wire);
}

static uint32_t hex(const char *text, size_t digits)
{
    char field[8] = "";

    memcpy(field, text, digits);
    if (strspn(field, "0123456789abcdefABCDEF") != digits)
        stop("recv", "the peer does not speak ibv_rc_pingpong");
    return (uint32_t)strtoul(field, NULL, 16);
}

static rp_endpoint get_endpoint(int fd)
{
    char wire[WIRE_SIZE];

    get(fd, wire, sizeof wire);
    rp_endpoint endpoint = {.lid = hex(&wire[LID_AT], 4),
                            .qp_num = hex(&wire[QPN_AT], 6),
                            .psn = hex(&wire[PSN_AT], 6)};
    for (size_t i = 0; i < sizeof endpoint.gid.bytes; i++)
        endpoint.gid.bytes[i] = (uint8_t)hex(&wire[GID_AT + 2 * i], 2);
    return endpoint;
}

/* The server answers only once its QP is ready, so the client's first message finds it so. */
static void connect_qp(rp_qp *qp, const struct options *options)
{
    const int fd = open_socket(options);
    rp_qp_info info = {.size = sizeof info};
    char last_word[sizeof goodbye];

    rdma(rp_qp_query(qp, &info));
    if (!options->listens)
        put_endpoint(fd, &info.local);
    const rp_endpoint peer = get_endpoint(fd);
    rdma(rp_connect_endpoint(qp, &peer));
    if (options->listens) {
        put_endpoint(fd, &info.local);
        get(fd, last_word, sizeof last_word);
    } else {
        put(fd, goodbye, sizeof goodbye);
    }
    close(fd);
}

/* Each side sends when its last send is done and it is its turn. The client starts. */
static void play(rp_qp *qp, rp_cq *cq, const rp_mr *mr, const struct options *options)
{
    const rp_sge in = rp_mr_sge(mr, 0, options->size);
    const rp_sge out = rp_mr_sge(mr, options->size, options->size);
    const rp_recv_wr receive = {.sges = &in, .sge_count = 1};
    const rp_send_wr send = {.sges = &out, .sge_count = 1, .flags = RP_SEND_SIGNALED};
    uint32_t started = 0;
    uint32_t sent = 0;
    uint32_t received = 0;

    rdma(rp_post_recv(qp, &receive, 1, NULL));
    connect_qp(qp, options);
    while (sent < options->rounds || received < options->rounds) {
        const bool our_turn = options->listens ? started < received : started == received;
        rp_wc wc;

        if (our_turn && started == sent && started < options->rounds) {
            rdma(rp_post_send(qp, &send, 1, NULL));
            started++;
        }
        if (rdma(rp_cq_wait(cq, &wc, 1, TIMEOUT_S * 1000)) == 0)
            stop("wait", "the peer is silent");
        if (wc.status != RP_WC_SUCCESS)
            stop(rp_wc_status_name(wc.status), rp_wc_status_text(wc.status));
        if (wc.opcode == RP_WC_SEND) {
            sent++;
        } else if (wc.length == options->size) {
            received++;
            rdma(rp_post_recv(qp, &receive, 1, NULL));
        } else {
            stop("receive", "the peer uses another size");
        }
    }
}

static _Noreturn void usage(void)
{
    fprintf(stderr, "usage: rc_pingpong [-p PORT] [-s BYTES] [-n ROUNDS] [-m MTU] "
                    "[-a LISTEN_HOST | SERVER_HOST]\n");
    exit(2);
}

static uint32_t positive(const char *text)
{
    char *end;
    const long value = strtol(text, &end, 0);

    if (*end != '\0' || value <= 0 || value > INT32_MAX)
        usage();
    return (uint32_t)value;
}

static struct options parse(int argc, char **argv)
{
    struct options options = {.port = "18515", .size = 4096, .rounds = 1000, .mtu = 1024};

    for (int option; (option = getopt(argc, argv, "a:p:s:n:m:")) != -1;) {
        if (option == 'a')
            options.host = optarg;
        else if (option == 'p')
            options.port = optarg;
        else if (option == 's')
            options.size = positive(optarg);
        else if (option == 'n')
            options.rounds = positive(optarg);
        else if (option == 'm')
            options.mtu = positive(optarg);
        else
            usage();
    }
    options.listens = optind == argc;
    if (!options.listens && (options.host != NULL || optind + 1 != argc))
        usage();
    if (!options.listens)
        options.host = argv[optind];
    return options;
}

int main(int argc, char **argv)
{
    const struct options options = parse(argc, argv);
    rp_qp_attr attr = {.size = sizeof attr, .tuning.mtu = options.mtu};
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr;
    rp_qp *qp;

    rdma(rp_device_open(NULL, NULL, &device));
    rdma(rp_pd_create(device, &pd));
    rdma(rp_cq_create(device, NULL, &attr.send_cq));
    rdma(rp_mr_alloc(pd, 2 * (size_t)options.size, RP_ACCESS_LOCAL_WRITE, &mr));
    rdma(rp_qp_create(pd, &attr, &qp));

    play(qp, attr.send_cq, mr, &options);
    printf("%u rounds of %u bytes on %s\n", options.rounds, options.size, rp_device_name(device));

    rdma(rp_qp_destroy(qp));
    rdma(rp_mr_destroy(mr));
    rdma(rp_cq_destroy(attr.send_cq));
    rdma(rp_pd_destroy(pd));
    rdma(rp_device_close(device));
    return 0;
}
