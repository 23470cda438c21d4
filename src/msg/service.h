/* The hub's thread. It runs timers, takes device events, and handles completions whenever the
 * application is not polling for them itself. It makes no control call, so it never waits for a
 * device. This module also keeps the hub's devices open. */
#ifndef RP_MSG_SERVICE_H
#define RP_MSG_SERVICE_H

#include "msg/context.h"

/* These three take the lock themselves. */

/* Opens the hub's devices, and starts their workers and the hub's thread. `may_shrink` is as for
 * rp__context_open(). */
rp_status rp__service_start(rp_hub *hub, bool may_shrink);
/* Ends the hub's thread; the workers go on. Repeating it is harmless. */
void rp__service_stop(rp_hub *hub);
/* After the thread has stopped: destroys the channels and closes the devices. It can be repeated
 * after RP_ERR_BUSY. */
rp_status rp__service_close(rp_hub *hub);

#endif
