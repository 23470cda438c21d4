/** @file
 * Address handles and multicast, for UD QPs (RP_CAP_UD).
 */
#ifndef RDMAPROXY_DATAGRAM_H
#define RDMAPROXY_DATAGRAM_H

#include <rdmaproxy/work.h>

RP_BEGIN_DECLS

/** A datagram's payload starts this far into its receive buffer, and `length` counts the gap. */
#define RP_GRH_SIZE 40
/** The `remote_qp` of a send to a multicast group. */
#define RP_MULTICAST_QP 0xffffffU

/** Where datagrams go. Copy `gid` and `lid` from the destination's rp_endpoint. */
typedef struct rp_ah_attr {
    uint32_t size;
    uint32_t flags; /**< None yet. */
    rp_gid gid;
    uint32_t lid;
    uint32_t port;          /**< The local port. Default: the device's default port. */
    uint32_t service_level; /**< Up to 15. */
    uint32_t traffic_class; /**< Up to 255. */
    uint32_t hop_limit;     /**< Up to 255. Default 64. */
    uint32_t flow_label;    /**< 20 bits. */
} rp_ah_attr;

/**
 * Creates an address handle, which the caller destroys. Control call; on `tcp` it may wait half a
 * second for a connection to the destination.
 * Errors: RP_ERR_UNSUPPORTED, RP_ERR_LIMIT, RP_ERR_UNREACHABLE.
 */
RP_API rp_status rp_ah_create(rp_pd *pd, const rp_ah_attr *attr, rp_ah **ah);

/**
 * Like rp_ah_create(), for the sender of a datagram: `wc` is its successful completion, `grh` the
 * start of its receive buffer and `port` where it arrived (0 for the default).
 */
RP_API rp_status rp_ah_create_reply(rp_pd *pd, const rp_wc *wc, const uint8_t grh[RP_GRH_SIZE],
                                    uint32_t port, rp_ah **ah);

/** Copies out the handle's attributes. Thread-safe, never blocks. Errors: the common ones. */
RP_API rp_status rp_ah_query(const rp_ah *ah, rp_ah_attr *attr);

/** Frees an address handle. Control call. Errors: the common ones. */
RP_API rp_status rp_ah_destroy(rp_ah *ah);

/**
 * Delivers a group's datagrams to a UD QP; attaching twice is the same as once. A group's GID
 * starts with 0xff, and `lid` matters on InfiniBand only. Control call.
 * Errors: RP_ERR_UNSUPPORTED, RP_ERR_LIMIT.
 */
RP_API rp_status rp_multicast_attach(rp_qp *qp, const rp_gid *group, uint16_t lid);

/** Undoes rp_multicast_attach(). Control call. Errors: RP_ERR_NOT_FOUND. */
RP_API rp_status rp_multicast_detach(rp_qp *qp, const rp_gid *group, uint16_t lid);

RP_END_DECLS

#endif
