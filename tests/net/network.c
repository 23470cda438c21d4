/* What the tcp device does between two hosts whose link is slow, filtered or cut. The cases change
 * both hosts' firewalls and do not undo that, so tests/net/run gives each one hosts of its own. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../msg/traffic.h"
#include "support/pair.h"

#define STALL_MS scaled_ms(1500)
#define NEVER_MS 3600000
/* At this rate, SLOW_SIZE takes twice STALL_MS. */
#define SLOW_BITS_PER_S (4000000 / scaled_ms(1))
#define SLOW_SIZE 1500000U

static const struct variant sends = {RP_OP_SEND, MEMORY_HEAP, MEMORY_HEAP};
static const struct variant writes = {RP_OP_WRITE, MEMORY_HEAP, MEMORY_HEAP};
static const struct variant reads = {RP_OP_READ, MEMORY_HEAP, MEMORY_HEAP};
static const struct setup channel = {0};
static const struct setup stream = {.stream = true};

/* ---- The hosts ---- */

static int run_shell(void *command)
{
    expect_equal(system(command), 0); /* NOLINT(cert-env33-c): the commands are this file's own */
    return RP_OK;
}

__attribute__((format(printf, 2, 3))) static void shell(struct side *side, const char *format, ...)
{
    char command[512];
    va_list args;
    va_start(args, format);
    vsnprintf(command, sizeof command, format, args);
    va_end(args);
    SIDE_CALL(side, run_shell, &command);
}

/* Packets are dropped as they arrive, because a sender's TCP would be told of its own firewall. */
static void filter(struct side *side, const char *rule)
{
    shell(side, "nft 'table inet test { chain input { type filter hook input priority 0; %s; }; }'",
          rule);
}

static void cut(struct side *peer)
{
    filter(side_here(), "meta l4proto tcp drop");
    filter(peer, "meta l4proto tcp drop");
}

static void heal(struct side *peer)
{
    shell(side_here(), "nft delete table inet test");
    shell(peer, "nft delete table inet test");
}

static void slow_down(struct side *peer)
{
    struct side *const sides[] = {side_here(), peer};
    for (size_t i = 0; i < COUNT_OF(sides); i++)
        shell(sides[i], "tc qdisc add dev eth0 root tbf rate %d burst 8k latency 50ms",
              SLOW_BITS_PER_S);
}

static const char *peer_host(void)
{
    const char *host = getenv("RP_TEST_PEER_HOST");
    expect(host != NULL);
    return host;
}

/* For the devices that are opened from now on, here and in new peers. */
static void configure(const char *setting, const char *variable, const char *value)
{
    expect_ok(side_close(side_here()));
    expect_ok(rp_setting_set(setting, value));
    expect(setenv(variable, value, 1) == 0);
}

static void set_stall_timeout(int ms)
{
    char value[32];
    snprintf(value, sizeof value, "%dms", ms);
    configure("stall_timeout", "RDMAPROXY_STALL_TIMEOUT", value);
}

static void expect_words(const char *text, const char *words)
{
    if (strstr(text, words) == NULL)
        fail_at(HERE, "\"%s\" does not mention \"%s\"", text, words);
}

/* ---- Channels and streams ---- */

static struct side *start_traffic(struct setup setup)
{
    struct side *peer = pair_up(&setup);
    traffic_begin(peer, (struct traffic){.largest = 400 * KIB});
    traffic_await(50);
    return peer;
}

/* Returns how often the channel has resumed. */
static uint64_t end_traffic(struct side *peer)
{
    traffic_await(200);
    traffic_end(peer);
    const uint64_t resumes = my_info().resumes;
    part(peer);
    return resumes;
}

static void traffic_flows(const void *setup)
{
    expect_equal(end_traffic(start_traffic(*(const struct setup *)setup)), 0);
}

static void short_partition_goes_unnoticed(const void *setup)
{
    set_stall_timeout(2 * PATIENCE_MS);
    struct side *peer = start_traffic(*(const struct setup *)setup);
    cut(peer);
    sleep_us(1000000);
    heal(peer);
    expect_equal(end_traffic(peer), 0);
}

static void long_partition_is_resumed(const void *setup)
{
    set_stall_timeout(STALL_MS);
    struct side *peer = start_traffic(*(const struct setup *)setup);
    for (int round = 0; round < 2; round++) {
        const uint64_t resumes = my_info().resumes;
        cut(peer);
        expect_words(await_event(RP_HUB_PATH_DOWN).text, peer_host());
        sleep_us(500000);
        heal(peer);
        await_event(RP_HUB_PATH_UP);
        expect(my_info().resumes > resumes);
        traffic_await(50);
    }
    end_traffic(peer);
}

/* The channel gives its path up while the device keeps the TCP connection. The partition ends just
 * after a retransmission, and by TCP's usual back-off the next would come after `failover_ms`. */
static void partition_ends_within_failover_ms(const void *unused)
{
    (void)unused;
    set_stall_timeout(NEVER_MS);
    struct side *peer = start_traffic(
        (struct setup){.attr = {.keepalive_ms = 2000, .failover_ms = (uint32_t)scaled_ms(10500)}});
    cut(peer);
    sleep_us(7000000);
    heal(peer);
    await_event(RP_HUB_PATH_UP);
    end_traffic(peer);
}

static void slow_link_keeps_a_channel(const void *unused)
{
    (void)unused;
    set_stall_timeout(STALL_MS);
    struct setup setup = {.attr.keepalive_ms = (uint32_t)(3 * STALL_MS / 2)};
    struct side *peer = pair_up(&setup);
    slow_down(peer);
    struct parcel parcel = {.length = 2 * MIB};
    const int64_t start_ms = now_ms();
    side_start(peer, expect_parcel, &parcel, sizeof parcel);
    send_parcel(&parcel);
    expect_ok(side_finish(peer, &parcel, sizeof parcel));
    expect(now_ms() - start_ms > setup.attr.keepalive_ms);
    expect_equal(my_info().resumes, 0);
    part(peer);
}

/* ---- QPs that fail, and one that must not ---- */

static struct pair working_pair(int stall_ms, bool managed)
{
    set_stall_timeout(stall_ms);
    const struct pair pair = PAIR(&writes, .managed = managed);
    expect_works(&pair, 0, SMALL);
    return pair;
}

/* A managed connection ends, which flushes the work. */
static void expect_write_fails(const struct pair *pair, bool managed, const char *cause)
{
    char text[RP_TEXT_MAX];
    post_send(&pair->requester, pair_work(pair, 1, 0, SMALL));
    const rp_wc wc =
        expect_sent(&pair->requester, 1, managed ? RP_WC_FLUSH_ERR : RP_WC_RETRY_EXC_ERR);
    expect_ok(rp_qp_explain(pair->requester.qp, &wc, text, sizeof text));
    printf("%s\n", text);
    expect_words(text, peer_host());
    expect_words(text, cause);
}

static void reset_fails_work_at_once(const void *managed)
{
    const struct pair pair = working_pair(NEVER_MS, managed != NULL);
    filter(side_peer(), "meta l4proto tcp reject with tcp reset");
    expect_write_fails(&pair, managed != NULL, "reset");
}

static void partition_fails_work(const void *managed)
{
    const struct pair pair = working_pair(STALL_MS, managed != NULL);
    cut(side_peer());
    const int64_t start_ms = now_ms();
    expect_write_fails(&pair, managed != NULL, "partitioned");
    expect(now_ms() - start_ms < 3 * STALL_MS);
}

static void stopped_peer_fails_work(const void *managed)
{
    const struct pair pair = working_pair(STALL_MS, managed != NULL);
    side_stop(side_peer());
    const int64_t start_ms = now_ms();
    expect_write_fails(&pair, managed != NULL, "stopped");
    const int64_t elapsed_ms = now_ms() - start_ms;
    expect(elapsed_ms >= STALL_MS && elapsed_ms < 3 * STALL_MS);
    side_continue(side_peer());
}

static void partition_ends_an_idle_connection(const void *unused)
{
    (void)unused;
    const struct pair pair = working_pair(STALL_MS, true);
    post_receive(&pair.requester, 1, buffer_sge(&pair.local, 0, SMALL));
    cut(side_peer());
    const rp_event event = expect_event(side_here(), RP_EVENT_DISCONNECTED);
    printf("%s\n", event.text);
    expect_words(event.text, peer_host());
    expect_words(event.text, "partitioned");
    expect_received(&pair.requester, 1, RP_WC_FLUSH_ERR);
}

static void slow_link_is_not_dead(const void *variant)
{
    set_stall_timeout(STALL_MS);
    const struct pair pair = PAIR(variant, .size = SLOW_SIZE);
    slow_down(side_peer());
    const int64_t start_ms = now_ms();
    expect_works(&pair, 0, SLOW_SIZE);
    expect(now_ms() - start_ms > STALL_MS);
}

/* ---- Firewalls and NAT ---- */

static void open_only_two_ports(void)
{
    const char *rule = "tcp flags & (syn | ack) == syn tcp dport != 7600-7601 drop";
    filter(side_here(), rule);
    filter(side_peer(), rule);
}

static void endpoints_stay_within_tcp_ports(const void *unused)
{
    (void)unused;
    configure("tcp_ports", "RDMAPROXY_TCP_PORTS", "7600-7601");
    open_only_two_ports();
    struct side *const peers[] = {side_peer(), side_spawn()};
    expect_ok(side_open(peers[1]));
    /* The ports are taken from the start, although nothing listens at them yet. */
    expect_status(side_open(side_spawn()), RP_ERR_ADDRESS_IN_USE);
    expect_mention("tcp_ports");
    for (size_t i = 0; i < 2 * COUNT_OF(peers); i++) {
        const struct pair pair = PAIR(&reads, .peer = peers[i / 2], .responder_here = i % 2);
        expect_works(&pair, 0, PAIR_SIZE);
    }
    /* The connections that a device leaves behind do not keep its port from the next one. */
    side_kill(peers[1]);
    expect_ok(side_open(side_spawn()));
    expect_status(side_open(side_spawn()), RP_ERR_ADDRESS_IN_USE);
}

static void endpoint_behind_a_firewall_fails_work(const void *unused)
{
    (void)unused;
    configure("connect_timeout", "RDMAPROXY_CONNECT_TIMEOUT", "1s");
    open_only_two_ports();
    const struct pair pair = PLAIN_PAIR(&writes);
    expect_write_fails(&pair, false, "connect_timeout");
}

/* The runner's router forwards this address to the peer's LISTENING, and hides this host. */
#define PUBLISHED "10.77.1.254:17471"
#define LISTENING ":7471"

static int listen_behind_nat(void *args)
{
    rp_listener **listener = args;
    expect_ok(rp_listen(side_here()->device, LISTENING, NULL, listener));
    keep(KEPT_LISTENER, *listener);
    return RP_OK;
}

static void nat_carries_work_both_ways(const void *unused)
{
    (void)unused;
    const struct variant *const variants[] = {&sends, &writes, &reads};
    const rp_conn_attr nonblocking = {.flags = RP_CONN_NONBLOCK};
    rp_listener *listener = NULL;
    side_call(side_peer(), listen_behind_nat, &listener, sizeof(rp_listener *));
    for (size_t i = 0; i < 2 * COUNT_OF(variants); i++) {
        const bool server_asks = i % 2;
        const struct pair pair =
            PAIR(variants[i / 2], .size = MIB, .unconnected = true, .responder_here = server_asks);
        const struct end *client = server_asks ? &pair.responder : &pair.requester;
        const struct end *server = server_asks ? &pair.requester : &pair.responder;
        rp_conn_info info;
        expect_ok(end_connect(client, PUBLISHED, nonblocking));
        expect_ok(end_accept(server, side_take_request(side_peer(), listener, &info), nonblocking));
        expect_words(info.peer_address, "10.77.2.254:");
        expect_event(side_peer(), RP_EVENT_CONNECTED);
        expect_event(side_here(), RP_EVENT_CONNECTED);
        expect_works(&pair, 0, MIB);
    }
}

static int accept_behind_nat(void *setup)
{
    expect_ok(party_open(setup));
    return rp_channel_listen(me.hub, LISTENING, 0, &me.acceptor);
}

static void nat_lets_a_channel_resume(const void *unused)
{
    (void)unused;
    struct setup setup = {.address = PUBLISHED};
    struct side *peer = side_spawn();
    expect_ok(SIDE_CALL(peer, accept_behind_nat, &setup));
    expect_ok(party_open(&setup));
    expect_ok(party_connect(&setup));
    expect_ok(SIDE_CALL(peer, party_accept, &setup));
    traffic_begin(peer, (struct traffic){.largest = 400 * KIB});
    traffic_await(50);
    side_call(peer, cut_path, NULL, 0);
    await_event(RP_HUB_PATH_UP);
    expect_equal(end_traffic(peer), 1);
}

/* ---- Choosing the device ---- */

static int open_hub_on_both(void *args)
{
    (void)args;
    /* A hub that waited for shm to time out would exhaust the test's patience. */
    const rp_hub_attr attr = {
        .size = sizeof attr, .keepalive_ms = NEVER_MS, .failover_ms = NEVER_MS};
    return rp_hub_open("shm,tcp", &attr, &me.hub);
}

static int listen_on_both(void *args)
{
    const struct setup *setup = args;
    expect_ok(open_hub_on_both(NULL));
    return rp_channel_listen(me.hub, setup->address, 0, &me.acceptor);
}

static void expect_peer_comes_by(const char *device, struct setup *setup)
{
    struct side *peer = side_spawn();
    expect_ok(side_call(peer, open_hub_on_both, NULL, 0));
    expect_ok(SIDE_CALL(peer, party_connect, setup));
    expect_ok(party_accept(setup));
    expect_words(my_info().device_name, device);
    traffic_begin(peer, (struct traffic){.largest = 400 * KIB});
    traffic_await(50);
    traffic_end(peer);
    side_start(peer, party_leave, NULL, 0);
    expect_ok(party_close_channel(NULL));
    expect_ok(side_finish(peer, NULL, 0));
}

static void hub_uses_shm_only_for_a_local_peer(const void *unused)
{
    (void)unused;
    struct setup setup = {0};
    test_address(setup.address, 7471);
    expect_ok(listen_on_both(&setup));
    /* A listener at that port on the peer's own host must not be taken for this one. */
    expect_ok(SIDE_CALL(side_peer(), listen_on_both, &(struct setup){.address = LISTENING}));
    expect_peer_comes_by("tcp", &setup);
    expect_ok(side_call(side_peer(), party_leave, NULL, 0));
    expect(unsetenv(PEER_PREFIX) == 0);
    expect_peer_comes_by("shm", &setup);
    party_leave(NULL);
}

static void expect_route(const char *address, const char *name)
{
    const rp_device_attr attr = {.size = sizeof attr, .flags = RP_DEVICE_FALL_BACK_TO_TCP};
    rp_device *device;
    expect_ok(rp_device_open_route(address, &attr, &device));
    keep(KEPT_DEVICE, device);
    expect_words(rp_device_name(device), name);
}

static void route_falls_back_only_when_asked(const void *unused)
{
    (void)unused;
    char address[RP_ADDRESS_MAX];
    rp_device *device;
    side_listen(side_peer(), address);
    expect_status(rp_device_open_route(address, NULL, &device), RP_ERR_UNREACHABLE);
    expect_route(address, "tcp");
    test_address(address, 7471);
    expect_route(address, "shm");
}

static void add_cases(void)
{
    const void *const managed = "managed";
    suite_add("traffic.channel", traffic_flows, &channel);
    suite_add("traffic.stream", traffic_flows, &stream);
    suite_add("short_partition.channel", short_partition_goes_unnoticed, &channel);
    suite_add("long_partition.channel", long_partition_is_resumed, &channel);
    suite_add("long_partition.stream", long_partition_is_resumed, &stream);
    suite_add("long_partition.backoff", partition_ends_within_failover_ms, NULL);
    suite_add("slow_link.channel", slow_link_keeps_a_channel, NULL);
    suite_add("slow_link.send", slow_link_is_not_dead, &sends);
    suite_add("slow_link.write", slow_link_is_not_dead, &writes);
    suite_add("slow_link.read", slow_link_is_not_dead, &reads);
    suite_add("reset.endpoints", reset_fails_work_at_once, NULL);
    suite_add("reset.managed", reset_fails_work_at_once, managed);
    suite_add("cut_off.endpoints", partition_fails_work, NULL);
    suite_add("cut_off.managed", partition_fails_work, managed);
    suite_add("cut_off.idle", partition_ends_an_idle_connection, NULL);
    suite_add("stopped_peer.endpoints", stopped_peer_fails_work, NULL);
    suite_add("stopped_peer.managed", stopped_peer_fails_work, managed);
    suite_add("firewall.within_tcp_ports", endpoints_stay_within_tcp_ports, NULL);
    suite_add("firewall.outside_tcp_ports", endpoint_behind_a_firewall_fails_work, NULL);
    suite_add("nat.qps", nat_carries_work_both_ways, NULL);
    suite_add("nat.channel", nat_lets_a_channel_resume, NULL);
    suite_add("choice.hub", hub_uses_shm_only_for_a_local_peer, NULL);
    suite_add("choice.route", route_falls_back_only_when_asked, NULL);
}

int main(int argc, char **argv)
{
    /* Anywhere else, the cases would change the firewall of a real host. */
    if (!peers_are_remote() && !side_is_peer(argc, argv) &&
        (argc != 2 || strcmp(argv[1], "--list") != 0)) {
        fputs("this program is for tests/net/run\n", stderr);
        return 2;
    }
    return suite_main(&(struct suite){.name = "network", .add_cases = add_cases}, argc, argv);
}
