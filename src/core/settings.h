/* Reloading the settings, for calls that list or open devices. */
#ifndef RP_CORE_SETTINGS_H
#define RP_CORE_SETTINGS_H

#include "config/settings.h"

/* Takes in the environment as it is now, and the file that it names unless that is loaded already.
 * After a failure the values stay as they were. Thread-safe. */
rp_status rp__settings_load(void);

#endif
