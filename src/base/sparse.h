/* Large tables of which little is used. */
#ifndef RP_BASE_SPARSE_H
#define RP_BASE_SPARSE_H

#include <stddef.h>

/* Zeroed memory that costs nothing until it is touched, even under mlockall(MCL_FUTURE). Returns
 * null, with the error message set, on failure. */
void *rp__sparse_alloc(size_t size);
/* Harmless on null. */
void rp__sparse_free(void *table, size_t size);

#endif
