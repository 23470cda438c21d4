#include "common/cli.h"

#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/quantity.h"

static const char *program_name = "rdmaproxy";

void cli_set_name(const char *name)
{
    program_name = name;
}

__attribute__((format(printf, 1, 0))) static void complain(const char *format, va_list arguments)
{
    char text[2048];
    vsnprintf(text, sizeof text, format, arguments);
    for (char *c = text; *c != '\0'; c++) {
        if (iscntrl((unsigned char)*c))
            *c = '?';
    }
    fflush(stdout);
    fprintf(stderr, "%s: %s\n", program_name, text);
}

int cli_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    return CLI_FAILED;
}

int cli_usage(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    fprintf(stderr, "Try '%s --help'.\n", program_name);
    return CLI_USAGE;
}

int cli_bad_option(int result, char **argv)
{
    const char *word = argv[optind - 1];
    if (result == ':')
        return cli_usage("%s needs a value", word);
    if (strncmp(word, "--", 2) != 0 && optopt > 0 && optopt < 128)
        return cli_usage("unknown option -%c", optopt);
    return cli_usage("unknown option %s", word);
}

static bool parse(enum rp__measure measure, const char *text, uint64_t least, uint64_t most,
                  uint64_t *value)
{
    uint64_t number = 0;
    if (!rp__quantity_parse(measure, rp__span_of(text), &number) || number < least || number > most)
        return false;
    *value = number;
    return true;
}

bool cli_number(const char *option, const char *text, uint64_t least, uint64_t most,
                uint64_t *value)
{
    if (parse(RP__MEASURE_NUMBER, text, least, most, value))
        return true;
    cli_usage("%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", option, least,
              most, text);
    return false;
}

bool cli_size(const char *option, const char *text, uint64_t least, uint64_t most, uint64_t *value)
{
    if (parse(RP__MEASURE_BYTES, text, least, most, value))
        return true;
    cli_usage("%s takes a size from %" PRIu64 " to %" PRIu64
              " bytes, such as 4096 or 64K, not \"%s\"",
              option, least, most, text);
    return false;
}

int cli_finish(int code)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return cli_fail("cannot write to standard output");
    return code;
}
