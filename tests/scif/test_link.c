/* The SCIF link against the stand-in, which it loads as it would the real library. */
#include "scif/pair.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"
#include "link/listener.h"

#define assert_fails(call, status, words)                                   \
    do {                                                                    \
        assert_int_equal(call, status);                                     \
        if (strstr(rp_last_error(), words) == NULL)                         \
            fail_msg("\"%s\" does not say \"%s\"", rp_last_error(), words); \
    } while (0)

static const struct rp__link *const scif = &rp__scif_link;
static uint8_t pattern[SEGMENT_SIZE];
static uint8_t scratch[SEGMENT_SIZE];

static uint32_t next_random(void)
{
    static uint64_t seed = 1;
    seed = seed * UINT64_C(6364136223846793005) + 1;
    return (uint32_t)(seed >> 33);
}

static void a_missing_driver_is_named(void **state)
{
    (void)state;
    uint32_t node = 9;
    struct rp__link_address address = {0};
    struct rp__link_socket *listener = NULL;
    setenv("SCIF_STAND_IN_DRIVER", "missing", 1);
    assert_fails(scif->probe(&node), RP_ERR_NO_DEVICE, "driver is missing");
    setenv("SCIF_STAND_IN_DRIVER", "denied", 1);
    assert_fails(scif->probe(&node), RP_ERR_PERMISSION, "udev");
    setenv("SCIF_STAND_IN_DRIVER", "mismatched", 1);
    assert_fails(scif->listen(&address, &listener), RP_ERR_NO_DEVICE, "different releases");
    unsetenv("SCIF_STAND_IN_DRIVER");
    assert_int_equal(scif->probe(&node), RP_OK);
    assert_int_equal(node, 0);
}

/* The node, or a status. */
static int resolve(const char *text, bool passive)
{
    struct rp__address address;
    assert_int_equal(rp__address_parse(text, passive, &address), RP_OK);
    const rp_status status = scif->look_up(NULL, &address);
    return status == RP_OK ? (int)address.node : status;
}

static void hosts_are_node_numbers(void **state)
{
    (void)state;
    setenv("SCIF_STAND_IN_NODE", "2", 1);
    assert_int_equal(resolve("3:2000", false), 3);
    assert_int_equal(resolve("*:0", true), 2);
    assert_int_equal(resolve("2:0", true), 2);
    assert_int_equal(resolve("localhost:2000", false), 2);
    assert_fails(resolve("1:0", true), RP_ERR_UNREACHABLE, "this is node 2");
    assert_fails(resolve("65538:2000", false), RP_ERR_UNREACHABLE, "not online");
    assert_fails(resolve("10.0.0.1:2000", false), RP_ERR_BAD_ADDRESS, "node number");
    unsetenv("SCIF_STAND_IN_NODE");
    char text[RP_ADDRESS_MAX];
    rp__link_format(&(struct rp__link_address){.node = 1, .port = 2000}, text);
    assert_string_equal(text, "1:2000");
}

static void ends_know_their_peers_and_close_on_exec(void **state)
{
    const struct pair *pair = *state;
    assert_int_equal(pair->host->node, 1);
    assert_int_equal(pair->card->node, 0);
    assert_false(pair->host->has_credentials);
    assert_int_equal(fcntl(pair->host->fd, F_GETFD), FD_CLOEXEC);
    assert_int_equal(fcntl(pair->card->fd, F_GETFD), FD_CLOEXEC);
    assert_null(scif->process);
    assert_int_equal(scif->send(pair->card, scratch, 1, pair->segment.fd), RP_ERR_UNSUPPORTED);
}

static rp_status try_dial(uint32_t node, uint64_t port)
{
    struct rp__link_socket *socket = NULL;
    rp_status status = scif->dial(&(struct rp__link_address){.node = node, .port = port}, &socket);
    if (status == RP_OK)
        status = await_dial(socket);
    close_end(&socket);
    return status;
}

static int deny_port(int endpoint, uint16_t port)
{
    (void)endpoint;
    (void)port;
    errno = EACCES;
    return -1;
}

static void each_failure_to_meet_has_its_status(void **state)
{
    struct pair *pair = *state;
    struct rp__link_socket *socket = NULL;
    assert_int_equal(scif->accept(pair->listener, &socket), RP_ERR_AGAIN);
    assert_fails(scif->listen(&pair->address, &socket), RP_ERR_ADDRESS_IN_USE, "in use");
    assert_fails(try_dial(2, pair->address.port), RP_ERR_REFUSED, "nothing listens");
    assert_fails(try_dial(9, 2000), RP_ERR_UNREACHABLE, "node 9 is not online");
    assert_fails(try_dial(0, UINT64_C(1) << 62), RP_ERR_UNREACHABLE, "not the address");

    struct rp__link_address address = {.port = RP__LINK_PRIVATE_PORT};
    assert_int_equal(scif->listen(&address, &socket), RP_OK);
    assert_in_range(address.port, 49152, 65535);
    close_end(&socket);
    address.port = 70000;
    assert_fails(scif->listen(&address, &socket), RP_ERR_BAD_ADDRESS, "65535");
    address.port = 68;
    rp__scif.scif_bind = deny_port; /* as it is for all but root */
    assert_fails(scif->listen(&address, &socket), RP_ERR_PERMISSION, "CAP_SYS_ADMIN");
}

static void the_stream_survives_partial_sends(void **state)
{
    const struct pair *pair = *state;
    size_t sent = 0;
    size_t received = 0;
    unsigned stalls = 0;
    int fd = 0;
    assert_int_equal(scif->recv(pair->host, scratch, 1, &fd), RP_ERR_AGAIN);
    while (received < SEGMENT_SIZE) {
        const int moved = sent < SEGMENT_SIZE
                              ? scif->send(pair->card, pattern + sent, SEGMENT_SIZE - sent, -1)
                              : RP_ERR_AGAIN;
        if (moved > 0) {
            sent += (size_t)moved;
            continue;
        }
        assert_int_equal(moved, RP_ERR_AGAIN);
        stalls++;
        const int got = scif->recv(pair->host, scratch + received, 1 + next_random() % 5000, &fd);
        assert_true(got > 0);
        assert_int_equal(fd, -1);
        received += (size_t)got;
    }
    assert_true(stalls >= SEGMENT_SIZE / 4095);
    assert_memory_equal(scratch, pattern, SEGMENT_SIZE);
}

/* Whether a write, then a read, is complete on return and touches nothing beside its range. */
static bool copies_land(const struct pair *pair, size_t offset, size_t skew, size_t length)
{
    uint8_t *remote = pair->segment.base + offset;
    memset(remote - 1, 0, length + 2);
    memset(scratch, 0, skew + length + 1);
    assert_int_equal(scif->memory->write(&pair->mapping, offset, pattern + skew, length), RP_OK);
    const bool written = memcmp(remote, pattern + skew, length) == 0;
    assert_int_equal(scif->memory->read(&pair->mapping, offset, scratch + skew, length), RP_OK);
    return written && memcmp(scratch + skew, pattern + skew, length) == 0 && remote[-1] == 0 &&
           remote[length] == 0 && scratch[skew + length] == 0;
}

static struct rp__scif_library real;
static size_t dma_bytes;

static int write_whole_lines(int endpoint, void *addr, size_t length, off_t offset, int flags)
{
    if ((flags & SCIF_RMA_USECPU) == 0) {
        assert_int_equal(offset % RP__CACHE_LINE, 0);
        assert_int_equal(length % RP__CACHE_LINE, 0);
        dma_bytes += length;
    }
    return real.scif_vwriteto(endpoint, addr, length, offset, flags);
}

static void copies_land_at_any_size_and_dma_gets_whole_lines(void **state)
{
    real = rp__scif;
    rp__scif.scif_vwriteto = write_whole_lines;
    size_t bytes = 0;
    for (size_t length = 0; length <= 1200; length++)
        assert_true(copies_land(*state, 1 + length % 130, length % 7, length));
    for (int round = 0; round < 200; round++) {
        const size_t length = next_random() % (SEGMENT_SIZE / 2);
        assert_true(copies_land(*state, 1 + next_random() % 9000, next_random() % 64, length));
        bytes += length;
    }
    assert_true(dma_bytes > bytes / 100 * 99);
}

static int skip_fence(int endpoint, int mark)
{
    (void)endpoint;
    (void)mark;
    return 0;
}

static void without_its_fence_the_link_fails_that_test(void **state)
{
    assert_true(copies_land(*state, 64, 0, 8192));
    rp__scif.scif_fence_wait = skip_fence;
    assert_false(copies_land(*state, 64, 0, 8192));
}

static void a_false_ticket_is_refused(void **state)
{
    struct pair *pair = *state;
    const uint64_t token = pair->ticket.token;
    const struct {
        uint64_t token;
        size_t size;
    } lies[] = {{token, SEGMENT_SIZE + 1}, {token + 1, 4096},  {token, 0},
                {token, SIZE_MAX},         {UINT64_MAX, 4096}, {0, 4096}};
    struct rp__link_mapping mapping;
    for (size_t i = 0; i < RP__COUNT(lies); i++) {
        const struct rp__link_ticket ticket = {.token = lies[i].token, .fd = -1};
        assert_int_equal(scif->memory->map(pair->card, &ticket, lies[i].size, &mapping),
                         RP_ERR_PROTOCOL);
    }
    mapping = pair->mapping;
    scif->memory->unshare(pair->host, token, SEGMENT_SIZE);
    scif->memory->unmap(&pair->mapping);
    assert_fails(scif->memory->write(&mapping, 0, pattern, 8192), RP_ERR_PROTOCOL, "withdrawn");
    assert_int_equal(scif->memory->map(pair->card, &pair->ticket, 4096, &mapping), RP_ERR_PROTOCOL);
}

static void a_mapping_can_be_the_local_side_of_a_copy(void **state)
{
    const struct pair *pair = *state;
    const size_t part = SEGMENT_SIZE / 4;
    uint8_t *mapped = pair->mapping.base;
    memcpy(mapped, pattern, part);
    assert_int_equal(scif->memory->write(&pair->mapping, part, mapped, part), RP_OK);
    assert_int_equal(scif->memory->read(&pair->mapping, part, mapped + 3 * part, part), RP_OK);
    assert_memory_equal(pair->segment.base + 3 * part, pattern, part);
}

static void an_unanswered_dial_delays_no_other_and_no_close(void **state)
{
    const struct pair *pair = *state;
    struct rp__link_address deaf_address = {0};
    struct rp__link_socket *deaf = NULL;
    struct rp__link_socket *unanswered = NULL;
    struct rp__link_socket *dialled = NULL;
    struct rp__link_socket *accepted = NULL;
    assert_int_equal(scif->listen(&deaf_address, &deaf), RP_OK);
    assert_int_equal(scif->dial(&deaf_address, &unanswered), RP_OK);
    assert_int_equal(scif->finish_dial(unanswered), RP_ERR_AGAIN);
    await_events(deaf->fd, POLLIN);

    assert_int_equal(scif->dial(&pair->address, &dialled), RP_OK);
    assert_int_equal(scif->finish_dial(dialled), RP_ERR_AGAIN);
    await_events(pair->listener->fd, POLLIN);
    assert_int_equal(scif->accept(pair->listener, &accepted), RP_OK);
    assert_int_equal(await_dial(dialled), RP_OK);
    close_end(&accepted);
    close_end(&dialled);

    /* The abandoned request is still there, and ends as soon as it is accepted. */
    close_end(&unanswered);
    assert_int_equal(scif->accept(deaf, &accepted), RP_OK);
    await_events(accepted->fd, POLLIN);
    assert_int_equal(scif->recv(accepted, scratch, 1, &(int){0}), RP_ERR_DISCONNECTED);
    close_end(&accepted);
    close_end(&deaf);
}

static pthread_mutex_t loop_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__loop *loop;
static int done_fd; /* the loop's callbacks make it readable */

static int open_pair_and_loop(void **state)
{
    done_fd = eventfd(0, EFD_CLOEXEC);
    assert_int_equal(rp__loop_start(&loop_mutex, "test", &loop), RP_OK);
    return open_pair(state);
}

static int close_pair_and_loop(void **state)
{
    rp__loop_stop(loop);
    close(done_fd);
    return close_pair(state);
}

static void on_room(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    rp__loop_unwatch(loop, watch);
    eventfd_write(done_fd, 1);
}

static void the_loop_hears_of_room_to_send(void **state)
{
    const struct pair *pair = *state;
    static struct rp__watch watch;
    watch = (struct rp__watch){.fd = pair->host->fd, .ready = on_room};
    assert_int_equal(scif->send(pair->host, pattern, 8192, -1), 4095);
    pthread_mutex_lock(&loop_mutex);
    const rp_status status = rp__loop_watch(loop, &watch, EPOLLIN);
    rp__loop_rewatch(loop, &watch, EPOLLIN | EPOLLOUT);
    pthread_mutex_unlock(&loop_mutex);
    assert_int_equal(status, RP_OK);
    assert_int_equal(scif->recv(pair->card, scratch, 8192, &(int){0}), 4095);
    await_events(done_fd, POLLIN);
}

#define REFUSALS 3

static uint64_t attempt_times[REFUSALS + 1];
static size_t attempts;

static rp_status have_room_in_the_end(struct rp__link_listener *listener)
{
    (void)listener;
    attempt_times[RP__MIN(attempts, REFUSALS)] = rp__now_ns();
    return attempts++ < REFUSALS ? rp_fail(RP_ERR_NO_RESOURCES, "no room, on purpose") : RP_OK;
}

static rp_status on_accepted(struct rp__link_listener *listener, struct rp__link_socket *socket)
{
    scif->close(socket);
    rp__link_listener_close(listener);
    eventfd_write(done_fd, 1);
    return RP_OK;
}

static void a_listener_without_room_pauses_and_recovers(void **state)
{
    (void)state;
    static struct rp__link_listener listener = {.check_room = have_room_in_the_end,
                                                .accepted = on_accepted};
    struct rp__link_address address = {0};
    pthread_mutex_lock(&loop_mutex);
    const rp_status status = rp__link_listener_open(&listener, loop, scif, &address);
    pthread_mutex_unlock(&loop_mutex);
    assert_int_equal(status, RP_OK);
    assert_int_equal(try_dial(0, address.port), RP_OK);
    await_events(done_fd, POLLIN);
    for (size_t i = 0; i < REFUSALS; i++)
        assert_true(attempt_times[i + 1] - attempt_times[i] > 10 * RP__NS_PER_MS);
}

static int injected_error;

static off_t fail_register(int endpoint, void *addr, size_t length, off_t at, int prot, int flags)
{
    (void)endpoint, (void)addr, (void)length, (void)at, (void)prot, (void)flags;
    errno = injected_error;
    return -1;
}

static void pinning_limits_and_lost_cards_are_explained(void **state)
{
    struct pair *pair = *state;
    rp__scif.scif_register = fail_register;
    injected_error = ENOMEM;
    assert_fails(scif->memory->share(pair->host, &pair->segment, &pair->ticket), RP_ERR_NO_MEMORY,
                 "ulimit -l");
    injected_error = ENODEV;
    assert_fails(scif->memory->share(pair->host, &pair->segment, &pair->ticket),
                 RP_ERR_DISCONNECTED, "node 1 was lost");
}

/* Shares the pattern from node 3, then stops, as a process that makes no more calls. */
static void run_card(const struct rp__link_address *address)
{
    struct rp__link_socket *socket = NULL;
    struct rp__segment segment;
    struct rp__link_ticket ticket;
    setenv("SCIF_STAND_IN_NODE", "3", 1);
    if (scif->dial(address, &socket) == RP_OK && await_dial(socket) == RP_OK &&
        rp__segment_create("card", SEGMENT_SIZE, &segment) == RP_OK &&
        scif->memory->share(socket, &segment, &ticket) == RP_OK) {
        memcpy(segment.base, pattern, SEGMENT_SIZE);
        scif->send(socket, (const uint8_t *)&ticket.token, sizeof(ticket.token), -1);
        poll(NULL, 0, TIMEOUT_MS);
    }
    _exit(1);
}

static void another_process_is_read_until_it_dies(void **state)
{
    const struct pair *pair = *state;
    const pid_t child = fork();
    if (child == 0)
        run_card(&pair->address);
    struct rp__link_socket *socket = NULL;
    struct rp__link_ticket ticket = {0};
    struct rp__link_mapping mapping;
    await_events(pair->listener->fd, POLLIN);
    assert_int_equal(scif->accept(pair->listener, &socket), RP_OK);
    assert_int_equal(socket->node, 3);
    await_events(socket->fd, POLLIN);
    assert_int_equal(scif->recv(socket, (uint8_t *)&ticket.token, 8, &ticket.fd), 8);
    assert_int_equal(scif->memory->map(socket, &ticket, SEGMENT_SIZE, &mapping), RP_OK);
    memset(scratch, 0, SEGMENT_SIZE);
    assert_int_equal(scif->memory->read(&mapping, 0, scratch, SEGMENT_SIZE), RP_OK);
    assert_memory_equal(scratch, pattern, SEGMENT_SIZE);

    kill(child, SIGKILL);
    assert_int_equal(waitpid(child, NULL, 0), child);
    await_events(socket->fd, POLLIN);
    assert_int_equal(scif->recv(socket, scratch, 1, &ticket.fd), RP_ERR_DISCONNECTED);
    assert_int_equal(scif->send(socket, scratch, 1, -1), RP_ERR_DISCONNECTED);
    assert_int_equal(scif->memory->write(&mapping, 0, pattern, 8192), RP_ERR_DISCONNECTED);
    assert_int_equal(mapping.base[1], pattern[1]);
    scif->memory->unmap(&mapping);
    assert_int_equal(scif->memory->map(socket, &ticket, SEGMENT_SIZE, &mapping),
                     RP_ERR_DISCONNECTED);
    scif->close(socket);
}

int main(void)
{
    for (size_t i = 0; i < SEGMENT_SIZE; i++)
        pattern[i] = (uint8_t)(1 + next_random() % 255);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_missing_driver_is_named),
        cmocka_unit_test(hosts_are_node_numbers),
        PAIR_TEST(ends_know_their_peers_and_close_on_exec),
        PAIR_TEST(each_failure_to_meet_has_its_status),
        PAIR_TEST(the_stream_survives_partial_sends),
        PAIR_TEST(copies_land_at_any_size_and_dma_gets_whole_lines),
        PAIR_TEST(without_its_fence_the_link_fails_that_test),
        PAIR_TEST(a_false_ticket_is_refused),
        PAIR_TEST(a_mapping_can_be_the_local_side_of_a_copy),
        cmocka_unit_test_setup_teardown(the_loop_hears_of_room_to_send, open_pair_and_loop,
                                        close_pair_and_loop),
        cmocka_unit_test_setup_teardown(a_listener_without_room_pauses_and_recovers,
                                        open_pair_and_loop, close_pair_and_loop),
        PAIR_TEST(an_unanswered_dial_delays_no_other_and_no_close),
        PAIR_TEST(pinning_limits_and_lost_cards_are_explained),
        PAIR_TEST(another_process_is_read_until_it_dies),
    };
    return cmocka_run_group_tests(tests, load_stand_in, NULL);
}
