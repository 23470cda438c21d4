#include "ib/backend.h"

#include "ib/ib.h"

static const struct rp__device_ops ops = {
    .device_size = sizeof(struct ib_device),
    .object_size = {[RP__KIND_PD] = sizeof(struct ib_pd),
                    [RP__KIND_MR] = sizeof(struct ib_mr),
                    [RP__KIND_MW] = sizeof(struct ib_mw),
                    [RP__KIND_CQ] = sizeof(struct ib_cq),
                    [RP__KIND_QP] = sizeof(struct ib_qp),
                    [RP__KIND_SRQ] = sizeof(struct ib_srq),
                    [RP__KIND_AH] = sizeof(struct ib_ah),
                    [RP__KIND_LISTENER] = sizeof(struct ib_listener),
                    [RP__KIND_REQUEST] = sizeof(struct ib_request)},

    .open = rp__ib_open,
    .close = rp__ib_close,
    .port_query = rp__ib_port_query,
    .port_gid = rp__ib_port_gid,
    .port_pkey = rp__ib_port_pkey,

    .pd_create = rp__ib_pd_create,
    .pd_destroy = rp__ib_pd_destroy,
    .mr_alloc = rp__ib_mr_alloc,
    .mr_register = rp__ib_mr_register,
    .mr_import = rp__ib_mr_register_fd,
    .mr_register_dmabuf = rp__ib_mr_register_fd,
    .mr_destroy = rp__ib_mr_destroy,
    .mw_create = rp__ib_mw_create,
    .mw_destroy = rp__ib_mw_destroy,
    .post_bind = rp__ib_post_bind,

    .cq_create = rp__ib_cq_create,
    .cq_destroy = rp__ib_cq_destroy,
    .cq_resize = rp__ib_cq_resize,
    .cq_open_fd = rp__ib_cq_open_fd,
    .cq_arm = rp__ib_cq_arm,

    .qp_create = rp__ib_qp_create,
    .qp_destroy = rp__ib_qp_destroy,
    .qp_modify = rp__ib_qp_modify,
    .qp_refresh = rp__ib_qp_refresh,
    .qp_drain = rp__ib_qp_drain,

    .srq_create = rp__ib_srq_create,
    .srq_destroy = rp__ib_srq_destroy,
    .srq_arm = rp__ib_srq_arm,
    .srq_limit = rp__ib_srq_limit,

    .ah_create = rp__ib_ah_create,
    .ah_destroy = rp__ib_ah_destroy,
    .ah_reply_attr = rp__ib_ah_reply_attr,
    .multicast_attach = rp__ib_multicast_attach,
    .multicast_detach = rp__ib_multicast_detach,

    .listen = rp__ib_listen,
    .unlisten = rp__ib_unlisten,
    .connect = rp__ib_connect,
    .connect_from = rp__ib_connect_from,
    .accept = rp__ib_accept,
    .reject = rp__ib_reject,
    .confirm = rp__ib_confirm,
    .disconnect = rp__ib_disconnect,
};

const struct rp__backend rp__ib_backend = {
    .name = "ib",
    .ops = &ops,
    .list = rp__ib_list,
    .list_names = rp__ib_list_names,
    .claims = rp__ib_claims,
    .route = rp__ib_route,
};
