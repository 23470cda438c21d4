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
/* What rp__device_lose() does to each QP. */
void rp__qp_device_lost(rp_qp *qp);

/* Waits until no other control call has the QP, and takes it. The backend may release the device's
 * mutex in an operation, so that mutex alone does not keep two calls on one QP apart. */
void rp__qp_claim(rp_qp *qp);
void rp__qp_unclaim(rp_qp *qp);
/* rp__device_enter() or rp__device_enter_any(), and then the claim. These two take the mutex. */
rp_status rp__qp_enter(rp_qp *qp);
rp_status rp__qp_enter_any(rp_qp *qp);
/* Releases the QP and the mutex, and passes the result through. */
int rp__qp_leave(rp_qp *qp, int result);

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
void rp__conn_device_lost(rp_qp *qp);
/* RP_ERR_STATE unless it is an RC or UC QP in INIT with no attempt under way. */
rp_status rp__conn_check_idle(const rp_qp *qp);

/* Rejects a request and frees it. */
void rp__request_reject(rp_request *request, struct rp__private_data data);
/* Needs no lock. `step` is "connect", "accept" or "reject". */
rp_status rp__private_data_check(struct rp__private_data data, uint32_t limit, const char *step);
void rp__private_data_store(rp_conn_info *conn, struct rp__private_data data);

#endif
