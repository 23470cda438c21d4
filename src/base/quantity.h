/* Numbers, sizes and times as people write them. */
#ifndef RP_BASE_QUANTITY_H
#define RP_BASE_QUANTITY_H

#include "base/text.h"

enum rp__measure {
    RP__MEASURE_NUMBER,   /* decimal, or hexadecimal after 0x */
    RP__MEASURE_BYTES,    /* "4096", "64K", "1.5 GiB" */
    RP__MEASURE_NS,       /* "50us", "1.5 s"; only 0 needs no unit */
    RP__MEASURE_FRACTION, /* "0.01" or "1%", in parts of RP__FRACTION_ONE */
};

#define RP__FRACTION_ONE UINT64_C(1000000000)

/* False if it is malformed, does not fit in 64 bits, or is not a whole number of the base unit. */
bool rp__quantity_parse(enum rp__measure measure, struct rp__span text, uint64_t *value);
/* In the largest unit that divides it. */
void rp__quantity_write(struct rp__writer *writer, enum rp__measure measure, uint64_t value);

#endif
