/* The messages between a client and the daemon. Posts and completions go through ring.h.
 *
 * The client greets, then makes calls, which the daemon answers in order; between replies it may
 * send notices. Both ends share a byte order. The daemon serves clients of every release, so no
 * struct here or in ring.h may change its layout, and the assertions at the end check that. An
 * addition takes bytes that older releases leave zero, and raises RP__PROXY_REVISION. */
#ifndef RP_PROXY_PROTOCOL_PROTOCOL_H
#define RP_PROXY_PROTOCOL_PROTOCOL_H

#include <stddef.h>

#include <rdmaproxy/rdmaproxy.h>

#define RP__PROXY_MAGIC 0x78707072U /* "rppx" */
#define RP__PROXY_VERSION 1U
/* Exchanged as `number` in the OPEN call and its reply. Revision 1 added the capabilities above
 * RP_CAP_FAULTS with their limits, a QP's path, source addresses, stand-in QPs, and regions that
 * peers reach at the daemon's address. */
#define RP__PROXY_REVISION 1U
#define RP__PROXY_CAPS_OF_REVISION_0 ((uint64_t)RP_CAP_FAULTS * 2 - 1)
/* A real CQ has this much room for completions that the client's library asks for itself. */
#define RP__PROXY_CQ_SLACK 1024U
#define RP__PROXY_DEFAULT_SOCKET "/run/rdmaproxy/rdmaproxyd.sock"
#define RP__PROXY_PREFIX "proxy:"
#define RP__PROXY_SCIF_PREFIX "scif:"

/* A request's id on the real device is its queue's handle, then a tag that the client picks. */
#define RP__PROXY_TAG_BITS 32

enum rp__proxy_message {
    RP__PROXY_GREETING = 1, /* struct rp__proxy_greeting, each way */
    RP__PROXY_HANGUP,       /* struct rp__proxy_failure: the daemon refuses or drops the client */
    RP__PROXY_CALL,         /* struct rp__proxy_call */
    RP__PROXY_REPLY,        /* struct rp__proxy_reply */
    RP__PROXY_FAILURE,      /* struct rp__proxy_failure, in place of a reply */
    RP__PROXY_NOTICE,       /* struct rp__proxy_notice */
    RP__PROXY_DOORBELL,     /* empty: the sleeping daemon should look at the rings */
    RP__PROXY_WAKEUP,       /* empty: the client should look at the rings */
    RP__PROXY_LEAVE,        /* empty: the client has given the daemon up */
};

/* Each kind has its own handles. A client's objects are released in this order. */
enum rp__proxy_kind {
    RP__PROXY_REQUEST,
    RP__PROXY_LISTENER,
    RP__PROXY_QP,
    RP__PROXY_AH,
    RP__PROXY_SRQ,
    RP__PROXY_CQ,
    RP__PROXY_MR,
    RP__PROXY_MEMORY, /* pages that regions are bound to */
    RP__PROXY_PD,
    RP__PROXY_KIND_COUNT,
};

/* A call's `handle` names the object in capitals. */
enum rp__proxy_op {
    RP__PROXY_LIST,
    RP__PROXY_STAT,
    RP__PROXY_OPEN, /* those below need it first */
    RP__PROXY_PORT_QUERY,
    RP__PROXY_PORT_GID,
    RP__PROXY_PORT_PKEY,
    RP__PROXY_DESTROY,
    RP__PROXY_PD_CREATE,
    RP__PROXY_MEMORY_CREATE,
    RP__PROXY_MEMORY_ADOPT, /* with a descriptor */
    RP__PROXY_MR_CREATE,    /* PD */
    RP__PROXY_CQ_CREATE,
    RP__PROXY_CQ_RESIZE,  /* CQ */
    RP__PROXY_CQ_SOLICIT, /* CQ */
    RP__PROXY_CQ_COLLECT, /* CQ, or 0 for all: `more` while the ring cannot take everything */
    RP__PROXY_QP_CREATE,  /* PD */
    RP__PROXY_QP_MODIFY,  /* QP */
    RP__PROXY_QP_QUERY,   /* QP */
    RP__PROXY_QP_DRAIN,   /* QP: `number` once the device has let go, and `more` likewise */
    RP__PROXY_SRQ_CREATE, /* PD */
    RP__PROXY_SRQ_ARM,    /* SRQ */
    RP__PROXY_SRQ_QUERY,  /* SRQ */
    RP__PROXY_AH_CREATE,  /* PD */
    RP__PROXY_AH_REPLY,
    RP__PROXY_MULTICAST_ATTACH, /* QP */
    RP__PROXY_MULTICAST_DETACH, /* QP */
    RP__PROXY_LISTEN,
    RP__PROXY_CONNECT,    /* QP */
    RP__PROXY_ACCEPT,     /* QP */
    RP__PROXY_REJECT,     /* REQUEST */
    RP__PROXY_DISCONNECT, /* QP */
    RP__PROXY_CONFIRM,    /* QP */
    RP__PROXY_OP_COUNT,
};

struct rp__proxy_greeting {
    uint32_t magic;
    uint32_t version;
};

/* In RP__PROXY_HANGUP to a client with a device, RP_ERR_NO_DEVICE means that the device was
 * removed. */
struct rp__proxy_failure {
    int32_t status;
    char text[RP_TEXT_MAX];
};

/* How clients are to stage registered memory. The daemon only passes it on. */
struct rp__proxy_staging {
    uint64_t pool_size;
    uint32_t segment_size;
    uint32_t segments_in_flight;
    uint32_t inline_threshold;
    uint32_t write_signal_rate;
    uint32_t read_signal_rate;
    uint32_t eager_completion;
};

struct rp__proxy_call {
    uint32_t op;
    uint32_t handle;
    /* The client numbers the lives of a QP's connection and a CQ's solicited armings. Notices
     * carry the number, so that it can tell those that a later call has overtaken. */
    uint32_t serial;
    uint32_t number; /* an index, a kind, a depth, a limit, a timeout, or the QP stood in for */
    union {
        char device[RP_NAME_MAX];
        uint32_t port;
        struct {
            uint64_t memory_size;
            uint64_t memory_start; /* in an adopted file, where offsets count from; revision 1 */
        };
        uint32_t cq_vector;
        uint32_t srq_max_sge;
        rp_ah_attr ah;
        struct {
            uint64_t offset;
            uint64_t length;
            uint64_t iova;
            uint32_t memory;
            uint32_t access;
        } mr;
        struct {
            uint32_t send_cq;
            uint32_t recv_cq;
            uint32_t srq;
            uint32_t type;
            uint32_t send_depth;
            uint32_t recv_depth;
            uint32_t max_send_sge;
            uint32_t max_recv_sge;
            uint32_t max_inline;
            uint32_t port;
            uint32_t qkey;
            rp_qp_tuning tuning;
            uint32_t flags; /* RP_QP_EXACT or 0 */
        } qp;
        struct {
            uint32_t state;
            uint32_t qkey;
            uint32_t has_peer;
            rp_qp_tuning tuning;
            rp_endpoint peer;
        } change;
        struct {
            rp_wc wc;
            uint8_t grh[RP_GRH_SIZE];
            uint32_t port;
        } sender;
        struct {
            rp_gid gid;
            uint16_t lid;
        } group;
        struct {
            char address[RP_ADDRESS_MAX]; /* numeric: the daemon looks up no names */
            uint32_t request;
            uint32_t length;
            union {
                uint8_t data[RP_ACCEPT_DATA_MAX];
                struct {
                    uint8_t connect_data[RP_CONNECT_DATA_MAX];
                    char source[RP_ADDRESS_MAX]; /* empty: the route decides */
                };
            };
        } conn;
    };
};

#define RP__PROXY_COUNTER_LIST(X)       \
    X(CALLS, "calls")                   \
    X(DOORBELLS, "doorbells")           \
    X(SENDS, "sends")                   \
    X(SEND_BYTES, "send_bytes")         \
    X(RECEIVES, "receives")             \
    X(RECEIVED_BYTES, "received_bytes") \
    X(COMPLETIONS, "completions")       \
    X(ERRORS, "errors")                 \
    X(EVENTS, "events")                 \
    X(REFUSALS, "quota_refusals")

#define RP__PROXY_COUNTER_ENUMERATOR(id, name) RP__PROXY_COUNT_##id,
enum rp__proxy_counter {
    RP__PROXY_COUNTER_LIST(RP__PROXY_COUNTER_ENUMERATOR) RP__PROXY_COUNTER_COUNT
};

/* What quotas are kept on. */
enum rp__proxy_resource {
    RP__PROXY_BYTES,
    RP__PROXY_OBJECTS,
    RP__PROXY_CONNECTIONS,
    RP__PROXY_DESCRIPTORS,
    RP__PROXY_RESOURCE_COUNT,
};

struct rp__proxy_client_record {
    uint32_t id; /* 0: no more clients */
    uint32_t has_credentials;
    uint32_t uid;
    uint32_t gid;
    int32_t pid;
    uint32_t node;
    uint32_t worker;
    uint32_t age_s;
    char device[RP_NAME_MAX];
    uint64_t objects[RP__PROXY_KIND_COUNT];
    uint64_t used[RP__PROXY_RESOURCE_COUNT];
    uint64_t counters[RP__PROXY_COUNTER_COUNT];
};

struct rp__proxy_daemon_record {
    int32_t pid;
    uint32_t uptime_s;
    uint32_t workers;
    uint32_t clients;
    uint64_t served;
    uint64_t refused;
    uint64_t dropped;
    uint64_t quota[RP__PROXY_RESOURCE_COUNT];
};

/* The start of rp_conn_info, which may grow. */
struct rp__proxy_conn_info {
    uint32_t size;
    rp_conn_state state;
    rp_status status;
    char local_address[RP_ADDRESS_MAX];
    char peer_address[RP_ADDRESS_MAX];
    uint8_t private_data[RP_ACCEPT_DATA_MAX];
};

/* The state of a real QP and of its connection. */
struct rp__proxy_qp_view {
    rp_qp_info info;
    struct rp__proxy_conn_info conn;
};

struct rp__proxy_reply {
    uint32_t handle; /* of what was created */
    uint32_t number; /* a count, a type or a key */
    uint32_t more;
    uint32_t has_descriptor;
    uint64_t token; /* with the descriptor, a ticket for the rings or for memory */
    union {
        rp_device_entry entry;
        rp_port_info port;
        rp_gid gid;
        rp_srq_info srq;
        rp_ah_attr ah;
        char address[RP_ADDRESS_MAX];
        struct rp__proxy_qp_view qp;
        struct {
            struct rp__proxy_daemon_record daemon;
            struct rp__proxy_client_record client; /* the first whose id is above `number` */
        } stat;
        struct {
            uint8_t info[232]; /* rp_device_info, up to `default_port` and its padding */
            struct rp__proxy_staging staging;
            uint32_t max_read_sge;
            uint32_t cq_vectors;
        } device;
        struct {
            uint32_t lkey;
            uint32_t rkey;
            uint64_t remote_addr; /* if not 0, peers use this in place of the iova */
        } mr;
    };
};

enum rp__proxy_topic {
    RP__PROXY_DEVICE_EVENT,
    RP__PROXY_QP_EVENT,
    RP__PROXY_CQ_EVENT,
    RP__PROXY_SRQ_EVENT,
    RP__PROXY_SOLICITED, /* a CQ's solicited arming fired */
    RP__PROXY_ARRIVAL,   /* a listener has a request, whose handle is `code` */
};

struct rp__proxy_notice {
    uint32_t topic;
    uint32_t handle;
    uint32_t serial;
    uint32_t event;
    int32_t status;
    uint32_t port;
    uint32_t code; /* for RP_EVENT_DISCONNECTED, the connection's RP_CONN_PEER_DIED flag */
    struct rp__proxy_qp_view qp;
    union {
        char text[RP_TEXT_MAX];
        rp_conn_terms terms; /* of a request, and of RP_EVENT_CONNECTED from revision 1 on */
    };
};

_Static_assert(sizeof(struct rp__proxy_call) == 288 && sizeof(struct rp__proxy_reply) == 576 &&
                   sizeof(struct rp__proxy_notice) == 1092 &&
                   sizeof(struct rp__proxy_failure) == 516,
               "messages keep the sizes of the first release");
_Static_assert(offsetof(rp_device_info, max_read_sge) == 232 && sizeof(rp_device_entry) == 128 &&
                   sizeof(rp_port_info) == 32 && sizeof(rp_qp_info) == 216 &&
                   sizeof(rp_srq_info) == 16 && sizeof(rp_ah_attr) == 48 && sizeof(rp_wc) == 64,
               "a public struct that grows needs a fixed form here, as rp_conn_info has");

#endif
