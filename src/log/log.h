/* The parts of the logger. */
#ifndef RP_LOG_LOG_H
#define RP_LOG_LOG_H

#include <rdmaproxy/log.h>

struct rp__warnings;

/* Reads the settings unless that has been done, and logs their warnings. It cannot fail: the next
 * rp__settings_load() reports a bad value. */
void rp__log_start(void);
/* To be called after the settings change. It also logs the warnings, if they are not null. */
void rp__log_follow_settings(const struct rp__warnings *warnings);
/* Logs a line that has a form of its own, with no time or process before it, whatever the mask. */
void rp__log_verbatim(rp_log_category category, const char *function, const char *line);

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
