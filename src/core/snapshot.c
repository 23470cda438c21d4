#include "core/snapshot.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "config/settings.h"
#include "core/device.h"
#include "core/report.h"

#define COUNTERS_MAX 128

/* What is copied under the mutex, so that it can be written out afterwards. */
struct qp_row {
    uint32_t number;
    uint32_t pd;
    rp_qp_type type;
    rp_qp_state state;
    uint32_t send_depth;
    uint32_t recv_depth;
    uint32_t peer_qp;
    char peer[RP_ADDRESS_MAX];
    struct rp__qp_backlog backlog;
    struct rp__failure_text cause;
    struct rp__qp_counters counters;
};

static void begin(struct rp__snapshot *snapshot, const char *kind, const rp_device *device)
{
    rp__snapshot_record(snapshot, kind);
    rp__snapshot_text(snapshot, "device", device->info.name);
    rp__snapshot_number(snapshot, "handle", device->core.stat_source.serial);
}

static void describe_region(struct rp__snapshot *snapshot, struct rp__object *object)
{
    static const char *const origins[] = {[RP__MR_ALLOCATED] = "allocated",
                                          [RP__MR_REGISTERED] = "registered",
                                          [RP__MR_IMPORTED] = "imported",
                                          [RP__MR_DMABUF] = "dma-buf"};
    rp_device *device = object->device;
    const rp_mr *live = RP__HANDLE(object, rp_mr);
    const rp_mr mr = {.origin = live->origin,
                      .access = live->access,
                      .addr = live->addr,
                      .length = live->length,
                      .lkey = live->lkey,
                      .rkey = live->rkey};
    const uint32_t pd = live->pd->object.id;
    rp__device_unlock(device);
    begin(snapshot, "region", device);
    rp__snapshot_number(snapshot, "pd", pd);
    rp__snapshot_hex(snapshot, "address", mr.addr);
    rp__snapshot_number(snapshot, "length", mr.length);
    rp__snapshot_hex(snapshot, "access", mr.access);
    rp__snapshot_hex(snapshot, "lkey", mr.lkey);
    rp__snapshot_hex(snapshot, "rkey", mr.rkey);
    rp__snapshot_text(snapshot, "origin", origins[mr.origin]);
}

static void copy_qp(rp_qp *qp, struct qp_row *row)
{
    *row = (struct qp_row){.number = qp->core.number,
                           .pd = qp->pd->object.id,
                           .type = qp->attr.type,
                           .state = qp->object.device->lost ? RP_QP_ERROR : qp->state,
                           .send_depth = qp->attr.send_depth,
                           .recv_depth =
                               qp->attr.srq != NULL ? qp->attr.srq->depth : qp->attr.recv_depth,
                           .peer_qp = qp->peer.qp_num,
                           .cause = rp__qp_why_stopped(qp)};
    memcpy(row->peer, qp->conn.peer_address, sizeof row->peer);
    if (row->peer[0] == '\0' && row->peer_qp != 0)
        inet_ntop(AF_INET6, qp->peer.gid.bytes, row->peer, sizeof row->peer);
    RP__VOID_OP_IF_ANY(qp->object.device, qp_backlog, qp, &row->backlog);
    RP__VOID_OP_IF_ANY(qp->object.device, qp_count_served, qp);
    rp__counters_add(&row->counters, &qp->counters, 1);
}

static void describe_qp(struct rp__snapshot *snapshot, struct rp__object *object)
{
    rp_device *device = object->device;
    struct qp_row row;
    copy_qp(RP__HANDLE(object, rp_qp), &row);
    rp__device_unlock(device);
    begin(snapshot, "qp", device);
    rp__snapshot_number(snapshot, "qp", row.number);
    rp__snapshot_number(snapshot, "pd", row.pd);
    rp__snapshot_text(snapshot, "type", rp_qp_type_name(row.type) + strlen("RP_QP_"));
    rp__snapshot_text(snapshot, "state", rp_qp_state_name(row.state) + strlen("RP_QP_"));
    rp__snapshot_number(snapshot, "peer_qp", row.peer_qp);
    rp__snapshot_text(snapshot, "peer", row.peer);
    rp__snapshot_number(snapshot, "send_depth", row.send_depth);
    rp__snapshot_number(snapshot, "recv_depth", row.recv_depth);
    if (row.backlog.known) {
        rp__snapshot_number(snapshot, "sends", row.backlog.sends);
        rp__snapshot_number(snapshot, "receives", row.backlog.receives);
    }
    if (row.cause.text[0] != '\0')
        rp__snapshot_text(snapshot, "cause", row.cause.text);
    rp_counter counters[COUNTERS_MAX];
    const int count = rp__counters_list(&row.counters, counters, COUNTERS_MAX);
    for (int i = 0; i < RP__MIN(count, COUNTERS_MAX); i++)
        if (counters[i].value != 0)
            rp__snapshot_counter(snapshot, counters[i].name, counters[i].value);
}

/* `describe` is called with the device's mutex, and releases it. Destroying the object at the
 * cursor moves the cursor on. The count at the start bounds the walk, however fast objects are
 * created. */
static void describe_each(struct rp__snapshot *snapshot, rp_device *device, enum rp__kind kind,
                          void (*describe)(struct rp__snapshot *, struct rp__object *))
{
    struct rp__list **cursor = &device->core.snapshot_cursor;
    rp__device_relock(device);
    *cursor = device->objects[kind].next;
    for (uint32_t left = device->object_count[kind]; left != 0 && *cursor != &device->objects[kind];
         left--) {
        struct rp__object *object = RP__CONTAINER(*cursor, struct rp__object, node);
        *cursor = object->node.next;
        describe(snapshot, object);
        rp__device_relock(device);
    }
    *cursor = NULL;
    rp__device_unlock(device);
}

static void describe_failures(struct rp__snapshot *snapshot, rp_device *device)
{
    struct rp__failure failures[RP__LATEST_FAILURES];
    const uint32_t count = rp__failures_latest(device, failures);
    for (const struct rp__failure *failure = failures; failure != failures + count; failure++) {
        const time_t seconds = (time_t)(failure->time_ns / RP__NS_PER_S);
        struct tm parts;
        char when[sizeof "1970-01-01T00:00:00Z"] = "";
        if (gmtime_r(&seconds, &parts) != NULL)
            strftime(when, sizeof when, "%FT%TZ", &parts);
        begin(snapshot, "failure", device);
        rp__snapshot_text(snapshot, "time", when);
        rp__snapshot_number(snapshot, "qp", failure->qp_num);
        rp__snapshot_text(snapshot, "status", rp_wc_status_name(failure->status));
        rp__snapshot_text(snapshot, "cause", rp__failure_text(failure).text);
    }
}

static void describe_device(struct rp__stat_source *source, struct rp__snapshot *snapshot)
{
    rp_device *device = RP__CONTAINER(source, rp_device, core.stat_source);
    rp_counter counters[COUNTERS_MAX];
    const int count = rp_device_counters(device, counters, COUNTERS_MAX);
    begin(snapshot, "device", device);
    rp__snapshot_text(snapshot, "backend", device->info.backend);
    rp__snapshot_text(snapshot, "state", device->lost ? "lost" : "open");
    for (int i = 0; i < RP__MIN(count, COUNTERS_MAX); i++)
        rp__snapshot_counter(snapshot, counters[i].name, counters[i].value);
    describe_each(snapshot, device, RP__KIND_MR, describe_region);
    describe_each(snapshot, device, RP__KIND_QP, describe_qp);
    describe_failures(snapshot, device);
}

void rp__device_show(rp_device *device)
{
    if (rp__setting(RP__SETTING_STAT) == 0)
        return;
    device->core.stat_source.describe = describe_device;
    rp__stat_add(&device->core.stat_source);
    if (rp__stat_serve() != RP_OK)
        RP_LOG(RP_LOG_WARN, "`rdmaproxy stat` will not reach this process: %s", rp_last_error());
}
