/* The application's share of `rdmaproxy perf --touch`, which the benchmark's UCX program does too:
 * the sender writes every byte of a message, and the receiver reads every byte. */
#ifndef RP_TOOLS_TOUCH_H
#define RP_TOOLS_TOUCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* How many buffers each direction uses in turn, and so how many messages may be in flight: 128
 * small ones, down to 8 from 64 KiB, and fewer where those would take over 64 MiB. */
static inline uint32_t touch_buffers(size_t size)
{
    uint32_t count = 128;

    while (count > 8 && count * size > (size_t)512 << 10)
        count /= 2;
    while (count > 2 && count * size > (size_t)64 << 20)
        count /= 2;
    return count;
}

void touch_write(uint8_t *data, size_t size, uint64_t message);
/* Whether the data adds up to what touch_write() gave that message. */
bool touch_read(const uint8_t *data, size_t size, uint64_t message);

#endif
