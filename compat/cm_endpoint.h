/* The verbs objects that an identifier makes for the program, and its multicast groups. */
#ifndef RP_COMPAT_CM_ENDPOINT_H
#define RP_COMPAT_CM_ENDPOINT_H

#include <rdma/rdma_verbs.h>

#include "cm_id.h"

/* As rdma_init_qp_attr(). Returns 0 or an errno value. */
int layer_id_qp_attr(const struct layer_id *id, struct ibv_qp_attr *attr, int *mask);

/* An RC QP in INIT, with which an identifier of the UDP port space asks for its peer's QP number.
 * Null sets errno. */
struct ibv_qp *layer_lookup_qp(struct layer_id *id);

/* The GID at which the identifier's datagrams are received. */
void layer_own_gid(const struct layer_id *id, rp_gid *gid);

/* Leaves the identifier's groups, and destroys its lookup QP. */
void layer_id_release(struct layer_id *id);

#endif
