/** @file
 * Fault injection on software devices (RP_CAP_FAULTS), to rehearse failures without hardware.
 *
 * A fault names its device, and holds for every handle that this process has or opens
 * on it. Other processes, forked children included, see only its consequences. The `faults` setting
 * (`$RDMAPROXY_FAULTS`) takes the same faults as text.
 */
#ifndef RDMAPROXY_FAULT_H
#define RDMAPROXY_FAULT_H

#include <rdmaproxy/event.h>
#include <rdmaproxy/work.h>

RP_BEGIN_DECLS

#define RP_FAULT_KIND_LIST(X)                                             \
    X(RP_FAULT_EVENT, 1, "raise an async event, with its consequences")   \
    X(RP_FAULT_PORT_DOWN, 2, "take the port down")                        \
    X(RP_FAULT_PORT_UP, 3, "bring the port up")                           \
    X(RP_FAULT_REMOVE, 4, "remove the device")                            \
    X(RP_FAULT_RESTORE, 5, "let a removed device be opened again")        \
    X(RP_FAULT_SILENCE, 6, "neither send nor answer, and tell nobody")    \
    X(RP_FAULT_RESUME, 7, "end a silence")                                \
    X(RP_FAULT_DELAY_COMPLETIONS, 8, "hold each completion back")         \
    X(RP_FAULT_DELAY_READS, 9, "hold each RDMA read back")                \
    X(RP_FAULT_FAIL_WORK, 10, "fail a send-queue request, and so its QP") \
    X(RP_FAULT_FAIL_CREATE, 11, "fail a registration or an object's creation")

/** What goes wrong. */
typedef enum rp_fault_kind { RP_FAULT_KIND_LIST(RP_ENUMERATOR) } rp_fault_kind;

/** @name What RP_FAULT_FAIL_CREATE applies to. */
/** @{ */
#define RP_FAULT_ON_PD 0x1U
#define RP_FAULT_ON_MR 0x2U
#define RP_FAULT_ON_CQ 0x4U
#define RP_FAULT_ON_QP 0x8U
#define RP_FAULT_ON_SRQ 0x10U
#define RP_FAULT_ON_AH 0x20U
#define RP_FAULT_ON_LISTENER 0x40U
/** @} */

/**
 * A fault and its trigger. Only `kind` is required; fields that it does not use must be zero.
 *
 * The fault is inactive for `after_us`. With none of `nth`, `every` and `probability` it then
 * triggers once: at once, or at the next request or creation if it fails one. With one of them it
 * counts matches: creations for RP_FAULT_FAIL_CREATE, and send-queue requests for every other kind.
 */
typedef struct rp_fault {
    uint32_t size;
    rp_fault_kind kind;

    uint64_t after_us;
    uint64_t nth;       /**< Trigger at this match, counted from 1. */
    uint64_t every;     /**< Trigger at each multiple of this many matches. */
    double probability; /**< Trigger at each match with this probability, up to 1. */
    uint64_t seed;      /**< With `probability`: the same seed picks the same matches. */
    uint64_t times;     /**< With `every` or `probability`: stop after this many triggers. */

    uint64_t duration_us; /**< Undo a port failure, removal, silence or delay after this long. */
    uint64_t delay_us;    /**< For the two delays; 0 ends one. */
    rp_event_type event;  /**< RP_FAULT_EVENT: a verbs event, or RP_EVENT_UNKNOWN. */
    rp_wc_status work_status; /**< RP_FAULT_FAIL_WORK. Default RP_WC_RETRY_EXC_ERR. */
    rp_status create_status;  /**< RP_FAULT_FAIL_CREATE. Default RP_ERR_NO_MEMORY. */
    uint32_t objects;         /**< RP_FAULT_FAIL_CREATE: RP_FAULT_ON_ bits. Default: all. */
    uint32_t opcodes;         /**< Count only these requests: `1 << opcode` bits. Default: all. */
    uint32_t code;            /**< The number that RP_EVENT_UNKNOWN carries. */

    /** Raises a QP's event on this QP, and counts only its requests. Default: every QP. */
    rp_qp *qp;
    rp_cq *cq;   /**< Gets RP_EVENT_CQ_ERR. Default: every CQ. */
    rp_srq *srq; /**< Gets an SRQ's event. Default: every SRQ. */
} rp_fault;

/**
 * Injects a fault into the device of this name, open or not. One with no trigger is in effect, and
 * its events are queued, when the call returns. The objects it names may be destroyed at any time.
 * Control call. Errors: RP_ERR_UNSUPPORTED unless it is a software device; RP_ERR_LIMIT if 256
 * faults are waiting.
 */
RP_API rp_status rp_fault_inject(const char *device_name, const rp_fault *fault);

/**
 * Drops the faults that wait on a device, or on all if the name is null, and makes it healthy:
 * present, up, answering and prompt. What has failed stays failed. Control call. Never fails.
 */
RP_API void rp_fault_clear(const char *device_name);

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_fault_kind_name(rp_fault_kind kind);

RP_END_DECLS

#endif
