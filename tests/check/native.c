/* Mistakes made with rdmaproxy's own API, and what the checking mode does to correct programs. Two
 * QPs of this process talk, and the request that matters has the id 42. */
#include "pair.h"

#define POISON 0xdb

static void set_up(void)
{
    set_up_with(RP_QP_RC, 2 * DEPTH);
}

static uint8_t *register_instead(rp_mr **mr, uint8_t *area)
{
    OK(rp_mr_destroy(*mr));
    OK(rp_mr_register(pd, area, AREA, RIGHTS, mr));
    return area;
}

static rp_sge part(size_t offset)
{
    return rp_mr_sge(near, offset, LENGTH);
}

/* ---- Mistakes, and their corrections ---- */

CASE(write_source_changed)
{
    set_up();
    for (int i = 0; i < 3; i++) {
        POST(42, RP_OP_WRITE, RP_SEND_SIGNALED, part(0), far);
        if (wrong)
            scribble(&near_data[LENGTH / 2]);
        expect(0, 42, RP_WC_SUCCESS);
        scribble(near_data);
    }
    tear_down();
}

CASE(unsignaled_source_changed)
{
    set_up();
    near_data = register_instead(&near, map_area(NULL));
    POST(42, RP_OP_WRITE, wrong ? 0 : RP_SEND_INLINE, rp_mr_sge(near, 0, 13), far);
    usleep(5000);
    scribble(&near_data[12]);
    POST(43, RP_OP_WRITE, RP_SEND_SIGNALED, part(LENGTH), far);
    expect(0, 43, RP_WC_SUCCESS);
    tear_down();
}

CASE(read_target_written)
{
    set_up();
    if (!wrong)
        scribble(&near_data[LENGTH - 1]);
    POST(42, RP_OP_READ, RP_SEND_SIGNALED, part(0), far);
    if (wrong)
        scribble(&near_data[LENGTH - 1]);
    expect(0, 42, RP_WC_SUCCESS);
    REQUIRE(is_filled(near_data, 'f', LENGTH) && near_data[LENGTH] == 'n');
    tear_down();
}

CASE(reads_overlap)
{
    set_up();
    POST(41, RP_OP_READ, 0, part(0), far);
    POST(42, RP_OP_READ, RP_SEND_SIGNALED, part(wrong ? LENGTH - 1 : LENGTH), far);
    expect(0, 42, RP_WC_SUCCESS);
    REQUIRE(is_filled(near_data, 'f', 2 * LENGTH - 1));
    tear_down();
}

CASE(receives_share_buffer)
{
    set_up();
    RECEIVE(41, part(0));
    RECEIVE(42, part(wrong ? 0 : LENGTH));
    tear_down();
}

CASE(send_without_fence)
{
    set_up();
    RECEIVE(1, rp_mr_sge(far, AREA / 2, LENGTH));
    POST(41, RP_OP_READ, 0, part(0), far);
    POST(42, RP_OP_SEND, RP_SEND_SIGNALED | (wrong ? 0 : RP_SEND_FENCE), part(LENGTH / 2), far);
    expect(1, 1, RP_WC_SUCCESS);
    expect(0, 42, RP_WC_SUCCESS);
    REQUIRE(is_filled(far_data + AREA / 2, wrong ? POISON : 'f', LENGTH / 2));
    REQUIRE(is_filled(far_data + AREA / 2 + LENGTH / 2, 'n', LENGTH / 2));
    tear_down();
}

CASE(source_unmapped)
{
    set_up();
    near_data = register_instead(&near, map_area(NULL));
    if (wrong)
        munmap(near_data, AREA);
    POST(42, RP_OP_WRITE, RP_SEND_SIGNALED, part(0), far);
    expect(0, 42, wrong ? RP_WC_LOC_PROT_ERR : RP_WC_SUCCESS);
    tear_down();
}

/* The service thread starts this request after a millisecond, and takes several to copy it. */
CASE(source_unmapped_while_copied)
{
    const uint32_t length = 256 * AREA;
    set_up();
    uint8_t *data = mmap(NULL, length, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(rp_mr_destroy(near));
    OK(rp_mr_destroy(far));
    OK(rp_mr_register(pd, data, length, 0, &near));
    OK(rp_mr_alloc(pd, length, RIGHTS, &far));
    POST(42, RP_OP_WRITE, RP_SEND_SIGNALED, rp_mr_sge(near, 0, length), far);
    usleep(2000);
    if (wrong)
        munmap(data, length);
    expect(0, 42, wrong ? RP_WC_LOC_PROT_ERR : RP_WC_SUCCESS);
    tear_down();
}

CASE(read_target_replaced)
{
    skip_without_userfaultfd();
    set_up();
    near_data = register_instead(&near, map_area(NULL));
    POST(42, RP_OP_READ, RP_SEND_SIGNALED, part(0), far);
    POST(43, RP_OP_WRITE, RP_SEND_SIGNALED, rp_mr_sge(far, LENGTH, LENGTH), far);
    if (wrong)
        map_area(near_data);
    expect(0, 42, wrong ? RP_WC_LOC_PROT_ERR : RP_WC_SUCCESS);
    expect(0, 43, wrong ? RP_WC_FLUSH_ERR : RP_WC_SUCCESS);
    rp_qp_info info = {.size = sizeof info};
    OK(rp_qp_query(qps[0], &info));
    REQUIRE(info.state == (wrong ? RP_QP_ERROR : RP_QP_RTS));
    REQUIRE(is_filled(near_data, wrong ? 0 : 'f', LENGTH));
    tear_down();
}

CASE(region_destroyed_early)
{
    set_up();
    rp_wc wc;
    RECEIVE(42, rp_mr_sge(far, 0, LENGTH));
    POST(1, RP_OP_SEND, RP_SEND_SIGNALED, part(0), far);
    expect(0, 1, RP_WC_SUCCESS);
    if (!wrong)
        expect(1, 42, RP_WC_SUCCESS);
    OK(rp_mr_destroy(far));
    far = NULL;
    if (wrong)
        expect(1, 42, RP_WC_LOC_PROT_ERR);
    REQUIRE(rp_cq_poll(cqs[1], &wc, 1) == 0);
    tear_down();
}

CASE(region_overflows)
{
    set_up();
    rp_mr *mr;
    OK(rp_mr_alloc(pd, LENGTH, RIGHTS, &mr));
    scribble((uint8_t *)rp_mr_data(mr) + (wrong ? LENGTH : LENGTH - 1));
    OK(rp_mr_destroy(mr));
    tear_down();
}

CASE(region_used_after_destroy)
{
    set_up();
    rp_mr *mr;
    OK(rp_mr_alloc(pd, AREA, RIGHTS, &mr));
    uint8_t *data = rp_mr_data(mr);
    scribble(data);
    OK(rp_mr_destroy(mr));
    if (wrong)
        scribble(data + AREA - 1);
    tear_down();
}

CASE(nothing_signaled)
{
    set_up();
    for (uint32_t i = 0; i < DEPTH; i++)
        POST(i, RP_OP_WRITE, !wrong && i == 0 ? RP_SEND_SIGNALED : 0, part(0), far);
    const rp_send_wr wr = {.id = 42, .opcode = RP_OP_WRITE};
    REQUIRE(rp_post_send(qps[0], &wr, 1, NULL) == RP_ERR_QUEUE_FULL);
    if (!wrong) {
        expect(0, 0, RP_WC_SUCCESS);
        OK(rp_post_send(qps[0], &wr, 1, NULL));
    }
    tear_down();
}

CASE(cq_too_small)
{
    set_up_with(RP_QP_RC, wrong ? DEPTH : 2 * DEPTH);
    tear_down();
}

CASE(objects_left)
{
    set_up();
    if (!wrong)
        tear_down();
    REQUIRE(device != NULL);
}

/* ---- What correct programs see ---- */

/* The service thread may start a request at any time, so only some tries need be late. */
CASE(data_moves_late)
{
    (void)wrong;
    set_up();
    bool late = false;
    for (uint8_t round = 1; round < 100 && !late; round++) {
        near_data[0] = round;
        POST(42, RP_OP_WRITE, RP_SEND_SIGNALED, part(0), far);
        late = peek(far_data) != round && round > 1;
        expect(0, 42, RP_WC_SUCCESS);
        REQUIRE(far_data[0] == round);
    }
    REQUIRE(late);
    tear_down();
}

CASE(data_moves_without_polls)
{
    (void)wrong;
    set_up();
    POST(41, RP_OP_READ, RP_SEND_SIGNALED, part(LENGTH), far);
    POST(42, RP_OP_WRITE, 0, part(0), far);
    while (peek(far_data) != 'n')
        usleep(100);
    REQUIRE(peek(near_data + LENGTH) == POISON);
    expect(0, 41, RP_WC_SUCCESS);
    REQUIRE(is_filled(near_data + LENGTH, 'f', LENGTH));
    tear_down();
}

CASE(reply_frees_source)
{
    (void)wrong;
    set_up();
    RECEIVE(1, rp_mr_sge(far, 0, LENGTH));
    OK(rp_post_recv(qps[0], &(rp_recv_wr){.id = 2}, 1, NULL));
    POST(42, RP_OP_SEND, 0, part(0), far);
    expect(1, 1, RP_WC_SUCCESS);
    OK(rp_post_send(qps[1], &(rp_send_wr){.opcode = RP_OP_SEND}, 1, NULL));
    expect(0, 2, RP_WC_SUCCESS);
    scribble(near_data);
    POST(43, RP_OP_WRITE, RP_SEND_SIGNALED, part(0), far);
    expect(0, 43, RP_WC_SUCCESS);
    tear_down();
}

CASE(drain_delivers)
{
    (void)wrong;
    set_up();
    RECEIVE(1, rp_mr_sge(far, 0, LENGTH));
    RECEIVE(2, rp_mr_sge(far, LENGTH, LENGTH));
    POST(42, RP_OP_SEND, RP_SEND_SIGNALED, part(0), far);
    expect(0, 42, RP_WC_SUCCESS);
    OK(rp_qp_drain(qps[1], WAIT_MS));
    REQUIRE(is_filled(far_data, 'n', LENGTH));
    memset(far_data, 0, 2 * LENGTH);
    expect(1, 1, RP_WC_SUCCESS);
    expect(1, 2, RP_WC_FLUSH_ERR);
    REQUIRE(is_filled(far_data, 0, 2 * LENGTH));
    tear_down();
}

/* The data is copied in pieces, and the lengths lie around their ends. The later rounds have used
 * up the allowance of system calls, so a buffer may be noted by one route and verified by the
 * other. */
CASE(long_transfers)
{
    (void)wrong;
    const uint32_t size = 16 * AREA;
    const uint32_t lengths[] = {1, 9, AREA - 1, AREA, AREA + 1, 2 * AREA + 7, size / 2};
    set_up();
    uint8_t *heap = calloc(2, size);
    REQUIRE(heap != NULL);
    OK(rp_mr_destroy(near));
    OK(rp_mr_destroy(far));
    OK(rp_mr_register(pd, heap, size, RIGHTS, &near));
    OK(rp_mr_register(pd, heap + size, size, RIGHTS, &far));
    for (uint32_t round = 0; round < 140; round++) {
        const uint32_t length = lengths[round % (sizeof lengths / sizeof *lengths)];
        for (uint32_t i = 0; i < length; i += 1 + i % 251)
            heap[i] = (uint8_t)(i + round);
        RECEIVE(1, rp_mr_sge(far, size / 2, size / 2));
        POST(2, RP_OP_WRITE, 0, rp_mr_sge(near, 0, length), far);
        POST(3, RP_OP_READ, 0, rp_mr_sge(near, size / 2, length), far);
        POST(4, RP_OP_SEND, RP_SEND_SIGNALED, rp_mr_sge(near, 0, length), far);
        expect(1, 1, RP_WC_SUCCESS);
        expect(0, 4, RP_WC_SUCCESS);
        for (size_t half = 1; half < 4; half++)
            REQUIRE(memcmp(heap, heap + half * size / 2, length) == 0);
    }
    tear_down();
    free(heap);
}

/* Prints how many polls each write took. */
CASE(count_polls)
{
    (void)wrong;
    set_up();
    char counts[24] = "";
    POST(0, RP_OP_WRITE, RP_SEND_SIGNALED, part(0), far);
    expect(0, 0, RP_WC_SUCCESS);
    for (size_t i = 0; i + 1 < sizeof counts; i++) {
        rp_wc wc;
        POST(i, RP_OP_WRITE, RP_SEND_SIGNALED, part(0), far);
        for (counts[i] = '1'; rp_cq_poll(cqs[0], &wc, 1) == 0;)
            counts[i] = (char)(counts[i] + (counts[i] < '9'));
    }
    puts(counts);
    tear_down();
}

/* ---- For AddressSanitizer and valgrind ---- */

CASE(read_too_early)
{
    set_up();
    POST(42, RP_OP_READ, RP_SEND_SIGNALED, part(0), far);
    if (wrong)
        printf("%d\n", near_data[3]); /* the early read */
    expect(0, 42, RP_WC_SUCCESS);
    REQUIRE(is_filled(near_data, 'f', LENGTH));
    tear_down();
}

CASE(read_past_region)
{
    set_up();
    printf("%d\n", near_data[wrong ? AREA : AREA - 1]); /* the read past the end */
    tear_down();
}

/* Memcheck takes what malloc() returns as uninitialised. */
CASE(peer_fills_heap)
{
    (void)wrong;
    set_up();
    uint8_t *heap = malloc(AREA);
    REQUIRE(heap != NULL);
    far_data = register_instead(&far, heap);
    uint8_t *local = malloc(AREA);
    REQUIRE(local != NULL);
    rp_mr *inbox;
    OK(rp_mr_register(pd, local, AREA, RP_ACCESS_LOCAL_WRITE, &inbox));
    RECEIVE(1, rp_mr_sge(inbox, 0, AREA));
    POST(40, RP_OP_WRITE, 0, rp_mr_sge(near, 0, AREA / 2), far);
    POST(41, RP_OP_READ, 0, part(AREA / 2), far);
    POST(42, RP_OP_SEND, RP_SEND_SIGNALED, part(0), far);
    expect(1, 1, RP_WC_SUCCESS);
    expect(0, 42, RP_WC_SUCCESS);
    REQUIRE(is_filled(far_data, 'n', AREA / 2) && is_filled(local, 'n', LENGTH));
    REQUIRE(is_filled(near_data + AREA / 2, 'n', LENGTH));
    OK(rp_mr_destroy(inbox));
    tear_down();
    free(local);
    free(heap);
}

int main(int argc, char **argv)
{
    static const struct program_case cases[] = {
        {"write_source_changed", write_source_changed},
        {"unsignaled_source_changed", unsignaled_source_changed},
        {"read_target_written", read_target_written},
        {"reads_overlap", reads_overlap},
        {"receives_share_buffer", receives_share_buffer},
        {"send_without_fence", send_without_fence},
        {"source_unmapped", source_unmapped},
        {"source_unmapped_while_copied", source_unmapped_while_copied},
        {"read_target_replaced", read_target_replaced},
        {"region_destroyed_early", region_destroyed_early},
        {"region_overflows", region_overflows},
        {"region_used_after_destroy", region_used_after_destroy},
        {"nothing_signaled", nothing_signaled},
        {"cq_too_small", cq_too_small},
        {"objects_left", objects_left},
        {"data_moves_late", data_moves_late},
        {"data_moves_without_polls", data_moves_without_polls},
        {"reply_frees_source", reply_frees_source},
        {"drain_delivers", drain_delivers},
        {"long_transfers", long_transfers},
        {"count_polls", count_polls},
        {"read_too_early", read_too_early},
        {"read_past_region", read_past_region},
        {"peer_fills_heap", peer_fills_heap},
        {0}};
    return run_case(cases, argc, argv);
}
