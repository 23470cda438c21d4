/* One daemon for each socket. The kernel drops the lock with the process, so none goes stale. */
#ifndef RP_PROXY_SERVER_LOCKFILE_H
#define RP_PROXY_SERVER_LOCKFILE_H

#include <rdmaproxy/status.h>

rp_status rp__lock_file_take(const char *path, int *fd);
/* Harmless if `fd` is negative. */
void rp__lock_file_release(const char *path, int fd);

#endif
