/* Where a link listens or dials, and the socket rules for IP addresses. Nothing here has state. */
#ifndef RP_LINK_ADDRESS_H
#define RP_LINK_ADDRESS_H

#include <netinet/in.h>

#include "base/address.h"

/* Asks `listen` for a port that no application would pick, to be named in a GID. A link's
 * private ports differ only in their low 16 bits. */
#define RP__LINK_PRIVATE_PORT UINT64_MAX

/* It has no padding and every value is safe to use, so it can be sent and compared as bytes. */
struct rp__link_ip {
    uint8_t bytes[16]; /* in network order; IPv4 uses the first 4 */
    uint32_t scope;
    uint32_t family; /* AF_INET, AF_INET6, or 0 for none */
};

struct rp__link_address {
    const char *path;   /* shm: this socket file, instead of all the rest */
    const char *fabric; /* shm: the device's name, so that each has its own ports */
    struct rp__link_ip ip;
    uint32_t node; /* SCIF, which has no IP address */
    uint64_t port;
};

/* For an address that the link has resolved. The result borrows `fabric`. */
struct rp__link_address rp__link_address_of(const char *fabric, const struct rp__address *address);
/* Writes `ip:port`, or `node:port` if there is no IP address. */
void rp__link_format(const struct rp__link_address *address, char text[RP_ADDRESS_MAX]);

/* An IPv4-mapped address becomes the IPv4 address that it stands for. */
struct rp__link_ip rp__link_ip_of_socket(const struct sockaddr_storage *address);
/* Returns the length of the socket address. */
socklen_t rp__link_ip_to_socket(const struct rp__link_ip *ip, uint16_t port,
                                struct sockaddr_storage *address);
bool rp__link_ip_is_wildcard(const struct rp__link_ip *ip);
bool rp__link_ip_is_loopback(const struct rp__link_ip *ip);
/* Whether a listener at `bound` takes a connection to `dialled`. `::` covers both families. */
bool rp__link_ip_covers(const struct rp__link_ip *bound, const struct rp__link_ip *dialled);
/* The address that a socket connected to `to` would have; the wildcard if there is no route. */
struct rp__link_ip rp__link_ip_source(const struct rp__link_ip *to);

#endif
