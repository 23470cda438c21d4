/* A hub's ready list: the watched channels, streams and acceptors that a call would get somewhere
 * with. Each reports its own changes here. The hub's lock guards the list and its entries. */
#ifndef RP_MSG_READY_H
#define RP_MSG_READY_H

#include "base/wait.h"
#include "msg/call.h"

struct rp__ready_entry {
    struct rp__list node; /* linked while `events` is not 0 */
    uint32_t watched;     /* RP_READY_ bits */
    uint32_t events;
    void *context;
};

struct rp__ready_list {
    struct rp__list entries;
    uint32_t count;
    struct rp__wait_queue waiters;
    /* Only a wait that finds nothing lowers it, so a busy server makes no system call for it. */
    struct rp__flag flag;
};

RP__INLINE void rp__ready_report(rp_hub *hub, struct rp__ready_list *list,
                                 struct rp__ready_entry *entry, uint32_t events)
{
    const bool was_ready = entry->events != 0;
    entry->events = events & entry->watched;
    if (was_ready && entry->events == 0) {
        rp__list_remove(&entry->node);
        list->count--;
    } else if (!was_ready && entry->events != 0) {
        rp__list_append(&list->entries, &entry->node);
        list->count++;
        rp__wake(hub, &list->waiters);
        if (list->flag.fd >= 0 && !list->flag.raised)
            rp__flag_set(&list->flag, true);
    }
}

/* Whether the application may be asleep on the list's descriptor. */
static inline bool rp__ready_is_awaited(const struct rp__ready_list *list)
{
    return list->flag.fd >= 0 && !list->flag.raised;
}

#endif
