/* PDs and regions. A region is either shared with the daemon or staged through bounce buffers.
 * The device's mutex guards them, and the data path looks them up under its lock. */
#ifndef RP_PROXY_CLIENT_MEMORY_H
#define RP_PROXY_CLIENT_MEMORY_H

#include "proxy/client/bounce.h"

struct proxy_mr {
    rp_mr base;
    struct proxy_memory *memory; /* null if the region is staged */
    uint64_t offset;
    /* The daemon's region. A staged one may have a key of its own to its PD's receive pool. */
    uint32_t handle;
    uint32_t real_lkey;
    /* Whether a bounce buffer has stood in for it as a target, and the daemon's handle of the CQ
     * for that work, or 0 if there is no single one. Guarded by the device's lock. */
    bool was_staged_target;
    uint32_t target_cq;
};

rp_status rp__proxy_pd_create(rp_pd *base);
void rp__proxy_pd_destroy(rp_pd *base);
rp_status rp__proxy_mr_alloc(rp_mr *base);
rp_status rp__proxy_mr_register(rp_mr *base);
rp_status rp__proxy_mr_import(rp_mr *base, int fd);
rp_status rp__proxy_mr_destroy(rp_mr *base);

/* Records that completions on a CQ will copy to these SGEs' regions. Needs the device's lock. */
RP__INLINE void note_staged_targets(const struct proxy_device *device, const rp_sge *sges,
                                    uint32_t count, uint32_t cq)
{
    for (uint32_t i = 0; i < count; i++) {
        struct proxy_mr *mr = rp__handles_find(&device->mrs, sges[i].lkey);
        if (mr != NULL) {
            mr->target_cq = !mr->was_staged_target || mr->target_cq == cq ? cq : 0;
            mr->was_staged_target = true;
        }
    }
}

/* An SGE that no region covers, so that the device fails the request in its own way and turn. Some
 * devices tell a bad range from a bad key, so it has the key of `chunk` unless that is null. */
RP__INLINE rp_sge invalid_sge(const struct chunk *chunk, uint32_t length)
{
    return (rp_sge){.length = length, .lkey = chunk != NULL ? chunk->lkey : 0};
}

/* Puts the daemon's keys in place of the caller's, and leaves out empty SGEs. Returns how many are
 * left, or -1 if the buffer must be staged. The daemon checks the ranges. */
RP__INLINE int translate_sges(const struct proxy_device *device, uint32_t pd, const rp_sge *sges,
                              uint32_t count, rp_sge *translated)
{
    int kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        const struct rp__region *region = rp__region_find(&device->regions, pd, sges[i].lkey, 0);
        if (RP__UNLIKELY(sges[i].length == 0))
            continue;
        if (RP__UNLIKELY(region == NULL))
            translated[kept++] = invalid_sge(NULL, sges[i].length);
        else if (RP__LIKELY(region->shared_as != 0))
            translated[kept++] = (rp_sge){sges[i].addr, sges[i].length, region->shared_as};
        else
            return -1;
    }
    return kept;
}

#endif
