/* What core asks of fault injection, through `rp__faults`. Each call is harmless on a device
 * without faults. */
#ifndef RP_SOFT_FAULT_FAULT_H
#define RP_SOFT_FAULT_FAULT_H

#include "core/object.h"

/* The last step of opening and the first of a close that will succeed, without the device's mutex.
 * Attaching fails with RP_ERR_NO_DEVICE while the device is removed. */
rp_status rp__fault_attach(rp_device *device);
void rp__fault_detach(rp_device *device);

/* Amends a listed device for its faults. False if it is removed, and is to be left out. */
bool rp__fault_amend_entry(rp_device_entry *entry);

/* Asked before each creation or registration, with or without the device's mutex. */
rp_status rp__fault_screen_create(rp_device *device, enum rp__kind kind);

/* Whether this is a valid value for the `faults` setting. Takes no lock. */
rp_status rp__fault_check_setting(const char *text);
/* Brings the faults in line with the `faults` setting. Call it with no lock held. */
rp_status rp__fault_follow_setting(void);

#endif
