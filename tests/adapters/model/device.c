/* The model's adapters, with their ports, address handles and async events. */
#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

#undef ibv_query_port

#define ADAPTERS_MAX 8
#define OBJECTS_MAX 65536
#define FIRST_ADDRESS 0xc0000201U /* 192.0.2.1 */
#define ROCE_GIDS 4               /* link-local and IPv4, each as RoCE v1 and v2 */
#define ROCE_GID_TABLE 16
#define LOOPBACK_INTERFACE 1 /* the one index that every network namespace has */

struct context {
    struct mailbox events;
    struct verbs_context verbs;
};

static struct adapter adapters[ADAPTERS_MAX];
static int adapter_count;

static struct context *context_of(struct ibv_context *context)
{
    return (struct context *)((char *)context - offsetof(struct context, verbs.context));
}

struct adapter *adapter_of(const struct ibv_context *context)
{
    return (struct adapter *)context->device;
}

const struct profile *profile_of(const struct ibv_context *context)
{
    return adapter_of(context)->profile;
}

bool is_iwarp(const struct ibv_context *context)
{
    return context->device->transport_type == IBV_TRANSPORT_IWARP;
}

static bool is_roce(const struct profile *profile)
{
    return profile->transport == IBV_TRANSPORT_IB && profile->link_layer == IBV_LINK_LAYER_ETHERNET;
}

static union ibv_gid link_local_gid(const struct adapter *adapter)
{
    return (union ibv_gid){{0xfe, 0x80, [8] = 2, [15] = (uint8_t)(adapter - adapters + 1)}};
}

static void add_adapter(const struct profile *profile)
{
    if (profile == NULL || adapter_count == ADAPTERS_MAX)
        model_abort("RP_MODEL_ADAPTERS names an unknown driver, or too many");
    struct adapter *adapter = &adapters[adapter_count];
    adapter->profile = profile;
    adapter->ip.s_addr = htonl(FIRST_ADDRESS + (uint32_t)adapter_count);
    adapter->gid = link_local_gid(adapter);
    adapter->verbs.transport_type = profile->transport;
    adapter->verbs.node_type = profile->no_rc ? IBV_NODE_UNSPECIFIED : IBV_NODE_CA;
    snprintf(adapter->verbs.name, sizeof adapter->verbs.name, "%s", profile->device_name);
    snprintf(adapter->verbs.dev_name, sizeof adapter->verbs.dev_name, "uverbs%d", adapter_count++);
    if (is_roce(profile)) {
        adapter->gid = (union ibv_gid){{[10] = 0xff, 0xff}};
        memcpy(&adapter->gid.raw[12], &adapter->ip, sizeof adapter->ip);
        adapter->gid_index = ROCE_GIDS - 1;
    } else if (profile->transport == IBV_TRANSPORT_IWARP) {
        adapter->gid = (union ibv_gid){{2, [5] = (uint8_t)adapter_count}}; /* its MAC address */
        adapter->verbs.node_type = IBV_NODE_RNIC;
    } else if (profile->link_layer == IBV_LINK_LAYER_INFINIBAND) {
        adapter->lid = (uint16_t)adapter_count;
    }
}

static void add_adapters(void)
{
    char drivers[128];
    const char *setting = getenv("RP_MODEL_ADAPTERS");
    snprintf(drivers, sizeof drivers, "%s", setting != NULL ? setting : "");
    for (char *rest = drivers; rest != NULL && rest[0] != '\0';)
        add_adapter(profile_find(strsep(&rest, ",")));
}

struct adapter *adapter_at(int index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_adapters);
    return index < adapter_count ? &adapters[index] : NULL;
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    struct ibv_device **list = model_alloc((ADAPTERS_MAX + 1) * sizeof(struct ibv_device *));
    for (int i = 0; adapter_at(i) != NULL; i++)
        list[i] = &adapter_at(i)->verbs;
    if (num_devices != NULL)
        *num_devices = adapter_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_fork_init(void)
{
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    struct ibv_device_attr attr = profile_of(context)->device;
    snprintf(attr.fw_ver, sizeof attr.fw_ver, "model");
    attr.node_guid = link_local_gid(adapter_of(context)).global.interface_id;
    attr.max_mr_size = UINT64_MAX;
    attr.max_qp = attr.max_cq = attr.max_mr = attr.max_pd = OBJECTS_MAX;
    attr.max_srq = attr.max_srq_wr != 0 ? OBJECTS_MAX : 0;
    attr.max_ah = is_iwarp(context) ? 0 : OBJECTS_MAX;
    attr.phys_port_cnt = 1;
    *device_attr = attr;
    return 0;
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    struct ibv_device_attr_ex full = {.phys_port_cnt_ex = 1};
    (void)input;
    ibv_query_device(context, &full.orig_attr);
    if (profile_of(context)->has_on_demand_paging) {
        full.odp_caps.general_caps = IBV_ODP_SUPPORT;
        full.odp_caps.per_transport_caps.ud_odp_caps = IBV_ODP_SUPPORT_SEND;
        full.odp_caps.per_transport_caps.rc_odp_caps =
            IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE |
            IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC | IBV_ODP_SUPPORT_SRQ_RECV;
    }
    memset(attr, 0, size);
    memcpy(attr, &full, size < sizeof full ? size : sizeof full);
    return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    const struct profile *profile = profile_of(context);
    const struct ibv_port_attr full = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = MODEL_MTU,
        .active_mtu = MODEL_MTU,
        .gid_tbl_len = is_roce(profile) ? ROCE_GID_TABLE : 1,
        .max_msg_sz = profile->max_message,
        .pkey_tbl_len = is_iwarp(context) ? 0 : 1,
        .lid = adapter_of(context)->lid,
        .active_width = 2,  /* four lanes */
        .active_speed = 32, /* of 25 Gb/s */
        .link_layer = profile->link_layer,
        .flags = is_roce(profile) ? IBV_QPF_GRH_REQUIRED : 0,
    };
    if (port != 1)
        return EINVAL;
    memset(attr, 0, size);
    memcpy(attr, &full, size < sizeof full ? size : sizeof full);
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    return query_port(context, port_num, (struct ibv_port_attr *)port_attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct context *context = model_alloc(sizeof *context);
    context->verbs.sz = sizeof context->verbs;
    context->verbs.query_port = query_port;
    context->verbs.query_device_ex = query_device_ex;
    context->verbs.context = (struct ibv_context){
        .device = device,
        .ops = {.poll_cq = cq_poll,
                .req_notify_cq = cq_arm,
                .post_send = post_send,
                .post_recv = post_recv,
                .post_srq_recv = post_srq_recv},
        .cmd_fd = -1,
        .async_fd = mailbox_open(&context->events),
        .num_comp_vectors = 4,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    return &context->verbs.context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(context_of(context));
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    const struct adapter *adapter = adapter_of(context);
    const bool roce = is_roce(adapter->profile);
    struct ibv_gid_entry found = {adapter->gid, gid_index, port_num, IBV_GID_TYPE_IB, 0};
    if (flags != 0 || port_num != 1 || gid_index >= (roce ? ROCE_GID_TABLE : 1))
        return EINVAL;
    if (gid_index > adapter->gid_index)
        return ENODATA;
    if (roce) {
        found.gid = gid_index < 2 ? link_local_gid(adapter) : adapter->gid;
        found.gid_type = gid_index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
        found.ndev_ifindex = LOOPBACK_INTERFACE;
    }
    memcpy(entry, &found, entry_size);
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    const uint32_t count = adapter_of(context)->gid_index + 1U;
    if (max_entries < count)
        return -EINVAL;
    for (uint32_t i = 0; i < count; i++)
        _ibv_query_gid_ex(context, 1, i, &entries[i], flags, entry_size);
    return count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    if (port_num != 1 || index != 0 || is_iwarp(context))
        return minus_one_with(EINVAL);
    *pkey = 0xffff;
    return 0;
}

bool path_is_valid(const struct adapter *from, const struct ibv_ah_attr *path)
{
    if (path->port_num != 1 || (path->is_global && path->grh.sgid_index > from->gid_index))
        return false;
    return is_roce(from->profile) ? path->is_global : from->lid == 0 || path->dlid != 0;
}

bool path_leads_to(const struct ibv_ah_attr *path, const struct adapter *to)
{
    if (to->lid != 0)
        return path->dlid == to->lid;
    return memcmp(path->grh.dgid.raw, to->gid.raw, sizeof to->gid.raw) == 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    if (profile_of(pd->context)->no_ud)
        return null_with(EOPNOTSUPP);
    if (!path_is_valid(adapter_of(pd->context), attr))
        return null_with(EINVAL);
    struct address_handle *ah = model_alloc(sizeof *ah);
    *ah = (struct address_handle){{.context = pd->context, .pd = pd}, *attr};
    return &ah->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    free(ah);
    return 0;
}

/* The model reports no multicast groups. */
int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    (void)qp, (void)gid, (void)lid;
    return EOPNOTSUPP;
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return ibv_attach_mcast(qp, gid, lid);
}

void async_raise(struct ibv_context *context, enum ibv_event_type type, void *element)
{
    struct notice *notice = mailbox_post(&context_of(context)->events, element);
    notice->is_async = true;
    notice->async = (struct ibv_async_event){.element.qp = element, .event_type = type};
}

void async_forget(struct ibv_context *context, const void *element)
{
    mailbox_forget(&context_of(context)->events, element);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    MODEL_LOCKED;
    const struct notice *notice = mailbox_take(&context_of(context)->events);
    if (notice == NULL)
        return -1;
    *event = notice->async;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    MODEL_LOCKED;
    notice_acknowledge(notice_delivered(event->element.qp, true));
}
