/* A completion names its QP by number only. To find it, each CQ has a hash table of the send queues
 * that complete to it and another of the receive queues, both under its lock. */
#ifndef RP_IB_MEMBERS_H
#define RP_IB_MEMBERS_H

#include <stdatomic.h>

#include "base/util.h"

struct ib_pending_wr {
    uint64_t id;
    bool signaled;
    bool hidden; /* the caller did not ask to hear of its success */
    bool is_read;
    /* The provider has completed it, as follows. The caller learns that after the earlier ones. */
    bool done;
    uint8_t status;
    uint8_t opcode;
    uint32_t length;
    uint32_t vendor_error;
};

/* The requests that have not completed, kept only for providers that lose those posted to a failed
 * QP. Posting adds at `head` under the work queue's lock; polling removes at `tail`. */
struct ib_pending {
    struct ib_pending_wr *wrs; /* null if none are kept */
    uint32_t mask;
    _Atomic uint32_t head;
    _Atomic uint32_t tail;
    uint32_t done_count;
    bool failed; /* one has failed, so even the unsignalled ones behind it are owed a completion */
};

/* One of a QP's two queues, as its CQ sees it. */
struct ib_member {
    struct ib_member *next; /* in its bucket */
    uint32_t qp_num;
    bool marker_pending;
    uint64_t marker_place;  /* of the latest drain marker among the queue's requests, from 1 */
    uint64_t full_since_ns; /* when a drain first found no room for its marker, or 0 */
    struct ib_pending pending;
};

struct ib_members {
    struct ib_member **buckets;
    uint32_t shift; /* leaves as many bits of a hash as it takes to pick a bucket */
    uint32_t count;
};

/* False if memory ran out. The table can be destroyed either way. */
bool rp__ib_members_init(struct ib_members *members);
void rp__ib_members_destroy(struct ib_members *members);
void rp__ib_members_add(struct ib_members *members, struct ib_member *member);
void rp__ib_members_remove(struct ib_members *members, const struct ib_member *member);

/* Multiplying by the golden ratio spreads evenly spaced numbers, as adapters give out, evenly. */
RP__INLINE struct ib_member **ib_bucket(const struct ib_members *members, uint32_t qp_num)
{
    return &members->buckets[qp_num * UINT32_C(0x9e3779b1) >> members->shift];
}

/* Every bucket ends with an entry that has no QP's number and no `next`, so a hit tests no pointer.
 */
RP__INLINE struct ib_member *ib_find_member(const struct ib_members *members, uint32_t qp_num)
{
    struct ib_member *member = *ib_bucket(members, qp_num);
    while (RP__UNLIKELY(member->qp_num != qp_num)) {
        member = member->next;
        if (member == NULL)
            return NULL;
    }
    return member;
}

#endif
