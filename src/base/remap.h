/* Replaces pages of this process in place, while none of its threads can run.
 *
 * A short-lived helper process shares the address space, stops the threads with ptrace(2) and does
 * the work. Unlike userfaultfd's write protection, that also holds up system calls, and works on
 * stacks and static data. The caller runs one job at a time. */
#ifndef RP_BASE_REMAP_H
#define RP_BASE_REMAP_H

#include <sys/types.h>

#include <rdmaproxy/status.h>

#include "base/util.h"

/* Whole pages. Each lies in the job's file at the offset that equals its address. */
struct rp__remap_range {
    uintptr_t start;
    uintptr_t end;
    int protection;
};

struct rp__remap_job {
    int fd;
    struct rp__remap_range *ranges;
    size_t count;
};

/* These copy the ranges to the file and map that, or the reverse, which also frees the file's
 * pages. After a failure every page still has its contents, but only some may have moved. */
rp_status rp__remap_to_file(const struct rp__remap_job *job);
rp_status rp__remap_to_private(const struct rp__remap_job *job);

/* Makes the ranges private for just the calling thread's next fork system call, so that the child
 * has a copy from its first instruction. Others who map the file are not disturbed. The job must
 * last until rp__remap_after_fork(), which both processes call. If the helper fails, the child
 * still shares the ranges. */
void rp__remap_before_fork(const struct rp__remap_job *job);
void rp__remap_after_fork(bool is_parent);
/* For such a child: as rp__remap_to_private(), but leaves the file alone. */
rp_status rp__remap_to_copy(const struct rp__remap_job *job);

#endif
