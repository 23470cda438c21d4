/* libibverbs and librdmacm, loaded on first use so that a program starts where they are missing.
 * The table is written once and never changes, so it needs no lock. Only the calls that the
 * headers define wholly inline, such as ibv_post_send(), may be made directly. */
#ifndef RP_IB_LOADER_H
#define RP_IB_LOADER_H

#include <infiniband/mlx5dv.h>
#include <infiniband/sa.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <rdmaproxy/status.h>

#include "base/util.h"

/* The header hides this function behind an inline wrapper, which would link to it. */
#undef ibv_query_port

#define IB_VERBS_CALLS(X)       \
    X(_ibv_query_gid_ex)        \
    X(_ibv_query_gid_table)     \
    X(ibv_ack_async_event)      \
    X(ibv_ack_cq_events)        \
    X(ibv_alloc_pd)             \
    X(ibv_attach_mcast)         \
    X(ibv_close_device)         \
    X(ibv_create_ah)            \
    X(ibv_create_comp_channel)  \
    X(ibv_create_cq)            \
    X(ibv_create_qp)            \
    X(ibv_create_srq)           \
    X(ibv_dealloc_pd)           \
    X(ibv_dereg_mr)             \
    X(ibv_destroy_ah)           \
    X(ibv_destroy_comp_channel) \
    X(ibv_destroy_cq)           \
    X(ibv_destroy_qp)           \
    X(ibv_destroy_srq)          \
    X(ibv_detach_mcast)         \
    X(ibv_fork_init)            \
    X(ibv_free_device_list)     \
    X(ibv_get_async_event)      \
    X(ibv_get_cq_event)         \
    X(ibv_get_device_list)      \
    X(ibv_get_device_name)      \
    X(ibv_is_fork_initialized)  \
    X(ibv_modify_qp)            \
    X(ibv_modify_srq)           \
    X(ibv_open_device)          \
    X(ibv_query_device)         \
    X(ibv_query_pkey)           \
    X(ibv_query_port)           \
    X(ibv_query_qp)             \
    X(ibv_query_srq)            \
    X(ibv_reg_dmabuf_mr)        \
    X(ibv_reg_mr_iova2)         \
    X(ibv_resize_cq)

#define IB_CM_CALLS(X)            \
    X(rdma_accept)                \
    X(rdma_ack_cm_event)          \
    X(rdma_bind_addr)             \
    X(rdma_connect)               \
    X(rdma_create_event_channel)  \
    X(rdma_create_id)             \
    X(rdma_destroy_event_channel) \
    X(rdma_destroy_id)            \
    X(rdma_disconnect)            \
    X(rdma_establish)             \
    X(rdma_event_str)             \
    X(rdma_get_cm_event)          \
    X(rdma_init_qp_attr)          \
    X(rdma_listen)                \
    X(rdma_migrate_id)            \
    X(rdma_reject)                \
    X(rdma_resolve_addr)          \
    X(rdma_resolve_route)         \
    X(rdma_set_option)

#define IB_CALL_FIELD(name) __typeof__(name) *(name);
struct rp__rdma {
    IB_VERBS_CALLS(IB_CALL_FIELD)
    IB_CM_CALLS(IB_CALL_FIELD)
};

extern struct rp__rdma rp__rdma;

/* Each fills in its part of the table, or says which library is missing. Thread-safe. */
rp_status rp__ib_load_verbs(void);
rp_status rp__ib_load_cm(void);

/* Whether the program had not loaded librdmacm before we did. */
bool rp__ib_cm_is_private(void);

/* The libraries open descriptors that we cannot move afterwards. If a standard stream is closed,
 * one of them would take its number and receive whatever the program prints. So placeholders fill
 * those numbers during each call that may open one. Releasing them keeps errno. */
struct ib_stdio_placeholders {
    int fds[3];
};
struct ib_stdio_placeholders rp__ib_hold_stdio(void);
void rp__ib_release_stdio(struct ib_stdio_placeholders *held);

/* mlx5dv_create_qp(), or null if the device is not mlx5's. */
typedef __typeof__(mlx5dv_create_qp) ib_mlx5_create_qp_fn;
ib_mlx5_create_qp_fn *rp__ib_mlx5_create_qp(struct ibv_device *device);

/* As ibv_query_port() and ibv_query_device_ex(). `speed`, which may be null, is `active_speed`
 * with the bits that do not fit there. */
int rp__ib_query_port(struct ibv_context *context, uint32_t port, struct ibv_port_attr *attr,
                      uint32_t *speed);
int rp__ib_query_device(struct ibv_context *context, struct ibv_device_attr_ex *attr);

#endif
