#include "soft/cm.h"

#include "soft/binding.h"

static const struct rp__private_data no_data;

static void put_data(struct soft_cm_note *note, struct rp__private_data data)
{
    note->data_length = (uint8_t)data.length;
    if (data.length != 0)
        memcpy(note->data, data.bytes, data.length);
}

static struct rp__private_data data_of(const struct soft_cm_note *note)
{
    return (struct rp__private_data){note->data, note->data_length};
}

static void send_note(struct soft_peer *peer, enum soft_message_type type,
                      const struct soft_cm_note *note)
{
    if (!soft_device_offline(peer->device))
        rp__soft_peer_send(peer, type, note, sizeof *note, -1);
}

static void send_for(struct soft_qp *qp, enum soft_message_type type, struct rp__private_data data)
{
    struct soft_cm_note note = {
        .token = qp->cm.request.token, .from_qp = qp->base.local.qp_num, .to_qp = qp->cm.peer_qp};
    put_data(&note, data);
    if (type != SOFT_CM_DISCONNECT && qp->binding.offer_sent) {
        note.has_offer = 1;
        note.offer = rp__soft_describe_mailbox(qp);
    }
    send_note(qp->cm.peer, type, &note);
}

static void let_go(struct soft_qp *qp)
{
    qp->cm.state = SOFT_CM_IDLE;
    qp->cm.peer = NULL;
}

rp_status rp__soft_resolve(rp_device *base, struct rp__address *address)
{
    return ((struct soft_device *)base)->link->resolve(address);
}

rp_status rp__soft_listen(rp_listener *base, const struct rp__address *address)
{
    struct soft_device *device = soft_device_of(&base->object);
    struct rp__link_address bound = {
        .fabric = device->base.info.name, .node = address->node, .port = address->port};
    const rp_status status =
        rp__soft_acceptor_open(device, &bound, &((struct soft_listener *)base)->acceptor);
    base->port = (uint16_t)bound.port;
    device->link->format(device->node, base->port, base->address);
    if (status == RP_ERR_ADDRESS_IN_USE)
        return rp_fail(status,
                       "cannot listen at %s on %s: the port is in use; choose another, or 0 to "
                       "have one picked",
                       base->address, device->base.info.name);
    return status;
}

void rp__soft_unlisten(rp_listener *base)
{
    rp__soft_acceptor_close(&((struct soft_listener *)base)->acceptor);
}

/* The page fault of the next mailbox is best taken while the peer works on its answer. */
static void use_the_wait(struct soft_qp *qp)
{
    rp__soft_heap_warm(qp->device, SOFT_MAILBOX_SIZE);
}

static void send_request(struct soft_qp *qp, struct soft_peer *peer)
{
    qp->cm.peer = peer;
    qp->cm.state = SOFT_CM_REQUESTED;
    send_note(peer, SOFT_CM_REQUEST, &qp->cm.request);
    use_the_wait(qp);
}

static void fail(struct soft_qp *qp, rp_status status, struct rp__private_data data,
                 const char *cause)
{
    let_go(qp);
    if (status == RP_ERR_REFUSED)
        cause = qp->device->link->layer == RP_LINK_SHM
                    ? "nothing listens there; start the server on this device, or if it is in "
                      "another container give both the same RDMAPROXY_SHM_DIR"
                    : "nothing listens there; start the server on this device";
    rp__conn_failed(&qp->base, status, data, cause);
}

static void find_listener(struct soft_qp *qp)
{
    struct soft_peer *peer = NULL;
    const rp_status status =
        rp__soft_peer_by_port(qp->device, qp->cm.node, qp->cm.request.port, &peer);
    if (status != RP_OK) {
        fail(qp, status, no_data, rp_last_error());
        return;
    }
    qp->cm.fresh_dial = peer->state != SOFT_PEER_READY;
    qp->cm.peer = peer;
    qp->cm.state = SOFT_CM_DIALING;
    if (peer->state == SOFT_PEER_READY)
        send_request(qp, peer);
}

/* A connecting side has no port, so it goes by one made from its QP's number. */
static uint16_t port_of_qp(uint32_t qp_num)
{
    return (uint16_t)(qp_num | 0x8000U);
}

rp_status rp__soft_connect(rp_qp *base, const struct rp__address *address,
                           struct rp__private_data data)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    struct soft_device *device = qp->device;
    qp->cm = (struct soft_cm){
        .node = address->node,
        .request = {.token = ++device->next_serial,
                    .from_qp = base->local.qp_num,
                    .port = address->port},
    };
    put_data(&qp->cm.request, data);
    device->link->format(device->node, port_of_qp(base->local.qp_num), base->conn.local_address);
    device->link->format(address->node, address->port, base->conn.peer_address);
    if (device->impairment.port_down)
        fail(qp, RP_ERR_UNREACHABLE, no_data, "the device's port is down");
    else if (address->port == 0)
        fail(qp, RP_ERR_REFUSED, no_data, NULL);
    else
        find_listener(qp);
    return RP_OK;
}

static rp_status make_ready(struct soft_qp *qp)
{
    struct rp__transition transition = {
        .from = RP_QP_INIT,
        .to = RP_QP_RTS,
        .tuning = qp->base.attr.tuning,
        .peer = {.gid = qp->cm.peer->gid,
                 .qp_num = qp->cm.peer_qp,
                 .psn = soft_psn_of(qp->cm.peer_qp),
                 .mtu = SOFT_MTU},
    };
    const rp_status status = rp__soft_qp_modify(&qp->base, &transition);
    if (status == RP_OK)
        qp->base.peer = transition.peer;
    return status;
}

rp_status rp__soft_accept(rp_request *base, rp_qp *qp_base, struct rp__private_data data)
{
    const struct soft_request *request = (struct soft_request *)base;
    struct soft_qp *qp = (struct soft_qp *)qp_base;
    if (request->peer == NULL)
        return rp_fail(RP_ERR_DISCONNECTED,
                       "cannot accept %s: its process has closed the device or died",
                       base->conn.peer_address);
    qp->cm = (struct soft_cm){.state = SOFT_CM_ACCEPTED,
                              .peer = request->peer,
                              .request.token = request->token,
                              .peer_qp = request->qp_num};
    const rp_status status = make_ready(qp);
    if (status != RP_OK) {
        let_go(qp);
        return status;
    }
    memcpy(qp_base->conn.local_address, base->conn.local_address, RP_ADDRESS_MAX);
    memcpy(qp_base->conn.peer_address, base->conn.peer_address, RP_ADDRESS_MAX);
    send_for(qp, SOFT_CM_ACCEPT, data);
    use_the_wait(qp);
    return RP_OK;
}

static void send_reject(struct soft_peer *peer, uint32_t token, uint32_t to_qp,
                        enum soft_reject_reason reason, struct rp__private_data data)
{
    struct soft_cm_note note = {.token = token, .to_qp = to_qp, .reason = (uint8_t)reason};
    put_data(&note, data);
    send_note(peer, SOFT_CM_REJECT, &note);
}

void rp__soft_reject(rp_request *base, struct rp__private_data data)
{
    const struct soft_request *request = (struct soft_request *)base;
    if (request->peer != NULL)
        send_reject(request->peer, request->token, request->qp_num, SOFT_REJECT_BY_LISTENER, data);
}

/* A request that is still unanswered needs no word: its acceptance will find nobody. */
void rp__soft_disconnect(rp_qp *base)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    if (qp->cm.state >= SOFT_CM_ACCEPTED)
        send_for(qp, SOFT_CM_DISCONNECT, no_data);
    let_go(qp);
}

static rp_listener *listener_at(struct soft_device *device, uint16_t port)
{
    RP__LIST_EACH (node, &device->base.objects[RP__KIND_LISTENER]) {
        rp_listener *listener = RP__CONTAINER(node, rp_listener, object.node);
        if (listener->port == port)
            return listener;
    }
    return NULL;
}

static void on_request(struct soft_peer *peer, const struct soft_cm_note *note)
{
    rp_listener *listener = listener_at(peer->device, note->port);
    rp_request *base = listener != NULL ? rp__request_arrived(listener, data_of(note)) : NULL;
    if (base == NULL) {
        send_reject(peer, note->token, note->from_qp,
                    listener == NULL ? SOFT_REJECT_NO_LISTENER : SOFT_REJECT_BY_LISTENER, no_data);
        return;
    }
    struct soft_request *request = (struct soft_request *)base;
    request->peer = peer;
    request->token = note->token;
    request->qp_num = note->from_qp;
    memcpy(base->conn.local_address, listener->address, RP_ADDRESS_MAX);
    peer->device->link->format(peer->socket->node, port_of_qp(note->from_qp),
                               base->conn.peer_address);
}

static void on_accept(struct soft_qp *qp, const struct soft_cm_note *note)
{
    qp->cm.peer_qp = note->from_qp;
    const rp_status status = make_ready(qp);
    if (status != RP_OK) {
        send_for(qp, SOFT_CM_DISCONNECT, no_data);
        fail(qp, status, no_data, rp_last_error());
        return;
    }
    qp->cm.state = SOFT_CM_CONNECTED;
    send_for(qp, SOFT_CM_READY, no_data);
    rp__conn_established(&qp->base, data_of(note));
}

/* The port may have passed to another process since this peer was found there. */
static void on_no_listener(struct soft_qp *qp)
{
    rp__soft_peer_forget_port(qp->cm.peer, qp->cm.request.port);
    if (qp->cm.fresh_dial)
        fail(qp, RP_ERR_REFUSED, no_data, NULL);
    else
        find_listener(qp);
}

static void close_connection(struct soft_qp *qp, const char *cause)
{
    let_go(qp);
    rp__conn_closed(&qp->base, cause);
}

static void on_answer(struct soft_peer *peer, uint32_t type, const struct soft_cm_note *note)
{
    struct soft_qp *qp = soft_qp_find(peer->device, note->to_qp);
    const bool ours = qp != NULL && qp->cm.peer == peer && qp->cm.request.token == note->token;
    const enum soft_cm_state state = ours ? qp->cm.state : SOFT_CM_IDLE;
    if (type == SOFT_CM_ACCEPT && state == SOFT_CM_REQUESTED) {
        on_accept(qp, note);
    } else if (type == SOFT_CM_ACCEPT) {
        send_note(peer, SOFT_CM_DISCONNECT,
                  &(struct soft_cm_note){.token = note->token, .to_qp = note->from_qp});
    } else if (type == SOFT_CM_REJECT && state == SOFT_CM_REQUESTED) {
        if (note->reason == SOFT_REJECT_NO_LISTENER)
            on_no_listener(qp);
        else
            fail(qp, RP_ERR_REJECTED, data_of(note), "the listener rejected the request");
    } else if (type == SOFT_CM_READY && state == SOFT_CM_ACCEPTED) {
        qp->cm.state = SOFT_CM_CONNECTED;
        rp__conn_established(&qp->base, no_data);
    } else if (type == SOFT_CM_DISCONNECT && state >= SOFT_CM_ACCEPTED) {
        close_connection(qp, "the peer disconnected");
    }
}

bool rp__soft_on_cm_note(struct soft_peer *peer, const struct rp__wire_message *message)
{
    struct soft_cm_note note;
    if (!soft_decode(message, &note, sizeof note) || note.data_length > sizeof note.data ||
        note.from_qp > RP_MULTICAST_QP)
        return false;
    const bool heard = !soft_device_offline(peer->device);
    if (heard && message->type == SOFT_CM_REQUEST)
        on_request(peer, &note);
    else if (heard)
        on_answer(peer, message->type, &note);
    /* Last, so that the peer has our answer while we fault in its mailbox. */
    if (note.has_offer != 0)
        rp__soft_apply_mailbox_note(peer, SOFT_OFFER, &note.offer);
    return true;
}

void rp__soft_cm_meet_peer(struct soft_peer *dialled, struct soft_peer *ready)
{
    RP__LIST_EACH (node, &ready->device->base.objects[RP__KIND_QP]) {
        struct soft_qp *qp = soft_qp_of_object(node);
        if (qp->cm.peer == dialled)
            send_request(qp, ready);
    }
}

void rp__soft_cm_lose_peer(struct soft_peer *peer, rp_status status, const char *cause)
{
    rp_device *device = &peer->device->base;
    memset(peer->ports, 0, sizeof peer->ports);
    RP__LIST_EACH (node, &device->objects[RP__KIND_REQUEST]) {
        struct soft_request *request = RP__CONTAINER(node, struct soft_request, base.object.node);
        if (request->peer == peer)
            request->peer = NULL;
    }
    RP__LIST_EACH (node, &device->objects[RP__KIND_QP]) {
        struct soft_qp *qp = soft_qp_of_object(node);
        if (qp->cm.peer != peer)
            continue;
        if (qp->cm.state >= SOFT_CM_ACCEPTED)
            close_connection(qp, cause);
        else if (status == RP_ERR_DISCONNECTED && !qp->cm.fresh_dial && !device->lost)
            find_listener(qp);
        else
            fail(qp, status == RP_ERR_DISCONNECTED ? RP_ERR_REFUSED : status, no_data, cause);
    }
}
