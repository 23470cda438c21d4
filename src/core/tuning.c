/* The defaults and ranges of rp_qp_tuning. */
#include "base/api.h"
#include "config/settings.h"
#include "core/device.h"
#include "core/qp.h"

#define RETRIES_MAX 7
#define RNR_RETRIES_MAX 6
#define RNR_DELAY_MAX_US 655360
#define DEFAULT_READS_IN_FLIGHT 16
#define MTU_MIN 256
#define MTU_MAX 4096

#define OVERLAY(field) tuning->field = change->field != 0 ? change->field : tuning->field

bool rp__mtu_valid(uint32_t mtu)
{
    return mtu >= MTU_MIN && mtu <= MTU_MAX && (mtu & (mtu - 1)) == 0;
}

static uint32_t setting_in_us(enum rp__setting setting, uint32_t most)
{
    const uint64_t us = (rp__setting(setting) + RP__NS_PER_US - 1) / RP__NS_PER_US;
    return (uint32_t)RP__MIN(RP__MAX(us, 1), most);
}

rp_qp_tuning rp__tuning_defaults(const rp_device *device)
{
    return (rp_qp_tuning){
        .ack_timeout_us = setting_in_us(RP__SETTING_ACK_TIMEOUT, UINT32_MAX),
        .retries = RETRIES_MAX,
        .rnr_delay_us = setting_in_us(RP__SETTING_RNR_DELAY, RNR_DELAY_MAX_US),
        .rnr_retries = RNR_RETRIES_MAX,
        .reads_in_flight = RP__MIN(DEFAULT_READS_IN_FLIGHT, device->info.max_reads_in_flight),
        .mtu = MTU_MAX,
    };
}

static rp_status check_retries(const char *field, int32_t count, int32_t least, int32_t most)
{
    if (count < least || count > most)
        return rp_fail(count > most ? RP_ERR_LIMIT : RP_ERR_INVALID,
                       "tuning.%s is %d; use 1 to %d%s", field, count, most,
                       least == RP_RETRY_FOREVER ? ", RP_RETRY_NONE or RP_RETRY_FOREVER"
                                                 : " or RP_RETRY_NONE");
    return RP_OK;
}

static rp_status check_tuning(const rp_device *device, const rp_qp_tuning *tuning)
{
    if (!rp__all_zero(tuning->reserved, sizeof(tuning->reserved)))
        return rp_fail(RP_ERR_INVALID, "tuning.reserved must be zero");
    RP__TRY(check_retries("retries", tuning->retries, RP_RETRY_NONE, RETRIES_MAX));
    RP__TRY(check_retries("rnr_retries", tuning->rnr_retries, RP_RETRY_FOREVER, RNR_RETRIES_MAX));
    if (tuning->mtu != 0 && !rp__mtu_valid(tuning->mtu))
        return rp_fail(RP_ERR_INVALID, "tuning.mtu is %u; use 256, 512, 1024, 2048 or 4096",
                       tuning->mtu);
    if (tuning->deny_access != RP_DENY_NOTHING && (tuning->deny_access & ~RP__REMOTE_ACCESS) != 0)
        return rp_fail(RP_ERR_INVALID,
                       "tuning.deny_access is 0x%x; use RP_ACCESS_REMOTE_ bits or RP_DENY_NOTHING",
                       tuning->deny_access);
    RP__TRY(rp__device_check_limit(device, "tuning.rnr_delay_us", tuning->rnr_delay_us,
                                   RNR_DELAY_MAX_US));
    return rp__device_check_limit(device, "tuning.reads_in_flight", tuning->reads_in_flight,
                                  device->info.max_reads_in_flight);
}

rp_status rp__tuning_overlay(const rp_device *device, rp_qp_tuning *tuning,
                             const rp_qp_tuning *change)
{
    RP__TRY(check_tuning(device, change));
    OVERLAY(ack_timeout_us);
    OVERLAY(retries);
    OVERLAY(rnr_delay_us);
    OVERLAY(rnr_retries);
    OVERLAY(reads_in_flight);
    OVERLAY(mtu);
    OVERLAY(deny_access);
    tuning->deny_access &= RP__REMOTE_ACCESS;
    return RP_OK;
}
