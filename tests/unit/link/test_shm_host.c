/* The shm link under the habits of servers: fork, exec, closed descriptors, mlockall, core dumps,
 * and shortages in the kernel. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <rdmaproxy/settings.h>

#include "base/util.h"
#include "link/wire.h"
#include "unit.h"

#define SEGMENT_SIZE ((size_t)64 << 20)

static const struct rp__link *const shm = &rp__shm_link;
static char fabric[32];
static struct rp__link_address address;
static struct rp__link_socket *listener;
static struct rp__link_socket *client;
static struct rp__link_socket *server;

static void await_input(int fd)
{
    require(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, TIMEOUT_MS) == 1);
}

static void start_listening(void)
{
    snprintf(fabric, sizeof fabric, "test%d", getpid());
    address = (struct rp__link_address){.fabric = fabric, .ip.family = AF_INET, .port = 7471};
    require(shm->listen(&address, &listener) == RP_OK);
}

static void dial(void)
{
    require(shm->dial(&address, &client) == RP_OK && shm->finish_dial(client) == RP_OK);
}

static void accept_client(void)
{
    await_input(listener->fd);
    require(shm->accept(listener, &server) == RP_OK);
}

static void connect_pair(void)
{
    start_listening();
    dial();
    accept_client();
}

static void send_more_descriptors_than_may_be_in_flight(void)
{
    enum { LIMIT = 64 };
    static struct rp__wire sender;
    static struct rp__wire receiver;
    require(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0);
    give_up_root();
    connect_pair();
    rp__wire_init(&sender, client, 1 << 20);
    rp__wire_init(&receiver, server, 0);
    uint32_t sent = 0;
    for (int queued = 0; queued < 8; sent++) {
        const rp_status status = rp__wire_send(&sender, sent, NULL, 0, STDOUT_FILENO);
        require(status == RP_OK || status == RP_ERR_AGAIN);
        queued += status == RP_ERR_AGAIN;
    }
    const uint64_t first_delay = rp__wire_retry_ns(&sender);
    require(first_delay != 0);
    if (rp__wire_flush(&sender) == RP_ERR_AGAIN)
        require(rp__wire_retry_ns(&sender) >= first_delay);

    for (uint32_t received = 0; received < sent;) {
        struct rp__wire_message message;
        if (rp__wire_receive(&receiver, &message) == RP_OK)
            require(message.type == received++ && close(rp__wire_take_fd(&receiver)) == 0);
        else if (rp__wire_flush(&sender) != RP_OK)
            poll(NULL, 0, 1);
    }
    require(rp__wire_flush(&sender) == RP_OK && rp__wire_retry_ns(&sender) == 0);
}

static void fill_the_backlog(void)
{
    struct rp__link_socket *second = NULL;
    start_listening();
    require(listen(listener->fd, 0) == 0);
    dial();
    require(shm->dial(&address, &second) == RP_OK && shm->finish_dial(second) == RP_ERR_AGAIN);
    accept_client();
    require(shm->finish_dial(second) == RP_OK);
}

static void close_standard_descriptors(void)
{
    struct rp__segment segment;
    struct rp__link_socket *member = NULL;
    static struct rp__wire wire;
    uint8_t byte = 0;
    int passed = -1;
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
    connect_pair();
    require(shm->groups->join(fabric, &(rp_gid){{0xff}}, &member) == RP_OK);
    require(rp__segment_create("test", 1, &segment) == RP_OK);
    require(shm->send(client, &byte, 1, segment.fd) == 1);
    require(shm->recv(server, &byte, 1, &passed) == 1 && passed >= 0);
    rp__wire_init(&wire, NULL, 0);
    require(rp__wire_send(&wire, 1, NULL, 0, segment.fd) == RP_ERR_AGAIN);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        require(fcntl(fd, F_GETFD) == -1);
}

static int helper_pipe[2];

/* It lives until the test closes the pipe. */
static void run_helper(void)
{
    close(helper_pipe[1]);
    await_input(helper_pipe[0]);
}

static void serve_and_die_leaving_a_helper(void)
{
    start_listening();
    require(write(helper_pipe[1], fabric, sizeof fabric) == sizeof fabric);
    accept_client();
    start_child(run_helper);
}

static void outlive_a_server_that_has_a_helper(void)
{
    uint8_t byte = 0;
    require(pipe(helper_pipe) == 0);
    const pid_t child = start_child(serve_and_die_leaving_a_helper);
    require(read(helper_pipe[0], fabric, sizeof fabric) == sizeof fabric);
    address = (struct rp__link_address){.fabric = fabric, .ip.family = AF_INET, .port = 7471};
    dial();
    require(exit_status_of(child) == 0);
    await_input(client->fd);
    require(shm->recv(client, &byte, 1, &(int){0}) == RP_ERR_DISCONNECTED);
    require(shm->listen(&address, &listener) == RP_OK);
}

/* Both programs of the peer keep a buffer here, as two that are not position-independent would. */
static uint8_t *buffer;
static int to_peer[2];
static int from_peer[2];

/* It says that it has started, and when told to, whether its buffer is untouched. */
static int run_new_program(const char *buffer_address)
{
    uint8_t byte = 0;
    void *wanted = (void *)(uintptr_t)strtoull(buffer_address, NULL, 16);
    buffer = mmap(wanted, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(write(STDOUT_FILENO, &byte, 1) == 1 && read(STDIN_FILENO, &byte, 1) == 1);
    return buffer != wanted ? SKIPPED : buffer[0];
}

static void connect_and_exec(void)
{
    const uint64_t token = shm->process->token();
    char text[32];
    dial();
    require(write(from_peer[1], &token, sizeof token) == sizeof token);
    require(read(to_peer[0], text, 1) == 1 && buffer[0] == 1);
    snprintf(text, sizeof text, "%p", (void *)buffer);
    require(dup2(to_peer[0], STDIN_FILENO) >= 0 && dup2(from_peer[1], STDOUT_FILENO) >= 0);
    execl("/proc/self/exe", "test_shm_host", text, (char *)NULL);
    _exit(SKIPPED);
}

static void write_to_a_peer_across_its_exec(void)
{
    uint64_t token = 0;
    uint8_t bytes[64];
    memset(bytes, 1, sizeof bytes);
    buffer = mmap((void *)(1 << 30), 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const uint64_t target = (uintptr_t)buffer;
    require(pipe(to_peer) == 0 && pipe(from_peer) == 0);
    start_listening();
    const pid_t child = start_child(connect_and_exec);
    close(from_peer[1]);
    accept_client();
    require(read(from_peer[0], &token, sizeof token) == sizeof token);
    if (!shm->process->probe(server, token)) {
        kill(child, SIGKILL);
        skip_in_child("this process may not copy to its child");
    }
    require(shm->process->write(server, 8, bytes, sizeof bytes) == RP_ERR_BAD_MEMORY);
    require(shm->process->write(server, target, bytes, sizeof bytes) == RP_OK);
    require(write(to_peer[1], bytes, 1) == 1);
    if (read(from_peer[0], &token, 1) == 1) {
        require(shm->process->write(server, target, bytes, sizeof bytes) == RP_ERR_DISCONNECTED);
        require(shm->process->read(server, target, bytes, sizeof bytes) == RP_ERR_DISCONNECTED);
        require(write(to_peer[1], bytes, 1) == 1);
    }
    const int status = exit_status_of(child);
    if (status == SKIPPED)
        skip_in_child("the new program could not be given the old one's address");
    require(status == 0);
}

/* Whether the mapping at this address has the flag: "dd" for no dump, "lo" for locked. */
static bool has_flag(const uint8_t *at, const char *flag)
{
    FILE *maps = fopen("/proc/self/smaps", "re");
    require(maps != NULL);
    bool inside = false;
    char line[512] = "";
    while (!(inside && strncmp(line, "VmFlags:", 8) == 0)) {
        require(fgets(line, sizeof line, maps) != NULL);
        char *rest = NULL;
        const uintptr_t start = strtoull(line, &rest, 16);
        if (*rest == '-')
            inside = start <= (uintptr_t)at && (uintptr_t)at < strtoull(rest + 1, NULL, 16);
    }
    fclose(maps);
    return strstr(line + 8, flag) != NULL;
}

/* An emulator passes on only some advice, and reserves address space in its own way. */
static void skip_under_an_emulator(void)
{
    const size_t page = (size_t)getpagesize();
    uint8_t *probe = mmap(NULL, page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(probe != MAP_FAILED && madvise(probe, page, MADV_DONTDUMP) == 0);
    if (!has_flag(probe, " dd"))
        skip_in_child("MADV_DONTDUMP has no effect here, as under qemu-user");
}

static void keep_unused_pages_out_of_core_dumps(void)
{
    skip_under_an_emulator();
    const size_t page = (size_t)getpagesize();
    struct rp__segment segment;
    uint8_t *peers = NULL;
    require(rp__segment_create("test", SEGMENT_SIZE, &segment) == RP_OK);
    require(rp__segment_map_sealed(segment.fd, 0, segment.size, &peers) == RP_OK);
    require((uintptr_t)peers % RP__HUGE_PAGE == 0);
    require(rp__segment_mark_used(segment.base, page) == RP_OK);
    require(!has_flag(segment.base, " dd") && !has_flag(segment.base, " lo"));
    require(has_flag(segment.base + page, " dd") && has_flag(peers, " dd"));
}

static void lock_only_the_pages_used(void)
{
    const size_t page = (size_t)getpagesize();
    struct rp__segment segment;
    unsigned char resident = 1;
    skip_under_an_emulator();
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){1 << 20, 1 << 20}) != 0)
        skip_in_child("RLIMIT_MEMLOCK is under 1 MiB");
    give_up_root();
    require(mlockall(MCL_FUTURE) == 0);
    if (!has_flag(mmap(NULL, page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), " lo"))
        skip_in_child("mlockall does nothing here, as under a sanitizer");
    require(rp__segment_create("test", SEGMENT_SIZE, &segment) == RP_OK);
    require(mincore(segment.base + page, page, &resident) == 0 && (resident & 1) == 0);
    require(rp__segment_mark_used(segment.base, page) == RP_OK);
    require(has_flag(segment.base, " lo") && !has_flag(segment.base + page, " lo"));
    require(rp__segment_mark_used(segment.base, SEGMENT_SIZE) == RP_ERR_NO_MEMORY);
    require(strstr(rp_last_error(), "RLIMIT_MEMLOCK") != NULL);
}

static char folder[] = "/tmp/rdmaproxy-host-XXXXXX";

static void listen_as_root_and_serve_as_nobody(void)
{
    start_listening();
    give_up_root();
    dial();
    accept_client();
    require(client->uid == 0 && rp__link_same_user(client) && rp__link_same_user(server));
    server->uid = 0; /* a caller that is root is still another user */
    require(!rp__link_same_user(server));
    shm->close(listener);
}

static void root_can_be_dropped_after_listening(void **state)
{
    (void)state;
    if (geteuid() != 0) {
        puts("skipped: it needs root");
        skip();
    }
    assert_non_null(mkdtemp(folder));
    assert_int_equal(chown(folder, NOBODY, NOBODY), 0);
    assert_ok(rp_setting_set("shm_dir", folder));
    run_in_child(listen_as_root_and_serve_as_nobody);
    assert_int_equal(rmdir(folder), 0);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        _exit(run_new_program(argv[1]));
    const struct CMUnitTest tests[] = {
        CHILD_TEST(send_more_descriptors_than_may_be_in_flight),
        CHILD_TEST(fill_the_backlog),
        CHILD_TEST(close_standard_descriptors),
        CHILD_TEST(outlive_a_server_that_has_a_helper),
        CHILD_TEST(write_to_a_peer_across_its_exec),
        CHILD_TEST(keep_unused_pages_out_of_core_dumps),
        CHILD_TEST(lock_only_the_pages_used),
        cmocka_unit_test(root_can_be_dropped_after_listening),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
