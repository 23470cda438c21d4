/* What backends count. A device's totals are its live QPs' plus those of the QPs destroyed. */
#ifndef RP_CORE_COUNTERS_H
#define RP_CORE_COUNTERS_H

#include <stdatomic.h>

#include <rdmaproxy/work.h>

#include "base/util.h"

#define RP__OPCODE_COUNT (RP_OP_BIND + 1)
#define RP__WC_STATUS_COUNT (RP_WC_GENERAL_ERR + 1)

enum rp__stall {
    RP__STALL_QUEUE_FULL, /* a post was refused */
    RP__STALL_NO_RECEIVE, /* a message found no receive buffer */
    RP__STALL_TRANSPORT,  /* a request waited for ring or staging room */
    RP__STALL_COUNT,
};

/* Connection messages, sent or received. */
enum rp__cm_message {
    RP__CM_REQUEST,
    RP__CM_ACCEPT,
    RP__CM_REJECT,
    RP__CM_DISCONNECT,
    RP__CM_MESSAGE_COUNT,
};

struct rp__traffic {
    _Atomic uint64_t requests;
    _Atomic uint64_t bytes;
};

/* What peers do to this side's memory. */
enum rp__served { RP__SERVED_WRITE, RP__SERVED_READ, RP__SERVED_ATOMIC, RP__SERVED_COUNT };

struct rp__qp_counters {
    struct rp__traffic posted[RP__OPCODE_COUNT];
    struct rp__traffic received; /* successful receive completions */
    _Atomic uint64_t receives_posted;
    _Atomic uint64_t stalls[RP__STALL_COUNT];
    _Atomic uint64_t errors[RP__WC_STATUS_COUNT];
    struct rp__traffic served[RP__SERVED_COUNT];
    struct rp__traffic served_directly[RP__SERVED_COUNT]; /* written under the device's mutex */
};

struct rp__device_counters {
    struct rp__qp_counters retired;
    _Atomic uint64_t cm_sent[RP__CM_MESSAGE_COUNT];
    _Atomic uint64_t cm_received[RP__CM_MESSAGE_COUNT];
    _Atomic uint64_t events;
};

/* For a counter with one writer at a time: no locked instruction, yet readable from any thread. */
RP__INLINE void rp__count(_Atomic uint64_t *counter, uint64_t amount)
{
#if defined(__x86_64__)
    /* Compilers spend three instructions on the portable form. */
    __asm__("addq %1, %0" : "+m"(*(uint64_t *)counter) : "er"(amount));
#else
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
#endif
}

/* `sign` is 1 to add, or -1 to subtract. */
static inline void rp__counters_add(struct rp__qp_counters *sum, const struct rp__qp_counters *part,
                                    int sign)
{
    _Atomic uint64_t *to = (_Atomic uint64_t *)sum;
    const _Atomic uint64_t *from = (const _Atomic uint64_t *)part;
    for (size_t i = 0; i < sizeof(*part) / sizeof(*from); i++)
        rp__count(&to[i], (uint64_t)sign * atomic_load_explicit(&from[i], memory_order_relaxed));
}

/* For a write, a read or an atomic. */
RP__INLINE enum rp__served rp__served_as(rp_opcode opcode)
{
    return opcode < RP_OP_READ    ? RP__SERVED_WRITE
           : opcode == RP_OP_READ ? RP__SERVED_READ
                                  : RP__SERVED_ATOMIC;
}

RP__INLINE void rp__count_traffic(struct rp__traffic *traffic, uint64_t bytes)
{
    rp__count(&traffic->requests, 1);
    rp__count(&traffic->bytes, bytes);
}

#endif
