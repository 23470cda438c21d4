/* Serves one client, which is trusted with nothing that has not been checked. */
#include "perf_roles.h"
#include "perf_side.h"

static rp_status answer(struct perf_session *session, struct perf_target target)
{
    const struct perf_message message = {.kind = PERF_OK, .target = target};

    return perf_session_send(session, &message);
}

static rp_status set_up(struct perf_side *side, struct perf_session *session,
                        const struct perf_message *message)
{
    struct perf_target target;

    perf_side_close(side);
    PERF_TRY(perf_side_open(side, session, &message->plan, &target));
    PERF_TRY(answer(session, target));
    return perf_side_connect(side, message->target);
}

static rp_status out_of_turn(void)
{
    return rp_fail(RP_ERR_PROTOCOL, "the client's request is out of turn");
}

static rp_status serve_pass(struct perf_side *side, struct perf_session *session, uint64_t count)
{
    struct perf_message message;

    if (side->kind == PERF_CLOSED || count > perf_side_pass_limit(side))
        return out_of_turn();
    perf_side_begin(side, count);

    struct perf_message ended = {.kind = PERF_OK, .count = perf_cpu_ns()};

    PERF_TRY(answer(session, (struct perf_target){0}));
    PERF_TRY(perf_side_run(side, count));
    ended.count = perf_cpu_ns() - ended.count;
    PERF_TRY(perf_session_receive(session, &message));
    if (message.kind != PERF_END)
        return out_of_turn();
    PERF_TRY(perf_side_end(side));
    return perf_session_send(session, &ended);
}

static rp_status serve(struct perf_side *side, struct perf_session *session)
{
    for (;;) {
        struct perf_message message;

        PERF_TRY(perf_session_receive(session, &message));
        if (message.kind == PERF_BYE)
            return answer(session, (struct perf_target){0});
        if (message.kind == PERF_PLAN)
            PERF_TRY(set_up(side, session, &message));
        else if (message.kind == PERF_BEGIN)
            PERF_TRY(serve_pass(side, session, message.count));
        else
            return out_of_turn();
    }
}

rp_status perf_listener_run(struct perf_session *session)
{
    struct perf_side side = {0};
    const rp_status status = serve(&side, session);

    perf_session_finish(session, status);
    perf_side_close(&side);
    return status;
}
