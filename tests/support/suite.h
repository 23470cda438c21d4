/* Runs named cases under CMocka, with a filter, a watchdog, a closing summary and JUnit output. */
#ifndef RP_TESTS_SUITE_H
#define RP_TESTS_SUITE_H

#include "support/check.h"

#define SUITE_TEXT_MAX 1024

struct suite {
    const char *name;
    /* Why a result that differs from the strict one is acceptable in this case, or null. */
    const char *(*quirk_reason)(const char *case_name, const char *result);
    /* Calls suite_add() for each case. */
    void (*add_cases)(void);
};

struct suite_options {
    uint64_t seed;
    uint32_t rounds; /* 0: each case's own quick count */
};
extern struct suite_options suite_options;

/* `argument` must outlive the run. */
void suite_add(const char *name, void (*run)(const void *argument), const void *argument);

/* The whole of main(), for the test process and for the peers that it starts. */
int suite_main(const struct suite *suite, int argc, char **argv);

/* --rounds, or `quick` without it. */
uint32_t suite_rounds(uint32_t quick);

/* Tells the watchdog that a long case is alive, and names the step in any failure that follows. */
void suite_step(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* For the helpers. Accepting a result records the quirk. */
_Noreturn void suite_fail(struct where where, const char *message);
_Noreturn void suite_skip(const char *reason);
bool suite_would_accept(const char *result);
bool suite_accepts(const char *result);

#endif
