/* The stand-in is only worth having if it is as strict as it says. */
#include "scif/pair.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE 4096
#define READ_WRITE (SCIF_PROT_READ | SCIF_PROT_WRITE)

#define assert_errno(call, expected)               \
    do {                                           \
        const intptr_t outcome = (intptr_t)(call); \
        const int error = errno;                   \
        assert_int_equal(outcome, -1);             \
        assert_int_equal(error, expected);         \
    } while (0)

static int ready_events(int fd)
{
    struct pollfd state = {.fd = fd, .events = POLLIN | POLLOUT};
    return poll(&state, 1, 0) > 0 ? state.revents : 0;
}

static void fence(int endpoint)
{
    int mark = 0;
    assert_int_equal(rp__scif.scif_fence_mark(endpoint, SCIF_FENCE_INIT_SELF, &mark), 0);
    assert_int_equal(rp__scif.scif_fence_wait(endpoint, mark), 0);
}

static int open_without_blocking(void)
{
    const int endpoint = rp__scif.scif_open();
    assert_int_equal(fcntl(endpoint, F_SETFL, O_NONBLOCK), 0);
    return endpoint;
}

static void ports_follow_the_drivers_rules(void **state)
{
    const struct pair *pair = *state;
    const int endpoint = rp__scif.scif_open();
    char byte = 0;
    assert_int_equal(ready_events(endpoint), POLLERR);
    assert_errno(rp__scif.scif_listen(endpoint, 1), EINVAL);
    assert_errno(rp__scif.scif_bind(endpoint, (uint16_t)pair->address.port), EINVAL);
    assert_int_equal(rp__scif.scif_bind(endpoint, 2000), 2000);
    assert_errno(rp__scif.scif_bind(endpoint, 2001), EINVAL);
    assert_errno(rp__scif.scif_send(endpoint, &byte, 1, 0), ENOTCONN);
    assert_errno(rp__scif.scif_bind(pair->card->fd, 2001), EISCONN);
    assert_int_equal(rp__scif.scif_close(endpoint), 0);
    assert_errno(rp__scif.scif_close(endpoint), EBADF);
    assert_errno(rp__scif.scif_listen(pair->segment.fd, 1), ENOTTY);
}

static void a_connection_finishes_only_at_accept(void **state)
{
    const struct pair *pair = *state;
    struct scif_port_id target = {0, (uint16_t)pair->address.port};
    struct scif_port_id peer;
    int accepted = -1;
    const int endpoint = open_without_blocking();
    assert_errno(rp__scif.scif_accept(pair->listener->fd, &peer, &accepted, 0), EAGAIN);
    assert_errno(rp__scif.scif_connect(endpoint, &target), EINPROGRESS);
    assert_int_equal(ready_events(endpoint), 0);
    assert_errno(rp__scif.scif_connect(endpoint, &target), EINPROGRESS);

    await_events(pair->listener->fd, POLLIN);
    assert_int_equal(rp__scif.scif_accept(pair->listener->fd, &peer, &accepted, 0), 0);
    assert_int_equal(fcntl(accepted, F_GETFD), 0);
    await_events(endpoint, POLLOUT);
    assert_int_equal(ready_events(endpoint), POLLOUT);
    assert_int_equal(rp__scif.scif_connect(endpoint, &target), peer.port);
    assert_errno(rp__scif.scif_connect(endpoint, &target), EISCONN);
    rp__scif.scif_close(accepted);
    rp__scif.scif_close(endpoint);
}

/* A listener that never accepts, and a non-blocking connect that waits for it. */
struct stuck {
    int listener;
    int caller;
    struct scif_port_id port;
};

static struct stuck start_stuck_connect(int backlog)
{
    struct stuck stuck = {rp__scif.scif_open(), open_without_blocking(), {0, 0}};
    stuck.port.port = (uint16_t)rp__scif.scif_bind(stuck.listener, 0);
    assert_true(stuck.port.port >= 1088);
    assert_int_equal(rp__scif.scif_listen(stuck.listener, backlog), 0);
    assert_errno(rp__scif.scif_connect(stuck.caller, &stuck.port), EINPROGRESS);
    await_events(stuck.listener, POLLIN);
    return stuck;
}

static void refuse_stuck_connect(struct stuck *stuck)
{
    rp__scif.scif_close(stuck->listener);
    await_events(stuck->caller, POLLOUT);
    assert_errno(rp__scif.scif_connect(stuck->caller, &stuck->port), ECONNREFUSED);
    rp__scif.scif_close(stuck->caller);
}

static void a_blocking_connect_passes_the_queue_and_finds_the_backlog_full(void **state)
{
    (void)state;
    struct stuck stuck = start_stuck_connect(1);
    const int second = rp__scif.scif_open();
    assert_errno(rp__scif.scif_connect(second, &stuck.port), ECONNREFUSED);
    rp__scif.scif_close(second);
    refuse_stuck_connect(&stuck);
}

/* A call on a thread of its own, because it may block. */
struct background {
    pthread_t thread;
    int endpoint;
    struct scif_port_id port;
    _Atomic bool returned;
    int error;
};

static void *run_connect(void *argument)
{
    struct background *call = argument;
    call->error = rp__scif.scif_connect(call->endpoint, &call->port) < 0 ? errno : 0;
    call->returned = true;
    return NULL;
}

static void *run_close(void *argument)
{
    struct background *call = argument;
    rp__scif.scif_close(call->endpoint);
    call->returned = true;
    return NULL;
}

static void a_stuck_connect_holds_up_dialling_collecting_and_closing(void **state)
{
    const struct pair *pair = *state;
    struct background collect = {.endpoint = open_without_blocking(), .port = {0, 1}};
    struct background closing = {.endpoint = open_without_blocking()};
    struct scif_port_id target = {0, (uint16_t)pair->address.port};
    assert_errno(rp__scif.scif_connect(collect.endpoint, &collect.port), EINPROGRESS);
    await_events(collect.endpoint, POLLOUT);

    struct stuck stuck = start_stuck_connect(1);
    const int behind = open_without_blocking();
    assert_errno(rp__scif.scif_connect(closing.endpoint, &collect.port), EINPROGRESS);
    assert_int_equal(pthread_create(&collect.thread, NULL, run_connect, &collect), 0);
    assert_int_equal(pthread_create(&closing.thread, NULL, run_close, &closing), 0);
    assert_errno(rp__scif.scif_connect(behind, &target), EINPROGRESS);
    assert_int_equal(poll(&(struct pollfd){pair->listener->fd, POLLIN, 0}, 1, 100), 0);
    assert_false(collect.returned || closing.returned);

    int accepted = -1;
    rp__scif.scif_close(stuck.listener);
    await_events(pair->listener->fd, POLLIN);
    assert_int_equal(rp__scif.scif_accept(pair->listener->fd, &target, &accepted, 0), 0);
    pthread_join(collect.thread, NULL);
    pthread_join(closing.thread, NULL);
    assert_int_equal(collect.error, ECONNREFUSED);
    const int endpoints[] = {accepted, behind, stuck.caller, collect.endpoint};
    for (size_t i = 0; i < sizeof(endpoints) / sizeof(*endpoints); i++)
        assert_int_equal(rp__scif.scif_close(endpoints[i]), 0);
}

static void on_signal(int number)
{
    (void)number;
}

static void a_signal_withdraws_a_blocking_connect(void **state)
{
    const struct pair *pair = *state;
    struct background call = {.endpoint = rp__scif.scif_open(),
                              .port = {0, (uint16_t)pair->address.port}};
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    assert_int_equal(pthread_create(&call.thread, NULL, run_connect, &call), 0);
    for (; !call.returned; poll(NULL, 0, 1))
        pthread_kill(call.thread, SIGUSR1);
    pthread_join(call.thread, NULL);
    assert_int_equal(call.error, EINTR);
    rp__scif.scif_close(call.endpoint);
}

static void closing_a_duplicate_ends_a_listener_that_has_accepted(void **state)
{
    const struct pair *pair = *state;
    struct scif_port_id peer;
    int accepted = -1;
    assert_int_equal(rp__scif.scif_close(dup(pair->listener->fd)), 0);
    assert_errno(rp__scif.scif_accept(pair->listener->fd, &peer, &accepted, 0), EINVAL);
}

/* Whether epoll says so when a full stream is drained. */
static bool epoll_sees_room(const struct pair *pair, uint32_t events_when_added)
{
    static char bytes[PAGE];
    const int set = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = events_when_added};
    assert_int_equal(epoll_ctl(set, EPOLL_CTL_ADD, pair->host->fd, &event), 0);
    assert_int_equal(rp__scif.scif_send(pair->host->fd, bytes, PAGE, 0), 4095);
    event.events = EPOLLIN | EPOLLOUT;
    assert_int_equal(epoll_ctl(set, EPOLL_CTL_MOD, pair->host->fd, &event), 0);
    assert_int_equal(rp__scif.scif_recv(pair->card->fd, bytes, PAGE, 0), 4095);
    assert_int_equal(ready_events(pair->host->fd), POLLOUT);
    const int ready = epoll_wait(set, &event, 1, 0);
    close(set);
    return ready == 1;
}

static void polling_has_the_drivers_traps(void **state)
{
    const struct pair *pair = *state;
    assert_false(epoll_sees_room(pair, EPOLLIN));
    assert_true(epoll_sees_room(pair, EPOLLIN | EPOLLOUT));
    struct pollfd muted = {.fd = pair->listener->fd};
    assert_int_equal(poll(&muted, 1, 0), 1);
    assert_int_equal(muted.revents, POLLERR);
}

static void full_and_empty_streams_give_zero(void **state)
{
    struct pair *pair = *state;
    static char bytes[2 * PAGE];
    assert_int_equal(rp__scif.scif_recv(pair->card->fd, bytes, 1, 0), 0);
    assert_int_equal(rp__scif.scif_send(pair->host->fd, bytes, sizeof(bytes), 0), 4095);
    assert_int_equal(rp__scif.scif_send(pair->host->fd, bytes, 1, 0), 0);
    assert_int_equal(ready_events(pair->host->fd), 0);

    close_end(&pair->host);
    assert_errno(rp__scif.scif_send(pair->card->fd, bytes, 1, 0), ECONNRESET);
    assert_int_equal(ready_events(pair->card->fd), POLLIN | POLLHUP);
    assert_int_equal(rp__scif.scif_recv(pair->card->fd, bytes, sizeof(bytes), 0), 4095);
    assert_int_equal(ready_events(pair->card->fd), POLLHUP);
    assert_errno(rp__scif.scif_recv(pair->card->fd, bytes, 1, 0), ECONNRESET);
}

static void windows_are_whole_pages_with_rights(void **state)
{
    const struct pair *pair = *state;
    const int host = pair->host->fd;
    const int card = pair->card->fd;
    uint8_t *pages = pair->segment.base;
    uint8_t byte = 0;
    assert_errno(rp__scif.scif_register(host, pages + 1, PAGE, 0, READ_WRITE, 0), EINVAL);
    assert_errno(rp__scif.scif_register(host, pages, PAGE + 1, 0, READ_WRITE, 0), EINVAL);
    assert_errno(rp__scif.scif_register(host, pages, 0, 0, READ_WRITE, 0), EINVAL);
    assert_errno(rp__scif.scif_register(host, NULL, PAGE, 0, READ_WRITE, 0), EFAULT);

    pages[PAGE] = 7;
    const off_t at = rp__scif.scif_register(host, pages + PAGE, 2 * PAGE, 0, SCIF_PROT_READ, 0);
    assert_true(at >= INT64_C(1) << 62);
    assert_int_equal(rp__scif.scif_vreadfrom(card, &byte, 1, at, SCIF_RMA_USECPU), 0);
    assert_int_equal(byte, 7);
    assert_errno(rp__scif.scif_vwriteto(card, &byte, 1, at, 0), EPERM);
    assert_errno(rp__scif.scif_mmap(NULL, PAGE, READ_WRITE, 0, card, at), EPERM);
    assert_errno(rp__scif.scif_mmap(NULL, 3 * PAGE, SCIF_PROT_READ, 0, card, at), ENXIO);
    assert_errno(rp__scif.scif_vreadfrom(card, &byte, 0, at, 0), EINVAL);
    assert_errno(rp__scif.scif_vreadfrom(card, &byte, 1, at + 2 * PAGE, 0), ENXIO);
    assert_errno(rp__scif.scif_unregister(host, at, PAGE), ENXIO);
    assert_int_equal(rp__scif.scif_unregister(host, at, 2 * PAGE), 0);
    assert_errno(rp__scif.scif_vreadfrom(card, &byte, 1, at, 0), ENXIO);
}

static void windows_are_adjacent_resident_and_reused(void **state)
{
    const struct pair *pair = *state;
    const int host = pair->host->fd;
    const int card = pair->card->fd;
    uint8_t *pages = pair->segment.base;
    struct stat file;
    assert_int_equal(fstat(pair->segment.fd, &file), 0);
    assert_int_equal(file.st_blocks * 512, SEGMENT_SIZE);

    const off_t at = (off_t)(pair->ticket.token + SEGMENT_SIZE);
    assert_int_equal(rp__scif.scif_register(host, pages, PAGE, 0, 0, 0), at);
    assert_int_equal(rp__scif.scif_unregister(host, at, PAGE), 0);
    assert_int_equal(rp__scif.scif_register(host, pages, PAGE, 0, READ_WRITE, 0), at);
    uint8_t *both = rp__scif.scif_mmap(NULL, 2 * PAGE, READ_WRITE, 0, card, at - PAGE);
    assert_ptr_not_equal(both, MAP_FAILED);
    assert_int_equal(rp__scif.scif_vwriteto(card, (char[]){"ab"}, 2, at - 1, SCIF_RMA_USECPU), 0);
    assert_memory_equal(both + PAGE - 1, "ab", 2);
    assert_int_equal(pages[0], 'b');
    assert_int_equal(rp__scif.scif_munmap(both, 2 * PAGE), 0);
}

static void a_mapping_is_not_ordinary_memory(void **state)
{
    const struct pair *pair = *state;
    const int card = pair->card->fd;
    const off_t at = (off_t)pair->ticket.token;
    uint8_t *mapped = pair->mapping.base;
    assert_errno(rp__scif.scif_vwriteto(card, mapped + PAGE, 1, at, SCIF_RMA_USECPU), EFAULT);
    assert_errno(rp__scif.scif_vreadfrom(card, mapped + PAGE, 1, at, 0), EFAULT);
    assert_errno(rp__scif.scif_register(card, mapped, PAGE, 0, READ_WRITE, 0), EFAULT);
    assert_errno(madvise(mapped, PAGE, MADV_REMOVE), ENODEV);
}

static void unregistering_waits_for_the_peer_to_unmap(void **state)
{
    struct pair *pair = *state;
    const off_t at = (off_t)pair->ticket.token;
    uint8_t byte = 5;
    assert_int_equal(rp__scif.scif_unregister(pair->host->fd, at, SEGMENT_SIZE), 0);
    assert_int_equal(rp__scif.scif_unregister(pair->host->fd, at, SEGMENT_SIZE), 0);
    assert_int_equal(rp__scif.scif_vwriteto(pair->card->fd, &byte, 1, at, SCIF_RMA_USECPU), 0);
    assert_int_equal(pair->segment.base[0], 5);
    rp__scif_link.memory->unmap(&pair->mapping);
    assert_errno(rp__scif.scif_vwriteto(pair->card->fd, &byte, 1, at, 0), ENXIO);
    assert_errno(rp__scif.scif_unregister(pair->host->fd, at, SEGMENT_SIZE), ENXIO);
}

static void a_mapping_outlives_unregister_and_close(void **state)
{
    struct pair *pair = *state;
    assert_int_equal(
        rp__scif.scif_unregister(pair->host->fd, (off_t)pair->ticket.token, SEGMENT_SIZE), 0);
    close_end(&pair->card);
    pair->mapping.base[0] = 9;
    assert_int_equal(pair->segment.base[0], 9);
    assert_int_equal(ready_events(pair->host->fd), POLLOUT);
    rp__scif_link.memory->unmap(&pair->mapping);
    assert_true((ready_events(pair->host->fd) & POLLHUP) != 0);
}

static void dma_is_late_and_out_of_order(void **state)
{
    const struct pair *pair = *state;
    const int card = pair->card->fd;
    const off_t at = (off_t)pair->ticket.token;
    uint8_t older = 1;
    uint8_t newer = 2;
    assert_int_equal(rp__scif.scif_vwriteto(card, &older, 1, at, 0), 0);
    assert_int_equal(rp__scif.scif_vwriteto(card, &newer, 1, at, 0), 0);
    assert_int_equal(rp__scif.scif_send(card, &newer, 1, 0), 1);
    assert_int_equal(pair->segment.base[0], 0);
    older = 3; /* too soon: the transfer has not read it yet */
    fence(card);
    assert_int_equal(pair->segment.base[0], 3);
}

static void a_fence_covers_only_what_its_mark_saw(void **state)
{
    const struct pair *pair = *state;
    const int card = pair->card->fd;
    const off_t at = (off_t)pair->ticket.token;
    uint8_t value = 1;
    int mark = 0;
    assert_errno(rp__scif.scif_fence_mark(card, 0, &mark), EINVAL);
    assert_errno(rp__scif.scif_fence_wait(card, 5), EINVAL);
    assert_int_equal(rp__scif.scif_vwriteto(card, &value, 1, at, 0), 0);
    assert_int_equal(rp__scif.scif_fence_mark(card, SCIF_FENCE_INIT_SELF, &mark), 0);
    assert_int_equal(rp__scif.scif_vwriteto(card, &value, 1, at + 1, 0), 0);
    assert_int_equal(rp__scif.scif_fence_wait(card, mark), 0);
    assert_memory_equal(pair->segment.base, "\1\0", 2);
    fence(card);
    assert_memory_equal(pair->segment.base, "\1\1", 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(ports_follow_the_drivers_rules),
        PAIR_TEST(a_connection_finishes_only_at_accept),
        PAIR_TEST(a_blocking_connect_passes_the_queue_and_finds_the_backlog_full),
        PAIR_TEST(a_stuck_connect_holds_up_dialling_collecting_and_closing),
        PAIR_TEST(a_signal_withdraws_a_blocking_connect),
        PAIR_TEST(closing_a_duplicate_ends_a_listener_that_has_accepted),
        PAIR_TEST(polling_has_the_drivers_traps),
        PAIR_TEST(windows_are_adjacent_resident_and_reused),
        PAIR_TEST(a_mapping_is_not_ordinary_memory),
        PAIR_TEST(unregistering_waits_for_the_peer_to_unmap),
        PAIR_TEST(full_and_empty_streams_give_zero),
        PAIR_TEST(windows_are_whole_pages_with_rights),
        PAIR_TEST(a_mapping_outlives_unregister_and_close),
        PAIR_TEST(dma_is_late_and_out_of_order),
        PAIR_TEST(a_fence_covers_only_what_its_mark_saw),
    };
    return cmocka_run_group_tests(tests, load_stand_in, NULL);
}
