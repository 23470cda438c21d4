/* No root, containers and seccomp: each works, or fails with an error message that names the cure.
 */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "session.h"

#define ROUNDS 40
#define CONTAINER "-Urpnim"

static void expect_both_can_call(struct side *one, struct side *other)
{
    expect_ok(side_open(one));
    expect_ok(side_open(other));
    expect_ok(converse(one, other, ROUNDS));
    expect_ok(converse(other, one, ROUNDS));
}

static void without_root(void)
{
    struct side *sides[] = {side_spawn(), side_spawn()};
    for (size_t i = 0; i < COUNT_OF(sides); i++)
        if (!drop_root(sides[i], NOBODY) && geteuid() == 0)
            skip_because("root cannot become another user here");
    expect_both_can_call(sides[0], sides[1]);
}

static void spawn_two_users(struct side *sides[2])
{
    for (uid_t i = 0; i < 2; i++) {
        sides[i] = side_spawn();
        if (!drop_root(sides[i], NOBODY - i))
            skip_because("it takes root to start processes of two users");
    }
}

static void other_user_is_refused(void)
{
    struct side *sides[2];
    spawn_two_users(sides);
    expect_ok(side_open(sides[0]));
    expect_ok(side_open(sides[1]));
    expect_status(converse(sides[0], sides[1], 1), RP_ERR_PERMISSION);
    expect_mention("shm_any_user");
}

static void other_user_by_consent(void)
{
    struct side *sides[2];
    spawn_two_users(sides);
    set_setting(sides[0], "shm_any_user", "on");
    set_setting(sides[1], "shm_any_user", "on");
    expect_both_can_call(sides[0], sides[1]);
}

/* Both peers are process 1, so a process id means nothing between them. */
static void meet_in_folder(struct side *one, struct side *other)
{
    char folder[] = "/tmp/rdmaproxy-abuse.XXXXXX";
    expect(mkdtemp(folder) != NULL);
    set_setting(one, "shm_dir", folder);
    set_setting(other, "shm_dir", folder);
    expect_both_can_call(one, other);
    expect_ok(side_close(one));
    expect_ok(side_close(other));
    expect(rmdir(folder) == 0);
}

static void two_containers(void)
{
    meet_in_folder(side_spawn_unshared(CONTAINER), side_spawn_unshared(CONTAINER));
}

static void container_and_host(void)
{
    meet_in_folder(side_spawn_unshared(CONTAINER), side_spawn());
}

static void container_without_a_folder(void)
{
    struct side *contained = side_spawn_unshared(CONTAINER);
    expect_ok(side_open(contained));
    expect_status(converse(contained, side_peer(), 1), RP_ERR_REFUSED);
    expect_mention("shm_dir");
}

static void missing_folder(void)
{
    struct side *side = side_spawn();
    set_setting(side, "shm_dir", "/nonexistent/rdmaproxy");
    expect(side_open(side) < 0);
    expect_mention("/nonexistent/rdmaproxy");
    expect_mention("create it");
}

struct denial {
    long call;
    unsigned error;
};

static int install_filter(void *args)
{
    const struct denial *denial = args;
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (uint32_t)denial->call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | denial->error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog program = {COUNT_OF(steps), steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) != 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "cannot install a seccomp filter: %s", strerror(errno));
    expect(syscall(denial->call, -1, -1, -1, -1, -1, -1) == -1 && errno == (int)denial->error);
    return 0;
}

static void deny(struct side *side, long call, unsigned error)
{
    struct denial denial = {call, error};
    if (SIDE_CALL(side, install_filter, &denial) < 0)
        skip_because("%s", rp_last_error());
}

static void deny_optional_calls(struct side *side, unsigned error)
{
    const long calls[] = {SYS_process_vm_readv, SYS_process_vm_writev, SYS_membarrier,
                          SYS_pidfd_open,       SYS_pidfd_getfd,       SYS_getrandom};
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        deny(side, calls[i], error);
}

static void seccomp_on_both(void)
{
    struct side *sides[] = {side_spawn(), side_spawn()};
    deny_optional_calls(sides[0], EPERM);
    deny_optional_calls(sides[1], ENOSYS);
    expect_both_can_call(sides[0], sides[1]);
}

/* Each call alone, and on one side only. */
static void seccomp_on_one(void)
{
    const long calls[] = {SYS_process_vm_readv, SYS_process_vm_writev, SYS_membarrier,
                          SYS_pidfd_open};
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        struct side *sides[] = {side_spawn(), side_spawn()};
        suite_step("denying system call %ld", calls[i]);
        deny(sides[0], calls[i], EPERM);
        expect_both_can_call(sides[0], sides[1]);
        side_exit(sides[0]);
        side_exit(sides[1]);
    }
}

/* A program often locks itself in only once its connections stand. A message that it can then no
 * longer read is relayed, in several pieces and a short last one. */
static void seccomp_after_connecting(void)
{
    const rp_opcode opcodes[] = {RP_OP_SEND, RP_OP_WRITE, RP_OP_READ};
    const uint32_t size = MIB + 100;
    for (size_t i = 0; i < 2 * COUNT_OF(opcodes); i++) {
        const struct variant variant = {opcodes[i / 2], MEMORY_HEAP, MEMORY_HEAP};
        struct side *peer = side_spawn();
        suite_step("%s, %s", rp_opcode_name(variant.opcode), i % 2 ? "responder" : "requester");
        expect_ok(side_open(peer));
        struct pair pair = PAIR(&variant, .size = size, .peer = peer, .responder_here = i % 2 == 0);
        expect_works(&pair, 0, size);
        deny_optional_calls(peer, EPERM);
        pair_refill(&pair);
        expect_works(&pair, 0, size);
    }
}

static void seccomp_without_memfd(void)
{
    struct side *side = side_spawn();
    deny(side, SYS_memfd_create, EPERM);
    rp_status status = side_open(side);
    if (status == RP_OK)
        status = converse(side, side_peer(), 1);
    expect_status(status, RP_ERR_PERMISSION);
    expect_mention("memfd_create");
    expect_mention("seccomp");
}

const struct abuse_case confinement_cases[] = {
    CASE(without_root),          CASE(other_user_is_refused),
    CASE(other_user_by_consent), CASE(two_containers),
    CASE(container_and_host),    CASE(container_without_a_folder),
    CASE(missing_folder),        CASE(seccomp_on_both),
    CASE(seccomp_on_one),        CASE(seccomp_after_connecting),
    CASE(seccomp_without_memfd), {0},
};
