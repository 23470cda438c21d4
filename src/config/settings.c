/* The layers of settings, and which one wins. */
#include "config/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/api.h"
#include "config/setting_file.h"
#include "log/data.h"
#include "log/log.h"
#include "soft/fault/fault.h"

#define PREFIX "RDMAPROXY_"
#define VARIABLE_MAX 80
/* An unknown variable this close to a setting is a slip; any other is someone else's. */
#define SLIP_DISTANCE 2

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

static void lock_for_fork(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

static void set_up(void)
{
    for (enum rp__setting setting = 0; setting < RP__SETTING_COUNT; setting++)
        rp__setting_parse(setting, rp__span_of(rp__setting_declaration(setting)->default_value),
                          &layers[RP_ORIGIN_DEFAULT].values[setting]);
    pthread_atfork(lock_for_fork, unlock, unlock);
}

static void lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&mutex);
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
        atomic_store_explicit(&numbers[setting], effective(setting)->number, memory_order_relaxed);
    const uint32_t log_mask = (uint32_t)effective(RP__SETTING_LOG)->number;
    __atomic_store_n(&rp_log_gate, log_mask, __ATOMIC_RELAXED);
    rp__log_data_follow(log_mask);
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

static void find_slips_in_environment(struct rp__warnings *warnings)
{
    for (char **entry = environ; entry != NULL && *entry != NULL; entry++) {
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0)
            continue;
        struct rp__span rest = rp__span_of(*entry);
        const struct rp__span name = rp__span_cut(&rest, "=");
        struct rp__nearest nearest = rp__setting_nearest(name);
        rp__nearest_offer(&nearest, "config");
        if (nearest.distance == 0 || nearest.distance > SLIP_DISTANCE)
            continue;
        char meant[VARIABLE_MAX];
        struct rp__writer writer = rp__writer_on(meant, sizeof(meant));
        write_variable(&writer, nearest.word);
        rp__warn(warnings, "ignored the unknown variable %.*s; the nearest is %s",
                 RP__SPAN_SHOWN(name), meant);
    }
}

/* A null path keeps the file that is loaded, and an empty one drops it. */
static rp_status load_locked(const char *path, struct rp__warnings *warnings)
{
    static struct rp__setting_layer file;
    static struct rp__setting_layer environment;
    RP__TRY(read_environment(&environment));
    if (path != NULL) {
        memset(&file, 0, sizeof(file));
        if (path[0] != '\0')
            RP__TRY(rp__setting_file_read(path, &file, warnings));
        layers[RP_ORIGIN_FILE] = file;
        snprintf(file_path, sizeof(file_path), "%s", path);
        rp__copy_printable(file_label, sizeof(file_label), path);
    }
    layers[RP_ORIGIN_ENVIRONMENT] = environment;
    if (!environment_checked)
        find_slips_in_environment(warnings);
    environment_checked = true;
    return RP_OK;
}

/* With `again`, the file is read even if it is loaded already. */
static rp_status load(const char *named, bool again, rp_settings_warning warning, void *context)
{
    struct rp__warnings warnings;
    warnings.count = 0;
    const char *path = named != NULL ? named : variable(PREFIX "CONFIG");
    path = path != NULL ? path : "";

    lock();
    if (again)
        environment_checked = false;
    else if (file_named_by_api || strcmp(path, file_path) == 0)
        path = NULL;
    const rp_status status = load_locked(path, &warnings);
    if (status == RP_OK && again)
        file_named_by_api = named != NULL;
    publish();
    const bool mask_chosen = origin_of(RP__SETTING_LOG) != RP_ORIGIN_DEFAULT;
    unlock();
    if (status != RP_OK)
        return status;

    if (warnings.count > RP__WARNINGS_KEPT)
        snprintf(warnings.texts[RP__WARNINGS_KEPT - 1], RP_TEXT_MAX,
                 "and %" PRIu32 " more warnings", warnings.count - RP__WARNINGS_KEPT + 1);
    for (uint32_t i = 0; i < RP__MIN(warnings.count, RP__WARNINGS_KEPT); i++) {
        if (warning != NULL)
            warning(warnings.texts[i], context);
        else if (!mask_chosen || RP_LOG_ENABLED(RP_LOG_WARN)) /* the slip may be in "log" itself */
            rp__log_regardless(RP_LOG_WARN, "rp_settings_load", warnings.texts[i]);
    }
    return RP_OK;
}

rp_status rp__settings_load(void)
{
    return load(NULL, false, NULL, NULL);
}

void rp__settings_ensure(void)
{
    if (RP__LIKELY(atomic_load(&loaded)))
        return;
    const int saved_errno = errno;
    const struct rp__saved_error sentence = rp__save_error();
    if (rp__settings_load() != RP_OK)
        rp_fail(RP_OK, "%s", sentence.text);
    errno = saved_errno;
}

uint64_t rp__setting(enum rp__setting setting)
{
    rp__settings_ensure();
    return atomic_load_explicit(&numbers[setting], memory_order_relaxed);
}

void rp__setting_text(enum rp__setting setting, char *buffer, size_t size)
{
    rp__settings_ensure();
    struct rp__writer writer = rp__writer_on(buffer, size);
    lock();
    rp__write(&writer, "%s", effective(setting)->text);
    unlock();
}

rp_status rp_settings_load(const char *path, rp_settings_warning warning, void *context)
{
    /* Tracing the entry would load the settings first, and print their warnings twice. */
    rp_status status = load(path, true, warning, context);
    if (status == RP_OK)
        status = rp__fault_follow_setting();
    return RP__TRACED(status);
}

static rp_status find_setting(const char *name, enum rp__setting *setting)
{
    RP__REQUIRE(name);
    const struct rp__span wanted = rp__span_of(name);
    *setting = rp__setting_find(wanted);
    if (*setting != RP__SETTING_COUNT)
        return RP_OK;
    rp_fail(RP_ERR_NOT_FOUND, "there is no setting \"%.*s\"; the nearest is %s",
            RP__SPAN_SHOWN(wanted), rp__setting_nearest(wanted).word);
    return RP_ERR_NOT_FOUND;
}

static rp_status set_setting(const char *name, const char *text)
{
    enum rp__setting setting = 0;
    struct rp__setting_value value = {.set = false};
    RP__TRY(find_setting(name, &setting));
    if (text != NULL)
        RP__TRY(rp__setting_parse(setting, rp__span_of(text), &value));
    rp__settings_ensure();
    lock();
    layers[RP_ORIGIN_API].values[setting] = value;
    publish();
    unlock();
    return setting == RP__SETTING_FAULTS ? rp__fault_follow_setting() : RP_OK;
}

rp_status rp_setting_set(const char *name, const char *value)
{
    return RP__TRACED(set_setting(name, value));
}

static rp_status query_setting(const char *name, rp_setting_info *info)
{
    RP__REQUIRE(info);
    enum rp__setting setting = 0;
    RP__TRY(find_setting(name, &setting));
    const struct rp__setting_declaration *declared = rp__setting_declaration(setting);
    rp_setting_info found = {
        .name = declared->name,
        .type = rp__setting_type_word(setting),
        .help = declared->help,
        .default_value = declared->default_value,
    };
    struct rp__writer allowed = rp__writer_on(found.allowed, sizeof(found.allowed));
    struct rp__writer source = rp__writer_on(found.source, sizeof(found.source));
    rp__setting_write_allowed(&allowed, setting);

    rp__settings_ensure();
    lock();
    const struct rp__setting_value *value = effective(setting);
    found.origin = origin_of(setting);
    found.number = value->number;
    memcpy(found.value, value->text, sizeof(found.value));
    if (found.origin == RP_ORIGIN_FILE)
        rp__write(&source, "%s:%" PRIu32, file_label, value->line);
    else if (found.origin == RP_ORIGIN_ENVIRONMENT)
        write_variable(&source, declared->name);
    unlock();
    return RP__WRITE_INFO(rp_setting_info, info, &found);
}

rp_status rp_setting_query(const char *name, rp_setting_info *info)
{
    return RP__TRACED(query_setting(name, info));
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
