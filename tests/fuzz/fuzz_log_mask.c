/* A log mask. Whatever is accepted has only known bits, and reads back the same from its names. */
#include <stdlib.h>

#include "config/log_mask.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint32_t mask = 0;
    uint32_t again = 0;
    char text[128];
    struct rp__writer writer = rp__writer_on(text, sizeof(text));
    if (!rp__log_mask_parse((struct rp__span){(const char *)data, size}, &mask))
        return 0;
    rp__log_mask_write(&writer, mask);
    if (mask > RP__LOG_ALL || !rp__log_mask_parse(rp__span_of(text), &again) || again != mask)
        abort();
    return 0;
}
