#include "log/data.h"

#include <inttypes.h>
#include <stdio.h>

#include "core/device.h"
#include "core/post.h"

/* Like rp_log_gate, it lets everything through to the logger until the settings are read. */
_Atomic uintptr_t rp__cold_ceiling = UINTPTR_MAX;

void rp__log_data_follow(uint32_t log_mask)
{
    const bool logged = (log_mask & (RP_LOG_TRACE | RP_LOG_DATA)) != 0;
    atomic_store_explicit(&rp__cold_ceiling, logged ? UINTPTR_MAX : 0, memory_order_relaxed);
}

void rp__log_sends(const char *function, const rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (uint32_t i = 0; i < count && RP_LOG_ENABLED(RP_LOG_DATA); i++) {
        const rp_send_wr *wr = &wrs[i];
        char remote[64] = "";
        if (wr->opcode >= RP_OP_WRITE)
            snprintf(remote, sizeof(remote), ", remote %#" PRIx64 " key %#" PRIx32, wr->remote_addr,
                     wr->rkey);
        rp_log_write(RP_LOG_DATA, function,
                     "%s: id %#" PRIx64 " posted: %s, %" PRIu64 " bytes, flags %#" PRIx32 "%s",
                     rp__object_name(&qp->object).text, wr->id, rp_opcode_name(wr->opcode),
                     rp__sge_bytes(wr->sges, wr->sge_count), wr->flags, remote);
    }
}

void rp__log_receives(const char *function, const struct rp__object *queue, const rp_recv_wr *wrs,
                      uint32_t count)
{
    for (uint32_t i = 0; i < count && RP_LOG_ENABLED(RP_LOG_DATA); i++)
        rp_log_write(
            RP_LOG_DATA, function, "%s: id %#" PRIx64 " posted: room for %" PRIu64 " bytes",
            rp__object_name(queue).text, wrs[i].id, rp__sge_bytes(wrs[i].sges, wrs[i].sge_count));
}

int rp__log_completions(const char *function, const rp_wc *wcs, int count)
{
    for (int i = 0; i < count && RP_LOG_ENABLED(RP_LOG_DATA); i++) {
        const rp_wc *wc = &wcs[i];
        if (wc->status != RP_WC_SUCCESS)
            rp_log_write(RP_LOG_DATA, function, "QP %" PRIu32 ": id %#" PRIx64 " failed: %s",
                         wc->qp_num, wc->id, rp_wc_status_name(wc->status));
        else if (wc->opcode == RP_WC_SEND || wc->opcode == RP_WC_WRITE)
            rp_log_write(RP_LOG_DATA, function, "QP %" PRIu32 ": id %#" PRIx64 " completed: %s",
                         wc->qp_num, wc->id, rp_wc_opcode_name(wc->opcode));
        else
            rp_log_write(RP_LOG_DATA, function,
                         "QP %" PRIu32 ": id %#" PRIx64 " completed: %s, %" PRIu32 " bytes",
                         wc->qp_num, wc->id, rp_wc_opcode_name(wc->opcode), wc->length);
    }
    return count;
}
