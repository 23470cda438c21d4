/* The timed loops. Nothing here reads a clock or enters the kernel while the peer keeps up. */
#include "perf_pattern.h"
#include "perf_rig.h"

#include <inttypes.h>
#include <sched.h>
#include <string.h>

#include "common/touch.h"

#define HOT static inline __attribute__((always_inline))
#define RARE static __attribute__((cold, noinline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define POLL_BATCH 64
#define POLLS_PER_YIELD 4096U
#define POLLS_PER_CHECK (16 * POLLS_PER_YIELD)
#define TOUCH_POLL_BATCH 16
#define LOOKS_PER_POLL 32
#define LAST_BYTE_LIMIT 64

/* A signalled request's id is its lane, and above that the number of requests it completes. */
#define LANE_BITS 16
#define LANE_MASK ((UINT64_C(1) << LANE_BITS) - 1)
_Static_assert(PERF_MAX_QPS - 1 <= LANE_MASK, "a lane's index fits an id");

HOT uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* Verification */

static void fill_message(const struct perf_rig *rig, const struct perf_lane *lane, uint64_t message)
{
    perf_pattern_fill((struct perf_pattern){message, lane->index, rig->listening},
                      rig->source.data + perf_rig_slot(rig, lane, message), rig->plan.size);
}

static rp_status check_message(const struct perf_rig *rig, const struct perf_lane *lane,
                               uint64_t message)
{
    return perf_pattern_check((struct perf_pattern){message, lane->index, !rig->listening},
                              rig->sink.data + perf_rig_slot(rig, lane, message), rig->plan.size);
}

static rp_status check_counter(const uint8_t *counter, uint64_t expected)
{
    uint64_t value;

    memcpy(&value, counter, sizeof(value));
    if (value == expected)
        return RP_OK;
    return rp_fail(RP_ERR_PROTOCOL,
                   "verification failed: the counter is %" PRIu64 " after %" PRIu64 " additions",
                   value, expected);
}

RARE rp_status check_receive(const struct perf_rig *rig, const struct perf_lane *lane,
                             const rp_wc *wc)
{
    if (wc->length != rig->plan.size)
        return rp_fail(RP_ERR_PROTOCOL, "verification failed: %u bytes arrived, not %u", wc->length,
                       rig->plan.size);
    return check_message(rig, lane, lane->received);
}

RARE rp_status check_fetched(const struct perf_rig *rig, const struct perf_lane *lane, uint64_t end)
{
    for (uint64_t i = lane->completed; i < end; i++) {
        if (rig->sends->opcode == RP_OP_READ)
            PERF_TRY(check_message(rig, lane, i));
        else if (rig->sends->opcode == RP_OP_FETCH_ADD)
            PERF_TRY(check_counter(rig->sink.data + perf_rig_slot(rig, lane, i), i));
    }
    return RP_OK;
}

/* Points `count` prebuilt requests at their own slots, and fills those that carry data. */
RARE void aim_requests(struct perf_rig *rig, const struct perf_lane *lane, uint32_t first,
                       uint32_t count)
{
    for (uint32_t i = 0; i < count && rig->sends->sge_count != 0; i++) {
        rp_send_wr *wr = &rig->sends[first + i];
        const size_t slot = perf_rig_slot(rig, lane, lane->posted + i);
        const bool fetches = wr->opcode == RP_OP_READ || wr->opcode == RP_OP_FETCH_ADD;

        rig->send_sges[first + i] =
            rp_mr_sge(fetches ? rig->sink.mr : rig->source.mr, slot, rig->plan.size);
        if (wr->opcode != RP_OP_SEND && wr->opcode != RP_OP_FETCH_ADD)
            wr->remote_addr = rig->peer.addr + slot;
        if (!fetches)
            fill_message(rig, lane, lane->posted + i);
    }
}

/* Posting and polling */

HOT uint64_t send_room(const struct perf_rig *rig, const struct perf_lane *lane)
{
    return rig->plan.depth - (lane->posted - lane->completed);
}

HOT rp_status post(struct perf_rig *rig, struct perf_lane *lane, uint32_t count, bool must_signal)
{
    const uint64_t end = lane->posted + count;
    uint32_t first = 0;

    if (must_signal || end - lane->signalled >= rig->step) {
        first = rig->plan.batch + 1 - count;
        rig->sends[rig->plan.batch].id = end << LANE_BITS | lane->index;
        lane->signalled = end;
    }
    if (UNLIKELY(rig->plan.verify))
        aim_requests(rig, lane, first, count);
    lane->posted = end;
    return rp_post_send(lane->qp, rig->sends + first, count, NULL);
}

HOT rp_status repost(struct perf_rig *rig, struct perf_lane *lane, uint32_t count)
{
    lane->reposted += count;
    return perf_rig_post_receives(rig, lane, lane->reposted - count, count);
}

HOT rp_status repost_if_due(struct perf_rig *rig, struct perf_lane *lane)
{
    return lane->received - lane->reposted >= rig->step ? repost(rig, lane, rig->step) : RP_OK;
}

/* Nothing has come for a while: let a peer that shares this core run, and see that it lives. */
RARE rp_status stalled(struct perf_rig *rig)
{
    sched_yield();
    if (rig->idle_polls % POLLS_PER_CHECK != 0)
        return RP_OK;
    if (rig->idle_polls == POLLS_PER_CHECK)
        rig->idle_since_ns = perf_now_ns();
    return perf_session_check(rig->session, rig->idle_since_ns);
}

RARE rp_status request_failed(const struct perf_rig *rig, const rp_wc *wc)
{
    PERF_TRY(perf_session_check(rig->session, perf_now_ns()));
    if (wc->status == RP_WC_FLUSH_ERR)
        return rp_fail(RP_ERR_DISCONNECTED, "the connection to the peer has ended");
    return rp_fail(RP_ERR_DISCONNECTED, "a request failed with %s: %s",
                   rp_wc_status_name(wc->status), rp_wc_status_text(wc->status));
}

/* Returns how many completions it took, which may be none, or a failure. */
HOT int take(struct perf_rig *rig, rp_wc *wcs, int max)
{
    const int count = rig->plan.sleep ? rp_cq_wait(rig->cq, wcs, max, PERF_NAP_MS)
                                      : rp_cq_poll(rig->cq, wcs, max);

    if (count != 0) {
        rig->idle_polls = 0;
        return count;
    }
    rig->idle_polls += rig->plan.sleep ? POLLS_PER_CHECK : 1;
    return UNLIKELY(rig->idle_polls % POLLS_PER_YIELD == 0) ? stalled(rig) : 0;
}

HOT bool is_receive(const rp_wc *wc)
{
    return wc->opcode >= RP_WC_RECV;
}

/* Books a completion to its lane. */
HOT rp_status account(struct perf_rig *rig, struct perf_lane *lane, const rp_wc *wc)
{
    if (UNLIKELY(wc->status != RP_WC_SUCCESS))
        return request_failed(rig, wc);
    if (is_receive(wc)) {
        if (UNLIKELY(rig->plan.verify) && rig->sink.mr != NULL)
            PERF_TRY(check_receive(rig, lane, wc));
        lane->received++;
    } else {
        if (UNLIKELY(rig->plan.verify))
            PERF_TRY(check_fetched(rig, lane, wc->id >> LANE_BITS));
        lane->completed = wc->id >> LANE_BITS;
    }
    return RP_OK;
}

/* Latency */

HOT rp_status take_one(struct perf_rig *rig, struct perf_lane *lane)
{
    rp_wc wc;
    const int count = take(rig, &wc, 1);

    return count > 0 ? account(rig, lane, &wc) : (rp_status)count;
}

HOT rp_status await_room(struct perf_rig *rig, struct perf_lane *lane)
{
    while (UNLIKELY(send_room(rig, lane) == 0))
        PERF_TRY(take_one(rig, lane));
    return RP_OK;
}

HOT rp_status await_receive(struct perf_rig *rig, struct perf_lane *lane, uint64_t number)
{
    while (lane->received < number)
        PERF_TRY(take_one(rig, lane));
    return RP_OK;
}

static rp_status ping_pong(struct perf_rig *rig, uint64_t count)
{
    struct perf_lane *lane = rig->lanes;
    const bool answers = rig->listening;

    for (; count > 0; count--) {
        if (answers)
            PERF_TRY(await_receive(rig, lane, lane->posted + 1));
        PERF_TRY(await_room(rig, lane));
        PERF_TRY(post(rig, lane, 1, false));
        /* Housekeeping goes here, while the message is on its way. */
        PERF_TRY(repost_if_due(rig, lane));
        if (!answers)
            PERF_TRY(await_receive(rig, lane, lane->posted));
    }
    return RP_OK;
}

/* The device writes this byte, from another thread or process, outside C's memory model. */
__attribute__((no_sanitize("thread"))) static inline bool shows(const volatile uint8_t *byte,
                                                                uint8_t value)
{
    for (int i = 0; i < LOOKS_PER_POLL; i++) {
        if (*byte == value)
            return true;
    }
    return false;
}

HOT rp_status await_write(struct perf_rig *rig, struct perf_lane *lane, size_t mark_offset)
{
    while (!shows(rig->sink.data + mark_offset, (uint8_t)(lane->received + 1)))
        PERF_TRY(take_one(rig, lane));
    __atomic_signal_fence(__ATOMIC_ACQUIRE);
    rig->idle_polls = 0;
    if (UNLIKELY(rig->plan.verify)) {
        __sync_synchronize();
        PERF_TRY(check_message(rig, lane, lane->received));
    }
    lane->received++;
    return RP_OK;
}

/* Each side watches a byte of its memory. In a message of one cache line that is the last byte.
 * The lines of a longer one may land in any order, so a second write follows it with the mark. */
static rp_status ping_pong_in_memory(struct perf_rig *rig, uint64_t count)
{
    struct perf_lane *lane = rig->lanes;
    const bool answers = rig->listening;
    const bool mark_follows = rig->plan.verify || rig->plan.size > LAST_BYTE_LIMIT;
    const size_t mark_offset = mark_follows ? rig->flag_offset : rig->plan.size - 1;
    const rp_sge mark_sge = rp_mr_sge(rig->source.mr, mark_offset, 1);
    const rp_send_wr mark = {.sges = &mark_sge,
                             .sge_count = 1,
                             .opcode = RP_OP_WRITE,
                             .flags = rig->max_inline != 0 ? RP_SEND_INLINE : 0,
                             .remote_addr = rig->peer.addr + mark_offset,
                             .rkey = rig->peer.rkey};

    for (; count > 0; count--) {
        if (answers)
            PERF_TRY(await_write(rig, lane, mark_offset));
        PERF_TRY(await_room(rig, lane));
        rig->source.data[mark_offset] = (uint8_t)(lane->posted + 1);
        PERF_TRY(post(rig, lane, 1, false));
        if (mark_follows)
            PERF_TRY(rp_post_send(lane->qp, &mark, 1, NULL));
        if (lane->completed != lane->signalled)
            PERF_TRY(take_one(rig, lane));
        if (!answers)
            PERF_TRY(await_write(rig, lane, mark_offset));
    }
    return RP_OK;
}

static rp_status fetch_one_by_one(struct perf_rig *rig, uint64_t count)
{
    struct perf_lane *lane = rig->lanes;

    for (; count > 0; count--) {
        PERF_TRY(post(rig, lane, 1, true));
        while (lane->completed != lane->posted)
            PERF_TRY(take_one(rig, lane));
    }
    return RP_OK;
}

/* Bandwidth. The receiver of sends returns an empty message, a credit, for each `step` of them that
 * it has taken and replaced, and one for the rest at the end of a pass. So no send finds the
 * receiver unready, and the last credit tells the sender that every message is in its buffer. */

HOT uint64_t settled(const struct perf_rig *rig, const struct perf_lane *lane)
{
    return rig->receives ? smaller(lane->completed, lane->credited) : lane->completed;
}

HOT rp_status fill_window(struct perf_rig *rig, struct perf_lane *lane)
{
    const uint64_t limit = smaller(lane->goal, settled(rig, lane) + rig->plan.depth);
    const uint32_t batch = rig->plan.batch;

    while (lane->posted + batch < limit)
        PERF_TRY(post(rig, lane, batch, false));
    if (lane->posted < limit)
        return post(rig, lane, (uint32_t)(limit - lane->posted), limit == lane->goal);
    return RP_OK;
}

static rp_status flood(struct perf_rig *rig, uint64_t count)
{
    for (uint32_t i = 0; i < rig->busy_qps; i++)
        PERF_TRY(fill_window(rig, &rig->lanes[i]));
    while (count > 0) {
        rp_wc wcs[POLL_BATCH];
        const int taken = take(rig, wcs, POLL_BATCH);

        if (UNLIKELY(taken < 0))
            return (rp_status)taken;
        for (const rp_wc *wc = wcs; wc < wcs + taken; wc++) {
            struct perf_lane *lane = &rig->lanes[wc->id & LANE_MASK];
            const uint64_t before = settled(rig, lane);

            PERF_TRY(account(rig, lane, wc));
            if (is_receive(wc)) {
                lane->credited = smaller(lane->credited + rig->step, lane->goal);
                PERF_TRY(repost_if_due(rig, lane));
            }
            count -= settled(rig, lane) - before;
            PERF_TRY(fill_window(rig, lane));
        }
    }
    return RP_OK;
}

/* Returns the credits that are due, and takes their messages off `left`. */
static rp_status give_credits(struct perf_rig *rig, struct perf_lane *lane, uint64_t *left)
{
    for (;;) {
        const uint32_t count = (uint32_t)smaller(rig->step, lane->goal - lane->reposted);

        if (count == 0 || lane->received - lane->reposted < count || send_room(rig, lane) == 0)
            return RP_OK;
        PERF_TRY(repost(rig, lane, count));
        PERF_TRY(post(rig, lane, 1, false));
        *left -= count;
    }
}

static rp_status absorb(struct perf_rig *rig, uint64_t count)
{
    while (count > 0) {
        rp_wc wcs[POLL_BATCH];
        const int taken = take(rig, wcs, POLL_BATCH);

        if (UNLIKELY(taken < 0))
            return (rp_status)taken;
        for (const rp_wc *wc = wcs; wc < wcs + taken; wc++) {
            struct perf_lane *lane = &rig->lanes[wc->id & LANE_MASK];

            PERF_TRY(account(rig, lane, wc));
            if (lane->received - lane->reposted >= rig->step || lane->received == lane->goal)
                PERF_TRY(give_credits(rig, lane, &count));
        }
    }
    return RP_OK;
}

/* --touch: ordinary code, which builds each request as it posts it, signals every send, reposts
 * each receive once it has read it, and leaves flow control to RNR retries. The depth is a power of
 * two.
 */

HOT rp_status take_some(struct perf_rig *rig, struct perf_lane *lane)
{
    rp_wc wcs[TOUCH_POLL_BATCH];
    const int count = take(rig, wcs, TOUCH_POLL_BATCH);

    for (int i = 0; i < count; i++)
        PERF_TRY(account(rig, lane, &wcs[i]));
    return count < 0 ? (rp_status)count : RP_OK;
}

/* A side with no source sends empty messages. */
HOT rp_status produce(struct perf_rig *rig, struct perf_lane *lane)
{
    const size_t slot = (lane->posted & (rig->plan.depth - 1)) * rig->plan.size;
    rp_sge sge;
    rp_send_wr wr = {
        .id = (lane->posted + 1) << LANE_BITS, .sges = &sge, .flags = RP_SEND_SIGNALED};

    while (send_room(rig, lane) == 0)
        PERF_TRY(take_some(rig, lane));
    if (rig->source.mr != NULL) {
        touch_write(rig->source.data + slot, rig->plan.size, lane->posted);
        sge = rp_mr_sge(rig->source.mr, slot, rig->plan.size);
        wr.sge_count = 1;
    }
    lane->posted++;
    return rp_post_send(lane->qp, &wr, 1, NULL);
}

HOT rp_status consume(struct perf_rig *rig, struct perf_lane *lane)
{
    const size_t slot = (lane->reposted & (rig->plan.depth - 1)) * rig->plan.size;
    rp_sge sge;
    rp_recv_wr wr = {.sges = &sge};

    while (lane->received == lane->reposted)
        PERF_TRY(take_some(rig, lane));
    if (rig->sink.mr != NULL) {
        if (UNLIKELY(!touch_read(rig->sink.data + slot, rig->plan.size, lane->reposted)))
            return perf_pattern_wrong_sum(lane->reposted);
        sge = rp_mr_sge(rig->sink.mr, slot, rig->plan.size);
        wr.sge_count = 1;
    }
    lane->reposted++;
    return rp_post_recv(lane->qp, &wr, 1, NULL);
}

/* A ping-pong answers every message, and a flood only the last. */
static rp_status work_as_application(struct perf_rig *rig, uint64_t count)
{
    struct perf_lane *lane = rig->lanes;
    const bool answers_each = perf_plan_shape(&rig->plan) == PERF_PING_PONG;

    for (; count > 0; count--) {
        const bool answered = answers_each || count == 1;

        if (rig->listening)
            PERF_TRY(consume(rig, lane));
        if (!rig->listening || answered)
            PERF_TRY(produce(rig, lane));
        if (!rig->listening && answered)
            PERF_TRY(consume(rig, lane));
    }
    return RP_OK;
}

/* Passes */

static bool target_is_passive(const struct perf_rig *rig)
{
    return !rig->receives && perf_plan_shape(&rig->plan) != PERF_PING_PONG;
}

/* A software device's thread works on a passive target's memory. The client's messages order that
 * with our accesses, but ThreadSanitizer cannot see through another process. It sees the QP's lock.
 */
static void meet_device_thread(const struct perf_rig *rig)
{
    for (uint32_t i = 0; rig->plan.verify && rig->listening && i < rig->busy_qps; i++)
        rp_qp_query(rig->lanes[i].qp, &(rp_qp_info){.size = sizeof(rp_qp_info)});
}

uint64_t perf_pass_limit(const struct perf_rig *rig)
{
    /* A passive target can fill or check its slots only between passes. */
    if (rig->plan.verify && target_is_passive(rig) && rig->plan.test != PERF_ATOMIC_LAT)
        return (uint64_t)rig->plan.depth * rig->busy_qps;
    return PERF_MAX_COUNT;
}

void perf_pass_begin(struct perf_rig *rig, uint64_t count)
{
    const bool offers_data = rig->plan.verify && rig->listening && rig->sends->opcode == RP_OP_READ;

    rig->idle_polls = 0;
    for (uint32_t i = 0; i < rig->busy_qps; i++) {
        struct perf_lane *lane = &rig->lanes[i];

        lane->start = lane->goal;
        lane->goal += count / rig->busy_qps + (i < count % rig->busy_qps);
        for (uint64_t message = lane->start; offers_data && message < lane->goal; message++)
            fill_message(rig, lane, message);
    }
    meet_device_thread(rig);
}

rp_status perf_pass_run(struct perf_rig *rig, uint64_t count)
{
    if (rig->listening && target_is_passive(rig))
        return RP_OK;
    if (rig->plan.touch)
        return work_as_application(rig, count);
    switch (perf_plan_shape(&rig->plan)) {
    case PERF_PING_PONG:
        return rig->receives ? ping_pong(rig, count) : ping_pong_in_memory(rig, count);
    case PERF_FETCH:
        return fetch_one_by_one(rig, count);
    case PERF_FLOOD:
        break;
    }
    return rig->listening ? absorb(rig, count) : flood(rig, count);
}

rp_status perf_pass_end(struct perf_rig *rig)
{
    if (!rig->plan.verify || !rig->listening)
        return RP_OK;
    meet_device_thread(rig);
    if (rig->plan.test == PERF_ATOMIC_LAT)
        return check_counter(rig->source.data, rig->lanes->goal);
    for (uint32_t i = 0; rig->plan.test == PERF_WRITE_BW && i < rig->busy_qps; i++) {
        for (uint64_t message = rig->lanes[i].start; message < rig->lanes[i].goal; message++)
            PERF_TRY(check_message(rig, &rig->lanes[i], message));
    }
    return RP_OK;
}
