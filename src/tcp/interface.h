/* Choosing the address at which other hosts reach this one. Nothing here has state. */
#ifndef RP_TCP_INTERFACE_H
#define RP_TCP_INTERFACE_H

#include "link/address.h"

/* The address that the setting `tcp_interface` names. Without it, the one on the default route, or
 * else that of any interface that is up, with loopback last. IPv4 comes before IPv6. */
rp_status rp__tcp_choose_ip(struct rp__link_ip *ip);

#endif
