/* What a program sees of the shm link through the software device. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <rdmaproxy/rdmaproxy.h>

#include "unit.h"

/* A sanitizer makes each process too costly for the full job; 48 still exceed the kernel's limit.
 */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define RANKS 48
#else
#define RANKS 128
#endif
#define DESCRIPTOR_LIMIT 1024

static rp_device *device;
static rp_pd *pd;
static rp_cq *cq;

static void open_device(void)
{
    require(rp_device_open("shm", NULL, &device) == RP_OK && rp_pd_create(device, &pd) == RP_OK);
    require(rp_cq_create(device, NULL, &cq) == RP_OK);
}

static rp_qp *new_qp(void)
{
    rp_qp *qp = NULL;
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = cq};
    require(rp_qp_create(pd, &attr, &qp) == RP_OK);
    return qp;
}

static void *share_with_children(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED);
    return memory;
}

/* Connects to the listener's port at `host`, and returns what the listener is told. */
static rp_conn_info request_at(rp_listener *listener, const char *host)
{
    char address[RP_ADDRESS_MAX];
    rp_request *request = NULL;
    rp_conn_info conn = {.size = sizeof conn};
    const rp_conn_attr attr = {.size = sizeof attr, .flags = RP_CONN_NONBLOCK};
    snprintf(address, sizeof address, "%s%s", host, strrchr(rp_listener_address(listener), ':'));
    require(rp_connect(new_qp(), address, &attr) == RP_OK);
    require(rp_listener_wait(listener, &request, TIMEOUT_MS) == RP_OK);
    require(rp_request_query(request, &conn) == RP_OK && strcmp(conn.local_address, address) == 0);
    return conn;
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static void report_addresses_as_given(void)
{
    rp_listener *wildcard = NULL;
    rp_listener *ipv4 = NULL;
    rp_listener *ipv6 = NULL;
    char address[RP_ADDRESS_MAX];
    open_device();
    require(rp_listen(device, "[::]:0", NULL, &wildcard) == RP_OK);
    require(starts_with(rp_listener_address(wildcard), "[::]:"));
    require(starts_with(request_at(wildcard, "127.0.0.9").peer_address, "127.0.0.1:"));
    require(starts_with(request_at(wildcard, "[::1]").peer_address, "[::1]:"));

    /* Two listeners of one device share a port, and a third address there has none. */
    require(rp_listen(device, "127.0.0.2:0", NULL, &ipv4) == RP_OK);
    const char *port = strrchr(rp_listener_address(ipv4), ':');
    snprintf(address, sizeof address, "[::1]%s", port);
    require(rp_listen(device, address, NULL, &ipv6) == RP_OK);
    require(strcmp(rp_listener_address(ipv6), address) == 0);
    request_at(ipv4, "127.0.0.2");
    request_at(ipv6, "[::1]");
    snprintf(address, sizeof address, "127.0.0.3%s", port);
    require(rp_connect(new_qp(), address, NULL) == RP_ERR_REFUSED);
}

static void connect_after_dropping_root(void)
{
    rp_listener *listener = NULL;
    if (geteuid() != 0)
        skip_in_child("it needs root");
    open_device();
    require(rp_listen(device, "127.0.0.1:0", NULL, &listener) == RP_OK);
    give_up_root();
    open_device();
    request_at(listener, "127.0.0.1");
}

static struct {
    pthread_barrier_t barrier;
    _Atomic int ranks_started;
    char addresses[RANKS][RP_ADDRESS_MAX];
} * job;

/* Each rank sends each peer two descriptors, and a user may have only 1,024 in flight. */
static void run_rank(void)
{
    const int rank = job->ranks_started++;
    const rp_conn_attr attr = {
        .size = sizeof attr, .flags = RP_CONN_NONBLOCK, .timeout_ms = 2 * TIMEOUT_MS};
    rp_listener *listener = NULL;
    rp_qp *qps[RANKS - 1];
    open_device();
    require(rp_listen(device, "127.0.0.1:0", NULL, &listener) == RP_OK);
    snprintf(job->addresses[rank], RP_ADDRESS_MAX, "%s", rp_listener_address(listener));
    pthread_barrier_wait(&job->barrier);
    for (int i = 0; i < RANKS - 1; i++) {
        rp_request *request = NULL;
        qps[i] = new_qp();
        require(rp_post_recv(qps[i], &(rp_recv_wr){0}, 1, NULL) == RP_OK);
        if (i < rank)
            require(rp_connect(qps[i], job->addresses[i], &attr) == RP_OK);
        else
            require(rp_listener_wait(listener, &request, attr.timeout_ms) == RP_OK &&
                    rp_accept(request, qps[i], &attr) == RP_OK);
    }
    rp_event event;
    for (int i = 0; i < RANKS - 1; i++)
        require(rp_event_wait(rp_device_events(device), &event, attr.timeout_ms) == RP_OK &&
                event.type == RP_EVENT_CONNECTED);
    pthread_barrier_wait(&job->barrier);
    for (int i = 0; i < RANKS - 1; i++)
        require(rp_post_send(qps[i], &(rp_send_wr){.flags = RP_SEND_SIGNALED}, 1, NULL) == RP_OK);
    rp_wc wc;
    for (int done = 0; done < 2 * (RANKS - 1); done++)
        require(rp_cq_wait(cq, &wc, 1, TIMEOUT_MS) == 1 && wc.status == RP_WC_SUCCESS);
    pthread_barrier_wait(&job->barrier);
}

static void connect_a_large_job_all_to_all(void)
{
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT}) != 0)
        skip_in_child("RLIMIT_NOFILE is under 1024");
    give_up_root();
    /* The ranks share a few cores, so one may go unscheduled for a long time. */
    require(rp_setting_set("stall_timeout", "60s") == RP_OK);
    job = share_with_children(sizeof *job);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    require(pthread_barrier_init(&job->barrier, &shared, RANKS) == 0);
    pid_t ranks[RANKS];
    for (int rank = 0; rank < RANKS; rank++)
        require((ranks[rank] = start_child(run_rank)) > 0);
    for (int left = RANKS, status = 0; left > 0; left--) {
        require(wait(&status) > 0);
        for (int rank = 0; status != 0 && rank < RANKS; rank++)
            if (waitpid(ranks[rank], NULL, WNOHANG) == 0)
                kill(ranks[rank], SIGKILL);
        require(status == 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CHILD_TEST(report_addresses_as_given),
        CHILD_TEST(connect_after_dropping_root),
        CHILD_TEST(connect_a_large_job_all_to_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
