#include "soft/stream/endpoint.h"

#include "base/random.h"
#include "base/sha256.h"

/* No IPv6 address in use starts with these bytes. */
enum gid_form { FORM_IPV4 = 0x01, FORM_CONNECTION, FORM_HASHED_IPV6 };

struct ipv4_gid {
    uint8_t form[2];
    uint16_t port; /* in network byte order */
    uint8_t address[4];
    uint64_t nonce; /* tells apart devices that had the same port at different times */
};

_Static_assert(sizeof(struct ipv4_gid) == sizeof(rp_gid), "it fills the GID");

void rp__stream_name_device(struct soft_device *device, const struct rp__link_address *address)
{
    if (address->ip.family == AF_INET6) {
        memcpy(&device->gid, address->ip.bytes, sizeof device->gid);
        device->lid = (uint16_t)address->port;
        return;
    }
    struct ipv4_gid fields = {
        .form = {FORM_IPV4}, .port = htobe16((uint16_t)address->port), .nonce = rp__random()};
    memcpy(fields.address, address->ip.bytes, sizeof fields.address);
    memcpy(&device->gid, &fields, sizeof fields);
}

bool rp__stream_locate(const struct soft_device *device, rp_gid *gid, uint32_t lid,
                       struct rp__link_address *address)
{
    (void)device;
    if (gid->bytes[0] == FORM_CONNECTION)
        return false;
    if (gid->bytes[0] == FORM_IPV4) {
        struct ipv4_gid fields;
        memcpy(&fields, gid, sizeof fields);
        *address = (struct rp__link_address){.ip.family = AF_INET, .port = be16toh(fields.port)};
        memcpy(address->ip.bytes, fields.address, sizeof fields.address);
        return true;
    }
    *address = (struct rp__link_address){.ip.family = AF_INET6, .port = lid};
    memcpy(address->ip.bytes, gid, sizeof *gid);
    /* A GID that starts with fe is link-local, as are those of adapters and of `shm`. */
    const bool routable =
        lid != 0 && gid->bytes[0] < 0xfe && !rp__link_ip_is_wildcard(&address->ip);
    uint8_t both[sizeof *gid + 2] = {(uint8_t)lid, (uint8_t)(lid >> 8)};
    memcpy(both + 2, gid, sizeof *gid);
    memcpy(gid, rp__sha256(both, sizeof both).bytes, sizeof *gid);
    gid->bytes[0] = FORM_HASHED_IPV6;
    return routable;
}

rp_gid rp__stream_connection_name(struct soft_device *device)
{
    const uint32_t serial = ++device->next_serial;
    const uint64_t nonce = rp__random();
    rp_gid name = {{FORM_CONNECTION}};
    memcpy(name.bytes + 4, &serial, sizeof serial);
    memcpy(name.bytes + 8, &nonce, sizeof nonce);
    return name;
}
