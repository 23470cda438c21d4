/* Ending each kind of wait by pthread_cancel() and by rp_interrupt_on(), and carrying on. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "conformance.h"

#define SETTLE_US 20000
#define WAITERS 2

enum wait { WAIT_CQ, WAIT_GROUP, WAIT_EVENT, WAIT_LISTENER, WAIT_CONNECT, WAIT_KINDS };

/* Things to wait on, none of which has anything to report. */
struct scene {
    struct pair pair;
    rp_cq_group *group;
    rp_event_queue *events;
    rp_listener *listener;
    struct end callers[WAITERS];
    char silent_address[RP_ADDRESS_MAX]; /* of a listener that takes no request */
};

struct waiter {
    const struct scene *scene;
    enum wait kind;
    size_t index;
    int interrupt_fd;
    pthread_t thread;
    int result;
};

static void set_scene(struct scene *scene, const struct variant *variant)
{
    char address[RP_ADDRESS_MAX];
    rp_cq *ready;
    scene->pair = PLAIN_PAIR(variant);
    expect_ok(rp_cq_group_create(&scene->group));
    keep(KEPT_CQ_GROUP, scene->group);
    expect_ok(rp_cq_group_add(scene->group, scene->pair.requester.recv_cq));
    expect_equal(rp_cq_group_wait(scene->group, &ready, 1, 0), 1);
    expect_ok(rp_event_queue_create(NULL, &scene->events));
    keep(KEPT_EVENT_QUEUE, scene->events);
    scene->listener = side_listen(side_here(), address);
    side_listen(side_peer(), scene->silent_address);
}

static void *run_wait(void *argument)
{
    struct waiter *waiter = argument;
    const struct scene *scene = waiter->scene;
    const rp_conn_attr attr = {.size = sizeof attr, .timeout_ms = RP_FOREVER};
    rp_wc wc;
    rp_cq *ready;
    rp_event event;
    rp_request *request;
    rp_interrupt_on(waiter->interrupt_fd);
    if (waiter->kind == WAIT_CQ)
        waiter->result = rp_cq_wait(scene->pair.requester.send_cq, &wc, 1, RP_FOREVER);
    else if (waiter->kind == WAIT_GROUP)
        waiter->result = rp_cq_group_wait(scene->group, &ready, 1, RP_FOREVER);
    else if (waiter->kind == WAIT_EVENT)
        waiter->result = rp_event_wait(scene->events, &event, RP_FOREVER);
    else if (waiter->kind == WAIT_LISTENER)
        waiter->result = rp_listener_wait(scene->listener, &request, RP_FOREVER);
    else
        waiter->result = rp_connect(scene->callers[waiter->index].qp, scene->silent_address, &attr);
    return NULL;
}

/* Two, so that one of them queues behind the other where threads take turns. */
static void start_waiters(struct waiter *waiters, struct scene *scene, enum wait kind,
                          int interrupt_fd)
{
    suite_step("wait %d, interrupt descriptor %d", kind, interrupt_fd);
    for (size_t i = 0; i < WAITERS; i++) {
        if (kind == WAIT_CONNECT)
            scene->callers[i] = end_create(side_here(), NULL, (rp_qp_attr){0});
        waiters[i] =
            (struct waiter){.scene = scene, .kind = kind, .index = i, .interrupt_fd = interrupt_fd};
        expect_equal(pthread_create(&waiters[i].thread, NULL, run_wait, &waiters[i]), 0);
    }
    sleep_us(SETTLE_US);
}

static void *join(const struct waiter *waiter)
{
    void *value = NULL;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += PATIENCE_MS / 1000;
    expect_equal(pthread_timedjoin_np(waiter->thread, &value, &until), 0);
    return value;
}

static void expect_still_usable(const struct scene *scene)
{
    rp_event event;
    rp_request *request;
    expect_works(&scene->pair, 0, SMALL);
    expect_status(rp_event_wait(scene->events, &event, 1), RP_ERR_TIMEOUT);
    expect_status(rp_listener_wait(scene->listener, &request, 1), RP_ERR_TIMEOUT);
    for (size_t i = 0; i < WAITERS; i++) {
        const rp_conn_info conn = end_connection(&scene->callers[i]);
        expect_equal(conn.state, RP_CONN_FAILED);
        expect_equal(conn.status, RP_ERR_CANCELED);
    }
}

static void cancel_each(const struct variant *variant, int interrupt_fd)
{
    static struct scene scene;
    static struct waiter waiters[WAITERS];
    set_scene(&scene, variant);
    for (enum wait kind = 0; kind < WAIT_KINDS; kind++) {
        start_waiters(waiters, &scene, kind, interrupt_fd);
        for (size_t i = WAITERS; i-- > 0;) {
            expect_equal(pthread_cancel(waiters[i].thread), 0);
            expect(join(&waiters[i]) == PTHREAD_CANCELED);
        }
    }
    expect_still_usable(&scene);
}

static void cancelled(const struct variant *variant)
{
    cancel_each(variant, -1);
}

static void cancelled_while_interruptible(const struct variant *variant)
{
    const int fd = eventfd(0, EFD_CLOEXEC);
    cancel_each(variant, fd);
    close(fd);
}

static _Atomic int handlers_fd;

static void interrupt_from_handler(int number)
{
    (void)number;
    const uint64_t one = 1;
    if (write(handlers_fd, &one, sizeof one) < 0)
        _exit(1);
}

static void interrupted_by_a_signal_handler(const struct variant *variant)
{
    static struct scene scene;
    static struct waiter waiters[WAITERS];
    struct sigaction before;
    set_scene(&scene, variant);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = interrupt_from_handler}, &before);
    for (enum wait kind = 0; kind < WAIT_KINDS; kind++) {
        handlers_fd = eventfd(0, EFD_CLOEXEC);
        start_waiters(waiters, &scene, kind, handlers_fd);
        expect_equal(raise(SIGUSR1), 0);
        for (size_t i = 0; i < WAITERS; i++) {
            join(&waiters[i]);
            expect_equal(waiters[i].result, RP_ERR_CANCELED);
        }
        close(handlers_fd);
    }
    sigaction(SIGUSR1, &before, NULL);
    expect_still_usable(&scene);
}

static void an_interruptible_wait_gets_its_news(const struct variant *variant)
{
    static struct scene scene;
    static struct waiter waiters[WAITERS];
    const int fd = eventfd(0, EFD_CLOEXEC);
    set_scene(&scene, variant);
    start_waiters(waiters, &scene, WAIT_CQ, fd);
    for (size_t i = 0; i < WAITERS; i++)
        post_send(&scene.pair.requester, pair_prepare(&scene.pair, i, 0, SMALL));
    for (size_t i = 0; i < WAITERS; i++) {
        join(&waiters[i]);
        expect_equal(waiters[i].result, 1);
    }
    close(fd);
}

const struct conformance_case waiting_cases[] = {
    PLAIN_CASE(cancelled),
    PLAIN_CASE(cancelled_while_interruptible),
    PLAIN_CASE(interrupted_by_a_signal_handler),
    PLAIN_CASE(an_interruptible_wait_gets_its_news),
    {0},
};
