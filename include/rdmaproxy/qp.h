/** @file
 * Queue pairs and their states.
 */
#ifndef RDMAPROXY_QP_H
#define RDMAPROXY_QP_H

#include <rdmaproxy/work.h>

RP_BEGIN_DECLS

#define RP_QP_TYPE_LIST(X)                \
    X(RP_QP_RC, 0, "reliable connected")  \
    X(RP_QP_UD, 1, "unreliable datagram") \
    X(RP_QP_UC, 2, "unreliable connected")

/**
 * The service that a QP gives. A UC QP (RP_CAP_UC) connects as RC does, but only by endpoint. Its
 * sends and writes succeed once they have left, and a peer that cannot take one drops it.
 */
typedef enum rp_qp_type { RP_QP_TYPE_LIST(RP_ENUMERATOR) } rp_qp_type;

#define RP_QP_STATE_LIST(X)                                                   \
    X(RP_QP_RESET, 0, "reset")                                                \
    X(RP_QP_INIT, 1, "takes receive buffers")                                 \
    X(RP_QP_RTR, 2, "ready to receive")                                       \
    X(RP_QP_RTS, 3, "ready to send")                                          \
    X(RP_QP_SQE, 5, "a UD or UC send failed; sends flush and receives go on") \
    X(RP_QP_ERROR, 6, "all work flushes")

/** A QP's state, as in verbs. */
typedef enum rp_qp_state { RP_QP_STATE_LIST(RP_ENUMERATOR) } rp_qp_state;

/** The promise of RP_CQ_SINGLE_THREAD, about this QP and its CQs, so that posting needs no lock. */
#define RP_QP_SINGLE_THREAD 0x1U
/** Treat every send-queue request as RP_SEND_SIGNALED. */
#define RP_QP_SIGNAL_ALL 0x2U
/** Start in RESET. Otherwise a UD QP starts in RTS, and any other in INIT. */
#define RP_QP_START_RESET 0x4U
/** A promise that the peer learns of receives only from this QP's later sends, or its connecting.
 *  Posting one then never waits for the proxy daemon. */
#define RP_QP_CREDITED_RECV 0x8U
/** Take values as libibverbs does. A Q_Key of 0 is that Q_Key: in the QP's attributes, in every
 *  rp_qp_change given, and in a send. A peer's PSN of 0 is checked like any other. An atomic at a
 *  misaligned address is left for the device to refuse, as a rule in its completion. A request
 *  to a peer that has gone fails only once its retries have run out. It needs RP_CAP_EXACT. */
#define RP_QP_EXACT 0x10U

#define RP_RETRY_NONE (-1)          /**< Fail at the first miss. */
#define RP_RETRY_FOREVER (-2)       /**< Wait for a receive without limit; `rnr_retries` only. */
#define RP_DENY_NOTHING 0x80000000U /**< As `deny_access`, lifts an earlier denial. */
#define RP_PATH_ZERO (-1) /**< In a path field, 0 in place of the setting or the present value. */
#define RP_DEFAULT_QKEY 0x01234567U
/** A `first_psn` that asks for the low 24 bits of `psn`. */
#define RP_PSN(psn) (0x80000000U | (0xffffffU & (uint32_t)(psn)))

/**
 * How an RC QP treats its peer. Times are rounded up to what the device can do. Retrying after RNR
 * needs RP_CAP_RNR_RETRY, without which the default is RP_RETRY_NONE, and `deny_access` needs
 * RP_CAP_DENY_ACCESS.
 *
 * The four fields from `flow_label` choose the path of what this QP sends, so set them at both
 * ends. The first three of them have no effect on a link whose packets have no such field.
 * `reads_issued` and `first_psn` need RP_CAP_EXACT.
 */
typedef struct rp_qp_tuning {
    uint32_t ack_timeout_us;  /**< Wait for an answer, per try. Default: a setting. */
    int32_t retries;          /**< 1 to 7, or RP_RETRY_NONE. Default 7. */
    uint32_t rnr_delay_us;    /**< How long a peer waits when this QP has no receive; to 655360. */
    int32_t rnr_retries;      /**< 1 to 6, RP_RETRY_NONE or RP_RETRY_FOREVER. Default 6. */
    uint32_t reads_in_flight; /**< Reads and atomics, each way. Default: up to 16. */
    uint32_t mtu;             /**< An upper bound: 256, 512, 1024, 2048 or 4096. */
    uint32_t deny_access;     /**< Remote rp_access bits refused whatever a region allows. */
    int32_t flow_label;       /**< 20 bits. Default: the device chooses. */
    int16_t traffic_class;    /**< Up to 255; on RoCE v2, the DSCP times 4. Default: a setting. */
    int16_t service_level;    /**< Up to 15. Default: a setting. */
    int16_t pkey_index;       /**< Also for UD. A managed connection's address selects its P_Key. */
    uint16_t reads_issued;    /**< Replaces `reads_in_flight` for this QP's own requests. */
    uint32_t first_psn;       /**< RP_PSN(n); also for UD. A managed connection may pick its own. */
    uint16_t reserved[2];
} rp_qp_tuning;

/** How to create a QP. Only `send_cq` is required. */
typedef struct rp_qp_attr {
    uint32_t size;
    uint32_t flags; /**< RP_QP_ bits. */
    rp_cq *send_cq;
    rp_cq *recv_cq;         /**< Default: `send_cq`. */
    rp_srq *srq;            /**< Take receives from here, not from a queue of its own. */
    rp_event_queue *events; /**< Receives its async and connection events. Default: the device's. */
    void *context;          /**< Returned in events and by rp_qp_context(). */
    rp_qp_type type;
    uint32_t send_depth;   /**< Default 128. */
    uint32_t recv_depth;   /**< Default 128. */
    uint32_t max_send_sge; /**< Default 1. */
    uint32_t max_recv_sge; /**< Default 1. */
    uint32_t max_inline;   /**< A hint; rp_qp_query() tells what was granted. Default 64. */
    uint32_t port;         /**< Default: the device's default port. */
    uint32_t qkey;         /**< UD. Default RP_DEFAULT_QKEY. */
    rp_qp_tuning tuning;
} rp_qp_attr;

/** What a peer needs to reach a QP without the connection manager. In host byte order. */
typedef struct rp_endpoint {
    rp_gid gid;
    uint32_t qp_num; /**< 24 bits. */
    uint32_t psn;    /**< The first sequence number that it sends; 24 bits. With a wrong one its
                          requests get no answer, except that a software device takes 0 for any. */
    uint32_t mtu;    /**< 0 if unknown. */
    uint32_t qkey;
    uint32_t lid; /**< On InfiniBand and `shm`, where it is enough without `gid`. */
    uint32_t reserved[7];
} rp_endpoint;

/** What goes with a state change. A zero field keeps the QP's present value. */
typedef struct rp_qp_change {
    uint32_t size;
    uint32_t qkey;
    const rp_endpoint *peer; /**< Required to take an RC or UC QP to RTR; refused otherwise. */
    rp_qp_tuning tuning;     /**< Up to RTR. Later only `deny_access` and `rnr_delay_us` change, and
                                  on the step to RTS the timeout, the retry counts, `reads_issued`
                                  and `first_psn`. */
} rp_qp_change;

/** A QP's state, and the sizes and times granted. */
typedef struct rp_qp_info {
    uint32_t size;
    uint32_t flags;
    rp_qp_type type;
    rp_qp_state state;
    uint32_t send_depth;
    uint32_t recv_depth;
    uint32_t max_send_sge;
    uint32_t max_recv_sge;
    uint32_t max_inline;
    uint32_t port;
    rp_qp_tuning tuning;
    rp_endpoint local; /**< Give this to the peer. */
    rp_endpoint peer;  /**< Zero before RTR. */
} rp_qp_info;

/**
 * Creates a QP, which the caller destroys before its PD, CQs and SRQ. Control call.
 * Errors: RP_ERR_LIMIT, RP_ERR_UNSUPPORTED, RP_ERR_INVALID for objects of another device.
 */
RP_API rp_status rp_qp_create(rp_pd *pd, const rp_qp_attr *attr, rp_qp **qp);

/**
 * Ends the QP's connection and frees it. Undelivered events and pending work are dropped, so wait
 * for the sends that must arrive. Its unpolled completions may be dropped, or may still be polled:
 * an id must not point to anything that is freed with the QP.
 *
 * Thread-safe; waits a bounded time for its event callback.
 * Errors: RP_ERR_BUSY while it is in a multicast group, or if that callback does not return.
 */
RP_API rp_status rp_qp_destroy(rp_qp *qp);

/**
 * Changes state: RESET to INIT to RTR to RTS, INIT to INIT, RTS or SQE to RTS, and any state to
 * RESET or ERROR. RESET drops pending work and ends a connection, so the QP can be used again.
 * `change` may be null. A failure changes nothing. Control call.
 * Errors: RP_ERR_STATE, RP_ERR_LIMIT, RP_ERR_UNREACHABLE; RP_ERR_UNSUPPORTED for RESET without
 * RP_CAP_QP_RESET, and for an RC QP's step to RTR without RP_CAP_CONNECT_ENDPOINT.
 */
RP_API rp_status rp_qp_modify(rp_qp *qp, rp_qp_state state, const rp_qp_change *change);

/** Copies out the QP's state and attributes. Control call. Errors: the common ones. */
RP_API rp_status rp_qp_query(rp_qp *qp, rp_qp_info *info);

/**
 * Moves the QP to the error state and waits until the device has let go of its work. After success
 * no buffer is touched through this QP, locally or by the peer, and every pending request has its
 * completion waiting in the CQ. Thread-safe; blocks up to the timeout. Errors: RP_ERR_TIMEOUT.
 */
RP_API rp_status rp_qp_drain(rp_qp *qp, int timeout_ms);

/** The number that completions carry; 0 for a null QP. Thread-safe, never blocks or fails. */
RP_API uint32_t rp_qp_num(const rp_qp *qp);

/** The context given at creation. Thread-safe, never blocks or fails. */
RP_API void *rp_qp_context(const rp_qp *qp);

/** @name Enumerator names. Static text, "unknown" for other values; thread-safe, never block. */
/** @{ */
RP_API const char *rp_qp_type_name(rp_qp_type type);
RP_API const char *rp_qp_state_name(rp_qp_state state);
/** @} */

RP_END_DECLS

#endif
