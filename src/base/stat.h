/* Answering `rdmaproxy stat --pid`. Devices and hubs register as sources. One thread asks each of
 * them to describe itself, whenever a reader connects. It never waits for the reader.
 *
 * This module owns that thread, its socket and the list of sources. Call it with no lock held. */
#ifndef RP_BASE_STAT_H
#define RP_BASE_STAT_H

#include <rdmaproxy/counters.h>

#include "base/list.h"

struct rp__snapshot;

struct rp__stat_source {
    /* Runs on the thread, with no lock held. It should hold its own locks only briefly. */
    void (*describe)(struct rp__stat_source *source, struct rp__snapshot *snapshot);
    uint64_t serial; /* from 1, in the order of adding */
    struct rp__list node;
};

void rp__stat_add(struct rp__stat_source *source);
/* Starts the thread, unless it runs. It ends when the last source is removed. */
rp_status rp__stat_serve(void);
/* Waits until the source is not being described. Harmless if it was never added. */
void rp__stat_remove(struct rp__stat_source *source);

/* Begins a record, to which the next four add fields. */
void rp__snapshot_record(struct rp__snapshot *snapshot, const char *kind);
void rp__snapshot_text(struct rp__snapshot *snapshot, const char *name, const char *value);
void rp__snapshot_hex(struct rp__snapshot *snapshot, const char *name, uint64_t value);
void rp__snapshot_number(struct rp__snapshot *snapshot, const char *name, uint64_t value);
/* As everywhere, a counter whose name starts with "objects." may also fall. */
void rp__snapshot_counter(struct rp__snapshot *snapshot, const char *name, uint64_t value);

#endif
