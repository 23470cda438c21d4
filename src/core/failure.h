/* Why QPs and their requests failed. A backend records a cause where it first knows it, and
 * rp_qp_explain(), dumps and `rdmaproxy stat` read it later.
 *
 * It owns each QP's `core.failures` and each device's `core.latest_failures`. The device's
 * `failure_mutex` guards both, and no other lock is taken under it. So these functions may be
 * called from any thread, under any lock. */
#ifndef RP_CORE_FAILURE_H
#define RP_CORE_FAILURE_H

#include "core/object.h"

#define RP__CAUSE_MAX 256
#define RP__LATEST_FAILURES 16

/* One cause and its values, such as "key 0x4001 is stale: ...". It does not name the request. */
struct rp__cause {
    char text[RP__CAUSE_MAX];
};
struct rp__cause rp__cause(const char *format, ...) RP__PRINTF(1, 2) RP__COLD;

/* What failed: "request 7 (RDMA write)", "receive 7" or "the peer's send". */
struct rp__subject {
    char text[64];
};
struct rp__subject rp__subject_request(uint64_t id, rp_opcode opcode);
struct rp__subject rp__subject_receive(uint64_t id);
struct rp__subject rp__subject_arrival(rp_opcode opcode);

struct rp__failure {
    uint64_t time_ns; /* since 1970; 0 in an unused record */
    uint64_t id;      /* only for a lost datagram: its receive's */
    uint32_t qp_num;
    rp_wc_status status;
    struct rp__subject subject; /* empty if no one request is to blame */
    struct rp__cause cause;
};

/* Records and logs why the QP, or a UD QP's send queue, is about to stop. `status` is that of the
 * completion that reports it, or RP_WC_FLUSH_ERR if all the QP's work only flushes. The first cause
 * stands until the QP is reset, except that one with a completion replaces one without. `subject`
 * may be null. A null `cause` stands for what the status alone tells. */
void rp__failure_record(rp_qp *qp, rp_wc_status status, const char *subject,
                        const char *cause) RP__COLD;
/* The same for a datagram that was too long for its receive, which leaves the QP running. */
void rp__failure_record_datagram(rp_qp *qp, uint64_t id, const char *cause) RP__COLD;
/* Records a failed completion of which nothing more is known, not even its queue. */
void rp__failure_record_completion(rp_qp *qp, const rp_wc *wc) RP__COLD;
/* The QP runs again, or is being destroyed. */
void rp__failure_forget(rp_qp *qp);

/* Copies the record that explains `wc`, or with a null `wc` the one that stopped the QP. False if
 * there is none. */
bool rp__failure_find(const rp_qp *qp, const rp_wc *wc, struct rp__failure *failure);
/* Copies the device's latest failures, oldest first, and returns how many there are. */
uint32_t rp__failures_latest(rp_device *device, struct rp__failure failures[RP__LATEST_FAILURES]);

/* What a status alone tells, as on an adapter, which does not say more. */
struct rp__cause rp__cause_of_status(const rp_qp *qp, rp_wc_status status);
struct rp__cause rp__cause_of_overrun(const rp_cq *cq);
/* "SUBJECT: CAUSE". */
struct rp__failure_text {
    char text[sizeof(struct rp__subject) + sizeof(": ") + sizeof(struct rp__cause)];
};
struct rp__failure_text rp__failure_text(const struct rp__failure *failure);

#endif
