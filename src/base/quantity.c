#include "base/quantity.h"

#include <inttypes.h>

#define KIB UINT64_C(1024)
#define DECIMALS_MAX 9

/* From small to large. Of the spellings of one unit, the first is the one that gets written. */
static const struct unit {
    enum rp__measure measure;
    const char *name;
    uint64_t worth;
} units[] = {
    {RP__MEASURE_NUMBER, "", 1},
    {RP__MEASURE_BYTES, "", 1},
    {RP__MEASURE_BYTES, "B", 1},
    {RP__MEASURE_BYTES, "bytes", 1},
    {RP__MEASURE_BYTES, "KiB", KIB},
    {RP__MEASURE_BYTES, "KB", KIB},
    {RP__MEASURE_BYTES, "K", KIB},
    {RP__MEASURE_BYTES, "MiB", KIB << 10},
    {RP__MEASURE_BYTES, "MB", KIB << 10},
    {RP__MEASURE_BYTES, "M", KIB << 10},
    {RP__MEASURE_BYTES, "GiB", KIB << 20},
    {RP__MEASURE_BYTES, "GB", KIB << 20},
    {RP__MEASURE_BYTES, "G", KIB << 20},
    {RP__MEASURE_BYTES, "TiB", KIB << 30},
    {RP__MEASURE_BYTES, "TB", KIB << 30},
    {RP__MEASURE_BYTES, "T", KIB << 30},
    {RP__MEASURE_NS, "ns", 1},
    {RP__MEASURE_NS, "us", RP__NS_PER_US},
    {RP__MEASURE_NS, "\u00b5s", RP__NS_PER_US},
    {RP__MEASURE_NS, "\u03bcs", RP__NS_PER_US},
    {RP__MEASURE_NS, "ms", RP__NS_PER_MS},
    {RP__MEASURE_NS, "s", RP__NS_PER_S},
    {RP__MEASURE_NS, "sec", RP__NS_PER_S},
    {RP__MEASURE_NS, "min", 60 * RP__NS_PER_S},
    {RP__MEASURE_NS, "h", 3600 * RP__NS_PER_S},
    {RP__MEASURE_FRACTION, "%", RP__FRACTION_ONE / 100},
    {RP__MEASURE_FRACTION, "", RP__FRACTION_ONE},
};

static unsigned digit_value(char c)
{
    if (c >= '0' && c <= '9')
        return (unsigned)(c - '0');
    c |= 'a' - 'A';
    return c >= 'a' && c <= 'f' ? (unsigned)(c - 'a') + 10 : UINT8_MAX;
}

/* Appends the leading digits to `value`. Returns how many there were, or 0 after an overflow. */
static size_t take_digits(struct rp__span *text, unsigned base, uint64_t *value)
{
    size_t count = 0;
    for (; count < text->length && digit_value(text->at[count]) < base; count++) {
        if (__builtin_mul_overflow(*value, base, value) ||
            __builtin_add_overflow(*value, digit_value(text->at[count]), value))
            return 0;
    }
    *text = rp__span_skip(*text, count);
    return count;
}

/* Computes digits * worth / 10^decimals, if that is whole and fits. */
static bool scale(uint64_t digits, size_t decimals, uint64_t worth, uint64_t *value)
{
    static const unsigned factors_of_ten[] = {2, 5};
    for (size_t i = 0; i < 2 * decimals; i++) {
        const unsigned factor = factors_of_ten[i % 2];
        uint64_t *divided = worth % factor == 0 ? &worth : &digits;
        if (*divided % factor != 0)
            return false;
        *divided /= factor;
    }
    return !__builtin_mul_overflow(digits, worth, value);
}

bool rp__quantity_parse(enum rp__measure measure, struct rp__span text, uint64_t *value)
{
    uint64_t digits = 0;
    size_t decimals = 0;
    if (measure <= RP__MEASURE_BYTES && rp__span_take(&text, "0x")) {
        *value = 0;
        return take_digits(&text, 16, value) != 0 && text.length == 0;
    }
    if (take_digits(&text, 10, &digits) == 0)
        return false;
    if (rp__span_take(&text, ".")) {
        decimals = take_digits(&text, 10, &digits);
        if (decimals == 0 || decimals > DECIMALS_MAX)
            return false;
    }
    text = rp__span_trim(text);
    for (const struct unit *unit = units; unit < units + RP__COUNT(units); unit++) {
        /* "1.000" is a thousand to some and one to others, so the base unit takes no point. */
        if (unit->measure == measure && rp__span_is(text, unit->name))
            return (decimals == 0 || unit->worth > 1) &&
                   scale(digits, decimals, unit->worth, value);
    }
    *value = 0;
    return digits == 0 && text.length == 0;
}

void rp__quantity_write(struct rp__writer *writer, enum rp__measure measure, uint64_t value)
{
    const struct unit *best = NULL;
    for (const struct unit *unit = units; value != 0 && unit < units + RP__COUNT(units); unit++) {
        if (unit->measure == measure && value % unit->worth == 0 &&
            (best == NULL || unit->worth > best->worth))
            best = unit;
    }
    rp__write(writer, "%" PRIu64 "%s", best != NULL ? value / best->worth : value,
              best != NULL ? best->name : "");
}
