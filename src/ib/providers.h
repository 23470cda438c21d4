/* What differs between the providers of libibverbs. Keeps no state. */
#ifndef RP_IB_PROVIDERS_H
#define RP_IB_PROVIDERS_H

#include "ib/loader.h"

/* Where a provider departs from what InfiniBand asks of an adapter. */
enum ib_quirk {
    /* A request posted to a QP that has failed is refused, or never completes. */
    IB_LOSES_LATE_SENDS = 0x1,
    IB_LOSES_LATE_RECEIVES = 0x2,
    /* A receive posted to a QP that has failed is flushed by the next ibv_modify_qp(). */
    IB_FLUSHES_ON_MODIFY = 0x4,
    /* A failed QP on an SRQ cannot be relied on to raise LAST_WQE_REACHED. */
    IB_NO_LAST_WQE_EVENT = 0x8,
    /* ibv_poll_cq() copies a short message to its SGE's address, whatever has become of the key. */
    IB_COPIES_IN_POLL = 0x10,
    /* A receive or a read must have an SGE, if only an empty one. */
    IB_NEEDS_AN_SGE = 0x20,
    /* It grants an inline size, but fetches the data by its key. */
    IB_IGNORES_INLINE = 0x40,
    /* A retry count of 7 means no limit, so a dead peer would never be noticed. */
    IB_RETRIES_FOREVER = 0x80,
    /* The device cannot be removed until every context is closed. */
    IB_REMOVAL_WAITS = 0x100,
    /* rdma_connect() makes its TCP connection before it returns. */
    IB_CONNECT_BLOCKS = 0x200,
    /* A rejection arrives as ECONNRESET, and any failed attempt that had an answer flushes the QP.
     */
    IB_REJECTS_WITH_RESET = 0x400,
    /* ibv_post_send() calls write(2), where a thread could be cancelled with its locks held. */
    IB_SENDS_BY_SYSCALL = 0x800,
    /* ibv_post_send() refuses a bad SGE, which should fail in its completion. */
    IB_CHECKS_SENDS_AT_POST = 0x1000,
    /* Every send must be signaled, and none may be solicited or fenced. Needs IB_LOSES_LATE_SENDS.
     */
    IB_SIGNALED_ONLY = 0x2000,
    /* It has no ibv_query_qp(). */
    IB_NO_QP_QUERY = 0x4000,
    /* A send or a write can complete ahead of an earlier read. Needs IB_LOSES_LATE_SENDS. */
    IB_OVERTAKES_READS = 0x8000,
    /* A fenced read fails the QP. It must have no atomics, and serve reads in order. */
    IB_NO_FENCED_READS = 0x10000,
    /* An unsignaled request of a page or more is not copied, so TCP may still read its buffer after
     * a later request has completed. Needs IB_LOSES_LATE_SENDS. */
    IB_LENDS_UNSIGNALED_PAGES = 0x20000,
    /* A post writes to a TCP socket, and raises SIGPIPE if the peer has reset that. */
    IB_RAISES_SIGPIPE = 0x40000,
};

struct ib_provider {
    const char *name;
    uint32_t vendor_id;
    uint32_t quirks;           /* ib_quirk bits */
    uint64_t lacks;            /* rp_cap bits that its attributes would suggest */
    uint64_t adds;             /* rp_cap bits that its transport would rule out */
    uint32_t max_message_size; /* where the driver reports none */
};

/* Never null: an unknown provider is taken to follow InfiniBand's rules. `port` is any port's. */
const struct ib_provider *rp__ib_provider(struct ibv_device *device,
                                          const struct ibv_device_attr *attr,
                                          const struct ibv_port_attr *port);

#endif
