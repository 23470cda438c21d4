#include "link/wire.h"

#include <unistd.h>

#include "base/util.h"
#include "unit.h"

/* A stream in memory that moves a few bytes at a time, and has room for little. */
static struct {
    uint8_t bytes[100];
    size_t length;
    uint64_t seed;
    int fd;
} stream;

static size_t some_of(size_t most)
{
    stream.seed = stream.seed * 6364136223846793005U + 1442695040888963407U;
    return most == 0 ? 0 : 1 + (size_t)(stream.seed >> 33) % most;
}

static int trickle_send(struct rp__link_socket *socket, const uint8_t *bytes, size_t length, int fd)
{
    (void)socket;
    pthread_testcancel(); /* as sendmsg() would */
    const size_t count = some_of(RP__MIN(length, sizeof stream.bytes - stream.length));
    if (count == 0)
        return RP_ERR_AGAIN;
    memcpy(stream.bytes + stream.length, bytes, count);
    stream.length += count;
    if (fd >= 0)
        stream.fd = dup(fd);
    return (int)count;
}

static int trickle_recv(struct rp__link_socket *socket, uint8_t *bytes, size_t length, int *fd)
{
    (void)socket;
    const size_t count = some_of(RP__MIN(length, stream.length));
    if (count == 0)
        return RP_ERR_AGAIN;
    memcpy(bytes, stream.bytes, count);
    stream.length -= count;
    memmove(stream.bytes, stream.bytes + count, stream.length);
    *fd = stream.fd;
    stream.fd = -1;
    return (int)count;
}

static const struct rp__link trickle = {.send = trickle_send, .recv = trickle_recv};
static struct rp__link_socket trickle_socket = {.link = &trickle};
static struct rp__wire sender;
static struct rp__wire receiver;

static int set_up(void **state)
{
    (void)state;
    stream.length = 0;
    stream.seed = 1;
    stream.fd = -1;
    rp__wire_init(&sender, &trickle_socket, 1 << 20);
    rp__wire_init(&receiver, &trickle_socket, 0);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    rp__wire_destroy(&sender);
    rp__wire_destroy(&receiver);
    return 0;
}

static rp_status deliver(struct rp__wire_message *message)
{
    rp_status status = rp__wire_receive(&receiver, message);
    while (status == RP_ERR_AGAIN && rp__wire_queued_bytes(&sender) != 0) {
        rp__wire_flush(&sender);
        status = rp__wire_receive(&receiver, message);
    }
    return status;
}

static void messages_survive_any_splitting(void **state)
{
    (void)state;
    static uint8_t body[RP__WIRE_BODY_MAX + 64];
    size_t lengths[64] = {0, RP__WIRE_BODY_MAX};
    for (size_t i = 0; i < sizeof body; i++)
        body[i] = (uint8_t)some_of(255);
    for (uint32_t i = 0; i < RP__COUNT(lengths); i++) {
        lengths[i] = i < 2 ? lengths[i] : some_of(i % 2 == 0 ? 20 : RP__WIRE_BODY_MAX);
        const rp_status status = rp__wire_send(&sender, i, body + i, lengths[i], -1);
        assert_true(status == RP_OK || status == RP_ERR_AGAIN);
    }
    struct rp__wire_message message;
    for (uint32_t i = 0; i < RP__COUNT(lengths); i++) {
        assert_ok(deliver(&message));
        assert_int_equal(message.type, i);
        assert_int_equal(message.length, lengths[i]);
        assert_memory_equal(message.body, body + i, lengths[i]);
    }
    assert_int_equal(deliver(&message), RP_ERR_AGAIN);
}

static void a_queued_descriptor_outlives_the_original(void **state)
{
    (void)state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    rp__wire_set_socket(&sender, NULL);
    assert_int_equal(rp__wire_send(&sender, 1, NULL, 0, ends[1]), RP_ERR_AGAIN);
    close(ends[1]);
    assert_int_equal(rp__wire_flush(&sender), RP_ERR_AGAIN);
    rp__wire_set_socket(&sender, &trickle_socket);
    struct rp__wire_message message;
    assert_ok(deliver(&message));
    const int fd = rp__wire_take_fd(&receiver);
    char letter = 'x';
    assert_int_equal(write(fd, "y", 1), 1);
    assert_int_equal(read(ends[0], &letter, 1), 1);
    assert_int_equal(letter, 'y');
    assert_int_equal(rp__wire_take_fd(&receiver), -1);
    close(fd);
    close(ends[0]);
}

static void limits_are_refused(void **state)
{
    (void)state;
    static const uint8_t body[RP__WIRE_BODY_MAX + 1];
    assert_int_equal(rp__wire_send(&sender, 1, body, sizeof body, -1), RP_ERR_LIMIT);
    struct rp__wire_message message;
    const struct rp__wire_header header = {.length = RP__WIRE_BODY_MAX + 1};
    memcpy(stream.bytes, &header, sizeof header);
    stream.length = sizeof header;
    assert_int_equal(deliver(&message), RP_ERR_PROTOCOL);
    rp_status status = RP_OK;
    for (int i = 0; i < 1000 && status != RP_ERR_QUEUE_FULL; i++)
        status = rp__wire_send(&sender, 1, body, RP__WIRE_BODY_MAX, -1);
    assert_int_equal(status, RP_ERR_QUEUE_FULL);
    assert_in_range(rp__wire_queued_bytes(&sender), 1, sender.queue_limit);
}

static void unclaimed_descriptors_are_refused(void **state)
{
    (void)state;
    struct rp__wire_message message;
    for (size_t i = 0; i <= RP__COUNT(receiver.fds); i++) {
        rp__wire_send(&sender, 1, NULL, 0, STDERR_FILENO);
        assert_int_equal(deliver(&message), i < RP__COUNT(receiver.fds) ? RP_OK : RP_ERR_PROTOCOL);
    }
}

static void *send_while_cancelled(void *finished)
{
    static const uint8_t body[1000];
    pthread_cancel(pthread_self());
    rp__wire_send(&sender, 1, body, sizeof body, -1);
    rp__wire_flush(&sender);
    *(bool *)finished = true;
    return NULL;
}

static void sending_is_no_cancellation_point(void **state)
{
    (void)state;
    pthread_t thread;
    bool finished = false;
    assert_int_equal(pthread_create(&thread, NULL, send_while_cancelled, &finished), 0);
    pthread_join(thread, NULL);
    assert_true(finished);
}

/* The queue never empties here, so it has to reuse the room of what has gone. */
static void a_steady_backlog_does_not_grow_the_queue(void **state)
{
    (void)state;
    struct rp__wire_message message;
    for (uint32_t i = 0; i < 10000; i++) {
        rp__wire_send(&sender, i, &i, sizeof i, -1);
        if (i < 50)
            continue;
        assert_ok(deliver(&message));
        assert_int_equal(message.type, i - 50);
        assert_memory_equal(message.body, &message.type, sizeof i);
    }
    assert_in_range(sender.queue_capacity, 1, 4096);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(messages_survive_any_splitting, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_queued_descriptor_outlives_the_original, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(sending_is_no_cancellation_point, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_steady_backlog_does_not_grow_the_queue, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(limits_are_refused, set_up, tear_down),
        cmocka_unit_test_setup_teardown(unclaimed_descriptors_are_refused, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
