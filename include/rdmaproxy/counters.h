/** @file
 * Counters by name, and a QP's state as text.
 */
#ifndef RDMAPROXY_COUNTERS_H
#define RDMAPROXY_COUNTERS_H

#include <rdmaproxy/status.h>

RP_BEGIN_DECLS

/** One counter. Later releases may add counters, so find them by name and not by position. */
typedef struct rp_counter {
    char name[56]; /**< Such as "write.bytes" or "errors.flush_err". */
    uint64_t value;
} rp_counter;

/**
 * Fills up to `max` entries and returns how many counters there are, which may be more. Traffic is
 * summed over the device's QPs, destroyed ones included. The caller owns the copies. Works on a
 * removed device too. Control call. Errors: the common ones.
 */
RP_API int rp_device_counters(rp_device *device, rp_counter *counters, int max);

/** Like rp_device_counters(), for one QP. Thread-safe, never blocks. */
RP_API int rp_qp_counters(const rp_qp *qp, rp_counter *counters, int max);

/**
 * Describes a QP for people, in several lines: its state, peer, queued work and counters. Like
 * snprintf(), it cuts the text to `size` and returns the full length. Works on a removed device
 * too. Control call. Errors: the common ones.
 */
RP_API int rp_qp_dump(rp_qp *qp, char *text, size_t size);

RP_END_DECLS

#endif
