/* Serves one client, which is trusted with nothing that has not been checked. */
#include "perf_rig.h"
#include "perf_roles.h"

static rp_status answer(struct perf_session *session, struct perf_target target)
{
    const struct perf_message message = {.kind = PERF_OK, .target = target};

    return perf_session_send(session, &message);
}

static rp_status set_up(struct perf_rig *rig, struct perf_session *session,
                        const struct perf_message *message)
{
    perf_rig_close(rig);
    PERF_TRY(perf_rig_open(rig, session, &message->plan));
    PERF_TRY(answer(session, perf_rig_target(rig)));
    return perf_rig_connect(rig, message->target);
}

static rp_status out_of_turn(void)
{
    return rp_fail(RP_ERR_PROTOCOL, "the client's request is out of turn");
}

static rp_status serve_pass(struct perf_rig *rig, struct perf_session *session, uint64_t count)
{
    struct perf_message message;

    if (rig->session == NULL || count > perf_pass_limit(rig))
        return out_of_turn();
    perf_pass_begin(rig, count);
    PERF_TRY(answer(session, (struct perf_target){0}));
    PERF_TRY(perf_pass_run(rig, count));
    PERF_TRY(perf_session_receive(session, &message));
    if (message.kind != PERF_END)
        return out_of_turn();
    PERF_TRY(perf_pass_end(rig));
    return answer(session, (struct perf_target){0});
}

static rp_status serve(struct perf_rig *rig, struct perf_session *session)
{
    for (;;) {
        struct perf_message message;

        PERF_TRY(perf_session_receive(session, &message));
        if (message.kind == PERF_BYE)
            return answer(session, (struct perf_target){0});
        if (message.kind == PERF_PLAN)
            PERF_TRY(set_up(rig, session, &message));
        else if (message.kind == PERF_BEGIN)
            PERF_TRY(serve_pass(rig, session, message.count));
        else
            return out_of_turn();
    }
}

rp_status perf_listener_run(struct perf_session *session)
{
    struct perf_rig rig = {0};
    const rp_status status = serve(&rig, session);

    perf_session_finish(session, status);
    perf_rig_close(&rig);
    return status;
}
