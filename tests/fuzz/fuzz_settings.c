/* A settings file. Whatever is accepted must read back the same from its plainest spelling. */
#include <stdlib.h>
#include <string.h>

#include "config/setting_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct rp__setting_layer layer;
    static struct rp__warnings warnings;
    for (size_t i = 0; i < RP__SETTING_COUNT; i++)
        layer.values[i].set = false;
    warnings.count = 0;
    if (rp__setting_file_parse("file", (struct rp__span){(const char *)data, size}, &layer,
                               &warnings) != RP_OK &&
        strncmp(rp_last_error(), "file:", strlen("file:")) != 0)
        abort();
    for (enum rp__setting setting = 0; setting < RP__SETTING_COUNT; setting++) {
        const struct rp__setting_value *value = &layer.values[setting];
        struct rp__setting_value again;
        if (value->set && (rp__setting_parse(setting, rp__span_of(value->text), &again) != RP_OK ||
                           again.number != value->number || strcmp(again.text, value->text) != 0))
            abort();
    }
    return 0;
}
