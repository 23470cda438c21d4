#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "shm/shm.h"
#include "unit.h"

static char folder[64];
static char path[96];

static int set_up(void **state)
{
    (void)state;
    snprintf(folder, sizeof folder, "/tmp/rdmaproxy-link-XXXXXX");
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/shm.7471", folder);
    return rp_setting_set("shm_dir", folder);
}

/* It fails if anything was left in the folder. */
static int tear_down(void **state)
{
    (void)state;
    return rmdir(folder);
}

static rp_status listen_at(uint64_t port, struct rp__link_socket **listener)
{
    struct rp__link_address address = {.fabric = "shm", .port = port};
    return rp__shm_link.listen(&address, listener);
}

static void leave_socket_as_if_killed(void)
{
    struct rp__link_socket *listener = NULL;
    assert_ok(listen_at(7471, &listener));
    ((struct shm_socket *)listener)->owns_file = false;
    rp__shm_link.close(listener);
    assert_int_equal(access(path, F_OK), 0);
}

static void a_dead_socket_is_taken_over_and_a_live_one_is_not(void **state)
{
    (void)state;
    struct rp__link_socket *first = NULL;
    struct rp__link_socket *second = NULL;
    leave_socket_as_if_killed();
    assert_ok(listen_at(7471, &first));
    assert_int_equal(listen_at(7471, &second), RP_ERR_ADDRESS_IN_USE);
    assert_mentions(path);
    assert_int_equal(rp__shm_link.accept(first, &second), RP_ERR_AGAIN);
    rp__shm_link.close(first);
}

static void opening_a_device_sweeps_dead_sockets(void **state)
{
    (void)state;
    rp_device *device = NULL;
    leave_socket_as_if_killed();
    assert_ok(rp_device_open("shm", NULL, &device));
    assert_int_equal(access(path, F_OK), -1);
    assert_ok(rp_device_close(device));
}

static void a_file_in_the_way_is_kept(void **state)
{
    (void)state;
    struct rp__link_socket *listener = NULL;
    close(open(path, O_CREAT | O_WRONLY, 0600));
    assert_int_equal(listen_at(7471, &listener), RP_ERR_ADDRESS_IN_USE);
    rp__shm_sweep_folder("shm");
    assert_int_equal(unlink(path), 0);
}

static void unusable_folders_are_explained(void **state)
{
    (void)state;
    rp_device *device = NULL;
    char name[200];
    snprintf(name, sizeof name, "%s/missing", folder);
    assert_ok(rp_setting_set("shm_dir", name));
    assert_int_equal(rp_device_open("shm", NULL, &device), RP_ERR_NOT_FOUND);
    assert_mentions("folder does not exist");
    snprintf(name, sizeof name, "%s/%0120d", folder, 0);
    assert_ok(rp_setting_set("shm_dir", name));
    assert_int_equal(rp_device_open("shm", NULL, &device), RP_ERR_BAD_ADDRESS);
    assert_mentions("shorter folder");
}

static void only_sealed_memory_of_the_stated_size_is_mapped(void **state)
{
    (void)state;
    uint8_t *base = NULL;
    struct rp__segment segment;
    assert_ok(rp__segment_create("test", 1, &segment));
    assert_int_equal(rp__segment_map_sealed(segment.fd, 0, segment.size + 1, &base),
                     RP_ERR_PROTOCOL);
    assert_int_equal(rp__segment_map_sealed(-1, 0, segment.size, &base), RP_ERR_PROTOCOL);
    const int unsealed = memfd_create("test", MFD_CLOEXEC);
    assert_int_equal(ftruncate(unsealed, (off_t)segment.size), 0);
    assert_int_equal(rp__segment_map_sealed(unsealed, 0, segment.size, &base), RP_ERR_PROTOCOL);
    close(unsealed);

    assert_ok(rp__segment_map_sealed(segment.fd, 0, segment.size, &base));
    segment.base[5] = 42;
    assert_int_equal(base[5], 42);
    rp__segment_discard(&segment, 0, segment.size);
    assert_int_equal(base[5], 0);
    munmap(base, segment.size);
    rp__segment_destroy(&segment);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_dead_socket_is_taken_over_and_a_live_one_is_not, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(opening_a_device_sweeps_dead_sockets, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_file_in_the_way_is_kept, set_up, tear_down),
        cmocka_unit_test_setup_teardown(unusable_folders_are_explained, set_up, tear_down),
        cmocka_unit_test(only_sealed_memory_of_the_stated_size_is_mapped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
