/* One end of a connection that carries every operation, on both kinds of memory, in both
 * directions. Any step may fail and says how; only wrong data and missing error messages fail the
 * test.
 */
#ifndef RP_TESTS_SESSION_H
#define RP_TESTS_SESSION_H

#include <stdatomic.h>

#include "abuse.h"

#define SESSION_REGIONS 2

struct session_keys {
    uint64_t addr[SESSION_REGIONS];
    uint32_t rkey[SESSION_REGIONS];
};

struct session {
    /* Set by the caller. */
    rp_device *device; /* null: it opens one of its own */
    uint64_t random;
    int timeout_ms; /* for connecting; default PATIENCE_MS */
    /* Either may be null. A wait for completions ends once the flag is set, or the QP fails. */
    const atomic_bool *give_up;
    rp_qp *partner;

    bool owns_device;
    rp_event_queue *events;
    rp_pd *pd;
    rp_cq *cq;
    rp_mr *regions[SESSION_REGIONS];
    uint8_t *heap;
    rp_qp *qp;
    struct session_keys peer;
    uint64_t additions[SESSION_REGIONS];
    uint32_t region, offset, length; /* of the round under way */
};

/* Passes a result on, and insists that a failure comes with a new error message. */
#define ATTEMPT(call) (forget_message(), explained(HERE, #call, call))
#define TRY(call)                        \
    do {                                 \
        const int tried = ATTEMPT(call); \
        if (tried < 0)                   \
            return tried;                \
    } while (0)
void forget_message(void);
int explained(struct where where, const char *text, int result);

/* session_close() is due even after a failure. */
rp_status session_open(struct session *session);
struct session_keys session_keys(const struct session *session);
/* Both return at once; session_await() waits for the outcome. */
rp_status session_connect(struct session *session, const char *address);
rp_status session_accept(struct session *session, rp_request *request);
rp_status session_await(struct session *session);
/* A round in two halves, so that one thread can drive both ends. Failed work gives
 * RP_ERR_DISCONNECTED, giving up RP_ERR_CANCELED, and work that never completes RP_ERR_TIMEOUT. */
rp_status session_post(struct session *session);
rp_status session_finish(struct session *session);
/* Whole rounds, and then a farewell so that neither end leaves while the other needs it. */
rp_status session_run(struct session *session, uint32_t rounds);
/* Can be repeated after RP_ERR_BUSY. */
rp_status session_close(struct session *session);

/* Open, connect or accept, and run. */
rp_status session_call(struct session *session, const char *address, uint32_t rounds);
rp_status session_answer(struct session *session, rp_request *request, uint32_t rounds);

/* A whole session between the open devices of two peers. Returns the client's failure, else the
 * server's, with its error message. */
rp_status converse(struct side *client, struct side *server, uint32_t rounds);

#endif
