#include "soft/cm.h"

#include "soft/qp.h"

static const struct rp__private_data no_data;

rp_status rp__soft_qp_modify(rp_qp *base, struct rp__transition *transition)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    struct soft_peer *peer = NULL;
    struct rp__transition step = *transition;
    rp__soft_gid_from_lid(qp->device, step.peer.lid, &step.peer.gid);
    const rp_status status =
        soft_transition_connects(qp, &step)
            ? rp__soft_peer_by_gid(qp->device, step.peer.gid, step.peer.lid, &peer)
            : RP_OK;
    return status == RP_OK ? rp__soft_qp_transition(qp, &step, peer) : status;
}

/* ---- Sending ---- */

static void put_data(struct soft_cm_message *message, struct rp__private_data data)
{
    message->data_length = (uint8_t)data.length;
    if (data.length != 0)
        memcpy(message->data, data.bytes, data.length);
}

static struct rp__private_data data_of(const struct soft_cm_message *message)
{
    return (struct rp__private_data){message->data, message->data_length};
}

static struct soft_cm_offer offer_of(const rp_qp *qp)
{
    const rp_qp_tuning *tuning = &qp->attr.tuning;
    return (struct soft_cm_offer){
        .qp_num = qp->for_qp != 0 ? qp->for_qp : qp->local.qp_num,
        .psn = qp->conn.terms.first_psn,
        .reads_in_flight = (uint8_t)tuning->reads_in_flight,
        .reads_issued = (uint8_t)rp__reads_issued(tuning),
        .retries = (int8_t)tuning->retries,
        .rnr_retries = (int8_t)tuning->rnr_retries,
    };
}

/* Leaves `first_psn` as it is. */
static void take_offer(const struct soft_peer *peer, const struct soft_cm_offer *offer,
                       rp_conn_terms *terms)
{
    terms->peer = (rp_endpoint){.gid = peer->gid,
                                .qp_num = offer->qp_num & RP_MULTICAST_QP,
                                .psn = offer->psn & RP__PSN_MASK,
                                .mtu = SOFT_MTU,
                                .lid = peer->lid};
    terms->reads_in_flight = offer->reads_in_flight;
    terms->reads_issued = offer->reads_issued;
    terms->retries = (int32_t)offer->retries;
    terms->rnr_retries = (int32_t)offer->rnr_retries;
}

static void send_message(struct soft_peer *peer, enum soft_message_type type,
                         const struct soft_cm_message *message)
{
    if (!soft_device_offline(peer->device))
        rp__soft_peer_send(peer, type, message, sizeof *message, -1);
    if ((type == SOFT_CM_REQUEST || type == SOFT_CM_ACCEPT) &&
        peer->device->transport->prefetch != NULL)
        peer->device->transport->prefetch(peer);
}

static void send_for(struct soft_qp *qp, enum soft_message_type type, struct rp__private_data data)
{
    struct soft_cm_message message = {.token = qp->cm.request.token,
                                      .from_qp = qp->base.local.qp_num,
                                      .to_qp = qp->cm.peer_qp,
                                      .offer = offer_of(&qp->base)};
    put_data(&message, data);
    message.has_description = type != SOFT_CM_DISCONNECT && qp->base.for_qp == 0 &&
                              qp->device->transport->describe != NULL &&
                              qp->device->transport->describe(qp, &message.description);
    send_message(qp->cm.peer, type, &message);
}

static void send_reject(struct soft_peer *peer, uint32_t token, uint32_t to_qp,
                        enum soft_reject_reason reason, struct rp__private_data data)
{
    struct soft_cm_message message = {.token = token, .to_qp = to_qp, .reason = (uint8_t)reason};
    put_data(&message, data);
    send_message(peer, SOFT_CM_REJECT, &message);
}

/* ---- Both sides ---- */

/* `peer` is null in SOFT_CM_IDLE. */
static void set_state(struct soft_qp *qp, enum soft_cm_state state, struct soft_peer *peer)
{
    qp->cm.state = state;
    if (qp->cm.peer == peer)
        return;
    qp->cm.peer = peer;
    rp__list_remove(&qp->cm.peer_node);
    if (peer != NULL)
        rp__list_append(&peer->cm_qps, &qp->cm.peer_node);
}

/* A connecting side binds no port, so it goes by one made from its QP's number. */
static void format_caller(const struct soft_cm_message *request, uint32_t node,
                          char text[RP_ADDRESS_MAX])
{
    const uint16_t port = (uint16_t)(SOFT_QP_INDEX(request->from_qp) | 0x8000U);
    rp__link_format(&(struct rp__link_address){.ip = request->from_ip, .node = node, .port = port},
                    text);
}

/* Moves the QP by the connection's terms, unless it only stands in for another. */
static rp_status make_ready(struct soft_qp *qp, uint32_t peer_qp)
{
    const struct rp__transition transition = {
        .from = RP_QP_INIT,
        .to = RP_QP_RTS,
        .tuning = qp->base.attr.tuning,
        .peer = qp->base.conn.terms.peer,
    };
    qp->cm.peer_qp = peer_qp;
    if (qp->base.for_qp != 0)
        return RP_OK;
    const rp_status status = rp__soft_qp_transition(qp, &transition, qp->cm.peer);
    if (status == RP_OK)
        qp->base.peer = transition.peer;
    return status;
}

/* An unanswered request needs no message, since its acceptance will find nobody. */
void rp__soft_disconnect(rp_qp *base)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    if (qp->cm.state >= SOFT_CM_ACCEPTED)
        send_for(qp, SOFT_CM_DISCONNECT, no_data);
    set_state(qp, SOFT_CM_IDLE, NULL);
}

static void close_connection(struct soft_qp *qp, bool peer_died, const char *cause)
{
    set_state(qp, SOFT_CM_IDLE, NULL);
    if (peer_died)
        rp__conn_peer_died(&qp->base, cause);
    else
        rp__conn_closed(&qp->base, cause);
}

rp_status rp__soft_resolve(rp_device *base, struct rp__address *address)
{
    return ((struct soft_device *)base)->link->look_up(base->info.name, address);
}

/* ---- The connecting side ---- */

static void fail(struct soft_qp *qp, rp_status status, struct rp__private_data data,
                 const char *cause)
{
    set_state(qp, SOFT_CM_IDLE, NULL);
    if (status == RP_ERR_REFUSED)
        cause = qp->device->link->layer == RP_LINK_SHM
                    ? "nothing listens there; start the server on this device, or if it is in "
                      "another container give both the same RDMAPROXY_SHM_DIR"
                    : "nothing listens there; start the server on this device";
    rp__conn_failed(&qp->base, status, data, cause);
}

static void send_request(struct soft_qp *qp, struct soft_peer *peer)
{
    set_state(qp, SOFT_CM_REQUESTED, peer);
    send_message(peer, SOFT_CM_REQUEST, &qp->cm.request);
}

static void find_listener(struct soft_qp *qp)
{
    struct soft_peer *peer = NULL;
    const rp_status status = rp__soft_peer_by_address(qp->device, &qp->cm.address, &peer);
    if (status != RP_OK) {
        fail(qp, status, no_data, rp_last_error());
        return;
    }
    qp->cm.fresh_dial = peer->state != SOFT_PEER_READY;
    if (qp->cm.fresh_dial)
        set_state(qp, SOFT_CM_DIALING, peer);
    else
        send_request(qp, peer);
}

rp_status rp__soft_connect(rp_qp *base, const struct rp__address *address,
                           struct rp__private_data data)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    struct soft_device *device = qp->device;
    qp->cm.address = rp__link_address_of(device->base.info.name, address);
    base->conn.terms.first_psn = base->local.psn;
    qp->cm.request = (struct soft_cm_message){.token = ++device->next_serial,
                                              .from_qp = base->local.qp_num,
                                              .port = address->port,
                                              .from_ip = rp__link_ip_source(&qp->cm.address.ip),
                                              .to_ip = qp->cm.address.ip,
                                              .offer = offer_of(base)};
    put_data(&qp->cm.request, data);
    format_caller(&qp->cm.request, device->node, base->conn.local_address);
    rp__link_format(&qp->cm.address, base->conn.peer_address);
    if (device->impairment.port_down)
        fail(qp, RP_ERR_UNREACHABLE, no_data, "the device's port is down");
    else if (address->port == 0)
        fail(qp, RP_ERR_REFUSED, no_data, NULL);
    else
        find_listener(qp);
    return RP_OK;
}

void rp__soft_cm_meet_peer(struct soft_peer *dialled, struct soft_peer *ready)
{
    RP__LIST_EACH (node, &dialled->cm_qps)
        send_request(RP__CONTAINER(node, struct soft_qp, cm.peer_node), ready);
}

rp_status rp__soft_confirm(rp_qp *base)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    if (qp->cm.state == SOFT_CM_ANSWERED)
        send_for(qp, SOFT_CM_READY, no_data);
    qp->cm.state = SOFT_CM_CONNECTED;
    return RP_OK;
}

static void on_accept(struct soft_qp *qp, const struct soft_cm_message *message)
{
    take_offer(qp->cm.peer, &message->offer, &qp->base.conn.terms);
    const rp_status status = make_ready(qp, message->from_qp);
    if (status != RP_OK) {
        send_for(qp, SOFT_CM_DISCONNECT, no_data);
        fail(qp, status, no_data, rp_last_error());
        return;
    }
    qp->cm.state = SOFT_CM_ANSWERED;
    if (qp->base.for_qp == 0)
        rp__soft_confirm(&qp->base);
    rp__conn_established(&qp->base, data_of(message));
}

static void on_reject(struct soft_qp *qp, const struct soft_cm_message *message)
{
    if (message->reason != SOFT_REJECT_NO_LISTENER) {
        fail(qp, RP_ERR_REJECTED, data_of(message), "the listener rejected the request");
        return;
    }
    /* The port may have passed to another process since this peer was found there. */
    rp__soft_forget_route(qp->cm.peer, &qp->cm.address);
    if (qp->cm.fresh_dial)
        fail(qp, RP_ERR_REFUSED, no_data, NULL);
    else
        find_listener(qp);
}

/* ---- The listening side ---- */

rp_status rp__soft_listen(rp_listener *base, const struct rp__address *address)
{
    struct soft_device *device = soft_device_of(&base->object);
    struct soft_listener *listener = (struct soft_listener *)base;
    struct rp__link_address bound = rp__link_address_of(device->base.info.name, address);
    /* Every address includes the IPv6 ones, on a host that has IPv6. */
    const bool dual_stack = address->host[0] == '\0' && device->link->network != NULL;
    if (dual_stack)
        bound.ip.family = AF_INET6;
    rp_status status = rp__soft_acceptor_open(device, &bound, &listener->acceptor);
    if (dual_stack && status != RP_OK && status != RP_ERR_ADDRESS_IN_USE) {
        bound.ip.family = AF_INET;
        status = rp__soft_acceptor_open(device, &bound, &listener->acceptor);
    }
    listener->ip = bound.ip;
    base->port = (uint16_t)bound.port;
    bound.node = device->node;
    rp__link_format(&bound, base->address);
    if (status == RP_ERR_ADDRESS_IN_USE)
        return rp_fail(status,
                       "cannot listen at %s on %s: the port is in use; choose another, or 0 to "
                       "have one picked",
                       base->address, device->base.info.name);
    return status;
}

void rp__soft_unlisten(rp_listener *base)
{
    rp__link_listener_close(&((struct soft_listener *)base)->acceptor.listener);
}

static rp_listener *listener_for(struct soft_device *device, const struct soft_cm_message *request)
{
    RP__LIST_EACH (node, &device->base.objects[RP__KIND_LISTENER]) {
        struct soft_listener *listener =
            RP__CONTAINER(node, struct soft_listener, base.object.node);
        if (listener->base.port == request->port &&
            rp__link_ip_covers(&listener->ip, &request->to_ip))
            return &listener->base;
    }
    return NULL;
}

static void on_request(struct soft_peer *peer, const struct soft_cm_message *message)
{
    rp_listener *listener = listener_for(peer->device, message);
    rp_request *base = listener != NULL ? rp__request_arrived(listener, data_of(message)) : NULL;
    if (base == NULL) {
        send_reject(peer, message->token, message->from_qp,
                    listener == NULL ? SOFT_REJECT_NO_LISTENER : SOFT_REJECT_BY_LISTENER, no_data);
        return;
    }
    struct soft_conn_request *request = (struct soft_conn_request *)base;
    request->peer = peer;
    request->token = message->token;
    request->from_qp = message->from_qp;
    take_offer(peer, &message->offer, &base->conn.terms);
    base->conn.terms.first_psn = soft_psn_of(++peer->device->next_serial);
    rp__list_append(&peer->conn_requests, &request->peer_node);
    rp__link_format(&(struct rp__link_address){.ip = message->to_ip,
                                               .node = peer->device->node,
                                               .port = message->port},
                    base->conn.local_address);
    format_caller(message, peer->socket->node, base->conn.peer_address);
}

rp_status rp__soft_accept(rp_request *base, rp_qp *qp_base, struct rp__private_data data)
{
    struct soft_conn_request *request = (struct soft_conn_request *)base;
    struct soft_qp *qp = (struct soft_qp *)qp_base;
    if (request->peer == NULL)
        return rp_fail(RP_ERR_DISCONNECTED,
                       "cannot accept %s: its process has closed the device or died",
                       base->conn.peer_address);
    qp->cm.request.token = request->token;
    set_state(qp, SOFT_CM_ACCEPTED, request->peer);
    if (qp_base->for_qp == 0)
        qp_base->conn.terms.first_psn = qp_base->local.psn;
    const rp_status status = make_ready(qp, request->from_qp);
    if (status != RP_OK) {
        set_state(qp, SOFT_CM_IDLE, NULL);
        return status;
    }
    rp__list_remove(&request->peer_node);
    memcpy(qp_base->conn.local_address, base->conn.local_address, RP_ADDRESS_MAX);
    memcpy(qp_base->conn.peer_address, base->conn.peer_address, RP_ADDRESS_MAX);
    send_for(qp, SOFT_CM_ACCEPT, data);
    return RP_OK;
}

void rp__soft_reject(rp_request *base, struct rp__private_data data)
{
    struct soft_conn_request *request = (struct soft_conn_request *)base;
    rp__list_remove(&request->peer_node);
    if (request->peer != NULL)
        send_reject(request->peer, request->token, request->from_qp, SOFT_REJECT_BY_LISTENER, data);
}

/* ---- Arrivals and losses ---- */

static void on_answer(struct soft_peer *peer, uint32_t type, const struct soft_cm_message *message)
{
    struct soft_qp *qp = soft_qp_find(peer->device, message->to_qp);
    const bool ours = qp != NULL && qp->cm.peer == peer && qp->cm.request.token == message->token;
    const enum soft_cm_state state = ours ? qp->cm.state : SOFT_CM_IDLE;
    if (type == SOFT_CM_ACCEPT && state == SOFT_CM_REQUESTED) {
        on_accept(qp, message);
    } else if (type == SOFT_CM_ACCEPT) {
        send_message(peer, SOFT_CM_DISCONNECT,
                     &(struct soft_cm_message){.token = message->token, .to_qp = message->from_qp});
    } else if (type == SOFT_CM_REJECT && state == SOFT_CM_REQUESTED) {
        on_reject(qp, message);
    } else if (type == SOFT_CM_READY && state == SOFT_CM_ACCEPTED) {
        qp->cm.state = SOFT_CM_CONNECTED;
        rp__conn_established(&qp->base, no_data);
    } else if (type == SOFT_CM_DISCONNECT && state >= SOFT_CM_ACCEPTED) {
        close_connection(qp, false, "the peer disconnected");
    }
}

bool rp__soft_on_cm_message(struct soft_peer *peer, const struct rp__wire_message *wire_message)
{
    const uint32_t type = wire_message->type;
    struct soft_cm_message message;
    if (type < SOFT_CM_REQUEST || type > SOFT_CM_DISCONNECT ||
        !soft_decode(wire_message, &message, sizeof message) ||
        message.data_length > sizeof message.data || message.from_qp > RP_MULTICAST_QP)
        return false;
    const bool heard = !soft_device_offline(peer->device);
    if (heard && type == SOFT_CM_REQUEST)
        on_request(peer, &message);
    else if (heard)
        on_answer(peer, type, &message);
    /* This comes last, so that the peer has our answer while the transport does its slow work. */
    if (message.has_description != 0)
        peer->device->transport->on_description(peer, &message.description);
    return true;
}

void rp__soft_cm_lose_peer(struct soft_peer *peer, rp_status status, const char *cause)
{
    RP__LIST_EACH (node, &peer->conn_requests) {
        RP__CONTAINER(node, struct soft_conn_request, peer_node)->peer = NULL;
        rp__list_remove(node);
    }
    RP__LIST_EACH (node, &peer->cm_qps) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, cm.peer_node);
        /* The work only flushes, so rp_qp_explain() would not know what the network did. */
        if (qp->cm.state >= SOFT_CM_ACCEPTED && peer->device->link->network != NULL)
            rp__failure_record(&qp->base, RP_WC_FLUSH_ERR, NULL, cause);
        if (qp->cm.state >= SOFT_CM_ACCEPTED)
            close_connection(qp, status == RP_ERR_DISCONNECTED && !peer->said_goodbye, cause);
        else if (status == RP_ERR_DISCONNECTED && !qp->cm.fresh_dial && !qp->device->base.lost)
            find_listener(qp);
        else
            fail(qp, status == RP_ERR_DISCONNECTED ? RP_ERR_REFUSED : status, no_data, cause);
    }
}
