/* What the tests of the verbs backend share. They use the public API, over the stand-in. */
#ifndef TESTS_UNIT_IB_FIXTURE_H
#define TESTS_UNIT_IB_FIXTURE_H

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>
#include <rdmaproxy/rdmaproxy.h>

#include "fake.h"
#include "support/check.h"

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

#define assert_status(call, wanted) assert_status_at(call, wanted, "", __FILE__, __LINE__)
#define assert_ok(call) assert_status(call, RP_OK)
/* The call fails with this status, and its sentence holds these words. */
#define assert_refused(call, wanted, words) \
    assert_status_at(call, wanted, words, __FILE__, __LINE__)

/* Whatever is set here when a test ends is released, and nothing may then be left. */
struct rig {
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr;
    rp_cq *cq;
    rp_srq *srq;
    rp_qp *qp;
    rp_ah *ah;
    rp_listener *listener;
};

extern struct rig rig;
/* At 10.0.0.2, or with LID 9. */
extern const rp_endpoint peer_endpoint;

int set_up(void **state);
int tear_down(void **state);
void assert_status_at(int status, int wanted, const char *words, const char *file, int line);

/* Opens "fake0", with a PD and a CQ. */
void open_rig(void);
void release_rig(void);
/* Fills in the size and the CQ, and opens the rig if need be. */
void make_qp(rp_qp_attr attr);
void make_connected_qp(rp_qp_attr attr);
void make_ah(void);

rp_gid gid_of(const char *text);
rp_qp_info query_qp(void);
uint64_t qp_counter(rp_qp *qp, const char *name);
void post_receives(uint64_t first_id, uint32_t count);
void post_sends(uint64_t first_id, uint32_t count);
/* The CQ gives exactly these flushed requests, in order, and nothing else. */
void assert_flushed(const uint64_t *ids, int count);

rp_event next_event(rp_event_type wanted);
/* Nothing else was raised before now. */
void assert_no_more_events(void);
/* Waits for the service thread to bring one of the stand-in's counters to a value. */
void await_count(const int *counter, int wanted);
bool is_readable(int fd);

#endif
