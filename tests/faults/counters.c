/* Counters and dumps, after traffic and after faults. */
#include <stdio.h>
#include <string.h>

#include "faults.h"

#define COUNTERS_MAX 128

/* The QP's counter, or the device's if `qp` is null. */
static uint64_t counter(const rp_qp *qp, const char *name)
{
    rp_counter counters[COUNTERS_MAX];
    const int count =
        expect_ok(qp != NULL ? rp_qp_counters(qp, counters, COUNTERS_MAX)
                             : rp_device_counters(side_here()->device, counters, COUNTERS_MAX));
    expect(count <= COUNTERS_MAX);
    for (int i = 0; i < count; i++) {
        if (strcmp(counters[i].name, name) == 0)
            return counters[i].value;
    }
    fail_at(HERE, "there is no counter %s", name);
}

static void traffic_is_counted_by_kind(const void *unused)
{
    (void)unused;
    const uint64_t written_before = counter(NULL, "write.bytes");
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    const struct link other = link_create(NULL, (rp_qp_attr){0});
    const rp_qp *qp = link.local.qp;
    expect_link_works(&link);
    expect_link_works(&link);
    expect_link_works(&other);
    link_post(&link, &link.local, 1, RP_OP_READ);
    expect_sent(&link.local, 1, RP_WC_SUCCESS);
    post_receive(&link.local, 2, buffer_sge(&link.local_buffer, 0, 128));
    post_receive(&link.local, 3, buffer_sge(&link.local_buffer, 0, 128));
    link_post(&link, &link.remote, 4, RP_OP_SEND);
    expect_received(&link.local, 2, RP_WC_SUCCESS);
    expect_sent(&link.remote, 4, RP_WC_SUCCESS);

    expect_equal(counter(qp, "write.requests"), 2);
    expect_equal(counter(qp, "write.bytes"), 128);
    expect_equal(counter(qp, "read.bytes"), 64);
    expect_equal(counter(qp, "send.requests"), 0);
    expect_equal(counter(qp, "recv.requests"), 2);
    expect_equal(counter(qp, "recv.messages"), 1);
    expect_equal(counter(qp, "recv.bytes"), 64);
    expect_equal(counter(NULL, "objects.qp"), 2);
    expect_equal(counter(NULL, "objects.cq"), 4);
    expect_equal(counter(NULL, "write.bytes") - written_before, 192);
    expect_ok(side_release(side_here(), link.local.qp));
    expect_equal(counter(NULL, "objects.qp"), 1);
    expect_equal(counter(NULL, "write.bytes") - written_before, 192);
}

/* The peer reaches allocated memory by itself, and needs this side for a write with immediate. */
static void served_requests_are_counted(const void *unused)
{
    (void)unused;
    start_over();
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    static const rp_opcode opcodes[] = {RP_OP_WRITE, RP_OP_READ, RP_OP_WRITE, RP_OP_WRITE_IMM};
    post_receive(&link.local, 9, buffer_sge(&link.local_buffer, 0, 0));
    for (size_t i = 0; i < COUNT_OF(opcodes); i++) {
        link_post(&link, &link.remote, i, opcodes[i]);
        expect_sent(&link.remote, i, RP_WC_SUCCESS);
    }
    expect_received(&link.local, 9, RP_WC_SUCCESS);
    expect_equal(counter(NULL, "served_write.requests"), 3);
    expect_equal(counter(link.local.qp, "served_write.bytes"), 192);
    expect_equal(counter(NULL, "served_read.requests"), 1);

    struct work add = work_create(5, RP_OP_FETCH_ADD, buffer_sge(&link.remote_buffer, 0, 8));
    work_aim(&add, &link.local_buffer, 0);
    post_send(&link.remote, add);
    expect_sent(&link.remote, 5, RP_WC_SUCCESS);
    expect_ok(side_release(side_here(), link.local.qp));
    expect_equal(counter(NULL, "served_atomic.bytes"), 8);
    expect_equal(counter(NULL, "served_read.bytes"), 64);
    expect_equal(counter(NULL, "served_write.requests"), 3);
}

static void errors_and_stalls_are_counted(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){.recv_depth = 2});
    const rp_sge sge = buffer_sge(&link.local_buffer, 0, 64);
    uint32_t receives = 0;
    while (end_post_receive(&link.local, 0, &sge, 1) == RP_OK)
        receives++;
    inject((rp_fault){.kind = RP_FAULT_FAIL_WORK, .work_status = RP_WC_LOC_PROT_ERR});
    link_post(&link, &link.local, 1, RP_OP_WRITE);
    expect_sent(&link.local, 1, RP_WC_LOC_PROT_ERR);
    for (uint32_t i = 0; i < receives; i++)
        expect_received(&link.local, 0, RP_WC_FLUSH_ERR);
    expect_equal(counter(link.local.qp, "stalls.queue_full"), 1);
    expect_equal(counter(link.local.qp, "errors.loc_prot_err"), 1);
    expect_equal(counter(link.local.qp, "errors.flush_err"), receives);
}

static void connection_messages_are_counted(const void *unused)
{
    (void)unused;
    start_over();
    const struct end local = end_create(side_here(), NULL, (rp_qp_attr){0});
    const struct end remote = end_create(side_peer(), NULL, (rp_qp_attr){0});
    ends_connect_managed(&local, &remote);
    expect_ok(end_disconnect(&remote));
    next_event(RP_EVENT_DISCONNECTED);
    expect_equal(counter(NULL, "cm_sent.request"), 1);
    expect_equal(counter(NULL, "cm_received.accept"), 1);
    expect_equal(counter(NULL, "cm_received.disconnect"), 1);
    expect_equal(counter(NULL, "cm_sent.disconnect"), 0);
    expect_equal(counter(NULL, "events.raised"), 2);
    start_over();
}

static void listings_respect_their_room(const void *unused)
{
    (void)unused;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    rp_counter counters[COUNTERS_MAX] = {[2].value = 7};
    const int count = expect_ok(rp_device_counters(side_here()->device, NULL, 0));
    expect_equal(rp_device_counters(side_here()->device, counters, 2), count);
    expect_equal(counters[2].value, 7);
    expect_equal(rp_device_counters(side_here()->device, counters, COUNTERS_MAX), count);
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < i; j++)
            expect(strcmp(counters[i].name, counters[j].name) != 0);
    }
    expect_status(rp_device_counters(NULL, counters, 1), RP_ERR_INVALID);
    expect_status(rp_qp_counters(end.qp, NULL, 1), RP_ERR_INVALID);
    expect_status(rp_qp_counters(end.qp, counters, -1), RP_ERR_INVALID);
    expect_status(rp_qp_dump(end.qp, NULL, 1), RP_ERR_INVALID);
}

static void expect_in_dump(rp_qp *qp, const char *words)
{
    char text[4096];
    char cut[8];
    const int length = expect_ok(rp_qp_dump(qp, text, sizeof(text)));
    if (strstr(text, words) == NULL)
        fail_at(HERE, "\"%s\" is missing from:\n%s", words, text);
    expect_equal(length, strlen(text));
    expect(rp_qp_dump(qp, cut, sizeof(cut)) > (int)sizeof(cut));
    expect_equal(strlen(cut), sizeof(cut) - 1);
}

static void dump_shows_state_peer_and_queued_work(const void *unused)
{
    (void)unused;
    const struct end idle = end_create(side_here(), NULL, (rp_qp_attr){0});
    const struct link link =
        link_create(NULL, (rp_qp_attr){.tuning.rnr_retries = RP_RETRY_FOREVER});
    char peer[64];
    post_receive(&link.local, 1, buffer_sge(&link.local_buffer, 0, 64));
    link_post(&link, &link.local, 2, RP_OP_SEND);
    link_post(&link, &link.local, 3, RP_OP_SEND);
    snprintf(peer, sizeof(peer), "peer: QP %u,", link.remote.info.local.qp_num);
    expect_in_dump(idle.qp, "peer: none");
    expect_in_dump(link.local.qp, "RP_QP_RC, RP_QP_RTS");
    expect_in_dump(link.local.qp, peer);
    expect_in_dump(link.local.qp, "send queue: 2 of 128");
    expect_in_dump(link.local.qp, "receive queue: 1 of 128");
    expect_in_dump(link.local.qp, "send.bytes: 128");

    inject((rp_fault){.kind = RP_FAULT_EVENT, .event = RP_EVENT_DEVICE_FATAL});
    expect_in_dump(link.local.qp, "(lost)");
    expect_in_dump(link.local.qp, "RP_QP_ERROR");
    expect_equal(counter(NULL, "objects.qp"), 2);
    start_over();
}

void add_counter_cases(void)
{
    ADD_CASE("counter", traffic_is_counted_by_kind);
    ADD_CASE("counter", served_requests_are_counted);
    ADD_CASE("counter", errors_and_stalls_are_counted);
    ADD_CASE("counter", connection_messages_are_counted);
    ADD_CASE("counter", listings_respect_their_room);
    ADD_CASE("counter", dump_shows_state_peer_and_queued_work);
}
