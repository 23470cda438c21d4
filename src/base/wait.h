/* Waiting until a deadline from rp__deadline(), on conditions and on descriptors. */
#ifndef RP_BASE_WAIT_H
#define RP_BASE_WAIT_H

#include <pthread.h>

#include <rdmaproxy/status.h>

#include "base/util.h"

/* A descriptor that is readable while the flag is raised. Its owner serialises changes. */
struct rp__flag {
    int fd;
    bool raised;
};

/* After a failure, closing is harmless. */
rp_status rp__flag_open(struct rp__flag *flag);
/* Also makes an epoll set (-1 if it could not) that reports the flag with a null pointer. */
rp_status rp__flag_open_in_epoll(struct rp__flag *flag, int *epoll_fd);
void rp__flag_close(struct rp__flag *flag);
/* Enters the kernel only when the value changes. */
void rp__flag_set(struct rp__flag *flag, bool raised);

void rp__cond_init(pthread_cond_t *cond);
/* False once the deadline has passed. */
bool rp__cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns);

/* The timeout for poll(2) or epoll_wait(2), rounded up. */
int rp__timeout_until(uint64_t deadline_ns);

#endif
