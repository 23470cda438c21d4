/* Text that parses as an endpoint is its one spelling, and any valid endpoint survives as text. */
#include <stdlib.h>
#include <string.h>

#include <rdmaproxy/connection.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_text(const char *text)
{
    rp_endpoint endpoint;
    char printed[RP_ENDPOINT_TEXT_MAX];
    const rp_status status = rp_endpoint_parse(text, &endpoint);
    if (status == RP_ERR_BAD_ADDRESS)
        return;
    if (status != RP_OK || rp_endpoint_format(&endpoint, printed) != RP_OK ||
        strstr(text, printed) == NULL)
        abort();
}

static void check_blob(const uint8_t *data, size_t size)
{
    const size_t fields = offsetof(rp_endpoint, reserved);
    rp_endpoint endpoint = {0};
    rp_endpoint parsed;
    char printed[RP_ENDPOINT_TEXT_MAX];
    memcpy(&endpoint, data, size < fields ? size : fields);
    if (rp_endpoint_format(&endpoint, printed) == RP_OK &&
        (rp_endpoint_parse(printed, &parsed) != RP_OK ||
         memcmp(&parsed, &endpoint, sizeof(parsed)) != 0))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = size != 0 ? strndup((const char *)data, size) : NULL;
    if (text == NULL)
        return 0;
    check_text(text);
    check_blob(data, size);
    free(text);
    return 0;
}
