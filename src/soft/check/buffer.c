#include "soft/check/buffer.h"

#include <stdlib.h>
#include <string.h>

#include "soft/check/annotate.h"
#include "soft/check/device.h"

/* Programs post the same buffers again and again. So an entry outlives its last claim, and a table
 * finds it again without a walk through the tree. */
#define IDLE_MAX 8192U
#define RECENT_BITS 13

struct rp__lock rp__check_lock;

static struct rp__range *tree;
static struct check_buffer *recent[1U << RECENT_BITS];
static struct rp__list idle;
static uint32_t idle_count;
static bool annotates;

void rp__buffers_reset(void)
{
    rp__lock_init(&rp__check_lock, false);
    tree = NULL;
    memset(recent, 0, sizeof recent);
    rp__list_init(&idle);
    idle_count = 0;
    annotates = rp__asan_poison != NULL || check_under_valgrind();
}

static struct check_buffer **recent_slot(const struct rp__range *range)
{
    const uint64_t key = range->start + ((range->end - range->start) << 32) + range->access;
    return &recent[key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - RECENT_BITS)];
}

static void discard(struct check_buffer *buffer)
{
    struct check_buffer **slot = recent_slot(&buffer->range);
    if (*slot == buffer)
        *slot = NULL;
    tree = rp__range_remove(tree, &buffer->range);
    free(buffer);
}

static void discard_idle(struct rp__list *node)
{
    rp__list_remove(node);
    idle_count--;
    discard(RP__CONTAINER(node, struct check_buffer, idle_node));
}

void rp__buffers_trim(void)
{
    RP__LIST_EACH (node, &idle)
        discard_idle(node);
}

static void set_forbidden(struct check_buffer *buffer, bool forbidden)
{
    if (!annotates || buffer->forbidden == forbidden)
        return;
    buffer->forbidden = forbidden;
    (forbidden ? check_forbid : check_permit)((const void *)buffer->range.start,
                                              buffer->range.end - buffer->range.start);
}

void rp__buffer_set_forbidden(const struct check_claim *claim, bool forbidden)
{
    if (check_claim_is_exclusive(claim))
        set_forbidden(claim->buffer, forbidden);
}

struct search {
    const struct check_claim *claim;
    check_conflict *conflict;
    struct rp__list stale; /* idle entries that it overlaps, which cannot go during the walk */
};

static void contend(const struct check_claim *claim, struct check_buffer *other,
                    check_conflict *conflict)
{
    claim->buffer->contended = other->contended = true;
    set_forbidden(other, false);
    if (other->range.access != 0)
        conflict(claim, RP__CONTAINER(other->claims.prev, struct check_claim, node));
}

static void meet(struct rp__range *range, void *argument)
{
    struct search *search = argument;
    struct check_buffer *other = RP__CONTAINER(range, struct check_buffer, range);
    if (other == search->claim->buffer)
        return;
    if (rp__list_linked(&other->idle_node)) {
        rp__list_remove(&other->idle_node);
        rp__list_append(&search->stale, &other->idle_node);
        return;
    }
    search->claim->buffer->overlapped = other->overlapped = true;
    contend(search->claim, other, search->conflict);
}

static void find_overlaps(const struct check_claim *claim, check_conflict *conflict)
{
    const struct rp__range *range = &claim->buffer->range;
    struct search search = {.claim = claim, .conflict = conflict};
    rp__list_init(&search.stale);
    rp__range_each_overlapping(tree, range->start, range->end, range->access == 0, meet, &search);
    RP__LIST_EACH (node, &search.stale)
        discard_idle(node);
}

static struct check_buffer *find(const struct rp__range *wanted)
{
    struct check_buffer **slot = recent_slot(wanted);
    if (*slot != NULL && (*slot)->range.start == wanted->start &&
        (*slot)->range.end == wanted->end && (*slot)->range.access == wanted->access)
        return *slot;
    struct rp__range *range = rp__range_find_equal(tree, wanted);
    return range != NULL ? *slot = RP__CONTAINER(range, struct check_buffer, range) : NULL;
}

static struct check_buffer *add(const struct rp__range *range)
{
    struct check_buffer *buffer = malloc(sizeof *buffer);
    if (buffer == NULL)
        return NULL;
    *buffer = (struct check_buffer){.range = *range};
    rp__list_init(&buffer->claims);
    tree = rp__range_insert(tree, &buffer->range);
    return *recent_slot(range) = buffer;
}

void rp__buffer_claim(struct check_claim *claim, const uint8_t *data, uint32_t length,
                      bool is_target, check_conflict *conflict)
{
    const struct rp__range range = {.start = (uintptr_t)data,
                                    .end = (uintptr_t)data + length,
                                    .access = is_target ? RP_ACCESS_LOCAL_WRITE : 0};
    struct check_buffer *known = find(&range);
    struct check_buffer *buffer = claim->buffer = known != NULL ? known : add(&range);
    if (buffer == NULL)
        return;
    if (rp__list_linked(&buffer->idle_node)) {
        rp__list_remove(&buffer->idle_node);
        idle_count--;
    } else if (is_target && known != NULL) {
        contend(claim, buffer, conflict);
    }
    if (known == NULL || buffer->overlapped)
        find_overlaps(claim, conflict);
    rp__list_append(&buffer->claims, &claim->node);
}

void rp__buffer_release(struct check_claim *claim)
{
    struct check_buffer *buffer = claim->buffer;
    if (buffer == NULL)
        return;
    rp__list_remove(&claim->node);
    claim->buffer = NULL;
    if (!rp__list_empty(&buffer->claims))
        return;
    set_forbidden(buffer, false);
    if (buffer->overlapped) {
        discard(buffer);
        return;
    }
    buffer->contended = false;
    rp__list_append(&idle, &buffer->idle_node);
    if (++idle_count > IDLE_MAX)
        discard_idle(idle.next);
}
