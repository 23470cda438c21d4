/* Refuses the faults that make no sense, whether they came as a struct or as text. */
#include <string.h>

#include "base/api.h"
#include "core/backend.h"
#include "soft/fault/spec.h"

#define TIME_MAX_US (UINT64_C(365) * 86400 * 1000000)
#define ALL_OBJECTS (2 * RP_FAULT_ON_LISTENER - 1)
#define KIND_NAME(name, value, text) [name] = #name,

static const char *const kind_names[] = {"unknown", RP_FAULT_KIND_LIST(KIND_NAME)};

const char *rp_fault_kind_name(rp_fault_kind kind)
{
    return kind_names[(size_t)kind < RP__COUNT(kind_names) ? kind : 0];
}

enum rp__kind rp__fault_event_subject(rp_event_type type)
{
    switch (type) {
    case RP_EVENT_CQ_ERR:
        return RP__KIND_CQ;
    case RP_EVENT_SRQ_ERR:
    case RP_EVENT_SRQ_LIMIT_REACHED:
        return RP__KIND_SRQ;
    case RP_EVENT_QP_FATAL:
    case RP_EVENT_QP_REQ_ERR:
    case RP_EVENT_QP_ACCESS_ERR:
    case RP_EVENT_COMM_EST:
    case RP_EVENT_SQ_DRAINED:
    case RP_EVENT_PATH_MIG:
    case RP_EVENT_PATH_MIG_ERR:
    case RP_EVENT_QP_LAST_WQE_REACHED:
        return RP__KIND_QP;
    default:
        return RP__KIND_COUNT;
    }
}

rp_fault_kind rp__fault_undoing(rp_fault_kind kind)
{
    switch (kind) {
    case RP_FAULT_PORT_DOWN:
        return RP_FAULT_PORT_UP;
    case RP_FAULT_REMOVE:
        return RP_FAULT_RESTORE;
    case RP_FAULT_SILENCE:
        return RP_FAULT_RESUME;
    case RP_FAULT_DELAY_COMPLETIONS:
    case RP_FAULT_DELAY_READS:
        return kind;
    default:
        return 0;
    }
}

static bool known(const char *enumerator_name)
{
    return strcmp(enumerator_name, "unknown") != 0;
}

static const char *trigger_problem(const rp_fault *fault)
{
    if (!(fault->probability >= 0 && fault->probability <= 1))
        return "a probability lies between 0 and 1";
    const bool random = fault->probability > 0;
    if ((fault->nth != 0) + (fault->every != 0) + random > 1)
        return "it takes only one of nth, every and probability";
    if (fault->seed != 0 && !random)
        return "a seed needs a probability";
    if (fault->times != 0 && fault->every == 0 && !random)
        return "times needs every or a probability";
    if (fault->after_us > TIME_MAX_US || fault->duration_us > TIME_MAX_US ||
        fault->delay_us > TIME_MAX_US)
        return "a time can be a year at most";
    if (fault->opcodes >> RP__OPCODE_COUNT != 0)
        return "it names an unknown opcode";
    if (fault->opcodes != 0 && !rp__fault_counts_work(fault))
        return "opcodes need a trigger that counts requests";
    return NULL;
}

static const char *effect_problem(const rp_fault *fault)
{
    const rp_fault_kind kind = fault->kind;
    if (fault->duration_us != 0 && rp__fault_undoing(kind) == 0)
        return "only a port failure, a removal, a silence or a delay has a duration";
    if (fault->delay_us != 0 && rp__fault_undoing(kind) != kind)
        return "it is not a delay";
    if (kind != RP_FAULT_EVENT && fault->event != 0)
        return "it takes no event";
    if ((uint32_t)fault->event > RP_EVENT_WQ_FATAL && fault->event != RP_EVENT_UNKNOWN)
        return "only the verbs events can be raised; the others follow from other faults";
    if (fault->code != 0 && fault->event != RP_EVENT_UNKNOWN)
        return "only an unknown event has a code";
    if (kind != RP_FAULT_FAIL_WORK && fault->work_status != RP_WC_SUCCESS)
        return "it takes no completion status";
    if (kind != RP_FAULT_FAIL_CREATE && (fault->create_status != RP_OK || fault->objects != 0))
        return "only a failing creation takes a status or kinds of object";
    if (!known(rp_wc_status_name(fault->work_status)) ||
        !known(rp_status_name(fault->create_status)))
        return "it names an unknown status";
    return fault->objects > ALL_OBJECTS ? "it names an unknown kind of object" : NULL;
}

static const char *object_problem(const rp_fault *fault)
{
    const enum rp__kind subject =
        fault->kind == RP_FAULT_EVENT ? rp__fault_event_subject(fault->event) : RP__KIND_COUNT;
    if ((fault->cq != NULL && subject != RP__KIND_CQ) ||
        (fault->srq != NULL && subject != RP__KIND_SRQ) ||
        (fault->qp != NULL && subject != RP__KIND_QP && !rp__fault_counts_work(fault)))
        return "it cannot apply to that kind of object";
    return NULL;
}

bool rp__fault_counts_work(const rp_fault *fault)
{
    return fault->kind == RP_FAULT_FAIL_WORK ||
           (fault->kind != RP_FAULT_FAIL_CREATE &&
            (fault->nth != 0 || fault->every != 0 || fault->probability > 0));
}

rp_status rp__fault_check(const rp_fault *fault)
{
    if (!known(rp_fault_kind_name(fault->kind)))
        return rp_fail(RP_ERR_INVALID, "%d is not a kind of fault", (int)fault->kind);
    const char *problem = trigger_problem(fault);
    problem = problem != NULL ? problem : effect_problem(fault);
    problem = problem != NULL ? problem : object_problem(fault);
    return problem == NULL ? RP_OK : rp_fail(RP_ERR_INVALID, "the fault is not valid: %s", problem);
}

/* This runs under the settings' lock, so it asks only software backends, which read no setting to
 * claim a name. */
rp_status rp__fault_check_device(const char *name)
{
    for (const struct rp__backend *const *backend = rp__backends; *backend != NULL; backend++) {
        const struct rp__device_ops *ops = (*backend)->ops;
        if (ops != NULL && ops->impair != NULL && (*backend)->claims(name))
            return RP_OK;
    }
    return rp_fail(
        RP_ERR_UNSUPPORTED, "\"%.80s\" is not a software device, such as shm, shm1 or scif%s", name,
        strncmp(name, "proxy:", strlen("proxy:")) == 0 ? "; set the fault in the daemon" : "");
}
