/* A descriptor that polls readable and writable as it is told to. An eventfd cannot be neither, so
 * this is one end of a socket pair, into and out of which the library moves filler. */
#ifndef RP_MSG_READINESS_H
#define RP_MSG_READINESS_H

#include <rdmaproxy/status.h>

struct rp__readiness {
    bool open;
    bool readable;
    bool writable;
    int fd;
    int far_fd;
};

rp_status rp__readiness_open(struct rp__readiness *readiness);
void rp__readiness_close(struct rp__readiness *readiness);
/* Enters the kernel only for a change. */
void rp__readiness_set(struct rp__readiness *readiness, bool readable, bool writable);

#endif
