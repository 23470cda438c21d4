/* A client's control connection to the daemon. One thread at a time uses it, except to send on its
 * wire. */
#ifndef RP_PROXY_PROTOCOL_CONTROL_H
#define RP_PROXY_PROTOCOL_CONTROL_H

#include "link/wire.h"
#include "proxy/protocol/protocol.h"

struct rp__control {
    struct rp__link_socket *socket;
    uint64_t timeout_ns;             /* the `stall_timeout` setting */
    struct rp__proxy_failure ending; /* why the connection ended; status 0 while it lives */
    char address[RP_SETTING_VALUE_MAX];
    struct rp__wire wire;
};

/* From now on this process connects to no daemon. */
void rp__control_forbid(void);
/* Connects to the daemon that the `proxy` setting names, and greets it. */
rp_status rp__control_open(struct rp__control *control);
void rp__control_close(struct rp__control *control);

/* Zeroed to the last byte, since all of it is sent. */
struct rp__proxy_call *rp__proxy_prepare(struct rp__proxy_call *call, enum rp__proxy_op op,
                                         uint32_t handle);
/* Sends a call, with `fd` unless that is -1. RP_ERR_AGAIN means that it waits in the wire's queue.
 * Gives RP_ERR_DEVICE_LOST once the connection has ended. */
rp_status rp__control_send(struct rp__control *control, const struct rp__proxy_call *call, int fd);
/* Takes the next message, if one has arrived and the connection goes on. */
bool rp__control_receive(struct rp__control *control, struct rp__wire_message *message);
/* Decodes the answer to a call, and ends the connection if the message is anything else. If the
 * reply has a descriptor, the caller takes it from the wire. */
rp_status rp__control_decode(struct rp__control *control, const struct rp__wire_message *message,
                             struct rp__proxy_reply *reply);
/* Sends a call and waits for its answer, skipping notices. It is for use before a device is open.
 */
rp_status rp__control_call(struct rp__control *control, const struct rp__proxy_call *call, int fd,
                           struct rp__proxy_reply *reply);

/* Each of these three ends the connection, unless it has ended already. The first records `status`
 * and this thread's error message as the reason. */
void rp__control_end(struct rp__control *control, rp_status status);
void rp__control_time_out(struct rp__control *control, uint64_t waited_ns);
void rp__control_reject(struct rp__control *control, const struct rp__wire_message *message);

/* Fails with RP_ERR_DEVICE_LOST and the reason why the connection ended. */
rp_status rp__control_fail_lost(const struct rp__control *control);
/* For a caller that has no device to lose: why the daemon could not be used, as it said. */
rp_status rp__control_explain(const struct rp__control *control, rp_status status);

#endif
