/* Who may connect, what a stranger costs, and what the device opens unasked. */
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "guards.h"
#include "mock.h"

#define SECRET "correct horse battery staple"
#define DESCRIPTORS 128
#define PENDING_LIMIT (DESCRIPTORS / 4 + 1)

static const struct variant sends = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
static const rp_gid no_gid;

/* An empty text leaves its setting alone. */
struct options {
    char allow[64];
    char key[2 * KIB]; /* the contents of the file */
    bool few_descriptors;
};

static int apply_options(void *args)
{
    const struct options *options = args;
    if (options->few_descriptors)
        expect(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) == 0);
    if (options->key[0] != '\0') {
        char path[32];
        const int fd = memfd_create("key", MFD_CLOEXEC);
        expect(write(fd, options->key, strlen(options->key)) == (ssize_t)strlen(options->key));
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        expect_ok(rp_setting_set("tcp_key_file", path));
    }
    return rp_setting_set("tcp_allow", options->allow);
}

static struct side *side_with(struct options options)
{
    struct side *side = side_spawn();
    expect_ok(SIDE_CALL(side, apply_options, &options));
    expect_ok(side_open(side));
    return side;
}

static uint16_t listen_on(struct side *side)
{
    char address[RP_ADDRESS_MAX];
    side_listen(side, address);
    return port_of_address(address);
}

static void expect_admitted(struct side *client, struct side *server)
{
    const struct end one = end_create(client, NULL, (rp_qp_attr){0});
    const struct end other = end_create(server, NULL, (rp_qp_attr){0});
    ends_connect_managed(&one, &other);
}

static void expect_refused(struct side *client, struct side *server, const char *words)
{
    char address[RP_ADDRESS_MAX];
    side_listen(server, address);
    const struct end end = end_create(client, NULL, (rp_qp_attr){0});
    expect_status(end_connect(&end, address, (rp_conn_attr){0}), RP_ERR_PERMISSION);
    expect_mention(words);
}

/* ---- The hello ---- */

/* Each adds 1 to a byte. */
static const struct {
    enum hello_field field;
    bool dialler_dropped;
    const char *complaint; /* of a device that has dialled by endpoint; null if it has none */
} hello_lies[] = {
    {HELLO_MAGIC, true, "is not an rdmaproxy tcp device"},
    {HELLO_VERSION, true,
     "speaks version 2 of the tcp device's protocol and this process version 1"},
    {HELLO_VERDICT, true, "tcp_allow"},
    {HELLO_HAS_KEY, true, "has a key and this process has none"},
    {HELLO_LID, false, NULL},
    {HELLO_GID, false, "another device has taken the peer's place"},
    {HELLO_NONCE, false, NULL},
    {HELLO_TOKEN, false, NULL},
};

static void a_dialler_lies_in_every_field(const void *unused)
{
    (void)unused;
    const struct pair bystander = PAIR(&sends, .responder_here = true);
    const uint16_t port = listen_on(side_here());
    for (size_t i = 0; i < COUNT_OF(hello_lies); i++) {
        const enum hello_field field = hello_lies[i].field;
        suite_step("the field at %d", field);
        struct hello hello = dialler_hello(&no_gid);
        hello.bytes[field]++;
        const int fd = socket_dial(port);
        /* Another version's hello might be this short. */
        expect(socket_send(fd, &hello, field == HELLO_VERSION ? HELLO_VERDICT : sizeof hello));
        expect_equal(socket_receive(fd, &hello, sizeof hello), field != HELLO_MAGIC);
        expect(field == HELLO_MAGIC || memcmp(&hello, "RPTC\1\0\0\0", HELLO_VERDICT) == 0);
        expect_answers(fd, hello_lies[i].dialler_dropped ? "hang-up" : "");
        socket_reset(fd);
        expect_works(&bystander, 0, SMALL);
    }
}

static void an_acceptor_lies_in_every_field(const void *unused)
{
    (void)unused;
    const struct pair bystander = PAIR(&sends, .responder_here = true);
    for (size_t i = 0; i < COUNT_OF(hello_lies); i++) {
        const char *complaint = hello_lies[i].complaint;
        suite_step("the field at %d", hello_lies[i].field);
        struct hello hello;
        const struct mock mock = mock_take_call((rp_qp_attr){0}, &hello);
        post_send(&mock.end, work_create(1, RP_OP_SEND, (rp_sge){0}));
        hello = acceptor_hello(&mock.gid);
        hello.bytes[hello_lies[i].field]++;
        expect(socket_send(mock.fd, &hello, sizeof hello));
        expect_answers(mock.fd, complaint != NULL ? "hang-up" : "REQUEST");
        if (complaint != NULL) {
            char text[RP_TEXT_MAX];
            const rp_wc wc = expect_sent(&mock.end, 1, RP_WC_RETRY_EXC_ERR);
            expect_ok(rp_qp_explain(mock.end.qp, &wc, text, sizeof text));
            if (strstr(text, complaint) == NULL)
                fail_at(HERE, "\"%s\" does not say \"%s\"", text, complaint);
        }
        socket_reset(mock.fd);
        expect_works(&bystander, 0, SMALL);
    }
}

/* The impostor knows the GID, the QP numbers, the PSN and the key. It tries a token of its own, the
 * hash that the device gives anyone who claims that GID, and the token that the device shows it. */
static void a_claim_to_the_peers_gid_is_not_believed(const void *unused)
{
    (void)unused;
    const struct variant writes = {RP_OP_WRITE, MEMORY_HEAP, MEMORY_HEAP};
    const struct pair pair = PAIR(&writes, .responder_here = true);
    const rp_endpoint *victim = &pair.requester.info.local;
    struct hello shown;
    const struct mock dialled = mock_take_call((rp_qp_attr){0}, &shown);
    struct frame write =
        mock_request(&(struct mock){.end = pair.responder}, RP_OP_WRITE, &pair.remote, SMALL);
    write.at[FROM_QP] = victim->qp_num;
    write.at[PSN] = victim->psn;

    struct hello hello = dialler_hello(&victim->gid);
    for (int round = 0; round < 3; round++) {
        struct hello answer;
        const int fd = mock_dial(port_of_gid(&pair.responder.info.local.gid), &hello, &answer);
        /* Until the device has greeted the real peer, it does not know whom to believe. */
        struct frame nak;
        do {
            write.at[ATTEMPT]++;
            expect(send_frame(fd, &write));
            nak = await_frame(fd, NAK);
        } while (nak.at[CODE] == CONNECTING);
        expect_equal(nak.at[CODE], ABSENT);
        socket_reset(fd);
        memcpy(hello.bytes + HELLO_TOKEN, (round == 0 ? &answer : &shown)->bytes + HELLO_TOKEN,
               HELLO_BYTES - HELLO_TOKEN);
    }
    socket_reset(dialled.fd);
    expect_intact(&pair.remote);
    expect_works(&pair, 0, SMALL);
}

/* ---- The allow-list and the key ---- */

static void tcp_allow_admits_only_its_networks(const void *unused)
{
    (void)unused;
    struct side *closed = side_with((struct options){.allow = "127.0.0.2/31, ::1"});
    expect_refused(side_here(), closed, "tcp_allow");
    expect_admitted(side_here(), side_with((struct options){.allow = "::1 127.0.0.0/31"}));
    expect_status(rp_setting_set("tcp_allow", "127.0.0.0/33"), RP_ERR_CONFIG);

    /* A refusal says nothing of the device. */
    const int fd = socket_dial(listen_on(closed));
    const struct hello refusal = {{'R', 'P', 'T', 'C', 1, [HELLO_VERDICT] = 1}};
    struct hello answer;
    expect(socket_receive(fd, &answer, sizeof answer));
    expect(memcmp(&answer, &refusal, sizeof answer) == 0);
    expect_answers(fd, "hang-up");
    socket_reset(fd);
}

static void both_sides_need_the_same_key(const void *unused)
{
    (void)unused;
    struct side *server = side_with((struct options){.key = SECRET});
    expect_admitted(side_with((struct options){.key = SECRET "\n"}), server);
    expect_admitted(side_with((struct options){.key = "\xef\xbb\xbf" SECRET "\r\n"}), server);
    struct side *other = side_with((struct options){.key = SECRET "."});
    expect_refused(other, server, "another key");
    expect_refused(side_here(), server, "has a key and this process has none");
    expect_refused(other, side_here(), "has no key and this process has one");
}

static void a_bad_key_file_keeps_the_device_shut(const void *unused)
{
    (void)unused;
    struct side *side = side_spawn();
    struct options options = {.key = "fifteen letters \r\n"};
    for (int round = 0; round < 2; round++) {
        expect_ok(SIDE_CALL(side, apply_options, &options));
        expect_status(side_open(side), RP_ERR_CONFIG);
        expect_mention("16 to 1024 bytes");
        memset(options.key, 'k', 1025);
    }
    rp_device *device = NULL;
    expect_ok(rp_setting_set("tcp_key_file", "/nonexistent/key"));
    const rp_status status = rp_device_open("tcp", NULL, &device);
    expect_ok(rp_setting_set("tcp_key_file", NULL));
    expect_status(status, RP_ERR_CONFIG);
    expect_mention("/nonexistent/key");
}

static struct hello keyed_hello(void)
{
    struct hello hello = dialler_hello(&no_gid);
    hello.bytes[HELLO_HAS_KEY] = 1;
    return hello;
}

static struct rp__digest proof_of(uint8_t role, const struct hello hellos[2])
{
    const struct rp__digest key = rp__sha256(SECRET, strlen(SECRET));
    uint8_t transcript[1 + 2 * HELLO_BYTES] = {role};
    memcpy(transcript + 1, hellos, sizeof transcript - 1);
    return rp__hmac_sha256(&key, transcript, sizeof transcript);
}

static void expect_proof_taken(int fd, struct rp__digest proof, const struct hello *hellos)
{
    const struct rp__digest wanted =
        hellos != NULL ? proof_of(1, hellos) : (struct rp__digest){{0}};
    expect(socket_send(fd, &proof, sizeof proof) && socket_receive(fd, &proof, sizeof proof));
    expect(memcmp(&proof, &wanted, sizeof proof) == 0);
    expect_answers(fd, hellos != NULL ? "" : "hang-up");
    socket_reset(fd);
}

static void a_proof_fits_one_handshake_and_one_role(const void *unused)
{
    (void)unused;
    const uint16_t port = listen_on(side_with((struct options){.key = SECRET}));
    struct hello hellos[2] = {keyed_hello()};
    int fd = mock_dial(port, &hellos[0], &hellos[1]);
    const struct rp__digest first = proof_of(0, hellos);
    expect_proof_taken(fd, first, hellos);
    expect_proof_taken(mock_dial(port, &hellos[0], &hellos[1]), first, NULL);
    fd = mock_dial(port, &hellos[0], &hellos[1]);
    expect_proof_taken(fd, proof_of(1, hellos), NULL);
    for (size_t i = 0; i < COUNT_OF(hello_lies); i++) {
        if (hello_lies[i].dialler_dropped)
            continue;
        fd = mock_dial(port, &hellos[0], &hellos[1]);
        hellos[0].bytes[hello_lies[i].field]++;
        expect_proof_taken(fd, proof_of(0, hellos), NULL);
    }
}

/* ---- Strangers ---- */

struct usage {
    int descriptors;
    int listening;   /* TCP sockets */
    int most_unsent; /* bytes that the kernel holds for one of them */
    long resident_kib;
};

static int measure(void *args)
{
    struct usage *usage = args;
    *usage = (struct usage){0};
    for (int fd = 0; fd < 1024; fd++) {
        int listening = 0;
        int protocol = 0;
        usage->descriptors += fcntl(fd, F_GETFD) >= 0;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &(socklen_t){sizeof listening});
        getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
        usage->listening += listening != 0 && protocol == IPPROTO_TCP;
        int unsent = 0;
        if (protocol == IPPROTO_TCP && ioctl(fd, TIOCOUTQ, &unsent) == 0 &&
            unsent > usage->most_unsent)
            usage->most_unsent = unsent;
    }
    char text[128] = "";
    const int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    expect(fd >= 0 && read(fd, text, sizeof text - 1) > 0);
    close(fd);
    usage->resident_kib = strtol(text + strcspn(text, " "), NULL, 10) * (getpagesize() / 1024);
    return RP_OK;
}

static struct usage usage_of(struct side *side)
{
    struct usage usage;
    expect_ok(SIDE_CALL(side, measure, &usage));
    return usage;
}

static void half_open_connections_leave_descriptors_for_a_real_peer(const void *unused)
{
    (void)unused;
    struct side *server = side_with((struct options){.few_descriptors = true});
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(server, address);
    const struct end accepting = end_create(server, NULL, (rp_qp_attr){0});
    const struct end connecting = end_create(side_here(), NULL, (rp_qp_attr){0});
    const struct usage before = usage_of(server);
    int strangers[2 * DESCRIPTORS];
    for (size_t i = 0; i < COUNT_OF(strangers); i++) {
        strangers[i] = socket_dial(port_of_address(address));
        socket_send(strangers[i], "RPTC", i % 5);
    }
    const rp_conn_attr attr = {.flags = RP_CONN_NONBLOCK};
    expect_ok(end_connect(&connecting, address, attr));
    expect_ok(end_accept(&accepting, side_take_request(server, listener, NULL), attr));
    expect_event(side_here(), RP_EVENT_CONNECTED);
    /* The real peer's connection, and a few that the library opens when it first needs them. */
    expect(usage_of(server).descriptors - before.descriptors <= PENDING_LIMIT + 4);
    for (size_t i = 0; i < COUNT_OF(strangers); i++)
        socket_reset(strangers[i]);
}

static void idle_strangers_make_room_and_real_peers_stay(const void *unused)
{
    (void)unused;
    struct side *server = side_with((struct options){.few_descriptors = true});
    const struct pair by_endpoint = PAIR(&sends, .peer = server);
    const struct pair managed = PAIR(&sends, .peer = server, .managed = true);
    expect_works(&by_endpoint, 0, SMALL);
    const uint16_t port = listen_on(server);
    const struct hello hello = dialler_hello(&no_gid);
    int strangers[2 * DESCRIPTORS];
    for (size_t i = 0; i < COUNT_OF(strangers); i++)
        strangers[i] = mock_dial(port, &hello, NULL);
    expect(usage_of(server).descriptors <= DESCRIPTORS / 8 * 7 + 1);
    expect_works(&by_endpoint, 0, SMALL);
    expect_works(&managed, 0, SMALL);
    expect_admitted(side_here(), server);
    for (size_t i = 0; i < COUNT_OF(strangers); i++)
        socket_reset(strangers[i]);
}

static void strangers_that_owe_a_proof_do_not_crowd_out_a_newcomer(const void *unused)
{
    (void)unused;
    const uint16_t port =
        listen_on(side_with((struct options){.key = SECRET, .few_descriptors = true}));
    struct hello hellos[2] = {keyed_hello()};
    int strangers[PENDING_LIMIT + 2];
    for (size_t i = 0; i < PENDING_LIMIT; i++)
        strangers[i] = mock_dial(port, &hellos[0], NULL);
    const int newcomer = socket_dial(port);
    strangers[PENDING_LIMIT] = socket_dial(port);
    strangers[PENDING_LIMIT + 1] = mock_dial(port, &hellos[0], NULL);
    expect(socket_send(newcomer, &hellos[0], HELLO_BYTES));
    expect(socket_receive(newcomer, &hellos[1], HELLO_BYTES));
    expect_proof_taken(newcomer, proof_of(0, hellos), hellos);
    for (size_t i = 0; i < COUNT_OF(strangers); i++)
        socket_reset(strangers[i]);
}

static void slow_senders_hold_up_nobody_and_reserve_nothing(const void *unused)
{
    (void)unused;
    const struct pair bystander = PLAIN_PAIR(&sends);
    const uint16_t port = listen_on(side_peer());
    const struct hello hello = dialler_hello(&no_gid);
    const struct frame huge = {{[TYPE] = REQUEST, [LENGTH] = FRAGMENT_MAX, [TOTAL] = 1U << 31}};
    uint8_t bytes[HEADER_BYTES + 8] = {0};
    frame_encode(&huge, bytes);
    expect_works(&bystander, 0, SMALL);
    const struct usage before = usage_of(side_peer());
    int slow[32];
    for (size_t i = 0; i < COUNT_OF(slow); i++)
        slow[i] = mock_dial(port, &hello, NULL);
    for (size_t at = 0; at < sizeof bytes; at++) {
        for (size_t i = 0; i < COUNT_OF(slow); i++)
            expect(socket_send(slow[i], &bytes[at], 1));
        expect_works(&bystander, 0, SMALL);
    }
    expect(usage_of(side_peer()).resident_kib - before.resident_kib < 32L * KIB);
    for (size_t i = 0; i < COUNT_OF(slow); i++) {
        expect_equal(await_frame(slow[i], NAK).at[CODE], ABSENT);
        socket_reset(slow[i]);
    }
}

#define PROBE_RUN_BYTES ((size_t)4096 * HEADER_BYTES)

/* Each probe earns an answer of its own length. False if the device has hung up. */
static bool send_probe_run(int fd)
{
    static uint8_t probes[PROBE_RUN_BYTES];
    for (size_t at = 0; at < sizeof probes; at += HEADER_BYTES)
        frame_encode(&(struct frame){{[TYPE] = PROBE}}, probes + at);
    return socket_send(fd, probes, sizeof probes);
}

static void a_stranger_that_never_reads_its_answers_is_dropped(const void *unused)
{
    (void)unused;
    const struct pair bystander = PLAIN_PAIR(&sends);
    const struct hello hello = dialler_hello(&no_gid);
    const int fd = mock_dial(listen_on(side_peer()), &hello, NULL);
    /* The device queues 4 MiB, and the kernel's buffers hold the rest. */
    for (size_t sent = 0; send_probe_run(fd); sent += PROBE_RUN_BYTES) {
        expect(sent < 128 * MIB);
        expect_works(&bystander, 0, SMALL);
    }
    socket_reset(fd);
    expect_works(&bystander, 0, SMALL);
}

static void send_unread_probes(int fd, size_t bytes)
{
    expect(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){64 * KIB}, sizeof(int)) == 0);
    for (size_t sent = 0; sent < bytes && send_probe_run(fd);)
        sent += PROBE_RUN_BYTES;
}

/* Each stays below the limit for one connection, and together they pass the device's. */
static void strangers_share_one_limit_on_unread_answers(const void *unused)
{
    (void)unused;
    struct side *server = side_with((struct options){0});
    const struct pair bystander = PAIR(&sends, .peer = server);
    const uint16_t port = listen_on(server);
    const struct hello hello = dialler_hello(&no_gid);
    const int quiet = mock_dial(port, &hello, NULL);
    struct pollfd strangers[8];
    for (size_t i = 0; i < COUNT_OF(strangers); i++) {
        strangers[i] = (struct pollfd){.fd = mock_dial(port, &hello, NULL)};
        send_unread_probes(strangers[i].fd, 3 * MIB);
        expect_works(&bystander, 0, SMALL);
    }
    for (int waited_ms = 0; poll(strangers, COUNT_OF(strangers), 0) < 3; waited_ms++) {
        expect(waited_ms < PATIENCE_MS);
        poll(NULL, 0, 1);
    }
    expect(usage_of(server).most_unsent < 256 * (int)KIB);
    expect_answers(quiet, "");
    expect_admitted(side_here(), server);
    expect_works(&bystander, 0, SMALL);
    socket_reset(quiet);
    for (size_t i = 0; i < COUNT_OF(strangers); i++)
        socket_reset(strangers[i].fd);
}

/* Together they pass the device's limit too, but only one of them is behind at a time. */
static void answers_that_were_read_count_no_more(const void *unused)
{
    (void)unused;
    const uint16_t port = listen_on(side_peer());
    const struct hello hello = dialler_hello(&no_gid);
    int strangers[10];
    for (size_t i = 0; i < COUNT_OF(strangers); i++) {
        strangers[i] = mock_dial(port, &hello, NULL);
        send_unread_probes(strangers[i], 8 * PROBE_RUN_BYTES);
        for (size_t left = 8 * PROBE_RUN_BYTES / HEADER_BYTES; left != 0; left--)
            await_frame(strangers[i], NAK);
    }
    for (size_t i = 0; i < COUNT_OF(strangers); i++) {
        expect_answers(strangers[i], "");
        socket_reset(strangers[i]);
    }
}

static void responses_that_nobody_reads_are_not_buffered(const void *unused)
{
    (void)unused;
    const struct pair bystander = PAIR(&sends, .responder_here = true);
    const struct mock mock = mock_open((rp_qp_attr){0});
    const struct buffer source =
        buffer_create(side_here(), mock.end.pd, MEMORY_ALLOCATED, 16 * MIB, ACCESS_ALL);
    const struct usage before = usage_of(side_here());
    struct frame read = mock_request(&mock, RP_OP_READ, &source, 16 * MIB);
    for (int i = 0; i < 16; i++, read.at[SEQUENCE]++) {
        expect(send_frame(mock.fd, &read));
        expect_works(&bystander, 0, SMALL);
    }
    expect(usage_of(side_here()).resident_kib - before.resident_kib < 32L * KIB);
    expect_equal(await_frame(mock.fd, RESPONSE).at[TOTAL], 16 * MIB);
    socket_reset(mock.fd);
}

/* ---- What is opened unasked ---- */

static int listening_here(void)
{
    struct usage usage;
    measure(&usage);
    return usage.listening;
}

static int open_step_by_step(void *args)
{
    (void)args;
    const int inherited = listening_here();
    rp_qp *qp = NULL;
    rp_pd *pd = pd_create(side_here());
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = cq_create(side_here(), 256)};
    buffer_create(side_here(), pd, MEMORY_HEAP, SMALL, ACCESS_ALL);
    expect_ok(rp_qp_create(pd, &attr, &qp));
    keep(KEPT_QP, qp);
    expect_equal(listening_here(), inherited);

    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(side_here(), address);
    expect_equal(listening_here(), inherited + 1);
    expect_ok(side_release(side_here(), listener));
    expect_equal(listening_here(), inherited);

    expect_ok(rp_qp_query(qp, &(rp_qp_info){.size = sizeof(rp_qp_info)}));
    expect_equal(listening_here(), inherited + 1);
    return RP_OK;
}

static void no_port_listens_until_the_program_asks(const void *unused)
{
    (void)unused;
    expect_ok(side_call(side_spawn(), open_step_by_step, NULL, 0));
}

static int connect_a_hub(void *address)
{
    const int inherited = listening_here();
    static uint8_t large[MIB];
    rp_hub *hub = NULL;
    rp_channel *channel = NULL;
    expect_ok(rp_hub_open("tcp", NULL, &hub));
    expect_ok(rp_channel_connect(hub, address, &channel, PATIENCE_MS));
    expect_ok(rp_channel_send(channel, large, sizeof large, PATIENCE_MS));
    expect_equal(listening_here(), inherited);
    expect_ok(rp_channel_close(channel, PATIENCE_MS));
    return rp_hub_close(hub);
}

static void a_hub_that_only_connects_opens_no_port(const void *unused)
{
    (void)unused;
    static uint8_t large[MIB];
    rp_hub *hub = NULL;
    rp_acceptor *acceptor = NULL;
    rp_channel *channel = NULL;
    char address[RP_ADDRESS_MAX];
    expect_ok(rp_hub_open("tcp", NULL, &hub));
    expect_ok(rp_channel_listen(hub, "127.0.0.1:0", 0, &acceptor));
    snprintf(address, sizeof address, "%s", rp_acceptor_address(acceptor));
    struct side *client = side_spawn();
    side_start(client, connect_a_hub, address, sizeof address);
    expect_ok(rp_channel_accept(acceptor, &channel, PATIENCE_MS));
    expect_equal(expect_ok(rp_channel_recv(channel, large, sizeof large, PATIENCE_MS)), MIB);
    expect_ok(side_finish(client, address, sizeof address));
    expect_ok(rp_channel_close(channel, PATIENCE_MS));
    expect_ok(rp_acceptor_close(acceptor));
    expect_ok(rp_hub_close(hub));
}

static void expect_other_than_tcp(rp_device *device)
{
    keep(KEPT_DEVICE, device);
    expect(strcmp(rp_device_name(device), "tcp") != 0);
}

static int open_defaults(void *args)
{
    (void)args;
    rp_device *device = NULL;
    expect_ok(rp_setting_set("device", ""));
    expect_ok(rp_device_open(NULL, NULL, &device));
    expect_other_than_tcp(device);
    expect_ok(rp_device_open_route("127.0.0.1:1", NULL, &device));
    expect_other_than_tcp(device);
    return RP_OK;
}

static void tcp_is_not_the_default(const void *unused)
{
    (void)unused;
    expect_ok(side_call(side_spawn(), open_defaults, NULL, 0));
}

void add_admission_cases(void)
{
    CASE("hello", a_dialler_lies_in_every_field);
    CASE("hello", an_acceptor_lies_in_every_field);
    CASE("hello", a_claim_to_the_peers_gid_is_not_believed);
    CASE("admission", tcp_allow_admits_only_its_networks);
    CASE("admission", both_sides_need_the_same_key);
    CASE("admission", a_bad_key_file_keeps_the_device_shut);
    CASE("admission", a_proof_fits_one_handshake_and_one_role);
    CASE("strangers", half_open_connections_leave_descriptors_for_a_real_peer);
    CASE("strangers", idle_strangers_make_room_and_real_peers_stay);
    CASE("strangers", strangers_that_owe_a_proof_do_not_crowd_out_a_newcomer);
    CASE("strangers", slow_senders_hold_up_nobody_and_reserve_nothing);
    CASE("strangers", a_stranger_that_never_reads_its_answers_is_dropped);
    CASE("strangers", strangers_share_one_limit_on_unread_answers);
    CASE("strangers", answers_that_were_read_count_no_more);
    CASE("strangers", responses_that_nobody_reads_are_not_buffered);
    CASE("unasked", no_port_listens_until_the_program_asks);
    CASE("unasked", a_hub_that_only_connects_opens_no_port);
    CASE("unasked", tcp_is_not_the_default);
}
