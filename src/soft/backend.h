/* The software device, over each link. */
#ifndef RP_SOFT_BACKEND_H
#define RP_SOFT_BACKEND_H

#include "core/backend.h"

extern const struct rp__backend rp__shm_backend;
extern const struct rp__backend rp__scif_backend;
extern const struct rp__backend rp__tcp_backend;

#endif
