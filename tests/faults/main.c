#include "faults.h"

#define CASES_MAX 96

struct fault_case {
    void (*run)(const void *argument);
    const void *argument;
};

struct link link_create(rp_pd *pd, rp_qp_attr attr)
{
    struct link link = {
        .local = end_create(side_here(), pd, attr),
        .remote = end_create(side_peer(), NULL, (rp_qp_attr){.tuning = attr.tuning}),
    };
    link.local_buffer =
        buffer_create(side_here(), link.local.pd, MEMORY_ALLOCATED, KIB, ACCESS_ALL);
    link.remote_buffer =
        buffer_create(side_peer(), link.remote.pd, MEMORY_ALLOCATED, KIB, ACCESS_ALL);
    ends_connect(&link.local, &link.remote);
    return link;
}

void link_post(const struct link *link, const struct end *from, uint64_t id, rp_opcode opcode)
{
    const bool outward = from == &link->local;
    struct work work = work_create(
        id, opcode, buffer_sge(outward ? &link->local_buffer : &link->remote_buffer, 0, 64));
    if (opcode != RP_OP_SEND)
        work_aim(&work, outward ? &link->remote_buffer : &link->local_buffer, 0);
    post_send(from, work);
}

void expect_link_works(const struct link *link)
{
    link_post(link, &link->local, 99, RP_OP_WRITE);
    expect_sent(&link->local, 99, RP_WC_SUCCESS);
    expect_copied(&link->remote_buffer, 0, &link->local_buffer, 0, 64);
}

const char *device_name(void)
{
    return side_here()->info.name;
}

void inject(rp_fault fault)
{
    fault.size = sizeof(fault);
    expect_ok(rp_fault_inject(device_name(), &fault));
}

rp_event next_event(rp_event_type type)
{
    rp_event event;
    expect_ok(rp_event_wait(rp_device_events(side_here()->device), &event, PATIENCE_MS));
    compare_result(HERE, "event", rp_event_type_name(event.type), rp_event_type_name(type));
    return event;
}

rp_port_state port_state(rp_device *device)
{
    rp_port_info info = {.size = sizeof(info)};
    expect_ok(rp_port_query(device, 1, &info));
    return info.state;
}

void start_over(void)
{
    sides_clear();
    sides_abandon();
}

static void run_healthy(const void *argument)
{
    const struct fault_case *test = argument;
    rp_event event;
    rp_setting_set("faults", NULL);
    rp_fault_clear(NULL);
    while (rp_event_wait(rp_device_events(side_here()->device), &event, 0) == RP_OK)
        continue;
    test->run(test->argument);
    if (rp_event_wait(rp_device_events(side_here()->device), &event, QUIET_MS) == RP_OK)
        fail_at(HERE, "an event was left over: %s", event.text);
    rp_fault_clear(NULL);
}

void add_case(const char *name, void (*run)(const void *argument), const void *argument)
{
    static struct fault_case cases[CASES_MAX];
    static size_t count;
    expect(count < CASES_MAX);
    cases[count] = (struct fault_case){run, argument};
    suite_add(name, run_healthy, &cases[count++]);
}

static void add_cases(void)
{
    add_event_cases();
    add_device_cases();
    add_trigger_cases();
    add_counter_cases();
}

static const char *no_quirks(const char *case_name, const char *result)
{
    (void)case_name;
    (void)result;
    return NULL;
}

int main(int argc, char **argv)
{
    static const struct suite suite = {"faults", no_quirks, add_cases};
    return suite_main(&suite, argc, argv);
}
