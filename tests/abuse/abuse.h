/* What the abuse cases share. They all run on `shm`. */
#ifndef RP_TESTS_ABUSE_H
#define RP_TESTS_ABUSE_H

#include <string.h>

#include "support/pair.h"
#include "support/suite.h"

#ifdef __has_feature
#define THREAD_SANITIZED __has_feature(thread_sanitizer)
#define SANITIZED (__has_feature(address_sanitizer) || THREAD_SANITIZED)
#elif defined(__SANITIZE_THREAD__)
#define THREAD_SANITIZED true
#define SANITIZED true
#elif defined(__SANITIZE_ADDRESS__)
#define THREAD_SANITIZED false
#define SANITIZED true
#else
#define THREAD_SANITIZED false
#define SANITIZED false
#endif

struct abuse_case {
    const char *name;
    void (*run)(void);
};
#define CASE(function)      \
    {                       \
#function, function \
    }

/* Each ends with an empty row. */
extern const struct abuse_case confinement_cases[], death_cases[], failure_cases[], host_cases[],
    limit_cases[], soak_cases[], thread_cases[];

/* What a process holds. */
struct footprint {
    int descriptors;
    int threads;
    int shared_mappings;
    size_t address_space;
    size_t resident;
    size_t heap;
};
struct footprint footprint_of(struct side *side);
/* Waits for the descriptors, threads and shared mappings to be no more than they were. */
void expect_no_growth_at(struct where where, struct side *side, struct footprint before);
#define expect_no_growth(...) expect_no_growth_at(HERE, __VA_ARGS__)

/* Not counting "." and "..". */
int count_entries(const char *folder);

/* Keeps the side's log to itself; has_logged() searches, and forgets, its latest error. */
void capture_log(struct side *side);
bool has_logged(struct side *side, const char *words);

void set_setting(struct side *side, const char *name, const char *value);
/* Makes the side an ordinary user if it is root. Returns whether it was. */
bool drop_root(struct side *side, uid_t uid);
#define NOBODY 65534

#endif
