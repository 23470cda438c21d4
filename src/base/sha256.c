#include "base/sha256.h"

#include <endian.h>
#include <string.h>

#define BLOCK_SIZE 64U
#define ROUNDS 64

struct hash {
    uint32_t state[8];
    uint8_t block[BLOCK_SIZE];
    uint64_t length;
};

/* The fractions of the square roots of the first 8 primes, and of the cube roots of the first 64.
 */
static const struct hash empty = {.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                            0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
static const uint32_t round_constants[ROUNDS] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, unsigned bits)
{
    return word >> bits | word << (32 - bits);
}

static void compress(struct hash *hash)
{
    uint32_t w[ROUNDS];
    memcpy(w, hash->block, BLOCK_SIZE);
    for (int i = 0; i < 16; i++)
        w[i] = be32toh(w[i]);
    for (int i = 16; i < ROUNDS; i++)
        w[i] = w[i - 16] + (rotate(w[i - 15], 7) ^ rotate(w[i - 15], 18) ^ w[i - 15] >> 3) +
               w[i - 7] + (rotate(w[i - 2], 17) ^ rotate(w[i - 2], 19) ^ w[i - 2] >> 10);
    uint32_t v[8];
    memcpy(v, hash->state, sizeof v);
    for (int i = 0; i < ROUNDS; i++) {
        const uint32_t choice = (v[4] & v[5]) ^ (~v[4] & v[6]);
        const uint32_t majority = (v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]);
        const uint32_t t1 = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) +
                            choice + round_constants[i] + w[i];
        const uint32_t t2 = (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) + majority;
        memmove(v + 1, v, sizeof v - sizeof v[0]);
        v[4] += t1;
        v[0] = t1 + t2;
    }
    for (size_t i = 0; i < RP__COUNT(v); i++)
        hash->state[i] += v[i];
}

static void add(struct hash *hash, const void *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        hash->block[hash->length++ % BLOCK_SIZE] = ((const uint8_t *)bytes)[i];
        if (hash->length % BLOCK_SIZE == 0)
            compress(hash);
    }
}

static struct rp__digest finish(struct hash *hash)
{
    static const uint8_t padding[BLOCK_SIZE] = {0x80};
    const uint64_t bits = htobe64(hash->length * 8);
    add(hash, padding, BLOCK_SIZE - (hash->length + sizeof bits) % BLOCK_SIZE);
    add(hash, &bits, sizeof bits);
    for (size_t i = 0; i < RP__COUNT(hash->state); i++)
        hash->state[i] = htobe32(hash->state[i]);
    struct rp__digest digest;
    memcpy(&digest, hash->state, sizeof digest);
    return digest;
}

struct rp__digest rp__sha256(const void *bytes, size_t length)
{
    struct hash hash = empty;
    add(&hash, bytes, length);
    return finish(&hash);
}

static struct rp__digest keyed(const struct rp__digest *key, uint8_t pad, const void *bytes,
                               size_t length)
{
    uint8_t block[BLOCK_SIZE];
    for (size_t i = 0; i < sizeof block; i++)
        block[i] = i < sizeof key->bytes ? key->bytes[i] ^ pad : pad;
    struct hash hash = empty;
    add(&hash, block, sizeof block);
    add(&hash, bytes, length);
    return finish(&hash);
}

struct rp__digest rp__hmac_sha256(const struct rp__digest *key, const void *bytes, size_t length)
{
    const struct rp__digest inner = keyed(key, 0x36, bytes, length);
    return keyed(key, 0x5c, &inner, sizeof inner);
}

bool rp__digest_equal(const struct rp__digest *a, const struct rp__digest *b)
{
    volatile uint8_t difference = 0;
    for (size_t i = 0; i < sizeof a->bytes; i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return difference == 0;
}
