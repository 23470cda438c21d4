/* Lists of IP networks and ranges of ports, as people write them. Nothing here has state. */
#ifndef RP_BASE_NETWORK_H
#define RP_BASE_NETWORK_H

#include <netinet/in.h>

#include "base/text.h"

#define RP__NETWORKS_MAX 32

/* An IPv4 network is kept in its IPv4-mapped form. */
struct rp__networks {
    uint32_t count;
    struct rp__network {
        struct in6_addr address;
        uint32_t prefix_bits;
    } items[RP__NETWORKS_MAX];
};

/* Both are 0 for any port. */
struct rp__port_range {
    uint16_t first;
    uint16_t last;
};

/* Reads `ADDRESS[/BITS]` items, separated by commas or blanks. There may be none. */
bool rp__networks_parse(struct rp__span text, struct rp__networks *networks);
/* `address` is 4 bytes if `family` is AF_INET, and otherwise 16. */
bool rp__networks_contain(const struct rp__networks *networks, int family, const uint8_t *address);
/* Reads `PORT`, `FIRST-LAST` or nothing. */
bool rp__port_range_parse(struct rp__span text, struct rp__port_range *range);

#endif
