#include <endian.h>
#include <string.h>

#include "kvstore.h"

/* FNV-1a. */
static uint64_t hash(const void *data, size_t length)
{
    uint64_t value = 0xcbf29ce484222325U;

    for (size_t i = 0; i < length; i++)
        value = (value ^ ((const uint8_t *)data)[i]) * 0x100000001b3U;
    return value;
}

static uint64_t checksum_of(const struct record *record)
{
    return htole64(hash(record, offsetof(struct record, checksum)));
}

void record_seal(struct record *record)
{
    record->checksum = checksum_of(record);
}

bool record_is_whole(const struct record *record)
{
    return record->checksum == checksum_of(record);
}

bool record_is_free(const struct record *record)
{
    static const struct record zeros;

    return memcmp(record, &zeros, sizeof(zeros)) == 0;
}

size_t record_slot(const struct record *record, size_t attempt)
{
    return (size_t)((hash(record->key, KEY_MAX) + attempt) % TABLE_SLOTS);
}
