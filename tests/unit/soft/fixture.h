/* A connected loopback for each test of a file. */
#ifndef RP_TESTS_SOFT_FIXTURE_H
#define RP_TESTS_SOFT_FIXTURE_H

#include "loopback.h"
#include "unit.h"

static struct loopback loop;

static inline int set_up_with(const char *setting, const char *value)
{
    must(rp_setting_set(setting, value));
    loopback_open(&loop);
    loopback_connect(&loop);
    return 0;
}

static inline int tear_down(void **state)
{
    (void)state;
    loopback_disconnect(&loop);
    loopback_close(&loop);
    return 0;
}

#endif
