/* What other files of core use of report.c. It needs the device's mutex. */
#ifndef RP_CORE_REPORT_H
#define RP_CORE_REPORT_H

#include "core/failure.h"

/* Empty for a QP that has not stopped. */
struct rp__failure_text rp__qp_why_stopped(const rp_qp *qp);

#endif
