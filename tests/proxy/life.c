/* Clients and daemons that come, stall and go. */
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "proxy.h"

#define CROWD 200
#define VISITORS_AT_ONCE 4
#define HEAP_SLACK_KIB 1024

/* A sanitizer's shadow and quarantine swamp the daemon's own memory. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define MEMORY_IS_MEASURABLE false
#elif defined(__has_feature)
#define MEMORY_IS_MEASURABLE !(__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define MEMORY_IS_MEASURABLE true
#endif

static const rp_qp_attr plain;

static bool same_holdings(struct footprint a, struct footprint b)
{
    return a.descriptors == b.descriptors && a.threads == b.threads &&
           a.shared_mappings == b.shared_mappings;
}

static struct footprint expect_back_to(struct footprint before)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    while (!same_holdings(daemon_footprint(), before) && now_ms() < deadline)
        sleep_us(5000);
    const struct footprint after = daemon_footprint();
    expect_equal(after.descriptors, before.descriptors);
    expect_equal(after.threads, before.threads);
    expect_equal(after.shared_mappings, before.shared_mappings);
    return after;
}

static void a_clients_death_frees_all_and_tells_its_peer(void)
{
    daemon_start("");
    const struct footprint before = daemon_footprint();
    struct side *client = client_spawn();
    const struct end proxied = end_create(client, NULL, plain);
    const struct end peer = end_create(side_here(), NULL, plain);
    const struct buffer buffer =
        buffer_create(client, proxied.pd, MEMORY_HEAP, MIB, RP_ACCESS_LOCAL_WRITE);
    post_receive(&proxied, 1, buffer_sge(&buffer, 0, MIB));
    ends_connect_managed(&proxied, &peer);
    expect_equal(daemon_counter("connections"), 1);
    side_kill(client);
    expect_event(side_here(), RP_EVENT_DISCONNECTED);
    expect_back_to(before);
}

static void a_client_learns_of_its_peers_certain_death(void)
{
    daemon_start("");
    struct side *peer = side_spawn();
    expect_ok(side_open(peer));
    const struct end proxied = end_create(client_spawn(), NULL, plain);
    const struct end doomed = end_create(peer, NULL, plain);
    ends_connect_managed(&proxied, &doomed);
    side_kill(peer);
    expect_event(proxied.side, RP_EVENT_DISCONNECTED);
    expect_equal(end_connection(&proxied).flags, RP_CONN_PEER_DIED);
}

static int fork_a_sleeper(void *args)
{
    const pid_t child = fork();
    if (child == 0)
        for (;;)
            pause();
    *(pid_t *)args = child;
    return 0;
}

static void a_forked_child_does_not_keep_a_dead_client_alive(void)
{
    if (over_scif())
        skip_because("SCIF does not say which process is at the other end");
    daemon_start("");
    const struct footprint before = daemon_footprint();
    struct side *client = client_spawn();
    pid_t child = 0;
    expect_ok(SIDE_CALL(client, fork_a_sleeper, &child));
    expect(child > 0);
    side_kill(client);
    const int64_t deadline = now_ms() + PATIENCE_MS;
    while (!same_holdings(daemon_footprint(), before) && now_ms() < deadline)
        sleep_us(5000);
    const struct footprint after = daemon_footprint();
    kill(child, SIGKILL);
    expect(same_holdings(after, before));
}

struct visitor {
    pid_t pid;
    int stages;
};

static struct visitor start_visitor(uint64_t seed)
{
    char number[24];
    int stages[2];
    snprintf(number, sizeof number, "%" PRIu64, seed);
    expect(pipe2(stages, O_CLOEXEC) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, stages[1], STDOUT_FILENO);
    const char *words[] = {"/proc/self/exe", VISITOR_OPTION, daemon_address(), number, NULL};
    struct visitor visitor = {.stages = stages[0]};
    expect_equal(posix_spawn(&visitor.pid, words[0], &actions, NULL, (char *const *)words, environ),
                 0);
    posix_spawn_file_actions_destroy(&actions);
    close(stages[1]);
    return visitor;
}

static void kill_visitors(uint32_t count, uint64_t *state)
{
    for (uint32_t killed = 0; killed < count; killed += VISITORS_AT_ONCE) {
        suite_step("after %u kills", killed);
        struct visitor visitors[VISITORS_AT_ONCE];
        for (size_t i = 0; i < COUNT_OF(visitors); i++)
            visitors[i] = start_visitor(random_next(state));
        for (size_t i = 0; i < COUNT_OF(visitors); i++) {
            char marks[64];
            /* Its next mark is the start of a stage, wherever it has got to by now. */
            while (is_readable(visitors[i].stages, 0) &&
                   read(visitors[i].stages, marks, sizeof marks) > 0)
                continue;
            for (uint32_t stage = random_below(state, 4); stage > 0; stage--)
                expect(read(visitors[i].stages, marks, 1) == 1);
            sleep_us(random_below(state, 3000U >> random_below(state, 5)));
            int status = 0;
            kill(visitors[i].pid, SIGKILL);
            waitpid(visitors[i].pid, &status, 0);
            close(visitors[i].stages);
            expect(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        }
    }
}

/* `--rounds 1000` for the long run. */
static void clients_killed_at_random_leave_nothing(void)
{
    uint64_t state = suite_options.seed;
    daemon_start("");
    const struct footprint before = daemon_footprint();
    const struct pair bystander =
        client_requests(client_spawn(), RP_OP_SEND, MEMORY_HEAP, MIB, plain);
    kill_visitors(suite_rounds(40), &state);
    expect_works(&bystander, 0, MIB);
    side_exit(bystander.requester.side);
    expect_back_to(before);
    expect_equal(daemon_counter("clients_now"), 0); /* answered only once the heap is trimmed */
    const struct footprint after = expect_back_to(before);
    printf("the daemon had %" PRIu64 " descriptors and %" PRIu64 " KiB, and has %" PRIu64
           " and %" PRIu64 " KiB\n",
           before.descriptors, before.resident_kib, after.descriptors, after.resident_kib);
    expect(!MEMORY_IS_MEASURABLE || after.resident_kib <= before.resident_kib + HEAP_SLACK_KIB);
    expect_equal(daemon_counter("clients_dropped"), 0);
}

struct member {
    rp_pd *pd;
    rp_qp *qp;
    rp_cq *cq;
    rp_mr *mr;
};

static struct member join_crowd(void)
{
    struct member member;
    rp_device *device = NULL;
    rp_pd *pd = NULL;
    expect_ok(rp_device_open("proxy:shm", NULL, &device));
    keep(KEPT_DEVICE, device);
    expect_ok(rp_pd_create(device, &pd));
    keep(KEPT_PD, pd);
    member.pd = pd;
    expect_ok(rp_cq_create(device, NULL, &member.cq));
    keep(KEPT_CQ, member.cq);
    expect_ok(rp_mr_alloc(pd, 2 * sizeof(uint64_t), RP_ACCESS_LOCAL_WRITE, &member.mr));
    keep(KEPT_MR, member.mr);
    const rp_qp_attr attr = {
        .size = sizeof attr, .send_cq = member.cq, .tuning.ack_timeout_us = 10000000};
    expect_ok(rp_qp_create(pd, &attr, &member.qp));
    keep(KEPT_QP, member.qp);
    return member;
}

static void aim(const struct member *member, const struct member *peer)
{
    rp_qp_info info = {.size = sizeof info};
    expect_ok(rp_qp_query(peer->qp, &info));
    expect_ok(rp_connect_endpoint(member->qp, &info.local));
}

static void swap_numbers(const struct member *members, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        const rp_sge in = rp_mr_sge(members[i].mr, sizeof(uint64_t), sizeof(uint64_t));
        *(uint64_t *)rp_mr_data(members[i].mr) = i;
        expect_ok(rp_post_recv(members[i].qp, &(rp_recv_wr){.sges = &in, .sge_count = 1}, 1, NULL));
        aim(&members[i], &members[i ^ 1]);
    }
    for (uint32_t i = 0; i < count; i++) {
        const rp_sge out = rp_mr_sge(members[i].mr, 0, sizeof(uint64_t));
        const rp_send_wr wr = {.sges = &out, .sge_count = 1, .flags = RP_SEND_SIGNALED};
        expect_ok(rp_post_send(members[i].qp, &wr, 1, NULL));
    }
    for (uint32_t i = 0; i < count; i++) {
        rp_wc wcs[2];
        expect_equal(rp_cq_wait_many(members[i].cq, wcs, 2, 2, PATIENCE_MS), 2);
        expect(wcs[0].status == RP_WC_SUCCESS && wcs[1].status == RP_WC_SUCCESS);
        expect_equal(((uint64_t *)rp_mr_data(members[i].mr))[1], i ^ 1);
    }
}

/* Each open device is a client, with its own socket, rings and threads. */
static void two_hundred_clients_at_once(void)
{
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    if (files.rlim_max < 8192)
        skip_because("the hard limit of %ju descriptors is too low", (uintmax_t)files.rlim_max);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);

    daemon_start("workers 2\n");
    const struct footprint before = daemon_footprint();
    struct member members[CROWD];
    for (uint32_t i = 0; i < CROWD; i++) {
        suite_step("client %u", i);
        members[i] = join_crowd();
    }
    swap_numbers(members, CROWD);
    expect_equal(daemon_counter("clients_now"), CROWD);
    expect_equal(daemon_counter("worker"), CROWD / 2);
    const struct footprint crowded = daemon_footprint();
    const uint64_t each_kib = (crowded.resident_kib - before.resident_kib) / CROWD;
    printf("each client takes %" PRIu64 " KiB and %" PRIu64 " descriptors\n", each_kib,
           (crowded.descriptors - before.descriptors) / CROWD);
    expect(!MEMORY_IS_MEASURABLE || each_kib < KIB);
    sides_clear();
    expect_back_to(before);
}

static void an_idle_daemon_sleeps(void)
{
    daemon_start("");
    const struct pair pair = client_requests(client_spawn(), RP_OP_SEND, MEMORY_HEAP, MIB, plain);
    expect_works(&pair, 0, MIB);
    clockid_t clock;
    expect_equal(clock_getcpuclockid(daemon_pid(), &clock), 0);
    const int64_t deadline = now_ms() + PATIENCE_MS;
    struct timespec used[2];
    do {
        expect(now_ms() < deadline);
        clock_gettime(clock, &used[0]);
        sleep_us(60000);
        clock_gettime(clock, &used[1]);
    } while (used[0].tv_sec != used[1].tv_sec || used[0].tv_nsec != used[1].tv_nsec);
    expect_works(&pair, 0, SMALL);
}

static void a_stopped_client_holds_up_no_other(void)
{
    daemon_start("staging_segment 4KiB\n");
    const struct pair stopped =
        client_requests(client_spawn(), RP_OP_READ, MEMORY_HEAP, 4 * MIB, plain);
    const struct pair other = client_requests(client_spawn(), RP_OP_SEND, MEMORY_HEAP, MIB, plain);
    post_send(&stopped.requester, pair_work(&stopped, 1, 0, 4 * MIB));
    side_stop(stopped.requester.side);
    expect_works(&other, 0, MIB);
    side_continue(stopped.requester.side);
    expect_done(&stopped, 1, 0, 4 * MIB);
}

static int wait_without_limit(void *args)
{
    rp_wc wc;
    return rp_cq_wait(*(rp_cq **)args, &wc, 1, RP_FOREVER);
}

static int make_pd(void *args)
{
    rp_pd *pd = NULL;
    const rp_status status = rp_pd_create(((struct side *)args)->device, &pd);
    rp_pd_destroy(pd);
    return status;
}

static void expect_loss_on(void (*end_daemon)(void), const char *words)
{
    daemon_start("staging_pool 64KiB\n");
    struct side *client = client_spawn();
    const struct pair pair = client_requests(client, RP_OP_SEND, MEMORY_HEAP, PAIR_SIZE, plain);
    for (uint64_t id = 0; id < 8; id++) {
        post_send(&pair.requester, pair_work(&pair, id, 0, PAIR_SIZE));
        post_receive(&pair.requester, id, buffer_sge(&pair.local, 0, PAIR_SIZE));
    }
    rp_cq *empty = cq_create(client, 1);
    side_start(client, wait_without_limit, &empty, sizeof(rp_cq *));
    end_daemon();
    expect_status(side_finish(client, &empty, sizeof(rp_cq *)), RP_ERR_DEVICE_LOST);
    const rp_event event = expect_event(client, RP_EVENT_DEVICE_FATAL);
    expect(event.fatal && strstr(event.text, words) != NULL);
    for (uint64_t id = 0; id < 8; id++) {
        expect_sent(&pair.requester, id, RP_WC_FLUSH_ERR);
        expect_received(&pair.requester, id, RP_WC_FLUSH_ERR);
    }
    const struct work work = pair_work(&pair, 9, 0, SMALL);
    expect_status(end_post_sends(&pair.requester, &work, 1, NULL), RP_ERR_DEVICE_LOST);
    expect_status(SIDE_CALL(client, make_pd, client), RP_ERR_DEVICE_LOST);
    expect_ok(end_drain(&pair.requester));
    expect_intact(&pair.local);
}

static void the_daemons_death_flushes_the_work(void)
{
    expect_loss_on(daemon_kill, "died");
}

static void a_daemon_that_stops_says_so(void)
{
    expect_loss_on(daemon_stop, "shutting down");
}

static void a_frozen_daemon_is_given_up(void)
{
    daemon_start("");
    struct side *client = client_spawn_impatient("1s");
    daemon_signal(SIGSTOP);
    expect_status(SIDE_CALL(client, make_pd, client), RP_ERR_DEVICE_LOST);
    expect_mention("no answer");
    expect_event(client, RP_EVENT_DEVICE_FATAL);
    daemon_signal(SIGCONT);
    await_counter("clients_now", 0);
}

static void time_while_suspended_is_not_held_against_the_daemon(void)
{
    daemon_start("");
    struct side *client = client_spawn_impatient("1s");
    daemon_signal(SIGSTOP);
    side_start(client, make_pd, client, sizeof *client);
    sleep_us(50000);
    side_stop(client);
    sleep_us(1100000);
    side_continue(client);
    sleep_us(20000);
    daemon_signal(SIGCONT);
    struct side ignored;
    expect_ok(side_finish(client, &ignored, sizeof ignored));
}

struct blocked_call {
    rp_device *device;
    rp_pd *pd;
    _Atomic int status;
};

static void *make_pd_in_thread(void *argument)
{
    struct blocked_call *call = argument;
    call->status = rp_pd_create(call->device, &call->pd);
    return NULL;
}

static rp_qp *another_qp(rp_pd *pd, rp_cq *cq, uint32_t flags)
{
    rp_qp *qp = NULL;
    expect_ok(rp_qp_create(pd, &(rp_qp_attr){sizeof(rp_qp_attr), flags, .send_cq = cq}, &qp));
    return qp;
}

/* A call that did wait for the daemon would give it up after stall_timeout, and lose the device. */
static void a_stopped_daemon_holds_up_only_calls_that_need_its_answer(void)
{
    daemon_start("");
    const struct member member = join_crowd();
    struct blocked_call blocked = {.device = rp_pd_device(member.pd), .status = 1};
    rp_qp *credited = another_qp(member.pd, member.cq, RP_QP_CREDITED_RECV);
    rp_qp *drained = another_qp(member.pd, member.cq, 0);
    rp_listener *listener = NULL;
    rp_cq *spare = NULL;
    rp_qp_info info = {.size = sizeof info};
    keep(KEPT_QP, credited);
    expect_ok(rp_qp_query(credited, &info));
    expect_ok(rp_connect_endpoint(credited, &info.local));
    expect_ok(rp_qp_drain(drained, PATIENCE_MS));
    expect_ok(rp_cq_create(blocked.device, NULL, &spare));
    expect_ok(rp_listen(blocked.device, "127.0.0.1:0", NULL, &listener));
    keep(KEPT_LISTENER, listener);

    daemon_signal(SIGSTOP);
    pthread_t thread;
    expect_equal(pthread_create(&thread, NULL, make_pd_in_thread, &blocked), 0);
    rp_wc wcs[2];
    rp_request *request = NULL;
    const rp_conn_attr hasty = {.size = sizeof hasty, .timeout_ms = 20};
    expect_equal(rp_cq_wait(member.cq, wcs, 1, 20), 0);
    expect_status(rp_listener_wait(listener, &request, 20), RP_ERR_TIMEOUT);
    expect_status(rp_connect(member.qp, "127.0.0.1:1024", &hasty), RP_ERR_TIMEOUT);
    expect_status(rp_qp_drain(member.qp, 20), RP_ERR_TIMEOUT);
    expect_ok(rp_post_recv(credited, &(rp_recv_wr){0}, 1, NULL));
    expect_ok(rp_post_send(credited, &(rp_send_wr){.flags = RP_SEND_SIGNALED}, 1, NULL));
    expect_ok(rp_qp_destroy(drained));
    expect_ok(rp_cq_destroy(spare));
    const int status_while_stopped = blocked.status;

    daemon_signal(SIGCONT);
    pthread_join(thread, NULL);
    expect_equal(status_while_stopped, 1);
    expect_ok(blocked.status);
    keep(KEPT_PD, blocked.pd);
    expect_ok(rp_qp_drain(member.qp, PATIENCE_MS));
    expect_equal(rp_cq_wait_many(member.cq, wcs, 2, 2, PATIENCE_MS), 2);
    expect(wcs[0].status == RP_WC_SUCCESS && wcs[1].status == RP_WC_SUCCESS);
    expect_equal(daemon_counter("qps"), 2);
    expect_equal(daemon_counter("cqs"), 1);
}

/* The daemon's device suffers the fault at the client's second request. */
static struct pair strike(const char *fault)
{
    char settings[128];
    snprintf(settings, sizeof settings, "faults %s\n", fault);
    daemon_start(settings);
    const struct pair pair =
        client_requests(client_spawn(), RP_OP_WRITE, MEMORY_ALLOCATED, SMALL, plain);
    expect_works(&pair, 0, SMALL);
    post_send(&pair.requester, pair_work(&pair, 2, 0, SMALL));
    return pair;
}

/* expect_event() passes over port events. */
static int take_event(void *args)
{
    return rp_event_wait(rp_device_events(side_here()->device), args, PATIENCE_MS);
}

static void port_events_are_forwarded(void)
{
    const struct pair pair = strike("port_down,nth=2,for=20ms");
    rp_event event = {0};
    expect_ok(SIDE_CALL(pair.requester.side, take_event, &event));
    expect(event.type == RP_EVENT_PORT_ERR && event.port == 1);
    expect_ok(SIDE_CALL(pair.requester.side, take_event, &event));
    expect(event.type == RP_EVENT_PORT_ACTIVE && event.port == 1);
}

static void qp_events_are_forwarded(void)
{
    const struct pair pair = strike("event=qp_fatal,nth=2");
    expect(expect_event(pair.requester.side, RP_EVENT_QP_FATAL).qp == pair.requester.qp);
    expect_state(&pair.requester, RP_QP_ERROR);
}

static void cq_events_are_forwarded(void)
{
    const struct pair pair = strike("event=cq_err,nth=2");
    rp_event event;
    do
        expect(side_event(pair.requester.side, &event, PATIENCE_MS));
    while (event.type != RP_EVENT_CQ_ERR || event.cq != pair.requester.send_cq);
    rp_wc wc;
    expect_status(side_wait(pair.requester.side, event.cq, &wc, 0), RP_ERR_OVERRUN);
}

static void a_removal_is_forwarded_and_the_device_let_go(void)
{
    const struct pair pair = strike("remove,nth=2");
    expect_event(pair.requester.side, RP_EVENT_DEVICE_REMOVED);
    await_counter("clients_now", 0);
}

const struct proxy_case life_cases[] = {
    CASE(a_clients_death_frees_all_and_tells_its_peer),
    CASE(a_client_learns_of_its_peers_certain_death),
    CASE(a_forked_child_does_not_keep_a_dead_client_alive),
    CASE(clients_killed_at_random_leave_nothing),
    CASE(two_hundred_clients_at_once),
    CASE(an_idle_daemon_sleeps),
    CASE(a_stopped_client_holds_up_no_other),
    CASE(the_daemons_death_flushes_the_work),
    CASE(a_daemon_that_stops_says_so),
    CASE(a_frozen_daemon_is_given_up),
    CASE(time_while_suspended_is_not_held_against_the_daemon),
    CASE(a_stopped_daemon_holds_up_only_calls_that_need_its_answer),
    CASE(port_events_are_forwarded),
    CASE(qp_events_are_forwarded),
    CASE(cq_events_are_forwarded),
    CASE(a_removal_is_forwarded_and_the_device_let_go),
    {0},
};
