/* A peer is killed or stopped at a random moment of set-up, transfer or teardown. */
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "session.h"

#define SESSION_ROUNDS 3
#define STOPPED_PEER_TIMEOUT_MS 20

enum phase { PHASE_OPEN, PHASE_CONNECT, PHASE_TRANSFER, PHASE_CLOSE, PHASE_COUNT };

struct round {
    uint64_t random;
    int signal;
    bool victim_listens;
    enum phase phase;
    rp_listener *listener;
    char address[RP_ADDRESS_MAX];
};

struct watch {
    pid_t victim;
    atomic_bool signalled;
};

/* The victim sets the timer itself, from 1 us to 2 ms into the chosen phase, so that every phase is
 * hit however loaded the machine is. */
static void enter_phase(struct round *round, enum phase phase)
{
    if (round->phase != phase)
        return;
    round->phase = PHASE_COUNT;
    const uint32_t span_ns = 16000U << random_below(&round->random, 8);
    const struct itimerspec delay = {.it_value.tv_nsec =
                                         1000 + random_below(&round->random, span_ns)};
    struct sigevent alarm_signal = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = round->signal};
    timer_t timer;
    expect(timer_create(CLOCK_MONOTONIC, &alarm_signal, &timer) == 0);
    expect(timer_settime(timer, 0, &delay, NULL) == 0);
}

static rp_status live_one_session(struct session *session, struct round *round)
{
    rp_request *request = NULL;
    enter_phase(round, PHASE_OPEN);
    TRY(session_open(session));
    if (round->victim_listens)
        TRY(rp_listener_wait(round->listener, &request, PATIENCE_MS));
    enter_phase(round, PHASE_CONNECT);
    TRY(round->victim_listens ? session_accept(session, request)
                              : session_connect(session, round->address));
    TRY(session_await(session));
    enter_phase(round, PHASE_TRANSFER);
    return session_run(session, SESSION_ROUNDS);
}

/* As a client the victim opens and closes its device each time. */
static int live_until_signalled(void *args)
{
    struct round *round = args;
    for (;;) {
        struct session session = {.device = round->victim_listens ? side_here()->device : NULL,
                                  .random = random_next(&round->random)};
        live_one_session(&session, round);
        enter_phase(round, PHASE_CLOSE);
        expect_ok(session_close(&session));
    }
    return 0;
}

static void *watch_victim(void *argument)
{
    struct watch *watch = argument;
    siginfo_t info = {0};
    expect(waitid(P_PID, (id_t)watch->victim, &info, WEXITED | WSTOPPED | WNOWAIT) == 0);
    expect(info.si_code != CLD_EXITED && (info.si_status == SIGKILL || info.si_status == SIGSTOP));
    atomic_store(&watch->signalled, true);
    return NULL;
}

/* A dead peer must be noticed. A stopped one may leave the survivor waiting until it gives up. */
static rp_status survive_session(struct session *session, const struct round *round,
                                 struct watch *watch)
{
    *session = (struct session){.device = side_here()->device, .random = round->random};
    if (round->signal == SIGSTOP) {
        session->give_up = &watch->signalled;
        session->timeout_ms = STOPPED_PEER_TIMEOUT_MS;
    }
    rp_request *request;
    if (round->victim_listens)
        return session_call(session, round->address, SESSION_ROUNDS);
    if (rp_listener_wait(round->listener, &request, 1) != RP_OK)
        return RP_ERR_AGAIN;
    return session_answer(session, request, SESSION_ROUNDS);
}

/* Returns whether the signal cut short a session that the survivor had begun. */
static int play_round(void *args)
{
    struct round *round = args;
    struct side *victim = side_spawn();
    struct side *server = round->victim_listens ? victim : side_here();
    if (round->victim_listens)
        expect_ok(side_open(victim));
    round->listener = side_listen(server, round->address);
    side_start(victim, live_until_signalled, round, sizeof *round);

    struct watch watch = {victim->pid, false};
    pthread_t thread;
    expect(pthread_create(&thread, NULL, watch_victim, &watch) == 0);
    struct session session;
    rp_status closed = RP_OK;
    bool cut_short = false;
    for (bool last = false; !last && closed == RP_OK;) {
        last = atomic_load(&watch.signalled);
        const rp_status status = survive_session(&session, round, &watch);
        if (status == RP_ERR_TIMEOUT && round->signal == SIGKILL)
            expect_ok(status);
        cut_short |= status == RP_ERR_DISCONNECTED || status == RP_ERR_CANCELED;
        closed = session_close(&session);
    }
    if (round->signal == SIGKILL)
        expect_ok(closed);
    pthread_join(thread, NULL);

    /* A peer that wakes up finds its partner's memory gone, and must do no harm. */
    if (round->signal == SIGSTOP && random_below(&round->random, 2) == 0) {
        side_continue(victim);
        sleep_us(2000);
    }
    side_kill(victim);
    expect_ok(session_close(&session));
    if (!round->victim_listens)
        expect_ok(side_release(server, round->listener));
    return cut_short;
}

static void play(struct side *survivor, int signal, uint32_t quick)
{
    uint64_t random = suite_options.seed;
    if (signal == SIGSTOP)
        set_setting(survivor, "stall_timeout", "50ms");
    expect_ok(side_open(survivor));
    expect_ok(converse(side_peer(), survivor, 1));
    const struct footprint before = footprint_of(survivor);
    const uint32_t rounds = suite_rounds(quick);
    int cut_short = 0;
    for (uint32_t i = 0; i < rounds; i++) {
        suite_step("--seed %" PRIu64 ", round %u", suite_options.seed, i);
        struct round round = {random_next(&random), signal, i % 2 == 1,
                              i / 2 % PHASE_COUNT,  NULL,   ""};
        cut_short += SIDE_CALL(survivor, play_round, &round);
    }
    printf("%u peers were signalled, %d of them in the middle of a connection\n", rounds,
           cut_short);
    expect_no_growth(survivor, before);
    expect_ok(converse(side_peer(), survivor, 3));
}

static void killed(void)
{
    play(side_spawn(), SIGKILL, 64);
}

static void stopped(void)
{
    play(side_spawn(), SIGSTOP, 24);
}

static int use_private_folders(void *args)
{
    (void)args;
    if (mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) != 0)
        return rp_fail(RP_ERR_PERMISSION, "cannot mount a private /dev/shm");
    expect(chdir("/dev/shm") == 0);
    expect(setenv("TMPDIR", "/dev/shm", 1) == 0 && setenv("XDG_RUNTIME_DIR", "/dev/shm", 1) == 0);
    return 0;
}

static int count_litter(void *args)
{
    (void)args;
    return count_entries("/dev/shm");
}

/* In a /dev/shm of its own, which is also its current and its temporary folder. */
static void killed_leaves_no_files(void)
{
    struct side *survivor = side_spawn_unshared("-Urpm");
    if (side_call(survivor, use_private_folders, NULL, 0) < 0)
        skip_because("%s", rp_last_error());
    play(survivor, SIGKILL, 16);
    expect_equal(side_call(survivor, count_litter, NULL, 0), 0);
}

/* A socket in a meeting folder outlives a killed process, until the next one opens the device. */
static void meeting_folder_is_swept(void)
{
    char folder[] = "/tmp/rdmaproxy-abuse.XXXXXX";
    char address[RP_ADDRESS_MAX];
    expect(mkdtemp(folder) != NULL);
    for (int life = 0; life < 2; life++) {
        struct side *side = side_spawn();
        set_setting(side, "shm_dir", folder);
        expect_ok(side_open(side));
        side_listen(side, address);
        expect(count_entries(folder) > 0);
        if (life == 0)
            side_kill(side);
        else
            side_exit(side);
    }
    expect(rmdir(folder) == 0);
}

/* Stopping is not dying: the work waits, and finishes when the peer goes on. */
static void stopped_peer_resumes(void)
{
    struct side *peer = side_spawn();
    expect_ok(side_open(peer));
    const struct variant variant = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
    const struct pair pair = PAIR(&variant, .size = MIB, .peer = peer, .managed = true,
                                  .requester.tuning.ack_timeout_us = 4000);
    const struct work work = pair_prepare(&pair, 1, 0, MIB);
    side_stop(peer);
    post_send(&pair.requester, work);
    sleep_us(100000);
    side_continue(peer);
    expect_done(&pair, 1, 0, MIB);
}

/* A batch system stops both ends for longer than the timeout, and resumes the sender first. */
static void whole_job_is_suspended(void)
{
    const int limit_ms = scaled_ms(1000);
    char limit[32];
    struct side *sides[] = {side_spawn(), side_spawn()};
    struct end ends[COUNT_OF(sides)];
    snprintf(limit, sizeof limit, "%dms", limit_ms);
    for (size_t i = 0; i < COUNT_OF(sides); i++) {
        set_setting(sides[i], "stall_timeout", limit);
        expect_ok(side_open(sides[i]));
        ends[i] = end_create(sides[i], NULL, (rp_qp_attr){.tuning.ack_timeout_us = 4000});
    }
    ends_connect_managed(&ends[0], &ends[1]);
    post_receive(&ends[1], 1, (rp_sge){0});
    side_stop(sides[1]);
    post_send(&ends[0], work_create(1, RP_OP_SEND, (rp_sge){0}));
    sleep_us(20000);
    side_stop(sides[0]);
    sleep_us(limit_ms * INT64_C(1100));
    side_continue(sides[0]);
    sleep_us(20000);
    side_continue(sides[1]);
    expect_sent(&ends[0], 1, RP_WC_SUCCESS);
}

static int remove_device(void *args)
{
    (void)args;
    return rp_fault_inject(side_here()->info.name,
                           &(rp_fault){.size = sizeof(rp_fault), .kind = RP_FAULT_REMOVE});
}

static void only_death_is_reported_as_death(void)
{
    const struct variant variant = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
    for (int dies = 0; dies < 2; dies++) {
        struct side *peer = side_spawn();
        expect_ok(side_open(peer));
        const struct pair pair = PAIR(&variant, .peer = peer, .managed = true);
        if (!dies)
            expect_ok(side_call(peer, remove_device, NULL, 0));
        side_kill(peer);
        expect_event(side_here(), RP_EVENT_DISCONNECTED);
        expect_equal(end_connection(&pair.requester).flags, dies ? RP_CONN_PEER_DIED : 0);
    }
}

/* The receiver is stopped, so that the buffer is certainly gone before it is read. */
static void sender_unmaps_its_buffer(void)
{
    const size_t size = 64 * KIB;
    struct side *peer = side_spawn();
    expect_ok(side_open(peer));
    const struct variant variant = {RP_OP_SEND, MEMORY_FILE, MEMORY_HEAP};
    const struct pair pair = PAIR(&variant, .size = size, .peer = peer, .managed = true);
    const struct work work = pair_prepare(&pair, 1, 0, size);
    uint8_t *last_page = pair.local.data + size - getpagesize();
    side_stop(peer);
    post_send(&pair.requester, work);
    expect(mprotect(last_page, 1, PROT_NONE) == 0);
    side_continue(peer);
    const rp_wc wc = next_completion(&pair.requester, QUEUE_SEND);
    if (wc.status == RP_WC_SUCCESS)
        skip_because("without cross-process copies the buffer is read while it is posted");
    expect_equal(wc.status, RP_WC_LOC_PROT_ERR);
}

const struct abuse_case death_cases[] = {
    CASE(killed),
    CASE(stopped),
    CASE(killed_leaves_no_files),
    CASE(meeting_folder_is_swept),
    CASE(stopped_peer_resumes),
    CASE(whole_job_is_suspended),
    CASE(only_death_is_reported_as_death),
    CASE(sender_unmaps_its_buffer),
    {0},
};
