/* A client to be killed: it makes one of everything, works, releases it all and starts again. */
#include <stdlib.h>
#include <unistd.h>

#include "proxy.h"

#define SIZE (300 * KIB)

struct belongings {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_srq *srq;
    rp_mr *shared;
    rp_mr *staged;
    rp_qp *client;
    rp_qp *server;
    rp_qp *datagrams;
    rp_ah *ah;
    rp_listener *listener;
};

static const rp_gid group = {{0xff, 0x0e, [15] = 0x77}};

static void gather(struct belongings *own, uint8_t *memory)
{
    expect_ok(rp_device_open("proxy:shm", NULL, &own->device));
    expect_ok(rp_pd_create(own->device, &own->pd));
    expect_ok(rp_cq_create(own->device, NULL, &own->cq));
    expect_ok(rp_srq_create(own->pd, NULL, &own->srq));
    expect_ok(rp_mr_alloc(own->pd, SIZE, ACCESS_ALL, &own->shared));
    expect_ok(rp_mr_register(own->pd, memory, SIZE, RP_ACCESS_LOCAL_WRITE, &own->staged));
    rp_qp_attr attr = {.size = sizeof attr, .send_cq = own->cq, .type = RP_QP_UD};
    expect_ok(rp_qp_create(own->pd, &attr, &own->datagrams));
    expect_ok(rp_multicast_attach(own->datagrams, &group, 0));
    const rp_ah_attr destination = {.size = sizeof destination, .gid = group};
    expect_ok(rp_ah_create(own->pd, &destination, &own->ah));
    attr.type = RP_QP_RC;
    attr.tuning.ack_timeout_us = 10000000;
    attr.tuning.rnr_retries = RP_RETRY_FOREVER;
    expect_ok(rp_qp_create(own->pd, &attr, &own->client));
    attr.srq = own->srq;
    expect_ok(rp_qp_create(own->pd, &attr, &own->server));

    const rp_conn_attr started = {.size = sizeof started, .flags = RP_CONN_NONBLOCK};
    rp_request *request = NULL;
    expect_ok(rp_listen(own->device, "127.0.0.1:0", NULL, &own->listener));
    expect_ok(rp_connect(own->client, rp_listener_address(own->listener), &started));
    expect_ok(rp_listener_wait(own->listener, &request, PATIENCE_MS));
    expect_ok(rp_accept(request, own->server, NULL));
    rp_event event;
    expect_ok(rp_event_wait(rp_device_events(own->device), &event, PATIENCE_MS));
    expect_equal(event.type, RP_EVENT_CONNECTED);
}

static void work(const struct belongings *own, uint64_t *state)
{
    const rp_opcode opcode = (rp_opcode)random_below(state, RP_OP_READ + 1);
    const rp_sge local = rp_mr_sge(own->staged, 0, random_below(state, SIZE));
    const rp_sge remote = rp_mr_sge(own->shared, 0, SIZE);
    const rp_send_wr send = {.sges = &local,
                             .sge_count = 1,
                             .opcode = opcode,
                             .flags = RP_SEND_SIGNALED,
                             .remote_addr = remote.addr,
                             .rkey = rp_mr_rkey(own->shared)};
    int due = 1;
    if (opcode_takes_receive(opcode)) {
        expect_ok(
            rp_post_srq_recv(own->srq, &(rp_recv_wr){.sges = &remote, .sge_count = 1}, 1, NULL));
        due++;
    }
    expect_ok(rp_post_send(own->client, &send, 1, NULL));
    rp_wc wcs[2];
    expect_equal(rp_cq_wait_many(own->cq, wcs, due, due, PATIENCE_MS), due);
    expect(wcs[0].status == RP_WC_SUCCESS && wcs[due - 1].status == RP_WC_SUCCESS);
}

static void release(const struct belongings *own)
{
    expect_ok(rp_listener_destroy(own->listener));
    expect_ok(rp_multicast_detach(own->datagrams, &group, 0));
    expect_ok(rp_qp_destroy(own->datagrams));
    expect_ok(rp_qp_destroy(own->client));
    expect_ok(rp_qp_destroy(own->server));
    expect_ok(rp_ah_destroy(own->ah));
    expect_ok(rp_srq_destroy(own->srq));
    expect_ok(rp_cq_destroy(own->cq));
    expect_ok(rp_mr_destroy(own->shared));
    expect_ok(rp_mr_destroy(own->staged));
    expect_ok(rp_pd_destroy(own->pd));
    expect_ok(rp_device_close(own->device));
}

/* A byte on stdout marks each stage, so that kills land in all of them whatever the speed. */
static void mark_stage(void)
{
    expect(write(STDOUT_FILENO, "", 1) == 1);
}

void visit(uint64_t seed)
{
    static uint8_t memory[SIZE];
    for (;;) {
        struct belongings own;
        mark_stage();
        gather(&own, memory);
        mark_stage();
        for (int i = 0; i < 10; i++)
            work(&own, &seed);
        mark_stage();
        release(&own);
    }
}
