/* Two QPs with a buffer each, and one operation between them. */
#ifndef RP_TESTS_PAIR_H
#define RP_TESTS_PAIR_H

#include "support/end.h"

#define PAIR_SIZE (16 * KIB)
#define SMALL 64U
#define IMMEDIATE 0x01020304U

struct variant {
    rp_opcode opcode;
    enum memory_kind local;  /* the requester's memory */
    enum memory_kind remote; /* the responder's */
};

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
/* The remote right that the requester's own buffer needs: on iWARP, a read's target has one. */
uint32_t read_target_right(rp_opcode opcode);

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
