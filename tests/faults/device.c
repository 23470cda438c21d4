/* Faults of a whole device: its port, its presence, its silence and its delays. */
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "faults.h"

#define DELAY_MS 30

static const rp_qp_attr impatient = {.tuning = {.ack_timeout_us = 4000, .retries = 2}};

/* The count of active ports, or -1 if the device is not listed. */
static int listed_ports(const char *name)
{
    rp_device_entry entries[64];
    const int count = expect_ok(rp_device_list(entries, (int)COUNT_OF(entries)));
    for (int i = 0; i < count && i < (int)COUNT_OF(entries); i++) {
        if (strcmp(entries[i].name, name) == 0)
            return (int)entries[i].active_ports;
    }
    return -1;
}

static void work_fails_both_ways(const struct link *link)
{
    link_post(link, &link->local, 1, RP_OP_WRITE);
    link_post(link, &link->local, 2, RP_OP_WRITE);
    link_post(link, &link->remote, 3, RP_OP_WRITE);
    expect_sent(&link->local, 1, RP_WC_RETRY_EXC_ERR);
    expect_sent(&link->local, 2, RP_WC_FLUSH_ERR);
    expect_sent(&link->remote, 3, RP_WC_RETRY_EXC_ERR);
    expect_intact(&link->local_buffer);
    expect_intact(&link->remote_buffer);
}

static void port_goes_down_and_up(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, impatient);
    inject((rp_fault){.kind = RP_FAULT_PORT_DOWN});
    inject((rp_fault){.kind = RP_FAULT_PORT_DOWN});
    next_event(RP_EVENT_PORT_ERR);
    expect_equal(port_state(side_here()->device), RP_PORT_DOWN);
    expect_equal(listed_ports(device_name()), 0);
    work_fails_both_ways(&link);

    rp_device *second = NULL;
    expect_ok(rp_device_open(device_name(), NULL, &second));
    keep(KEPT_DEVICE, second);
    expect_equal(port_state(second), RP_PORT_DOWN);

    inject((rp_fault){.kind = RP_FAULT_PORT_UP});
    next_event(RP_EVENT_PORT_ACTIVE);
    expect_equal(port_state(second), RP_PORT_ACTIVE);
    expect_equal(listed_ports(device_name()), 1);
    expect_state(&link.local, RP_QP_ERROR);
    const struct link fresh = link_create(NULL, (rp_qp_attr){0});
    expect_link_works(&fresh);
}

static void work_outlasts_a_short_outage(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    expect_link_works(&link);
    const int64_t start = now_ms();
    inject((rp_fault){.kind = RP_FAULT_PORT_DOWN, .duration_us = DELAY_MS * 1000});
    expect_link_works(&link);
    expect(now_ms() - start >= DELAY_MS);
    next_event(RP_EVENT_PORT_ERR);
    next_event(RP_EVENT_PORT_ACTIVE);
}

static void later_fault_replaces_a_duration(const void *unused)
{
    (void)unused;
    inject((rp_fault){.kind = RP_FAULT_PORT_DOWN, .duration_us = 10000});
    inject((rp_fault){.kind = RP_FAULT_PORT_DOWN});
    sleep_us(30000);
    expect_equal(port_state(side_here()->device), RP_PORT_DOWN);
    rp_fault_clear(device_name());
    expect_equal(port_state(side_here()->device), RP_PORT_ACTIVE);
    start_over(); /* how many events there were depends on how quick the second fault was */
}

static void silence_tells_nobody(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, impatient);
    inject((rp_fault){.kind = RP_FAULT_SILENCE});
    expect_equal(port_state(side_here()->device), RP_PORT_ACTIVE);
    work_fails_both_ways(&link);
    expect_no_event(side_peer());
    inject((rp_fault){.kind = RP_FAULT_RESUME});
    const struct link fresh = link_create(NULL, (rp_qp_attr){0});
    expect_link_works(&fresh);
}

static void silent_listener_lets_a_connect_time_out(const void *unused)
{
    (void)unused;
    char address[RP_ADDRESS_MAX];
    rp_request *request = NULL;
    rp_listener *listener = side_listen(side_here(), address);
    const struct end client = end_create(side_peer(), NULL, (rp_qp_attr){0});
    inject((rp_fault){.kind = RP_FAULT_SILENCE});
    expect_status(end_connect(&client, address, (rp_conn_attr){.timeout_ms = 50}), RP_ERR_TIMEOUT);
    expect_status(rp_listener_wait(listener, &request, 0), RP_ERR_AGAIN);
    start_over();
}

static void expect_presence(rp_event_queue *watcher, rp_event_type type, const char *name)
{
    rp_event event;
    expect_ok(rp_event_wait(watcher, &event, PATIENCE_MS));
    expect_equal(event.type, type);
    expect(event.device == NULL && strcmp(event.device_name, name) == 0);
}

static void device_is_removed_and_returns(const void *unused)
{
    (void)unused;
    const rp_device_info info = side_here()->info;
    const struct end local = end_create(side_here(), NULL, (rp_qp_attr){0});
    const struct end remote = end_create(side_peer(), NULL, (rp_qp_attr){0});
    const struct buffer buffer =
        buffer_create(side_here(), local.pd, MEMORY_ALLOCATED, KIB, ACCESS_ALL);
    rp_event_queue *watcher = NULL;
    rp_device *device = NULL;
    rp_pd *pd = NULL;
    post_receive(&local, 1, buffer_sge(&buffer, 0, 64));
    ends_connect_managed(&local, &remote);
    expect_ok(rp_event_queue_create(NULL, &watcher));
    expect_ok(rp_event_queue_watch(watcher, NULL));

    inject((rp_fault){.kind = RP_FAULT_REMOVE});
    expect_presence(watcher, RP_EVENT_DEVICE_REMOVED, info.name);
    expect_received(&local, 1, RP_WC_FLUSH_ERR);
    expect_event(side_peer(), RP_EVENT_DISCONNECTED);
    uint32_t removals = 0;
    for (rp_event event; rp_event_wait(rp_device_events(side_here()->device), &event, 0) == RP_OK;)
        removals += event.type == RP_EVENT_DEVICE_REMOVED && event.fatal;
    expect_equal(removals, 1);
    expect_status(rp_pd_create(side_here()->device, &pd), RP_ERR_DEVICE_LOST);
    expect_status(rp_device_open(info.name, NULL, &device), RP_ERR_NO_DEVICE);
    expect_mention("injected");
    expect_equal(listed_ports(info.name), -1);

    inject((rp_fault){.kind = RP_FAULT_RESTORE});
    expect_presence(watcher, RP_EVENT_DEVICE_ADDED, info.name);
    expect_ok(rp_event_queue_destroy(watcher));
    expect_status(rp_pd_create(side_here()->device, &pd), RP_ERR_DEVICE_LOST);
    start_over();
    const struct link fresh = link_create(NULL, (rp_qp_attr){0});
    expect_link_works(&fresh);
}

static void one_device_fails_alone(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    rp_fault fault = {.size = sizeof(fault), .kind = RP_FAULT_REMOVE};
    rp_device *other = NULL;
    rp_event event;
    expect_ok(rp_device_open("shm1", NULL, &other));
    keep(KEPT_DEVICE, other);
    expect_ok(rp_fault_inject("shm1", &fault));
    expect_ok(rp_event_wait(rp_device_events(other), &event, 0));
    expect_equal(event.type, RP_EVENT_DEVICE_REMOVED);
    fault.kind = RP_FAULT_FAIL_WORK;
    expect_ok(rp_fault_inject("shm1", &fault));
    expect_link_works(&link);
    fault.qp = link.local.qp;
    expect_status(rp_fault_inject("shm1", &fault), RP_ERR_INVALID);
}

static void completions_are_delayed(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    inject((rp_fault){.kind = RP_FAULT_DELAY_COMPLETIONS, .delay_us = DELAY_MS * 1000});
    const int64_t start = now_ms();
    expect_link_works(&link);
    expect(now_ms() - start >= DELAY_MS);
    inject((rp_fault){.kind = RP_FAULT_DELAY_COMPLETIONS, .delay_us = UINT32_MAX});
    inject((rp_fault){.kind = RP_FAULT_DELAY_COMPLETIONS});
    expect_link_works(&link);
}

static void reads_are_delayed(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    inject((rp_fault){.kind = RP_FAULT_DELAY_READS, .delay_us = DELAY_MS * 1000});
    const int64_t start = now_ms();
    link_post(&link, &link.local, 1, RP_OP_READ);
    expect_sent(&link.local, 1, RP_WC_SUCCESS);
    expect(now_ms() - start >= DELAY_MS);
    expect_copied(&link.local_buffer, 0, &link.remote_buffer, 0, 64);
}

static void forked_child_starts_healthy(const void *unused)
{
    (void)unused;
    inject((rp_fault){.kind = RP_FAULT_PORT_DOWN});
    next_event(RP_EVENT_PORT_ERR);
    const pid_t child = fork();
    if (child == 0)
        _exit(listed_ports(device_name()) != 1);
    int status = -1;
    expect(waitpid(child, &status, 0) == child);
    expect_equal(status, 0);
    expect_equal(listed_ports(device_name()), 0);
}

void add_device_cases(void)
{
    ADD_CASE("device", port_goes_down_and_up);
    ADD_CASE("device", work_outlasts_a_short_outage);
    ADD_CASE("device", later_fault_replaces_a_duration);
    ADD_CASE("device", silence_tells_nobody);
    ADD_CASE("device", silent_listener_lets_a_connect_time_out);
    ADD_CASE("device", device_is_removed_and_returns);
    ADD_CASE("device", one_device_fails_alone);
    ADD_CASE("device", completions_are_delayed);
    ADD_CASE("device", reads_are_delayed);
    ADD_CASE("device", forked_child_starts_healthy);
}
