#include "support/buffer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/suite.h"

#define BLOCK 4096U
#define BLOCK_STARTS 32749U
#define IMPORT_IOVA 0x123400000000U
#define READ_MAX (8 * KIB)

struct backing {
    enum memory_kind kind;
    uint8_t *base;
    size_t length;
};

struct create_call {
    rp_pd *pd;
    enum memory_kind kind;
    uint32_t access;
    struct buffer buffer;
};

struct pattern_call {
    uint8_t *data;
    size_t length;
    uint32_t pattern;
    size_t position; /* of `data` within the pattern */
    size_t same;     /* out: how many bytes match */
};

struct copy_call {
    uint8_t *data;
    size_t length;
    uint8_t bytes[READ_MAX];
};

struct sum_call {
    const uint8_t *data;
    size_t length;
    uint64_t sum;
};

static uint8_t *lent_stack;
static size_t stack_used;
static uint32_t next_pattern;

void buffer_lend_stack(uint8_t *stack)
{
    lent_stack = stack;
}

/* A pattern is a row of blocks cut from one table of noise, so that memcpy can write it. */
static const uint8_t *pattern_at(uint32_t pattern, size_t position, size_t *length)
{
    static uint8_t noise[BLOCK_STARTS + BLOCK];
    static uint64_t state;
    if (state == 0)
        for (size_t i = 0; i < sizeof noise; i++)
            noise[i] = (uint8_t)random_next(&state);
    const size_t within = position % BLOCK;
    if (*length > BLOCK - within)
        *length = BLOCK - within;
    return noise + (pattern * 7919ULL + position / BLOCK * 257) % BLOCK_STARTS + within;
}

static int fill(void *args)
{
    const struct pattern_call *call = args;
    for (size_t done = 0, length; done < call->length; done += length) {
        length = call->length - done;
        const uint8_t *bytes = pattern_at(call->pattern, done, &length);
        memcpy(call->data + done, bytes, length);
    }
    return 0;
}

/* Null without the thread sanitizer. */
void AnnotateIgnoreReadsBegin(const char *file, int line) __attribute__((weak));
void AnnotateIgnoreReadsEnd(const char *file, int line) __attribute__((weak));

/* Some cases watch data land, which is a race by design. */
static int compare(void *args)
{
    struct pattern_call *call = args;
    if (AnnotateIgnoreReadsBegin != NULL)
        AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    for (call->same = 0; call->same < call->length;) {
        size_t length = call->length - call->same;
        const uint8_t *bytes = pattern_at(call->pattern, call->position + call->same, &length);
        const uint8_t *data = call->data + call->same;
        if (memcmp(data, bytes, length) != 0) {
            for (size_t i = 0; i + 1 < length && data[i] == bytes[i]; i++)
                call->same++;
            break;
        }
        call->same += length;
    }
    if (AnnotateIgnoreReadsEnd != NULL)
        AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    return 0;
}

int sealed_memfd(size_t length)
{
    const int fd = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    expect(fd >= 0 && ftruncate(fd, (off_t)length) == 0);
    expect(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0);
    return fd;
}

/* On tmpfs, because adapters cannot pin the pages of most other file systems for writing. */
static uint8_t *map_file(size_t length)
{
    const int fd = open("/dev/shm", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    const int file = fd >= 0 ? fd : sealed_memfd(length);
    expect(ftruncate(file, (off_t)length) == 0);
    uint8_t *data = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    expect(data != MAP_FAILED);
    return data;
}

static uint8_t *obtain_memory(enum memory_kind kind, size_t length)
{
    struct backing *backing = malloc(sizeof *backing);
    expect(backing != NULL);
    *backing = (struct backing){.kind = kind, .length = length};
    keep(KEPT_MEMORY, backing);
    if (kind == MEMORY_STACK) {
        expect(length <= BUFFER_STACK_SIZE - stack_used);
        backing->base = lent_stack + stack_used;
        stack_used += length;
    } else if (kind == MEMORY_FILE) {
        backing->base = map_file(length);
    } else {
        backing->base = malloc(kind == MEMORY_UNALIGNED ? length + BLOCK : length);
        expect(backing->base != NULL);
    }
    if (kind != MEMORY_UNALIGNED)
        return backing->base;
    return backing->base + (BLOCK - ((uintptr_t)backing->base + 3) % BLOCK) % BLOCK;
}

void buffer_free_memory(struct backing *backing)
{
    if (backing->kind == MEMORY_STACK)
        stack_used -= backing->length;
    else if (backing->kind == MEMORY_FILE)
        munmap(backing->base, backing->length);
    else
        free(backing->base);
    free(backing);
}

static rp_status make_region(const struct create_call *call, rp_mr **mr)
{
    const size_t length = call->buffer.length;
    if (call->kind == MEMORY_ALLOCATED)
        return rp_mr_alloc(call->pd, length, call->access, mr);
    if (call->kind != MEMORY_IMPORTED)
        return rp_mr_register(call->pd, obtain_memory(call->kind, length), length, call->access,
                              mr);
    const int fd = sealed_memfd(length);
    const uint64_t iova = side_has(RP_CAP_IOVA) ? IMPORT_IOVA : 0;
    const rp_status status = rp_mr_import(call->pd, fd, 0, length, iova, call->access, mr);
    close(fd);
    return status;
}

static int create(void *args)
{
    struct create_call *call = args;
    struct buffer *buffer = &call->buffer;
    const rp_status status = make_region(call, &buffer->mr);
    if (status != RP_OK)
        return status;
    keep(KEPT_MR, buffer->mr);
    buffer->data = rp_mr_data(buffer->mr);
    buffer->addr = rp_mr_addr(buffer->mr);
    buffer->lkey = rp_mr_lkey(buffer->mr);
    buffer->rkey = rp_mr_rkey(buffer->mr);
    return fill(&(struct pattern_call){
        .data = buffer->data, .length = buffer->length, .pattern = buffer->pattern});
}

bool side_has(rp_cap cap)
{
    return (side_here()->info.caps & cap) != 0;
}

void skip_without(rp_cap cap)
{
    if (!side_has(cap))
        skip_because("the device lacks %s", rp_cap_name(cap));
}

struct buffer buffer_create(struct side *side, rp_pd *pd, enum memory_kind kind, size_t length,
                            uint32_t access)
{
    if (kind == MEMORY_IMPORTED)
        skip_without(RP_CAP_MR_IMPORT);
    else if (kind != MEMORY_ALLOCATED && (access & ACCESS_REMOTE) != 0)
        skip_without(RP_CAP_REMOTE_REGISTERED);
    if (!side_has(RP_CAP_ATOMIC))
        access &= ~(uint32_t)RP_ACCESS_REMOTE_ATOMIC;
    struct create_call call = {
        pd, kind, access, {.side = side, .length = length, .pattern = ++next_pattern}};
    const rp_status status = SIDE_CALL(side, create, &call);
    if (status < 0 && length > MIB && strstr(rp_last_error(), "RLIMIT_MEMLOCK") != NULL)
        skip_because("%s", rp_last_error());
    expect_ok(status);
    return call.buffer;
}

void buffer_deregister(const struct buffer *buffer)
{
    expect_ok(side_release(buffer->side, buffer->mr));
}

void buffer_refill(struct buffer *buffer)
{
    buffer->pattern = ++next_pattern;
    struct pattern_call call = {
        .data = buffer->data, .length = buffer->length, .pattern = buffer->pattern};
    SIDE_CALL(buffer->side, fill, &call);
}

rp_sge buffer_sge(const struct buffer *buffer, size_t offset, size_t length)
{
    return (rp_sge){buffer->addr + offset, (uint32_t)length, buffer->lkey};
}

size_t buffer_aligned(const struct buffer *buffer, size_t offset)
{
    return offset + (size_t)(-(buffer->addr + offset) % sizeof(uint64_t));
}

static int copy_out(void *args)
{
    struct copy_call *call = args;
    memcpy(call->bytes, call->data, call->length);
    return 0;
}

static int copy_in(void *args)
{
    const struct copy_call *call = args;
    memcpy(call->data, call->bytes, call->length);
    return 0;
}

void buffer_read(const struct buffer *buffer, size_t offset, void *bytes, size_t length)
{
    for (size_t done = 0; done < length; done += READ_MAX) {
        struct copy_call call = {.data = buffer->data + offset + done,
                                 .length = length - done < READ_MAX ? length - done : READ_MAX};
        side_call(buffer->side, copy_out, &call, offsetof(struct copy_call, bytes) + call.length);
        memcpy((uint8_t *)bytes + done, call.bytes, call.length);
    }
}

uint64_t buffer_load(const struct buffer *buffer, size_t offset)
{
    uint64_t value;
    buffer_read(buffer, offset, &value, sizeof value);
    return value;
}

void buffer_store(const struct buffer *buffer, size_t offset, uint64_t value)
{
    struct copy_call call = {.data = buffer->data + offset, .length = sizeof value};
    memcpy(call.bytes, &value, sizeof value);
    side_call(buffer->side, copy_in, &call, offsetof(struct copy_call, bytes) + sizeof value);
}

static int sum(void *args)
{
    struct sum_call *call = args;
    for (size_t done = 0; done < call->length; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (call->length - done >= sizeof word)
            memcpy(&word, call->data + done, sizeof word);
        else
            memcpy(&word, call->data + done, call->length - done);
        call->sum = ((call->sum << 7 | call->sum >> 57) ^ word) * 0x9e3779b97f4a7c15U;
    }
    return 0;
}

/* After a mismatch: whether to look again, because a quirk lets data land after its completion. */
static bool may_yet_land(int64_t start_ms)
{
    if (now_ms() - start_ms >= PATIENCE_MS || !suite_accepts("data late"))
        return false;
    sleep_us(1000);
    return true;
}

bool buffer_equals(const struct buffer *buffer, const uint8_t *bytes, size_t length)
{
    struct sum_call found = {buffer->data, length, 0};
    struct sum_call wanted = {bytes, length, 0};
    const int64_t start = now_ms();
    sum(&wanted);
    do {
        found.sum = 0;
        SIDE_CALL(buffer->side, sum, &found);
    } while (found.sum != wanted.sum && may_yet_land(start));
    return found.sum == wanted.sum;
}

static size_t count_same(const struct buffer *to, size_t to_offset, const struct buffer *from,
                         size_t from_offset, size_t length)
{
    struct pattern_call call = {to->data + to_offset, length, from->pattern, from_offset, 0};
    expect(to_offset + length <= to->length);
    if (length != 0)
        SIDE_CALL(to->side, compare, &call);
    return call.same;
}

bool buffer_holds(const struct buffer *to, size_t to_offset, const struct buffer *from,
                  size_t from_offset, size_t length)
{
    return count_same(to, to_offset, from, from_offset, length) == length;
}

void expect_copied_at(struct where where, const struct buffer *to, size_t to_offset,
                      const struct buffer *from, size_t from_offset, size_t length)
{
    const int64_t start = now_ms();
    size_t same;
    do
        same = count_same(to, to_offset, from, from_offset, length);
    while (same != length && may_yet_land(start));
    if (same != length)
        fail_at(where, "of %zu bytes copied to offset %zu, only the first %zu are right", length,
                to_offset, same);
}

void expect_intact_around_at(struct where where, const struct buffer *buffer, size_t offset,
                             size_t length)
{
    const size_t end = offset + length;
    size_t same = count_same(buffer, 0, buffer, 0, offset);
    if (same == offset)
        same = end + count_same(buffer, end, buffer, end, buffer->length - end);
    if (same != buffer->length)
        fail_at(where, "byte %zu of %zu has changed", same, buffer->length);
}
