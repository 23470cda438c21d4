/* How one kind of adapter behaves. A field left at zero means what the InfiniBand specification
 * says. profiles.c gives the source of each other value. */
#ifndef TESTS_ADAPTERS_PROFILE_H
#define TESTS_ADAPTERS_PROFILE_H

#include <stdbool.h>

#include <infiniband/verbs.h>

/* What becomes of a request that is posted to a failed QP. */
enum late_post {
    LATE_FLUSHED,
    LATE_REFUSED,
    LATE_STRANDED,   /* taken and never completed, like everything behind it */
    LATE_JOINS_FLUSH /* flushed if the queue's flush is still being polled, otherwise stranded */
};

/* A provider learns of a failure from `ibv_qp.state`, which lags behind the adapter until
 * ibv_modify_qp() or ibv_query_qp() sets it. */
struct late_posts {
    enum late_post unnoticed;
    enum late_post noticed;
};

enum last_wqe_event { LAST_WQE_ALWAYS, LAST_WQE_ON_MODIFY, LAST_WQE_NEVER };
enum cq_resize { RESIZE_WORKS, RESIZE_MISSING, RESIZE_CORRUPTS };
enum qp_reset { RESET_WORKS, RESET_FAILS_QP, RESET_IGNORED, RESET_UNLESS_CONNECTED };
enum qp_query { QUERY_FULL, QUERY_NO_TIMERS, QUERY_STATE_ONLY, QUERY_MISSING };
enum inline_data {
    INLINE_AS_ASKED,
    INLINE_ALWAYS_MOST,
    INLINE_NONE,  /* the grant is 0, and IBV_SEND_INLINE is ignored */
    INLINE_ECHOED /* the grant is what was asked for, and IBV_SEND_INLINE is ignored */
};

struct profile {
    const char *driver;
    const char *device_name;
    enum ibv_transport_type transport;
    uint8_t link_layer;
    struct ibv_device_attr device;
    uint32_t max_message;
    uint32_t max_inline;

    /* Objects. */
    bool no_rc;
    bool no_ud;
    bool has_dma_buf;
    bool has_on_demand_paging;
    bool no_srq_query;
    bool no_solicited_arming;
    bool needs_both_queues;      /* neither depth may be 0 */
    bool create_qp_leaves_errno; /* when it refuses a size */
    bool local_keys_ignore_iova; /* local SGEs hold the address that was registered */
    bool ignores_qp_access;      /* a QP's access flags deny nothing */
    unsigned int refused_access; /* ibv_reg_mr() fails for these rights, */
    int refused_access_error;    /* with this errno */
    enum cq_resize cq_resize;
    enum inline_data inline_data;
    enum qp_reset reset;
    enum qp_query query;

    /* Requests. */
    bool negative_errors;     /* a post returns -errno */
    bool scatters_to_cqe;     /* ibv_poll_cq() copies short data to the SGE's address */
    bool checks_lkey_at_post; /* of the send queue */
    bool no_send_immediate;
    bool only_signaled_sends;    /* with no flag but SIGNALED and INLINE */
    bool reads_into_first_sge;   /* whatever num_sge says, even 0 */
    bool peeks_write_send_pairs; /* reads the first SGE of both, whatever num_sge says */
    bool no_grh_flag;

    /* Failure. */
    struct late_posts late_sends;
    struct late_posts late_receives;
    int late_error;
    bool poll_notices_failure; /* an error CQE sets `ibv_qp.state` */
    bool closes_to_idle;       /* a disconnected QP reads SQD and then INIT, never ERR */
    enum last_wqe_event last_wqe;
    bool rejection_fails_qp; /* even when nothing listens */
    int reject_error;        /* iWARP: the status of a rejection */
};

/* Null if there is none for this driver. */
const struct profile *profile_find(const char *driver);

#endif
