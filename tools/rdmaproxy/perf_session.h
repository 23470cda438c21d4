/* The control connection between the two sides of `rdmaproxy perf`. It has its own CQ, and is
 * silent while anything is timed. */
#ifndef RP_TOOLS_PERF_SESSION_H
#define RP_TOOLS_PERF_SESSION_H

#include "perf_plan.h"

#define PERF_TRY(call)                   \
    do {                                 \
        const rp_status tried_ = (call); \
        if (tried_ != RP_OK)             \
            return tried_;               \
    } while (0)

#define PERF_NAP_MS 100 /* the longest sleep between looks at the peer */

struct perf_session {
    rp_device *device;
    rp_pd *pd;
    rp_listener *listener; /* null on the client */
    const char *address;   /* the listener's, on the client */
    uint64_t token;        /* marks the connections of one client; 0 until it is known */
    uint64_t timeout_ns;   /* how long the peer may stay silent */
    rp_cq *cq;
    rp_qp *qp;
    rp_mr *buffers;
    uint32_t sent;
    bool has_message;
    bool peer_failed;
    struct perf_message message;
};

uint64_t perf_now_ns(void);

/* Sets up the members from `device` to `buffers`. Close the session even if this fails. */
rp_status perf_session_open(struct perf_session *session, const char *device_name);
void perf_session_close(struct perf_session *session);

/* Connects `qp` to its counterpart. The listener turns away those who lack the token, and waits
 * without limit only for its first client. */
rp_status perf_session_join(struct perf_session *session, rp_qp *qp);

rp_status perf_session_send(struct perf_session *session, const struct perf_message *message);
rp_status perf_session_receive(struct perf_session *session, struct perf_message *message);
/* Sends `message`, and replaces it with the answer. */
rp_status perf_session_ask(struct perf_session *session, struct perf_message *message);

/* Fails if the peer has gone or failed, or if `since_ns` is longer ago than the timeout. */
rp_status perf_session_check(struct perf_session *session, uint64_t since_ns);

/* Passes this thread's last error to the peer, if `status` is one, and gives the peer a moment to
 * hang up first so that the last message arrives. Keeps the error's text. */
void perf_session_finish(struct perf_session *session, rp_status status);

#endif
