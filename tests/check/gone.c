/* Takes registered memory away from a request, which must fail without a crash.
 *
 * Usage: check_gone REQUEST SIDE MOMENT LENGTH
 *   REQUEST  send, write, read, atomic, heap-write (from registered memory) or uc-write
 *   SIDE     whose memory goes: requester or responder
 *   MOMENT   before or after the post, by mprotect; or during a stream of requests, when another
 *            thread unmaps it
 *   LENGTH   short or long */
#include <pthread.h>
#include <stdatomic.h>

#include "pair.h"

#define SIZE (16 * AREA)

static uint8_t *victim;
static atomic_bool streaming;

static bool is(const char *word, const char *wanted)
{
    return strcmp(word, wanted) == 0;
}

static uint8_t *renew(rp_mr **mr, bool registered)
{
    OK(rp_mr_destroy(*mr));
    if (!registered) {
        OK(rp_mr_alloc(pd, SIZE, RIGHTS, mr));
        return NULL;
    }
    uint8_t *data = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(data != MAP_FAILED);
    OK(rp_mr_register(pd, data, SIZE, RIGHTS, mr));
    return data;
}

/* Unlike munmap(2), this leaves no gap that something else could fill. */
static void *unmap_victim(void *unused)
{
    while (!streaming)
        usleep(100);
    REQUIRE(mmap(victim, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
            victim);
    return unused;
}

static void post(rp_opcode opcode, uint32_t length)
{
    if (opcode == RP_OP_SEND)
        RECEIVE(1, rp_mr_sge(far, 0, length));
    POST(42, opcode, RP_SEND_SIGNALED, rp_mr_sge(near, 0, length), far);
}

static rp_wc_status next_status(int side)
{
    rp_wc wc;
    REQUIRE(rp_cq_wait(cqs[side], &wc, 1, WAIT_MS) == 1);
    return wc.status;
}

/* Of the receive, for a send. */
static rp_wc_status outcome(rp_opcode opcode)
{
    const rp_wc_status status = next_status(0);
    return opcode == RP_OP_SEND ? next_status(1) : status;
}

static rp_wc_status stream_until_failure(rp_opcode opcode, uint32_t length)
{
    pthread_t thread;
    rp_wc_status status;
    REQUIRE(pthread_create(&thread, NULL, unmap_victim, NULL) == 0);
    do {
        post(opcode, length);
        status = outcome(opcode);
        streaming = true;
    } while (status == RP_WC_SUCCESS);
    REQUIRE(pthread_join(thread, NULL) == 0);
    return status;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 5);
    const rp_opcode opcode = is(argv[1], "send")     ? RP_OP_SEND
                             : is(argv[1], "read")   ? RP_OP_READ
                             : is(argv[1], "atomic") ? RP_OP_FETCH_ADD
                                                     : RP_OP_WRITE;
    const bool unreliable = is(argv[1], "uc-write");
    const bool at_requester = is(argv[2], "requester");
    const uint32_t length = is(argv[4], "short") || opcode == RP_OP_FETCH_ADD ? 8 : SIZE;
    set_up_with(unreliable ? RP_QP_UC : RP_QP_RC, 2 * DEPTH);
    renew(at_requester ? &far : &near, is(argv[1], "heap-write"));
    victim = renew(at_requester ? &near : &far, true);
    /* Each loses only the right that the request needs. */
    const bool is_source = opcode == (at_requester ? RP_OP_WRITE : RP_OP_READ);
    const int protection = is_source ? PROT_NONE : PROT_READ;

    rp_wc_status status;
    if (is(argv[3], "during")) {
        status = stream_until_failure(opcode, length);
    } else {
        REQUIRE(!is(argv[3], "before") || mprotect(victim, SIZE, protection) == 0);
        post(opcode, length);
        REQUIRE(mprotect(victim, SIZE, protection) == 0);
        status = outcome(opcode);
    }
    if (unreliable) {
        /* The write is dropped, and the QP goes on. */
        REQUIRE(status == RP_WC_SUCCESS);
        OK(rp_post_recv(qps[1], &(rp_recv_wr){.id = 2}, 1, NULL));
        OK(rp_post_send(qps[0], &(rp_send_wr){.opcode = RP_OP_SEND}, 1, NULL));
        expect(1, 2, RP_WC_SUCCESS);
    } else {
        const bool is_local = at_requester || opcode == RP_OP_SEND;
        REQUIRE(status == (is_local ? RP_WC_LOC_PROT_ERR : RP_WC_REM_ACCESS_ERR));
    }
    tear_down();
    return 0;
}
