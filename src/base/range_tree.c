#include "base/range_tree.h"

#include <rdmaproxy/memory.h>

#include "base/util.h"

enum { LEFT, RIGHT };

static int32_t height(const struct rp__range *range)
{
    return range != NULL ? range->height : 0;
}

static uintptr_t max_end(const struct rp__range *range, bool writable)
{
    return range != NULL ? range->max_end[writable] : 0;
}

static uintptr_t own_end(const struct rp__range *range, bool writable)
{
    return !writable || (range->access & RP_ACCESS_LOCAL_WRITE) != 0 ? range->end : 0;
}

static int compare(const struct rp__range *a, const struct rp__range *b)
{
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    if (a->end != b->end)
        return a->end < b->end ? -1 : 1;
    return (int)a->access - (int)b->access;
}

static void refresh(struct rp__range *range)
{
    range->height = 1 + RP__MAX(height(range->child[LEFT]), height(range->child[RIGHT]));
    for (int writable = 0; writable < 2; writable++) {
        const uintptr_t below =
            RP__MAX(max_end(range->child[LEFT], writable), max_end(range->child[RIGHT], writable));
        range->max_end[writable] = RP__MAX(below, own_end(range, writable));
    }
}

/* Lifts the child on `side` above `root`. */
static struct rp__range *rotate(struct rp__range *root, int side)
{
    struct rp__range *lifted = root->child[side];
    root->child[side] = lifted->child[!side];
    lifted->child[!side] = root;
    refresh(root);
    refresh(lifted);
    return lifted;
}

static struct rp__range *balance(struct rp__range *root)
{
    for (int side = LEFT; side <= RIGHT; side++) {
        struct rp__range *tall = root->child[side];
        if (tall == NULL || tall->height <= height(root->child[!side]) + 1)
            continue;
        if (tall->child[!side] != NULL && tall->child[!side]->height > height(tall->child[side]))
            root->child[side] = rotate(tall, !side);
        return rotate(root, side);
    }
    refresh(root);
    return root;
}

struct rp__range *rp__range_insert(struct rp__range *root, struct rp__range *range)
{
    if (root == NULL) {
        range->child[LEFT] = NULL;
        range->child[RIGHT] = NULL;
        refresh(range);
        return range;
    }
    const int side = compare(range, root) > 0;
    root->child[side] = rp__range_insert(root->child[side], range);
    return balance(root);
}

struct rp__range *rp__range_remove(struct rp__range *root, const struct rp__range *range)
{
    if (root != range) {
        const int side = compare(range, root) > 0;
        root->child[side] = rp__range_remove(root->child[side], range);
        return balance(root);
    }
    struct rp__range *successor = root->child[RIGHT];
    if (successor == NULL)
        return root->child[LEFT];
    while (successor->child[LEFT] != NULL)
        successor = successor->child[LEFT];
    successor->child[RIGHT] = rp__range_remove(root->child[RIGHT], successor);
    successor->child[LEFT] = root->child[LEFT];
    return balance(successor);
}

struct rp__range *rp__range_find_equal(struct rp__range *root, const struct rp__range *wanted)
{
    while (root != NULL) {
        const int order = compare(wanted, root);
        if (order == 0)
            break;
        root = root->child[order > 0];
    }
    return root;
}

struct rp__range *rp__range_find_spanning(struct rp__range *root, uintptr_t latest_start,
                                          uintptr_t earliest_end, bool writable)
{
    while (root != NULL) {
        const bool starts_in_time = root->start <= latest_start;
        if (starts_in_time && own_end(root, writable) >= earliest_end)
            break;
        /* Left of a range that starts in time all do, so their max_end alone decides. */
        root = root->child[starts_in_time && max_end(root->child[LEFT], writable) < earliest_end];
    }
    return root;
}

void rp__range_each_overlapping(struct rp__range *root, uintptr_t start, uintptr_t end,
                                bool writable,
                                void (*visit)(struct rp__range *range, void *argument),
                                void *argument)
{
    for (; max_end(root, writable) > start; root = root->child[RIGHT]) {
        rp__range_each_overlapping(root->child[LEFT], start, end, writable, visit, argument);
        if (root->start >= end)
            return;
        if (own_end(root, writable) > start)
            visit(root, argument);
    }
}
