/* The library's mutexes. They are pthread mutexes with priority inheritance, wherever the kernel
 * has that, and are unlocked, destroyed and given to condition variables as any other. */
#ifndef RP_BASE_MUTEX_H
#define RP_BASE_MUTEX_H

#include <pthread.h>
#include <stdint.h>

void rp__mutex_init(pthread_mutex_t *mutex);
/* For a mutex that a thread may hold while it forks. */
void rp__mutex_init_forkable(pthread_mutex_t *mutex);
/* Unlocks such a mutex in the child, whose thread is no longer the owner. */
void rp__mutex_unlock_in_child(pthread_mutex_t *mutex);

/* As pthread_mutex_lock(), but far faster when ordinary threads keep contending. */
void rp__mutex_take(pthread_mutex_t *mutex);

/* The calling thread's real-time priority, or 0. It is a system call. */
int32_t rp__own_priority(void);
/* A sleep for a thread that waits for a lock. Unlike rp__pause(), it is allowed under other locks.
 * It is no cancellation point, and keeps errno. */
void rp__back_off(uint64_t duration_ns);

#endif
