/* Whatever parses as `host:port` must print back as an address that means the same. Nothing is
 * resolved, so no input reaches a name server. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/address.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check(const char *text, bool passive)
{
    struct rp__address address;
    struct rp__address again;
    const rp_status status = rp__address_parse(text, passive, &address);
    if (status != RP_OK) {
        if (status != RP_ERR_BAD_ADDRESS || strpbrk(rp_last_error(), "\n\r\x1b") != NULL)
            abort();
        return;
    }
    char printed[RP__HOST_MAX + sizeof("[]:65535")];
    const bool is_ipv6 = strchr(address.host, ':') != NULL;
    snprintf(printed, sizeof(printed), is_ipv6 ? "[%s]:%u" : "%s:%u", address.host, address.port);
    if (rp__address_parse(printed, passive, &again) != RP_OK ||
        strcmp(again.host, address.host) != 0 || again.port != address.port ||
        (!passive && (address.port == 0 || address.host[0] == '\0')))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup(size != 0 ? (const char *)data : "", size);
    if (text == NULL)
        return 0;
    check(text, false);
    check(text, true);
    free(text);
    return 0;
}
