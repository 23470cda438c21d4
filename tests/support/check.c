#include "support/check.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "support/suite.h"

void fail_at(struct where where, const char *format, ...)
{
    char message[SUITE_TEXT_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    suite_fail(where, message);
}

void skip_because(const char *format, ...)
{
    char reason[SUITE_TEXT_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(reason, sizeof reason, format, args);
    va_end(args);
    suite_skip(reason);
}

static bool is_quirk(const char *aspect, const char *found)
{
    char result[128];
    snprintf(result, sizeof result, "%s %s", aspect, found);
    return suite_accepts(result);
}

bool compare_result(struct where where, const char *aspect, const char *found, const char *wanted)
{
    if (strcmp(found, wanted) == 0)
        return true;
    if (!is_quirk(aspect, found))
        fail_at(where, "found \"%s %s\", wanted %s", aspect, found, wanted);
    return false;
}

void expect_equal_at(struct where where, const char *text, uint64_t found, uint64_t wanted)
{
    if (found != wanted)
        fail_at(where, "%s is %" PRId64 " (%#" PRIx64 "), wanted %" PRId64 " (%#" PRIx64 ")", text,
                (int64_t)found, found, (int64_t)wanted, wanted);
}

int expect_ok_at(struct where where, const char *text, int result)
{
    if (result < 0)
        fail_at(where, "%s gave %s: %s", text, rp_status_name(result), rp_last_error());
    return result;
}

bool expect_status_at(struct where where, const char *text, int result, rp_status wanted)
{
    const char *name = rp_status_name(result < 0 ? result : RP_OK);
    if (result != wanted) {
        if (is_quirk("call", name))
            return false;
        fail_at(where, "found \"call %s\", wanted %s, from %s: %s", name, rp_status_name(wanted),
                text, result < 0 ? rp_last_error() : "no error");
    }
    if (result < 0 && rp_last_error()[0] == '\0')
        fail_at(where, "%s gave %s without an error message", text, name);
    return true;
}

void expect_mention_at(struct where where, const char *words)
{
    if (strcasestr(rp_last_error(), words) == NULL)
        fail_at(where, "\"%s\" does not mention \"%s\"", rp_last_error(), words);
}

int scaled_ms(int ms)
{
    const char *text = getenv("RP_TEST_TIME_SCALE");
    const double scale = text != NULL ? strtod(text, NULL) : 1;
    return scale > 1 ? (int)(ms * scale) : ms;
}

int patience_unless(const char *aspect, const char *found)
{
    char result[128];
    snprintf(result, sizeof result, "%s %s", aspect, found);
    return suite_would_accept(result) ? 4 * QUIET_MS : PATIENCE_MS;
}

int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void sleep_us(int64_t us)
{
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    const int64_t ns = until.tv_nsec + us * 1000;
    until.tv_sec += ns / 1000000000;
    until.tv_nsec = ns % 1000000000;
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
        continue;
}

void test_address(char address[RP_ADDRESS_MAX], unsigned port)
{
    const char *host = getenv("RP_TEST_HOST");
    if (host == NULL)
        host = "127.0.0.1";
    if (strchr(host, ':') != NULL && host[0] != '[')
        snprintf(address, RP_ADDRESS_MAX, "[%s]:%u", host, port);
    else
        snprintf(address, RP_ADDRESS_MAX, "%s:%u", host, port);
}

uint64_t random_next(uint64_t *state)
{
    uint64_t value = *state += 0x9e3779b97f4a7c15U;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
    value = (value ^ value >> 27) * 0x94d049bb133111ebU;
    return value ^ value >> 31;
}

uint32_t random_below(uint64_t *state, uint32_t bound)
{
    return (uint32_t)(random_next(state) % bound);
}
