/* The application benchmarks on UCX's own API, as one line of JSON.
 *
 *     ucx lat|bw|gets CPU-A CPU-B MILLISECONDS SIZE       (a CPU may be "any")
 *
 * `lat` and `bw` do the work of `rdmaproxy perf send-lat --touch` and `send-bw --touch` with tagged
 * messages. `gets` does that of `patterns scattered-reads`, which has its own sizes. The buffers
 * are heap memory, and the worker has UCX's default thread mode, which takes no locks.
 */
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#include "../support/scatter.h"
#include "../support/support.h"
#include "common/cli.h"
#include "common/json.h"
#include "common/touch.h"

#define BUFFERS_MAX 128
#define BLOB_MAX 4096
#define TAG 1
#define POLLS_PER_YIELD 4096U /* as in rdmaproxy perf */

struct side {
    bool answers;
    int socket;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    size_t size;
    uint32_t buffers; /* a power of two */
    uint8_t *source;
    uint8_t *sink;
    ucs_status_ptr_t sends[BUFFERS_MAX];
    ucs_status_ptr_t receives[BUFFERS_MAX];
    uint64_t sent;
    uint64_t received;
    uint64_t remote_addr;
    ucp_rkey_h rkey;
    uint64_t random;
};

static const ucp_request_param_t defaults;

static void check(ucs_status_t status)
{
    if (status != UCS_OK)
        exit(cli_fail("UCX: %s", ucs_status_string(status)));
}

static void finish(const struct side *side, ucs_status_ptr_t *request)
{
    ucs_status_t status;

    if (*request == NULL)
        return;
    if (UCS_PTR_IS_ERR(*request))
        check(UCS_PTR_STATUS(*request));
    for (uint32_t polls = 1; (status = ucp_request_check_status(*request)) == UCS_INPROGRESS;
         polls++) {
        if (ucp_worker_progress(side->worker) == 0 && polls % POLLS_PER_YIELD == 0)
            sched_yield();
    }
    check(status);
    ucp_request_free(*request);
    *request = NULL;
}

/* Sends `length` bytes of ours, and returns what the other side sent in the same call. */
static const void *exchange(const struct side *side, const void *ours, size_t length)
{
    static _Alignas(8) uint8_t blob[BLOB_MAX];

    if (length > sizeof(blob))
        exit(cli_fail("UCX's address is %zu bytes long", length));
    memcpy(blob, ours, length);
    bench_write(side->socket, blob, sizeof(blob));
    bench_read(side->socket, blob, sizeof(blob));
    return blob;
}

static void connect_sides(struct side *side, uint64_t features)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;
    size_t length;

    check(ucp_init(&params, NULL, &side->context));
    check(ucp_worker_create(side->context, &(ucp_worker_params_t){0}, &side->worker));
    check(ucp_worker_get_address(side->worker, &address, &length));
    peer.address = exchange(side, address, length);
    check(ucp_ep_create(side->worker, &peer, &side->endpoint));
    ucp_worker_release_address(side->worker, address);
}

static void post_receive(struct side *side, uint32_t index, size_t length)
{
    side->receives[index] = ucp_tag_recv_nbx(side->worker, side->sink + index * side->size, length,
                                             TAG, UINT64_MAX, &defaults);
}

static void produce(struct side *side, size_t length)
{
    const uint32_t index = (uint32_t)side->sent & (side->buffers - 1);
    uint8_t *data = side->source + index * side->size;

    finish(side, &side->sends[index]);
    touch_write(data, length, side->sent++);
    side->sends[index] = ucp_tag_send_nbx(side->endpoint, data, length, TAG, &defaults);
}

static void consume(struct side *side, size_t length)
{
    const uint32_t index = (uint32_t)side->received & (side->buffers - 1);

    finish(side, &side->receives[index]);
    if (!touch_read(side->sink + index * side->size, length, side->received++))
        exit(cli_fail("a message arrived wrong"));
    post_receive(side, index, side->size);
}

static void finish_sends(struct side *side)
{
    for (uint32_t i = 0; i < side->buffers; i++)
        finish(side, &side->sends[i]);
}

static void ping_pong(void *argument, uint64_t count)
{
    struct side *side = argument;

    for (; count > 0; count--) {
        if (side->answers)
            consume(side, side->size);
        produce(side, side->size);
        if (!side->answers)
            consume(side, side->size);
    }
    finish_sends(side);
}

/* An empty message comes back when the receiver has read them all. */
static void stream(void *argument, uint64_t count)
{
    struct side *side = argument;

    for (; count > 0; count--)
        (side->answers ? consume : produce)(side, side->size);
    (side->answers ? produce : consume)(side, 0);
    finish_sends(side);
}

static void open_messages(struct side *side)
{
    side->buffers = touch_buffers(side->size);
    side->source = bench_heap(side->buffers * side->size);
    side->sink = bench_heap(side->buffers * side->size);
    connect_sides(side, UCP_FEATURE_TAG);
    for (uint32_t i = 0; i < side->buffers; i++)
        post_receive(side, i, side->size);
}

static void open_gets(struct side *side)
{
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                              UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = bench_heap(SCATTER_POOL),
                                .length = SCATTER_POOL};
    const uint64_t address = (uintptr_t)map.address;
    ucp_mem_h region;
    void *key;
    size_t length;

    scatter_fill(map.address);
    side->buffers = 1;
    side->sink = bench_heap(SCATTER_SINK);
    connect_sides(side, UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    check(ucp_mem_map(side->context, &map, &region));
    check(ucp_rkey_pack(side->context, region, &key, &length));
    check(ucp_ep_rkey_unpack(side->endpoint, exchange(side, key, length), &side->rkey));
    memcpy(&side->remote_addr, exchange(side, &address, sizeof(address)), sizeof(address));
    side->size = 0;
    post_receive(side, 0, 0);
}

/* The target makes progress until an empty message ends the pass. */
static void scattered_gets(void *argument, uint64_t count)
{
    struct side *side = argument;

    for (; count > 0 && !side->answers; count--) {
        struct scatter_read reads[SCATTER_BATCH];
        ucs_status_ptr_t requests[SCATTER_BATCH];

        scatter_plan(&side->random, reads);
        for (size_t i = 0; i < SCATTER_BATCH; i++)
            requests[i] = ucp_get_nbx(side->endpoint, side->sink + reads[i].to, reads[i].length,
                                      side->remote_addr + reads[i].from, side->rkey, &defaults);
        for (size_t i = 0; i < SCATTER_BATCH; i++)
            finish(side, &requests[i]);
        if (!scatter_arrived(side->sink, reads))
            exit(cli_fail("a read brought the wrong bytes"));
    }
    (side->answers ? consume : produce)(side, 0);
    finish_sends(side);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*open)(struct side *side);
        bench_pass pass;
        double messages; /* in one operation */
    } tests[] = {{"lat", open_messages, ping_pong, 2},
                 {"bw", open_messages, stream, 1},
                 {"gets", open_gets, scattered_gets, SCATTER_BATCH}};
    static struct side side;

    cli_set_name("ucx");
    for (size_t i = 0; argc == 6 && i < sizeof(tests) / sizeof(tests[0]); i++) {
        if (strcmp(argv[1], tests[i].name) != 0)
            continue;
        side.size = bench_argument("SIZE", argv[5], 1, 1U << 30);

        const uint64_t milliseconds = bench_argument("MILLISECONDS", argv[4], 1, 60000);
        const struct bench_pair pair = bench_pair_start(argv[2], argv[3]);

        side.answers = pair.peer == 0;
        side.socket = pair.socket;
        tests[i].open(&side);

        const double rate = bench_pair_measure(&pair, milliseconds, tests[i].pass, &side);
        struct json json = json_begin(stdout);

        json_double(&json, "msgs_per_s", rate * tests[i].messages);
        json_string(&json, "version", ucp_get_version_string());
        json_end(&json);
        return cli_finish(CLI_DONE);
    }
    fputs("Usage: ucx lat|bw|gets CPU-A CPU-B MILLISECONDS SIZE\n", stderr);
    return CLI_USAGE;
}
