#include "cm_address.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/fd.h"

#define DISCARD_PORT 9

struct addrinfo_block {
    struct rdma_addrinfo info;
    struct sockaddr_storage source;
    struct sockaddr_storage destination;
};

socklen_t layer_address_size(const struct sockaddr *address)
{
    if (address == NULL)
        return 0;
    return address->sa_family == AF_INET    ? sizeof(struct sockaddr_in)
           : address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                            : 0;
}

bool layer_address_is_wildcard(const struct sockaddr *address)
{
    return address->sa_family == AF_INET6
               ? IN6_IS_ADDR_UNSPECIFIED(&((const struct sockaddr_in6 *)address)->sin6_addr)
               : ((const struct sockaddr_in *)address)->sin_addr.s_addr == INADDR_ANY;
}

/* The port lies at the same place in both families. */
__be16 layer_address_port(const struct sockaddr *address)
{
    return layer_address_size(address) != 0 ? ((const struct sockaddr_in *)address)->sin_port : 0;
}

void layer_address_set_port(struct sockaddr *address, __be16 port)
{
    ((struct sockaddr_in *)address)->sin_port = port;
}

void layer_address_format(const struct sockaddr *address, char text[RP_ADDRESS_MAX])
{
    char host[INET6_ADDRSTRLEN] = "";
    getnameinfo(address, layer_address_size(address), host, sizeof(host), NULL, 0, NI_NUMERICHOST);
    snprintf(text, RP_ADDRESS_MAX, address->sa_family == AF_INET6 ? "[%s]:%u" : "%s:%u", host,
             ntohs(layer_address_port(address)));
}

void layer_address_parse(const char *text, struct sockaddr_storage *address)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    const char *colon = strrchr(text, ':');
    const int bracket = text[0] == '[';
    char host[RP_ADDRESS_MAX];
    struct addrinfo *found;
    if (colon == NULL)
        return;
    snprintf(host, sizeof(host), "%.*s", (int)(colon - text) - 2 * bracket, text + bracket);
    if (getaddrinfo(host, colon + 1, &hints, &found) != 0)
        return;
    memcpy(address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
}

/* Connecting a UDP socket consults the routing table, and sends nothing. */
void layer_address_route(const struct sockaddr *destination, struct sockaddr_storage *source)
{
    struct sockaddr_storage target = {0};
    socklen_t size = layer_address_size(destination);
    int fd = rp__fd_adopt(socket(destination->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    memcpy(&target, destination, size);
    layer_address_set_port((struct sockaddr *)&target, htons(DISCARD_PORT));
    if (fd < 0 || connect(fd, (struct sockaddr *)&target, size) != 0 ||
        getsockname(fd, (struct sockaddr *)source, &size) != 0)
        *source = (struct sockaddr_storage){.ss_family = destination->sa_family};
    layer_address_set_port((struct sockaddr *)source, 0);
    rp__fd_close(&fd);
}

static void keep_address(const struct sockaddr *address, struct sockaddr_storage *storage,
                         struct sockaddr **kept, socklen_t *size)
{
    *size = layer_address_size(address);
    *kept = *size != 0 ? memcpy(storage, address, *size) : NULL;
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
                     struct rdma_addrinfo **result)
{
    const struct rdma_addrinfo asked = hints != NULL ? *hints : (struct rdma_addrinfo){0};
    const bool passive = (asked.ai_flags & RAI_PASSIVE) != 0;
    const bool datagrams = asked.ai_qp_type == IBV_QPT_UD || asked.ai_port_space == RDMA_PS_UDP;
    const struct addrinfo lookup = {
        .ai_flags = (passive ? AI_PASSIVE : 0) |
                    ((asked.ai_flags & RAI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0),
        .ai_family = asked.ai_family,
        .ai_socktype = datagrams ? SOCK_DGRAM : SOCK_STREAM};
    struct addrinfo *found = NULL;
    if (result == NULL || (node == NULL && service == NULL && hints == NULL))
        return layer_minus_one(EINVAL);
    const int error =
        node != NULL || service != NULL ? getaddrinfo(node, service, &lookup, &found) : 0;
    struct addrinfo_block *block = error == 0 ? calloc(1, sizeof(*block)) : NULL;
    if (block != NULL) {
        struct rdma_addrinfo *info = &block->info;
        keep_address(found != NULL && passive ? found->ai_addr : asked.ai_src_addr, &block->source,
                     &info->ai_src_addr, &info->ai_src_len);
        keep_address(found != NULL && !passive ? found->ai_addr : asked.ai_dst_addr,
                     &block->destination, &info->ai_dst_addr, &info->ai_dst_len);
        info->ai_flags = asked.ai_flags;
        info->ai_family =
            info->ai_dst_len != 0 ? block->destination.ss_family : block->source.ss_family;
        info->ai_qp_type = asked.ai_qp_type != 0 ? asked.ai_qp_type
                           : datagrams           ? IBV_QPT_UD
                                                 : IBV_QPT_RC;
        info->ai_port_space = asked.ai_port_space != 0 ? asked.ai_port_space
                              : datagrams              ? RDMA_PS_UDP
                                                       : RDMA_PS_TCP;
        *result = info;
    }
    if (found != NULL)
        freeaddrinfo(found);
    return block != NULL ? 0 : error != 0 ? error : -1;
}

void rdma_freeaddrinfo(struct rdma_addrinfo *res)
{
    free(res);
}
