/* Protection domains, and the regions, windows and address handles in them. */
#ifndef RP_COMPAT_MEMORY_H
#define RP_COMPAT_MEMORY_H

#include "device.h"

#define LAYER_REMOTE_RIGHTS \
    (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)

struct layer_pd {
    struct layer_object object;
    rp_pd *rp;
    struct ibv_pd verbs;
};

struct layer_mr {
    struct layer_object object;
    rp_mr *rp;
    unsigned access;
    struct ibv_mr verbs;
};

struct layer_mw {
    struct layer_object object;
    rp_mw *rp;
    struct ibv_mw verbs;
};

struct layer_ah {
    struct layer_object object;
    rp_ah *rp;
    struct ibv_ah verbs;
};

/* Operations of a context. */
struct ibv_mw *layer_alloc_mw(struct ibv_pd *handle, enum ibv_mw_type type);
int layer_dealloc_mw(struct ibv_mw *handle);

/* Checks an address of a QP or a handle, and converts it. Returns 0 or an errno value. */
int layer_ah_attr_to(const struct layer_device *device, const struct ibv_ah_attr *from,
                     rp_ah_attr *to);

#endif
