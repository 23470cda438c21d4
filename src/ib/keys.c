#include "ib/keys.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

#define FIRST_CAPACITY 64

static rp_status grow(struct ib_keys *keys)
{
    struct ib_key_table *old = keys->table;
    const uint32_t capacity = old != NULL ? (old->mask + 1) * 2 : FIRST_CAPACITY;
    struct ib_key_table *table = calloc(1, sizeof *table + capacity * sizeof table->keys[0]);
    if (table == NULL)
        return rp__fail_errno(ENOMEM, "cannot make a table of %u regions", capacity);
    table->outgrown = old;
    table->mask = capacity - 1;
    if (old != NULL)
        memcpy(table->keys, old->keys, (old->mask + 1) * sizeof old->keys[0]);
    keys->table = table;
    return RP_OK;
}

rp_status rp__ib_keys_init(struct ib_keys *keys)
{
    return grow(keys);
}

void rp__ib_keys_destroy(struct ib_keys *keys)
{
    for (struct ib_key_table *table = keys->table, *next; table != NULL; table = next) {
        next = table->outgrown;
        free(table);
    }
    rp__handles_destroy(&keys->handles);
}

rp_status rp__ib_keys_add(struct ib_keys *keys, rp_mr *mr, uint32_t verbs_lkey,
                          uint64_t verbs_start)
{
    rp_status status = rp__handles_add(&keys->handles, mr, &mr->lkey);
    while (status == RP_OK && rp__handle_index(mr->lkey) > keys->table->mask)
        status = grow(keys);
    if (status != RP_OK) {
        rp__handles_remove(&keys->handles, mr->lkey);
        return status;
    }
    struct ib_key *key = &keys->table->keys[rp__handle_index(mr->lkey)];
    key->start = mr->addr;
    key->length[false] = mr->length;
    key->length[true] = (mr->access & RP_ACCESS_LOCAL_WRITE) != 0 ? mr->length : 0;
    key->verbs_start = verbs_start;
    key->verbs_lkey = verbs_lkey;
    key->tag = ib_key_tag(mr->pd->object.id, mr->lkey);
    return RP_OK;
}

void rp__ib_keys_remove(struct ib_keys *keys, const rp_mr *mr)
{
    if (rp__handles_find(&keys->handles, mr->lkey) != mr)
        return;
    keys->table->keys[rp__handle_index(mr->lkey)].tag = 0;
    rp__handles_remove(&keys->handles, mr->lkey);
}
