/* A client's objects: their handles and what they cost of its quotas. The session owns them. */
#ifndef RP_PROXY_SERVER_OBJECTS_H
#define RP_PROXY_SERVER_OBJECTS_H

#include "proxy/server/session.h"

struct served_cq {
    rp_cq *real;
    struct rp__list polled_node; /* linked while it is polled; otherwise it is armed */
    bool active;                 /* it has seen traffic since the last idle scan */
    bool broken;
    bool solicited; /* armed for solicited completions, and so not for others */
    bool armed_any; /* an arming for any completion may be pending */
    uint32_t futex_request;
    uint32_t client_depth;
    uint64_t send_slots; /* of its QPs: a client may signal more requests than it shows */
};

/* A request that the real QP would not take. */
struct refused_request {
    uint32_t tag;
    rp_wc_status status;
    bool is_send;
};

struct served_qp {
    rp_qp *real;
    struct served_object *send_cq;
    struct served_object *recv_cq;
    bool datagram;
    bool connected_by_endpoint;
    uint32_t send_depth;
    uint32_t recv_depth;
    struct rp__list groups;
    /* Refused requests that have yet to be completed, oldest first; null if there are none. */
    struct refused_request *refusals;
    uint32_t refusal_count;
    bool failed_by_refusal;
    struct rp__list refusing_node;
};

/* The client's lkey for a region is its handle. */
struct served_mr {
    rp_mr *real;
    struct served_object *memory;
    uint64_t length;
    uint64_t iova;        /* of its first byte, in the client */
    uint64_t remote_addr; /* as peers know it; SGEs may use either */
    uint64_t real_addr;
    uint32_t real_lkey;
};

/* One object of a client. */
struct served_object {
    enum rp__proxy_kind kind;
    uint32_t handle;
    uint32_t serial;
    uint64_t cost[RP__PROXY_RESOURCE_COUNT];
    struct rp__session *session;
    struct rp__watch watch; /* on a CQ's or a listener's descriptor; `ready` is null without one */
    uint32_t watched_events;
    union {
        rp_pd *pd;
        rp_srq *srq;
        rp_ah *ah;
        rp_listener *listener;
        rp_request *request;
        struct served_cq cq;
        struct served_qp qp;
        struct shared_memory memory;
        struct served_mr mr;
    };
};

/* Reserves the descriptors that an idle session takes, out of what all clients may have. */
rp_status rp__charge_session(const struct rp__server_config *config);
void rp__refund_session(void);
/* Changes what an object costs. Lowering it never fails. */
rp_status rp__recharge(struct rp__session *session, struct served_object *object,
                       enum rp__proxy_resource resource, uint64_t amount);

/* Makes an empty entry, if the quotas allow. If a call fails after it has put the handle in its
 * reply, the dispatcher releases what there is of the object. */
rp_status rp__object_add(struct rp__session *session, enum rp__proxy_kind kind, uint64_t bytes,
                         uint32_t *handle, struct served_object **added);
/* Frees the entry, whose real object and watch are gone. */
void rp__object_remove(struct rp__session *session, struct served_object *object);
/* Null, with the error message set, if the client has no such object. */
struct served_object *rp__find(struct rp__session *session, enum rp__proxy_kind kind,
                               uint32_t handle);

/* Zeroed to the last byte, since all of it is sent. `object` may be null. */
void rp__notice_init(struct rp__proxy_notice *notice, enum rp__proxy_topic topic,
                     const struct served_object *object);

#endif
