/* Mixed traffic and connection churn, for --rounds seconds, with flat memory and descriptors. It
 * rests most of the time, so that a long run can share its machine. */
#include <stdio.h>

#include "session.h"

#define DUTY_DIVISOR 10
#define WARM_UP_CYCLES 32
#define REPORT_MS 60000
#define HEAP_SLACK (256 * KIB)
#define RESIDENT_SLACK (4 * MIB)

struct soak {
    struct side *sides[2];
    struct pair lasting[2];
    uint64_t random;
    uint64_t cycles;
};

static void visit(struct side *host, bool dies)
{
    struct side *guest = side_spawn();
    expect_ok(side_open(guest));
    expect_ok(converse(guest, host, 5));
    if (dies)
        side_kill(guest);
    else
        side_exit(guest);
}

/* A new connection, traffic on the lasting ones, and now and then a process that comes and goes. */
static void cycle(struct soak *soak)
{
    expect_ok(converse(side_peer(), side_here(), 1 + random_below(&soak->random, 40)));
    for (struct pair *pair = soak->lasting; pair < soak->lasting + 2; pair++) {
        pair_refill(pair);
        expect_works(pair, 0, 1 + random_below(&soak->random, (uint32_t)pair->local.length));
    }
    if (soak->cycles % 8 == 0)
        visit(soak->sides[soak->cycles / 8 % 2], soak->cycles / 16 % 2 == 0);
    soak->cycles++;
}

static void run_until(struct soak *soak, int64_t deadline)
{
    while (now_ms() < deadline) {
        const int64_t start = now_ms();
        suite_step("cycle %lu", (unsigned long)soak->cycles);
        cycle(soak);
        const int64_t rest_ms = (now_ms() - start) * (DUTY_DIVISOR - 1);
        sleep_us(1000 * (rest_ms < 200 ? rest_ms : 200));
    }
}

static void report(const struct soak *soak, struct footprint footprints[2])
{
    printf("after %lu cycles:", (unsigned long)soak->cycles);
    for (size_t i = 0; i < 2; i++) {
        footprints[i] = footprint_of(soak->sides[i]);
        printf(" [%d descriptors, %d shared mappings, heap %zu KiB, resident %zu KiB]",
               footprints[i].descriptors, footprints[i].shared_mappings, footprints[i].heap / KIB,
               footprints[i].resident / KIB);
    }
    putchar('\n');
}

static void stays_flat(void)
{
    const struct variant sending = {RP_OP_SEND, MEMORY_HEAP, MEMORY_ALLOCATED};
    const struct variant reading = {RP_OP_READ, MEMORY_ALLOCATED, MEMORY_HEAP};
    struct soak soak = {
        .sides = {side_here(), side_peer()},
        .lasting = {PAIR(&sending, .size = 256 * KIB, .managed = true),
                    PAIR(&reading, .size = 256 * KIB, .responder_here = true)},
        .random = suite_options.seed,
    };
    struct footprint before[2];
    struct footprint after[2];
    while (soak.cycles < WARM_UP_CYCLES)
        cycle(&soak);
    report(&soak, before);
    const int64_t end = now_ms() + 1000LL * suite_rounds(2);
    do {
        run_until(&soak, now_ms() + REPORT_MS < end ? now_ms() + REPORT_MS : end);
        report(&soak, after);
    } while (now_ms() < end);

    for (size_t i = 0; i < 2; i++) {
        expect_no_growth(soak.sides[i], before[i]);
        /* A sanitizer holds on to freed memory, and looks for leaks itself. */
        expect(SANITIZED || after[i].heap <= before[i].heap + HEAP_SLACK);
        expect(SANITIZED || after[i].resident <= before[i].resident + RESIDENT_SLACK);
    }
}

const struct abuse_case soak_cases[] = {CASE(stays_flat), {0}};
