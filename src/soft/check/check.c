#include "soft/check/check.h"

#include <errno.h>
#include <stdlib.h>

#include "base/sparse.h"
#include "config/settings.h"
#include "core/device.h"
#include "core/post.h"
#include "queue/sge.h"
#include "soft/check/annotate.h"
#include "soft/check/copy.h"
#include "soft/check/hold.h"
#include "soft/check/queue.h"
#include "soft/check/region.h"
#include "soft/check/report.h"
#include "soft/check/site.h"

#define REGION_TABLE_SIZE (RP__REGIONS_MAX * sizeof(struct check_region *))
#define EXIT_WAIT_MS 200

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list devices;

/* ---- Operations that held requests must precede ---- */

static const struct rp__device_ops *inner_after_starting(const rp_device *device)
{
    rp__check_start_held();
    return RP__CONTAINER(device->ops, struct check_device, ops)->inner;
}

static rp_status mr_destroy(rp_mr *mr)
{
    rp__check_start_held();
    return rp__check_mr_destroy(mr);
}

static rp_status mw_destroy(rp_mw *mw)
{
    return inner_after_starting(mw->object.device)->mw_destroy(mw);
}

static void ah_destroy(rp_ah *ah)
{
    inner_after_starting(ah->object.device)->ah_destroy(ah);
}

static rp_status cq_resize(rp_cq *cq, uint32_t depth)
{
    return inner_after_starting(cq->object.device)->cq_resize(cq, depth);
}

static void impair(rp_device *device, const struct rp__impairment *impairment)
{
    inner_after_starting(device)->impair(device, impairment);
}

static void unplug(rp_device *device)
{
    inner_after_starting(device)->unplug(device);
}

/* ---- Peers' requests ---- */

static void report_gone(const rp_qp *qp, const struct rp__access *access)
{
    const struct check_region *region =
        rp__check_region(check_device_of(&qp->object), access->lkey);
    if (region != NULL)
        rp__report(RP__MISTAKE_UNMAPPED, "Registered", region->site,
                   "QP %u, the peer's %s, %u bytes at %p: the memory of MR %u was unmapped, "
                   "replaced or protected after it was registered, so the request fails",
                   qp->core.number, access->opcode == RP_OP_READ ? "read" : "write or atomic",
                   access->length, (const void *)access->data, region->mr->object.id);
}

static enum rp__screening screen_access(rp_qp *qp, const struct rp__access *access)
{
    struct check_region *region = rp__check_region(check_device_of(&qp->object), access->lkey);
    const bool writes = access->opcode != RP_OP_READ;
    if (region == NULL)
        return RP__ACCESS_BY_KERNEL; /* it is being destroyed */
    /* No system call carries out an atomic, so the kernel is asked beforehand. */
    const bool probes = access->suspect || rp__opcode_is_atomic(access->opcode);
    if (rp__check_is_lost(region, access->data, access->length) ||
        (probes && !rp__check_is_writable(region, access->data, access->length))) {
        report_gone(qp, access);
        return RP__ACCESS_REFUSED;
    }
    /* A peer may use a posted buffer, as a write with an immediate often does. The sanitizers would
     * take the transport's copy for the program's own access. */
    if (!access->continues && atomic_load_explicit(&region->was_target, memory_order_relaxed))
        check_permit(access->data, access->length);
    if (writes) {
        rp__check_count_peer_write(region, access->data, access->length);
        rp__check_count_answer(qp);
    }
    return region->foreign ? RP__ACCESS_BY_KERNEL : RP__ACCESS_DIRECT;
}

static bool load_screened(rp_qp *qp, const struct rp__access *access, uint8_t *destination)
{
    const bool loaded = rp__copy_from_program(destination, access->data, access->length);
    if (!loaded)
        report_gone(qp, access);
    return loaded;
}

static bool store_screened(rp_qp *qp, const struct rp__access *access, const uint8_t *source)
{
    const bool stored = rp__copy_to_program(access->data, source, access->length);
    if (!stored)
        report_gone(qp, access);
    return stored;
}

/* ---- Exit ---- */

static struct rp__site *site_of(const struct rp__object *object)
{
    if (object->kind == RP__KIND_MR)
        return CHECK_STATE(struct check_region, RP__HANDLE(object, rp_mr))->site;
    return object->kind == RP__KIND_QP || object->kind == RP__KIND_CQ ||
                   object->kind == RP__KIND_SRQ
               ? rp__check_queue_site(object)
               : NULL;
}

/* One report for a device, which names the object that has to be destroyed first. */
static void report_leaks(const struct check_device *checked)
{
    static const enum rp__kind kinds[] = {RP__KIND_QP, RP__KIND_SRQ,      RP__KIND_MR,
                                          RP__KIND_CQ, RP__KIND_MW,       RP__KIND_AH,
                                          RP__KIND_PD, RP__KIND_LISTENER, RP__KIND_REQUEST};
    const rp_device *device = checked->device;
    const struct rp__object *first = NULL;
    char left[RP_TEXT_MAX];
    struct rp__writer writer = rp__writer_on(left, sizeof left);
    for (size_t i = 0; i < RP__COUNT(kinds); i++) {
        const struct rp__list *objects = &device->objects[kinds[i]];
        const uint32_t count =
            device->object_count[kinds[i]] - (kinds[i] == RP__KIND_PD ? checked->excused_pds : 0);
        if (count == 0 || rp__list_empty(objects))
            continue;
        rp__write(&writer, "%s%u %s%s", first != NULL ? ", " : "", count, rp__kind_name(kinds[i]),
                  count == 1 ? "" : "s");
        if (first == NULL)
            first = RP__CONTAINER(objects->prev, struct rp__object, node);
    }
    if (first != NULL)
        rp__report(RP__MISTAKE_LEAK, "Created", site_of(first),
                   "%s still has %s at exit, such as %s", device->info.name, left,
                   rp__object_name(first).text);
}

/* exit() may come from a signal handler that has interrupted the holder. */
static bool lock_for_exit(pthread_mutex_t *wanted)
{
    const uint64_t deadline_ns = rp__deadline(EXIT_WAIT_MS);
    while (pthread_mutex_trylock(wanted) != 0) {
        if (rp__now_ns() >= deadline_ns)
            return false;
        rp__pause(RP__NS_PER_MS / 10);
    }
    return true;
}

static void at_exit(void)
{
    /* An adapter would have sent the last requests long before the process ended. */
    const uint64_t deadline_ns = rp__deadline(EXIT_WAIT_MS);
    while (rp__check_holds_requests() && rp__now_ns() < deadline_ns)
        rp__pause(RP__NS_PER_MS);
    if (!lock_for_exit(&mutex))
        return;
    RP__LIST_EACH (node, &devices) {
        const struct check_device *checked = RP__CONTAINER(node, struct check_device, node);
        if (!lock_for_exit(&checked->device->mutex))
            continue;
        RP__LIST_EACH (mr_node, &checked->device->objects[RP__KIND_MR])
            rp__guarded_verify(
                &CHECK_STATE(struct check_region, RP__OBJECT_AT(mr_node, rp_mr))->guarded);
        report_leaks(checked);
        pthread_mutex_unlock(&checked->device->mutex);
    }
    pthread_mutex_unlock(&mutex);
    rp__quarantine_verify();
}

/* ---- Attaching ---- */

static void reset(void)
{
    pthread_mutex_init(&mutex, NULL);
    rp__list_init(&devices);
    rp__buffers_reset();
    rp__check_holds_reset();
}

static void prepare_process(void)
{
    static struct rp__fork_hook hook = {.in_child = reset};
    reset();
    rp__on_fork(&hook);
    rp__sites_open();
    atexit(at_exit);
}

static void free_checked(struct check_device *checked)
{
    rp__check_regions_close(checked);
    rp__sparse_free((void *)checked->regions, REGION_TABLE_SIZE);
    rp__page_watches_close();
    rp__copies_close();
    free(checked);
}

static void close_device(rp_device *device)
{
    struct check_device *checked = RP__CONTAINER(device->ops, struct check_device, ops);
    rp__check_queues_close(checked);
    device->ops = checked->inner;
    rp__device_unlock(device);
    pthread_mutex_lock(&mutex);
    rp__list_remove(&checked->node);
    pthread_mutex_unlock(&mutex);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    rp__buffers_trim();
    rp__unlock(&rp__check_lock, hold);
    rp__quarantine_verify();
    free_checked(checked);
    rp__device_relock(device);
    device->ops->close(device);
}

static rp_status interpose(struct check_device *checked)
{
    rp_device *device = checked->device;
    struct rp__device_ops *ops = &checked->ops;
    ops->object_size[RP__KIND_MR] =
        check_state_offset(checked, RP__KIND_MR) + sizeof(struct check_region);
    ops->mr_alloc = rp__check_mr_alloc;
    ops->mr_register = rp__check_mr_register;
    ops->mr_import = rp__check_mr_import;
    ops->mr_destroy = mr_destroy;
    ops->mw_destroy = mw_destroy;
    ops->ah_destroy = ah_destroy;
    ops->cq_resize = cq_resize;
    ops->impair = impair;
    ops->unplug = unplug;
    ops->screen_access = screen_access;
    ops->load_screened = load_screened;
    ops->store_screened = store_screened;
    ops->close = close_device;
    rp__mutex_lock(&device->mutex);
    const rp_status status = rp__check_queues_open(checked);
    if (status == RP_OK) {
        device->ops = ops;
        device->info.max_mrs /= 2; /* each staging area takes a key */
    } else {
        rp__check_queues_close(checked);
    }
    return rp__device_leave(device, status);
}

rp_status rp__check_attach(rp_device *device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (rp__setting(RP__SETTING_CHECK) == 0)
        return RP_OK;
    if ((device->info.caps & RP_CAP_FAULTS) == 0 || device->ops->impair == NULL) {
        RP_LOG(RP_LOG_ERROR, "%s is not checked: the setting `check` needs a software device",
               device->info.name);
        return RP_OK;
    }
    rp__reports_open();
    pthread_once(&once, prepare_process);
    RP__TRY(rp__copies_open());
    struct check_device *checked = malloc(sizeof *checked);
    if (checked == NULL) {
        rp__copies_close();
        return rp__fail_errno(ENOMEM, "cannot start the checking mode");
    }
    *checked = (struct check_device){.ops = *device->ops,
                                     .inner = device->ops,
                                     .device = device,
                                     .safe_access = rp__setting(RP__SETTING_CHECK_SAFE_ACCESS) != 0,
                                     .regions = rp__sparse_alloc(REGION_TABLE_SIZE)};
    rp__page_watches_open();
    const rp_status status = checked->regions != NULL ? interpose(checked) : RP_ERR_NO_MEMORY;
    if (status != RP_OK) {
        free_checked(checked);
        return status;
    }
    pthread_mutex_lock(&mutex);
    rp__list_append(&devices, &checked->node);
    pthread_mutex_unlock(&mutex);
    return RP_OK;
}

rp_status rp__check_judge_ignored(const char *text)
{
    return rp__mistakes_parse(rp__span_of(text), &(uint32_t){0});
}

void rp__check_excuse_pd(const rp_pd *pd)
{
    rp_device *device = pd->object.device;
    rp__mutex_lock(&device->mutex);
    if (device->ops->close == close_device)
        check_device_of(&pd->object)->excused_pds++;
    rp__mutex_unlock(&device->mutex);
}
