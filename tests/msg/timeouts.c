/* Calls keep their timeouts, and get their buffers back, when a peer or the daemon stops. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "daemon.h"
#include "party.h"

/* More than one segment. */
#define LENGTH (6 * MIB)
/* Long enough that a call lends its buffer at first. */
#define TIMEOUT_MS 80
/* A call that waits for a stopped daemon takes 10 s. */
#define OVERSTAY_MAX_MS scaled_ms(2000)

struct scene {
    bool stops_daemon; /* else the peer */
    bool sends;
    bool from_hub;
};

/* Joins this process, behind the daemon, to a peer that uses shm1 itself. */
static struct side *pair_up_through_daemon(void)
{
    struct setup setup = {.two_devices = true};
    const rp_hub_attr attr = {.size = sizeof attr,
                              .keepalive_ms = (uint32_t)(2 * PATIENCE_MS),
                              .failover_ms = (uint32_t)(2 * PATIENCE_MS)};
    struct side *peer = side_spawn();
    me = (struct party){0};
    expect_ok(rp_hub_open("proxy:shm1", &attr, &me.hub));
    expect_ok(rp_channel_listen(me.hub, "127.0.0.1:0", 0, &me.acceptor));
    snprintf(setup.address, sizeof setup.address, "shm1@%s", rp_acceptor_address(me.acceptor));
    expect_ok(SIDE_CALL(peer, party_open, &setup));
    expect_ok(SIDE_CALL(peer, party_connect, &setup));
    expect_ok(party_accept(&setup));
    return peer;
}

/* The peer's calls have no timeout, so it lends its buffer whenever this end lets it. An empty
 * message ends either loop, and the sender answers it with another. */
static int receive_until_told(void *unused)
{
    (void)unused;
    uint8_t *data = memory_get(LENGTH, true);
    for (uint64_t tag = 0; expect_ok(rp_channel_recv(me.channel, data, LENGTH, RP_FOREVER)) > 0;)
        expect(matches(data, LENGTH, tag++, 0));
    memory_put(data, true);
    return RP_OK;
}

static int send_until_told(void *unused)
{
    (void)unused;
    uint8_t *data = memory_get(LENGTH, true);
    for (uint64_t tag = 0; rp_channel_recv(me.channel, NULL, 0, 0) == RP_ERR_AGAIN; tag++) {
        fill(data, LENGTH, tag, 0);
        expect_ok(rp_channel_send(me.channel, data, LENGTH, RP_FOREVER));
    }
    memory_put(data, true);
    return rp_channel_send(me.channel, NULL, 0, RP_FOREVER);
}

/* Makes one call for the message `*tag`, and says whether that moved it. */
static bool transfer(const struct scene *scene, uint8_t *data, uint64_t *tag)
{
    if (scene->sends)
        fill(data, LENGTH, *tag, 0);
    const int64_t due = now_ms() + TIMEOUT_MS;
    const int result = scene->sends ? rp_channel_send(me.channel, data, LENGTH, TIMEOUT_MS)
                                    : rp_channel_recv(me.channel, data, LENGTH, TIMEOUT_MS);
    expect(now_ms() - due < OVERSTAY_MAX_MS);
    if (result != RP_ERR_TIMEOUT) {
        expect_ok(result);
        expect(scene->sends || (result == (int)LENGTH && matches(data, LENGTH, *tag, 0)));
        ++*tag;
    }
    scribble(data, LENGTH);
    return result != RP_ERR_TIMEOUT;
}

struct stopper {
    pid_t pid;
    uint32_t delay_us;
    atomic_bool done;
};

static void *stop_soon(void *argument)
{
    struct stopper *stopper = argument;
    sleep_us(stopper->delay_us);
    process_stop(stopper->pid);
    stopper->done = true;
    return NULL;
}

static void stop_in_mid_traffic(const void *argument)
{
    const struct scene *scene = argument;
    need_local_peers();
    const pid_t daemon_pid = scene->stops_daemon ? daemon_start("delay_reads=10ms") : 0;
    struct side *peer =
        scene->stops_daemon ? pair_up_through_daemon() : pair_up(&(struct setup){0});
    /* Slow reads make it likely that the stop comes during one. */
    if (device_has(RP_CAP_FAULTS) && (scene->sends || !scene->stops_daemon))
        expect_ok(SIDE_CALL(scene->sends ? peer : side_here(), delay_reads, &(uint64_t){10000}));
    uint8_t *during = memory_get(LENGTH, scene->from_hub);
    uint8_t *after = memory_get(LENGTH, scene->from_hub);
    uint64_t dice = suite_options.seed;
    uint64_t tag = 0;
    side_start(peer, scene->sends ? receive_until_told : send_until_told, NULL, 0);
    for (uint32_t round = 0; round < rounds(3); round++) {
        suite_step("round %u", round);
        struct stopper stopper = {.pid = scene->stops_daemon ? daemon_pid : peer->pid,
                                  .delay_us = random_below(&dice, 40000)};
        pthread_t thread;
        expect(pthread_create(&thread, NULL, stop_soon, &stopper) == 0);
        while (transfer(scene, during, &tag) || !stopper.done)
            continue;
        pthread_join(thread, NULL);
        process_continue(stopper.pid);
        for (const uint64_t goal = tag + 2; tag < goal;)
            transfer(scene, after, &tag);
        expect(is_scribbled(during, LENGTH));
    }
    expect_ok(rp_channel_send(me.channel, NULL, 0, 3 * PATIENCE_MS));
    while (!scene->sends && expect_ok(rp_channel_recv(me.channel, after, LENGTH, PATIENCE_MS)) > 0)
        expect(matches(after, LENGTH, tag++, 0));
    expect_ok(side_finish(peer, NULL, 0));
    rp_fault_clear(NULL);
    memory_put(during, scene->from_hub);
    memory_put(after, scene->from_hub);
    part(peer);
    if (scene->stops_daemon) {
        process_kill(daemon_pid);
        daemon_clean_up();
    }
}

/* The read lands in the channel's own copy, so a close has no buffer to wait for. */
static void close_leaves_a_read_behind(const void *unused)
{
    (void)unused;
    const pid_t daemon_pid = daemon_start("delay_reads=300ms");
    struct side *peer = pair_up_through_daemon();
    struct parcel parcel = {.length = LENGTH, .from_hub = true};
    uint8_t *data = memory_get(parcel.length, false);
    side_start(peer, send_parcel, &parcel, sizeof parcel);
    expect_equal(rp_channel_peek(me.channel, PATIENCE_MS), parcel.length);
    expect_status(rp_channel_recv(me.channel, data, parcel.length, 0), RP_ERR_AGAIN);
    for (const int64_t deadline = now_ms() + PATIENCE_MS; my_info().zero_copy_received == 0;
         sleep_us(1000))
        expect(now_ms() < deadline);
    sleep_us(50000); /* for the second segment's read to be posted */
    side_stop(peer);
    process_stop(daemon_pid);
    const int64_t due = now_ms() + TIMEOUT_MS;
    expect_status(rp_channel_close(me.channel, TIMEOUT_MS), RP_ERR_TIMEOUT);
    expect(now_ms() - due < OVERSTAY_MAX_MS);
    me.channel = NULL;
    memory_put(data, false);
    side_kill(peer);
    process_kill(daemon_pid);
    party_leave(NULL);
    daemon_clean_up();
}

/* A read could not have its grace within the timeout, so it never starts. Otherwise the one here,
 * which is held back, would cost the channel its QP. */
static void short_timeout_lends_nothing(const void *argument)
{
    need_faults();
    const bool sends = argument != NULL;
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = MIB, .tag = 7, .from_hub = true};
    uint8_t *data = memory_get(parcel.length, true);
    uint64_t delay_us = 1000 * (uint64_t)scaled_ms(400);
    expect_ok(SIDE_CALL(sends ? peer : side_here(), delay_reads, &delay_us));
    side_start(peer, sends ? expect_parcel : send_parcel, &parcel, sizeof parcel);
    fill(data, parcel.length, parcel.tag + !sends, 0);
    int result = RP_ERR_TIMEOUT;
    for (const int64_t deadline = now_ms() + PATIENCE_MS;
         result == RP_ERR_TIMEOUT && now_ms() < deadline;)
        result = sends ? rp_channel_send(me.channel, data, parcel.length, 40)
                       : rp_channel_recv(me.channel, data, parcel.length, 40);
    expect_ok(result);
    expect(matches(data, parcel.length, parcel.tag, 0));
    side_finish(peer, &parcel, sizeof parcel);
    expect_equal(my_info().resumes, 0);
    rp_fault_clear(NULL);
    memory_put(data, true);
    part(peer);
}

static void slow_reads_do_not_starve_a_receiver(const void *unused)
{
    (void)unused;
    need_faults();
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = MIB, .tag = 7, .from_hub = true};
    uint8_t *data = memory_get(parcel.length, true);
    expect_ok(delay_reads(&(uint64_t){1000 * (uint64_t)scaled_ms(400)}));
    side_start(peer, send_parcel, &parcel, sizeof parcel);
    int result = RP_ERR_TIMEOUT;
    for (const int64_t deadline = now_ms() + PATIENCE_MS;
         result == RP_ERR_TIMEOUT && now_ms() < deadline;)
        result = rp_channel_recv(me.channel, data, parcel.length, 200);
    expect_ok(result);
    expect(matches(data, parcel.length, parcel.tag, 0));
    side_finish(peer, &parcel, sizeof parcel);
    rp_fault_clear(NULL);
    memory_put(data, true);
    part(peer);
}

void add_timeout_cases(void)
{
    static struct scene scenes[8];
    static char names[COUNT_OF(scenes)][48];
    for (size_t i = 0; i < COUNT_OF(scenes); i++) {
        scenes[i] = (struct scene){(i & 4) != 0, (i & 2) != 0, (i & 1) != 0};
        snprintf(names[i], sizeof names[i], "timeouts.stopped/%s/%s/%s",
                 scenes[i].stops_daemon ? "daemon" : "peer", scenes[i].sends ? "send" : "receive",
                 scenes[i].from_hub ? "hub" : "heap");
        suite_add(names[i], stop_in_mid_traffic, &scenes[i]);
    }
    CASE("timeouts", slow_reads_do_not_starve_a_receiver);
    CASE("timeouts", close_leaves_a_read_behind);
    suite_add("timeouts.short_timeout_lends_nothing/send", short_timeout_lends_nothing, "send");
    suite_add("timeouts.short_timeout_lends_nothing/receive", short_timeout_lends_nothing, NULL);
}
