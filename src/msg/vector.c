#include "msg/vector.h"

#include <assert.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

rp_status rp__vector_parse(struct rp__vector *vector, const struct iovec *pieces, uint32_t count,
                           rp_direction direction)
{
    if (count > 0)
        RP__REQUIRE(pieces);
    if (count > RP_CHANNEL_PIECES_MAX)
        return rp_fail(RP_ERR_LIMIT, "a message in %u pieces is over the limit of %d", count,
                       RP_CHANNEL_PIECES_MAX);
    vector->length = 0;
    vector->count = count;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t length =
            (uint32_t)RP__MIN(pieces[i].iov_len, RP_MESSAGE_MAX - vector->length);
        if (pieces[i].iov_base == NULL && pieces[i].iov_len > 0)
            return rp_fail(RP_ERR_INVALID, "piece %u has %zu bytes and a null address", i,
                           pieces[i].iov_len);
        if (direction == RP_SENDING && length < pieces[i].iov_len)
            return rp_fail(RP_ERR_LIMIT, "cannot send: piece %u takes the message over 1 GiB", i);
        vector->pieces[i] = (struct rp__bytes){NULL, pieces[i].iov_base, length};
        vector->length += length;
    }
    return RP_OK;
}

/* AMD's family 19h, which is Zen 3 and Zen 4, runs `rep movs` at a fraction of its speed unless the
 * two alignments agree. Later CPUs are fastest with it. */
static bool rep_movs_needs_alignment(void)
{
#if defined(__x86_64__)
    static _Atomic uint32_t family;
    if (atomic_load_explicit(&family, memory_order_relaxed) == 0) {
        unsigned version = 0, unused[3];
        __get_cpuid(1, &version, &unused[0], &unused[1], &unused[2]);
        atomic_store_explicit(&family, (version >> 8 & 0xf) + (version >> 20 & 0xff),
                              memory_order_relaxed);
    }
    return atomic_load_explicit(&family, memory_order_relaxed) == 0x19;
#else
    return false;
#endif
}

/* A caller's alignment seldom agrees with a frame's. The steps are too short for libc to choose
 * `rep movs`, and use memmove, since GCC turns a memcpy of bounded length into that too. */
void rp__copy_long_payload(uint8_t *to, const uint8_t *from, size_t length)
{
    if (!rep_movs_needs_alignment()) {
        memcpy(to, from, length);
        return;
    }
    for (size_t done = 0; done < length; done += RP__COPY_STEP)
        memmove(to + done, from + done, RP__MIN(length - done, RP__COPY_STEP));
}

void rp__vector_gather(const struct rp__vector *vector, uint32_t offset, uint8_t *to,
                       uint32_t length)
{
    for (uint32_t done = 0; done < length;) {
        const struct rp__bytes piece = rp__vector_at(vector, offset + done, length - done);
        assert(piece.length > 0);
        rp__copy_payload(to + done, piece.data, piece.length);
        done += piece.length;
    }
}

void rp__vector_scatter(const struct rp__vector *vector, uint32_t offset, const uint8_t *from,
                        uint32_t length)
{
    for (uint32_t done = 0; done < length;) {
        const struct rp__bytes piece = rp__vector_at(vector, offset + done, length - done);
        assert(piece.length > 0);
        rp__copy_payload((uint8_t *)piece.data, from + done, piece.length);
        done += piece.length;
    }
}
