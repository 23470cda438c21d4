#ifndef RP_TESTS_MEM_CASES_H
#define RP_TESTS_MEM_CASES_H

#include "support/side.h"
#include "support/suite.h"

/* It lasts until the case ends, when a region left in it fails the case. */
rp_pd *new_pd(void);
/* Skips the case on a device without this capability. */
void need(rp_cap cap);
/* Makes the next registrations fail for want of memory. */
void fail_registrations(uint64_t times);

void add_pool_cases(void);
void add_cache_cases(void);

#endif
