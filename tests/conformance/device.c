/* Finding, opening and querying the device, and the order in which objects can go. */
#include "conformance.h"

static void listed_and_described(const struct variant *variant)
{
    (void)variant;
    const rp_device_info *info = &side_here()->info;
    rp_device_entry entries[64];
    const int count = expect_ok(rp_device_list(entries, COUNT_OF(entries)));
    int index = 0;
    while (index < count && strcmp(entries[index].name, info->name) != 0)
        expect(++index < (int)COUNT_OF(entries));
    expect(index < count);
    expect(strcmp(entries[index].backend, info->backend) == 0);
    expect(entries[index].active_ports >= 1);
    expect_equal(rp_device_list(NULL, 0), count);
    expect(strcmp(rp_device_name(side_here()->device), info->name) == 0);
    expect(info->default_port >= 1 && info->default_port <= info->port_count);
    expect(info->max_sge >= 4 && info->max_sge <= RP_MAX_SGE);
    expect(info->max_message_size >= 2 * MIB && info->max_mr_size >= 64 * MIB);
    expect(info->max_pds > 0 && info->max_mrs > 0 && info->max_cqs > 0 && info->max_qps > 0);
}

static void unknown_name(const struct variant *variant)
{
    (void)variant;
    rp_device *device = NULL;
    expect_status(rp_device_open("nonesuch7", NULL, &device), RP_ERR_NO_DEVICE);
    expect_mention("nonesuch7");
    expect(device == NULL);
}

static rp_port_info default_port(void)
{
    rp_port_info port = {.size = sizeof port};
    expect_ok(rp_port_query(side_here()->device, 0, &port));
    return port;
}

static void ports(const struct variant *variant)
{
    (void)variant;
    rp_port_info port = default_port();
    expect_equal(port.state, RP_PORT_ACTIVE);
    expect(port.mtu >= 256 && (port.mtu & (port.mtu - 1)) == 0);
    expect(strcmp(rp_link_layer_name(port.link_layer), "unknown") != 0);
    expect_status(rp_port_query(side_here()->device, side_here()->info.port_count + 1, &port),
                  RP_ERR_NOT_FOUND);
}

static void gid_table(const struct variant *variant)
{
    (void)variant;
    rp_device *device = side_here()->device;
    const rp_gid own = end_create(side_here(), NULL, (rp_qp_attr){0}).info.local.gid;
    const uint32_t count = default_port().gid_count;
    rp_gid gid = {0};
    rp_gid_type type = 0;
    for (uint32_t i = 0; memcmp(&gid, &own, sizeof gid) != 0; i++) {
        expect(i < count);
        const rp_status status = rp_port_gid(device, 0, i, &gid, &type);
        expect(status == RP_OK || status == RP_ERR_NOT_FOUND);
    }
    expect(strcmp(rp_gid_type_name(type), "unknown") != 0);
    expect_status(rp_port_gid(device, 0, count, &gid, NULL), RP_ERR_NOT_FOUND);
}

static void pkey_table(const struct variant *variant)
{
    (void)variant;
    uint16_t pkey;
    if (default_port().pkey_count == 0)
        skip_because("the port has no P_Key table, as on iWARP");
    expect_ok(rp_port_pkey(side_here()->device, 0, 0, &pkey));
    expect_equal(pkey & 0x7fff, 0x7fff);
    expect_status(rp_port_pkey(side_here()->device, 0, default_port().pkey_count, &pkey),
                  RP_ERR_NOT_FOUND);
}

/* Whichever device routes to this host must be able to listen there. */
static void route(const struct variant *variant)
{
    (void)variant;
    rp_device *device;
    rp_listener *listener;
    char address[RP_ADDRESS_MAX];
    test_address(address, 7471);
    const bool is_ip = strpbrk(address, ".[") != NULL;
    expect_status(rp_device_open_route("no port", NULL, &device), RP_ERR_BAD_ADDRESS);
    expect_ok(rp_device_open_route(is_ip ? address : "127.0.0.1:7471", NULL, &device));
    keep(KEPT_DEVICE, device);
    test_address(address, 0);
    expect_ok(rp_listen(device, is_ip ? address : "127.0.0.1:0", NULL, &listener));
    keep(KEPT_LISTENER, listener);
}

static rp_device *open_again(void)
{
    rp_device *device;
    expect_ok(rp_device_open(side_here()->info.name, NULL, &device));
    keep(KEPT_DEVICE, device);
    return device;
}

static void close_names_what_is_left(const struct variant *variant)
{
    (void)variant;
    rp_device *device = open_again();
    rp_pd *pd;
    expect_ok(rp_pd_create(device, &pd));
    keep(KEPT_PD, pd);
    expect(rp_pd_device(pd) == device);
    expect_status(rp_device_close(device), RP_ERR_BUSY);
    expect_mention("PD");
}

static void handles_do_not_mix(const struct variant *variant)
{
    (void)variant;
    rp_qp_attr attr = {.size = sizeof attr};
    rp_qp *qp;
    expect_ok(rp_cq_create(open_again(), NULL, &attr.send_cq));
    keep(KEPT_CQ, attr.send_cq);
    expect_status(rp_qp_create(pd_create(side_here()), &attr, &qp), RP_ERR_INVALID);
}

static void objects_in_use_survive(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    expect_status(rp_cq_destroy(pair.requester.send_cq), RP_ERR_BUSY);
    expect_mention("QP");
    expect_status(rp_cq_destroy(pair.requester.recv_cq), RP_ERR_BUSY);
    expect_status(rp_pd_destroy(pair.requester.pd), RP_ERR_BUSY);
    expect_works(&pair, 0, SMALL);
    expect_ok(side_release(side_here(), pair.requester.qp));
    expect_status(rp_pd_destroy(pair.requester.pd), RP_ERR_BUSY);
    expect_mention("MR");
}

static void unknown_flags_are_refused(const struct variant *variant)
{
    (void)variant;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    const rp_cq_attr cq_attr = {.size = sizeof cq_attr, .flags = 0x8000};
    const rp_qp_attr qp_attr = {.size = sizeof qp_attr, .flags = 0x8000, .send_cq = end.send_cq};
    rp_cq *cq;
    rp_qp *qp;
    rp_mr *mr;
    expect_status(rp_cq_create(side_here()->device, &cq_attr, &cq), RP_ERR_INVALID);
    expect_status(rp_qp_create(end.pd, &qp_attr, &qp), RP_ERR_INVALID);
    expect_status(rp_mr_alloc(end.pd, KIB, 0x8000, &mr), RP_ERR_INVALID);
}

const struct conformance_case device_cases[] = {
    PLAIN_CASE(listed_and_described),
    PLAIN_CASE(unknown_name),
    PLAIN_CASE(ports),
    PLAIN_CASE(gid_table),
    PLAIN_CASE(pkey_table),
    PLAIN_CASE(route),
    PLAIN_CASE(close_names_what_is_left),
    PLAIN_CASE(handles_do_not_mix),
    PLAIN_CASE(objects_in_use_survive),
    PLAIN_CASE(unknown_flags_are_refused),
    {0},
};
