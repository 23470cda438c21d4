/* What the conformance cases share: their tables, and a connected pair of QPs.
 *
 * A case states the one strict result. It never asks which device it runs on: what a real device
 * does otherwise belongs in quirks.c, and what it cannot do in the case's `needs`. */
#ifndef RP_TESTS_CONFORMANCE_H
#define RP_TESTS_CONFORMANCE_H

#include <string.h>

#include "support/end.h"
#include "support/suite.h"

/* One run of a case. */
struct variant {
    rp_opcode opcode;
    enum memory_kind local;  /* the requester's memory */
    enum memory_kind remote; /* the responder's */
};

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
    connection_cases[], datagram_cases[], device_cases[], memory_cases[], model_cases[],
    notification_cases[], ordering_cases[], posting_cases[], srq_cases[], state_cases[],
    teardown_cases[], transfer_cases[];

const char *quirk_reason(const char *case_name, const char *result);

#define PAIR_SIZE (16 * KIB)
#define SMALL 64U
#define IMMEDIATE 0x01020304U
#define BAD_KEY(key) ((key) ^ 0x5a5a5aU)

/* Tuning under which a missing peer or receive is noticed soon. */
#define IMPATIENT                                                                    \
    {                                                                                \
        .ack_timeout_us = 4000, .retries = 2, .rnr_delay_us = 1000, .rnr_retries = 2 \
    }

struct pair_options {
    size_t size; /* of each buffer; default PAIR_SIZE */
    rp_qp_attr requester;
    rp_qp_attr responder;
    bool responder_here; /* otherwise the requester is in this process */
    bool unconnected;
    bool managed;      /* connect through a listener, not from endpoints */
    struct side *peer; /* default: the usual one */
};

struct pair {
    rp_opcode opcode;
    struct end requester;
    struct end responder;
    struct buffer local;  /* the requester's */
    struct buffer remote; /* the responder's, with just the right that the opcode needs */
};

struct pair pair_create(const struct variant *variant, struct pair_options options);
#define PAIR(variant, ...) pair_create(variant, (struct pair_options){__VA_ARGS__})
#define PLAIN_PAIR(variant) PAIR(variant, .size = PAIR_SIZE)

bool opcode_is_atomic(rp_opcode opcode);
bool opcode_fetches(rp_opcode opcode);
bool opcode_takes_receive(rp_opcode opcode);
uint32_t opcode_right(rp_opcode opcode);

/* The pair's operation between the same part of both buffers; an atomic adds 1 to the first aligned
 * word there. pair_prepare() also posts the receive that it needs, under the same id. */
struct work pair_work(const struct pair *pair, uint64_t id, size_t offset, size_t length);
struct work pair_prepare(const struct pair *pair, uint64_t id, size_t offset, size_t length);

/* The completions, with their fields, and the data of that operation. */
void expect_arrival_at(struct where where, const struct pair *pair, uint64_t id, size_t offset,
                       size_t length);
void expect_done_at(struct where where, const struct pair *pair, uint64_t id, size_t offset,
                    size_t length);
/* Prepares, posts and checks one. */
void expect_works_at(struct where where, const struct pair *pair, size_t offset, size_t length);
#define expect_arrival(...) expect_arrival_at(HERE, __VA_ARGS__) /* all but the send completion */
#define expect_done(...) expect_done_at(HERE, __VA_ARGS__)
#define expect_works(...) expect_works_at(HERE, __VA_ARGS__)

/* Gives new bytes to the buffer that the pair's operation copies from. */
void pair_refill(struct pair *pair);
/* Both QPs go through RESET and are connected again, from endpoints. */
void pair_reconnect(const struct pair *pair);

bool is_readable(int fd, int timeout_ms);

#endif
