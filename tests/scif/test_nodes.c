/* The device between two nodes, and among several processes. The conformance suite runs two
 * processes on one node. */
#include "scif/pair.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#define LENGTH 1000003U
#define RANKS 4
#define ALL_ACCESS (RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE)

struct node {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_mr *mr;
    rp_qp *qp;
};

struct target {
    uint64_t addr;
    uint64_t rkey;
};

static bool open_node(struct node *node, const char *number)
{
    setenv("SCIF_STAND_IN_NODE", number, 1);
    return rp_device_open("scif", NULL, &node->device) == RP_OK &&
           rp_pd_create(node->device, &node->pd) == RP_OK &&
           rp_cq_create(node->device, NULL, &node->cq) == RP_OK &&
           rp_mr_alloc(node->pd, LENGTH, ALL_ACCESS, &node->mr) == RP_OK &&
           rp_qp_create(node->pd, &(rp_qp_attr){.size = sizeof(rp_qp_attr), .send_cq = node->cq},
                        &node->qp) == RP_OK;
}

/* Waits for the host's address, writes to it from node 2, and dies without a goodbye. */
static bool run_card(int address_pipe)
{
    struct node card = {0};
    char address[RP_ADDRESS_MAX];
    rp_conn_info conn = {.size = sizeof(conn)};
    struct target target;
    if (read(address_pipe, address, sizeof(address)) != sizeof(address) || !open_node(&card, "2") ||
        rp_connect(card.qp, address, NULL) != RP_OK || rp_conn_query(card.qp, &conn) != RP_OK)
        return false;
    memcpy(&target, conn.private_data, sizeof(target));
    memset(rp_mr_data(card.mr), 0x5a, LENGTH);
    const rp_sge sge = rp_mr_sge(card.mr, 0, LENGTH);
    const rp_send_wr wr = {.sges = &sge,
                           .sge_count = 1,
                           .opcode = RP_OP_WRITE_IMM,
                           .flags = RP_SEND_SIGNALED,
                           .remote_addr = target.addr,
                           .rkey = (uint32_t)target.rkey};
    rp_wc wc;
    return rp_post_send(card.qp, &wr, 1, NULL) == RP_OK &&
           rp_cq_wait(card.cq, &wc, 1, TIMEOUT_MS) == 1 && wc.status == RP_WC_SUCCESS;
}

static void accept_card(const struct node *host, int address_pipe)
{
    rp_listener *listener = NULL;
    rp_request *request = NULL;
    char address[RP_ADDRESS_MAX] = "";
    rp_conn_info conn = {.size = sizeof(conn)};
    assert_int_equal(rp_listen(host->device, "1:7471", NULL, &listener), RP_OK);
    strncpy(address, rp_listener_address(listener), sizeof(address) - 1);
    assert_int_equal(write(address_pipe, address, sizeof(address)), sizeof(address));
    assert_int_equal(rp_listener_wait(listener, &request, TIMEOUT_MS), RP_OK);
    assert_int_equal(rp_request_query(request, &conn), RP_OK);
    assert_memory_equal(conn.peer_address, "2:", 2);

    const struct target target = {rp_mr_addr(host->mr), rp_mr_rkey(host->mr)};
    const rp_conn_attr attr = {
        .size = sizeof(attr), .private_data = &target, .private_data_length = sizeof(target)};
    assert_int_equal(rp_post_recv(host->qp, &(rp_recv_wr){0}, 1, NULL), RP_OK);
    assert_int_equal(rp_accept(request, host->qp, &attr), RP_OK);
    assert_int_equal(rp_listener_destroy(listener), RP_OK);
}

static void data_crosses_nodes_and_a_death_is_noticed(void **state)
{
    (void)state;
    int address_pipe[2];
    assert_int_equal(pipe(address_pipe), 0);
    const pid_t child = fork();
    if (child == 0) {
        close(address_pipe[1]);
        _exit(run_card(address_pipe[0]) ? 0 : 1);
    }
    struct node host = {0};
    assert_true(open_node(&host, "1"));
    accept_card(&host, address_pipe[1]);

    static uint8_t expected[LENGTH];
    rp_wc wc;
    rp_event event;
    int status = 1;
    memset(expected, 0x5a, LENGTH);
    assert_int_equal(rp_cq_wait(host.cq, &wc, 1, TIMEOUT_MS), 1);
    assert_int_equal(wc.status, RP_WC_SUCCESS);
    assert_memory_equal(rp_mr_data(host.mr), expected, LENGTH);
    assert_int_equal(rp_event_wait(rp_device_events(host.device), &event, TIMEOUT_MS), RP_OK);
    assert_int_equal(event.type, RP_EVENT_DISCONNECTED);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);

    rp_qp_destroy(host.qp);
    rp_mr_destroy(host.mr);
    rp_cq_destroy(host.cq);
    rp_pd_destroy(host.pd);
    assert_int_equal(rp_device_close(host.device), RP_OK);
}

struct job {
    pthread_barrier_t barrier;
    rp_endpoint endpoints[RANKS][RANKS]; /* by owner and peer */
};

/* All ranks are on one node, and dial all the others at the same moment. */
static bool run_rank(struct job *job, int rank)
{
    struct node node = {0};
    rp_qp *qps[RANKS];
    bool ok = open_node(&node, "0");
    const rp_qp_attr attr = {.size = sizeof(attr), .send_cq = node.cq};
    for (int peer = 0; ok && peer < RANKS; peer++) {
        rp_qp_info info = {.size = sizeof(info)};
        ok = rp_qp_create(node.pd, &attr, &qps[peer]) == RP_OK &&
             rp_qp_query(qps[peer], &info) == RP_OK &&
             rp_post_recv(qps[peer], &(rp_recv_wr){0}, 1, NULL) == RP_OK;
        job->endpoints[rank][peer] = info.local;
    }
    pthread_barrier_wait(&job->barrier);
    for (int peer = 0; ok && peer < RANKS; peer++)
        ok = peer == rank || rp_connect_endpoint(qps[peer], &job->endpoints[peer][rank]) == RP_OK;
    pthread_barrier_wait(&job->barrier);
    for (int peer = 0; ok && peer < RANKS; peer++)
        ok = peer == rank ||
             rp_post_send(qps[peer], &(rp_send_wr){.flags = RP_SEND_SIGNALED}, 1, NULL) == RP_OK;
    rp_wc wc;
    for (int done = 0; ok && done < 2 * (RANKS - 1); done++)
        ok = rp_cq_wait(node.cq, &wc, 1, TIMEOUT_MS) == 1 && wc.status == RP_WC_SUCCESS;
    pthread_barrier_wait(&job->barrier);
    return ok;
}

static void four_processes_connect_all_to_all(void **state)
{
    (void)state;
    struct job *job =
        mmap(NULL, sizeof(*job), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(job, MAP_FAILED);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    assert_int_equal(pthread_barrier_init(&job->barrier, &shared, RANKS), 0);
    for (int rank = 0; rank < RANKS; rank++) {
        if (fork() == 0) {
            alarm(TIMEOUT_MS / 1000);
            _exit(run_rank(job, rank) ? 0 : 1);
        }
    }
    int succeeded = 0;
    for (int status = 0; wait(&status) > 0;)
        succeeded += status == 0;
    assert_int_equal(succeeded, RANKS);
    munmap(job, sizeof(*job));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(data_crosses_nodes_and_a_death_is_noticed),
                                       cmocka_unit_test(four_processes_connect_all_to_all)};
    return cmocka_run_group_tests(tests, load_stand_in, NULL);
}
