/* The one place where core names the folders above it: the backends, fault injection and the
 * checking mode. */
#include "core/backend.h"

#include "ib/backend.h"
#include "proxy/client/backend.h"
#include "soft/backend.h"
#include "soft/check/check.h"
#include "soft/fault/fault.h"

#ifndef RP_WITH_IB
static int list_no_adapters(rp_device_entry *entries, int max)
{
    (void)entries;
    (void)max;
    return rp_fail(RP_ERR_UNSUPPORTED,
                   "this build has no verbs backend; install libibverbs-dev and "
                   "librdmacm-dev, and build with -DRDMAPROXY_WITH_IB=ON");
}

static bool claims_nothing(const char *device_name)
{
    (void)device_name;
    return false;
}

const struct rp__backend rp__ib_backend = {
    .name = "ib", .list = list_no_adapters, .claims = claims_nothing};
#endif

/* Weak, so that a test can link a list of its own. */
__attribute__((weak)) const struct rp__backend *const rp__backends[] = {
    &rp__ib_backend,    &rp__shm_backend, &rp__scif_backend,
    &rp__proxy_backend, &rp__tcp_backend, NULL,
};

const struct rp__fault_hooks rp__faults = {
    .attach = rp__fault_attach,
    .detach = rp__fault_detach,
    .amend_entry = rp__fault_amend_entry,
    .screen_create = rp__fault_screen_create,
    .follow_setting = rp__fault_follow_setting,
};

rp_status (*const rp__attach_checker)(rp_device *device) = rp__check_attach;

static rp_status judge_setting(enum rp__setting setting, const char *text)
{
    if (setting == RP__SETTING_FAULTS)
        return rp__fault_check_setting(text);
    return setting == RP__SETTING_CHECK_IGNORE ? rp__check_judge_ignored(text) : RP_OK;
}

rp_status (*const rp__judge_setting)(enum rp__setting setting, const char *text) = judge_setting;
