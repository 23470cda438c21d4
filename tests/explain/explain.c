/* Each way to fail a request, and what its explanation says on both sides. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/pair.h"
#include "support/suite.h"

#define ID 7
#define STRANGER 54321

static const struct variant sending = {RP_OP_SEND, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
static const struct variant writing = {RP_OP_WRITE, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
static const struct variant reading = {RP_OP_READ, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
static const struct variant reading_to_heap = {RP_OP_READ, MEMORY_HEAP, MEMORY_ALLOCATED};

struct text {
    char text[RP_TEXT_MAX];
};

__attribute__((format(printf, 1, 2))) static struct text words(const char *format, ...)
{
    struct text made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

static void expect_words_at(struct where where, const char *text, const char *wanted)
{
    if (strstr(text, wanted) == NULL)
        fail_at(where, "\"%s\" is missing from \"%s\"", wanted, text);
}
#define expect_words(text, wanted) expect_words_at(HERE, text, wanted)

static bool on_device(const char *prefix)
{
    return strncmp(side_here()->info.name, prefix, strlen(prefix)) == 0;
}

/* Only a requester on the same host, and not behind a daemon, is told the target's cause. */
static bool peers_tell_causes(void)
{
    return on_device("shm") || on_device("scif");
}

static void skip_behind_daemon(void)
{
    if (on_device("proxy:"))
        skip_because("the daemon passes on only the status");
}

struct question {
    rp_qp *qp;
    bool has_wc;
    rp_wc wc;
    struct text answer;
};

static int ask(void *args)
{
    struct question *question = args;
    return rp_qp_explain(question->qp, question->has_wc ? &question->wc : NULL,
                         question->answer.text, sizeof question->answer.text);
}

static struct text explanation(const struct end *end, const rp_wc *wc)
{
    struct question question = {.qp = end->qp, .has_wc = wc != NULL};
    if (wc != NULL)
        question.wc = *wc;
    const int length = expect_ok(SIDE_CALL(end->side, ask, &question));
    expect_equal(length, strlen(question.answer.text));
    return question.answer;
}

static struct text failure_of(const struct pair *pair, struct work work, rp_wc_status status)
{
    post_send(&pair->requester, work);
    const rp_wc wc = expect_sent(&pair->requester, work.wr.id, status);
    return explanation(&pair->requester, &wc);
}

/* ---- Keys, ranges and rights ---- */

enum mistake { WRONG_KEY, STALE_KEY, OTHER_PD, PAST_END, BEFORE_START, MISSING_RIGHT, MISTAKES };

/* Spoils the SGE, whose 64 bytes need `right`, and returns the cause to expect. */
static struct text spoil(enum mistake mistake, const struct end *end, enum memory_kind memory,
                         uint32_t right, rp_sge *sge)
{
    const uint32_t access = mistake == MISSING_RIGHT ? 0 : right | RP_ACCESS_LOCAL_WRITE;
    const struct buffer buffer = buffer_create(
        end->side, mistake == OTHER_PD ? pd_create(end->side) : end->pd, memory, 100, access);
    *sge = (rp_sge){buffer.addr, SMALL, right == RP_ACCESS_LOCAL_WRITE ? buffer.lkey : buffer.rkey};
    const struct text covered =
        words("the 100 bytes at %#" PRIx64 " that key %#x covers", buffer.addr, sge->lkey);
    switch (mistake) {
    case WRONG_KEY:
        sge->lkey ^= 0x5a5a5aU;
        return words("key %#x names no region", sge->lkey);
    case STALE_KEY:
        buffer_deregister(&buffer);
        buffer_create(end->side, end->pd, memory, 100, access); /* takes its place in the table */
        return words("key %#x is stale", sge->lkey);
    case OTHER_PD:
        return words("key %#x belongs to PD", sge->lkey);
    case PAST_END:
        sge->addr += 100 - SMALL + 1;
        return words("length 64 at %#" PRIx64 " ends 1 byte past %s", sge->addr, covered.text);
    case BEFORE_START:
        sge->addr -= 2;
        return words("starts 2 bytes before %s", covered.text);
    default:
        return words("key %#x lacks %s", sge->lkey, rp_access_name((rp_access)right));
    }
}

static void local_mistakes(const void *argument)
{
    const struct variant *variant = argument;
    for (enum mistake mistake = 0; mistake < MISTAKES; mistake++) {
        const struct pair pair = PLAIN_PAIR(variant);
        struct work work = pair_work(&pair, ID, 0, SMALL);
        const struct text cause =
            spoil(mistake, &pair.requester, variant->local, RP_ACCESS_LOCAL_WRITE, &work.sges[0]);
        const struct text said = failure_of(&pair, work, RP_WC_LOC_PROT_ERR);
        expect_words(said.text, "request 7 (RDMA read): SGE 0: ");
        expect_words(said.text, cause.text);
    }
}

static void remote_mistakes(const void *argument)
{
    const struct variant *variant = argument;
    for (enum mistake mistake = 0; mistake < MISTAKES; mistake++) {
        const struct pair pair = PLAIN_PAIR(variant);
        struct work work = pair_work(&pair, ID, 0, SMALL);
        rp_sge target;
        const struct text cause =
            spoil(mistake, &pair.responder, variant->remote, opcode_right(pair.opcode), &target);
        work.wr.remote_addr = target.addr;
        work.wr.rkey = target.lkey;
        const struct text said = failure_of(&pair, work, RP_WC_REM_ACCESS_ERR);
        expect_words(said.text, peers_tell_causes() ? cause.text : "sent only this status");
        expect_words(expect_event(side_peer(), RP_EVENT_QP_ACCESS_ERR).text, cause.text);
        expect_words(explanation(&pair.responder, NULL).text, cause.text);
    }
}

static int become_stranger(void *unused)
{
    (void)unused;
    if (setresuid(STRANGER, STRANGER, STRANGER) != 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "only root can start another user's process");
    return rp_setting_set("shm_any_user", "on");
}

static void another_user_learns_only_the_status(const void *unused)
{
    (void)unused;
    if (!on_device("shm"))
        skip_because("only shm knows its peer's user");
    sides_abandon();
    expect_ok(rp_setting_set("shm_any_user", "on"));
    struct side *stranger = side_spawn();
    if (SIDE_CALL(stranger, become_stranger, &(int){0}) != RP_OK)
        skip_because("%s", rp_last_error());
    expect_ok(side_open(stranger));
    const struct pair pair = PAIR(&reading, .peer = stranger, .responder_here = true);
    struct work work = pair_work(&pair, ID, 0, SMALL);
    work.wr.remote_addr--;
    const struct text said = failure_of(&pair, work, RP_WC_REM_ACCESS_ERR);
    expect_words(said.text, "sent only this status");
    expect(strstr(said.text, "0x") == NULL);
    expect_words(expect_event(side_here(), RP_EVENT_QP_ACCESS_ERR).text, "starts 1 byte before");
    side_kill(stranger);
}

static void receive_mistakes(const void *unused)
{
    (void)unused;
    for (enum mistake mistake = 0; mistake < MISTAKES; mistake++) {
        const struct pair pair = PLAIN_PAIR(&sending);
        rp_sge sge;
        const struct text cause =
            spoil(mistake, &pair.responder, MEMORY_ALLOCATED, RP_ACCESS_LOCAL_WRITE, &sge);
        post_receive(&pair.responder, 3, sge);
        const struct text said = failure_of(&pair, pair_work(&pair, ID, 0, 8), RP_WC_REM_OP_ERR);
        expect_words(said.text, peers_tell_causes() ? cause.text : "sent only this status");
        const rp_wc wc = expect_received(&pair.responder, 3, RP_WC_LOC_PROT_ERR);
        expect_words(explanation(&pair.responder, &wc).text, "receive 3: ");
        expect_words(explanation(&pair.responder, &wc).text, cause.text);
    }
}

static void a_later_sge_is_named(const void *unused)
{
    (void)unused;
    const struct pair pair = PAIR(&writing, .requester.max_send_sge = 2);
    struct work work = pair_work(&pair, ID, 0, SMALL);
    work.wr.sge_count = 2;
    work.sges[1] = (rp_sge){pair.local.addr, SMALL, 0};
    expect_words(failure_of(&pair, work, RP_WC_LOC_PROT_ERR).text, "SGE 1: key 0 names no region");
}

static void a_denied_right(const void *unused)
{
    (void)unused;
    const struct pair pair = PAIR(&reading, .responder.tuning.deny_access = RP_ACCESS_REMOTE_READ);
    failure_of(&pair, pair_work(&pair, ID, 0, SMALL), RP_WC_REM_INV_REQ_ERR);
    expect_words(expect_event(side_peer(), RP_EVENT_QP_REQ_ERR).text,
                 "the peer's RDMA read: the target QP's deny_access has RP_ACCESS_REMOTE_READ");
}

/* Only a QP with RP_QP_EXACT lets such a request be posted. */
static void a_misaligned_atomic(const void *unused)
{
    (void)unused;
    static const struct variant adding = {RP_OP_FETCH_ADD, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
    skip_without(RP_CAP_EXACT);
    const struct pair pair = PAIR(&adding, .requester.flags = RP_QP_EXACT);
    struct work work = pair_work(&pair, ID, 0, 8);
    work.wr.remote_addr += 3;
    failure_of(&pair, work, RP_WC_REM_INV_REQ_ERR);
    expect_words(expect_event(side_peer(), RP_EVENT_QP_REQ_ERR).text,
                 words("address %#" PRIx64 " is not 8-byte aligned", work.wr.remote_addr).text);
}

static void windows(const void *unused)
{
    (void)unused;
    skip_without(RP_CAP_WINDOWS);
    const struct pair pair = PAIR(&writing, .responder_here = true);
    rp_mw *mw;
    expect_ok(rp_mw_create(pair.responder.pd, RP_MW_TYPE_1, &mw));
    keep(KEPT_MW, mw);
    struct work work = pair_work(&pair, ID, 0, SMALL);
    work.wr.rkey = rp_mw_rkey(mw);
    failure_of(&pair, work, RP_WC_REM_ACCESS_ERR);
    expect_words(expect_event(side_here(), RP_EVENT_QP_ACCESS_ERR).text, "is not bound");

    pair_reconnect(&pair);
    const rp_bind_wr bind = {.id = ID,
                             .mw = mw,
                             .mr = pair.remote.mr,
                             .addr = pair.remote.addr,
                             .length = SMALL,
                             .access = RP_ACCESS_REMOTE_WRITE};
    expect_ok(rp_post_bind(pair.responder.qp, &bind));
    const rp_wc wc = expect_sent(&pair.responder, ID, RP_WC_BIND_ERR);
    expect_words(explanation(&pair.responder, &wc).text, "lacks RP_ACCESS_BIND");
}

/* ---- Lengths ---- */

static void a_short_receive(const void *unused)
{
    (void)unused;
    const struct pair pair = PLAIN_PAIR(&sending);
    const char *cause = on_device("proxy:") ? "longer than the 63 bytes that the receive holds"
                                            : "the message has 64 bytes, but the receive holds 63";
    post_receive(&pair.responder, 3, buffer_sge(&pair.remote, 0, SMALL - 1));
    const struct text said =
        failure_of(&pair, pair_work(&pair, ID, 0, SMALL), RP_WC_REM_INV_REQ_ERR);
    expect_words(said.text, peers_tell_causes() ? cause : "sent only this status");
    const rp_wc wc = expect_received(&pair.responder, 3, RP_WC_LOC_LEN_ERR);
    expect_words(explanation(&pair.responder, &wc).text, cause);
}

static void datagrams(const void *unused)
{
    (void)unused;
    skip_behind_daemon();
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){.type = RP_QP_UD});
    const struct buffer buffer =
        buffer_create(side_here(), end.pd, MEMORY_ALLOCATED, 8 * KIB, RP_ACCESS_LOCAL_WRITE);
    struct work work = work_create(ID, RP_OP_SEND, buffer_sge(&buffer, 0, SMALL));
    work.wr.ah = ah_create(&end, end.pd, &end.info.local);
    work.wr.remote_qp = end.info.local.qp_num;
    post_receive(&end, 3, buffer_sge(&buffer, KIB, SMALL));
    post_send(&end, work);
    expect_sent(&end, ID, RP_WC_SUCCESS);
    rp_wc wc = expect_received(&end, 3, RP_WC_LOC_LEN_ERR);
    expect_words(explanation(&end, &wc).text, "104 bytes with its routing header");
    expect_equal(strlen(explanation(&end, NULL).text), 0);

    work.sges[0].lkey = 0;
    post_send(&end, work);
    wc = expect_sent(&end, ID, RP_WC_LOC_PROT_ERR);
    expect_words(explanation(&end, &wc).text, "request 7 (send): SGE 0: key 0 names no region");
    expect_ok(end_modify(&end, RP_QP_RTS, NULL, NULL));
    work.sges[0].lkey = 1;
    post_send(&end, work);
    wc = expect_sent(&end, ID, RP_WC_LOC_PROT_ERR);
    expect_words(explanation(&end, &wc).text, "key 0x1 names no region");
}

/* ---- A peer that does not answer ---- */

static void no_receive(const void *unused)
{
    (void)unused;
    const rp_qp_attr attr = {.tuning = {.rnr_delay_us = 1280, .rnr_retries = 2}};
    const struct pair pair = PAIR(&sending, .requester = attr, .responder = attr);
    const struct text said =
        failure_of(&pair, pair_work(&pair, ID, 0, SMALL), RP_WC_RNR_RETRY_EXC_ERR);
    expect_words(said.text, "no receive");
    expect_words(said.text, on_device("proxy:") ? "rnr_retries 2" : "rnr_retries 2, 1280 us apart");
}

static void a_peer_that_is_not_ready(const void *unused)
{
    (void)unused;
    const struct pair pair = PAIR(&writing, .unconnected = true,
                                  .requester.tuning = {.ack_timeout_us = 4000, .retries = 2});
    end_aim(&pair.requester, &pair.responder);
    const struct text said = failure_of(&pair, pair_work(&pair, ID, 0, SMALL), RP_WC_RETRY_EXC_ERR);
    expect_words(said.text, "retries 2)");
    if (!on_device("proxy:"))
        expect_words(
            said.text,
            words("QP %u was not ready to receive", pair.responder.info.local.qp_num).text);
}

static void a_peer_that_is_gone(const void *unused)
{
    (void)unused;
    skip_behind_daemon();
    struct side *peer = side_spawn();
    expect_ok(side_open(peer));
    const struct pair pair = PAIR(&sending, .peer = peer);
    expect_works(&pair, 0, SMALL);
    side_kill(peer);
    expect_words(failure_of(&pair, pair_work(&pair, ID, 0, SMALL), RP_WC_RETRY_EXC_ERR).text,
                 words("QP %u is gone", pair.responder.info.local.qp_num).text);
}

/* ---- Flushes ---- */

static struct text flush_of(const struct end *end, const struct buffer *buffer)
{
    post_receive(end, 3, buffer_sge(buffer, 0, SMALL));
    const rp_wc wc = expect_received(end, 3, RP_WC_FLUSH_ERR);
    return explanation(end, &wc);
}

static void a_flush_names_the_first_failure_until_a_reset(const void *unused)
{
    (void)unused;
    const struct pair pair = PLAIN_PAIR(&writing);
    expect_equal(strlen(explanation(&pair.requester, NULL).text), 0);
    struct work work = pair_work(&pair, ID, 0, SMALL);
    work.sges[0].lkey = 0;
    const struct text said = failure_of(&pair, work, RP_WC_LOC_PROT_ERR);
    expect_words(flush_of(&pair.requester, &pair.local).text, words("flushed: %s", said.text).text);
    char dump[4096];
    expect_ok(rp_qp_dump(pair.requester.qp, dump, sizeof dump));
    expect_words(dump, words("  cause: %s\n", said.text).text);

    pair_reconnect(&pair);
    expect_equal(strlen(explanation(&pair.requester, NULL).text), 0);
    expect_ok(end_modify(&pair.requester, RP_QP_ERROR, NULL, NULL));
    expect_words(flush_of(&pair.requester, &pair.local).text, "flushed: the program");
}

static void a_flush_names_a_disconnect(const void *unused)
{
    (void)unused;
    const struct pair pair = PAIR(&sending, .managed = true);
    expect_ok(end_disconnect(&pair.responder));
    expect_event(side_here(), RP_EVENT_DISCONNECTED);
    expect_words(flush_of(&pair.requester, &pair.local).text, "ended the connection");
}

/* ---- The call and the log ---- */

static void keep_line(const rp_log_record *record, void *context)
{
    struct text *line = context;
    if (strstr(record->message, "request 7") != NULL)
        *line = words("%s", record->message);
}

static void the_log_has_the_cause(const void *unused)
{
    (void)unused;
    static struct text line;
    const struct pair pair = PLAIN_PAIR(&writing);
    struct work work = pair_work(&pair, ID, 0, SMALL);
    work.sges[0].lkey = 0;
    rp_log_set_callback(keep_line, &line);
    rp_log_set_mask(RP_LOG_WARN);
    const struct text said = failure_of(&pair, work, RP_WC_LOC_PROT_ERR);
    rp_log_set_mask(0);
    rp_log_set_callback(NULL, NULL);
    expect_words(line.text, said.text);
}

static void arguments_are_checked(const void *unused)
{
    (void)unused;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    rp_wc wc = {.qp_num = end.info.local.qp_num};
    char cut[4] = "xyz";
    expect_equal(rp_qp_explain(end.qp, &wc, cut, sizeof cut), 0);
    expect_equal(cut[0], '\0');
    wc.status = RP_WC_GENERAL_ERR;
    wc.vendor_error = 0x81;
    expect_words(explanation(&end, &wc).text, "(vendor error 0x81)");
    expect(rp_qp_explain(end.qp, &wc, cut, sizeof cut) == rp_qp_explain(end.qp, &wc, NULL, 0));
    expect_equal(strlen(cut), sizeof cut - 1);
    expect_status(rp_qp_explain(NULL, &wc, cut, sizeof cut), RP_ERR_INVALID);
    expect_status(rp_qp_explain(end.qp, &wc, NULL, 1), RP_ERR_INVALID);
    wc.qp_num++;
    expect_status(rp_qp_explain(end.qp, &wc, cut, sizeof cut), RP_ERR_INVALID);
}

static void add_cases(void)
{
    suite_add("local_mistakes/allocated", local_mistakes, &reading);
    suite_add("local_mistakes/heap", local_mistakes, &reading_to_heap);
    suite_add("remote_mistakes/write", remote_mistakes, &writing);
    suite_add("remote_mistakes/read", remote_mistakes, &reading);
#define ADD(run) suite_add(#run, run, NULL)
    ADD(receive_mistakes);
    ADD(a_later_sge_is_named);
    ADD(a_denied_right);
    ADD(a_misaligned_atomic);
    ADD(windows);
    ADD(a_short_receive);
    ADD(datagrams);
    ADD(no_receive);
    ADD(a_peer_that_is_not_ready);
    ADD(a_peer_that_is_gone);
    ADD(a_flush_names_the_first_failure_until_a_reset);
    ADD(a_flush_names_a_disconnect);
    ADD(the_log_has_the_cause);
    ADD(arguments_are_checked);
    ADD(another_user_learns_only_the_status);
}

static const char *no_quirks(const char *case_name, const char *result)
{
    (void)case_name;
    (void)result;
    return NULL;
}

int main(int argc, char **argv)
{
    static const struct suite suite = {"explain", no_quirks, add_cases};
    return suite_main(&suite, argc, argv);
}
