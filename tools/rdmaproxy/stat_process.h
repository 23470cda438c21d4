/* rdmaproxy stat --pid: a process's snapshot as tables, as JSON or as Prometheus's text. */
#ifndef RP_TOOLS_STAT_PROCESS_H
#define RP_TOOLS_STAT_PROCESS_H

#include <sys/types.h>

enum stat_format { STAT_TABLE, STAT_JSON, STAT_PROMETHEUS };

/* Returns a cli_exit. */
int stat_process(pid_t pid, enum stat_format format);

#endif
