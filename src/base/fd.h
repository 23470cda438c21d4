/* The rules for the library's descriptors: each is closed on exec, and none is 0, 1 or 2, where a
 * program that has closed its standard streams would still print. */
#ifndef RP_BASE_FD_H
#define RP_BASE_FD_H

#include <sys/types.h>

#include "base/list.h"

/* Wraps the call that makes a descriptor, which must ask for close-on-exec itself:
 * `rp__fd_adopt(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0))`. Returns the descriptor, moved
 * above 2 if necessary, or -1 with errno set and nothing left open. */
int rp__fd_adopt(int fd);
/* These return -1 with errno set on failure. */
int rp__fd_dup(int fd);
int rp__pidfd_open(pid_t pid);
/* Closes `*fd` unless it is negative, and sets it to -1. It keeps errno, and is no cancellation
 * point. */
void rp__fd_close(int *fd);

/* Marks a descriptor that a forked child must lose, such as a listener, whose port the child would
 * otherwise hold. In the child it is closed and `*fd` becomes -1. */
struct rp__parent_only {
    struct rp__list node;
    int *fd;
};
void rp__parent_only_add(struct rp__parent_only *mark, int *fd);
/* Call it before closing the descriptor. Harmless on a zeroed mark. */
void rp__parent_only_remove(struct rp__parent_only *mark);

#endif
