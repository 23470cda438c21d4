/** @file
 * Memory windows (RP_CAP_WINDOWS): remote keys that a QP grants and revokes without a control call.
 */
#ifndef RDMAPROXY_WINDOW_H
#define RDMAPROXY_WINDOW_H

#include <rdmaproxy/work.h>

RP_BEGIN_DECLS

/** With a region's rights: windows may be bound to it. It needs RP_CAP_WINDOWS. */
#define RP_ACCESS_BIND 0x10U

/** The bits of a window's key that each bind chooses. The others never change. */
#define RP_MW_KEY_TAG 0xffU

/** The two kinds of window, numbered as in verbs. */
typedef enum rp_mw_type {
    /** Serves every QP of its PD. Each bind replaces the last, and one of length 0 unbinds it. */
    RP_MW_TYPE_1 = 1,
    /** Serves only the QP that bound it. RP_OP_INVALIDATE, or that peer's RP_OP_SEND_INVALIDATE,
     *  must unbind it before the next bind. */
    RP_MW_TYPE_2 = 2
} rp_mw_type;

/** A send-queue request that binds a window to part of a region. */
typedef struct rp_bind_wr {
    uint64_t id; /**< Returned in the completion. */
    rp_mw *mw;
    const rp_mr *mr; /**< Has RP_ACCESS_BIND. May be null if `length` is 0. */
    uint64_t addr;
    uint64_t length;
    uint32_t access; /**< Remote rp_access bits; write and atomic need the region's local write. */
    uint32_t flags;  /**< RP_SEND_FENCE and RP_SEND_SIGNALED. */
    uint32_t tag;    /**< Type 2: the new key's RP_MW_KEY_TAG bits. Type 1 takes the next tag. */
    uint32_t reserved[3];
} rp_bind_wr;

/**
 * Creates an unbound window, which the caller destroys before its PD. Control call.
 * Errors: RP_ERR_UNSUPPORTED, RP_ERR_LIMIT.
 */
RP_API rp_status rp_mw_create(rp_pd *pd, rp_mw_type type, rp_mw **mw);

/** Unbinds and frees a window. Control call. Errors: the common ones. */
RP_API rp_status rp_mw_destroy(rp_mw *mw);

/** The key of the latest bind posted; 0 for a null window. Thread-safe, never blocks or fails. */
RP_API uint32_t rp_mw_rkey(const rp_mw *mw);

/**
 * Posts a bind on an RC or UC QP. It takes effect before later requests start, so the next send may
 * carry rp_mw_rkey() to the peer. A wrong range, wrong rights or a type 2 window that is still
 * bound give RP_WC_BIND_ERR. Unbind a window before destroying its region, or a type 2 window's QP:
 * an adapter may refuse or delay that otherwise.
 *
 * One thread at a time binds a window. Otherwise as rp_post_send(), with the same errors.
 */
RP_API rp_status rp_post_bind(rp_qp *qp, const rp_bind_wr *wr);

RP_END_DECLS

#endif
