/* Injects faults, and runs a thread for them while any is waiting for its trigger or its end. It
 * owns the targets and the parsed `faults` setting, under `mutex`. Locks are taken in this order:
 * `mutex`, a device's mutex, its backend's locks, the rules' mutex. */
#include "soft/fault/fault.h"

#include <string.h>

#include "base/api.h"
#include "base/sleep.h"
#include "base/thread.h"
#include "config/settings.h"
#include "soft/fault/rule.h"
#include "soft/fault/spec.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list targets = {&targets, &targets};
static char setting_text[RP_SETTING_VALUE_MAX];
static struct rp__fault_specs setting;
static pthread_t worker;
static bool worker_runs;

static struct rp__fault_target *target_at(struct rp__list *node)
{
    return RP__CONTAINER(node, struct rp__fault_target, node);
}

/* The child has neither the parent's devices nor its thread, so it starts afresh. */
static void reset_in_child(void)
{
    const bool consistent = pthread_mutex_trylock(&mutex) == 0;
    if (consistent) {
        RP__LIST_EACH (node, &targets)
            rp__fault_target_destroy(target_at(node));
        pthread_mutex_unlock(&mutex);
    }
    pthread_mutex_init(&mutex, NULL);
    rp__list_init(&targets);
    rp__fault_rules_reset();
    setting_text[0] = '\0';
    setting.count = 0;
    worker_runs = false;
}

static void set_up(void)
{
    static struct rp__fork_hook hook = {.in_child = reset_in_child};
    rp__fault_rules_reset();
    rp__on_fork(&hook);
}

static void lock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    rp__lock_uncancellable(&mutex);
}

static void unlock(void)
{
    rp__unlock_uncancellable(&mutex);
}

/* Applies the faults that are due and frees idle targets. Returns what is still pending. */
static struct rp__fault_pending apply_due(void)
{
    const uint64_t now_ns = rp__now_ns();
    struct rp__fault_rule due;
    while (rp__fault_rules_take_due(now_ns, &due))
        rp__fault_apply(due.target, &due.fault, due.selector);

    struct rp__fault_pending overall = {.next_ns = RP__NEVER};
    RP__LIST_EACH (node, &targets) {
        struct rp__fault_target *target = target_at(node);
        const uint64_t expiry_ns = rp__fault_target_expire(target, now_ns);
        const struct rp__fault_pending pending = rp__fault_rules_pending(target);
        rp__fault_target_screen_work(target, pending.counts_work);
        overall.waiting |= pending.waiting || expiry_ns != RP__NEVER;
        overall.next_ns = RP__MIN(overall.next_ns, RP__MIN(pending.next_ns, expiry_ns));
        if (!pending.waiting && expiry_ns == RP__NEVER && rp__fault_target_idle(target))
            rp__fault_target_destroy(target);
    }
    return overall;
}

static void *work(void *unused)
{
    lock();
    while (worker_runs && pthread_equal(worker, pthread_self())) {
        const uint64_t seen = rp__fault_rules_changes();
        const struct rp__fault_pending pending = apply_due();
        if (!pending.waiting) {
            worker_runs = false;
            pthread_detach(worker);
            break;
        }
        unlock();
        rp__fault_rules_sleep(seen, pending.next_ns);
        lock();
    }
    unlock();
    return unused;
}

/* Ends each call that changes the faults. If none is pending, it also joins the worker. */
static void apply_due_and_unlock(void)
{
    const bool stop = !apply_due().waiting && worker_runs;
    const pthread_t stopped = worker;
    worker_runs &= !stop;
    rp__fault_rules_wake();
    pthread_mutex_unlock(&mutex);
    if (stop)
        pthread_join(stopped, NULL);
    rp__cancel_allow();
}

static struct rp__fault_target *find_target(const char *name)
{
    RP__LIST_EACH (node, &targets) {
        if (strcmp(target_at(node)->name, name) == 0)
            return target_at(node);
    }
    return NULL;
}

static struct rp__fault_target *find_or_create_target(const char *name)
{
    struct rp__fault_target *target = find_target(name);
    if (target == NULL && (target = rp__fault_target_create(name)) != NULL)
        rp__list_append(&targets, &target->node);
    return target;
}

static rp_status arm(const struct rp__fault_rule *rule)
{
    const rp_fault *fault = &rule->fault;
    const bool waits =
        fault->after_us != 0 || rp__fault_counts_work(fault) || fault->kind == RP_FAULT_FAIL_CREATE;
    if (!worker_runs && (waits || fault->duration_us != 0)) {
        RP__TRY(rp__thread_start(&worker, "rp-faults", work, NULL));
        worker_runs = true;
    }
    if (waits)
        return rp__fault_rules_add(rule);
    rp__fault_apply(rule->target, fault, rule->selector);
    return RP_OK;
}

static void clear(const char *name)
{
    RP__LIST_EACH (node, &targets) {
        if (name == NULL || strcmp(target_at(node)->name, name) == 0) {
            rp__fault_rules_drop(target_at(node), NULL);
            rp__fault_target_heal(target_at(node));
        }
    }
}

/* Arms the setting's faults once for each device name, so that opening the device again does not
 * bring them back. */
static rp_status arm_setting(struct rp__fault_target *target)
{
    if (target->has_setting || setting.count == 0 || rp__list_empty(&target->handles))
        return RP_OK;
    target->has_setting = true;
    for (const struct rp__fault_spec *spec = setting.specs; spec < setting.specs + setting.count;
         spec++) {
        if (spec->device[0] == '\0' || strcmp(spec->device, target->name) == 0)
            RP__TRY(arm(&(struct rp__fault_rule){.target = target, .fault = spec->fault}));
    }
    return RP_OK;
}

static rp_status follow_setting(void)
{
    char text[RP_SETTING_VALUE_MAX] = "";
    rp__setting_text(RP__SETTING_FAULTS, text, sizeof(text));
    if (strcmp(text, setting_text) != 0) {
        if (setting.count != 0)
            clear(NULL);
        RP__LIST_EACH (node, &targets)
            target_at(node)->has_setting = false;
        RP__TRY(rp__fault_specs_parse(rp__span_of(text), &setting));
        memcpy(setting_text, text, sizeof(text));
    }
    RP__LIST_EACH (node, &targets)
        RP__TRY(arm_setting(target_at(node)));
    return RP_OK;
}

rp_status rp__fault_check_setting(const char *text)
{
    struct rp__fault_specs specs;
    return rp__fault_specs_parse(rp__span_of(text), &specs);
}

rp_status rp__fault_follow_setting(void)
{
    lock();
    const rp_status status = follow_setting();
    apply_due_and_unlock();
    return status;
}

static rp_status attach(rp_device *device)
{
    if ((device->info.caps & RP_CAP_FAULTS) == 0) {
        RP__TRY(follow_setting());
        if (setting.count != 0)
            RP_LOG(RP_LOG_WARN, "faults are set, but %s is not a software device and takes none",
                   device->info.name);
        return RP_OK;
    }
    struct rp__fault_target *target = find_or_create_target(device->info.name);
    if (target == NULL)
        return RP_ERR_NO_MEMORY;
    RP__TRY(rp__fault_target_add(target, device));
    rp_status status = follow_setting();
    if (status == RP_OK && target->removed)
        status = rp_fail(RP_ERR_NO_DEVICE, "cannot open %s: an injected fault has removed it",
                         target->name);
    if (status != RP_OK)
        rp__fault_target_forget(target, device);
    return status;
}

rp_status rp__fault_attach(rp_device *device)
{
    lock();
    const rp_status status = attach(device);
    apply_due_and_unlock();
    return status;
}

void rp__fault_detach(rp_device *device)
{
    lock();
    struct rp__fault_target *target = find_target(device->info.name);
    if (target != NULL) {
        rp__fault_rules_drop(target, device);
        rp__fault_target_forget(target, device);
    }
    apply_due_and_unlock();
}

bool rp__fault_amend_entry(rp_device_entry *entry)
{
    lock();
    const struct rp__fault_target *target = find_target(entry->name);
    const bool present = target == NULL || !target->removed;
    if (target != NULL && target->impairment.port_down)
        entry->active_ports = 0;
    unlock();
    return present;
}

static rp_status select_object(const char *name, const struct rp__object *object,
                               struct rp__fault_selector *selector)
{
    if (strcmp(object->device->info.name, name) != 0)
        return rp_fail(RP_ERR_INVALID, "the fault is for %s, but names an object of %s", name,
                       object->device->info.name);
    *selector = (struct rp__fault_selector){object->device, object->id};
    return RP_OK;
}

static rp_status inject(const char *device_name, const rp_fault *fault)
{
    RP__REQUIRE(device_name);
    RP__REQUIRE(fault);
    struct rp__fault_rule rule = {0};
    RP__TRY(RP__READ_ATTR(rp_fault, &rule.fault, fault, RP__NO_FLAGS_FIELD));
    RP__TRY(rp__fault_check(&rule.fault));
    RP__TRY(rp__fault_check_device(device_name));
    if (rule.fault.qp != NULL)
        RP__TRY(select_object(device_name, &rule.fault.qp->object, &rule.requests));
    if (rule.fault.cq != NULL)
        RP__TRY(select_object(device_name, &rule.fault.cq->object, &rule.selector));
    if (rule.fault.srq != NULL)
        RP__TRY(select_object(device_name, &rule.fault.srq->object, &rule.selector));
    if (rp__fault_event_subject(rule.fault.event) == RP__KIND_QP)
        rule.selector = rule.requests;

    lock();
    rule.target = find_or_create_target(device_name);
    const rp_status status = rule.target != NULL ? arm(&rule) : RP_ERR_NO_MEMORY;
    apply_due_and_unlock();
    return status;
}

rp_status rp_fault_inject(const char *device_name, const rp_fault *fault)
{
    return RP__TRACED(inject(device_name, fault));
}

void rp_fault_clear(const char *device_name)
{
    rp__trace_entry(__func__);
    lock();
    clear(device_name);
    apply_due_and_unlock();
    rp__trace_exit(__func__, RP_OK);
}
