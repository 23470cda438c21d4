#include "core/failure.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/error.h"
#include "base/mutex.h"
#include "core/names.h"

/* A QP gets these with its first failure. If memory is short, its explanations are less exact. */
struct rp__qp_failures {
    struct rp__failure stop;
    struct rp__failure datagram; /* the latest */
};

struct rp__latest_failures {
    uint64_t count;
    struct rp__failure ring[RP__LATEST_FAILURES];
};

struct rp__cause rp__cause(const char *format, ...)
{
    struct rp__cause cause;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause.text, sizeof cause.text, format, arguments);
    va_end(arguments);
    return cause;
}

struct rp__subject rp__subject_request(uint64_t id, rp_opcode opcode)
{
    struct rp__subject subject;
    snprintf(subject.text, sizeof subject.text, "request %" PRIu64 " (%s)", id,
             rp__opcode_text(opcode));
    return subject;
}

struct rp__subject rp__subject_receive(uint64_t id)
{
    struct rp__subject subject;
    snprintf(subject.text, sizeof subject.text, "receive %" PRIu64, id);
    return subject;
}

struct rp__subject rp__subject_arrival(rp_opcode opcode)
{
    struct rp__subject subject;
    snprintf(subject.text, sizeof subject.text, "the peer's %s", rp__opcode_text(opcode));
    return subject;
}

struct rp__cause rp__cause_of_status(const rp_qp *qp, rp_wc_status status)
{
    const rp_qp_tuning *tuning = &qp->attr.tuning;
    const char *meaning = rp_wc_status_text(status);
    switch (status) {
    case RP_WC_REM_INV_REQ_ERR:
    case RP_WC_REM_ACCESS_ERR:
    case RP_WC_REM_OP_ERR:
        return rp__cause("%s; the peer sent only this status, so see its own event or log",
                         meaning);
    case RP_WC_RETRY_EXC_ERR:
        return rp__cause("%s (ack_timeout_us %u, retries %d)", meaning, tuning->ack_timeout_us,
                         RP__MAX(tuning->retries, 0));
    case RP_WC_RNR_RETRY_EXC_ERR:
        return rp__cause("%s (rnr_retries %d)", meaning, RP__MAX(tuning->rnr_retries, 0));
    default:
        return rp__cause("%s", meaning);
    }
}

struct rp__cause rp__cause_of_overrun(const rp_cq *cq)
{
    return rp__cause("its CQ %u overflowed its %u entries", cq->object.id, cq->depth);
}

struct rp__failure_text rp__failure_text(const struct rp__failure *failure)
{
    struct rp__failure_text whole;
    snprintf(whole.text, sizeof whole.text, "%s%s%s", failure->subject.text,
             failure->subject.text[0] != '\0' ? ": " : "", failure->cause.text);
    return whole;
}

/* A cause may be a peer's or a daemon's text, so it is escaped here. */
static struct rp__failure describe(const rp_qp *qp, rp_wc_status status, const char *subject,
                                   const char *cause)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct rp__failure failure = {
        .time_ns = (uint64_t)now.tv_sec * RP__NS_PER_S + (uint64_t)now.tv_nsec,
        .qp_num = qp->core.number,
        .status = status,
    };
    snprintf(failure.subject.text, sizeof failure.subject.text, "%s",
             subject != NULL ? subject : "");
    rp__copy_printable(failure.cause.text, sizeof failure.cause.text,
                       cause != NULL ? cause : rp__cause_of_status(qp, status).text);
    return failure;
}

static void add_to_latest(rp_device *device, const struct rp__failure *failure)
{
    if (device->core.latest_failures == NULL)
        device->core.latest_failures = calloc(1, sizeof *device->core.latest_failures);
    struct rp__latest_failures *latest = device->core.latest_failures;
    if (latest != NULL)
        latest->ring[latest->count++ % RP__LATEST_FAILURES] = *failure;
}

static bool replaces(const struct rp__failure *next, const struct rp__failure *first)
{
    return first->time_ns == 0 ||
           (first->status == RP_WC_FLUSH_ERR && next->status != RP_WC_FLUSH_ERR);
}

static void store(rp_qp *qp, const struct rp__failure *failure, bool stops)
{
    rp_device *device = qp->object.device;
    rp__mutex_take(&device->core.failure_mutex);
    if (qp->core.failures == NULL)
        qp->core.failures = calloc(1, sizeof(struct rp__qp_failures));
    struct rp__qp_failures *failures = qp->core.failures;
    const bool is_news = failures == NULL || !stops || replaces(failure, &failures->stop);
    if (is_news && failures != NULL)
        *(stops ? &failures->stop : &failures->datagram) = *failure;
    if (is_news)
        add_to_latest(device, failure);
    pthread_mutex_unlock(&device->core.failure_mutex);
    if (is_news)
        RP_LOG(RP_LOG_WARN, "QP %u on %s: %s", failure->qp_num, device->info.name,
               rp__failure_text(failure).text);
}

void rp__failure_record(rp_qp *qp, rp_wc_status status, const char *subject, const char *cause)
{
    const struct rp__failure failure = describe(qp, status, subject, cause);
    store(qp, &failure, true);
}

void rp__failure_record_datagram(rp_qp *qp, uint64_t id, const char *cause)
{
    struct rp__failure failure =
        describe(qp, RP_WC_LOC_LEN_ERR, rp__subject_receive(id).text, cause);
    failure.id = id;
    store(qp, &failure, false);
}

void rp__failure_record_completion(rp_qp *qp, const rp_wc *wc)
{
    struct rp__failure failure = describe(qp, wc->status, NULL, NULL);
    snprintf(failure.subject.text, sizeof failure.subject.text, "request %" PRIu64, wc->id);
    failure.id = wc->id;
    store(qp, &failure, qp->attr.type != RP_QP_UD || wc->status != RP_WC_LOC_LEN_ERR);
}

void rp__failure_forget(rp_qp *qp)
{
    pthread_mutex_t *mutex = &qp->object.device->core.failure_mutex;
    rp__mutex_take(mutex);
    free(qp->core.failures);
    qp->core.failures = NULL;
    pthread_mutex_unlock(mutex);
}

static const struct rp__failure *record_for(const struct rp__qp_failures *failures, const rp_wc *wc)
{
    if (failures == NULL)
        return NULL;
    if (wc != NULL && wc->status == failures->datagram.status && wc->id == failures->datagram.id)
        return &failures->datagram;
    return wc == NULL || wc->status == RP_WC_FLUSH_ERR || wc->status == failures->stop.status
               ? &failures->stop
               : NULL;
}

bool rp__failure_find(const rp_qp *qp, const rp_wc *wc, struct rp__failure *failure)
{
    pthread_mutex_t *mutex = &qp->object.device->core.failure_mutex;
    rp__mutex_take(mutex);
    const struct rp__failure *record = record_for(qp->core.failures, wc);
    const bool found = record != NULL && record->time_ns != 0;
    if (found)
        *failure = *record;
    pthread_mutex_unlock(mutex);
    return found;
}

uint32_t rp__failures_latest(rp_device *device, struct rp__failure failures[RP__LATEST_FAILURES])
{
    rp__mutex_take(&device->core.failure_mutex);
    const struct rp__latest_failures *latest = device->core.latest_failures;
    const uint32_t count =
        latest != NULL ? (uint32_t)RP__MIN(latest->count, RP__LATEST_FAILURES) : 0;
    for (uint32_t i = 0; i < count; i++)
        failures[i] = latest->ring[(latest->count - count + i) % RP__LATEST_FAILURES];
    pthread_mutex_unlock(&device->core.failure_mutex);
    return count;
}
