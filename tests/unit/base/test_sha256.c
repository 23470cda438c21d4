/* SHA-256 against the examples of FIPS 180-2, and its HMAC against those of RFC 4231. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "base/sha256.h"

static void expect_digest(struct rp__digest digest, const char *wanted)
{
    char text[2 * sizeof digest + 1];
    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(text + 2 * i, 3, "%02x", digest.bytes[i]);
    assert_string_equal(text, wanted);
}

static struct rp__digest hash_of(const char *text)
{
    return rp__sha256(text, strlen(text));
}

static struct rp__digest hmac_of(struct rp__digest key, const char *text)
{
    return rp__hmac_sha256(&key, text, strlen(text));
}

static void hashes_match_the_published_ones(void **state)
{
    (void)state;
    static char million[1000000];
    memset(million, 'a', sizeof million);
    expect_digest(hash_of(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    expect_digest(hash_of("abc"),
                  "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    expect_digest(hash_of("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
                  "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
    expect_digest(rp__sha256(million, sizeof million),
                  "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

/* The hash of the hashes of 0, 1, ... 129 zeros, as Python's hashlib gives it. */
static void every_length_is_padded_rightly(void **state)
{
    (void)state;
    static const uint8_t zeros[130];
    struct rp__digest digests[sizeof zeros];
    for (size_t length = 0; length < sizeof zeros; length++)
        digests[length] = rp__sha256(zeros, length);
    expect_digest(rp__sha256(digests, sizeof digests),
                  "d26cf8eafa144521d64bdc66b8314175fd9e78310979a068c8b8b2ea18636450");
}

/* HMAC pads a short key with zeros, and hashes a long one. */
static void hmacs_match_the_published_ones(void **state)
{
    (void)state;
    struct rp__digest key = {{0}};
    memset(key.bytes, 0x0b, 20);
    expect_digest(hmac_of(key, "Hi There"),
                  "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
    expect_digest(hmac_of((struct rp__digest){"Jefe"}, "what do ya want for nothing?"),
                  "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
    uint8_t long_key[131];
    memset(long_key, 0xaa, sizeof long_key);
    expect_digest(hmac_of(rp__sha256(long_key, sizeof long_key),
                          "Test Using Larger Than Block-Size Key - Hash Key First"),
                  "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

static void digests_differ_by_any_bit(void **state)
{
    (void)state;
    const struct rp__digest digest = hash_of("abc");
    for (size_t bit = 0; bit < 8 * sizeof digest; bit++) {
        struct rp__digest other = digest;
        assert_true(rp__digest_equal(&digest, &other));
        other.bytes[bit / 8] ^= (uint8_t)(1U << bit % 8);
        assert_false(rp__digest_equal(&digest, &other));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hashes_match_the_published_ones),
        cmocka_unit_test(every_length_is_padded_rightly),
        cmocka_unit_test(hmacs_match_the_published_ones),
        cmocka_unit_test(digests_differ_by_any_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
