/* Streams: socket-like reads and writes, half-close, epoll and hand-over. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "msg/acceptor.h"
#include "msg/progress.h"
#include "party.h"

static void partial_reads(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.stream = true});
    uint8_t data[100];
    expect_status(rp_stream_read(me.stream, data, sizeof data, 0), RP_ERR_AGAIN);
    expect_status(rp_stream_read(me.stream, data, sizeof data, 1), RP_ERR_TIMEOUT);
    expect_status(rp_stream_read(me.stream, data, 0, 0), RP_ERR_INVALID);
    expect_equal(rp_stream_write(me.stream, NULL, 0, 0), 0);
    SIDE_CALL(peer, send_parcel, (&(struct parcel){.length = 10}));
    SIDE_CALL(peer, send_parcel, (&(struct parcel){.length = 50, .offset = 10}));
    await_dump("#1(50)");
    expect_equal(rp_stream_read(me.stream, data, 3, 0), 3);
    expect_equal(rp_stream_read(me.stream, data + 3, sizeof data - 3, 0), 57);
    expect(matches(data, 60, 0, 0));
    part(peer);
}

static void partial_writes(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.stream = true, .attr.window = 2});
    uint8_t *data = memory_get(MIB, true);
    fill(data, MIB, 0, 0);
    struct parcel parcel = {.length = 4 * RP_HUB_FRAME_SIZE};
    expect_equal(rp_stream_write(me.stream, data, MIB, 0), parcel.length);
    expect_status(rp_stream_write(me.stream, data, MIB, 0), RP_ERR_AGAIN);
    expect_status(rp_stream_write(me.stream, data, MIB, 5), RP_ERR_TIMEOUT);
    SIDE_CALL(peer, expect_parcel, &parcel);
    memory_put(data, true);
    part(peer);
}

/* As with sockets, both sides may write a fair amount before either reads. */
static void writes_do_not_wait_for_a_reader(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.stream = true});
    struct parcel large = {.length = 128 * KIB, .from_hub = true};
    send_parcel(&large);
    SIDE_CALL(peer, send_parcel, &large);
    for (uint32_t i = 0; i < 5000; i++)
        send_parcel(&(struct parcel){.length = 1, .offset = large.length + i});
    expect_parcel(&large);
    large.length += 5000;
    SIDE_CALL(peer, expect_parcel, &large);
    part(peer);
}

static int drain_to_the_end(void *unused)
{
    uint8_t *data = memory_get(64 * KIB, true);
    int count = 0;
    for (uint64_t offset = 0;
         (count = expect_ok(rp_stream_read(me.stream, data, 64 * KIB, lending_timeout_ms()))) > 0;
         offset += (uint64_t)count)
        expect(matches(data, (size_t)count, 0, offset));
    memory_put(data, true);
    (void)unused;
    return RP_OK;
}

static void waiting_reader_gets_zero_copy(const void *unused)
{
    (void)unused;
    if (scaled_ms(1) != 1)
        skip_because("a round trip here can outlast the millisecond that a write waits");
    struct side *peer = pair_up(&(struct setup){.stream = true});
    side_start(peer, drain_to_the_end, NULL, 0);
    uint8_t *data = memory_get(128 * KIB, true);
    const int64_t deadline = now_ms() + PATIENCE_MS;
    for (uint64_t offset = 0; my_info().zero_copy_sent == 0; offset += 128 * KIB) {
        expect(now_ms() < deadline);
        fill(data, 128 * KIB, 0, offset);
        expect_equal(rp_stream_write(me.stream, data, 128 * KIB, lending_timeout_ms()), 128 * KIB);
    }
    expect_ok(rp_stream_shutdown(me.stream));
    side_finish(peer, NULL, 0);
    memory_put(data, true);
    part(peer);
}

static void half_close(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.stream = true, .attr.window = 2});
    struct parcel parcel = {.length = 3 * RP_HUB_FRAME_SIZE};
    uint8_t byte = 0;
    send_parcel(&parcel);
    expect_ok(rp_stream_shutdown(me.stream));
    expect_ok(rp_stream_shutdown(me.stream));
    expect_status(rp_stream_write(me.stream, "x", 1, 0), RP_ERR_STATE);
    cut_path(NULL);
    side_call(peer, drain_to_the_end, NULL, 0);
    SIDE_CALL(peer, send_parcel, &parcel);
    expect_parcel(&parcel);
    expect_status(rp_stream_read(me.stream, &byte, 1, 0), RP_ERR_AGAIN);
    expect_ok(side_call(peer, party_close_channel, NULL, 0));
    expect_equal(rp_stream_read(me.stream, &byte, 1, PATIENCE_MS), 0);
    part(peer);
}

static void edge_triggered_epoll(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.stream = true, .attr.window = 4});
    struct parcel parcel = {.length = 2 * MIB, .from_hub = true};
    const int set = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
    expect(epoll_ctl(set, EPOLL_CTL_ADD, expect_ok(rp_stream_fd(me.stream)), &event) == 0);
    uint8_t *data = memory_get(parcel.length, false);
    for (int writing = 0; writing < 2; writing++) {
        side_start(peer, writing ? expect_parcel : send_parcel, &parcel, sizeof parcel);
        for (uint32_t done = 0; done < parcel.length;) {
            const int count = writing
                                  ? rp_stream_write(me.stream, data + done, parcel.length - done, 0)
                                  : rp_stream_read(me.stream, data + done, parcel.length - done, 0);
            if (count == RP_ERR_AGAIN)
                expect(epoll_wait(set, &event, 1, PATIENCE_MS) == 1);
            else
                done += (uint32_t)expect_ok(count);
        }
        side_finish(peer, &parcel, sizeof parcel);
    }
    memory_put(data, false);
    close(set);
    part(peer);
}

/* Another process of the test finds the descriptor by this name. */
struct exported {
    char path[64];
    int fd;
};

static int export_stream(void *args)
{
    struct exported *exported = args;
    exported->fd = rp_stream_export(me.stream, PATIENCE_MS);
    if (exported->fd >= 0)
        me.stream = NULL;
    snprintf(exported->path, sizeof exported->path, "/proc/%d/fd/%d", getpid(), exported->fd);
    return exported->fd;
}

static int import_stream(void *args)
{
    const int fd = open(((struct exported *)args)->path, O_RDWR | O_CLOEXEC);
    expect(fd >= 0);
    const rp_status status = rp_stream_import(me.hub, fd, &me.stream);
    close(fd);
    return status;
}

static int close_exported(void *args)
{
    return close(((struct exported *)args)->fd);
}

static void pass(struct side *from, struct side *to)
{
    struct exported exported = {.fd = -1};
    expect_ok(SIDE_CALL(from, export_stream, &exported));
    expect_ok(SIDE_CALL(to, import_stream, &exported));
    expect_status(SIDE_CALL(from, import_stream, &exported), RP_ERR_PROTOCOL);
    SIDE_CALL(from, close_exported, &exported);
}

static void move_bytes(struct side *side, side_function *function, uint64_t *offset,
                       uint32_t length)
{
    struct parcel parcel = {.length = length, .offset = *offset};
    SIDE_CALL(side, function, &parcel);
    *offset += length;
}

/* The stream goes to and fro with bytes in every queue, and at last the other end moves too. */
static void hand_over(const void *argument)
{
    struct setup setup = {.stream = true, .accept_here = argument != NULL, .attr.window = 4};
    struct side *far = pair_up(&setup);
    struct side *owners[2] = {side_here(), side_spawn()};
    struct side *successor = side_spawn();
    expect_ok(SIDE_CALL(owners[1], party_open, &setup));
    expect_ok(SIDE_CALL(successor, party_open, &setup));
    uint64_t written[2] = {0};
    uint64_t read[2] = {0};
    for (int round = 0; round < 4; round++) {
        move_bytes(owners[round % 2], send_parcel, &written[0], 5 * RP_HUB_FRAME_SIZE + 1);
        move_bytes(far, send_parcel, &written[1], 5 * RP_HUB_FRAME_SIZE + 2);
        move_bytes(owners[round % 2], expect_parcel, &read[1], 1000);
        pass(owners[round % 2], owners[1 - round % 2]);
        if (round == 3) {
            pass(far, successor);
            side_call(far, party_leave, NULL, 0);
            side_exit(far);
            far = successor;
        }
        move_bytes(owners[1 - round % 2], expect_parcel, &read[1],
                   (uint32_t)(written[1] - read[1]));
        move_bytes(far, expect_parcel, &read[0], (uint32_t)(written[0] - read[0]));
    }
    side_call(owners[1], party_leave, NULL, 0);
    part(far);
}

/* The peer must not take the old owner's death for the stream's. */
static void old_owner_dies_before_the_import(const void *argument)
{
    struct setup setup = {.stream = true, .accept_here = argument != NULL};
    struct side *owner = pair_up(&setup);
    struct side *successor = side_spawn();
    struct exported exported = {.fd = -1};
    struct parcel parcel = {.length = 100};
    expect_ok(SIDE_CALL(successor, party_open, &setup));
    send_parcel(&parcel);
    expect_ok(SIDE_CALL(owner, export_stream, &exported));
    const int fd = open(exported.path, O_RDWR | O_CLOEXEC);
    side_kill(owner);
    await_event(RP_HUB_PATH_DOWN);
    await_dump("QPs 0 of");
    snprintf(exported.path, sizeof exported.path, "/proc/%d/fd/%d", getpid(), fd);
    expect_ok(SIDE_CALL(successor, import_stream, &exported));
    close(fd);
    SIDE_CALL(successor, expect_parcel, &parcel);
    part(successor);
}

static void hand_over_after_the_peer_closed(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.stream = true, .accept_here = true});
    SIDE_CALL(peer, send_parcel, (&(struct parcel){.length = 20 * KIB}));
    expect_ok(side_call(peer, party_close_channel, NULL, 0));
    pass(side_here(), peer);
    SIDE_CALL(peer, expect_parcel, (&(struct parcel){.length = 20 * KIB}));
    side_call(peer, drain_to_the_end, NULL, 0);
    part(peer);
}

static void failed_hand_over_loses_nothing(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.stream = true, .accept_here = true});
    struct parcel parcel = {.length = 100};
    SIDE_CALL(peer, send_parcel, &parcel);
    side_stop(peer);
    expect_status(rp_stream_export(me.stream, 5), RP_ERR_TIMEOUT);
    side_continue(peer);
    int fd = RP_ERR_AGAIN;
    for (const int64_t deadline = now_ms() + PATIENCE_MS; fd == RP_ERR_AGAIN && now_ms() < deadline;
         sleep_us(1000))
        fd = rp_stream_export(me.stream, 0);
    expect_ok(fd);
    me.stream = NULL;

    rp_hub *narrow = NULL;
    expect_ok(rp_hub_open(NULL, &(rp_hub_attr){sizeof(rp_hub_attr), .window = 1}, &narrow));
    expect_status(rp_stream_import(narrow, fd, &me.stream), RP_ERR_LIMIT);
    expect_ok(rp_hub_close(narrow));
    expect_status(rp_stream_import(me.hub, -1, &me.stream), RP_ERR_PROTOCOL);
    static uint8_t bytes[8 * KIB];
    const ssize_t size = pread(fd, bytes, sizeof bytes, 0);
    const int cut = memfd_create("cut", MFD_CLOEXEC);
    expect(size > 0 && write(cut, bytes, (size_t)size - 1) == size - 1);
    expect_status(rp_stream_import(me.hub, cut, &me.stream), RP_ERR_PROTOCOL);
    close(cut);

    expect_ok(rp_stream_import(me.hub, fd, &me.stream));
    close(fd);
    expect_parcel(&parcel);
    part(peer);
}

static bool knows_the_peers_port(void)
{
    struct rp__call call = rp__call_enter(me.hub, 0);
    const bool known = my_channel()->handover.has_port;
    rp__call_leave(&call);
    return known;
}

/* A test has only one address. So the port that was opened for a hand-over is put down to another
 * host, with a number at which nothing listens here. */
static int leave_the_port_behind(void *unused)
{
    char address[RP_ADDRESS_MAX];
    rp_acceptor *gone = NULL;
    test_address(address, 0);
    expect_ok(rp_stream_listen(me.hub, address, 0, &gone));
    const uint16_t port = rp__port_of(rp_acceptor_address(gone));
    expect_ok(rp_acceptor_close(gone));
    struct rp__call call = rp__call_enter(me.hub, 0);
    struct rp__paths *paths = &my_channel()->acceptor->paths;
    for (uint32_t i = 0; i < paths->count; i++)
        rp__with_port("127.0.0.2:0", port, paths->list[i].address);
    rp__call_leave(&call);
    (void)unused;
    return RP_OK;
}

static int listens_at_its_address(void *unused)
{
    char address[RP_ADDRESS_MAX];
    struct rp__call call = rp__call_enter(me.hub, 0);
    const char *listening = my_channel()->acceptor->paths.list[0].address;
    rp__with_port(my_channel()->route.local_address, rp__port_of(listening), address);
    const bool same = strcmp(address, listening) == 0;
    rp__call_leave(&call);
    (void)unused;
    return same;
}

/* An export that is given up leaves a port open, which a failover can make useless to the next. */
static void hand_over_after_the_address_changed(const void *unused)
{
    (void)unused;
    struct setup setup = {.stream = true, .accept_here = true};
    struct side *peer = pair_up(&setup);
    struct side *successor = side_spawn();
    struct parcel parcel = {.length = 100};
    expect_ok(SIDE_CALL(successor, party_open, &setup));
    side_stop(peer);
    expect_status(rp_stream_export(me.stream, 0), RP_ERR_AGAIN);
    side_continue(peer);
    for (const int64_t deadline = now_ms() + PATIENCE_MS; !knows_the_peers_port(); sleep_us(500))
        expect(now_ms() < deadline);

    side_call(peer, leave_the_port_behind, NULL, 0);
    cut_path(NULL);
    await_event(RP_HUB_PATH_UP);
    pass(side_here(), successor);
    expect(side_call(peer, listens_at_its_address, NULL, 0));
    SIDE_CALL(successor, send_parcel, &parcel);
    SIDE_CALL(peer, expect_parcel, &parcel);
    side_call(successor, party_leave, NULL, 0);
    part(peer);
}

void add_stream_cases(void)
{
    CASE("stream", partial_reads);
    CASE("stream", partial_writes);
    CASE("stream", writes_do_not_wait_for_a_reader);
    CASE("stream", waiting_reader_gets_zero_copy);
    CASE("stream", half_close);
    CASE("stream", edge_triggered_epoll);
    suite_add("stream.hand_over/opened", hand_over, NULL);
    suite_add("stream.hand_over/accepted", hand_over, "accepted");
    suite_add("stream.old_owner_dies_before_the_import/accepted", old_owner_dies_before_the_import,
              NULL);
    suite_add("stream.old_owner_dies_before_the_import/opened", old_owner_dies_before_the_import,
              "opened");
    CASE("stream", hand_over_after_the_peer_closed);
    CASE("stream", hand_over_after_the_address_changed);
    CASE("stream", failed_hand_over_loses_nothing);
}
