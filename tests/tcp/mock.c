#include "mock.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define FIRST_SEQUENCE 0xffffffffU /* so that the second one wraps */
#define MARKER_QP 0xabcdefU

uint8_t last_payload[FRAGMENT_MAX];

static const struct rp__digest token = {"the token of the mock"};

/* ---- Sockets ---- */

static int prepared(int fd)
{
    const struct timeval patience = {.tv_sec = PATIENCE_MS / 1000};
    expect(fd >= 0);
    expect(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0);
    expect(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0);
    expect(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    return fd;
}

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int socket_listen(uint16_t *port)
{
    const int fd = prepared(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    struct sockaddr_in address = loopback(0);
    expect(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 4) == 0);
    expect(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    *port = ntohs(address.sin_port);
    return fd;
}

int socket_accept(int listener)
{
    return prepared(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
}

int socket_dial(uint16_t port)
{
    const int fd = prepared(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const struct sockaddr_in address = loopback(port);
    expect(connect(fd, (const struct sockaddr *)&address, sizeof address) == 0);
    return fd;
}

void socket_reset(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    close(fd);
}

/* Takes the result of send() or recv(). */
static bool is_hang_up(ssize_t moved)
{
    if (moved < 0 && errno != ECONNRESET && errno != EPIPE && errno != EINTR)
        fail_at(HERE, "the device neither went on nor hung up: errno %d", errno);
    return moved == 0 || (moved < 0 && errno != EINTR);
}

bool socket_send(int fd, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        const ssize_t sent = send(fd, (const uint8_t *)bytes + done, length - done, MSG_NOSIGNAL);
        if (is_hang_up(sent))
            return false;
        done += sent > 0 ? (size_t)sent : 0;
    }
    return true;
}

bool socket_receive(int fd, void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        const ssize_t got = recv(fd, (uint8_t *)bytes + done, length - done, 0);
        if (is_hang_up(got))
            return false;
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

void await_hang_up(int fd)
{
    while (socket_receive(fd, last_payload, sizeof last_payload))
        continue;
}

/* ---- The handshake ---- */

uint16_t port_of_address(const char *address)
{
    return (uint16_t)strtoul(strrchr(address, ':') + 1, NULL, 10);
}

uint16_t port_of_gid(const rp_gid *gid)
{
    expect(gid->bytes[0] == 1);
    return (uint16_t)(gid->bytes[2] << 8 | gid->bytes[3]);
}

struct hello dialler_hello(const rp_gid *gid)
{
    struct hello hello = {{'R', 'P', 'T', 'C', 1}};
    memcpy(hello.bytes + HELLO_GID, gid, sizeof *gid);
    memcpy(hello.bytes + HELLO_TOKEN, &token, sizeof token);
    return hello;
}

struct hello acceptor_hello(const rp_gid *gid)
{
    struct hello hello = dialler_hello(gid);
    const struct rp__digest hash = rp__sha256(&token, sizeof token);
    memcpy(hello.bytes + HELLO_TOKEN, &hash, sizeof hash);
    return hello;
}

int mock_dial(uint16_t port, const struct hello *hello, struct hello *answer)
{
    struct hello unwanted;
    const int fd = socket_dial(port);
    expect(socket_send(fd, hello, sizeof *hello));
    expect(socket_receive(fd, answer != NULL ? answer : &unwanted, sizeof unwanted));
    return fd;
}

struct mock mock_take_call(rp_qp_attr attr, struct hello *hello)
{
    static uint64_t nonce;
    uint16_t port = 0;
    const int listener = socket_listen(&port);
    struct mock mock = {.gid = {{1, 0, (uint8_t)(port >> 8), (uint8_t)port, 127, 0, 0, 1}},
                        .end = end_create(side_here(), NULL, attr)};
    nonce++;
    memcpy(mock.gid.bytes + 8, &nonce, sizeof nonce);
    const rp_endpoint endpoint = {.gid = mock.gid, .qp_num = MOCK_QP, .psn = MOCK_PSN};
    expect_ok(rp_connect_endpoint(mock.end.qp, &endpoint));
    mock.fd = socket_accept(listener);
    close(listener);
    expect(socket_receive(mock.fd, hello, sizeof *hello));
    return mock;
}

struct mock mock_open(rp_qp_attr attr)
{
    struct hello hello = dialler_hello(&(rp_gid){{0}});
    if (attr.type == RP_QP_UD) {
        const struct end end = end_create(side_here(), NULL, attr);
        return (struct mock){.fd = mock_dial(port_of_gid(&end.info.local.gid), &hello, NULL),
                             .end = end};
    }
    const struct mock mock = mock_take_call(attr, &hello);
    hello = acceptor_hello(&mock.gid);
    expect(socket_send(mock.fd, &hello, sizeof hello));
    expect_answers(mock.fd, "");
    return mock;
}

/* ---- Frames ---- */

struct frame mock_frame(const struct mock *mock, enum frame_type type, uint64_t sequence)
{
    return (struct frame){{[TYPE] = type,
                           [FLAGS] = mock->end.info.type == RP_QP_UC ? UNRELIABLE : 0,
                           [TO_QP] = mock->end.info.local.qp_num,
                           [FROM_QP] = MOCK_QP,
                           [SEQUENCE] = sequence}};
}

struct frame mock_request(const struct mock *mock, rp_opcode opcode, const struct buffer *target,
                          uint32_t length)
{
    const bool atomic = opcode == RP_OP_COMPARE_SWAP || opcode == RP_OP_FETCH_ADD;
    struct frame frame = mock_frame(mock, REQUEST, FIRST_SEQUENCE);
    frame.at[CODE] = opcode;
    frame.at[FLAGS] |= FIRST;
    frame.at[PSN] = MOCK_PSN;
    frame.at[TOTAL] = atomic ? 8 : length;
    frame.at[LENGTH] = atomic ? 16 : opcode == RP_OP_READ ? 0 : length;
    frame.at[KEY] = target != NULL ? target->rkey : 0;
    frame.at[ADDRESS] = target != NULL ? target->addr : 0;
    return frame;
}

static unsigned width_of(enum field field)
{
    return field <= ATTEMPT ? 1 : field == ADDRESS ? 8 : 4;
}

void frame_encode(const struct frame *frame, uint8_t bytes[HEADER_BYTES])
{
    for (enum field field = TYPE; field < FIELD_COUNT; field++)
        for (unsigned i = 0; i < width_of(field); i++)
            *bytes++ = (uint8_t)(frame->at[field] >> 8 * i);
}

bool send_header(int fd, const struct frame *frame)
{
    uint8_t bytes[HEADER_BYTES];
    frame_encode(frame, bytes);
    return socket_send(fd, bytes, sizeof bytes);
}

bool send_filler(int fd, size_t length)
{
    static uint8_t filler[FRAGMENT_MAX];
    expect(length <= sizeof filler);
    memset(filler, MOCK_BYTE, length);
    return socket_send(fd, filler, length);
}

bool send_frame(int fd, const struct frame *frame)
{
    return send_header(fd, frame) &&
           (frame->at[LENGTH] > FRAGMENT_MAX || send_filler(fd, frame->at[LENGTH]));
}

bool receive_frame(int fd, struct frame *frame)
{
    uint8_t bytes[HEADER_BYTES];
    const uint8_t *next = bytes;
    *frame = (struct frame){{0}};
    if (!socket_receive(fd, bytes, sizeof bytes))
        return false;
    for (enum field field = TYPE; field < FIELD_COUNT; field++)
        for (unsigned i = 0; i < width_of(field); i++)
            frame->at[field] |= (uint64_t)*next++ << 8 * i;
    expect(frame->at[TYPE] >= REQUEST && frame->at[TYPE] <= CONTROL);
    expect(frame->at[LENGTH] <= FRAGMENT_MAX);
    return socket_receive(fd, last_payload, frame->at[LENGTH]);
}

struct frame await_frame(int fd, enum frame_type type)
{
    struct frame frame;
    do
        expect(receive_frame(fd, &frame));
    while (frame.at[TYPE] != type);
    return frame;
}

static void name_frame(const struct frame *frame, char *text, size_t size)
{
    static const char *const names[] = {
        [REQUEST] = "REQUEST", [RESPONSE] = "RESPONSE", [ACK] = "ACK",        [NAK] = "NAK",
        [RESUME] = "RESUME",   [DATAGRAM] = "DATAGRAM", [CONTROL] = "CONTROL"};
    const uint64_t type = frame->at[TYPE];
    const size_t used = strlen(text);
    char code[8] = "";
    if (type == NAK || type == CONTROL)
        snprintf(code, sizeof code, " %u", (uint8_t)frame->at[CODE]);
    if (names[type] != NULL)
        snprintf(text + used, size - used, "%s%s%s", used != 0 ? ", " : "", names[type], code);
}

/* A probe for no QP is answered in its turn. That answer may overtake the acknowledgements of
 * frames that were read with the probe, so a second probe follows it. */
const char *answers(int fd)
{
    static char text[256];
    const struct frame marker = {{[TYPE] = PROBE, [FROM_QP] = MARKER_QP}};
    text[0] = '\0';
    for (int round = 0; round < 2; round++) {
        send_header(fd, &marker);
        for (struct frame frame;; name_frame(&frame, text, sizeof text)) {
            if (!receive_frame(fd, &frame))
                return "hang-up";
            if (frame.at[TO_QP] == MARKER_QP)
                break;
        }
    }
    return text;
}
