/* Reading a settings file. docs/settings.md defines the format. */
#ifndef RP_CONFIG_SETTING_FILE_H
#define RP_CONFIG_SETTING_FILE_H

#include "config/setting_value.h"

#define RP__SETTING_FILE_MAX (1U << 20)
#define RP__WARNINGS_KEPT 16

/* Warnings are collected, because they can be logged only once the settings are unlocked. */
struct rp__warnings {
    uint32_t count; /* including those that were not kept */
    char texts[RP__WARNINGS_KEPT][RP_TEXT_MAX];
};

void rp__warn(struct rp__warnings *warnings, const char *format, ...) RP__PRINTF(2, 3);

/* The end of a long path, so that it leaves room in a message for the line and the cause. */
const char *rp__path_shown(const char *path);

/* Both add to `layer`, and may have added part of the file when they fail. */
rp_status rp__setting_file_parse(const char *path, struct rp__span text,
                                 struct rp__setting_layer *layer, struct rp__warnings *warnings);
rp_status rp__setting_file_read(const char *path, struct rp__setting_layer *layer,
                                struct rp__warnings *warnings);

#endif
