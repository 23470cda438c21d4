/* Bounce buffers: pools of shared memory that stand in for memory which the daemon cannot reach.
 * Each PD owns two pools, and the device's `lock` guards them. */
#ifndef RP_PROXY_CLIENT_BOUNCE_H
#define RP_PROXY_CLIENT_BOUNCE_H

#include "proxy/client/bitmap.h"
#include "proxy/client/calls.h"

/* Pages that the daemon has too. */
struct proxy_memory {
    uint32_t handle;
    uint32_t users;
    uint64_t size;
    struct proxy_device *device;
    struct rp__link_mapping mapping; /* unused for an imported file */
};

struct chunk {
    struct rp__list node;
    struct proxy_memory *memory;
    uint32_t handle; /* of the daemon's region */
    uint32_t lkey;
    uint32_t shift; /* log2 of a block's size */
    bool idle;      /* unused since the last trim */
    struct rp__bitmap blocks;
};

/* A run of blocks; none if `chunk` is null. */
struct bounce {
    struct chunk *chunk;
    uint32_t first;
    uint32_t count;
};

/* The home chunk has the size that `staging_pool` sets. A queue that has nothing staged and finds
 * no room there may use an extra chunk, so that no message is too long and no queue starves. */
struct pool {
    struct proxy_pd *pd;
    struct chunk *home;
    struct rp__list extras;
    uint64_t wanted;  /* the size of an extra chunk that a queue waits for */
    uint64_t refused; /* the daemon gave no chunk this large; 0 for no such limit */
    struct rp__list wanting_node;
    /* Guarded by the device's mutex. */
    struct chunk *growing; /* the chunk that the daemon is making */
    struct pending_call call;
    struct rp__proxy_failure failure; /* why it did not make the last one */
    struct rp__timer trim_timer;
};

struct proxy_pd {
    rp_pd base;
    uint32_t handle;
    uint32_t receive_keys;
    /* Separate, since receives hold their room for as long as the peer likes. */
    struct pool sends;
    struct pool receives;
};

/* These need the device's mutex, and not its lock. */

/* The daemon makes the memory, unless it is in the file `fd`, from offset `start`. */
rp_status rp__proxy_memory_create(struct proxy_device *device, uint64_t size, int fd,
                                  uint64_t start, struct proxy_memory **created);
void rp__proxy_memory_drop(struct proxy_memory *memory);
/* The call that registers `range`, which starts `offset` bytes into `memory`. */
struct rp__proxy_call rp__proxy_bind_call(const struct proxy_pd *pd,
                                          const struct proxy_memory *memory, uint64_t offset,
                                          const rp_mr *range);
/* The call that registers a chunk of the pool. */
struct rp__proxy_call rp__pool_bind_call(const struct pool *pool, const struct chunk *chunk);

void rp__pool_init(struct pool *pool, struct proxy_pd *pd);
/* Makes the home chunk, if there is none yet. */
rp_status rp__pool_open(struct pool *pool);
void rp__pool_close(struct pool *pool);
/* Starts to make the extra chunks that queues wait for, and does not wait. */
void rp__pools_grow(struct proxy_device *device);
/* Waits until this pool has them, or has been refused. */
void rp__pool_await_growth(struct pool *pool);

/* These need the device's lock. */

bool rp__pool_in_use(const struct pool *pool);
/* `may_grow` lets it use an extra chunk, or ask for one. */
bool rp__bounce_take(struct proxy_device *device, struct pool *pool, uint32_t length, bool may_grow,
                     struct bounce *bounce);
void rp__bounce_give(struct bounce *bounce);
rp_sge rp__bounce_sge(const struct bounce *bounce, uint32_t length);

enum bounce_direction { INTO_BOUNCE, OUT_OF_BOUNCE };

/* Copies between the start of the bounce buffer and the caller's buffers, from `offset` on. */
bool rp__bounce_copy(const struct bounce *bounce, enum bounce_direction direction,
                     struct rp__iov *iov, uint32_t offset, uint32_t length);

#endif
