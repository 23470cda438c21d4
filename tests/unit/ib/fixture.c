#include "fixture.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <poll.h>
#include <stdlib.h>

#include "ib/backend.h"

/* No other backend, so that none can be the default or make calls that a test has set to fail. */
const struct rp__backend *const rp__backends[] = {&rp__ib_backend, NULL};

struct rig rig;
const rp_endpoint peer_endpoint = {.gid = {{[10] = 0xff, 0xff, 10, 0, 0, 2}},
                                   .qp_num = FAKE_PEER_QP,
                                   .psn = FAKE_PEER_PSN,
                                   .lid = 9};

static int descriptors_before;

static int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    if (folder == NULL)
        return -1;
    while (readdir(folder) != NULL)
        count++;
    closedir(folder);
    return count;
}

int set_up(void **state)
{
    static const char *const settings[] = {"RDMAPROXY_DEVICE", "RDMAPROXY_GID_INDEX",
                                           "RDMAPROXY_ACK_TIMEOUT", "RDMAPROXY_RNR_DELAY"};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        unsetenv(settings[i]);
    rig = (struct rig){0};
    fake_reset();
    descriptors_before = count_descriptors();
    return 0;
}

int tear_down(void **state)
{
    (void)state;
    release_rig();
    return 0;
}

void release_rig(void)
{
    assert_ok(rp_listener_destroy(rig.listener));
    assert_ok(rp_qp_destroy(rig.qp));
    assert_ok(rp_ah_destroy(rig.ah));
    assert_ok(rp_srq_destroy(rig.srq));
    assert_ok(rp_cq_destroy(rig.cq));
    assert_ok(rp_mr_destroy(rig.mr));
    assert_ok(rp_pd_destroy(rig.pd));
    assert_ok(rp_device_close(rig.device));
    rig = (struct rig){0};
    fake_close_uevents();
    assert_string_equal(fake.complaint, "");
    assert_int_equal(fake.live, 0);
    assert_int_equal(count_descriptors(), descriptors_before);
}

void assert_status_at(int status, int wanted, const char *words, const char *file, int line)
{
    if (status == wanted && strstr(rp_last_error(), words) != NULL)
        return;
    print_error("wanted %s \"%s\", found %s \"%s\"\n", rp_status_name(wanted), words,
                rp_status_name(status), rp_last_error());
    _fail(file, line);
}

void open_rig(void)
{
    if (rig.device != NULL)
        return;
    const rp_cq_attr attr = {.size = sizeof attr, .depth = FAKE_QUEUE_MAX - 1, .context = &rig.cq};
    assert_ok(rp_device_open("fake0", NULL, &rig.device));
    assert_ok(rp_pd_create(rig.device, &rig.pd));
    assert_ok(rp_cq_create(rig.device, &attr, &rig.cq));
}

void make_qp(rp_qp_attr attr)
{
    open_rig();
    assert_ok(rp_qp_destroy(rig.qp));
    rig.qp = NULL;
    attr.size = sizeof attr;
    attr.send_cq = rig.cq;
    attr.context = &rig.qp;
    assert_ok(rp_qp_create(rig.pd, &attr, &rig.qp));
}

void make_connected_qp(rp_qp_attr attr)
{
    make_qp(attr);
    assert_ok(rp_connect_endpoint(rig.qp, &peer_endpoint));
}

void make_ah(void)
{
    const rp_ah_attr attr = {.size = sizeof attr, .gid = peer_endpoint.gid};
    assert_ok(rp_ah_create(rig.pd, &attr, &rig.ah));
}

rp_gid gid_of(const char *text)
{
    rp_gid gid;
    assert_int_equal(inet_pton(AF_INET6, text, gid.bytes), 1);
    return gid;
}

rp_qp_info query_qp(void)
{
    rp_qp_info info = {.size = sizeof info};
    assert_ok(rp_qp_query(rig.qp, &info));
    return info;
}

uint64_t qp_counter(rp_qp *qp, const char *name)
{
    static rp_counter counters[128];
    const int count = rp_qp_counters(qp, counters, COUNT_OF(counters));
    for (int i = 0; i < count; i++)
        if (strcmp(counters[i].name, name) == 0)
            return counters[i].value;
    fail_msg("there is no counter named %s", name);
    return 0;
}

void post_receives(uint64_t first_id, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        assert_ok(rp_post_recv(rig.qp, &(rp_recv_wr){.id = first_id + i}, 1, NULL));
}

void post_sends(uint64_t first_id, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        assert_ok(rp_post_send(rig.qp, &(rp_send_wr){.id = first_id + i, .ah = rig.ah}, 1, NULL));
}

void assert_flushed(const uint64_t *ids, int count)
{
    rp_wc wc;
    for (int i = 0; i < count; i++) {
        assert_int_equal(rp_cq_poll(rig.cq, &wc, 1), 1);
        assert_int_equal(wc.status, RP_WC_FLUSH_ERR);
        assert_int_equal(wc.id, ids[i]);
    }
    assert_int_equal(rp_cq_poll(rig.cq, &wc, 1), 0);
}

rp_event next_event(rp_event_type wanted)
{
    rp_event event;
    assert_ok(rp_event_wait(rp_device_events(rig.device), &event, PATIENCE_MS));
    assert_string_equal(rp_event_type_name(event.type), rp_event_type_name(wanted));
    return event;
}

/* Events keep their order, so a fresh one comes out next only if no other is on its way. */
void assert_no_more_events(void)
{
    fake_raise((struct ibv_async_event){.element.port_num = 1, .event_type = IBV_EVENT_SM_CHANGE});
    next_event(RP_EVENT_SM_CHANGE);
}

void await_count(const int *counter, int wanted)
{
    for (int waited = 0; fake_read(counter) != wanted && waited < PATIENCE_MS; waited++)
        poll(NULL, 0, 1);
    assert_int_equal(fake_read(counter), wanted);
}

bool is_readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 1;
}
