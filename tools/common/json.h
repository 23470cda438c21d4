/* Writes JSON objects, one to a line. Inside an array, pass a null key. */
#ifndef RP_TOOLS_JSON_H
#define RP_TOOLS_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

struct json {
    FILE *out;
    uint64_t arrays; /* a stack of bits, set where the open container is an array; 64 deep */
    bool empty;      /* the open container has no member yet */
};

/* Opens the outermost object. */
struct json json_begin(FILE *out);
/* Closes it, ends the line and flushes. */
void json_end(struct json *json);

void json_object(struct json *json, const char *key);
void json_array(struct json *json, const char *key);
void json_close(struct json *json);

/* Bytes that are not UTF-8 become U+FFFD. A null value becomes null. */
void json_string(struct json *json, const char *key, const char *value);
void json_uint(struct json *json, const char *key, uint64_t value);
void json_int(struct json *json, const char *key, int64_t value);
/* Infinities and NaN become null. */
void json_double(struct json *json, const char *key, double value);
void json_bool(struct json *json, const char *key, bool value);

#endif
