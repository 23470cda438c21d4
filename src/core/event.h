/* The one event dispatcher. Its mutex is the innermost lock, and no callback runs under it. */
#ifndef RP_CORE_EVENT_H
#define RP_CORE_EVENT_H

#include "core/object.h"

/* What to deliver. The dispatcher adds the class, the handles and the context. */
struct rp__event_note {
    rp_event_type type;
    rp_status status;
    uint32_t code;
    uint32_t port;
    const char *text;
};

/* Queue an event for an object's or a device's queue, and for the device's watchers. */
void rp__events_post_object(struct rp__object *object, const struct rp__event_note *note);
void rp__events_post_device(rp_device *device, const struct rp__event_note *note);

/* Counts an object or a device as naming the queue. */
void rp__events_bind(rp_event_queue *queue);
/* Undoes that, and drops the source's undelivered events from every queue. */
void rp__events_unbind(rp_event_queue *queue, struct rp__event_source *source);
/* RP_ERR_BUSY if something else names the queue that the device is about to take with it. */
rp_status rp__events_check_sole_user(const rp_device *device);
/* Ends every watch on the device. */
void rp__events_drop_watchers(rp_device *device);

/* Stops delivering the source's events, and waits until no other thread's callback has it. Call it
 * without the device's mutex. False, with nothing changed, if such a callback does not return. */
bool rp__events_hold(struct rp__event_source *source);
/* Whether another thread's callback has the source now. A callback has the device of its object
 * too, and holding a device does not stop its objects' events. */
bool rp__events_in_callback(const struct rp__event_source *source);
void rp__events_resume(struct rp__event_source *source);
rp_status rp__fail_callback_stuck(const char *name);

/* Refuses a queue that came through fork(). Null is fine. */
rp_status rp__events_check_queue(const rp_event_queue *queue);
/* Before the first queue is made, and again in a forked child. */
void rp__events_reset(void);

#endif
