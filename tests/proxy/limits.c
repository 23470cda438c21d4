/* Who gets in, and how much each client may have. */
#include <stdio.h>
#include <unistd.h>

#include "proxy.h"

static const rp_qp_attr plain;

static int open_here(const char *name, rp_device **device)
{
    const rp_status status = rp_device_open(name, NULL, device);
    if (status == RP_OK)
        keep(KEPT_DEVICE, *device);
    return status;
}

static rp_pd *pd_here(void)
{
    rp_device *device = NULL;
    rp_pd *pd = NULL;
    expect_ok(open_here("proxy:shm", &device));
    expect_ok(rp_pd_create(device, &pd));
    keep(KEPT_PD, pd);
    return pd;
}

static void memory_has_a_quota(void)
{
    daemon_start("client_memory 2MiB\n");
    rp_pd *pd = pd_here();
    rp_mr *mr = NULL;
    rp_mr *more = NULL;
    rp_cq *cq = NULL;
    expect_ok(rp_mr_alloc(pd, 2 * MIB, 0, &mr));
    expect_status(rp_mr_alloc(pd, 1, 0, &more), RP_ERR_NO_RESOURCES);
    expect_mention("client_memory");
    expect_status(rp_mr_register(pd, &cq, 1, 0, &more), RP_ERR_NO_RESOURCES);
    expect_status(rp_cq_create(rp_pd_device(pd), NULL, &cq), RP_ERR_NO_RESOURCES);
    expect_ok(rp_mr_alloc(pd_here(), 2 * MIB, 0, &more));
    keep(KEPT_MR, more);
    expect_ok(rp_mr_destroy(mr));
    expect_ok(rp_mr_alloc(pd, 2 * MIB, 0, &mr));
    keep(KEPT_MR, mr);
    expect_equal(daemon_counter("quota_refusals"), 3);
}

static uint32_t allocate_until_refused(rp_pd *pd)
{
    for (uint32_t count = 0;; count++) {
        rp_mr *mr = NULL;
        const rp_status status = rp_mr_alloc(pd, 1, 0, &mr);
        if (status != RP_OK) {
            expect_status(status, RP_ERR_NO_RESOURCES);
            return count;
        }
        keep(KEPT_MR, mr);
    }
}

static void objects_have_a_quota(void)
{
    daemon_start("client_objects 10\n");
    expect_equal(allocate_until_refused(pd_here()), 9);
    expect_mention("client_objects");
    expect_equal(daemon_counter("memfds"), 9);
}

static void regions_cannot_use_up_the_daemons_descriptors(void)
{
    if (over_scif())
        skip_because("the stand-in keeps descriptors for windows, which SCIF does not");
    daemon_start_under("--nofile=400", "");
    const struct pair bystander =
        client_requests(client_spawn(), RP_OP_SEND, MEMORY_ALLOCATED, SMALL, plain);
    expect(allocate_until_refused(pd_here()) > 10);
    expect_mention("quota");
    for (int hog = 0; hog < 3; hog++)
        allocate_until_refused(pd_here());
    expect_mention("RLIMIT_NOFILE");
    expect(daemon_footprint().descriptors < 400 - 400 / 8);
    expect_equal(daemon_counter("clients_now"), 5);
    expect_works(&bystander, 0, SMALL);
}

static void connections_have_a_quota(void)
{
    daemon_start("client_connections 2\n");
    struct side *client = client_spawn();
    char address[RP_ADDRESS_MAX];
    side_listen(client, address);
    const struct end first = end_create(client, NULL, plain);
    const struct end second = end_create(client, NULL, plain);
    const struct end peers[] = {end_create(side_here(), NULL, plain),
                                end_create(side_here(), NULL, plain)};
    ends_connect_managed(&first, &peers[0]);
    expect_status(end_connect(&second, address, (rp_conn_attr){0}), RP_ERR_NO_RESOURCES);
    expect_mention("client_connections");
    expect_status(end_connect(&peers[1], address, (rp_conn_attr){0}), RP_ERR_REJECTED);
    expect_ok(end_disconnect(&peers[0]));
    expect_event(client, RP_EVENT_DISCONNECTED);
    expect_event(side_here(), RP_EVENT_DISCONNECTED);
    ends_connect_managed(&second, &peers[1]);
}

static void qps_connected_by_endpoint_count_as_connections(void)
{
    daemon_start("client_connections 1\n");
    rp_pd *pd = pd_here();
    rp_qp_attr attr = {.size = sizeof attr};
    rp_qp_info info = {.size = sizeof info};
    rp_qp *qps[2];
    expect_ok(rp_cq_create(rp_pd_device(pd), NULL, &attr.send_cq));
    keep(KEPT_CQ, attr.send_cq);
    for (size_t i = 0; i < COUNT_OF(qps); i++) {
        expect_ok(rp_qp_create(pd, &attr, &qps[i]));
        keep(KEPT_QP, qps[i]);
    }
    expect_ok(rp_qp_query(qps[0], &info));
    expect_ok(rp_connect_endpoint(qps[0], &info.local));
    expect_status(rp_connect_endpoint(qps[1], &info.local), RP_ERR_NO_RESOURCES);
    expect_mention("client_connections");
    expect_ok(rp_qp_modify(qps[0], RP_QP_RESET, NULL));
    expect_ok(rp_connect_endpoint(qps[1], &info.local));
}

static void clients_are_limited(void)
{
    static const char *const limits[][2] = {{"max_clients 2\n", "raise max_clients"},
                                            {"max_clients_per_user 2\n", "max_clients_per_user"}};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        daemon_start(limits[i][0]);
        rp_device *device = NULL;
        pd_here();
        pd_here();
        expect_status(open_here("proxy:shm", &device), RP_ERR_NO_RESOURCES);
        expect_mention(limits[i][1]);
        sides_clear();
        daemon_stop();
    }
}

static void only_served_devices_open(void)
{
    static const char *const names[] = {"proxy:shm1", "proxy:", "proxy:proxy:shm"};
    daemon_start("");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        rp_device *device = NULL;
        expect_status(open_here(names[i], &device), RP_ERR_NO_DEVICE);
        expect_mention("it serves shm");
    }
}

static int listen_as_nobody(void *args)
{
    rp_device *device = NULL;
    rp_listener *listener = NULL;
    expect_ok(rp_setting_set("proxy", args));
    expect(geteuid() != 0 || over_scif() || seteuid(65534) == 0);
    expect_ok(open_here("proxy:shm", &device));
    expect(seteuid(getuid()) == 0);
    return rp_listen(device, "127.0.0.1:999", NULL, &listener);
}

static void low_ports_are_for_root(void)
{
    daemon_start("allow_users 65534\n");
    char address[64] = "";
    snprintf(address, sizeof address, "%s", daemon_address());
    expect_status(side_call(side_spawn(), listen_as_nobody, address, sizeof address),
                  RP_ERR_PERMISSION);
    expect_mention("root");
}

static void scif_nodes_must_be_admitted(void)
{
    if (!over_scif())
        skip_because("this run is over the Unix socket");
    static const char *const settings[] = {"allow_nodes 1,2\n", "allow_nodes \"\"\n"};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        daemon_start(settings[i]);
        rp_device *device = NULL;
        expect_status(open_here("proxy:shm", &device), RP_ERR_PERMISSION);
        expect_mention("allow_nodes");
        daemon_stop();
    }
}

const struct proxy_case limits_cases[] = {
    CASE(memory_has_a_quota),
    CASE(objects_have_a_quota),
    CASE(regions_cannot_use_up_the_daemons_descriptors),
    CASE(connections_have_a_quota),
    CASE(qps_connected_by_endpoint_count_as_connections),
    CASE(clients_are_limited),
    CASE(only_served_devices_open),
    CASE(low_ports_are_for_root),
    CASE(scif_nodes_must_be_admitted),
    {0},
};
