#include "rogue.h"

#include <poll.h>
#include <stdio.h>
#include <unistd.h>

struct rogue rogue;

struct rp__proxy_call *rogue_prepare(enum rp__proxy_op op, uint32_t handle)
{
    return rp__proxy_prepare(&rogue.call, op, handle);
}

rp_status rogue_call(void)
{
    return rp__control_call(&rogue.control, &rogue.call, -1, &rogue.reply);
}

uint32_t rogue_create(void)
{
    expect_ok(rogue_call());
    return rogue.reply.handle;
}

void rogue_enter(void)
{
    expect_ok(rp__control_open(&rogue.control));
    snprintf(rogue_prepare(RP__PROXY_OPEN, 0)->device, RP_NAME_MAX, "shm");
    expect_ok(rogue_call());
    struct rp__link_socket *socket = rogue.control.socket;
    const struct rp__link_ticket ticket = {rogue.reply.token,
                                           rp__wire_take_fd(&rogue.control.wire)};
    const size_t size = rp__align_up(sizeof *rogue.shared, (uint64_t)sysconf(_SC_PAGESIZE));
    expect_ok(socket->link->memory->map(socket, &ticket, size, &rogue.mapping));
    if (ticket.fd >= 0)
        close(ticket.fd);
    rogue.shared = (struct rp__proxy_shared *)(void *)rogue.mapping.base;
    rogue.posts = rp__ring_writer(&rogue.shared->posts, socket->link->memory->flush);

    rogue_prepare(RP__PROXY_PD_CREATE, 0);
    rogue.pd = rogue_create();
    rogue_prepare(RP__PROXY_CQ_CREATE, 0)->number = 16;
    rogue.cq = rogue_create();
    rogue_prepare(RP__PROXY_QP_CREATE, rogue.pd)->qp.send_depth = 4;
    rogue.call.qp.send_cq = rogue.call.qp.recv_cq = rogue.cq;
    rogue.qp = rogue_create();
    for (rp_qp_state state = RP_QP_INIT; state <= RP_QP_RTS; state++) {
        const rp_endpoint self = rogue.reply.qp.info.local;
        rogue_prepare(RP__PROXY_QP_MODIFY, rogue.qp)->change.state = state;
        rogue.call.change.has_peer = state == RP_QP_RTR;
        rogue.call.change.peer = self;
        expect_ok(rogue_call());
    }
}

void rogue_leave(void)
{
    if (rogue.shared != NULL)
        rogue.control.socket->link->memory->unmap(&rogue.mapping);
    rogue.shared = NULL;
    rp__control_close(&rogue.control);
}

void rogue_ring_doorbell(void)
{
    rp__ring_fence(&rogue.posts);
    rp__wire_send(&rogue.control.wire, RP__PROXY_DOORBELL, NULL, 0, -1);
}

void expect_dropped(const char *words)
{
    while (rogue.control.ending.status == RP_OK) {
        struct pollfd socket = {rogue.control.socket->fd, POLLIN, 0};
        expect_equal(poll(&socket, 1, PATIENCE_MS), 1);
        struct rp__wire_message message;
        while (rp__control_receive(&rogue.control, &message))
            continue;
    }
    expect_status(rp__control_explain(&rogue.control, RP_OK), RP_ERR_PROTOCOL);
    expect_mention(words);
    rogue_leave();
}

struct pair start_with_bystander(const char *settings)
{
    daemon_start(settings);
    return client_requests(client_spawn(), RP_OP_SEND, MEMORY_HEAP, PAIR_SIZE, (rp_qp_attr){0});
}

void expect_unharmed(const struct pair *bystander, uint64_t dropped)
{
    await_counter("clients_dropped", dropped);
    await_counter("clients_now", 1);
    expect_works(bystander, 0, PAIR_SIZE);
}
