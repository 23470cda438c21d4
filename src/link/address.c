#include "link/address.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"

#define IPV4_SIZE sizeof(struct in_addr)

struct rp__link_ip rp__link_ip_of_socket(const struct sockaddr_storage *address)
{
    const struct sockaddr_in6 *ipv6 = (const struct sockaddr_in6 *)address;
    struct rp__link_ip ip = {.family = address->ss_family};
    if (ip.family == AF_INET) {
        memcpy(ip.bytes, &((const struct sockaddr_in *)address)->sin_addr, IPV4_SIZE);
    } else if (ip.family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&ipv6->sin6_addr)) {
        ip.family = AF_INET;
        memcpy(ip.bytes, ipv6->sin6_addr.s6_addr + sizeof ip.bytes - IPV4_SIZE, IPV4_SIZE);
    } else if (ip.family == AF_INET6) {
        memcpy(ip.bytes, &ipv6->sin6_addr, sizeof ip.bytes);
        ip.scope = IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr) ? ipv6->sin6_scope_id : 0;
    }
    return ip;
}

socklen_t rp__link_ip_to_socket(const struct rp__link_ip *ip, uint16_t port,
                                struct sockaddr_storage *address)
{
    if (ip->family == AF_INET) {
        struct sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_port = htons(port)};
        memcpy(&ipv4.sin_addr, ip->bytes, IPV4_SIZE);
        memcpy(address, &ipv4, sizeof ipv4);
        return sizeof ipv4;
    }
    struct sockaddr_in6 ipv6 = {
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = ip->scope};
    memcpy(&ipv6.sin6_addr, ip->bytes, sizeof ip->bytes);
    memcpy(address, &ipv6, sizeof ipv6);
    return sizeof ipv6;
}

struct rp__link_address rp__link_address_of(const char *fabric, const struct rp__address *address)
{
    return (struct rp__link_address){.fabric = fabric,
                                     .ip = rp__link_ip_of_socket(&address->ip),
                                     .node = address->node,
                                     .port = address->port};
}

void rp__link_format(const struct rp__link_address *address, char text[RP_ADDRESS_MAX])
{
    if (address->ip.family == 0) {
        snprintf(text, RP_ADDRESS_MAX, "%u:%u", address->node, (uint16_t)address->port);
        return;
    }
    struct sockaddr_storage ip;
    rp__link_ip_to_socket(&address->ip, (uint16_t)address->port, &ip);
    rp__address_format_ip((const struct sockaddr *)&ip, text);
}

bool rp__link_ip_is_wildcard(const struct rp__link_ip *ip)
{
    return memcmp(ip->bytes, &in6addr_any, sizeof ip->bytes) == 0;
}

bool rp__link_ip_is_loopback(const struct rp__link_ip *ip)
{
    return ip->family == AF_INET ? ip->bytes[0] == IN_LOOPBACKNET
                                 : memcmp(ip->bytes, &in6addr_loopback, sizeof ip->bytes) == 0;
}

bool rp__link_ip_covers(const struct rp__link_ip *bound, const struct rp__link_ip *dialled)
{
    if (rp__link_ip_is_wildcard(bound))
        return bound->family == dialled->family || bound->family == AF_INET6;
    return memcmp(bound, dialled, sizeof *bound) == 0;
}

struct rp__link_ip rp__link_ip_source(const struct rp__link_ip *to)
{
    /* Loopback needs no interface here, so that it works in a namespace whose `lo` is down. */
    if (to->family == AF_INET && rp__link_ip_is_loopback(to))
        return (struct rp__link_ip){.bytes = {IN_LOOPBACKNET, 0, 0, 1}, .family = AF_INET};
    if (to->family == 0 || rp__link_ip_is_loopback(to))
        return *to;
    /* Connecting a datagram socket picks its address and sends nothing. */
    struct sockaddr_storage address;
    socklen_t length = rp__link_ip_to_socket(to, 1, &address);
    const int probe = rp__fd_adopt(socket(address.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const bool routed = probe >= 0 && connect(probe, (struct sockaddr *)&address, length) == 0 &&
                        getsockname(probe, (struct sockaddr *)&address, &length) == 0;
    if (probe >= 0)
        close(probe);
    return routed ? rp__link_ip_of_socket(&address) : (struct rp__link_ip){.family = to->family};
}
