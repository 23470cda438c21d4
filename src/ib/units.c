/* Real units to and from the codes that InfiniBand packs them in. */
#include "ib/ib.h"

#define ACK_TIMEOUT_UNIT_NS UINT64_C(4096)
#define ACK_TIMEOUT_LAST_CODE 30 /* the first to outlast 32 bits of microseconds */
#define RNR_CODES 32
#define RNR_RETRY_FOREVER 7
#define MTU_UNIT 128U

uint32_t rp__ib_ack_timeout_us(uint8_t code)
{
    const uint64_t us = ((ACK_TIMEOUT_UNIT_NS << code) + RP__NS_PER_US - 1) / RP__NS_PER_US;
    return (uint32_t)RP__MIN(us, UINT32_MAX);
}

/* Never 0, which means "wait for ever". */
uint8_t rp__ib_ack_timeout_code(uint32_t us)
{
    uint8_t code = 1;
    while (code < ACK_TIMEOUT_LAST_CODE && rp__ib_ack_timeout_us(code) < us)
        code++;
    return code;
}

/* 10, 20, 30, 40, 60, 80, 120 us and so on, doubling every two codes. Code 0 follows code 31. */
uint32_t rp__ib_rnr_delay_us(uint8_t code)
{
    const uint32_t step = code == 0 ? RNR_CODES : code;
    if (step == 1)
        return 10;
    return (step % 2 == 0 ? 20U : 30U) << (step / 2 - 1);
}

uint8_t rp__ib_rnr_delay_code(uint32_t us)
{
    for (uint8_t code = 1; code < RNR_CODES; code++)
        if (rp__ib_rnr_delay_us(code) >= us)
            return code;
    return 0;
}

uint8_t rp__ib_retry_code(int32_t retries)
{
    if (retries == RP_RETRY_FOREVER)
        return RNR_RETRY_FOREVER;
    return retries == RP_RETRY_NONE ? 0 : (uint8_t)retries;
}

uint32_t rp__ib_mtu_bytes(enum ibv_mtu code)
{
    return MTU_UNIT << RP__MIN(code, IBV_MTU_4096);
}

/* An MTU is a bound, so this one rounds down. */
enum ibv_mtu rp__ib_mtu_code(uint32_t bytes)
{
    enum ibv_mtu code = IBV_MTU_4096;
    while (code > IBV_MTU_256 && rp__ib_mtu_bytes(code) > bytes)
        code--;
    return code;
}

uint32_t rp__ib_mtu_within(uint32_t mtu, uint32_t bound)
{
    return bound != 0 && bound < mtu ? bound : mtu;
}

uint32_t rp__ib_speed_mbps(uint32_t width, uint32_t speed)
{
    /* Each has one bit set. */
    static const uint32_t lanes[32] = {1, 4, 8, 12, 2};
    static const uint32_t lane_mbps[32] = {2500,  5000,  10000,  10000, 14000,
                                           25000, 50000, 100000, 200000};
    if (width == 0 || speed == 0)
        return 0;
    return lanes[__builtin_ctz(width)] * lane_mbps[__builtin_ctz(speed)];
}
