/* Expands each case into its variants, named AREA.CASE[/OPCODE][/MEMORY]. */
#include <stdio.h>

#include "conformance.h"

#define RUNS_MAX 2048

struct run {
    const struct conformance_case *test;
    struct variant variant;
};

static const struct {
    const char *name;
    const struct conformance_case *cases;
} areas[] = {
    {"device", device_cases},
    {"memory", memory_cases},
    {"transfer", transfer_cases},
    {"ordering", ordering_cases},
    {"atomic", atomic_cases},
    {"posting", posting_cases},
    {"access", access_cases},
    {"state", state_cases},
    {"completion", completion_cases},
    {"notification", notification_cases},
    {"srq", srq_cases},
    {"datagram", datagram_cases},
    {"connection", connection_cases},
    {"teardown", teardown_cases},
    {"feature", feature_cases},
    {"sequence", sequence_cases},
    {"stand_in", stand_in_cases},
    {"unreliable", unreliable_cases},
    {"window", window_cases},
    {"waiting", waiting_cases},
    {"moved", moved_cases},
    {"model", model_cases},
};

static const struct {
    const char *name;
    uint64_t needs;
} opcodes[] = {
    [RP_OP_SEND] = {"/send", 0},
    [RP_OP_SEND_IMM] = {"/send_imm", RP_CAP_IMMEDIATE},
    [RP_OP_WRITE] = {"/write", 0},
    [RP_OP_WRITE_IMM] = {"/write_imm", RP_CAP_IMMEDIATE},
    [RP_OP_READ] = {"/read", 0},
    [RP_OP_COMPARE_SWAP] = {"/compare_swap", RP_CAP_ATOMIC},
    [RP_OP_FETCH_ADD] = {"/fetch_add", RP_CAP_ATOMIC},
};

static const struct {
    const char *name;
    enum memory_choice from;
    enum memory_kind local;
    enum memory_kind remote;
} memories[] = {
    {"/allocated", IN_ALLOCATED, MEMORY_ALLOCATED, MEMORY_ALLOCATED},
    {"/heap", IN_BOTH, MEMORY_HEAP, MEMORY_HEAP},
    {"/local_heap", IN_MIXED, MEMORY_HEAP, MEMORY_ALLOCATED},
    {"/remote_heap", IN_MIXED, MEMORY_ALLOCATED, MEMORY_HEAP},
    {"/stack", IN_EVERY, MEMORY_STACK, MEMORY_STACK},
    {"/file", IN_EVERY, MEMORY_FILE, MEMORY_FILE},
    {"/unaligned", IN_EVERY, MEMORY_UNALIGNED, MEMORY_UNALIGNED},
    {"/imported", IN_EVERY, MEMORY_IMPORTED, MEMORY_IMPORTED},
};

static void run_variant(const void *argument)
{
    const struct run *run = argument;
    const uint64_t needs = run->test->needs | opcodes[run->variant.opcode].needs;
    const uint64_t missing = needs & ~side_here()->info.caps;
    if (missing != 0)
        skip_because("the device lacks %s", rp_cap_name((rp_cap)(missing & -missing)));
    run->test->run(&run->variant);
}

/* Where a device makes "/heap" a skip, "/local_heap" still tries the half that it has. */
static bool stands_in_for_heap(const struct conformance_case *test, rp_opcode opcode, size_t memory)
{
    return test->memory == IN_BOTH && opcode_right(opcode) != 0 &&
           memories[memory].local == MEMORY_HEAP && memories[memory].remote == MEMORY_ALLOCATED &&
           (side_here()->info.caps & RP_CAP_REMOTE_REGISTERED) == 0;
}

static void add_memories(const char *area, const struct conformance_case *test, rp_opcode opcode)
{
    static struct run runs[RUNS_MAX];
    static size_t count;
    for (size_t i = 0; i < COUNT_OF(memories); i++) {
        if (memories[i].from > test->memory && !stands_in_for_heap(test, opcode, i))
            continue;
        char name[96];
        snprintf(name, sizeof name, "%s.%s%s%s", area, test->name,
                 test->opcodes != 0 ? opcodes[opcode].name : "",
                 test->memory != IN_ALLOCATED ? memories[i].name : "");
        expect(count < RUNS_MAX);
        runs[count] = (struct run){test, {opcode, memories[i].local, memories[i].remote}};
        suite_add(name, run_variant, &runs[count++]);
    }
}

static void add_cases(void)
{
    for (size_t i = 0; i < COUNT_OF(areas); i++)
        for (const struct conformance_case *test = areas[i].cases; test->name != NULL; test++)
            for (rp_opcode opcode = 0; opcode < COUNT_OF(opcodes); opcode++)
                if (((test->opcodes != 0 ? test->opcodes : ON_SEND) >> opcode & 1U) != 0)
                    add_memories(areas[i].name, test, opcode);
}

int main(int argc, char **argv)
{
    static const struct suite suite = {"conformance", quirk_reason, add_cases};
    return suite_main(&suite, argc, argv);
}
