/* Regions of each kind of memory, on either side, filled with bytes that tell where they came from.
 */
#ifndef RP_TESTS_BUFFER_H
#define RP_TESTS_BUFFER_H

#include "support/side.h"

#define BUFFER_STACK_SIZE (512 * KIB)
#define ACCESS_REMOTE (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_ATOMIC)
#define ACCESS_ALL (RP_ACCESS_LOCAL_WRITE | ACCESS_REMOTE)

enum memory_kind {
    MEMORY_ALLOCATED, /* rp_mr_alloc() */
    MEMORY_HEAP,
    MEMORY_STACK,
    MEMORY_FILE,      /* a shared mapping */
    MEMORY_UNALIGNED, /* an odd address just before a page boundary */
    MEMORY_IMPORTED,  /* rp_mr_import(), at an address of its own */
};

struct buffer {
    struct side *side;
    rp_mr *mr;
    uint8_t *data; /* on its side */
    uint64_t addr;
    size_t length;
    uint32_t lkey;
    uint32_t rkey;
    uint32_t pattern; /* which bytes it was filled with */
};

/* Lasts until the case ends. Skips the case if the device cannot offer such a region, except that
 * it leaves out the atomic right on a device without atomics. */
struct buffer buffer_create(struct side *side, rp_pd *pd, enum memory_kind kind, size_t length,
                            uint32_t access);
/* Memory other than MEMORY_ALLOCATED and MEMORY_IMPORTED can still be examined afterwards. */
void buffer_deregister(const struct buffer *buffer);
/* Gives the whole buffer a new pattern. */
void buffer_refill(struct buffer *buffer);

rp_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length);
/* The first offset from `offset` on that suits an atomic. */
size_t buffer_aligned(const struct buffer *buffer, size_t offset);
void buffer_read(const struct buffer *buffer, size_t offset, void *bytes, size_t length);
uint64_t buffer_load(const struct buffer *buffer, size_t offset);
void buffer_store(const struct buffer *buffer, size_t offset, uint64_t value);

/* Whether the buffer starts with these bytes, going by a checksum. */
bool buffer_equals(const struct buffer *buffer, const uint8_t *bytes, size_t length);
/* Whether part of `to` holds what part of `from` was filled with. */
bool buffer_holds(const struct buffer *to, size_t to_offset, const struct buffer *from,
                  size_t from_offset, size_t length);
void expect_copied_at(struct where where, const struct buffer *to, size_t to_offset,
                      const struct buffer *from, size_t from_offset, size_t length);
void expect_intact_around_at(struct where where, const struct buffer *buffer, size_t offset,
                             size_t length);
#define expect_copied(...) expect_copied_at(HERE, __VA_ARGS__)
/* Nothing has changed outside the given part, or anywhere. */
#define expect_intact_around(...) expect_intact_around_at(HERE, __VA_ARGS__)
#define expect_intact(buffer) expect_intact_around_at(HERE, buffer, 0, 0)

/* A memfd that rp_mr_import() takes. */
int sealed_memfd(size_t length);

/* For suite.c and side.c. */
struct backing;
void buffer_lend_stack(uint8_t *stack);
void buffer_free_memory(struct backing *backing);

/* Whether the device under test has a capability, and a skip that names it if not. */
bool side_has(rp_cap cap);
void skip_without(rp_cap cap);

#endif
