/* Turning the checking mode on for a device, and what it reports when the process exits. It owns
 * the list of checked devices, under a mutex that is taken before any device's. */
#ifndef RP_SOFT_CHECK_CHECK_H
#define RP_SOFT_CHECK_CHECK_H

#include <rdmaproxy/rdmaproxy.h>

/* For a device that has just been opened, and has no objects. It does nothing unless the setting
 * `check` is on. Closing the device undoes it. */
rp_status rp__check_attach(rp_device *device);
/* RP_ERR_CONFIG if the text is no value for `check_ignore`. It takes no lock. */
rp_status rp__check_judge_ignored(const char *text);

/* The PD belongs to a library, which keeps it until the process ends, so it is no leak. */
void rp__check_excuse_pd(const rp_pd *pd);

#endif
