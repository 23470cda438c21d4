/* Protection domains, and the regions and address handles in them. */
#ifndef RP_COMPAT_MEMORY_H
#define RP_COMPAT_MEMORY_H

#include "device.h"

struct layer_pd {
    struct layer_object object;
    rp_pd *rp;
    struct ibv_pd verbs;
};

struct layer_ah {
    struct layer_object object;
    rp_ah *rp;
    struct ibv_ah verbs;
};

/* Checks an address of a QP or a handle, and converts it. Returns 0 or an errno value. */
int layer_ah_attr_to(const struct layer_device *device, const struct ibv_ah_attr *from,
                     rp_ah_attr *to);

#endif
