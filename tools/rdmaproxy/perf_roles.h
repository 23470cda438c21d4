/* The two sides of `rdmaproxy perf`, each on a connected session. */
#ifndef RP_TOOLS_PERF_ROLES_H
#define RP_TOOLS_PERF_ROLES_H

#include "perf_options.h"
#include "perf_session.h"

/* Measures and reports each size. */
rp_status perf_client_run(struct perf_session *session, const struct perf_options *options);
/* Does as the client asks, until it says goodbye. */
rp_status perf_listener_run(struct perf_session *session);

#endif
