/* Speaks the protocol of rdma-core's rping, in either role, so that either end can be the original.
 *
 *     rping -s [-a HOST] [-p PORT] [-v]
 *     rping -c -a HOST [-p PORT] [-C COUNT] [-S BYTES] [-v]
 *
 * In each round the client offers a source buffer, which the server reads, and then a sink, to
 * which the server writes what it read. The server answers each offer when it is done with it.
 */
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

enum { DATA_MAX = 65536, TIMEOUT_MS = 60000 };

/* Every message has this shape, in network byte order. An answer's content is ignored. */
struct offer {
    uint64_t addr;
    uint32_t rkey;
    uint32_t length;
};

struct memory {
    struct offer received;
    char source[DATA_MAX];
    char sink[DATA_MAX];
};

struct session {
    rp_cq *cq;
    rp_qp *qp;
    rp_mr *mr;
    struct memory *memory;
    bool verbose;
};

static _Noreturn void give_up(const char *why)
{
    fprintf(stderr, "rping: %s\n", why);
    exit(1);
}

static void must(int result)
{
    if (result < 0)
        give_up(rp_last_error());
}

static void expect_message(const struct session *session)
{
    const rp_sge sge = rp_mr_sge(session->mr, 0, sizeof(struct offer));

    must(rp_post_recv(session->qp, &(rp_recv_wr){.sges = &sge, .sge_count = 1}, 1, NULL));
}

static void send_message(const struct session *session, struct offer offer)
{
    const rp_sge sge = {.addr = (uintptr_t)&offer, .length = sizeof offer};
    const rp_send_wr wr = {.sges = &sge, .sge_count = 1, .flags = RP_SEND_INLINE};

    must(rp_post_send(session->qp, &wr, 1, NULL));
}

/* Waits for a completion of this kind, passing over those of sends. False if the peer has left. */
static bool await(const struct session *session, rp_wc_opcode opcode)
{
    for (rp_wc wc;;) {
        const int count = rp_cq_wait(session->cq, &wc, 1, TIMEOUT_MS);

        must(count);
        if (count == 0)
            give_up("the peer is silent");
        if (wc.status == RP_WC_FLUSH_ERR)
            return false;
        if (wc.status != RP_WC_SUCCESS)
            give_up(rp_wc_status_text(wc.status));
        if (wc.opcode == RP_WC_RECV && wc.length != sizeof(struct offer))
            give_up("the peer does not speak rping");
        if (wc.opcode == opcode)
            return true;
    }
}

/* Takes the client's next offer, moves up to `*length` bytes from or to it, and answers. */
static bool serve_offer(const struct session *session, rp_opcode opcode, uint32_t *length)
{
    if (!await(session, RP_WC_RECV))
        return false;
    const struct offer offer = session->memory->received;
    if (be32toh(offer.length) < *length)
        *length = be32toh(offer.length);
    const rp_sge sge = rp_mr_sge(session->mr, offsetof(struct memory, sink), *length);
    const rp_send_wr wr = {.opcode = opcode,
                           .sges = &sge,
                           .sge_count = 1,
                           .remote_addr = be64toh(offer.addr),
                           .rkey = be32toh(offer.rkey)};

    expect_message(session);
    must(rp_post_send(session->qp, &wr, 1, NULL));
    if (!await(session, opcode == RP_OP_READ ? RP_WC_READ : RP_WC_WRITE))
        give_up("the client left in the middle of a round");
    send_message(session, (struct offer){0});
    return true;
}

static unsigned long serve(const struct session *session, rp_device *device, const char *address)
{
    rp_listener *listener;
    rp_request *request;
    unsigned long rounds = 0;

    must(rp_listen(device, address, NULL, &listener));
    printf("listening on %s\n", rp_listener_address(listener));
    fflush(stdout);
    must(rp_listener_wait(listener, &request, RP_FOREVER));
    must(rp_accept(request, session->qp, NULL));
    must(rp_listener_destroy(listener));
    for (uint32_t length = DATA_MAX; serve_offer(session, RP_OP_READ, &length); length = DATA_MAX) {
        if (!serve_offer(session, RP_OP_WRITE, &length))
            give_up("the client left in the middle of a round");
        if (session->verbose)
            printf("round %lu: %u bytes\n", rounds, length);
        rounds++;
    }
    return rounds;
}

static void make_offer(const struct session *session, size_t offset, uint32_t length)
{
    send_message(session, (struct offer){htobe64(rp_mr_addr(session->mr) + offset),
                                         htobe32(rp_mr_rkey(session->mr)), htobe32(length)});
    if (!await(session, RP_WC_RECV))
        give_up("the server left");
    expect_message(session);
}

static void ping(const struct session *session, unsigned long round, uint32_t length)
{
    struct memory *memory = session->memory;

    /* The original server takes the data for a string, so only its last byte may be zero. */
    for (uint32_t i = 0; i < length - 1; i++)
        memory->source[i] = (char)('a' + (round + i) % 26);
    memory->source[length - 1] = '\0';
    memset(memory->sink, '?', length);
    make_offer(session, offsetof(struct memory, source), length);
    make_offer(session, offsetof(struct memory, sink), length);
    if (memcmp(memory->source, memory->sink, length) != 0)
        give_up("the data came back changed");
    if (session->verbose)
        printf("round %lu: %s\n", round, memory->sink);
}

struct options {
    int role; /* 's' or 'c' */
    char address[300];
    unsigned long count;
    uint32_t length;
    bool verbose;
};

static _Noreturn void usage(void)
{
    fprintf(stderr, "usage: rping -s [-a HOST] [-p PORT] [-v]\n"
                    "       rping -c -a HOST [-p PORT] [-C COUNT] [-S BYTES, to 65536] [-v]\n");
    exit(2);
}

static unsigned long number(const char *text, unsigned long most)
{
    char *end;
    const unsigned long value = strtoul(text, &end, 10);

    if (*end != '\0' || value == 0 || value > most)
        usage();
    return value;
}

static struct options parse(int argc, char **argv)
{
    struct options options = {.count = 10, .length = 64};
    const char *host = "";
    const char *port = "7174";

    for (int option; (option = getopt(argc, argv, "sca:p:C:S:vV")) != -1;) {
        if (option == 's' || option == 'c')
            options.role = option;
        else if (option == 'a')
            host = optarg;
        else if (option == 'p')
            port = optarg;
        else if (option == 'C')
            options.count = number(optarg, UINT32_MAX);
        else if (option == 'S')
            options.length = (uint32_t)number(optarg, DATA_MAX);
        else if (option == 'v')
            options.verbose = true;
        else if (option != 'V') /* the original's switch for checking the data, as we always do */
            usage();
    }
    if (optind != argc || options.role == 0 || (options.role == 'c' && host[0] == '\0'))
        usage();
    snprintf(options.address, sizeof options.address, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host,
             port);
    return options;
}

int main(int argc, char **argv)
{
    const struct options options = parse(argc, argv);
    struct session session = {.verbose = options.verbose};
    unsigned long rounds = 0;
    rp_device *device;
    rp_pd *pd;

    must(rp_device_open(NULL, NULL, &device));
    must(rp_pd_create(device, &pd));
    must(rp_cq_create(device, NULL, &session.cq));
    must(rp_mr_alloc(pd, sizeof(struct memory),
                     RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_WRITE,
                     &session.mr));
    session.memory = rp_mr_data(session.mr);
    const rp_qp_attr attr = {.size = sizeof attr, .flags = RP_QP_SIGNAL_ALL, .send_cq = session.cq};
    must(rp_qp_create(pd, &attr, &session.qp));
    expect_message(&session);

    if (options.role == 's') {
        rounds = serve(&session, device, options.address);
    } else {
        must(rp_connect(session.qp, options.address, NULL));
        for (; rounds < options.count; rounds++)
            ping(&session, rounds, options.length);
    }
    printf("%lu rounds on %s\n", rounds, rp_device_name(device));

    must(rp_qp_destroy(session.qp));
    must(rp_mr_destroy(session.mr));
    must(rp_cq_destroy(session.cq));
    must(rp_pd_destroy(pd));
    must(rp_device_close(device));
    return 0;
}
