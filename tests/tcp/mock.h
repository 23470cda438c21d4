/* A peer on a bare socket. It follows docs/tcp-protocol.md and uses none of the device's headers,
 * so that the tests also hold the page to the code. */
#ifndef RP_TESTS_TCP_MOCK_H
#define RP_TESTS_TCP_MOCK_H

#include "base/sha256.h"
#include "support/end.h"

#define MOCK_QP 0x4200U
#define MOCK_PSN 77U
#define FRAGMENT_MAX (256 * KIB)
#define HEADER_BYTES 48U
/* Every payload byte that the mock sends. */
#define MOCK_BYTE 0xeeU

/* Offsets. */
enum hello_field {
    HELLO_MAGIC = 0,
    HELLO_VERSION = 4,
    HELLO_VERDICT = 8,
    HELLO_HAS_KEY = 9,
    HELLO_LID = 10,
    HELLO_GID = 12,
    HELLO_NONCE = 28,
    HELLO_TOKEN = 48,
    HELLO_BYTES = 80
};

struct hello {
    uint8_t bytes[HELLO_BYTES];
};

enum frame_type { REQUEST = 1, RESPONSE, ACK, NAK, PROBE, RESUME, DATAGRAM, HEARTBEAT, CONTROL };
enum nak_code { ABSENT, CONNECTING, RNR, INVALID_REQUEST, ACCESS, OPERATION };
enum control_code { CM_REQUEST = 3, CM_ACCEPT, CM_REJECT, CM_READY, CM_DISCONNECT, GOODBYE = 9 };
enum frame_flag { SOLICITED = 1, FIRST = 2, UNRELIABLE = 4, ACK_MAY_WAIT = 8 };

/* In the order of the header. */
enum field {
    TYPE,
    CODE,
    FLAGS,
    ATTEMPT,
    LENGTH,
    TO_QP,
    FROM_QP,
    SEQUENCE,
    TOTAL,
    OFFSET,
    IMM,
    KEY,
    PSN,
    ADDRESS,
    FIELD_COUNT
};

struct frame {
    uint64_t at[FIELD_COUNT];
};

/* A connection to the device of this process, with one QP whose peer is MOCK_QP. */
struct mock {
    int fd;
    rp_gid gid;
    struct end end;
};

/* Sockets on 127.0.0.1 whose calls give up after PATIENCE_MS. */
int socket_listen(uint16_t *port);
int socket_accept(int listener);
int socket_dial(uint16_t port);
/* With a reset, which leaves no port in TIME_WAIT. */
void socket_reset(int fd);
/* These two are false if the device has hung up. */
bool socket_send(int fd, const void *bytes, size_t length);
bool socket_receive(int fd, void *bytes, size_t length);
/* Discards what comes before that. */
void await_hang_up(int fd);

uint16_t port_of_address(const char *address);
uint16_t port_of_gid(const rp_gid *gid);

/* A correct hello, with the same token or its hash on every connection. */
struct hello dialler_hello(const rp_gid *gid);
struct hello acceptor_hello(const rp_gid *gid);
/* Dials and exchanges hellos. `answer` may be null. */
int mock_dial(uint16_t port, const struct hello *hello, struct hello *answer);

/* Makes a QP in this process, and takes its device's connection and hello. */
struct mock mock_take_call(rp_qp_attr attr, struct hello *hello);
/* The same, and finishes the handshake. A UD QP has no peer, so for that the mock dials. */
struct mock mock_open(rp_qp_attr attr);
/* A header from MOCK_QP to the mock's QP. */
struct frame mock_frame(const struct mock *mock, enum frame_type type, uint64_t sequence);
/* The first request of MOCK_QP, whole. `target` may be null. */
struct frame mock_request(const struct mock *mock, rp_opcode opcode, const struct buffer *target,
                          uint32_t length);

void frame_encode(const struct frame *frame, uint8_t bytes[HEADER_BYTES]);
/* These three are false if the device has hung up. */
bool send_header(int fd, const struct frame *frame);
bool send_filler(int fd, size_t length);
/* With its payload, unless that is too long for any frame. */
bool send_frame(int fd, const struct frame *frame);

/* The payload of the latest frame received. */
extern uint8_t last_payload[FRAGMENT_MAX];
/* False if the device has hung up. */
bool receive_frame(int fd, struct frame *frame);
/* Passes over frames of other types. */
struct frame await_frame(int fd, enum frame_type type);

/* Waits until the device has acted on every frame sent, and names the frames that it has sent, such
 * as "ACK" or "RESPONSE, NAK 4", or gives "hang-up". It leaves out probes and heartbeats, which
 * depend on time. The text lasts until the next call. */
const char *answers(int fd);
#define expect_answers(fd, wanted) compare_result(HERE, "answers", answers(fd), wanted)

#endif
