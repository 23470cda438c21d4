/* Reading settings inside the library. All of this is thread-safe. */
#ifndef RP_CONFIG_SETTINGS_H
#define RP_CONFIG_SETTINGS_H

#include <rdmaproxy/settings.h>

#include "config/daemon_setting_list.h"
#include "config/setting_list.h"

#define RP__SETTING_ENUMERATOR(id, ...) RP__SETTING_##id,
#define RP__SETTINGS(X) RP__LIBRARY_SETTINGS(X) RP__DAEMON_SETTINGS(X)

enum rp__setting { RP__SETTINGS(RP__SETTING_ENUMERATOR) RP__SETTING_COUNT };

/* Takes in the environment as it is now, and the file that it names unless that is loaded already.
 * After a failure the values stay as they were. */
rp_status rp__settings_load(void);
/* The first load, for callers that cannot fail. The next rp__settings_load() reports any error. */
void rp__settings_ensure(void);

/* Nanoseconds, bytes, 0 or 1, or RP_SETTING_AUTO. Takes no lock once the settings are loaded. */
uint64_t rp__setting(enum rp__setting setting);
/* Cut to fit; RP_SETTING_VALUE_MAX is always enough. */
void rp__setting_text(enum rp__setting setting, char *buffer, size_t size);

#endif
