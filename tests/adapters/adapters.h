/* Tests of the library and the daemon on the model of each adapter (model/model.h).
 *
 * The model's fabric lies inside one process. On a device that is used directly, both ends are
 * therefore in this one. Through the daemon, the responder is a second client. */
#ifndef TESTS_ADAPTERS_ADAPTERS_H
#define TESTS_ADAPTERS_ADAPTERS_H

#include "support/pair.h"
#include "support/suite.h"

#define LONG_MESSAGE (96 * KIB)

struct adapter_case {
    const char *name;
    void (*run)(void);
};
#define CASE(function)                       \
    {                                        \
        .name = #function, .run = (function) \
    }

extern const struct adapter_case capability_cases[], life_cycle_cases[], several_cases[];

bool through_daemon(void);
struct side *responder_side(void);

/* Two unconnected RC QPs, and a buffer for each with every right that the device has. */
struct pair pair_unconnected(enum memory_kind kind, rp_qp_attr attr);
/* Connects them through a listener. Unlike ends_connect_managed(), it takes no event. */
void pair_connect(const struct pair *pair);
struct pair pair_connected(enum memory_kind kind, rp_qp_attr attr);
/* Carries out one operation on fresh data, and checks its completions and every byte. */
void expect_transfer(struct pair *pair, rp_opcode opcode, size_t length);
/* A UD QP in this process, with a buffer. */
struct end datagram_end(struct buffer *buffer);
/* Passes over other events. */
void await_event(const struct end *end, rp_event_type type);

#endif
