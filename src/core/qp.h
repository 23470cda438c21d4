/* What the files about QPs share. Unless stated, it needs the device's mutex. */
#ifndef RP_CORE_QP_H
#define RP_CORE_QP_H

#include "core/backend.h"

#define RP__REMOTE_ACCESS \
    ((uint32_t)(RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_ATOMIC))

#define RP__SERVICE_LEVEL_MAX 15
#define RP__FLOW_LABEL_MAX 0xfffff

/* Moves the QP to the error state if the device still can, and leaves the error message alone. */
void rp__qp_fail(rp_qp *qp);
/* For a lost device. */
void rp__qp_refuse_posts(rp_qp *qp);

/* These two need no lock. Overlaying checks the non-zero fields of `change`, then copies them. */
rp_qp_tuning rp__tuning_defaults(const rp_device *device);
rp_status rp__tuning_overlay(const rp_device *device, rp_qp_tuning *tuning,
                             const rp_qp_tuning *change);
/* Needs no lock. */
rp_status rp__endpoint_check(const rp_endpoint *endpoint);
bool rp__mtu_valid(uint32_t mtu);

/* Ends the QP's connection or attempt, if it has one, and reports that; the QP's state is left to
 * the caller. `cause` is why. */
void rp__conn_abandon(rp_qp *qp, const char *cause);
/* RP_ERR_STATE unless it is an RC QP in INIT with no attempt under way. */
rp_status rp__conn_check_idle(const rp_qp *qp);

/* Rejects a request and frees it. */
void rp__request_reject(rp_request *request, struct rp__private_data data);
/* Needs no lock. `step` is "connect", "accept" or "reject". */
rp_status rp__private_data_check(struct rp__private_data data, uint32_t limit, const char *step);
void rp__private_data_store(rp_conn_info *conn, struct rp__private_data data);

#endif
