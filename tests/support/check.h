/* Assertions that name statuses and quote the library's explanation, and the tests' clock. */
#ifndef RP_TESTS_CHECK_H
#define RP_TESTS_CHECK_H

#include <rdmaproxy/rdmaproxy.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB 1024U
#define MIB (1024U * KIB)

/* The line of a test that a helper reports its failure at. */
struct where {
    const char *file;
    int line;
};
#define HERE ((struct where){__FILE__, __LINE__})

/* Both end the running case. Outside a case, as in a peer process, they end the process. */
_Noreturn void fail_at(struct where where, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
_Noreturn void skip_because(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Fails unless the two results are the same, or the suite accepts "ASPECT FOUND" as a quirk.
 * Returns whether they were the same. */
bool compare_result(struct where where, const char *aspect, const char *found, const char *wanted);

void expect_equal_at(struct where where, const char *text, uint64_t found, uint64_t wanted);
int expect_ok_at(struct where where, const char *text, int result);
bool expect_status_at(struct where where, const char *text, int result, rp_status wanted);
void expect_mention_at(struct where where, const char *words);

#define expect(condition) ((condition) ? (void)0 : fail_at(HERE, "not true: %s", #condition))
#define expect_equal(found, wanted) \
    expect_equal_at(HERE, #found, (uint64_t)(found), (uint64_t)(wanted))
/* Passes on a count. */
#define expect_ok(call) expect_ok_at(HERE, #call, call)
/* A failure must also have set an error message. */
#define expect_status(call, wanted) expect_status_at(HERE, #call, call, wanted)
/* The latest failure's error message holds these words, in either case. */
#define expect_mention(words) expect_mention_at(HERE, words)

/* Multiplies by RP_TEST_TIME_SCALE. */
int scaled_ms(int ms);
/* How long to wait for what must happen, and for what must not. */
#define PATIENCE_MS scaled_ms(10000)
#define QUIET_MS scaled_ms(3)
/* PATIENCE_MS, or a short while if a quirk says that the wait will end with "ASPECT FOUND". */
int patience_unless(const char *aspect, const char *found);

int64_t now_ms(void);
void sleep_us(int64_t us);

/* `host:port` on RP_TEST_HOST. */
void test_address(char address[RP_ADDRESS_MAX], unsigned port);

/* A seeded generator: the same state gives the same numbers on every machine. */
uint64_t random_next(uint64_t *state);
uint32_t random_below(uint64_t *state, uint32_t bound);

#endif
