/* Delivers a series of numbers exactly once, although the port fails on the way.
 *
 *     port_failure
 *
 * It injects the failure itself, into the software device, unless RDMAPROXY_FAULTS sets others:
 *
 *     RDMAPROXY_FAULTS='port_down,every=150,for=20ms' port_failure
 *
 * Both ends live in this process to keep the example short. Two hosts would recover the same way.
 */
#include <stdio.h>
#include <stdlib.h>

#include <rdmaproxy/rdmaproxy.h>

enum { NUMBERS = 1000, TIMEOUT_MS = 30000, RECOVERIES_MAX = 100 };
enum { SENDER, RECEIVER };

struct session {
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr; /* one number for each end */
    rp_cq *cq;
    rp_qp *qps[2];
};

static void die(const char *why)
{
    fprintf(stderr, "port_failure: %s\n", why);
    exit(1);
}

static int check(int result)
{
    if (result < 0)
        die(rp_last_error());
    return result;
}

/* Events say that something changed; the port's state says whether it is worth trying again. */
static void await_active_port(rp_device *device)
{
    /* The event that explains a failed request may come a little after its completion. */
    for (int patience_ms = 1000;; patience_ms = 0) {
        rp_port_info port = {.size = sizeof(port)};
        rp_event event;

        check(rp_port_query(device, 0, &port));
        const bool active = port.state == RP_PORT_ACTIVE;
        if (rp_event_wait(rp_device_events(device), &event, active ? patience_ms : TIMEOUT_MS) == 0)
            printf("%s: %s\n", rp_event_type_name(event.type), event.text);
        else if (active)
            return;
        else
            die("the port stays down");
    }
}

/* A QP that has failed stays failed, so each attempt gets new ones. The memory lives on. */
static bool connect_ends(struct session *session)
{
    rp_qp_info ends[2] = {{.size = sizeof(rp_qp_info)}, {.size = sizeof(rp_qp_info)}};

    check(rp_cq_create(session->device, NULL, &session->cq));
    for (int end = SENDER; end <= RECEIVER; end++) {
        const rp_qp_attr attr = {.size = sizeof(attr), .send_cq = session->cq};

        check(rp_qp_create(session->pd, &attr, &session->qps[end]));
        check(rp_qp_query(session->qps[end], &ends[end]));
    }
    return rp_connect_endpoint(session->qps[SENDER], &ends[RECEIVER].local) == RP_OK &&
           rp_connect_endpoint(session->qps[RECEIVER], &ends[SENDER].local) == RP_OK;
}

static void drop_ends(struct session *session)
{
    check(rp_qp_destroy(session->qps[SENDER]));
    check(rp_qp_destroy(session->qps[RECEIVER]));
    check(rp_cq_destroy(session->cq));
}

/* Sends the number that the receiver lacks. A failed send may still have arrived, so it is the
 * receiver's count that says where to go on. */
static bool deliver_next(struct session *session, uint32_t *received)
{
    uint32_t *numbers = rp_mr_data(session->mr);
    const rp_sge from = rp_mr_sge(session->mr, SENDER * sizeof(uint32_t), sizeof(uint32_t));
    const rp_sge to = rp_mr_sge(session->mr, RECEIVER * sizeof(uint32_t), sizeof(uint32_t));
    const rp_recv_wr recv = {.id = RECEIVER, .sges = &to, .sge_count = 1};
    const rp_send_wr send = {
        .id = SENDER, .sges = &from, .sge_count = 1, .flags = RP_SEND_SIGNALED};

    numbers[SENDER] = *received + 1;
    check(rp_post_recv(session->qps[RECEIVER], &recv, 1, NULL));
    check(rp_post_send(session->qps[SENDER], &send, 1, NULL));
    for (int completions = 0; completions < 2; completions++) {
        rp_wc wc;

        if (check(rp_cq_wait(session->cq, &wc, 1, TIMEOUT_MS)) == 0)
            die("nothing completes");
        if (wc.status != RP_WC_SUCCESS) {
            printf("after number %u: %s\n", *received, rp_wc_status_text(wc.status));
            return false;
        }
        if (wc.id == RECEIVER && numbers[RECEIVER] != ++*received)
            die("a number was lost or repeated");
    }
    return true;
}

static void inject_port_failure(const char *device_name)
{
    const rp_fault fault = {
        .size = sizeof(fault),
        .kind = RP_FAULT_PORT_DOWN,
        .nth = NUMBERS / 2,    /* at this send */
        .duration_us = 100000, /* and up again 100 ms later */
    };

    check(rp_fault_inject(device_name, &fault));
}

int main(int argc, char **argv)
{
    struct session session;
    uint32_t received = 0;
    int recoveries = 0;

    if (argc > 1) {
        fprintf(stderr, "Usage: %s\n", argv[0]);
        return 2;
    }
    check(rp_device_open("shm", NULL, &session.device));
    check(rp_pd_create(session.device, &session.pd));
    check(rp_mr_alloc(session.pd, 2 * sizeof(uint32_t), RP_ACCESS_LOCAL_WRITE, &session.mr));
    if (getenv("RDMAPROXY_FAULTS") == NULL)
        inject_port_failure("shm");

    for (;;) {
        bool working = connect_ends(&session);
        while (working && received < NUMBERS)
            working = deliver_next(&session, &received);
        drop_ends(&session);
        if (received == NUMBERS)
            break;
        if (++recoveries > RECOVERIES_MAX)
            die("it keeps failing");
        await_active_port(session.device);
    }
    printf("%u numbers arrived once and in order; recoveries: %d\n", received, recoveries);

    check(rp_mr_destroy(session.mr));
    check(rp_pd_destroy(session.pd));
    check(rp_device_close(session.device));
    return 0;
}
