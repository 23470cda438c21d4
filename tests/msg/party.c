#include "party.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "msg/progress.h"

struct party me;

int party_open(void *args)
{
    const struct setup *setup = args;
    rp_hub_attr attr = setup->attr;
    attr.size = sizeof attr;
    if (attr.keepalive_ms == 0)
        attr.keepalive_ms = (uint32_t)(2 * PATIENCE_MS);
    if (attr.failover_ms == 0)
        attr.failover_ms = (uint32_t)(2 * PATIENCE_MS);
    const char *device = getenv("RDMAPROXY_DEVICE");
    const bool siblings = setup->two_devices && device != NULL && strcmp(device, "shm") == 0;
    me = (struct party){0};
    return rp_hub_open(siblings ? "shm,shm1" : NULL, &attr, &me.hub);
}

int party_listen(void *args)
{
    struct setup *setup = args;
    expect_ok(party_open(setup));
    test_address(setup->address, 0);
    expect_ok((setup->stream ? rp_stream_listen : rp_channel_listen)(me.hub, setup->address,
                                                                     setup->backlog, &me.acceptor));
    snprintf(setup->address, sizeof setup->address, "%s", rp_acceptor_address(me.acceptor));
    return RP_OK;
}

int party_accept(void *args)
{
    const struct setup *setup = args;
    return setup->stream ? rp_stream_accept(me.acceptor, &me.stream, PATIENCE_MS)
                         : rp_channel_accept(me.acceptor, &me.channel, PATIENCE_MS);
}

int party_connect(void *args)
{
    const struct setup *setup = args;
    return setup->stream ? rp_stream_connect(me.hub, setup->address, &me.stream, PATIENCE_MS)
                         : rp_channel_connect(me.hub, setup->address, &me.channel, PATIENCE_MS);
}

int party_close_channel(void *args)
{
    (void)args;
    const rp_status status = me.stream != NULL ? rp_stream_close(me.stream, PATIENCE_MS)
                                               : rp_channel_close(me.channel, PATIENCE_MS);
    me.stream = NULL;
    me.channel = NULL;
    return status;
}

int party_leave(void *args)
{
    expect_ok(party_close_channel(args));
    expect_ok(rp_acceptor_close(me.acceptor));
    expect_ok(rp_hub_close(me.hub));
    me = (struct party){0};
    return RP_OK;
}

struct side *pair_up(struct setup *setup)
{
    struct side *peer = side_spawn();
    struct side *server = setup->accept_here ? side_here() : peer;
    struct side *client = setup->accept_here ? peer : side_here();
    expect_ok(SIDE_CALL(server, party_listen, setup));
    expect_ok(SIDE_CALL(client, party_open, setup));
    expect_ok(SIDE_CALL(client, party_connect, setup));
    expect_ok(SIDE_CALL(server, party_accept, setup));
    return peer;
}

void part(struct side *peer)
{
    side_start(peer, party_leave, NULL, 0);
    party_leave(NULL);
    expect_ok(side_finish(peer, NULL, 0));
}

void leave_alone(void)
{
    rp_channel_close(my_channel(), 0);
    me.channel = NULL;
    me.stream = NULL;
    party_leave(NULL);
}

rp_channel *my_channel(void)
{
    return me.stream != NULL ? &me.stream->channel : me.channel;
}

rp_channel_info my_info(void)
{
    rp_channel_info info = {.size = sizeof info};
    expect_ok(me.stream != NULL ? rp_stream_query(me.stream, &info)
                                : rp_channel_query(me.channel, &info));
    return info;
}

rp_hub_event await_event(rp_hub_event_type type)
{
    rp_hub_event event;
    do
        expect_ok(rp_hub_wait_event(me.hub, &event, PATIENCE_MS));
    while (event.type != type);
    return event;
}

static char dump[64 * KIB];

bool dump_says(const char *words)
{
    expect_ok(rp_hub_dump(me.hub, dump, sizeof dump));
    return strstr(dump, words) != NULL;
}

void await_dump(const char *words)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    while (!dump_says(words)) {
        if (now_ms() > deadline)
            fail_at(HERE, "the dump never said \"%s\":\n%s", words, dump);
        sleep_us(500);
    }
}

bool polls(int fd, short events, int timeout_ms)
{
    struct pollfd entry = {.fd = expect_ok(fd), .events = events};
    return poll(&entry, 1, timeout_ms) == 1 && (entry.revents & events) != 0;
}

int cut_path(void *args)
{
    (void)args;
    rp__hub_acquire(me.hub);
    if (my_channel()->conn != NULL)
        rp__channel_lose_path(my_channel(), "the test cut it");
    rp__hub_release(me.hub);
    return RP_OK;
}

static void restart_failover(rp_channel *channel, void *unused)
{
    (void)unused;
    if (channel->state == RP_CHANNEL_CONNECTING || channel->state == RP_CHANNEL_RESUMING)
        rp__channel_seek_path(channel);
}

void shorten_failover(int failover_ms)
{
    rp__hub_acquire(me.hub);
    me.hub->attr.failover_ms = (uint32_t)failover_ms;
    rp__channels_visit(me.hub, restart_failover, NULL);
    rp__hub_release(me.hub);
}

void shorten_keepalive(uint32_t keepalive_ms)
{
    rp__hub_acquire(me.hub);
    me.hub->attr.keepalive_ms = keepalive_ms;
    rp__hub_release(me.hub);
}

void give_up_on(rp_channel *channel)
{
    rp__hub_acquire(me.hub);
    rp__channel_fail(channel, RP_ERR_UNREACHABLE, "the test gave up");
    rp__hub_release(me.hub);
}

uint32_t rounds(uint32_t quick)
{
    return suite_rounds(scaled_ms(1) == 1 ? quick : (quick + 4) / 5);
}

bool device_has(rp_cap cap)
{
    return (side_here()->info.caps & cap) != 0;
}

int lending_timeout_ms(void)
{
    const char *device = getenv("RDMAPROXY_DEVICE");
    const bool is_proxied = device != NULL && strncmp(device, "proxy:", strlen("proxy:")) == 0;
    return is_proxied ? RP_FOREVER : 3 * PATIENCE_MS;
}

bool death_is_certain(void)
{
    const char *backend = side_here()->info.backend;
    return strcmp(backend, "shm") == 0 || strcmp(backend, "scif") == 0;
}

void need_faults(void)
{
    if (!device_has(RP_CAP_FAULTS))
        skip_because("the device takes no injected faults");
}

int delay_reads(void *args)
{
    const rp_fault fault = {
        .size = sizeof fault, .kind = RP_FAULT_DELAY_READS, .delay_us = *(uint64_t *)args};
    return rp_fault_inject(my_info().device_name, &fault);
}

/* A window on one table keeps gigabytes cheap. Its length is prime, so a misplaced piece shows. */
#define TABLE_SIZE 65521
static uint8_t table[TABLE_SIZE];

__attribute__((constructor)) static void fill_table(void)
{
    uint64_t state = 1;
    for (size_t i = 0; i < TABLE_SIZE; i++)
        table[i] = (uint8_t)random_next(&state);
}

static size_t next_piece(uint64_t tag, uint64_t offset, size_t length, const uint8_t **piece)
{
    const size_t start = (tag * 7919 + offset) % TABLE_SIZE;
    *piece = table + start;
    return length < TABLE_SIZE - start ? length : TABLE_SIZE - start;
}

void fill(uint8_t *data, size_t length, uint64_t tag, uint64_t offset)
{
    const uint8_t *piece = NULL;
    for (size_t done = 0, size = 0; done < length; done += size) {
        size = next_piece(tag, offset + done, length - done, &piece);
        memcpy(data + done, piece, size);
    }
}

bool matches(const uint8_t *data, size_t length, uint64_t tag, uint64_t offset)
{
    const uint8_t *piece = NULL;
    for (size_t done = 0, size = 0; done < length; done += size) {
        size = next_piece(tag, offset + done, length - done, &piece);
        if (memcmp(data + done, piece, size) != 0)
            return false;
    }
    return true;
}

#define SCRIBBLE 0xee

void scribble(uint8_t *data, size_t length)
{
    memset(data, SCRIBBLE, length);
}

bool is_scribbled(const uint8_t *data, size_t length)
{
    return data[0] == SCRIBBLE && memcmp(data, data + 1, length - 1) == 0;
}

uint8_t *memory_get(size_t length, bool from_hub)
{
    void *memory = NULL;
    if (from_hub)
        expect_ok(rp_hub_alloc(me.hub, length > 0 ? length : 1, &memory));
    else
        memory = malloc(length > 0 ? length : 1);
    expect(memory != NULL);
    return memory;
}

void memory_put(uint8_t *memory, bool from_hub)
{
    if (from_hub)
        expect_ok(rp_hub_free(me.hub, memory));
    else
        free(memory);
}

int send_parcel(void *args)
{
    const struct parcel *parcel = args;
    const int timeout_ms = lending_timeout_ms();
    uint8_t *data = memory_get(parcel->length, parcel->from_hub);
    for (uint32_t i = 0; i == 0 || i < parcel->count; i++) {
        fill(data, parcel->length, parcel->tag + i, parcel->offset);
        if (me.stream != NULL)
            expect_equal(expect_ok(rp_stream_write(me.stream, data, parcel->length, timeout_ms)),
                         parcel->length);
        else
            expect_ok(rp_channel_send(me.channel, data, parcel->length, timeout_ms));
    }
    memory_put(data, parcel->from_hub);
    return RP_OK;
}

static uint32_t take(uint8_t *data, uint32_t length)
{
    const int timeout_ms = lending_timeout_ms();
    if (me.stream == NULL)
        return (uint32_t)expect_ok(rp_channel_recv(me.channel, data, length, timeout_ms));
    uint32_t done = 0;
    for (int count = 1; done < length && count > 0; done += (uint32_t)count)
        count = expect_ok(rp_stream_read(me.stream, data + done, length - done, timeout_ms));
    return done;
}

int expect_parcel(void *args)
{
    const struct parcel *parcel = args;
    uint8_t *data = memory_get(parcel->length, parcel->from_hub);
    for (uint32_t i = 0; i == 0 || i < parcel->count; i++) {
        expect_equal(take(data, parcel->length), parcel->length);
        expect(matches(data, parcel->length, parcel->tag + i, parcel->offset));
    }
    memory_put(data, parcel->from_hub);
    return RP_OK;
}
