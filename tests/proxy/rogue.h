/* A client that speaks the protocol by hand, and so can break its rules. */
#ifndef TESTS_PROXY_ROGUE_H
#define TESTS_PROXY_ROGUE_H

#include "proxy.h"
#include "proxy/protocol/control.h"
#include "proxy/protocol/ring.h"

struct rogue {
    struct rp__control control;
    struct rp__link_mapping mapping;
    struct rp__proxy_shared *shared;
    struct rp__ring_writer posts;
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    uint32_t pd, cq, qp;
};

extern struct rogue rogue;

/* Opens the device, and makes a QP that is connected to itself. */
void rogue_enter(void);
void rogue_leave(void);

/* A call is prepared, filled in and then made. rogue_create() expects a handle in return. */
struct rp__proxy_call *rogue_prepare(enum rp__proxy_op op, uint32_t handle);
rp_status rogue_call(void);
uint32_t rogue_create(void);
void rogue_ring_doorbell(void);

/* The daemon hangs up on the rogue, with these words in its reason. */
void expect_dropped(const char *words);

/* A daemon with an honest client, which must still work afterwards. */
struct pair start_with_bystander(const char *settings);
void expect_unharmed(const struct pair *bystander, uint64_t dropped);

#endif
