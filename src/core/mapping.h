/* Whether a range of this process is mapped with the rights that a region needs. */
#ifndef RP_CORE_MAPPING_H
#define RP_CORE_MAPPING_H

#include <rdmaproxy/status.h>

/* Never touches the memory. Errors: RP_ERR_BAD_MEMORY. */
rp_status rp__mapping_check(const void *addr, size_t length, bool writable);

#endif
