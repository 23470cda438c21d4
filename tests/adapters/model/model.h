/* A model of RDMA adapters, which unmodified programs load as libibverbs, librdmacm and libmlx5.
 *
 * $RP_MODEL_ADAPTERS lists drivers from profiles.c, with commas between. The first adapter has the
 * address 192.0.2.1, the second 192.0.2.2, and so on. The fabric lies inside the process and uses
 * no socket, so both ends of a connection must be in one program, or be clients of one daemon.
 *
 * Work is carried out by the call that makes it possible. There are no timers: a request waits
 * without limit for a receive or for a peer in INIT, and fails at once if the peer is gone. There
 * is no multicast, and pages are not pinned. One lock guards everything. */
#ifndef TESTS_ADAPTERS_MODEL_H
#define TESTS_ADAPTERS_MODEL_H

#include <netinet/in.h>
#include <sys/queue.h>

#include <rdma/rdma_cma.h>

#include "profile.h"

#define MODEL_MTU IBV_MTU_4096
#define MODEL_MTU_BYTES 4096U
#define CQE_DATA_MAX 32U

/* runtime.c */

/* Holds the lock until the function returns. */
#define MODEL_LOCKED __attribute__((cleanup(model_unlock), unused)) const int held = model_lock()
int model_lock(void);
void model_unlock(const int *held);
/* Gives up the lock until model_wake(). False if that took longer than `seconds`. */
bool model_wait(int seconds);
void model_wake(void);
/* For what would crash, corrupt or hang a real provider. */
_Noreturn void model_abort(const char *why);
void *model_alloc(size_t size);
/* Both set errno, and return their kind of failure. */
void *null_with(int error);
int minus_one_with(int error);

/* An async, CQ or connection event. */
struct notice {
    union {
        struct rdma_cm_event cm; /* first, since the caller's pointer to it comes back */
        struct ibv_async_event async;
    };
    uint8_t private_data[UINT8_MAX];
    TAILQ_ENTRY(notice) link;
    void *subject; /* cannot be destroyed between delivery and acknowledgement */
    bool is_async;
};

struct mailbox {
    int fd; /* readable while a notice waits */
    TAILQ_HEAD(notice_list, notice) waiting;
};

int mailbox_open(struct mailbox *box);
struct notice *mailbox_post(struct mailbox *box, void *subject);
/* Blocks unless the descriptor is non-blocking. Null, with errno set, if there is none. */
struct notice *mailbox_take(struct mailbox *box);
/* Moves a subject's waiting notices, or drops them if `to` is null. */
void mailbox_move(struct mailbox *from, struct mailbox *to, const void *subject);
/* Waits until those that were delivered have been acknowledged. */
void notices_await(const void *subject);
/* Drops a subject's waiting notices, and waits for the rest to be acknowledged. */
void mailbox_forget(struct mailbox *box, const void *subject);
void notice_acknowledge(struct notice *notice);
struct notice *notice_delivered(const void *subject, bool is_async);

/* device.c */

struct adapter {
    struct ibv_device verbs;
    const struct profile *profile;
    struct in_addr ip;
    union ibv_gid gid;
    uint8_t gid_index;
    uint16_t lid;
    struct ibv_context *cm_context;
};

/* Null past the last one. */
struct adapter *adapter_at(int index);
struct adapter *adapter_of(const struct ibv_context *context);
const struct profile *profile_of(const struct ibv_context *context);
bool is_iwarp(const struct ibv_context *context);
/* Whether a path from an adapter is well formed, and whether it leads to one. */
bool path_is_valid(const struct adapter *from, const struct ibv_ah_attr *path);
bool path_leads_to(const struct ibv_ah_attr *path, const struct adapter *to);
void async_raise(struct ibv_context *context, enum ibv_event_type type, void *element);
void async_forget(struct ibv_context *context, const void *element);

struct address_handle {
    struct ibv_ah verbs;
    struct ibv_ah_attr path;
};

/* memory.c */

/* Where a range lies in this process; null if the key, the PD, the range or a right is wrong. */
uint8_t *memory_local(const struct ibv_pd *pd, const struct ibv_sge *sge, unsigned int rights);
uint8_t *memory_remote(const struct ibv_pd *pd, const struct ibv_sge *sge, unsigned int rights);

/* queues.c */

/* A request, which moves from its work queue to a CQ. */
struct request {
    TAILQ_ENTRY(request) link;
    struct ibv_send_wr wr; /* of a receive, only the id and the SGEs */
    struct ibv_ah_attr path;
    uint8_t *inline_data;
    struct ibv_wc wc;
    struct model_qp *qp;
    struct work_queue *queue;
    uint32_t slots; /* that polling its CQE frees */
    uint32_t cqe_data_length;
    uint8_t cqe_data[CQE_DATA_MAX];
    struct ibv_sge sges[];
};
TAILQ_HEAD(request_list, request);

struct work_queue {
    struct request_list pending;
    uint32_t depth;
    uint32_t max_sge;
    uint32_t used;
    uint32_t unsignaled; /* slots that the next CQE frees */
    uint32_t unpolled_errors;
};

struct model_srq {
    struct ibv_srq verbs;
    struct work_queue receives;
    uint32_t limit;
};

struct model_qp {
    struct ibv_qp verbs;
    LIST_ENTRY(model_qp) link;
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;     /* `qp_state` is the adapter's view */
    enum ibv_qp_state closed_as; /* what ibv_query_qp() says instead of ERR, unless RESET */
    bool scatters;
    struct work_queue sends;
    struct work_queue receives;
    struct rdma_cm_id *stream; /* the iWARP connection */
};
LIST_HEAD(qp_list, model_qp);
extern struct qp_list model_qps;

struct model_qp *qp_find(uint32_t number);
/* Moves the oldest request of a queue to the QP's CQ. */
void qp_complete(struct model_qp *qp, struct work_queue *queue, struct ibv_wc wc, bool solicited);
void qp_flush(struct model_qp *qp, struct work_queue *queue);
/* The adapter's own move to the error state. */
void qp_fail(struct model_qp *qp);
int cq_poll(struct ibv_cq *verbs, int max, struct ibv_wc *wcs);
int cq_arm(struct ibv_cq *verbs, int solicited_only);

/* traffic.c */

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
/* Carries out every request that can go now. */
void traffic_run(void);

/* cm.c */

/* Ends an iWARP connection because one of its QPs has failed or is being destroyed. */
void stream_abort(struct rdma_cm_id *id);

#endif
