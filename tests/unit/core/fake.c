#include "fake.h"

#include <dirent.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/api.h"
#include "core/post.h"

struct fake fake;

struct fake_cq {
    rp_cq handle;
    pthread_mutex_t mutex;
    pthread_cond_t filled;
    struct rp__flag ready;
    unsigned held;
    bool armed;
};

static rp_status run(const char *operation)
{
    if (fake.failing != NULL && strcmp(fake.failing, operation) == 0)
        return rp_fail(RP_ERR_SYSTEM, "%s was told to fail", operation);
    return RP_OK;
}

static void dawdle(rp_device *device, const char *operation)
{
    const char *slow = fake.slow;
    if (slow == NULL || strcmp(slow, operation) != 0)
        return;
    fake.slow_calls++;
    rp__device_unlock(device);
    while (fake.slow == slow)
        sleep_us(200);
    rp__device_relock(device);
}

static rp_status create(const char *operation)
{
    RP__TRY(run(operation));
    fake.live_objects++;
    return RP_OK;
}

static rp_status open_device(rp_device *device)
{
    rp_device_info *info = &device->info;
    info->port_count = 2;
    info->caps =
        strcmp(info->name, "shm") == 0 ? RP__CAPS_FULL_RC | RP_CAP_SRQ : ~(uint64_t)RP_CAP_FAULTS;
    info->caps &= ~fake.lacks;
    info->max_read_sge = FAKE_MAX_READ_SGE;
    info->max_mr_size = UINT64_C(1) << 40;
    info->max_message_size = FAKE_MAX_MESSAGE;
    info->max_pds = FAKE_MAX_PDS;
    info->max_mrs = info->max_cqs = info->max_qps = info->max_srqs = info->max_ahs = 1U << 20;
    info->max_cq_depth = info->max_qp_depth = info->max_srq_depth = FAKE_MAX_DEPTH;
    info->max_sge = FAKE_MAX_SGE;
    info->max_reads_in_flight = 8;
    return create("open");
}

static rp_status query_port(rp_device *device, uint32_t port, rp_port_info *info)
{
    (void)device;
    info->state = port == 2 ? RP_PORT_ACTIVE : RP_PORT_DOWN;
    info->link_layer = fake.link_layer;
    info->pkey_count = 3;
    info->gid_count = COUNT_OF(fake.gids);
    return RP_OK;
}

static rp_status query_gid(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                           rp_gid_type *type)
{
    (void)device, (void)port;
    if (index >= COUNT_OF(fake.gids) || rp__all_zero(&fake.gids[index], sizeof(*gid)))
        return rp_fail(RP_ERR_NOT_FOUND, "no such GID");
    *gid = fake.gids[index];
    *type = fake.gid_type;
    return RP_OK;
}

static rp_status query_pkey(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey)
{
    (void)device;
    *pkey = (uint16_t)(port << 8 | index);
    return RP_OK;
}

#define CREATOR(name, type)             \
    static rp_status name(type *handle) \
    {                                   \
        (void)handle;                   \
        return create(#name);           \
    }
#define DESTROYER(name, type)      \
    static void name(type *handle) \
    {                              \
        (void)handle;              \
        fake.live_objects--;       \
    }
CREATOR(pd_create, rp_pd)
CREATOR(ah_create, rp_ah)
DESTROYER(close_device, rp_device)
DESTROYER(pd_destroy, rp_pd)
DESTROYER(ah_destroy, rp_ah)
DESTROYER(qp_destroy, rp_qp)
DESTROYER(srq_destroy, rp_srq)
DESTROYER(unlisten, rp_listener)

static rp_status mr_create(rp_mr *mr)
{
    dawdle(mr->object.device, "mr_create");
    fake.last_region = *mr;
    if (mr->cpu_unreadable && fake.failing != NULL)
        return rp_fail(RP_ERR_BAD_MEMORY, "the driver refuses");
    return create("mr_create");
}

static rp_status mr_import(rp_mr *mr, int fd)
{
    (void)fd;
    return mr_create(mr);
}

static rp_status mr_destroy(rp_mr *mr)
{
    (void)mr;
    RP__TRY(run("mr_destroy"));
    fake.live_objects--;
    return RP_OK;
}

static struct fake_cq *lock_cq(rp_cq *handle)
{
    struct fake_cq *cq = RP__CONTAINER(handle, struct fake_cq, handle);
    pthread_mutex_lock(&cq->mutex);
    return cq;
}

void fake_complete(rp_cq *cq, unsigned count)
{
    struct fake_cq *queue = lock_cq(cq);
    queue->held += count;
    if (queue->armed && count != 0) {
        queue->armed = false;
        rp__flag_set(&queue->ready, true);
    }
    pthread_cond_signal(&queue->filled);
    pthread_mutex_unlock(&queue->mutex);
}

static int cq_poll(rp_cq *handle, rp_wc *wcs, int max)
{
    struct fake_cq *cq = lock_cq(handle);
    cq->held += ++fake.polls == fake.complete_at_poll;
    const unsigned count = RP__MIN(cq->held, (unsigned)max);
    cq->held -= count;
    pthread_mutex_unlock(&cq->mutex);
    memset(wcs, 0, count * sizeof(*wcs));
    return (int)count;
}

static rp_status cq_create(rp_cq *handle)
{
    struct fake_cq *cq = RP__CONTAINER(handle, struct fake_cq, handle);
    RP__TRY(create("cq_create"));
    handle->poll = cq_poll;
    cq->ready.fd = -1;
    pthread_mutex_init(&cq->mutex, NULL);
    rp__cond_init(&cq->filled);
    return RP_OK;
}

static void cq_destroy(rp_cq *handle)
{
    rp__flag_close(&RP__CONTAINER(handle, struct fake_cq, handle)->ready);
    fake.live_objects--;
}

static rp_status cq_resize(rp_cq *cq, uint32_t depth)
{
    cq->depth = depth;
    return RP_OK;
}

static int cq_open_fd(rp_cq *handle)
{
    RP__TRY(run("cq_open_fd"));
    struct fake_cq *cq = lock_cq(handle);
    const rp_status status = rp__flag_open(&cq->ready);
    pthread_mutex_unlock(&cq->mutex);
    return status == RP_OK ? cq->ready.fd : status;
}

static rp_status cq_arm(rp_cq *handle, rp_arm arm)
{
    (void)arm;
    struct fake_cq *cq = lock_cq(handle);
    rp__flag_set(&cq->ready, false);
    cq->armed = true;
    fake.sleeps++;
    pthread_mutex_unlock(&cq->mutex);
    return RP_OK;
}

static void cq_sleep(rp_cq *handle, uint64_t deadline_ns)
{
    struct fake_cq *cq = lock_cq(handle);
    fake.sleeps++;
    cq->held += fake.complete_in_sleep;
    if (cq->held == 0)
        rp__cond_wait(&cq->filled, &cq->mutex, deadline_ns);
    pthread_mutex_unlock(&cq->mutex);
}

static rp_status post_send(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    uint32_t taken = 0;
    uint32_t length = 0;
    while (taken < count && rp__send_wr_valid(qp, &wrs[taken], &length) &&
           (qp->attr.type == RP_QP_RC || rp__datagram_wr_valid(qp, &wrs[taken])))
        rp__count_traffic(&qp->counters.posted[wrs[taken++].opcode], length);
    if (posted != NULL)
        *posted = taken;
    return taken == count ? RP_OK : rp__refuse_send(qp, &wrs[taken]);
}

static rp_status post_recv(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    const bool valid = rp__recv_wr_valid(qp, wrs);
    if (posted != NULL)
        *posted = valid ? count : 0;
    return valid ? RP_OK : rp__refuse_recv(qp, wrs);
}

static rp_status qp_create(rp_qp *qp)
{
    qp->post_send = post_send;
    qp->post_recv = post_recv;
    qp->local.qp_num = qp->object.id;
    dawdle(qp->object.device, "qp_create");
    return create("qp_create");
}

static rp_status qp_modify(rp_qp *qp, struct rp__transition *transition)
{
    RP__TRY(run("qp_modify"));
    if (transition->to != RP_QP_ERROR)
        dawdle(qp->object.device, "qp_modify");
    rp__qp_set_state(qp, transition->to);
    return RP_OK;
}

static rp_status qp_drain(rp_qp *qp, uint64_t deadline_ns)
{
    if (fake.never_drains) {
        rp__poll(NULL, 0, deadline_ns);
        return rp_fail(RP_ERR_TIMEOUT, "it never drains");
    }
    return qp->state == RP_QP_ERROR ? RP_OK : RP_ERR_STATE;
}

static rp_status post_srq_recv(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    *posted = rp__recv_shape_valid(wrs, srq->max_sge) ? count : 0;
    return *posted == count ? RP_OK : rp__refuse_srq_recv(srq, wrs);
}

struct fake_srq {
    rp_srq handle;
    uint32_t limit;
};

static rp_status srq_create(rp_srq *srq)
{
    srq->post_recv = post_srq_recv;
    return create("srq_create");
}

static rp_status srq_arm(rp_srq *srq, uint32_t limit)
{
    RP__CONTAINER(srq, struct fake_srq, handle)->limit = limit;
    return RP_OK;
}

static rp_status srq_limit(rp_srq *srq, uint32_t *limit)
{
    *limit = RP__CONTAINER(srq, struct fake_srq, handle)->limit;
    return RP_OK;
}

static rp_status reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                            rp_ah_attr *attr)
{
    (void)device, (void)grh;
    attr->lid = wc->source_lid;
    return RP_OK;
}

static rp_status attach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    (void)qp, (void)group, (void)lid;
    RP__TRY(run("attach"));
    fake.attachments++;
    return RP_OK;
}

static void detach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    (void)qp, (void)group, (void)lid;
    fake.attachments--;
}

static rp_status start_listening(rp_listener *listener, const struct rp__address *address)
{
    listener->port = address->port;
    rp__address_format_ip((const struct sockaddr *)&address->ip, listener->address);
    return create("listen");
}

static struct rp__private_data as_data(const char *text)
{
    return (struct rp__private_data){(const uint8_t *)text, (uint32_t)strlen(text)};
}

rp_request *fake_request(rp_listener *listener, const char *private_data)
{
    pthread_mutex_lock(&listener->object.device->mutex);
    rp_request *request = rp__request_arrived(listener, as_data(private_data));
    if (request != NULL)
        snprintf(request->conn.peer_address, RP_ADDRESS_MAX, "127.0.0.1:5");
    pthread_mutex_unlock(&listener->object.device->mutex);
    return request;
}

void fake_establish(rp_qp *qp, const char *private_data)
{
    rp__qp_set_state(qp, RP_QP_RTS);
    rp__conn_established(qp, as_data(private_data));
}

void fake_lose(rp_device *device)
{
    pthread_mutex_lock(&device->mutex);
    rp__device_lose(device, RP_EVENT_DEVICE_REMOVED, "the test pulled it out");
    pthread_mutex_unlock(&device->mutex);
}

static rp_status start_exchange(rp_qp *qp, const char *operation)
{
    RP__TRY(run(operation));
    if (fake.answers_at_once)
        fake_establish(qp, "");
    return RP_OK;
}

static rp_status start_connect(rp_qp *qp, const struct rp__address *address,
                               struct rp__private_data data)
{
    (void)address, (void)data;
    return start_exchange(qp, "connect");
}

static rp_status connect_from(rp_qp *qp, const struct rp__address *source,
                              const struct rp__address *address, struct rp__private_data data)
{
    rp__address_format_ip((const struct sockaddr *)&source->ip, fake.last_source);
    return start_connect(qp, address, data);
}

static rp_status start_accept(rp_request *request, rp_qp *qp, struct rp__private_data data)
{
    (void)request, (void)data;
    return start_exchange(qp, "accept");
}

static void reject(rp_request *request, struct rp__private_data data)
{
    (void)request, (void)data;
    fake.rejects++;
    rp_fail(RP_ERR_SYSTEM, "an error message that must not replace the caller's");
}

static void disconnect(rp_qp *qp)
{
    (void)qp;
    fake.disconnects++;
}

#define COMMON_OPS                                                                                 \
    .object_size =                                                                                 \
        {[RP__KIND_CQ] = sizeof(struct fake_cq), [RP__KIND_SRQ] = sizeof(struct fake_srq)},        \
    .open = open_device, .close = close_device, .port_query = query_port, .port_gid = query_gid,   \
    .port_pkey = query_pkey, .mr_alloc = mr_create, .mr_register = mr_create,                      \
    .mr_destroy = mr_destroy, .cq_create = cq_create, .cq_destroy = cq_destroy,                    \
    .cq_open_fd = cq_open_fd, .cq_arm = cq_arm, .qp_create = qp_create, .qp_destroy = qp_destroy,  \
    .qp_modify = qp_modify, .qp_drain = qp_drain, .listen = start_listening, .unlisten = unlisten, \
    .connect = start_connect, .accept = start_accept, .reject = reject, .disconnect = disconnect

static const struct rp__device_ops adapter_ops = {
    COMMON_OPS,
    .pd_create = pd_create,
    .pd_destroy = pd_destroy,
    .mr_import = mr_import,
    .mr_register_dmabuf = mr_import,
    .connect_from = connect_from,
    .cq_resize = cq_resize,
    .srq_create = srq_create,
    .srq_destroy = srq_destroy,
    .srq_arm = srq_arm,
    .srq_limit = srq_limit,
    .ah_create = ah_create,
    .ah_destroy = ah_destroy,
    .ah_reply_attr = reply_attr,
    .multicast_attach = attach,
    .multicast_detach = detach,
};
static const struct rp__device_ops shm_ops = {COMMON_OPS, .cq_sleep = cq_sleep};

static int list_adapters(rp_device_entry *entries, int max)
{
    if (fake.adapter_count == 0)
        return rp_fail(RP_ERR_NO_DEVICE, "no adapter is fitted");
    for (int i = 0; i < RP__MIN(max, fake.adapter_count); i++) {
        entries[i] = (rp_device_entry){.active_ports = i != 0,
                                       .flags = fake.adapters_lack_rc ? RP_DEVICE_NO_RC : 0};
        snprintf(entries[i].name, RP_NAME_MAX, "fake%d", i);
    }
    return fake.adapter_count;
}

static int list_shm(rp_device_entry *entries, int max)
{
    if (max > 0)
        entries[0] = (rp_device_entry){.name = "shm", .active_ports = 1};
    return 1;
}

static bool claims_adapter(const char *name)
{
    fake.adapter_look_ups++;
    return strncmp(name, "fake", 4) == 0;
}

static bool claims_shm(const char *name)
{
    return strcmp(name, "shm") == 0;
}

/* Port 1 alone has a route. */
static rp_status route(const struct rp__address *address, char name[RP_NAME_MAX])
{
    snprintf(name, RP_NAME_MAX, "fake1");
    return address->port == 1 ? RP_OK : RP_ERR_UNREACHABLE;
}

static const struct rp__backend adapters = {.name = "ib",
                                            .ops = &adapter_ops,
                                            .list = list_adapters,
                                            .claims = claims_adapter,
                                            .route = route};
static const struct rp__backend shm = {
    .name = "shm", .ops = &shm_ops, .list = list_shm, .claims = claims_shm};
const struct rp__backend *const rp__backends[] = {&adapters, &shm, NULL};

static unsigned descriptors_at_start;

unsigned count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    expect(folder != NULL);
    unsigned count = 0;
    while (readdir(folder) != NULL)
        count++;
    closedir(folder);
    return count;
}

rp_status rig_qp(const struct rig *rig, rp_qp_attr attr, rp_qp **qp)
{
    attr.size = sizeof(attr);
    attr.send_cq = rig->cq;
    return rp_qp_create(rig->pd, &attr, qp);
}

static int rig_up_on(const char *name, void **state)
{
    static struct rig rig;
    *state = &rig;
    memset(&fake, 0, sizeof(fake));
    fake.adapter_count = 2;
    unsetenv("RDMAPROXY_DEVICE");
    descriptors_at_start = count_descriptors();
    const rp_device_attr attr = {.size = sizeof(attr), .context = &rig};
    assert_ok(rp_device_open(name, &attr, &rig.device));
    assert_ok(rp_pd_create(rig.device, &rig.pd));
    assert_ok(rp_cq_create(rig.device, NULL, &rig.cq));
    assert_ok(rig_qp(&rig, (rp_qp_attr){.context = &rig.qp}, &rig.qp));
    return 0;
}

int rig_up(void **state)
{
    return rig_up_on("fake1", state);
}

int rig_up_shm(void **state)
{
    return rig_up_on("shm", state);
}

int rig_down(void **state)
{
    const struct rig *rig = *state;
    fake.failing = NULL;
    assert_ok(rp_qp_destroy(rig->qp));
    assert_ok(rp_cq_destroy(rig->cq));
    assert_ok(rp_pd_destroy(rig->pd));
    assert_ok(rp_device_close(rig->device));
    expect_equal(fake.live_objects, 0);
    /* A queue that its own callback destroyed is freed a moment later. */
    await(count_descriptors() == descriptors_at_start);
    return 0;
}

rp_qp_state state_of(rp_qp *qp)
{
    rp_qp_info info = {.size = sizeof(info)};
    assert_ok(rp_qp_query(qp, &info));
    return info.state;
}

bool is_readable(int fd)
{
    struct pollfd input = {.fd = expect_ok(fd), .events = POLLIN};
    return poll(&input, 1, 0) == 1;
}

rp_event take_event(rp_event_queue *queue, rp_event_type type)
{
    rp_event event;
    assert_ok(rp_event_wait(queue, &event, PATIENCE_MS));
    assert_string_equal(rp_event_type_name(event.type), rp_event_type_name(type));
    return event;
}

pthread_t start_thread(void *(*run_thread)(void *), void *argument)
{
    pthread_t thread;
    expect_equal(pthread_create(&thread, NULL, run_thread, argument), 0);
    return thread;
}
