/* A daemon of a case's own, which lends shm1 and which the case may stop or kill. */
#ifndef RP_TESTS_MSG_DAEMON_H
#define RP_TESTS_MSG_DAEMON_H

#include <sys/types.h>

/* Starts it, with these injected faults unless null, and makes it this process's proxy. Skips the
 * case unless the suite runs on shm. */
pid_t daemon_start(const char *faults);
/* Follows the daemon's end. */
void daemon_clean_up(void);

/* For any child. Each returns once it has taken effect. */
void process_stop(pid_t pid);
void process_continue(pid_t pid);
void process_kill(pid_t pid);

#endif
