/* Faults as text. Whatever is accepted must be a fault that rp_fault_inject() would take. */
#include <stdlib.h>

#include "soft/fault/spec.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct rp__fault_specs specs;
    if (rp__fault_specs_parse((struct rp__span){(const char *)data, size}, &specs) != RP_OK)
        return 0;
    for (const struct rp__fault_spec *spec = specs.specs; spec < specs.specs + specs.count;
         spec++) {
        if (rp__fault_check(&spec->fault) != RP_OK ||
            (spec->device[0] != '\0' && rp__fault_check_device(spec->device) != RP_OK))
            abort();
    }
    return 0;
}
