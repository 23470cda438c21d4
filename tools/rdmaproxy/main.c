/* The rdmaproxy program: picks a subcommand. */
#include <stdio.h>
#include <string.h>

#include <rdmaproxy/rdmaproxy.h>

#include "commands.h"
#include "common/cli.h"

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", run_main, "run an unmodified verbs program on a device"},
    {"info", info_main, "list devices, ports and limits"},
    {"perf", perf_main, "measure latency and bandwidth"},
    {"watch", watch_main, "print device and port events as they come"},
    {"config", config_main, "print each setting and where its value came from"},
    {"stat", stat_main, "look into a running process, or at the proxy daemon's clients"},
};

#define COMMAND_COUNT (sizeof commands / sizeof commands[0])

static void print_help(FILE *out)
{
    fputs("Usage: rdmaproxy COMMAND [OPTION]...\n"
          "       rdmaproxy --help | --version\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COMMAND_COUNT; i++)
        fprintf(out, "  %-8s%s\n", commands[i].name, commands[i].summary);
    fputs("\n'rdmaproxy COMMAND --help' describes a command.\n"
          "Exit status: 0 done, 1 failed, 2 wrong usage.\n",
          out);
}

static int run_command(int argc, char **argv)
{
    static char full_name[32];
    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        if (strcmp(argv[0], commands[i].name) == 0) {
            snprintf(full_name, sizeof full_name, "rdmaproxy %s", commands[i].name);
            cli_set_name(full_name);
            return commands[i].run(argc, argv);
        }
    }
    return cli_usage("unknown %s \"%s\"", argv[0][0] == '-' ? "option" : "command", argv[0]);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_help(stderr);
        return CLI_USAGE;
    }
    const char *word = argv[1];
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        print_help(stdout);
        return cli_finish(CLI_DONE);
    }
    if (strcmp(word, "--version") == 0 || strcmp(word, "-V") == 0) {
        printf("rdmaproxy %s\n", rp_version());
        return cli_finish(CLI_DONE);
    }
    return cli_finish(run_command(argc - 1, argv + 1));
}
