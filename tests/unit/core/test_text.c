/* Statuses, messages, names, sized structs, addresses and endpoints. */
#include "fake.h"

#include <errno.h>
#include <limits.h>

#include "base/api.h"

#define CHECK_STATUS(name, value, text)               \
    assert_string_equal(rp_status_name(name), #name); \
    assert_string_equal(rp_status_text(name), text);  \
    expect((rp_status_to_errno(name) > 0) == (name < 0));

static void names_are_safe_for_any_value(void **state)
{
    (void)state;
    RP_STATUS_LIST(CHECK_STATUS)
    const int odd[] = {INT_MIN, -999, 999, INT_MAX};
    for (size_t i = 0; i < COUNT_OF(odd); i++) {
        const unsigned value = (unsigned)odd[i];
        const char *const names[] = {
            rp_status_name(odd[i]),    rp_status_text(odd[i]),     rp_cap_name(value),
            rp_port_state_name(value), rp_link_layer_name(value),  rp_gid_type_name(value),
            rp_access_name(value),     rp_arm_name(value),         rp_qp_type_name(value),
            rp_qp_state_name(value),   rp_opcode_name(value),      rp_wc_opcode_name(value),
            rp_wc_status_name(value),  rp_wc_status_text(value),   rp_conn_state_name(value),
            rp_event_type_name(value), rp_event_class_name(value),
        };
        for (size_t n = 0; n < COUNT_OF(names); n++)
            assert_string_equal(names[n], "unknown");
    }
    assert_string_equal(rp_wc_status_name(RP_WC_FLUSH_ERR), "RP_WC_FLUSH_ERR");
}

static void errno_values_map_in_either_sign(void **state)
{
    (void)state;
    expect_equal(rp_status_from_errno(0), RP_OK);
    expect_equal(rp_status_from_errno(-ECONNREFUSED), RP_ERR_REFUSED);
    expect_equal(rp_status_from_errno(EPERM), RP_ERR_PERMISSION);
    expect_equal(rp_status_from_errno(INT_MIN), RP_ERR_SYSTEM);
    expect_equal(rp_status_to_errno(RP_ERR_QUEUE_FULL), EAGAIN);
    expect_equal(rp_status_to_errno(12), 0);
    expect_equal(rp_status_to_errno(-999), EIO);
}

static void *fail_elsewhere(void *was_empty)
{
    *(bool *)was_empty = rp_last_error()[0] == '\0';
    rp_fail(RP_ERR_BUSY, "another thread's");
    return NULL;
}

static void messages_are_per_thread_and_stay_text(void **state)
{
    (void)state;
    errno = EDOM;
    rp_fail(RP_ERR_BUSY, "caf\xc3\xa9\n\x1b[2J\xff\xc2\x9b");
    rp_fail(RP_ERR_BUSY, "outer: %s", rp_last_error());
    expect_equal(errno, EDOM);
    bool was_empty = false;
    pthread_join(start_thread(fail_elsewhere, &was_empty), NULL);
    expect(was_empty);
    assert_string_equal(rp_last_error(), "outer: caf\xc3\xa9\\x0a\\x1b[2J\\xff\\xc2\\x9b");

    rp_fail(RP_ERR_BUSY, "%*s\xe2\x82\xac and more", RP_TEXT_MAX - 3, "");
    expect_equal(strlen(rp_last_error()), RP_TEXT_MAX - 3);
}

static rp_status stumble_and_give(rp_status result)
{
    rp_fail(RP_ERR_BUSY, "first");
    RP__TRACED(rp_fail(RP_ERR_BUSY, "second"));
    rp_fail(RP_ERR_BUSY, "third, after the %s", rp_last_error());
    return result;
}

static void only_a_call_that_fails_changes_the_message(void **state)
{
    (void)state;
    rp_fail(RP_ERR_BUSY, "the caller's");
    const char *const held = rp_last_error();
    expect_ok(RP__TRACED(stumble_and_give(RP_OK)));
    assert_string_equal(rp_last_error(), "the caller's");
    assert_string_equal(held, "the caller's");
    assert_fails(RP__TRACED(stumble_and_give(RP_ERR_BUSY)), RP_ERR_BUSY, "third, after the second");
}

static void system_failures_name_the_cure(void **state)
{
    (void)state;
    assert_fails(rp__fail_errno(EMFILE, "cannot open %d", 7), RP_ERR_NO_RESOURCES, "ulimit -n");
    expect_mention("cannot open 7: Too many open files");
    assert_fails(rp__fail_errno(-ENOSYS, "step"), RP_ERR_UNSUPPORTED, "seccomp");
    assert_fails(rp__fail_errno(0, "step"), RP_ERR_SYSTEM, "step");
    assert_string_equal(rp__size_text(0).text, "0 bytes");
    assert_string_equal(rp__size_text(1).text, "1 byte");
    assert_string_equal(rp__size_text(4097).text, "4097 bytes");
    assert_string_equal(rp__size_text(UINT64_C(5) << 30).text, "5 GiB");
    assert_string_equal(rp__size_text(UINT64_C(1) << 63).text, "8 EiB");
}

static void structs_of_other_releases_work(void **state)
{
    const struct rig *rig = *state;
    struct {
        rp_cq_attr attr;
        uint64_t future;
    } newer = {{.size = sizeof(newer), .depth = 7, .context = &newer}, 0};
    rp_cq *cq = NULL;
    assert_ok(rp_cq_create(rig->device, &newer.attr, &cq));
    expect(rp_cq_context(cq) == &newer);
    assert_ok(rp_cq_destroy(cq));
    newer.future = 1;
    assert_fails(rp_cq_create(rig->device, &newer.attr, &cq), RP_ERR_INVALID, "newer library");

    newer.attr.size = offsetof(rp_cq_attr, events);
    assert_ok(rp_cq_create(rig->device, &newer.attr, &cq));
    expect(rp_cq_depth(cq) == 7 && rp_cq_context(cq) == NULL);
    assert_ok(rp_cq_destroy(cq));
    newer.attr.flags = 0x80;
    assert_fails(rp_cq_create(rig->device, &newer.attr, &cq), RP_ERR_INVALID, "bits 0x80");
    const uint32_t bad_sizes[] = {0, 4, offsetof(rp_cq_attr, events) + 4, 1U << 20};
    for (size_t i = 0; i < COUNT_OF(bad_sizes); i++) {
        newer.attr.size = bad_sizes[i];
        assert_fails(rp_cq_create(rig->device, &newer.attr, &cq), RP_ERR_INVALID,
                     "sizeof(rp_cq_attr)");
    }
}

static void queries_fill_what_both_releases_know(void **state)
{
    const struct rig *rig = *state;
    struct {
        rp_device_info info;
        uint64_t future;
    } newer = {{.size = sizeof(newer)}, 9};
    assert_ok(rp_device_query(rig->device, &newer.info));
    expect(newer.info.size == sizeof(newer.info) && newer.future == 0);
    rp_device_info older = {.size = offsetof(rp_device_info, backend), .backend = "mine"};
    assert_ok(rp_device_query(rig->device, &older));
    assert_string_equal(older.name, "fake1");
    assert_string_equal(older.backend, "mine");
}

static void addresses_resolve_and_print(void **state)
{
    (void)state;
    const char *const rows[][2] = {
        {"127.0.0.1:7471", "127.0.0.1:7471"},
        {"[::1]:65535", "[::1]:65535"},
        {":0", "0.0.0.0:0"},
        {"*:00080", "0.0.0.0:80"},
        {"[fe80::1%1]:1", "[fe80::1%1]:1"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        struct rp__address address;
        char text[RP_ADDRESS_MAX];
        assert_ok(rp__address_parse(rows[i][0], true, &address));
        assert_ok(rp__address_resolve_ip(&address));
        rp__address_format_ip((struct sockaddr *)&address.ip, text);
        assert_string_equal(text, rows[i][1]);
    }
}

static void malformed_addresses_say_what_is_wrong(void **state)
{
    (void)state;
    const char *const rows[][2] = {
        {"", "no port"},          {"host", "no port"},       {"[::1]", "no port"},
        {"host:", "0 to 65535"},  {"h:65536", "0 to 65535"}, {"h:-1", "0 to 65535"},
        {"h:80 ", "0 to 65535"},  {"h:0", "listening only"}, {":80", "no host"},
        {"::1:80", "brackets"},   {"[h]:80", "no IPv6"},     {"[::1%]:80", "no IPv6"},
        {"a b:80", "not a name"}, {"a\n:80", "\\x0a"},
    };
    struct rp__address address;
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        assert_fails(rp__address_parse(rows[i][0], false, &address), RP_ERR_BAD_ADDRESS,
                     rows[i][1]);
    char too_long[RP__HOST_MAX + sizeof(":1")];
    memset(too_long, 'a', RP__HOST_MAX);
    memcpy(too_long + RP__HOST_MAX, ":1", sizeof(":1"));
    assert_fails(rp__address_parse(too_long, false, &address), RP_ERR_BAD_ADDRESS, "longer");
    assert_ok(rp__address_parse("127.1:80", false, &address));
    assert_fails(rp__address_resolve_ip(&address), RP_ERR_BAD_ADDRESS, "four numbers");
}

static void endpoints_survive_text_and_notice_typos(void **state)
{
    (void)state;
    uint64_t seed = 1;
    char text[RP_ENDPOINT_TEXT_MAX];
    rp_endpoint parsed;
    for (int round = 0; round < 500; round++) {
        rp_endpoint endpoint = {0};
        endpoint.qp_num = random_below(&seed, 1U << 24);
        endpoint.psn = random_below(&seed, 1U << 24);
        endpoint.mtu = 256U << random_below(&seed, 5);
        endpoint.qkey = (uint32_t)random_next(&seed);
        endpoint.lid = random_below(&seed, 1U << 16);
        for (size_t i = 0; i < sizeof(endpoint.gid); i++)
            endpoint.gid.bytes[i] = (uint8_t)random_next(&seed);
        assert_ok(rp_endpoint_format(&endpoint, text));
        const uint32_t length = (uint32_t)strlen(text);
        memcpy(text + length, "\r\n", 3);
        assert_ok(rp_endpoint_parse(text, &parsed));
        assert_memory_equal(&parsed, &endpoint, sizeof(parsed));

        char *victim = &text[random_below(&seed, length)];
        *victim = *victim == '7' ? '8' : '7';
        expect_status(rp_endpoint_parse(text, &parsed), RP_ERR_BAD_ADDRESS);
        *victim = '\0';
        expect_status(rp_endpoint_parse(text, &parsed), RP_ERR_BAD_ADDRESS);
    }
    assert_fails(rp_endpoint_format(&(rp_endpoint){.psn = 1U << 24}, text), RP_ERR_INVALID, "24");
    assert_fails(rp_endpoint_format(&(rp_endpoint){.mtu = 1500}, text), RP_ERR_INVALID, "mtu");
    assert_fails(rp_endpoint_format(&(rp_endpoint){.lid = 1U << 16}, text), RP_ERR_INVALID, "lid");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_are_safe_for_any_value),
        cmocka_unit_test(messages_are_per_thread_and_stay_text),
        cmocka_unit_test(only_a_call_that_fails_changes_the_message),
        cmocka_unit_test(errno_values_map_in_either_sign),
        cmocka_unit_test(system_failures_name_the_cure),
        RIG_TEST(structs_of_other_releases_work),
        RIG_TEST(queries_fill_what_both_releases_know),
        cmocka_unit_test(addresses_resolve_and_print),
        cmocka_unit_test(malformed_addresses_say_what_is_wrong),
        cmocka_unit_test(endpoints_survive_text_and_notice_typos),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
