/* Finding the host that a port answers to. An adapter answers only on its own addresses. */
#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netpacket/packet.h>
#include <stdio.h>
#include <string.h>

#include <rdmaproxy/device.h>

#include "core/device.h"

#define ETHERNET_ADDRESS_SIZE 6
#define IPOIB_ADDRESS_SIZE 20
#define GUID_SIZE 8

/* The best address seen so far: the first IPv4 one, else the first IPv6 one that needs no zone. */
struct choice {
    int family;
    char host[RP_ADDRESS_MAX];
};

static void offer_ipv4(struct choice *choice, const void *ip)
{
    if (choice->family == AF_INET)
        return;
    choice->family = AF_INET;
    inet_ntop(AF_INET, ip, choice->host, sizeof(choice->host));
}

static void offer_ipv6(struct choice *choice, const void *bytes)
{
    struct in6_addr ip;
    memcpy(&ip, bytes, sizeof(ip));
    if (IN6_IS_ADDR_V4MAPPED(&ip)) {
        offer_ipv4(choice, &ip.s6_addr[sizeof(ip) - sizeof(struct in_addr)]);
    } else if (choice->family == AF_UNSPEC && !IN6_IS_ADDR_LINKLOCAL(&ip)) {
        char bare[INET6_ADDRSTRLEN];
        choice->family = AF_INET6;
        snprintf(choice->host, sizeof(choice->host), "[%s]",
                 inet_ntop(AF_INET6, &ip, bare, sizeof(bare)));
    }
}

/* An IPoIB address ends in the port's GUID, and an iWARP GID starts with the MAC address. */
static bool is_interface_of(const struct ifaddrs *interface, const rp_gid *gid)
{
    if (interface->ifa_addr == NULL || interface->ifa_addr->sa_family != AF_PACKET)
        return false;
    const uint8_t *link = (const uint8_t *)interface->ifa_addr;
    const uint8_t size = link[offsetof(struct sockaddr_ll, sll_halen)];
    const uint8_t *address = link + offsetof(struct sockaddr_ll, sll_addr);
    if (size == IPOIB_ADDRESS_SIZE)
        return memcmp(address + size - GUID_SIZE, gid->bytes + GUID_SIZE, GUID_SIZE) == 0;
    return size == ETHERNET_ADDRESS_SIZE && memcmp(address, gid->bytes, size) == 0;
}

static rp_status offer_interfaces(struct choice *choice, const rp_gid *gid)
{
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0)
        return rp__fail_errno(errno, "cannot list the network interfaces");
    for (const struct ifaddrs *interface = all; interface != NULL;
         interface = interface->ifa_next) {
        if (!is_interface_of(interface, gid))
            continue;
        for (const struct ifaddrs *entry = all; entry != NULL; entry = entry->ifa_next) {
            const char *ip = (const char *)entry->ifa_addr;
            if (ip == NULL || strcmp(entry->ifa_name, interface->ifa_name) != 0)
                continue;
            if (entry->ifa_addr->sa_family == AF_INET)
                offer_ipv4(choice, ip + offsetof(struct sockaddr_in, sin_addr));
            else if (entry->ifa_addr->sa_family == AF_INET6)
                offer_ipv6(choice, ip + offsetof(struct sockaddr_in6, sin6_addr));
        }
    }
    freeifaddrs(all);
    return RP_OK;
}

/* A RoCE GID is an IP address, and so is known even to a proxy's client that has no network. */
static rp_status offer_gids(struct choice *choice, rp_device *device, uint32_t port, uint32_t count)
{
    for (uint32_t index = 0; index < count && choice->family != AF_INET; index++) {
        rp_gid gid;
        rp_gid_type type = RP_GID_SOFTWARE;
        const rp_status status = rp_port_gid(device, port, index, &gid, &type);
        if (status == RP_ERR_NOT_FOUND)
            continue;
        RP__TRY(status);
        if (type == RP_GID_ROCE_V1 || type == RP_GID_ROCE_V2)
            offer_ipv6(choice, gid.bytes);
        else
            RP__TRY(offer_interfaces(choice, &gid));
    }
    return RP_OK;
}

/* A `tcp` device with a LID has an IPv6 address as its GID. Otherwise the GID's second word is its
 * IPv4 address. */
static rp_status offer_tcp(struct choice *choice, rp_device *device, const rp_port_info *info)
{
    rp_gid gid;
    RP__TRY(rp_port_gid(device, 0, 0, &gid, NULL));
    if (info->lid != 0)
        offer_ipv6(choice, gid.bytes);
    else
        offer_ipv4(choice, gid.bytes + sizeof(struct in_addr));
    return RP_OK;
}

static rp_status find_host(rp_device *device, uint32_t port, char *host)
{
    RP__REQUIRE(host);
    rp_port_info info = {.size = sizeof(info)};
    RP__TRY(rp_port_query(device, port, &info));
    if (info.link_layer == RP_LINK_SHM || info.link_layer == RP_LINK_SCIF) {
        snprintf(host, RP_ADDRESS_MAX, "%s",
                 info.link_layer == RP_LINK_SHM ? "127.0.0.1" : "localhost");
        return RP_OK;
    }
    struct choice choice = {.family = AF_UNSPEC};
    RP__TRY(info.link_layer == RP_LINK_TCP ? offer_tcp(&choice, device, &info)
                                           : offer_gids(&choice, device, port, info.gid_count));
    if (choice.family == AF_UNSPEC)
        return rp_fail(RP_ERR_UNREACHABLE,
                       "%s has no IP address on that port; give its network interface one",
                       rp_device_name(device));
    memcpy(host, choice.host, sizeof(choice.host));
    return RP_OK;
}

rp_status rp_port_host(rp_device *device, uint32_t port, char host[RP_ADDRESS_MAX])
{
    return RP__CONTROL(find_host(device, port, host));
}
