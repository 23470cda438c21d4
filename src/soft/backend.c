/* The names under which the software device is found. */
#include "soft/backend.h"

#include <stdio.h>
#include <string.h>

#include "soft/device.h"

#define SHM_SUFFIX_DIGITS_MAX 3

static int list_link(const struct rp__link *link, rp_device_entry *entries, int max)
{
    uint32_t node;
    const rp_status status = link->probe(&node);
    if (status != RP_OK)
        return status;
    if (max > 0) {
        entries[0] = (rp_device_entry){.active_ports = 1};
        snprintf(entries[0].name, sizeof entries[0].name, "%s", link->name);
        snprintf(entries[0].backend, sizeof entries[0].backend, "%s", link->name);
    }
    return 1;
}

static int list_shm(rp_device_entry *entries, int max)
{
    return list_link(&rp__shm_link, entries, max);
}

static int list_scif(rp_device_entry *entries, int max)
{
    return list_link(&rp__scif_link, entries, max);
}

/* shm1 to shm999 exist as soon as they are named. */
static bool claims_shm(const char *name)
{
    if (strncmp(name, "shm", strlen("shm")) != 0)
        return false;
    const char *suffix = name + strlen("shm");
    const size_t digits = strspn(suffix, "0123456789");
    return suffix[digits] == '\0' && digits <= SHM_SUFFIX_DIGITS_MAX && suffix[0] != '0';
}

static bool claims_scif(const char *name)
{
    return strcmp(name, "scif") == 0;
}

static rp_status route_shm(const struct rp__address *address, char device_name[RP_NAME_MAX])
{
    struct rp__address copy = *address;
    const rp_status status = rp__shm_link.resolve(&copy);
    if (status == RP_OK)
        snprintf(device_name, RP_NAME_MAX, "shm");
    return status;
}

const struct rp__backend rp__shm_backend = {.name = "shm",
                                            .ops = &rp__soft_ops,
                                            .list = list_shm,
                                            .claims = claims_shm,
                                            .route = route_shm};

const struct rp__backend rp__scif_backend = {
    .name = "scif", .ops = &rp__soft_ops, .list = list_scif, .claims = claims_scif};
