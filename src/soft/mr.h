/* Memory regions and their keys. */
#ifndef RP_SOFT_MR_H
#define RP_SOFT_MR_H

#include "soft/heap.h"

struct soft_mr {
    rp_mr base;
    struct soft_block block; /* with no segment for registered memory */
};

rp_status rp__soft_keys_open(struct soft_device *device);
void rp__soft_keys_close(struct soft_device *device);

rp_status rp__soft_mr_alloc(rp_mr *base);
rp_status rp__soft_mr_register(rp_mr *base);
rp_status rp__soft_mr_import(rp_mr *base, int fd);
rp_status rp__soft_mr_destroy(rp_mr *base);

#endif
