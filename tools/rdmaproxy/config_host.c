#include "config_host.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define PROXY_PREFIX "proxy:"

struct sink {
    rp_settings_warning warning;
    void *context;
};

/* False if the setting is empty. */
static bool query(const char *name, rp_setting_info *info)
{
    *info = (rp_setting_info){.size = sizeof(*info)};
    return rp_setting_query(name, info) == RP_OK && info->value[0] != '\0';
}

static void warn(struct sink sink, const rp_setting_info *info, const char *problem)
{
    char text[3 * RP_TEXT_MAX];
    snprintf(text, sizeof(text), "%s: %s: %s", info->source, info->name, problem);
    sink.warning(text, sink.context);
}

static bool opens(const char *name)
{
    rp_device *device = NULL;
    if (rp_device_open(name, NULL, &device) != RP_OK)
        return false;
    rp_device_close(device);
    return true;
}

static void try_device(struct sink sink, const char *setting, const char *device)
{
    rp_setting_info info;
    if (query(setting, &info) && !opens(device))
        warn(sink, &info, rp_last_error());
}

/* One open tries both settings, and its message names the one at fault. */
static void try_tcp(struct sink sink)
{
    rp_setting_info info;
    if ((query("tcp_interface", &info) || query("tcp_key_file", &info)) && !opens("tcp"))
        sink.warning(rp_last_error(), sink.context);
}

static void try_served_devices(struct sink sink)
{
    rp_setting_info info;
    if (!query("serve_devices", &info))
        return;
    char *rest = info.value;
    for (const char *name; (name = strtok_r(rest, ", \t", &rest)) != NULL;) {
        if (strncmp(name, PROXY_PREFIX, strlen(PROXY_PREFIX)) == 0)
            warn(sink, &info, "a daemon lends only its own host's devices, and no proxy: device");
        else if (!opens(name))
            warn(sink, &info, rp_last_error());
    }
}

/* Permissions are not judged, since the file may be meant for another user's process. The log's
 * words, such as "stderr", pass as names of files in the current folder. */
static void try_output_file(struct sink sink, const char *setting)
{
    rp_setting_info info;
    struct stat status;
    if (!query(setting, &info) || info.origin == RP_ORIGIN_DEFAULT)
        return;
    if (stat(info.value, &status) == 0) {
        if (S_ISDIR(status.st_mode))
            warn(sink, &info, "it names a folder; give the name of a file");
    } else if (errno == ENOTDIR || (errno == ENOENT && stat(dirname(info.value), &status) != 0)) {
        warn(sink, &info, "the file's folder does not exist; create it");
    }
}

void config_try_on_host(rp_settings_warning warning, void *context)
{
    /* Opening a device must neither write to the log nor meet an injected fault. */
    static const char *const overrides[][2] = {{"log", "0"}, {"faults", ""}, {"check", "off"}};
    const struct sink sink = {warning, context};
    try_output_file(sink, "log_file");
    try_output_file(sink, "check_file");
    try_output_file(sink, "lock_file");
    for (size_t i = 0; i < COUNT(overrides); i++)
        rp_setting_set(overrides[i][0], overrides[i][1]);
    try_device(sink, "device", NULL);
    try_device(sink, "shm_dir", "shm");
    try_tcp(sink);
    try_served_devices(sink);
    for (size_t i = COUNT(overrides); i-- > 0;)
        rp_setting_set(overrides[i][0], NULL);
}
