#include "config/setting_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/api.h"
#include "base/fd.h"
#include "config/log_mask.h"

#define PATH_SHOWN_MAX 200
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

static const struct alias {
    const char *name;
    enum rp__setting setting;
    const char *unit;
} aliases[] = {
#define SETTING(...)
#define ALIAS(name, id, unit) {name, RP__SETTING_##id, unit},
#include "config/settings.def"
};

/* The options of mpxyd.conf. Those that are neither settings nor aliases have no meaning here. */
static const char mpxyd_options[] =
    "log_file log_level lock_file scif_port_id scif_listen_qlen mcm_affinity mcm_affinity_base_mic "
    "mcm_affinity_base_hca mcm_op_poll mcm_depth mcm_rw_signal_rate mcm_rr_signal_rate "
    "mcm_rr_max_pending mcm_wr_max mcm_wc_max max_message_mb buffer_pool_mb buffer_pool_shared "
    "buffer_alignment buffer_segment_size buffer_inline_threshold mcm_ib_inline proxy_tx_depth "
    "proxy_rx_depth mcm_req_timeout_ms mcm_rep_timeout_ms mcm_retry_count mcm_eager_completion "
    "mcm_proxy_in mcm_mic0_mss mcm_mic1_mss mcm_counters mcm_perf_profile";

struct reader {
    const char *path;
    uint32_t line;
    struct rp__setting_layer *layer;
    struct rp__warnings *warnings;
    uint32_t ignored_count;
    struct rp__writer ignored; /* the names of the first few */
};

void rp__warn(struct rp__warnings *warnings, const char *format, ...)
{
    if (warnings->count++ >= RP__WARNINGS_KEPT)
        return;
    char raw[RP_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof(raw), format, arguments);
    va_end(arguments);
    rp__copy_printable(warnings->texts[warnings->count - 1], RP_TEXT_MAX, raw);
}

const char *rp__path_shown(const char *path)
{
    return path + strlen(path) - RP__MIN(strlen(path), PATH_SHOWN_MAX);
}

static bool is_mpxyd_option(struct rp__span name)
{
    for (struct rp__span rest = rp__span_of(mpxyd_options); rest.length != 0;) {
        const struct rp__span option = rp__span_cut(&rest, " ");
        if (option.length == name.length && strncasecmp(option.at, name.at, name.length) == 0)
            return true;
    }
    return false;
}

static bool starts_with_blank(struct rp__span text)
{
    return rp__span_trim(text).at != text.at;
}

static bool ends_with_blank(struct rp__span text)
{
    const struct rp__span trimmed = rp__span_trim(text);
    return trimmed.at + trimmed.length != text.at + text.length;
}

/* The value in what follows the name and any '=': without quotes, comment and outer blanks. */
static rp_status extract_value(struct rp__span text, struct rp__span *value)
{
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};
    text = rp__span_trim(text);
    for (size_t i = 0; i < RP__COUNT(quotes); i++) {
        if (!rp__span_take(&text, quotes[i][0]))
            continue;
        const char *end = memmem(text.at, text.length, quotes[i][1], strlen(quotes[i][1]));
        if (end == NULL)
            return rp_fail(RP_ERR_CONFIG, "the closing quote is missing");
        *value = (struct rp__span){text.at, (size_t)(end - text.at)};
        text = rp__span_trim(rp__span_skip(text, value->length + strlen(quotes[i][1])));
        if (text.length != 0 && text.at[0] != '#')
            return rp_fail(RP_ERR_CONFIG, "only a comment may follow the closing quote");
        return RP_OK;
    }
    for (size_t i = 0; i < text.length; i++) {
        if (text.at[i] == '#' && (i == 0 || ends_with_blank((struct rp__span){text.at, i})))
            text.length = i;
    }
    *value = rp__span_trim(text);
    return RP_OK;
}

static rp_status assign(struct reader *reader, enum rp__setting setting, struct rp__span text)
{
    struct rp__setting_value *value = &reader->layer->values[setting];
    const struct rp__setting_value earlier = *value;
    RP__TRY(rp__setting_parse(setting, text, value));
    value->line = reader->line;
    if (earlier.set && strcmp(earlier.text, value->text) != 0)
        rp__warn(reader->warnings, "%s:%" PRIu32 ": %s overrides its value on line %" PRIu32,
                 reader->path, reader->line, rp__setting_declaration(setting)->name, earlier.line);
    return RP_OK;
}

/* Reads the value as mpxyd does: one word, a number in a fixed unit, and a mask as C writes it. */
static rp_status assign_alias(struct reader *reader, const struct alias *alias,
                              struct rp__span text)
{
    const struct rp__span word = rp__span_cut(&text, " \t");
    char spelled[RP_SETTING_VALUE_MAX + 1];
    struct rp__writer writer = rp__writer_on(spelled, sizeof(spelled));
    rp__write(&writer, "%.*s", (int)word.length, word.at);
    if (word.length != 0 && strspn(spelled, "0123456789") == word.length)
        rp__write(&writer, "%s", alias->unit);
    if (alias->setting == RP__SETTING_LOG) {
        char *end = NULL;
        const unsigned long long mask = strtoull(spelled, &end, 0);
        if (*end == '\0')
            snprintf(spelled, sizeof(spelled), "%llu", mask & RP__LOG_ALL);
    }
    if (assign(reader, alias->setting, rp__span_of(spelled)) != RP_OK)
        return rp_fail(RP_ERR_CONFIG, "%s: %s", alias->name, rp_last_error());
    return RP_OK;
}

static void skip_unknown(struct reader *reader, struct rp__span name)
{
    if (!is_mpxyd_option(name)) {
        rp__warn(reader->warnings,
                 "%s:%" PRIu32 ": ignored the unknown setting \"%.*s\"; the nearest is %s",
                 reader->path, reader->line, RP__SPAN_SHOWN(name), rp__setting_nearest(name).word);
        return;
    }
    reader->ignored_count++;
    if (reader->ignored.length + 32 < reader->ignored.size)
        rp__write(&reader->ignored, " %.*s", RP__SPAN_SHOWN(name));
    else if (reader->ignored.buffer[reader->ignored.length - 1] != '.')
        rp__write(&reader->ignored, " ...");
}

static rp_status read_line(struct reader *reader, struct rp__span line)
{
    if (memchr(line.at, '\0', line.length) != NULL)
        return rp_fail(RP_ERR_CONFIG, "this is not plain text; save the file as UTF-8");
    if (line.length == 0 || line.at[0] == '#')
        return RP_OK;
    struct rp__span name = {line.at, 0};
    while (name.length < line.length && strchr(NAME_CHARACTERS, line.at[name.length]) != NULL)
        name.length++;
    const struct rp__span after_name = rp__span_skip(line, name.length);
    struct rp__span rest = rp__span_trim(after_name);
    if (name.length == 0 ||
        !(rp__span_take(&rest, "=") || rest.length == 0 || starts_with_blank(after_name)))
        return rp_fail(RP_ERR_CONFIG, "expected \"name value\" or \"name = value\", not \"%.*s\"",
                       RP__SPAN_SHOWN(line));

    const enum rp__setting setting = rp__setting_find(name);
    const struct alias *alias = aliases;
    while (alias < aliases + RP__COUNT(aliases) && !rp__span_is(name, alias->name))
        alias++;
    if (setting == RP__SETTING_COUNT && alias == aliases + RP__COUNT(aliases)) {
        skip_unknown(reader, name);
        return RP_OK;
    }
    struct rp__span value = rest;
    if (extract_value(rest, &value) != RP_OK)
        return rp_fail(RP_ERR_CONFIG, "%.*s: %s", RP__SPAN_SHOWN(name), rp_last_error());
    return setting != RP__SETTING_COUNT ? assign(reader, setting, value)
                                        : assign_alias(reader, alias, value);
}

rp_status rp__setting_file_parse(const char *path, struct rp__span text,
                                 struct rp__setting_layer *layer, struct rp__warnings *warnings)
{
    char ignored[RP_TEXT_MAX / 2];
    struct reader reader = {
        .path = rp__path_shown(path),
        .layer = layer,
        .warnings = warnings,
        .ignored = rp__writer_on(ignored, sizeof(ignored)),
    };
    while (text.length != 0) {
        const struct rp__span line = rp__span_cut(&text, "\r\n");
        if (text.length != 0 && text.at[-1] == '\r')
            rp__span_take(&text, "\n");
        reader.line++;
        if (read_line(&reader, rp__span_trim(line)) != RP_OK)
            return rp_fail(RP_ERR_CONFIG, "%s:%" PRIu32 ": %s", reader.path, reader.line,
                           rp_last_error());
    }
    if (reader.ignored_count != 0)
        rp__warn(warnings, "%s: ignored %" PRIu32 " mpxyd option%s with no meaning here:%s",
                 reader.path, reader.ignored_count, reader.ignored_count == 1 ? "" : "s", ignored);
    return RP_OK;
}

/* Returns the length, or -1 with errno set. */
static ssize_t read_whole(const char *path, char *buffer, size_t size)
{
    int fd = rp__fd_adopt(open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY));
    if (fd < 0)
        return -1;
    size_t length = 0;
    ssize_t got = 0;
    do {
        got = read(fd, buffer + length, size - length);
        length += (size_t)RP__MAX(got, 0);
    } while ((got > 0 && length < size) || (got < 0 && errno == EINTR));
    rp__fd_close(&fd);
    return got < 0 ? -1 : (ssize_t)length;
}

rp_status rp__setting_file_read(const char *path, struct rp__setting_layer *layer,
                                struct rp__warnings *warnings)
{
    char *buffer = malloc(RP__SETTING_FILE_MAX + 1);
    if (buffer == NULL)
        return rp__fail_errno(ENOMEM, "cannot read the settings file %s", path);
    const ssize_t length = read_whole(path, buffer, RP__SETTING_FILE_MAX + 1);
    rp_status status = RP_ERR_CONFIG;
    if (length < 0)
        rp__fail_errno(errno, "cannot read the settings file %s", path);
    else if (length > RP__SETTING_FILE_MAX)
        rp_fail(status, "%s is larger than a settings file may be, which is %s", path,
                rp__size_text(RP__SETTING_FILE_MAX).text);
    else
        status = rp__setting_file_parse(path, (struct rp__span){buffer, (size_t)length}, layer,
                                        warnings);
    free(buffer);
    return status;
}
