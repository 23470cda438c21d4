#include "base/network.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#define IPV6_BITS 128U
#define IPV4_BITS 32U

static struct in6_addr as_ipv6(int family, const uint8_t *address)
{
    struct in6_addr ipv6 = {.s6_addr = {[10] = 0xff, [11] = 0xff}};
    const size_t size = family == AF_INET ? sizeof(struct in_addr) : sizeof ipv6;
    memcpy(ipv6.s6_addr + sizeof ipv6 - size, address, size);
    return ipv6;
}

static bool parse_decimal(struct rp__span text, uint32_t most, uint32_t *value)
{
    *value = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (text.at[i] < '0' || text.at[i] > '9' || *value > most)
            return false;
        *value = *value * 10 + (uint32_t)(text.at[i] - '0');
    }
    return text.length != 0 && *value <= most;
}

static bool parse_network(struct rp__span text, struct rp__network *network)
{
    struct rp__span prefix = text;
    const struct rp__span host = rp__span_cut(&prefix, "/");
    char terminated[INET6_ADDRSTRLEN];
    uint8_t bytes[sizeof(struct in6_addr)];
    if (host.length >= sizeof terminated)
        return false;
    snprintf(terminated, sizeof terminated, "%.*s", (int)host.length, host.at);
    const int family = strchr(terminated, ':') != NULL ? AF_INET6 : AF_INET;
    const uint32_t width = family == AF_INET ? IPV4_BITS : IPV6_BITS;
    uint32_t bits = width;
    if (inet_pton(family, terminated, bytes) != 1 ||
        (host.length != text.length && !parse_decimal(prefix, width, &bits)))
        return false;
    *network = (struct rp__network){as_ipv6(family, bytes), IPV6_BITS - width + bits};
    return true;
}

bool rp__networks_parse(struct rp__span text, struct rp__networks *networks)
{
    networks->count = 0;
    while (text.length != 0) {
        const struct rp__span item = rp__span_trim(rp__span_cut(&text, ", \t"));
        if (item.length != 0 && (networks->count == RP__NETWORKS_MAX ||
                                 !parse_network(item, &networks->items[networks->count++])))
            return false;
    }
    return true;
}

static bool contains(const struct rp__network *network, const struct in6_addr *address)
{
    const uint32_t whole = network->prefix_bits / 8;
    const uint32_t rest = network->prefix_bits % 8;
    return memcmp(&network->address, address, whole) == 0 &&
           (rest == 0 ||
            (network->address.s6_addr[whole] ^ address->s6_addr[whole]) >> (8 - rest) == 0);
}

bool rp__networks_contain(const struct rp__networks *networks, int family, const uint8_t *address)
{
    const struct in6_addr ipv6 = as_ipv6(family, address);
    for (uint32_t i = 0; i < networks->count; i++)
        if (contains(&networks->items[i], &ipv6))
            return true;
    return false;
}

bool rp__port_range_parse(struct rp__span text, struct rp__port_range *range)
{
    text = rp__span_trim(text);
    *range = (struct rp__port_range){0};
    if (text.length == 0)
        return true;
    struct rp__span after = text;
    const struct rp__span before = rp__span_cut(&after, "-");
    uint32_t first = 0;
    uint32_t last = 0;
    if (!parse_decimal(rp__span_trim(before), UINT16_MAX, &first) ||
        !parse_decimal(before.length == text.length ? before : rp__span_trim(after), UINT16_MAX,
                       &last))
        return false;
    *range = (struct rp__port_range){(uint16_t)first, (uint16_t)last};
    return first != 0 && first <= last;
}
