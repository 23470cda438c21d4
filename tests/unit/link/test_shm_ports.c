/* IP addresses on the shm link mean what they do for sockets. No IP traffic is sent. */
#include <arpa/inet.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#include <rdmaproxy/settings.h>

#include "base/util.h"
#include "link/link.h"
#include "unit.h"

static const struct rp__link *const shm = &rp__shm_link;
static char fabric[32];
static char folder[64];

static int use_abstract_names(void **state)
{
    (void)state;
    snprintf(fabric, sizeof fabric, "test%d", getpid());
    return rp_setting_set("shm_dir", "");
}

static int use_folder(void **state)
{
    (void)state;
    snprintf(fabric, sizeof fabric, "shm7");
    snprintf(folder, sizeof folder, "/tmp/rdmaproxy-ports-XXXXXX");
    return mkdtemp(folder) == NULL ? -1 : rp_setting_set("shm_dir", folder);
}

/* It fails if anything was left in the folder. */
static int remove_folder(void **state)
{
    (void)state;
    return rmdir(folder);
}

static rp_status look_up(const char *host, bool passive, struct rp__link_address *result)
{
    char text[RP_ADDRESS_MAX];
    struct rp__address address;
    snprintf(text, sizeof text, "%s:7471", host);
    rp_status status = rp__address_parse(text, passive, &address);
    if (status == RP_OK)
        status = shm->look_up(fabric, &address);
    *result = rp__link_address_of(fabric, &address);
    return status;
}

static rp_status listen_at(const char *host, struct rp__link_socket **listener)
{
    struct rp__link_address address;
    const rp_status status = look_up(host, true, &address);
    return status == RP_OK ? shm->listen(&address, listener) : status;
}

static rp_status dial(const char *host)
{
    struct rp__link_address address;
    struct rp__link_socket *socket = NULL;
    rp_status status = look_up(host, false, &address);
    if (status == RP_OK)
        status = shm->dial(&address, &socket);
    if (status != RP_OK)
        return status;
    status = shm->finish_dial(socket);
    shm->close(socket);
    return status;
}

/* Whether a dial arrives at the listener, and is one that the listener at `bound` should take. */
static bool reaches(const char *host, const char *bound, struct rp__link_socket *listener)
{
    struct rp__link_address to;
    struct rp__link_address at;
    struct rp__link_socket *accepted = NULL;
    if (dial(host) != RP_OK || shm->accept(listener, &accepted) != RP_OK)
        return false;
    shm->close(accepted);
    return look_up(host, false, &to) == RP_OK && look_up(bound, true, &at) == RP_OK &&
           rp__link_ip_covers(&at.ip, &to.ip);
}

static const char *const hosts[] = {"127.0.0.1", "127.0.0.2", "127.0.0.3",
                                    "[::1]",     "0.0.0.0",   "[::]"};

/* What TCP does on Linux. A row is where one listens, and a column is the other host. */
static const char *const conflicts[] = {"x...xx", ".x..xx", "..x.xx", "...x.x", "xxx.xx", "xxxxxx"};
static const char *const answers[] = {"x...x", ".x...", "..x..", "...x.", "xxx.x", "xxxxx"};

static void listeners_conflict_and_answer_as_sockets_do(void **state)
{
    (void)state;
    for (size_t row = 0; row < RP__COUNT(hosts); row++) {
        struct rp__link_socket *first = NULL;
        assert_ok(listen_at(hosts[row], &first));
        for (size_t column = 0; column < RP__COUNT(hosts); column++) {
            struct rp__link_socket *second = NULL;
            assert_int_equal(listen_at(hosts[column], &second),
                             conflicts[row][column] == 'x' ? RP_ERR_ADDRESS_IN_USE : RP_OK);
            if (second != NULL) {
                assert_true(reaches(hosts[column], hosts[column], second));
                shm->close(second);
            }
        }
        static const char *const dialled[] = {"localhost", "127.0.0.2", "[::ffff:127.0.0.3]",
                                              "[::1]", "0.0.0.0"};
        for (size_t column = 0; column < RP__COUNT(dialled); column++)
            assert_int_equal(reaches(dialled[column], hosts[row], first),
                             answers[row][column] == 'x');
        shm->close(first);
    }
}

static void a_port_has_a_limited_number_of_addresses(void **state)
{
    (void)state;
    struct rp__link_socket *listeners[65];
    for (size_t i = 0; i < RP__COUNT(listeners); i++) {
        char host[16];
        snprintf(host, sizeof host, "127.0.1.%zu", i);
        assert_int_equal(listen_at(host, &listeners[i]), i < 64 ? RP_OK : RP_ERR_LIMIT);
    }
    assert_mentions("64 addresses");
    for (size_t i = 0; i < 64; i++)
        shm->close(listeners[i]);
}

/* Moves to a new network namespace, whose one interface has this address. */
static void enter_network(const char *host)
{
    if (unshare(CLONE_NEWNET) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0)
        skip_in_child("this process may not make a network namespace");
    struct ifreq request = {.ifr_name = "lo:1"};
    const struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {inet_addr(host)}};
    const struct sockaddr_in mask = {.sin_family = AF_INET, .sin_addr = {INADDR_BROADCAST}};
    const int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    memcpy(&request.ifr_addr, &address, sizeof address);
    require(ioctl(fd, SIOCSIFADDR, &request) == 0);
    memcpy(&request.ifr_addr, &mask, sizeof mask);
    require(ioctl(fd, SIOCSIFNETMASK, &request) == 0);
    require(ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) == 0);
    close(fd);
}

static void listen_in_two_namespaces(void)
{
    struct rp__link_socket *first = NULL;
    struct rp__link_socket *second = NULL;
    enter_network("10.77.0.1");
    require(listen_at("10.77.0.1", &first) == RP_OK);
    enter_network("10.77.0.2");
    require(dial("10.77.0.2") == RP_ERR_REFUSED);
    require(dial("10.77.0.3") == RP_ERR_UNREACHABLE);
    require(dial("127.0.0.1") == RP_ERR_REFUSED);
    require(listen_at("10.77.0.1", &second) == RP_ERR_UNREACHABLE);

    require(listen_at("*", &second) == RP_OK);
    require(reaches("10.77.0.2", "*", second));
    require(dial("10.77.0.1") == RP_OK);
    require(poll(&(struct pollfd){first->fd, POLLIN, 0}, 1, 0) == 1);
    require(poll(&(struct pollfd){second->fd, POLLIN, 0}, 1, 0) == 0);

    /* Another namespace reaches a wildcard on loopback, but not at its own address. */
    enter_network("10.77.0.3");
    require(dial("10.77.0.3") == RP_ERR_REFUSED);
    require(reaches("127.0.0.1", "*", second) && reaches("127.0.0.2", "*", second));
    shm->close(first);
    shm->close(second);
}

static void each_namespace_in_a_folder_has_its_own_addresses(void **state)
{
    (void)state;
    run_in_child(listen_in_two_namespaces);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(listeners_conflict_and_answer_as_sockets_do, use_abstract_names),
        cmocka_unit_test_setup_teardown(listeners_conflict_and_answer_as_sockets_do, use_folder,
                                        remove_folder),
        cmocka_unit_test_setup(a_port_has_a_limited_number_of_addresses, use_abstract_names),
        cmocka_unit_test_setup_teardown(each_namespace_in_a_folder_has_its_own_addresses,
                                        use_folder, remove_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
