/* Limits each log statement by itself, so that one flood hides no other line. The logger's mutex
 * guards the table of statements. */
#include "base/util.h"
#include "log/log.h"

#define SITE_BITS 8
#define SITE_COUNT (1U << SITE_BITS)
#define PROBES 8

static struct site {
    uint64_t key;
    uint64_t second_ends_ns;
    uint64_t lines;
} sites[SITE_COUNT];

/* With no slot free, the statement with the fewest lines is replaced: it is the least likely to be
 * flooding. */
static struct site *find_site(uint64_t key)
{
    const uint64_t home = key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SITE_BITS);
    struct site *quietest = &sites[home];
    for (uint64_t i = 0; i < PROBES; i++) {
        struct site *site = &sites[(home + i) % SITE_COUNT];
        if (site->key == key)
            return site;
        if (site->lines < quietest->lines)
            quietest = site;
    }
    *quietest = (struct site){.key = key};
    return quietest;
}

struct rp__log_verdict rp__log_admit(const char *function, const char *format, uint64_t per_second,
                                     uint64_t now_ns)
{
    struct rp__log_verdict verdict = {.admitted = true};
    if (per_second == 0)
        return verdict;
    struct site *site = find_site((uint64_t)(uintptr_t)function << 24 ^ (uintptr_t)format);
    if (now_ns >= site->second_ends_ns) {
        verdict.dropped = site->lines > per_second ? site->lines - per_second : 0;
        site->second_ends_ns = now_ns + RP__NS_PER_S;
        site->lines = 0;
    }
    verdict.first_refusal = site->lines == per_second;
    verdict.admitted = site->lines++ < per_second;
    return verdict;
}
