#include "msg/wire.h"

#define HELLO_MAGIC UINT32_C(0x31637072) /* "rpc1"; the digit is the protocol's version */
#define PROVEN_WORDS (offsetof(struct rp__hello, proof) / sizeof(uint64_t))

static uint64_t load_word(const uint8_t *bytes)
{
    uint64_t word = 0;
    memcpy(&word, bytes, sizeof(word));
    return le64toh(word);
}

static uint64_t rotate(uint64_t value, int bits)
{
    return value << bits | value >> (64 - bits);
}

static void sip_rounds(uint64_t v[4], int rounds)
{
    while (rounds-- > 0) {
        v[0] += v[1];
        v[2] += v[3];
        v[1] = rotate(v[1], 13) ^ v[0];
        v[3] = rotate(v[3], 16) ^ v[2];
        v[0] = rotate(v[0], 32) + v[3];
        v[2] += v[1];
        v[1] = rotate(v[1], 17) ^ v[2];
        v[3] = rotate(v[3], 21) ^ v[0];
        v[2] = rotate(v[2], 32);
    }
}

uint64_t rp__siphash(const uint8_t key[RP__SECRET_SIZE], const uint8_t *bytes, size_t words)
{
    const uint64_t low = load_word(key);
    const uint64_t high = load_word(key + sizeof(low));
    uint64_t v[4] = {low ^ UINT64_C(0x736f6d6570736575), high ^ UINT64_C(0x646f72616e646f6d),
                     low ^ UINT64_C(0x6c7967656e657261), high ^ UINT64_C(0x7465646279746573)};
    for (size_t i = 0; i <= words; i++) {
        const uint64_t word = i < words ? load_word(bytes + 8 * i) : (uint64_t)(8 * words) << 56;
        v[3] ^= word;
        sip_rounds(v, 2);
        v[0] ^= word;
    }
    v[2] ^= 0xff;
    sip_rounds(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

static struct rp__hello swap(struct rp__hello hello)
{
    hello.magic = htole32(hello.magic);
    hello.id = htole64(hello.id);
    hello.window = htole32(hello.window);
    hello.keepalive_ms = htole32(hello.keepalive_ms);
    hello.epoch = htole32(hello.epoch);
    hello.received = htole32(hello.received);
    hello.taken = htole32(hello.taken);
    hello.flags = htole32(hello.flags);
    return hello;
}

void rp__hello_encode(struct rp__hello hello, const uint8_t secret[RP__SECRET_SIZE],
                      uint8_t bytes[RP_CONNECT_DATA_MAX])
{
    uint8_t *proof = bytes + offsetof(struct rp__hello, proof);
    hello.magic = HELLO_MAGIC;
    hello = swap(hello);
    memcpy(bytes, &hello, sizeof(hello));
    memset(proof, 0, RP__SECRET_SIZE);
    if (secret == NULL)
        return;
    if (hello.kind == RP__HELLO_OPEN) {
        memcpy(proof, secret, RP__SECRET_SIZE);
    } else {
        const uint64_t tag = htole64(rp__siphash(secret, bytes, PROVEN_WORDS));
        memcpy(proof, &tag, sizeof(tag));
    }
}

bool rp__hello_decode(const uint8_t bytes[RP_CONNECT_DATA_MAX], struct rp__hello *hello)
{
    memcpy(hello, bytes, sizeof(*hello));
    *hello = swap(*hello);
    if (hello->magic != HELLO_MAGIC)
        return false;
    if (hello->kind == RP__HELLO_REFUSE)
        return true;
    return hello->kind >= RP__HELLO_OPEN && hello->kind <= RP__HELLO_ACCEPT &&
           hello->is_stream <= 1 && hello->is_opener <= 1 && hello->id != 0 && hello->window >= 1 &&
           hello->window <= RP_HUB_WINDOW_MAX && hello->keepalive_ms >= RP__KEEPALIVE_MIN_MS;
}

bool rp__hello_proves(const uint8_t bytes[RP_CONNECT_DATA_MAX],
                      const uint8_t secret[RP__SECRET_SIZE])
{
    return load_word(bytes + offsetof(struct rp__hello, proof)) ==
           rp__siphash(secret, bytes, PROVEN_WORDS);
}

const char *rp__refusal_text(enum rp__refusal refusal)
{
    switch (refusal) {
    case RP__REFUSAL_VERSION:
        return "the listener speaks another version of the channel protocol";
    case RP__REFUSAL_WRONG_KIND:
        return "one side asks for a stream and the other for a channel of messages";
    case RP__REFUSAL_FULL:
        return "the listener's backlog or its hub is full; try again later";
    case RP__REFUSAL_CLOSED:
        return "the listener has closed";
    case RP__REFUSAL_UNKNOWN:
        return "the peer no longer knows this channel";
    case RP__REFUSAL_STALE:
        return "a later attempt has overtaken this one";
    case RP__REFUSAL_NO_RESOURCES:
        return "the listener could not make a QP or get its buffers; try again later";
    default:
        return "the listener gave no known reason";
    }
}
