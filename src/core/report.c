/* Counters by name, explanations of failures, and the dump of a QP. It has no state of its own, and
 * works under the device's mutex. */
#include "core/report.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <string.h>

#include "base/api.h"
#include "base/text.h"
#include "core/backend.h"
#include "core/device.h"
#include "core/failure.h"
#include "core/qp.h"

#define QP_COUNTERS_MAX (sizeof(struct rp__qp_counters) / sizeof(uint64_t))

struct listing {
    rp_counter *counters;
    int max;
    int count;
};

/* Appends the counter GROUP.NAME. */
static void put(struct listing *listing, const char *group, const char *name, uint64_t value)
{
    if (listing->count++ >= listing->max)
        return;
    rp_counter *counter = &listing->counters[listing->count - 1];
    *counter = (rp_counter){.value = value};
    struct rp__writer writer = rp__writer_on(counter->name, sizeof(counter->name));
    rp__write_lower(&writer, group);
    rp__write(&writer, ".");
    rp__write_lower(&writer, name);
}

static void list_traffic(struct listing *listing, const struct rp__qp_counters *counters)
{
    static const char *const stalls[RP__STALL_COUNT] = {"queue_full", "no_receive", "transport"};
    static const char *const served[RP__SERVED_COUNT] = {"served_write", "served_read",
                                                         "served_atomic"};
    for (int opcode = 0; opcode < RP__OPCODE_COUNT; opcode++) {
        const char *kind = rp_opcode_name((rp_opcode)opcode) + strlen("RP_OP_");
        put(listing, kind, "requests", counters->posted[opcode].requests);
        put(listing, kind, "bytes", counters->posted[opcode].bytes);
    }
    put(listing, "recv", "requests", counters->receives_posted);
    put(listing, "recv", "messages", counters->received.requests);
    put(listing, "recv", "bytes", counters->received.bytes);
    for (int stall = 0; stall < RP__STALL_COUNT; stall++)
        put(listing, "stalls", stalls[stall], counters->stalls[stall]);
    for (int status = RP_WC_SUCCESS + 1; status < RP__WC_STATUS_COUNT; status++) {
        struct rp__span name = rp__span_of(rp_wc_status_name((rp_wc_status)status));
        if (rp__span_take(&name, "RP_WC_"))
            put(listing, "errors", name.at, counters->errors[status]);
    }
    for (int kind = 0; kind < RP__SERVED_COUNT; kind++) {
        const struct rp__traffic *seen = &counters->served[kind];
        const struct rp__traffic *unseen = &counters->served_directly[kind];
        put(listing, served[kind], "requests", seen->requests + unseen->requests);
        put(listing, served[kind], "bytes", seen->bytes + unseen->bytes);
    }
}

static rp_status check_room(const rp_counter *counters, int max)
{
    if (max < 0 || (counters == NULL && max != 0))
        return rp_fail(RP_ERR_INVALID, "there is no room for %d counters at %p", max,
                       (const void *)counters);
    return RP_OK;
}

static int list_device(rp_device *device, rp_counter *counters, int max)
{
    static const char *const kinds[RP__KIND_COUNT] = {"pd", "mr",       "cq",      "qp", "srq",
                                                      "ah", "listener", "request", "mw"};
    static const char *const messages[RP__CM_MESSAGE_COUNT] = {"request", "accept", "reject",
                                                               "disconnect"};
    RP__REQUIRE(device);
    RP__TRY(check_room(counters, max));
    RP__TRY(rp__device_enter_any(device));
    struct listing listing = {counters, max, 0};
    struct rp__qp_counters sum = device->counters.retired;
    RP__LIST_EACH (node, &device->objects[RP__KIND_QP]) {
        rp_qp *qp = RP__OBJECT_AT(node, rp_qp);
        RP__VOID_OP_IF_ANY(device, qp_count_served, qp);
        rp__counters_add(&sum, &qp->counters, 1);
    }
    list_traffic(&listing, &sum);
    for (int kind = 0; kind < RP__KIND_COUNT; kind++)
        put(&listing, "objects", kinds[kind], device->object_count[kind]);
    for (int message = 0; message < RP__CM_MESSAGE_COUNT; message++) {
        put(&listing, "cm_sent", messages[message], device->counters.cm_sent[message]);
        put(&listing, "cm_received", messages[message], device->counters.cm_received[message]);
    }
    put(&listing, "events", "raised", device->counters.events);
    return rp__device_leave(device, listing.count);
}

int rp_device_counters(rp_device *device, rp_counter *counters, int max)
{
    return RP__CONTROL(list_device(device, counters, max));
}

int rp__counters_list(const struct rp__qp_counters *values, rp_counter *counters, int max)
{
    struct listing listing = {counters, max, 0};
    list_traffic(&listing, values);
    return listing.count;
}

static int list_qp(const rp_qp *qp, rp_counter *counters, int max)
{
    RP__REQUIRE(qp);
    RP__TRY(check_room(counters, max));
    return rp__counters_list(&qp->counters, counters, max);
}

int rp_qp_counters(const rp_qp *qp, rp_counter *counters, int max)
{
    return RP__CONTROL(list_qp(qp, counters, max));
}

/* An ordinary end of a QP leaves no record, so its cause is worked out from the QP's state. */
static const char *unrecorded_cause(const rp_qp *qp)
{
    const rp_device *device = qp->object.device;
    if (qp->core.failed_by_caller)
        return "the program drained the QP, or moved it to the error state";
    if (atomic_load(&device->lost))
        return device->core.loss_message;
    if ((qp->conn.flags & RP_CONN_PEER_DIED) != 0)
        return "the peer's process ended without disconnecting";
    if (qp->conn.state == RP_CONN_CLOSED)
        return "one side ended the connection";
    if (qp->conn.state == RP_CONN_FAILED)
        return "the connection could not be made";
    return "the device stopped the QP without saying why";
}

static struct rp__failure find_failure(const rp_qp *qp, const rp_wc *wc)
{
    struct rp__failure failure = {0};
    if (!rp__failure_find(qp, wc, &failure))
        failure.cause = wc == NULL || wc->status == RP_WC_FLUSH_ERR
                            ? rp__cause("%s", unrecorded_cause(qp))
                            : rp__cause_of_status(qp, wc->status);
    return failure;
}

struct rp__failure_text rp__qp_why_stopped(const rp_qp *qp)
{
    const rp_qp_state state = atomic_load(&qp->state);
    if (state != RP_QP_ERROR && state != RP_QP_SQE && !atomic_load(&qp->object.device->lost))
        return (struct rp__failure_text){""};
    const struct rp__failure failure = find_failure(qp, NULL);
    return rp__failure_text(&failure);
}

static int explain(rp_qp *qp, const rp_wc *wc, char *text, size_t size)
{
    RP__REQUIRE(qp);
    if (size != 0)
        RP__REQUIRE(text);
    if (wc != NULL && wc->qp_num != qp->core.number)
        return rp_fail(RP_ERR_INVALID, "cannot explain a completion of QP %u by asking QP %u",
                       wc->qp_num, qp->core.number);
    RP__TRY(rp__device_enter_any(qp->object.device));
    struct rp__writer writer = rp__writer_on(text, size);
    if (wc == NULL) {
        rp__write(&writer, "%s", rp__qp_why_stopped(qp).text);
    } else if (wc->status != RP_WC_SUCCESS) {
        const struct rp__failure failure = find_failure(qp, wc);
        rp__write(&writer, "%s%s", wc->status == RP_WC_FLUSH_ERR ? "flushed: " : "",
                  rp__failure_text(&failure).text);
        if (wc->vendor_error != 0)
            rp__write(&writer, " (vendor error %#x)", wc->vendor_error);
    }
    return rp__device_leave(qp->object.device, (int)writer.length);
}

int rp_qp_explain(rp_qp *qp, const rp_wc *wc, char *text, size_t size)
{
    return RP__CONTROL(explain(qp, wc, text, size));
}

static void write_endpoint(struct rp__writer *writer, const char *label,
                           const rp_endpoint *endpoint, const char *address)
{
    char gid[INET6_ADDRSTRLEN] = "";
    inet_ntop(AF_INET6, endpoint->gid.bytes, gid, sizeof(gid));
    if (endpoint->qp_num == 0)
        rp__write(writer, "  %s: none", label);
    else
        rp__write(writer, "  %s: QP %" PRIu32 ", GID %s", label, endpoint->qp_num, gid);
    rp__write(writer, "%s%s\n", address[0] != '\0' ? ", address " : "", address);
}

static void write_queues(struct rp__writer *writer, rp_qp *qp)
{
    struct rp__qp_backlog backlog = {0};
    RP__VOID_OP_IF_ANY(qp->object.device, qp_backlog, qp, &backlog);
    if (backlog.known)
        rp__write(writer, "  send queue: %" PRIu32 " of", backlog.sends);
    else
        rp__write(writer, "  send queue: only the device knows how many of");
    rp__write(writer, " %" PRIu32 " in use\n", qp->attr.send_depth);

    if (qp->attr.srq != NULL)
        rp__write(writer, "  receive queue: shared, %s\n",
                  rp__object_name(&qp->attr.srq->object).text);
    else if (backlog.known)
        rp__write(writer, "  receive queue: %" PRIu32 " of %" PRIu32 " in use\n", backlog.receives,
                  qp->attr.recv_depth);
    else
        rp__write(writer, "  receive queue: only the device knows how many of %" PRIu32 " in use\n",
                  qp->attr.recv_depth);

    for (struct rp__span rest = rp__span_of(backlog.detail); rest.length != 0;) {
        const struct rp__span line = rp__span_trim(rp__span_cut(&rest, "\n"));
        rp__write(writer, "  %.*s\n", (int)line.length, line.at);
    }
}

static void write_counters(struct rp__writer *writer, const rp_qp *qp)
{
    rp_counter counters[QP_COUNTERS_MAX];
    const int count = rp__counters_list(&qp->counters, counters, QP_COUNTERS_MAX);
    for (int i = 0; i < count; i++) {
        if (counters[i].value != 0)
            rp__write(writer, "  %s: %" PRIu64 "\n", counters[i].name, counters[i].value);
    }
}

static int dump(rp_qp *qp, char *text, size_t size)
{
    RP__REQUIRE(qp);
    if (size != 0)
        RP__REQUIRE(text);
    rp_device *device = qp->object.device;
    RP__TRY(rp__qp_enter_any(qp));
    const bool lost = atomic_load(&device->lost);
    if (!lost)
        (void)RP__OP_IF_ANY(device, qp_refresh,
                            qp); /* failing that, the last known state still helps */
    struct rp__writer writer = rp__writer_on(text, size);
    rp__write(&writer, "QP %" PRIu32 " on %s%s, port %" PRIu32 ": %s, %s\n", qp->local.qp_num,
              device->info.name, lost ? " (lost)" : "", qp->attr.port,
              rp_qp_type_name(qp->attr.type), rp_qp_state_name(atomic_load(&qp->state)));
    const struct rp__failure_text stopped = rp__qp_why_stopped(qp);
    if (stopped.text[0] != '\0')
        rp__write(&writer, "  cause: %s\n", stopped.text);
    if (qp->conn.state != RP_CONN_IDLE)
        rp__write(&writer, "  connection: %s%s%s\n", rp_conn_state_name(qp->conn.state),
                  qp->conn.status != RP_OK ? ", " : "",
                  qp->conn.status != RP_OK ? rp_status_text(qp->conn.status) : "");
    write_endpoint(&writer, "local", &qp->local, qp->conn.local_address);
    write_endpoint(&writer, "peer", &qp->peer, qp->conn.peer_address);
    write_queues(&writer, qp);
    RP__VOID_OP_IF_ANY(device, qp_count_served, qp);
    write_counters(&writer, qp);
    return rp__qp_leave(qp, (int)writer.length);
}

int rp_qp_dump(rp_qp *qp, char *text, size_t size)
{
    return RP__CONTROL(dump(qp, text, size));
}
