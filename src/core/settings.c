/* The public calls on settings. src/config keeps the values; these calls also bring the log and
 * the injected faults into line with them. */
#include "core/settings.h"

#include "base/api.h"
#include "config/store.h"
#include "core/backend.h"
#include "log/log.h"

static rp_status load(const char *path, bool again, rp_settings_warning warning, void *context)
{
    struct rp__warnings warnings;
    const struct rp__settings_source source = {path, again, rp__judge_setting};
    const rp_status status = rp__settings_read(source, &warnings);
    rp__log_follow_settings(warning == NULL ? &warnings : NULL);
    for (uint32_t i = 0; warning != NULL && i < warnings.count; i++)
        warning(warnings.texts[i], context);
    return status;
}

rp_status rp__settings_load(void)
{
    return load(NULL, false, NULL, NULL);
}

rp_status rp_settings_load(const char *path, rp_settings_warning warning, void *context)
{
    /* Tracing the entry would load the settings first, and print their warnings twice. */
    rp_status status = load(path, true, warning, context);
    if (status == RP_OK)
        status = rp__faults.follow_setting();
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
    if (rp__judge_setting(setting, value.text) != RP_OK)
        return rp_fail(RP_ERR_CONFIG, "%s: %s", rp_setting_name(setting), rp_last_error());
    rp__setting_store(setting, &value);
    rp__log_follow_settings(NULL);
    return setting == RP__SETTING_FAULTS ? rp__faults.follow_setting() : RP_OK;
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
    rp_setting_info found;
    rp__setting_describe(setting, &found);
    return RP__WRITE_INFO(rp_setting_info, info, &found);
}

rp_status rp_setting_query(const char *name, rp_setting_info *info)
{
    return RP__TRACED(query_setting(name, info));
}
