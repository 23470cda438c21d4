/* The backend on libibverbs and librdmacm. */
#ifndef RP_IB_BACKEND_H
#define RP_IB_BACKEND_H

#include "core/backend.h"

extern const struct rp__backend rp__ib_backend;

#endif
