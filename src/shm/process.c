/* Copies to and from a peer's process, with process_vm_writev and process_vm_readv.
 *
 * Those name their target by pid, which outlives exec and is reused after exit. So each process
 * keeps a guard page at a random address, and every copy first touches the peer's. One call works
 * on one address space and stops at the first fault, so it cannot reach any other program.
 *
 * This file owns the guard page, which is published by compare-and-swap and never unmapped. */
#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include "base/error.h"
#include "base/random.h"
#include "base/thread.h"
#include "shm/shm.h"

struct guard {
    uint64_t address; /* its own */
    uint64_t scratch; /* what peers touch */
};

typedef ssize_t process_copy(pid_t, const struct iovec *, unsigned long, const struct iovec *,
                             unsigned long, unsigned long);

static _Atomic(struct guard *) own_guard;

static void forget_guard(void)
{
    own_guard = NULL;
}

static uint64_t token(void)
{
    static struct rp__fork_hook hook = {.in_child = forget_guard};
    rp__on_fork(&hook);
    struct guard *known = own_guard;
    if (known != NULL)
        return known->address;
    /* Just above half way to the stack, the kernel places nothing of its own accord. */
    const uintptr_t top = (uintptr_t)__builtin_frame_address(0);
    struct guard *guard = mmap((void *)(top / 2 + rp__random() % (top / 8)), sizeof *guard,
                               PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (guard == MAP_FAILED)
        return 0;
    madvise(guard, sizeof *guard, MADV_DONTFORK);
    guard->address = (uintptr_t)guard;
    if (atomic_compare_exchange_strong(&own_guard, &known, guard))
        return guard->address;
    munmap(guard, sizeof *guard);
    return known->address;
}

static rp_status copy(process_copy *call, const struct rp__link_socket *socket, uintptr_t local,
                      uint64_t remote, size_t length)
{
    const uint64_t guard = ((const struct shm_socket *)socket)->guard;
    uint8_t touch = 0;
    /* One call moves a little under 2 GiB at most. */
    for (size_t done = 0; done < length;) {
        /* The kernel takes the remote pieces in order, so a write's last word gets its own. */
        const size_t left = length - done;
        const size_t last =
            call == process_vm_writev && left > sizeof(uint64_t) ? sizeof(uint64_t) : 0;
        const struct iovec here[] = {{&touch, 1}, {(void *)(local + done), left}};
        const struct iovec there[] = {
            {(void *)(uintptr_t)(guard + offsetof(struct guard, scratch)), 1},
            {(void *)(uintptr_t)(remote + done), left - last},
            {(void *)(uintptr_t)(remote + length - last), last}};
        const ssize_t moved = call(socket->pid, here, RP__COUNT(here), there, RP__COUNT(there), 0);
        if (moved < 0 && (errno == EFAULT || errno == ESRCH))
            return rp__fail_static(RP_ERR_DISCONNECTED, "the peer's process died or called exec");
        if (moved <= 1)
            return rp__fail_errno(moved < 0 ? errno : EFAULT, "cannot copy with process %d",
                                  socket->pid);
        done += (size_t)moved - 1;
    }
    return RP_OK;
}

static rp_status write_process(struct rp__link_socket *socket, uint64_t address,
                               const uint8_t *source, size_t length)
{
    return copy(process_vm_writev, socket, (uintptr_t)source, address, length);
}

static rp_status read_process(struct rp__link_socket *socket, uint64_t address,
                              uint8_t *destination, size_t length)
{
    return copy(process_vm_readv, socket, (uintptr_t)destination, address, length);
}

static bool probe(struct rp__link_socket *socket, uint64_t guard)
{
    uint64_t word = 0;
    ((struct shm_socket *)socket)->guard = guard;
    return socket->pid != 0 && guard != 0 &&
           read_process(socket, guard, (uint8_t *)&word, sizeof word) == RP_OK && word == guard &&
           write_process(socket, guard + offsetof(struct guard, scratch), (uint8_t *)&word,
                         sizeof word) == RP_OK;
}

const struct rp__link_process rp__shm_process = {
    .token = token, .probe = probe, .write = write_process, .read = read_process};
