/* The bytes that wait for one socket. Headers and short payloads are copied into a queue, so that
 * many go in one system call. One long payload at a time stays in its registered buffers, and is
 * sent from there. The device's group's lock guards it. */
#ifndef RP_SOFT_STREAM_OUTPUT_H
#define RP_SOFT_STREAM_OUTPUT_H

#include "link/link.h"
#include "queue/sge.h"
#include "soft/stream/frame.h"

/* A payload up to this long costs less to copy than to give a system call of its own. */
#define STREAM_COPY_MAX (16U << 10)

struct stream_output {
    uint8_t *queue;
    uint32_t capacity;
    uint32_t start;
    uint32_t end;
    /* The payload that is sent in place follows the queue's bytes before `payload_at`. */
    uint32_t payload_at;
    uint32_t payload_left;
    struct rp__iov payload;
};

/* These three fail with RP_ERR_NO_MEMORY, or RP_ERR_LIMIT if the peer has long stopped reading. */

/* Appends a frame, and `frame->length` bytes from `source`, which is null if there are none. A
 * payload above STREAM_COPY_MAX stays in place, so there must be no other such. */
rp_status rp__stream_output_add(struct stream_output *output, const struct stream_frame *frame,
                                struct rp__iov *source);
rp_status rp__stream_output_add_bytes(struct stream_output *output,
                                      const struct stream_frame *frame, const void *payload);
/* Copies the rest of the payload into the queue, because its buffers are about to be given back. A
 * failure drops the payload, and so breaks the stream. */
rp_status rp__stream_output_copy_payload(struct stream_output *output);

bool rp__stream_output_uses(const struct stream_output *output, const uint8_t *data, size_t length);
/* Makes one system call, and returns the bytes written or the link's status. */
int rp__stream_output_write(struct stream_output *output, struct rp__link_socket *socket,
                            bool more);
/* Drops what is waiting, and frees the queue. */
void rp__stream_output_clear(struct stream_output *output);

static inline uint32_t stream_output_size(const struct stream_output *output)
{
    return output->end - output->start + output->payload_left;
}

#endif
