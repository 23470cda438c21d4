/* The subcommands. Each gets its own name as argv[0], and returns an exit code. */
#ifndef RP_TOOLS_COMMANDS_H
#define RP_TOOLS_COMMANDS_H

int config_main(int argc, char **argv);
int info_main(int argc, char **argv);
int perf_main(int argc, char **argv);
int run_main(int argc, char **argv);
int stat_main(int argc, char **argv);
int watch_main(int argc, char **argv);

#endif
