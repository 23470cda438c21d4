#include "base/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

#define PORT_DIGITS_MAX 5
#define DIGITS "0123456789"
#define HOST_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-_"

static rp_status malformed(const char *text, const char *why)
{
    return rp_fail(RP_ERR_BAD_ADDRESS,
                   "cannot use address \"%.100s\": %s; write host:port or [IPv6]:port", text, why);
}

static bool made_of(const char *text, const char *characters)
{
    return text[strspn(text, characters)] == '\0';
}

static bool is_ipv6_literal(const char *host)
{
    const char *zone = strchrnul(host, '%');
    char bare[RP__HOST_MAX];
    snprintf(bare, sizeof(bare), "%.*s", (int)(zone - host), host);
    struct in6_addr parsed;
    return inet_pton(AF_INET6, bare, &parsed) == 1 &&
           (*zone == '\0' || (zone[1] != '\0' && made_of(zone + 1, HOST_CHARACTERS)));
}

/* These two return what is wrong, or null. */
static const char *parse_port(const char *text, struct rp__address *address)
{
    if (*text == '\0' || strlen(text) > PORT_DIGITS_MAX || !made_of(text, DIGITS))
        return "the port is not a number from 0 to 65535";
    uint32_t port = 0;
    for (; *text != '\0'; text++)
        port = port * 10 + (uint32_t)(*text - '0');
    if (port > UINT16_MAX)
        return "the port is not a number from 0 to 65535";
    address->port = (uint16_t)port;
    return port == 0 && !address->passive ? "port 0 is for listening only" : NULL;
}

static const char *parse_host(const char *text, size_t length, struct rp__address *address)
{
    const bool bracketed = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    if (bracketed) {
        text++;
        length -= 2;
    }
    if (length >= sizeof(address->host))
        return "the host is longer than 255 characters";
    memcpy(address->host, text, length);
    if (bracketed)
        return is_ipv6_literal(address->host) ? NULL : "the brackets hold no IPv6 address";
    if (length == 0 || strcmp(address->host, "*") == 0) {
        address->host[0] = '\0';
        return address->passive ? NULL : "it names no host";
    }
    if (strchr(address->host, ':') != NULL)
        return "an IPv6 address needs brackets";
    return made_of(address->host, HOST_CHARACTERS) ? NULL : "the host is not a name or a number";
}

rp_status rp__address_parse(const char *text, bool passive, struct rp__address *address)
{
    *address = (struct rp__address){.passive = passive};
    const char *colon = strrchr(text, ':');
    if (colon == NULL || strchr(colon, ']') != NULL)
        return malformed(text, "it has no port");
    const char *problem = parse_host(text, (size_t)(colon - text), address);
    if (problem == NULL)
        problem = parse_port(colon + 1, address);
    return problem == NULL ? RP_OK : malformed(text, problem);
}

static rp_status look_up(struct rp__address *address)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    const int error = getaddrinfo(address->host, NULL, &hints, &found);
    if (error == EAI_SYSTEM || error == EAI_MEMORY)
        return rp__fail_errno(error == EAI_MEMORY ? ENOMEM : errno, "cannot look up host \"%s\"",
                              address->host);
    if (error != 0 || found == NULL)
        return rp_fail(RP_ERR_UNREACHABLE,
                       "cannot look up host \"%s\": %s; check the name, or give an IP address",
                       address->host, gai_strerror(error));
    const struct addrinfo *best = found;
    for (const struct addrinfo *next = found; next != NULL; next = next->ai_next) {
        if (best->ai_family != AF_INET && next->ai_family == AF_INET)
            best = next;
    }
    memcpy(&address->ip, best->ai_addr, best->ai_addrlen);
    freeaddrinfo(found);
    return RP_OK;
}

rp_status rp__address_resolve_ip(struct rp__address *address)
{
    struct sockaddr_in ipv4 = {.sin_family = AF_INET};
    memset(&address->ip, 0, sizeof(address->ip));
    if (made_of(address->host, DIGITS ".")) {
        /* The resolver would take "1" or "010.1" as some other address, or ask a name server. */
        if (address->host[0] != '\0' && inet_pton(AF_INET, address->host, &ipv4.sin_addr) != 1)
            return rp_fail(RP_ERR_BAD_ADDRESS,
                           "cannot use host \"%s\": an IPv4 address is four numbers from 0 to 255",
                           address->host);
        memcpy(&address->ip, &ipv4, sizeof(ipv4));
    } else {
        const rp_status status = look_up(address);
        if (status != RP_OK)
            return status;
    }
    _Static_assert(offsetof(struct sockaddr_in, sin_port) ==
                       offsetof(struct sockaddr_in6, sin6_port),
                   "both families keep the port in one place");
    const uint16_t port = htons(address->port);
    memcpy((char *)&address->ip + offsetof(struct sockaddr_in, sin_port), &port, sizeof(port));
    return RP_OK;
}

void rp__address_format_ip(const struct sockaddr *ip, char text[RP_ADDRESS_MAX])
{
    char host[INET6_ADDRSTRLEN];
    text[0] = '\0';
    if (ip->sa_family == AF_INET) {
        struct sockaddr_in ipv4;
        memcpy(&ipv4, ip, sizeof(ipv4));
        inet_ntop(AF_INET, &ipv4.sin_addr, host, sizeof(host));
        snprintf(text, RP_ADDRESS_MAX, "%s:%u", host, ntohs(ipv4.sin_port));
    } else if (ip->sa_family == AF_INET6) {
        struct sockaddr_in6 ipv6;
        memcpy(&ipv6, ip, sizeof(ipv6));
        inet_ntop(AF_INET6, &ipv6.sin6_addr, host, sizeof(host));
        const uint16_t port = ntohs(ipv6.sin6_port);
        if (ipv6.sin6_scope_id != 0)
            snprintf(text, RP_ADDRESS_MAX, "[%.39s%%%u]:%u", host, ipv6.sin6_scope_id, port);
        else
            snprintf(text, RP_ADDRESS_MAX, "[%s]:%u", host, port);
    }
}
