#include "soft/stream/output.h"

#include <errno.h>
#include <stdlib.h>

#include "base/api.h"

#define QUEUE_FIRST_SIZE (4U << 10)
#define QUEUE_KEPT_SIZE (256U << 10)
/* Payloads wait in their QPs, so only acknowledgements and control messages can come to this. */
#define QUEUE_LIMIT (4U << 20)

/* It leaves the queue at most half full, so that each byte is moved only a few times. */
static RP__NOINLINE rp_status make_room(struct stream_output *output, uint32_t length)
{
    const uint32_t used = output->end - output->start;
    if (used + length > QUEUE_LIMIT)
        return rp__fail_static(RP_ERR_LIMIT, "the peer keeps sending, and reads no answers");
    if (2 * (used + length) > output->capacity) {
        const uint32_t capacity =
            RP__MAX(QUEUE_FIRST_SIZE, (uint32_t)rp__next_power_of_two(2ULL * (used + length)));
        uint8_t *grown = realloc(output->queue, capacity);
        if (grown == NULL)
            return rp__fail_errno(ENOMEM, "cannot queue a message for the peer");
        output->queue = grown;
        output->capacity = capacity;
    }
    memmove(output->queue, output->queue + output->start, used);
    output->payload_at -= output->start;
    output->start = 0;
    output->end = used;
    return RP_OK;
}

static rp_status reserve(struct stream_output *output, uint32_t length)
{
    return RP__LIKELY(output->capacity - output->end >= length) ? RP_OK : make_room(output, length);
}

rp_status rp__stream_output_add(struct stream_output *output, const struct stream_frame *frame,
                                struct rp__iov *source)
{
    const uint32_t copied = frame->length <= STREAM_COPY_MAX ? frame->length : 0;
    RP__TRY(reserve(output, (uint32_t)sizeof *frame + copied));
    rp__stream_frame_encode(frame, output->queue + output->end);
    output->end += (uint32_t)sizeof *frame;
    if (copied != 0) {
        rp__iov_gather(source, output->queue + output->end, copied);
        output->end += copied;
    } else if (frame->length != 0) {
        output->payload_at = output->end;
        output->payload_left = frame->length;
        output->payload = *source;
    }
    return RP_OK;
}

rp_status rp__stream_output_add_bytes(struct stream_output *output,
                                      const struct stream_frame *frame, const void *payload)
{
    RP__TRY(reserve(output, (uint32_t)sizeof *frame + frame->length));
    rp__stream_frame_encode(frame, output->queue + output->end);
    if (frame->length != 0)
        memcpy(output->queue + output->end + sizeof *frame, payload, frame->length);
    output->end += (uint32_t)sizeof *frame + frame->length;
    return RP_OK;
}

rp_status rp__stream_output_copy_payload(struct stream_output *output)
{
    const uint32_t length = output->payload_left;
    if (length == 0)
        return RP_OK;
    output->payload_left = 0;
    RP__TRY(reserve(output, length));
    uint8_t *gap = output->queue + output->payload_at;
    memmove(gap + length, gap, output->end - output->payload_at);
    rp__iov_gather(&output->payload, gap, length);
    output->end += length;
    return RP_OK;
}

bool rp__stream_output_uses(const struct stream_output *output, const uint8_t *data, size_t length)
{
    const struct rp__iov *payload = &output->payload;
    for (uint32_t i = payload->next; output->payload_left != 0 && i < payload->count; i++)
        if ((uintptr_t)payload->spans[i].data - (uintptr_t)data < length)
            return true;
    return false;
}

int rp__stream_output_write(struct stream_output *output, struct rp__link_socket *socket, bool more)
{
    struct iovec buffers[RP_MAX_SGE + 2];
    size_t count = 0;
    const uint32_t split = output->payload_left != 0 ? output->payload_at : output->end;
    if (split != output->start)
        buffers[count++] = (struct iovec){output->queue + output->start, split - output->start};
    const struct rp__iov_span *span = &output->payload.spans[output->payload.next];
    for (uint32_t left = output->payload_left; left != 0; span++) {
        const uint32_t length = RP__MIN(span->length, left);
        buffers[count++] = (struct iovec){span->data, length};
        left -= length;
    }
    if (split != output->end)
        buffers[count++] = (struct iovec){output->queue + split, output->end - split};

    const int written = socket->link->network->send_vector(socket, buffers, count, more);
    if (written < 0)
        return written;
    const uint32_t before = RP__MIN((uint32_t)written, split - output->start);
    const uint32_t of_payload = RP__MIN((uint32_t)written - before, output->payload_left);
    rp__iov_skip(&output->payload, of_payload);
    output->payload_left -= of_payload;
    output->start += (uint32_t)written - of_payload;
    if (stream_output_size(output) == 0 && output->capacity > QUEUE_KEPT_SIZE)
        rp__stream_output_clear(output);
    else if (stream_output_size(output) == 0)
        output->start = output->end = 0;
    return written;
}

void rp__stream_output_clear(struct stream_output *output)
{
    free(output->queue);
    *output = (struct stream_output){0};
}
