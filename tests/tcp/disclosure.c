/* What a peer could learn from the keys and the bytes that it is sent. */
#include <endian.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "guards.h"
#include "mock.h"

#define MESSAGE_BYTES (300 * KIB)
#define RECORD_BYTES (2 * MIB)

/* By chance, a bit is the same in all of 64 keys once in 2^63 runs, and two steps between keys are
 * equal about once in 2^21. Three such pairs are allowed. */
static void keys_do_not_follow_one_another(const void *unused)
{
    (void)unused;
    rp_pd *pd = pd_create(side_here());
    uint32_t keys[64];
    uint32_t varied = 0;
    unsigned equal_steps = 0;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const struct buffer buffer =
            buffer_create(side_here(), pd, MEMORY_ALLOCATED, SMALL, ACCESS_ALL);
        keys[i] = buffer.rkey;
        varied |= keys[i] ^ keys[0];
        for (size_t j = 1; j < i; j++)
            equal_steps += keys[i] - keys[i - 1] == keys[j] - keys[j - 1];
        if (i % 2 != 0)
            buffer_deregister(&buffer);
    }
    expect_equal(varied, UINT32_MAX);
    expect(equal_steps <= 3);
}

/* Forwards one connection, and records what its dialler sends. */
struct relay {
    int listener;
    uint16_t target_port;
    size_t length;
    uint8_t record[RECORD_BYTES];
};

static void *run_relay(void *argument)
{
    struct relay *relay = argument;
    struct pollfd ends[2] = {{.fd = socket_accept(relay->listener), .events = POLLIN},
                             {.fd = socket_dial(relay->target_port), .events = POLLIN}};
    for (bool open = true; open;) {
        expect(poll(ends, 2, PATIENCE_MS) > 0 && relay->length < RECORD_BYTES);
        const int from = ends[0].revents == 0;
        uint8_t *bytes = relay->record + relay->length;
        const ssize_t got = recv(ends[from].fd, bytes, RECORD_BYTES - relay->length, 0);
        open = got > 0 && socket_send(ends[!from].fd, bytes, (size_t)got);
        relay->length += got > 0 && from == 0 ? (size_t)got : 0;
    }
    close(ends[0].fd);
    close(ends[1].fd);
    return NULL;
}

static bool mentions(const struct relay *relay, const uint8_t *buffer)
{
    for (size_t at = 0; at + sizeof(uint64_t) <= relay->length; at++) {
        uint64_t word;
        memcpy(&word, relay->record + at, sizeof word);
        if (le64toh(word) - (uintptr_t)buffer < MESSAGE_BYTES)
            return true;
    }
    return false;
}

static void a_rendezvous_names_no_virtual_address(const void *unused)
{
    (void)unused;
    static struct relay relay;
    static uint8_t arrived[MESSAGE_BYTES];
    rp_hub *hubs[2] = {NULL};
    rp_acceptor *acceptor = NULL;
    expect_ok(rp_hub_open(NULL, NULL, &hubs[0]));
    expect_ok(rp_hub_open(NULL, NULL, &hubs[1]));
    expect_ok(rp_channel_listen(hubs[1], "127.0.0.1:0", 0, &acceptor));
    uint16_t port = 0;
    pthread_t thread;
    relay.listener = socket_listen(&port);
    relay.target_port = port_of_address(rp_acceptor_address(acceptor));
    expect(pthread_create(&thread, NULL, run_relay, &relay) == 0);
    char address[RP_ADDRESS_MAX];
    test_address(address, port);
    rp_channel *sender = NULL;
    rp_channel *receiver = NULL;
    expect_ok(rp_channel_connect(hubs[0], address, &sender, PATIENCE_MS));
    expect_ok(rp_channel_accept(acceptor, &receiver, PATIENCE_MS));

    /* Allocated by the hub, registered with it, and unknown to it. */
    void *buffers[3] = {NULL, malloc(MESSAGE_BYTES), malloc(MESSAGE_BYTES)};
    void *landing = NULL;
    expect_ok(rp_hub_alloc(hubs[0], MESSAGE_BYTES, &buffers[0]));
    expect_ok(rp_hub_register(hubs[0], buffers[1], MESSAGE_BYTES));
    expect_ok(rp_hub_alloc(hubs[1], MESSAGE_BYTES, &landing));
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        expect(buffers[i] != NULL);
        memset(buffers[i], 'a' + (int)i, MESSAGE_BYTES);
        memset(arrived, 'a' + (int)i, MESSAGE_BYTES);
        expect_ok(rp_channel_start_send(sender, buffers[i], MESSAGE_BYTES));
        expect_ok(rp_channel_recv(receiver, landing, MESSAGE_BYTES, RP_FOREVER));
        expect(memcmp(landing, arrived, MESSAGE_BYTES) == 0);
        while (rp_channel_finish(sender, RP_SENDING) == RP_ERR_AGAIN)
            sleep_us(100);
    }
    /* Through the proxy, a peer can read only memory that the hub has allocated. */
    rp_channel_info info = {.size = sizeof info};
    expect_ok(rp_channel_query(sender, &info));
    expect_equal(info.zero_copy_sent, (side_has(RP_CAP_REMOTE_REGISTERED) ? 3 : 1) * MESSAGE_BYTES);

    expect_ok(rp_channel_close(sender, PATIENCE_MS));
    expect_ok(rp_channel_close(receiver, PATIENCE_MS));
    expect_ok(rp_acceptor_close(acceptor));
    expect_ok(rp_hub_free(hubs[0], buffers[0]));
    expect_ok(rp_hub_free(hubs[0], buffers[1]));
    expect_ok(rp_hub_free(hubs[1], landing));
    expect_ok(rp_hub_close(hubs[0]));
    expect_ok(rp_hub_close(hubs[1]));
    expect(pthread_join(thread, NULL) == 0);
    close(relay.listener);
    expect(relay.length > 3 * MESSAGE_BYTES);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        expect(!mentions(&relay, buffers[i]));
    free(buffers[1]);
    free(buffers[2]);
}

void add_disclosure_cases(void)
{
    CASE("disclosure", keys_do_not_follow_one_another);
    CASE("disclosure", a_rendezvous_names_no_virtual_address);
}
