/* Calls that are cancelled or interrupted while they block, and processes that are suspended. */
#include <pthread.h>

#include <sys/eventfd.h>
#include <unistd.h>

#include "party.h"

enum call { RECEIVE, LARGE_SEND, ACCEPT, CONNECT, WAIT_EVENT, CLOSE, CALLS };

struct blocked {
    enum call call;
    int interrupt_fd;
    const char *silent_address;
    uint8_t *data;
    int result;
};

static void *block(void *argument)
{
    struct blocked *blocked = argument;
    rp_channel *channel = NULL;
    rp_hub_event event;
    expect_ok(rp_interrupt_on(blocked->interrupt_fd));
    if (blocked->call == RECEIVE)
        blocked->result = rp_channel_recv(me.channel, blocked->data, MIB, RP_FOREVER);
    else if (blocked->call == LARGE_SEND)
        blocked->result = rp_channel_send(me.channel, blocked->data, MIB, RP_FOREVER);
    else if (blocked->call == ACCEPT)
        blocked->result = rp_channel_accept(me.acceptor, &channel, RP_FOREVER);
    else if (blocked->call == CONNECT)
        blocked->result = rp_channel_connect(me.hub, blocked->silent_address, &channel, RP_FOREVER);
    else if (blocked->call == WAIT_EVENT)
        blocked->result = rp_hub_wait_event(me.hub, &event, RP_FOREVER);
    else
        blocked->result = rp_channel_close(me.channel, RP_FOREVER);
    return NULL;
}

/* Whether the thread is asleep by then or still on its way, the result must be the same. */
static void end_call(struct blocked *blocked)
{
    pthread_t thread;
    void *outcome = NULL;
    eventfd_t count = 0;
    expect(pthread_create(&thread, NULL, block, blocked) == 0);
    sleep_us(1000 * (int64_t)QUIET_MS);
    if (blocked->interrupt_fd >= 0) {
        expect(eventfd_write(blocked->interrupt_fd, 1) == 0 && pthread_join(thread, NULL) == 0);
        expect(eventfd_read(blocked->interrupt_fd, &count) == 0);
        expect_equal(blocked->result, RP_ERR_CANCELED);
    } else {
        expect(pthread_cancel(thread) == 0 && pthread_join(thread, &outcome) == 0);
        expect(outcome == PTHREAD_CANCELED);
    }
}

static void blocked_calls_end(const void *interrupts)
{
    struct side *peer = pair_up(&(struct setup){.accept_here = true, .attr.window = 2});
    rp_listener *silent = NULL;
    char address[RP_ADDRESS_MAX];
    test_address(address, 0);
    expect_ok(rp_listen(side_here()->device, address, NULL, &silent));
    keep(KEPT_LISTENER, silent);
    struct blocked blocked = {.interrupt_fd = interrupts != NULL ? eventfd(0, EFD_CLOEXEC) : -1,
                              .silent_address = rp_listener_address(silent),
                              .data = memory_get(MIB, true)};
    struct parcel parcel = {.length = 100, .count = 4};
    for (blocked.call = RECEIVE; blocked.call < CALLS; blocked.call++) {
        suite_step("call %d", (int)blocked.call);
        /* Two of these cannot go before the peer reads, so a close has to wait. */
        send_parcel(&parcel);
        if (blocked.call != CLOSE)
            SIDE_CALL(peer, expect_parcel, &parcel);
        end_call(&blocked);
        if (blocked.call != CLOSE) {
            SIDE_CALL(peer, send_parcel, &parcel);
            expect_parcel(&parcel);
        }
    }
    me.channel = NULL;
    SIDE_CALL(peer, expect_parcel, &parcel);
    await_dump("channels 0 of");
    memory_put(blocked.data, true);
    if (interrupts != NULL)
        close(blocked.interrupt_fd);
    part(peer);
}

static void *receive_into(void *data)
{
    return rp_channel_recv(me.channel, data, MIB, RP_FOREVER) == MIB ? data : NULL;
}

/* The thread is cancelled while the device reads into its buffer. */
static void cancelled_receive_loses_nothing(const void *unused)
{
    (void)unused;
    need_faults();
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = MIB, .tag = 6, .from_hub = true};
    const rp_fault fault = {.size = sizeof fault, .kind = RP_FAULT_DELAY_READS, .delay_us = 30000};
    uint8_t *data = memory_get(MIB, true);
    pthread_t thread;
    void *outcome = NULL;
    expect_ok(rp_fault_inject(my_info().device_name, &fault));
    side_start(peer, send_parcel, &parcel, sizeof parcel);
    expect_equal(rp_channel_peek(me.channel, PATIENCE_MS), MIB);
    expect(pthread_create(&thread, NULL, receive_into, data) == 0);
    sleep_us(1000 * (int64_t)QUIET_MS);
    expect(pthread_cancel(thread) == 0 && pthread_join(thread, &outcome) == 0);
    rp_fault_clear(NULL);
    /* Only a badly stalled machine lets the read win. */
    if (outcome == PTHREAD_CANCELED)
        expect_parcel(&parcel);
    else
        expect(outcome == data && matches(data, MIB, parcel.tag, 0));
    side_finish(peer, &parcel, sizeof parcel);
    memory_put(data, true);
    part(peer);
}

static int lose_path_and_hurry(void *args)
{
    cut_path(NULL);
    shorten_failover(*(const int *)args);
    return RP_OK;
}

static int await_path(void *unused)
{
    (void)unused;
    await_event(RP_HUB_PATH_UP);
    return RP_OK;
}

/* Both ends are suspended in mid-failover, for longer than it may take. */
static void suspension_is_not_held_against_the_peer(const void *unused)
{
    (void)unused;
    struct side *server = side_spawn();
    struct side *client = side_spawn();
    struct setup setup = {0};
    int failover_ms = scaled_ms(1500);
    expect_ok(SIDE_CALL(server, party_listen, &setup));
    expect_ok(SIDE_CALL(client, party_open, &setup));
    expect_ok(SIDE_CALL(client, party_connect, &setup));
    expect_ok(SIDE_CALL(server, party_accept, &setup));
    side_stop(client);
    SIDE_CALL(server, lose_path_and_hurry, &failover_ms);
    side_stop(server);
    sleep_us(1000 * (int64_t)failover_ms);
    side_continue(server);
    side_continue(client);
    side_call(server, await_path, NULL, 0);
    side_call(client, party_leave, NULL, 0);
    side_call(server, party_leave, NULL, 0);
}

void add_thread_cases(void)
{
    suite_add("threads.blocked_calls_end/cancelled", blocked_calls_end, NULL);
    suite_add("threads.blocked_calls_end/interrupted", blocked_calls_end, "interrupted");
    CASE("threads", cancelled_receive_loses_nothing);
    CASE("threads", suspension_is_not_held_against_the_peer);
}
