/* What a peer can write to shared memory. The input is a list of steps, each a byte and its
 * arguments, that post work, poll, forge messages, and scribble on rings and key entries. */
#include "unit/soft/loopback.h"

#define STEPS_MAX 64

enum step { POST, POST_RECV, POLL, FORGE, SCRIBBLE_RING, SCRIBBLE_KEY, STEP_KINDS };

struct input {
    const uint8_t *data;
    size_t size;
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void take(struct input *input, void *into, size_t length)
{
    const size_t present = RP__MIN(length, input->size);
    memset(into, 0, length);
    memcpy(into, input->data, present);
    input->data += present;
    input->size -= present;
}

static uint32_t take_word(struct input *input)
{
    uint32_t word;
    take(input, &word, sizeof word);
    return word;
}

/* Addresses and keys are relative to the region's, so that zeros make a valid message. */
static void forge(const struct loopback *loop, struct mapped_qp *qp, struct input *input)
{
    struct mapped_header header;
    struct mapped_body body = {0};
    take(input, &header, sizeof header);
    take(input, &body, MAPPED_SLOT_BODY);
    body.remote_addr += rp_mr_addr(loop->mr);
    body.rkey ^= rp_mr_rkey(loop->mr);
    if (header.form == MAPPED_RENDEZVOUS) {
        body.sges[0].addr += rp_mr_addr(loop->mr);
        body.sges[0].lkey ^= rp_mr_lkey(loop->mr);
    }
    const struct soft_hold held = soft_lock(&qp->soft.member);
    struct mapped_slot *slot = mapped_slot_at(qp->ring->slots, qp->in.position);
    memcpy(slot->first.body, &body, MAPPED_SLOT_BODY);
    slot->first.header = mapped_header_pack(header);
    slot->ack = RP__FIRST_POSITION + header.imm;
    slot->marker = mapped_marker(qp->in.position);
    rp__soft_activate(&qp->soft);
    soft_unlock(held);
}

static void scribble(_Atomic uint32_t *words, size_t size, struct input *input)
{
    const uint32_t at = take_word(input) % (uint32_t)(size / sizeof *words);
    atomic_fetch_xor(&words[at], take_word(input));
}

static void run_step(const struct loopback *loop, rp_mr *heap, struct input *input)
{
    uint8_t code;
    take(input, &code, sizeof code);
    const int side = code % 2;
    struct mapped_qp *qp = loopback_qp(loop, side);
    rp_wc wcs[8];
    switch ((enum step)(code / 2 % STEP_KINDS)) {
    case POST: {
        const uint32_t word = take_word(input);
        const rp_sge sge = rp_mr_sge(code >= 128 ? heap : loop->mr, 0, word >> 8 & 0xffff);
        loopback_post(loop, side, (rp_opcode)(word % 256 % RP__OPCODE_COUNT), sge);
        break;
    }
    case POST_RECV:
        loopback_post_recv(loop, side, 0, take_word(input) % LOOPBACK_BYTES);
        break;
    case POLL:
        must(rp_cq_poll(loop->cqs[side], wcs, RP__COUNT(wcs)));
        break;
    case FORGE:
        forge(loop, qp, input);
        break;
    case SCRIBBLE_RING:
        scribble(&qp->ring->consumed,
                 offsetof(struct mapped_ring, slots) + 4 * sizeof(struct mapped_slot), input);
        break;
    default:
        scribble(&mapped_device_of(qp->soft.device)
                      ->control->keys[rp__key_index(rp_mr_rkey(loop->mr))]
                      .key,
                 sizeof(struct mapped_key), input);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct loopback loop;
    static uint8_t memory[1 << 16];
    static rp_mr *heap;
    if (loop.device == NULL) {
        /* Or a forged key would aim a copy at any address of the fuzzer itself. */
        must(rp_setting_set("shm_cross_process_copy", "off"));
        must(rp_setting_set("log_file", "/dev/null"));
        loopback_open(&loop);
        must(rp_mr_register(loop.pd, memory, sizeof memory, LOOPBACK_RIGHTS, &heap));
    }
    must(rp_mr_destroy(loop.mr));
    must(rp_mr_alloc(loop.pd, LOOPBACK_BYTES, LOOPBACK_RIGHTS, &loop.mr));
    loopback_connect(&loop);
    struct input input = {data, size};
    for (int i = 0; i < STEPS_MAX && input.size != 0; i++)
        run_step(&loop, heap, &input);
    loopback_disconnect(&loop);
    return 0;
}
