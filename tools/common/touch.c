/* These loops take up to half of a measurement, and run twice as long on some CPUs if they straddle
 * a cache line. So every program that is compared links this one copy, at the same alignment. */
#include "touch.h"

#include <string.h>

#define ALIGNED __attribute__((aligned(64), noinline))

ALIGNED void touch_write(uint8_t *data, size_t size, uint64_t message)
{
    const uint64_t value = message + 1;
    size_t offset = 0;

    for (; size - offset >= sizeof(value); offset += sizeof(value))
        memcpy(data + offset, &value, sizeof(value));
    for (; offset < size; offset++)
        data[offset] = (uint8_t)value;
}

ALIGNED bool touch_read(const uint8_t *data, size_t size, uint64_t message)
{
    const uint64_t value = message + 1;
    uint64_t sum = 0;
    size_t offset = 0;

    for (uint64_t word; size - offset >= sizeof(word); offset += sizeof(word)) {
        memcpy(&word, data + offset, sizeof(word));
        sum += word;
    }
    for (; offset < size; offset++)
        sum += data[offset];
    return sum == value * (size / sizeof(value)) + (uint8_t)value * (size % sizeof(value));
}
