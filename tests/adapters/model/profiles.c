/* The adapters that the model imitates, and where each fact comes from.
 *
 * "k:" is a file under drivers/infiniband in Linux 6.12, and "p:" one under providers in rdma-core
 * 56. Limits marked "firmware" are not in either: their values here are plausible, not read. */
#include "profile.h"

#include <errno.h>
#include <string.h>

#define REMOTE_RIGHTS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)

/* NVIDIA ConnectX-6, in RoCE mode. */
static const struct profile mlx5 = {
    .driver = "mlx5",
    .device_name = "mlx5_0",
    .transport = IBV_TRANSPORT_IB,
    .link_layer = IBV_LINK_LAYER_ETHERNET,
    /* Firmware, the vendor's number included, but for MLX5_MAX_SGE_RD. */
    .device = {.vendor_id = 0x02c9,
               .vendor_part_id = 0x101b,
               .max_qp_wr = 32768,
               .max_sge = 30,
               .max_sge_rd = 30,
               .max_cqe = 4194303,
               .max_qp_rd_atom = 16,
               .max_qp_init_rd_atom = 16,
               .atomic_cap = IBV_ATOMIC_HCA,
               .max_srq_wr = 32767,
               .max_srq_sge = 31},
    .max_message = 1U << 30,
    .max_inline = 828,
    .has_dma_buf = true,          /* k:hw/mlx5/main.c, reg_user_mr_dmabuf */
    .has_on_demand_paging = true, /* k:hw/mlx5/odp.c */
    /* p:mlx5/verbs.c, use_scatter_to_cqe; p:mlx5/qp.c, copy_to_scat; p:mlx5/srq.c. For reads and
     * atomics only with sq_sig_all: k:hw/mlx5/qp.c, configure_requester_scat_cqe. */
    .scatters_to_cqe = true,
};

/* Intel E810, in RoCE mode. */
static const struct profile irdma = {
    .driver = "irdma",
    .device_name = "irdma0",
    .transport = IBV_TRANSPORT_IB,
    .link_layer = IBV_LINK_LAYER_ETHERNET,
    /* k:hw/irdma/verbs.c, irdma_query_device; user.h; icrdma_hw.h */
    .device = {.vendor_id = 0x8086,
               .vendor_part_id = 0x1592,
               .max_qp_wr = 4063,
               .max_sge = 13,
               .max_sge_rd = 13,
               .max_cqe = 1048574,
               .max_qp_rd_atom = 127,
               .max_qp_init_rd_atom = 255},
    .max_message = INT32_MAX,
    .max_inline = 101,
    .has_dma_buf = true,
    .ignores_qp_access = true, /* k:hw/irdma/verbs.c, irdma_modify_qp_roce only ever sets rights */
    .reset = RESET_FAILS_QP,   /* the same function */
    .query = QUERY_NO_TIMERS,  /* irdma_query_qp */
    /* p:irdma/uverbs.c: irdma_upost_send and irdma_upost_recv ask for another flush only if the
     * ring is empty and ibv_qp.state is ERR. A second ibv_modify_qp() asks for none. */
    .late_sends = {LATE_JOINS_FLUSH, LATE_FLUSHED},
    .late_receives = {LATE_JOINS_FLUSH, LATE_FLUSHED},
};

/* Broadcom BCM57508, with new libraries on Linux 6.1, as in a container. */
static const struct profile bnxt_re = {
    .driver = "bnxt_re",
    .device_name = "bnxt_re0",
    .transport = IBV_TRANSPORT_IB,
    .link_layer = IBV_LINK_LAYER_ETHERNET,
    /* k:hw/bnxt_re/ib_verbs.c, bnxt_re_query_device; BNXT_STATIC_MAX_SGE; depths from firmware */
    .device = {.vendor_id = 0x14e4,
               .vendor_part_id = 0x1750,
               .max_qp_wr = 65406,
               .max_sge = 6,
               .max_sge_rd = 6,
               .max_cqe = 1048575,
               .max_qp_rd_atom = 126,
               .max_qp_init_rd_atom = 126,
               .atomic_cap = IBV_ATOMIC_GLOB,
               .max_srq_wr = 65534,
               .max_srq_sge = 6},
    .max_message = 1U << 30,
    .max_inline = 96,               /* p:bnxt_re/verbs.c, bnxt_re_check_qp_limits */
    .create_qp_leaves_errno = true, /* its caller */
    .ignores_qp_access = true,      /* k:hw/bnxt_re/ib_verbs.c, bnxt_re_modify_qp */
    /* That kernel cannot resize, and p:bnxt_re/verbs.c, bnxt_re_resize_cq, then frees the ring. */
    .cq_resize = RESIZE_CORRUPTS,
    .last_wqe = LAST_WQE_ON_MODIFY, /* k:hw/bnxt_re/main.c, bnxt_re_handle_qp_async_event */
};

/* Chelsio T6. */
static const struct profile cxgb4 = {
    .driver = "cxgb4",
    .device_name = "cxgb4_0",
    .transport = IBV_TRANSPORT_IWARP,
    .link_layer = IBV_LINK_LAYER_ETHERNET,
    /* k:hw/cxgb4/provider.c, c4iw_query_device; t4.h; depths from firmware */
    .device = {.vendor_id = 0x1425,
               .vendor_part_id = 0x6407,
               .max_qp_wr = 8103,
               .max_sge = 4,
               .max_sge_rd = 1,
               .max_cqe = 65518,
               .max_qp_rd_atom = 32,
               .max_qp_init_rd_atom = 32,
               .max_srq_wr = 8103,
               .max_srq_sge = 4},
    .max_message = UINT32_MAX,
    .max_inline = 280,
    .inline_data = INLINE_ALWAYS_MOST, /* k:hw/cxgb4/qp.c, c4iw_create_qp */
    .no_ud = true,
    .no_srq_query = true, /* k:hw/cxgb4/provider.c, c4iw_dev_ops */
    .cq_resize = RESIZE_MISSING,
    .ignores_qp_access = true, /* k:hw/cxgb4/qp.c stores enable_rdma_write, and never reads it */
    .reset = RESET_UNLESS_CONNECTED, /* k:hw/cxgb4/qp.c, c4iw_modify_qp */
    .closes_to_idle = true,          /* the same function */
    .query = QUERY_STATE_ONLY,       /* c4iw_ib_query_qp */
    .last_wqe = LAST_WQE_NEVER,      /* flush_qp raises it for the kernel's QPs only */
    /* p:cxgb4/qp.c, c4iw_post_send and c4iw_post_receive */
    .negative_errors = true,
    .no_send_immediate = true,
    .peeks_write_send_pairs = true,
    .late_sends = {LATE_REFUSED, LATE_REFUSED},
    .late_receives = {LATE_REFUSED, LATE_REFUSED},
    .late_error = EINVAL,
    .reject_error = ECONNREFUSED, /* k:hw/cxgb4/cm.c, process_mpa_reply */
};

/* Cornelis, formerly Intel, Omni-Path 100. */
static const struct profile hfi1 = {
    .driver = "hfi1",
    .device_name = "hfi1_0",
    .transport = IBV_TRANSPORT_IB,
    .link_layer = IBV_LINK_LAYER_INFINIBAND,
    /* k:hw/hfi1/verbs.c, hfi1_fill_device_attr. The vendor's number is an OUI. */
    .device = {.vendor_id = 0x001175,
               .vendor_part_id = 0x24f0,
               .max_qp_wr = 0x3fff,
               .max_sge = 0x60,
               .max_sge_rd = 0x60,
               .max_cqe = 0x2fffff,
               .max_qp_rd_atom = 16,
               .max_qp_init_rd_atom = 255,
               .atomic_cap = IBV_ATOMIC_GLOB,
               .max_srq_wr = 0x1ffff,
               .max_srq_sge = 128},
    .max_message = 1U << 31,        /* k:sw/rdmavt/vt.c */
    .inline_data = INLINE_NONE,     /* k:sw/rdmavt/qp.c, rvt_create_qp */
    .checks_lkey_at_post = true,    /* rvt_post_one_wr */
    .local_keys_ignore_iova = true, /* k:sw/rdmavt/mr.c, rvt_lkey_ok */
    /* p:hfi1verbs/verbs.c, post_recv, only writes to a ring, and k:sw/rdmavt/qp.c, rvt_error_qp,
     * does nothing for a QP that has failed already. */
    .late_receives = {LATE_STRANDED, LATE_STRANDED},
};

/* Alibaba Cloud's elastic RDMA, in iWARP mode. */
static const struct profile erdma = {
    .driver = "erdma",
    .device_name = "erdma_0",
    .transport = IBV_TRANSPORT_IWARP,
    .link_layer = IBV_LINK_LAYER_ETHERNET,
    /* k:hw/erdma/erdma_verbs.c, erdma_query_device; erdma_verbs.h; max_cqe from firmware */
    .device = {.vendor_id = 0x1ded,
               .vendor_part_id = 0x107f,
               .max_qp_wr = 8192,
               .max_sge = 1,
               .max_sge_rd = 1,
               .max_cqe = 1048576,
               .max_qp_rd_atom = 128,
               .max_qp_init_rd_atom = 128,
               .atomic_cap = IBV_ATOMIC_GLOB},
    .max_message = UINT32_MAX,
    .max_inline = 96,
    .no_ud = true,
    .needs_both_queues = true,   /* erdma_qp_validate_cap */
    .cq_resize = RESIZE_MISSING, /* k:hw/erdma/erdma_main.c, erdma_device_ops */
    .ignores_qp_access = true,   /* erdma_modify_qp looks only at the state */
    .query = QUERY_STATE_ONLY,   /* erdma_query_qp */
    /* k:hw/erdma/erdma_qp.c, erdma_modify_qp_state_iwarp, has no way out of the error state, and
     * flushes again only for the kernel's QPs. */
    .reset = RESET_IGNORED,
    /* p:erdma/erdma_verbs.c, erdma_post_send, erdma_post_recv and erdma_push_one_sqe */
    .late_sends = {LATE_STRANDED, LATE_REFUSED},
    .late_receives = {LATE_STRANDED, LATE_REFUSED},
    .late_error = EIO,
    .negative_errors = true,
    .reads_into_first_sge = true,
    .reject_error = ECONNRESET, /* k:hw/erdma/erdma_cm.c, erdma_proc_mpareply */
    .rejection_fails_qp = true, /* erdma_cm_work_handler */
};

/* Microsoft Azure Network Adapter. The provider of rdma-core 56 reports no error or flush at all,
 * so failures follow the later one, whose mana/cq.c has handle_error_cqe. */
static const struct profile mana = {
    .driver = "mana",
    .device_name = "mana_0",
    .transport = IBV_TRANSPORT_IB,
    .link_layer = IBV_LINK_LAYER_ETHERNET,
    /* k:hw/mana/main.c leaves the vendor, the part and max_msg_sz at 0. Limits from firmware. */
    .device = {.max_qp_wr = 16384,
               .max_sge = 15,
               .max_sge_rd = 15,
               .max_cqe = 16384,
               .max_qp_rd_atom = 16,
               .max_qp_init_rd_atom = 16},
    .no_ud = true,                              /* k:hw/mana/qp.c, mana_ib_create_qp */
    .refused_access = IBV_ACCESS_REMOTE_ATOMIC, /* k:hw/mana/mr.c, VALID_MR_FLAGS */
    .refused_access_error = EINVAL,
    .ignores_qp_access = true,   /* k:hw/mana/qp.c, mana_ib_gd_modify_qp, does not pass them on */
    .cq_resize = RESIZE_MISSING, /* p:mana/mana.c, mana_ctx_ops */
    .query = QUERY_MISSING,
    .no_solicited_arming = true, /* p:mana/cq.c, mana_arm_cq */
    .poll_notices_failure = true,
    /* p:mana/wr.c */
    .inline_data = INLINE_ECHOED,
    .late_sends = {LATE_FLUSHED, LATE_REFUSED},
    .late_receives = {LATE_FLUSHED, LATE_REFUSED},
    .late_error = EINVAL,
};

/* Amazon's Elastic Fabric Adapter, of a generation that has CQ events and no RDMA. */
static const struct profile efa = {
    .driver = "efa",
    .device_name = "efa_0",
    .transport = IBV_TRANSPORT_UNSPECIFIED,   /* k:hw/efa/efa_main.c, node_type */
    .link_layer = IBV_LINK_LAYER_UNSPECIFIED, /* k:hw/efa/efa_verbs.c, efa_port_link_layer */
    /* efa_query_device; limits from firmware */
    .device = {.vendor_id = 0x1d0f,
               .vendor_part_id = 0xefa1,
               .max_qp_wr = 4096,
               .max_sge = 2,
               .max_cqe = 1048576},
    .max_message = 8928, /* efa_query_port: the link's MTU */
    .max_inline = 32,
    .has_dma_buf = true,
    .refused_access = REMOTE_RIGHTS, /* efa_alloc_mr */
    .refused_access_error = EOPNOTSUPP,
    .cq_resize = RESIZE_MISSING,
    /* p:efa/verbs.c: efa_create_qp, efa_arm_cq, efa_process_cqe, efa_post_send_validate and
     * efa_post_recv_validate */
    .no_rc = true,
    .no_solicited_arming = true,
    .no_grh_flag = true,
    .only_signaled_sends = true,
    .late_sends = {LATE_FLUSHED, LATE_REFUSED},
    .late_receives = {LATE_FLUSHED, LATE_REFUSED},
    .late_error = EINVAL,
};

const struct profile *profile_find(const char *driver)
{
    static const struct profile *const all[] = {&mlx5,  &irdma, &bnxt_re, &cxgb4, &hfi1,
                                                &erdma, &mana,  &efa,     NULL};
    const struct profile *const *profile = all;
    while (*profile != NULL && strcmp((*profile)->driver, driver) != 0)
        profile++;
    return *profile;
}
