/* Bounces a counter between two processes, on the default device.
 *
 *     pingpong --listen 127.0.0.1:7471 &
 *     pingpong 127.0.0.1:7471
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdmaproxy/rdmaproxy.h>

enum { ROUNDS = 1000, TIMEOUT_MS = 30000 };

static void die(const char *why)
{
    fprintf(stderr, "pingpong: %s\n", why);
    exit(1);
}

static int check(int result)
{
    if (result < 0)
        die(rp_last_error());
    return result;
}

static void post_receive(rp_qp *qp, const rp_mr *mr)
{
    const rp_sge sge = rp_mr_sge(mr, 0, sizeof(uint32_t));
    const rp_recv_wr wr = {.sges = &sge, .sge_count = 1};

    check(rp_post_recv(qp, &wr, 1, NULL));
}

static void post_send(rp_qp *qp, const rp_mr *mr)
{
    const rp_sge sge = rp_mr_sge(mr, sizeof(uint32_t), sizeof(uint32_t));
    const rp_send_wr wr = {.sges = &sge, .sge_count = 1, .flags = RP_SEND_SIGNALED};

    check(rp_post_send(qp, &wr, 1, NULL));
}

static void await_completions(rp_cq *cq, int count)
{
    for (rp_wc wc; count > 0; count--) {
        if (check(rp_cq_wait(cq, &wc, 1, TIMEOUT_MS)) == 0)
            die("the peer is silent");
        if (wc.status != RP_WC_SUCCESS)
            die(rp_wc_status_text(wc.status));
    }
}

static void accept_one(rp_device *device, const char *address, rp_qp *qp)
{
    rp_listener *listener;
    rp_request *request;

    check(rp_listen(device, address, NULL, &listener));
    printf("listening on %s\n", rp_listener_address(listener));
    fflush(stdout);
    check(rp_listener_wait(listener, &request, RP_FOREVER));
    check(rp_accept(request, qp, NULL));
    check(rp_listener_destroy(listener));
}

/* The region holds the number received, then the number to send. */
static void play(rp_qp *qp, rp_cq *cq, const rp_mr *mr, bool listens)
{
    uint32_t *number = rp_mr_data(mr);

    if (listens)
        await_completions(cq, 1);
    for (int round = 1; round <= ROUNDS; round++) {
        number[1] = number[0] + 1;
        post_receive(qp, mr); /* before the send, so that the answer finds a buffer */
        post_send(qp, mr);
        /* The send and the answer, in either order. The listener's last send gets no answer. */
        await_completions(cq, listens && round == ROUNDS ? 1 : 2);
    }
}

int main(int argc, char **argv)
{
    const bool listens = argc == 3 && strcmp(argv[1], "--listen") == 0;
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_mr *mr;
    rp_qp *qp;

    if (!listens && (argc != 2 || argv[1][0] == '-')) {
        fputs("Usage: pingpong [--listen] HOST:PORT\n", stderr);
        return 2;
    }
    check(rp_device_open(NULL, NULL, &device));
    check(rp_pd_create(device, &pd));
    check(rp_cq_create(device, NULL, &cq));
    check(rp_mr_alloc(pd, 2 * sizeof(uint32_t), RP_ACCESS_LOCAL_WRITE, &mr));
    check(rp_qp_create(pd, &(rp_qp_attr){.size = sizeof(rp_qp_attr), .send_cq = cq}, &qp));

    if (listens) {
        post_receive(qp, mr);
        accept_one(device, argv[2], qp);
    } else {
        check(rp_connect(qp, argv[1], NULL));
    }
    play(qp, cq, mr, listens);
    printf("%d round trips on %s; the last number received was %u\n", ROUNDS,
           rp_device_name(device), *(const uint32_t *)rp_mr_data(mr));

    check(rp_qp_destroy(qp));
    check(rp_mr_destroy(mr));
    check(rp_cq_destroy(cq));
    check(rp_pd_destroy(pd));
    check(rp_device_close(device));
    return 0;
}
