/* QPs, SRQs and CQs in the checking mode. It holds back send-queue requests, and matches each
 * polled completion with the requests that it finishes. rp__check_lock guards the queues. */
#ifndef RP_SOFT_CHECK_QUEUE_H
#define RP_SOFT_CHECK_QUEUE_H

#include "soft/check/device.h"

/* Before any other call, and again in a forked child. */
void rp__check_queues_reset(void);
/* These two need the device's mutex. Opening sets the operations and sizes of queues in `ops`, and
 * a failure leaves the queues to be closed. */
rp_status rp__check_queues_open(struct check_device *device);
void rp__check_queues_close(struct check_device *device);

/* Starts the held requests of every device, except those that wait for a read. */
void rp__check_start_held(void);
/* Needs no lock. */
bool rp__check_holds_requests(void);
/* A peer's write or atomic has reached the QP. Needs no lock. */
void rp__check_count_answer(rp_qp *qp);
/* Where a QP, an SRQ or a CQ was created. */
struct rp__site *rp__check_queue_site(const struct rp__object *object);

#endif
