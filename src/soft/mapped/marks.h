/* Setting and taking the marks by which a key's owner finds the writers that the key does not name.
 * They are plain stores, which work on any link. ordering.md explains their order. */
#ifndef RP_SOFT_MAPPED_MARKS_H
#define RP_SOFT_MAPPED_MARKS_H

#include "soft/mapped/qp.h"

/* Marks the peer's ring of an attached QP, whose hazard is set. Needs the group's lock. */
void rp__mapped_mark_remote(struct mapped_qp *qp);

/* Calls `is_writing` for each mark, which stays only if that returns true. Needs the device's
 * mutex.
 */
void rp__mapped_review_marks(struct mapped_marks *marks,
                             bool (*is_writing)(uint32_t mark, void *argument), void *argument);

#endif
