#include "base/api.h"

#include <string.h>

/* No release's struct is outside these sizes; anything else is an unset field. */
#define STRUCT_SIZE_MIN 8
#define STRUCT_SIZE_MAX 4096

struct attr_head {
    uint32_t size;
    uint32_t flags;
};

void rp__explain_null(const char *argument)
{
    rp_fail(RP_ERR_INVALID, "the argument `%s` is null", argument);
}

bool rp__all_zero(const void *bytes, size_t length)
{
    const uint8_t *next = bytes;
    for (size_t i = 0; i < length; i++) {
        if (next[i] != 0)
            return false;
    }
    return true;
}

rp_status rp__check_timeout(int timeout_ms)
{
    if (timeout_ms < RP_FOREVER)
        return rp_fail(RP_ERR_INVALID, "a timeout of %d ms is not valid; use RP_FOREVER, 0 or more",
                       timeout_ms);
    return RP_OK;
}

rp_status rp__fail_waiting(int timeout_ms, const char *nothing)
{
    if (timeout_ms == 0)
        return rp__fail_static(RP_ERR_AGAIN, nothing);
    return rp_fail(RP_ERR_TIMEOUT, "%s after %d ms", nothing, timeout_ms);
}

static rp_status read_size(const char *type, size_t alignment, const void *sized, uint32_t *size)
{
    memcpy(size, sized, sizeof(*size));
    if (*size < STRUCT_SIZE_MIN || *size > STRUCT_SIZE_MAX || *size % alignment != 0)
        return rp_fail(RP_ERR_INVALID, "%s.size is %u; set it to sizeof(%s)", type, *size, type);
    return RP_OK;
}

rp_status rp__read_attr(const char *type, size_t size, size_t alignment, void *copy,
                        const void *attr, uint32_t known_flags)
{
    memset(copy, 0, size);
    if (attr != NULL) {
        uint32_t given = 0;
        RP__TRY(read_size(type, alignment, attr, &given));
        if (given > size && !rp__all_zero((const uint8_t *)attr + size, given - size))
            return rp_fail(RP_ERR_INVALID,
                           "%s sets fields past byte %zu, which rdmaproxy %s does not know; leave "
                           "them zero, or link a newer library",
                           type, size, rp_version());
        memcpy(copy, attr, RP__MIN(given, size));
    }
    struct attr_head head;
    memcpy(&head, copy, sizeof(head));
    if ((head.flags & ~known_flags) != 0)
        return rp_fail(RP_ERR_INVALID, "%s.flags has the unknown bits 0x%x", type,
                       head.flags & ~known_flags);
    head.size = (uint32_t)size;
    memcpy(copy, &head, sizeof(head));
    return RP_OK;
}

rp_status rp__write_info(const char *type, size_t size, size_t alignment, void *info,
                         const void *value)
{
    uint32_t room = 0;
    RP__TRY(read_size(type, alignment, info, &room));
    const uint32_t filled = (uint32_t)RP__MIN(room, size);
    memset(info, 0, room);
    memcpy(info, value, filled);
    memcpy(info, &filled, sizeof(filled));
    return RP_OK;
}
