#include "ib/ip.h"

#include <string.h>

rp_gid rp__ib_gid_of_ipv4(const void *address)
{
    rp_gid gid = {{[10] = 0xff, [11] = 0xff}};
    memcpy(&gid.bytes[IB_GID_IPV4_AT], address, sizeof gid.bytes - IB_GID_IPV4_AT);
    return gid;
}

rp_gid rp__ib_gid_of_ip(const struct sockaddr_storage *ip)
{
    if (ip->ss_family == AF_INET)
        return rp__ib_gid_of_ipv4(&((const struct sockaddr_in *)ip)->sin_addr);
    rp_gid gid;
    memcpy(&gid, &((const struct sockaddr_in6 *)ip)->sin6_addr, sizeof gid);
    return gid;
}

bool rp__ib_ip_is_loopback(const struct sockaddr_storage *ip)
{
    if (ip->ss_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)ip)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)ip)->sin6_addr);
}

bool rp__ib_ip_is_any(const struct sockaddr_storage *ip)
{
    if (ip->ss_family == AF_INET)
        return ((const struct sockaddr_in *)ip)->sin_addr.s_addr == INADDR_ANY;
    return IN6_IS_ADDR_UNSPECIFIED(&((const struct sockaddr_in6 *)ip)->sin6_addr);
}

bool rp__ib_ip_same_host(const struct sockaddr_storage *a, const struct sockaddr_storage *b)
{
    const rp_gid first = rp__ib_gid_of_ip(a);
    const rp_gid second = rp__ib_gid_of_ip(b);
    return memcmp(&first, &second, sizeof first) == 0;
}

in_port_t *rp__ib_ip_port(struct sockaddr_storage *ip)
{
    if (ip->ss_family == AF_INET)
        return &((struct sockaddr_in *)ip)->sin_port;
    return &((struct sockaddr_in6 *)ip)->sin6_port;
}
