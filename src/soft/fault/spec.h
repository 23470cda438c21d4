/* Which faults make sense, and how they are written as text. */
#ifndef RP_SOFT_FAULT_SPEC_H
#define RP_SOFT_FAULT_SPEC_H

#include <rdmaproxy/fault.h>

#include "base/text.h"
#include "core/object.h"

#define RP__FAULT_SPECS_MAX 16

struct rp__fault_spec {
    char device[RP_NAME_MAX]; /* empty for every software device */
    rp_fault fault;
};

struct rp__fault_specs {
    uint32_t count;
    struct rp__fault_spec specs[RP__FAULT_SPECS_MAX];
};

/* Reads `[DEVICE:]KIND[=ARGUMENT][,KEY=VALUE]...`, any number of times with ';' between. */
rp_status rp__fault_specs_parse(struct rp__span text, struct rp__fault_specs *specs);

rp_status rp__fault_check(const rp_fault *fault);
rp_status rp__fault_check_device(const char *name);

/* Whether the fault's trigger counts send-queue requests. */
bool rp__fault_counts_work(const rp_fault *fault);
/* The kind of object that an event is about; RP__KIND_COUNT for a port or the device. */
enum rp__kind rp__fault_event_subject(rp_event_type type);
/* The kind that ends a lasting fault; 0 if it is not one. */
rp_fault_kind rp__fault_undoing(rp_fault_kind kind);

#endif
