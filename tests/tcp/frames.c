/* A peer that puts a wrong value in every field of every type of frame, and the rules of sequence.
 */
#include <stdio.h>
#include <string.h>

#include "guards.h"
#include "mock.h"

#define REGION_BYTES 256U
#define GUARD_BYTES 4096U
#define GUARD_BYTE 0x5aU
#define PAYLOAD 64U
#define WRONG_KEYS_MAX 256U
#define HANG_UP "hang-up"

static const char *const field_names[FIELD_COUNT] = {
    "type",     "code",  "flags",  "attempt", "length", "to_qp", "from_qp",
    "sequence", "total", "offset", "imm",     "key",    "psn",   "address"};

/* What is added to a field to make it wrong. */
static const int64_t errors[FIELD_COUNT] = {[TYPE] = 9,
                                            [CODE] = 100,
                                            [FLAGS] = 16,
                                            [ATTEMPT] = 1,
                                            [LENGTH] = FRAGMENT_MAX + 1,
                                            [TO_QP] = 1,
                                            [FROM_QP] = 1,
                                            [SEQUENCE] = 2,
                                            [TOTAL] = 1LL << 31 | 1,
                                            [OFFSET] = 1,
                                            [IMM] = 1000000,
                                            [KEY] = 1,
                                            [PSN] = 1,
                                            [ADDRESS] = REGION_BYTES};

/* What has happened before the frame is sent. */
enum prelude {
    NOTHING,
    TOOK_REQUEST,
    POSTED_RECEIVE, /* after a request, unless the QP is UD */
    POSTED_SEND,
    POSTED_READ,
    HALTED_SEND,
};

struct lie {
    enum field field;
    int64_t error;
    const char *outcome;
};

/* An outcome lists the device's answers, the QP's completions, "failed" if the QP has, and "stored"
 * if the start of the region has changed. */
struct exchange {
    const char *name;
    enum frame_type type;
    unsigned code;
    rp_qp_type qp_type;
    enum prelude prelude;
    const char *honest;
    /* With `errors`. A wrong type, flag or length always gives a hang-up, and a field that is left
     * out must make no difference. */
    const char *outcomes[FIELD_COUNT];
    struct lie others[8];
};

#define MISADDRESSED(outcome) [TO_QP] = outcome, [FROM_QP] = outcome, [SEQUENCE] = outcome
#define BAD_FRAGMENT [TOTAL] = HANG_UP, [OFFSET] = HANG_UP
#define BAD_REQUEST [CODE] = HANG_UP, BAD_FRAGMENT, MISADDRESSED("NAK 0")
#define BAD_TARGET(outcome) [KEY] = outcome, [ADDRESS] = outcome
#define DENIED "NAK 4, failed"
#define PAST_END (REGION_BYTES - PAYLOAD + 1)

// clang-format off
static const struct exchange exchanges[] = {
    {"first", REQUEST, RP_OP_WRITE, RP_QP_RC, NOTHING, "ACK, stored",
     {[CODE] = HANG_UP, BAD_FRAGMENT, BAD_TARGET(DENIED), [TO_QP] = "NAK 0", [FROM_QP] = "NAK 0",
      [PSN] = "NAK 0"},
     {{FLAGS, -FIRST, "NAK 0"}, {FLAGS, UNRELIABLE, "ACK"}, {TYPE, -REQUEST, HANG_UP},
      {TO_QP, 1 << 24, HANG_UP}, {FROM_QP, 1 << 24, HANG_UP}}},
    {"write", REQUEST, RP_OP_WRITE, RP_QP_RC, TOOK_REQUEST, "ACK, stored",
     {BAD_REQUEST, BAD_TARGET(DENIED)},
     {{ADDRESS, -1, DENIED}, {ADDRESS, PAST_END, DENIED}, {TOTAL, PAST_END, DENIED},
      {TOTAL, -1, HANG_UP}, {OFFSET, -1, HANG_UP}, {LENGTH, -(int)PAYLOAD, HANG_UP},
      {SEQUENCE, -1, "NAK 0"}, {CODE, RP_OP_INVALIDATE - RP_OP_WRITE, HANG_UP}}},
    {"write_imm", REQUEST, RP_OP_WRITE_IMM, RP_QP_RC, POSTED_RECEIVE, "ACK, SUCCESS, stored",
     {BAD_REQUEST, BAD_TARGET("NAK 4, LOC_ACCESS_ERR, failed")}, {{0}}},
    {"send", REQUEST, RP_OP_SEND, RP_QP_RC, POSTED_RECEIVE, "ACK, SUCCESS, stored",
     {BAD_REQUEST},
     {{TOTAL, REGION_BYTES, "NAK 3, LOC_LEN_ERR, failed"},
      {CODE, RP_OP_SEND_INVALIDATE, "NAK 3, REM_INV_REQ_ERR, failed"}}},
    {"unexpected_send", REQUEST, RP_OP_SEND, RP_QP_RC, TOOK_REQUEST, "NAK 2",
     {BAD_REQUEST}, {{0}}},
    {"read", REQUEST, RP_OP_READ, RP_QP_RC, TOOK_REQUEST, "RESPONSE",
     {BAD_REQUEST, BAD_TARGET(DENIED)},
     {{ADDRESS, -1, DENIED}, {ADDRESS, PAST_END, DENIED}, {TOTAL, (1LL << 31) - PAYLOAD, DENIED},
      {LENGTH, 1, HANG_UP}}},
    {"atomic", REQUEST, RP_OP_FETCH_ADD, RP_QP_RC, TOOK_REQUEST, "RESPONSE, stored",
     {BAD_REQUEST, BAD_TARGET(DENIED)},
     {{ADDRESS, 1, "NAK 3, failed"}, {ADDRESS, -8, DENIED}, {TOTAL, 8, HANG_UP},
      {LENGTH, -8, HANG_UP}}},
    {"unreliable_write", REQUEST, RP_OP_WRITE, RP_QP_UC, TOOK_REQUEST, "ACK, stored",
     {[CODE] = HANG_UP, BAD_FRAGMENT, BAD_TARGET("ACK"), [TO_QP] = "ACK", [FROM_QP] = "ACK"},
     {{FLAGS, -UNRELIABLE, "NAK 0"}, {ADDRESS, PAST_END, "ACK"}}},
    {"response", RESPONSE, 0, RP_QP_RC, POSTED_READ, "SUCCESS, stored",
     {BAD_FRAGMENT, MISADDRESSED("")},
     {{TOTAL, 1, "BAD_RESP_ERR, failed"}, {SEQUENCE, -1, ""}}},
    {"response_to_send", RESPONSE, 0, RP_QP_RC, POSTED_SEND, "BAD_RESP_ERR, failed",
     {BAD_FRAGMENT, MISADDRESSED("")}, {{0}}},
    {"ack", ACK, 0, RP_QP_RC, POSTED_SEND, "SUCCESS",
     {MISADDRESSED("")},
     {{SEQUENCE, 1, ""}, {SEQUENCE, -1, ""}, {SEQUENCE, 1LL << 31, ""}, {LENGTH, 1, HANG_UP}}},
    {"ack_of_read", ACK, 0, RP_QP_RC, POSTED_READ, "BAD_RESP_ERR, failed",
     {MISADDRESSED("")}, {{0}}},
    {"final_nak", NAK, ACCESS, RP_QP_RC, POSTED_SEND, "REM_ACCESS_ERR, failed",
     {[CODE] = HANG_UP, MISADDRESSED("")},
     {{CODE, -1, "REM_INV_REQ_ERR, failed"}, {CODE, 1, "REM_OP_ERR, failed"}, {CODE, 2, HANG_UP},
      {SEQUENCE, 1, ""}, {SEQUENCE, -1, ""}, {LENGTH, 1, HANG_UP}}},
    {"rnr_nak", NAK, RNR, RP_QP_RC, POSTED_SEND, "RNR_RETRY_EXC_ERR, failed",
     {[CODE] = HANG_UP, MISADDRESSED(""), [ATTEMPT] = "", [IMM] = HANG_UP}, {{0}}},
    {"unreliable_nak", NAK, ABSENT, RP_QP_UC, POSTED_SEND, "",
     {[CODE] = HANG_UP}, {{CODE, RNR, ""}, {CODE, ACCESS, ""}}},
    {"probe", PROBE, RP_OP_SEND, RP_QP_RC, TOOK_REQUEST, "RESUME",
     {[CODE] = HANG_UP, MISADDRESSED("NAK 0"), [OFFSET] = "NAK 0"}, {{LENGTH, 1, HANG_UP}}},
    {"resume", RESUME, 0, RP_QP_RC, HALTED_SEND, "REQUEST",
     {MISADDRESSED(""), [ATTEMPT] = ""}, {{IMM, -1, "REQUEST"}, {LENGTH, 1, HANG_UP}}},
    {"datagram", DATAGRAM, RP_OP_SEND, RP_QP_UD, POSTED_RECEIVE, "SUCCESS, stored",
     {[CODE] = HANG_UP, [TO_QP] = "", [KEY] = ""},
     {{LENGTH, REGION_BYTES, "LOC_LEN_ERR"}, {LENGTH, 4097 - PAYLOAD, HANG_UP},
      {CODE, RP_OP_WRITE, HANG_UP}, {TYPE, REQUEST - DATAGRAM, HANG_UP}}},
    {"datagram_to_rc", DATAGRAM, RP_OP_SEND, RP_QP_RC, POSTED_RECEIVE, "",
     {[CODE] = HANG_UP}, {{0}}},
    {"heartbeat", HEARTBEAT, 0, RP_QP_RC, POSTED_SEND, "", {0}, {{LENGTH, 1, HANG_UP}}},
    {"control", CONTROL, CM_REQUEST, RP_QP_RC, TOOK_REQUEST, "CONTROL 5",
     {[CODE] = HANG_UP},
     {{CODE, -1, HANG_UP}, {CODE, 1, "CONTROL 7"}, {CODE, 2, ""}, {CODE, 4, ""}, {CODE, 5, HANG_UP},
      {CODE, 6, HANG_UP}, {LENGTH, 19 - (int)PAYLOAD, HANG_UP}, {LENGTH, 217 - PAYLOAD, HANG_UP}}},
};
// clang-format on

static struct {
    _Alignas(uint64_t) uint8_t before[GUARD_BYTES];
    uint8_t region[REGION_BYTES];
    uint8_t after[GUARD_BYTES];
} memory;

static struct buffer register_region(const struct mock *mock)
{
    rp_mr *mr = NULL;
    memset(&memory, GUARD_BYTE, sizeof memory);
    expect_ok(rp_mr_register(mock->end.pd, memory.region, REGION_BYTES, ACCESS_ALL, &mr));
    keep(KEPT_MR, mr);
    return (struct buffer){.mr = mr, .addr = rp_mr_addr(mr), .rkey = rp_mr_rkey(mr)};
}

/* Posts a request, and returns the sequence number that it goes by. */
static uint64_t post_request(const struct mock *mock, rp_opcode opcode, const struct buffer *region)
{
    post_send(&mock->end, work_create(1, opcode, rp_mr_sge(region->mr, 0, PAYLOAD)));
    return await_frame(mock->fd, REQUEST).at[SEQUENCE];
}

/* Plays the prelude, and returns the frame that an honest peer would send next. */
static struct frame lead_up_to(const struct exchange *exchange, const struct mock *mock,
                               const struct buffer *region)
{
    const enum prelude prelude = exchange->prelude;
    struct frame frame = mock_request(mock, RP_OP_WRITE, NULL, 0);
    if (prelude == NOTHING)
        return mock_request(mock, exchange->code, region, PAYLOAD);
    uint64_t sequence = frame.at[SEQUENCE] + 1;
    if (prelude >= POSTED_SEND) {
        sequence = post_request(mock, prelude == POSTED_READ ? RP_OP_READ : RP_OP_SEND, region);
    } else if (exchange->qp_type != RP_QP_UD) {
        expect(send_frame(mock->fd, &frame));
        expect_answers(mock->fd, "ACK");
    }
    if (prelude == POSTED_RECEIVE)
        post_receive(&mock->end, 1, rp_mr_sge(region->mr, 0, RP_GRH_SIZE + PAYLOAD));
    if (prelude == HALTED_SEND) {
        frame = mock_frame(mock, NAK, sequence);
        frame.at[CODE] = CONNECTING;
        expect(send_frame(mock->fd, &frame));
    }

    const enum frame_type type = exchange->type;
    frame = type == REQUEST ? mock_request(mock, exchange->code, region, PAYLOAD)
                            : mock_frame(mock, type, 0);
    frame.at[CODE] = exchange->code;
    frame.at[FLAGS] &= ~(uint64_t)FIRST;
    frame.at[ATTEMPT] = prelude == HALTED_SEND;
    frame.at[SEQUENCE] = sequence + (type == ACK);
    if (type == RESPONSE || type == DATAGRAM || type == CONTROL)
        frame.at[LENGTH] = PAYLOAD;
    if (type == RESPONSE)
        frame.at[TOTAL] = PAYLOAD;
    if (type == DATAGRAM)
        frame.at[KEY] = RP_DEFAULT_QKEY;
    return frame;
}

static void append(char *text, size_t size, const char *word)
{
    const size_t used = strlen(text);
    snprintf(text + used, size - used, "%s%s", used != 0 ? ", " : "", word);
}

static bool is_intact(const uint8_t *bytes, size_t length)
{
    return bytes[0] == GUARD_BYTE && memcmp(bytes, bytes + 1, length - 1) == 0;
}

static void describe_outcome(const struct mock *mock, char *text, size_t size)
{
    snprintf(text, size, "%s", answers(mock->fd));
    if (strcmp(text, HANG_UP) != 0) {
        rp_wc wc;
        while (expect_ok(rp_cq_poll(mock->end.send_cq, &wc, 1)) != 0 ||
               expect_ok(rp_cq_poll(mock->end.recv_cq, &wc, 1)) != 0)
            append(text, size, rp_wc_status_name(wc.status) + strlen("RP_WC_"));
        if (end_query(&mock->end).state == RP_QP_ERROR)
            append(text, size, "failed");
    }
    expect_ok(side_release(side_here(), mock->end.qp));
    if (!is_intact(memory.region, REGION_BYTES))
        append(text, size, "stored");
}

static void tell_lie(const struct exchange *exchange, struct lie lie, const struct pair *bystander)
{
    suite_step("%s %+lld", field_names[lie.field], (long long)lie.error);
    rp_qp_attr attr = {.type = exchange->qp_type};
    if (attr.type == RP_QP_RC)
        attr.tuning.rnr_retries = RP_RETRY_NONE;
    const struct mock mock = mock_open(attr);
    const struct buffer region = register_region(&mock);
    struct frame frame = lead_up_to(exchange, &mock, &region);
    frame.at[lie.field] += (uint64_t)lie.error;
    send_frame(mock.fd, &frame);

    char outcome[256];
    describe_outcome(&mock, outcome, sizeof outcome);
    compare_result(HERE, "outcome", outcome, lie.outcome);
    const size_t reach = RP_GRH_SIZE + PAYLOAD;
    expect(is_intact(memory.before, GUARD_BYTES) && is_intact(memory.after, GUARD_BYTES));
    expect(is_intact(memory.region + reach, REGION_BYTES - reach));
    expect_ok(side_release(side_here(), region.mr));
    socket_reset(mock.fd);
    expect_works(bystander, 0, SMALL);
}

static void lie_in_every_field(const void *argument)
{
    const struct exchange *exchange = argument;
    const struct variant send = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
    const struct pair bystander = PAIR(&send, .responder_here = true);
    tell_lie(exchange, (struct lie){TYPE, 0, exchange->honest}, &bystander);
    for (enum field field = TYPE; field < FIELD_COUNT; field++) {
        const char *outcome = field == TYPE || field == FLAGS || field == LENGTH
                                  ? HANG_UP
                                  : exchange->outcomes[field];
        tell_lie(exchange,
                 (struct lie){field, errors[field], outcome != NULL ? outcome : exchange->honest},
                 &bystander);
    }
    for (size_t i = 0; i < COUNT_OF(exchange->others) && exchange->others[i].outcome != NULL; i++)
        tell_lie(exchange, exchange->others[i], &bystander);
}

/* ---- Several frames ---- */

static void a_later_fragment_cannot_change_the_message(const void *unused)
{
    static const struct lie lies[] = {
        {TYPE, 0, "ACK"},
        {CODE, 1, "NAK 3"},
        {TOTAL, 1, "NAK 3"},
        {OFFSET, -1, "NAK 0"},
        {SEQUENCE, 1, "NAK 0"},
        {KEY, 1, "NAK 4"},
        {ADDRESS, REGION_BYTES - 2 * PAYLOAD + 1, "NAK 4"},
    };
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(lies); i++) {
        suite_step("%s", field_names[lies[i].field]);
        const struct mock mock = mock_open((rp_qp_attr){0});
        const struct buffer region = register_region(&mock);
        struct frame frame = mock_request(&mock, RP_OP_WRITE, &region, 2 * PAYLOAD);
        frame.at[LENGTH] = PAYLOAD;
        expect(send_frame(mock.fd, &frame));
        frame.at[OFFSET] = PAYLOAD;
        frame.at[lies[i].field] += (uint64_t)lies[i].error;
        expect(send_frame(mock.fd, &frame));
        expect_answers(mock.fd, lies[i].outcome);
        expect_equal(is_intact(memory.region + PAYLOAD, REGION_BYTES - PAYLOAD), i != 0);
        expect(is_intact(memory.after, GUARD_BYTES));
        socket_reset(mock.fd);
    }
}

static void a_seventeenth_read_is_refused(const void *unused)
{
    (void)unused;
    const struct mock mock = mock_open((rp_qp_attr){0});
    const struct buffer region = register_region(&mock);
    struct frame frame = mock_request(&mock, RP_OP_READ, &region, PAYLOAD);
    uint8_t together[17][HEADER_BYTES];
    for (size_t i = 0; i < COUNT_OF(together); i++, frame.at[SEQUENCE]++)
        frame_encode(&frame, together[i]);
    expect(socket_send(mock.fd, together, sizeof together));
    for (int i = 0; i < 16; i++)
        expect(receive_frame(mock.fd, &frame) && frame.at[TYPE] == RESPONSE);
    expect_answers(mock.fd, "NAK 3");
    socket_reset(mock.fd);
}

/* Sends a write with a key that differs from the region's by `error`, and waits for its ACK. */
static void write_with_key(const struct mock *mock, const struct buffer *region, uint32_t error)
{
    struct frame write = mock_request(mock, RP_OP_WRITE, region, PAYLOAD);
    write.at[KEY] ^= error;
    expect(send_frame(mock->fd, &write));
    await_frame(mock->fd, ACK);
}

static void guessing_keys_ends_a_uc_qp(const void *unused)
{
    (void)unused;
    const struct mock mock = mock_open((rp_qp_attr){.type = RP_QP_UC});
    const struct buffer region = register_region(&mock);
    for (uint32_t error = 1; error <= WRONG_KEYS_MAX; error++)
        write_with_key(&mock, &region, error);
    expect_equal(end_query(&mock.end).state, RP_QP_RTS);
    write_with_key(&mock, &region, WRONG_KEYS_MAX + 1);
    expect_state(&mock.end, RP_QP_ERROR);
    expect_event(side_here(), RP_EVENT_QP_FATAL);
    char cause[RP_TEXT_MAX];
    expect_ok(rp_qp_explain(mock.end.qp, NULL, cause, sizeof cause));
    expect(strstr(cause, "wrong keys") != NULL);
    write_with_key(&mock, &region, 0);
    expect_ok(side_release(side_here(), mock.end.qp));
    expect(is_intact(memory.region, REGION_BYTES));
    socket_reset(mock.fd);
}

/* An honest peer loses writes to keys that were just revoked, and for want of a receive. */
static void other_lost_writes_leave_a_uc_qp_running(const void *unused)
{
    (void)unused;
    const struct mock mock = mock_open((rp_qp_attr){.type = RP_QP_UC});
    const struct buffer region = register_region(&mock);
    struct frame write = mock_request(&mock, RP_OP_WRITE_IMM, &region, PAYLOAD);
    for (uint32_t i = 0; i < 2 * WRONG_KEYS_MAX; i++, write.at[KEY]++) {
        write_with_key(&mock, &region, 1 + i % 3);
        expect(send_frame(mock.fd, &write));
        await_frame(mock.fd, ACK);
    }
    expect_equal(end_query(&mock.end).state, RP_QP_RTS);
    socket_reset(mock.fd);
}

/* Without its NAK, a requester would wait for as long as other QPs kept the connection busy. */
static void one_nak_covers_only_consecutive_requests(const void *unused)
{
    (void)unused;
    const struct mock mock = mock_open((rp_qp_attr){0});
    struct frame frame = mock_request(&mock, RP_OP_WRITE, NULL, 0);
    frame.at[TO_QP]++;
    for (int i = 0; i < 3; i++, frame.at[SEQUENCE]++)
        expect(send_frame(mock.fd, &frame));
    frame.at[SEQUENCE] += 1000;
    expect(send_frame(mock.fd, &frame));
    expect_answers(mock.fd, "NAK 0, NAK 0");
    socket_reset(mock.fd);
}

/* The connection over which a peer that was connected by endpoint sends. */
static int dial_back(const struct mock *mock)
{
    const struct hello hello = dialler_hello(&mock->gid);
    return mock_dial(port_of_gid(&mock->end.info.local.gid), &hello, NULL);
}

static void a_resume_cannot_overtake_the_nak_before_it(const void *unused)
{
    (void)unused;
    const struct mock mock = mock_open((rp_qp_attr){0});
    const int back = dial_back(&mock);
    struct frame probe = mock_request(&mock, RP_OP_SEND, NULL, 0);
    probe.at[TYPE] = PROBE;
    probe.at[PSN]++;
    expect(send_frame(back, &probe));
    probe.at[PSN]--;
    expect(send_frame(back, &probe));
    expect_answers(back, "NAK 0, RESUME");

    /* An RNR NAK takes the QP's own connection, and so must all that follows it. */
    const struct frame send = mock_request(&mock, RP_OP_SEND, NULL, 0);
    probe.at[ATTEMPT]++;
    expect(send_frame(back, &send) && send_frame(back, &probe));
    expect_answers(back, "");
    expect_ok(end_post_receive(&mock.end, 1, NULL, 0));
    expect_answers(mock.fd, "NAK 2, NAK 2, RESUME");
    socket_reset(back);
    socket_reset(mock.fd);
}

static void losing_the_connection_for_answers_is_reported_on_the_other(const void *unused)
{
    (void)unused;
    const struct mock mock = mock_open((rp_qp_attr){0});
    const int back = dial_back(&mock);
    const struct frame write = mock_request(&mock, RP_OP_WRITE, NULL, 0);
    expect(send_frame(back, &write));
    expect_answers(back, "");
    socket_reset(mock.fd); /* with the ACK unread */
    const struct frame nak = await_frame(back, NAK);
    expect(nak.at[CODE] == ABSENT && nak.at[TO_QP] == MOCK_QP);
    expect_equal(nak.at[SEQUENCE], write.at[SEQUENCE]);
    socket_reset(back);
}

/* The filler makes nonsense of the token, the QP number, the PSN and every count. */
static void only_the_peer_can_end_a_managed_connection(const void *unused)
{
    (void)unused;
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(side_here(), address);
    const struct hello hello = dialler_hello(&(rp_gid){{0}});
    const int fd = mock_dial(port_of_address(address), &hello, NULL);
    const int stranger = mock_dial(port_of_address(address), &hello, NULL);
    struct frame frame = {{[TYPE] = CONTROL,
                           [CODE] = CM_REQUEST,
                           [LENGTH] = 20 + RP_ACCEPT_DATA_MAX,
                           [FROM_QP] = MOCK_QP}};
    expect(send_frame(fd, &frame));
    rp_conn_info info;
    rp_request *request = side_take_request(side_here(), listener, &info);
    expect(info.terms.peer.qp_num == 0xeeeeee && info.terms.peer.psn == 0xeeeeee);
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    expect_ok(end_accept(&end, request, (rp_conn_attr){.flags = RP_CONN_NONBLOCK}));
    const struct frame acceptance = await_frame(fd, CONTROL);
    expect(acceptance.at[CODE] == CM_ACCEPT && last_payload[0] == MOCK_BYTE);

    frame.at[TO_QP] = acceptance.at[FROM_QP];
    frame.at[LENGTH] = 20;
    for (frame.at[CODE] = CM_READY; frame.at[CODE] <= CM_DISCONNECT; frame.at[CODE]++) {
        const rp_conn_state before = end_connection(&end).state;
        const uint8_t wrong_token[20] = {0};
        expect(send_frame(stranger, &frame));
        expect(send_header(fd, &frame) && socket_send(fd, wrong_token, sizeof wrong_token));
        expect_answers(stranger, "");
        expect_answers(fd, "");
        expect_equal(end_connection(&end).state, before);
        expect(send_frame(fd, &frame));
        expect_event(side_here(),
                     frame.at[CODE] == CM_READY ? RP_EVENT_CONNECTED : RP_EVENT_DISCONNECTED);
    }
    socket_reset(stranger);
    socket_reset(fd);
}

void add_frame_cases(void)
{
    for (size_t i = 0; i < COUNT_OF(exchanges); i++) {
        char name[64];
        snprintf(name, sizeof name, "fields.%s", exchanges[i].name);
        suite_add(name, lie_in_every_field, &exchanges[i]);
    }
    CASE("frames", a_later_fragment_cannot_change_the_message);
    CASE("frames", a_seventeenth_read_is_refused);
    CASE("frames", guessing_keys_ends_a_uc_qp);
    CASE("frames", other_lost_writes_leave_a_uc_qp_running);
    CASE("frames", one_nak_covers_only_consecutive_requests);
    CASE("frames", a_resume_cannot_overtake_the_nak_before_it);
    CASE("frames", losing_the_connection_for_answers_is_reported_on_the_other);
    CASE("frames", only_the_peer_can_end_a_managed_connection);
}
