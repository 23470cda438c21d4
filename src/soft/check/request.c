#include "soft/check/request.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>

#include "core/device.h"
#include "queue/sge.h"
#include "soft/check/annotate.h"
#include "soft/check/report.h"

#define POISON 0xdb
/* A failed read gets its old contents back, unless saving them would cost more than this. */
#define RESTORED_MAX (64U << 10)
/* The end of a long receive is compared byte by byte. An SGE that is a header too long covers the
 * start of whatever follows its buffer, and that does no harm until a message is as long. */
#define TAIL_BYTES 256U
#define TAIL_AFTER_BYTES 2048U
#define MULTIPLIER UINT64_C(0x9e3779b97f4a7c15)

/* The reads and atomics whose targets are claimed, in the whole process. */
static uint32_t fetch_count;

struct check_request *rp__request_alloc(uint32_t max_sge, uint32_t max_inline)
{
    struct check_request *request = calloc(
        1, sizeof *request + max_sge * (sizeof *request->spans + sizeof(rp_sge)) + max_inline);
    if (request != NULL)
        request->sges = (rp_sge *)(void *)&request->spans[max_sge];
    return request;
}

/* ---- Reports ---- */

struct description {
    char text[RP_ADDRESS_MAX + 160];
};

static struct description describe(const struct check_span *span)
{
#define OPCODE_TEXT(name, value, text) [name] = (text),
    static const char *const opcodes[] = {RP_OPCODE_LIST(OPCODE_TEXT)};
    const struct check_request *request = span->request;
    struct description description;
    snprintf(description.text, sizeof description.text,
             "%s, request %" PRIu64 " (%s), %u bytes at %p", rp__object_name(request->queue).text,
             request->id, request->is_receive ? "receive" : opcodes[request->opcode], span->length,
             (void *)span->data);
    return description;
}

RP__COLD static void report(enum rp__mistake mistake, const struct check_span *span,
                            const char *what, const struct check_span *other)
{
    if (rp__report_is_due(mistake, span->request->site))
        rp__report(mistake, "Posted", span->request->site, "%s: %s%s", describe(span).text, what,
                   other != NULL ? describe(other).text : "");
}

static void on_conflict(const struct check_claim *claim, const struct check_claim *other_claim)
{
    const struct check_span *span = RP__CONTAINER(claim, struct check_span, claim);
    const struct check_span *other = RP__CONTAINER(other_claim, struct check_span, claim);
    struct check_request *request = span->request;
    const struct check_request *earlier = other->request;
    if (request->has_targets && (span->data != other->data || span->length != other->length))
        report(RP__MISTAKE_OVERLAP, span, "the buffer overlaps one that is still posted, by ",
               other);
    else if (request->has_targets || earlier->is_receive)
        report(RP__MISTAKE_SHARED_BUFFER, span, "the device may write the buffer for ", other);
    else if (earlier->queue == request->queue && (request->wr.flags & RP_SEND_INLINE) == 0 &&
             (int32_t)(request->last_fence - earlier->position) > 0)
        request->awaits_fetches = true;
    else
        report(RP__MISTAKE_MISSING_FENCE, span,
               "it sends data that may not have arrived, since no fence orders it after ", other);
}

static void report_unmapped(const struct check_span *span)
{
    report(RP__MISTAKE_UNMAPPED, span,
           "the memory was unmapped or replaced after it was registered, so the request fails",
           NULL);
}

static bool is_mapped(const struct check_span *span)
{
    const bool mapped =
        !span->region->foreign || rp__check_is_mapped(span->region, span->data, span->length,
                                                      span->request->has_targets, false);
    if (!mapped)
        report_unmapped(span);
    return mapped;
}

/* ---- Contents ---- */

static uint64_t mix(uint64_t digest, uint64_t word)
{
    digest = (digest ^ word) * MULTIPLIER;
    return digest ^ digest >> 32;
}

/* Fletcher's sums over 64-bit lanes, which keep up with memory. A change within one word always
 * alters them, and the second sum tells words that have changed places. */
static uint64_t digest_of(const uint8_t *data, size_t length)
{
    typedef uint64_t lanes __attribute__((vector_size(16)));
    const size_t block = 4 * sizeof(lanes);
    uint64_t digest = 0;
    size_t at = 0;
    if (length > block) {
        lanes sums[4] = {0};
        lanes weighted[4] = {0};
        for (; at + block <= length; at += block) {
#pragma GCC unroll 4
            for (size_t i = 0; i < 4; i++) {
                lanes words;
                memcpy(&words, data + at + i * sizeof words, sizeof words);
                sums[i] += words;
                weighted[i] += sums[i];
            }
        }
        for (size_t i = 0; i < 4; i++)
            digest =
                mix(mix(mix(mix(digest, sums[i][0]), sums[i][1]), weighted[i][0]), weighted[i][1]);
    }
    for (uint64_t word; at + sizeof word <= length; at += sizeof word) {
        memcpy(&word, data + at, sizeof word);
        digest = mix(digest, word);
    }
    for (; at < length; at++)
        digest = mix(digest, data[at]);
    /* A buffer may hold bytes that were never initialised. */
    check_define(&digest, sizeof digest);
    return digest;
}

static bool is_fetch(const struct check_request *request)
{
    return request->has_targets && !request->is_receive;
}

static void poison(struct check_span *span)
{
    span->saved = span->length <= RESTORED_MAX;
    if (span->saved)
        memcpy(check_staged(span, true), span->data, span->length);
    memset(span->data, POISON, span->length);
}

/* The bytes before the tail. */
static uint32_t body_length(const struct check_span *span)
{
    const bool has_tail = span->request->is_receive && span->length > TAIL_AFTER_BYTES;
    return span->length - (has_tail ? TAIL_BYTES : 0);
}

/* Nothing is sent from an exclusive target, so that half of the staging area is free. */
static void save_tail(const struct check_span *span)
{
    const uint32_t body = body_length(span);
    if (body != span->length)
        memcpy(check_staged(span, false) + body, span->data + body, TAIL_BYTES);
}

/* The offset of the first byte of the tail that has changed, or the span's length. */
static uint32_t first_change_in_tail(const struct check_span *span)
{
    uint32_t at = body_length(span);
    if (at == span->length)
        return at;
    const uint8_t *saved = check_staged(span, false);
    check_define(saved + at, TAIL_BYTES);
    if (memcmp(saved + at, span->data + at, TAIL_BYTES) == 0)
        return span->length;
    while (at + 1 < span->length && saved[at] == span->data[at])
        at++;
    return at;
}

static bool is_unchanged(const struct check_span *span, const uint8_t *contents)
{
    if (is_fetch(span->request))
        return contents[0] == POISON && memcmp(contents, contents + 1, span->length - 1) == 0;
    return digest_of(contents, body_length(span)) == span->digest;
}

/* `contents` is the buffer or a copy, and `filled` bytes of a target have arrived. A peer's writes
 * are counted before they land, so the count is read after the contents. */
static void verify_span(const struct check_span *span, const uint8_t *contents, uint32_t filled)
{
    if (!check_claim_is_exclusive(&span->claim))
        return;
    const bool same_body = is_unchanged(span, contents);
    const uint32_t change = first_change_in_tail(span);
    if ((same_body && change == span->length) ||
        rp__check_peer_writes(span->region, span->data, span->length) != span->peer_writes)
        return;
    if (same_body && filled <= change)
        report(RP__MISTAKE_LONG_RECEIVE, span,
               "the program wrote near the end of the buffer, which the message did not reach",
               NULL);
    else if (span->request->has_targets)
        report(RP__MISTAKE_TARGET_WRITTEN, span,
               "the program wrote to the buffer while the device owned it", NULL);
    else
        report(RP__MISTAKE_SOURCE_CHANGED, span,
               "the buffer changed before the request's completion was polled", NULL);
}

/* ---- A request's life ---- */

static struct check_region *find_region(const rp_pd *pd, const rp_sge *sge, bool is_target)
{
    struct check_region *region = rp__check_region(check_device_of(&pd->object), sge->lkey);
    return region != NULL && sge->length != 0 && region->mr->pd == pd &&
                   (!is_target || (region->access & RP_ACCESS_LOCAL_WRITE) != 0) &&
                   rp__range_within(sge->addr - region->mr->addr, sge->length, region->mr->length)
               ? region
               : NULL;
}

static void redirect(const struct check_span *span, rp_sge *sge)
{
    sge->addr = (uintptr_t)check_staged(span, span->request->has_targets);
    sge->lkey = span->region->staging->lkey;
}

void rp__request_locate(struct check_request *request, const rp_pd *pd, const rp_sge *sges,
                        uint32_t count)
{
    request->span_count = count;
    for (uint32_t i = 0; i < count; i++) {
        struct check_span *span = &request->spans[i];
        struct check_region *region = find_region(pd, &sges[i], request->has_targets);
        request->sges[i] = sges[i];
        span->request = request;
        span->region = region;
        span->deregistered = span->saved = false;
        if (region == NULL)
            continue;
        span->data = region->mr->data + (sges[i].addr - region->mr->addr);
        span->length = sges[i].length;
        if (!is_mapped(span)) {
            span->region = NULL;
            request->sges[i].lkey = 0;
        } else if (request->has_targets) {
            redirect(span, &request->sges[i]);
        }
    }
}

void rp__request_claim(struct check_request *request)
{
    fetch_count += is_fetch(request) && request->span_count != 0;
    rp__dma_begin();
    for (struct check_span *span = request->spans; span != request->spans + request->span_count;
         span++) {
        if (span->region == NULL)
            continue;
        rp__list_append(&span->region->spans, &span->node);
        rp__buffer_claim(&span->claim, span->data, span->length, request->has_targets, on_conflict);
        if (!check_claim_is_exclusive(&span->claim))
            continue;
        span->peer_writes = rp__check_peer_writes(span->region, span->data, span->length);
        if (is_fetch(request))
            poison(span);
        else
            span->digest = digest_of(span->data, body_length(span));
        save_tail(span);
        if (!request->has_targets)
            continue;
        atomic_store_explicit(&span->region->was_target, true, memory_order_relaxed);
        rp__buffer_set_forbidden(&span->claim, true);
    }
    rp__dma_end();
}

void rp__request_copy_inline(struct check_request *request, const rp_sge *sges, uint32_t count,
                             uint32_t length)
{
    uint8_t *copy = (uint8_t *)&request->sges[1];
    request->sges[0] = (rp_sge){.addr = (uintptr_t)copy, .length = length};
    request->wr.sge_count = 1;
    request->span_count = 0;
    for (const rp_sge *sge = sges; count-- > 0; sge++) {
        if (sge->length == 0)
            continue;
        uint8_t *data = (uint8_t *)(uintptr_t)sge->addr;
        if (fetch_count != 0) {
            struct check_span span = {.request = request, .data = data, .length = sge->length};
            rp__buffer_claim(&span.claim, data, sge->length, false, on_conflict);
            rp__buffer_release(&span.claim);
        }
        memcpy(copy, data, sge->length);
        copy += sge->length;
    }
}

/* Has the kernel make the copy, so that it fails if another thread unmaps the memory meanwhile. */
static bool stage_safely(const struct check_span *span)
{
    uint8_t *staged = check_staged(span, false);
    for (size_t done = 0; done < span->length;) {
        const struct iovec to = {staged + done, span->length - done};
        const struct iovec from = {span->data + done, span->length - done};
        const ssize_t count = process_vm_readv(rp__thread_id(), &to, 1, &from, 1, 0);
        if (count > 0) {
            done += (size_t)count;
            continue;
        }
        /* A sandbox may forbid the call. */
        if (errno == EFAULT ||
            !rp__check_is_mapped(span->region, span->data, span->length, false, true))
            return false;
        memcpy(staged, span->data, span->length);
        break;
    }
    return true;
}

/* The program may never poll for a request that starts unprompted, so it is verified now. */
static bool stage_source(const struct check_span *span, bool unprompted)
{
    uint8_t *contents = span->region->foreign ? check_staged(span, false) : span->data;
    if (span->region->foreign) {
        if (!rp__check_is_mapped(span->region, span->data, span->length, false, false) ||
            (unprompted && !stage_safely(span)))
            return false;
        if (!unprompted)
            memcpy(contents, span->data, span->length);
    }
    if (unprompted)
        verify_span(span, contents, 0);
    return true;
}

void rp__request_start(struct check_request *request, bool unprompted)
{
    rp__dma_begin();
    for (uint32_t i = 0; i < request->span_count && !request->has_targets; i++) {
        struct check_span *span = &request->spans[i];
        if (span->region == NULL)
            continue;
        if (!stage_source(span, unprompted)) {
            report_unmapped(span);
            check_span_release(span);
            request->sges[i].lkey = 0;
        } else if (span->region->foreign) {
            redirect(span, &request->sges[i]);
        }
    }
    rp__dma_end();
}

static bool finish_span(const struct check_span *span, uint32_t length, bool verify)
{
    const bool delivers = span->request->has_targets && length != 0;
    if (span->deregistered && delivers) {
        report(RP__MISTAKE_DEREGISTERED, span,
               "its region was destroyed before its completion was polled, so the request fails",
               NULL);
        return false;
    }
    if (span->region == NULL || (!delivers && !verify))
        return true;
    if (!is_mapped(span))
        return false;
    rp__buffer_set_forbidden(&span->claim, false);
    if (verify)
        verify_span(span, span->data, length);
    if (delivers)
        memcpy(span->data, check_staged(span, true), length);
    return true;
}

bool rp__request_finish(struct check_request *request, uint32_t length, bool verify)
{
    bool intact = true;
    rp__dma_begin();
    for (uint32_t i = 0; i < request->span_count; i++) {
        const uint32_t part = RP__MIN(length, request->sges[i].length);
        intact &= finish_span(&request->spans[i], part, verify);
        length -= part;
    }
    rp__dma_end();
    rp__request_release(request);
    return intact;
}

void rp__request_fail(struct check_request *request)
{
    rp__dma_begin();
    for (uint32_t i = 0; i < request->span_count; i++) {
        const struct check_span *span = &request->spans[i];
        if (span->region == NULL || !span->saved || !check_claim_is_exclusive(&span->claim) ||
            !rp__check_is_mapped(span->region, span->data, span->length, true, true))
            continue;
        rp__buffer_set_forbidden(&span->claim, false);
        memcpy(span->data, check_staged(span, true), span->length);
    }
    rp__dma_end();
    rp__request_release(request);
}

void rp__request_release(struct check_request *request)
{
    fetch_count -= is_fetch(request) && request->span_count != 0;
    for (uint32_t i = 0; i < request->span_count; i++)
        check_span_release(&request->spans[i]);
    request->span_count = 0;
}

void rp__request_disclaim(struct check_request *request)
{
    for (uint32_t i = 0; i < request->span_count; i++)
        rp__buffer_release(&request->spans[i].claim);
}
