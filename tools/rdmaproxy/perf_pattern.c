#include "perf_pattern.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>

#define ODD_MULTIPLIER UINT64_C(0x9e3779b97f4a7c15)

static uint64_t scramble(uint64_t value)
{
    value *= ODD_MULTIPLIER;
    return value ^ (value >> 32);
}

static uint64_t seed_of(struct perf_pattern pattern)
{
    return scramble(scramble(pattern.message + 1) + 2 * (uint64_t)pattern.lane +
                    pattern.from_listener);
}

static uint64_t word_at(uint64_t seed, size_t offset)
{
    return htole64(scramble(seed + offset));
}

void perf_pattern_fill(struct perf_pattern pattern, uint8_t *data, size_t length)
{
    const uint64_t seed = seed_of(pattern);
    size_t offset = 0;
    uint64_t word;

    for (; length - offset >= sizeof(word); offset += sizeof(word)) {
        word = word_at(seed, offset);
        memcpy(data + offset, &word, sizeof(word));
    }
    word = word_at(seed, offset);
    memcpy(data + offset, &word, length - offset);
}

rp_status perf_pattern_check(struct perf_pattern pattern, const uint8_t *data, size_t length)
{
    const uint64_t seed = seed_of(pattern);
    size_t offset = 0;

    for (uint64_t word; length - offset >= sizeof(word); offset += sizeof(word)) {
        memcpy(&word, data + offset, sizeof(word));
        if (word != word_at(seed, offset))
            break;
    }
    /* What is left is the tail, or starts with a word that differs. */
    for (; offset < length; offset++) {
        const size_t place = offset % sizeof(uint64_t);
        const uint8_t expected = (uint8_t)(le64toh(word_at(seed, offset - place)) >> (8 * place));

        if (data[offset] != expected)
            return rp_fail(RP_ERR_PROTOCOL,
                           "verification failed: byte %zu of message %" PRIu64
                           " is 0x%02x, not 0x%02x",
                           offset, pattern.message, data[offset], expected);
    }
    return RP_OK;
}

rp_status perf_pattern_wrong_sum(uint64_t message)
{
    return rp_fail(RP_ERR_PROTOCOL, "verification failed: message %" PRIu64 " has the wrong sum",
                   message);
}
