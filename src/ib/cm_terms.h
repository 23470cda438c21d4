/* Translates the terms of a connection between librdmacm's structs and ours. It keeps no state. */
#ifndef RP_IB_CM_TERMS_H
#define RP_IB_CM_TERMS_H

#include "ib/ib.h"

void rp__ib_record_addresses(struct rdma_cm_id *id, rp_conn_info *info);
/* Stores in the QP what it was given for one step towards RTS. */
void rp__ib_record_step(rp_qp *qp, const struct rdma_cm_id *id, const struct ibv_qp_attr *attr);
/* The limits and retry counts to send for `qp`. */
struct rdma_conn_param rp__ib_conn_param(const struct ib_qp *qp, struct rp__private_data data);
/* False if the peer has withdrawn. The limits of an event are given as this side would use them. */
bool rp__ib_read_terms(struct rdma_cm_id *id, const struct rdma_conn_param *param,
                       rp_conn_terms *terms);

/* In bytes; 0 where there is no path, as on iWARP. */
uint32_t rp__ib_route_mtu(const struct rdma_cm_id *id);
/* The id's resolved route with another MTU, in the form that the kernel takes. */
struct ibv_path_data rp__ib_path_with_mtu(const struct rdma_cm_id *id, enum ibv_mtu mtu);

#endif
