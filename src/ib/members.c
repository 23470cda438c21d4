#include "ib/members.h"

#include <stdlib.h>

#define HASH_BITS 32
#define FIRST_BITS 3

/* QP numbers have 24 bits. */
static struct ib_member bucket_end = {.qp_num = UINT32_MAX};

static size_t bucket_count(const struct ib_members *members)
{
    return (size_t)1 << (HASH_BITS - members->shift);
}

static bool make_buckets(struct ib_members *members)
{
    members->buckets = malloc(bucket_count(members) * sizeof(struct ib_member *));
    if (members->buckets == NULL)
        return false;
    for (size_t i = 0; i < bucket_count(members); i++)
        members->buckets[i] = &bucket_end;
    return true;
}

bool rp__ib_members_init(struct ib_members *members)
{
    *members = (struct ib_members){.shift = HASH_BITS - FIRST_BITS};
    return make_buckets(members);
}

void rp__ib_members_destroy(struct ib_members *members)
{
    free(members->buckets);
}

static void insert(struct ib_members *members, struct ib_member *member)
{
    struct ib_member **bucket = ib_bucket(members, member->qp_num);
    member->next = *bucket;
    *bucket = member;
}

/* Without memory the table stays as it is, and only gets slower. */
static void grow(struct ib_members *members)
{
    struct ib_members larger = {.shift = members->shift - 1, .count = members->count};
    if (!make_buckets(&larger))
        return;
    for (size_t i = 0; i < bucket_count(members); i++) {
        while (members->buckets[i] != &bucket_end) {
            struct ib_member *member = members->buckets[i];
            members->buckets[i] = member->next;
            insert(&larger, member);
        }
    }
    free(members->buckets);
    *members = larger;
}

void rp__ib_members_add(struct ib_members *members, struct ib_member *member)
{
    if (++members->count > bucket_count(members) / 2)
        grow(members);
    insert(members, member);
}

void rp__ib_members_remove(struct ib_members *members, const struct ib_member *member)
{
    struct ib_member **link = ib_bucket(members, member->qp_num);
    while (*link != member)
        link = &(*link)->next;
    *link = member->next;
    members->count--;
}
