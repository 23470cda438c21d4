/* Faults as text, and the ones that are refused. */
#include <math.h>

#include "scratch.h"
#include "soft/fault/spec.h"

static struct rp__fault_specs specs;

static void each_form_gives_its_fault(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        struct rp__fault_spec spec;
    } cases[] = {
        {"port_down", {"", {.kind = RP_FAULT_PORT_DOWN}}},
        {" shm1 : PORT-DOWN , after = 2 s , for=1500ns ;",
         {"shm1", {.kind = RP_FAULT_PORT_DOWN, .after_us = 2000000, .duration_us = 2}}},
        {"event=RP_EVENT_QP_FATAL,nth=3",
         {"", {.kind = RP_FAULT_EVENT, .event = RP_EVENT_QP_FATAL, .nth = 3}}},
        {"event=18", {"", {.kind = RP_FAULT_EVENT, .event = RP_EVENT_GID_CHANGE}}},
        {"event=66", {"", {.kind = RP_FAULT_EVENT, .event = RP_EVENT_UNKNOWN, .code = 66}}},
        {"fail_work=rem_access_err,op=write+read,every=10,times=2",
         {"",
          {.kind = RP_FAULT_FAIL_WORK,
           .work_status = RP_WC_REM_ACCESS_ERR,
           .opcodes = 1U << RP_OP_WRITE | 1U << RP_OP_READ,
           .every = 10,
           .times = 2}}},
        {"fail_work,status=flush_err,probability=25%,seed=7",
         {"",
          {.kind = RP_FAULT_FAIL_WORK,
           .work_status = RP_WC_FLUSH_ERR,
           .probability = 0.25,
           .seed = 7}}},
        {"fail_create=mr+listener,status=limit,probability=0.5",
         {"",
          {.kind = RP_FAULT_FAIL_CREATE,
           .objects = RP_FAULT_ON_MR | RP_FAULT_ON_LISTENER,
           .create_status = RP_ERR_LIMIT,
           .probability = 0.5}}},
        {"delay_reads=5ms", {"", {.kind = RP_FAULT_DELAY_READS, .delay_us = 5000}}},
    };
    for (size_t i = 0; i < RP__COUNT(cases); i++) {
        if (rp__fault_specs_parse(rp__span_of(cases[i].text), &specs) != RP_OK)
            fail_msg("%s", rp_last_error());
        assert_int_equal(specs.count, 1);
        specs.specs[0].fault.size = 0;
        assert_memory_equal(&specs.specs[0], &cases[i].spec, sizeof(cases[i].spec));
    }
}

static void mistakes_in_text_are_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"remove; port_dwn",
         "in \"port_dwn\": there is no fault \"port_dwn\"; the nearest is port_down"},
        {"port_down,aftr=1s", "no option \"aftr\"; the nearest is after"},
        {"port_down,after=5", "a time with a unit"},
        {"port_down,for=0", "cannot be 0"},
        {"port_down,after=9000h", "a year at most"},
        {"port_down=1", "takes no argument"},
        {"port_down,status=limit", "only a failing creation"},
        {"port_down,op=send", "need a trigger that counts"},
        {"port_up,for=1s", "has a duration"},
        {"event", "name the event"},
        {"event=qp_fatl", "the nearest is qp_fatal"},
        {"event=connected", "only the verbs events"},
        {"delay_reads", "a time with a unit"},
        {"fail_work=success", "not a failure"},
        {"fail_work,nth=0", "from 1 up"},
        {"fail_work,nth=1,every=2", "only one of"},
        {"fail_work,seed=1", "needs a probability"},
        {"fail_work,times=2", "needs every"},
        {"fail_work,probability=0", "above 0"},
        {"fail_work,probability=1.5", "between 0 and 1"},
        {"fail_create=mw", "the nearest is mr"},
        {"fail_create,status=ok", "no status \"ok\""},
        {"mlx5_0:remove", "not a software device"},
        {"proxy:shm:remove", "set the fault in the daemon"},
        {":remove", "not a software device"},
    };
    for (size_t i = 0; i < RP__COUNT(cases); i++) {
        if (rp_setting_set("faults", cases[i][0]) != RP_ERR_CONFIG)
            fail_msg("took \"%s\"", cases[i][0]);
        assert_contains(rp_last_error(), cases[i][1]);
    }
}

static void there_are_limits(void **state)
{
    (void)state;
    char text[512];
    struct rp__writer writer = rp__writer_on(text, sizeof(text));
    for (int i = 0; i < RP__FAULT_SPECS_MAX; i++)
        rp__write(&writer, "port_up;");
    assert_int_equal(rp_setting_set("faults", text), RP_OK);
    rp__write(&writer, "port_up");
    assert_int_equal(rp_setting_set("faults", text), RP_ERR_CONFIG);

    const rp_fault fault = {.size = sizeof(fault), .kind = RP_FAULT_FAIL_WORK};
    for (int i = 0; i < 256; i++)
        assert_int_equal(rp_fault_inject("shm", &fault), RP_OK);
    assert_int_equal(rp_fault_inject("shm", &fault), RP_ERR_LIMIT);
    rp_fault_clear("shm");
    assert_int_equal(rp_fault_inject("shm", &fault), RP_OK);
    rp_fault_clear(NULL);
}

static void mistakes_in_structs_are_refused(void **state)
{
    (void)state;
    static rp_cq cq;
    rp_fault cases[] = {
        {.kind = 0},
        {.kind = 99},
        {.kind = RP_FAULT_FAIL_WORK, .probability = NAN},
        {.kind = RP_FAULT_FAIL_WORK, .work_status = 3},
        {.kind = RP_FAULT_FAIL_WORK, .opcodes = 0x8000},
        {.kind = RP_FAULT_FAIL_CREATE, .create_status = 1},
        {.kind = RP_FAULT_FAIL_CREATE, .objects = 0x80},
        {.kind = RP_FAULT_REMOVE, .delay_us = 1},
        {.kind = RP_FAULT_REMOVE, .event = RP_EVENT_QP_FATAL},
        {.kind = RP_FAULT_REMOVE, .work_status = RP_WC_FLUSH_ERR},
        {.kind = RP_FAULT_REMOVE, .cq = &cq},
        {.kind = RP_FAULT_EVENT, .code = 1},
        {.kind = RP_FAULT_EVENT, .event = (rp_event_type)-1},
    };
    for (size_t i = 0; i < RP__COUNT(cases); i++) {
        cases[i].size = sizeof(rp_fault);
        if (rp_fault_inject("shm", &cases[i]) != RP_ERR_INVALID)
            fail_msg("case %zu was taken", i);
    }
    const rp_fault fault = {.size = sizeof(fault), .kind = RP_FAULT_REMOVE};
    assert_int_equal(rp_fault_inject("mlx5_0", &fault), RP_ERR_UNSUPPORTED);
    assert_int_equal(rp_fault_inject(NULL, &fault), RP_ERR_INVALID);
    assert_int_equal(rp_fault_inject("shm", NULL), RP_ERR_INVALID);
    assert_string_equal(rp_fault_kind_name(RP_FAULT_REMOVE), "RP_FAULT_REMOVE");
    assert_string_equal(rp_fault_kind_name((rp_fault_kind)-1), "unknown");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(each_form_gives_its_fault),
        SCRATCH_TEST(mistakes_in_text_are_named),
        SCRATCH_TEST(there_are_limits),
        SCRATCH_TEST(mistakes_in_structs_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
