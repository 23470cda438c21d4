/* QPs and SRQs: creating them, and verbs' rules for their attributes. */
#ifndef RP_COMPAT_QP_H
#define RP_COMPAT_QP_H

#include "memory.h"

struct layer_srq {
    struct layer_object object;
    struct layer_event_target target;
    rp_srq *rp;
    struct ibv_srq verbs;
};

/* The requests that ibv_wr_* has built since ibv_wr_start(), under the QP's `verbs.mutex`. Request
 * i has the i-th share of `sges` and of `inline_data`. */
struct layer_batch {
    struct ibv_send_wr *wrs;
    rp_send_wr *converted; /* only while ibv_wr_complete() checks them */
    struct ibv_sge *sges;
    uint8_t *inline_data;
    struct ibv_send_wr spare;
    uint32_t count;
    int error; /* the first mistake, which ibv_wr_complete() returns */
};

struct layer_qp {
    struct layer_object object;
    struct layer_event_target target;
    rp_qp *rp;
    struct ibv_qp_attr attr; /* what the program has set, for ibv_query_qp() */
    bool signals_all;
    bool answers_no_reads;  /* the program has given it no responder resources */
    struct rp__list groups; /* the multicast groups that it has joined */
    struct layer_batch batch;
    /* The identifier that connects it, which loses it when it is destroyed. Under the mutex. */
    struct layer_id *id;
    union {
        struct ibv_qp verbs;
        struct ibv_qp_ex extended;
    };
};

/* As the context's operations, except that the calls of ibv_qp_ex are left for the caller to set.
 */
struct layer_qp *layer_qp_create(struct ibv_context *handle, struct ibv_qp_init_attr_ex *attr);
struct ibv_srq *layer_create_srq_ex(struct ibv_context *handle, struct ibv_srq_init_attr_ex *attr);

void layer_qp_leave_groups(struct layer_qp *qp);

/* The `deny_access` that follows from a QP's access flags and responder resources. */
uint32_t layer_denied_access(unsigned access_flags, bool answers_no_reads);

/* The library's values for verbs' codes. */
uint32_t layer_ack_timeout_us(uint8_t code);
int32_t layer_retries(uint8_t count);
int32_t layer_rnr_retries(const struct layer_device *device, uint8_t count);

#endif
