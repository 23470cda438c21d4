/* Listing devices and backends, and choosing among them. It keeps no state and takes no lock. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "config/settings.h"
#include "core/device.h"
#include "core/settings.h"
#include "log/log.h"

#define FIRST_GUESS 32
#define NAMES_SHOWN 8

/* Adapters head the list but are asked last: they can have any name, and looking for one loads
 * every verbs provider, which may print warnings. */
const struct rp__backend *rp__backend_for(const char *device_name)
{
    size_t count = 0;
    while (rp__backends[count] != NULL)
        count++;
    while (count-- > 0) {
        if (rp__backends[count]->claims(device_name))
            return rp__backends[count];
    }
    return NULL;
}

/* Returns the count and an array to free, or fails with the reason that there are no devices. */
static int list_all(const struct rp__backend *backend, rp_device_entry **entries)
{
    for (int room = FIRST_GUESS;;) {
        *entries = calloc((size_t)room, sizeof(**entries));
        if (*entries == NULL) {
            rp__fail_errno(ENOMEM, "cannot list the devices of backend %s", backend->name);
            return RP_ERR_NO_MEMORY;
        }
        const int count = backend->list(*entries, room);
        if (count >= 0 && count <= room)
            return count;
        free(*entries);
        *entries = NULL;
        if (count < 0)
            return count;
        room = count;
    }
}

/* Calls a backend's `list`, and applies injected faults to the result. */
static int list_backend(const struct rp__backend *backend, rp_device_entry *entries, int max)
{
    rp_device_entry *all = NULL;
    const int count = list_all(backend, &all);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        snprintf(all[i].backend, sizeof(all[i].backend), "%s", backend->name);
        if (!rp__faults.amend_entry(&all[i]))
            continue;
        if (kept < max)
            entries[kept] = all[i];
        kept++;
    }
    free(all);
    return count < 0 ? count : kept;
}

static rp_status prepare_listing(const void *entries, int max)
{
    if (max < 0)
        return rp_fail(RP_ERR_INVALID, "cannot list into %d entries", max);
    if (max > 0)
        RP__REQUIRE(entries);
    return rp__settings_load();
}

static int collect_devices(rp_device_entry *entries, int max)
{
    int total = 0;
    for (const struct rp__backend *const *backend = rp__backends; *backend != NULL; backend++) {
        const int room = RP__MAX(max - total, 0);
        const int count = list_backend(*backend, room > 0 ? entries + total : NULL, room);
        if (count == RP_ERR_NO_MEMORY)
            return count;
        total += RP__MAX(count, 0);
    }
    return total;
}

static int list_devices(rp_device_entry *entries, int max)
{
    RP__TRY(prepare_listing(entries, max));
    return collect_devices(entries, max);
}

int rp_device_list(rp_device_entry *entries, int max)
{
    rp__log_start();
    return RP__CONTROL(list_devices(entries, max));
}

static void describe_backend(const struct rp__backend *backend, rp_backend_entry *entry)
{
    const int count = list_backend(backend, NULL, 0);
    *entry = (rp_backend_entry){.device_count = (uint32_t)RP__MAX(count, 0)};
    snprintf(entry->name, sizeof(entry->name), "%s", backend->name);
    if (count <= 0)
        snprintf(entry->problem, sizeof(entry->problem), "%s",
                 count < 0 ? rp_last_error() : "none of its devices is present");
}

static int list_backends(rp_backend_entry *entries, int max)
{
    RP__TRY(prepare_listing(entries, max));
    int count = 0;
    for (; rp__backends[count] != NULL; count++) {
        if (count < max)
            describe_backend(rp__backends[count], &entries[count]);
    }
    return count;
}

int rp_backend_list(rp_backend_entry *entries, int max)
{
    rp__log_start();
    return RP__CONTROL(list_backends(entries, max));
}

static void prefer_active_adapter(const struct rp__backend *backend, char *name, size_t size)
{
    rp_device_entry *entries = NULL;
    const int count = list_all(backend, &entries);
    for (int i = 0; i < count; i++) {
        if (entries[i].active_ports != 0 && (entries[i].flags & RP_DEVICE_NO_RC) == 0) {
            snprintf(name, size, "%s", entries[i].name);
            break;
        }
    }
    free(entries);
}

void rp__default_device_name(char *name, size_t size)
{
    rp__setting_text(RP__SETTING_DEVICE, name, size);
    if (name[0] != '\0')
        return;
    snprintf(name, size, "shm");
    for (const struct rp__backend *const *backend = rp__backends; *backend != NULL; backend++) {
        if (strcmp((*backend)->name, "ib") == 0)
            prefer_active_adapter(*backend, name, size);
    }
    RP_LOG(RP_LOG_INFO, "no device was named, so the default is %s", name);
}

rp_status rp__fail_unknown_device(const char *name)
{
    rp_device_entry entries[NAMES_SHOWN];
    const int count = collect_devices(entries, NAMES_SHOWN);
    char known[NAMES_SHOWN * (RP_NAME_MAX + 2)] = "none";
    size_t used = 0;
    for (int i = 0; i < RP__MIN(count, NAMES_SHOWN); i++)
        used += (size_t)snprintf(known + used, sizeof(known) - used, "%s%s", i == 0 ? "" : ", ",
                                 entries[i].name);
    return rp_fail(RP_ERR_NO_DEVICE,
                   "cannot open \"%.80s\": there is no such device (found: %s%s); `rdmaproxy info` "
                   "tells why one is missing",
                   name, known, count > NAMES_SHOWN ? ", ..." : "");
}
