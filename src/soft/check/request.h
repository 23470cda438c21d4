/* The buffers of one posted request, from its post until its completion is polled: what they held,
 * who else uses them, and the copies to and from the staging area. rp__check_lock guards it. */
#ifndef RP_SOFT_CHECK_REQUEST_H
#define RP_SOFT_CHECK_REQUEST_H

#include "soft/check/region.h"

struct check_request {
    struct rp__list node;
    const struct rp__object *queue; /* its QP or SRQ */
    struct rp__site *site;
    uint64_t id;
    uint32_t position;    /* in its queue, as the transport counts */
    uint32_t peer_writes; /* its QP's count when it started */
    uint32_t handle;      /* of an SRQ's receive */
    rp_opcode opcode;     /* unless it is a receive */
    bool is_receive;
    bool has_targets;
    bool signaled;
    bool awaits_fetches; /* it is fenced, and sends what an earlier read or atomic brings */
    uint32_t last_fence; /* the position of the latest fenced request, which may be this one */
    union {
        rp_send_wr wr;
        struct {
            rp_bind_wr wr;
            uint32_t key;
            uint32_t lkey; /* since `wr.mr` may be destroyed while the bind is held */
        } bind;
    };
    rp_sge *sges; /* what the transport is given; inline data follows the first */
    uint32_t span_count;
    struct check_span spans[];
};

/* Null if there is no memory. Release it with free(). */
struct check_request *rp__request_alloc(uint32_t max_sge, uint32_t max_inline);

/* Fills in `spans` and `sges`. An SGE that fails its checks is left for the transport to refuse,
 * and one whose memory is gone is reported, and loses its key. */
void rp__request_locate(struct check_request *request, const rp_pd *pd, const rp_sge *sges,
                        uint32_t count);
/* The request has been accepted: reports overlaps, notes its buffers' contents, and poisons the
 * target of a read or an atomic. */
void rp__request_claim(struct check_request *request);
/* In place of those two, for inline data. */
void rp__request_copy_inline(struct check_request *request, const rp_sge *sges, uint32_t count,
                             uint32_t length);
/* A held request is about to start. `unprompted` says that no poll caused that. */
void rp__request_start(struct check_request *request, bool unprompted);

enum check_finish_option {
    CHECK_VERIFY = 1,     /* report buffers that have changed */
    CHECK_UNPROMPTED = 2, /* no poll caused this */
};

/* The request has succeeded: copies `length` bytes to its targets, and releases it. False if its
 * memory is gone, so that it must fail after all. */
bool rp__request_finish(struct check_request *request, uint32_t length, uint32_t options);
/* The request has failed: takes the poison out of its targets, and releases it. */
void rp__request_fail(struct check_request *request);
/* Stops checking its buffers. Finishing it afterwards does nothing. */
void rp__request_release(struct check_request *request);
/* Lets the program reuse its buffers, but still delivers to them if it finishes. */
void rp__request_disclaim(struct check_request *request);

#endif
