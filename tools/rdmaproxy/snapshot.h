/* Fetching a process's snapshot, and splitting it into records. The process may be another user's,
 * so nothing that it sends is trusted: names are checked, and values are made printable. */
#ifndef RP_TOOLS_SNAPSHOT_H
#define RP_TOOLS_SNAPSHOT_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/stat_protocol.h"

struct field {
    const char *name; /* lower-case letters, digits, '_' and '.' */
    enum rp__stat_type type;
    const char *text; /* of a number too */
    uint64_t number;
};

struct record {
    const char *kind;
    const struct field *fields;
    size_t field_count;
    unsigned copy; /* from 0; each copy of the library in a process numbers its own handles */
};

struct snapshot {
    struct record *records;
    size_t record_count;
    struct field *fields;
    char *text;
};

/* Returns a cli_exit, having complained unless it is CLI_DONE. Free the snapshot either way. */
int snapshot_fetch(pid_t pid, struct snapshot *snapshot);
void snapshot_free(struct snapshot *snapshot);

/* Null if the record has no such field. */
const struct field *record_find(const struct record *record, const char *name);

#endif
