#include "cm_endpoint.h"

#include <stdlib.h>
#include <string.h>

#include "query.h"

#define RNR_TIMER 12 /* 0.64 ms */
#define MULTICAST_LID 0xc001
#define JOIN_MASK (RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS)

struct membership {
    struct rp__list node;
    union ibv_gid gid;
    bool receives;
};

/* Where the device does not tell the peer's limits, the program is offered the device's. */
void layer_id_limits(const struct layer_id *id, struct rdma_conn_param *param)
{
    const rp_conn_terms *terms = &id->terms;
    const uint32_t most = RP__MIN(id->context->device->info.max_reads_in_flight, UINT8_MAX - 1);
    const bool known = terms->peer.qp_num != 0;
    param->responder_resources = (uint8_t)(known ? RP__MIN(terms->reads_issued, most) : most);
    param->initiator_depth = (uint8_t)(known ? RP__MIN(terms->reads_in_flight, most) : most);
    param->retry_count = id->retries;
    param->rnr_retry_count = LAYER_RETRIES_MAX;
    param->qp_num = terms->peer.qp_num;
}

/* Returns the mask of the step to RTR or RTS. */
static int connected_qp_attr(const struct layer_id *id, struct ibv_qp_attr *attr)
{
    const rp_endpoint *peer = &id->terms.peer;
    struct rdma_conn_param limits;
    layer_id_limits(id, &limits);
    if (attr->qp_state == IBV_QPS_RTS) {
        attr->sq_psn = id->terms.first_psn;
        attr->timeout = id->ack_timeout;
        attr->retry_cnt = limits.retry_count;
        attr->rnr_retry = limits.rnr_retry_count;
        attr->max_rd_atomic = limits.initiator_depth;
        return IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
               IBV_QP_MAX_QP_RD_ATOMIC;
    }
    layer_ah_attr_from(
        &(rp_ah_attr){.gid = peer->gid, .lid = peer->lid, .traffic_class = id->traffic_class},
        &attr->ah_attr);
    attr->path_mtu = peer->mtu != 0 ? layer_mtu_code(peer->mtu) : (enum ibv_mtu)id->path.mtu;
    attr->dest_qp_num = peer->qp_num;
    attr->rq_psn = peer->psn;
    attr->max_dest_rd_atomic = limits.responder_resources;
    attr->min_rnr_timer = RNR_TIMER;
    return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

int layer_id_qp_attr(const struct layer_id *id, struct ibv_qp_attr *attr, int *mask)
{
    const bool datagrams = id->cm.qp_type == IBV_QPT_UD;
    const enum ibv_qp_state state = attr->qp_state;
    if (id->cm.verbs == NULL)
        return layer_refuse(EINVAL, "the identifier has no device yet; resolve or bind it first");
    *attr = (struct ibv_qp_attr){.qp_state = state, .port_num = LAYER_PORT};
    *mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT) {
        attr->qkey = datagrams ? RDMA_UDP_QKEY : 0;
        attr->qp_access_flags = datagrams ? 0 : LAYER_REMOTE_RIGHTS;
        *mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagrams ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    } else if (state != IBV_QPS_RTR && state != IBV_QPS_RTS) {
        return layer_refuse(EINVAL, "an identifier has attributes only for INIT, RTR and RTS");
    } else if (!datagrams) {
        if (id->terms.peer.qp_num == 0)
            return layer_refuse(
                EINVAL, "the identifier has had no request or response from which to take a peer");
        *mask |= connected_qp_attr(id, attr);
    } else if (state == IBV_QPS_RTS) {
        *mask |= IBV_QP_SQ_PSN;
    }
    return 0;
}

/* A connected QP waits in INIT for its connection, and a datagram QP is ready at once. */
static int start_qp(const struct layer_id *id, struct ibv_qp *qp)
{
    const enum ibv_qp_state last = qp->qp_type == IBV_QPT_UD ? IBV_QPS_RTS : IBV_QPS_INIT;
    int error = 0;
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= last && error == 0; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask = 0;
        error = layer_id_qp_attr(id, &attr, &mask);
        if (error == 0)
            error = ibv_modify_qp(qp, &attr, mask);
    }
    return error;
}

static void destroy_cq(struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
    const int error = errno;
    if (*channel != NULL) {
        if (*cq != NULL)
            ibv_destroy_cq(*cq);
        ibv_destroy_comp_channel(*channel);
    }
    *cq = NULL;
    *channel = NULL;
    errno = error;
}

/* Where the program gives no CQ, the identifier makes one, with a completion channel. */
static bool provide_cq(struct rdma_cm_id *id, struct ibv_cq **wanted, uint32_t depth,
                       struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
    if (*wanted == NULL && *cq == NULL && (*channel = ibv_create_comp_channel(id->verbs)) != NULL)
        *cq = ibv_create_cq(id->verbs, (int)RP__MAX(depth, 1), id, *channel, 0);
    if (*wanted == NULL)
        *wanted = *cq;
    return *wanted != NULL;
}

static void destroy_cqs(struct rdma_cm_id *id)
{
    destroy_cq(&id->send_cq, &id->send_cq_channel);
    destroy_cq(&id->recv_cq, &id->recv_cq_channel);
}

int rdma_create_qp_ex(struct rdma_cm_id *id_handle, struct ibv_qp_init_attr_ex *attr)
{
    const struct layer_id *id = layer_id_find(attr != NULL ? id_handle : NULL);
    struct ibv_srq_attr shared = {0};
    if (id == NULL || id_handle->verbs == NULL || id_handle->qp != NULL)
        return layer_minus_one(EINVAL);
    if ((attr->comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || attr->pd == NULL) {
        attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
        attr->pd = id_handle->pd;
    }
    if (attr->srq == NULL)
        attr->srq = id_handle->srq;
    if (attr->srq != NULL)
        ibv_query_srq(attr->srq, &shared);
    if (provide_cq(id_handle, &attr->send_cq, attr->cap.max_send_wr, &id_handle->send_cq,
                   &id_handle->send_cq_channel) &&
        provide_cq(id_handle, &attr->recv_cq, RP__MAX(attr->cap.max_recv_wr, shared.max_wr),
                   &id_handle->recv_cq, &id_handle->recv_cq_channel))
        id_handle->qp = ibv_create_qp_ex(id_handle->verbs, attr);
    const int error = id_handle->qp != NULL ? start_qp(id, id_handle->qp) : errno;
    if (error != 0)
        rdma_destroy_qp(id_handle);
    else
        id_handle->pd = attr->pd;
    return layer_minus_one(error);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    const size_t common = offsetof(struct ibv_qp_init_attr_ex, comp_mask);
    struct ibv_qp_init_attr_ex extended = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    if (attr == NULL)
        return layer_minus_one(EINVAL);
    memcpy(&extended, attr, common);
    const int result = rdma_create_qp_ex(id, &extended);
    if (result == 0)
        memcpy(attr, &extended, common);
    return result;
}

void rdma_destroy_qp(struct rdma_cm_id *id_handle)
{
    if (layer_id_find(id_handle) == NULL)
        return;
    struct layer_qp *qp =
        id_handle->qp != NULL ? LAYER_FIND(layer_qp, id_handle->qp, LAYER_QP) : NULL;
    if (qp != NULL) {
        layer_qp_leave_groups(qp);
        ibv_destroy_qp(id_handle->qp);
    }
    id_handle->qp = NULL;
    destroy_cqs(id_handle);
}

int rdma_create_srq_ex(struct rdma_cm_id *id_handle, struct ibv_srq_init_attr_ex *attr)
{
    if (layer_id_find(attr != NULL ? id_handle : NULL) == NULL || id_handle->verbs == NULL ||
        id_handle->srq != NULL)
        return layer_minus_one(EINVAL);
    if ((attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) == 0 || attr->pd == NULL) {
        attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        attr->pd = id_handle->pd;
    }
    id_handle->srq = layer_create_srq_ex(id_handle->verbs, attr);
    if (id_handle->srq != NULL)
        id_handle->pd = attr->pd;
    return id_handle->srq != NULL ? 0 : -1;
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    if (attr == NULL)
        return layer_minus_one(EINVAL);
    struct ibv_srq_init_attr_ex extended = {.srq_context = attr->srq_context,
                                            .attr = attr->attr,
                                            .comp_mask = IBV_SRQ_INIT_ATTR_PD,
                                            .pd = pd};
    const int result = rdma_create_srq_ex(id, &extended);
    attr->attr = extended.attr;
    return result;
}

void rdma_destroy_srq(struct rdma_cm_id *id_handle)
{
    if (layer_id_find(id_handle) != NULL && id_handle->srq != NULL &&
        ibv_destroy_srq(id_handle->srq) == 0)
        id_handle->srq = NULL;
}

static void destroy_stand_in_qp(struct layer_id *id)
{
    if (id->stand_in_qp != NULL)
        ibv_destroy_qp(id->stand_in_qp);
    if (id->stand_in_cq != NULL)
        ibv_destroy_cq(id->stand_in_cq);
    id->stand_in_qp = NULL;
    id->stand_in_cq = NULL;
}

struct ibv_qp *layer_stand_in_qp(struct layer_id *id)
{
    struct ibv_qp_attr start = {.qp_state = IBV_QPS_INIT, .port_num = LAYER_PORT};
    destroy_stand_in_qp(id);
    id->stand_in_cq = ibv_create_cq(id->cm.verbs, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {
        .send_cq = id->stand_in_cq, .recv_cq = id->stand_in_cq, .qp_type = IBV_QPT_RC};
    id->stand_in_qp = id->stand_in_cq != NULL ? ibv_create_qp(layer_cm_pd(), &attr) : NULL;
    if (id->stand_in_qp == NULL ||
        ibv_modify_qp(id->stand_in_qp, &start,
                      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) != 0)
        return NULL;
    return id->stand_in_qp;
}

void layer_own_gid(const struct layer_id *id, rp_gid *gid)
{
    const struct layer_qp *qp = id->cm.qp ? LAYER_FIND(layer_qp, id->cm.qp, LAYER_QP) : NULL;
    rp_qp_info info = {.size = sizeof(info)};
    if (qp != NULL && rp_qp_query(qp->rp, &info) == RP_OK)
        *gid = info.local.gid;
    else
        memcpy(gid, &id->cm.route.addr.addr.ibaddr.sgid, sizeof(*gid));
}

/* An IPv6 group is its own GID, and an IPv4 group is mapped into ff0e::, as RoCE does it. */
static union ibv_gid group_gid(const struct sockaddr *address)
{
    union ibv_gid gid = {.raw = {0xff, 0x0e, [10] = 0xff, 0xff}};
    if (address->sa_family == AF_INET6)
        memcpy(gid.raw, &((const struct sockaddr_in6 *)address)->sin6_addr, sizeof(gid.raw));
    else
        memcpy(gid.raw + 12, &((const struct sockaddr_in *)address)->sin_addr, 4);
    gid.raw[0] = 0xff;
    return gid;
}

int rdma_join_multicast_ex(struct rdma_cm_id *id_handle, struct rdma_cm_join_mc_attr_ex *attr,
                           void *context)
{
    struct layer_id *id = layer_id_find(attr != NULL ? id_handle : NULL);
    if (id == NULL || id_handle->verbs == NULL || attr->comp_mask != JOIN_MASK ||
        attr->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED || layer_address_size(attr->addr) == 0)
        return layer_minus_one(EINVAL);
    struct membership *member = malloc(sizeof(*member));
    struct layer_cm_event *event = layer_event_new(id, RDMA_CM_EVENT_MULTICAST_JOIN, 0);
    if (member != NULL)
        *member = (struct membership){.gid = group_gid(attr->addr),
                                      .receives = id_handle->qp != NULL &&
                                                  attr->join_flags == RDMA_MC_JOIN_FLAG_FULLMEMBER};
    const int error = member == NULL || event == NULL ? ENOMEM
                      : member->receives
                          ? ibv_attach_mcast(id_handle->qp, &member->gid, MULTICAST_LID)
                          : 0;
    if (error != 0) {
        free(member);
        free(event);
        return layer_minus_one(error);
    }
    event->cm.param.ud =
        (struct rdma_ud_param){.private_data = context,
                               .ah_attr = {.grh = {.dgid = member->gid, .hop_limit = 1},
                                           .dlid = MULTICAST_LID,
                                           .is_global = 1,
                                           .port_num = LAYER_PORT},
                               .qp_num = RP_MULTICAST_QP,
                               .qkey = RDMA_UDP_QKEY};
    rp__list_append(&id->groups, &member->node);
    layer_lock();
    layer_event_raise(event);
    layer_unlock();
    return layer_id_complete(id);
}

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *address, void *context)
{
    return rdma_join_multicast_ex(
        id, &(struct rdma_cm_join_mc_attr_ex){JOIN_MASK, RDMA_MC_JOIN_FLAG_FULLMEMBER, address},
        context);
}

static void leave(const struct layer_id *id, struct membership *member)
{
    if (member->receives && id->cm.qp != NULL)
        ibv_detach_mcast(id->cm.qp, &member->gid, MULTICAST_LID);
    rp__list_remove(&member->node);
    free(member);
}

int rdma_leave_multicast(struct rdma_cm_id *id_handle, struct sockaddr *address)
{
    const struct layer_id *id = layer_id_find(layer_address_size(address) != 0 ? id_handle : NULL);
    if (id == NULL)
        return -1;
    const union ibv_gid gid = group_gid(address);
    RP__LIST_EACH (node, &id->groups) {
        struct membership *member = RP__CONTAINER(node, struct membership, node);
        if (memcmp(member->gid.raw, gid.raw, sizeof(gid.raw)) == 0) {
            leave(id, member);
            return 0;
        }
    }
    return layer_minus_one(EADDRNOTAVAIL);
}

void layer_id_release(struct layer_id *id)
{
    RP__LIST_EACH (node, &id->groups)
        leave(id, RP__CONTAINER(node, struct membership, node));
    destroy_stand_in_qp(id);
}
