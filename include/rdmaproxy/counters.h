/** @file
 * Counters by name, why a request failed, and a QP's state as text.
 */
#ifndef RDMAPROXY_COUNTERS_H
#define RDMAPROXY_COUNTERS_H

#include <rdmaproxy/work.h>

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

/**
 * Like rp_device_counters(), for one QP. What a peer has done directly in this side's memory joins
 * the `served` counters at the next rp_device_counters() or rp_qp_dump(). Thread-safe, never
 * blocks.
 */
RP_API int rp_qp_counters(const rp_qp *qp, rp_counter *counters, int max);

/**
 * Says why `wc`, a completion of this QP, failed: one line for people, with the cause and its
 * values as far as the device can know them. For a flushed request, and for a null `wc`, it says
 * why the QP stopped. The text is empty if nothing has failed. Ask before the QP is reset, which
 * forgets the cause. Like snprintf(), it cuts the text to `size` and returns the full length, which
 * is below RP_TEXT_MAX. Works on a removed device too. Control call. Errors: RP_ERR_INVALID for
 * another QP's completion.
 */
RP_API int rp_qp_explain(rp_qp *qp, const rp_wc *wc, char *text, size_t size);

/**
 * Describes a QP for people, in several lines: its state, why it failed, its peer, queued work and
 * counters. Like snprintf(), it cuts the text to `size` and returns the full length. Works on a
 * removed device too. Control call. Errors: the common ones.
 */
RP_API int rp_qp_dump(rp_qp *qp, char *text, size_t size);

RP_END_DECLS

#endif
