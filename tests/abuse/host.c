/* The library leaves its process alone, and bears with its signals and its forks. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "session.h"

#define DESCRIPTORS_MAX 256

static const struct variant sending = {RP_OP_SEND, MEMORY_HEAP, MEMORY_ALLOCATED};
static volatile sig_atomic_t interruptions;

static void count_interruption(int signal)
{
    (void)signal;
    interruptions++;
}

/* Without SA_RESTART, so that every blocking system call is cut short. */
static int set_storm(void *args)
{
    const struct timeval period = {.tv_usec = *(const int *)args};
    expect(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_interruption}, NULL) == 0);
    expect(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL) == 0);
    return interruptions;
}

static struct side *stormy_peer(void)
{
    struct side *side = side_spawn();
    SIDE_CALL(side, set_storm, &(int){200});
    expect_ok(side_open(side));
    return side;
}

static void calm(struct side *side)
{
    expect(SIDE_CALL(side, set_storm, &(int){0}) > 0);
}

static void signals_break_no_session(void)
{
    struct side *sides[] = {stormy_peer(), stormy_peer()};
    for (size_t i = 0; i < 6; i++)
        expect_ok(converse(sides[i % 2], sides[1 - i % 2], 30));
    calm(sides[0]);
    calm(sides[1]);
}

static int wait_every_way(void *args)
{
    (void)args;
    enum { WAIT_MS = 20 };
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(side_here(), address);
    rp_cq_group *group;
    expect_ok(rp_cq_group_create(&group));
    keep(KEPT_CQ_GROUP, group);
    const int64_t start = now_ms();
    expect_equal(rp_cq_wait(end.send_cq, &(rp_wc){0}, 1, WAIT_MS), 0);
    expect_equal(rp_cq_group_wait(group, &(rp_cq *){NULL}, 1, WAIT_MS), 0);
    expect_status(rp_listener_wait(listener, &(rp_request *){NULL}, WAIT_MS), RP_ERR_TIMEOUT);
    expect_status(rp_event_wait(rp_device_events(side_here()->device), &(rp_event){0}, WAIT_MS),
                  RP_ERR_TIMEOUT);
    expect_status(end_connect(&end, address, (rp_conn_attr){.timeout_ms = WAIT_MS}),
                  RP_ERR_TIMEOUT);
    expect(now_ms() - start >= 5 * WAIT_MS);
    return 0;
}

static void signals_end_no_wait(void)
{
    struct side *side = stormy_peer();
    side_call(side, wait_every_way, NULL, 0);
    calm(side);
}

/* A hexadecimal mask from a thread's status file. */
static uint64_t signal_mask(pid_t pid, long thread, const char *field)
{
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/task/%ld/status", pid, thread);
    FILE *file = fopen(line, "re");
    expect(file != NULL);
    while (strncmp(line, field, strlen(field)) != 0)
        expect(fgets(line, sizeof line, file) != NULL);
    fclose(file);
    return strtoull(line + strlen(field), NULL, 16);
}

static void signals_stay_the_programs(void)
{
    const uint64_t standard = 0x7fffffff; /* libc keeps the next ones for itself */
    const uint64_t usual = 1U << (SIGINT - 1) | 1U << (SIGTERM - 1) | 1U << (SIGUSR1 - 1) |
                           1U << (SIGALRM - 1) | 1U << (SIGCHLD - 1) | 1U << (SIGHUP - 1);
    const char *fields[] = {"SigCgt:", "SigIgn:", "SigBlk:"};
    struct side *side = side_spawn();
    uint64_t before[COUNT_OF(fields)];
    const int threads_before = footprint_of(side).threads;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        before[i] = signal_mask(side->pid, side->pid, fields[i]) & standard;
    expect_ok(side_open(side));
    expect_ok(converse(side, side_peer(), 3));
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        expect_equal(signal_mask(side->pid, side->pid, fields[i]) & standard, before[i]);

    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", side->pid);
    DIR *threads = opendir(path);
    expect(threads != NULL && footprint_of(side).threads > threads_before);
    for (const struct dirent *entry; (entry = readdir(threads)) != NULL;) {
        const long thread = strtol(entry->d_name, NULL, 10);
        if (thread != 0 && thread != side->pid)
            expect_equal(signal_mask(side->pid, thread, "SigBlk:") & usual, usual);
    }
    closedir(threads);
}

static int count_inheritable(void *args)
{
    (void)args;
    int count = 0;
    for (int fd = 0; fd < DESCRIPTORS_MAX; fd++)
        count += fcntl(fd, F_GETFD) == 0;
    return count;
}

static int open_descriptors(void *args)
{
    rp_cq_group *group;
    char address[RP_ADDRESS_MAX];
    expect_ok(rp_cq_group_create(&group));
    keep(KEPT_CQ_GROUP, group);
    expect_ok(rp_cq_group_add(group, ((const struct end *)args)->recv_cq));
    side_listen(side_here(), address);
    return 0;
}

static void descriptors_close_on_exec(void)
{
    struct side *side = side_spawn();
    const int before = side_call(side, count_inheritable, NULL, 0);
    expect_ok(side_open(side));
    const struct variant reading = {RP_OP_READ, MEMORY_ALLOCATED, MEMORY_ALLOCATED};
    struct pair pair = PAIR(&reading, .peer = side, .managed = true, .responder_here = true);
    expect_works(&pair, 0, PAIR_SIZE);
    SIDE_CALL(side, open_descriptors, &pair.requester);
    expect_equal(side_call(side, count_inheritable, NULL, 0), before);
}

enum child_life { CHILD_EXITS, CHILD_EXECS, CHILD_MISUSES, CHILD_CALLS, CHILD_LINGERS };

struct fork_call {
    enum child_life life;
    rp_qp *qp;
    char address[RP_ADDRESS_MAX];
};

static _Noreturn void live_as_child(const struct fork_call *call)
{
    struct session session = {0};
    switch (call->life) {
    case CHILD_EXITS:
        if (!SANITIZED) /* a leak checker would look for the parent's threads */
            exit(0);
        break;
    case CHILD_EXECS:
        execlp("true", "true", NULL);
        fail_at(HERE, "cannot run true: %s", strerror(errno));
    case CHILD_MISUSES:
        expect_status(rp_disconnect(call->qp), RP_ERR_STATE);
        expect_mention("fork");
        break;
    case CHILD_CALLS:
        expect_ok(session_call(&session, call->address, 5));
        expect_ok(session_close(&session));
        break;
    case CHILD_LINGERS:
        sleep_us(3LL * PATIENCE_MS * 1000);
    }
    _exit(0);
}

static int run_fork(void *args)
{
    const struct fork_call *call = args;
    const pid_t child = fork();
    expect(child >= 0);
    if (child == 0)
        live_as_child(call);
    int status = 0;
    if (call->life != CHILD_LINGERS)
        expect(waitpid(child, &status, 0) == child && status == 0);
    return child;
}

static void parent_carries_on(enum child_life life)
{
    struct side *parent = side_spawn();
    expect_ok(side_open(parent));
    struct pair pair = PAIR(&sending, .peer = parent, .managed = true);
    struct fork_call call = {life, pair.responder.qp, ""};
    rp_listener *listener = side_listen(side_here(), call.address);
    expect_works(&pair, 0, PAIR_SIZE);
    side_start(parent, run_fork, &call, sizeof call);
    if (life == CHILD_CALLS) {
        struct session session = {.device = side_here()->device};
        expect_ok(session_answer(&session, side_take_request(side_here(), listener, NULL), 5));
        expect_ok(session_close(&session));
    }
    side_finish(parent, &call, sizeof call);
    pair_refill(&pair);
    expect_works(&pair, 0, PAIR_SIZE);
    expect_no_event(side_here());
    expect_ok(converse(side_peer(), parent, 3));
}

static void child_exits(void)
{
    parent_carries_on(CHILD_EXITS);
}

static void child_execs(void)
{
    parent_carries_on(CHILD_EXECS);
}

static void child_uses_inherited_handle(void)
{
    parent_carries_on(CHILD_MISUSES);
}

static void child_opens_its_own_device(void)
{
    if (THREAD_SANITIZED)
        skip_because("the thread sanitizer cannot start threads after a fork");
    parent_carries_on(CHILD_CALLS);
}

/* The child holds copies of the dead parent's sockets. */
static void child_outlives_its_parent(void)
{
    struct side *parent = side_spawn();
    char address[RP_ADDRESS_MAX];
    expect_ok(side_open(parent));
    const struct pair pair = PAIR(&sending, .peer = parent, .managed = true);
    side_listen(parent, address);
    struct fork_call call = {.life = CHILD_LINGERS};
    const pid_t child = SIDE_CALL(parent, run_fork, &call);
    side_kill(parent);

    rp_event event;
    rp_listener *listener = NULL;
    const bool told = side_event(side_here(), &event, PATIENCE_MS);
    rp_status listening;
    for (const int64_t deadline = now_ms() + PATIENCE_MS;
         (listening = rp_listen(side_here()->device, address, NULL, &listener)) != RP_OK &&
         now_ms() < deadline;)
        sleep_us(1000);
    expect(child > 1 && kill(child, SIGKILL) == 0);
    expect_ok(listening);
    expect_ok(rp_listener_destroy(listener));
    expect(told && event.type == RP_EVENT_DISCONNECTED && event.qp == pair.requester.qp);
}

/* Fork makes private pages copy-on-write, which on an adapter once sent data to the child's. */
static void registered_memory_stays_the_parents(void)
{
    const struct variant writing = {RP_OP_WRITE, MEMORY_HEAP, MEMORY_HEAP};
    struct side *parent = side_spawn();
    expect_ok(side_open(parent));
    struct pair pair = PAIR(&writing, .size = MIB, .peer = parent);
    expect_works(&pair, 0, MIB);
    SIDE_CALL(parent, run_fork, &(struct fork_call){.life = CHILD_EXITS});
    buffer_refill(&pair.remote);
    expect_works(&pair, 0, MIB);
}

const struct abuse_case host_cases[] = {
    CASE(signals_break_no_session),
    CASE(signals_end_no_wait),
    CASE(signals_stay_the_programs),
    CASE(descriptors_close_on_exec),
    CASE(child_exits),
    CASE(child_execs),
    CASE(child_uses_inherited_handle),
    CASE(child_opens_its_own_device),
    CASE(child_outlives_its_parent),
    CASE(registered_memory_stays_the_parents),
    {0},
};
