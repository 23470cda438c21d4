/* A stand-in for libibverbs and librdmacm, built as a shared library with their names.
 *
 * It has two adapters, "fake0" and "fake1", moves no data, and does what the test scripts. It also
 * notes where real ones would refuse or hang: a wrong attribute mask, a destroy with events
 * unacknowledged or objects left. Hold fake_lock() to touch `fake` while a device is open, unless
 * only the calling thread's own calls look at the field. */
#ifndef TESTS_UNIT_IB_FAKE_H
#define TESTS_UNIT_IB_FAKE_H

#include <stdbool.h>

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#define FAKE_ADAPTERS 2
#define FAKE_PORTS 2
#define FAKE_GIDS 16
#define FAKE_QUEUE_MAX 256
/* Vendor numbers. */
#define FAKE_SOFT_ROCE 0xffffffU
#define FAKE_SIW 0x626d74U
#define FAKE_IRDMA 0x8086U
#define FAKE_BNXT_RE 0x14e4U
#define FAKE_CXGB4 0x1425U
#define FAKE_HFI1 0x1175U
#define FAKE_EFA 0x1d0fU
#define FAKE_HNS 0x19e5U
#define FAKE_PEER_QP 0x4242U
#define FAKE_PEER_PSN 0x111111U
#define FAKE_OWN_PSN 0x222222U

/* How a provider reports an errno from a call that returns an int. */
enum fake_sign { FAKE_POSITIVE, FAKE_NEGATIVE, FAKE_MINUS_ONE };

struct fake_queue {
    uint64_t ids[FAKE_QUEUE_MAX];
    uint32_t count;
    uint32_t capacity;
};

struct fake_qp {
    struct ibv_qp verbs;
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr; /* what the changes so far add up to */
    struct fake_queue sends;
    struct fake_queue receives;
    int groups;
    bool scatters_to_cqe;
};

struct fake_srq {
    struct ibv_srq verbs;
    struct fake_queue receives;
    uint32_t limit;
};

struct fake_cq {
    struct ibv_cq verbs;
    struct ibv_wc entries[FAKE_QUEUE_MAX];
    int count;
    int vector;
    int unacknowledged;
    bool armed;
    bool solicited_only;
};

/* What the peer, or the kernel, does next. */
struct fake_reply {
    bool silent;
    enum rdma_cm_event_type type;
    int status;
    const char *data;
    uint8_t reads;
};

struct fake {
    /* The machine. */
    int adapter_count;
    const char *files; /* the paths that exist, each followed by a space */
    enum ibv_fork_status fork_status;
    enum ibv_transport_type transport;
    struct ibv_device_attr device;
    struct ibv_port_attr ports[FAKE_PORTS + 1];
    struct ibv_gid_entry gids[FAKE_GIDS];
    int gid_count;
    uint32_t max_inline;
    bool can_resize;
    bool is_mlx5;
    bool takes_dmabuf;
    struct ibv_odp_caps odp;
    uint32_t active_speed_ex;
    bool keeps_errno;    /* when it refuses an inline size */
    int late_post_error; /* what a post to a failed QP gives */
    int listing_ms;      /* how long ibv_get_device_list takes, if it is to be slow and counted */
    enum fake_sign sign;
    bool holds_work;    /* a failed QP does not flush until fake_flush() */
    bool discards_work; /* queues never fill */
    bool gone;          /* the driver has taken the context back, and releases fail with EIO */

    /* The network. */
    int routed_adapter; /* where an address leads, unless a source is given */
    int source_adapter; /* where a source address leads */
    enum ibv_mtu route_mtu;
    struct fake_reply on_resolve;
    struct fake_reply on_connect[8]; /* one for each request, in turn */
    struct fake_reply on_accept;

    /* What the library did. */
    int live; /* objects of any kind */
    int live_ids;
    int allocations;
    int listings_begun;
    int listings_ended;
    char complaint[200];
    struct fake_qp *qp; /* the latest of each kind */
    struct fake_cq *cq;
    struct fake_srq *srq;
    struct ibv_context *context;
    struct rdma_cm_id *id; /* the latest that connected, listened or was requested */
    struct ibv_ah_attr ah;
    struct ibv_mr *mr;
    int live_mrs;
    int resizes;
    int waiting; /* calls that fake_hold() is holding */
    int tos;
    uint64_t iova;
    unsigned int access;
    int post_calls;
    struct ibv_send_wr sends[FAKE_QUEUE_MAX]; /* the latest batch */
    struct ibv_recv_wr receives[FAKE_QUEUE_MAX];
    int requests;
    int rejections;
    int disconnects;
    struct sockaddr_storage destination;
    struct rdma_conn_param param; /* of the latest request, acceptance or rejection */
    char data[256];
};

extern struct fake fake;

/* RoCE adapters with one active port, at 10.0.0.1, fd00::1 and fe80::1. */
void fake_reset(void);
void fake_lock(void);
void fake_unlock(void);
int fake_read(const int *counter);
void fake_add_gid(uint32_t index, const char *address, enum ibv_gid_type type);
void fake_use_infiniband(void);

/* The next call of this name fails with `error`. */
void fake_fail(const char *call, int error);
/* The nth call that can fail does, counting from 1 and allocations included. */
void fake_fail_nth(int n, int error);
/* Disarms both, and names the call that failed; null if none did. */
const char *fake_failed_call(void);

/* Calls of this name wait, as if for a peer, until fake_hold(NULL). */
void fake_hold(const char *call);

void fake_complete(struct fake_cq *cq, struct ibv_wc wc);
void fake_flush(struct fake_qp *qp);
void fake_raise(struct ibv_async_event event);
void fake_uevent(const char *text);
void fake_close_uevents(void);
/* Sends a request from `peer` to the latest listener, through an adapter. */
void fake_request(struct rdma_cm_id *listener, const char *peer, int adapter,
                  struct fake_reply with);
void fake_cm_raise(struct rdma_cm_id *id, struct fake_reply reply);
/* Whether librdmacm's own context on the first adapter has been cut loose. */
bool fake_cm_context_released(void);

#endif
