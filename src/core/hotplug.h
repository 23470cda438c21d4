/* Notices devices arriving and leaving by listing them again, while any queue watches for that. */
#ifndef RP_CORE_HOTPLUG_H
#define RP_CORE_HOTPLUG_H

#include <rdmaproxy/event.h>

/* Once for each queue that starts and stops watching, with no lock held. */
rp_status rp__hotplug_retain(void);
void rp__hotplug_release(void);

/* The dispatcher's part: gives each such queue RP_EVENT_DEVICE_ADDED or RP_EVENT_DEVICE_REMOVED. */
void rp__raise_presence_event(rp_event_type type, const char *device_name);

#endif
