/* The verbs objects that an identifier makes for the program, and its multicast groups. */
#ifndef RP_COMPAT_CM_ENDPOINT_H
#define RP_COMPAT_CM_ENDPOINT_H

#include <rdma/rdma_verbs.h>

#include "cm_id.h"

/* As rdma_init_qp_attr(). Returns 0 or an errno value. */
int layer_id_qp_attr(const struct layer_id *id, struct ibv_qp_attr *attr, int *mask);

/* The read limits that fit the peer's, and the retry counts. */
void layer_id_limits(const struct layer_id *id, struct rdma_conn_param *param);

/* An RC QP in INIT, which the library connects for an identifier that has no RC QP from
 * rdma_create_qp(). Null sets errno. */
struct ibv_qp *layer_stand_in_qp(struct layer_id *id);

/* The GID at which the identifier's datagrams are received. */
void layer_own_gid(const struct layer_id *id, rp_gid *gid);

/* Leaves the identifier's groups, and destroys its stand-in QP. */
void layer_id_release(struct layer_id *id);

#endif
