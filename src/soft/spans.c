#include "soft/spans.h"

/* Null unless the program runs under ThreadSanitizer, where they cover writes too. */
void AnnotateIgnoreReadsBegin(const char *file, int line)
    __attribute__((weak, visibility("default")));
void AnnotateIgnoreReadsEnd(const char *file, int line)
    __attribute__((weak, visibility("default")));

void rp__soft_dma_begin(void)
{
    if (AnnotateIgnoreReadsBegin != NULL)
        AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
}

void rp__soft_dma_end(void)
{
    if (AnnotateIgnoreReadsEnd != NULL)
        AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
}

static void dma_copy(uint8_t *destination, const uint8_t *source, size_t length)
{
    rp__soft_dma_begin();
    memcpy(destination, source, length);
    rp__soft_dma_end();
}

static void clear(struct soft_spans *spans)
{
    spans->next = 0;
    spans->count = 0;
    spans->length = 0;
    spans->shareable = true;
}

static void add(struct soft_spans *spans, uint8_t *data, uint32_t length)
{
    spans->spans[spans->count++] = (struct soft_span){data, length};
    spans->length += length;
}

bool rp__soft_spans_check(const struct soft_device *device, uint32_t pd, const rp_sge *sges,
                          uint32_t count, uint32_t access, struct soft_spans *spans)
{
    clear(spans);
    for (const rp_sge *sge = sges; count-- > 0; sge++) {
        if (sge->length == 0)
            continue;
        const struct soft_key *key =
            soft_key_check(device, pd, sge->lkey, sge->addr, sge->length, access);
        if (key == NULL)
            return false;
        spans->shareable &= key->segment != SOFT_NO_SEGMENT;
        add(spans, soft_key_data(key, sge->addr), sge->length);
    }
    return true;
}

bool rp__soft_spans_of_source(const struct soft_device *device, uint32_t pd, const rp_send_wr *wr,
                              struct soft_spans *spans)
{
    if ((wr->flags & RP_SEND_INLINE) == 0)
        return rp__soft_spans_check(device, pd, wr->sges, wr->sge_count, 0, spans);
    clear(spans);
    spans->shareable = false;
    for (uint32_t i = 0; i < wr->sge_count; i++)
        if (wr->sges[i].length != 0)
            add(spans, (uint8_t *)(uintptr_t)wr->sges[i].addr, wr->sges[i].length);
    return true;
}

void rp__soft_spans_skip(struct soft_spans *spans, size_t length)
{
    while (length != 0)
        length -= soft_spans_take(spans, length).length;
}

void rp__soft_spans_gather(struct soft_spans *spans, uint8_t *destination, size_t length)
{
    for (size_t done = 0; done < length;) {
        const struct soft_span span = soft_spans_take(spans, length - done);
        dma_copy(destination + done, span.data, span.length);
        done += span.length;
    }
}

void rp__soft_spans_scatter(struct soft_spans *spans, const uint8_t *source, size_t length)
{
    for (size_t done = 0; done < length;) {
        const struct soft_span span = soft_spans_take(spans, length - done);
        dma_copy(span.data, source + done, span.length);
        done += span.length;
    }
}
