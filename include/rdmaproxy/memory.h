/** @file
 * Protection domains and memory regions.
 */
#ifndef RDMAPROXY_MEMORY_H
#define RDMAPROXY_MEMORY_H

#include <rdmaproxy/status.h>

RP_BEGIN_DECLS

#define RP_ACCESS_LIST(X)                          \
    X(RP_ACCESS_LOCAL_WRITE, 0x1, "local write")   \
    X(RP_ACCESS_REMOTE_WRITE, 0x2, "remote write") \
    X(RP_ACCESS_REMOTE_READ, 0x4, "remote read")   \
    X(RP_ACCESS_REMOTE_ATOMIC, 0x8, "remote atomic")

/** Rights on a region. Local read is implied. Remote write and atomic need local write too. */
typedef enum rp_access { RP_ACCESS_LIST(RP_ENUMERATOR) } rp_access;

/** With the rights: pin nothing, and let the adapter fault pages in as it uses them. The range need
 *  not be mapped yet. It needs RP_CAP_ON_DEMAND. */
#define RP_ACCESS_ON_DEMAND 0x40U
/** With the rights: let the device reorder its accesses, so that only a completion shows that data
 *  has arrived. A device that cannot ignores it. A setting adds it to every region. */
#define RP_ACCESS_RELAXED_ORDERING 0x100000U
/**
 * With the rights, when registering: move the range's pages onto shared memory in place, until the
 * last region on them is destroyed. That allows remote rights through the proxy, and on `shm` lets
 * peers map the memory. Other devices ignore it, and a shared mapping is never moved.
 *
 * No thread's write is lost, and a forked child gets a copy. Moving, moving back and fork() each
 * stop the process's threads briefly with ptrace(2), so calls such as epoll_wait() may fail with
 * EINTR. No asynchronous I/O may be in flight on the pages. Errors: RP_ERR_UNSUPPORTED if threads
 * cannot be stopped, as under a debugger; RP_ERR_BUSY if a device reaches one of the pages through
 * a region without this flag; RP_ERR_BAD_MEMORY for executable pages; RP_ERR_TIMEOUT.
 */
#define RP_ACCESS_MOVE_PAGES 0x40000000U

/** One piece of a local buffer. */
typedef struct rp_sge {
    uint64_t addr;
    uint32_t length;
    uint32_t lkey; /**< Ignored for inline data. */
} rp_sge;

/** Creates a protection domain, which the caller destroys. Control call. Errors: RP_ERR_LIMIT. */
RP_API rp_status rp_pd_create(rp_device *device, rp_pd **pd);

/** Frees a protection domain. Control call. Errors: RP_ERR_BUSY, naming a user. */
RP_API rp_status rp_pd_destroy(rp_pd *pd);

/** The device that a domain belongs to, borrowed. Thread-safe, never blocks or fails. */
RP_API rp_device *rp_pd_device(const rp_pd *pd);

/**
 * Allocates and registers zeroed, page-aligned memory: the fastest kind on every device.
 * `access` is a set of rp_access bits.
 *
 * The region owns the memory, and rp_mr_destroy() frees both. On the software devices and the proxy
 * it is shared memory, so a forked child sees the same bytes and not a copy. Control call.
 * Errors: RP_ERR_ACCESS, RP_ERR_LIMIT, RP_ERR_INVALID for length 0.
 */
RP_API rp_status rp_mr_alloc(rp_pd *pd, size_t length, uint32_t access, rp_mr **mr);

/**
 * Registers any mapped memory, at any alignment. An adapter's driver is also offered a mapping
 * that the CPU cannot read, such as a GPU's memory.
 *
 * The caller keeps it mapped until rp_mr_destroy(). Control call. Errors: as rp_mr_alloc(),
 * RP_ERR_BAD_MEMORY, RP_ERR_UNSUPPORTED for remote rights on memory that peers cannot reach, which
 * is none with RP_CAP_REMOTE_REGISTERED.
 */
RP_API rp_status rp_mr_register(rp_pd *pd, void *addr, size_t length, uint32_t access, rp_mr **mr);

/**
 * As rp_mr_register(), but work requests and peers address the first byte as `iova`, which lies as
 * far into a page as `addr` does. 0 is an address like any other, except that the proxy takes it
 * only for staged memory. Errors: also RP_ERR_UNSUPPORTED without RP_CAP_IOVA.
 */
RP_API rp_status rp_mr_register_iova(rp_pd *pd, void *addr, size_t length, uint64_t iova,
                                     uint32_t access, rp_mr **mr);

/**
 * Maps and registers any range of a memfd that is sealed against shrinking, so that the device
 * works on memory shared with another process. Work requests and peers address its first byte as
 * `iova`, which lies as far into a page as `offset` does; 0 means its address here, and any other
 * value needs RP_CAP_IOVA.
 *
 * The caller keeps `fd`; the region owns the mapping. Control call.
 * Errors: as rp_mr_alloc(), RP_ERR_BAD_MEMORY for a short or unsealed file, RP_ERR_UNSUPPORTED.
 */
RP_API rp_status rp_mr_import(rp_pd *pd, int fd, uint64_t offset, size_t length, uint64_t iova,
                              uint32_t access, rp_mr **mr);

/**
 * Registers a range of a dma-buf, such as memory that a GPU's driver exports. Work requests and
 * peers address its first byte as `iova`, which lies as far into a page as `offset` does. The
 * memory is not mapped here, so rp_mr_data() is null and it cannot be sent inline.
 *
 * The caller keeps `fd`, and may close it. Control call.
 * Errors: as rp_mr_alloc(), RP_ERR_BAD_MEMORY, RP_ERR_UNSUPPORTED without RP_CAP_DMABUF.
 */
RP_API rp_status rp_mr_register_dmabuf(rp_pd *pd, int fd, uint64_t offset, size_t length,
                                       uint64_t iova, uint32_t access, rp_mr **mr);

/**
 * Deregisters and frees a region. Once it succeeds no access lands, even one that was in flight.
 *
 * Thread-safe; waits a bounded time for a peer's copy to end. Errors: RP_ERR_BUSY if a stopped peer
 * is in the middle of one. The keys are then already void, and the call can be repeated.
 */
RP_API rp_status rp_mr_destroy(rp_mr *mr);

/** @name A region's fixed properties. Thread-safe, never block or fail; zero for a null region. */
/** @{ */
RP_API void *rp_mr_data(const rp_mr *mr);    /**< The first byte, in this process. */
RP_API uint64_t rp_mr_addr(const rp_mr *mr); /**< The first byte, for requests and peers. */
RP_API size_t rp_mr_length(const rp_mr *mr); /**< Its length in bytes. */
RP_API uint32_t rp_mr_lkey(const rp_mr *mr); /**< The key for local buffers. */
RP_API uint32_t rp_mr_rkey(const rp_mr *mr); /**< The key to give to peers. */
/** An SGE for part of the region. The range is checked when the SGE is used. */
RP_API rp_sge rp_mr_sge(const rp_mr *mr, size_t offset, uint32_t length);
/** @} */

/** The name of one right, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_access_name(rp_access access);

RP_END_DECLS

#endif
