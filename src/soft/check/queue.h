/* QPs and CQs in the checking mode. It passes posts to a QP's queues, and each polled completion to
 * the queue that it is from. It owns each device's table of QPs, under rp__check_lock. */
#ifndef RP_SOFT_CHECK_QUEUE_H
#define RP_SOFT_CHECK_QUEUE_H

#include "soft/check/device.h"

/* These two need the device's mutex. Opening sets the operations and sizes of queues in `ops`, and
 * a failure leaves the queues to be closed. */
rp_status rp__check_queues_open(struct check_device *device);
void rp__check_queues_close(struct check_device *device);

/* A peer's write or atomic has reached the QP. Needs no lock. */
void rp__check_count_answer(rp_qp *qp);
/* Where a QP, an SRQ or a CQ was created. */
struct rp__site *rp__check_queue_site(const struct rp__object *object);

#endif
