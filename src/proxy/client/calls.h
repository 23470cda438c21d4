/* Calls to the daemon on behalf of an open device.
 *
 * A call is sent at once, and the device's thread takes its answer, in order with the daemon's
 * notices. A caller that waits releases the device's mutex meanwhile, so a stopped daemon holds up
 * only the threads that need its answer. Everything here needs that mutex, and not the device's
 * lock, unless it says otherwise. */
#ifndef RP_PROXY_CLIENT_CALLS_H
#define RP_PROXY_CLIENT_CALLS_H

#include "proxy/client/device.h"

/* Acts on an answer, and must not wait. After a failure, which may be the loss of the daemon, the
 * error message is set and `reply` is zeroed. A caller that waits gets the status returned. */
typedef rp_status answer_handler(void *subject, rp_status status,
                                 const struct rp__proxy_reply *reply);

/* A call whose answer is wanted. To lose interest, remove `node` from its list. */
struct pending_call {
    struct rp__list node;
    uint64_t number;
    answer_handler *handler;
    void *subject;
};

/* These never wait. */

/* Sends a call, and `handler` will get its answer. `pending` forgets any earlier call. It is null
 * if the answer does not matter. */
rp_status rp__proxy_send(struct proxy_device *device, const struct rp__proxy_call *call,
                         struct pending_call *pending, answer_handler *handler, void *subject);
/* Later calls find the object gone. */
void rp__proxy_destroy(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle);
/* Maps the memory whose ticket is in a reply. Only the reply's handler can. */
rp_status rp__proxy_map(struct proxy_device *device, const struct rp__proxy_reply *reply,
                        size_t size, struct rp__link_mapping *mapping);
/* Makes the daemon's handle find `item`; if it cannot, it destroys the daemon's object. */
rp_status rp__proxy_mirror(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle,
                           void *item);

/* These wait, and give the daemon up if it answers nothing for `stall_timeout`. */

/* `reply` may be null. */
rp_status rp__proxy_call(struct proxy_device *device, const struct rp__proxy_call *call,
                         struct rp__proxy_reply *reply);
/* For an answer that must take effect before the messages that follow it. `fd` may be -1. */
rp_status rp__proxy_call_with(struct proxy_device *device, const struct rp__proxy_call *call,
                              int fd, answer_handler *handler, void *subject);
/* Waits until every call sent so far has been answered, or the device is lost. */
void rp__proxy_await(struct proxy_device *device);

/* The same for a caller with a timeout, which never gives the daemon up. It waits a little past the
 * deadline for a daemon that has answered lately, so that a timeout of 0 can succeed. */
void rp__proxy_await_until(struct proxy_device *device, uint64_t deadline_ns);

/* For the device's thread. */
void rp__proxy_on_answer(struct proxy_device *device, const struct rp__wire_message *message);
void rp__proxy_fail_calls(struct proxy_device *device);

/* These two need no lock, and are no cancellation points. */
void rp__proxy_wake_service(struct proxy_device *device);
void rp__proxy_send_doorbell(struct proxy_device *device);

#endif
