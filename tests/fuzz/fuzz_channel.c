/* All that the messaging layer parses. The first byte picks what the rest is: a hello, a list of
 * paths, an exported stream, or steps for a live channel on shm, some of which are raw frames. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/address.h"
#include "msg/acceptor.h"
#include "msg/progress.h"
#include "msg/service.h"

#define TIMEOUT_MS 30000
#define BUFFER_SIZE 100
#define STEPS_MAX 16

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void parse_hello(const uint8_t *data, size_t size)
{
    uint8_t bytes[RP_CONNECT_DATA_MAX] = {0};
    uint8_t again[RP_CONNECT_DATA_MAX];
    const uint8_t secret[RP__SECRET_SIZE] = {1};
    struct rp__hello hello;
    memcpy(bytes, data, RP__MIN(size, sizeof(bytes)));
    if (!rp__hello_decode(bytes, &hello))
        return;
    rp__hello_encode(hello, secret, again);
    require(memcmp(bytes, again, offsetof(struct rp__hello, proof)) == 0);
    require(hello.kind == RP__HELLO_OPEN || rp__hello_proves(again, secret));
}

/* Names must not reach a name server from here. */
static rp_status check_syntax(const char *text, bool passive, char numeric[RP_ADDRESS_MAX])
{
    struct rp__address address;
    numeric[0] = '\0';
    return rp__address_parse(text, passive, &address);
}

static void parse_paths(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    struct rp__device_names devices;
    struct rp__paths paths;
    require(text != NULL);
    if (rp__device_names_parse(text, &devices) == RP_OK)
        require(devices.count >= 1 && devices.count <= RP_HUB_DEVICES_MAX);
    require(rp__device_names_parse("a,b", &devices) == RP_OK);
    if (rp__paths_parse(text, &devices, false, check_syntax, &paths) == RP_OK)
        require(paths.count >= 1 && paths.list[paths.count - 1].device < devices.count);
    free(text);
}

static rp_hub *open_hub(void)
{
    const rp_hub_attr attr = {.size = sizeof(attr),
                              .max_channels = 2,
                              .window = 2,
                              .zero_copy_threshold = BUFFER_SIZE,
                              .spin_us = RP_HUB_SPIN_NONE};
    rp_hub *hub = NULL;
    require(rp_hub_open("shm", &attr, &hub) == RP_OK);
    return hub;
}

static void parse_export(const uint8_t *data, size_t size)
{
    const int fd = memfd_create("export", MFD_CLOEXEC);
    require(write(fd, data, size) == (ssize_t)size);
    rp_hub *hub = open_hub();
    /* Without its thread, the hub dials none of the addresses that the input makes up. */
    rp__service_stop(hub);
    rp_stream *stream = NULL;
    if (rp_stream_import(hub, fd, &stream) == RP_OK) {
        uint8_t buffer[BUFFER_SIZE];
        while (rp_stream_read(stream, buffer, sizeof(buffer), 0) > 0)
            continue;
        rp_stream_close(stream, 0);
    }
    require(rp_hub_close(hub) == RP_OK);
    close(fd);
}

static void post_raw(rp_channel *peer, const uint8_t *frame, uint32_t length)
{
    const rp_sge sge = {.addr = (uintptr_t)frame, .length = length};
    struct rp__call call = rp__call_enter(peer->hub, 0);
    if (peer->can_post)
        rp__frames_post(peer, &(rp_send_wr){.sges = &sge, .sge_count = 1, .flags = RP_SEND_INLINE});
    rp__call_leave(&call);
}

/* A step is one byte: a call on the channel, or the length of a frame that follows. */
static void take_steps(rp_channel *channel, rp_channel *peer, const uint8_t *data, size_t size)
{
    enum { FRAME_MAX = sizeof(struct rp__header) + RP__INLINE_PAYLOAD };
    static uint8_t in[BUFFER_SIZE];
    static const uint8_t out[BUFFER_SIZE];
    for (int steps = 0; size > 0 && steps < STEPS_MAX; steps++) {
        const uint8_t step = *data++;
        const uint32_t length = step <= FRAME_MAX ? (uint32_t)RP__MIN(step, size - 1) : 0;
        if (step <= FRAME_MAX)
            post_raw(peer, data, length);
        else if (step % 4 == 0)
            require(rp_channel_recv(channel, in, sizeof(in), 0) <= BUFFER_SIZE);
        else if (step % 4 == 1)
            rp_channel_start_recv(channel, in, sizeof(in));
        else if (step % 4 == 2)
            rp_channel_start_send(channel, out, sizeof(out));
        else
            require(rp_channel_finish(channel, step / 4 % 2) <= BUFFER_SIZE);
        rp_channel_peek(channel, 0);
        data += length;
        size -= length + 1;
    }
}

static void run_channel(const uint8_t *data, size_t size, bool is_stream)
{
    rp_hub *hub = open_hub();
    rp_acceptor *acceptor = NULL;
    rp_channel *peer = NULL;
    rp_channel *channel = NULL;
    require(rp__acceptor_listen(hub, "127.0.0.1:0", 0, is_stream, &acceptor) == RP_OK);
    require(rp__channel_connect(hub, rp_acceptor_address(acceptor), is_stream, &peer, TIMEOUT_MS) ==
            RP_OK);
    require(rp__acceptor_take(acceptor, is_stream, &channel, TIMEOUT_MS) == RP_OK);
    take_steps(channel, peer, data, size);
    rp_channel_close(channel, 0);
    rp_channel_close(peer, 0);
    require(rp_acceptor_close(acceptor) == RP_OK && rp_hub_close(hub) == RP_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    if (data[0] == 'h')
        parse_hello(data + 1, size - 1);
    else if (data[0] == 'p')
        parse_paths(data + 1, size - 1);
    else if (data[0] == 'e')
        parse_export(data + 1, size - 1);
    else
        run_channel(data + 1, size - 1, data[0] == 's');
    return 0;
}
