/* Each fact names its source: "rc:" is rdma-core's providers/ (release 56, or 65 for mana's data
 * path), and "k:" is Linux 6.12's drivers/infiniband/. */
#include "ib/providers.h"

#include <string.h>

#include <rdmaproxy/device.h>

#define LOSES_LATE_WORK (IB_LOSES_LATE_SENDS | IB_LOSES_LATE_RECEIVES)

enum { MLX5, MANA };

static const struct ib_provider providers[] = {
    /* It shares its vendor with mlx4, which has no quirk.
     * Scatter to CQE: rc:mlx5/qp.c copy_to_scat(). QPs are made without it where libmlx5 allows.
     * UC, which no device attribute reports: rc:mlx5/qp.c _mlx5_post_send(). */
    [MLX5] = {"mlx5", .quirks = IB_COPIES_IN_POLL, .adds = RP_CAP_UC},

    /* Refuses posts unless in RTS, and never looks at IBV_SEND_INLINE: rc:mana/wr.c.
     * RC and raw QPs only: rc:mana/qp.c. No solicited arming: rc:mana/cq.c.
     * No query: rc:mana/mana.c. A QP's rights never reach the firmware: k:hw/mana/qp.c.
     * Linux 6.12 reports neither a vendor nor a message size: k:hw/mana/main.c. */
    [MANA] = {"mana", 0x1414, LOSES_LATE_WORK | IB_IGNORES_INLINE | IB_NO_QP_QUERY,
              .lacks = RP_CAP_UD | RP_CAP_MULTICAST | RP_CAP_ARM_SOLICITED | RP_CAP_DENY_ACCESS,
              .max_message_size = 16U << 20},

    /* Sends: rc:rxe/rxe.c post_send_db(). The rest was seen on Linux 6.1. */
    {"rxe", 0xffffff,
     .quirks = IB_FLUSHES_ON_MODIFY | IB_NO_LAST_WQE_EVENT | IB_RETRIES_FOREVER | IB_REMOVAL_WAITS |
               IB_SENDS_BY_SYSCALL,
     .adds = RP_CAP_UC},

    /* Flushes only on entering the error state, and raises no LAST_WQE_REACHED: k:sw/siw/siw_qp.c.
     * Refuses a receive with no SGE, and sends by a system call: rc:siw/siw.c.
     * Connecting and rejections: k:sw/siw/siw_cm.c siw_connect(), siw_proc_mpareply().
     * Ignores the iova: k:sw/siw/siw_verbs.c siw_reg_user_mr().
     * A read's target needs only local write: k:sw/siw/siw_qp_rx.c siw_proc_rresp().
     * Completes a send or a write once TCP has it: k:sw/siw/siw_qp_tx.c siw_qp_sq_process().
     * Sends unsignaled pages in place: siw_qp_prepare_tx() there.
     * Fenced reads, and no receive counts as solicited: k:sw/siw/siw_qp.c
     * siw_activate_tx_from_sq(), siw_rqe_complete(). */
    /* Sends without MSG_NOSIGNAL: k:sw/siw/siw_qp_tx.c siw_tx_ctrl(), siw_tx_hdt(). */
    {"siw", 0x626d74,
     LOSES_LATE_WORK | IB_NO_LAST_WQE_EVENT | IB_NEEDS_AN_SGE | IB_REMOVAL_WAITS |
         IB_CONNECT_BLOCKS | IB_REJECTS_WITH_RESET | IB_SENDS_BY_SYSCALL | IB_OVERTAKES_READS |
         IB_NO_FENCED_READS | IB_RAISES_SIGPIPE | IB_LENDS_UNSIGNALED_PAGES,
     .lacks = RP_CAP_IOVA | RP_CAP_ARM_SOLICITED, .adds = RP_CAP_READ_TO_LOCAL},

    /* Flushes a late post only once libibverbs knows of the failure: rc:irdma/uverbs.c.
     * Remote rights are only ever added, and RESET acts as ERROR: k:hw/irdma/verbs.c. */
    {"irdma", 0x8086, LOSES_LATE_WORK, .lacks = RP_CAP_DENY_ACCESS | RP_CAP_QP_RESET},

    /* No LAST_WQE_REACHED after an error with a reason: k:hw/bnxt_re/main.c.
     * Forces remote rights on: k:hw/bnxt_re/ib_verbs.c bnxt_re_modify_qp().
     * A resize that the kernel refuses frees the CQ's memory twice, so it cannot even be probed:
     * rc:bnxt_re/verbs.c bnxt_re_resize_cq(). */
    {"bnxt_re", 0x14e4, IB_NO_LAST_WQE_EVENT, .lacks = RP_CAP_DENY_ACCESS | RP_CAP_CQ_RESIZE},

    /* Refuses posts in the error state: rc:cxgb4/qp.c.
     * Raises LAST_WQE_REACHED only for the kernel's own QPs: k:hw/cxgb4/qp.c flush_qp(). */
    {"cxgb4", 0x1425, .quirks = LOSES_LATE_WORK | IB_NO_LAST_WQE_EVENT},

    /* A send is a system call. A receive is only written to a shared ring, which is flushed once:
     * rc:hfi1verbs/verbs.c, k:sw/rdmavt/qp.c rvt_error_qp(). Bad SGEs: rvt_post_one_wr() there. */
    {"hfi1", 0x1175,
     .quirks = IB_LOSES_LATE_RECEIVES | IB_SENDS_BY_SYSCALL | IB_CHECKS_SENDS_AT_POST},

    /* Refuses posts in the error state, and a read takes the first SGE unseen:
     * rc:erdma/erdma_verbs.c. Rejections: k:hw/erdma/erdma_cm.c. */
    {"erdma", 0x1ded, .quirks = LOSES_LATE_WORK | IB_NEEDS_AN_SGE | IB_REJECTS_WITH_RESET},

    /* Refuses posts in the error state, most send flags, and solicited arming: rc:efa/verbs.c. */
    {"efa", 0x1d0f, LOSES_LATE_WORK | IB_SIGNALED_ONLY, .lacks = RP_CAP_ARM_SOLICITED},

    /* Inline receives: rc:hns/hns_roce_u_hw_v2.c handle_recv_inl_data(). */
    {"hns", 0x19e5, .quirks = IB_COPIES_IN_POLL},
};

const struct ib_provider *rp__ib_provider(struct ibv_device *device,
                                          const struct ibv_device_attr *attr,
                                          const struct ibv_port_attr *port)
{
    static const struct ib_provider other = {.name = "unknown"};
    const char *name = rp__rdma.ibv_get_device_name(device);
    if (rp__ib_mlx5_create_qp(device) != NULL || strncmp(name, "mlx5", strlen("mlx5")) == 0)
        return &providers[MLX5];
    if (attr->vendor_id == 0)
        return port->max_msg_sz == 0 ? &providers[MANA] : &other;
    for (size_t i = 0; i < sizeof providers / sizeof providers[0]; i++)
        if (providers[i].vendor_id == attr->vendor_id)
            return &providers[i];
    return &other;
}
