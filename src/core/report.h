/* What other files of core use of report.c. */
#ifndef RP_CORE_REPORT_H
#define RP_CORE_REPORT_H

#include "core/failure.h"

/* As rp_qp_counters(). */
int rp__counters_list(const struct rp__qp_counters *values, rp_counter *counters, int max);
/* With the device's mutex. Empty for a QP that has not stopped. */
struct rp__failure_text rp__qp_why_stopped(const rp_qp *qp);

#endif
