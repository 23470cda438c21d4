/* Turning providers' failures into statuses and error messages. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "ib/ib.h"

/* Registration locks whole pages, and a queue's size is the provider's secret. */
#define LOCKING_MARGIN (UINT64_C(128) << 10)

int rp__ib_errno(int result)
{
    if (result != -1)
        return abs(result);
    return errno != 0 ? abs(errno) : EIO;
}

static uint64_t pinned_bytes(void)
{
    static const char label[] = "VmPin:";
    FILE *status = fopen("/proc/thread-self/status", "re");
    if (status == NULL)
        return 0;
    uint64_t kib = 0;
    char line[128];
    while (fgets(line, sizeof line, status) != NULL)
        if (strncmp(line, label, strlen(label)) == 0)
            kib = strtoull(line + strlen(label), NULL, 10);
    fclose(status);
    return kib << 10;
}

rp_status rp__ib_fail_locking(uint64_t bytes, const char *format, ...)
{
    const int error = rp__ib_errno(-1);
    char step[RP_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(step, sizeof step, format, arguments);
    va_end(arguments);

    struct rlimit limit;
    if ((error != ENOMEM && error != EPERM) || getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return rp__fail_errno(error, "%s", step);
    const uint64_t pinned = pinned_bytes();
    if (pinned + bytes + LOCKING_MARGIN <= limit.rlim_cur)
        return rp__fail_errno(error, "%s", step);
    return rp_fail(RP_ERR_LIMIT,
                   "%s: RLIMIT_MEMLOCK is %s, with %s in use; raise it with `ulimit -l unlimited`, "
                   "LimitMEMLOCK=infinity in a systemd unit or --ulimit memlock=-1 for a container",
                   step, rp__size_text(limit.rlim_cur).text, rp__size_text(pinned).text);
}

bool rp__ib_means_no_route(int error)
{
    return error == ETIMEDOUT || error == ENODEV || error == ENXIO ||
           rp_status_from_errno(error) == RP_ERR_UNREACHABLE;
}

rp_status rp__ib_fail_no_route(const rp_device *device, const char *step)
{
    return rp_fail(RP_ERR_UNREACHABLE,
                   "%s: %s has no route to the peer, or its host does not answer; check that it "
                   "can be pinged through the adapter's network interface",
                   step, device->info.name);
}

void rp__ib_released(const rp_device *device, int result, const char *what)
{
    if (result == 0 || atomic_load(&device->lost))
        return;
    RP_LOG(RP_LOG_ERROR, "%s did not release %s: %s", device->info.name, what,
           rp__errno_text(rp__ib_errno(result)).text);
}
