/* A device's local keys. Callers get keys of our own, and every SGE is checked against its region
 * and translated to the provider's key and an address of this process. Some providers copy to an
 * SGE's address with the CPU, and others ignore a region's iova, so neither can be left to them.
 *
 * The device's mutex guards changes. Posting reads the table without a lock. */
#ifndef RP_IB_KEYS_H
#define RP_IB_KEYS_H

#include "base/handles.h"
#include "core/object.h"
#include "ib/loader.h"

/* `tag` is cleared before the other fields change, and set after them. A reader that finds its tag
 * there both before and after has therefore read a whole record. */
struct ib_key {
    _Atomic uint64_t tag;         /* from ib_key_tag(); never 0 while in use, as no PD's id is */
    _Atomic uint64_t start;       /* as callers address it */
    _Atomic uint64_t length[2];   /* for reading, and for writing, which is 0 without the right */
    _Atomic uint64_t verbs_start; /* as the provider addresses it */
    _Atomic uint32_t verbs_lkey;
    uint32_t padding[5]; /* to a power of two, which makes indexing a shift */
};

struct ib_key_table {
    struct ib_key_table
        *outgrown; /* kept until the device closes, since a post may be reading it */
    uint32_t mask;
    struct ib_key keys[];
};

struct ib_keys {
    struct ib_key_table *_Atomic table;
    struct rp__handles handles;
};

rp_status rp__ib_keys_init(struct ib_keys *keys);
void rp__ib_keys_destroy(struct ib_keys *keys);
/* Sets the region's `lkey`. */
rp_status rp__ib_keys_add(struct ib_keys *keys, rp_mr *mr, uint32_t verbs_lkey,
                          uint64_t verbs_start);
/* Harmless for a region that has been removed already. */
void rp__ib_keys_remove(struct ib_keys *keys, const rp_mr *mr);

#define IB_ACQUIRE(field) atomic_load_explicit(&(field), memory_order_acquire)

RP__INLINE uint64_t ib_key_tag(uint32_t pd_id, uint32_t lkey)
{
    return (uint64_t)pd_id << 32 | lkey;
}

/* False unless the SGE lies within a region of the PD, which allows local writes if `writes`.
 * `pd_tag` is the tag of the PD with key 0. */
RP__INLINE bool ib_translate_sge(const struct ib_keys *keys, uint64_t pd_tag, bool writes,
                                 rp_sge sge, struct ibv_sge *out)
{
    const struct ib_key_table *table = IB_ACQUIRE(keys->table);
    const struct ib_key *key = &table->keys[rp__handle_index(sge.lkey) & table->mask];
    const uint64_t tag = pd_tag | sge.lkey;
    if (RP__UNLIKELY(IB_ACQUIRE(key->tag) != tag))
        return false;
    out->length = sge.length;
    out->lkey = IB_ACQUIRE(key->verbs_lkey);
    const uint64_t offset = sge.addr - IB_ACQUIRE(key->start);
    out->addr = IB_ACQUIRE(key->verbs_start) + offset;
    uint64_t end = 0;
    if (RP__UNLIKELY(__builtin_add_overflow(offset, sge.length, &end) ||
                     end > IB_ACQUIRE(key->length[writes])))
        return false;
    return IB_ACQUIRE(key->tag) == tag;
}

#endif
