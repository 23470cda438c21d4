/* A forked child that kept a listening socket would hold its port after the parent had gone, and
 * queue connections that nobody answers. So children close them. */
#include <pthread.h>
#include <unistd.h>

#include "base/util.h"
#include "shm/shm.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list listeners = {&listeners, &listeners};

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

static void close_in_child(void)
{
    RP__LIST_EACH (node, &listeners) {
        struct shm_socket *socket = RP__CONTAINER(node, struct shm_socket, listener_node);
        close(socket->base.fd);
        socket->base.fd = -1;
        socket->owns_file = false;
        rp__list_remove(node);
    }
    unlock();
}

static void watch_forks(void)
{
    pthread_atfork(lock, unlock, close_in_child);
}

void rp__shm_withhold_from_heirs(struct shm_socket *listener)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock();
    rp__list_append(&listeners, &listener->listener_node);
    unlock();
}

void rp__shm_forget_heirs(struct shm_socket *socket)
{
    lock();
    rp__list_remove(&socket->listener_node);
    unlock();
}
