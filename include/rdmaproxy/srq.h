/** @file
 * Shared receive queues (RP_CAP_SRQ).
 */
#ifndef RDMAPROXY_SRQ_H
#define RDMAPROXY_SRQ_H

#include <rdmaproxy/work.h>

RP_BEGIN_DECLS

/** How to create an SRQ. */
typedef struct rp_srq_attr {
    uint32_t size;
    uint32_t flags;         /**< None yet. */
    uint32_t depth;         /**< Default 1024. */
    uint32_t max_sge;       /**< Default 1. */
    rp_event_queue *events; /**< Default: the device's. */
    void *context;          /**< Returned in events. */
} rp_srq_attr;

/** The sizes granted, and the limit now armed. */
typedef struct rp_srq_info {
    uint32_t size;
    uint32_t depth;
    uint32_t max_sge;
    uint32_t limit; /**< 0 if not armed. */
} rp_srq_info;

/**
 * Creates an SRQ, which the caller destroys. Its buffers are checked against `pd`, whatever the PD
 * of the QP that uses them. Control call. Errors: RP_ERR_UNSUPPORTED, RP_ERR_LIMIT.
 */
RP_API rp_status rp_srq_create(rp_pd *pd, const rp_srq_attr *attr, rp_srq **srq);

/** Frees an SRQ and drops its buffers. Control call. Errors: RP_ERR_BUSY, naming a user. */
RP_API rp_status rp_srq_destroy(rp_srq *srq);

/** Copies out the SRQ's attributes. Control call. Errors: the common ones. */
RP_API rp_status rp_srq_query(rp_srq *srq, rp_srq_info *info);

/**
 * Asks for one RP_EVENT_SRQ_LIMIT_REACHED when a receive leaves fewer than `limit` buffers; 0
 * disarms. Control call. Errors: RP_ERR_LIMIT above the depth.
 */
RP_API rp_status rp_srq_arm(rp_srq *srq, uint32_t limit);

/**
 * Posts receive buffers, as rp_post_recv() does. They are not flushed when a QP fails.
 * Thread-safe, never waits for a peer. Errors: RP_ERR_QUEUE_FULL, RP_ERR_LIMIT.
 */
RP_API rp_status rp_post_srq_recv(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count,
                                  uint32_t *posted);

RP_END_DECLS

#endif
