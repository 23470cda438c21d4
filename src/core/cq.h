/* What the files about CQs share. The first two need the device's mutex. */
#ifndef RP_CORE_CQ_H
#define RP_CORE_CQ_H

#include "core/object.h"

/* The CQ's descriptor, made at the first need, or a status. */
int rp__cq_open_fd(rp_cq *cq);
/* Harmless if it is in no group. */
void rp__cq_leave_group(rp_cq *cq);
/* Logs a line for each completion, and passes `count` through, which may be a status. */
int rp__cq_log(const char *function, const rp_wc *wcs, int count);

#endif
