/* Batches of scattered reads, as a key-value cache's client makes them. Both libraries' programs
 * read the same places in the same order. */
#ifndef RP_BENCH_SCATTER_H
#define RP_BENCH_SCATTER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define SCATTER_BATCH 256U
#define SCATTER_LEAST (16U << 10)
#define SCATTER_MOST (64U << 10)
#define SCATTER_POOL ((size_t)128 << 20) /* the target's memory, larger than a cache */
#define SCATTER_SINK ((size_t)SCATTER_BATCH * SCATTER_MOST)
#define SCATTER_ALIGNMENT 64U

struct scatter_read {
    uint64_t from; /* in the pool */
    uint64_t to;   /* in the sink */
    uint32_t length;
};

/* Each word of the pool holds its own offset. */
static inline void scatter_fill(uint64_t *pool)
{
    for (size_t i = 0; i < SCATTER_POOL / sizeof(*pool); i++)
        pool[i] = i * sizeof(*pool);
}

/* A multiple of the alignment, from 0 to `most`. */
static inline uint32_t scatter_pick(uint64_t *random, uint64_t most)
{
    *random = *random * UINT64_C(6364136223846793005) + 1;
    return (uint32_t)((*random >> 32) * (most / SCATTER_ALIGNMENT + 1) >> 32) * SCATTER_ALIGNMENT;
}

static inline void scatter_plan(uint64_t *random, struct scatter_read reads[SCATTER_BATCH])
{
    for (size_t i = 0; i < SCATTER_BATCH; i++) {
        reads[i].from = scatter_pick(random, SCATTER_POOL - SCATTER_MOST);
        reads[i].to = i * SCATTER_MOST;
        reads[i].length = SCATTER_LEAST + scatter_pick(random, SCATTER_MOST - SCATTER_LEAST);
    }
}

/* Whether the last word of each read is the right one. */
static inline bool scatter_arrived(const uint8_t *sink,
                                   const struct scatter_read reads[SCATTER_BATCH])
{
    for (size_t i = 0; i < SCATTER_BATCH; i++) {
        uint64_t word;
        const size_t last = reads[i].length - sizeof(word);

        memcpy(&word, sink + reads[i].to + last, sizeof(word));
        if (word != reads[i].from + last)
            return false;
    }
    return true;
}

#endif
