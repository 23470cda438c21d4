/* QPs, SRQs and address handles, and how a QP follows the state of the real one in the daemon.
 * The device's lock guards the queues and the state, and its mutex what concerns calls. */
#ifndef RP_PROXY_CLIENT_QP_H
#define RP_PROXY_CLIENT_QP_H

#include "proxy/client/receive.h"
#include "proxy/client/send.h"

struct proxy_qp {
    rp_qp base;
    struct send_queue sends;
    struct recv_queue receives;
    uint32_t handle;
    uint32_t number;
    uint32_t serial;
    bool error_pending;   /* the real QP has yet to be failed, and nothing is issued until it is */
    bool failed_locally;  /* the error arose here, so what still succeeds there counts as flushed */
    _Atomic bool dialled; /* a connection may take the real QP out of INIT at any moment */
    struct proxy_qp *next_by_number;
    struct rp__list failed_node; /* linked until the device's thread sends `error_call` */
    struct pending_call error_call;
    struct pending_call connection_call;
    struct pending_call drain_call;
    uint64_t posts_at_drain; /* the tails of both queues when `drain_call` was sent */
    bool issued_at_drain;    /* no request was waiting then */
    bool drained;            /* the real QP has let go of all that work */
};

struct proxy_srq {
    rp_srq base;
    struct recv_queue receives;
};

struct proxy_ah {
    rp_ah base;
    uint32_t handle;
};

rp_status rp__proxy_qp_create(rp_qp *base);
void rp__proxy_qp_destroy(rp_qp *base);
rp_status rp__proxy_qp_modify(rp_qp *base, struct rp__transition *transition);
rp_status rp__proxy_qp_refresh(rp_qp *base);
rp_status rp__proxy_qp_drain(rp_qp *base, uint64_t deadline_ns);
void rp__proxy_qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog);
rp_status rp__proxy_srq_create(rp_srq *base);
void rp__proxy_srq_destroy(rp_srq *base);
rp_status rp__proxy_srq_arm(rp_srq *srq, uint32_t limit);
rp_status rp__proxy_srq_limit(rp_srq *srq, uint32_t *limit);
rp_status rp__proxy_ah_create(rp_ah *base);
void rp__proxy_ah_destroy(rp_ah *base);
rp_status rp__proxy_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                                  rp_ah_attr *attr);
rp_status rp__proxy_multicast_attach(rp_qp *qp, const rp_gid *group, uint16_t lid);
void rp__proxy_multicast_detach(rp_qp *qp, const rp_gid *group, uint16_t lid);

/* These need the device's mutex. */
struct rp__proxy_call *rp__proxy_prepare_qp(struct rp__proxy_call *call, enum rp__proxy_op op,
                                            const struct proxy_qp *qp);
void rp__proxy_qp_adopt(struct proxy_qp *qp, const struct rp__proxy_qp_view *view);
/* Adopts the view in a reply. Its subject is the QP. */
answer_handler rp__proxy_on_qp_view;
/* Starts to fail the real QPs of those that failed locally. */
void rp__proxy_apply_errors(struct proxy_device *device);

/* These need the device's lock. */
struct proxy_qp *rp__proxy_qp_by_number(const struct proxy_device *device, uint32_t number);
void rp__proxy_qp_fail_locally(struct proxy_qp *qp);
/* Counts a failed completion, and follows the state that it implies. Record its cause first. */
void rp__proxy_qp_note_failure(struct proxy_qp *qp, rp_wc_status status, bool send) RP__COLD;

#endif
