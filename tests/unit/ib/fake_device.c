/* The stand-in's adapters, ports, memory and async events. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "fake_internal.h"

#undef ibv_query_port

#define EVENTS_MAX 64

struct ibv_device fake_adapters[FAKE_ADAPTERS] = {{.name = "fake0", .dev_name = "uverbs0"},
                                                  {.name = "fake1", .dev_name = "uverbs1"}};

static struct ibv_async_event events[EVENTS_MAX];
static int event_count;
static const void *unacknowledged; /* the subject of the event that is being handled */

void fake_add_gid(uint32_t index, const char *address, enum ibv_gid_type type)
{
    struct ibv_gid_entry *entry = &fake.gids[fake.gid_count++];
    *entry = (struct ibv_gid_entry){
        .gid_index = index, .port_num = 1, .gid_type = type, .ndev_ifindex = 3};
    inet_pton(AF_INET6, address, entry->gid.raw);
}

static const struct ibv_device_attr usual_device = {
    .fw_ver = "1.2.3",
    .vendor_id = 0x2c9,
    .max_mr_size = UINT64_C(1) << 40,
    .max_qp = 1000,
    .max_qp_wr = FAKE_QUEUE_MAX,
    .max_sge = 30,
    .max_cq = 100,
    .max_cqe = 65535,
    .max_mr = 100,
    .max_pd = 100,
    .max_qp_rd_atom = 16,
    .max_qp_init_rd_atom = 128,
    .atomic_cap = IBV_ATOMIC_HCA,
    .max_mcast_grp = 8,
    .max_ah = 100,
    .max_srq = 100,
    .max_srq_wr = 1024,
    .max_srq_sge = 30,
    .phys_port_cnt = 1,
};

void fake_reset(void)
{
    FAKE_LOCKED;
    fake_failed_call();
    fake_hold(NULL);
    fake_close_uevents();
    fake_reset_cm();
    event_count = 0;
    memset(&fake, 0, sizeof fake);
    fake.adapter_count = FAKE_ADAPTERS;
    fake.files = "";
    fake.fork_status = IBV_FORK_UNNEEDED;
    fake.transport = IBV_TRANSPORT_IB;
    fake.device = usual_device;
    fake.device.node_guid = htobe64(0x0102030405060708);
    fake.max_inline = 256;
    fake.can_resize = true;
    fake.route_mtu = IBV_MTU_1024;
    fake.on_resolve.type = RDMA_CM_EVENT_ADDR_RESOLVED;
    fake.on_accept.type = RDMA_CM_EVENT_ESTABLISHED;
    for (size_t i = 0; i < sizeof fake.on_connect / sizeof fake.on_connect[0]; i++)
        fake.on_connect[i] =
            (struct fake_reply){.type = RDMA_CM_EVENT_CONNECT_RESPONSE, .reads = 16};
    for (int port = 1; port <= FAKE_PORTS; port++)
        fake.ports[port] = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE,
                                                  .active_mtu = IBV_MTU_1024,
                                                  .gid_tbl_len = FAKE_GIDS,
                                                  .max_msg_sz = 1U << 30,
                                                  .pkey_tbl_len = 2,
                                                  .active_width = 2,
                                                  .active_speed = 32,
                                                  .link_layer = IBV_LINK_LAYER_ETHERNET};
    fake_add_gid(0, "fe80::1", IBV_GID_TYPE_ROCE_V1);
    fake_add_gid(1, "fe80::1", IBV_GID_TYPE_ROCE_V2);
    fake_add_gid(2, "::ffff:10.0.0.1", IBV_GID_TYPE_ROCE_V1);
    fake_add_gid(3, "::ffff:10.0.0.1", IBV_GID_TYPE_ROCE_V2);
    fake_add_gid(6, "fd00::1", IBV_GID_TYPE_ROCE_V2);
}

void fake_use_infiniband(void)
{
    fake.ports[1].link_layer = IBV_LINK_LAYER_INFINIBAND;
    fake.ports[1].lid = 7;
    fake.gid_count = 0;
    fake_add_gid(0, "fe80::2:c903:1", IBV_GID_TYPE_IB);
    fake_add_gid(1, "fe80::2:c903:2", IBV_GID_TYPE_IB);
}

/* Adapters leave from the front, so that "fake0" can be removed while "fake1" stays. */
static void list_slowly(void)
{
    const int ms = fake_read(&fake.listing_ms);
    if (ms == 0)
        return;
    fake_lock();
    fake.listings_begun++;
    fake_unlock();
    usleep((useconds_t)ms * 1000);
    fake_lock();
    fake.listings_ended++;
    fake_unlock();
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    list_slowly();
    FAKE_CALL(NULL);
    struct ibv_device **list = fake_new((FAKE_ADAPTERS + 1) * sizeof(struct ibv_device *));
    for (int i = 0; i < fake.adapter_count; i++) {
        list[i] = &fake_adapters[FAKE_ADAPTERS - fake.adapter_count + i];
        if (list[i]->transport_type != fake.transport)
            list[i]->transport_type = fake.transport;
    }
    if (num_devices != NULL)
        *num_devices = fake.adapter_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    FAKE_LOCKED;
    fake_delete(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return fake.fork_status;
}

int ibv_fork_init(void)
{
    FAKE_CALL(errno);
    fake.fork_status = IBV_FORK_ENABLED;
    return 0;
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    (void)input;
    memset(attr, 0, size);
    attr->odp_caps = fake.odp;
    return ibv_query_device(context, &attr->orig_attr);
}

/* As a library that has active_speed_ex, whether or not the header has. */
static int query_port_ex(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                         size_t size)
{
    const size_t speed_at = 52;
    const int result = ibv_query_port(context, port, (struct _compat_ibv_port_attr *)attr);
    if (size >= speed_at + sizeof fake.active_speed_ex)
        memcpy((char *)attr + speed_at, &fake.active_speed_ex, sizeof fake.active_speed_ex);
    return result;
}

bool mlx5dv_is_supported(struct ibv_device *device)
{
    (void)device;
    return fake.is_mlx5;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    FAKE_CALL(NULL);
    struct verbs_context *extended = fake_new(sizeof *extended);
    struct ibv_context *context = &extended->context;
    extended->sz = sizeof *extended;
    extended->query_device_ex = query_device_ex;
    extended->query_port = query_port_ex;
    context->abi_compat = __VERBS_ABI_IS_EXTENDED;
    context->device = device;
    context->ops = fake_ops;
    context->async_fd = fake_semaphore();
    context->num_comp_vectors = 4;
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    FAKE_LOCKED;
    close(context->async_fd);
    return fake_delete(verbs_get_ctx(context));
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    (void)context;
    FAKE_CALL(fake_result(errno));
    *device_attr = fake.device;
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    (void)context;
    FAKE_CALL(fake_result(errno));
    if (port_num < 1 || port_num > fake.device.phys_port_cnt)
        return fake_result(EINVAL);
    memcpy(port_attr, &fake.ports[port_num], sizeof fake.ports[0]);
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    (void)context;
    (void)flags;
    FAKE_CALL_AS("ibv_query_gid_ex", fake_result(errno));
    for (int i = 0; i < fake.gid_count; i++) {
        if (fake.gids[i].port_num == port_num && fake.gids[i].gid_index == gid_index) {
            memcpy(entry, &fake.gids[i], entry_size);
            return 0;
        }
    }
    return fake_result(gid_index < FAKE_GIDS ? ENODATA : EINVAL);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    (void)context;
    (void)flags;
    FAKE_CALL_AS("ibv_query_gid_table", -errno);
    if (max_entries < (size_t)fake.gid_count || max_entries * entry_size > UINT16_MAX)
        return -EINVAL;
    memcpy(entries, fake.gids, (size_t)fake.gid_count * entry_size);
    return fake.gid_count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    (void)context;
    (void)port_num;
    FAKE_CALL(-1);
    *pkey = htons(index == 0 ? 0xffff : 0x8001);
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    FAKE_CALL(NULL);
    struct ibv_pd *pd = fake_new(sizeof *pd);
    pd->context = fake.context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    FAKE_LOCKED;
    return fake_delete(pd);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access)
{
    FAKE_CALL(NULL);
    static uint32_t next_key = 0x1100;
    struct ibv_mr *mr = fake.mr = fake_new(sizeof *mr);
    next_key += 2;
    *mr = (struct ibv_mr){
        .pd = pd, .addr = addr, .length = length, .lkey = next_key, .rkey = next_key + 1};
    fake.live_mrs++;
    fake.iova = iova;
    fake.access = access;
    return mr;
}

/* Any open descriptor passes for a dma-buf. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    if (!fake.takes_dmabuf) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    return fcntl(fd, F_GETFD) < 0 ? NULL
                                  : ibv_reg_mr_iova2(pd, (void *)(uintptr_t)offset, length, iova,
                                                     (unsigned int)access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    FAKE_CALL(fake_result(errno));
    fake.live_mrs--;
    return fake_delete(mr);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    FAKE_CALL(NULL);
    struct ibv_ah *ah = fake_new(sizeof *ah);
    ah->pd = pd;
    fake.ah = *attr;
    return ah;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    FAKE_LOCKED;
    return fake_delete(ah);
}

void fake_raise(struct ibv_async_event event)
{
    FAKE_LOCKED;
    events[event_count++] = event;
    fake_post(fake.context->async_fd);
}

static void remove_event(int index)
{
    event_count--;
    memmove(&events[index], &events[index + 1], (size_t)(event_count - index) * sizeof events[0]);
}

void fake_forget_events(const void *element)
{
    if (unacknowledged == element)
        fake_complain("a destroy could hang: an async event is unacknowledged");
    for (int i = event_count - 1; i >= 0; i--)
        if ((const void *)events[i].element.qp == element && fake_take(fake.context->async_fd))
            remove_event(i);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    FAKE_CALL(-1);
    if ((fcntl(context->async_fd, F_GETFL) & O_NONBLOCK) == 0)
        fake_complain("reading async events could block");
    else if (fake_take(context->async_fd)) {
        *event = events[0];
        remove_event(0);
        unacknowledged = event->element.qp;
        return 0;
    }
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    (void)event;
    FAKE_LOCKED;
    unacknowledged = NULL;
}
