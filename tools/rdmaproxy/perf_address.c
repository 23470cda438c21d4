/* Finds where a peer on this host can listen. An adapter answers only on its own addresses. */
#include "perf_session.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>

static bool listen_on_ipv4(rp_device *device, struct in_addr ip, rp_listener **listener)
{
    char host[INET_ADDRSTRLEN];
    char address[RP_ADDRESS_MAX];

    snprintf(address, sizeof(address), "%s:0", inet_ntop(AF_INET, &ip, host, sizeof(host)));
    return rp_listen(device, address, NULL, listener) == RP_OK;
}

static bool listen_on_ipv6(rp_device *device, const struct in6_addr *ip, rp_listener **listener)
{
    char host[INET6_ADDRSTRLEN];
    char address[RP_ADDRESS_MAX];

    if (IN6_IS_ADDR_LINKLOCAL(ip))
        return false;
    snprintf(address, sizeof(address), "[%s]:0", inet_ntop(AF_INET6, ip, host, sizeof(host)));
    return rp_listen(device, address, NULL, listener) == RP_OK;
}

/* A RoCE GID is an IP address, and is known even to a proxy client with no network of its own. */
static bool listen_on_gid(rp_device *device, uint32_t gid_count, rp_listener **listener)
{
    for (uint32_t i = 0; i < gid_count; i++) {
        struct in6_addr ipv6;
        struct in_addr ipv4;
        rp_gid gid;

        if (rp_port_gid(device, 0, i, &gid, NULL) != RP_OK)
            continue;
        memcpy(&ipv6, gid.bytes, sizeof(ipv6));
        memcpy(&ipv4, gid.bytes + sizeof(ipv6) - sizeof(ipv4), sizeof(ipv4));
        if (IN6_IS_ADDR_V4MAPPED(&ipv6) ? listen_on_ipv4(device, ipv4, listener)
                                        : listen_on_ipv6(device, &ipv6, listener))
            return true;
    }
    return false;
}

static bool listen_on_interface(rp_device *device, rp_listener **listener)
{
    struct ifaddrs *all;
    bool found = false;

    if (getifaddrs(&all) != 0)
        return false;
    for (const struct ifaddrs *it = all; it != NULL && !found; it = it->ifa_next) {
        if (it->ifa_addr == NULL || (it->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
            continue;
        if (it->ifa_addr->sa_family == AF_INET)
            found =
                listen_on_ipv4(device, ((struct sockaddr_in *)it->ifa_addr)->sin_addr, listener);
        else if (it->ifa_addr->sa_family == AF_INET6)
            found =
                listen_on_ipv6(device, &((struct sockaddr_in6 *)it->ifa_addr)->sin6_addr, listener);
    }
    freeifaddrs(all);
    return found;
}

rp_status perf_listen_locally(rp_device *device, rp_listener **listener)
{
    rp_port_info port = {.size = sizeof(port)};

    PERF_TRY(rp_port_query(device, 0, &port));
    if (port.link_layer == RP_LINK_SHM)
        return rp_listen(device, "127.0.0.1:0", NULL, listener);
    if (port.link_layer == RP_LINK_SCIF)
        return rp_listen(device, "*:0", NULL, listener);
    if (port.link_layer == RP_LINK_ETHERNET && listen_on_gid(device, port.gid_count, listener))
        return RP_OK;
    if (listen_on_interface(device, listener))
        return RP_OK;
    return rp_fail(RP_ERR_UNREACHABLE,
                   "%s has no IP address to listen on; give its interface one, or name one with "
                   "--listen and --connect",
                   rp_device_name(device));
}
