/* A device joins each group once, and hands its datagrams to the QPs attached. */
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/error.h"
#include "soft/datagram.h"
#include "soft/qp.h"

#define GROUP_QPS_MAX 64U

struct group {
    struct rp__list node;
    struct soft_device *device;
    rp_gid gid;
    struct rp__link_socket *socket;
    struct rp__watch watch;
    uint32_t qp_count;
    struct soft_qp *qps[GROUP_QPS_MAX];
};

static struct group *find_group(struct soft_device *device, const rp_gid *gid)
{
    RP__LIST_EACH (node, &device->groups)
        if (soft_gid_equal(&RP__CONTAINER(node, struct group, node)->gid, gid))
            return RP__CONTAINER(node, struct group, node);
    return NULL;
}

void rp__soft_multicast_deliver(struct soft_device *device, const struct soft_datagram *datagram)
{
    const struct group *group =
        datagram->to_qp == RP_MULTICAST_QP ? find_group(device, &datagram->to) : NULL;
    for (uint32_t i = 0; group != NULL && i < group->qp_count; i++)
        rp__soft_deliver_datagram(group->qps[i], datagram);
}

static void on_group_datagram(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct group *group = RP__CONTAINER(watch, struct group, watch);
    uint8_t bytes[sizeof(struct soft_datagram)];
    int fd = -1;
    group->socket->has_credentials = false;
    const int length = group->device->link->recv(group->socket, bytes, sizeof bytes, &fd);
    if (fd >= 0)
        close(fd);
    if (length > 0 && group->socket->has_credentials &&
        rp__soft_user_welcome(group->device, group->socket))
        rp__soft_on_datagram(group->device, bytes, (size_t)length);
}

static rp_status join(struct soft_device *device, const rp_gid *gid, struct group **joined)
{
    struct group *group = calloc(1, sizeof *group);
    if (group == NULL)
        return rp__fail_errno(ENOMEM, "cannot join a multicast group");
    rp_status status = device->link->groups->join(device->base.info.name, gid, &group->socket);
    if (status == RP_OK) {
        group->watch = (struct rp__watch){.fd = group->socket->fd, .ready = on_group_datagram};
        status = rp__loop_watch(device->base.loop, &group->watch, EPOLLIN);
        if (status != RP_OK)
            device->link->close(group->socket);
    }
    if (status != RP_OK) {
        free(group);
        return status;
    }
    group->device = device;
    group->gid = *gid;
    rp__list_append(&device->groups, &group->node);
    *joined = group;
    return RP_OK;
}

rp_status rp__soft_multicast_attach(rp_qp *base, const rp_gid *gid, uint16_t lid)
{
    (void)lid;
    struct soft_qp *qp = (struct soft_qp *)base;
    struct group *group = find_group(qp->device, gid);
    const rp_status status = group == NULL ? join(qp->device, gid, &group) : RP_OK;
    if (group == NULL)
        return status;
    if (group->qp_count == GROUP_QPS_MAX)
        return rp_fail(RP_ERR_LIMIT,
                       "cannot attach QP %#x: the group has %u QPs of this device, the limit",
                       base->local.qp_num, GROUP_QPS_MAX);
    group->qps[group->qp_count++] = qp;
    return RP_OK;
}

void rp__soft_multicast_detach(rp_qp *base, const rp_gid *gid, uint16_t lid)
{
    (void)lid;
    struct soft_qp *qp = (struct soft_qp *)base;
    struct group *group = find_group(qp->device, gid);
    uint32_t at = 0;
    while (group->qps[at] != qp)
        at++;
    group->qps[at] = group->qps[--group->qp_count];
    if (group->qp_count != 0)
        return;
    rp__loop_unwatch(qp->device->base.loop, &group->watch);
    qp->device->link->close(group->socket);
    rp__list_remove(&group->node);
    free(group);
}
