#include "ib/cm_terms.h"

#include <endian.h>
#include <string.h>

#define PATH_SELECTOR_EXACTLY (2U << 6)

void rp__ib_record_addresses(struct rdma_cm_id *id, rp_conn_info *info)
{
    rp__address_format_ip(rdma_get_local_addr(id), info->local_address);
    rp__address_format_ip(rdma_get_peer_addr(id), info->peer_address);
}

uint32_t rp__ib_route_mtu(const struct rdma_cm_id *id)
{
    return id->route.num_paths > 0 ? rp__ib_mtu_bytes((enum ibv_mtu)id->route.path_rec->mtu) : 0;
}

struct rdma_conn_param rp__ib_conn_param(const struct ib_qp *qp, struct rp__private_data data)
{
    const rp_qp_tuning *tuning = &qp->handle.attr.tuning;
    return (struct rdma_conn_param){
        .private_data = data.length != 0 ? data.bytes : NULL,
        .private_data_len = (uint8_t)data.length,
        .responder_resources = (uint8_t)tuning->reads_in_flight,
        .initiator_depth = (uint8_t)rp__reads_issued(tuning),
        .flow_control = 1,
        .retry_count = rp__ib_retry_code(tuning->retries),
        .rnr_retry_count = rp__ib_retry_code(tuning->rnr_retries),
        .srq = qp->handle.attr.srq != NULL,
        .qp_num = qp->handle.for_qp != 0 ? qp->handle.for_qp : qp->verbs->qp_num,
    };
}

/* `attr` is for the step to RTR. */
static rp_endpoint peer_of(const struct rdma_cm_id *id, const struct ibv_qp_attr *attr,
                           bool has_lids)
{
    rp_endpoint peer = {.qp_num = attr->dest_qp_num,
                        .psn = attr->rq_psn,
                        .mtu = rp__ib_mtu_bytes(attr->path_mtu),
                        .lid = has_lids ? attr->ah_attr.dlid : 0};
    memcpy(peer.gid.bytes, id->route.addr.addr.ibaddr.dgid.raw, sizeof peer.gid.bytes);
    return peer;
}

bool rp__ib_read_terms(struct rdma_cm_id *id, const struct rdma_conn_param *param,
                       rp_conn_terms *terms)
{
    struct ibv_qp_attr receiving = {.qp_state = IBV_QPS_RTR};
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS};
    int mask = 0;
    if (rp__rdma.rdma_init_qp_attr(id, &receiving, &mask) != 0 ||
        rp__rdma.rdma_init_qp_attr(id, &sending, &mask) != 0)
        return false;
    const uint16_t lid = receiving.ah_attr.dlid; /* RoCE has none, or the permissive one */
    *terms = (rp_conn_terms){
        .peer = peer_of(id, &receiving, lid != UINT16_MAX),
        .first_psn = sending.sq_psn & RP__PSN_MASK,
        .reads_in_flight = param->initiator_depth,
        .reads_issued = param->responder_resources,
        .retries = sending.retry_cnt != 0 ? sending.retry_cnt : RP_RETRY_NONE,
        .rnr_retries = sending.rnr_retry == rp__ib_retry_code(RP_RETRY_FOREVER) ? RP_RETRY_FOREVER
                       : sending.rnr_retry != 0                                 ? sending.rnr_retry
                                                                                : RP_RETRY_NONE,
    };
    terms->peer.psn &= RP__PSN_MASK;
    return true;
}

void rp__ib_record_step(rp_qp *qp, const struct rdma_cm_id *id, const struct ibv_qp_attr *attr)
{
    if (attr->qp_state == IBV_QPS_INIT) {
        qp->attr.port = id->port_num;
    } else if (attr->qp_state == IBV_QPS_RTR) {
        const struct rdma_ib_addr *gids = &id->route.addr.addr.ibaddr;
        qp->peer = peer_of(id, attr, qp->local.lid != 0);
        memcpy(qp->local.gid.bytes, gids->sgid.raw, sizeof qp->local.gid.bytes);
    } else {
        qp->local.psn = attr->sq_psn;
        qp->attr.tuning.first_psn = 0;
        if (qp->attr.tuning.reads_issued != 0)
            qp->attr.tuning.reads_issued = attr->max_rd_atomic;
        else
            qp->attr.tuning.reads_in_flight = attr->max_rd_atomic;
    }
    rp__qp_set_state(qp, (rp_qp_state)attr->qp_state);
}

struct ibv_path_data rp__ib_path_with_mtu(const struct rdma_cm_id *id, enum ibv_mtu mtu)
{
    const struct ibv_sa_path_rec *route = id->route.path_rec;
    return (struct ibv_path_data){
        .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
        .path = {.dgid = route->dgid,
                 .sgid = route->sgid,
                 .dlid = route->dlid,
                 .slid = route->slid,
                 .flowlabel_hoplimit = htobe32(be32toh(route->flow_label) << 8 | route->hop_limit),
                 .tclass = route->traffic_class,
                 .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE | 1,
                 .pkey = route->pkey,
                 .qosclass_sl = htobe16(route->sl),
                 .mtu = (uint8_t)(PATH_SELECTOR_EXACTLY | mtu),
                 .rate = (uint8_t)(PATH_SELECTOR_EXACTLY | route->rate),
                 .packetlifetime = (uint8_t)(PATH_SELECTOR_EXACTLY | route->packet_life_time)},
    };
}
