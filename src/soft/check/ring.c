#include "soft/check/ring.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "core/qp.h"
#include "soft/qp.h"

struct check_request *rp__check_ring_prepare(struct check_ring *ring,
                                             const struct rp__object *queue, uint32_t max_sge,
                                             uint32_t max_inline)
{
    if (rp__list_empty(&ring->spare)) {
        struct check_request *fresh = rp__request_alloc(max_sge, max_inline);
        if (fresh == NULL) {
            rp__fail_errno(ENOMEM, "cannot keep track of another request");
            return NULL;
        }
        fresh->queue = queue;
        rp__list_append(&ring->spare, &fresh->node);
    }
    struct check_request *request = check_request_at(ring->spare.prev);
    request->position = ring->tail;
    return request;
}

void rp__check_ring_init(struct check_ring *ring)
{
    rp__list_init(&ring->posted);
    rp__list_init(&ring->spare);
    ring->tail = RP__FIRST_POSITION;
}

void rp__check_ring_clear(struct check_ring *ring)
{
    RP__LIST_EACH (node, &ring->posted)
        check_retire(ring, check_request_at(node));
    RP__LIST_EACH (node, &ring->spare)
        free(check_request_at(node));
    rp__check_ring_init(ring);
}
