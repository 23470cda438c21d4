/* The software device: its identity, its tables of numbered objects, and its faults.
 * docs/software-device.md describes how the parts of src/soft work together.
 *
 * Locks nest as the device's mutex, a progress group's lock, `wake_mutex`. The device's mutex
 * guards the fields here unless they say otherwise. */
#ifndef RP_SOFT_DEVICE_H
#define RP_SOFT_DEVICE_H

#include "base/handles.h"
#include "core/backend.h"
#include "link/listener.h"
#include "queue/sge.h"
#include "soft/transport.h"

#define SOFT_MAX_QPS (1U << 16)
#define SOFT_MAX_GROUPS (1U << 14)
#define SOFT_MAX_INLINE 256U
#define SOFT_PEER_BUCKETS 256U

/* A QP's number is its index above a generation, in 24 bits. */
#define SOFT_QP_GENERATION_BITS 8
#define SOFT_QP_INDEX(number) (((number) >> SOFT_QP_GENERATION_BITS) % SOFT_MAX_QPS)

/* Turns the connections to one listening socket into peers. */
struct soft_acceptor {
    struct rp__link_listener listener;
    struct soft_device *device;
};

struct soft_device {
    rp_device base;

    /* Fixed while it is open. */
    const struct soft_transport *transport;
    const struct rp__link *link;
    struct rp__regions regions;
    struct soft_group_signal *signals; /* by group index; the transport provides the memory */
    rp_gid gid;
    uint32_t node;
    bool any_user;
    uint64_t stall_timeout_ns;

    /* The data path reads each QP's copy of this instead. */
    struct rp__impairment impairment;

    struct rp__handles keys;
    struct rp__handles qps;
    uint32_t next_serial;

    /* peer.c */
    struct soft_acceptor acceptor; /* at the address that the GID names */
    struct rp__list peers;
    struct rp__list peers_by_gid[SOFT_PEER_BUCKETS];
    struct rp__list routes[SOFT_PEER_BUCKETS];

    /* datagram.c */
    struct rp__list multicast_groups;
    struct rp__list ahs_to_redial;
    struct rp__timer redial_timer;

    /* group.c */
    struct rp__list spare_groups;
    struct rp__list groups_to_trim;
    uint32_t group_count; /* spare ones included */
    struct rp__timer trim_timer;
    struct rp__watch progress_timer;
    pthread_mutex_t wake_mutex;
    struct rp__list used_groups; /* these three under `wake_mutex`; see rp__soft_quiesce() */
    struct rp__list timed_groups;
    uint64_t timer_period_ns; /* 0 while the progress timer is stopped */
};

RP__INLINE struct soft_device *soft_device_of(const struct rp__object *object)
{
    return (struct soft_device *)object->device;
}

static inline bool soft_device_offline(const struct soft_device *device)
{
    return device->impairment.port_down || device->impairment.silent;
}

static inline bool soft_gid_equal(const rp_gid *a, const rp_gid *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

#endif
