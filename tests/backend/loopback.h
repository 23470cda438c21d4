#ifndef RP_TESTS_BACKEND_LOOPBACK_H
#define RP_TESTS_BACKEND_LOOPBACK_H

#include "core/backend.h"

extern const struct rp__backend loopback_backend;

#endif
