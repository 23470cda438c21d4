/* SHA-256 (FIPS 180-4) and its HMAC (RFC 2104), for short handshake messages. They are here because
 * the library links nothing but libc. Nothing here has state. */
#ifndef RP_BASE_SHA256_H
#define RP_BASE_SHA256_H

#include "base/util.h"

struct rp__digest {
    uint8_t bytes[32];
};

struct rp__digest rp__sha256(const void *bytes, size_t length);
struct rp__digest rp__hmac_sha256(const struct rp__digest *key, const void *bytes, size_t length);
/* Takes the same time wherever the two differ. */
bool rp__digest_equal(const struct rp__digest *a, const struct rp__digest *b);

#endif
