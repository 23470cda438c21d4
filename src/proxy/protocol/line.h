/* A client's connection to the daemon. One thread at a time uses it, except to send on its wire. */
#ifndef RP_PROXY_PROTOCOL_LINE_H
#define RP_PROXY_PROTOCOL_LINE_H

#include "link/wire.h"
#include "proxy/protocol/protocol.h"

struct rp__queued_notice {
    struct rp__list node;
    struct rp__proxy_notice notice;
};

struct rp__line {
    struct rp__link_socket *socket;
    uint64_t patience_ns;
    struct rp__list notices;         /* received, and not yet acted on */
    bool nudged;                     /* likewise */
    struct rp__proxy_failure ending; /* why the line is dead; status 0 while it lives */
    char address[RP_SETTING_VALUE_MAX];
    struct rp__wire wire;
};

/* From now on this process opens no line. */
void rp__line_forbid(void);
/* Connects to the daemon that the `proxy` setting names, and greets it. */
rp_status rp__line_open(struct rp__line *line);
void rp__line_close(struct rp__line *line);

/* Zeroed to the last byte, since all of it is sent. */
struct rp__proxy_call *rp__proxy_prepare(struct rp__proxy_call *call, enum rp__proxy_op op,
                                         uint32_t handle);
/* Sends `fd` along unless it is -1, and waits for the reply. If that has a descriptor, the caller
 * takes it from the wire. Gives RP_ERR_DEVICE_LOST once the line is dead. */
rp_status rp__line_call(struct rp__line *line, const struct rp__proxy_call *call, int fd,
                        struct rp__proxy_reply *reply);
/* Takes in what has arrived, without waiting. */
void rp__line_receive(struct rp__line *line);
/* Kills the line with `status` and this thread's sentence, unless it is dead already. */
void rp__line_end(struct rp__line *line, rp_status status);
/* For a caller that has no device to lose: why the daemon could not be used, as it said. */
rp_status rp__line_explain(const struct rp__line *line, rp_status status);

#endif
