/* Each verbs event, raised by injection: what it says, and what it does. */
#include <stdio.h>
#include <string.h>

#include "faults.h"

enum subject { OF_DEVICE, OF_PORT, OF_QP, OF_CQ, OF_SRQ };

static const struct expectation {
    rp_event_type type;
    rp_event_class event_class;
    enum subject subject;
    bool fatal;
} table[] = {
    {RP_EVENT_CQ_ERR, RP_CLASS_OVERFLOW, OF_CQ, true},
    {RP_EVENT_DEVICE_FATAL, RP_CLASS_DEVICE, OF_DEVICE, true},
    {RP_EVENT_PORT_ERR, RP_CLASS_DEVICE, OF_PORT, false},
    {RP_EVENT_LID_CHANGE, RP_CLASS_DEVICE, OF_PORT, false},
    {RP_EVENT_PKEY_CHANGE, RP_CLASS_DEVICE, OF_PORT, false},
    {RP_EVENT_SM_CHANGE, RP_CLASS_DEVICE, OF_PORT, false},
    {RP_EVENT_GID_CHANGE, RP_CLASS_DEVICE, OF_PORT, false},
    {RP_EVENT_QP_FATAL, RP_CLASS_ENDPOINT, OF_QP, true},
    {RP_EVENT_QP_REQ_ERR, RP_CLASS_ENDPOINT, OF_QP, true},
    {RP_EVENT_QP_ACCESS_ERR, RP_CLASS_ENDPOINT, OF_QP, true},
    {RP_EVENT_SQ_DRAINED, RP_CLASS_ENDPOINT, OF_QP, false},
    {RP_EVENT_QP_LAST_WQE_REACHED, RP_CLASS_ENDPOINT, OF_QP, false},
    {RP_EVENT_SRQ_ERR, RP_CLASS_ENDPOINT, OF_SRQ, true},
    {RP_EVENT_SRQ_LIMIT_REACHED, RP_CLASS_ENDPOINT, OF_SRQ, false},
    {RP_EVENT_WQ_FATAL, RP_CLASS_ENDPOINT, OF_DEVICE, true},
    {RP_EVENT_COMM_EST, RP_CLASS_ESTABLISHED, OF_QP, false},
    {RP_EVENT_PATH_MIG, RP_CLASS_NOTICE, OF_QP, false},
    {RP_EVENT_PATH_MIG_ERR, RP_CLASS_NOTICE, OF_QP, false},
    {RP_EVENT_PORT_ACTIVE, RP_CLASS_NOTICE, OF_PORT, false},
    {RP_EVENT_CLIENT_REREGISTER, RP_CLASS_NOTICE, OF_PORT, false},
    {RP_EVENT_UNKNOWN, RP_CLASS_NOTICE, OF_DEVICE, false},
};

static rp_srq *srq_create(rp_pd *pd, void *context)
{
    rp_srq *srq = NULL;
    expect_ok(
        rp_srq_create(pd, &(rp_srq_attr){.size = sizeof(rp_srq_attr), .context = context}, &srq));
    keep(KEPT_SRQ, srq);
    return srq;
}

/* The CQ and the SRQ are unused, so whatever the event is raised on, the bystander works on. */
static void says_what_it_is(const void *argument)
{
    const struct expectation *wanted = argument;
    char contexts[OF_SRQ + 1];
    const struct link chosen = link_create(NULL, (rp_qp_attr){.context = &contexts[OF_QP]});
    const struct link bystander = link_create(NULL, (rp_qp_attr){0});
    rp_srq *srq = srq_create(chosen.local.pd, &contexts[OF_SRQ]);
    rp_cq *cq = NULL;
    const rp_cq_attr cq_attr = {.size = sizeof(cq_attr), .context = &contexts[OF_CQ]};
    expect_ok(rp_cq_create(side_here()->device, &cq_attr, &cq));
    keep(KEPT_CQ, cq);
    post_receive(&chosen.local, 1, buffer_sge(&chosen.local_buffer, 0, 64));

    const rp_fault fault = {
        .kind = RP_FAULT_EVENT,
        .event = wanted->type,
        .code = wanted->type == RP_EVENT_UNKNOWN ? 4711 : 0,
        .qp = wanted->subject == OF_QP ? chosen.local.qp : NULL,
        .cq = wanted->subject == OF_CQ ? cq : NULL,
        .srq = wanted->subject == OF_SRQ ? srq : NULL,
    };
    inject(fault);
    const rp_event event = next_event(wanted->type);
    expect_equal(event.event_class, wanted->event_class);
    expect_equal(event.fatal, wanted->fatal);
    expect_equal(event.port, wanted->subject == OF_PORT);
    expect_equal(event.code, fault.code);
    expect(event.device == side_here()->device);
    expect(event.qp == fault.qp && event.cq == fault.cq && event.srq == fault.srq);
    expect(event.context == (wanted->subject >= OF_QP ? &contexts[wanted->subject] : NULL));
    expect(strstr(event.text, device_name()) != NULL);

    if (wanted->type == RP_EVENT_DEVICE_FATAL) {
        expect_received(&chosen.local, 1, RP_WC_FLUSH_ERR);
        start_over();
    } else if (wanted->type == RP_EVENT_PORT_ERR) {
        expect_equal(port_state(side_here()->device), RP_PORT_DOWN);
    } else if (wanted->subject == OF_QP && wanted->fatal) {
        expect_received(&chosen.local, 1, RP_WC_FLUSH_ERR);
        expect_state(&chosen.local, RP_QP_ERROR);
        expect_link_works(&bystander);
    } else {
        expect_link_works(&chosen);
    }
}

static void broken_cq_fails_its_qp(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    rp_wc wc;
    inject((rp_fault){.kind = RP_FAULT_EVENT, .event = RP_EVENT_CQ_ERR, .cq = link.local.send_cq});
    next_event(RP_EVENT_CQ_ERR);
    expect(next_event(RP_EVENT_QP_FATAL).qp == link.local.qp);
    expect_status(rp_cq_poll(link.local.send_cq, &wc, 1), RP_ERR_OVERRUN);
    expect_state(&link.local, RP_QP_ERROR);
}

static void broken_srq_fails_its_qp(const void *unused)
{
    (void)unused;
    rp_pd *pd = pd_create(side_here());
    const struct link link = link_create(pd, (rp_qp_attr){.srq = srq_create(pd, NULL)});
    inject((rp_fault){.kind = RP_FAULT_EVENT, .event = RP_EVENT_SRQ_ERR});
    next_event(RP_EVENT_SRQ_ERR);
    expect_state(&link.local, RP_QP_ERROR);
    next_event(RP_EVENT_QP_FATAL);
    next_event(RP_EVENT_QP_LAST_WQE_REACHED);
}

static void last_request_of_a_qp_on_an_srq_comes_once(const void *unused)
{
    (void)unused;
    rp_pd *pd = pd_create(side_here());
    const struct link link = link_create(pd, (rp_qp_attr){.srq = srq_create(pd, NULL)});
    inject((rp_fault){.kind = RP_FAULT_EVENT, .event = RP_EVENT_QP_LAST_WQE_REACHED});
    next_event(RP_EVENT_QP_LAST_WQE_REACHED);
    expect_state(&link.local, RP_QP_ERROR);
}

static void srq_limit_disarms(const void *unused)
{
    (void)unused;
    rp_srq *srq = srq_create(pd_create(side_here()), NULL);
    rp_srq_info info = {.size = sizeof(info)};
    expect_ok(rp_srq_arm(srq, 5));
    inject((rp_fault){.kind = RP_FAULT_EVENT, .event = RP_EVENT_SRQ_LIMIT_REACHED});
    next_event(RP_EVENT_SRQ_LIMIT_REACHED);
    expect_ok(rp_srq_query(srq, &info));
    expect_equal(info.limit, 0);
}

static void unchosen_event_reaches_every_qp(const void *unused)
{
    (void)unused;
    const struct end first = end_create(side_here(), NULL, (rp_qp_attr){0});
    const struct end second = end_create(side_here(), NULL, (rp_qp_attr){0});
    inject((rp_fault){.kind = RP_FAULT_EVENT, .event = RP_EVENT_QP_FATAL});
    expect(next_event(RP_EVENT_QP_FATAL).qp == first.qp);
    expect(next_event(RP_EVENT_QP_FATAL).qp == second.qp);
}

static void the_object_may_be_destroyed_first(const void *unused)
{
    (void)unused;
    const struct end doomed = end_create(side_here(), NULL, (rp_qp_attr){0});
    inject((rp_fault){
        .kind = RP_FAULT_EVENT, .event = RP_EVENT_QP_FATAL, .qp = doomed.qp, .after_us = 20000});
    expect_ok(side_release(side_here(), doomed.qp));
    const struct end successor = end_create(side_here(), NULL, (rp_qp_attr){0});
    inject((rp_fault){.kind = RP_FAULT_EVENT, .event = RP_EVENT_SM_CHANGE, .after_us = 20000});
    next_event(RP_EVENT_SM_CHANGE);
    expect_state(&successor, RP_QP_INIT);
}

void add_event_cases(void)
{
    for (size_t i = 0; i < COUNT_OF(table); i++) {
        char name[64];
        snprintf(name, sizeof(name), "event.%s", rp_event_type_name(table[i].type));
        add_case(name, says_what_it_is, &table[i]);
    }
    ADD_CASE("event", broken_cq_fails_its_qp);
    ADD_CASE("event", broken_srq_fails_its_qp);
    ADD_CASE("event", last_request_of_a_qp_on_an_srq_comes_once);
    ADD_CASE("event", srq_limit_disarms);
    ADD_CASE("event", unchosen_event_reaches_every_qp);
    ADD_CASE("event", the_object_may_be_destroyed_first);
}
