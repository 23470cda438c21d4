/* Choosing the keys of regions and windows. Where peers are trusted, keys count up through each
 * index's generations. On a network they are random in all 32 bits. This module owns the device's
 * `keys` and `random_keys`, under its mutex. */
#ifndef RP_SOFT_KEYS_H
#define RP_SOFT_KEYS_H

#include "soft/device.h"

/* Random keys are found by trial, so at most half of the indices may be in use. */
#define SOFT_MAX_RANDOM_KEYS (RP__REGIONS_MAX / 2)

/* Closing is needed after a failed opening too. */
rp_status rp__soft_keys_open(struct soft_device *device, uint32_t limit);
void rp__soft_keys_close(struct soft_device *device);

/* Gives a key whose index is free. Fails with RP_ERR_LIMIT or RP_ERR_NO_MEMORY. */
rp_status rp__soft_key_take(struct soft_device *device, struct rp__object *owner, uint32_t *key);
/* A bind may choose any tag, so a window uses up every generation of its index that differs only in
 * the tag. Otherwise a stale key of a window could be a region's, or the reverse. */
void rp__soft_key_skip_tags(struct soft_device *device, struct rp__object *owner, uint32_t *key);
/* Lets a revoked key's index be used again. */
void rp__soft_key_free(struct soft_device *device, uint32_t key);

#endif
