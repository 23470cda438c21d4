/* The library's version, the names of statuses, and their one mapping to errno values. */
#include <errno.h>

#include <rdmaproxy/status.h>

#include "base/util.h"

#define STRINGIFY(token) #token
#define VERSION_TEXT(major, minor, patch) STRINGIFY(major) "." STRINGIFY(minor) "." STRINGIFY(patch)

const char *rp_version(void)
{
    return VERSION_TEXT(RP_VERSION_MAJOR, RP_VERSION_MINOR, RP_VERSION_PATCH);
}

const char *rp_status_name(int status)
{
#define NAME_IF(name, value, text) status == (name) ? #name:
    return RP_STATUS_LIST(NAME_IF) "unknown";
}

const char *rp_status_text(int status)
{
#define TEXT_IF(name, value, text) status == (name) ? (text):
    return RP_STATUS_LIST(TEXT_IF) "unknown";
}

/* In each direction the first row that matches wins. */
static const struct {
    rp_status status;
    int error;
} mapping[] = {
    {RP_OK, 0},
    {RP_ERR_AGAIN, EAGAIN},
    {RP_ERR_NO_MEMORY, ENOMEM},
    {RP_ERR_TIMEOUT, ETIMEDOUT},
    {RP_ERR_INVALID, EINVAL},
    {RP_ERR_LIMIT, E2BIG},
    {RP_ERR_BAD_MEMORY, EFAULT},
    {RP_ERR_STATE, EBADFD},
    {RP_ERR_BUSY, EBUSY},
    {RP_ERR_UNSUPPORTED, EOPNOTSUPP},
    {RP_ERR_NOT_FOUND, ENOENT},
    {RP_ERR_NO_RESOURCES, EMFILE},
    {RP_ERR_PERMISSION, EACCES},
    {RP_ERR_NO_DEVICE, ENODEV},
    {RP_ERR_ADDRESS_IN_USE, EADDRINUSE},
    {RP_ERR_UNREACHABLE, EHOSTUNREACH},
    {RP_ERR_REFUSED, ECONNREFUSED},
    {RP_ERR_DISCONNECTED, ECONNRESET},
    {RP_ERR_PROTOCOL, EPROTO},
    {RP_ERR_OVERRUN, EOVERFLOW},
    {RP_ERR_CANCELED, ECANCELED},
    {RP_ERR_SYSTEM, EIO},

    /* Statuses that share an errno value. */
    {RP_ERR_QUEUE_FULL, EAGAIN},
    {RP_ERR_ACCESS, EINVAL},
    {RP_ERR_BAD_ADDRESS, EINVAL},
    {RP_ERR_CONFIG, EINVAL},
    {RP_ERR_DEVICE_LOST, ENODEV},
    {RP_ERR_REJECTED, ECONNREFUSED},

    /* Values that share a status. */
    {RP_ERR_INVALID, EBADF},
    {RP_ERR_LIMIT, EFBIG},
    {RP_ERR_LIMIT, EMSGSIZE},
    {RP_ERR_LIMIT, ENAMETOOLONG},
    {RP_ERR_LIMIT, ERANGE},
    {RP_ERR_UNSUPPORTED, ENOSYS},
    {RP_ERR_UNSUPPORTED, EAFNOSUPPORT},
    {RP_ERR_UNSUPPORTED, EPROTONOSUPPORT},
    {RP_ERR_NO_RESOURCES, ENFILE},
    {RP_ERR_NO_RESOURCES, ENOSPC},
    {RP_ERR_NO_RESOURCES, ENOBUFS},
    {RP_ERR_NO_RESOURCES, EDQUOT},
    {RP_ERR_NO_RESOURCES, ETOOMANYREFS},
    {RP_ERR_PERMISSION, EPERM},
    {RP_ERR_PERMISSION, EROFS},
    {RP_ERR_NO_DEVICE, ENXIO},
    {RP_ERR_UNREACHABLE, ENETUNREACH},
    {RP_ERR_UNREACHABLE, ENETDOWN},
    {RP_ERR_UNREACHABLE, EHOSTDOWN},
    {RP_ERR_UNREACHABLE, EADDRNOTAVAIL},
    {RP_ERR_DISCONNECTED, EPIPE},
    {RP_ERR_DISCONNECTED, ENOTCONN},
    {RP_ERR_DISCONNECTED, ECONNABORTED},
};

int rp_status_to_errno(int status)
{
    if (status >= 0)
        return 0;
    for (size_t i = 0; i < RP__COUNT(mapping); i++) {
        if (mapping[i].status == status)
            return mapping[i].error;
    }
    return EIO;
}

rp_status rp_status_from_errno(int error)
{
    for (size_t i = 0; i < RP__COUNT(mapping); i++) {
        if (mapping[i].error == error || -mapping[i].error == error)
            return mapping[i].status;
    }
    return RP_ERR_SYSTEM;
}
