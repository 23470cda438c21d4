/* What the checking mode adds to one software device. docs/checking.md says what the mode does.
 *
 * The mode lies between core and the transport: it replaces the device's table of operations, and
 * the post and poll functions of each queue, and keeps its state behind the transport's in each
 * object. A device that is not checked runs none of this code.
 *
 * One lock for the whole process guards the mode's state, since two devices may share memory. Locks
 * nest as a device's mutex, a CQ's poll lock, rp__check_lock, the transport's locks. */
#ifndef RP_SOFT_CHECK_DEVICE_H
#define RP_SOFT_CHECK_DEVICE_H

#include "base/handles.h"
#include "base/lock.h"
#include "core/backend.h"

#define CHECK_SPARE_STAGINGS 4U

extern struct rp__lock rp__check_lock;

struct check_device {
    struct rp__device_ops ops; /* what core calls */
    const struct rp__device_ops *inner;
    rp_device *device;
    struct rp__list node;                  /* check.c's */
    uint32_t excused_pds;                  /* under the device's mutex */
    struct check_region *_Atomic *regions; /* by key index */
    struct check_qp **qps;                 /* by the index in a QP's number */
    struct rp__handles srq_receives;
    bool safe_access;                            /* the setting */
    rp_mr *spare_stagings[CHECK_SPARE_STAGINGS]; /* these two under the device's mutex */
    uint32_t stagings_removed;

    /* Starts held requests when the program does not poll. */
    struct rp__watch timer;
    bool timer_runs;
    _Atomic bool fence_waits;       /* a request is held until earlier reads have finished */
    _Atomic uint32_t polls_at_tick; /* the count of polls when the timer was last set */
};

static inline struct check_device *check_device_of(const struct rp__object *object)
{
    return RP__CONTAINER(object->device->ops, struct check_device, ops);
}

/* Where the mode's state starts, in an object of this kind. A transport that adds nothing to a
 * region gives no size for it. */
static inline size_t check_state_offset(const struct check_device *device, enum rp__kind kind)
{
    return rp__align_up(RP__MAX(device->inner->object_size[kind], sizeof(rp_mr)), RP__CACHE_LINE);
}

#define CHECK_STATE(type, handle)                                                                  \
    ((type *)(void *)((uint8_t *)(handle) + check_state_offset(check_device_of(&(handle)->object), \
                                                               (handle)->object.kind)))

#endif
