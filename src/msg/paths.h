/* Lists of devices and of paths, as callers write them. */
#ifndef RP_MSG_PATHS_H
#define RP_MSG_PATHS_H

#include <rdmaproxy/hub.h>

struct rp__device_names {
    uint32_t count;
    char devices[RP_HUB_DEVICES_MAX][RP_NAME_MAX];
    char sources[RP_HUB_DEVICES_MAX][RP_ADDRESS_MAX]; /* `host:0`, or empty to follow the route */
};

struct rp__path {
    uint32_t device; /* an index into the hub's names */
    bool proven;     /* the peer has answered here before */
    char address[RP_ADDRESS_MAX];
};

struct rp__paths {
    uint32_t count;
    struct rp__path list[RP_HUB_PATHS_MAX];
};

/* Items are `device` or `device@source-host`. A null list gives one empty name, which stands for
 * the default device. */
rp_status rp__device_names_parse(const char *text, struct rp__device_names *devices);
/* The index of a name, or -1. */
int rp__device_names_find(const struct rp__device_names *devices, const char *name);

/* Checks the syntax and the device names, and calls `resolve` on each address. */
typedef rp_status rp__resolver(const char *text, bool passive, char numeric[RP_ADDRESS_MAX]);
rp_status rp__paths_parse(const char *text, const struct rp__device_names *devices, bool passive,
                          rp__resolver *resolve, struct rp__paths *paths);
/* Looks a name up now, so that a failover never waits for a name server. */
rp__resolver rp__resolve_once;

/* Adds the address on one device, or on each if `device` is -1. False if the list is full. */
bool rp__paths_add(struct rp__paths *paths, const struct rp__device_names *devices, int device,
                   const char *address);

/* The port of a numeric address, and the address with another port. */
uint16_t rp__port_of(const char *address);
void rp__with_port(const char *address, uint16_t port, char changed[RP_ADDRESS_MAX]);

#endif
