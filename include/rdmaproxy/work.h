/** @file
 * Work requests and their completions.
 */
#ifndef RDMAPROXY_WORK_H
#define RDMAPROXY_WORK_H

#include <rdmaproxy/memory.h>

RP_BEGIN_DECLS

#define RP_MAX_SGE 16 /**< No device takes more SGEs in one request. */

#define RP_OPCODE_LIST(X)                               \
    X(RP_OP_SEND, 0, "send")                            \
    X(RP_OP_SEND_IMM, 1, "send with immediate")         \
    X(RP_OP_WRITE, 2, "RDMA write")                     \
    X(RP_OP_WRITE_IMM, 3, "RDMA write with immediate")  \
    X(RP_OP_READ, 4, "RDMA read")                       \
    X(RP_OP_COMPARE_SWAP, 5, "compare-swap")            \
    X(RP_OP_FETCH_ADD, 6, "fetch-add")                  \
    X(RP_OP_SEND_INVALIDATE, 7, "send with invalidate") \
    X(RP_OP_INVALIDATE, 8, "local invalidate")          \
    X(RP_OP_BIND, 9, "window bind")

/**
 * What a send-queue request does. UD QPs take only the first two, and UC QPs take no reads, atomics
 * or RP_OP_SEND_INVALIDATE. The last three need RP_CAP_WINDOWS. RP_OP_SEND_INVALIDATE unbinds the
 * peer's type 2 window `rkey`, and RP_OP_INVALIDATE, which has no SGEs, one of this side's. Only
 * rp_post_bind() posts RP_OP_BIND.
 */
typedef enum rp_opcode { RP_OPCODE_LIST(RP_ENUMERATOR) } rp_opcode;

/** Start only after earlier reads and atomics have finished. */
#define RP_SEND_FENCE 0x1U
/** Give a completion on success too. A request keeps its slot until it or a later one is polled. */
#define RP_SEND_SIGNALED 0x2U
/** Wake a receiver that armed its CQ with RP_ARM_SOLICITED. */
#define RP_SEND_SOLICITED 0x4U
/** Copy the data while posting. SGEs are plain pointers and need no region. */
#define RP_SEND_INLINE 0x8U

/** A request for the send queue. Leave the fields that an opcode does not use at zero. */
typedef struct rp_send_wr {
    uint64_t id; /**< Returned in the completion. */
    const rp_sge *sges;
    uint32_t sge_count;
    rp_opcode opcode;
    uint32_t flags;       /**< RP_SEND_ bits. */
    uint32_t imm;         /**< Immediate data, in host byte order. */
    uint64_t remote_addr; /**< Write, read and atomics; 8-byte aligned for atomics. */
    uint32_t rkey;
    uint32_t remote_qp; /**< UD: the destination's QP number. */
    uint64_t compare;   /**< Compare-swap: the value expected. */
    uint64_t operand;   /**< Atomics: the value to add or to swap in. */
    const rp_ah *ah;    /**< UD: the destination's port. Keep it until the send completes. */
    uint32_t qkey;      /**< UD: the destination's Q_Key; 0, or the top bit, means this QP's. */
    uint32_t reserved[5];
} rp_send_wr;

/** A buffer for the receive queue. */
typedef struct rp_recv_wr {
    uint64_t id; /**< Returned in the completion. */
    const rp_sge *sges;
    uint32_t sge_count;
    uint32_t reserved[3];
} rp_recv_wr;

#define RP_WC_STATUS_LIST(X)                                                                      \
    X(RP_WC_SUCCESS, 0, "success")                                                                \
    X(RP_WC_LOC_LEN_ERR, 1, "the local buffer's length does not fit the message")                 \
    X(RP_WC_LOC_QP_OP_ERR, 2, "the request is not valid on this QP")                              \
    X(RP_WC_LOC_PROT_ERR, 4, "a local buffer's key, range, PD or rights are wrong")               \
    X(RP_WC_FLUSH_ERR, 5, "flushed: the connection has ended, or the QP has failed")              \
    X(RP_WC_BIND_ERR, 6, "the window cannot be bound, or invalidated, in that way")               \
    X(RP_WC_BAD_RESP_ERR, 7, "the peer's answer made no sense")                                   \
    X(RP_WC_LOC_ACCESS_ERR, 8, "the peer's write with immediate had a wrong key or range")        \
    X(RP_WC_REM_INV_REQ_ERR, 9, "the peer found the request too long, misaligned or not allowed") \
    X(RP_WC_REM_ACCESS_ERR, 10, "the remote key, range, PD or rights are wrong")                  \
    X(RP_WC_REM_OP_ERR, 11, "the peer's receive buffer is not valid")                             \
    X(RP_WC_RETRY_EXC_ERR, 12, "the peer did not answer: it is gone, not ready or unreachable")   \
    X(RP_WC_RNR_RETRY_EXC_ERR, 13, "the peer posted no receive in time")                          \
    X(RP_WC_REM_ABORT_ERR, 16, "the peer aborted the operation")                                  \
    X(RP_WC_FATAL_ERR, 19, "the device failed")                                                   \
    X(RP_WC_RESP_TIMEOUT_ERR, 20, "the peer's answer came too late")                              \
    X(RP_WC_GENERAL_ERR, 21, "the device reported another error; see vendor_error")

/** How a request ended. Any failure moves an RC QP to the error state. */
typedef enum rp_wc_status { RP_WC_STATUS_LIST(RP_ENUMERATOR) } rp_wc_status;

#define RP_WC_OPCODE_LIST(X)                   \
    X(RP_WC_SEND, 0, "send")                   \
    X(RP_WC_WRITE, 1, "RDMA write")            \
    X(RP_WC_READ, 2, "RDMA read")              \
    X(RP_WC_COMPARE_SWAP, 3, "compare-swap")   \
    X(RP_WC_FETCH_ADD, 4, "fetch-add")         \
    X(RP_WC_BIND, 5, "window bind")            \
    X(RP_WC_INVALIDATE, 6, "local invalidate") \
    X(RP_WC_RECV, 128, "receive")              \
    X(RP_WC_RECV_WRITE_IMM, 129, "receive of a write's immediate")

/** What completed. */
typedef enum rp_wc_opcode { RP_WC_OPCODE_LIST(RP_ENUMERATOR) } rp_wc_opcode;

#define RP_WC_HAS_GRH 0x1U /**< A datagram's first RP_GRH_SIZE bytes hold a routing header. */
#define RP_WC_HAS_IMM 0x2U /**< `imm` is valid. */
#define RP_WC_HAS_INVALIDATED 0x8U /**< The send has unbound the window whose key is in `imm`. */

/** A completion. After a failure only `id`, `status`, `qp_num` and `vendor_error` are valid. */
typedef struct rp_wc {
    uint64_t id;
    rp_wc_status status;
    rp_wc_opcode opcode;
    uint32_t vendor_error;
    uint32_t length; /**< Bytes received, or read; not valid for sends and writes. */
    uint32_t imm;    /**< In host byte order. */
    uint32_t qp_num;
    uint32_t source_qp; /**< UD receives only, as are the fields after `flags`. */
    uint32_t flags;     /**< RP_WC_HAS_ bits. */
    uint16_t pkey_index;
    uint16_t source_lid;
    uint8_t service_level;
    uint8_t path_bits;
    uint8_t reserved[18];
} rp_wc;

/**
 * Posts `count` requests in order, stopping at the first that is refused. `posted`, which may be
 * null, always receives how many were taken; those stand. In the error state requests are taken and
 * flushed. Keys and ranges are checked later, and fail in the completion. A few adapters refuse a
 * bad SGE at once instead, with RP_ERR_INVALID.
 *
 * The arrays can be reused on return; the buffers belong to the QP until their request, or a later
 * one, completes. Thread-safe unless RP_QP_SINGLE_THREAD. Never waits for the peer.
 * Errors: RP_ERR_QUEUE_FULL, RP_ERR_STATE before RTS, RP_ERR_LIMIT (SGEs, inline or message
 * length), RP_ERR_UNSUPPORTED, RP_ERR_INVALID (opcode, flags, inline read, an atomic whose buffer
 * is not one SGE of 8 bytes or whose address is misaligned, an address handle of another PD).
 */
RP_API rp_status rp_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted);

/**
 * Says whether rp_post_send() would take all of these requests now, and posts none, for a caller
 * whose batch must go whole or not at all. On a verbs device only the adapter knows the free slots,
 * so they are not checked. Thread safety, blocking and errors are as for rp_post_send().
 */
RP_API rp_status rp_can_post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count);

/**
 * Posts receive buffers, under the same rules as rp_post_send(). Legal from INIT on. Through the
 * proxy it may wait briefly for the daemon, unless RP_QP_CREDITED_RECV.
 * Errors: RP_ERR_QUEUE_FULL, RP_ERR_STATE in RESET, RP_ERR_LIMIT, RP_ERR_INVALID on a QP that uses
 * an SRQ.
 */
RP_API rp_status rp_post_recv(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);

/** @name Names and meanings. Static text, "unknown" for other values; thread-safe, never block. */
/** @{ */
RP_API const char *rp_opcode_name(rp_opcode opcode);
RP_API const char *rp_wc_opcode_name(rp_wc_opcode opcode);
RP_API const char *rp_wc_status_name(rp_wc_status status);
RP_API const char *rp_wc_status_text(rp_wc_status status);
/** @} */

RP_END_DECLS

#endif
