/* Random batches of valid and invalid requests, in both directions, against a reference model.
 *
 * The model is a byte array for each side. Within a batch, no request touches
 * bytes that another writes, except remote bytes that an earlier one wrote: verbs orders those. */
#include <inttypes.h>
#include <stdio.h>

#include "conformance.h"

#define BATCH_MAX 8U
#define SLOT (20 * KIB)
#define MEMORY (BATCH_MAX * SLOT)

enum flaw { FLAW_NONE, FLAW_LKEY, FLAW_RKEY, FLAW_RANGE, FLAW_NO_RECEIVE, FLAW_COUNT };

struct party {
    struct end end;
    struct buffer buffer;
    uint32_t opcodes;      /* ON_ bits: what may be aimed at it */
    uint8_t bytes[MEMORY]; /* what the buffer should hold */
};

struct step {
    struct work work;
    enum flaw flaw;
    size_t local;
    size_t remote;
    uint32_t length;
};

struct model {
    uint64_t random;
    uint64_t next_id;

    struct party parties[2];
    struct party *from;
    struct party *to;
    struct step steps[BATCH_MAX];
    uint32_t count;
    bool flawed;
};

static uint32_t below(struct model *model, uint32_t bound)
{
    return random_below(&model->random, bound);
}

static rp_opcode pick_opcode(struct model *model)
{
    for (;;) {
        const rp_opcode opcode = below(model, RP_OP_FETCH_ADD + 1);
        if ((model->to->opcodes >> opcode & 1U) != 0)
            return opcode;
    }
}

/* Left to other cases: a second flaw in a batch, and flaws that take a receive with them. */
static enum flaw pick_flaw(struct model *model, const struct step *step)
{
    /* Going on after a flaw takes a reset. */
    if (model->flawed || !side_has(RP_CAP_QP_RESET))
        return FLAW_NONE;
    const rp_opcode opcode = step->work.wr.opcode;
    const enum flaw flaw = below(model, 24) == 0 ? below(model, FLAW_COUNT) : FLAW_NONE;
    if (flaw == FLAW_NO_RECEIVE)
        return opcode == RP_OP_SEND || opcode == RP_OP_SEND_IMM ? flaw : FLAW_NONE;
    if (step->length == 0 ||
        (flaw == FLAW_LKEY ? opcode_fetches(opcode) : opcode_takes_receive(opcode)))
        return FLAW_NONE;
    return flaw;
}

static void shape_entries(struct model *model, struct step *step)
{
    struct work *work = &step->work;
    const rp_opcode opcode = work->wr.opcode;
    const struct buffer *buffer = &model->from->buffer;
    if (opcode_is_atomic(opcode))
        return;
    if (step->length > 1 && below(model, 3) == 0 &&
        (opcode != RP_OP_READ || side_here()->info.max_read_sge > 1)) {
        const uint32_t first = 1 + below(model, step->length - 1);
        work->wr.sge_count = 2;
        work->sges[0].length = first;
        work->sges[1] = buffer_sge(buffer, step->local + first, step->length - first);
    }
    if (step->flaw == FLAW_NONE && !opcode_fetches(opcode) &&
        step->length <= model->from->end.info.max_inline && below(model, 2) == 0) {
        work->wr.flags |= RP_SEND_INLINE;
        /* Inline SGEs are pointers, which a region's address need not be. */
        for (uint32_t i = 0; i < work->wr.sge_count; i++)
            work->sges[i].addr += (uintptr_t)buffer->data - buffer->addr;
    }
}

/* `slot` is the part of the remote buffer to use. */
static struct step plan_step(struct model *model, size_t index, size_t slot)
{
    static const uint32_t ceilings[] = {2, 65, 300, 5000, SLOT - 64};
    const rp_opcode opcode = pick_opcode(model);
    const bool atomic = opcode_is_atomic(opcode);
    struct step step = {.local = index * SLOT + below(model, 64)};
    step.remote = slot * SLOT + (atomic ? 8 * below(model, 8) : below(model, 64));
    step.length = atomic ? 8 : below(model, ceilings[below(model, COUNT_OF(ceilings))]);
    if (opcode == RP_OP_READ && step.length == 0 && suite_accepts("empty read unreliable"))
        step.length = 1;
    step.work = work_create(model->next_id++, opcode,
                            buffer_sge(&model->from->buffer, step.local, step.length));
    rp_send_wr *wr = &step.work.wr;
    wr->flags = below(model, 8) & (RP_SEND_FENCE | RP_SEND_SIGNALED | RP_SEND_SOLICITED);
    if (opcode_right(opcode) != 0)
        work_aim(&step.work, &model->to->buffer, step.remote);
    if (opcode == RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM)
        wr->imm = (uint32_t)random_next(&model->random) | 1;
    if (atomic)
        wr->operand = random_next(&model->random);
    if (opcode == RP_OP_COMPARE_SWAP && below(model, 2) == 0)
        memcpy(&wr->compare, model->to->bytes + step.remote, 8);
    step.flaw = pick_flaw(model, &step);
    model->flawed |= step.flaw != FLAW_NONE;
    shape_entries(model, &step);
    if (step.flaw == FLAW_NO_RECEIVE) /* ordering.fenced_send_is_retried has this mixture */
        wr->flags &= ~RP_SEND_FENCE;
    if (step.flaw == FLAW_LKEY)
        step.work.sges[0].lkey = BAD_KEY(step.work.sges[0].lkey);
    if (step.flaw == FLAW_RKEY)
        wr->rkey = BAD_KEY(wr->rkey);
    if (step.flaw == FLAW_RANGE)
        wr->remote_addr = model->to->buffer.addr + MEMORY - (atomic ? 0 : step.length - 1);
    return step;
}

static void apply(struct model *model, const struct step *step)
{
    const rp_send_wr *wr = &step->work.wr;
    uint8_t *local = model->from->bytes + step->local;
    uint8_t *remote = model->to->bytes + step->remote;
    if (opcode_fetches(wr->opcode))
        memcpy(local, remote, step->length);
    else
        memcpy(remote, local, step->length);
    if (opcode_is_atomic(wr->opcode)) {
        uint64_t word;
        memcpy(&word, remote, 8);
        if (wr->opcode == RP_OP_FETCH_ADD)
            word += wr->operand;
        else if (word == wr->compare)
            word = wr->operand;
        memcpy(remote, &word, 8);
    }
}

/* Plans a batch, and runs it on the model up to its first flaw. Returns how many steps succeed. */
static uint32_t plan_batch(struct model *model)
{
    model->count = 1 + below(model, BATCH_MAX);
    model->flawed = false;
    uint32_t good = 0;
    for (uint32_t i = 0, slot = 0; i < model->count; i++) {
        struct step *step = &model->steps[i];
        *step = plan_step(model, i, slot);
        const rp_opcode opcode = step->work.wr.opcode;
        if (opcode_right(opcode) != RP_ACCESS_REMOTE_WRITE || below(model, 2) == 0)
            slot++;
        if (model->flawed)
            continue;
        good++;
        apply(model, step);
        if (opcode_takes_receive(opcode))
            post_receive(&model->to->end, step->work.wr.id,
                         buffer_sge(&model->to->buffer, step->remote, step->length));
    }
    model->steps[model->count - 1].work.wr.flags |= RP_SEND_SIGNALED;
    return good;
}

static void check_completions(const struct model *model, uint32_t good)
{
    static const rp_wc_status failures[FLAW_COUNT] = {[FLAW_LKEY] = RP_WC_LOC_PROT_ERR,
                                                      [FLAW_RKEY] = RP_WC_REM_ACCESS_ERR,
                                                      [FLAW_RANGE] = RP_WC_REM_ACCESS_ERR,
                                                      [FLAW_NO_RECEIVE] = RP_WC_RNR_RETRY_EXC_ERR};
    for (uint32_t i = 0; i < model->count; i++) {
        const struct step *step = &model->steps[i];
        const rp_send_wr *wr = &step->work.wr;
        if (i >= good)
            expect_sent(&model->from->end, wr->id,
                        i == good ? failures[step->flaw] : RP_WC_FLUSH_ERR);
        else if ((wr->flags & RP_SEND_SIGNALED) != 0)
            expect_sent(&model->from->end, wr->id, RP_WC_SUCCESS);
        if (i < good && opcode_takes_receive(wr->opcode)) {
            const rp_wc wc = expect_received(&model->to->end, wr->id, RP_WC_SUCCESS);
            expect_equal(wc.length, step->length);
            expect_equal((wc.flags & RP_WC_HAS_IMM) != 0 ? wc.imm : 0, wr->imm);
        }
    }
}

static void check_memory(const struct model *model, const struct party *party)
{
    const size_t used = model->count * SLOT;
    if (!buffer_equals(&party->buffer, party->bytes, used))
        fail_at(HERE, "the %s's memory differs from the model's",
                party == model->from ? "requester" : "responder");
}

static void recover(const struct model *model, enum flaw flaw)
{
    const bool both_fail = flaw == FLAW_RKEY || flaw == FLAW_RANGE;
    expect_state(&model->from->end, RP_QP_ERROR);
    expect_state(&model->to->end, both_fail ? RP_QP_ERROR : RP_QP_RTS);
    pair_reconnect(&(struct pair){.requester = model->from->end, .responder = model->to->end});
}

static void announce(const struct model *model, uint32_t round)
{
    char text[BATCH_MAX * 48] = "";
    for (const struct step *step = model->steps; step < model->steps + model->count; step++)
        snprintf(text + strlen(text), sizeof text - strlen(text), " %s(%u, flags %x%s)",
                 rp_opcode_name(step->work.wr.opcode) + strlen("RP_OP_"), step->length,
                 step->work.wr.flags, step->flaw != FLAW_NONE ? ", flawed" : "");
    suite_step("--seed %" PRIu64 ", round %u:%s", suite_options.seed, round, text);
}

static void run_batch(struct model *model, uint32_t round)
{
    const uint32_t sender = below(model, 2);
    model->from = &model->parties[sender];
    model->to = &model->parties[1 - sender];
    const uint32_t good = plan_batch(model);
    announce(model, round);
    struct work works[BATCH_MAX];
    for (uint32_t i = 0; i < model->count; i++)
        works[i] = model->steps[i].work;
    expect_ok(end_post_sends(&model->from->end, works, model->count, NULL));
    check_completions(model, good);
    check_memory(model, model->from);
    check_memory(model, model->to);
    if (good < model->count)
        recover(model, model->steps[good].flaw);
}

static uint32_t usable_opcodes(enum memory_kind target)
{
    const uint64_t caps = side_here()->info.caps;
    uint32_t opcodes = ON_ALL;
    if ((caps & RP_CAP_IMMEDIATE) == 0)
        opcodes &= ~(ON_SEND_IMM | ON_WRITE_IMM);
    if ((caps & RP_CAP_ATOMIC) == 0)
        opcodes &= ~ON_ATOMICS;
    if ((caps & RP_CAP_REMOTE_REGISTERED) == 0 && target != MEMORY_ALLOCATED)
        opcodes &= ON_SEND | ON_SEND_IMM;
    return opcodes;
}

static void random_batches(const struct variant *variant)
{
    static struct model model;
    model = (struct model){.random = suite_options.seed * 4 + variant->local * 2 + variant->remote};
    rp_qp_attr attr = {.max_send_sge = 2};
    if (side_has(RP_CAP_RNR_RETRY))
        attr.tuning = (rp_qp_tuning){.rnr_retries = 2, .rnr_delay_us = 1000};
    for (size_t i = 0; i < 2; i++) {
        struct party *party = &model.parties[i];
        struct side *side = i == 0 ? side_here() : side_peer();
        const enum memory_kind kind = i == 0 ? variant->local : variant->remote;
        party->opcodes = usable_opcodes(kind);
        party->end = end_create(side, NULL, attr);
        party->buffer =
            buffer_create(side, party->end.pd, kind, MEMORY,
                          (party->opcodes & ON_WRITE) != 0 ? ACCESS_ALL : RP_ACCESS_LOCAL_WRITE);
        buffer_read(&party->buffer, 0, party->bytes, MEMORY);
    }
    ends_connect(&model.parties[0].end, &model.parties[1].end);
    for (uint32_t round = 0; round < suite_rounds(60); round++)
        run_batch(&model, round);
    model.count = BATCH_MAX;
    for (size_t i = 0; i < 2; i++) {
        expect_idle(&model.parties[i].end);
        check_memory(&model, &model.parties[i]);
    }
}

const struct conformance_case model_cases[] = {
    CASE(random_batches, 0, IN_MIXED),
    {0},
};
