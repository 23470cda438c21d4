/* The parts of the logger. */
#ifndef RP_LOG_LOG_H
#define RP_LOG_LOG_H

#include <rdmaproxy/log.h>

/* Writes a line whatever the mask says. */
void rp__log_regardless(rp_log_category category, const char *function, const char *message);

/* The sinks that `log_file` can name. The logger serialises these calls. */

/* Returns 0 or an errno. A failure leaves the previous sink in place. */
int rp__log_sink_open(const char *name);
/* Whether this is the name that was last given to rp__log_sink_open(). */
bool rp__log_sink_tried(const char *name);
void rp__log_sink_write(const rp_log_record *record);

/* The limit on floods, for one log statement. The logger serialises this too. */
struct rp__log_verdict {
    bool admitted;
    bool first_refusal;
    uint64_t dropped; /* lines refused in the statement's last second, reported once */
};
struct rp__log_verdict rp__log_admit(const char *function, const char *format, uint64_t per_second,
                                     uint64_t now_ns);

#endif
