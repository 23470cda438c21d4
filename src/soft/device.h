/* The software device. docs/architecture.md describes how its parts work together.
 * Its fields are guarded by the device's mutex, unless they say otherwise. */
#ifndef RP_SOFT_DEVICE_H
#define RP_SOFT_DEVICE_H

#include "core/backend.h"
#include "link/link.h"
#include "soft/ids.h"
#include "soft/layout.h"

#define SOFT_SIZE_CLASSES 25

struct soft_device;

/* Turns connections to a listening socket into peers. */
struct soft_acceptor {
    struct soft_device *device;
    struct rp__link_socket *socket;
    struct rp__watch watch;
    struct rp__timer rest;
    bool failing;
};

/* A region as its own process sees it. The board's copy is for peers, and is never read back. */
struct soft_key {
    _Atomic uint32_t key;
    uint32_t pd;
    uint32_t access;
    uint32_t segment;
    uint64_t addr;
    uint64_t length;
    uint8_t *data;
};

struct soft_device {
    rp_device base;

    /* Fixed while it is open. */
    const struct rp__link *link;
    struct soft_board *board;
    struct soft_key *keys;
    rp_gid gid;
    uint32_t node;
    bool any_user;
    bool cross_process_copy;
    uint64_t stall_timeout_ns;
    uint64_t probe_word;

    /* Changed with every domain's lock held in turn, so the data path reads its own QP's copy. */
    struct rp__impairment impairment;

    struct soft_acceptor rendezvous;
    struct rp__list peers;
    struct rp__list groups;
    uint32_t next_serial;

    struct soft_segment *board_segment;
    struct soft_segment **segments;
    struct soft_ids segment_ids;
    struct rp__list open_arenas[SOFT_SIZE_CLASSES]; /* those with a free block */
    struct soft_ids key_ids;
    struct soft_ids qp_ids;
    struct soft_ids domain_ids;
    struct soft_domain **domains; /* kept for reuse until the device closes */

    /* The innermost lock. It guards what follows, and each domain's `rung` and `tick_node`. */
    pthread_mutex_t bell_mutex;
    struct soft_qp **qps; /* changed under both mutexes */
    uint32_t bell_groups;
    struct rp__list ticking;
    uint64_t tick_period_ns; /* 0 while the tick is stopped */
    struct rp__watch tick;
    struct rp__timer trim;
};

RP__INLINE struct soft_device *soft_device_of(const struct rp__object *object)
{
    return (struct soft_device *)object->device;
}

/* Orders earlier stores before later loads. A locked instruction is cheaper than mfence, and unlike
 * a bare fence ThreadSanitizer accepts it. */
RP__INLINE void soft_full_fence(void)
{
#if defined(__x86_64__)
    __asm__ volatile("lock orq $0, -8(%%rsp)" ::: "memory", "cc");
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

/* Orders earlier loads before later ones, as x86 does by itself. */
RP__INLINE void soft_load_fence(void)
{
#if defined(__x86_64__)
    atomic_signal_fence(memory_order_acquire);
#else
    atomic_thread_fence(memory_order_acquire);
#endif
}

/* A link that is not coherent pins the whole board, so there it has fewer keys. */
static inline uint32_t soft_key_capacity(const struct rp__link *link)
{
    return link->coherent ? SOFT_MAX_MRS : SOFT_MAX_MRS / 16;
}

static inline size_t soft_board_size(const struct rp__link *link)
{
    return sizeof(struct soft_board) + soft_key_capacity(link) * sizeof(struct soft_key_entry);
}

static inline bool soft_device_offline(const struct soft_device *device)
{
    return device->impairment.port_down || device->impairment.silent;
}

extern const struct rp__device_ops rp__soft_ops;

/* A GID names the link address where its device accepts peers. */
struct rp__link_address rp__soft_gid_address(const struct soft_device *device, const rp_gid *gid);

#endif
