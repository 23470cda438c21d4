/* Socket addresses, and the library's `host:port` text. */
#ifndef RP_COMPAT_CM_ADDRESS_H
#define RP_COMPAT_CM_ADDRESS_H

#include <rdma/rdma_cma.h>

#include "object.h"

/* The size of an IPv4 or IPv6 address, and 0 for any other, null included. */
socklen_t layer_address_size(const struct sockaddr *address);
bool layer_address_is_wildcard(const struct sockaddr *address);
__be16 layer_address_port(const struct sockaddr *address);
void layer_address_set_port(struct sockaddr *address, __be16 port);

void layer_address_format(const struct sockaddr *address, char text[RP_ADDRESS_MAX]);
/* Leaves `address` alone if the text is not numeric `host:port`. */
void layer_address_parse(const char *text, struct sockaddr_storage *address);

/* The address that this host would send from, or the wildcard if it has no route. */
void layer_address_route(const struct sockaddr *destination, struct sockaddr_storage *source);

#endif
