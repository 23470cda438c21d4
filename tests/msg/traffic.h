/* Seeded two-way traffic of mixed sizes on the party's channel or stream, in background threads.
 * Each receiver knows exactly what must come next, so a loss, a repeat or a swap ends the test. */
#ifndef RP_TESTS_MSG_TRAFFIC_H
#define RP_TESTS_MSG_TRAFFIC_H

#include "party.h"

struct traffic {
    uint64_t seed_out;
    uint64_t seed_in;
    uint32_t largest;
    bool impatient; /* mixes in timeouts of 0 and 1 ms, and overwrites the buffer after each */
    /* Results. */
    uint64_t sent;
    uint64_t received;
};

/* These take a `struct traffic`. */
side_function traffic_start;
side_function traffic_stop;

/* Starts both sides. */
void traffic_begin(struct side *peer, struct traffic traffic);
/* Waits until this side has sent and received so many more messages. */
void traffic_await(uint64_t messages);
/* Stops both sides, and checks that each received all that the other sent. */
void traffic_end(struct side *peer);

#endif
