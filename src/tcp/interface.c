#include "tcp/interface.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>

#include "base/error.h"
#include "config/settings.h"

/* An address reserved for documentation has no route of its own, so it finds the default one. */
static const struct rp__link_ip anywhere = {.bytes = {192, 0, 2, 1}, .family = AF_INET};

/* Family 0 if it has none that an endpoint can hold. A link-local one needs a scope as well. */
static struct rp__link_ip usable_ip(const struct ifaddrs *entry)
{
    const int family = entry->ifa_addr != NULL ? entry->ifa_addr->sa_family : AF_UNSPEC;
    struct sockaddr_storage address = {0};
    if ((entry->ifa_flags & IFF_UP) != 0 && (family == AF_INET || family == AF_INET6))
        memcpy(&address, entry->ifa_addr,
               family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
    const struct rp__link_ip ip = rp__link_ip_of_socket(&address);
    return ip.scope == 0 ? ip : (struct rp__link_ip){0};
}

static int rank(const struct rp__link_ip *ip, const struct rp__link_ip *routed)
{
    if (ip->family == 0)
        return 0;
    if (memcmp(ip, routed, sizeof *ip) == 0)
        return 5;
    return (rp__link_ip_is_loopback(ip) ? 1 : 3) + (ip->family == AF_INET);
}

rp_status rp__tcp_choose_ip(struct rp__link_ip *ip)
{
    char wanted[RP_ADDRESS_MAX];
    rp__setting_text(RP__SETTING_TCP_INTERFACE, wanted, sizeof wanted);
    *ip = (struct rp__link_ip){.family = strchr(wanted, ':') != NULL ? AF_INET6 : AF_INET};
    if (inet_pton((int)ip->family, wanted, ip->bytes) == 1 && !rp__link_ip_is_wildcard(ip))
        return RP_OK;

    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0)
        return rp__fail_errno(errno, "cannot list the network interfaces");
    *ip = (struct rp__link_ip){0};
    const struct rp__link_ip routed = wanted[0] == '\0' ? rp__link_ip_source(&anywhere) : *ip;
    for (const struct ifaddrs *entry = all; entry != NULL; entry = entry->ifa_next) {
        const struct rp__link_ip candidate = usable_ip(entry);
        if ((wanted[0] == '\0' || strcmp(wanted, entry->ifa_name) == 0) &&
            rank(&candidate, &routed) > rank(ip, &routed))
            *ip = candidate;
    }
    freeifaddrs(all);
    if (ip->family != 0)
        return RP_OK;
    if (wanted[0] == '\0')
        return rp_fail(RP_ERR_NO_DEVICE, "tcp needs a network interface that is up and has an IP "
                                         "address; check `ip address`");
    return rp_fail(RP_ERR_CONFIG,
                   "tcp_interface is \"%s\", which is neither an address of this host nor an "
                   "interface that is up and has one; check `ip address`",
                   wanted);
}
