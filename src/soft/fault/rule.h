/* The faults that wait for their trigger. A lock of their own, under which no other is taken, lets
 * the data path count matches. Only fault.c adds and drops them, one call at a time. */
#ifndef RP_SOFT_FAULT_RULE_H
#define RP_SOFT_FAULT_RULE_H

#include "soft/fault/target.h"

#define RP__FAULT_RULES_MAX 256

struct rp__fault_rule {
    struct rp__fault_target *target;
    rp_fault fault;                     /* its handles may dangle */
    struct rp__fault_selector selector; /* the objects that get an event */
    struct rp__fault_selector requests; /* whose requests count */
};

/* Makes the rules ready for use, and empty: once, and again in a forked child. */
void rp__fault_rules_reset(void);
rp_status rp__fault_rules_add(const struct rp__fault_rule *rule);
/* Drops a target's rules; with a device, only those that name its objects. */
void rp__fault_rules_drop(const struct rp__fault_target *target, const rp_device *device);

/* Copies out the rule that fell due first, if any is due. */
bool rp__fault_rules_take_due(uint64_t now_ns, struct rp__fault_rule *due);

struct rp__fault_pending {
    bool waiting;
    bool counts_work;
    uint64_t next_ns;
};
struct rp__fault_pending rp__fault_rules_pending(const struct rp__fault_target *target);

/* Sleeps until the deadline, or until the count of changes is no longer `seen`. */
uint64_t rp__fault_rules_changes(void);
void rp__fault_rules_sleep(uint64_t seen, uint64_t deadline_ns);
void rp__fault_rules_wake(void);

#endif
