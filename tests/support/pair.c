#include "support/pair.h"

#include <errno.h>
#include <poll.h>

bool opcode_is_atomic(rp_opcode opcode)
{
    return opcode == RP_OP_COMPARE_SWAP || opcode == RP_OP_FETCH_ADD;
}

bool opcode_fetches(rp_opcode opcode)
{
    return opcode == RP_OP_READ || opcode_is_atomic(opcode);
}

bool opcode_takes_receive(rp_opcode opcode)
{
    return opcode == RP_OP_SEND || opcode == RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM;
}

static bool opcode_has_immediate(rp_opcode opcode)
{
    return opcode == RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM;
}

uint32_t opcode_right(rp_opcode opcode)
{
    if (opcode_is_atomic(opcode))
        return RP_ACCESS_REMOTE_ATOMIC;
    if (opcode == RP_OP_READ)
        return RP_ACCESS_REMOTE_READ;
    return opcode == RP_OP_WRITE || opcode == RP_OP_WRITE_IMM ? RP_ACCESS_REMOTE_WRITE : 0;
}

uint32_t read_target_right(rp_opcode opcode)
{
    return opcode == RP_OP_READ && !side_has(RP_CAP_READ_TO_LOCAL) ? RP_ACCESS_REMOTE_WRITE : 0;
}

struct pair pair_create(const struct variant *variant, struct pair_options options)
{
    struct side *peer = options.peer != NULL ? options.peer : side_peer();
    struct side *requester = options.responder_here ? peer : side_here();
    struct side *responder = options.responder_here ? side_here() : peer;
    const size_t size = options.size != 0 ? options.size : PAIR_SIZE;
    struct pair pair = {.opcode = variant->opcode};
    pair.responder = end_create(responder, NULL, options.responder);
    pair.remote = buffer_create(responder, pair.responder.pd, variant->remote, size,
                                RP_ACCESS_LOCAL_WRITE | opcode_right(variant->opcode));
    pair.requester = end_create(requester, NULL, options.requester);
    pair.local = buffer_create(requester, pair.requester.pd, variant->local, size,
                               RP_ACCESS_LOCAL_WRITE | read_target_right(variant->opcode));
    if (options.managed)
        ends_connect_managed(&pair.requester, &pair.responder);
    else if (!options.unconnected)
        ends_connect(&pair.requester, &pair.responder);
    return pair;
}

void pair_refill(struct pair *pair)
{
    buffer_refill(opcode_fetches(pair->opcode) ? &pair->remote : &pair->local);
}

void pair_reconnect(const struct pair *pair)
{
    const struct end *ends[] = {&pair->requester, &pair->responder};
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        expect_ok(end_modify(ends[i], RP_QP_RESET, NULL, NULL));
        expect_ok(end_modify(ends[i], RP_QP_INIT, NULL, NULL));
    }
    ends_connect(&pair->requester, &pair->responder);
}

struct work pair_work(const struct pair *pair, uint64_t id, size_t offset, size_t length)
{
    const rp_opcode opcode = pair->opcode;
    const bool atomic = opcode_is_atomic(opcode);
    struct work work =
        work_create(id, opcode, buffer_sge(&pair->local, offset, atomic ? 8 : length));
    if (atomic)
        offset = buffer_aligned(&pair->remote, offset);
    if (opcode_right(opcode) != 0)
        work_aim(&work, &pair->remote, offset);
    if (opcode_has_immediate(opcode))
        work.wr.imm = IMMEDIATE + (uint32_t)id;
    if (opcode == RP_OP_COMPARE_SWAP)
        work.wr.compare = buffer_load(&pair->remote, offset);
    if (atomic)
        work.wr.operand = work.wr.compare + 1;
    return work;
}

struct work pair_prepare(const struct pair *pair, uint64_t id, size_t offset, size_t length)
{
    if (pair->opcode == RP_OP_WRITE_IMM)
        expect_ok(end_post_receive(&pair->responder, id, NULL, 0));
    else if (opcode_takes_receive(pair->opcode))
        post_receive(&pair->responder, id, buffer_sge(&pair->remote, offset, length));
    return pair_work(pair, id, offset, length);
}

void expect_arrival_at(struct where where, const struct pair *pair, uint64_t id, size_t offset,
                       size_t length)
{
    const rp_opcode opcode = pair->opcode;
    if (opcode_takes_receive(opcode)) {
        const rp_wc wc =
            expect_completion_at(where, &pair->responder, QUEUE_RECEIVE, id, RP_WC_SUCCESS);
        expect_equal_at(where, "the receive's opcode", wc.opcode,
                        opcode == RP_OP_WRITE_IMM ? RP_WC_RECV_WRITE_IMM : RP_WC_RECV);
        expect_equal_at(where, "the length received", wc.length, length);
        expect_equal_at(where, "RP_WC_HAS_IMM", wc.flags & RP_WC_HAS_IMM,
                        opcode_has_immediate(opcode) ? RP_WC_HAS_IMM : 0);
        if (opcode_has_immediate(opcode))
            expect_equal_at(where, "the immediate", wc.imm, IMMEDIATE + (uint32_t)id);
    }
    if (opcode_is_atomic(opcode)) {
        const size_t word = buffer_aligned(&pair->remote, offset);
        expect_copied_at(where, &pair->local, offset, &pair->remote, word, 8);
        expect_equal_at(where, "the remote word", buffer_load(&pair->remote, word),
                        buffer_load(&pair->local, offset) + 1);
    } else if (opcode == RP_OP_READ) {
        expect_copied_at(where, &pair->local, offset, &pair->remote, offset, length);
    } else {
        expect_copied_at(where, &pair->remote, offset, &pair->local, offset, length);
    }
}

void expect_done_at(struct where where, const struct pair *pair, uint64_t id, size_t offset,
                    size_t length)
{
    static const rp_wc_opcode completes_as[] = {
        [RP_OP_SEND] = RP_WC_SEND,           [RP_OP_SEND_IMM] = RP_WC_SEND,
        [RP_OP_WRITE] = RP_WC_WRITE,         [RP_OP_WRITE_IMM] = RP_WC_WRITE,
        [RP_OP_READ] = RP_WC_READ,           [RP_OP_COMPARE_SWAP] = RP_WC_COMPARE_SWAP,
        [RP_OP_FETCH_ADD] = RP_WC_FETCH_ADD,
    };
    const rp_wc wc = expect_completion_at(where, &pair->requester, QUEUE_SEND, id, RP_WC_SUCCESS);
    expect_equal_at(where, "the completion's opcode", wc.opcode, completes_as[pair->opcode]);
    if (pair->opcode == RP_OP_READ)
        expect_equal_at(where, "the length read", wc.length, length);
    expect_arrival_at(where, pair, id, offset, length);
}

void expect_works_at(struct where where, const struct pair *pair, size_t offset, size_t length)
{
    const uint64_t id = 0xfedcba9876543210U;
    post_send_at(where, &pair->requester, pair_prepare(pair, id, offset, length));
    expect_done_at(where, pair, id, offset, length);
}

bool is_readable(int fd, int timeout_ms)
{
    struct pollfd watch = {.fd = fd, .events = POLLIN};
    const int64_t deadline = now_ms() + timeout_ms;
    int ready;
    while ((ready = poll(&watch, 1, timeout_ms)) < 0 && errno == EINTR)
        timeout_ms = deadline > now_ms() ? (int)(deadline - now_ms()) : 0;
    expect(ready == 0 || (ready == 1 && watch.revents == POLLIN));
    return ready == 1;
}
