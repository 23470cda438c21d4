/* The kernel hands a mutex with priority inheritance straight to its first waiter, which is still
 * asleep. The thread that unlocked it then has to wait at its next try, and so on: in such a
 * convoy, every turn costs a context switch. So a waiter spins briefly before it queues, and an
 * ordinary thread that finds itself in a convoy stays out of the queue for a while. */
#include "base/mutex.h"

#include <errno.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/util.h"

#define SPINS 64U
/* A thread is in a convoy once it has had to wait this often in a row, each time within the gap
 * after its last wait. */
#define CONVOY_WAITS 4U
#define CONVOY_GAP_NS (50 * RP__NS_PER_US)
/* The back-offs are few, because the thread may hold a lock that a real-time thread waits for. */
#define BACK_OFFS_MAX 4U
#define BACK_OFF_NS (20 * RP__NS_PER_US)

static _Thread_local struct {
    uint64_t last_wait_ended_ns;
    uint32_t waits_in_a_row;
} self;

void rp__mutex_init(pthread_mutex_t *mutex)
{
    pthread_mutexattr_t attr;
    pthread_mutexattr_init(&attr);
    if (pthread_mutexattr_setprotocol(&attr, PTHREAD_PRIO_INHERIT) != 0 ||
        pthread_mutex_init(mutex, &attr) != 0)
        pthread_mutex_init(mutex, NULL);
    pthread_mutexattr_destroy(&attr);
}

/* musl links a held mutex with priority inheritance into a list of its thread's, from which a
 * forked child could not remove it. */
void rp__mutex_init_forkable(pthread_mutex_t *mutex)
{
#ifdef __GLIBC__
    rp__mutex_init(mutex);
#else
    pthread_mutex_init(mutex, NULL);
#endif
}

void rp__mutex_unlock_in_child(pthread_mutex_t *mutex)
{
    if (pthread_mutex_unlock(mutex) != 0)
        rp__mutex_init_forkable(mutex);
}

/* The raw call is needed because musl's sched_getparam() always fails. */
int32_t rp__own_priority(void)
{
    const int saved_errno = errno;
    struct sched_param param = {0};
    syscall(SYS_sched_getparam, 0, &param);
    errno = saved_errno;
    return param.sched_priority;
}

void rp__back_off(uint64_t duration_ns)
{
    const int saved_errno = errno;
    struct timespec left = rp__timespec(duration_ns);
    while (syscall(SYS_nanosleep, &left, &left) != 0 && errno == EINTR)
        continue;
    errno = saved_errno;
}

static bool spin_for(pthread_mutex_t *mutex)
{
    for (uint32_t i = 0; i < SPINS; i++) {
        rp__cpu_relax();
        if (pthread_mutex_trylock(mutex) == 0)
            return true;
    }
    return false;
}

RP__NOINLINE static void wait_for(pthread_mutex_t *mutex)
{
    if (spin_for(mutex))
        return;
    const bool soon_again = rp__now_ns() - self.last_wait_ended_ns < CONVOY_GAP_NS;
    self.waits_in_a_row = soon_again ? RP__MIN(self.waits_in_a_row + 1, CONVOY_WAITS) : 1;
    bool taken = false;
    if (self.waits_in_a_row == CONVOY_WAITS && rp__own_priority() == 0) {
        for (uint32_t i = 0; i < BACK_OFFS_MAX && !taken; i++) {
            rp__back_off(BACK_OFF_NS);
            taken = spin_for(mutex);
        }
    }
    if (!taken)
        pthread_mutex_lock(mutex);
    self.last_wait_ended_ns = rp__now_ns();
}

void rp__mutex_take(pthread_mutex_t *mutex)
{
    if (RP__UNLIKELY(pthread_mutex_trylock(mutex) != 0))
        wait_for(mutex);
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer checks the order of locks only in calls that could block. */
    else if (pthread_mutex_unlock(mutex) == 0)
        pthread_mutex_lock(mutex);
#endif
}
