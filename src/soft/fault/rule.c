/* Owns the pending rules, under `mutex`. `count` is also read without it, to skip the lock. */
#include "soft/fault/rule.h"

#include <string.h>

#include "base/wait.h"
#include "core/device.h"
#include "soft/fault/fault.h"
#include "soft/fault/spec.h"

_Static_assert(RP_FAULT_ON_PD == 1U << RP__KIND_PD && RP_FAULT_ON_MR == 1U << RP__KIND_MR &&
                   RP_FAULT_ON_CQ == 1U << RP__KIND_CQ && RP_FAULT_ON_QP == 1U << RP__KIND_QP &&
                   RP_FAULT_ON_SRQ == 1U << RP__KIND_SRQ && RP_FAULT_ON_AH == 1U << RP__KIND_AH &&
                   RP_FAULT_ON_LISTENER == 1U << RP__KIND_LISTENER,
               "the public bits follow the kinds of object");

struct armed {
    struct rp__fault_rule rule;
    uint64_t starts_ns;
    uint64_t matches;
    uint64_t triggers_left; /* UINT64_MAX never runs out in practice */
    uint64_t random;
    uint64_t due_ns; /* when the worker is to apply the fault; else RP__NEVER */
};

static pthread_mutex_t mutex;
static pthread_cond_t changed;
static uint64_t changes;
static struct armed rules[RP__FAULT_RULES_MAX]; /* in the order of their injection */
static _Atomic uint32_t count;

void rp__fault_rules_reset(void)
{
    pthread_mutex_init(&mutex, NULL);
    rp__cond_init(&changed);
    count = 0;
}

static void note_change(void)
{
    changes++;
    pthread_cond_broadcast(&changed);
}

rp_status rp__fault_rules_add(const struct rp__fault_rule *rule)
{
    const rp_fault *fault = &rule->fault;
    if (count == RP__FAULT_RULES_MAX)
        return rp_fail(RP_ERR_LIMIT, "%d faults are waiting already; rp_fault_clear() drops them",
                       RP__FAULT_RULES_MAX);
    struct armed armed = {
        .rule = *rule,
        .starts_ns = rp__now_ns() + fault->after_us * RP__NS_PER_US,
        .triggers_left = 1,
        .random = fault->seed,
        .due_ns = RP__NEVER,
    };
    if (fault->every != 0 || fault->probability > 0)
        armed.triggers_left = fault->times != 0 ? fault->times : UINT64_MAX;
    if (!rp__fault_counts_work(fault) && fault->kind != RP_FAULT_FAIL_CREATE) {
        armed.triggers_left = 0;
        armed.due_ns = armed.starts_ns;
    }
    pthread_mutex_lock(&mutex);
    rules[count++] = armed;
    note_change();
    pthread_mutex_unlock(&mutex);
    return RP_OK;
}

static void remove_spent(void)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (rules[i].triggers_left != 0 || rules[i].due_ns != RP__NEVER)
            rules[kept++] = rules[i];
    }
    count = kept;
}

void rp__fault_rules_drop(const struct rp__fault_target *target, const rp_device *device)
{
    pthread_mutex_lock(&mutex);
    for (struct armed *armed = rules; armed < rules + count; armed++) {
        const struct rp__fault_rule *rule = &armed->rule;
        if (rule->target == target && (device == NULL || rule->selector.device == device ||
                                       rule->requests.device == device)) {
            armed->triggers_left = 0;
            armed->due_ns = RP__NEVER;
        }
    }
    remove_spent();
    pthread_mutex_unlock(&mutex);
}

bool rp__fault_rules_take_due(uint64_t now_ns, struct rp__fault_rule *due)
{
    struct armed *earliest = NULL;
    pthread_mutex_lock(&mutex);
    for (struct armed *armed = rules; armed < rules + count; armed++) {
        if (armed->due_ns <= now_ns && (earliest == NULL || armed->due_ns < earliest->due_ns))
            earliest = armed;
    }
    const bool found = earliest != NULL;
    if (found) {
        *due = earliest->rule;
        earliest->due_ns = RP__NEVER;
    }
    remove_spent();
    pthread_mutex_unlock(&mutex);
    return found;
}

struct rp__fault_pending rp__fault_rules_pending(const struct rp__fault_target *target)
{
    struct rp__fault_pending pending = {.next_ns = RP__NEVER};
    pthread_mutex_lock(&mutex);
    for (const struct armed *armed = rules; armed < rules + count; armed++) {
        if (armed->rule.target != target)
            continue;
        pending.waiting = true;
        pending.counts_work |=
            armed->triggers_left != 0 && rp__fault_counts_work(&armed->rule.fault);
        pending.next_ns = RP__MIN(pending.next_ns, armed->due_ns);
    }
    pthread_mutex_unlock(&mutex);
    return pending;
}

uint64_t rp__fault_rules_changes(void)
{
    pthread_mutex_lock(&mutex);
    const uint64_t seen = changes;
    pthread_mutex_unlock(&mutex);
    return seen;
}

void rp__fault_rules_sleep(uint64_t seen, uint64_t deadline_ns)
{
    pthread_mutex_lock(&mutex);
    while (changes == seen && rp__cond_wait(&changed, &mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&mutex);
}

void rp__fault_rules_wake(void)
{
    pthread_mutex_lock(&mutex);
    note_change();
    pthread_mutex_unlock(&mutex);
}

static bool covers(uint32_t bits, unsigned which)
{
    return bits == 0 || (bits >> which & 1U) != 0;
}

/* SplitMix64. A seed must go on picking the same matches in later releases. */
static double next_fraction(uint64_t *state)
{
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

/* Counts one matching request or creation on a device. True if it triggers the fault. */
static bool count_match(struct armed *armed, const rp_device *device)
{
    const rp_fault *fault = &armed->rule.fault;
    if (armed->triggers_left == 0 || strcmp(armed->rule.target->name, device->info.name) != 0 ||
        (fault->after_us != 0 && rp__now_ns() < armed->starts_ns))
        return false;
    armed->matches++;
    bool triggered = armed->matches >= fault->nth;
    if (fault->every != 0)
        triggered = armed->matches % fault->every == 0;
    else if (fault->probability > 0)
        triggered = next_fraction(&armed->random) < fault->probability;
    if (triggered && --armed->triggers_left == 0)
        note_change();
    return triggered;
}

/* The worker applies most faults a moment after the request that triggers them, because that needs
 * the device's mutex. The request itself gets the status that the fault would cause, so that a
 * short program cannot finish before the fault shows. */
static rp_wc_status status_of_trigger(const rp_fault *fault)
{
    const bool event = fault->kind == RP_FAULT_EVENT;
    if (fault->kind == RP_FAULT_FAIL_WORK)
        return fault->work_status != RP_WC_SUCCESS ? fault->work_status : RP_WC_RETRY_EXC_ERR;
    if (fault->kind == RP_FAULT_PORT_DOWN || (event && fault->event == RP_EVENT_PORT_ERR))
        return RP_WC_RETRY_EXC_ERR;
    if (fault->kind == RP_FAULT_REMOVE ||
        (event && (fault->event == RP_EVENT_DEVICE_FATAL || fault->event == RP_EVENT_QP_FATAL ||
                   fault->event == RP_EVENT_QP_REQ_ERR || fault->event == RP_EVENT_QP_ACCESS_ERR)))
        return RP_WC_FLUSH_ERR;
    return RP_WC_SUCCESS;
}

rp_wc_status rp__fault_screen_work(rp_qp *qp, rp_opcode opcode)
{
    rp_wc_status status = RP_WC_SUCCESS;
    pthread_mutex_lock(&mutex);
    for (struct armed *armed = rules; armed < rules + count; armed++) {
        const rp_fault *fault = &armed->rule.fault;
        if (!rp__fault_counts_work(fault) || !covers(fault->opcodes, opcode) ||
            !rp__fault_selects(armed->rule.requests, &qp->object) ||
            !count_match(armed, qp->object.device))
            continue;
        if (status == RP_WC_SUCCESS)
            status = status_of_trigger(fault);
        if (fault->kind != RP_FAULT_FAIL_WORK && armed->due_ns == RP__NEVER) {
            armed->due_ns = rp__now_ns();
            note_change();
        }
    }
    pthread_mutex_unlock(&mutex);
    if (status != RP_WC_SUCCESS)
        RP_LOG(RP_LOG_WARN, "%s: injecting %s into an %s of QP %u", qp->object.device->info.name,
               rp_wc_status_name(status), rp_opcode_name(opcode), (unsigned)qp->local.qp_num);
    return status;
}

rp_status rp__fault_screen_create(rp_device *device, enum rp__kind kind)
{
    if (count == 0 || kind == RP__KIND_REQUEST)
        return RP_OK;
    rp_status status = RP_OK;
    pthread_mutex_lock(&mutex);
    for (struct armed *armed = rules; armed < rules + count; armed++) {
        const rp_fault *fault = &armed->rule.fault;
        if (fault->kind == RP_FAULT_FAIL_CREATE && covers(fault->objects, kind) &&
            count_match(armed, device) && status == RP_OK)
            status = fault->create_status != RP_OK ? fault->create_status : RP_ERR_NO_MEMORY;
    }
    pthread_mutex_unlock(&mutex);
    if (status == RP_OK)
        return RP_OK;
    rp_fail(status, "cannot create the %s on %s: %s (an injected fault)", rp__kind_name(kind),
            device->info.name, rp_status_text(status));
    RP_LOG(RP_LOG_WARN, "%s", rp_last_error());
    return status;
}
