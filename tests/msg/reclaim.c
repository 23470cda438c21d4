/* After a timeout, a cancellation or a close, a buffer is the caller's alone. */
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "msg/channel.h"
#include "traffic.h"

static void offer_is_taken_back(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    uint8_t *data = memory_get(MIB, true);
    expect_status(rp_channel_send(me.channel, data, MIB, 5), RP_ERR_TIMEOUT);
    expect_ok(rp_channel_start_send(me.channel, data, MIB));
    expect_status(rp_channel_finish(me.channel, RP_SENDING), RP_ERR_AGAIN);
    expect_status(rp_channel_cancel(me.channel, RP_SENDING), RP_ERR_CANCELED);
    expect_ok(rp_channel_cancel(me.channel, RP_SENDING));
    memory_put(data, true);

    struct parcel parcel = {.length = 2 * MIB, .tag = 5};
    side_start(peer, expect_parcel, &parcel, sizeof parcel);
    send_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
    expect_equal(my_info().resumes, 0);
    part(peer);
}

/* Closing cancels a started send, but does not tell whether that was too late. */
static int expect_parcel_unless_withdrawn(void *args)
{
    const struct parcel *parcel = args;
    uint8_t *data = memory_get(parcel->length, false);
    const int result = rp_channel_recv(me.channel, data, parcel->length, 3 * PATIENCE_MS);
    if (result != RP_ERR_DISCONNECTED) {
        expect_equal(expect_ok(result), parcel->length);
        expect(matches(data, parcel->length, parcel->tag, 0));
    }
    memory_put(data, false);
    return RP_OK;
}

/* The peer has the key and has posted its read when the sender takes the buffer back. */
static void late_read(const void *argument)
{
    need_faults();
    const bool from_hub = strstr(argument, "hub") != NULL;
    const bool closes = strstr(argument, "close") != NULL;
    struct side *peer = pair_up(&(struct setup){0});
    struct parcel parcel = {.length = MIB, .tag = 9};
    uint64_t delay_us = 1000 * (uint64_t)scaled_ms(400);
    expect_ok(SIDE_CALL(peer, delay_reads, &delay_us));
    side_start(peer, closes ? expect_parcel_unless_withdrawn : expect_parcel, &parcel,
               sizeof parcel);

    uint8_t *data =
        from_hub ? memory_get(MIB, true)
                 : mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill(data, MIB, parcel.tag, 0);
    expect_ok(rp_channel_start_send(me.channel, data, MIB));
    await_dump("a segment is being read");
    bool withdrawn = false;
    if (closes) {
        /* The channel may resume during the call, and a quick peer then confirms the close. */
        const int result = rp_channel_close(me.channel, 0);
        expect(result == RP_ERR_AGAIN || result == RP_OK);
        me.channel = NULL;
    } else {
        /* The channel may resume before the call returns, and so learn that nothing arrived. */
        const int result = rp_channel_cancel(me.channel, RP_SENDING);
        withdrawn = result == RP_ERR_CANCELED;
        expect(withdrawn || result == RP_OK);
    }
    scribble(data, MIB);
    if (!from_hub)
        expect(munmap(data, MIB) == 0);
    if (withdrawn)
        send_parcel(&parcel);
    side_finish(peer, &parcel, sizeof parcel);
    if (from_hub)
        memory_put(data, true);
    if (me.channel == NULL)
        await_dump("channels 0 of");
    part(peer);
}

/* The receiver's own read is still to land when it takes the buffer back. */
static void late_landing(const void *argument)
{
    need_faults();
    struct side *peer = pair_up(&(struct setup){.attr.zero_copy_threshold = KIB});
    struct parcel parcel = {.length = MIB, .tag = 3, .from_hub = true};
    uint8_t *data = memory_get(MIB, argument != NULL);
    uint64_t delay_us = 1000 * (uint64_t)scaled_ms(400);
    expect_ok(delay_reads(&delay_us));
    side_start(peer, send_parcel, &parcel, sizeof parcel);
    expect_ok(rp_channel_start_recv(me.channel, data, MIB));
    await_dump("a segment is being read");
    const int result = rp_channel_cancel(me.channel, RP_RECEIVING);
    scribble(data, MIB);
    /* Only a badly stalled machine lets the read win. */
    if (result != MIB) {
        expect_status(result, RP_ERR_CANCELED);
        expect_parcel(&parcel);
        expect_equal(my_info().resumes, 1);
    }
    side_finish(peer, &parcel, sizeof parcel);
    expect(is_scribbled(data, MIB));
    rp_fault_clear(NULL);
    memory_put(data, argument != NULL);
    part(peer);
}

static int send_without_waiting(void *args)
{
    const struct parcel *parcel = args;
    uint8_t *data = memory_get(parcel->length, false);
    fill(data, parcel->length, parcel->tag, 0);
    const rp_status status = rp_channel_send(me.channel, data, parcel->length, 0);
    memory_put(data, false);
    return status;
}

/* Has the peer send a parcel, and returns once its first frame is here. */
static void await_start_of(struct side *peer, struct parcel *parcel)
{
    expect_ok(SIDE_CALL(peer, send_without_waiting, parcel));
    expect_equal(rp_channel_peek(me.channel, PATIENCE_MS), parcel->length);
}

static void timeout_in_mid_message(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    struct parcel parcel = {.length = 100 * KIB, .tag = 4};
    uint8_t *data = memory_get(parcel.length, false);
    await_start_of(peer, &parcel);
    side_stop(peer);
    expect_status(rp_channel_recv(me.channel, data, parcel.length, 5), RP_ERR_TIMEOUT);
    scribble(data, parcel.length);
    side_continue(peer);
    expect_status(rp_channel_recv(me.channel, data, 1, PATIENCE_MS), RP_ERR_LIMIT);
    expect_parcel(&parcel);
    expect(is_scribbled(data, parcel.length));
    memory_put(data, false);
    part(peer);
}

static void peer_dies_in_mid_message(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    struct parcel parcel = {.length = 100 * KIB};
    uint8_t *data = memory_get(parcel.length, false);
    await_start_of(peer, &parcel);
    shorten_failover(scaled_ms(300));
    side_stop(peer);
    expect_status(rp_channel_recv(me.channel, data, parcel.length, 0), RP_ERR_AGAIN);
    side_kill(peer);
    expect_status(rp_channel_recv(me.channel, data, parcel.length, PATIENCE_MS),
                  RP_ERR_UNREACHABLE);
    expect_status(rp_channel_peek(me.channel, 0), RP_ERR_UNREACHABLE);
    expect_status(rp_channel_recv(me.channel, data, 1, 0), RP_ERR_UNREACHABLE);
    memory_put(data, false);
    leave_alone();
}

/* A read that is overdue gets no more time. Every try would otherwise wait out the grace, so one
 * that does not is proof, however busy the machine is. */
static void overdue_read_gets_no_grace(const void *unused)
{
    (void)unused;
    need_faults();
    const int64_t grace_ms = 50;
    const int64_t deadline = now_ms() + PATIENCE_MS;
    for (bool prompt = false; !prompt;) {
        expect(now_ms() < deadline);
        struct side *peer = pair_up(&(struct setup){0});
        struct parcel parcel = {.length = MIB, .tag = 9};
        uint64_t delay_us = 1000 * (uint64_t)scaled_ms(300);
        uint8_t *data = memory_get(MIB, true);
        fill(data, MIB, parcel.tag, 0);
        expect_ok(SIDE_CALL(peer, delay_reads, &delay_us));
        side_start(peer, expect_parcel, &parcel, sizeof parcel);
        expect_ok(rp_channel_start_send(me.channel, data, MIB));
        await_dump("a segment is being read");
        sleep_us(1000 * (grace_ms + 20));
        const int64_t start = now_ms();
        const int result = rp_channel_cancel(me.channel, RP_SENDING);
        prompt = now_ms() - start < grace_ms;
        if (result == RP_ERR_CANCELED)
            send_parcel(&parcel);
        side_finish(peer, &parcel, sizeof parcel);
        memory_put(data, true);
        part(peer);
    }
}

static _Atomic int copies_to_refuse;
static atomic_bool refusing_in_mid_message;

static bool is_in_mid_message(void)
{
    rp__hub_acquire(me.hub);
    const bool begun = me.channel->out.begun || me.channel->in.active;
    rp__hub_release(me.hub);
    return begun;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
struct rp__copy *__real_rp__copy_create(rp_hub *hub, uint32_t length, bool sparse);
struct rp__copy *__wrap_rp__copy_create(rp_hub *hub, uint32_t length, bool sparse);

struct rp__copy *__wrap_rp__copy_create(rp_hub *hub, uint32_t length, bool sparse)
{
    if (refusing_in_mid_message && is_in_mid_message())
        return NULL;
    if (copies_to_refuse == 0)
        return __real_rp__copy_create(hub, length, sparse);
    copies_to_refuse--;
    return NULL;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* A call with a timeout gets the memory for its copy before the message begins, or leaves the
 * message alone. */
static void send_reserves_first(const void *argument)
{
    struct side *peer =
        pair_up(&(struct setup){.attr = {.window = 2, .zero_copy_threshold = UINT32_MAX}});
    struct parcel parcel = {.length = *(const uint32_t *)argument, .tag = 4};
    uint8_t *data = memory_get(parcel.length, false);
    scribble(data, parcel.length);
    copies_to_refuse = INT_MAX;
    expect_status(rp_channel_send(me.channel, data, parcel.length, 0), RP_ERR_AGAIN);
    expect_status(rp_channel_send(me.channel, data, parcel.length, 10), RP_ERR_TIMEOUT);
    expect_mention("waiting for memory");
    copies_to_refuse = 0;

    refusing_in_mid_message = true;
    fill(data, parcel.length, parcel.tag, 0);
    expect_ok(rp_channel_send(me.channel, data, parcel.length, 10));
    refusing_in_mid_message = false;
    scribble(data, parcel.length);
    SIDE_CALL(peer, expect_parcel, &parcel);

    parcel.tag++;
    copies_to_refuse = 3;
    side_start(peer, expect_parcel, &parcel, sizeof parcel);
    fill(data, parcel.length, parcel.tag, 0);
    expect_ok(rp_channel_send(me.channel, data, parcel.length, PATIENCE_MS));
    expect_equal(copies_to_refuse, 0);
    side_finish(peer, &parcel, sizeof parcel);
    memory_put(data, false);
    part(peer);
}

static void receive_reserves_first(const void *argument)
{
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    struct parcel parcel = {.length = *(const uint32_t *)argument, .tag = 4};
    uint8_t *data = memory_get(parcel.length, false);
    await_start_of(peer, &parcel);
    side_stop(peer);
    copies_to_refuse = INT_MAX;
    expect_status(rp_channel_recv(me.channel, data, parcel.length, 0), RP_ERR_AGAIN);
    expect_status(rp_channel_recv(me.channel, data, parcel.length, 10), RP_ERR_TIMEOUT);
    expect_mention("waiting for memory");
    copies_to_refuse = 0;

    refusing_in_mid_message = true;
    expect_status(rp_channel_recv(me.channel, data, parcel.length, 10), RP_ERR_TIMEOUT);
    refusing_in_mid_message = false;
    scribble(data, parcel.length);
    side_continue(peer);
    expect_parcel(&parcel);
    expect(is_scribbled(data, parcel.length));
    memory_put(data, false);
    part(peer);
}

static void close_does_not_wait_for_memory(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    uint8_t *data = memory_get(100 * KIB, false);
    scribble(data, 100 * KIB);
    expect_ok(rp_channel_start_send(me.channel, data, 100 * KIB));
    copies_to_refuse = INT_MAX;
    const int64_t start = now_ms();
    expect_status(rp_channel_close(me.channel, 10), RP_ERR_NO_MEMORY);
    expect(now_ms() - start < PATIENCE_MS); /* half of failover_ms */
    copies_to_refuse = 0;
    me.channel = NULL;
    memory_put(data, false);
    side_kill(peer);
    party_leave(NULL);
}

/* A started transfer has no reserve. This is how a shortage ends that its cancellation meets. */
enum shortage { PASSES, OUTLASTS_MESSAGE, OUTLASTS_FAILOVER };
static const enum shortage shortages[] = {PASSES, OUTLASTS_MESSAGE, OUTLASTS_FAILOVER};

static void begin_shortage(enum shortage shortage)
{
    copies_to_refuse = shortage == PASSES ? 3 : INT_MAX;
    if (shortage == OUTLASTS_FAILOVER)
        shorten_failover(50);
}

static void end_shortage(enum shortage shortage, struct side *peer)
{
    expect(copies_to_refuse == 0 || shortage != PASSES);
    copies_to_refuse = 0;
    if (shortage == OUTLASTS_FAILOVER) {
        expect_equal(my_info().state, RP_CHANNEL_FAILED);
        side_kill(peer);
        leave_alone();
    } else {
        part(peer);
    }
}

static void no_memory_in_mid_send(const void *argument)
{
    const enum shortage shortage = *(const enum shortage *)argument;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    struct parcel parcel = {.length = 100 * KIB, .tag = 4};
    uint8_t *data = memory_get(parcel.length, false);
    fill(data, parcel.length, parcel.tag, 0);
    expect_ok(rp_channel_start_send(me.channel, data, parcel.length));
    begin_shortage(shortage);
    if (shortage == OUTLASTS_MESSAGE)
        side_start(peer, expect_parcel, &parcel, sizeof parcel);
    expect_status(rp_channel_cancel(me.channel, RP_SENDING),
                  shortage == OUTLASTS_FAILOVER ? RP_ERR_NO_MEMORY : RP_OK);
    scribble(data, parcel.length);
    if (shortage == PASSES)
        side_start(peer, expect_parcel, &parcel, sizeof parcel);
    if (shortage != OUTLASTS_FAILOVER)
        side_finish(peer, &parcel, sizeof parcel);
    memory_put(data, false);
    end_shortage(shortage, peer);
}

static void no_memory_in_mid_receive(const void *argument)
{
    const enum shortage shortage = *(const enum shortage *)argument;
    struct side *peer = pair_up(&(struct setup){.attr.window = 2});
    struct parcel parcel = {.length = 100 * KIB, .tag = 4};
    uint8_t *data = memory_get(parcel.length, false);
    await_start_of(peer, &parcel);
    if (shortage != OUTLASTS_MESSAGE)
        side_stop(peer);
    expect_ok(rp_channel_start_recv(me.channel, data, parcel.length));
    begin_shortage(shortage);
    const int result = rp_channel_cancel(me.channel, RP_RECEIVING);
    if (shortage == PASSES) {
        expect_status(result, RP_ERR_CANCELED);
        scribble(data, parcel.length);
        side_continue(peer);
        expect_parcel(&parcel);
        expect(is_scribbled(data, parcel.length));
    } else if (shortage == OUTLASTS_MESSAGE) {
        expect_equal(result, parcel.length);
        expect(matches(data, parcel.length, parcel.tag, 0));
    } else {
        expect_status(result, RP_ERR_NO_MEMORY);
    }
    memory_put(data, false);
    end_shortage(shortage, peer);
}

static void *receive_for_ever(void *result)
{
    *(_Atomic int *)result = rp_channel_recv(me.channel, NULL, 0, RP_FOREVER);
    return NULL;
}

static void cancel_ends_a_blocked_call(const void *unused)
{
    (void)unused;
    struct side *peer = pair_up(&(struct setup){0});
    _Atomic int result = 1;
    pthread_t thread;
    expect(pthread_create(&thread, NULL, receive_for_ever, &result) == 0);
    for (; atomic_load(&result) == 1; sleep_us(1000))
        expect_ok(rp_channel_cancel(me.channel, RP_RECEIVING));
    pthread_join(thread, NULL);
    expect_equal(result, RP_ERR_CANCELED);
    part(peer);
}

static void impatient_traffic(const void *argument)
{
    struct side *peer = pair_up(&(struct setup){.stream = argument != NULL, .attr.window = 4});
    traffic_begin(peer, (struct traffic){.largest = 600 * KIB, .impatient = true});
    traffic_await(rounds(300));
    traffic_end(peer);
    part(peer);
}

void add_reclaim_cases(void)
{
    CASE("reclaim", offer_is_taken_back);
    suite_add("reclaim.late_read/cancel/hub", late_read, "cancel hub");
    suite_add("reclaim.late_read/cancel/mapped", late_read, "cancel");
    suite_add("reclaim.late_read/close/hub", late_read, "close hub");
    suite_add("reclaim.late_landing/hub", late_landing, "hub");
    suite_add("reclaim.late_landing/heap", late_landing, NULL);
    CASE("reclaim", timeout_in_mid_message);
    CASE("reclaim", peer_dies_in_mid_message);
    CASE("reclaim", overdue_read_gets_no_grace);
    static const uint32_t lengths[] = {100 * KIB, 3 * MIB};
    suite_add("reclaim.reserve/send/short", send_reserves_first, &lengths[0]);
    suite_add("reclaim.reserve/send/long", send_reserves_first, &lengths[1]);
    suite_add("reclaim.reserve/receive/short", receive_reserves_first, &lengths[0]);
    suite_add("reclaim.reserve/receive/long", receive_reserves_first, &lengths[1]);
    CASE("reclaim", close_does_not_wait_for_memory);
    suite_add("reclaim.no_memory/send/passes", no_memory_in_mid_send, &shortages[0]);
    suite_add("reclaim.no_memory/send/goes_on", no_memory_in_mid_send, &shortages[1]);
    suite_add("reclaim.no_memory/send/fails", no_memory_in_mid_send, &shortages[2]);
    suite_add("reclaim.no_memory/receive/passes", no_memory_in_mid_receive, &shortages[0]);
    suite_add("reclaim.no_memory/receive/goes_on", no_memory_in_mid_receive, &shortages[1]);
    suite_add("reclaim.no_memory/receive/fails", no_memory_in_mid_receive, &shortages[2]);
    CASE("reclaim", cancel_ends_a_blocked_call);
    suite_add("reclaim.impatient_traffic/channel", impatient_traffic, NULL);
    suite_add("reclaim.impatient_traffic/stream", impatient_traffic, "stream");
}
