#include "soft/keys.h"

#include <errno.h>
#include <stdlib.h>

#include "base/api.h"
#include "base/random.h"

#define BITS_PER_WORD 64U
#define GENERATION_MASK ((1U << RP__KEY_GENERATION_BITS) - 1)

rp_status rp__soft_keys_open(struct soft_device *device, uint32_t limit)
{
    rp__handles_init(&device->keys, limit, RP__KEY_GENERATION_BITS);
    if (device->link->network == NULL)
        return RP_OK;
    device->random_keys = calloc(RP__REGIONS_MAX / BITS_PER_WORD, sizeof *device->random_keys);
    return device->random_keys != NULL ? RP_OK
                                       : rp__fail_errno(ENOMEM, "cannot allocate a table of keys");
}

void rp__soft_keys_close(struct soft_device *device)
{
    rp__handles_destroy(&device->keys);
    free(device->random_keys);
}

static uint64_t *word_of(const struct soft_device *device, uint32_t key)
{
    return &device->random_keys[rp__key_index(key) / BITS_PER_WORD];
}

static uint64_t bit_of(uint32_t key)
{
    return UINT64_C(1) << rp__key_index(key) % BITS_PER_WORD;
}

/* As with counted keys, a key that is off by one never reaches into another index. */
static bool is_usable(const struct soft_device *device, uint32_t key)
{
    const uint32_t generation = key & GENERATION_MASK;
    return generation != 0 && generation != GENERATION_MASK &&
           (*word_of(device, key) & bit_of(key)) == 0;
}

rp_status rp__soft_key_take(struct soft_device *device, struct rp__object *owner, uint32_t *key)
{
    if (device->random_keys == NULL)
        return rp__handles_add(&device->keys, owner, key);
    if (device->random_key_count == device->keys.limit)
        return rp__fail_static(RP_ERR_LIMIT, "every key is in use");
    do
        RP__TRY(rp__random_secret(key, sizeof *key));
    while (!is_usable(device, *key));
    *word_of(device, *key) |= bit_of(*key);
    device->random_key_count++;
    return RP_OK;
}

void rp__soft_key_skip_tags(struct soft_device *device, struct rp__object *owner, uint32_t *key)
{
    const uint32_t first = *key;
    while (device->random_keys == NULL && ((*key ^ first) & ~RP_MW_KEY_TAG) == 0) {
        rp__handles_remove(&device->keys, *key);
        rp__handles_add(&device->keys, owner, key); /* it takes the index just freed */
    }
}

void rp__soft_key_free(struct soft_device *device, uint32_t key)
{
    if (device->random_keys == NULL) {
        rp__handles_remove(&device->keys, key);
        return;
    }
    *word_of(device, key) &= ~bit_of(key);
    device->random_key_count--;
}
