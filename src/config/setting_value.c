#include "config/setting_value.h"

#include <inttypes.h>
#include <string.h>

#include <rdmaproxy/device.h>

#include "base/network.h"
#include "base/quantity.h"
#include "config/log_mask.h"

static const struct rp__setting_declaration declarations[] = {
#define SETTING(id, name, type, default_value, least, most, help) \
    {name, RP__TYPE_##type, default_value, least, most, help},
#define ALIAS(...)
#include "config/settings.def"
};

static const struct type {
    const char *word;
    enum rp__measure measure;
} types[] = {
    [RP__TYPE_BOOLEAN] = {.word = "boolean"},
    [RP__TYPE_NUMBER] = {"number", RP__MEASURE_NUMBER},
    [RP__TYPE_SIZE] = {"size", RP__MEASURE_BYTES},
    [RP__TYPE_TIME] = {"time", RP__MEASURE_NS},
    [RP__TYPE_TEXT] = {.word = "text"},
    [RP__TYPE_LOG_MASK] = {.word = "log mask"},
    [RP__TYPE_FAULTS] = {.word = "faults"},
    [RP__TYPE_NETWORKS] = {.word = "networks"},
    [RP__TYPE_PORTS] = {.word = "ports"},
};

const struct rp__setting_declaration *rp__setting_declaration(enum rp__setting setting)
{
    return &declarations[setting];
}

const char *rp__setting_type_word(enum rp__setting setting)
{
    return types[declarations[setting].type].word;
}

enum rp__setting rp__setting_find(struct rp__span name)
{
    enum rp__setting setting = 0;
    rp__span_take(&name, "rdmaproxy_");
    while (setting < RP__SETTING_COUNT && !rp__span_is(name, declarations[setting].name))
        setting++;
    return setting;
}

struct rp__nearest rp__setting_nearest(struct rp__span name)
{
    rp__span_take(&name, "rdmaproxy_");
    struct rp__nearest nearest = {.wanted = name};
    for (size_t i = 0; i < RP__SETTING_COUNT; i++)
        rp__nearest_offer(&nearest, declarations[i].name);
    return nearest;
}

static bool takes_auto(const struct rp__setting_declaration *declared)
{
    return strcmp(declared->default_value, "auto") == 0;
}

void rp__setting_write_allowed(struct rp__writer *writer, enum rp__setting setting)
{
    const struct rp__setting_declaration *declared = &declarations[setting];
    switch (declared->type) {
    case RP__TYPE_BOOLEAN:
        rp__write(writer, "on or off");
        break;
    case RP__TYPE_TEXT:
        rp__write(writer, "%" PRIu64 " to %" PRIu64 " bytes of text", declared->least,
                  RP__MIN(declared->most, RP_SETTING_VALUE_MAX - 1));
        break;
    case RP__TYPE_LOG_MASK:
        rp__write(writer, "0 to %#x, all, or names out of ", RP__LOG_ALL);
        rp__log_mask_write(writer, RP__LOG_ALL);
        break;
    case RP__TYPE_FAULTS:
        rp__write(writer, "up to %d faults, separated by semicolons", (int)declared->most);
        break;
    case RP__TYPE_NETWORKS:
        rp__write(writer, "up to %d networks such as 10.0.0.0/8 or fd00::/8, separated by commas",
                  RP__NETWORKS_MAX);
        break;
    case RP__TYPE_PORTS:
        rp__write(writer, "a port, or a range such as 7000-7099");
        break;
    default:
        rp__quantity_write(writer, types[declared->type].measure, declared->least);
        rp__write(writer, " to ");
        rp__quantity_write(writer, types[declared->type].measure, declared->most);
        rp__write(writer, "%s", takes_auto(declared) ? ", or auto" : "");
    }
}

static bool parse_boolean(struct rp__span text, uint64_t *number, struct rp__writer *plain)
{
    static const char *const words[] = {"off", "on", "no", "yes", "false", "true", "0", "1"};
    for (size_t i = 0; i < RP__COUNT(words); i++) {
        if (rp__span_is(text, words[i])) {
            *number = i % 2;
            rp__write(plain, "%s", words[*number]);
            return true;
        }
    }
    return false;
}

static bool parse_quantity(const struct rp__setting_declaration *declared, struct rp__span text,
                           uint64_t *number, struct rp__writer *plain)
{
    const enum rp__measure measure = types[declared->type].measure;
    if (takes_auto(declared) && rp__span_is(text, "auto")) {
        *number = RP_SETTING_AUTO;
        rp__write(plain, "auto");
        return true;
    }
    if (!rp__quantity_parse(measure, text, number))
        return false;
    rp__quantity_write(plain, measure, *number);
    return *number >= declared->least && *number <= declared->most;
}

static bool parse_text(struct rp__span text, uint64_t least, uint64_t most,
                       struct rp__writer *plain)
{
    if (text.length < least || text.length > most || text.length >= plain->size)
        return false;
    for (size_t i = 0; i < text.length; i++) {
        if (((unsigned char)text.at[i] < ' ' && text.at[i] != '\t') || text.at[i] == '\x7f')
            return false;
    }
    rp__write(plain, "%.*s", (int)text.length, text.at);
    return true;
}

static bool parse_typed(const struct rp__setting_declaration *declared, struct rp__span text,
                        struct rp__setting_value *value)
{
    struct rp__writer plain = rp__writer_on(value->text, sizeof(value->text));
    uint32_t mask = 0;
    switch (declared->type) {
    case RP__TYPE_BOOLEAN:
        return parse_boolean(rp__span_trim(text), &value->number, &plain);
    case RP__TYPE_TEXT:
        return parse_text(text, declared->least, declared->most, &plain);
    case RP__TYPE_FAULTS:
        return parse_text(text, 0, RP_SETTING_VALUE_MAX - 1, &plain);
    case RP__TYPE_NETWORKS:
        return rp__networks_parse(text, &(struct rp__networks){0}) &&
               parse_text(text, 0, RP_SETTING_VALUE_MAX - 1, &plain);
    case RP__TYPE_PORTS:
        return rp__port_range_parse(text, &(struct rp__port_range){0}) &&
               parse_text(text, 0, RP_SETTING_VALUE_MAX - 1, &plain);
    case RP__TYPE_LOG_MASK:
        if (!rp__log_mask_parse(text, &mask))
            return false;
        rp__log_mask_write(&plain, mask);
        value->number = mask;
        return true;
    default:
        return parse_quantity(declared, rp__span_trim(text), &value->number, &plain);
    }
}

rp_status rp__setting_parse(enum rp__setting setting, struct rp__span text,
                            struct rp__setting_value *value)
{
    const struct rp__setting_declaration *declared = &declarations[setting];
    struct rp__setting_value parsed = {.set = true};
    if (!parse_typed(declared, text, &parsed)) {
        char allowed[RP_TEXT_MAX];
        struct rp__writer writer = rp__writer_on(allowed, sizeof(allowed));
        rp__setting_write_allowed(&writer, setting);
        return rp_fail(RP_ERR_CONFIG, "%s cannot be \"%.*s\": it takes %s%s", declared->name,
                       RP__SPAN_SHOWN(text), allowed,
                       declared->type == RP__TYPE_TIME ? ", with a unit (ns, us, ms, s, min, h)"
                                                       : "");
    }
    *value = parsed;
    return RP_OK;
}
