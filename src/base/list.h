/* A circular, intrusive, doubly linked list. A zeroed node counts as unlinked. */
#ifndef RP_BASE_LIST_H
#define RP_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

struct rp__list {
    struct rp__list *next;
    struct rp__list *prev;
};

/* The body may remove `node`, but no other. */
#define RP__LIST_EACH(node, head)                                                         \
    for (struct rp__list *node = (head)->next, *node##_next = node->next; node != (head); \
         node = node##_next, node##_next = node->next)

static inline void rp__list_init(struct rp__list *head)
{
    head->next = head;
    head->prev = head;
}

static inline bool rp__list_empty(const struct rp__list *head)
{
    return head->next == head;
}

static inline bool rp__list_linked(const struct rp__list *node)
{
    return node->next != NULL;
}

static inline void rp__list_append(struct rp__list *head, struct rp__list *node)
{
    node->prev = head->prev;
    node->next = head;
    head->prev->next = node;
    head->prev = node;
}

/* Harmless on an unlinked node. */
static inline void rp__list_remove(struct rp__list *node)
{
    if (!rp__list_linked(node))
        return;
    node->prev->next = node->next;
    node->next->prev = node->prev;
    node->next = NULL;
    node->prev = NULL;
}

/* Makes `node` the last, keeping the circular order. */
static inline void rp__list_rotate_past(struct rp__list *head, struct rp__list *node)
{
    rp__list_remove(head);
    rp__list_append(node->next, head);
}

static inline void rp__list_move_all(struct rp__list *from, struct rp__list *to)
{
    if (rp__list_empty(from))
        return;
    from->next->prev = to->prev;
    to->prev->next = from->next;
    from->prev->next = to;
    to->prev = from->prev;
    rp__list_init(from);
}

#endif
