/* Changing and describing the process's settings. These calls are thread-safe and log nothing: the
 * caller passes on the warnings, and tells the log and the faults of the change. */
#ifndef RP_CONFIG_STORE_H
#define RP_CONFIG_STORE_H

#include "config/setting_file.h"

struct rp__settings_source {
    const char *path; /* null for $RDMAPROXY_CONFIG */
    bool again;       /* read the file even if it is loaded already */
    /* Judges each value whose grammar belongs to a device, and passes any other. May be null. */
    rp_status (*check)(enum rp__setting setting, const char *text);
};

/* Takes in the environment as it is now, and the file. A failure changes no value. */
rp_status rp__settings_read(struct rp__settings_source source, struct rp__warnings *warnings);
/* Sets the value whose origin is the API; one that is not `set` withdraws it. */
void rp__setting_store(enum rp__setting setting, const struct rp__setting_value *value);
/* Fills in all but `size`. */
void rp__setting_describe(enum rp__setting setting, rp_setting_info *info);
rp_origin rp__setting_origin(enum rp__setting setting);

#endif
