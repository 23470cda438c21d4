/* Finding and describing devices, and registering memory. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/backend.h"
#include "fixture.h"

#define PLAIN_CAPS                                                                             \
    (RP__CAPS_FULL_RC | RP_CAP_EXACT | RP_CAP_CONNECT_FOR | RP_CAP_IMMEDIATE | RP_CAP_ATOMIC | \
     RP_CAP_SRQ | RP_CAP_UD | RP_CAP_MULTICAST | RP_CAP_CQ_RESIZE | RP_CAP_REMOTE_REGISTERED | \
     RP_CAP_MR_IMPORT | RP_CAP_IOVA | RP_CAP_SOURCE_ADDRESS)

static rp_device_info query_device(void)
{
    rp_device_info info = {.size = sizeof info};
    open_rig();
    assert_ok(rp_device_query(rig.device, &info));
    return info;
}

static void lists_adapters_with_their_active_ports(void **state)
{
    (void)state;
    rp_device_entry entries[2];
    fake.device.phys_port_cnt = 2;
    fake.ports[1].state = IBV_PORT_INIT;
    assert_int_equal(rp_device_list(entries, 1), 2);
    fake_fail("ibv_open_device", EACCES);
    assert_int_equal(rp_device_list(entries, 2), 2);
    assert_string_equal(entries[1].name, "fake1");
    assert_string_equal(entries[1].backend, "ib");
    assert_int_equal(entries[0].active_ports, 0);
    assert_int_equal(entries[1].active_ports, 1);

    fake_fail("ibv_open_device", EACCES);
    assert_ok(rp_device_open(NULL, NULL, &rig.device));
    assert_string_equal(rp_device_name(rig.device), "fake1");
    assert_int_equal(query_device().default_port, 2);
}

static void assert_problem(const char *words)
{
    rp_backend_entry entry;
    assert_int_equal(rp_backend_list(&entry, 1), 1);
    assert_int_equal(entry.device_count, 0);
    if (strstr(entry.problem, words) == NULL)
        fail_msg("\"%s\" is not in \"%s\"", words, entry.problem);
}

static void says_why_there_is_no_adapter(void **state)
{
    (void)state;
    fake.adapter_count = 0;
    fake_fail("ibv_get_device_list", ENOSYS);
    assert_problem("no RDMA support");
    fake_fail("ibv_get_device_list", EMFILE);
    assert_problem("ulimit -n");
#define SYSFS "/sys/class/infiniband "
#define ADAPTER SYSFS "/sys/class/infiniband/* "
#define UVERBS ADAPTER "/sys/class/infiniband_verbs/uverbs* "
    fake.files = SYSFS;
    assert_problem("rdma link add");
    fake.files = ADAPTER;
    assert_problem("modprobe ib_uverbs");
    fake.files = UVERBS;
    assert_problem("--device /dev/infiniband");
    fake.files = UVERBS "/dev/infiniband/uverbs* ";
    assert_problem("ibverbs-providers");
    assert_refused(rp_device_open("fake0", NULL, &rig.device), RP_ERR_NO_DEVICE, "fake0");
}

static void names_the_node_that_cannot_be_opened(void **state)
{
    (void)state;
    fake_fail("ibv_open_device", EACCES);
    assert_refused(rp_device_open("fake1", NULL, &rig.device), RP_ERR_PERMISSION,
                   "/dev/infiniband/uverbs1");
}

static void describes_an_adapter(void **state)
{
    (void)state;
    const rp_device_info info = query_device();
    assert_string_equal(info.firmware, "1.2.3");
    assert_int_equal(info.guid, 0x0102030405060708);
    assert_int_equal(info.caps, PLAIN_CAPS);
    assert_int_equal(info.max_read_sge, RP_MAX_SGE);
    assert_int_equal(info.cq_vectors, 4);
    assert_int_equal(info.max_sge, RP_MAX_SGE);
    assert_int_equal(info.max_reads_in_flight, 16);
    assert_int_equal(info.max_message_size, 1U << 30);
}

static void refuses_what_a_plain_adapter_lacks(void **state)
{
    (void)state;
    const rp_sge word = {.length = 8};
    const rp_send_wr atomic = {.opcode = RP_OP_FETCH_ADD, .sges = &word, .sge_count = 1};
    const rp_send_wr immediate = {.opcode = RP_OP_SEND_IMM, .sges = &word, .sge_count = 1};
    fake.transport = IBV_TRANSPORT_IWARP;
    fake.device.atomic_cap = IBV_ATOMIC_NONE;
    fake.device.max_srq = 0;
    fake.can_resize = false;
    fake.device.max_sge_rd = 1;
    fake.on_connect[0].type = RDMA_CM_EVENT_ESTABLISHED;
    assert_int_equal(query_device().caps, RP_CAP_RC | RP_CAP_ARM_SOLICITED |
                                              RP_CAP_REMOTE_REGISTERED | RP_CAP_MR_IMPORT |
                                              RP_CAP_IOVA | RP_CAP_SOURCE_ADDRESS);
    rp_gid gid;
    rp_gid_type type;
    assert_ok(rp_port_gid(rig.device, 1, 0, &gid, &type));
    assert_int_equal(type, RP_GID_IWARP);
    assert_ok(rp_mr_alloc(rig.pd, 8, RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_ATOMIC, &rig.mr));
    assert_int_equal(fake.access, IBV_ACCESS_LOCAL_WRITE);

    make_qp((rp_qp_attr){.flags = RP_QP_SINGLE_THREAD});
    assert_ok(rp_connect(rig.qp, "10.0.0.2:1", NULL));
    const rp_send_wr scattered = {
        .opcode = RP_OP_READ, .sges = (rp_sge[]){word, word}, .sge_count = 2};
    assert_refused(rp_post_send(rig.qp, &scattered, 1, NULL), RP_ERR_LIMIT, "max_read_sge");
    assert_int_equal(fake.qp->attr.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC, 0);
    assert_status(rp_post_send(rig.qp, &atomic, 1, NULL), RP_ERR_UNSUPPORTED);
    assert_status(rp_post_send(rig.qp, &immediate, 1, NULL), RP_ERR_UNSUPPORTED);
    assert_status(rp_cq_resize(rig.cq, 10), RP_ERR_UNSUPPORTED);
    assert_status(rp_srq_create(rig.pd, NULL, &rig.srq), RP_ERR_UNSUPPORTED);
    assert_int_equal(fake.post_calls, 0);
}

static void describes_ports(void **state)
{
    (void)state;
    static const struct {
        enum ibv_port_state theirs;
        rp_port_state ours;
        uint8_t width;
        uint32_t speed;
        uint32_t mbps;
    } rows[] = {
        {IBV_PORT_NOP, RP_PORT_DOWN, 0, 0, 0},
        {IBV_PORT_INIT, RP_PORT_INIT, 1, 1, 2500},
        {IBV_PORT_ARMED, RP_PORT_ARMED, 2, 16, 56000},
        {IBV_PORT_ACTIVE, RP_PORT_ACTIVE, 16, 64, 100000},
        {IBV_PORT_ACTIVE_DEFER, RP_PORT_ACTIVE, 2, 128, 400000},
        {IBV_PORT_ACTIVE, RP_PORT_ACTIVE, 2, 256, 800000},
    };
    fake_use_infiniband();
    open_rig();
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        rp_port_info info = {.size = sizeof info};
        fake.ports[1].state = rows[i].theirs;
        fake.ports[1].active_width = rows[i].width;
        fake.ports[1].active_speed = (uint8_t)RP__MIN(rows[i].speed, 128);
        fake.active_speed_ex = rows[i].speed > 128 ? rows[i].speed : 0;
        assert_ok(rp_port_query(rig.device, 0, &info));
        assert_int_equal(info.state, rows[i].ours);
        assert_int_equal(info.speed_mbps, rows[i].mbps);
        assert_int_equal(info.link_layer, RP_LINK_INFINIBAND);
        assert_int_equal(info.lid, 7);
        assert_int_equal(info.mtu, 1024);
    }
}

static void reads_tables_with_holes(void **state)
{
    (void)state;
    const rp_gid last = gid_of("fd00::1");
    rp_gid gid;
    rp_gid_type type;
    uint16_t pkey;
    open_rig();
    assert_ok(rp_port_gid(rig.device, 1, 0, &gid, &type));
    assert_int_equal(type, RP_GID_ROCE_V1);
    assert_status(rp_port_gid(rig.device, 1, 4, &gid, NULL), RP_ERR_NOT_FOUND);
    assert_ok(rp_port_gid(rig.device, 1, 6, &gid, &type));
    assert_int_equal(type, RP_GID_ROCE_V2);
    assert_memory_equal(&gid, &last, sizeof gid);
    assert_status(rp_port_gid(rig.device, 1, UINT32_MAX, &gid, NULL), RP_ERR_NOT_FOUND);
    assert_ok(rp_port_pkey(rig.device, 1, 1, &pkey));
    assert_int_equal(pkey, 0x8001);
    assert_status(rp_port_pkey(rig.device, 1, 2, &pkey), RP_ERR_NOT_FOUND);
}

static void protects_memory_from_fork_only_where_needed(void **state)
{
    (void)state;
    open_rig();
    assert_int_equal(fake.fork_status, IBV_FORK_UNNEEDED);
    release_rig();
    fake.fork_status = IBV_FORK_DISABLED;
    open_rig();
    assert_int_equal(fake.fork_status, IBV_FORK_ENABLED);
}

static void names_the_locked_memory_limit(void **state)
{
    (void)state;
    struct rlimit before;
    assert_return_code(getrlimit(RLIMIT_MEMLOCK, &before), errno);
    assert_return_code(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){32 << 10, before.rlim_max}),
                       errno);
    open_rig();
    fake_fail("ibv_reg_mr_iova2", ENOMEM);
    const rp_status status = rp_mr_alloc(rig.pd, 1 << 20, 0, &rig.mr);
    setrlimit(RLIMIT_MEMLOCK, &before);
    assert_refused(status, RP_ERR_LIMIT,
                   "cannot register 1 MiB on fake0: RLIMIT_MEMLOCK is 32 KiB");
    assert_refused(status, RP_ERR_LIMIT, "ulimit -l");
}

static void registers_memory_of_each_origin(void **state)
{
    (void)state;
    const uint32_t rights = RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_ATOMIC;
    char buffer[100];
    open_rig();
    fake_fail("ibv_reg_mr_iova2", EFAULT);
    assert_refused(rp_mr_register(rig.pd, buffer, 99, rights, &rig.mr), RP_ERR_BAD_MEMORY,
                   "cannot pin it");
    assert_ok(rp_mr_register(rig.pd, buffer + 1, 99, rights, &rig.mr));
    assert_int_equal(fake.iova, (uintptr_t)(buffer + 1));
    assert_int_equal(fake.access, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    assert_int_equal(rp_mr_rkey(rig.mr), fake.mr->rkey);
    assert_ok(rp_mr_destroy(rig.mr));

    const int fd = memfd_create("region", MFD_ALLOW_SEALING);
    assert_return_code(ftruncate(fd, 8192) | fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), errno);
    assert_ok(rp_mr_import(rig.pd, fd, 0, 8192, 0x70000000, rights, &rig.mr));
    close(fd);
    assert_int_equal(fake.iova, 0x70000000);
}

static void keeps_memory_that_the_adapter_will_not_release(void **state)
{
    (void)state;
    open_rig();
    assert_ok(rp_mr_alloc(rig.pd, 5000, RP_ACCESS_LOCAL_WRITE, &rig.mr));
    fake_fail("ibv_dereg_mr", EBUSY);
    assert_status(rp_mr_destroy(rig.mr), RP_ERR_BUSY);
    assert_int_equal(((const char *)rp_mr_data(rig.mr))[4999], 0);
}

static void takes_away_what_each_provider_cannot_do(void **state)
{
    (void)state;
    static const struct {
        uint32_t vendor;
        uint64_t lacks;
    } rows[] = {
        {FAKE_IRDMA, RP_CAP_DENY_ACCESS | RP_CAP_QP_RESET},
        {FAKE_BNXT_RE, RP_CAP_DENY_ACCESS | RP_CAP_CQ_RESIZE},
        {FAKE_SIW, RP_CAP_IOVA | RP_CAP_ARM_SOLICITED},
        {FAKE_HFI1, 0},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        fake.device.vendor_id = rows[i].vendor;
        fake.resizes = 0;
        assert_int_equal(query_device().caps, PLAIN_CAPS & ~rows[i].lacks);
        assert_int_equal(fake.resizes, rows[i].vendor != FAKE_BNXT_RE);
        release_rig();
    }
}

static void knows_mana_by_what_it_leaves_out(void **state)
{
    (void)state;
    fake.device.vendor_id = 0;
    fake.ports[1].max_msg_sz = 0;
    const rp_device_info info = query_device();
    assert_int_equal(info.max_message_size, 16U << 20);
    assert_int_equal(info.caps & (RP_CAP_UD | RP_CAP_ARM_SOLICITED), 0);
    make_connected_qp((rp_qp_attr){0});
    fake_fail("ibv_query_qp", EOPNOTSUPP);
    const rp_qp_info qp = query_qp();
    assert_int_equal(qp.state, RP_QP_RTS);
    assert_int_equal(qp.max_inline, 0);
    fake_raise(
        (struct ibv_async_event){.element.qp = &fake.qp->verbs, .event_type = IBV_EVENT_QP_FATAL});
    next_event(RP_EVENT_QP_FATAL);
    assert_int_equal(query_qp().state, RP_QP_ERROR);
}

static void offers_only_datagrams_on_efa(void **state)
{
    (void)state;
    rp_device_entry entry;
    fake.device.vendor_id = FAKE_EFA;
    fake.transport = IBV_TRANSPORT_UNSPECIFIED;
    fake.ports[1].link_layer = IBV_LINK_LAYER_UNSPECIFIED;
    assert_int_equal(rp_device_list(&entry, 1), 2);
    assert_int_equal(entry.flags, RP_DEVICE_NO_RC);
    assert_int_equal(query_device().caps & (RP_CAP_RC | RP_CAP_UD), RP_CAP_UD);
    make_ah(); /* with no LID */
    assert_true(fake.ah.is_global);

    rp_wc wcs[2];
    const rp_send_wr sends[] = {{.id = 1, .ah = rig.ah, .flags = RP_SEND_SOLICITED},
                                {.id = 2, .ah = rig.ah, .flags = RP_SEND_SIGNALED}};
    make_qp((rp_qp_attr){.type = RP_QP_UD});
    assert_ok(rp_post_send(rig.qp, sends, 2, NULL));
    assert_int_equal(fake.sends[0].send_flags, IBV_SEND_SIGNALED);
    for (uint64_t id = 1; id <= 2; id++)
        fake_complete(fake.cq, (struct ibv_wc){.wr_id = id, .qp_num = rp_qp_num(rig.qp)});
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 2), 1);
    assert_int_equal(wcs[0].id, 2);

    rp_cq *cq = NULL;
    fake_fail("ibv_create_cq", EOPNOTSUPP);
    assert_refused(rp_cq_create(rig.device, NULL, &cq), RP_ERR_UNSUPPORTED, "no completion events");
}

static void pages_on_demand_and_relaxes_ordering(void **state)
{
    (void)state;
    const uint32_t access = RP_ACCESS_ON_DEMAND | RP_ACCESS_RELAXED_ORDERING;
    fake.odp = (struct ibv_odp_caps){IBV_ODP_SUPPORT, {.rc_odp_caps = IBV_ODP_SUPPORT_SEND}};
    open_rig();
    assert_status(rp_mr_alloc(rig.pd, 8, access, &rig.mr), RP_ERR_UNSUPPORTED);
    release_rig();
    fake.odp.per_transport_caps.rc_odp_caps = UINT8_MAX;
    open_rig();
    assert_ok(rp_mr_alloc(rig.pd, 8, access, &rig.mr));
    assert_int_equal(fake.access, IBV_ACCESS_ON_DEMAND | IBV_ACCESS_RELAXED_ORDERING);
}

static void remembers_an_srqs_limit_for_a_provider_that_cannot_say(void **state)
{
    (void)state;
    rp_srq_info info = {.size = sizeof info};
    open_rig();
    assert_ok(rp_srq_create(rig.pd, NULL, &rig.srq));
    assert_ok(rp_srq_arm(rig.srq, 5));
    fake_fail("ibv_query_srq", EOPNOTSUPP);
    assert_ok(rp_srq_query(rig.srq, &info));
    assert_int_equal(info.limit, 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(lists_adapters_with_their_active_ports),
        TEST(says_why_there_is_no_adapter),
        TEST(names_the_node_that_cannot_be_opened),
        TEST(describes_an_adapter),
        TEST(refuses_what_a_plain_adapter_lacks),
        TEST(describes_ports),
        TEST(reads_tables_with_holes),
        TEST(protects_memory_from_fork_only_where_needed),
        TEST(names_the_locked_memory_limit),
        TEST(registers_memory_of_each_origin),
        TEST(keeps_memory_that_the_adapter_will_not_release),
        TEST(takes_away_what_each_provider_cannot_do),
        TEST(knows_mana_by_what_it_leaves_out),
        TEST(offers_only_datagrams_on_efa),
        TEST(pages_on_demand_and_relaxes_ordering),
        TEST(remembers_an_srqs_limit_for_a_provider_that_cannot_say),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
