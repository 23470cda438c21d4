#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define COMPARED_MAX 64

struct rp__span rp__span_of(const char *text)
{
    return (struct rp__span){text, strlen(text)};
}

struct rp__span rp__span_skip(struct rp__span span, size_t count)
{
    return (struct rp__span){span.at + count, span.length - count};
}

static bool trim_once(struct rp__span *span, struct rp__span blank)
{
    if (span->length < blank.length)
        return false;
    if (memcmp(span->at, blank.at, blank.length) == 0)
        span->at += blank.length;
    else if (memcmp(span->at + span->length - blank.length, blank.at, blank.length) != 0)
        return false;
    span->length -= blank.length;
    return true;
}

struct rp__span rp__span_trim(struct rp__span span)
{
    static const char *const blanks[] = {" ", "\t", "\r", "\n", "\u00a0", "\u200b", "\ufeff"};
    for (size_t i = 0; i < RP__COUNT(blanks);)
        i = trim_once(&span, rp__span_of(blanks[i])) ? 0 : i + 1;
    return span;
}

struct rp__span rp__span_cut(struct rp__span *rest, const char *separators)
{
    struct rp__span head = {rest->at, 0};
    while (head.length < rest->length &&
           (head.at[head.length] == '\0' || strchr(separators, head.at[head.length]) == NULL))
        head.length++;
    *rest = rp__span_skip(*rest, RP__MIN(head.length + 1, rest->length));
    return head;
}

static int lower(char c)
{
    return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

static bool alike(char a, char b)
{
    return (a == '-' ? '_' : lower(a)) == (b == '-' ? '_' : lower(b));
}

bool rp__span_take(struct rp__span *span, const char *prefix)
{
    size_t i = 0;
    for (; prefix[i] != '\0'; i++) {
        if (i == span->length || !alike(span->at[i], prefix[i]))
            return false;
    }
    *span = rp__span_skip(*span, i);
    return true;
}

bool rp__span_is(struct rp__span span, const char *word)
{
    return rp__span_take(&span, word) && span.length == 0;
}

static size_t edit_distance(struct rp__span a, const char *b)
{
    const size_t length = RP__MIN(a.length, COMPARED_MAX);
    size_t row[COMPARED_MAX + 1];
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (; *b != '\0'; b++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            const size_t replaced = diagonal + !alike(a.at[i - 1], *b);
            const size_t inserted = RP__MIN(row[i], row[i - 1]) + 1;
            diagonal = row[i];
            row[i] = RP__MIN(replaced, inserted);
        }
    }
    return row[length];
}

void rp__nearest_offer(struct rp__nearest *nearest, const char *word)
{
    const size_t distance = edit_distance(nearest->wanted, word);
    if (nearest->word == NULL || distance < nearest->distance) {
        nearest->word = word;
        nearest->distance = distance;
    }
}

struct rp__writer rp__writer_on(char *buffer, size_t size)
{
    if (size != 0)
        buffer[0] = '\0';
    return (struct rp__writer){buffer, size, 0};
}

void rp__write(struct rp__writer *writer, const char *format, ...)
{
    const size_t room = writer->length < writer->size ? writer->size - writer->length : 0;
    va_list arguments;
    va_start(arguments, format);
    const int length =
        vsnprintf(room != 0 ? writer->buffer + writer->length : NULL, room, format, arguments);
    va_end(arguments);
    writer->length += (size_t)RP__MAX(length, 0);
}

void rp__write_lower(struct rp__writer *writer, const char *text)
{
    for (; *text != '\0'; text++)
        rp__write(writer, "%c", lower(*text));
}

void rp__write_upper(struct rp__writer *writer, const char *text)
{
    for (; *text != '\0'; text++)
        rp__write(writer, "%c", *text >= 'a' && *text <= 'z' ? *text - 'a' + 'A' : *text);
}
