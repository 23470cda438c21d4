/** @file
 * Finding, opening and querying devices.
 */
#ifndef RDMAPROXY_DEVICE_H
#define RDMAPROXY_DEVICE_H

#include <rdmaproxy/status.h>

RP_BEGIN_DECLS

#define RP_CAP_LIST(X)                                                             \
    X(RP_CAP_IMMEDIATE, 0x1, "immediate data")                                     \
    X(RP_CAP_ATOMIC, 0x2, "fetch-add and compare-swap")                            \
    X(RP_CAP_SRQ, 0x4, "shared receive queues")                                    \
    X(RP_CAP_UD, 0x8, "unreliable datagrams")                                      \
    X(RP_CAP_MULTICAST, 0x10, "multicast")                                         \
    X(RP_CAP_CQ_RESIZE, 0x20, "resizing a CQ")                                     \
    X(RP_CAP_REMOTE_REGISTERED, 0x40, "remote access to any registered memory")    \
    X(RP_CAP_MR_IMPORT, 0x80, "rp_mr_import")                                      \
    X(RP_CAP_FAULTS, 0x100, "fault injection")                                     \
    X(RP_CAP_RC, 0x200, "reliable connected QPs")                                  \
    X(RP_CAP_CONNECT_ENDPOINT, 0x400, "connecting without the connection manager") \
    X(RP_CAP_RNR_RETRY, 0x800, "retrying a send that finds no receive")            \
    X(RP_CAP_DENY_ACCESS, 0x1000, "denying remote access for one QP")              \
    X(RP_CAP_QP_RESET, 0x2000, "resetting a QP to use it again")                   \
    X(RP_CAP_ARM_SOLICITED, 0x4000, "arming a CQ for solicited completions")       \
    X(RP_CAP_READ_TO_LOCAL, 0x8000, "reading into a region without remote write")  \
    X(RP_CAP_IOVA, 0x10000, "choosing the address of a region")                    \
    X(RP_CAP_ON_DEMAND, 0x20000, "on-demand paging")                               \
    X(RP_CAP_DMABUF, 0x40000, "registering dma-buf memory")                        \
    X(RP_CAP_SOURCE_ADDRESS, 0x80000, "choosing a connection's source address")    \
    X(RP_CAP_EXACT, 0x100000, "RP_QP_EXACT, `first_psn` and `reads_issued`")       \
    X(RP_CAP_CONNECT_FOR, 0x200000, "connecting for a QP that the caller moves")   \
    X(RP_CAP_UC, 0x400000, "unreliable connected QPs")                             \
    X(RP_CAP_WINDOWS, 0x800000, "memory windows and invalidation")

/**
 * The optional parts of the API. Using one that a device lacks gives RP_ERR_UNSUPPORTED.
 *
 * Two cannot be refused in advance, and iWARP lacks both. Without RP_CAP_RNR_RETRY, a send that
 * finds no receive ends the connection, possibly after its own successful completion. Without
 * RP_CAP_READ_TO_LOCAL, a read fails unless its local region has RP_ACCESS_REMOTE_WRITE.
 */
typedef enum rp_cap { RP_CAP_LIST(RP_ENUMERATOR) } rp_cap;

#define RP_PORT_STATE_LIST(X)                          \
    X(RP_PORT_DOWN, 1, "down")                         \
    X(RP_PORT_INIT, 2, "waiting for a subnet manager") \
    X(RP_PORT_ARMED, 3, "armed")                       \
    X(RP_PORT_ACTIVE, 4, "active")

/** Only an active port carries traffic. */
typedef enum rp_port_state { RP_PORT_STATE_LIST(RP_ENUMERATOR) } rp_port_state;

#define RP_LINK_LAYER_LIST(X)              \
    X(RP_LINK_INFINIBAND, 1, "InfiniBand") \
    X(RP_LINK_ETHERNET, 2, "Ethernet")     \
    X(RP_LINK_SHM, 3, "shared memory")     \
    X(RP_LINK_SCIF, 4, "SCIF")             \
    X(RP_LINK_TCP, 5, "TCP")

/** What a port is connected to. */
typedef enum rp_link_layer { RP_LINK_LAYER_LIST(RP_ENUMERATOR) } rp_link_layer;

#define RP_GID_TYPE_LIST(X)               \
    X(RP_GID_INFINIBAND, 1, "InfiniBand") \
    X(RP_GID_ROCE_V1, 2, "RoCE v1")       \
    X(RP_GID_ROCE_V2, 3, "RoCE v2")       \
    X(RP_GID_SOFTWARE, 4, "software")     \
    X(RP_GID_IWARP, 5, "iWARP")

/** The protocol that a GID selects. */
typedef enum rp_gid_type { RP_GID_TYPE_LIST(RP_ENUMERATOR) } rp_gid_type;

/** In a listing: the device lacks RP_CAP_RC, so it is opened only by name. */
#define RP_DEVICE_NO_RC 0x1U

/** One device that can be opened. */
typedef struct rp_device_entry {
    char name[RP_NAME_MAX];
    char backend[16]; /**< "ib", "shm", "scif", "tcp" or "proxy". */
    uint32_t active_ports;
    uint32_t flags; /**< RP_DEVICE_ bits. */
    uint32_t reserved[10];
} rp_device_entry;

/** One backend, and why it offers no device if it offers none. */
typedef struct rp_backend_entry {
    char name[16];
    char problem[RP_TEXT_MAX]; /**< The cause and the cure; empty if it has devices. */
    uint32_t device_count;
    uint32_t reserved[11];
} rp_backend_entry;

/** For rp_device_open_route(): open `tcp` if no other device reaches the address. */
#define RP_DEVICE_FALL_BACK_TO_TCP 0x1U

/** How to open a device. */
typedef struct rp_device_attr {
    uint32_t size;
    uint32_t flags;         /**< RP_DEVICE_FALL_BACK_TO_TCP, or 0. */
    rp_event_queue *events; /**< Receives the device's events. Default: a queue of its own. */
    void *context;          /**< Returned in device and port events. */
} rp_device_attr;

/** A device's identity, capabilities and limits. */
typedef struct rp_device_info {
    uint32_t size;
    uint32_t port_count; /**< Ports are numbered from 1. */
    char name[RP_NAME_MAX];
    char backend[16];
    char firmware[64];
    uint64_t guid;
    uint64_t caps; /**< rp_cap bits. */
    uint64_t max_mr_size;
    uint32_t max_message_size;
    uint32_t max_pds;
    uint32_t max_mrs;
    uint32_t max_cqs;
    uint32_t max_cq_depth;
    uint32_t max_qps;
    uint32_t max_qp_depth;
    uint32_t max_sge; /**< SGEs in one work request; never above RP_MAX_SGE. */
    uint32_t max_srqs;
    uint32_t max_srq_depth;
    uint32_t max_ahs;
    uint32_t max_reads_in_flight; /**< Reads and atomics, per QP. */
    uint32_t vendor_id;
    uint32_t default_port; /**< The port used where 0 is given: the first active one at opening. */
    uint32_t max_read_sge; /**< SGEs in one RDMA read; never above `max_sge`. */
    uint32_t cq_vectors;   /**< Completion vectors, for rp_cq_attr.vector; at least 1. */
} rp_device_info;

/** A port's present state. */
typedef struct rp_port_info {
    uint32_t size;
    rp_port_state state;
    rp_link_layer link_layer;
    uint32_t mtu;        /**< In bytes; also the largest datagram. */
    uint32_t speed_mbps; /**< 0 if the link has no nominal speed. */
    uint32_t gid_count;  /**< The table's length; it may have holes. */
    uint32_t pkey_count;
    uint32_t lid; /**< On InfiniBand, `shm`, and `tcp` with IPv6; else 0. */
} rp_port_info;

/**
 * Fills up to `max` entries and returns how many devices there are, which may be more.
 * The caller owns the copies. Control call.
 */
RP_API int rp_device_list(rp_device_entry *entries, int max);

/** Like rp_device_list(), for the backends. */
RP_API int rp_backend_list(rp_backend_entry *entries, int max);

/**
 * Opens a device by name. A null name means `$RDMAPROXY_DEVICE`, else the first verbs device with
 * RC and an active port, else `shm`; rp_device_name() tells which. A named device never falls back.
 *
 * The caller closes it with rp_device_close(). Control call.
 * Errors: RP_ERR_NO_DEVICE, RP_ERR_PERMISSION, RP_ERR_CONFIG, RP_ERR_PROTOCOL (the proxy daemon).
 */
RP_API rp_status rp_device_open(const char *name, const rp_device_attr *attr, rp_device **device);

/**
 * Opens the device that reaches `address` (`host:port`): a verbs device with a route to it, else
 * `shm` if the host is this one, else `tcp` if RP_DEVICE_FALL_BACK_TO_TCP is set. As
 * rp_device_open(), but blocks while a name is looked up.
 * Errors: also RP_ERR_BAD_ADDRESS, RP_ERR_UNREACHABLE.
 */
RP_API rp_status rp_device_open_route(const char *address, const rp_device_attr *attr,
                                      rp_device **device);

/** Closes and frees a device. Control call. Errors: RP_ERR_BUSY, naming the objects left. */
RP_API rp_status rp_device_close(rp_device *device);

/** The device's name, valid until it is closed. Thread-safe, never blocks or fails. */
RP_API const char *rp_device_name(const rp_device *device);

/** Copies out the device's description. Thread-safe, never blocks. Errors: the common ones. */
RP_API rp_status rp_device_query(const rp_device *device, rp_device_info *info);

/** Copies out a port's state; port 0 is the default. Control call. Errors: RP_ERR_NOT_FOUND. */
RP_API rp_status rp_port_query(rp_device *device, uint32_t port, rp_port_info *info);

/**
 * Copies out one entry of a port's GID table; `type` may be null. Control call.
 * Errors: RP_ERR_NOT_FOUND for a hole, or past the end.
 */
RP_API rp_status rp_port_gid(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                             rp_gid_type *type);

/**
 * Writes a host, for `host:port`, at which this port can listen and be reached from this machine:
 * the loopback address on `shm`, `localhost` on `scif`, and its own IP address on `tcp` or an
 * adapter. Control call. Errors: RP_ERR_NOT_FOUND, RP_ERR_UNREACHABLE if it has no IP address.
 */
RP_API rp_status rp_port_host(rp_device *device, uint32_t port, char host[RP_ADDRESS_MAX]);

/** Copies out one P_Key, in host byte order. Control call. Errors: RP_ERR_NOT_FOUND. */
RP_API rp_status rp_port_pkey(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey);

/** @name Enumerator names. Static text, "unknown" for other values; thread-safe, never block. */
/** @{ */
RP_API const char *rp_cap_name(rp_cap cap);
RP_API const char *rp_port_state_name(rp_port_state state);
RP_API const char *rp_link_layer_name(rp_link_layer layer);
RP_API const char *rp_gid_type_name(rp_gid_type type);
/** @} */

RP_END_DECLS

#endif
