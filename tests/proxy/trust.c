/* Clients that break the rules, speaking the protocol by hand. */
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "proxy.h"
#include "proxy/line.h"
#include "proxy/ring.h"

#define IOVA UINT64_C(0x10000)
#define PAGE 4096U

static const rp_qp_attr plain;

static struct {
    struct rp__line line;
    struct rp__link_window window;
    struct rp__proxy_shared *shared;
    struct rp__ring_writer posts;
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    uint32_t pd, cq, qp;
} rogue;

static struct rp__proxy_call *prepare(enum rp__proxy_op op, uint32_t handle)
{
    return rp__proxy_prepare(&rogue.call, op, handle);
}

static rp_status call(void)
{
    return rp__line_call(&rogue.line, &rogue.call, -1, &rogue.reply);
}

static uint32_t create(void)
{
    expect_ok(call());
    return rogue.reply.handle;
}

/* Opens the device, and makes a QP that is connected to itself. */
static void rogue_enter(void)
{
    expect_ok(rp__line_open(&rogue.line));
    snprintf(prepare(RP__PROXY_OPEN, 0)->device, RP_NAME_MAX, "shm");
    expect_ok(call());
    struct rp__link_socket *socket = rogue.line.socket;
    const struct rp__link_ticket ticket = {rogue.reply.token, rp__wire_take_fd(&rogue.line.wire)};
    const size_t size = rp__align_up(sizeof *rogue.shared, (uint64_t)sysconf(_SC_PAGESIZE));
    expect_ok(socket->link->attach(socket, &ticket, size, &rogue.window));
    if (ticket.fd >= 0)
        close(ticket.fd);
    rogue.shared = (struct rp__proxy_shared *)(void *)rogue.window.base;
    rogue.posts = rp__ring_writer(&rogue.shared->posts, socket->link->flush);

    prepare(RP__PROXY_PD_CREATE, 0);
    rogue.pd = create();
    prepare(RP__PROXY_CQ_CREATE, 0)->number = 16;
    rogue.cq = create();
    prepare(RP__PROXY_QP_CREATE, rogue.pd)->qp.send_depth = 4;
    rogue.call.qp.send_cq = rogue.call.qp.recv_cq = rogue.cq;
    rogue.qp = create();
    for (rp_qp_state state = RP_QP_INIT; state <= RP_QP_RTS; state++) {
        const rp_endpoint self = rogue.reply.qp.info.local;
        prepare(RP__PROXY_QP_MODIFY, rogue.qp)->change.state = state;
        rogue.call.change.has_peer = state == RP_QP_RTR;
        rogue.call.change.peer = self;
        expect_ok(call());
    }
}

static void rogue_leave(void)
{
    if (rogue.shared != NULL)
        rogue.line.socket->link->detach(&rogue.window);
    rogue.shared = NULL;
    rp__line_close(&rogue.line);
}

static void send_bytes(const void *bytes, size_t length)
{
    struct rp__link_socket *socket = rogue.line.socket;
    expect_equal(socket->link->send(socket, bytes, length, -1), length);
}

static void ring_bell(void)
{
    rp__ring_fence(&rogue.posts);
    rp__wire_send(&rogue.line.wire, RP__PROXY_DOORBELL, NULL, 0, -1);
}

static void expect_dropped(const char *words)
{
    while (rogue.line.ending.status == RP_OK) {
        struct pollfd socket = {rogue.line.socket->fd, POLLIN, 0};
        expect_equal(poll(&socket, 1, PATIENCE_MS), 1);
        rp__line_receive(&rogue.line);
    }
    expect_status(rp__line_explain(&rogue.line, RP_OK), RP_ERR_PROTOCOL);
    expect_mention(words);
    rogue_leave();
}

static struct pair start_with_bystander(const char *settings)
{
    daemon_start(settings);
    return client_requests(client_spawn(), RP_OP_SEND, MEMORY_HEAP, PAIR_SIZE, plain);
}

static void expect_unharmed(const struct pair *bystander, uint64_t dropped)
{
    await_counter("clients_dropped", dropped);
    await_counter("clients_now", 1);
    expect_works(bystander, 0, PAIR_SIZE);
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
            memcpy(rogue.window.base + at, &noise, sizeof noise);
        }
        ring_bell();
        expect_dropped("the client");
    }
    expect_unharmed(&bystander, rounds);
}

static void a_request_that_the_library_would_refuse_loses_the_connection(void)
{
    static const struct {
        enum rp__entry_type type;
        uint32_t queue_offset;
        uint16_t opcode;
        uint16_t flags;
        size_t length;
        uint32_t times;
    } abuses[] = {
        {RP__ENTRY_COMPLETION, 0, 0, 0, RP__POST_HEAD, 1},
        {RP__ENTRY_SEND, 1, 0, 0, RP__POST_HEAD, 1},
        {RP__ENTRY_SRQ_RECV, 0, 0, 0, RP__POST_HEAD, 1},
        {RP__ENTRY_SEND, 0, 0, 0, RP__POST_HEAD - 1, 1},
        {RP__ENTRY_SEND, 0, 0, 0, RP__POST_HEAD + 1, 1},
        {RP__ENTRY_RECV, 0, 0, 0, RP__POST_HEAD + (RP_MAX_SGE + 1) * sizeof(rp_sge), 1},
        {RP__ENTRY_SEND, 0, 99, 0, RP__POST_HEAD, 1},
        {RP__ENTRY_SEND, 0, RP_OP_FETCH_ADD, 0, RP__POST_HEAD, 1},
        {RP__ENTRY_SEND, 0, RP_OP_READ, RP_SEND_INLINE, RP__POST_HEAD + 8, 1},
        {RP__ENTRY_SEND, 0, 0, RP_SEND_INLINE, sizeof(struct rp__proxy_post), 1},
        {RP__ENTRY_SEND, 0, RP_OP_WRITE, 0, RP__POST_HEAD, 100},
    };
    const struct pair bystander = start_with_bystander("");
    for (size_t i = 0; i < COUNT_OF(abuses); i++) {
        suite_step("abuse %zu", i);
        rogue_enter();
        const union rp__entry entry = {.post = {.queue = rogue.qp + abuses[i].queue_offset,
                                                .opcode = abuses[i].opcode,
                                                .flags = abuses[i].flags}};
        for (uint32_t time = 0; time < abuses[i].times; time++)
            rp__ring_write(&rogue.posts, abuses[i].type, &entry, abuses[i].length);
        ring_bell();
        expect_dropped("the client");
    }
    expect_unharmed(&bystander, COUNT_OF(abuses));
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
        expect_ok(rp__line_open(&rogue.line));
        prepare(RP__PROXY_LIST, 0)->op = ops[i];
        expect_status(call(), RP_ERR_DEVICE_LOST);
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
    prepare(RP__PROXY_QP_QUERY, rogue.qp);
    for (rp_status status = RP_OK; status == RP_OK;) {
        status =
            rp__wire_send(&rogue.line.wire, RP__PROXY_CALL, &rogue.call, sizeof rogue.call, -1);
        struct pollfd room = {rogue.line.socket->fd, POLLOUT, 0};
        while (status == RP_ERR_AGAIN && daemon_counter("clients_dropped") == 0) {
            expect_works(&bystander, 0, SMALL);
            poll(&room, 1, 20);
            status = rp__wire_flush(&rogue.line.wire);
        }
    }
    expect_unharmed(&bystander, 1);
    rogue_leave();
}

static void silence_loses_the_connection(void)
{
    daemon_start("client_timeout 300ms\n");
    if (rp__line_open(&rogue.line) == RP_OK)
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
    expect_ok(rp__wire_send(&rogue.line.wire, RP__PROXY_LEAVE, NULL, 0, -1));
    send_bytes(padding, sizeof padding);
    expect_ok(rp__wire_send(&rogue.line.wire, RP__PROXY_LEAVE, NULL, 0, lingering));
    close(lingering);
    daemon_signal(SIGCONT);
    struct pollfd hangup = {rogue.line.socket->fd, POLLRDHUP, 0};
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
    expect_equal(answer.header.type, RP__PROXY_FAREWELL);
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

static uint32_t rogue_memory(uint64_t size)
{
    prepare(RP__PROXY_MEMORY_CREATE, 0)->memory_size = size;
    const uint32_t handle = create();
    if (rogue.reply.has_descriptor)
        close(rp__wire_take_fd(&rogue.line.wire));
    return handle;
}

static rp_status rogue_bind(uint32_t memory, uint64_t offset, uint64_t length, uint64_t iova)
{
    prepare(RP__PROXY_MR_CREATE, rogue.pd)->mr.memory = memory;
    rogue.call.mr.offset = offset;
    rogue.call.mr.length = length;
    rogue.call.mr.iova = iova;
    rogue.call.mr.access = ACCESS_ALL;
    return call();
}

static void calls_reach_only_the_clients_own_objects(void)
{
    const struct pair bystander = start_with_bystander("");
    rogue_enter();
    prepare(RP__PROXY_DESTROY, rogue.qp)->number = RP__PROXY_QP;
    expect_ok(call());
    /* The bystander's handles are among these. */
    for (uint32_t kind = 0; kind <= RP__PROXY_KIND_COUNT; kind++) {
        for (uint32_t index = 0; index < 4; index++) {
            prepare(RP__PROXY_DESTROY, index << 12 | 1)->number = kind;
            const bool own = index == 0 && (kind == RP__PROXY_CQ || kind == RP__PROXY_PD);
            expect_status(call(), own ? RP_OK : RP_ERR_INVALID);
        }
    }
    prepare(RP__PROXY_QP_QUERY, rogue.qp);
    expect_status(call(), RP_ERR_INVALID);
    rogue_leave();
    expect_unharmed(&bystander, 0);
}

static void regions_stay_inside_their_memory(void)
{
    daemon_start("");
    rogue_enter();
    const uint32_t memory = rogue_memory(PAGE);
    const uint64_t size = (uint64_t)sysconf(_SC_PAGESIZE);
    expect_status(rogue_bind(memory, 0, size + 1, IOVA), RP_ERR_INVALID);
    expect_status(rogue_bind(memory, UINT64_MAX, 2, IOVA), RP_ERR_INVALID);
    expect_status(rogue_bind(memory, 0, size, 0), RP_ERR_INVALID);
    expect_ok(rogue_bind(memory, 0, size, IOVA));
    prepare(RP__PROXY_DESTROY, memory)->number = RP__PROXY_MEMORY;
    expect_status(call(), RP_ERR_BUSY);
    prepare(RP__PROXY_MEMORY_CREATE, 0)->memory_size = UINT64_MAX;
    expect_status(call(), RP_ERR_LIMIT);
    prepare(RP__PROXY_MEMORY_ADOPT, 0)->memory_size = PAGE;
    expect_status(call(), RP_ERR_INVALID);
    rogue_leave();
}

static void memory_that_could_shrink_is_refused(void)
{
    if (over_scif())
        skip_because("SCIF carries no descriptors");
    daemon_start("");
    rogue_enter();
    const int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
    int pipe_fds[2];
    expect(unsealed >= 0 && ftruncate(unsealed, PAGE) == 0 && pipe(pipe_fds) == 0);
    prepare(RP__PROXY_MEMORY_ADOPT, 0)->memory_size = PAGE;
    expect_status(rp__line_call(&rogue.line, &rogue.call, pipe_fds[0], &rogue.reply),
                  RP_ERR_BAD_MEMORY);
    expect_ok(rp__line_call(&rogue.line, &rogue.call, unsealed, &rogue.reply));
    expect_status(rogue_bind(rogue.reply.handle, 0, PAGE, IOVA), RP_ERR_BAD_MEMORY);
    close(unsealed);
    close(pipe_fds[0]);
    close(pipe_fds[1]);
    rogue_leave();
}

static void expect_no_address_in(const void *bytes, size_t length)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/maps", daemon_pid());
    FILE *maps = fopen(line, "re");
    expect(maps != NULL);
    uint64_t found = 0;
    while (fgets(line, sizeof line, maps) != NULL) {
        char *rest = NULL;
        const uint64_t start = strtoull(line, &rest, 16);
        const uint64_t end = strtoull(rest + 1, NULL, 16);
        /* A sanitizer's shadow covers so much that any two small numbers would fall inside. */
        for (size_t at = 0; end - start < 1U << 30 && start >> 44 != 0 && at + 8 <= length;
             at += 8) {
            uint64_t word;
            memcpy(&word, (const uint8_t *)bytes + at, sizeof word);
            found += word >= start && word < end;
        }
    }
    fclose(maps);
    expect_equal(found, 0);
}

static void no_address_of_the_daemon_is_disclosed(void)
{
    daemon_start("");
    rogue_enter();
    const uint32_t memory = rogue_memory(PAGE);
    expect_ok(rogue_bind(memory, 0, PAGE, IOVA));
    expect_no_address_in(&rogue.reply, sizeof rogue.reply);
    union rp__entry entry = {
        .post = {.queue = rogue.qp, .opcode = RP_OP_READ, .flags = RP_SEND_SIGNALED}};
    entry.post.remote_addr = IOVA;
    entry.post.rkey = rogue.reply.mr.rkey;
    for (uint32_t wrong = 0; wrong <= 1; wrong++) {
        entry.post.sges[0] = (rp_sge){IOVA + 8, 8, rogue.reply.mr.lkey + wrong};
        rp__ring_write(&rogue.posts, RP__ENTRY_SEND, &entry, RP__POST_HEAD + sizeof(rp_sge));
    }
    ring_bell();
    await_counter("completions", 2);
    expect_no_address_in(rogue.shared, sizeof *rogue.shared);
    for (uint32_t op = 0; op < RP__PROXY_OP_COUNT; op++) {
        suite_step("call %u", op);
        if (op == RP__PROXY_DESTROY)
            continue;
        prepare((enum rp__proxy_op)op, rogue.qp);
        if (call() == RP_OK)
            expect_no_address_in(&rogue.reply, sizeof rogue.reply);
    }
    rogue_leave();
}

static void the_daemon_looks_up_no_names(void)
{
    daemon_start("");
    rogue_enter();
    snprintf(prepare(RP__PROXY_LISTEN, 0)->conn.address, RP_ADDRESS_MAX, "localhost:0");
    expect_status(call(), RP_ERR_BAD_ADDRESS);
    expect_mention("no names");
    rogue_leave();
}

static void what_grows_behind_the_scenes_is_charged(void)
{
    daemon_start("client_memory 16MiB\n");
    rogue_enter();
    const uint64_t before = daemon_counter("memory");
    prepare(RP__PROXY_QP_CREATE, rogue.pd)->qp.send_depth = 4096;
    rogue.call.qp.send_cq = rogue.call.qp.recv_cq = rogue.cq;
    const uint32_t deep = create();
    prepare(RP__PROXY_DESTROY, deep)->number = RP__PROXY_QP;
    expect_ok(call());
    expect(daemon_counter("memory") >= before + 4096 * sizeof(rp_wc));

    const uint32_t memory = rogue_memory(8 * MIB);
    for (int regions = 0; rogue_bind(memory, 0, 8 * MIB, IOVA) == RP_OK; regions++)
        expect(regions < 64);
    expect_mention("client_memory");
    rogue_leave();
}

static void destroyed_memory_is_freed_whoever_keeps_it(void)
{
    if (over_scif())
        skip_because("SCIF pins a window until it is unmapped");
    daemon_start("");
    rogue_enter();
    prepare(RP__PROXY_MEMORY_CREATE, 0)->memory_size = PAGE;
    const uint32_t memory = create();
    const int fd = rp__wire_take_fd(&rogue.line.wire);
    char byte = 'x';
    expect_equal(pwrite(fd, &byte, 1, 0), 1);
    prepare(RP__PROXY_DESTROY, memory)->number = RP__PROXY_MEMORY;
    expect_ok(call());
    expect(pread(fd, &byte, 1, 0) == 1 && byte == 0);
    close(fd);
    rogue_leave();
}

static void messages_are_limited(void)
{
    daemon_start("max_message 4KiB\n");
    expect_equal(client_spawn()->info.max_message_size, PAGE);
    rogue_enter();
    union rp__entry entry = {.post.queue = rogue.qp};
    entry.post.sges[0].length = PAGE + 1;
    rp__ring_write(&rogue.posts, RP__ENTRY_SEND, &entry, RP__POST_HEAD + sizeof(rp_sge));
    ring_bell();
    expect_dropped("not a request");
}

const struct proxy_case trust_cases[] = {
    CASE(scribbling_loses_the_connection),
    CASE(a_request_that_the_library_would_refuse_loses_the_connection),
    CASE(a_message_that_is_no_call_loses_the_connection),
    CASE(half_a_message_loses_the_connection),
    CASE(never_reading_loses_the_connection),
    CASE(silence_loses_the_connection),
    CASE(an_unread_descriptor_holds_up_nobody_else),
    CASE(the_daemon_refuses_another_version),
    CASE(the_client_refuses_another_version),
    CASE(calls_reach_only_the_clients_own_objects),
    CASE(regions_stay_inside_their_memory),
    CASE(memory_that_could_shrink_is_refused),
    CASE(no_address_of_the_daemon_is_disclosed),
    CASE(the_daemon_looks_up_no_names),
    CASE(what_grows_behind_the_scenes_is_charged),
    CASE(destroyed_memory_is_freed_whoever_keeps_it),
    CASE(messages_are_limited),
    {0},
};
