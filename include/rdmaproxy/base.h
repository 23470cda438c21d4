/** @file
 * Handles and the conventions that every call shares.
 *
 * - **Results.** Zero or a count is success. A negative value is an rp_status, and rp_last_error()
 *   then explains it. Out parameters are written on success only, unless a call says otherwise.
 * - **Common errors.** Any call can give RP_ERR_INVALID for a null or malformed argument. Calls
 *   that create something can give RP_ERR_NO_MEMORY, RP_ERR_NO_RESOURCES and RP_ERR_SYSTEM. Calls
 *   on a removed device give RP_ERR_DEVICE_LOST, except those that release or collect something.
 * - **Sized structs.** Set `size` to `sizeof` the struct, for queries too. A zero field, or a null
 *   attribute pointer, asks for the default. Unknown flags and fields are refused. A query sets
 *   `size` to the bytes it filled in.
 * - **Ownership.** The library keeps no pointer that it is given, except handles, contexts and
 *   registered memory. Releasing a null handle succeeds. Nothing else may use a handle while it is
 *   being released.
 * - **Timeouts** are in milliseconds. Zero does not block and RP_FOREVER has no limit. Signals do
 *   not end a wait. When the time runs out, a call that returns a count returns 0; any other gives
 *   RP_ERR_TIMEOUT, or RP_ERR_AGAIN for timeout 0.
 * - **Ending a wait.** A call that takes a timeout gives RP_ERR_CANCELED when rp_interrupt_on()
 *   ends it. While it sleeps it is also a point of deferred pthread_cancel(), after which its
 *   objects are still usable. No other call is a cancellation point.
 * - **Descriptors** belong to their object: poll them for input, never read or close them.
 * - **Fork.** A child may open devices of its own. The handles it inherits stay the parent's: it
 *   must not post, poll or wait on them, and control calls on them give RP_ERR_STATE.
 * - **"Control call"** means thread-safe, may enter the kernel or ask the proxy daemon, and waits
 *   for no remote peer.
 */
#ifndef RDMAPROXY_BASE_H
#define RDMAPROXY_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define RP_BEGIN_DECLS extern "C" {
#define RP_END_DECLS }
#else
#define RP_BEGIN_DECLS
#define RP_END_DECLS
#endif

#define RP_API __attribute__((visibility("default")))

#define RP_VERSION_MAJOR 0
#define RP_VERSION_MINOR 1
#define RP_VERSION_PATCH 0

#define RP_FOREVER (-1)   /**< A timeout that never expires. */
#define RP_NAME_MAX 64    /**< Room for a device name, with its terminator. */
#define RP_ADDRESS_MAX 64 /**< Room for a numeric `host:port`, with its terminator. */
#define RP_TEXT_MAX 512   /**< Room for a message, with its terminator. */

/** Expands one row of an enum's list, `X(name, value, text)`, to its enumerator. */
#define RP_ENUMERATOR(name, value, text) name = (value),

RP_BEGIN_DECLS

typedef struct rp_device rp_device;           /**< An open device. */
typedef struct rp_pd rp_pd;                   /**< A protection domain. */
typedef struct rp_mr rp_mr;                   /**< A memory region. */
typedef struct rp_mw rp_mw;                   /**< A memory window. */
typedef struct rp_cq rp_cq;                   /**< A completion queue. */
typedef struct rp_cq_group rp_cq_group;       /**< Many CQs behind one descriptor. */
typedef struct rp_qp rp_qp;                   /**< A queue pair. */
typedef struct rp_srq rp_srq;                 /**< A shared receive queue. */
typedef struct rp_ah rp_ah;                   /**< An address handle, for datagrams. */
typedef struct rp_listener rp_listener;       /**< A listening address. */
typedef struct rp_request rp_request;         /**< A connection request awaiting its answer. */
typedef struct rp_event_queue rp_event_queue; /**< A destination for async events. */

/** A port's or a multicast group's global identifier, in network byte order. */
typedef struct rp_gid {
    uint8_t bytes[16];
} rp_gid;

/** The library's version, such as "0.1.0". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_version(void);

RP_END_DECLS

#endif
