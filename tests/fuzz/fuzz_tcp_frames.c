/* What a peer can say to a tcp device, on a connection with an RC, a UC and a UD QP that have work
 * on their queues. Each record is a control byte and a frame's header, followed by the payload if
 * that is short. A longer payload is made up. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>

#include "soft/stream/device.h"
#include "unit/soft/loopback.h"

#define REGION_BYTES (512U << 10)
#define REGION_IOVA 0x10000U
#define GUARD_BYTES 4096U
#define SHORT_PAYLOAD 32U
#define PEER_QP 2U
#define RECORDS_MAX 64

enum { RC, UD, UC, QP_COUNT }; /* their rp_qp_type */

/* Bits of a record's control byte. */
enum {
    SPLIT = 0x1, /* the device polls after the header, and again before the last bytes */
    POST_RECEIVE = 0x2,
    POST_SEND = 0x4,
    FAIL_QP = 0x8,
};

static struct {
    rp_device *device;
    rp_pd *pd;
    rp_listener *listener;
    uint8_t *memory; /* the region between two guards */
    rp_mr *mr;
    rp_cq *cq;
    rp_qp *qps[QP_COUNT];
    int fd;
} rig;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void insist(bool condition, const char *what)
{
    must(condition ? RP_OK : rp_fail(RP_ERR_PROTOCOL, "%s", what));
}

static void open_rig(void)
{
    const size_t page = (size_t)getpagesize();
    must(rp_setting_set("tcp_interface", "lo"));
    must(rp_setting_set("log_file", "/dev/null"));
    must(rp_device_open("tcp", NULL, &rig.device));
    must(rp_pd_create(rig.device, &rig.pd));
    must(rp_listen(rig.device, "127.0.0.1:0", NULL, &rig.listener));
    rig.memory = calloc(1, REGION_BYTES + 2 * GUARD_BYTES);
    insist(rig.memory != NULL, "no memory");
    uint8_t *region = rig.memory + GUARD_BYTES;
    must(rp_mr_register_iova(rig.pd, region, REGION_BYTES, REGION_IOVA + (uintptr_t)region % page,
                             LOOPBACK_RIGHTS, &rig.mr));
}

/* Throws away what the device has sent. False if it has hung up. */
static bool discard_input(void)
{
    static uint8_t sink[64U << 10];
    const ssize_t got = recv(rig.fd, sink, sizeof sink, MSG_DONTWAIT);
    return got > 0 || (got < 0 && errno == EAGAIN);
}

static void say(const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        const ssize_t sent =
            send(rig.fd, (const uint8_t *)bytes + done, length - done, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0 && (errno != EAGAIN || !discard_input()))
            return;
        done += (size_t)RP__MAX(sent, 0);
    }
}

static void say_header(const struct stream_frame *frame)
{
    uint8_t bytes[sizeof *frame];
    rp__stream_frame_encode(frame, bytes);
    say(bytes, sizeof bytes);
}

static rp_request *request_connection(void)
{
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons(rp_listener_port(rig.listener)),
                                        .sin_addr = {htonl(INADDR_LOOPBACK)}};
    rig.fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    insist(rig.fd >= 0 && connect(rig.fd, (const struct sockaddr *)&address, sizeof address) == 0,
           "cannot connect");
    setsockopt(rig.fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(rig.fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
               sizeof(struct linger));
    const struct stream_hello hello = {.magic = {'R', 'P', 'T', 'C'},
                                       .version = htole32(STREAM_VERSION)};
    say(&hello, sizeof hello);
    uint8_t payload[STREAM_CM_MAX];
    const uint32_t length =
        rp__stream_cm_encode(&(struct soft_cm_message){.offer.qp_num = PEER_QP}, payload);
    say_header(&(struct stream_frame){
        .type = STREAM_CONTROL, .code = SOFT_CM_REQUEST, .length = length, .from_qp = PEER_QP});
    say(payload, length);
    rp_request *request = NULL;
    must(rp_listener_wait(rig.listener, &request, LOOPBACK_PATIENCE_MS));
    return request;
}

/* These two may be refused, since the input can fail a QP or fill its queues. */
static void post_receive(rp_qp *qp)
{
    const rp_sge sges[] = {rp_mr_sge(rig.mr, 0, 100),
                           rp_mr_sge(rig.mr, REGION_BYTES / 4, REGION_BYTES / 4 * 3)};
    rp_post_recv(qp, &(rp_recv_wr){.sges = sges, .sge_count = 2}, 1, NULL);
}

static void post_send(rp_qp *qp, rp_opcode opcode, uint32_t length)
{
    const rp_sge sge = rp_mr_sge(rig.mr, REGION_BYTES - length, length);
    rp_post_send(qp, &(rp_send_wr){.sges = &sge, .sge_count = 1, .opcode = opcode}, 1, NULL);
}

static void connect_qps(void)
{
    rp_request *request = request_connection();
    rp_conn_info info = {.size = sizeof info};
    must(rp_request_query(request, &info));
    must(rp_cq_create(rig.device, NULL, &rig.cq));
    for (int type = 0; type < QP_COUNT; type++) {
        const rp_qp_attr attr = {.size = sizeof attr,
                                 .flags = RP_QP_SIGNAL_ALL,
                                 .send_cq = rig.cq,
                                 .type = (rp_qp_type)type,
                                 .max_recv_sge = 2};
        must(rp_qp_create(rig.pd, &attr, &rig.qps[type]));
        post_receive(rig.qps[type]);
    }
    must(rp_accept(request, rig.qps[RC],
                   &(rp_conn_attr){.size = sizeof(rp_conn_attr), .flags = RP_CONN_NONBLOCK}));
    must(rp_connect_endpoint(rig.qps[UC], &info.terms.peer));
    post_send(rig.qps[RC], RP_OP_SEND, 8);
    post_send(rig.qps[RC], RP_OP_READ, 40000);
    post_send(rig.qps[RC], RP_OP_FETCH_ADD, 8);
    post_send(rig.qps[RC], RP_OP_WRITE, 20000);
    post_send(rig.qps[UC], RP_OP_SEND, 20000);
}

/* Nobody could guess the random numbers, so the input gives them relative to the right ones. */
static rp_qp *aim(struct stream_frame *frame)
{
    rp_qp *qp = rig.qps[frame->to_qp % QP_COUNT];
    if (frame->to_qp < QP_COUNT)
        frame->to_qp = rp_qp_num(qp);
    frame->from_qp ^= PEER_QP;
    frame->key ^= frame->type == STREAM_DATAGRAM ? RP_DEFAULT_QKEY : rp_mr_rkey(rig.mr);
    frame->address += rp_mr_addr(rig.mr);
    if (frame->type != STREAM_REQUEST && frame->type != STREAM_PROBE)
        frame->sequence += ((const struct stream_qp *)qp)->out.first;
    return qp;
}

static void poll_device(void)
{
    rp_wc wc;
    rp_cq_poll(rig.cq, &wc, 1);
}

/* Returns how many bytes of the input it has used. */
static size_t play_record(const uint8_t *data, size_t size)
{
    static uint8_t payload[STREAM_PAYLOAD_MAX];
    const uint8_t control = data[0];
    struct stream_frame frame;
    rp__stream_frame_decode(data + 1, &frame);
    rp_qp *qp = aim(&frame);
    const size_t length = RP__MIN(frame.length, sizeof payload);
    const size_t given = length <= SHORT_PAYLOAD ? RP__MIN(length, size - 1 - sizeof frame) : 0;
    memset(payload, 0xee, length);
    memcpy(payload, data + 1 + sizeof frame, given);

    if ((control & POST_RECEIVE) != 0)
        post_receive(qp);
    if ((control & POST_SEND) != 0)
        post_send(qp, (rp_opcode)(control >> 5), (control & 0x10) != 0 ? 300000 : 8);
    say_header(&frame);
    const size_t tail = (control & SPLIT) != 0 ? RP__MIN(length, 3) : 0;
    if (tail != 0)
        poll_device();
    say(payload, length - tail);
    if ((control & SPLIT) != 0)
        poll_device();
    if ((control & FAIL_QP) != 0)
        must(rp_qp_modify(qp, RP_QP_ERROR, NULL));
    say(payload + length - tail, tail);
    return 1 + sizeof frame + given;
}

/* The device takes every frame before it meets the malformed one. */
static void finish(void)
{
    say_header(&(struct stream_frame){0});
    while (discard_input())
        insist(poll(&(struct pollfd){.fd = rig.fd, .events = POLLIN}, 1, LOOPBACK_PATIENCE_MS) != 0,
               "the device did not hang up");
    close(rig.fd);
    for (rp_request *request; rp_listener_wait(rig.listener, &request, 0) == RP_OK;)
        must(rp_reject(request, NULL, 0));
    for (int type = 0; type < QP_COUNT; type++)
        must(rp_qp_destroy(rig.qps[type]));
    must(rp_cq_destroy(rig.cq));
    static const uint8_t zeros[GUARD_BYTES];
    insist(memcmp(rig.memory, zeros, GUARD_BYTES) == 0 &&
               memcmp(rig.memory + GUARD_BYTES + REGION_BYTES, zeros, GUARD_BYTES) == 0,
           "a guard byte has changed");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (rig.device == NULL)
        open_rig();
    connect_qps();
    size_t at = 0;
    for (int i = 0; i < RECORDS_MAX && size - at > sizeof(struct stream_frame); i++)
        at += play_record(data + at, size - at);
    finish();
    return 0;
}
