/* Taking apart text that people wrote, and building messages. None of it uses the locale. */
#ifndef RP_BASE_TEXT_H
#define RP_BASE_TEXT_H

#include "base/util.h"

/* A piece of a longer text; not terminated. */
struct rp__span {
    const char *at;
    size_t length;
};

/* The arguments for "%.*s", cut so that the rest of a message still fits. */
#define RP__SPAN_SHOWN(span) (int)RP__MIN((span).length, 80), (span).at

struct rp__span rp__span_of(const char *text);
struct rp__span rp__span_skip(struct rp__span span, size_t count);
/* Without the blanks at either end. No-break and zero-width spaces count as blanks. */
struct rp__span rp__span_trim(struct rp__span span);
/* Returns what stands before the first separator, and leaves in `rest` what follows it. */
struct rp__span rp__span_cut(struct rp__span *rest, const char *separators);

/* These two ignore letter case, and take '-' for '_'. */
bool rp__span_is(struct rp__span span, const char *word);
bool rp__span_take(struct rp__span *span, const char *prefix);

/* Finds the word that a misspelt one is closest to. Start with only `wanted` set. */
struct rp__nearest {
    struct rp__span wanted;
    const char *word;
    size_t distance;
};
void rp__nearest_offer(struct rp__nearest *nearest, const char *word);

/* Appends to a buffer as snprintf() would: `length` counts what did not fit, too. */
struct rp__writer {
    char *buffer;
    size_t size;
    size_t length;
};
struct rp__writer rp__writer_on(char *buffer, size_t size);
void rp__write(struct rp__writer *writer, const char *format, ...) RP__PRINTF(2, 3);
void rp__write_lower(struct rp__writer *writer, const char *text);
void rp__write_upper(struct rp__writer *writer, const char *text);

#endif
