/* `rdmaproxy perf` with one fault, named by $FAULT, in what it posts:
 *
 *     data  the 20th request of the test moves the wrong bytes
 *     hub   the same, for a message on a channel or a stream
 *     plan  the client asks the listener for a depth far over the limit
 */
#include <stdlib.h>
#include <string.h>

#include "common/cli.h"
#include "rdmaproxy/commands.h"
#include "rdmaproxy/perf_plan.h"

#define FAULTY_REQUEST 20

rp_status real_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count,
                         uint32_t *posted) __asm__("__real_rp_post_send");
rp_status faulty_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count,
                           uint32_t *posted) __asm__("__wrap_rp_post_send");

rp_status real_channel_send(rp_channel *channel, const void *data, size_t length,
                            int timeout_ms) __asm__("__real_rp_channel_send");
rp_status faulty_channel_send(rp_channel *channel, uint8_t *data, size_t length,
                              int timeout_ms) __asm__("__wrap_rp_channel_send");
int real_stream_write(rp_stream *stream, const void *data, size_t length,
                      int timeout_ms) __asm__("__real_rp_stream_write");
int faulty_stream_write(rp_stream *stream, uint8_t *data, size_t length,
                        int timeout_ms) __asm__("__wrap_rp_stream_write");

static bool fault_is(const char *name)
{
    const char *fault = getenv("FAULT");

    return fault != NULL && strcmp(fault, name) == 0;
}

static bool fault_is_due(const char *name)
{
    static int requests;

    return fault_is(name) && ++requests == FAULTY_REQUEST;
}

static void spoil_plan(uint8_t *wire)
{
    struct perf_message message;

    if (perf_message_decode(wire, PERF_MESSAGE_SIZE, &message) == RP_OK) {
        message.plan.depth = 1000000000;
        perf_message_encode(&message, wire);
    }
}

rp_status faulty_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    const rp_sge sge = wrs->sge_count != 0 ? *wrs->sges : (rp_sge){0};
    uint8_t *data = (uint8_t *)(uintptr_t)sge.addr;
    rp_send_wr wr = *wrs;

    if (sge.length == PERF_MESSAGE_SIZE && fault_is("plan"))
        spoil_plan(data);
    /* Control messages, credits and the marks of write-lat are left alone. */
    if (sge.length <= 1 || sge.length == PERF_MESSAGE_SIZE || count != 1 || !fault_is_due("data"))
        return real_post_send(qp, wrs, count, posted);
    if (wr.opcode == RP_OP_READ)
        wr.remote_addr++;
    else if (wr.opcode == RP_OP_FETCH_ADD)
        wr.operand++;
    else
        data[sge.length - 1] ^= 1;
    return real_post_send(qp, &wr, 1, posted);
}

rp_status faulty_channel_send(rp_channel *channel, uint8_t *data, size_t length, int timeout_ms)
{
    data[length - 1] ^= fault_is_due("hub");
    return real_channel_send(channel, data, length, timeout_ms);
}

int faulty_stream_write(rp_stream *stream, uint8_t *data, size_t length, int timeout_ms)
{
    data[length - 1] ^= fault_is_due("hub");
    return real_stream_write(stream, data, length, timeout_ms);
}

int main(int argc, char **argv)
{
    return cli_finish(perf_main(argc - 1, argv + 1));
}
