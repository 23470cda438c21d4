/* Choosing, opening, losing and closing devices, and the lifetimes of their objects. */
#include "fake.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netpacket/packet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void expect_default(const char *name)
{
    rp_device *device = NULL;
    assert_ok(rp_device_open(NULL, NULL, &device));
    assert_string_equal(rp_device_name(device), name);
    assert_ok(rp_device_close(device));
}

static void the_default_follows_the_order_of_preference(void **state)
{
    (void)state;
    rp_device *device = NULL;
    expect_default("fake1");
    fake.adapter_count = 1;
    expect_default("shm");
    setenv("RDMAPROXY_DEVICE", "fake0", 1);
    expect_default("fake0");
    setenv("RDMAPROXY_DEVICE", "mlx9", 1);
    assert_fails(rp_device_open(NULL, NULL, &device), RP_ERR_NO_DEVICE, "\"mlx9\"");
    expect_mention("found: fake0, shm");
    expect(device == NULL);

    assert_fails(rp_device_open_route("127.0.0.1:2", NULL, &device), RP_ERR_UNREACHABLE, "route");
    assert_ok(rp_device_open_route("127.0.0.1:1", NULL, &device));
    assert_string_equal(rp_device_name(device), "fake1");
    assert_ok(rp_device_close(device));
}

static void opening_another_device_leaves_adapters_alone(void **state)
{
    (void)state;
    expect_equal(fake.adapter_look_ups, 0);
}

static void lists_count_everything_and_explain_gaps(void **state)
{
    (void)state;
    rp_device_entry devices[3] = {[2] = {.name = "untouched"}};
    rp_backend_entry backends[2];
    fake.adapter_count = 40;
    expect_equal(rp_device_list(devices, 2), 41);
    assert_string_equal(devices[1].backend, "ib");
    assert_string_equal(devices[2].name, "untouched");
    expect_status(rp_device_list(NULL, 1), RP_ERR_INVALID);

    fake.adapter_count = 0;
    rp_fail(RP_ERR_BUSY, "an earlier failure");
    expect_equal(rp_device_list(NULL, 0), 1);
    expect_equal(rp_backend_list(backends, 2), 2);
    expect_mention("an earlier failure");
    assert_string_equal(backends[0].problem, "no adapter is fitted");
    expect(backends[1].problem[0] == '\0' && backends[1].device_count == 1);
}

static void port_zero_is_the_first_active_one(void **state)
{
    const struct rig *rig = *state;
    uint16_t pkey = 0;
    assert_ok(rp_port_pkey(rig->device, 0, 5, &pkey));
    expect_equal(pkey, 0x205);
    assert_fails(rp_port_pkey(rig->device, 3, 0, &pkey), RP_ERR_NOT_FOUND, "1 to 2");
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
int __wrap_getifaddrs(struct ifaddrs **all);
void __wrap_freeifaddrs(struct ifaddrs *all);

/* eth0 has 10.0.0.1. ib0 has 10.0.0.2, on the port whose GUID ends in 7. */
int __wrap_getifaddrs(struct ifaddrs **all)
{
    static char eth0[] = "eth0";
    static char ib0[] = "ib0";
    static struct sockaddr_in ips[2];
    static union {
        struct sockaddr_ll link;
        uint8_t bytes[offsetof(struct sockaddr_ll, sll_addr) + 20];
    } ipoib = {.link = {.sll_family = AF_PACKET, .sll_halen = 20}};
    static struct ifaddrs list[] = {
        {.ifa_next = &list[1], .ifa_name = eth0},
        {.ifa_next = &list[2], .ifa_name = ib0, .ifa_addr = (struct sockaddr *)&ipoib},
        {.ifa_next = &list[3], .ifa_name = eth0, .ifa_addr = (struct sockaddr *)&ips[0]},
        {.ifa_name = ib0, .ifa_addr = (struct sockaddr *)&ips[1]},
    };
    ipoib.bytes[sizeof(ipoib.bytes) - 1] = 7;
    for (uint32_t i = 0; i < 2; i++)
        ips[i] = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(0x0a000001 + i)}};
    *all = list;
    return 0;
}

void __wrap_freeifaddrs(struct ifaddrs *all)
{
    (void)all;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void expect_host(rp_device *device, const char *wanted)
{
    char host[RP_ADDRESS_MAX];
    assert_ok(rp_port_host(device, 0, host));
    assert_string_equal(host, wanted);
}

static void each_kind_of_port_finds_its_host(void **state)
{
    const struct rig *rig = *state;
    char host[RP_ADDRESS_MAX];
    fake.link_layer = RP_LINK_SHM;
    expect_host(rig->device, "127.0.0.1");

    fake.link_layer = RP_LINK_ETHERNET;
    fake.gid_type = RP_GID_ROCE_V2;
    inet_pton(AF_INET6, "fe80::7", &fake.gids[0]);
    assert_fails(rp_port_host(rig->device, 0, host), RP_ERR_UNREACHABLE, "no IP address");
    inet_pton(AF_INET6, "fd00::1", &fake.gids[1]);
    expect_host(rig->device, "[fd00::1]");
    inet_pton(AF_INET6, "::ffff:10.1.2.3", &fake.gids[2]);
    expect_host(rig->device, "10.1.2.3");

    fake.link_layer = RP_LINK_INFINIBAND;
    fake.gid_type = RP_GID_INFINIBAND;
    expect_host(rig->device, "10.0.0.2");
}

static void busy_objects_name_their_users(void **state)
{
    const struct rig *rig = *state;
    char user[32];
    snprintf(user, sizeof(user), "QP %u uses it", rp_qp_num(rig->qp));
    assert_fails(rp_cq_destroy(rig->cq), RP_ERR_BUSY, user);
    rp_mr *mr = NULL;
    assert_ok(rp_mr_alloc(rig->pd, MIB, 0, &mr));
    assert_fails(rp_pd_destroy(rig->pd), RP_ERR_BUSY, "(1 MiB) and 1 more use it");
    assert_fails(rp_device_close(rig->device), RP_ERR_BUSY, "1 PD, 1 MR, 1 CQ, 1 QP");
    assert_ok(rp_mr_destroy(mr));

    rp_pd *pds[FAKE_MAX_PDS];
    for (size_t i = 1; i < FAKE_MAX_PDS; i++)
        assert_ok(rp_pd_create(rig->device, &pds[i]));
    assert_fails(rp_pd_create(rig->device, &pds[0]), RP_ERR_LIMIT, "allows 4");
    for (size_t i = 1; i < FAKE_MAX_PDS; i++)
        assert_ok(rp_pd_destroy(pds[i]));
}

static void pd_ids_stay_unique_past_the_wrap(void **state)
{
    const struct rig *rig = *state;
    rp_pd *pd = NULL;
    rig->device->core.last_id = UINT32_MAX;
    assert_ok(rp_pd_create(rig->device, &pd));
    expect(pd->object.id != 0 && pd->object.id != rig->pd->object.id);
    assert_ok(rp_pd_destroy(pd));
}

#define assert_backend_failure(operation, call) \
    (fake.failing = (operation), assert_fails(call, RP_ERR_SYSTEM, operation " was told"))

/* The rig's teardown finds anything that these leave behind. */
static void a_failed_creation_leaves_nothing(void **state)
{
    const struct rig *rig = *state;
    const rp_ah_attr route = {.size = sizeof(route)};
    struct rig made = {0};
    rp_mr *mr = NULL;
    rp_srq *srq = NULL;
    rp_ah *ah = NULL;
    rp_listener *listener = NULL;
    assert_backend_failure("open", rp_device_open("fake0", NULL, &made.device));
    assert_backend_failure("pd_create", rp_pd_create(rig->device, &made.pd));
    assert_backend_failure("cq_create", rp_cq_create(rig->device, NULL, &made.cq));
    assert_backend_failure("qp_create", rig_qp(rig, (rp_qp_attr){0}, &made.qp));
    assert_backend_failure("qp_modify", rig_qp(rig, (rp_qp_attr){0}, &made.qp));
    assert_backend_failure("mr_create", rp_mr_alloc(rig->pd, 1, 0, &mr));
    assert_backend_failure("srq_create", rp_srq_create(rig->pd, NULL, &srq));
    assert_backend_failure("ah_create", rp_ah_create(rig->pd, &route, &ah));
    assert_backend_failure("listen", rp_listen(rig->device, ":1", NULL, &listener));
    assert_backend_failure("cq_open_fd", rp_cq_fd(rig->cq));
    expect(made.device == NULL && made.pd == NULL && made.cq == NULL && made.qp == NULL);
    expect(mr == NULL && srq == NULL && ah == NULL && listener == NULL);
}

static void missing_capabilities_are_refused(void **state)
{
    const struct rig *rig = *state;
    rp_srq *srq = NULL;
    rp_qp *qp = NULL;
    rp_mr *mr = NULL;
    assert_fails(rp_srq_create(rig->pd, NULL, &srq), RP_ERR_UNSUPPORTED, "RP_CAP_SRQ");
    assert_fails(rig_qp(rig, (rp_qp_attr){.type = RP_QP_UD}, &qp), RP_ERR_UNSUPPORTED, "datagram");
    assert_fails(rp_cq_resize(rig->cq, 9), RP_ERR_UNSUPPORTED, "resizing");
    assert_fails(rp_mr_import(rig->pd, 0, 0, 1, 0, 0, &mr), RP_ERR_UNSUPPORTED, "import");
    assert_ok(rp_connect_endpoint(rig->qp, &(rp_endpoint){.qp_num = 1}));
    assert_fails(rp_post_send(rig->qp, &(rp_send_wr){.opcode = RP_OP_SEND_IMM}, 1, NULL),
                 RP_ERR_UNSUPPORTED, "immediate");
}

static void null_handles_are_harmless(void **state)
{
    (void)state;
    const int released[] = {
        rp_device_close(NULL),    rp_pd_destroy(NULL),          rp_mr_destroy(NULL),
        rp_cq_destroy(NULL),      rp_qp_destroy(NULL),          rp_srq_destroy(NULL),
        rp_ah_destroy(NULL),      rp_listener_destroy(NULL),    rp_cq_group_destroy(NULL),
        rp_reject(NULL, NULL, 0), rp_event_queue_destroy(NULL),
    };
    const int used[] = {
        rp_device_open(NULL, NULL, NULL),
        rp_pd_create(NULL, NULL),
        rp_cq_poll(NULL, NULL, 1),
        rp_cq_wait(NULL, NULL, 1, 0),
        rp_cq_fd(NULL),
        rp_post_send(NULL, NULL, 1, NULL),
        rp_post_recv(NULL, NULL, 1, NULL),
        rp_post_srq_recv(NULL, NULL, 1, NULL),
        rp_connect(NULL, NULL, NULL),
        rp_accept(NULL, NULL, NULL),
        rp_listener_fd(NULL),
        rp_event_wait(NULL, NULL, 0),
        rp_port_query(NULL, 0, NULL),
        rp_qp_drain(NULL, 0),
    };
    for (size_t i = 0; i < COUNT_OF(released); i++)
        expect_equal(released[i], RP_OK);
    for (size_t i = 0; i < COUNT_OF(used); i++)
        expect_equal(used[i], RP_ERR_INVALID);
    expect(rp_qp_num(NULL) == 0 && rp_mr_sge(NULL, 1, 1).addr == 0 && *rp_device_name(NULL) == 0);
}

static void a_lost_device_fails_cleanly_and_releases_all(void **state)
{
    const struct rig *rig = *state;
    rp_listener *listener = NULL;
    rp_request *request = NULL;
    rp_pd *pd = NULL;
    rp_wc wc;
    fake.answers_at_once = true;
    assert_ok(rp_connect(rig->qp, "127.0.0.1:1", NULL));
    assert_ok(rp_listen(rig->device, ":1", NULL, &listener));
    fake_complete(rig->cq, 1);
    fake_lose(rig->device);
    fake_lose(rig->device);

    rp_event_queue *events = rp_device_events(rig->device);
    expect(take_event(events, RP_EVENT_DEVICE_REMOVED).fatal);
    expect_equal(take_event(events, RP_EVENT_DISCONNECTED).status, RP_ERR_DEVICE_LOST);
    assert_no_event(events);
    assert_fails(rp_pd_create(rig->device, &pd), RP_ERR_DEVICE_LOST, "the test pulled it out");
    expect_status(rp_post_send(rig->qp, &(rp_send_wr){0}, 1, NULL), RP_ERR_DEVICE_LOST);
    expect_status(rp_post_recv(rig->qp, &(rp_recv_wr){0}, 1, NULL), RP_ERR_DEVICE_LOST);
    expect_equal(rp_cq_wait(rig->cq, &wc, 1, RP_FOREVER), 1);
    expect_status(rp_cq_wait(rig->cq, &wc, 1, RP_FOREVER), RP_ERR_DEVICE_LOST);
    expect_status(rp_cq_wait(rig->cq, &wc, 1, 0), RP_ERR_DEVICE_LOST);
    expect(is_readable(rp_listener_fd(listener)));
    expect_status(rp_listener_wait(listener, &request, RP_FOREVER), RP_ERR_DEVICE_LOST);
    assert_ok(rp_qp_drain(rig->qp, 0));
    assert_ok(rp_listener_destroy(listener));
}

static _Atomic bool stop_churning;

/* Keeps the dispatcher's and the device's mutexes busy, so that forks catch them locked. */
static void *churn(void *argument)
{
    const struct rig *rig = argument;
    while (!stop_churning) {
        rp_event_wait(rp_device_events(rig->device), &(rp_event){0}, 0);
        state_of(rig->qp);
    }
    return NULL;
}

static bool child_behaves(const struct rig *rig)
{
    rp_device *device = NULL;
    rp_event event;
    alarm((unsigned)PATIENCE_MS / 1000 * 3);
    const bool refused = rp_qp_destroy(rig->qp) == RP_ERR_STATE &&
                         rp_device_close(rig->device) == RP_ERR_STATE &&
                         rp_event_wait(rp_device_events(rig->device), &event, 0) == RP_ERR_STATE;
    return refused && rp_device_open("fake0", NULL, &device) == RP_OK &&
           rp_device_close(device) == RP_OK;
}

/* Null unless the test runs under AddressSanitizer. */
void address_sanitizer_starts(void) __asm__("__asan_init") __attribute__((weak));

static void a_forked_child_opens_its_own_device(void **state)
{
#if defined(__SANITIZE_THREAD__) || defined(__aarch64__)
    const bool may_start_threads = false;
#else
    const bool may_start_threads = true;
#endif
    if (!may_start_threads)
        skip_for("ThreadSanitizer and qemu-user allow no threads in a threaded process's child");
    if (address_sanitizer_starts != NULL)
        skip_for("a child inherits AddressSanitizer's allocator locked, if another thread had it");
    const pthread_t thread = start_thread(churn, *state);
    for (int round = 0; round < 10; round++) {
        int status = 1;
        const pid_t child = fork();
        if (child == 0)
            _exit(child_behaves(*state) ? 0 : 1);
        expect_equal(waitpid(child, &status, 0), child);
        expect_equal(status, 0);
    }
    stop_churning = true;
    pthread_join(thread, NULL);
}

static void note_trace(const rp_log_record *record, void *context)
{
    char *lines = context;
    const size_t used = strlen(lines);
    snprintf(lines + used, RP_TEXT_MAX - used, "%s %.19s|", record->function, record->message);
}

static void tracing_shows_entry_and_exit_by_name(void **state)
{
    const struct rig *rig = *state;
    char lines[RP_TEXT_MAX] = "";
    rp_wc wc;
    fake_complete(rig->cq, 1);
    rp_log_set_callback(note_trace, lines);
    assert_ok(rp_log_set_mask(RP_LOG_TRACE));
    lines[0] = '\0';
    rp_post_recv(rig->qp, &(rp_recv_wr){0}, 1, NULL);
    rp_cq_poll(rig->cq, &wc, 1);
    rp_cq_resize(rig->cq, 0);
    char traced[RP_TEXT_MAX];
    memcpy(traced, lines, sizeof(traced));
    assert_ok(rp_log_set_mask(0));
    rp_log_set_callback(NULL, NULL);
    assert_string_equal(traced, "rp_post_recv enter|rp_post_recv exit RP_OK|rp_cq_poll enter|"
                                "rp_cq_poll exit 1|rp_cq_resize enter|"
                                "rp_cq_resize exit RP_ERR_INVALID|");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(the_default_follows_the_order_of_preference),
        cmocka_unit_test_setup_teardown(opening_another_device_leaves_adapters_alone, rig_up_shm,
                                        rig_down),
        RIG_TEST(lists_count_everything_and_explain_gaps),
        RIG_TEST(port_zero_is_the_first_active_one),
        RIG_TEST(each_kind_of_port_finds_its_host),
        RIG_TEST(busy_objects_name_their_users),
        RIG_TEST(pd_ids_stay_unique_past_the_wrap),
        RIG_TEST(a_failed_creation_leaves_nothing),
        cmocka_unit_test_setup_teardown(missing_capabilities_are_refused, rig_up_shm, rig_down),
        cmocka_unit_test(null_handles_are_harmless),
        RIG_TEST(a_lost_device_fails_cleanly_and_releases_all),
        RIG_TEST(a_forked_child_opens_its_own_device),
        RIG_TEST(tracing_shows_entry_and_exit_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
