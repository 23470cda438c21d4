/* What core refuses for a device that lacks a capability, and what it hands to one that has it. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fake.h"
#include "support/buffer.h"

#define LARGE (8 * MIB)

static rp_qp_tuning tuning_of(rp_qp *qp)
{
    rp_qp_info info = {.size = sizeof(info)};
    assert_ok(rp_qp_query(qp, &info));
    return info.tuning;
}

static rp_status retune(rp_qp *qp, rp_qp_tuning tuning)
{
    return rp_qp_modify(qp, state_of(qp),
                        &(rp_qp_change){.size = sizeof(rp_qp_change), .tuning = tuning});
}

static void release(struct rig *rig)
{
    assert_ok(rp_qp_destroy(rig->qp));
    assert_ok(rp_cq_destroy(rig->cq));
    assert_ok(rp_pd_destroy(rig->pd));
    assert_ok(rp_device_close(rig->device));
}

/* Replaces the rig's device, and leaves it without a QP. */
static void reopen_without(struct rig *rig, uint64_t caps)
{
    release(rig);
    fake.lacks = caps;
    rig->qp = NULL;
    assert_ok(rp_device_open("fake1", NULL, &rig->device));
    assert_ok(rp_pd_create(rig->device, &rig->pd));
    assert_ok(rp_cq_create(rig->device, NULL, &rig->cq));
}

static void each_missing_capability_is_named(void **state)
{
    struct rig *rig = *state;
    rp_mr *mr = NULL;
    reopen_without(rig, ~(uint64_t)(RP_CAP_RC | RP_CAP_MR_IMPORT));
    assert_ok(rig_qp(rig, (rp_qp_attr){0}, &rig->qp));
    expect_equal(tuning_of(rig->qp).rnr_retries, RP_RETRY_NONE);
    assert_ok(retune(rig->qp,
                     (rp_qp_tuning){.rnr_retries = RP_RETRY_NONE, .deny_access = RP_DENY_NOTHING}));
    const int fd = sealed_memfd(KIB);
    const rp_status refused = RP_ERR_UNSUPPORTED;
    assert_fails(retune(rig->qp, (rp_qp_tuning){.rnr_retries = RP_RETRY_FOREVER}), refused,
                 "RP_CAP_RNR_RETRY");
    assert_fails(retune(rig->qp, (rp_qp_tuning){.deny_access = RP_ACCESS_REMOTE_READ}), refused,
                 "RP_CAP_DENY_ACCESS");
    assert_fails(rp_qp_modify(rig->qp, RP_QP_RESET, NULL), refused, "RP_CAP_QP_RESET");
    assert_fails(rp_connect_endpoint(rig->qp, &(rp_endpoint){.qp_num = 7}), refused,
                 "RP_CAP_CONNECT_ENDPOINT");
    assert_fails(rp_connect_from(rig->qp, "127.0.0.2:0", "127.0.0.1:1", NULL), refused,
                 "RP_CAP_SOURCE_ADDRESS");
    assert_fails(rp_cq_arm(rig->cq, RP_ARM_SOLICITED), refused, "RP_CAP_ARM_SOLICITED");
    assert_fails(rp_mr_import(rig->pd, fd, 0, KIB, UINT64_C(1) << 30, 0, &mr), refused,
                 "RP_CAP_IOVA");
    assert_fails(rp_mr_alloc(rig->pd, KIB, RP_ACCESS_ON_DEMAND, &mr), refused, "RP_CAP_ON_DEMAND");
    assert_fails(rp_mr_register_dmabuf(rig->pd, fd, 0, KIB, 0, 0, &mr), refused, "RP_CAP_DMABUF");
    expect_equal(state_of(rig->qp), RP_QP_INIT);
    close(fd);
}

static void a_device_without_rc_is_never_the_default(void **state)
{
    struct rig *rig = *state;
    rp_device *device = NULL;
    reopen_without(rig, RP_CAP_RC);
    assert_fails(rig_qp(rig, (rp_qp_attr){0}, &rig->qp), RP_ERR_UNSUPPORTED, "RP_CAP_RC");
    assert_ok(rig_qp(rig, (rp_qp_attr){.type = RP_QP_UD}, &rig->qp));
    fake.adapters_lack_rc = true;
    assert_ok(rp_device_open(NULL, NULL, &device));
    assert_string_equal(rp_device_name(device), "shm");
    assert_ok(rp_device_close(device));
}

static void only_reads_have_the_lower_sge_limit(void **state)
{
    const struct rig *rig = *state;
    const rp_sge sges[FAKE_MAX_SGE] = {{0}};
    rp_send_wr wr = {.sges = sges, .sge_count = FAKE_MAX_READ_SGE + 1, .opcode = RP_OP_WRITE};
    rp_qp *qp = NULL;
    assert_ok(rig_qp(rig, (rp_qp_attr){.max_send_sge = FAKE_MAX_SGE}, &qp));
    assert_ok(rp_connect_endpoint(qp, &(rp_endpoint){.qp_num = 7}));
    assert_ok(rp_post_send(qp, &wr, 1, NULL));
    wr.opcode = RP_OP_READ;
    assert_fails(rp_post_send(qp, &wr, 1, NULL), RP_ERR_LIMIT, "max_read_sge");
    wr.sge_count--;
    assert_ok(rp_post_send(qp, &wr, 1, NULL));
    assert_ok(rp_qp_destroy(qp));
}

static void settings_are_the_defaults_of_paths_and_regions(void **state)
{
    struct rig *rig = *state;
    rp_mr *mr = NULL;
    setenv("RDMAPROXY_TRAFFIC_CLASS", "104", 1);
    setenv("RDMAPROXY_SERVICE_LEVEL", "3", 1);
    setenv("RDMAPROXY_RELAXED_ORDERING", "on", 1);
    reopen_without(rig, 0);
    assert_ok(rig_qp(rig, (rp_qp_attr){.tuning.service_level = RP_PATH_ZERO}, &rig->qp));
    assert_ok(rp_mr_alloc(rig->pd, KIB, 0, &mr));
    unsetenv("RDMAPROXY_TRAFFIC_CLASS");
    unsetenv("RDMAPROXY_SERVICE_LEVEL");
    unsetenv("RDMAPROXY_RELAXED_ORDERING");
    expect_equal(tuning_of(rig->qp).traffic_class, 104);
    expect_equal(tuning_of(rig->qp).service_level, 0);
    expect_equal(fake.last_region.access, RP_ACCESS_RELAXED_ORDERING);
    assert_ok(rp_mr_destroy(mr));
}

static void path_fields_keep_to_their_ranges(void **state)
{
    rp_qp *qp = ((const struct rig *)*state)->qp;
    assert_fails(retune(qp, (rp_qp_tuning){.flow_label = 1 << 20}), RP_ERR_INVALID, "flow_label");
    assert_fails(retune(qp, (rp_qp_tuning){.traffic_class = 256}), RP_ERR_INVALID, "traffic_class");
    assert_fails(retune(qp, (rp_qp_tuning){.service_level = 16}), RP_ERR_INVALID, "service_level");
    assert_fails(retune(qp, (rp_qp_tuning){.pkey_index = -2}), RP_ERR_INVALID, "pkey_index");
    assert_fails(retune(qp, (rp_qp_tuning){.pkey_index = 3}), RP_ERR_LIMIT, "3 P_Keys");
    assert_ok(retune(qp, (rp_qp_tuning){.pkey_index = 2}));
    expect_equal(tuning_of(qp).pkey_index, 2);
}

static void the_source_reaches_the_backend(void **state)
{
    rp_qp *qp = ((const struct rig *)*state)->qp;
    fake.answers_at_once = true;
    expect_status(rp_connect_from(qp, "no port", "127.0.0.1:1", NULL), RP_ERR_BAD_ADDRESS);
    assert_ok(rp_connect_from(qp, "127.0.0.2:9", "127.0.0.1:1", NULL));
    assert_string_equal(fake.last_source, "127.0.0.2:9");
}

static void a_dmabuf_has_an_iova_and_no_data(void **state)
{
    const struct rig *rig = *state;
    const uint64_t iova = (UINT64_C(1) << 30) + 8;
    rp_mr *mr = NULL;
    assert_fails(rp_mr_register_dmabuf(rig->pd, 9, 0, KIB, iova, 0, &mr), RP_ERR_INVALID, "page");
    assert_ok(rp_mr_register_dmabuf(rig->pd, 9, 8, KIB, iova, 0, &mr));
    expect(rp_mr_data(mr) == NULL && rp_mr_addr(mr) == iova && fake.last_region.file_offset == 8);
    assert_ok(rp_mr_destroy(mr));
}

static void the_driver_judges_only_what_the_cpu_cannot_read(void **state)
{
    const struct rig *rig = *state;
    rp_mr *mr = NULL;
    void *gpu = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_fails(rp_mr_register(rig->pd, gpu, LARGE, 0, &mr), RP_ERR_BAD_MEMORY, "not readable");
    rig->device->driver_judges_memory = true;
    assert_ok(rp_mr_register(rig->pd, gpu, LARGE, 0, &mr));
    expect(fake.last_region.cpu_unreadable);
    assert_ok(rp_mr_destroy(mr));
    fake.failing = "mr_create";
    assert_fails(rp_mr_register(rig->pd, gpu, KIB, 0, &mr), RP_ERR_BAD_MEMORY,
                 "not readable, and the driver");
    fake.failing = NULL;
    munmap(gpu, LARGE);
    assert_fails(rp_mr_register(rig->pd, gpu, LARGE, 0, &mr), RP_ERR_BAD_MEMORY, "not mapped");
    assert_ok(rp_mr_register(rig->pd, gpu, LARGE, RP_ACCESS_ON_DEMAND, &mr));
    assert_ok(rp_mr_destroy(mr));
}

static void a_connections_end_is_told_by_fields_and_not_by_its_text(void **state)
{
    const struct rig *rig = *state;
    const char *const texts[] = {"disconnected from 127.0.0.1:1: cannot connect", "cannot connect"};
    fake.answers_at_once = true;
    for (int whole = 0; whole <= 1; whole++) {
        rp_conn_info conn = {.size = sizeof(conn)};
        assert_ok(rp_connect(rig->qp, "127.0.0.1:1", NULL));
        rp__device_relock(rig->device);
        rig->qp->cause_is_whole = whole;
        (whole ? rp__conn_closed : rp__conn_peer_died)(rig->qp, "cannot connect");
        rp__device_unlock(rig->device);
        const rp_event event = take_event(rp_device_events(rig->device), RP_EVENT_DISCONNECTED);
        assert_string_equal(event.text, texts[whole]);
        assert_ok(rp_conn_query(rig->qp, &conn));
        expect_equal(conn.flags, whole ? 0 : RP_CONN_PEER_DIED);
        assert_ok(rp_qp_modify(rig->qp, RP_QP_RESET, NULL));
        assert_ok(rp_qp_modify(rig->qp, RP_QP_INIT, NULL));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(each_missing_capability_is_named),
        RIG_TEST(a_device_without_rc_is_never_the_default),
        RIG_TEST(only_reads_have_the_lower_sge_limit),
        RIG_TEST(settings_are_the_defaults_of_paths_and_regions),
        RIG_TEST(path_fields_keep_to_their_ranges),
        RIG_TEST(the_source_reaches_the_backend),
        RIG_TEST(a_dmabuf_has_an_iova_and_no_data),
        RIG_TEST(the_driver_judges_only_what_the_cpu_cannot_read),
        RIG_TEST(a_connections_end_is_told_by_fields_and_not_by_its_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
