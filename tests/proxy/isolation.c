/* What a client can reach, learn or use up in the daemon, whatever it asks for. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rogue.h"

#define IOVA UINT64_C(0x10000)
#define PAGE 4096U

static uint32_t rogue_memory(uint64_t size)
{
    rogue_prepare(RP__PROXY_MEMORY_CREATE, 0)->memory_size = size;
    const uint32_t handle = rogue_create();
    if (rogue.reply.has_descriptor)
        close(rp__wire_take_fd(&rogue.control.wire));
    return handle;
}

static rp_status rogue_bind(uint32_t memory, uint64_t offset, uint64_t length, uint64_t iova)
{
    rogue_prepare(RP__PROXY_MR_CREATE, rogue.pd)->mr.memory = memory;
    rogue.call.mr.offset = offset;
    rogue.call.mr.length = length;
    rogue.call.mr.iova = iova;
    rogue.call.mr.access = ACCESS_ALL;
    return rogue_call();
}

static void calls_reach_only_the_clients_own_objects(void)
{
    const struct pair bystander = start_with_bystander("");
    rogue_enter();
    rogue_prepare(RP__PROXY_DESTROY, rogue.qp)->number = RP__PROXY_QP;
    expect_ok(rogue_call());
    /* The bystander's handles are among these. */
    for (uint32_t kind = 0; kind <= RP__PROXY_KIND_COUNT; kind++) {
        for (uint32_t index = 0; index < 4; index++) {
            rogue_prepare(RP__PROXY_DESTROY, index << 12 | 1)->number = kind;
            const bool own = index == 0 && (kind == RP__PROXY_CQ || kind == RP__PROXY_PD);
            expect_status(rogue_call(), own ? RP_OK : RP_ERR_INVALID);
        }
    }
    rogue_prepare(RP__PROXY_QP_QUERY, rogue.qp);
    expect_status(rogue_call(), RP_ERR_INVALID);
    rogue_leave();
    expect_unharmed(&bystander, 0);
}

static void regions_stay_inside_their_memory(void)
{
    daemon_start("");
    rogue_enter();
    const uint32_t memory = rogue_memory(PAGE);
    const uint64_t size = (uint64_t)sysconf(_SC_PAGESIZE);
    expect_status(rogue_bind(memory, 0, size + 1, IOVA), RP_ERR_INVALID);
    expect_status(rogue_bind(memory, UINT64_MAX, 2, IOVA), RP_ERR_INVALID);
    expect_status(rogue_bind(memory, 0, size, 0), RP_ERR_INVALID);
    expect_ok(rogue_bind(memory, 0, size, IOVA));
    rogue_prepare(RP__PROXY_DESTROY, memory)->number = RP__PROXY_MEMORY;
    expect_status(rogue_call(), RP_ERR_BUSY);
    rogue_prepare(RP__PROXY_MEMORY_CREATE, 0)->memory_size = UINT64_MAX;
    expect_status(rogue_call(), RP_ERR_LIMIT);
    rogue_prepare(RP__PROXY_MEMORY_ADOPT, 0)->memory_size = PAGE;
    expect_status(rogue_call(), RP_ERR_INVALID);
    rogue_leave();
}

static void memory_that_could_shrink_is_refused(void)
{
    if (over_scif())
        skip_because("SCIF carries no descriptors");
    daemon_start("");
    rogue_enter();
    const int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
    int pipe_fds[2];
    expect(unsealed >= 0 && ftruncate(unsealed, PAGE) == 0 && pipe(pipe_fds) == 0);
    rogue_prepare(RP__PROXY_MEMORY_ADOPT, 0)->memory_size = PAGE;
    expect_status(rp__control_call(&rogue.control, &rogue.call, pipe_fds[0], &rogue.reply),
                  RP_ERR_BAD_MEMORY);
    expect_ok(rp__control_call(&rogue.control, &rogue.call, unsealed, &rogue.reply));
    expect_status(rogue_bind(rogue.reply.handle, 0, PAGE, IOVA), RP_ERR_BAD_MEMORY);
    close(unsealed);
    close(pipe_fds[0]);
    close(pipe_fds[1]);
    rogue_leave();
}

static void expect_no_address_in(const void *bytes, size_t length)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/maps", daemon_pid());
    FILE *maps = fopen(line, "re");
    expect(maps != NULL);
    uint64_t found = 0;
    while (fgets(line, sizeof line, maps) != NULL) {
        char *rest = NULL;
        const uint64_t start = strtoull(line, &rest, 16);
        const uint64_t end = strtoull(rest + 1, NULL, 16);
        /* A sanitizer's shadow covers so much that any two small numbers would fall inside. */
        for (size_t at = 0; end - start < 1U << 30 && start >> 44 != 0 && at + 8 <= length;
             at += 8) {
            uint64_t word;
            memcpy(&word, (const uint8_t *)bytes + at, sizeof word);
            found += word >= start && word < end;
        }
    }
    fclose(maps);
    expect_equal(found, 0);
}

static void no_address_of_the_daemon_is_disclosed(void)
{
    daemon_start("");
    rogue_enter();
    const uint32_t memory = rogue_memory(PAGE);
    expect_ok(rogue_bind(memory, 0, PAGE, IOVA));
    expect_no_address_in(&rogue.reply, sizeof rogue.reply);
    union rp__entry entry = {
        .post = {.queue = rogue.qp, .opcode = RP_OP_READ, .flags = RP_SEND_SIGNALED}};
    entry.post.remote_addr = IOVA;
    entry.post.rkey = rogue.reply.mr.rkey;
    for (uint32_t wrong = 0; wrong <= 1; wrong++) {
        entry.post.sges[0] = (rp_sge){IOVA + 8, 8, rogue.reply.mr.lkey + wrong};
        rp__ring_write(&rogue.posts, RP__ENTRY_SEND, &entry, RP__POST_HEAD + sizeof(rp_sge));
    }
    rogue_ring_doorbell();
    await_counter("completions", 2);
    expect_no_address_in(rogue.shared, sizeof *rogue.shared);
    for (uint32_t op = 0; op < RP__PROXY_OP_COUNT; op++) {
        suite_step("call %u", op);
        if (op == RP__PROXY_DESTROY)
            continue;
        rogue_prepare((enum rp__proxy_op)op, rogue.qp);
        if (rogue_call() == RP_OK)
            expect_no_address_in(&rogue.reply, sizeof rogue.reply);
    }
    rogue_leave();
}

static void the_daemon_looks_up_no_names(void)
{
    daemon_start("");
    rogue_enter();
    snprintf(rogue_prepare(RP__PROXY_LISTEN, 0)->conn.address, RP_ADDRESS_MAX, "localhost:0");
    expect_status(rogue_call(), RP_ERR_BAD_ADDRESS);
    expect_mention("no names");
    rogue_leave();
}

static void what_grows_behind_the_scenes_is_charged(void)
{
    daemon_start("client_memory 16MiB\n");
    rogue_enter();
    const uint64_t before = daemon_counter("memory");
    rogue_prepare(RP__PROXY_QP_CREATE, rogue.pd)->qp.send_depth = 4096;
    rogue.call.qp.send_cq = rogue.call.qp.recv_cq = rogue.cq;
    const uint32_t deep = rogue_create();
    rogue_prepare(RP__PROXY_DESTROY, deep)->number = RP__PROXY_QP;
    expect_ok(rogue_call());
    expect(daemon_counter("memory") >= before + 4096 * sizeof(rp_wc));

    const uint32_t memory = rogue_memory(8 * MIB);
    for (int regions = 0; rogue_bind(memory, 0, 8 * MIB, IOVA) == RP_OK; regions++)
        expect(regions < 64);
    expect_mention("client_memory");
    rogue_leave();
}

static void destroyed_memory_is_freed_whoever_keeps_it(void)
{
    if (over_scif())
        skip_because("SCIF pins a mapping until it is unmapped");
    daemon_start("");
    rogue_enter();
    rogue_prepare(RP__PROXY_MEMORY_CREATE, 0)->memory_size = PAGE;
    const uint32_t memory = rogue_create();
    const int fd = rp__wire_take_fd(&rogue.control.wire);
    char byte = 'x';
    expect_equal(pwrite(fd, &byte, 1, 0), 1);
    rogue_prepare(RP__PROXY_DESTROY, memory)->number = RP__PROXY_MEMORY;
    expect_ok(rogue_call());
    expect(pread(fd, &byte, 1, 0) == 1 && byte == 0);
    close(fd);
    rogue_leave();
}

static void messages_are_limited(void)
{
    daemon_start("max_message 4KiB\n");
    expect_equal(client_spawn()->info.max_message_size, PAGE);
    rogue_enter();
    union rp__entry entry = {.post.queue = rogue.qp};
    entry.post.sges[0].length = PAGE + 1;
    rp__ring_write(&rogue.posts, RP__ENTRY_SEND, &entry, RP__POST_HEAD + sizeof(rp_sge));
    rogue_ring_doorbell();
    expect_dropped("not a request");
}

/* shm has one P_Key, so an index that the daemon lets through fails at the device. */
static void other_partitions_need_the_operators_consent(void)
{
    daemon_start("allow_users 65534\nallow_pkey_indexes 2\n");
    expect(geteuid() != 0 || over_scif() || seteuid(65534) == 0);
    rogue_enter();
    expect(seteuid(getuid()) == 0);
    rogue_prepare(RP__PROXY_QP_CREATE, rogue.pd)->qp.tuning.pkey_index = 1;
    rogue.call.qp.send_cq = rogue.call.qp.recv_cq = rogue.cq;
    expect_status(rogue_call(), RP_ERR_PERMISSION);
    expect_mention("allow_pkey_indexes");
    rogue.call.qp.tuning.pkey_index = 2;
    expect_status(rogue_call(), RP_ERR_LIMIT);
    rogue_prepare(RP__PROXY_QP_MODIFY, rogue.qp)->change.tuning.pkey_index = 1;
    expect_status(rogue_call(), RP_ERR_PERMISSION);
    rogue_leave();
}

const struct proxy_case isolation_cases[] = {
    CASE(calls_reach_only_the_clients_own_objects),
    CASE(regions_stay_inside_their_memory),
    CASE(memory_that_could_shrink_is_refused),
    CASE(no_address_of_the_daemon_is_disclosed),
    CASE(the_daemon_looks_up_no_names),
    CASE(what_grows_behind_the_scenes_is_charged),
    CASE(destroyed_memory_is_freed_whoever_keeps_it),
    CASE(messages_are_limited),
    CASE(other_partitions_need_the_operators_consent),
    {0},
};
