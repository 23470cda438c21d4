/* The software device: its identity, its tables of numbered objects, and its faults.
 * docs/architecture.md describes how the parts of src/soft work together.
 *
 * Locks nest as the device's mutex, a progress group's lock, `wake_mutex`. The device's mutex
 * guards the fields here unless they say otherwise. */
#ifndef RP_SOFT_DEVICE_H
#define RP_SOFT_DEVICE_H

#include <endian.h>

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
    uint16_t lid;
    uint32_t node;
    uint64_t port_base; /* what the private ports of its link have above the GID's 16 bits */
    bool any_user;
    uint64_t stall_timeout_ns;

    /* The data path reads each QP's copy of this instead. */
    struct rp__impairment impairment;

    struct rp__handles keys;
    uint64_t *random_keys; /* replaces `keys` if it is set: a bit for each index in use */
    uint32_t random_key_count;
    struct rp__handles qps;
    uint32_t next_serial;

    /* peer.c */
    struct soft_acceptor acceptor; /* at the address that the GID names */
    struct rp__list peers;
    struct rp__list peers_by_gid[SOFT_PEER_BUCKETS];
    struct rp__list routes[SOFT_PEER_BUCKETS];
    uint32_t warnings; /* about dropped peers */
    uint64_t warnings_since_ns;

    /* window.c */
    pthread_mutex_t window_mutex;
    struct soft_mw **windows; /* by key index; null until the first is made */

    /* datagram.c */
    struct rp__list multicast_groups;
    struct rp__list ahs_to_redial;
    struct rp__timer redial_timer;

    /* group.c */
    struct rp__list spare_groups;
    struct rp__list groups_to_trim;
    struct soft_group *sole_group; /* if a transport sets it, every new queue joins it */
    uint32_t group_count;          /* spare ones included */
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

/* A device's GID on `shm` and `scif`, in network byte order. It names the link address where the
 * device accepts peers. */
struct soft_gid_fields {
    uint8_t prefix[8];
    /* Tells apart devices that had the same port at different times. A GID that was made from a LID
     * has 0, which matches any. */
    uint32_t nonce;
    uint16_t node;
    uint16_t port; /* on `shm`, also the LID */
};

static inline struct soft_gid_fields soft_gid_fields(const rp_gid *gid)
{
    struct soft_gid_fields fields;
    memcpy(&fields, gid, sizeof fields);
    return fields;
}

static inline rp_gid soft_make_gid(uint32_t node, uint64_t port, uint32_t nonce)
{
    const struct soft_gid_fields fields = {
        {0xfe, 0x80}, nonce, htobe16((uint16_t)node), htobe16((uint16_t)port)};
    rp_gid gid;
    memcpy(&gid, &fields, sizeof gid);
    return gid;
}

static inline struct rp__link_address soft_gid_address(const struct soft_device *device,
                                                       const rp_gid *gid)
{
    const struct soft_gid_fields fields = soft_gid_fields(gid);
    return (struct rp__link_address){.fabric = device->base.info.name,
                                     .node = be16toh(fields.node),
                                     .port = device->port_base | be16toh(fields.port)};
}

/* Whether the two name the same device or multicast group. */
static inline bool soft_gid_equal(const rp_gid *a, const rp_gid *b)
{
    struct soft_gid_fields one = soft_gid_fields(a);
    struct soft_gid_fields other = soft_gid_fields(b);
    if (one.prefix[0] == 0xfe && (one.nonce == 0 || other.nonce == 0))
        one.nonce = other.nonce;
    return memcmp(&one, &other, sizeof one) == 0;
}

/* The LID of the device that has this GID; 0 on a link without LIDs. */
static inline uint16_t soft_gid_lid(const struct soft_device *device, const rp_gid *gid)
{
    return device->link->layer == RP_LINK_SHM ? be16toh(soft_gid_fields(gid).port) : 0;
}

#endif
