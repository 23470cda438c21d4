/* Exit codes, complaints and option values, the same in every program. */
#ifndef RP_TOOLS_CLI_H
#define RP_TOOLS_CLI_H

#include <stdbool.h>
#include <stdint.h>

enum cli_exit { CLI_DONE = 0, CLI_FAILED = 1, CLI_USAGE = 2 };

/* What complaints start with, such as "rdmaproxy perf". The text must last. */
void cli_set_name(const char *name);

/* Each prints one complaint on stderr, and returns CLI_FAILED or CLI_USAGE. */
int cli_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
int cli_usage(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* For '?' or ':' from getopt_long(), whose option string starts with ':'. Returns CLI_USAGE. */
int cli_bad_option(int result, char **argv);

/* Each complains, naming the option and the range, before it returns false. */
bool cli_number(const char *option, const char *text, uint64_t least, uint64_t most,
                uint64_t *value);
/* Also takes K, M, G or T (powers of 1024) in either case, and B or iB after them. */
bool cli_size(const char *option, const char *text, uint64_t least, uint64_t most, uint64_t *value);

/* Flushes stdout. Returns `code`, or CLI_FAILED if output was lost. */
int cli_finish(int code);

#endif
