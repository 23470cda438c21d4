/* Lists of networks and ranges of ports. */
#include <arpa/inet.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "base/network.h"
#include "support/check.h"

#define ROUNDS 2000

static void a_network_holds_the_addresses_that_share_its_prefix(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < ROUNDS; round++) {
        const int family = round % 2 == 0 ? AF_INET : AF_INET6;
        const uint32_t width = family == AF_INET ? 32 : 128;
        const uint32_t prefix = random_below(&seed, width + 1);
        uint8_t address[16];
        for (size_t i = 0; i < sizeof address; i++)
            address[i] = (uint8_t)random_next(&seed);
        char host[INET6_ADDRSTRLEN];
        char text[128];
        snprintf(text, sizeof text, " ::1,%s/%u\t::2 ",
                 inet_ntop(family, address, host, sizeof host), prefix);
        struct rp__networks networks;
        assert_true(rp__networks_parse(rp__span_of(text), &networks));
        assert_int_equal(networks.count, 3);
        for (uint32_t bit = 0; bit < width; bit++) {
            address[bit / 8] ^= (uint8_t)(0x80U >> bit % 8);
            assert_int_equal(rp__networks_contain(&networks, family, address), bit >= prefix);
            address[bit / 8] ^= (uint8_t)(0x80U >> bit % 8);
        }
    }
}

static bool holds(const char *list, int family, const char *host)
{
    struct rp__networks networks;
    uint8_t address[16];
    assert_true(rp__networks_parse(rp__span_of(list), &networks));
    assert_int_equal(inet_pton(family, host, address), 1);
    return rp__networks_contain(&networks, family, address);
}

static void an_ipv4_network_holds_only_ipv4_addresses_in_either_form(void **state)
{
    (void)state;
    assert_true(holds("10.1.2.3", AF_INET6, "::ffff:10.1.2.3"));
    assert_false(holds("10.1.2.3", AF_INET, "10.1.2.2"));
    assert_false(holds("0.0.0.0/0", AF_INET6, "::10.1.2.3"));
    assert_false(holds("a00::/8", AF_INET, "10.0.0.0"));
    assert_false(holds("", AF_INET, "10.0.0.0"));
}

static void malformed_lists_are_refused(void **state)
{
    (void)state;
    static const char *const lists[] = {
        "10.0.0.0/33",  "::/129",
        "10.0.0.0/",    "/8",
        "10.0.0/8",     "10.0.0.0/-1",
        "10.0.0.0/8/8", "localhost",
        "fe80::1%lo",   "10.0.0.0/4294967304",
        "::1;::2",      "1111:2222:3333:4444:5555:6666:7777:8888:9999:aaaa"};
    struct rp__networks networks;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (rp__networks_parse(rp__span_of(lists[i]), &networks))
            fail_msg("\"%s\" was taken", lists[i]);
    char many[4 * (RP__NETWORKS_MAX + 1)];
    for (size_t i = 0; i < sizeof many; i++)
        many[i] = "::1,"[i % 4];
    assert_true(rp__networks_parse((struct rp__span){many, sizeof many - 4}, &networks));
    assert_false(rp__networks_parse((struct rp__span){many, sizeof many}, &networks));
}

static void a_range_is_taken_if_its_ports_exist_and_are_in_order(void **state)
{
    (void)state;
    static const uint32_t edges[] = {0, 1, 65535, 65536};
    uint64_t seed = 1;
    for (int round = 0; round < ROUNDS; round++) {
        uint32_t ports[2];
        for (size_t i = 0; i < COUNT_OF(ports); i++)
            ports[i] = random_below(&seed, 2) == 0 ? edges[random_below(&seed, COUNT_OF(edges))]
                                                   : random_below(&seed, 80000);
        char text[32];
        if (ports[0] == ports[1])
            snprintf(text, sizeof text, "%u", ports[0]);
        else
            snprintf(text, sizeof text, round % 2 == 0 ? "%u-%u" : " %u - %u ", ports[0], ports[1]);
        struct rp__port_range range;
        const bool valid = ports[0] != 0 && ports[0] <= ports[1] && ports[1] <= UINT16_MAX;
        assert_int_equal(rp__port_range_parse(rp__span_of(text), &range), valid);
        assert_true(!valid || (range.first == ports[0] && range.last == ports[1]));
    }
}

static void malformed_ranges_are_refused(void **state)
{
    (void)state;
    static const char *const ranges[] = {"-",   "5-",   "-5",   "1-2-3",     "1,2",
                                         "1 2", "0x10", "http", "4294967297"};
    struct rp__port_range range;
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (rp__port_range_parse(rp__span_of(ranges[i]), &range))
            fail_msg("\"%s\" was taken", ranges[i]);
    assert_true(rp__port_range_parse(rp__span_of(" "), &range));
    assert_true(range.first == 0 && range.last == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_network_holds_the_addresses_that_share_its_prefix),
        cmocka_unit_test(an_ipv4_network_holds_only_ipv4_addresses_in_either_form),
        cmocka_unit_test(malformed_lists_are_refused),
        cmocka_unit_test(a_range_is_taken_if_its_ports_exist_and_are_in_order),
        cmocka_unit_test(malformed_ranges_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
