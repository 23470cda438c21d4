/** @file
 * Async events: what happens to objects, ports, devices and connections.
 */
#ifndef RDMAPROXY_EVENT_H
#define RDMAPROXY_EVENT_H

#include <rdmaproxy/status.h>

RP_BEGIN_DECLS

#define RP_EVENT_CLASS_LIST(X)                                      \
    X(RP_CLASS_NOTICE, 0, "nothing needs doing")                    \
    X(RP_CLASS_OVERFLOW, 1, "a CQ overflowed")                      \
    X(RP_CLASS_DEVICE, 2, "a device or a port changed")             \
    X(RP_CLASS_ENDPOINT, 3, "a QP or an SRQ needs attention")       \
    X(RP_CLASS_ESTABLISHED, 4, "a QP in RTR got its first message") \
    X(RP_CLASS_CONNECTION, 5, "a managed connection changed")

/** A coarse grouping, for handlers that do not care about each type. */
typedef enum rp_event_class { RP_EVENT_CLASS_LIST(RP_ENUMERATOR) } rp_event_class;

#define RP_EVENT_TYPE_LIST(X)                                                              \
    X(RP_EVENT_CQ_ERR, 0, "the CQ overflowed and is unusable")                             \
    X(RP_EVENT_QP_FATAL, 1, "the QP failed")                                               \
    X(RP_EVENT_QP_REQ_ERR, 2, "the peer sent a request that is not valid")                 \
    X(RP_EVENT_QP_ACCESS_ERR, 3, "the peer used a wrong key, range or right")              \
    X(RP_EVENT_COMM_EST, 4, "the first message arrived before the QP was ready to send")   \
    X(RP_EVENT_SQ_DRAINED, 5, "the send queue has drained")                                \
    X(RP_EVENT_PATH_MIG, 6, "the QP moved to its alternate path")                          \
    X(RP_EVENT_PATH_MIG_ERR, 7, "the QP could not move to its alternate path")             \
    X(RP_EVENT_DEVICE_FATAL, 8, "the device failed")                                       \
    X(RP_EVENT_PORT_ACTIVE, 9, "the port is active")                                       \
    X(RP_EVENT_PORT_ERR, 10, "the port went down")                                         \
    X(RP_EVENT_LID_CHANGE, 11, "the port's LID changed")                                   \
    X(RP_EVENT_PKEY_CHANGE, 12, "the port's P_Key table changed")                          \
    X(RP_EVENT_SM_CHANGE, 13, "the subnet manager changed")                                \
    X(RP_EVENT_SRQ_ERR, 14, "the SRQ failed")                                              \
    X(RP_EVENT_SRQ_LIMIT_REACHED, 15, "the SRQ holds fewer buffers than its limit")        \
    X(RP_EVENT_QP_LAST_WQE_REACHED, 16, "the QP will take no more buffers from its SRQ")   \
    X(RP_EVENT_CLIENT_REREGISTER, 17, "the subnet manager asks clients to register again") \
    X(RP_EVENT_GID_CHANGE, 18, "the port's GID table changed")                             \
    X(RP_EVENT_WQ_FATAL, 19, "a work queue failed")                                        \
    X(RP_EVENT_CONNECTED, 64, "the connection stands")                                     \
    X(RP_EVENT_CONNECT_FAILED, 65, "the connection could not be made")                     \
    X(RP_EVENT_DISCONNECTED, 66, "the connection ended")                                   \
    X(RP_EVENT_DEVICE_ADDED, 67, "the device arrived")                                     \
    X(RP_EVENT_DEVICE_REMOVED, 68, "the device was removed")                               \
    X(RP_EVENT_QUEUE_OVERFLOW, 69, "events were dropped because nobody took them")         \
    X(RP_EVENT_UNKNOWN, 70, "the device raised an event that this library does not know")

/** What happened. Later releases may add types: ignore those you do not know. */
typedef enum rp_event_type { RP_EVENT_TYPE_LIST(RP_ENUMERATOR) } rp_event_type;

/** A copy of one event. It needs no acknowledgement. Its handles are borrowed. */
typedef struct rp_event {
    rp_event_type type;
    rp_event_class event_class;
    rp_status status;  /**< Why a connection failed or ended. */
    uint32_t code;     /**< The device's number for an unknown event; the count for an overflow. */
    uint32_t port;     /**< 0 unless it concerns a port. */
    bool fatal;        /**< The object concerned can now only be reset or released. */
    rp_device *device; /**< Null for an arrival or a departure reported by name alone. */
    rp_qp *qp;         /**< At most one of `qp`, `cq` and `srq` is set. */
    rp_cq *cq;
    rp_srq *srq;
    void *context; /**< The context of that object, else of the device. */
    uint64_t reserved[4];
    char device_name[RP_NAME_MAX];
    char text[RP_TEXT_MAX]; /**< A message for people. */
} rp_event;

/** Runs on the queue's own thread, one event at a time. It may call anything, destroys included. */
typedef void (*rp_event_callback)(const rp_event *event, void *context);

/** How to create an event queue. */
typedef struct rp_event_queue_attr {
    uint32_t size;
    uint32_t flags;             /**< None yet. */
    rp_event_callback callback; /**< Default: events wait for rp_event_wait(). */
    void *context;              /**< Passed to the callback. */
} rp_event_queue_attr;

/**
 * Creates a queue to name in the attributes of devices, CQs, QPs and SRQs, of any device. Each
 * event of an object goes to that object's queue, once, unless the object is destroyed first.
 * It holds 4096 events, and 4 more for each object that names it; RP_EVENT_QUEUE_OVERFLOW counts
 * any beyond that. The caller destroys the queue. Control call. Errors: the common ones.
 */
RP_API rp_status rp_event_queue_create(const rp_event_queue_attr *attr, rp_event_queue **queue);

/**
 * Frees a queue and its undelivered events. Thread-safe; waits a bounded time for its callback.
 * Errors: RP_ERR_BUSY while an object names it, or if the callback does not return.
 */
RP_API rp_status rp_event_queue_destroy(rp_event_queue *queue);

/**
 * Also gives the queue a copy of each port and device event of `device`, until either is released.
 * With a null device it gets RP_EVENT_DEVICE_ADDED and RP_EVENT_DEVICE_REMOVED for every device,
 * open or not, by name alone. Watching twice is the same as once. Control call. Errors: the common
 * ones.
 */
RP_API rp_status rp_event_queue_watch(rp_event_queue *queue, rp_device *device);

/** A descriptor that is readable while an event waits. Thread-safe, never blocks. */
RP_API int rp_event_queue_fd(const rp_event_queue *queue);

/** The queue that a device's events go to, borrowed. Thread-safe, never blocks or fails. */
RP_API rp_event_queue *rp_device_events(const rp_device *device);

/**
 * Takes the oldest event. Thread-safe; blocks up to the timeout.
 * Errors: RP_ERR_TIMEOUT, or RP_ERR_AGAIN with timeout 0; RP_ERR_STATE if it has a callback.
 */
RP_API rp_status rp_event_wait(rp_event_queue *queue, rp_event *event, int timeout_ms);

/** @name Enumerator names. Static text, "unknown" for other values; thread-safe, never block. */
/** @{ */
RP_API const char *rp_event_type_name(rp_event_type type);
RP_API const char *rp_event_class_name(rp_event_class event_class);
/** @} */

RP_END_DECLS

#endif
