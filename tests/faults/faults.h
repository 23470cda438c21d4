/* What the cases share. Faults apply to this process's device; the peer only sees what follows. */
#ifndef RP_TESTS_FAULTS_H
#define RP_TESTS_FAULTS_H

#include "support/end.h"
#include "support/suite.h"

/* The case starts with a healthy device, and must leave no event untaken. */
void add_case(const char *name, void (*run)(const void *argument), const void *argument);
#define ADD_CASE(area, run) add_case(area "." #run, run, NULL)

void add_event_cases(void);
void add_device_cases(void);
void add_trigger_cases(void);
void add_counter_cases(void);

struct link {
    struct end local;
    struct end remote;
    struct buffer local_buffer;
    struct buffer remote_buffer;
};

/* Two QPs connected from endpoints, so that no connection event mixes in. `attr` is the local
 * one's, and its tuning is for both. */
struct link link_create(rp_pd *pd, rp_qp_attr attr);
/* Posts one signalled 64-byte request, from either end to the other. */
void link_post(const struct link *link, const struct end *from, uint64_t id, rp_opcode opcode);
/* A write goes through. */
void expect_link_works(const struct link *link);

const char *device_name(void);
void inject(rp_fault fault);
/* The next event of this process's device, port events included. */
rp_event next_event(rp_event_type type);
rp_port_state port_state(rp_device *device);
/* Releases everything, as a program does after losing its device. The next use opens it again. */
void start_over(void);

#endif
