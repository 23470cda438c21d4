/* Regions in the checking mode. rp__check_lock guards the table of them and their `spans`; the
 * other fields are fixed or atomic.
 *
 * Each region has a staging area: a hidden region of twice its length. Arriving data lands in the
 * first half, and reaches the program's buffer when its completion is polled. Data to be sent from
 * the program's own memory is copied to the second half. So the transport never follows an SGE into
 * memory that the program can unmap. */
#ifndef RP_SOFT_CHECK_REGION_H
#define RP_SOFT_CHECK_REGION_H

#include "soft/check/buffer.h"
#include "soft/check/device.h"
#include "soft/check/guard.h"
#include "soft/check/watch.h"

#define CHECK_STRIPES 64U

struct check_region {
    struct rp__site *site;
    const rp_mr *mr;
    uint32_t access; /* as granted; the transport may be shown less */
    bool foreign;    /* the memory is the program's, which can unmap it */
    rp_mr *staging;
    struct rp__list spans;
    struct rp__page_watch watch;
    struct rp__guarded guarded;
    _Atomic bool was_target; /* so the sanitizers may have been told to forbid part of it */
    /* Counts of the writes that peers were seen to make, to equal parts of the region. */
    uint32_t stripe_shift;
    _Atomic bool peer_wrote;
    _Atomic uint32_t peer_writes[CHECK_STRIPES];
};

/* The memory behind one SGE of a posted request. */
struct check_span {
    struct check_claim claim;
    struct rp__list node;        /* in the region's `spans` */
    struct check_region *region; /* null if there is nothing to check, or no longer */
    struct check_request *request;
    uint8_t *data;
    uint32_t length;
    uint32_t peer_writes;
    uint64_t digest;
    bool saved; /* the staging area was given its contents before they were poisoned */
    bool deregistered;
    bool gone; /* its memory could not be touched, so the request must fail */
};

/* Device operations. The last needs the caller to have started all held requests. */
rp_status rp__check_mr_alloc(rp_mr *mr);
rp_status rp__check_mr_register(rp_mr *mr);
rp_status rp__check_mr_import(rp_mr *mr, int fd);
rp_status rp__check_mr_destroy(rp_mr *mr);
/* Frees the spare staging areas. */
void rp__check_regions_close(struct check_device *device);

/* The region that has this key, or null. */
struct check_region *rp__check_region(const struct check_device *device, uint32_t key);
/* Whether the range is known to have been unmapped, even if other memory is there now. */
bool rp__check_is_lost(const struct check_region *region, const uint8_t *data, uint32_t length);
/* Asks the kernel, if the memory is the program's. For these two, any lock may be held. */
bool rp__check_is_writable(const struct check_region *region, const uint8_t *data, uint32_t length);
/* These two need no lock. The count changes when a peer writes in or near the range. */
void rp__check_count_peer_write(struct check_region *region, const uint8_t *data, uint32_t length);
uint32_t rp__check_peer_writes(const struct check_region *region, const uint8_t *data,
                               uint32_t length);

static inline uint8_t *check_staged(const struct check_span *span, bool is_target)
{
    const rp_mr *mr = span->region->mr;
    return span->region->staging->data + (is_target ? 0 : mr->length) + (span->data - mr->data);
}

/* Stops checking the span. */
static inline void check_span_release(struct check_span *span)
{
    rp__buffer_release(&span->claim);
    rp__list_remove(&span->node);
    span->region = NULL;
}

#endif
