/** @file
 * Completion queues: polling, waiting and event loops.
 */
#ifndef RDMAPROXY_CQ_H
#define RDMAPROXY_CQ_H

#include <rdmaproxy/work.h>

RP_BEGIN_DECLS

/** A promise that one thread at a time polls the CQ or posts to the QPs that complete to it, so
 *  that polling can be cheaper. Give those QPs RP_QP_SINGLE_THREAD to do the same for posting.
 *  Control calls and drains may still come from any thread. */
#define RP_CQ_SINGLE_THREAD 0x1U

/** How to create a CQ. */
typedef struct rp_cq_attr {
    uint32_t size;
    uint32_t flags;         /**< RP_CQ_ bits. */
    uint32_t depth;         /**< Unpolled completions it holds; more is fatal. Default 4096. */
    uint32_t vector;        /**< A hint: the adapter's interrupt vector, modulo `cq_vectors`. */
    rp_event_queue *events; /**< Default: the device's. */
    void *context;          /**< Returned in events and by rp_cq_context(). */
} rp_cq_attr;

#define RP_ARM_LIST(X)                 \
    X(RP_ARM_ANY, 0, "any completion") \
    X(RP_ARM_SOLICITED, 1, "a solicited receive or a failure")

/** What makes an armed CQ's descriptor readable. */
typedef enum rp_arm { RP_ARM_LIST(RP_ENUMERATOR) } rp_arm;

/** Creates a CQ, which the caller destroys. Control call. Errors: RP_ERR_LIMIT. */
RP_API rp_status rp_cq_create(rp_device *device, const rp_cq_attr *attr, rp_cq **cq);

/** Frees a CQ, and takes it out of its group. Control call. Errors: RP_ERR_BUSY, naming a user. */
RP_API rp_status rp_cq_destroy(rp_cq *cq);

/**
 * Changes the depth, keeping every completion. Control call.
 * Errors: RP_ERR_UNSUPPORTED, RP_ERR_LIMIT, RP_ERR_BUSY if it holds more than `depth`.
 */
RP_API rp_status rp_cq_resize(rp_cq *cq, uint32_t depth);

/** The depth granted, at least that asked for. Thread-safe, never blocks or fails. */
RP_API uint32_t rp_cq_depth(const rp_cq *cq);

/** The context given at creation. Thread-safe, never blocks or fails. */
RP_API void *rp_cq_context(const rp_cq *cq);

/**
 * Copies out up to `max` completions and returns how many.
 * Thread-safe unless RP_CQ_SINGLE_THREAD. Never blocks. Errors: RP_ERR_OVERRUN.
 */
RP_API int rp_cq_poll(rp_cq *cq, rp_wc *wcs, int max);

/**
 * Like rp_cq_poll(), but spins briefly and then sleeps until there is a completion. Returns 0 when
 * the time runs out.
 *
 * In an event loop, call it with timeout 0 until it returns 0: that leaves rp_cq_fd() quiet and
 * armed for the next completion. Errors: RP_ERR_OVERRUN, RP_ERR_DEVICE_LOST once the CQ is empty.
 */
RP_API int rp_cq_wait(rp_cq *cq, rp_wc *wcs, int max, int timeout_ms);

/** Like rp_cq_wait(), until it has `min` completions. At the timeout it returns those it has. */
RP_API int rp_cq_wait_many(rp_cq *cq, rp_wc *wcs, int min, int max, int timeout_ms);

/**
 * Returns the CQ's descriptor, which only an armed CQ makes readable. **It starts unarmed**: after
 * getting it, and before first sleeping on it, call rp_cq_wait() with timeout 0 until that gives 0.
 * The CQ owns it. Control call. Errors: the common ones.
 */
RP_API int rp_cq_fd(rp_cq *cq);

/**
 * Quiets the descriptor and arms it once, for new completions only: poll again before sleeping.
 * RP_ARM_ANY overrides RP_ARM_SOLICITED, not the reverse.
 * Thread-safe unless RP_CQ_SINGLE_THREAD. Never blocks, except that RP_ARM_SOLICITED asks the proxy
 * daemon. Errors: RP_ERR_UNSUPPORTED without RP_CAP_ARM_SOLICITED.
 */
RP_API rp_status rp_cq_arm(rp_cq *cq, rp_arm arm);

/** Creates an empty group, which the caller destroys. Control call. Errors: the common ones. */
RP_API rp_status rp_cq_group_create(rp_cq_group **group);

/** Frees a group. Control call. Errors: RP_ERR_BUSY while it has members. */
RP_API rp_status rp_cq_group_destroy(rp_cq_group *group);

/**
 * Adds a CQ of any device. The next wait reports it once, so that nothing it holds is missed.
 * Control call. Errors: RP_ERR_BUSY if it is in a group already.
 */
RP_API rp_status rp_cq_group_add(rp_cq_group *group, rp_cq *cq);

/** Takes a CQ out of the group. Control call. Errors: RP_ERR_NOT_FOUND. */
RP_API rp_status rp_cq_group_remove(rp_cq_group *group, rp_cq *cq);

/** A descriptor that is readable while a member needs attention. Thread-safe, never blocks. */
RP_API int rp_cq_group_fd(const rp_cq_group *group);

/**
 * Waits for members that need attention, stores up to `max` (borrowed) and returns how many, or 0
 * at the timeout. Empty each with rp_cq_wait() and timeout 0, which arms it again.
 * Thread-safe. Errors: the common ones.
 */
RP_API int rp_cq_group_wait(rp_cq_group *group, rp_cq **ready, int max, int timeout_ms);

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_arm_name(rp_arm arm);

RP_END_DECLS

#endif
