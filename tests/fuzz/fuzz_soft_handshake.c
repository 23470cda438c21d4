/* What a peer can say on a software device's socket. The first byte says whether it greets properly
 * first. Then come records: a type, whose top bit attaches a descriptor, a two-byte length and a
 * body. */
#include <sys/socket.h>

#include "unit/soft/stranger.h"

#define RAW_BYTES 0

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Nobody could guess a QP's number, so 0xaaaaaaaa stands for it. */
static void name_the_qp(uint8_t *body, size_t length, uint32_t qp_num)
{
    for (size_t at = 0; at + sizeof qp_num <= length; at += sizeof qp_num)
        if (memcmp(body + at, "\xaa\xaa\xaa\xaa", sizeof qp_num) == 0)
            memcpy(body + at, &qp_num, sizeof qp_num);
}

static void speak(struct stranger *stranger, const uint8_t *data, size_t size, uint32_t qp_num)
{
    for (size_t at = 0; at + 3 <= size;) {
        uint8_t body[2 * sizeof(struct soft_cm_message)] = {0};
        const uint8_t type = data[at] & 0x7f;
        const int fd = (data[at] & 0x80) != 0 ? stranger->control.fd : -1;
        const size_t length = (data[at + 1] | (size_t)data[at + 2] << 8) % sizeof body;
        at += 3;
        memcpy(body, data + at, RP__MIN(length, size - at));
        at += length;
        name_the_qp(body, length, qp_num);
        if (type != RAW_BYTES)
            rp__wire_send(&stranger->wire, type, body, length, fd);
        else if (length != 0)
            rp__shm_link.send(stranger->wire.socket, body, length, fd);
    }
}

/* A QP that names the stranger as its peer, with work on both queues. */
static void face_stranger(struct loopback *loop)
{
    must(rp_cq_create(loop->device, NULL, &loop->cqs[0]));
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = loop->cqs[0]};
    const rp_endpoint peer = {.gid = stranger_gid, .qp_num = 2};
    must(rp_qp_create(loop->pd, &attr, &loop->qps[0]));
    must(rp_connect_endpoint(loop->qps[0], &peer));
    must(loopback_post_recv(loop, 0, 0, 4096));
    must(loopback_post(loop, 0, RP_OP_SEND, rp_mr_sge(loop->mr, 0, 1000)));
}

static void await_greeting(struct soft_device *device)
{
    for (bool ready = false; !ready; usleep(ready ? 0 : 10)) {
        rp__mutex_lock(&device->base.mutex);
        RP__LIST_EACH (node, &device->peers)
            ready |= RP__CONTAINER(node, struct soft_peer, node)->state == SOFT_PEER_READY;
        rp__mutex_unlock(&device->base.mutex);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct loopback loop;
    if (size == 0)
        return 0;
    if (loop.device == NULL) {
        must(rp_setting_set("shm_cross_process_copy", "off"));
        must(rp_setting_set("log_file", "/dev/null"));
        loopback_open(&loop);
    }
    struct stranger stranger;
    stranger_dial(&stranger, loop.device);
    if (data[0] % 2 != 0) {
        stranger_greet(&stranger, SOFT_VERSION);
        await_greeting((struct soft_device *)loop.device);
    }
    face_stranger(&loop);
    speak(&stranger, data + 1, size - 1, rp_qp_num(loop.qps[0]));
    shutdown(stranger.wire.socket->fd, SHUT_WR);
    stranger_await_hang_up(&stranger);
    must(rp_qp_destroy(loop.qps[0]));
    must(rp_cq_destroy(loop.cqs[0]));
    return 0;
}
