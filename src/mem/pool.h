/* The pool calls for a user that holds a lock of its own, under which a pool must not change size.
 */
#ifndef RP_MEM_POOL_H
#define RP_MEM_POOL_H

#include <rdmaproxy/pool.h>

/* Lends a free buffer, or gives null. It never grows the pool. */
const rp_buffer *rp__pool_take(rp_pool *pool);
/* Prefetches, for writing, the start of the buffer that will probably be taken next. */
void rp__pool_prefetch_next(rp_pool *pool, uint32_t length);
/* Returns a buffer that is out. It never trims the pool. */
void rp__pool_return(rp_pool *pool, const rp_buffer *buffer);
/* Grows the pool until `count` buffers are free. It fails only if none is. */
rp_status rp__pool_reserve(rp_pool *pool, uint32_t count);
/* rp_pool_trim(), leaving at least `spare` buffers free. */
int rp__pool_trim_to(rp_pool *pool, uint32_t spare);

#endif
