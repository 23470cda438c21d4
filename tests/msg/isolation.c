/* One hub with many peers, while the test stops, continues and kills some of them and the daemon
 * that lends one of its devices. No other channel may lose a message, and no call at all may
 * overstay its timeout. */
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "daemon.h"
#include "party.h"

#define CHANNELS_PER_PEER 3
#define LARGEST MIB
/* Only a call with the longer timeout has the time to lend its buffer. */
#define SHORT_TIMEOUT_MS 20
#define LONG_TIMEOUT_MS 70
/* A hub that waits for a stopped process under its lock stalls for 3 to 10 s. */
#define OVERSTAY_MAX_MS scaled_ms(2000)

enum role { HEALTHY, BEHIND_DAEMON, VICTIM };
static const enum role roles[] = {HEALTHY, BEHIND_DAEMON, VICTIM, VICTIM, VICTIM, VICTIM};
#define PEERS COUNT_OF(roles)
#define FIRST_VICTIM 2U

/* This process's end of one channel. Its thread sends messages and checks their echoes. */
struct client {
    rp_channel *channel;
    pthread_t thread;
    uint64_t seed;
    uint8_t *buffers[2]; /* on the heap, and allocated by the daemon */
    _Atomic uint32_t echoes;
    _Atomic uint32_t timeouts;
    _Atomic int failure;
    int64_t overstay_ms;
};

struct process {
    struct side *side; /* null for the daemon */
    pid_t pid;
    bool stopped;
    bool killed;
    struct client clients[CHANNELS_PER_PEER];
};

static struct process peers[PEERS];
static struct process daemon_process;
static _Atomic bool finishing;

static void *echo(void *channel)
{
    uint8_t *data = memory_get(LARGEST, false);
    int length = 0;
    while ((length = rp_channel_recv(channel, data, LARGEST, RP_FOREVER)) >= 0)
        expect_ok(rp_channel_send(channel, data, (size_t)length, RP_FOREVER));
    expect_status(length, RP_ERR_DISCONNECTED);
    expect_ok(rp_channel_close(channel, PATIENCE_MS));
    memory_put(data, false);
    return NULL;
}

static int serve_echoes(void *args)
{
    struct setup *setup = args;
    pthread_t threads[CHANNELS_PER_PEER];
    const uint32_t keepalive_ms = setup->attr.keepalive_ms;
    setup->attr.keepalive_ms = 0;
    setup->two_devices = true;
    expect_ok(party_open(setup));
    for (size_t i = 0; i < CHANNELS_PER_PEER; i++) {
        expect_ok(party_connect(setup));
        expect(pthread_create(&threads[i], NULL, echo, me.channel) == 0);
    }
    shorten_keepalive(keepalive_ms);
    for (size_t i = 0; i < CHANNELS_PER_PEER; i++)
        pthread_join(threads[i], NULL);
    me.channel = NULL;
    return party_leave(NULL);
}

static int transfer(struct client *client, rp_direction direction, uint8_t *data, uint32_t length)
{
    for (;; client->timeouts++) {
        const int timeout_ms = random_below(&client->seed, 2) ? SHORT_TIMEOUT_MS : LONG_TIMEOUT_MS;
        const int64_t due = now_ms() + timeout_ms;
        const int result = direction == RP_SENDING
                               ? rp_channel_send(client->channel, data, length, timeout_ms)
                               : rp_channel_recv(client->channel, data, LARGEST, timeout_ms);
        if (now_ms() - due > client->overstay_ms)
            client->overstay_ms = now_ms() - due;
        if (result != RP_ERR_TIMEOUT)
            return result;
    }
}

static void *exchange(void *argument)
{
    struct client *client = argument;
    while (!finishing) {
        uint8_t *data = client->buffers[random_below(&client->seed, 2)];
        const uint64_t tag = random_next(&client->seed) >> 16;
        const uint32_t length = random_below(&client->seed, LARGEST >> (tag % 4 * 5));
        fill(data, length, tag, 0);
        int result = transfer(client, RP_SENDING, data, length);
        memset(data, 0, length);
        if (result == RP_OK)
            result = transfer(client, RP_RECEIVING, data, 0);
        if (result < 0) {
            client->failure = result;
            break;
        }
        expect(result == (int)length && matches(data, length, tag, 0));
        client->echoes++;
    }
    return NULL;
}

static void start_peer(struct process *peer, enum role role, struct setup setup, uint64_t *dice)
{
    const char *address = rp_acceptor_address(me.acceptor);
    const char *last = strrchr(address, ',') != NULL ? strrchr(address, ',') + 1 : address;
    const int first = (int)strcspn(address, ",");
    if (role == BEHIND_DAEMON)
        snprintf(setup.address, sizeof setup.address, "shm1@%.*s,shm@%.64s", first, address, last);
    else
        snprintf(setup.address, sizeof setup.address, "shm@%.64s", last);
    *peer = (struct process){.side = side_spawn()};
    peer->pid = peer->side->pid;
    side_start(peer->side, serve_echoes, &setup, sizeof setup);
    for (size_t i = 0; i < CHANNELS_PER_PEER; i++) {
        peer->clients[i].seed = random_next(dice);
        peer->clients[i].buffers[0] = memory_get(LARGEST, false);
        peer->clients[i].buffers[1] = memory_get(LARGEST, true);
        expect_ok(rp_channel_accept(me.acceptor, &peer->clients[i].channel, PATIENCE_MS));
    }
    expect(role != BEHIND_DAEMON || dump_says("on proxy:shm1"));
}

static void start_clients(struct process *peer)
{
    for (struct client *client = peer->clients; client < peer->clients + CHANNELS_PER_PEER;
         client++)
        expect(pthread_create(&client->thread, NULL, exchange, client) == 0);
}

/* Waits until each channel to a running peer has had two more echoes, and each to a stopped one has
 * had to take its buffer back twice. */
static void await_progress(void)
{
    for (size_t i = 0; i < PEERS * CHANNELS_PER_PEER; i++) {
        const struct process *peer = &peers[i / CHANNELS_PER_PEER];
        const struct client *client = &peer->clients[i % CHANNELS_PER_PEER];
        const _Atomic uint32_t *count = peer->stopped ? &client->timeouts : &client->echoes;
        const uint32_t wanted = *count + 2;
        for (const int64_t deadline = now_ms() + PATIENCE_MS; !peer->killed && *count < wanted;) {
            expect_equal(client->failure, RP_OK);
            if (now_ms() > deadline)
                await_dump("that every channel gets on");
            sleep_us(1000);
        }
    }
}

static void stop_or_continue(struct process *process)
{
    if (process->killed)
        return;
    process->stopped = !process->stopped;
    (process->stopped ? process_stop : process_continue)(process->pid);
}

static void kill_process(struct process *process)
{
    process->killed = true;
    if (process->side != NULL)
        side_kill(process->side);
    else
        process_kill(process->pid);
}

/* Victims are stopped and continued at random. The daemon's stop, continuation and death, and one
 * victim's death, each come in one quarter of the run. */
static void disturb(uint64_t *dice, uint32_t rounds)
{
    for (uint32_t quarter = 0; quarter < 4; quarter++) {
        const uint32_t special = random_below(dice, rounds);
        for (uint32_t round = 0; round < rounds; round++) {
            struct process *victim =
                &peers[FIRST_VICTIM + random_below(dice, PEERS - FIRST_VICTIM)];
            suite_step("round %u of quarter %u, seed %" PRIu64, round, quarter, suite_options.seed);
            if (round != special)
                stop_or_continue(victim);
            else if (quarter % 2 == 0)
                stop_or_continue(&daemon_process);
            else
                kill_process(quarter == 1 ? victim : &daemon_process);
            await_progress();
        }
    }
}

static void finish(struct process *peer)
{
    struct setup setup;
    for (struct client *client = peer->clients; client < peer->clients + CHANNELS_PER_PEER;
         client++) {
        pthread_join(client->thread, NULL);
        expect(client->failure == RP_OK || (peer->killed && client->failure == RP_ERR_UNREACHABLE));
        if (client->overstay_ms > OVERSTAY_MAX_MS)
            fail_at(HERE, "a call overstayed its timeout by %" PRId64 " ms", client->overstay_ms);
        const rp_status status = rp_channel_close(client->channel, PATIENCE_MS);
        expect(status == RP_OK || peer->killed);
        memory_put(client->buffers[0], false);
        memory_put(client->buffers[1], true);
    }
    if (!peer->killed)
        expect_ok(side_finish(peer->side, &setup, sizeof setup));
}

static void others_do_not_notice(const void *unused)
{
    (void)unused;
    /* Slow reads make it likely that the daemon is stopped during one. */
    daemon_process = (struct process){.pid = daemon_start("delay_reads=30ms")};
    const struct setup setup = {.attr = {.size = sizeof(rp_hub_attr),
                                         .spin_us = RP_HUB_SPIN_NONE,
                                         .keepalive_ms = (uint32_t)scaled_ms(600),
                                         .failover_ms = (uint32_t)(6 * PATIENCE_MS)}};
    uint64_t dice = suite_options.seed;
    finishing = false;
    me = (struct party){0};
    expect_ok(rp_hub_open("proxy:shm1,shm", &setup.attr, &me.hub));
    expect_ok(rp_channel_listen(me.hub, "127.0.0.1:0", 0, &me.acceptor));
    for (size_t i = 0; i < PEERS; i++)
        start_peer(&peers[i], roles[i], setup, &dice);
    for (size_t i = 0; i < PEERS; i++)
        start_clients(&peers[i]);
    await_progress();

    disturb(&dice, suite_rounds(2));
    finishing = true;
    for (size_t i = 0; i < PEERS; i++) {
        if (peers[i].stopped)
            stop_or_continue(&peers[i]);
        /* A peer that was killed while it had no path is not known to be dead. */
        for (size_t j = 0; peers[i].killed && j < CHANNELS_PER_PEER; j++)
            give_up_on(peers[i].clients[j].channel);
    }
    for (size_t i = 0; i < PEERS; i++)
        finish(&peers[i]);
    party_leave(NULL);
    daemon_clean_up();
}

void add_isolation_cases(void)
{
    CASE("isolation", others_do_not_notice);
}
