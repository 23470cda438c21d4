/* `host:port` addresses. */
#ifndef RP_BASE_ADDRESS_H
#define RP_BASE_ADDRESS_H

#include <sys/socket.h>

#include <rdmaproxy/status.h>

#define RP__HOST_MAX 256

struct rp__address {
    char host[RP__HOST_MAX]; /* without brackets; empty for "every address" */
    uint16_t port;
    bool passive; /* for listening */
    /* Resolving sets one of these. */
    struct sockaddr_storage ip;
    uint32_t node;
};

/* Checks the syntax only. */
rp_status rp__address_parse(const char *text, bool passive, struct rp__address *address);
/* Sets `ip`, port included, preferring IPv4. Blocks while a name is looked up. */
rp_status rp__address_resolve_ip(struct rp__address *address);
void rp__address_format_ip(const struct sockaddr *ip, char text[RP_ADDRESS_MAX]);

#endif
