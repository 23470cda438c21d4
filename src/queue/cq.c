#include "queue/cq.h"

#include "base/sparse.h"
#include "core/backend.h"

/* The CQEs that a resize copies with the locks held, and the time that it then leaves to others. */
#define RESIZE_STEP 4096U
#define RESIZE_PAUSE_NS (20 * RP__NS_PER_US)
/* A purge sweeps a CQ this short at once, and a longer one when the sweep would cost this many CQEs
 * for each purge since the last. */
#define SWEEP_SHORT 32U
#define SWEEP_PER_PURGE 8U
#define PURGES_SPAN_MAX (1U << 30)
#define NO_QP UINT64_MAX

static uint32_t mask_for(uint32_t depth)
{
    return (uint32_t)rp__next_power_of_two(depth) - 1;
}

static size_t table_size(uint32_t mask)
{
    return ((size_t)mask + 1) * sizeof(union rp__cqe);
}

static void set_flags(struct rp__swcq *cq, uint32_t flags)
{
    const uint32_t old_flags = cq->flags;
    cq->flags = flags;
    if (flags != old_flags && cq->changed != NULL)
        cq->changed(cq, old_flags);
}

rp_status rp__swcq_init(struct rp__swcq *cq, rp__swcq_changed *changed)
{
    cq->head = cq->visible = cq->tail = RP__FIRST_POSITION;
    cq->changed = changed;
    cq->ready.fd = -1;
    cq->depth = cq->base.depth;
    cq->mask = mask_for(cq->depth);
    cq->entries = rp__sparse_alloc(table_size(cq->mask));
    return cq->entries != NULL ? RP_OK : RP_ERR_NO_MEMORY;
}

void rp__swcq_destroy(struct rp__swcq *cq)
{
    rp__flag_close(&cq->ready);
    rp__purges_destroy(&cq->purges);
    rp__sparse_free(cq->entries, table_size(cq->mask));
}

int rp__swcq_open_fd(rp_cq *base)
{
    struct rp__swcq *cq = (struct rp__swcq *)base;
    const rp_status status = rp__flag_open(&cq->ready);
    return status == RP_OK ? cq->ready.fd : status;
}

bool rp__swcq_is_purged(const struct rp__swcq *cq, uint32_t position)
{
    return rp__purges_cover(&cq->purges, cq->entries[position & cq->mask].wc.qp_num, position);
}

/* Removes the purged completions, and all those of one more QP. */
static void sweep(struct rp__swcq *cq, uint64_t qp_num)
{
    const uint32_t visible = cq->visible - cq->head;
    uint32_t kept = cq->head;
    for (uint32_t at = cq->head; at != cq->tail; at++) {
        if (cq->entries[at & cq->mask].wc.qp_num != qp_num && !rp__swcq_is_purged(cq, at))
            cq->entries[kept++ & cq->mask] = cq->entries[at & cq->mask];
        else if (at - cq->head < visible)
            cq->visible--;
    }
    cq->renumberings += kept != cq->tail;
    cq->tail = kept;
    rp__purges_clear(&cq->purges);
}

static void skip_purged(struct rp__swcq *cq)
{
    while (cq->head != cq->visible && rp__swcq_is_purged(cq, cq->head))
        cq->head++;
    if ((int32_t)(cq->head - cq->purges.latest_tail) >= 0)
        rp__purges_clear(&cq->purges);
}

void rp__swcq_purge(struct rp__swcq *cq, uint32_t qp_num)
{
    struct rp__purges *purges = &cq->purges;
    /* A delayed completion that had been purged would still signal when it fell due. */
    const bool sweeps = cq->tail - cq->head <= SWEEP_SHORT + SWEEP_PER_PURGE * purges->count ||
                        cq->visible != cq->tail ||
                        (purges->count != 0 && cq->tail - purges->first_tail > PURGES_SPAN_MAX);
    if (sweeps || !rp__purges_add(purges, qp_num, cq->tail))
        sweep(cq, qp_num);
    else
        skip_purged(cq);
}

uint32_t rp__swcq_take_among_purged(struct rp__swcq *cq, rp_wc *wcs, uint32_t max)
{
    uint32_t count = 0;
    for (; count < max && cq->head != cq->visible; skip_purged(cq))
        rp__cqe_deliver(&cq->entries[cq->head++ & cq->mask], &wcs[count++]);
    return count;
}

/* A resize under way. */
struct resize {
    union rp__cqe *entries; /* the new table; the old one once they have been swapped */
    uint32_t mask;
    uint32_t depth;
    uint32_t copied;       /* the position up to which the new table is filled */
    uint32_t left;         /* how many CQEs the last step left uncopied */
    uint32_t renumberings; /* the CQ's, at the last step */
};

/* RP_ERR_AGAIN until the new table is in use. CQEs that were pushed since the last step do not
 * count against this one, so a busy CQ cannot put the end off. */
static rp_status resize_step(struct rp__swcq *cq, struct resize *resize)
{
    if (cq->tail - cq->head > resize->depth && cq->purges.count != 0)
        sweep(cq, NO_QP);
    const uint32_t count = cq->tail - cq->head;
    if ((cq->flags & RP__SWCQ_BROKEN) != 0)
        return rp_fail(RP_ERR_OVERRUN, "cannot resize CQ %u: it has overflowed",
                       cq->base.object.id);
    if (count > resize->depth)
        return rp_fail(RP_ERR_BUSY,
                       "cannot resize CQ %u to %u entries: it holds %u; poll them first",
                       cq->base.object.id, resize->depth, count);
    if (resize->left == UINT32_MAX || resize->renumberings != cq->renumberings ||
        resize->copied - cq->head > count)
        resize->copied = cq->head;
    resize->renumberings = cq->renumberings;
    resize->left = RP__MIN(resize->left, cq->tail - resize->copied);
    resize->left -= RP__MIN(resize->left, RESIZE_STEP);
    for (; cq->tail - resize->copied != resize->left; resize->copied++)
        resize->entries[resize->copied & resize->mask] = cq->entries[resize->copied & cq->mask];
    if (resize->left != 0)
        return RP_ERR_AGAIN;
    const struct resize old = {.entries = cq->entries, .mask = cq->mask};
    cq->entries = resize->entries;
    cq->mask = resize->mask;
    cq->depth = resize->depth;
    cq->base.depth = resize->depth;
    *resize = old;
    return RP_OK;
}

rp_status rp__swcq_resize(struct rp__swcq *cq, uint32_t depth, rp__swcq_lock_of *lock_of)
{
    rp_device *device = cq->base.object.device;
    struct resize resize = {.mask = mask_for(depth), .depth = depth, .left = UINT32_MAX};
    resize.entries = rp__sparse_alloc(table_size(resize.mask));
    if (resize.entries == NULL)
        return RP_ERR_NO_MEMORY;
    rp_status status;
    do {
        struct rp__lock *lock = lock_of(cq);
        rp__lock_visit(lock);
        status = resize_step(cq, &resize);
        rp__unlock(lock, NULL);
        rp__device_unlock(device);
        if (status == RP_ERR_AGAIN)
            rp__pause(RESIZE_PAUSE_NS);
        else
            rp__sparse_free(resize.entries, table_size(resize.mask));
        rp__device_relock(device);
    } while (status == RP_ERR_AGAIN);
    return status;
}

void rp__swcq_break(struct rp__swcq *cq)
{
    cq->depth = 0;
    cq->head = cq->visible = cq->tail;
    rp__purges_clear(&cq->purges);
    set_flags(cq, cq->flags | RP__SWCQ_BROKEN);
    rp__swcq_signal(cq, true);
}

void rp__swcq_push_to_full(struct rp__swcq *cq, const union rp__cqe *cqe, bool solicited)
{
    if (rp__swcq_is_broken(cq))
        return;
    if (cq->purges.count != 0)
        sweep(cq, NO_QP);
    if (cq->tail - cq->head < cq->depth) {
        cq->entries[cq->tail & cq->mask] = *cqe;
        rp__swcq_commit_flagged(cq, solicited);
        return;
    }
    rp__swcq_break(cq);
    rp__raise_object_event(&cq->base.object, RP_EVENT_CQ_ERR);
}

rp_status rp__swcq_refuse_poll(const struct rp__swcq *cq)
{
    return rp_fail(RP_ERR_OVERRUN,
                   "cannot poll CQ %u: it overflowed its %u entries; create it with room for every "
                   "request that its QPs can have outstanding",
                   cq->base.object.id, cq->base.depth);
}

void rp__swcq_arm(struct rp__swcq *cq, rp_arm arm)
{
    rp__flag_set(&cq->ready, false);
    set_flags(cq, cq->flags | (arm == RP_ARM_ANY ? RP__SWCQ_ARMED_ANY : RP__SWCQ_ARMED_SOLICITED));
}

void rp__swcq_signal(struct rp__swcq *cq, bool solicited)
{
    const uint32_t flags = cq->flags;
    const bool fires = (flags & (solicited ? RP__SWCQ_ARMED : RP__SWCQ_ARMED_ANY)) != 0;
    set_flags(cq, flags & ~(uint32_t)(RP__SWCQ_SLEEPER | (fires ? RP__SWCQ_ARMED : 0)));
    if (fires)
        rp__flag_set(&cq->ready, true);
    if ((flags & RP__SWCQ_SLEEPER) != 0) {
        atomic_fetch_add(cq->futex, 1);
        rp__futex_wake(cq->futex);
    }
}

bool rp__swcq_begin_sleep(struct rp__swcq *cq, _Atomic uint32_t *futex)
{
    if (rp__swcq_has_completions(cq) || rp__swcq_is_broken(cq) || cq->base.object.device->lost)
        return false;
    cq->futex = futex;
    set_flags(cq, cq->flags | RP__SWCQ_SLEEPER);
    return true;
}

void rp__swcq_end_sleep(struct rp__swcq *cq)
{
    set_flags(cq, cq->flags & ~(uint32_t)RP__SWCQ_SLEEPER);
}

static uint32_t now_us(void)
{
    return (uint32_t)(rp__now_ns() / RP__NS_PER_US);
}

void rp__swcq_commit_flagged(struct rp__swcq *cq, bool solicited)
{
    if ((cq->flags & RP__SWCQ_DELAYING) == 0) {
        cq->visible = ++cq->tail;
        rp__swcq_signal(cq, solicited);
        return;
    }
    cq->entries[cq->tail++ & cq->mask].private_part.due_us =
        ((now_us() + cq->delay_us + 2) & ~1U) | solicited;
    cq->changed(cq, cq->flags);
}

bool rp__swcq_release_delayed(struct rp__swcq *cq)
{
    while (cq->visible != cq->tail) {
        const uint32_t due_us = cq->entries[cq->visible & cq->mask].private_part.due_us;
        if ((cq->flags & RP__SWCQ_DELAYING) != 0 && (int32_t)(now_us() - due_us) < 0)
            return true;
        cq->visible++;
        rp__swcq_signal(cq, (due_us & 1) != 0);
    }
    return false;
}

void rp__swcq_set_delay(struct rp__swcq *cq, uint64_t delay_ns)
{
    cq->delay_us = (uint32_t)RP__MIN(delay_ns / RP__NS_PER_US, INT32_MAX / 2);
    cq->flags =
        (cq->flags & ~(uint32_t)RP__SWCQ_DELAYING) | (delay_ns != 0 ? RP__SWCQ_DELAYING : 0);
    rp__swcq_release_delayed(cq);
}
