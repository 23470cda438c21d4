/* The kinds of mistake, and their reports. It owns the settings that the mode started with and the
 * set of places already reported, under a mutex of its own, so any lock may be held. */
#ifndef RP_SOFT_CHECK_REPORT_H
#define RP_SOFT_CHECK_REPORT_H

#include <rdmaproxy/status.h>

#include "base/text.h"
#include "base/util.h"

/* report.c has their names, severities and cures. */
enum rp__mistake {
    RP__MISTAKE_SOURCE_CHANGED,
    RP__MISTAKE_TARGET_WRITTEN,
    RP__MISTAKE_OVERLAP,
    RP__MISTAKE_MISSING_FENCE,
    RP__MISTAKE_UNMAPPED,
    RP__MISTAKE_DEREGISTERED,
    RP__MISTAKE_OVERFLOW,
    RP__MISTAKE_USE_AFTER_DESTROY,
    RP__MISTAKE_NO_SIGNAL,
    RP__MISTAKE_CQ_OVERRUN,
    RP__MISTAKE_BLOCKED_DESTROY,
    RP__MISTAKE_SHARED_BUFFER,
    RP__MISTAKE_LONG_RECEIVE,
    RP__MISTAKE_SMALL_CQ,
    RP__MISTAKE_LEAK,
    RP__MISTAKE_UNACKED_EVENT,
    RP__MISTAKE_COUNT,
};

struct rp__site;

/* Sets a bit for each kind that the list names. RP_ERR_CONFIG if it has a wrong name. */
rp_status rp__mistakes_parse(struct rp__span text, uint32_t *kinds);

/* Turns reports on, with the current settings. */
void rp__reports_open(void);
uint32_t rp__reports_seed(void);

/* False if the mode is off, the kind is ignored, or the site has had this report. It is cheap, so
 * call it before preparing a report that may recur. `site` may be null. */
bool rp__report_is_due(enum rp__mistake mistake, const struct rp__site *site);
/* Reports once for each site, or for each text if `site` is null. `verb` says what the program did
 * at the site, such as "Posted". Keeps errno, and is no cancellation point. */
void rp__report(enum rp__mistake mistake, const char *verb, struct rp__site *site,
                const char *format, ...) RP__PRINTF(4, 5) RP__COLD;

#endif
