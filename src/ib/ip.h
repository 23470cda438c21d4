/* IP addresses of either family, and the GIDs that RoCE makes of them. */
#ifndef RP_IB_IP_H
#define RP_IB_IP_H

#include <netinet/in.h>

#include <rdmaproxy/base.h>

#define IB_GID_IPV4_AT 12

rp_gid rp__ib_gid_of_ipv4(const void *address);
rp_gid rp__ib_gid_of_ip(const struct sockaddr_storage *ip);
bool rp__ib_ip_is_loopback(const struct sockaddr_storage *ip);
bool rp__ib_ip_is_any(const struct sockaddr_storage *ip);
bool rp__ib_ip_same_host(const struct sockaddr_storage *a, const struct sockaddr_storage *b);
/* In network byte order. */
in_port_t *rp__ib_ip_port(struct sockaddr_storage *ip);

#endif
