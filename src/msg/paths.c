#include "msg/paths.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/address.h"
#include "base/api.h"

#define ITEM_MAX (RP_NAME_MAX + RP__HOST_MAX + 16)

/* Copies the list's first item and moves past it; `*list` becomes null after the last. */
static rp_status next_item(const char **list, const char *what, char *item, size_t size)
{
    const size_t length = strcspn(*list, ",");
    item[0] = '\0';
    if (length == 0 || length >= size)
        return rp_fail(RP_ERR_INVALID, "a list has a %s that is empty or over %zu bytes", what,
                       size - 1);
    memcpy(item, *list, length);
    item[length] = '\0';
    *list = (*list)[length] == ',' ? *list + length + 1 : NULL;
    return RP_OK;
}

int rp__device_names_find(const struct rp__device_names *devices, const char *name)
{
    for (uint32_t i = 0; i < devices->count; i++) {
        if (strcmp(devices->devices[i], name) == 0)
            return (int)i;
    }
    return -1;
}

static rp_status parse_source(const char *host, char source[RP_ADDRESS_MAX])
{
    struct in6_addr ignored;
    const bool is_ipv6 = inet_pton(AF_INET6, host, &ignored) == 1;
    if (!is_ipv6 && inet_pton(AF_INET, host, &ignored) != 1)
        return rp_fail(RP_ERR_BAD_ADDRESS,
                       "a device's source is not a numeric IP address; write device@10.0.0.1");
    snprintf(source, RP_ADDRESS_MAX, is_ipv6 ? "[%.46s]:0" : "%.46s:0", host);
    return RP_OK;
}

rp_status rp__device_names_parse(const char *text, struct rp__device_names *devices)
{
    *devices = (struct rp__device_names){.count = text == NULL};
    while (text != NULL) {
        if (devices->count == RP_HUB_DEVICES_MAX)
            return rp_fail(RP_ERR_LIMIT, "a hub takes at most %d devices", RP_HUB_DEVICES_MAX);
        char item[RP_NAME_MAX + RP_ADDRESS_MAX];
        RP__TRY(next_item(&text, "device name", item, sizeof(item)));
        const size_t length = strcspn(item, "@");
        if (item[length] == '@')
            RP__TRY(parse_source(item + length + 1, devices->sources[devices->count]));
        item[length] = '\0';
        if (length == 0 || length >= RP_NAME_MAX)
            return rp_fail(RP_ERR_INVALID, "a device name is empty or over %d bytes",
                           RP_NAME_MAX - 1);
        if (rp__device_names_find(devices, item) >= 0)
            return rp_fail(RP_ERR_INVALID, "the device %s is named twice", item);
        memcpy(devices->devices[devices->count++], item, length);
    }
    return RP_OK;
}

rp_status rp__resolve_once(const char *text, bool passive, char numeric[RP_ADDRESS_MAX])
{
    struct rp__address address;
    RP__TRY(rp__address_parse(text, passive, &address));
    /* Wildcards, IPv4 addresses and SCIF nodes are the device's to judge. */
    if (address.host[strspn(address.host, "0123456789.")] == '\0') {
        if (snprintf(numeric, RP_ADDRESS_MAX, "%s", text) >= RP_ADDRESS_MAX)
            return rp_fail(RP_ERR_BAD_ADDRESS, "the address \"%s\" is too long", text);
        return RP_OK;
    }
    RP__TRY(rp__address_resolve_ip(&address));
    rp__address_format_ip((const struct sockaddr *)&address.ip, numeric);
    return RP_OK;
}

bool rp__paths_add(struct rp__paths *paths, const struct rp__device_names *devices, int device,
                   const char *address)
{
    for (uint32_t i = 0; i < devices->count; i++) {
        if (device >= 0 && i != (uint32_t)device)
            continue;
        if (paths->count == RP_HUB_PATHS_MAX)
            return false;
        struct rp__path *path = &paths->list[paths->count++];
        *path = (struct rp__path){.device = i};
        snprintf(path->address, sizeof(path->address), "%s", address);
    }
    return true;
}

rp_status rp__paths_parse(const char *text, const struct rp__device_names *devices, bool passive,
                          rp__resolver *resolve, struct rp__paths *paths)
{
    paths->count = 0;
    while (text != NULL) {
        char item[ITEM_MAX];
        if (next_item(&text, "path", item, sizeof(item)) != RP_OK)
            return RP_ERR_BAD_ADDRESS;
        int device = -1;
        char *at = strchr(item, '@');
        if (at != NULL) {
            *at = '\0';
            device = rp__device_names_find(devices, item);
            if (device < 0)
                return rp_fail(RP_ERR_NO_DEVICE,
                               "a path names the device \"%s\", which the hub did not open", item);
        }
        char numeric[RP_ADDRESS_MAX];
        RP__TRY(resolve(at != NULL ? at + 1 : item, passive, numeric));
        if (!rp__paths_add(paths, devices, device, numeric))
            return rp_fail(RP_ERR_LIMIT,
                           "the list makes more than %d paths; write each as device@host:port",
                           RP_HUB_PATHS_MAX);
    }
    return RP_OK;
}

uint16_t rp__port_of(const char *address)
{
    const char *colon = strrchr(address, ':');
    return colon != NULL ? (uint16_t)strtoul(colon + 1, NULL, 10) : 0;
}

void rp__with_port(const char *address, uint16_t port, char changed[RP_ADDRESS_MAX])
{
    const char *colon = strrchr(address, ':');
    snprintf(changed, RP_ADDRESS_MAX, "%.*s:%u", colon != NULL ? (int)(colon - address) : 0,
             address, port);
}
