/* The requests of one queue, and the spare ones that it reuses. rp__check_lock guards it. */
#ifndef RP_SOFT_CHECK_RING_H
#define RP_SOFT_CHECK_RING_H

#include "soft/check/request.h"

struct check_ring {
    struct rp__list posted; /* oldest first */
    struct rp__list spare;
    uint32_t tail;
};

void rp__check_ring_init(struct check_ring *ring);
/* Frees every request, and leaves the ring as new. */
void rp__check_ring_clear(struct check_ring *ring);
/* The request stays among the spare ones until it is moved. Null sets the error message. */
struct check_request *rp__check_ring_prepare(struct check_ring *ring,
                                             const struct rp__object *queue, uint32_t max_sge,
                                             uint32_t max_inline);

static inline struct check_request *check_request_at(struct rp__list *node)
{
    return RP__CONTAINER(node, struct check_request, node);
}

static inline bool check_is_before(uint32_t position, uint32_t limit)
{
    return (int32_t)(position - limit) < 0;
}

static inline void check_move_to(struct rp__list *list, struct check_request *request)
{
    rp__list_remove(&request->node);
    rp__list_append(list, &request->node);
}

static inline void check_retire(struct check_ring *ring, struct check_request *request)
{
    rp__request_release(request);
    check_move_to(&ring->spare, request);
}

#endif
