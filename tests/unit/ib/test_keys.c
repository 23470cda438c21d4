/* No provider is given a local address that has not been checked against its region. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fixture.h"

#define IOVA UINT64_C(0x70000000)
#define LENGTH 8192

/* Every way in which an SGE reaches a provider. */
enum route { SEND, READ, ATOMIC, RECEIVE, SRQ_RECEIVE, ROUTES };

static rp_status post(enum route route, rp_sge sge)
{
    static const rp_opcode opcodes[ROUTES] = {[READ] = RP_OP_READ, [ATOMIC] = RP_OP_FETCH_ADD};
    const rp_send_wr send = {.sges = &sge, .sge_count = 1, .opcode = opcodes[route]};
    const rp_recv_wr receive = {.sges = &sge, .sge_count = 1};
    if (route < RECEIVE)
        return rp_post_send(rig.qp, &send, 1, NULL);
    return route == RECEIVE ? rp_post_recv(rig.qp, &receive, 1, NULL)
                            : rp_post_srq_recv(rig.srq, &receive, 1, NULL);
}

static struct ibv_sge as_posted(enum route route, rp_sge sge)
{
    assert_ok(post(route, sge));
    return route < RECEIVE ? *fake.sends[0].sg_list : *fake.receives[0].sg_list;
}

static void make_queues(void)
{
    fake.discards_work = true;
    make_connected_qp((rp_qp_attr){0});
    assert_ok(rp_srq_create(rig.pd, NULL, &rig.srq));
}

static void reach_the_fast_paths(void)
{
    for (int i = 0; i < 1000 * ROUTES; i++)
        assert_ok(post((enum route)(i % ROUTES), rp_mr_sge(rig.mr, 0, 8)));
}

static rp_status import(uint64_t iova, uint32_t access)
{
    const int fd = memfd_create("region", MFD_ALLOW_SEALING);
    assert_return_code(ftruncate(fd, LENGTH) | fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), errno);
    const rp_status status = rp_mr_import(rig.pd, fd, 0, LENGTH, iova, access, &rig.mr);
    close(fd);
    return status;
}

/* The guard is the latest region. The SGE lies in its page, but outside it. */
static void assert_faults(enum route route, rp_sge sge)
{
    const struct ibv_sge posted = as_posted(route, sge);
    assert_int_equal(fake.mr->length, 1);
    assert_int_equal(posted.lkey, fake.mr->lkey);
    assert_in_range(posted.addr - (uintptr_t)fake.mr->addr, 1, 64);
    assert_int_equal(posted.length, sge.length);
}

static void translates_an_iova_under_a_key_without_one(void **state)
{
    (void)state;
    make_queues();
    assert_ok(import(IOVA, RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE));
    assert_int_equal(fake.live_mrs, 2);
    assert_int_equal(fake.iova, IOVA);
    assert_int_equal(rp_mr_rkey(rig.mr), fake.mr->rkey);
    for (int round = 0; round < 2; round++, reach_the_fast_paths()) {
        for (enum route route = SEND; route < ROUTES; route++) {
            const struct ibv_sge posted = as_posted(route, rp_mr_sge(rig.mr, LENGTH - 8, 8));
            assert_int_equal(posted.addr, (uintptr_t)rp_mr_data(rig.mr) + LENGTH - 8);
            assert_int_equal(posted.lkey, fake.mr->lkey - 2); /* the registration before */
        }
    }
    assert_ok(rp_mr_destroy(rig.mr));
    assert_ok(import(IOVA, 0));
    assert_int_equal(fake.live_mrs, 1);
    assert_int_equal(fake.iova, (uintptr_t)rp_mr_data(rig.mr));
}

static void replaces_each_kind_of_bad_sge(void **state)
{
    (void)state;
    rp_pd *other_pd = NULL;
    rp_mr *foreign = NULL;
    rp_mr *read_only = NULL;
    rp_mr *destroyed = NULL;
    make_queues();
    assert_ok(import(IOVA, RP_ACCESS_LOCAL_WRITE));
    assert_ok(rp_pd_create(rig.device, &other_pd));
    assert_ok(rp_mr_alloc(other_pd, LENGTH, RP_ACCESS_LOCAL_WRITE, &foreign));
    assert_ok(rp_mr_alloc(rig.pd, LENGTH, 0, &read_only));
    assert_ok(rp_mr_alloc(rig.pd, LENGTH, RP_ACCESS_LOCAL_WRITE, &destroyed));
    const uint32_t lkey = rp_mr_lkey(rig.mr);
    const rp_sge stale = rp_mr_sge(destroyed, 0, 8);
    const rp_sge bad[] = {
        {IOVA - 1, 8, lkey},
        {IOVA + LENGTH - 7, 8, lkey},
        {UINT64_MAX - 3, 8, lkey},
        {(uintptr_t)rp_mr_data(rig.mr), 8, lkey},
        {IOVA, 8, lkey + 1},
        {IOVA, 8, 0},
        {0, 8, UINT32_MAX},
        {stale.addr, 8, ~stale.lkey},
        stale,
        rp_mr_sge(foreign, 0, 8),
    };
    assert_ok(rp_mr_destroy(destroyed));
    for (int round = 0; round < 2; round++, reach_the_fast_paths()) {
        for (enum route route = SEND; route < ROUTES; route++) {
            for (size_t i = 0; i < COUNT_OF(bad); i++)
                assert_faults(route, bad[i]);
            if (route != SEND)
                assert_faults(route, rp_mr_sge(read_only, 0, 8));
        }
        assert_int_equal(as_posted(SEND, rp_mr_sge(read_only, 0, 8)).addr, rp_mr_addr(read_only));
    }
    assert_ok(rp_mr_destroy(read_only));
    assert_ok(rp_mr_destroy(foreign));
    assert_ok(rp_pd_destroy(other_pd));
}

static void checks_every_sge_of_a_batch(void **state)
{
    (void)state;
    make_connected_qp((rp_qp_attr){.max_recv_sge = 3});
    assert_ok(import(IOVA, RP_ACCESS_LOCAL_WRITE));
    const rp_sge sges[] = {rp_mr_sge(rig.mr, 16, 8), {.addr = 1}, {IOVA, 8, 0}};
    const rp_recv_wr wrs[] = {{.sges = sges, .sge_count = 3}, {.sges = sges, .sge_count = 1}};
    assert_ok(rp_post_recv(rig.qp, wrs, 2, NULL));
    assert_int_equal(fake.receives[0].num_sge, 2);
    assert_int_equal(fake.receives[0].sg_list[1].lkey, fake.mr->lkey);
    for (int i = 0; i < 2; i++)
        assert_int_equal(fake.receives[i].sg_list[0].addr, (uintptr_t)rp_mr_data(rig.mr) + 16);
}

static void refuses_a_bad_sge_that_it_cannot_replace(void **state)
{
    (void)state;
    make_queues();
    fake_fail("ibv_reg_mr_iova2", EDQUOT);
    assert_refused(post(RECEIVE, (rp_sge){IOVA, 8, 0}), RP_ERR_NO_RESOURCES, "outside its region");
    assert_int_equal(fake.post_calls, 0);
}

static void turns_scatter_to_cqe_off_on_mlx5(void **state)
{
    (void)state;
    fake.is_mlx5 = true;
    make_qp((rp_qp_attr){.max_inline = 400});
    assert_false(fake.qp->scatters_to_cqe);
    assert_int_equal(query_qp().max_inline, 200);
    assert_int_equal(query_qp().max_send_sge, 2);
    assert_ok(import(IOVA, 0));
}

static void offers_less_where_the_provider_always_copies(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_HNS;
    make_queues();
    assert_status(import(0, 0), RP_ERR_UNSUPPORTED);
    for (enum route route = READ; route < ROUTES; route++)
        assert_refused(post(route, (rp_sge){IOVA, 8, 0}), RP_ERR_INVALID, "SGE 0");
    assert_int_equal(fake.post_calls, 0);
}

static void names_a_bad_sge_that_hfi1_would_refuse(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_HFI1;
    make_queues();
    assert_refused(post(SEND, (rp_sge){IOVA, 8, 5}), RP_ERR_INVALID,
                   "8 bytes at 0x70000000 with lkey 0x5");
    assert_faults(RECEIVE, (rp_sge){IOVA, 8, 5});
}

static void refuses_an_iova_on_siw_and_fills_its_empty_receives(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_SIW;
    make_qp((rp_qp_attr){0});
    assert_status(import(IOVA, RP_ACCESS_REMOTE_READ), RP_ERR_UNSUPPORTED);
    assert_ok(import(0, RP_ACCESS_REMOTE_READ));
    post_receives(1, 1);
    assert_int_equal(fake.receives[0].num_sge, 1);
    assert_int_equal(fake.receives[0].sg_list->length, 0);
}

static void registers_memory_that_only_the_device_can_reach(void **state)
{
    (void)state;
    fake.takes_dmabuf = true;
    make_queues();
    assert_refused(rp_mr_register_dmabuf(rig.pd, 999, 0, 8, IOVA, 0, &rig.mr), RP_ERR_BAD_MEMORY,
                   "not a dma-buf");
    assert_ok(rp_mr_register_dmabuf(rig.pd, STDERR_FILENO, 0x10010, 64, IOVA + 16, 0, &rig.mr));
    assert_ptr_equal(fake.mr->addr, (void *)0x10010);
    assert_int_equal(as_posted(SEND, rp_mr_sge(rig.mr, 8, 8)).addr, IOVA + 24);
    assert_ok(rp_mr_destroy(rig.mr));

    void *gpu = mmap(NULL, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fake_fail("ibv_reg_mr_iova2", EFAULT);
    assert_refused(rp_mr_register(rig.pd, gpu, LENGTH, 0, &rig.mr), RP_ERR_BAD_MEMORY, "GPU");
    assert_ok(rp_mr_register(rig.pd, gpu, LENGTH, 0, &rig.mr));
    release_rig();
    munmap(gpu, LENGTH);
}

static atomic_bool churned;

/* Makes the table grow several times. */
static void *churn_regions(void *unused)
{
    static char buffer[8];
    static rp_mr *mrs[600];
    for (size_t i = 0; i < COUNT_OF(mrs); i++)
        rp_mr_register(rig.pd, buffer, sizeof buffer, 0, &mrs[i]);
    for (size_t i = 0; i < COUNT_OF(mrs); i++)
        rp_mr_destroy(mrs[i]);
    churned = true;
    return mrs[COUNT_OF(mrs) - 1] != NULL ? &rig : unused;
}

static void keeps_translating_while_other_regions_come_and_go(void **state)
{
    (void)state;
    pthread_t thread;
    void *all_registered = NULL;
    int wrong = 0;
    fake.device.max_mr = 1000;
    make_queues();
    assert_ok(import(IOVA, 0));
    assert_int_equal(pthread_create(&thread, NULL, churn_regions, NULL), 0);
    do
        wrong += as_posted(SEND, rp_mr_sge(rig.mr, 0, 8)).addr != (uintptr_t)rp_mr_data(rig.mr);
    while (!churned);
    pthread_join(thread, &all_registered);
    assert_non_null(all_registered);
    assert_int_equal(wrong, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(translates_an_iova_under_a_key_without_one),
        TEST(replaces_each_kind_of_bad_sge),
        TEST(checks_every_sge_of_a_batch),
        TEST(refuses_a_bad_sge_that_it_cannot_replace),
        TEST(turns_scatter_to_cqe_off_on_mlx5),
        TEST(offers_less_where_the_provider_always_copies),
        TEST(names_a_bad_sge_that_hfi1_would_refuse),
        TEST(refuses_an_iova_on_siw_and_fills_its_empty_receives),
        TEST(registers_memory_that_only_the_device_can_reach),
        TEST(keeps_translating_while_other_regions_come_and_go),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
