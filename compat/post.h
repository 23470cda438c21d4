/* Posting requests, as lists and through ibv_wr_*. */
#ifndef RP_COMPAT_POST_H
#define RP_COMPAT_POST_H

#include "qp.h"

/* Operations of a context. */
struct ibv_qp *layer_create_qp_ex(struct ibv_context *handle, struct ibv_qp_init_attr_ex *attr);
int layer_post_send(struct ibv_qp *handle, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int layer_bind_mw(struct ibv_qp *handle, struct ibv_mw *mw, struct ibv_mw_bind *bind);
int layer_post_recv(struct ibv_qp *handle, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
int layer_post_srq_recv(struct ibv_srq *handle, struct ibv_recv_wr *wr,
                        struct ibv_recv_wr **bad_wr);

#endif
