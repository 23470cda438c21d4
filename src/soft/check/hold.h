/* Decides when the requests that send queues hold are started: at one of the process's next polls,
 * or by a device's timer. It owns the list of queues that hold any, and each device's timer, under
 * rp__check_lock. */
#ifndef RP_SOFT_CHECK_HOLD_H
#define RP_SOFT_CHECK_HOLD_H

#include "soft/check/send_queue.h"

/* One send queue's share. */
struct check_hold {
    struct check_sq *sq;
    struct check_device *device;
    struct rp__list node; /* linked while the queue holds requests */
    uint64_t random;
    uint32_t polls_left;
    /* A program that does not poll after posting would lose a tick each time. So each tick that it
     * loses lets four times as many of its next posts start at once. */
    uint32_t unheld_posts;
    uint32_t next_unheld_posts;
};

/* Before any other call, and again in a forked child. */
void rp__check_holds_reset(void);
/* These two need the device's mutex. After a failure, the timer must still be closed. */
rp_status rp__check_timer_open(struct check_device *device);
void rp__check_timer_close(struct check_device *device);

void rp__check_hold_init(struct check_hold *hold, struct check_sq *sq, const rp_qp *qp);
/* Ends a post that has added held requests. */
void rp__check_hold_back(struct check_hold *hold);
/* Starts all that can start, past fences too. It also needs the device's mutex. */
void rp__check_hold_start(struct check_hold *hold);
/* The queue's held requests are never to start. */
void rp__check_hold_cancel(struct check_hold *hold);

/* These two take the lock themselves. The second starts the held requests of every device, except
 * those that wait for a read. */
void rp__check_count_poll(void);
void rp__check_start_held(void);
/* Needs no lock. */
bool rp__check_holds_requests(void);

#endif
