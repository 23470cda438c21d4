/* What faults do to a device. fault.c serialises all of this, and holds no device's mutex. */
#ifndef RP_SOFT_FAULT_TARGET_H
#define RP_SOFT_FAULT_TARGET_H

#include <rdmaproxy/fault.h>

#include "core/backend.h"

#define RP__FAULT_KIND_COUNT (RP_FAULT_FAIL_CREATE + 1)

/* A device by name. It outlives the handles that are open on it, as the hardware would. */
struct rp__fault_target {
    struct rp__list node;
    char name[RP_NAME_MAX];
    struct rp__list handles;
    struct rp__impairment impairment;
    bool removed;
    bool has_setting; /* the faults of the setting were armed here */
    uint64_t
        due_ns[RP__FAULT_KIND_COUNT]; /* when each kind is applied to undo another; 0 for never */
};

/* Picks one object, or all if it is zero. The object may be destroyed at any time, so these fields
 * are only compared. */
struct rp__fault_selector {
    const rp_device *device;
    uint32_t id;
};

static inline bool rp__fault_selects(struct rp__fault_selector selector,
                                     const struct rp__object *object)
{
    return selector.device == NULL ||
           (selector.device == object->device && selector.id == object->id);
}

struct rp__fault_target *rp__fault_target_create(const char *name);
void rp__fault_target_destroy(struct rp__fault_target *target);
/* A new handle shares the present impairments, with no events. */
rp_status rp__fault_target_add(struct rp__fault_target *target, rp_device *device);
void rp__fault_target_forget(struct rp__fault_target *target, const rp_device *device);

void rp__fault_apply(struct rp__fault_target *target, const rp_fault *fault,
                     struct rp__fault_selector selector);
/* Undoes the faults whose time is up, and returns when the next one's is. */
uint64_t rp__fault_target_expire(struct rp__fault_target *target, uint64_t now_ns);
void rp__fault_target_heal(struct rp__fault_target *target);
void rp__fault_target_screen_work(struct rp__fault_target *target, bool screen);
/* Whether it has no handle and nothing to remember. */
bool rp__fault_target_idle(const struct rp__fault_target *target);

#endif
