/* Copies to and from memory that the program may unmap or protect at any moment. The kernel makes
 * them, so such memory gives a failure and no signal.
 *
 * The data passes through a memfd, since reading or writing one takes half as long as
 * process_vm_readv(2), which sandboxes may also forbid. The module owns that file under a mutex of
 * its own, so any lock may be held. */
#ifndef RP_SOFT_CHECK_COPY_H
#define RP_SOFT_CHECK_COPY_H

#include <rdmaproxy/status.h>

#include "base/util.h"

/* Counts a user, unless it fails. The last to close frees the file. */
rp_status rp__copies_open(void);
void rp__copies_close(void);

/* These return false if the program's memory does not allow the access, and may have copied a part
 * by then. They keep errno, and are no cancellation points. The last word is stored last. */
bool rp__copy_from_program(uint8_t *to, const uint8_t *from, size_t length);
bool rp__copy_to_program(uint8_t *to, const uint8_t *from, size_t length);

#endif
