/* The suite's entry, and what its cases share. */
#include <stdio.h>
#include <string.h>

#include "adapters.h"

bool through_daemon(void)
{
    return strcmp(side_here()->info.backend, "proxy") == 0;
}

struct side *responder_side(void)
{
    return through_daemon() ? side_peer() : side_here();
}

struct pair pair_unconnected(enum memory_kind kind, rp_qp_attr attr)
{
    skip_without(RP_CAP_RC);
    struct pair pair = {.requester = end_create(side_here(), NULL, attr),
                        .responder = end_create(responder_side(), NULL, attr)};
    /* A client of the daemon cannot open memory of its own to peers. */
    const bool reachable = kind != MEMORY_HEAP || side_has(RP_CAP_REMOTE_REGISTERED);
    const uint32_t rights = RP_ACCESS_LOCAL_WRITE | (reachable ? read_target_right(RP_OP_READ) : 0);
    pair.local = buffer_create(side_here(), pair.requester.pd, kind, LONG_MESSAGE, rights);
    pair.remote = buffer_create(responder_side(), pair.responder.pd,
                                reachable ? kind : MEMORY_ALLOCATED, LONG_MESSAGE, ACCESS_ALL);
    return pair;
}

void pair_connect(const struct pair *pair)
{
    char address[RP_ADDRESS_MAX];
    struct side *server = pair->responder.side;
    rp_listener *listener = side_listen(server, address);
    expect_ok(end_connect(&pair->requester, address, (rp_conn_attr){.flags = RP_CONN_NONBLOCK}));
    rp_request *request = side_take_request(server, listener, NULL);
    expect_ok(end_accept(&pair->responder, request, (rp_conn_attr){0}));
    await_event(&pair->requester, RP_EVENT_CONNECTED);
    expect_ok(side_release(server, listener));
}

struct pair pair_connected(enum memory_kind kind, rp_qp_attr attr)
{
    const struct pair pair = pair_unconnected(kind, attr);
    pair_connect(&pair);
    return pair;
}

void expect_transfer(struct pair *pair, rp_opcode opcode, size_t length)
{
    suite_step("%s of %zu bytes", rp_opcode_name(opcode), length);
    pair->opcode = opcode;
    buffer_refill(&pair->local);
    buffer_refill(&pair->remote);
    expect_works(pair, 0, length);
}

struct end datagram_end(struct buffer *buffer)
{
    skip_without(RP_CAP_UD);
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){.type = RP_QP_UD});
    *buffer = buffer_create(end.side, end.pd, MEMORY_ALLOCATED, PAIR_SIZE, RP_ACCESS_LOCAL_WRITE);
    return end;
}

void await_event(const struct end *end, rp_event_type type)
{
    rp_event event;
    do
        if (!side_event(end->side, &event, PATIENCE_MS))
            fail_at(HERE, "%s was not raised", rp_event_type_name(type));
    while (event.type != type || event.qp != end->qp);
}

static void run_case(const void *argument)
{
    ((const struct adapter_case *)argument)->run();
}

static void add_area(const char *area, const struct adapter_case *cases)
{
    for (char name[96]; cases->name != NULL; cases++) {
        snprintf(name, sizeof name, "%s.%s", area, cases->name);
        suite_add(name, run_case, cases);
    }
}

static void add_cases(void)
{
    add_area("capabilities", capability_cases);
    add_area("life_cycle", life_cycle_cases);
    add_area("several", several_cases);
}

int main(int argc, char **argv)
{
    return suite_main(&(struct suite){.name = "adapters", .add_cases = add_cases}, argc, argv);
}
