/* What the conformance cases share: their tables, and a few constants.
 *
 * A case states the one strict result. It never asks which device it runs on: what a real device
 * does otherwise belongs in quirks.c, and what it cannot do in the case's `needs`. */
#ifndef RP_TESTS_CONFORMANCE_H
#define RP_TESTS_CONFORMANCE_H

#include <string.h>

#include "support/pair.h"
#include "support/suite.h"

#define ON_SEND (1U << RP_OP_SEND)
#define ON_SEND_IMM (1U << RP_OP_SEND_IMM)
#define ON_WRITE (1U << RP_OP_WRITE)
#define ON_WRITE_IMM (1U << RP_OP_WRITE_IMM)
#define ON_READ (1U << RP_OP_READ)
#define ON_COMPARE_SWAP (1U << RP_OP_COMPARE_SWAP)
#define ON_FETCH_ADD (1U << RP_OP_FETCH_ADD)
#define ON_ATOMICS (ON_COMPARE_SWAP | ON_FETCH_ADD)
#define ON_TRANSFERS (ON_SEND | ON_WRITE | ON_READ)
#define ON_ONE_SIDED (ON_WRITE | ON_READ | ON_FETCH_ADD)
#define ON_EACH_PATH (ON_TRANSFERS | ON_FETCH_ADD)
#define ON_ALL (ON_TRANSFERS | ON_SEND_IMM | ON_WRITE_IMM | ON_ATOMICS)

/* Each includes those before it. */
enum memory_choice {
    IN_ALLOCATED,
    IN_BOTH,  /* also the heap on both sides */
    IN_MIXED, /* also the heap on one side only */
    IN_EVERY, /* every kind of memory */
};

struct conformance_case {
    const char *name;
    void (*run)(const struct variant *variant);
    uint32_t opcodes; /* ON_ bits; none means a plain send */
    enum memory_choice memory;
    uint64_t needs; /* rp_cap bits beyond those that the opcode needs */
};
#define CASE(function, ...)                             \
    {                                                   \
        .name = #function, .run = function, __VA_ARGS__ \
    }
#define PLAIN_CASE(function) CASE(function, .opcodes = 0)

/* Each ends with an empty row. */
extern const struct conformance_case access_cases[], atomic_cases[], completion_cases[],
    connection_cases[], datagram_cases[], device_cases[], feature_cases[], memory_cases[],
    model_cases[], notification_cases[], ordering_cases[], posting_cases[], srq_cases[],
    state_cases[], teardown_cases[], transfer_cases[], waiting_cases[], moved_cases[],
    sequence_cases[], stand_in_cases[], unreliable_cases[], window_cases[];

const char *quirk_reason(const char *case_name, const char *result);

#define BAD_KEY(key) ((key) ^ 0x5a5a5aU)

/* Tuning under which a missing peer or receive is noticed soon. */
#define IMPATIENT                                                                    \
    {                                                                                \
        .ack_timeout_us = 4000, .retries = 2, .rnr_delay_us = 1000, .rnr_retries = 2 \
    }

#endif
