/* The list of backends. It has a file to itself so that a test can link its own instead. */
#include "core/backend.h"

const struct rp__backend *const rp__backends[] = {
    NULL,
};
