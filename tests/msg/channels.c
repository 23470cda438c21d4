/* Messages, connections, descriptors and hubs, when nothing goes wrong underneath. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "msg/channel.h"
#include "party.h"

static void send_to(struct side *peer, struct parcel parcel)
{
    side_start(peer, expect_parcel, &parcel, sizeof parcel);
    send_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
}

static void every_size(const void *unused)
{
    static const uint32_t lengths[] = {0,
                                       1,
                                       7,
                                       8,
                                       16,
                                       17,
                                       32,
                                       33,
                                       8191,
                                       8192,
                                       8193,
                                       32 * KIB,
                                       32 * KIB - 1,
                                       256 * KIB,
                                       256 * KIB - 1,
                                       4 * MIB,
                                       4 * MIB + 1,
                                       9 * MIB};
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    for (uint32_t i = 0; i < 2 * COUNT_OF(lengths); i++) {
        suite_step("%u bytes", lengths[i / 2]);
        send_to(peer, (struct parcel){.length = lengths[i / 2], .tag = i, .from_hub = i % 2});
    }
    expect_equal(my_info().resumes, 0);
    part(peer);
}

static void largest_message(const void *unused)
{
    (void)unused;
    if (getenv("RP_TEST_LARGE") == NULL)
        skip_because("it needs 2 GiB of memory; set RP_TEST_LARGE=1");
    struct side *peer = pair_up(&(struct setup){0});
    send_to(peer, (struct parcel){.length = RP_MESSAGE_MAX});
    part(peer);
}

static uint64_t zero_copy_bytes_for(struct side *peer, uint32_t length, bool from_hub)
{
    const uint64_t before = my_info().zero_copy_sent;
    send_to(peer, (struct parcel){.length = length, .from_hub = from_hub});
    return my_info().zero_copy_sent - before;
}

static void zero_copy_thresholds(const void *unused)
{
    (void)unused;
    const bool lends = device_has(RP_CAP_REMOTE_REGISTERED);
    struct side *peer = pair_up(&(struct setup){0});
    expect_equal(zero_copy_bytes_for(peer, 32 * KIB - 1, true), 0);
    expect_equal(zero_copy_bytes_for(peer, 32 * KIB, true), 32 * KIB);
    expect_equal(zero_copy_bytes_for(peer, 256 * KIB - 1, false), 0);
    expect_equal(zero_copy_bytes_for(peer, 256 * KIB, false), lends ? 256 * KIB : 0);
    part(peer);

    peer = pair_up(&(struct setup){.attr.zero_copy_threshold = 1000});
    expect_equal(zero_copy_bytes_for(peer, 999, true), 0);
    expect_equal(zero_copy_bytes_for(peer, 1000, true), 1000);
    expect_equal(zero_copy_bytes_for(peer, 1000, false), lends ? 1000 : 0);
    part(peer);

    peer = pair_up(&(struct setup){.attr.zero_copy_threshold = 1});
    uint8_t *tiny = memory_get(32, true);
    expect_ok(rp_channel_start_send(me.channel, tiny, 32));
    expect_ok(rp_channel_finish(me.channel, RP_SENDING));
    memory_put(tiny, true);
    part(peer);
}

static void hub_memory(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = 64 * KIB};
    uint8_t *data = memory_get(2 * parcel.length, false);
    expect_ok(rp_hub_register(me.hub, data, 2 * parcel.length));
    expect_status(rp_hub_register(me.hub, data + 5, 1), RP_ERR_BUSY);
    expect_status(rp_hub_register(me.hub, data, 0), RP_ERR_INVALID);
    expect_status(rp_hub_free(me.hub, data + 1), RP_ERR_NOT_FOUND);
    void *none = NULL;
    expect_status(rp_hub_alloc(me.hub, 0, &none), RP_ERR_INVALID);

    fill(data + 3, parcel.length, 0, 0);
    expect_ok(rp_channel_start_send(me.channel, data + 3, parcel.length));
    expect_status(rp_hub_free(me.hub, data), RP_ERR_BUSY);
    SIDE_CALL(peer, expect_parcel, &parcel);
    expect(polls(rp_channel_fd(me.channel), POLLOUT, PATIENCE_MS));
    expect_ok(rp_channel_finish(me.channel, RP_SENDING));
    expect_equal(my_info().zero_copy_sent, device_has(RP_CAP_REMOTE_REGISTERED) ? 64 * KIB : 0);

    expect_status(rp_hub_close(me.hub), RP_ERR_BUSY);
    expect_mention("streams (1), acceptors (0) and pieces of hub memory (1)");
    expect_ok(rp_hub_free(me.hub, data));
    memory_put(data, false);
    part(peer);
}

static void short_buffer_loses_nothing(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    const uint32_t lengths[] = {20, 20 * KIB, MIB};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        struct parcel parcel = {.length = lengths[i], .tag = i, .from_hub = true};
        uint8_t small[19];
        expect_status(rp_channel_peek(me.channel, 0), RP_ERR_AGAIN);
        side_start(peer, send_parcel, &parcel, sizeof parcel);
        expect_status(rp_channel_recv(me.channel, small, sizeof small, PATIENCE_MS), RP_ERR_LIMIT);
        expect_equal(rp_channel_peek(me.channel, PATIENCE_MS), parcel.length);
        expect_parcel(&parcel);
        side_finish(peer, &parcel, sizeof parcel);
    }
    part(peer);
}

static void close_delivers_first(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = 100, .count = 20};
    SIDE_CALL(peer, send_parcel, &parcel);
    side_call(peer, party_leave, NULL, 0);
    side_exit(peer);
    expect_equal(my_info().state, RP_CHANNEL_CLOSED);
    expect_status(rp_channel_send(me.channel, "x", 1, 0), RP_ERR_DISCONNECTED);
    expect_parcel(&parcel);
    expect_status(rp_channel_recv(me.channel, NULL, 0, PATIENCE_MS), RP_ERR_DISCONNECTED);
    rp_hub_event event;
    expect_status(rp_hub_wait_event(me.hub, &event, QUIET_MS), RP_ERR_TIMEOUT);
    party_leave(NULL);
}

static void close_goes_on_in_the_background(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 4});
    struct parcel parcel = {.length = 100, .count = 8};
    send_parcel(&parcel);
    expect_status(rp_channel_close(me.channel, 0), RP_ERR_AGAIN);
    me.channel = NULL;
    SIDE_CALL(peer, expect_parcel, &parcel);
    await_dump("channels 0 of");
    part(peer);
}

static void descriptor_polls_like_a_socket(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    const int fd = rp_channel_fd(me.channel);
    struct parcel parcel = {.length = 10};
    expect(polls(fd, POLLOUT, 0) && !polls(fd, POLLIN, QUIET_MS));
    SIDE_CALL(peer, send_parcel, &parcel);
    expect(polls(fd, POLLIN, PATIENCE_MS));
    expect_parcel(&parcel);
    expect(!polls(fd, POLLIN, 0));

    parcel = (struct parcel){.length = RP_HUB_FRAME_SIZE, .count = 4};
    send_parcel(&parcel);
    expect(!polls(fd, POLLOUT, QUIET_MS));
    expect_status(rp_channel_send(me.channel, "x", 1, 0), RP_ERR_AGAIN);
    expect_status(rp_channel_send(me.channel, "x", 1, 2), RP_ERR_TIMEOUT);
    SIDE_CALL(peer, expect_parcel, &parcel);
    expect(polls(fd, POLLOUT, PATIENCE_MS));

    side_call(peer, party_close_channel, NULL, 0);
    expect(polls(fd, POLLIN, PATIENCE_MS));
    expect_status(rp_channel_recv(me.channel, NULL, 0, 0), RP_ERR_DISCONNECTED);
    part(peer);
}

static void large_messages_without_blocking(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = 5 * MIB, .from_hub = true};
    const int fd = rp_channel_fd(me.channel);
    uint8_t *data = memory_get(parcel.length, true);
    fill(data, parcel.length, 0, 0);
    expect_ok(rp_channel_send(me.channel, data, parcel.length, 0));
    memset(data, 0, parcel.length);
    expect_status(rp_channel_send(me.channel, data, parcel.length, 0), RP_ERR_AGAIN);
    expect_status(rp_channel_start_send(me.channel, data, 1), RP_ERR_AGAIN);
    SIDE_CALL(peer, expect_parcel, &parcel);

    side_start(peer, send_parcel, &parcel, sizeof parcel);
    int result = RP_ERR_AGAIN;
    while (result == RP_ERR_AGAIN && polls(fd, POLLIN, PATIENCE_MS))
        result = rp_channel_recv(me.channel, data, parcel.length, 0);
    expect(result == (int)parcel.length && matches(data, parcel.length, 0, 0));
    side_finish(peer, &parcel, sizeof parcel);

    parcel.tag = 1;
    expect_status(rp_channel_finish(me.channel, RP_RECEIVING), RP_ERR_STATE);
    expect_ok(rp_channel_start_recv(me.channel, data, parcel.length));
    expect_status(rp_channel_start_recv(me.channel, data, parcel.length), RP_ERR_AGAIN);
    expect_status(rp_channel_finish(me.channel, RP_RECEIVING), RP_ERR_AGAIN);
    SIDE_CALL(peer, send_parcel, &parcel);
    expect(polls(fd, POLLIN, PATIENCE_MS) && matches(data, parcel.length, 1, 0));
    expect_equal(rp_channel_finish(me.channel, RP_RECEIVING), parcel.length);
    /* The proxy gives no remote write on heap memory, where the first message was collected. */
    if (device_has(RP_CAP_READ_TO_LOCAL) || device_has(RP_CAP_REMOTE_REGISTERED))
        expect_equal(my_info().zero_copy_received, 2 * parcel.length);
    else
        expect_equal(my_info().zero_copy_received, parcel.length);
    memory_put(data, true);
    part(peer);
}

static void connecting(const void *unused)
{
    (void)unused;
    struct setup setup = {.backlog = 1};
    party_listen(&setup);
    const int fd = rp_acceptor_fd(me.acceptor);
    rp_channel *accepted = NULL;
    rp_stream *stream = NULL;
    expect_status(rp_channel_accept(me.acceptor, &accepted, 0), RP_ERR_AGAIN);
    expect_status(rp_channel_accept(me.acceptor, &accepted, 1), RP_ERR_TIMEOUT);
    expect_status(rp_stream_accept(me.acceptor, &stream, 0), RP_ERR_INVALID);
    expect_status(rp_stream_connect(me.hub, setup.address, &stream, PATIENCE_MS), RP_ERR_REJECTED);
    expect_mention("asks for a stream");
    expect(!polls(fd, POLLIN, 0));

    expect_ok(rp_channel_connect(me.hub, setup.address, &me.channel, 0));
    expect(polls(rp_channel_fd(me.channel), POLLOUT, PATIENCE_MS) &&
           polls(fd, POLLIN, PATIENCE_MS));
    expect_status(rp_channel_connect(me.hub, setup.address, &accepted, PATIENCE_MS),
                  RP_ERR_REJECTED);
    expect_mention("backlog");
    expect_ok(rp_channel_accept(me.acceptor, &accepted, 0));
    expect(!polls(fd, POLLIN, 0));

    rp_channel_info far = {.size = sizeof far};
    const rp_channel_info near = my_info();
    expect_ok(rp_channel_query(accepted, &far));
    expect(near.id == far.id && near.state == RP_CHANNEL_UP && near.credits == 32);
    expect(strcmp(near.peer_address, setup.address) == 0);
    expect(strcmp(near.local_address, far.peer_address) == 0);
    expect(strcmp(near.device_name, side_here()->info.name) == 0);

    rp_channel *late = NULL;
    expect_ok(rp_acceptor_close(me.acceptor));
    me.acceptor = NULL;
    expect_status(rp_channel_connect(me.hub, setup.address, &late, PATIENCE_MS), RP_ERR_REJECTED);
    expect_mention("has closed");
    expect_ok(rp_channel_close(accepted, PATIENCE_MS));
    expect_status(rp_channel_connect(me.hub, setup.address, &late, PATIENCE_MS), RP_ERR_REFUSED);
    expect_ok(rp_channel_connect(me.hub, setup.address, &late, 0));
    expect_status(rp_channel_send(late, "x", 1, PATIENCE_MS), RP_ERR_REFUSED);
    expect_status(rp_channel_close(late, 0), RP_ERR_REFUSED);
    party_leave(NULL);
}

static void first_working_path_is_taken(const void *unused)
{
    (void)unused;
    struct setup setup = {0};
    party_listen(&setup);
    rp_acceptor *gone = NULL;
    char paths[512];
    test_address(paths, 0);
    expect_ok(rp_channel_listen(me.hub, paths, 0, &gone));
    snprintf(paths, sizeof paths, "%s,%s@%s", rp_acceptor_address(gone), side_here()->info.name,
             setup.address);
    expect_ok(rp_acceptor_close(gone));
    expect_ok(rp_channel_connect(me.hub, paths, &me.channel, PATIENCE_MS));
    expect(strcmp(my_info().peer_address, setup.address) == 0);
    expect_status(rp_channel_listen(me.hub, setup.address, 0, &gone), RP_ERR_ADDRESS_IN_USE);

    /* What was never accepted is closed in good order. */
    expect(polls(rp_acceptor_fd(me.acceptor), POLLIN, PATIENCE_MS));
    expect_ok(rp_acceptor_close(me.acceptor));
    me.acceptor = NULL;
    expect_status(rp_channel_peek(me.channel, PATIENCE_MS), RP_ERR_DISCONNECTED);
    party_leave(NULL);
}

static void path_attributes_reach_the_qp(const void *unused)
{
    (void)unused;
    struct side *peer =
        pair_up(&(struct setup){.attr = {.traffic_class = 104, .service_level = 3}});
    rp_qp_info qp = {.size = sizeof qp};
    expect_ok(rp_qp_query(me.channel->conn->qp, &qp));
    expect(qp.tuning.traffic_class == 104 && qp.tuning.service_level == 3);
    part(peer);
}

static void source_address(const void *unused)
{
    (void)unused;
    struct setup setup = {0};
    const char *host = getenv("RP_TEST_HOST");
    char devices[RP_NAME_MAX + RP_ADDRESS_MAX];
    rp_hub *hub = NULL;
    const bool can = device_has(RP_CAP_SOURCE_ADDRESS) && host != NULL;
    snprintf(devices, sizeof devices, "%s@%s", side_here()->info.name, can ? host : "127.0.0.1");
    if (!device_has(RP_CAP_SOURCE_ADDRESS)) {
        expect_status(rp_hub_open(devices, NULL, &hub), RP_ERR_UNSUPPORTED);
        return;
    }
    party_listen(&setup);
    expect_ok(rp_hub_open(devices, NULL, &hub));
    expect_ok(rp_channel_connect(hub, setup.address, &me.channel, PATIENCE_MS));
    const char *source = strchr(devices, '@') + 1;
    expect(strstr(my_info().local_address, source) != NULL);
    expect_ok(party_close_channel(NULL));
    expect_ok(rp_hub_close(hub));
    party_leave(NULL);
}

static void forked_child_leaves_the_parent_alone(const void *unused)
{
    (void)unused;
    struct setup setup = {.accept_here = true};
    struct side *peer = pair_up(&setup);
    const pid_t child = fork();
    if (child == 0)
        _exit(rp_acceptor_close(me.acceptor) != RP_ERR_STATE ||
              rp_channel_close(me.channel, 0) != RP_ERR_STATE ||
              rp_hub_close(me.hub) != RP_ERR_STATE);
    int status = -1;
    expect(waitpid(child, &status, 0) == child && status == 0);
    cut_path(NULL);
    await_event(RP_HUB_PATH_UP);
    send_to(peer, (struct parcel){.length = 1});
    part(peer);
}

static void bad_arguments(const void *unused)
{
    (void)unused;
    rp_hub *hub = NULL;
    const uint32_t size = sizeof(rp_hub_attr);
    expect_status(rp_hub_open("nothing", NULL, &hub), RP_ERR_NO_DEVICE);
    expect_status(rp_hub_open("shm,", NULL, &hub), RP_ERR_INVALID);
    expect_status(rp_hub_open("shm,shm", NULL, &hub), RP_ERR_INVALID);
    expect_status(rp_hub_open("shm@here", NULL, &hub), RP_ERR_BAD_ADDRESS);
    expect_status(rp_hub_open("@127.0.0.1", NULL, &hub), RP_ERR_INVALID);
    expect_status(rp_hub_open(NULL, &(rp_hub_attr){size, .traffic_class = 256}, &hub),
                  RP_ERR_INVALID);
    expect_status(rp_hub_open(NULL, &(rp_hub_attr){size, .service_level = 16}, &hub),
                  RP_ERR_INVALID);
    expect_status(rp_hub_open("a,b,c,d,e", NULL, &hub), RP_ERR_LIMIT);
    expect_status(rp_hub_open(NULL, &(rp_hub_attr){size, .flags = 1}, &hub), RP_ERR_INVALID);
    expect_status(rp_hub_open(NULL, &(rp_hub_attr){size, .window = 1025}, &hub), RP_ERR_LIMIT);
    expect_status(rp_hub_open(NULL, &(rp_hub_attr){size, .keepalive_ms = 7}, &hub), RP_ERR_INVALID);
    expect_status(rp_hub_open(NULL, &(rp_hub_attr){size, .spin_us = -2}, &hub), RP_ERR_INVALID);
    expect_status(rp_hub_open(NULL, &(rp_hub_attr){size, .max_channels = UINT32_MAX}, &hub),
                  RP_ERR_LIMIT);
    expect(hub == NULL && rp_hub_close(NULL) == RP_OK && rp_channel_close(NULL, 0) == RP_OK);
    expect(strcmp(rp_hub_event_name(RP_HUB_PATH_UP), "RP_HUB_PATH_UP") == 0);

    struct side *peer = pair_up(&(struct setup){0});
    rp_channel *other = NULL;
    expect_status(rp_channel_connect(me.hub, "", &other, 0), RP_ERR_BAD_ADDRESS);
    expect_status(rp_channel_connect(me.hub, "127.0.0.1", &other, 0), RP_ERR_BAD_ADDRESS);
    expect_status(rp_channel_connect(me.hub, "x@127.0.0.1:1", &other, 0), RP_ERR_NO_DEVICE);
    expect_status(rp_channel_connect(me.hub, NULL, &other, 0), RP_ERR_INVALID);
    expect_status(rp_channel_send(me.channel, "", RP_MESSAGE_MAX + 1, 0), RP_ERR_LIMIT);
    expect_status(rp_channel_send(me.channel, NULL, 1, 0), RP_ERR_INVALID);
    expect_status(rp_channel_send(me.channel, "x", 1, -2), RP_ERR_INVALID);
    expect_status(rp_channel_recv(me.channel, NULL, 1, 0), RP_ERR_INVALID);
    expect_status(rp_channel_recv(me.channel, NULL, 0, -2), RP_ERR_INVALID);
    expect_status(rp_channel_cancel(NULL, RP_SENDING), RP_ERR_INVALID);
    send_to(peer, (struct parcel){.length = 1});
    part(peer);
}

void add_channel_cases(void)
{
    CASE("channel", every_size);
    CASE("channel", largest_message);
    CASE("channel", zero_copy_thresholds);
    CASE("channel", hub_memory);
    CASE("channel", short_buffer_loses_nothing);
    CASE("channel", close_delivers_first);
    CASE("channel", close_goes_on_in_the_background);
    CASE("channel", descriptor_polls_like_a_socket);
    CASE("channel", large_messages_without_blocking);
    CASE("channel", connecting);
    CASE("channel", first_working_path_is_taken);
    CASE("channel", path_attributes_reach_the_qp);
    CASE("channel", source_address);
    CASE("channel", forked_child_leaves_the_parent_alone);
    CASE("channel", bad_arguments);
}
