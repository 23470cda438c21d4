/* Gives IP addresses and ports the meaning that they have for sockets. All the state is in the
 * names of sockets, so nothing here needs a lock.
 *
 * A listener's socket is named after its address and port. Whichever listener covers 127.0.0.1, a
 * wildcard included, is named after the port alone. Every other conflict is between a wildcard and
 * one address of the same network namespace, so each of those also holds a claim: a second socket,
 * named after the namespace, the port, the family and a slot. Slot 0 is the wildcard's. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/api.h"
#include "base/random.h"
#include "shm/shm.h"

#define FIRST_PICKED_PORT 32768U
#define PICKED_PORTS 32768U
/* The low 16 bits of a private port are a unicast LID. */
#define FIRST_PRIVATE_PORT (UINT64_C(1) << 62 | 1)
#define PRIVATE_PORTS 0xbfffU
#define WILDCARD_SLOT 0U
#define ADDRESSES_PER_PORT 64U

/* No address at all, as in a GID, counts as 127.0.0.1. */
static bool is_default(const struct rp__link_ip *ip)
{
    static const struct rp__link_ip loopback = {.bytes = {127, 0, 0, 1}, .family = AF_INET};
    return ip->family == 0 || memcmp(ip, &loopback, sizeof *ip) == 0;
}

static rp_status name_port(const struct rp__link_address *address, bool by_port_alone,
                           struct shm_name *name)
{
    if (address->path != NULL)
        return rp__shm_name_of_path(address->path, name);
    char leaf[RP_ADDRESS_MAX];
    if (by_port_alone)
        snprintf(leaf, sizeof leaf, address->port > UINT16_MAX ? "%" PRIx64 : "%" PRIu64,
                 address->port);
    else
        rp__link_format(address, leaf);
    return rp__shm_name_in_fabric(address->fabric, leaf, name);
}

static rp_status name_claim(const struct rp__link_address *address, uint32_t family, uint32_t slot,
                            struct shm_name *name)
{
    struct stat network = {0}; /* without /proc, all namespaces count as one */
    stat("/proc/thread-self/ns/net", &network);
    char leaf[RP_ADDRESS_MAX];
    snprintf(leaf, sizeof leaf, "%x.%" PRIu64 ".%u.%u", (unsigned)network.st_ino, address->port,
             family, slot);
    return rp__shm_name_in_fabric(address->fabric, leaf, name);
}

static bool is_claimed(const struct rp__link_address *address, uint32_t family, uint32_t slot)
{
    struct shm_name name;
    return name_claim(address, family, slot, &name) == RP_OK && rp__shm_is_bound(&name);
}

/* Whether a wildcard of this network namespace listens on the port, for the address's family. */
static bool has_wildcard(const struct rp__link_address *address)
{
    return is_claimed(address, AF_INET6, WILDCARD_SLOT) ||
           (address->ip.family == AF_INET && is_claimed(address, AF_INET, WILDCARD_SLOT));
}

/* The claim is taken before the others are checked, so two that race cannot both succeed. */
static rp_status claim_wildcard(struct shm_socket *claim, const struct rp__link_address *address)
{
    RP__TRY(name_claim(address, address->ip.family, WILDCARD_SLOT, &claim->name));
    RP__TRY(rp__shm_bind(claim, true));
    for (uint32_t slot = 1; slot <= ADDRESSES_PER_PORT; slot++)
        if (is_claimed(address, AF_INET, slot) ||
            (address->ip.family == AF_INET6 && is_claimed(address, AF_INET6, slot)))
            return RP_ERR_ADDRESS_IN_USE;
    return RP_OK;
}

static rp_status claim_address(struct shm_socket *claim, const struct rp__link_address *address)
{
    for (uint32_t slot = 1; slot <= ADDRESSES_PER_PORT; slot++) {
        RP__TRY(name_claim(address, address->ip.family, slot, &claim->name));
        const rp_status status = rp__shm_bind(claim, true);
        if (status != RP_ERR_ADDRESS_IN_USE)
            return status == RP_OK && has_wildcard(address) ? RP_ERR_ADDRESS_IN_USE : status;
    }
    return rp_fail(RP_ERR_LIMIT,
                   "cannot listen on port %" PRIu64 ": it is in use at %u addresses, the limit; "
                   "listen at the wildcard address instead",
                   address->port, ADDRESSES_PER_PORT);
}

static rp_status bind_port(struct shm_socket *listener, const struct rp__link_address *address)
{
    const bool needs_claim = !is_default(&address->ip);
    const bool wildcard = needs_claim && rp__link_ip_is_wildcard(&address->ip);
    RP__TRY(name_port(address, !needs_claim || wildcard, &listener->name));
    if (needs_claim) {
        if (listener->claim != NULL)
            rp__shm_close(&listener->claim->base);
        listener->claim = NULL;
        RP__TRY(rp__shm_socket_new(SOCK_DGRAM, &listener->claim));
        shutdown(listener->claim->base.fd, SHUT_RD);
        RP__TRY((wildcard ? claim_wildcard : claim_address)(listener->claim, address));
    }
    return rp__shm_bind(listener, address->path == NULL && rp__shm_opens_files_to_all());
}

static rp_status bind_picked_port(struct shm_socket *listener, struct rp__link_address *address,
                                  uint64_t first, uint32_t count)
{
    const uint64_t start = rp__random();
    rp_status status = RP_ERR_ADDRESS_IN_USE;
    for (uint32_t i = 0; i < count && status == RP_ERR_ADDRESS_IN_USE; i++) {
        address->port = first + (start + i) % count;
        status = bind_port(listener, address);
    }
    return status;
}

rp_status rp__shm_bind_listener(struct shm_socket *listener, struct rp__link_address *address)
{
    rp_status status;
    if (address->path == NULL && address->port == RP__LINK_PRIVATE_PORT) {
        rp__shm_sweep_folder(address->fabric);
        status = bind_picked_port(listener, address, FIRST_PRIVATE_PORT, PRIVATE_PORTS);
    } else if (address->path == NULL && address->port == 0) {
        status = bind_picked_port(listener, address, FIRST_PICKED_PORT, PICKED_PORTS);
    } else {
        status = bind_port(listener, address);
    }
    if (status != RP_ERR_ADDRESS_IN_USE)
        return status;
    const char *name = listener->name.address.sun_path;
    return rp_fail(status, "cannot listen on \"%s\": it is in use", name + (name[0] == '\0'));
}

/* 0 for an address of this network namespace, since no other can be bound; else an errno value.
 * Loopback and the wildcards count even in a namespace that has no interface. */
static int check_own(const struct rp__link_ip *ip)
{
    if (rp__link_ip_is_loopback(ip) || rp__link_ip_is_wildcard(ip))
        return 0;
    struct sockaddr_storage address;
    const socklen_t length = rp__link_ip_to_socket(ip, 0, &address);
    const int probe = rp__fd_adopt(socket(address.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (probe < 0)
        return errno;
    const int error = bind(probe, (const struct sockaddr *)&address, length) == 0 ? 0 : errno;
    close(probe);
    return error;
}

static bool has_socket_file(const struct rp__link_address *address)
{
    struct shm_name name;
    return name_port(address, false, &name) == RP_OK && shm_name_is_file(&name) &&
           rp__shm_is_bound(&name);
}

rp_status rp__shm_name_to_dial(const struct rp__link_address *address, struct shm_name *name)
{
    const struct rp__link_ip *ip = &address->ip;
    if (is_default(ip) || (has_wildcard(address) && check_own(ip) == 0))
        return name_port(address, true, name);
    RP__TRY(name_port(address, false, name));
    /* Peers that meet in a folder share loopback, so another namespace's wildcard may answer. */
    if (rp__link_ip_is_loopback(ip) && shm_name_is_file(name) && !rp__shm_is_bound(name))
        return name_port(address, true, name);
    return RP_OK;
}

rp_status rp__shm_look_up(const char *fabric, struct rp__address *address)
{
    if (strcmp(address->host, "localhost") == 0)
        snprintf(address->host, sizeof address->host, "127.0.0.1");
    RP__TRY(rp__address_resolve_ip(address));
    const struct rp__link_address resolved = rp__link_address_of(fabric, address);
    if (!address->passive && rp__link_ip_is_wildcard(&resolved.ip)) {
        snprintf(address->host, sizeof address->host, "%s",
                 resolved.ip.family == AF_INET ? "127.0.0.1" : "::1");
        return rp__address_resolve_ip(address);
    }
    const int error = check_own(&resolved.ip);
    if (error == 0 || (!address->passive && has_socket_file(&resolved)))
        return RP_OK;
    if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT || error == EINVAL)
        return rp_fail(RP_ERR_UNREACHABLE,
                       "cannot use the host \"%s\": shared memory reaches only this host; use "
                       "127.0.0.1, or a verbs device",
                       address->host);
    return rp__fail_errno(error, "cannot check the host \"%s\"", address->host);
}
