/* The defaults and ranges of rp_qp_tuning. It keeps no state and takes no lock. */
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
#define OVERLAY_PATH(field) (change->field == RP_PATH_ZERO ? (tuning->field = 0) : (OVERLAY(field)))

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
        .rnr_retries =
            (device->info.caps & RP_CAP_RNR_RETRY) != 0 ? RNR_RETRIES_MAX : RP_RETRY_NONE,
        .reads_in_flight = RP__MIN(DEFAULT_READS_IN_FLIGHT, device->info.max_reads_in_flight),
        .mtu = MTU_MAX,
        .traffic_class = (int16_t)rp__setting(RP__SETTING_TRAFFIC_CLASS),
        .service_level = (int16_t)rp__setting(RP__SETTING_SERVICE_LEVEL),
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

static rp_status check_path_field(const char *field, int32_t value, int32_t most)
{
    if (value < RP_PATH_ZERO || value > most)
        return rp_fail(RP_ERR_INVALID, "tuning.%s is %d; use 0 to %d, or RP_PATH_ZERO", field,
                       value, most);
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
    RP__TRY(check_path_field("flow_label", tuning->flow_label, RP__FLOW_LABEL_MAX));
    RP__TRY(check_path_field("traffic_class", tuning->traffic_class, UINT8_MAX));
    RP__TRY(check_path_field("service_level", tuning->service_level, RP__SERVICE_LEVEL_MAX));
    RP__TRY(check_path_field("pkey_index", tuning->pkey_index, INT16_MAX));
    if (tuning->first_psn != 0 && tuning->first_psn != RP_PSN(tuning->first_psn))
        return rp_fail(RP_ERR_INVALID, "tuning.first_psn is 0x%x; make it with RP_PSN()",
                       tuning->first_psn);
    if (tuning->first_psn != 0 || tuning->reads_issued != 0)
        RP__TRY(rp__device_check_cap(device, RP_CAP_EXACT));
    RP__TRY(rp__device_check_limit(device, "tuning.reads_issued", tuning->reads_issued,
                                   device->info.max_reads_in_flight));
    if ((tuning->deny_access & RP__REMOTE_ACCESS) != 0)
        RP__TRY(rp__device_check_cap(device, RP_CAP_DENY_ACCESS));
    if (tuning->rnr_retries != 0 && tuning->rnr_retries != RP_RETRY_NONE)
        RP__TRY(rp__device_check_cap(device, RP_CAP_RNR_RETRY));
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
    OVERLAY(reads_issued);
    OVERLAY(first_psn);
    OVERLAY(mtu);
    OVERLAY(deny_access);
    OVERLAY_PATH(flow_label);
    OVERLAY_PATH(traffic_class);
    OVERLAY_PATH(service_level);
    OVERLAY_PATH(pkey_index);
    tuning->deny_access &= RP__REMOTE_ACCESS;
    return RP_OK;
}
