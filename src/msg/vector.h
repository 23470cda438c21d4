/* A message's place in the caller's memory, which may be in several pieces. */
#ifndef RP_MSG_VECTOR_H
#define RP_MSG_VECTOR_H

#include <string.h>

#include "msg/region.h"

#define RP__COPY_STEP 2048U

struct rp__vector {
    uint32_t length; /* at most RP_MESSAGE_MAX */
    uint32_t count;
    struct rp__bytes pieces[RP_CHANNEL_PIECES_MAX];
};

/* Needs no lock. */
RP__INLINE void rp__vector_of(struct rp__vector *vector, const void *data, size_t length)
{
    vector->length = (uint32_t)RP__MIN(length, RP_MESSAGE_MAX);
    vector->count = 1;
    vector->pieces[0] = (struct rp__bytes){NULL, data, vector->length};
}

/* Needs no lock. Checks a caller's pieces. A receive may offer more room than a message needs. */
rp_status rp__vector_parse(struct rp__vector *vector, const struct iovec *pieces, uint32_t count,
                           rp_direction direction);

/* Keeps the hub memory that the pieces lie in from being freed, until rp__vector_release(). */
RP__INLINE void rp__vector_hold(struct rp__vector *vector, const rp_hub *hub)
{
    for (uint32_t i = 0; i < vector->count; i++)
        vector->pieces[i].region = rp__region_get(hub, vector->pieces[i].data);
}

RP__INLINE void rp__vector_release(const struct rp__vector *vector)
{
    for (uint32_t i = 0; i < vector->count; i++)
        rp__region_put(vector->pieces[i].region);
}

/* The bytes from `offset` on that lie in one piece, up to `most`. */
RP__INLINE struct rp__bytes rp__vector_at(const struct rp__vector *vector, uint32_t offset,
                                          uint32_t most)
{
    const struct rp__bytes *piece = vector->pieces;
    if (offset >= vector->length)
        return (struct rp__bytes){.length = 0};
    for (; offset >= piece->length; piece++)
        offset -= piece->length;
    return (struct rp__bytes){piece->region, piece->data + offset,
                              RP__MIN(piece->length - offset, most)};
}

void rp__copy_long_payload(uint8_t *to, const uint8_t *from, size_t length);

/* Copies between a caller's memory and a frame, and needs no lock. For a few bytes, a call costs
 * more than the copy. GCC would turn a memcpy of bounded length into a slow `rep movs`. */
RP__INLINE void rp__copy_payload(uint8_t *to, const uint8_t *from, size_t length)
{
    if (RP__LIKELY(length >= 8 && length <= 16)) {
        memcpy(to, from, 8);
        memcpy(to + length - 8, from + length - 8, 8);
    } else if (RP__UNLIKELY(length > RP__COPY_STEP)) {
        rp__copy_long_payload(to, from, length);
    } else if (length > 0) {
        memmove(to, from, length);
    }
}

/* These two need no lock, and the range must lie within the vector. */
void rp__vector_gather(const struct rp__vector *vector, uint32_t offset, uint8_t *to,
                       uint32_t length);
void rp__vector_scatter(const struct rp__vector *vector, uint32_t offset, const uint8_t *from,
                        uint32_t length);

#endif
