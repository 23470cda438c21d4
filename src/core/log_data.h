/* The lines of the `data` category, for the cold twins of the data path's calls. */
#ifndef RP_CORE_LOG_DATA_H
#define RP_CORE_LOG_DATA_H

#include "core/object.h"

/* What sends a data-path call to its cold twin. */
#define RP__LOG_DATA_PATH (RP_LOG_TRACE | RP_LOG_DATA)

/* Each logs one line an entry while the category is on. */
void rp__log_sends(const char *function, const rp_qp *qp, const rp_send_wr *wrs, uint32_t count);
void rp__log_receives(const char *function, const struct rp__object *queue, const rp_recv_wr *wrs,
                      uint32_t count);
/* Passes `count` through, which may be a status. */
int rp__log_completions(const char *function, const rp_wc *wcs, int count);

#endif
