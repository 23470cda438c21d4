/* Notices when registered memory is unmapped, even if other memory then takes its address.
 *
 * The kernel reports that through a userfaultfd, and holds up munmap(2) until a thread of this
 * module has read the event. No page is ever protected, so no fault goes there. The module owns its
 * ranges under a mutex whose holders free no memory, since free() may wait for that thread. */
#ifndef RP_SOFT_CHECK_WATCH_H
#define RP_SOFT_CHECK_WATCH_H

#include <stdatomic.h>

#include "base/range_tree.h"
#include "base/util.h"

/* Zero it before use. */
struct rp__page_watch {
    struct rp__range pages;
    bool active;
    /* The span of all that has been unmapped; `lost_end` is 0 if nothing has. */
    _Atomic uintptr_t lost_start;
    _Atomic uintptr_t lost_end;
};

/* Counts a user. The last to close stops the thread. */
void rp__page_watches_open(void);
void rp__page_watches_close(void);
/* Starts no further watch in this process. Moving pages stops every thread and then unmaps them,
 * which would wait for ever if they were watched. */
void rp__page_watches_suspend(void);

/* Leaves `active` false if the kernel refuses, as it does for a mapped file or under seccomp. */
void rp__page_watch_start(struct rp__page_watch *watch, const uint8_t *data, size_t length);
void rp__page_watch_stop(struct rp__page_watch *watch);
/* Whether part of the range was unmapped by a call that has returned. Any lock may be held. */
bool rp__page_watch_lost(const struct rp__page_watch *watch, const uint8_t *data, size_t length);

#endif
