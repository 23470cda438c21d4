/* Connection identifiers, their event channels and their events.
 *
 * The layer's mutex guards an identifier's `state`, `channel`, `terms` and `carrier`. As with the
 * stock library, a program does not make two calls on one identifier at once. */
#ifndef RP_COMPAT_CM_ID_H
#define RP_COMPAT_CM_ID_H

#include "cm_address.h"
#include "qp.h"

#define LAYER_RETRIES_MAX 7

enum layer_id_state {
    LAYER_ID_IDLE,
    LAYER_ID_BOUND,
    LAYER_ID_LISTENING,
    LAYER_ID_ADDRESS_RESOLVED,
    LAYER_ID_ROUTE_RESOLVED,
    LAYER_ID_REQUESTED, /* a listener made it, and the program has not answered yet */
    LAYER_ID_CONNECTING,
    LAYER_ID_CONNECTED,
    LAYER_ID_ENDED
};

/* What rdma_connect() was asked to do, kept so that it can be tried again. */
struct layer_attempt {
    char source[RP_ADDRESS_MAX]; /* empty leaves it to the route */
    char destination[RP_ADDRESS_MAX];
    uint8_t private_data[UINT8_MAX];
    uint32_t length;
    uint64_t retry_until_ns;
};

struct layer_id {
    struct layer_object object;
    enum layer_id_state state;
    struct layer_context *context;
    bool source_is_given;
    bool accepts;          /* it is the passive end of its connection */
    uint8_t traffic_class; /* these two come from rdma_set_option() */
    uint8_t ack_timeout;
    uint8_t retries;
    rp_conn_terms terms;   /* from the request, or from the response to a stand-in */
    rp_listener *listener; /* holds the port from the bind on */
    pthread_t listener_thread;
    rp_request *request;
    struct layer_attempt attempt;
    struct layer_qp *carrier; /* the QP that the library connects for it */
    struct ibv_cq *stand_in_cq;
    struct ibv_qp *stand_in_qp;
    struct ibv_qp_init_attr *endpoint_attr; /* of the QPs that rdma_get_request() makes */
    struct rp__timer timewait;
    struct rp__list groups;
    struct ibv_sa_path_rec path;
    struct rdma_cm_id cm;
    /* librdmacm's own rsockets run on the layer, and look at the private fields that follow the
     * identifier there. Only this one may be other than zero. */
    struct {
        void *unused_pointers[3];
        int unused_counts[2];
        int synchronous; /* each call waits for its event, on a channel of the identifier's own */
    } stock;
};

/* An event that is being filled in. */
struct layer_cm_event {
    struct layer_object object;
    struct layer_event queued;
    struct rdma_cm_event cm;
    uint8_t private_data[UINT8_MAX];
};

static inline struct layer_id *layer_id_find(const struct rdma_cm_id *handle)
{
    return LAYER_FIND(layer_id, handle, LAYER_CM_ID);
}

/* Null, after a message, if memory ran out. */
struct layer_cm_event *layer_event_new(struct layer_id *id, enum rdma_cm_event_type type,
                                       int status);
void layer_event_attach(struct layer_cm_event *event, const uint8_t *data, uint8_t length);
/* Queues the event, if there is one. Needs the mutex. */
void layer_event_raise(struct layer_cm_event *event);

/* Raises DISCONNECTED, and TIMEWAIT_EXIT a while later. Needs the mutex. */
void layer_id_disconnected(struct layer_id *id);

/* An identifier for a request that `listener` has received. Null sets errno. */
struct layer_id *layer_id_for_request(const struct layer_id *listener);
/* The end of a call that leads to an event. A synchronous identifier waits for that event. */
int layer_id_complete(struct layer_id *id);
/* Moves the identifier to `to` if it is in `from`, and otherwise fails with EINVAL. */
bool layer_id_advance(struct layer_id *id, enum layer_id_state from, enum layer_id_state to);
/* Ties the identifier to the device. */
void layer_id_attach(struct layer_id *id);
/* The last step of rdma_destroy_id(). Requests that a listener has queued come back by `reject`. */
void layer_id_free(struct layer_id *id, int (*reject)(struct rdma_cm_id *request));

/* The context that every identifier of this process uses, and its default PD. Null sets errno. */
struct layer_context *layer_cm_context(void);
struct ibv_pd *layer_cm_pd(void);

#endif
