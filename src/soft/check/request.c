#include "soft/check/request.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/device.h"
#include "queue/sge.h"
#include "soft/check/annotate.h"
#include "soft/check/report.h"
#include "soft/check/touch.h"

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

/* Returns false. */
static bool lose(struct check_span *span)
{
    report(RP__MISTAKE_UNMAPPED, span,
           "the memory was unmapped, replaced or protected after it was registered, so the request "
           "fails",
           NULL);
    check_span_release(span);
    span->gone = true;
    span->request->sges[span - span->request->spans].lkey = 0;
    return false;
}

static bool is_lost(const struct check_span *span)
{
    return rp__check_is_lost(span->region, span->data, span->length);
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

static bool poison(struct check_span *span, enum check_route route)
{
    if (span->length <= RESTORED_MAX) {
        span->saved = rp__touch_load(route, check_staged(span, true), span->data, span->length);
        if (!span->saved)
            return false;
    }
    return rp__touch_fill(route, span->data, POISON, span->length);
}

/* The bytes before the tail. */
static uint32_t body_length(const struct check_span *span)
{
    const bool has_tail = span->request->is_receive && span->length > TAIL_AFTER_BYTES;
    return span->length - (has_tail ? TAIL_BYTES : 0);
}

/* False if the memory is gone. */
static bool digest_body(const struct check_span *span, enum check_route route,
                        const uint8_t *contents, uint64_t *digest)
{
    const uint32_t body = body_length(span);
    *digest = 0;
    for (uint32_t at = 0, part; at < body; at += part) {
        part = RP__MIN(body - at, CHECK_VIEW_MAX);
        const uint8_t *view = check_view(route, contents + at, part);
        if (view == NULL)
            return false;
        *digest = mix(*digest, digest_of(view, part));
    }
    return true;
}

/* Records what the buffer must hold until the completion. False if the memory is gone. */
static bool note_contents(struct check_span *span, enum check_route route)
{
    const uint32_t body = body_length(span);
    if (is_fetch(span->request))
        return poison(span, route);
    /* Nothing is sent from an exclusive target, so that half of the staging area is free. */
    return digest_body(span, route, span->data, &span->digest) &&
           (body == span->length ||
            rp__touch_load(route, check_staged(span, false) + body, span->data + body, TAIL_BYTES));
}

/* Finds the offset of the first byte of the tail that has changed, or the span's length. False if
 * the memory is gone. */
static bool compare_tail(const struct check_span *span, enum check_route route, uint32_t *change)
{
    const uint32_t body = body_length(span);
    *change = span->length;
    if (body == span->length)
        return true;
    const uint8_t *saved = check_staged(span, false) + body;
    const uint8_t *tail = check_view(route, span->data + body, TAIL_BYTES);
    if (tail == NULL)
        return false;
    check_define(saved, TAIL_BYTES);
    if (memcmp(saved, tail, TAIL_BYTES) == 0)
        return true;
    uint32_t at = 0;
    while (at + 1 < TAIL_BYTES && saved[at] == tail[at])
        at++;
    *change = body + at;
    return true;
}

/* False if the memory is gone. */
static bool compare_body(const struct check_span *span, enum check_route route,
                         const uint8_t *contents, bool *same)
{
    if (!is_fetch(span->request)) {
        uint64_t digest;
        const bool readable = digest_body(span, route, contents, &digest);
        *same = digest == span->digest;
        return readable;
    }
    *same = true;
    for (uint32_t at = 0, part; *same && at < span->length; at += part) {
        part = RP__MIN(span->length - at, CHECK_VIEW_MAX);
        const uint8_t *view = check_view(route, contents + at, part);
        if (view == NULL)
            return false;
        *same = view[0] == POISON && memcmp(view, view + 1, part - 1) == 0;
    }
    return true;
}

/* `contents` is the buffer or a copy, and `filled` bytes of a target have arrived. False if the
 * memory is gone. A peer's writes are counted before they land, so the count is read after the
 * contents. */
static bool verify_span(const struct check_span *span, enum check_route route,
                        const uint8_t *contents, uint32_t filled)
{
    bool same_body;
    uint32_t change;
    if (!check_claim_is_exclusive(&span->claim))
        return true;
    if (!compare_body(span, route, contents, &same_body) || !compare_tail(span, route, &change))
        return false;
    if ((same_body && change == span->length) ||
        rp__check_peer_writes(span->region, span->data, span->length) != span->peer_writes)
        return true;
    /* Memory that another thread has just replaced was not changed by the program. */
    if (is_lost(span))
        return false;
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
    return true;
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
        span->deregistered = span->saved = span->gone = false;
        if (region == NULL)
            continue;
        span->data = region->mr->data + (sges[i].addr - region->mr->addr);
        span->length = sges[i].length;
        if (is_lost(span))
            lose(span);
        else if (request->has_targets)
            redirect(span, &request->sges[i]);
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
        if (!note_contents(span, check_route_to(span, false))) {
            lose(span);
            continue;
        }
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

/* The program may never poll for a request that starts unprompted, so it is verified now. */
static bool stage_source(const struct check_span *span, bool unprompted)
{
    uint8_t *contents = span->region->foreign ? check_staged(span, false) : span->data;
    if (span->region->foreign &&
        (is_lost(span) ||
         !rp__touch_load(check_route_to(span, unprompted), contents, span->data, span->length)))
        return false;
    return !unprompted || verify_span(span, CHECK_DIRECT, contents, 0);
}

void rp__request_start(struct check_request *request, bool unprompted)
{
    rp__dma_begin();
    for (uint32_t i = 0; i < request->span_count && !request->has_targets; i++) {
        struct check_span *span = &request->spans[i];
        if (span->region == NULL)
            continue;
        if (!stage_source(span, unprompted))
            lose(span);
        else if (span->region->foreign)
            redirect(span, &request->sges[i]);
    }
    rp__dma_end();
}

static bool finish_span(struct check_span *span, uint32_t length, uint32_t options)
{
    const bool verify = (options & CHECK_VERIFY) != 0;
    const bool delivers = span->request->has_targets && length != 0;
    if (span->deregistered && delivers) {
        report(RP__MISTAKE_DEREGISTERED, span,
               "its region was destroyed before its completion was polled, so the request fails",
               NULL);
        return false;
    }
    if (span->region == NULL || (!delivers && !verify))
        return !span->gone;
    const enum check_route route = check_route_to(span, (options & CHECK_UNPROMPTED) != 0);
    rp__buffer_set_forbidden(&span->claim, false);
    if (is_lost(span) || (verify && !verify_span(span, route, span->data, length)) ||
        (delivers && !rp__touch_store(route, span->data, check_staged(span, true), length)))
        return lose(span);
    return true;
}

bool rp__request_finish(struct check_request *request, uint32_t length, uint32_t options)
{
    bool intact = true;
    rp__dma_begin();
    for (uint32_t i = 0; i < request->span_count; i++) {
        const uint32_t part = RP__MIN(length, request->sges[i].length);
        intact &= finish_span(&request->spans[i], part, options);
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
            is_lost(span))
            continue;
        rp__buffer_set_forbidden(&span->claim, false);
        rp__touch_store(check_route_to(span, true), span->data, check_staged(span, true),
                        span->length);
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
