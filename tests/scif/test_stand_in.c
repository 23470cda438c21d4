/* The stand-in is only worth having if it is as strict as it says. */
#include "scif/pair.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>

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

    assert_int_equal(rp__scif.scif_accept(pair->listener->fd, &peer, &accepted, 0), 0);
    assert_int_equal(fcntl(accepted, F_GETFD), 0);
    assert_int_equal(ready_events(endpoint), POLLOUT);
    assert_int_equal(rp__scif.scif_connect(endpoint, &target), peer.port);
    assert_errno(rp__scif.scif_connect(endpoint, &target), EISCONN);
    rp__scif.scif_close(accepted);
    rp__scif.scif_close(endpoint);
}

static void a_full_backlog_refuses(void **state)
{
    (void)state;
    const int listener = rp__scif.scif_open();
    struct scif_port_id target = {0, (uint16_t)rp__scif.scif_bind(listener, 0)};
    assert_true(target.port >= 1088);
    assert_int_equal(rp__scif.scif_listen(listener, 1), 0);
    const int first = open_without_blocking();
    const int second = open_without_blocking();
    assert_errno(rp__scif.scif_connect(first, &target), EINPROGRESS);
    assert_errno(rp__scif.scif_connect(second, &target), EINPROGRESS);
    assert_errno(rp__scif.scif_connect(first, &target), EINPROGRESS);
    assert_errno(rp__scif.scif_connect(second, &target), ECONNREFUSED);
    rp__scif.scif_close(listener);
    assert_errno(rp__scif.scif_connect(first, &target), ECONNREFUSED);
    rp__scif.scif_close(first);
    rp__scif.scif_close(second);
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
    assert_int_equal(rp__scif.scif_recv(pair->card->fd, bytes, sizeof(bytes), 0), 4095);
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

static void a_mapping_outlives_unregister_and_close(void **state)
{
    struct pair *pair = *state;
    assert_int_equal(
        rp__scif.scif_unregister(pair->host->fd, (off_t)pair->ticket.token, SEGMENT_SIZE), 0);
    close_end(&pair->card);
    pair->window.base[0] = 9;
    assert_int_equal(pair->segment.base[0], 9);
    assert_int_equal(ready_events(pair->host->fd), POLLOUT);
    rp__scif_link.detach(&pair->window);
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
        PAIR_TEST(a_full_backlog_refuses),
        PAIR_TEST(full_and_empty_streams_give_zero),
        PAIR_TEST(windows_are_whole_pages_with_rights),
        PAIR_TEST(a_mapping_outlives_unregister_and_close),
        PAIR_TEST(dma_is_late_and_out_of_order),
        PAIR_TEST(a_fence_covers_only_what_its_mark_saw),
    };
    return cmocka_run_group_tests(tests, load_stand_in, NULL);
}
