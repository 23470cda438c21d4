#include "common/json.h"

#include <inttypes.h>
#include <math.h>

#define REPLACEMENT_CHARACTER 0xfffdU

/* Takes one character off the text; a byte that starts none counts as one replacement character. */
static uint32_t take_character(const unsigned char **text)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    const unsigned char *rest = *text + 1;
    const uint32_t first = *(*text)++;
    if (first < 0x80)
        return first;
    if (first < 0xc0 || first > 0xf4)
        return REPLACEMENT_CHARACTER;
    const unsigned more = 1U + (first >= 0xe0) + (first >= 0xf0);
    uint32_t code = first & (0x3fU >> more);
    for (unsigned i = 0; i < more; i++) {
        if ((rest[i] & 0xc0) != 0x80)
            return REPLACEMENT_CHARACTER;
        code = code << 6 | (rest[i] & 0x3fU);
    }
    if (code < least[more] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        return REPLACEMENT_CHARACTER;
    *text += more;
    return code;
}

static void write_string(FILE *out, const char *value)
{
    fputc('"', out);
    for (const unsigned char *next = (const unsigned char *)value; *next != 0;) {
        const unsigned char *start = next;
        const uint32_t code = take_character(&next);
        const bool control = code < 0x20 || (code >= 0x7f && code <= 0x9f);
        if (code == '"' || code == '\\')
            fprintf(out, "\\%c", (char)code);
        else if (control || code == 0x2028 || code == 0x2029 || code == REPLACEMENT_CHARACTER)
            fprintf(out, "\\u%04" PRIx32, code);
        else
            fwrite(start, 1, (size_t)(next - start), out);
    }
    fputc('"', out);
}

static void start_member(struct json *json, const char *key)
{
    if (!json->empty)
        fputc(',', json->out);
    json->empty = false;
    if (key != NULL) {
        write_string(json->out, key);
        fputc(':', json->out);
    }
}

static void open_container(struct json *json, const char *key, bool array)
{
    start_member(json, key);
    fputc(array ? '[' : '{', json->out);
    json->arrays = json->arrays << 1 | array;
    json->empty = true;
}

struct json json_begin(FILE *out)
{
    struct json json = {.out = out, .empty = true};
    json_object(&json, NULL);
    return json;
}

void json_end(struct json *json)
{
    json_close(json);
    fputc('\n', json->out);
    fflush(json->out);
}

void json_object(struct json *json, const char *key)
{
    open_container(json, key, false);
}

void json_array(struct json *json, const char *key)
{
    open_container(json, key, true);
}

void json_close(struct json *json)
{
    fputc((json->arrays & 1) != 0 ? ']' : '}', json->out);
    json->arrays >>= 1;
    json->empty = false;
}

void json_string(struct json *json, const char *key, const char *value)
{
    start_member(json, key);
    if (value == NULL)
        fputs("null", json->out);
    else
        write_string(json->out, value);
}

void json_uint(struct json *json, const char *key, uint64_t value)
{
    start_member(json, key);
    fprintf(json->out, "%" PRIu64, value);
}

void json_int(struct json *json, const char *key, int64_t value)
{
    start_member(json, key);
    fprintf(json->out, "%" PRId64, value);
}

void json_double(struct json *json, const char *key, double value)
{
    start_member(json, key);
    if (isfinite(value))
        fprintf(json->out, "%.15g", value);
    else
        fputs("null", json->out);
}

void json_bool(struct json *json, const char *key, bool value)
{
    start_member(json, key);
    fputs(value ? "true" : "false", json->out);
}
