/* One hub with many peers, while the test stops, continues and kills some of them and the daemon
 * that lends one of its devices. No other channel may lose a message or overstay a timeout. */
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "party.h"

#define CHANNELS_PER_PEER 3
#define LARGEST MIB
#define TIMEOUT_MS 20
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
        const int64_t due = now_ms() + TIMEOUT_MS;
        const int result = direction == RP_SENDING
                               ? rp_channel_send(client->channel, data, length, TIMEOUT_MS)
                               : rp_channel_recv(client->channel, data, LARGEST, TIMEOUT_MS);
        if (now_ms() - due > client->overstay_ms)
            client->overstay_ms = now_ms() - due;
        if (result != RP_ERR_TIMEOUT)
            return result;
    }
}

static void *exchange(void *argument)
{
    struct client *client = argument;
    uint8_t *data = memory_get(LARGEST, false);
    while (!finishing) {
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
    memory_put(data, false);
    return NULL;
}

static void start_daemon(const char *socket)
{
    char program[512];
    int output[2];
    snprintf(program, sizeof program, "%s/bin/rdmaproxyd", getenv("RP_BUILD"));
    expect(pipe2(output, O_CLOEXEC) == 0);
    daemon_process = (struct process){.pid = fork()};
    if (daemon_process.pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setpgid(0, 0); /* see spawn_stoppable() */
        dup2(output[1], STDOUT_FILENO);
        execl(program, program, "--socket", socket, "--device", "shm1", (char *)NULL);
        _exit(1);
    }
    close(output[1]);
    char line[512] = "";
    expect(polls(output[0], POLLIN, PATIENCE_MS) && read(output[0], line, sizeof line - 1) > 0);
    close(output[0]);
    expect(strstr(line, "ready") != NULL);
    expect_ok(rp_setting_set("proxy", socket));
}

static void start_peer(struct process *peer, enum role role, struct setup setup, uint64_t *dice)
{
    const char *address = rp_acceptor_address(me.acceptor);
    const char *last = strrchr(address, ',') != NULL ? strrchr(address, ',') + 1 : address;
    const int first = (int)strcspn(address, ",");
    if (role == BEHIND_DAEMON)
        snprintf(setup.address, sizeof setup.address, "shm1@%.64s,shm@%.*s", last, first, address);
    else
        snprintf(setup.address, sizeof setup.address, "shm@%.*s", first, address);
    *peer = (struct process){.side = side_spawn()};
    peer->pid = peer->side->pid;
    side_start(peer->side, serve_echoes, &setup, sizeof setup);
    for (size_t i = 0; i < CHANNELS_PER_PEER; i++) {
        peer->clients[i].seed = random_next(dice);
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
    expect(kill(process->pid, process->stopped ? SIGSTOP : SIGCONT) == 0);
    if (process->stopped)
        expect(waitpid(process->pid, NULL, WUNTRACED) == process->pid);
}

static void kill_process(struct process *process)
{
    process->killed = true;
    if (process->side != NULL)
        side_kill(process->side);
    else
        expect(kill(process->pid, SIGKILL) == 0 && waitpid(process->pid, NULL, 0) == process->pid);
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

static void finish(struct process *peer, enum role role)
{
    struct setup setup;
    for (struct client *client = peer->clients; client < peer->clients + CHANNELS_PER_PEER;
         client++) {
        pthread_join(client->thread, NULL);
        expect(client->failure == RP_OK || (peer->killed && client->failure == RP_ERR_UNREACHABLE));
        if (role != VICTIM && client->overstay_ms > OVERSTAY_MAX_MS)
            fail_at(HERE, "a call overstayed its timeout by %" PRId64 " ms", client->overstay_ms);
        const rp_status status = rp_channel_close(client->channel, PATIENCE_MS);
        expect(status == RP_OK || peer->killed);
    }
    if (!peer->killed)
        expect_ok(side_finish(peer->side, &setup, sizeof setup));
}

static void others_do_not_notice(const void *unused)
{
    (void)unused;
    if (strcmp(side_here()->info.name, "shm") != 0 || getenv("RP_BUILD") == NULL)
        skip_because("it needs RDMAPROXY_DEVICE=shm, and RP_BUILD to find the daemon");
    char folder[] = "/tmp/rdmaproxy-test.XXXXXX";
    char socket[64];
    expect(mkdtemp(folder) != NULL);
    snprintf(socket, sizeof socket, "%s/socket", folder);
    start_daemon(socket);

    const struct setup setup = {.attr = {.size = sizeof(rp_hub_attr),
                                         .spin_us = RP_HUB_SPIN_NONE,
                                         .keepalive_ms = (uint32_t)scaled_ms(600),
                                         .failover_ms = (uint32_t)(6 * PATIENCE_MS)}};
    uint64_t dice = suite_options.seed;
    finishing = false;
    me = (struct party){0};
    expect_ok(rp_hub_open("shm,proxy:shm1", &setup.attr, &me.hub));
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
        finish(&peers[i], roles[i]);
    party_leave(NULL);
    expect_ok(rp_setting_set("proxy", NULL));
    unlink(socket);
    snprintf(socket, sizeof socket, "%s/socket.lock", folder);
    unlink(socket);
    expect(rmdir(folder) == 0);
}

void add_isolation_cases(void)
{
    CASE("isolation", others_do_not_notice);
}
