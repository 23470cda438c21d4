/* Memory windows. A window's key is never among the regions' keys, so a request that names one
 * always reaches the responder, which translates it here. The device's `window_mutex` guards every
 * window, and is taken after a group's lock. */
#ifndef RP_SOFT_WINDOW_H
#define RP_SOFT_WINDOW_H

#include "soft/qp.h"

struct soft_mw {
    rp_mw base;
    uint32_t handle; /* in the device's `keys` */
    uint32_t key;    /* of the latest bind carried out */
    uint32_t qp_num; /* of the QP that carried it out */
    uint32_t lkey;   /* of the region; 0 while the window is unbound */
    uint32_t access;
    uint64_t addr;
    uint64_t length;
};

/* Device operations. */
rp_status rp__soft_mw_create(rp_mw *base);
rp_status rp__soft_mw_destroy(rp_mw *base);
void rp__soft_windows_close(struct soft_device *device);

/* A bind in the form that waits in a send queue. It names the window and the region by their keys,
 * so either may be destroyed meanwhile. */
rp_send_wr rp__soft_bind_request(const rp_bind_wr *wr, uint32_t key);

/* These need the QP's group's lock. */

/* Carries out RP_OP_BIND or RP_OP_INVALIDATE. False if it is not allowed. */
bool rp__soft_window_execute(const struct soft_qp *qp, const rp_send_wr *wr);
/* If the key of `range` is a window's that grants the QP's peer `right` there, replaces it with the
 * region's. */
bool rp__soft_window_translate(const struct soft_qp *qp, rp_sge *range, uint32_t right);
/* Why rp__soft_window_execute() has refused the request. */
struct rp__cause rp__soft_window_explain_request(const struct soft_qp *qp,
                                                 const rp_send_wr *wr) RP__COLD;
/* Why neither a window nor a region grants the QP's peer `right` to the range. */
struct rp__cause rp__soft_window_explain_access(const struct soft_qp *qp, rp_sge range,
                                                uint32_t right) RP__COLD;
/* Whether the QP's peer may invalidate the key. */
bool rp__soft_window_is_revocable(const struct soft_qp *qp, uint32_t key);

#endif
