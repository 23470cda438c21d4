/** @file
 * Connecting RC QPs, by `host:port` or from endpoints exchanged out of band.
 */
#ifndef RDMAPROXY_CONNECTION_H
#define RDMAPROXY_CONNECTION_H

#include <rdmaproxy/qp.h>

RP_BEGIN_DECLS

/** @name The most private data that each step carries. They are InfiniBand's, on every device. */
/** @{ */
#define RP_CONNECT_DATA_MAX 56
#define RP_ACCEPT_DATA_MAX 196
#define RP_REJECT_DATA_MAX 148
/** @} */

/** Room for an endpoint as text, with its terminator. */
#define RP_ENDPOINT_TEXT_MAX 96

/** Return once started. The QP's event queue gets RP_EVENT_CONNECTED or RP_EVENT_CONNECT_FAILED. */
#define RP_CONN_NONBLOCK 0x1U

/** How to connect or accept. */
typedef struct rp_conn_attr {
    uint32_t size;
    uint32_t flags; /**< RP_CONN_ bits. */
    const void *private_data;
    uint32_t private_data_length;
    int32_t timeout_ms; /**< For the whole exchange, or RP_FOREVER. Here 0 means the setting. */
} rp_conn_attr;

/** How to listen. */
typedef struct rp_listen_attr {
    uint32_t size;
    uint32_t flags;   /**< None yet. */
    uint32_t backlog; /**< Requests that may wait to be taken; more are rejected. Default 1024. */
    uint32_t reserved;
} rp_listen_attr;

#define RP_CONN_STATE_LIST(X)                  \
    X(RP_CONN_IDLE, 0, "not connected")        \
    X(RP_CONN_CONNECTING, 1, "connecting")     \
    X(RP_CONN_CONNECTED, 2, "connected")       \
    X(RP_CONN_FAILED, 3, "the attempt failed") \
    X(RP_CONN_CLOSED, 4, "disconnected")

/** Where a QP's managed connection stands. */
typedef enum rp_conn_state { RP_CONN_STATE_LIST(RP_ENUMERATOR) } rp_conn_state;

/** The process that owned the peer's QP has exited or called exec. Only software devices know. */
#define RP_CONN_PEER_DIED 0x1U

/** What a caller needs to move its own QP for a connection. The counts are the peer's tuning. */
typedef struct rp_conn_terms {
    rp_endpoint peer;
    uint32_t first_psn; /**< What this side's QP must send first. */
    uint32_t reads_in_flight;
    uint32_t reads_issued;
    int32_t retries;
    int32_t rnr_retries;
    uint32_t reserved[3];
} rp_conn_terms;

/** A connection, or a request for one. */
typedef struct rp_conn_info {
    uint32_t size;
    rp_conn_state state;
    rp_status status; /**< Why it failed or closed. */
    char local_address[RP_ADDRESS_MAX];
    char peer_address[RP_ADDRESS_MAX];
    /** What the peer sent with its request, acceptance or rejection. Adapters do not carry its
     *  length, so every device pads it with zeros. */
    uint8_t private_data[RP_ACCEPT_DATA_MAX];
    uint32_t flags; /**< RP_CONN_PEER_DIED or 0. */
    /** With RP_CAP_CONNECT_FOR: of a request, and of a stand-in's connection once it stands. */
    rp_conn_terms terms;
} rp_conn_info;

/**
 * Listens at `host:port`. An empty host or `*` means every address, and port 0 picks one.
 * One process may listen at the same `*:PORT` on each of several adapters, and each listener gets
 * the requests that arrive through its own.
 *
 * The caller destroys the listener. Thread-safe; blocks while a name is looked up.
 * Errors: RP_ERR_BAD_ADDRESS, RP_ERR_ADDRESS_IN_USE, RP_ERR_UNREACHABLE, RP_ERR_PERMISSION.
 */
RP_API rp_status rp_listen(rp_device *device, const char *address, const rp_listen_attr *attr,
                           rp_listener **listener);

/**
 * Frees a listener and rejects the requests not yet taken. Connections and taken requests live on.
 * Control call. Errors: the common ones.
 */
RP_API rp_status rp_listener_destroy(rp_listener *listener);

/** The numeric address bound, valid while the listener lives. Thread-safe, never blocks or fails.
 */
RP_API const char *rp_listener_address(const rp_listener *listener);

/** The port bound; 0 for a null listener. Thread-safe, never blocks or fails. */
RP_API uint16_t rp_listener_port(const rp_listener *listener);

/** A descriptor that is readable while a request waits. Thread-safe, never blocks. */
RP_API int rp_listener_fd(const rp_listener *listener);

/**
 * Takes the next request, which the caller passes to rp_accept() or rp_reject().
 * Thread-safe; blocks up to the timeout. Errors: RP_ERR_TIMEOUT, or RP_ERR_AGAIN with timeout 0.
 */
RP_API rp_status rp_listener_wait(rp_listener *listener, rp_request **request, int timeout_ms);

/** Copies out who asks, and their private data. Control call. Errors: the common ones. */
RP_API rp_status rp_request_query(const rp_request *request, rp_conn_info *info);

/**
 * Connects `qp`, an RC QP in INIT, to the requester. Post receives first.
 *
 * The request is always consumed: if it cannot be accepted it is rejected. Thread-safe; blocks
 * until the connection stands, unless RP_CONN_NONBLOCK.
 * Errors: RP_ERR_STATE, RP_ERR_LIMIT, RP_ERR_TIMEOUT, RP_ERR_DISCONNECTED, RP_ERR_CANCELED.
 */
RP_API rp_status rp_accept(rp_request *request, rp_qp *qp, const rp_conn_attr *attr);

/**
 * Rejects a request, and always consumes it. Control call.
 * Errors: RP_ERR_LIMIT, after rejecting it without the data.
 */
RP_API rp_status rp_reject(rp_request *request, const void *private_data, uint32_t length);

/**
 * Connects `qp`, an RC QP in INIT, to a listener. After a refusal, a rejection or a timeout the QP
 * is still in INIT with its receives, and can try again.
 *
 * Thread-safe; blocks while a name is looked up and, unless RP_CONN_NONBLOCK, until the connection
 * stands. Errors: RP_ERR_BAD_ADDRESS, RP_ERR_UNREACHABLE, RP_ERR_REFUSED, RP_ERR_REJECTED,
 * RP_ERR_TIMEOUT, RP_ERR_PERMISSION, RP_ERR_PROTOCOL, RP_ERR_STATE, RP_ERR_LIMIT, RP_ERR_CANCELED.
 */
RP_API rp_status rp_connect(rp_qp *qp, const char *address, const rp_conn_attr *attr);

/**
 * Like rp_connect(), from the local `host:port` in `source`, where port 0 picks one. A null source
 * leaves it to the route. Errors: also RP_ERR_ADDRESS_IN_USE, and RP_ERR_UNSUPPORTED for a source
 * without RP_CAP_SOURCE_ADDRESS.
 */
RP_API rp_status rp_connect_from(rp_qp *qp, const char *source, const char *address,
                                 const rp_conn_attr *attr);

/**
 * Makes `qp`, an RC QP in INIT, stand in for the QP `qp_num` of the same open device, which the
 * caller moves itself and the library never touches. 0 undoes it.
 *
 * The connections of `qp` then offer the peer that number, and the read limits and retry counts of
 * `qp`, which gets their events and stays in INIT. The accepting side moves its own QP by the
 * request's `terms` before rp_accept(). The connecting side does so once rp_connect() has
 * succeeded, and then calls rp_conn_confirm(). The peer need not use a stand-in.
 *
 * Control call. Errors: RP_ERR_STATE, RP_ERR_UNSUPPORTED without RP_CAP_CONNECT_FOR.
 */
RP_API rp_status rp_conn_stand_in(rp_qp *qp, uint32_t qp_num);

/**
 * Tells the peer that the caller's own QP is ready, which ends its rp_accept(). Repeating it is
 * harmless. Control call. Errors: RP_ERR_STATE unless rp_connect() has connected a stand-in.
 */
RP_API rp_status rp_conn_confirm(rp_qp *qp);

/**
 * Ends a connection, or cancels an attempt. On both sides a connected QP moves to the error state,
 * its work flushes and RP_EVENT_DISCONNECTED is raised; a peer's death does the same. Sends that
 * have not completed may never arrive. Repeating it is harmless. Control call. Errors: RP_ERR_STATE
 * if neither rp_connect() nor rp_accept() has been tried.
 */
RP_API rp_status rp_disconnect(rp_qp *qp);

/** Copies out the state of the QP's connection. Control call. Errors: the common ones. */
RP_API rp_status rp_conn_query(rp_qp *qp, rp_conn_info *info);

/**
 * Takes an RC or UC QP from INIT to RTS towards `peer`, the `local` endpoint from the other side's
 * rp_qp_query(). Both sides call it. There are no connection events: only a request that fails
 * reveals a dead peer. Control call. Errors: as rp_qp_modify().
 */
RP_API rp_status rp_connect_endpoint(rp_qp *qp, const rp_endpoint *peer);

/**
 * Writes an endpoint as one printable word that any host can parse.
 * Thread-safe, never blocks. Errors: the common ones.
 */
RP_API rp_status rp_endpoint_format(const rp_endpoint *endpoint, char text[RP_ENDPOINT_TEXT_MAX]);

/** Undoes rp_endpoint_format(). Thread-safe, never blocks. Errors: RP_ERR_BAD_ADDRESS. */
RP_API rp_status rp_endpoint_parse(const char *text, rp_endpoint *endpoint);

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_conn_state_name(rp_conn_state state);

RP_END_DECLS

#endif
