/* Endpoints as text: "rp1-GID-QPN-PSN-MTU-QKEY-LID-CHECK", each field in hex of a fixed width. The
 * check catches a word that was mistyped on its way between hosts. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/api.h"
#include "core/qp.h"

#define PREFIX "rp1-"
#define SHAPE PREFIX "00000000000000000000000000000000-000000-000000-0000-00000000-0000-0000"
#define BLANKS " \t\r\n"
#define MAX_24_BITS 0xffffffU

_Static_assert(sizeof(SHAPE) <= RP_ENDPOINT_TEXT_MAX, "the text fits");

rp_status rp__endpoint_check(const rp_endpoint *endpoint)
{
    const char *problem = NULL;
    if (endpoint->qp_num > MAX_24_BITS || endpoint->psn > MAX_24_BITS)
        problem = "qp_num or psn has more than 24 bits";
    else if (endpoint->mtu != 0 && !rp__mtu_valid(endpoint->mtu))
        problem = "mtu is not 0, 256, 512, 1024, 2048 or 4096";
    else if (endpoint->lid > UINT16_MAX)
        problem = "lid has more than 16 bits";
    else if (!rp__all_zero(endpoint->reserved, sizeof(endpoint->reserved)))
        problem = "reserved room is not zero";
    if (problem != NULL)
        return rp_fail(RP_ERR_INVALID, "cannot use the endpoint: its %s", problem);
    return RP_OK;
}

/* CRC-16/CCITT, which notices any change of one or two neighbouring characters. */
static uint32_t checksum(const char *text)
{
    uint32_t crc = 0xffff;
    for (; *text != '\0'; text++) {
        crc ^= (uint32_t)(uint8_t)*text << 8;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc << 1 ^ ((crc & 0x8000) != 0 ? 0x1021U : 0)) & 0xffff;
    }
    return crc;
}

static void write_text(const rp_endpoint *endpoint, char text[RP_ENDPOINT_TEXT_MAX])
{
    char gid[2 * sizeof(endpoint->gid) + 1];
    for (size_t i = 0; i < sizeof(endpoint->gid); i++)
        snprintf(gid + 2 * i, 3, "%02x", endpoint->gid.bytes[i]);
    const size_t used = (size_t)snprintf(
        text, RP_ENDPOINT_TEXT_MAX, PREFIX "%s-%06x-%06x-%04x-%08x-%04x", gid, endpoint->qp_num,
        endpoint->psn, endpoint->mtu, endpoint->qkey, endpoint->lid);
    snprintf(text + used, RP_ENDPOINT_TEXT_MAX - used, "-%04x", checksum(text));
}

static rp_status format_endpoint(const rp_endpoint *endpoint, char *text)
{
    RP__REQUIRE(endpoint);
    RP__REQUIRE(text);
    RP__TRY(rp__endpoint_check(endpoint));
    write_text(endpoint, text);
    return RP_OK;
}

rp_status rp_endpoint_format(const rp_endpoint *endpoint, char text[RP_ENDPOINT_TEXT_MAX])
{
    return RP__TRACED(format_endpoint(endpoint, text));
}

static bool has_shape(const char *text)
{
    for (const char *expected = SHAPE; *expected != '\0'; expected++, text++) {
        const bool is_hex = isdigit((uint8_t)*text) || (*text >= 'a' && *text <= 'f');
        if (*expected == '0' ? !is_hex : *text != *expected)
            return false;
    }
    return text[strspn(text, BLANKS)] == '\0';
}

/* Also steps over the dash that may follow. */
static uint32_t take_hex(const char **text, int digits)
{
    uint32_t value = 0;
    for (; digits > 0; digits--, (*text)++)
        value = value << 4 | (uint32_t)(**text <= '9' ? **text - '0' : **text - 'a' + 10);
    if (**text == '-')
        (*text)++;
    return value;
}

static rp_status parse_endpoint(const char *text, rp_endpoint *endpoint)
{
    RP__REQUIRE(text);
    RP__REQUIRE(endpoint);
    text += strspn(text, BLANKS);
    if (!has_shape(text))
        return rp_fail(RP_ERR_BAD_ADDRESS,
                       "cannot read endpoint \"%.100s\": expected the %zu characters, starting "
                       "with \"" PREFIX "\", that rp_endpoint_format writes",
                       text, strlen(SHAPE));
    rp_endpoint found = {0};
    const char *next = text + strlen(PREFIX);
    for (size_t i = 0; i < sizeof(found.gid); i++)
        found.gid.bytes[i] = (uint8_t)take_hex(&next, 2);
    found.qp_num = take_hex(&next, 6);
    found.psn = take_hex(&next, 6);
    found.mtu = take_hex(&next, 4);
    found.qkey = take_hex(&next, 8);
    found.lid = take_hex(&next, 4);

    char expected[RP_ENDPOINT_TEXT_MAX];
    write_text(&found, expected);
    if (strncmp(text, expected, strlen(SHAPE)) != 0 || rp__endpoint_check(&found) != RP_OK)
        return rp_fail(RP_ERR_BAD_ADDRESS,
                       "cannot read endpoint \"%.100s\": it was damaged on the way; copy it again",
                       text);
    *endpoint = found;
    return RP_OK;
}

rp_status rp_endpoint_parse(const char *text, rp_endpoint *endpoint)
{
    return RP__TRACED(parse_endpoint(text, endpoint));
}
