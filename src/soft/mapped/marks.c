#include "soft/mapped/marks.h"

#define ROW MAPPED_MARKS_PER_ROW

static void set(_Atomic uint8_t *mark, const struct rp__link_memory *memory)
{
    memory->flush();
    atomic_store_explicit(mark, 1, memory_order_release);
}

void rp__mapped_mark_remote(struct mapped_qp *qp)
{
    const struct rp__link_memory *memory = mapped_memory_of(qp);
    struct mapped_marks *marks = &qp->peer->control->marks;
    const uint32_t index = MAPPED_RING_INDEX(qp->remote_id) % MAPPED_MARKS;
    atomic_store_explicit(&qp->remote->marked, 1, memory_order_relaxed);
    set(&marks->rings[index], memory);
    set(&marks->rows[index / ROW], memory);
    set(&marks->top[index / ROW / ROW], memory);
    memory->flush();
    mapped_full_fence();
}

/* Clears a mark before the caller looks below it, or one that is set meanwhile would be lost. */
static bool take(_Atomic uint8_t *mark)
{
    if (atomic_load(mark) == 0)
        return false;
    atomic_store(mark, 0);
    return true;
}

void rp__mapped_review_marks(struct mapped_marks *marks,
                             bool (*is_writing)(uint32_t mark, void *argument), void *argument)
{
    for (uint32_t top = 0; top < RP__COUNT(marks->top); top++) {
        if (!take(&marks->top[top]))
            continue;
        for (uint32_t row = top * ROW; row < (top + 1) * ROW; row++) {
            if (!take(&marks->rows[row]))
                continue;
            for (uint32_t ring = row * ROW; ring < (row + 1) * ROW; ring++) {
                if (take(&marks->rings[ring]) && is_writing(ring, argument))
                    marks->top[top] = marks->rows[row] = marks->rings[ring] = 1;
            }
        }
    }
}
