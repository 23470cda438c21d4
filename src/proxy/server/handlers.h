/* The handlers of calls, by file. Each runs on the session's thread, which owns the session then.
 */
#ifndef RP_PROXY_SERVER_HANDLERS_H
#define RP_PROXY_SERVER_HANDLERS_H

#include "proxy/server/objects.h"

/* Serves one call. `object` is what its handle names, for the calls that have one. */
typedef rp_status rp__handler(struct rp__session *session, struct served_object *object,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply);

/* memory.c */
rp__handler rp__serve_pd_create, rp__serve_memory_create, rp__serve_memory_adopt,
    rp__serve_mr_create;
/* Creates memory and puts its ticket in the reply. */
rp_status rp__memory_share(struct rp__session *session, struct shared_memory *memory, size_t size,
                           struct rp__proxy_reply *reply);
void rp__memory_free(struct rp__session *session, struct shared_memory *memory);

/* queues.c */
rp__handler rp__serve_cq_create, rp__serve_cq_resize, rp__serve_cq_solicit, rp__serve_cq_collect,
    rp__serve_qp_create, rp__serve_qp_modify, rp__serve_qp_query, rp__serve_qp_drain,
    rp__serve_srq_create, rp__serve_srq_arm, rp__serve_srq_query;
rp_status rp__cq_release(struct rp__session *session, struct served_object *object);
rp_status rp__qp_release(struct rp__session *session, struct served_object *object);
/* Also forwards the completions that led to the state it reports. */
rp_status rp__qp_view(struct rp__session *session, struct served_object *object,
                      struct rp__proxy_qp_view *view);

/* datagrams.c */
rp__handler rp__serve_ah_create, rp__serve_ah_reply, rp__serve_multicast_attach,
    rp__serve_multicast_detach;
void rp__leave_groups(struct served_object *qp);

/* connections.c */
rp__handler rp__serve_listen, rp__serve_connect, rp__serve_accept, rp__serve_reject,
    rp__serve_confirm, rp__serve_disconnect;

/* events.c */
/* Passes on the device's events as they come. */
rp_status rp__watch_events(struct rp__session *session, rp_device *device);
/* Passes on those that have come already. */
void rp__forward_all_events(struct rp__session *session);

#endif
