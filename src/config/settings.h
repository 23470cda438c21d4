/* Reading settings inside the library. All of this is thread-safe. */
#ifndef RP_CONFIG_SETTINGS_H
#define RP_CONFIG_SETTINGS_H

#include <rdmaproxy/settings.h>

#define RP__TEXT_SETTING_MAX (RP_SETTING_VALUE_MAX - 1)

enum rp__setting {
#define SETTING(id, ...) RP__SETTING_##id,
#define ALIAS(...)
#include "config/settings.def"
    RP__SETTING_COUNT
};

/* Nanoseconds, bytes, 0 or 1, or RP_SETTING_AUTO. Takes no lock once the settings are loaded. */
uint64_t rp__setting(enum rp__setting setting);
/* Cut to fit; RP_SETTING_VALUE_MAX is always enough. */
void rp__setting_text(enum rp__setting setting, char *buffer, size_t size);

#endif
