/* What is known about each setting, and how its value is read and written. */
#ifndef RP_CONFIG_SETTING_VALUE_H
#define RP_CONFIG_SETTING_VALUE_H

#include "base/text.h"
#include "config/settings.h"

enum rp__setting_type {
    RP__TYPE_BOOLEAN,
    RP__TYPE_NUMBER,
    RP__TYPE_SIZE,
    RP__TYPE_TIME,
    RP__TYPE_TEXT,
    RP__TYPE_LOG_MASK,
    RP__TYPE_FAULTS,
    RP__TYPE_NETWORKS,
    RP__TYPE_PORTS,
};

struct rp__setting_declaration {
    const char *name;
    enum rp__setting_type type;
    const char *default_value;
    uint64_t least;
    uint64_t most;
    const char *help;
};

struct rp__setting_value {
    bool set;
    uint32_t line; /* in the settings file */
    uint64_t number;
    char text[RP_SETTING_VALUE_MAX]; /* the plainest spelling */
};

/* What one origin says. */
struct rp__setting_layer {
    struct rp__setting_value values[RP__SETTING_COUNT];
};

const struct rp__setting_declaration *rp__setting_declaration(enum rp__setting setting);
/* The name may start with "rdmaproxy_". RP__SETTING_COUNT if there is none. */
enum rp__setting rp__setting_find(struct rp__span name);
struct rp__nearest rp__setting_nearest(struct rp__span name);

/* A failure leaves `value` as it was, and its message starts with the setting's name. A
 * grammar that belongs to a device, as that of FAULTS does, is not checked here. */
rp_status rp__setting_parse(enum rp__setting setting, struct rp__span text,
                            struct rp__setting_value *value);
const char *rp__setting_type_word(enum rp__setting setting);
void rp__setting_write_allowed(struct rp__writer *writer, enum rp__setting setting);

#endif
