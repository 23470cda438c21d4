/* Backends that do nothing but what a test tells them to, linked in place of the real list.
 * "fake0" (no active port) and "fake1" pose as adapters; "shm" sleeps by itself and has no extras.
 */
#ifndef TESTS_UNIT_CORE_FAKE_H
#define TESTS_UNIT_CORE_FAKE_H

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "core/backend.h"
#include "support/check.h"

#include <cmocka.h>

#define FAKE_MAX_PDS 4
#define FAKE_MAX_DEPTH 8192
#define FAKE_MAX_SGE 4
#define FAKE_MAX_READ_SGE 2
#define FAKE_MAX_MESSAGE (1U << 20)

struct fake {
    const char *failing;        /* the operation that gives RP_ERR_SYSTEM */
    _Atomic(const char *) slow; /* the operation that waits, unlocked, until this is changed */
    _Atomic unsigned slow_calls;
    uint64_t lacks;        /* rp_cap bits that devices opened from now on leave out */
    bool adapters_lack_rc; /* in listings */
    bool never_drains;
    rp_mr last_region; /* as the backend got it */
    char last_source[RP_ADDRESS_MAX];
    int adapter_count;
    bool answers_at_once; /* connect and accept succeed before they return */
    rp_link_layer link_layer;
    rp_gid_type gid_type;
    rp_gid gids[3]; /* zero: a hole */
    _Atomic unsigned live_objects;
    _Atomic unsigned adapter_look_ups;
    _Atomic unsigned rejects;
    _Atomic unsigned disconnects;
    _Atomic unsigned attachments;
    _Atomic unsigned sleeps;
    _Atomic uint64_t polls;
    _Atomic uint64_t complete_at_poll; /* that poll finds a completion; 0 for none */
    _Atomic bool complete_in_sleep;
};
extern struct fake fake;

void fake_complete(rp_cq *cq, unsigned count);
/* Null if the backlog is full. */
rp_request *fake_request(rp_listener *listener, const char *private_data);
/* Needs the device's mutex. */
void fake_establish(rp_qp *qp, const char *private_data);
void fake_lose(rp_device *device);

/* What most tests start with. Teardown releases what is still set, and checks that nothing leaked.
 */
struct rig {
    rp_device *device;
    rp_pd *pd;
    rp_cq *cq;
    rp_qp *qp;
};
int rig_up(void **state);
int rig_up_shm(void **state);
int rig_down(void **state);
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_up, rig_down)

/* On the rig's CQ. */
rp_status rig_qp(const struct rig *rig, rp_qp_attr attr, rp_qp **qp);
rp_qp_state state_of(rp_qp *qp);
bool is_readable(int fd);
unsigned count_descriptors(void);
/* Takes the next event, which must be waiting already or come soon. */
rp_event take_event(rp_event_queue *queue, rp_event_type type);
pthread_t start_thread(void *(*run_thread)(void *), void *argument);

#define skip_for(reason) (print_message("skipped: %s\n", reason), skip())
#define assert_ok(call) ((void)expect_ok(call))
#define assert_fails(call, status, words) (expect_status(call, status), expect_mention(words))
#define assert_no_event(queue) expect_status(rp_event_wait(queue, &(rp_event){0}, 0), RP_ERR_AGAIN)
#define await(condition)                                                                \
    for (const int64_t until = now_ms() + 3 * PATIENCE_MS; !(condition); sleep_us(200)) \
    expect(now_ms() < until)

#endif
