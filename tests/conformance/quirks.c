/* Where a real device differs from the strict result. A failing case prints what it found in
 * quotes: that text is the row's `result`. The software devices have no rows. */
#include <fnmatch.h>

#include "conformance.h"

/* All but the reason are globs, in which @(a|b) means a or b. */
struct quirk {
    const char *device; /* a proxy device goes by the name of the device behind it */
    const char *cases;
    const char *result;
    const char *reason;
};

/* Soft-RoCE's rows were seen on Linux 6.1. */
static const struct quirk quirks[] = {
    {"rxe*",
     "@(access.@(bad_lkey|both_keys|local_region)|memory.@(stale_lkey|local_dereg)|posting.flush_"
     "after_local|datagram.failed_send|model.)*",
     "send RP_WC_LOC_QP_OP_ERR", "rxe reports an unknown local key as a faulty request"},
    {"rxe*", "@(access.receive_|datagram.receive_too_small|srq.checks_buffers)*",
     "receive RP_WC_LOC_QP_OP_ERR", "rxe has one status for every fault of a receive buffer"},
    {"rxe*", "access.receive_too_small*", "send RP_WC_REM_OP_ERR",
     "rxe takes a short receive buffer for a faulty one"},
    {"rxe*", "access.receive_exceeds_region*", "@(send|receive) RP_WC_SUCCESS",
     "rxe checks only the bytes that it fills"},
    {"rxe*", "access.bad_rkey_with_immediate*", "receive RP_WC_REM_ACCESS_ERR",
     "rxe gives the receive the requester's status"},
    {"rxe*", "@(access.*_event|state.responder_in_rtr)*", "event none",
     "rxe raises no event for a first or a refused request"},
    {"rxe*", "posting.@(send_queue_full|unsignalled_keep_slots)*", "call RP_OK",
     "rxe frees a slot as soon as its request finishes"},
    {"rxe*", "notification.solicited_fires_for_failures", "descriptor quiet",
     "rxe fires solicited arming only for the requester's failures"},
    {"rxe*", "srq.checks_buffers_against_its_own_pd*",
     "@(send|receive) RP_WC_@(SUCCESS|REM_OP_ERR)",
     "rxe checks an SRQ's buffers against the QP's PD"},
    {"rxe*", "datagram.above_the_mtu", "@(send RP_WC_SUCCESS|state RP_QP_RTS)",
     "rxe drops an oversized datagram silently"},
    {"rxe*", "datagram.failed_send_stops_only_sends", "state RP_QP_ERROR", "rxe has no SQE state"},
    {"rxe*", "datagram.multicast_reaches*", "receive none",
     "rxe does not deliver multicast within one host"},
    {"rxe*", "ordering.fenced_send_is_retried*", "send none",
     "rxe makes a retried request's fence wait for a later read, for ever"},
    {"rxe*", "memory.remote_deregistered_in_flight/read/*", "send RP_WC_RETRY_EXC_ERR",
     "on rxe, a read whose region goes while it is answered sometimes times out instead"},
    {"rxe*", "posting.earlier_failure_wins", "send none",
     "rxe stops retrying, and completes nothing, once a later request has a local error"},
};

const char *quirk_reason(const char *case_name, const char *result)
{
    const char *device = side_here()->info.name;
    const char *colon = strrchr(device, ':');
    for (const struct quirk *quirk = quirks; quirk < quirks + COUNT_OF(quirks); quirk++)
        if (fnmatch(quirk->device, colon != NULL ? colon + 1 : device, 0) == 0 &&
            fnmatch(quirk->cases, case_name, FNM_EXTMATCH) == 0 &&
            fnmatch(quirk->result, result, FNM_EXTMATCH) == 0)
            return quirk->reason;
    return NULL;
}
