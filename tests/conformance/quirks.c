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

#define LOCAL_FAULTS "access.@(bad_lkey*|local_*|fetch_without*|both_keys_bad/write/*)"
#define BAD_TARGETS "access.@(bad_rkey*|both_keys_bad/read/*|remote_*|rkey_*|region_*)"
#define LOST_TARGETS "memory.@(stale_rkey|remote_dereg|deregistered_under)*"
#define BAD_RECEIVES "@(access.receive_|srq.checks_buffers)*"

/* The rows were seen on Linux 6.1. */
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
    {"rxe*", "@(posting.@(send_queue_full|unsignalled_keep_slots)|feature.unpolled_receives_keep)*",
     "call RP_OK", "rxe frees a slot as soon as its request finishes"},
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
    {"rxe*", "sequence.a_misaligned_atomic*", "call RP_ERR_INVALID",
     "rxe's provider refuses the post"},
    {"rxe*", "sequence.a_misaligned_atomic*", "send RP_WC_LOC_QP_OP_ERR",
     "rxe's provider refuses the post, and the daemon reports that in a completion"},
    {"rxe*", "window.grants_its_range*", "send RP_WC_SUCCESS",
     "rxe checks a window's access against the whole region"},
    {"rxe*", "window.remote_invalidation*", "key unreported",
     "rxe's completion lacks IBV_WC_WITH_INV"},
    {"rxe*", "window.a_peer_cannot_invalidate*", "send RP_WC_SUCCESS",
     "rxe acknowledges a send whose invalidation is not allowed"},

    {"siw*", "@(*/write*|ordering.later_write*|model.*)", "data late",
     "siw completes a write once TCP has it"},
    {"siw*",
     "@(@(access.@(bad_rkey|remote_|rkey_|region_)|memory.stale_rkey)*/write*|" BAD_RECEIVES ")",
     "send RP_WC_SUCCESS", "siw completes a send or a write once TCP has it"},
    {"siw*", "posting.flush_after_remote_error/write/*", "sends unacknowledged",
     "siw completes a write once TCP has it, so the failure falls on a later request or on none"},
    {"siw*", "@(" BAD_TARGETS "|" LOST_TARGETS "|" BAD_RECEIVES "|posting.flush_after_remote*)",
     "send RP_WC_@(FLUSH|LOC_QP_OP)_ERR",
     "on siw, a remote error shows only as the end of the connection"},
    {"siw*", "@(" LOCAL_FAULTS "|memory.@(stale_lkey|local_dereg)*|posting.flush_after_local*)",
     "send RP_WC_LOC_QP_OP_ERR", "siw has one status for every request that it cannot send"},
    {"siw*", BAD_RECEIVES, "receive RP_WC_GENERAL_ERR",
     "siw has one status for every fault of a receive buffer"},
    {"siw*", "@(" LOCAL_FAULTS "|state.send_posted_in_error*)",
     "@(state RP_QP_ERROR|receive RP_WC_FLUSH_ERR)",
     "on iWARP, a QP that fails ends the connection, and so fails its peer"},
    {"siw*", "@(access.bad_lkey/*|access.bad_rkey_event/write|" BAD_RECEIVES ")",
     "event RP_EVENT_QP_@(FATAL|ACCESS_ERR)", "siw raises an event as well as failing the request"},
    {"siw*", "access.bad_rkey_event/write", "event none", "siw raises no event for an unknown key"},
    {"siw*", "access.bad_rkey_event/read", "event RP_EVENT_QP_REQ_ERR",
     "siw has one event for every read that it cannot answer"},
    {"siw*", "model.*", "empty read unreliable",
     "siw answers an empty read that had to queue with the length of the request before it"},
    {"siw*", "memory.@(*_deregistered_in_flight/*/heap|deregistered_under_a_flood*)",
     "deregistration early", "siw's deregistration does not wait for a copy that has begun"},
    {"siw*", "srq.limits", "call RP_OK", "siw rounds an SRQ's depth up, and does not say so"},
    {"siw*", "connection.cancelled_before_the_answer", "call RP_OK",
     "iWARP cannot withdraw a request, so the connection ends just after it is accepted"},
    {"siw*",
     "connection.@(private_data_too_long|rejected_with_data|times_out|cancelled_before_the_answer|"
     "closing_listener_rejects_the_waiting|wrong_states)",
     "state RP_QP_ERROR", "on siw, a request that is rejected or given up fails its QP"},
    {"siw*", "connection.both_ends_agree", "peer unknown", "iWARP does not exchange QP numbers"},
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
