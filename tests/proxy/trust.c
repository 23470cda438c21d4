/* Clients that break the protocol, and daemons that speak another. */
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "rogue.h"

static void send_bytes(const void *bytes, size_t length)
{
    struct rp__link_socket *socket = rogue.control.socket;
    expect_equal(socket->link->send(socket, bytes, length, -1), length);
}

static void scribbling_loses_the_connection(void)
{
    const struct pair bystander = start_with_bystander("");
    uint64_t state = suite_options.seed;
    const uint32_t rounds = suite_rounds(10);
    for (uint32_t round = 0; round < rounds; round++) {
        rogue_enter();
        for (size_t at = 0; at < sizeof *rogue.shared; at += sizeof(uint64_t)) {
            const uint64_t noise = random_next(&state);
            memcpy(rogue.mapping.base + at, &noise, sizeof noise);
        }
        rogue_ring_doorbell();
        expect_dropped("the client");
    }
    expect_unharmed(&bystander, rounds);
}

static void a_malformed_request_loses_the_connection(void)
{
    static const struct {
        enum rp__entry_type type;
        uint32_t queue_offset;
        uint16_t opcode;
        size_t length;
    } abuses[] = {
        {RP__ENTRY_COMPLETION, 0, 0, RP__POST_HEAD},
        {RP__ENTRY_SEND, 1, 0, RP__POST_HEAD},
        {RP__ENTRY_SRQ_RECV, 0, 0, RP__POST_HEAD},
        {RP__ENTRY_SEND, 0, 0, RP__POST_HEAD - 1},
        {RP__ENTRY_SEND, 0, 0, RP__POST_HEAD + 1},
        {RP__ENTRY_RECV, 0, 0, RP__POST_HEAD + (RP_MAX_SGE + 1) * sizeof(rp_sge)},
        {RP__ENTRY_SEND, 0, RP_OP_FETCH_ADD, RP__POST_HEAD},
    };
    const struct pair bystander = start_with_bystander("");
    for (size_t i = 0; i < COUNT_OF(abuses); i++) {
        suite_step("abuse %zu", i);
        rogue_enter();
        const union rp__entry entry = {
            .post = {.queue = rogue.qp + abuses[i].queue_offset, .opcode = abuses[i].opcode}};
        rp__ring_write(&rogue.posts, abuses[i].type, &entry, abuses[i].length);
        rogue_ring_doorbell();
        expect_dropped("the client");
    }
    expect_unharmed(&bystander, COUNT_OF(abuses));
}

static rp_wc rogue_completion(struct rp__ring_reader *completions)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    struct rp__entry_head head;
    union rp__entry entry;
    while (rp__ring_read(completions, &head, &entry) != RP__RING_ENTRY) {
        expect(now_ms() < deadline);
        sleep_us(200);
    }
    return entry.wc;
}

/* The daemon's own library refuses the middle request of three. */
static void a_refused_request_fails_in_order_and_the_session_goes_on(void)
{
    static const struct {
        uint16_t opcode;
        uint16_t flags;
        size_t payload;
    } refused[] = {{99, 0, 0},
                   {RP_OP_READ, RP_SEND_INLINE, 8},
                   {RP_OP_WRITE, RP_SEND_INLINE, RP__PROXY_INLINE_MAX},
                   {RP_OP_READ, 0, 2 * sizeof(rp_sge)}};
    daemon_start("");
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        suite_step("request %zu", i);
        rogue_enter();
        struct rp__ring_reader completions = rp__ring_reader(&rogue.shared->completions);
        for (uint32_t tag = 0; tag < 3; tag++) {
            const union rp__entry entry = {
                .post = {.queue = rogue.qp,
                         .tag = tag,
                         .opcode = tag == 1 ? refused[i].opcode : RP_OP_WRITE,
                         .flags = tag == 1 ? refused[i].flags : RP_SEND_SIGNALED}};
            rp__ring_write(&rogue.posts, RP__ENTRY_SEND, &entry,
                           RP__POST_HEAD + (tag == 1 ? refused[i].payload : 0));
        }
        rogue_ring_doorbell();
        rp_wc wcs[3];
        for (uint32_t tag = 0; tag < 3; tag++) {
            wcs[tag] = rogue_completion(&completions);
            expect_equal((uint32_t)wcs[tag].id, tag);
        }
        expect(wcs[0].status == RP_WC_SUCCESS || wcs[0].status == RP_WC_FLUSH_ERR);
        expect(wcs[1].status == RP_WC_LOC_QP_OP_ERR || wcs[1].status == RP_WC_LOC_PROT_ERR);
        expect_equal(wcs[2].status, RP_WC_FLUSH_ERR);
        rogue_prepare(RP__PROXY_QP_QUERY, rogue.qp);
        expect_ok(rogue_call());
        expect_equal(rogue.reply.qp.info.state, RP_QP_ERROR);
        rogue_leave();
    }
    expect_equal(daemon_counter("clients_dropped"), 0);
}

static void a_message_that_is_no_call_loses_the_connection(void)
{
    static const struct rp__wire_header headers[] = {
        {RP__PROXY_CALL, 0}, {RP__PROXY_REPLY, 0}, {RP__PROXY_CALL, UINT32_MAX}};
    const struct pair bystander = start_with_bystander("");
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        rogue_enter();
        send_bytes(&headers[i], sizeof headers[i]);
        expect_dropped("message");
    }
    static const uint32_t ops[] = {RP__PROXY_PD_CREATE, RP__PROXY_OP_COUNT};
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        expect_ok(rp__control_open(&rogue.control));
        rogue_prepare(RP__PROXY_LIST, 0)->op = ops[i];
        expect_status(rogue_call(), RP_ERR_DEVICE_LOST);
        expect_dropped("unknown or too early");
    }
    expect_unharmed(&bystander, COUNT_OF(headers) + COUNT_OF(ops));
}

static void half_a_message_loses_the_connection(void)
{
    const struct pair bystander = start_with_bystander("client_timeout 1s\n");
    rogue_enter();
    send_bytes(&(struct rp__wire_header){RP__PROXY_CALL, sizeof rogue.call},
               sizeof(struct rp__wire_header));
    send_bytes(&rogue.call, sizeof rogue.call / 2);
    expect_works(&bystander, 0, PAIR_SIZE);
    expect_dropped("half a message");
    expect_unharmed(&bystander, 1);
}

static void never_reading_loses_the_connection(void)
{
    const struct pair bystander = start_with_bystander("client_timeout 1s\n");
    rogue_enter();
    rogue_prepare(RP__PROXY_QP_QUERY, rogue.qp);
    for (rp_status status = RP_OK; status == RP_OK;) {
        status =
            rp__wire_send(&rogue.control.wire, RP__PROXY_CALL, &rogue.call, sizeof rogue.call, -1);
        struct pollfd room = {rogue.control.socket->fd, POLLOUT, 0};
        while (status == RP_ERR_AGAIN && daemon_counter("clients_dropped") == 0) {
            expect_works(&bystander, 0, SMALL);
            poll(&room, 1, 20);
            status = rp__wire_flush(&rogue.control.wire);
        }
    }
    expect_unharmed(&bystander, 1);
    rogue_leave();
}

static void silence_loses_the_connection(void)
{
    daemon_start("client_timeout 300ms\n");
    if (rp__control_open(&rogue.control) == RP_OK)
        expect_dropped("opened no device");
    else
        expect_mention("opened no device");
}

static int unix_socket(const char *path, bool listens)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const struct sockaddr *name = (const struct sockaddr *)&address;
    expect(listens ? bind(fd, name, sizeof address) == 0 && listen(fd, 1) == 0
                   : connect(fd, name, sizeof address) == 0);
    return fd;
}

/* A loopback socket whose last close blocks for as long as `*listener` is open. */
static int lingering_socket(int *listener)
{
    static const uint8_t filler[64 * KIB];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    const struct linger linger = {.l_onoff = 1, .l_linger = 600};
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    *listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bind(*listener, name, length) != 0 || listen(*listener, 1) != 0 ||
        getsockname(*listener, name, &length) != 0 || connect(fd, name, length) != 0)
        skip_because("this host has no loopback");
    while (send(fd, filler, sizeof filler, MSG_DONTWAIT) > 0)
        continue;
    expect(setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger) == 0);
    return fd;
}

static void an_unread_descriptor_holds_up_nobody_else(void)
{
    static const uint8_t padding[2 * RP__WIRE_BODY_MAX];
    if (over_scif())
        skip_because("SCIF carries no descriptors");
    daemon_start("");
    int listener = -1;
    const int lingering = lingering_socket(&listener);
    rogue_enter();
    daemon_signal(SIGSTOP);
    expect_ok(rp__wire_send(&rogue.control.wire, RP__PROXY_LEAVE, NULL, 0, -1));
    send_bytes(padding, sizeof padding);
    expect_ok(rp__wire_send(&rogue.control.wire, RP__PROXY_LEAVE, NULL, 0, lingering));
    close(lingering);
    daemon_signal(SIGCONT);
    struct pollfd hangup = {rogue.control.socket->fd, POLLRDHUP, 0};
    expect_equal(poll(&hangup, 1, PATIENCE_MS), 1);
    expect_equal(daemon_counter("clients_served"), 1);
    close(listener);
    rogue_leave();
    await_counter("clients_now", 0);
}

struct framed_greeting {
    struct rp__wire_header header;
    struct rp__proxy_greeting greeting;
};

static const struct framed_greeting from_the_future = {
    {RP__PROXY_GREETING, sizeof(struct rp__proxy_greeting)},
    {RP__PROXY_MAGIC, RP__PROXY_VERSION + 1}};

static void the_daemon_refuses_another_version(void)
{
    daemon_start("");
    const int fd = unix_socket(daemon_socket(), false);
    expect_equal(write(fd, &from_the_future, sizeof from_the_future), sizeof from_the_future);
    struct {
        struct rp__wire_header header;
        struct rp__proxy_failure failure;
    } answer;
    expect_equal(recv(fd, &answer, sizeof answer, MSG_WAITALL), sizeof answer);
    close(fd);
    expect_equal(answer.header.type, RP__PROXY_HANGUP);
    expect_equal(answer.failure.status, RP_ERR_PROTOCOL);
    expect(strstr(answer.failure.text, "version 2") && strstr(answer.failure.text, "version 1"));
}

static int open_through(void *args)
{
    rp_device *device = NULL;
    expect_ok(rp_setting_set("proxy", args));
    return rp_device_open("proxy:shm", NULL, &device);
}

static void the_client_refuses_another_version(void)
{
    daemon_start("");
    char path[80];
    snprintf(path, sizeof path, "%s.future", daemon_socket());
    const int listener = unix_socket(path, true);
    struct side *client = side_spawn();
    side_start(client, open_through, path, sizeof path);
    const int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    expect_equal(write(fd, &from_the_future, sizeof from_the_future), sizeof from_the_future);
    unlink(path);
    expect_status(side_finish(client, path, sizeof path), RP_ERR_PROTOCOL);
    expect_mention("version 2");
    close(fd);
    close(listener);
}

const struct proxy_case trust_cases[] = {
    CASE(scribbling_loses_the_connection),
    CASE(a_malformed_request_loses_the_connection),
    CASE(a_refused_request_fails_in_order_and_the_session_goes_on),
    CASE(a_message_that_is_no_call_loses_the_connection),
    CASE(half_a_message_loses_the_connection),
    CASE(never_reading_loses_the_connection),
    CASE(silence_loses_the_connection),
    CASE(an_unread_descriptor_holds_up_nobody_else),
    CASE(the_daemon_refuses_another_version),
    CASE(the_client_refuses_another_version),
    {0},
};
