/** @file
 * Watching the proxy daemon.
 */
#ifndef RDMAPROXY_PROXY_H
#define RDMAPROXY_PROXY_H

#include <rdmaproxy/counters.h>

RP_BEGIN_DECLS

#define RP_PROXY_COUNTERS_MAX 48 /**< Room for one entry's counters. */

/** The daemon, or one of its clients. */
typedef struct rp_proxy_entry {
    uint32_t id;  /**< The client's number in the daemon's log; 0 for the daemon. */
    int32_t pid;  /**< In the daemon's PID namespace; 0 if unknown. */
    int32_t node; /**< A client's SCIF node, which is all that is known of it; else -1. */
    uint32_t uid;
    uint32_t gid;
    uint32_t counter_count;
    uint32_t reserved[10];
    char device[RP_NAME_MAX];                   /**< What a client has open. */
    rp_counter counters[RP_PROXY_COUNTERS_MAX]; /**< Resources, quotas and traffic, by name. */
} rp_proxy_entry;

/**
 * Describes the daemon that `$RDMAPROXY_PROXY` names, and then each client that the caller may see:
 * its own user's, or all for root and the daemon's user. Fills up to `max` entries, which the
 * caller owns, and returns how many there are, which may be more. Control call. Errors:
 * RP_ERR_NO_DEVICE if no daemon listens, RP_ERR_PERMISSION, RP_ERR_PROTOCOL, RP_ERR_TIMEOUT.
 */
RP_API int rp_proxy_stat(rp_proxy_entry *entries, int max);

RP_END_DECLS

#endif
