/* Owns the process's settings: a layer of values for each origin, under `mutex`, and a copy of each
 * effective number, which is read without it. */
#include "config/store.h"

#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/api.h"
#include "base/sleep.h"
#include "base/thread.h"

#define PREFIX "RDMAPROXY_"
#define VARIABLE_MAX 80
/* An unknown variable this close to a setting is misspelt; any other is not meant for us. */
#define MISSPELLING_DISTANCE 2

/* No other lock is taken under this one, so anything may read a setting, and fork may wait for it.
 */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__setting_layer layers[RP_ORIGIN_API + 1];
static char file_path[PATH_MAX];
static char file_label[RP_TEXT_MAX - sizeof(":4294967295")];
static bool file_named_by_api;
static bool environment_checked;

static atomic_bool loaded;
static _Atomic uint64_t numbers[RP__SETTING_COUNT];

static void unlock(void)
{
    rp__unlock_uncancellable(&mutex);
}

static void set_up(void)
{
    for (enum rp__setting setting = 0; setting < RP__SETTING_COUNT; setting++)
        rp__setting_parse(setting, rp__span_of(rp__setting_declaration(setting)->default_value),
                          &layers[RP_ORIGIN_DEFAULT].values[setting]);
    static struct rp__fork_hook hook = {.mutex = &mutex};
    rp__on_fork(&hook);
}

static void lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    rp__lock_uncancellable(&mutex);
}

static rp_origin origin_of(enum rp__setting setting)
{
    rp_origin origin = RP_ORIGIN_API;
    while (origin > RP_ORIGIN_DEFAULT && !layers[origin].values[setting].set)
        origin--;
    return origin;
}

static const struct rp__setting_value *effective(enum rp__setting setting)
{
    return &layers[origin_of(setting)].values[setting];
}

static void publish(void)
{
    for (enum rp__setting setting = 0; setting < RP__SETTING_COUNT; setting++)
        numbers[setting] = effective(setting)->number;
    atomic_store(&loaded, true);
}

static void write_variable(struct rp__writer *writer, const char *name)
{
    rp__write(writer, PREFIX);
    rp__write_upper(writer, name);
}

/* An empty variable counts as unset, and a set-user-ID program sees none. */
static const char *variable(const char *name)
{
    const char *value = secure_getenv(name);
    return value != NULL && value[0] != '\0' ? value : NULL;
}

static rp_status read_environment(struct rp__setting_layer *layer)
{
    for (enum rp__setting setting = 0; setting < RP__SETTING_COUNT; setting++) {
        char name[VARIABLE_MAX];
        struct rp__writer writer = rp__writer_on(name, sizeof(name));
        write_variable(&writer, rp__setting_declaration(setting)->name);
        const char *text = variable(name);
        layer->values[setting].set = false;
        if (text != NULL && rp__setting_parse(setting, rp__span_trim(rp__span_of(text)),
                                              &layer->values[setting]) != RP_OK)
            return rp_fail(RP_ERR_CONFIG, "%s: %s", name, rp_last_error());
    }
    return RP_OK;
}

static void find_misspelt_variables(struct rp__warnings *warnings)
{
    for (char **entry = environ; entry != NULL && *entry != NULL; entry++) {
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
            continue;
        struct rp__span rest = rp__span_of(*entry);
        const struct rp__span name = rp__span_cut(&rest, "=");
        struct rp__nearest nearest = rp__setting_nearest(name);
        rp__nearest_offer(&nearest, "config");
        if (nearest.distance == 0 || nearest.distance > MISSPELLING_DISTANCE)
            continue;
        char meant[VARIABLE_MAX];
        struct rp__writer writer = rp__writer_on(meant, sizeof(meant));
        write_variable(&writer, nearest.word);
        rp__warn(warnings, "ignored the unknown variable %.*s; the nearest is %s",
                 RP__SPAN_SHOWN(name), meant);
    }
}

static rp_status check_values(rp_status (*check)(enum rp__setting, const char *), const char *path,
                              const struct rp__setting_layer *file,
                              const struct rp__setting_layer *environment)
{
    for (enum rp__setting setting = 0; setting < RP__SETTING_COUNT; setting++) {
        const char *name = rp__setting_declaration(setting)->name;
        const struct rp__setting_value *value = &environment->values[setting];
        if (value->set && check(setting, value->text) != RP_OK) {
            char source[VARIABLE_MAX];
            struct rp__writer writer = rp__writer_on(source, sizeof(source));
            write_variable(&writer, name);
            return rp_fail(RP_ERR_CONFIG, "%s: %s: %s", source, name, rp_last_error());
        }
        value = &file->values[setting];
        if (value->set && check(setting, value->text) != RP_OK)
            return rp_fail(RP_ERR_CONFIG, "%s:%" PRIu32 ": %s: %s", rp__path_shown(path),
                           value->line, name, rp_last_error());
    }
    return RP_OK;
}

static rp_status read_locked(struct rp__settings_source source, struct rp__warnings *warnings)
{
    static struct rp__setting_layer file;
    static struct rp__setting_layer environment;
    const char *path = source.path != NULL ? source.path : variable(PREFIX "CONFIG");
    path = path != NULL ? path : "";
    const bool keeps_file = !source.again && (file_named_by_api || strcmp(path, file_path) == 0);

    RP__TRY(read_environment(&environment));
    if (!keeps_file) {
        memset(&file, 0, sizeof(file));
        if (path[0] != '\0')
            RP__TRY(rp__setting_file_read(path, &file, warnings));
    }
    if (source.check != NULL)
        RP__TRY(check_values(source.check, keeps_file ? file_path : path,
                             keeps_file ? &layers[RP_ORIGIN_FILE] : &file, &environment));
    if (!keeps_file) {
        layers[RP_ORIGIN_FILE] = file;
        snprintf(file_path, sizeof(file_path), "%s", path);
        rp__copy_printable(file_label, sizeof(file_label), path);
        file_named_by_api = source.path != NULL;
    }
    layers[RP_ORIGIN_ENVIRONMENT] = environment;
    if (source.again || !environment_checked)
        find_misspelt_variables(warnings);
    environment_checked = true;
    return RP_OK;
}

rp_status rp__settings_read(struct rp__settings_source source, struct rp__warnings *warnings)
{
    warnings->count = 0;
    lock();
    const rp_status status = read_locked(source, warnings);
    publish();
    unlock();
    if (warnings->count > RP__WARNINGS_KEPT)
        snprintf(warnings->texts[RP__WARNINGS_KEPT - 1], RP_TEXT_MAX,
                 "and %" PRIu32 " more warnings", warnings->count - RP__WARNINGS_KEPT + 1);
    warnings->count = status == RP_OK ? RP__MIN(warnings->count, RP__WARNINGS_KEPT) : 0;
    return status;
}

/* A public call has the log read the settings as it begins. This is for code reached otherwise. */
RP__COLD static void read_quietly(void)
{
    struct rp__warnings ignored;
    rp__settings_read((struct rp__settings_source){0}, &ignored);
}

uint64_t rp__setting(enum rp__setting setting)
{
    if (!loaded)
        read_quietly();
    return numbers[setting];
}

void rp__setting_text(enum rp__setting setting, char *buffer, size_t size)
{
    if (!loaded)
        read_quietly();
    struct rp__writer writer = rp__writer_on(buffer, size);
    lock();
    rp__write(&writer, "%s", effective(setting)->text);
    unlock();
}

rp_origin rp__setting_origin(enum rp__setting setting)
{
    lock();
    const rp_origin origin = origin_of(setting);
    unlock();
    return origin;
}

void rp__setting_store(enum rp__setting setting, const struct rp__setting_value *value)
{
    lock();
    layers[RP_ORIGIN_API].values[setting] = *value;
    publish();
    unlock();
}

void rp__setting_describe(enum rp__setting setting, rp_setting_info *info)
{
    const struct rp__setting_declaration *declared = rp__setting_declaration(setting);
    *info = (rp_setting_info){
        .name = declared->name,
        .type = rp__setting_type_word(setting),
        .help = declared->help,
        .default_value = declared->default_value,
    };
    struct rp__writer allowed = rp__writer_on(info->allowed, sizeof(info->allowed));
    struct rp__writer source = rp__writer_on(info->source, sizeof(info->source));
    rp__setting_write_allowed(&allowed, setting);

    lock();
    const struct rp__setting_value *value = effective(setting);
    info->origin = origin_of(setting);
    info->number = value->number;
    memcpy(info->value, value->text, sizeof(info->value));
    if (info->origin == RP_ORIGIN_FILE)
        rp__write(&source, "%s:%" PRIu32, file_label, value->line);
    else if (info->origin == RP_ORIGIN_ENVIRONMENT)
        write_variable(&source, declared->name);
    unlock();
}

const char *rp_setting_name(uint32_t index)
{
    return index < RP__SETTING_COUNT ? rp__setting_declaration(index)->name : NULL;
}

const char *rp_origin_name(rp_origin origin)
{
#define ORIGIN_NAME(name, value, text) [name] = #name,
    static const char *const names[] = {RP_ORIGIN_LIST(ORIGIN_NAME)};
    return (size_t)origin < RP__COUNT(names) ? names[origin] : "unknown";
}
