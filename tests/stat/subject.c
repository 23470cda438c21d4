/* A process to look into. It obeys one word on each line of its input, and answers with its pid. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#define REGION_BYTES 4096
#define PATIENCE_MS 60000
#define ALL_RIGHTS (RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ)
#define CHURN_BATCH 16

static rp_device *device;
static rp_pd *pd;
static rp_cq *cq;
static rp_mr *mr;
static rp_qp *qps[2];
static rp_hub *hub;
static rp_acceptor *acceptor;
static rp_channel *channels[2];
static atomic_bool churning;
static pthread_t churner;

static int must(int result)
{
    if (result < 0) {
        fprintf(stderr, "%s\n", rp_last_error());
        _exit(1);
    }
    return result;
}

static rp_qp *create_qp(void)
{
    rp_qp *qp;
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = cq, .recv_cq = cq};
    must(rp_qp_create(pd, &attr, &qp));
    return qp;
}

static void open_device(void)
{
    must(rp_device_open(NULL, NULL, &device));
    must(rp_pd_create(device, &pd));
    must(rp_cq_create(device, NULL, &cq));
    must(rp_mr_alloc(pd, REGION_BYTES, ALL_RIGHTS, &mr));
    rp_qp_info infos[2] = {{.size = sizeof *infos}, {.size = sizeof *infos}};
    for (int i = 0; i < 2; i++) {
        qps[i] = create_qp();
        must(rp_qp_query(qps[i], &infos[i]));
    }
    for (int i = 0; i < 2; i++)
        must(rp_connect_endpoint(qps[i], &infos[1 - i].local));
}

static void close_device(void)
{
    for (int i = 0; i < 2; i++)
        must(rp_qp_destroy(qps[i]));
    must(rp_mr_destroy(mr));
    must(rp_cq_destroy(cq));
    must(rp_pd_destroy(pd));
    must(rp_device_close(device));
}

static void write_at(uint64_t offset)
{
    const rp_sge sge = rp_mr_sge(mr, 0, 100);
    const rp_send_wr wr = {.id = 7,
                           .sges = &sge,
                           .sge_count = 1,
                           .opcode = RP_OP_WRITE,
                           .flags = RP_SEND_SIGNALED,
                           .remote_addr = rp_mr_addr(mr) + offset,
                           .rkey = rp_mr_rkey(mr)};
    rp_wc wc;
    must(rp_post_send(qps[0], &wr, 1, NULL));
    must(rp_cq_wait(cq, &wc, 1, PATIENCE_MS));
}

static void write_well(void)
{
    write_at(1000);
}

static void write_past_the_end(void)
{
    write_at(REGION_BYTES - 99);
}

/* Three messages of 3,000 bytes in all, each sent and received by a different kind of call. */
static void open_channel(void)
{
    static char bytes[2][3000];
    must(rp_hub_open(NULL, NULL, &hub));
    must(rp_channel_listen(hub, "127.0.0.1:0", 0, &acceptor));
    must(rp_channel_connect(hub, rp_acceptor_address(acceptor), &channels[0], PATIENCE_MS));
    must(rp_channel_accept(acceptor, &channels[1], PATIENCE_MS));
    must(rp_channel_send(channels[0], bytes[0], 10, PATIENCE_MS));
    must(rp_channel_recv(channels[1], bytes[1], sizeof bytes[1], PATIENCE_MS));
    must(rp_channel_sendv(channels[0], &(struct iovec){bytes[0], 990}, 1, PATIENCE_MS));
    must(rp_channel_recvv(channels[1], &(struct iovec){bytes[1], 3000}, 1, PATIENCE_MS));
    must(rp_channel_start_send(channels[0], bytes[0], 2000));
    must(rp_channel_start_recv(channels[1], bytes[1], sizeof bytes[1]));
    for (int i = 0; i < 2; i++) {
        int result;
        while ((result = rp_channel_finish(channels[i], (rp_direction)i)) == RP_ERR_AGAIN)
            usleep(1000);
        must(result);
    }
    rp_channel_info info = {.size = sizeof info};
    must(rp_channel_query(channels[1], &info));
    if (info.messages_received != 3 || info.bytes_received != 3000 || info.messages_sent != 0)
        must(rp_fail(RP_ERR_STATE, "rp_channel_query() has the wrong counts"));
}

static void close_channel(void)
{
    for (int i = 0; i < 2; i++)
        must(rp_channel_close(channels[i], PATIENCE_MS));
    must(rp_acceptor_close(acceptor));
}

static void close_hub(void)
{
    must(rp_hub_close(hub));
}

/* Destroys objects and closes devices under the feet of a snapshot. */
static void *churn(void *unused)
{
    while (churning) {
        rp_device *other;
        rp_qp *batch[CHURN_BATCH];
        must(rp_device_open(NULL, NULL, &other));
        for (int i = 0; i < CHURN_BATCH; i++)
            batch[i] = create_qp();
        for (int i = 0; i < CHURN_BATCH; i++)
            must(rp_qp_destroy(batch[i]));
        must(rp_device_close(other));
    }
    return unused;
}

static void toggle_churn(void)
{
    churning = !churning;
    if (churning)
        pthread_create(&churner, NULL, churn, NULL);
    else
        pthread_join(churner, NULL);
}

/* The child takes the orders, until `exit` gives them back to the parent. */
static void fork_and_wait(void)
{
    if (fork() != 0)
        wait(NULL);
}

static void leave(void)
{
    _exit(0);
}

int main(void)
{
    static const struct {
        const char *word;
        void (*obey)(void);
    } orders[] = {
        {"open\n", open_device},     {"close\n", close_device},
        {"write\n", write_well},     {"fail\n", write_past_the_end},
        {"channel\n", open_channel}, {"hang up\n", close_channel},
        {"close hub\n", close_hub},  {"churn\n", toggle_churn},
        {"fork\n", fork_and_wait},   {"exit\n", leave},
    };
    char line[32];
    while (fgets(line, sizeof line, stdin) != NULL) {
        for (size_t i = 0; i < sizeof orders / sizeof *orders; i++)
            if (strcmp(line, orders[i].word) == 0)
                orders[i].obey();
        printf("%d\n", (int)getpid());
        fflush(stdout);
    }
    return 0;
}
