/* What each adapter says that it can do must work, and the rest must be refused in words. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters.h"

#define ANY_RC (RP_CAP_RC | RP_CAP_MR_IMPORT)
#define INFINIBAND_RC (ANY_RC | RP_CAP_IMMEDIATE | RP_CAP_CONNECT_ENDPOINT | RP_CAP_RNR_RETRY)
#define SOLICITED_SRQ (RP_CAP_ARM_SOLICITED | RP_CAP_SRQ | RP_CAP_ATOMIC)
#define FULL_INFINIBAND                                                                  \
    (INFINIBAND_RC | SOLICITED_SRQ | RP_CAP_UD | RP_CAP_CQ_RESIZE | RP_CAP_DENY_ACCESS | \
     RP_CAP_QP_RESET)

/* The least that each device must offer, so that no case passes by being skipped. */
static const struct promise {
    const char *device;
    uint64_t caps;
    uint32_t max_sge;
    uint32_t max_read_sge;
} promises[] = {
    {"mlx5_0", FULL_INFINIBAND, RP_MAX_SGE, RP_MAX_SGE},
    {"irdma0", INFINIBAND_RC | RP_CAP_UD | RP_CAP_CQ_RESIZE | RP_CAP_ARM_SOLICITED, 13, 13},
    {"bnxt_re0", INFINIBAND_RC | SOLICITED_SRQ | RP_CAP_UD | RP_CAP_QP_RESET, 6, 6},
    {"cxgb4_0", ANY_RC | RP_CAP_SRQ | RP_CAP_ARM_SOLICITED, 4, 1},
    {"hfi1_0", FULL_INFINIBAND, RP_MAX_SGE, RP_MAX_SGE},
    {"erdma_0", ANY_RC | RP_CAP_ATOMIC | RP_CAP_ARM_SOLICITED, 1, 1},
    {"mana_0", INFINIBAND_RC, 15, 15},
    {"efa_0", RP_CAP_UD | RP_CAP_MR_IMPORT, 2, 0},
};

static const char *adapter_name(void)
{
    return side_here()->info.name + (through_daemon() ? strlen("proxy:") : 0);
}

/* Returns whether the device has the capability, having checked the call's result either way. */
static bool works_or_is_refused(rp_cap cap, int result)
{
    suite_step("%s", rp_cap_name(cap));
    if (side_has(cap)) {
        expect_ok(result);
        return true;
    }
    expect_status(result, RP_ERR_UNSUPPORTED);
    expect_mention(adapter_name());
    return false;
}

static rp_status try_qp(rp_qp_attr attr)
{
    rp_qp *qp = NULL;
    rp_pd *pd = pd_create(side_here());
    attr.size = sizeof attr;
    attr.send_cq = cq_create(side_here(), 256);
    const rp_status status = rp_qp_create(pd, &attr, &qp);
    if (status == RP_OK)
        keep(KEPT_QP, qp);
    return status;
}

static void offers_what_the_adapter_has(void)
{
    const rp_device_info *info = &side_here()->info;
    const struct promise *promise = promises;
    while (strcmp(promise->device, adapter_name()) != 0)
        expect(++promise < promises + COUNT_OF(promises));
    const uint64_t direct_only = through_daemon() ? RP_CAP_MR_IMPORT : 0;
    const uint64_t missing = promise->caps & ~direct_only & ~info->caps;
    if (missing != 0)
        fail_at(HERE, "it lacks %s", rp_cap_name((rp_cap)(missing & -missing)));
    expect_equal(info->max_sge, promise->max_sge);
    if (side_has(RP_CAP_RC))
        expect_equal(info->max_read_sge, promise->max_read_sge);
    expect(info->max_message_size >= 4 * KIB && info->cq_vectors >= 1);
}

static void expect_default_device(const char *wanted)
{
    char named[RP_NAME_MAX];
    rp_device *device = NULL;
    memcpy(named, side_here()->info.name, sizeof named);
    unsetenv("RDMAPROXY_DEVICE");
    const rp_status status = rp_device_open(NULL, NULL, &device);
    setenv("RDMAPROXY_DEVICE", named, 1);
    expect_ok(status);
    keep(KEPT_DEVICE, device);
    if (strcmp(rp_device_name(device), wanted) != 0)
        fail_at(HERE, "the default is %s, not %s", rp_device_name(device), wanted);
}

static void is_the_default_only_with_rc(void)
{
    expect_default_device(side_has(RP_CAP_RC) ? adapter_name() : "shm");
}

static void creates_qps_up_to_its_limits(void)
{
    const rp_device_info *info = &side_here()->info;
    const rp_qp_type type = side_has(RP_CAP_RC) ? RP_QP_RC : RP_QP_UD;
    works_or_is_refused(RP_CAP_RC, try_qp((rp_qp_attr){.type = RP_QP_RC}));
    works_or_is_refused(RP_CAP_UD, try_qp((rp_qp_attr){.type = RP_QP_UD}));
    expect_ok(try_qp((rp_qp_attr){.type = type,
                                  .max_inline = 1024,
                                  .max_send_sge = info->max_sge,
                                  .max_recv_sge = info->max_sge}));
    expect_status(try_qp((rp_qp_attr){.type = type, .max_recv_sge = info->max_sge + 1}),
                  RP_ERR_LIMIT);
    expect_status(try_qp((rp_qp_attr){.type = type, .send_depth = info->max_qp_depth + 1}),
                  RP_ERR_LIMIT);
    if (type == RP_QP_RC)
        works_or_is_refused(RP_CAP_RNR_RETRY,
                            try_qp((rp_qp_attr){.tuning.rnr_retries = RP_RETRY_FOREVER}));
}

static void resizes_and_arms_cqs(void)
{
    rp_cq *cq = cq_create(side_here(), 16);
    if (works_or_is_refused(RP_CAP_CQ_RESIZE, rp_cq_resize(cq, 4096)))
        expect(rp_cq_depth(cq) >= 4096);
    works_or_is_refused(RP_CAP_ARM_SOLICITED, rp_cq_arm(cq, RP_ARM_SOLICITED));
}

static void creates_and_queries_srqs(void)
{
    rp_srq *srq = NULL;
    rp_srq_info info = {.size = sizeof info};
    if (!works_or_is_refused(RP_CAP_SRQ, rp_srq_create(pd_create(side_here()), NULL, &srq)))
        return;
    keep(KEPT_SRQ, srq);
    expect_ok(rp_srq_arm(srq, 3));
    expect_ok(rp_srq_query(srq, &info));
    expect_equal(info.limit, 3);
}

/* A region may ask for a right that the adapter could never grant, or is told that it cannot. */
static void registers_each_right(void)
{
    static const uint32_t rights[] = {RP_ACCESS_REMOTE_READ, RP_ACCESS_REMOTE_WRITE,
                                      RP_ACCESS_REMOTE_ATOMIC, RP_ACCESS_RELAXED_ORDERING};
    static const rp_cap needs[] = {RP_CAP_RC, RP_CAP_RC, RP_CAP_ATOMIC, 0};
    rp_pd *pd = pd_create(side_here());
    for (size_t i = 0; i < COUNT_OF(rights); i++) {
        rp_mr *mr = NULL;
        const rp_status status = rp_mr_alloc(pd, KIB, RP_ACCESS_LOCAL_WRITE | rights[i], &mr);
        if (status == RP_OK)
            keep(KEPT_MR, mr);
        else if (needs[i] != 0)
            works_or_is_refused(needs[i], status);
        else
            expect_ok(status);
    }
}

static void send_from(const struct pair *pair, rp_mr *mr, const uint8_t *bytes)
{
    uint8_t arrived[SMALL];
    keep(KEPT_MR, mr);
    post_receive(&pair->responder, 1, buffer_sge(&pair->remote, 0, SMALL));
    post_send(&pair->requester, work_create(2, RP_OP_SEND, rp_mr_sge(mr, 0, SMALL)));
    expect_received(&pair->responder, 1, RP_WC_SUCCESS);
    expect_sent(&pair->requester, 2, RP_WC_SUCCESS);
    buffer_read(&pair->remote, 0, arrived, SMALL);
    expect(memcmp(arrived, bytes, SMALL) == 0);
}

static void sends_from_on_demand_and_dma_buf_memory(void)
{
    static uint8_t bytes[SMALL] = "from memory that the library did not allocate";
    const struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    const bool mlx5 = strcmp(side_here()->info.name, "mlx5_0") == 0;
    expect(!mlx5 || (side_has(RP_CAP_ON_DEMAND) && side_has(RP_CAP_DMABUF)));
    rp_pd *pd = pair.requester.pd;
    rp_mr *mr = NULL;
    if (works_or_is_refused(RP_CAP_ON_DEMAND,
                            rp_mr_register(pd, bytes, SMALL, RP_ACCESS_ON_DEMAND, &mr)))
        send_from(&pair, mr, bytes);
    const int fd = sealed_memfd(PAIR_SIZE);
    expect_equal(pwrite(fd, bytes, SMALL, 0), SMALL);
    const rp_status status = rp_mr_register_dmabuf(pd, fd, 0, PAIR_SIZE, 0x7000000, 0, &mr);
    close(fd);
    /* Verbs has no bit for dma-buf, so the driver may still say no. */
    if (status != RP_OK && !mlx5)
        expect_status(status, RP_ERR_UNSUPPORTED);
    else if (works_or_is_refused(RP_CAP_DMABUF, status))
        send_from(&pair, mr, bytes);
}

static void reads_into_as_many_sges_as_it_says(void)
{
    const rp_device_info *info = &side_here()->info;
    const struct pair pair =
        pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){.max_send_sge = info->max_sge});
    struct work read = work_create(1, RP_OP_READ, (rp_sge){0});
    work_aim(&read, &pair.remote, 0);
    for (size_t i = 0; i <= info->max_read_sge; i++)
        read.sges[i] = buffer_sge(&pair.local, 2 * i * SMALL, SMALL);
    read.wr.sge_count = info->max_read_sge + 1;
    expect_status(end_post_sends(&pair.requester, &read, 1, NULL), RP_ERR_LIMIT);
    read.wr.sge_count = info->max_read_sge;
    post_send(&pair.requester, read);
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    for (size_t i = 0; i < info->max_read_sge; i++)
        expect_copied(&pair.local, 2 * i * SMALL, &pair.remote, i * SMALL, SMALL);
}

static void carries_immediates_and_atomics(void)
{
    static const rp_opcode opcodes[] = {RP_OP_SEND_IMM, RP_OP_WRITE_IMM, RP_OP_FETCH_ADD};
    struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){.flags = RP_QP_SIGNAL_ALL});
    for (size_t i = 0; i < COUNT_OF(opcodes); i++) {
        const rp_cap cap = opcode_is_atomic(opcodes[i]) ? RP_CAP_ATOMIC : RP_CAP_IMMEDIATE;
        pair.opcode = opcodes[i];
        const struct work work = pair_work(&pair, 1, 0, 8);
        if (side_has(cap))
            expect_transfer(&pair, opcodes[i], 8);
        else
            works_or_is_refused(cap, end_post_sends(&pair.requester, &work, 1, NULL));
    }
}

/* The data is in no region and changes after the post, so it arrives only if it was copied. */
static void sends_as_much_inline_as_it_grants(void)
{
    uint8_t bytes[KIB];
    uint8_t arrived[KIB];
    const struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){.max_inline = 200});
    const uint32_t granted = pair.requester.info.max_inline;
    expect(granted < sizeof bytes);
    memset(bytes, 'i', sizeof bytes);
    struct work send = work_create(1, RP_OP_SEND, (rp_sge){(uintptr_t)bytes, granted + 1, 0});
    send.wr.flags |= RP_SEND_INLINE;
    expect_status(end_post_sends(&pair.requester, &send, 1, NULL), RP_ERR_LIMIT);
    send.sges[0].length = granted;
    post_receive(&pair.responder, 2, buffer_sge(&pair.remote, 0, KIB));
    post_send(&pair.requester, send);
    memset(bytes, 0, sizeof bytes);
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_equal(expect_received(&pair.responder, 2, RP_WC_SUCCESS).length, granted);
    buffer_read(&pair.remote, 0, arrived, granted);
    for (uint32_t i = 0; i < granted; i++)
        expect_equal(arrived[i], 'i');
}

static void enforces_denied_access(void)
{
    const rp_qp_attr attr = {.tuning.deny_access = RP_ACCESS_REMOTE_WRITE};
    skip_without(RP_CAP_RC);
    if (!works_or_is_refused(RP_CAP_DENY_ACCESS, try_qp(attr)))
        return;
    struct pair pair = pair_connected(MEMORY_ALLOCATED, attr);
    pair.opcode = RP_OP_WRITE;
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    expect(next_completion(&pair.requester, QUEUE_SEND).status != RP_WC_SUCCESS);
    expect_intact_around(&pair.remote, 0, 0);
}

static void connects_from_endpoints(void)
{
    struct pair pair = pair_unconnected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    const rp_endpoint peer = end_query(&pair.responder).local;
    if (!works_or_is_refused(RP_CAP_CONNECT_ENDPOINT,
                             rp_connect_endpoint(pair.requester.qp, &peer)))
        return;
    end_aim(&pair.responder, &pair.requester);
    expect_transfer(&pair, RP_OP_SEND, SMALL);
    const rp_qp_info info = end_query(&pair.requester);
    expect_equal(info.state, RP_QP_RTS);
    expect_equal(info.peer.qp_num, peer.qp_num);
}

static void resets_a_qp_for_another_connection(void)
{
    struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    expect_transfer(&pair, RP_OP_SEND, SMALL);
    if (works_or_is_refused(RP_CAP_QP_RESET, rp_qp_modify(pair.requester.qp, RP_QP_RESET, NULL))) {
        await_event(&pair.responder, RP_EVENT_DISCONNECTED);
        expect_ok(end_modify(&pair.responder, RP_QP_RESET, NULL, NULL));
        expect_ok(end_modify(&pair.requester, RP_QP_INIT, NULL, NULL));
        expect_ok(end_modify(&pair.responder, RP_QP_INIT, NULL, NULL));
        pair_connect(&pair);
    }
    expect_transfer(&pair, RP_OP_SEND, SMALL);
}

const struct adapter_case capability_cases[] = {
    CASE(offers_what_the_adapter_has),
    CASE(is_the_default_only_with_rc),
    CASE(creates_qps_up_to_its_limits),
    CASE(resizes_and_arms_cqs),
    CASE(creates_and_queries_srqs),
    CASE(registers_each_right),
    CASE(sends_from_on_demand_and_dma_buf_memory),
    CASE(reads_into_as_many_sges_as_it_says),
    CASE(carries_immediates_and_atomics),
    CASE(sends_as_much_inline_as_it_grants),
    CASE(enforces_denied_access),
    CASE(connects_from_endpoints),
    CASE(resets_a_qp_for_another_connection),
    {0},
};

/* The cases below run on a host with efa_0, mlx5_0 at 192.0.2.2 and irdma0 at 192.0.2.3. */

static void the_default_passes_over_efa(void)
{
    expect_default_device("mlx5_0");
}

static void a_hub_listens_on_all_its_adapters(void)
{
    static const char *const paths[] = {"mlx5_0@192.0.2.2:7477", "irdma0@192.0.2.3:7477"};
    rp_hub *server = NULL;
    rp_hub *client = NULL;
    rp_acceptor *acceptor = NULL;
    rp_listener *second = NULL;
    expect_ok(rp_hub_open("mlx5_0,irdma0", NULL, &server));
    expect_ok(rp_hub_open("mlx5_0,irdma0", NULL, &client));
    expect_ok(rp_channel_listen(server, "*:7477", 0, &acceptor));
    expect_status(rp_listen(side_here()->device, "*:7477", NULL, &second), RP_ERR_ADDRESS_IN_USE);
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        rp_channel *near = NULL;
        rp_channel *far = NULL;
        rp_channel_info info = {.size = sizeof info};
        expect_ok(rp_channel_connect(client, paths[i], &near, PATIENCE_MS));
        expect_ok(rp_channel_accept(acceptor, &far, PATIENCE_MS));
        expect_ok(rp_channel_query(far, &info));
        expect(strncmp(paths[i], info.device_name, strlen("mlx5_0")) == 0);
        expect_ok(rp_channel_close(near, PATIENCE_MS));
        expect_ok(rp_channel_close(far, PATIENCE_MS));
    }
    expect_ok(rp_acceptor_close(acceptor));
    expect_ok(rp_hub_close(client));
    expect_ok(rp_hub_close(server));
}

static void a_connection_leaves_from_its_source_address(void)
{
    char address[RP_ADDRESS_MAX];
    rp_conn_info request;
    const struct pair pair = pair_unconnected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    const rp_conn_attr attr = {.size = sizeof attr, .flags = RP_CONN_NONBLOCK};
    rp_listener *listener = side_listen(side_here(), address);
    expect_ok(rp_connect_from(pair.requester.qp, "192.0.2.2:7000", address, &attr));
    expect_ok(rp_reject(side_take_request(side_here(), listener, &request), NULL, 0));
    expect(strcmp(request.peer_address, "192.0.2.2:7000") == 0);
}

const struct adapter_case several_cases[] = {
    CASE(the_default_passes_over_efa),
    CASE(a_hub_listens_on_all_its_adapters),
    CASE(a_connection_leaves_from_its_source_address),
    {0},
};
