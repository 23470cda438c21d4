/* When faults trigger: by count, by time and at random, from the API and from the setting. */
#include <pthread.h>
#include <stdatomic.h>

#include "faults.h"

static void nth_request_fails_and_the_rest_flush(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    post_receive(&link.local, 9, buffer_sge(&link.local_buffer, 0, 64));
    inject((rp_fault){.kind = RP_FAULT_FAIL_WORK, .nth = 3, .work_status = RP_WC_REM_ACCESS_ERR});
    struct work works[5];
    for (uint32_t i = 0; i < COUNT_OF(works); i++) {
        works[i] = work_create(i, RP_OP_WRITE, buffer_sge(&link.local_buffer, 64 * i, 64));
        work_aim(&works[i], &link.remote_buffer, 64 * i);
    }
    expect_ok(end_post_sends(&link.local, works, COUNT_OF(works), NULL));
    for (uint32_t i = 0; i < COUNT_OF(works); i++)
        expect_sent(&link.local, i,
                    i < 2    ? RP_WC_SUCCESS
                    : i == 2 ? RP_WC_REM_ACCESS_ERR
                             : RP_WC_FLUSH_ERR);
    expect_received(&link.local, 9, RP_WC_FLUSH_ERR);
    expect_state(&link.local, RP_QP_ERROR);
    expect_copied(&link.remote_buffer, 0, &link.local_buffer, 0, 128);
    expect_intact_around(&link.remote_buffer, 0, 128);
    const struct link fresh = link_create(NULL, (rp_qp_attr){0});
    expect_link_works(&fresh);
}

static void only_the_chosen_requests_count(const void *unused)
{
    (void)unused;
    const struct link chosen = link_create(NULL, (rp_qp_attr){0});
    const struct link other = link_create(NULL, (rp_qp_attr){0});
    inject(
        (rp_fault){.kind = RP_FAULT_FAIL_WORK, .opcodes = 1U << RP_OP_READ, .qp = chosen.local.qp});
    link_post(&other, &other.local, 1, RP_OP_READ);
    expect_sent(&other.local, 1, RP_WC_SUCCESS);
    expect_link_works(&chosen);
    link_post(&chosen, &chosen.local, 2, RP_OP_READ);
    expect_sent(&chosen.local, 2, RP_WC_RETRY_EXC_ERR);
}

static void a_count_takes_the_port_down(const void *unused)
{
    (void)unused;
    const struct link link = link_create(NULL, (rp_qp_attr){0});
    inject((rp_fault){.kind = RP_FAULT_PORT_DOWN, .nth = 2});
    expect_link_works(&link);
    expect_equal(port_state(side_here()->device), RP_PORT_ACTIVE);
    link_post(&link, &link.local, 1, RP_OP_WRITE);
    expect_sent(&link.local, 1, RP_WC_RETRY_EXC_ERR);
    next_event(RP_EVENT_PORT_ERR);
}

static void timed_faults_trigger_in_order(const void *unused)
{
    (void)unused;
    const int64_t start = now_ms();
    expect_ok(rp_setting_set("faults", "event=gid_change,after=3600s; event=lid_change,after=10ms;"
                                       "event=sm_change,after=30ms; shm7:remove"));
    next_event(RP_EVENT_LID_CHANGE);
    next_event(RP_EVENT_SM_CHANGE);
    expect(now_ms() - start >= 30);
}

/* One bit for each of 64 creations, set where it failed. */
static uint64_t failed_creations(rp_fault fault)
{
    uint64_t failed = 0;
    fault.kind = RP_FAULT_FAIL_CREATE;
    inject(fault);
    for (int i = 0; i < 64; i++) {
        rp_pd *pd = NULL;
        failed |= (uint64_t)(rp_pd_create(side_here()->device, &pd) != RP_OK) << i;
        expect_ok(rp_pd_destroy(pd));
    }
    rp_fault_clear(NULL);
    return failed;
}

static void counts_pick_their_matches(const void *unused)
{
    (void)unused;
    expect_equal(failed_creations((rp_fault){0}), 0x1);
    expect_equal(failed_creations((rp_fault){.nth = 5}), 0x10);
    expect_equal(failed_creations((rp_fault){.every = 4}), 0x8888888888888888);
    expect_equal(failed_creations((rp_fault){.every = 4, .times = 3}), 0x888);
    expect_equal(failed_creations((rp_fault){.every = 1, .after_us = UINT32_MAX}), 0);
    expect_equal(failed_creations((rp_fault){.every = 1, .objects = RP_FAULT_ON_QP}), 0);
}

static void a_seed_picks_the_same_matches(const void *unused)
{
    (void)unused;
    const uint64_t picked = failed_creations((rp_fault){.probability = 0.25, .seed = 1});
    expect_equal(failed_creations((rp_fault){.probability = 0.25, .seed = 1}), picked);
    expect(failed_creations((rp_fault){.probability = 0.25, .seed = 2}) != picked);
    expect_equal(failed_creations((rp_fault){.probability = 1}), UINT64_MAX);
    int triggers = 0;
    for (uint64_t seed = 0; seed < 50; seed++)
        triggers +=
            __builtin_popcountll(failed_creations((rp_fault){.probability = 0.25, .seed = seed}));
    expect(triggers > 700 && triggers < 900);
}

static void each_kind_of_creation_can_fail(const void *unused)
{
    (void)unused;
    rp_device *device = side_here()->device;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    const rp_qp_attr qp_attr = {.size = sizeof(qp_attr), .send_cq = end.send_cq};
    const rp_ah_attr ah_attr = {.size = sizeof(ah_attr), .gid = end.info.local.gid};
    char address[RP_ADDRESS_MAX];
    rp_mr *mr = NULL;
    rp_cq *cq = NULL;
    rp_qp *qp = NULL;
    rp_srq *srq = NULL;
    rp_ah *ah = NULL;
    rp_listener *listener = NULL;
    test_address(address, 0);
    expect_ok(
        rp_setting_set("faults", "fail_create=mr+cq+qp+srq+ah+listener,every=1,status=limit"));
    expect_status(rp_mr_alloc(end.pd, KIB, 0, &mr), RP_ERR_LIMIT);
    expect_mention("injected");
    expect_status(rp_mr_register(end.pd, address, sizeof(address), 0, &mr), RP_ERR_LIMIT);
    expect_status(rp_cq_create(device, NULL, &cq), RP_ERR_LIMIT);
    expect_status(rp_qp_create(end.pd, &qp_attr, &qp), RP_ERR_LIMIT);
    expect_status(rp_srq_create(end.pd, NULL, &srq), RP_ERR_LIMIT);
    expect_status(rp_ah_create(end.pd, &ah_attr, &ah), RP_ERR_LIMIT);
    expect_status(rp_listen(device, address, NULL, &listener), RP_ERR_LIMIT);
    pd_create(side_here());
    expect_ok(rp_setting_set("faults", ""));
    cq_create(side_here(), 1);
}

static void setting_triggers_once_for_each_name(const void *unused)
{
    (void)unused;
    rp_device *device = NULL;
    rp_event event;
    expect_ok(rp_setting_set("faults", "shm1:event=device_fatal"));
    for (int opening = 0; opening < 2; opening++) {
        expect_ok(rp_device_open("shm1", NULL, &device));
        const rp_status status = rp_event_wait(rp_device_events(device), &event, 0);
        expect_ok(rp_device_close(device));
        expect_equal(status, opening == 0 ? RP_OK : RP_ERR_AGAIN);
    }
}

static void *open_and_close(void *stop)
{
    while (!atomic_load((atomic_bool *)stop)) {
        rp_device *device = NULL;
        rp_device_open("shm1", NULL, &device);
        rp_device_close(device);
        sleep_us(100);
    }
    return NULL;
}

static void faults_race_with_opening_and_closing(const void *unused)
{
    (void)unused;
    static const rp_fault_kind kinds[] = {RP_FAULT_PORT_DOWN, RP_FAULT_REMOVE, RP_FAULT_SILENCE};
    static atomic_bool stop;
    uint64_t random = suite_options.seed;
    pthread_t thread;
    expect(pthread_create(&thread, NULL, open_and_close, &stop) == 0);
    for (uint32_t round = 0; round < suite_rounds(200); round++) {
        const rp_fault fault = {.size = sizeof(fault),
                                .kind = kinds[random_below(&random, COUNT_OF(kinds))],
                                .after_us = 200 * random_below(&random, 3),
                                .duration_us = 200 * random_below(&random, 3)};
        expect_ok(rp_fault_inject("shm1", &fault));
        sleep_us(random_below(&random, 500));
        if (random_below(&random, 2) == 0)
            rp_fault_clear("shm1");
    }
    stop = true;
    pthread_join(thread, NULL);
    rp_fault_clear("shm1");
    rp_device *device = NULL;
    expect_ok(rp_device_open("shm1", NULL, &device));
    keep(KEPT_DEVICE, device);
    expect_equal(port_state(device), RP_PORT_ACTIVE);
}

void add_trigger_cases(void)
{
    ADD_CASE("trigger", nth_request_fails_and_the_rest_flush);
    ADD_CASE("trigger", only_the_chosen_requests_count);
    ADD_CASE("trigger", a_count_takes_the_port_down);
    ADD_CASE("trigger", timed_faults_trigger_in_order);
    ADD_CASE("trigger", counts_pick_their_matches);
    ADD_CASE("trigger", a_seed_picks_the_same_matches);
    ADD_CASE("trigger", each_kind_of_creation_can_fail);
    ADD_CASE("trigger", setting_triggers_once_for_each_name);
    ADD_CASE("trigger", faults_race_with_opening_and_closing);
}
