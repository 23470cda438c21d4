/* The rules of librdmacm that its utilities do not show. Both ends are in this process. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>
#include <rdma/rdma_cma.h>

#define PATIENCE_MS 30000
#define REJECT_NO_LISTENER 8
#define REJECT_BY_PROGRAM 28

#define assert_fails(call, error) \
    (errno = 0, assert_int_equal(call, -1), assert_int_equal(errno, error))

static struct rdma_cm_id *listener;
static struct rdma_cm_id *client;
static struct rdma_event_channel *passive;
static struct rdma_event_channel *active;

/* The caller acknowledges it. */
static struct rdma_cm_event *take(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event = NULL;
    assert_int_equal(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, PATIENCE_MS), 1);
    assert_int_equal(rdma_get_cm_event(channel, &event), 0);
    assert_string_equal(rdma_event_str(event->event), rdma_event_str(type));
    return event;
}

/* Only the fields that are not pointers into the event stay valid. */
static struct rdma_cm_event expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event = take(channel, type);
    const struct rdma_cm_event copy = *event;
    assert_int_equal(rdma_ack_cm_event(event), 0);
    return copy;
}

static void create_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr attr = {.cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    assert_int_equal(rdma_create_qp(id, NULL, &attr), 0);
}

static void destroy(struct rdma_cm_id **id)
{
    if (*id != NULL)
        rdma_destroy_ep(*id);
    *id = NULL;
}

static void create_listener(struct sockaddr *address)
{
    assert_int_equal(rdma_create_id(passive, &listener, &listener, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_bind_addr(listener, address), 0);
    assert_int_equal(rdma_listen(listener, 0), 0);
}

static void create_client(struct sockaddr *destination)
{
    assert_int_equal(rdma_create_id(active, &client, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_resolve_addr(client, NULL, destination, 1000), 0);
    expect(active, RDMA_CM_EVENT_ADDR_RESOLVED);
    assert_int_equal(rdma_resolve_route(client, 1000), 0);
    expect(active, RDMA_CM_EVENT_ROUTE_RESOLVED);
    create_qp(client);
}

static int set_up(void **state)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    (void)state;
    assert_non_null(passive = rdma_create_event_channel());
    assert_non_null(active = rdma_create_event_channel());
    create_listener((struct sockaddr *)&loopback);
    create_client(rdma_get_local_addr(listener));
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    destroy(&client);
    destroy(&listener);
    rdma_destroy_event_channel(active);
    rdma_destroy_event_channel(passive);
    return 0;
}

static struct rdma_conn_param saying(const char text[4])
{
    return (struct rdma_conn_param){.private_data = text, .private_data_len = 4, .retry_count = 7};
}

static void a_connection_from_request_to_timewait(void **state)
{
    struct rdma_conn_param param = saying("ask");
    (void)state;
    assert_int_equal(rdma_connect(client, &param), 0);
    struct rdma_cm_event *event = take(passive, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *server = event->id;
    assert_ptr_equal(event->listen_id, listener);
    assert_ptr_equal(server->context, &listener);
    assert_string_equal(event->param.conn.private_data, "ask");
    rdma_ack_cm_event(event);
    create_qp(server);
    param = saying("yes");
    assert_int_equal(rdma_accept(server, &param), 0);
    event = take(active, RDMA_CM_EVENT_ESTABLISHED);
    assert_string_equal(event->param.conn.private_data, "yes");
    rdma_ack_cm_event(event);
    expect(passive, RDMA_CM_EVENT_ESTABLISHED);
    assert_int_equal(rdma_get_dst_port(server), rdma_get_src_port(client));
    assert_int_equal(rdma_disconnect(client), 0);
    expect(active, RDMA_CM_EVENT_DISCONNECTED);
    expect(passive, RDMA_CM_EVENT_DISCONNECTED);
    assert_int_equal(rdma_disconnect(server), 0);
    expect(active, RDMA_CM_EVENT_TIMEWAIT_EXIT);
    expect(passive, RDMA_CM_EVENT_TIMEWAIT_EXIT);
    destroy(&server);
}

static void move_qp(struct rdma_cm_id *id, struct ibv_qp *qp)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask = 0;
        assert_int_equal(rdma_init_qp_attr(id, &attr, &mask), 0);
        assert_int_equal(ibv_modify_qp(qp, &attr, mask), 0);
    }
}

static void a_qp_of_the_programs_own_meets_a_managed_one(void **state)
{
    struct ibv_cq *cq = ibv_create_cq(client->verbs, 4, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    struct ibv_qp *qp = ibv_create_qp(client->pd, &init);
    struct rdma_conn_param param = {
        .responder_resources = 2, .initiator_depth = 3, .retry_count = 5, .qp_num = qp->qp_num};
    struct ibv_send_wr *bad;
    struct ibv_wc wc;
    (void)state;
    rdma_destroy_qp(client);
    assert_fails(rdma_establish(client), EINVAL);
    assert_int_equal(rdma_connect(client, &param), 0);
    const struct rdma_cm_event request = expect(passive, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *server = request.id;
    assert_int_equal(request.param.conn.responder_resources, 3);
    assert_int_equal(request.param.conn.initiator_depth, 2);
    assert_int_equal(request.param.conn.retry_count, 5);
    assert_int_equal(request.param.conn.qp_num, qp->qp_num);
    create_qp(server);
    assert_int_equal(rdma_accept(server, NULL), 0);
    expect(active, RDMA_CM_EVENT_CONNECT_RESPONSE);
    move_qp(client, qp);
    assert_int_equal(rdma_establish(client), 0);
    expect(passive, RDMA_CM_EVENT_ESTABLISHED);
    assert_int_equal(ibv_post_send(qp, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, &bad),
                     0);
    while (ibv_poll_cq(cq, 1, &wc) == 0)
        usleep(1000);
    assert_int_equal(wc.status, IBV_WC_SUCCESS);
    destroy(&server);
    expect(active, RDMA_CM_EVENT_DISCONNECTED);
    assert_int_equal(ibv_destroy_qp(qp), 0);
    assert_int_equal(ibv_destroy_cq(cq), 0);
}

static void a_rejection_carries_its_data(void **state)
{
    (void)state;
    assert_int_equal(rdma_connect(client, NULL), 0);
    struct rdma_cm_id *server = expect(passive, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    assert_int_equal(rdma_reject(server, "no", 3), 0);
    assert_fails(rdma_accept(server, NULL), EINVAL);
    struct rdma_cm_event *event = take(active, RDMA_CM_EVENT_REJECTED);
    assert_int_equal(event->status, REJECT_BY_PROGRAM);
    assert_string_equal(event->param.conn.private_data, "no");
    rdma_ack_cm_event(event);
    destroy(&server);
}

static void a_missing_listener_is_an_event(void **state)
{
    (void)state;
    destroy(&listener);
    assert_int_equal(rdma_connect(client, NULL), 0);
    assert_int_equal(expect(active, RDMA_CM_EVENT_REJECTED).status, REJECT_NO_LISTENER);
}

static void accept_client(struct rdma_cm_id **server, struct rdma_conn_param *param)
{
    *server = expect(passive, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    create_qp(*server);
    assert_int_equal(rdma_accept(*server, param), 0);
    expect(active, RDMA_CM_EVENT_ESTABLISHED);
    expect(passive, RDMA_CM_EVENT_ESTABLISHED);
}

/* As perftest's server does, on a slow machine. */
static void a_server_may_take_its_time_to_listen_again(void **state)
{
    struct sockaddr_storage address = listener->route.addr.src_storage;
    struct rdma_cm_id *first = client;
    struct rdma_cm_id *servers[2];
    (void)state;
    assert_int_equal(rdma_connect(first, NULL), 0);
    accept_client(&servers[0], NULL);
    destroy(&listener);
    create_client((struct sockaddr *)&address);
    assert_int_equal(rdma_connect(client, NULL), 0);
    usleep(400000);
    create_listener((struct sockaddr *)&address);
    accept_client(&servers[1], NULL);
    destroy(&servers[0]);
    destroy(&servers[1]);
    destroy(&first);
}

static void accepting_without_responder_resources_refuses_reads(void **state)
{
    struct rdma_cm_id *server;
    struct ibv_send_wr *bad;
    struct ibv_wc wc;
    (void)state;
    assert_int_equal(rdma_connect(client, NULL), 0);
    accept_client(&server, &(struct rdma_conn_param){0});
    assert_int_equal(ibv_post_send(client->qp,
                                   &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ,
                                                         .send_flags = IBV_SEND_SIGNALED},
                                   &bad),
                     0);
    while (ibv_poll_cq(client->send_cq, 1, &wc) == 0)
        usleep(1000);
    assert_int_equal(wc.status, IBV_WC_REM_INV_REQ_ERR);
    destroy(&server);
}

static void await_request(void)
{
    assert_int_equal(rdma_connect(client, NULL), 0);
    assert_int_equal(poll(&(struct pollfd){passive->fd, POLLIN, 0}, 1, PATIENCE_MS), 1);
}

static void destroying_a_listener_rejects_its_queued_requests(void **state)
{
    (void)state;
    await_request();
    destroy(&listener);
    expect(active, RDMA_CM_EVENT_REJECTED);
}

static void migrating_takes_queued_events_along(void **state)
{
    struct rdma_cm_event *event;
    (void)state;
    await_request();
    assert_int_equal(rdma_migrate_id(listener, active), 0);
    assert_int_equal(fcntl(passive->fd, F_SETFL, O_NONBLOCK), 0);
    assert_fails(rdma_get_cm_event(passive, &event), EAGAIN);
    struct rdma_cm_id *server = expect(active, RDMA_CM_EVENT_CONNECT_REQUEST).id;
    assert_ptr_equal(server->channel, active);
    destroy(&server);
}

static void wrong_calls_are_refused(void **state)
{
    struct rdma_cm_id *id;
    (void)state;
    assert_int_equal(rdma_create_id(active, &id, NULL, RDMA_PS_TCP), 0);
    assert_fails(rdma_connect(id, NULL), EINVAL);
    assert_fails(rdma_resolve_route(id, 0), EINVAL);
    assert_fails(rdma_disconnect(id), EINVAL);
    assert_fails(rdma_bind_addr(id, rdma_get_local_addr(listener)), EADDRINUSE);
    assert_fails(rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_UNIX}), EAFNOSUPPORT);
    assert_int_equal(rdma_destroy_id(id), 0);
    assert_fails(rdma_destroy_id(id), EINVAL);
    assert_fails(rdma_ack_cm_event(&(struct rdma_cm_event){0}), EINVAL);
}

static void *wait_for_event(void *channel)
{
    struct rdma_cm_event *event;
    return rdma_get_cm_event(channel, &event) != 0 && errno == EINVAL ? channel : NULL;
}

/* The thread may instead come too late, and find the handle stale. */
static void a_thread_stays_waiting_on_a_destroyed_channel(void **state)
{
    struct rdma_event_channel *channel = rdma_create_event_channel();
    pthread_t thread;
    void *result = NULL;
    (void)state;
    assert_int_equal(pthread_create(&thread, NULL, wait_for_event, channel), 0);
    usleep(20000);
    rdma_destroy_event_channel(channel);
    usleep(20000);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    assert_non_null(result);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(a_connection_from_request_to_timewait),
        TEST(a_qp_of_the_programs_own_meets_a_managed_one),
        TEST(a_rejection_carries_its_data),
        TEST(a_missing_listener_is_an_event),
        TEST(a_server_may_take_its_time_to_listen_again),
        TEST(accepting_without_responder_resources_refuses_reads),
        TEST(destroying_a_listener_rejects_its_queued_requests),
        TEST(migrating_takes_queued_events_along),
        TEST(wrong_calls_are_refused),
        TEST(a_thread_stays_waiting_on_a_destroyed_channel),
    };
    setenv("RDMAPROXY_DEVICE", "shm", 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
