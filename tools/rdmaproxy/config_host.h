/* Tries the settings that name something on this host: devices, interfaces, files and folders. */
#ifndef RP_TOOL_CONFIG_HOST_H
#define RP_TOOL_CONFIG_HOST_H

#include <rdmaproxy/rdmaproxy.h>

/* Gives a warning for each loaded setting that could not be used here and now. It opens the devices
 * that such settings affect, creates no file that lasts, and leaves the settings as they were. */
void config_try_on_host(rp_settings_warning warning, void *context);

#endif
