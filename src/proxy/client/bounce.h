/* Bounce buffers: pools of shared memory that stand in for memory which the daemon cannot reach.
 * Each PD owns two pools, and the device's `lock` guards them. */
#ifndef RP_PROXY_CLIENT_BOUNCE_H
#define RP_PROXY_CLIENT_BOUNCE_H

#include "proxy/client/bitmap.h"
#include "proxy/client/device.h"

/* Pages that the daemon has too. */
struct proxy_memory {
    uint32_t handle;
    uint32_t users;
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
    struct chunk *home;
    struct rp__list extras;
    uint64_t wanted;  /* the size of an extra chunk that a queue waits for */
    uint64_t refused; /* the daemon gave no chunk this large; 0 for no such limit */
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

/* The daemon makes the memory, unless `fd` is a file of it. */
rp_status rp__proxy_memory_create(struct proxy_device *device, uint64_t size, int fd,
                                  struct proxy_memory **created);
void rp__proxy_memory_drop(struct proxy_device *device, struct proxy_memory *memory);
/* Registers `range`, which starts `offset` bytes into `memory`, with the daemon. */
rp_status rp__proxy_bind(const struct proxy_pd *pd, const struct proxy_memory *memory,
                         uint64_t offset, const rp_mr *range, struct rp__proxy_reply *reply);
/* Registers all of `memory`. */
rp_status rp__proxy_bind_mapping(struct proxy_pd *pd, const struct proxy_memory *memory,
                                 uint32_t access, uint32_t *handle, uint32_t *lkey);
rp_status rp__pool_open(struct proxy_pd *pd, struct pool *pool);
void rp__pool_close(struct proxy_pd *pd, struct pool *pool);
/* Makes the extra chunks that queues wait for and, with `trim`, frees those that lie idle. */
void rp__pools_tend(struct proxy_device *device, bool trim);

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
