/* A QP with its PD and CQs, on either side, and the calls and checks that tests make on it. */
#ifndef RP_TESTS_END_H
#define RP_TESTS_END_H

#include "support/buffer.h"

#define WORK_BATCH_MAX 32

struct end {
    struct side *side;
    rp_pd *pd;
    rp_cq *send_cq;
    rp_cq *recv_cq;
    rp_srq *srq;
    rp_qp *qp;
    rp_qp_info info; /* as created */
};

/* A request that carries its entries, so that it can travel to the peer. `wr.sges` is ignored. */
struct work {
    rp_send_wr wr;
    rp_sge sges[RP_MAX_SGE + 1];
};

/* Everything made here lasts until the case ends, or until side_release(). */
rp_pd *pd_create(struct side *side);
rp_cq *cq_create(struct side *side, uint32_t depth);
rp_ah *ah_create(const struct end *end, rp_pd *pd, const rp_endpoint *destination);

/* Makes what is null: the PD, and a CQ each for sends and receives. `attr.size` may be zero, and
 * the default `ack_timeout_us` is one that suits a loaded machine. */
struct end end_create(struct side *side, rp_pd *pd, rp_qp_attr attr);

rp_qp_info end_query(const struct end *end);
/* `peer` and `tuning` may be null. */
rp_status end_modify(const struct end *end, rp_qp_state state, const struct end *peer,
                     const rp_qp_tuning *tuning);
rp_status end_drain(const struct end *end);
rp_status end_disconnect(const struct end *end);
rp_conn_info end_connection(const struct end *end);

/* From endpoints. The case is skipped on a device that cannot do that. */
void end_aim(const struct end *end, const struct end *peer);
/* From endpoints if the device can, and otherwise through a listener. */
void ends_connect(const struct end *one, const struct end *other);
/* Through a listener, which it destroys again. Both RP_EVENT_CONNECTED are taken. */
void ends_connect_managed(const struct end *client, const struct end *server);

/* The steps of that. `attr.size` may be zero; `attr.private_data` travels with the call. */
rp_listener *side_listen(struct side *side, char address[RP_ADDRESS_MAX]);
rp_request *side_take_request(struct side *side, rp_listener *listener, rp_conn_info *info);
rp_status side_reject(struct side *side, rp_request *request, const void *data, uint32_t length);
rp_status end_connect(const struct end *end, const char *address, rp_conn_attr attr);
rp_status end_accept(const struct end *end, rp_request *request, rp_conn_attr attr);

/* A signalled request with one entry, and no remote address yet. */
struct work work_create(uint64_t id, rp_opcode opcode, rp_sge sge);
void work_aim(struct work *work, const struct buffer *target, size_t offset);

/* Up to WORK_BATCH_MAX requests in one library call. `posted` may be null. */
rp_status end_post_sends(const struct end *end, const struct work *works, uint32_t count,
                         uint32_t *posted);
/* To the SRQ, if the QP has one. */
rp_status end_post_receive(const struct end *end, uint64_t id, const rp_sge *sges, uint32_t count);
void post_send_at(struct where where, const struct end *end, struct work work);
void post_receive_at(struct where where, const struct end *end, uint64_t id, rp_sge sge);
#define post_send(...) post_send_at(HERE, __VA_ARGS__)
#define post_receive(...) post_receive_at(HERE, __VA_ARGS__)

/* rp_cq_wait() for one completion, and rp_event_wait() for one event of an object. */
int side_wait(struct side *side, rp_cq *cq, rp_wc *wc, int timeout_ms);
bool side_event(struct side *side, rp_event *event, int timeout_ms);

enum queue { QUEUE_SEND, QUEUE_RECEIVE };
rp_wc next_completion_at(struct where where, const struct end *end, enum queue queue);
rp_wc expect_completion_at(struct where where, const struct end *end, enum queue queue, uint64_t id,
                           rp_wc_status status);
void expect_idle_at(struct where where, const struct end *end);
void expect_state_at(struct where where, const struct end *end, rp_qp_state state);
rp_event expect_event_at(struct where where, struct side *side, rp_event_type type);
void expect_no_event_at(struct where where, struct side *side);

#define next_completion(end, queue) next_completion_at(HERE, end, queue)
#define expect_sent(end, id, status) expect_completion_at(HERE, end, QUEUE_SEND, id, status)
#define expect_received(end, id, status) expect_completion_at(HERE, end, QUEUE_RECEIVE, id, status)
/* Neither CQ gets a completion. */
#define expect_idle(end) expect_idle_at(HERE, end)
/* It is in this state, or soon gets there. */
#define expect_state(end, state) expect_state_at(HERE, end, state)
#define expect_event(side, type) expect_event_at(HERE, side, type)
#define expect_no_event(side) expect_no_event_at(HERE, side)

#endif
