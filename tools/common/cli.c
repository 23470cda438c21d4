#include "common/cli.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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

/* Returns what follows the digits, or null if there are none or too many. */
static const char *take_digits(const char *text, uint64_t *value)
{
    char *rest = NULL;
    if (!isdigit((unsigned char)text[0]))
        return NULL;
    errno = 0;
    *value = strtoull(text, &rest, 10);
    return errno == 0 ? rest : NULL;
}

bool cli_number(const char *option, const char *text, uint64_t least, uint64_t most,
                uint64_t *value)
{
    uint64_t number = 0;
    const char *rest = take_digits(text, &number);
    if (rest == NULL || *rest != '\0' || number < least || number > most) {
        cli_usage("%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", option,
                  least, most, text);
        return false;
    }
    *value = number;
    return true;
}

/* The power of two that a unit stands for, or -1. */
static int unit_shift(const char *unit)
{
    static const char prefixes[] = "kmgt";
    if (*unit == '\0' || strcasecmp(unit, "b") == 0)
        return 0;
    const char *prefix = strchr(prefixes, tolower((unsigned char)*unit++));
    if (prefix == NULL ||
        (*unit != '\0' && strcasecmp(unit, "b") != 0 && strcasecmp(unit, "ib") != 0))
        return -1;
    return 10 * (int)(prefix - prefixes + 1);
}

bool cli_size(const char *option, const char *text, uint64_t least, uint64_t most, uint64_t *value)
{
    uint64_t number = 0;
    const char *unit = take_digits(text, &number);
    const int shift = unit == NULL ? -1 : unit_shift(unit);
    if (shift < 0 || number > most >> shift || number << shift < least) {
        cli_usage("%s takes a size from %" PRIu64 " to %" PRIu64
                  " bytes, such as 4096 or 64K, not \"%s\"",
                  option, least, most, text);
        return false;
    }
    *value = number << shift;
    return true;
}

int cli_finish(int code)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return cli_fail("cannot write to standard output");
    return code;
}
