/* Each allocation and system call of set-up fails in turn: a clear status, no hang and no leak. */
#include <poll.h>
#include <stdio.h>

#include "saboteur.h"
#include "session.h"

/* Two devices of one process, so that one count runs through both ends of a connection. */
struct scene {
    struct session client;
    struct session server;
    rp_listener *listener;
    rp_cq_group *group;
    rp_srq *srq;
    rp_qp *datagram_qp;
    rp_ah *ah;
    bool attached;
};

typedef rp_status script(struct scene *scene);

struct trial {
    size_t script;
    uint32_t nth;
    bool lasting;
    char function[32]; /* out: empty if the script made fewer calls */
};

static const rp_gid multicast_group = {{0xff, 0x11, 0xab}};

static rp_status open_only(struct scene *scene)
{
    rp_device_entry entry;
    TRY(rp_device_list(&entry, 1));
    return session_open(&scene->client);
}

static rp_status exchange(struct scene *scene)
{
    scene->server.random = 1;
    scene->server.partner = scene->client.qp;
    scene->client.partner = scene->server.qp;
    for (int round = 0; round < 6; round++) {
        TRY(session_post(&scene->client));
        TRY(session_post(&scene->server));
        TRY(session_finish(&scene->client));
        TRY(session_finish(&scene->server));
    }
    return RP_OK;
}

static rp_status managed(struct scene *scene)
{
    rp_request *request;
    TRY(session_open(&scene->client));
    TRY(session_open(&scene->server));
    TRY(rp_listen(scene->server.device, "127.0.0.1:0", NULL, &scene->listener));
    TRY(session_connect(&scene->client, rp_listener_address(scene->listener)));
    struct pollfd news[] = {{.fd = rp_listener_fd(scene->listener), .events = POLLIN},
                            {.fd = rp_event_queue_fd(scene->client.events), .events = POLLIN}};
    expect(poll(news, COUNT_OF(news), 2 * PATIENCE_MS) > 0);
    if (rp_listener_wait(scene->listener, &request, 0) == RP_OK) {
        TRY(session_accept(&scene->server, request));
        TRY(session_await(&scene->server));
    }
    TRY(session_await(&scene->client));
    return exchange(scene);
}

static rp_status aim(struct session *session, const struct session *peer)
{
    rp_qp_info info = {.size = sizeof info};
    TRY(rp_qp_query(peer->qp, &info));
    session->peer = session_keys(peer);
    return ATTEMPT(rp_connect_endpoint(session->qp, &info.local));
}

static rp_status from_endpoints(struct scene *scene)
{
    TRY(session_open(&scene->client));
    TRY(session_open(&scene->server));
    TRY(aim(&scene->client, &scene->server));
    TRY(aim(&scene->server, &scene->client));
    return exchange(scene);
}

static rp_status optional_objects(struct scene *scene)
{
    struct session *session = &scene->client;
    TRY(session_open(session));
    TRY(rp_cq_fd(session->cq));
    TRY(rp_cq_resize(session->cq, 5000));
    TRY(rp_cq_group_create(&scene->group));
    TRY(rp_cq_group_add(scene->group, session->cq));
    TRY(rp_event_queue_watch(session->events, session->device));
    TRY(rp_srq_create(session->pd, NULL, &scene->srq));
    const rp_qp_attr attr = {
        .size = sizeof attr, .send_cq = session->cq, .srq = scene->srq, .type = RP_QP_UD};
    TRY(rp_qp_create(session->pd, &attr, &scene->datagram_qp));
    TRY(rp_multicast_attach(scene->datagram_qp, &multicast_group, 0));
    scene->attached = true;

    rp_qp_info info = {.size = sizeof info};
    TRY(rp_qp_query(scene->datagram_qp, &info));
    TRY(rp_ah_create(session->pd, &(rp_ah_attr){.size = sizeof(rp_ah_attr), .gid = info.local.gid},
                     &scene->ah));
    const rp_send_wr wr = {
        .flags = RP_SEND_SIGNALED, .ah = scene->ah, .remote_qp = info.local.qp_num};
    TRY(rp_post_send(scene->datagram_qp, &wr, 1, NULL));
    const int count = ATTEMPT(rp_cq_wait(session->cq, &(rp_wc){0}, 1, PATIENCE_MS));
    expect(count != 0);
    return count < 0 ? count : RP_OK;
}

enum { OPEN_ONLY, MANAGED, FROM_ENDPOINTS, OPTIONAL_OBJECTS };
static script *const scripts[] = {open_only, managed, from_endpoints, optional_objects};

/* Releasing must succeed even while calls fail. */
static void clear(struct scene *scene)
{
    if (scene->attached)
        expect_ok(rp_multicast_detach(scene->datagram_qp, &multicast_group, 0));
    expect_ok(rp_qp_destroy(scene->datagram_qp));
    expect_ok(rp_ah_destroy(scene->ah));
    expect_ok(rp_srq_destroy(scene->srq));
    expect_ok(rp_listener_destroy(scene->listener));
    expect_ok(session_close(&scene->client));
    expect_ok(session_close(&scene->server));
    expect_ok(rp_cq_group_destroy(scene->group));
}

static int run_trial(void *args)
{
    struct trial *trial = args;
    struct scene scene = {0};
    saboteur_arm(trial->nth, trial->lasting);
    const rp_status status = scripts[trial->script](&scene);
    clear(&scene);
    const char *function = saboteur_disarm();
    snprintf(trial->function, sizeof trial->function, "%s", function != NULL ? function : "");
    return status;
}

static int count_blocks(void *args)
{
    (void)args;
    return (int)saboteur_live_blocks();
}

/* Returns false once the script has run through without reaching its nth call. */
static bool try_failing(struct side *victim, struct trial *trial)
{
    suite_step("failing call %u", trial->nth);
    const rp_status status = SIDE_CALL(victim, run_trial, trial);
    suite_step("failing call %u, %s", trial->nth, trial->function);
    /* These would blame the caller, or blame nobody. */
    if (trial->function[0] == '\0' || status == RP_ERR_INVALID || status == RP_ERR_TIMEOUT ||
        status == RP_ERR_AGAIN || status == RP_ERR_NO_DEVICE || status == RP_ERR_BAD_MEMORY)
        expect_ok(status);
    return trial->function[0] != '\0';
}

static void sweep(size_t chosen, bool lasting)
{
    struct side *victim = side_spawn();
    struct trial healthy = {.script = chosen};
    struct trial trial = {.script = chosen, .nth = 1, .lasting = lasting};
    capture_log(victim);
    expect_ok(SIDE_CALL(victim, run_trial, &healthy));
    const struct footprint before = footprint_of(victim);
    for (; try_failing(victim, &trial); trial.nth++) {
        expect_no_growth(victim, before);
        expect_equal(side_call(victim, count_blocks, NULL, 0), 0);
    }
    printf("failed %u calls in turn\n", trial.nth - 1);
    expect(trial.nth > 20);
}

/* What is set up once for the whole process must not stay broken. */
static void first_use(void)
{
    struct trial trial = {.script = OPEN_ONLY};
    for (bool reached = true; reached;) {
        struct side *victim = side_spawn();
        trial.nth++;
        reached = try_failing(victim, &trial);
        expect_ok(side_open(victim));
        side_exit(victim);
    }
    expect(trial.nth > 10);
}

static void managed_connection(void)
{
    sweep(MANAGED, false);
}

static void endpoint_connection(void)
{
    sweep(FROM_ENDPOINTS, false);
}

static void other_objects(void)
{
    sweep(OPTIONAL_OBJECTS, false);
}

static void memory_stays_short(void)
{
    sweep(MANAGED, true);
}

const struct abuse_case failure_cases[] = {
    CASE(first_use),     CASE(managed_connection), CASE(endpoint_connection),
    CASE(other_objects), CASE(memory_stays_short), {0},
};
