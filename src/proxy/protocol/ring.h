/* The memory that a client shares with the daemon: one ring of posts, one of completions, and the
 * words by which each wakes the other.
 *
 * It lives in the daemon, so that the daemon never maps a card's memory. Apart from `wakes`, every
 * word has one writer. An entry takes one or more cells; its first cell's header is stored last, so
 * a small entry crosses in one cache line. Readers work on a private copy.
 *
 * Sleeping is Dekker's handshake: one side stores that it waits, the other stores its news, and
 * each makes a full fence before it loads what the other stored. At least one sees the other. */
#ifndef RP_PROXY_PROTOCOL_RING_H
#define RP_PROXY_PROTOCOL_RING_H

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>

#include <rdmaproxy/work.h>

#include "base/util.h"
#include "link/link.h"

#define RP__RING_CELLS 1024U
#define RP__CELL_WORDS 7U
#define RP__CELL_BYTES (RP__CELL_WORDS * sizeof(uint64_t))
/* Positions wrap within two laps of the start, so that every test run passes that point. */
#define RP__RING_START (0U - 2 * RP__RING_CELLS)

#define RP__PROXY_INLINE_MAX 1024U
#define RP__PROXY_CQS_MAX 4096U

struct rp__cell {
    alignas(RP__CACHE_LINE) _Atomic uint64_t header; /* position + 1, type << 32, length << 48 */
    _Atomic uint64_t words[RP__CELL_WORDS];
};

struct rp__ring {
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t consumed; /* counted from RP__RING_START */
    alignas(2 * RP__CACHE_LINE) struct rp__cell cells[RP__RING_CELLS];
};

/* How the client wants to be told of a CQ's completions. */
struct rp__proxy_cq_waits {
    alignas(16) _Atomic uint32_t by_message; /* for as long as this is not 0 */
    _Atomic uint32_t by_futex;               /* once, for each change; on coherent links only */
    _Atomic uint32_t wakes;                  /* the futex */
};

struct rp__proxy_shared {
    /* The daemon writes these. `sleep_sequence` is odd while it sleeps and needs a doorbell. */
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t sleep_sequence;
    _Atomic uint32_t daemon_needs_room;
    _Atomic uint32_t daemon_cpu; /* from rp__cpu_mark(), as is `client_cpu`; both are hints */
    /* The client writes these. The daemon sends no wake-up until the last has been seen. */
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t wakeups_seen;
    _Atomic uint32_t client_needs_room;
    _Atomic uint32_t client_cpu;
    struct rp__ring posts;
    struct rp__ring completions;
    struct rp__proxy_cq_waits cq_waits[RP__PROXY_CQS_MAX]; /* by the CQ's index */
};

enum rp__entry_type {
    RP__ENTRY_SEND = 1,
    RP__ENTRY_RECV,
    RP__ENTRY_SRQ_RECV,
    RP__ENTRY_UNSOLICIT, /* the CQ named as `queue` is armed for any completion again */
    RP__ENTRY_COMPLETION,
};

/* The entry's length tells how many SGEs or inline bytes there are. */
struct rp__proxy_post {
    uint32_t queue;
    uint32_t tag;
    uint16_t opcode;
    uint16_t flags;
    uint32_t imm;
    union {
        struct {
            uint64_t remote_addr;
            uint32_t rkey;
        };
        struct {
            uint32_t ah;
            uint32_t remote_qp;
            uint32_t qkey;
        };
    };
    union {
        rp_sge sges[RP_MAX_SGE];
        uint8_t bytes[RP__PROXY_INLINE_MAX];
        struct {
            rp_sge sge;
            uint64_t operand;
            uint64_t compare;
        } atomic;
    };
};

#define RP__POST_HEAD offsetof(struct rp__proxy_post, sges)
#define RP__POST_ATOMIC_SIZE (RP__POST_HEAD + sizeof(rp_sge) + 2 * sizeof(uint64_t))
#define RP__ENTRY_CELLS_MAX ((sizeof(struct rp__proxy_post) + RP__CELL_BYTES - 1) / RP__CELL_BYTES)

/* The words of an rp_wc that are in use, then the CQ's handle. */
#define RP__COMPLETION_CQ_WORD (RP__CELL_WORDS - 1)
_Static_assert(offsetof(rp_wc, reserved) <= RP__COMPLETION_CQ_WORD * sizeof(uint64_t),
               "a completion fits one cell");

union rp__entry {
    struct rp__proxy_post post;
    rp_wc wc;
    uint64_t words[RP__ENTRY_CELLS_MAX * RP__CELL_WORDS];
};

struct rp__ring_writer {
    struct rp__ring *ring;
    void (*flush)(void); /* null on a coherent link */
    uint32_t position;
    uint32_t room; /* cells known to be free */
};

struct rp__ring_reader {
    struct rp__ring *ring;
    uint32_t position;
};

struct rp__entry_head {
    uint32_t type;
    uint32_t length;
};

enum rp__ring_result { RP__RING_EMPTY, RP__RING_ENTRY, RP__RING_CORRUPT };

static inline struct rp__ring_writer rp__ring_writer(struct rp__ring *ring, void (*flush)(void))
{
    return (struct rp__ring_writer){ring, flush, RP__RING_START, RP__RING_CELLS};
}

static inline struct rp__ring_reader rp__ring_reader(struct rp__ring *ring)
{
    return (struct rp__ring_reader){ring, RP__RING_START};
}

RP__INLINE uint32_t rp__entry_cells(size_t length)
{
    return length <= RP__CELL_BYTES ? 1
                                    : (uint32_t)((length + RP__CELL_BYTES - 1) / RP__CELL_BYTES);
}

RP__INLINE uint32_t rp__ring_consumed(const struct rp__ring *ring)
{
    return atomic_load_explicit(&ring->consumed, memory_order_acquire) + RP__RING_START;
}

/* More than RP__RING_CELLS means that the reader lies. */
RP__INLINE uint32_t rp__ring_unread(const struct rp__ring_writer *writer)
{
    return writer->position - rp__ring_consumed(writer->ring);
}

RP__INLINE bool rp__ring_has_room(struct rp__ring_writer *writer, uint32_t cells)
{
    if (RP__UNLIKELY(writer->room < cells)) {
        const uint32_t unread = rp__ring_unread(writer);
        writer->room = unread > RP__RING_CELLS ? 0 : RP__RING_CELLS - unread;
    }
    return writer->room >= cells;
}

/* Call this when an entry is likely to follow, so that fetching its cache line from the reader's
 * core overlaps with building the entry. */
RP__INLINE void rp__ring_prepare(const struct rp__ring_writer *writer)
{
    if (writer->flush == NULL)
        rp__prefetch_for_write(&writer->ring->cells[writer->position % RP__RING_CELLS]);
}

/* The caller has checked for room. Bytes past `length` in its last word are shared too. */
RP__INLINE void rp__ring_write(struct rp__ring_writer *writer, enum rp__entry_type type,
                               const union rp__entry *entry, size_t length)
{
    struct rp__cell *cells = writer->ring->cells;
    const uint32_t start = writer->position;
    const uint32_t count = rp__entry_cells(length);
    const size_t words = (length + sizeof(uint64_t) - 1) / sizeof(uint64_t);
    /* The reader polls the first cell, so its line is taken last and only once. */
    for (uint32_t i = count; i-- > 0;) {
        struct rp__cell *cell = &cells[(start + i) % RP__RING_CELLS];
        const size_t first = (size_t)i * RP__CELL_WORDS;
        for (size_t word = first; word < words && word < first + RP__CELL_WORDS; word++)
            atomic_store_explicit(&cell->words[word - first], entry->words[word],
                                  memory_order_relaxed);
        if (i != 0)
            atomic_store_explicit(&cell->header, start + i + 1, memory_order_relaxed);
    }
    if (RP__UNLIKELY(writer->flush != NULL))
        writer->flush();
    atomic_store_explicit(&cells[start % RP__RING_CELLS].header,
                          (uint32_t)(start + 1) | (uint64_t)type << 32 | (uint64_t)length << 48,
                          memory_order_release);
    writer->position += count;
    writer->room -= count;
}

RP__INLINE bool rp__ring_has_entry(const struct rp__ring_reader *reader)
{
    const struct rp__cell *cell = &reader->ring->cells[reader->position % RP__RING_CELLS];
    return (uint32_t)atomic_load_explicit(&cell->header, memory_order_relaxed) ==
           (uint32_t)(reader->position + 1);
}

RP__INLINE enum rp__ring_result rp__ring_read(struct rp__ring_reader *reader,
                                              struct rp__entry_head *head, union rp__entry *entry)
{
    const struct rp__cell *cells = reader->ring->cells;
    const uint32_t start = reader->position;
    const uint64_t header =
        atomic_load_explicit(&cells[start % RP__RING_CELLS].header, memory_order_acquire);
    const uint32_t laps_behind = start + 1 - (uint32_t)header;
    if (laps_behind != 0)
        return laps_behind == RP__RING_CELLS || header == 0 ? RP__RING_EMPTY : RP__RING_CORRUPT;
    *head = (struct rp__entry_head){(uint16_t)(header >> 32), (uint16_t)(header >> 48)};
    if (RP__UNLIKELY(head->length > sizeof(struct rp__proxy_post)))
        return RP__RING_CORRUPT;
    const uint32_t count = rp__entry_cells(head->length);
    /* Even an empty entry has a cell, so its first words are always set. */
    for (uint32_t i = 0; i == 0 || i < count; i++) {
        const struct rp__cell *cell = &cells[(start + i) % RP__RING_CELLS];
        for (uint32_t word = 0; word < RP__CELL_WORDS; word++)
            entry->words[i * RP__CELL_WORDS + word] =
                atomic_load_explicit(&cell->words[word], memory_order_relaxed);
    }
    reader->position += count;
    return RP__RING_ENTRY;
}

/* Tells the writer that everything read has been dealt with. */
RP__INLINE void rp__ring_release(const struct rp__ring_reader *reader)
{
    atomic_store_explicit(&reader->ring->consumed, reader->position - RP__RING_START,
                          memory_order_release);
}

/* This thread's CPU plus 1, or 0 if unknown. Each side publishes its own, so that the other does
 * not spin on the core that it needs. */
static inline uint32_t rp__cpu_mark(void)
{
    return (uint32_t)(sched_getcpu() + 1);
}

/* The full fence of the handshake. */
RP__INLINE void rp__ring_fence(const struct rp__ring_writer *writer)
{
    if (RP__UNLIKELY(writer->flush != NULL))
        writer->flush();
#ifdef __SANITIZE_THREAD__
    __sync_synchronize(); /* the same fence, in the spelling that GCC's sanitizer accepts */
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

#endif
