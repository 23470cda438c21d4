/* A device's part of the snapshot for `rdmaproxy stat --pid`: its counters, regions, QPs and latest
 * failures. It owns the device's `core.snapshot_cursor`, under the device's mutex, and holds that
 * mutex for one object at a time. */
#ifndef RP_CORE_SNAPSHOT_H
#define RP_CORE_SNAPSHOT_H

#include "core/object.h"

/* Shows an open device, unless the setting forbids it, until rp__stat_remove(). Without the mutex.
 */
void rp__device_show(rp_device *device);

#endif
