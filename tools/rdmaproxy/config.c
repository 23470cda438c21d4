/* rdmaproxy config: each setting's effective value, and where it came from. */
#include <getopt.h>
#include <stdio.h>
#include <string.h>

#include <rdmaproxy/rdmaproxy.h>

#include "commands.h"
#include "common/cli.h"
#include "common/json.h"
#include "config_host.h"
#include "proxy/server/config.h"

#define WARNINGS_MAX 32

static const char help[] =
    "Usage: rdmaproxy config [FILE] [-v] [--json]\n"
    "Prints each setting's effective value and where it came from, as a settings file.\n"
    "FILE takes the place of $RDMAPROXY_CONFIG. A bad value gives exit status 1.\n"
    "A device, interface or file that cannot be used on this host gives a warning.\n\n"
    "  -v, --verbose  also print each setting's meaning, range and default\n"
    "      --json     print all of that as one JSON object\n";

struct warnings {
    size_t count;
    char texts[WARNINGS_MAX][RP_TEXT_MAX];
};

static void note_warning(const char *text, void *context)
{
    struct warnings *warnings = context;
    fprintf(stderr, "rdmaproxy config: warning: %s\n", text);
    if (warnings->count < WARNINGS_MAX)
        snprintf(warnings->texts[warnings->count++], RP_TEXT_MAX, "%s", text);
}

static bool query_at(uint32_t index, rp_setting_info *info)
{
    const char *name = rp_setting_name(index);
    info->size = sizeof(*info);
    return name != NULL && rp_setting_query(name, info) == RP_OK;
}

static const char *origin_word(rp_origin origin)
{
#define ORIGIN_WORD(name, value, text) [name] = text,
    static const char *const words[] = {RP_ORIGIN_LIST(ORIGIN_WORD)};
    return words[origin];
}

/* What a value needs around it to read back the same. */
static const char *quote_for(const char *value)
{
    bool plain = value[0] != '\0';
    for (const char *c = value; *c != '\0'; c++)
        plain &= *c > ' ' && *c <= '~' && strchr("#\"'", *c) == NULL;
    return plain ? "" : strchr(value, '"') == NULL ? "\"" : strchr(value, '\'') == NULL ? "'" : "";
}

static void print_text(bool verbose)
{
    rp_setting_info info;
    for (uint32_t i = 0; query_at(i, &info); i++) {
        const char *quote = quote_for(info.value);
        if (verbose)
            printf("%s# %s\n# %s; default \"%s\"\n", i != 0 ? "\n" : "", info.help, info.allowed,
                   info.default_value);
        const int width = printf("%-26s = %s%s%s", info.name, quote, info.value, quote);
        printf("%*s # %s%s%s\n", width < 44 ? 44 - width : 0, "", origin_word(info.origin),
               info.source[0] != '\0' ? " " : "", info.source);
    }
}

static void print_json(const struct warnings *warnings)
{
    struct json json = json_begin(stdout);
    rp_setting_info info;
    json_array(&json, "settings");
    for (uint32_t i = 0; query_at(i, &info); i++) {
        json_object(&json, NULL);
        json_string(&json, "name", info.name);
        json_string(&json, "value", info.value);
        if (strcmp(info.type, "text") != 0 && strcmp(info.type, "faults") != 0 &&
            info.number != RP_SETTING_AUTO)
            json_uint(&json, "number", info.number);
        json_string(&json, "origin", origin_word(info.origin));
        json_string(&json, "source", info.source[0] != '\0' ? info.source : NULL);
        json_string(&json, "type", info.type);
        json_string(&json, "default", info.default_value);
        json_string(&json, "allowed", info.allowed);
        json_string(&json, "help", info.help);
        json_close(&json);
    }
    json_close(&json);
    json_array(&json, "warnings");
    for (size_t i = 0; i < warnings->count; i++)
        json_string(&json, NULL, warnings->texts[i]);
    json_close(&json);
    json_end(&json);
}

int config_main(int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'},
        {"verbose", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    bool as_json = false;
    bool verbose = false;
    for (int option; (option = getopt_long(argc, argv, ":vh", options, NULL)) != -1;) {
        if (option == 'h') {
            fputs(help, stdout);
            return CLI_DONE;
        }
        if (option != 'j' && option != 'v')
            return cli_bad_option(option, argv);
        *(option == 'j' ? &as_json : &verbose) = true;
    }
    if (argc - optind > 1)
        return cli_usage("expected one file at most, but \"%s\" follows it", argv[optind + 1]);
    if (optind < argc && argv[optind][0] == '\0')
        return cli_usage("the file's name is empty");

    static struct warnings warnings;
    static struct rp__server_config daemon_config;
    if (rp_settings_load(optind < argc ? argv[optind] : NULL, note_warning, &warnings) != RP_OK ||
        rp__server_config_load(&daemon_config) != RP_OK)
        return cli_fail("%s", rp_last_error());
    config_try_on_host(note_warning, &warnings);
    if (as_json)
        print_json(&warnings);
    else
        print_text(verbose);
    return CLI_DONE;
}
