/* Reserves. A call whose time runs out in mid-message has to copy the message, and cannot wait for
 * memory then. So it gets that memory before the first byte moves. Few reserves are ever written,
 * and the hub keeps the others for a while to use again. The hub's lock guards them. */
#ifndef RP_MSG_RESERVE_H
#define RP_MSG_RESERVE_H

#include "msg/channel.h"

/* Makes `*reserve`, which may be null, hold at least `length` bytes, and may release the lock. If
 * memory is short, it leaves null there and sleeps a moment, with the results of rp__call_sleep().
 */
rp_status rp__reserve_get(rp_channel *channel, struct rp__call *call, uint32_t length,
                          struct rp__copy **reserve);
/* Gives `*reserve`, which may be null, back to the hub. */
void rp__reserve_put(struct rp__copy **reserve);
/* Needs no lock. Turns a reserve, which may be null or too short, into a copy of `length` bytes.
 * Null if that needs memory, and there is none. */
struct rp__copy *rp__reserve_use(rp_hub *hub, struct rp__copy *reserve, uint32_t length);

/* The callback of the hub's timer for its spare reserves. */
void rp__reserves_expire(struct rp__timer *timer);
/* Needs no lock. Frees a list of reserves. */
void rp__reserves_free(struct rp__list *reserves);

#endif
