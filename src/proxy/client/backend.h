/* Devices named `proxy:NAME`, which a daemon lends. */
#ifndef RP_PROXY_CLIENT_BACKEND_H
#define RP_PROXY_CLIENT_BACKEND_H

#include "core/backend.h"

extern const struct rp__backend rp__proxy_backend;

#endif
