/* A client's control connection to the daemon. One thread at a time uses it, except to send on its
 * wire. */
#ifndef RP_PROXY_PROTOCOL_CONTROL_H
#define RP_PROXY_PROTOCOL_CONTROL_H

#include "link/wire.h"
#include "proxy/protocol/protocol.h"

struct rp__queued_notice {
    struct rp__list node;
    struct rp__proxy_notice notice;
};

struct rp__control {
    struct rp__link_socket *socket;
    uint64_t timeout_ns;
    struct rp__list notices;         /* received, and not yet acted on */
    bool woken;                      /* likewise */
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
/* Sends `fd` along unless it is -1, and waits for the reply. If that has a descriptor, the caller
 * takes it from the wire. Gives RP_ERR_DEVICE_LOST once the connection has ended. */
rp_status rp__control_call(struct rp__control *control, const struct rp__proxy_call *call, int fd,
                           struct rp__proxy_reply *reply);
/* Takes in what has arrived, without waiting. */
void rp__control_receive(struct rp__control *control);
/* Ends the connection with `status` and this thread's error message, unless it has ended already.
 */
void rp__control_end(struct rp__control *control, rp_status status);
/* For a caller that has no device to lose: why the daemon could not be used, as it said. */
rp_status rp__control_explain(const struct rp__control *control, rp_status status);

#endif
