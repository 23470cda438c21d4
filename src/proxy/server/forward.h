/* The data path: posts from a client's ring to its device, and completions back. The session's
 * owner calls these. Nothing is used before it has been copied out of the ring and checked. */
#ifndef RP_PROXY_SERVER_FORWARD_H
#define RP_PROXY_SERVER_FORWARD_H

#include "proxy/server/objects.h"

/* One bounded pass over the posts and the polled CQs. */
void rp__forward(struct rp__session *session);
/* Hands the device everything that was posted before a call. */
void rp__forward_all_posts(struct rp__session *session);
/* Forwards all that a CQ holds; false if the ring filled first. */
bool rp__forward_completions(struct rp__session *session, struct served_object *object);
/* The same for the CQ with a handle, or for every CQ if it is 0. */
bool rp__collect(struct rp__session *session, uint32_t handle);

void rp__start_polling(struct rp__session *session, struct served_object *object);
void rp__cq_unsolicit(struct rp__session *session, struct served_object *object);
/* Arms, and stops polling, the CQs that have seen nothing since the last call. */
void rp__arm_idle_cqs(struct rp__session *session);
/* Arranges to be woken for whatever comes next; false if something has come already. */
bool rp__prepare_sleep(struct rp__session *session);
/* Tells the client that it need not ring the doorbell. */
void rp__mark_awake(struct rp__session *session);

/* Fails the QPs that refused requests, and completes those requests. It may leave some for the next
 * call. Unlike the rest it makes control calls, so it is not for a worker. */
void rp__complete_refusals(struct rp__session *session);
void rp__forget_refusals(struct served_qp *qp);

#endif
