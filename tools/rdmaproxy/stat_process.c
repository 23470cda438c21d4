#include "stat_process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/cli.h"
#include "common/json.h"
#include "snapshot.h"

#define COLUMNS_MAX 10
#define LINE_WIDTH 100
#define INDENT 6

/* Each list of names has a blank before and after every name. */
static const struct kind {
    const char *name;
    const char *plural;
    const char *columns[COLUMNS_MAX + 1];
    const char *identity; /* the labels of its metrics; null if it has none */
    const char *details;  /* the further labels of its `info` metric */
} kinds[] = {
    {"device",
     "devices",
     {"handle", "device", "backend", "state"},
     " device handle ",
     " backend state "},
    {"region",
     "regions",
     {"handle", "pd", "address", "length", "access", "lkey", "rkey", "origin"},
     NULL,
     NULL},
    {"qp",
     "qps",
     {"handle", "qp", "pd", "type", "state", "sends", "receives", "peer_qp", "peer"},
     " device handle qp ",
     " pd type state peer_qp peer "},
    {"hub", "hubs", {"hub", "max_channels"}, " hub ", ""},
    {"channel",
     "channels",
     {"hub", "channel", "end", "type", "state", "credits", "device", "qp", "peer"},
     " hub channel end ",
     " type state device qp peer "},
    {"failure", "failures", {"time", "handle", "qp", "status"}, NULL, NULL},
};

#define KINDS_END (kinds + sizeof(kinds) / sizeof(kinds[0]))

static const struct kind process_kind = {"process", NULL, {NULL}, "", " name version "};

static bool is_a(const struct record *record, const struct kind *kind)
{
    return strcmp(record->kind, kind->name) == 0;
}

static const char *text_of(const struct record *record, const char *name)
{
    const struct field *field = record_find(record, name);
    return field != NULL && field->text[0] != '\0' ? field->text : "-";
}

/* Counters have a group and a name, except for a channel's `resumes`. */
static bool is_counter(const struct field *field)
{
    return field->type == RP__STAT_COUNTER ||
           (field->type == RP__STAT_NUMBER && strchr(field->name, '.') != NULL);
}

/* ---- Tables ---- */

static void print_counters(const struct record *record)
{
    size_t column = 0;
    for (size_t i = 0; i < record->field_count; i++) {
        const struct field *field = &record->fields[i];
        if (!is_counter(field) || field->number == 0)
            continue;
        const size_t width = strlen(field->name) + strlen(field->text) + strlen("  =");
        if (column != 0 && column + width > LINE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        printf("%*s%s=%s", column == 0 ? INDENT : 2, "", field->name, field->text);
        column += width + (column == 0 ? INDENT - 2 : 0);
    }
    if (column != 0)
        putchar('\n');
}

/* A null record gives the headings. */
static void print_row(const struct kind *kind, const struct record *record, const int *widths)
{
    for (size_t i = 0; kind->columns[i] != NULL; i++)
        printf("  %-*s", kind->columns[i + 1] != NULL ? widths[i] : 0,
               record != NULL ? text_of(record, kind->columns[i]) : kind->columns[i]);
    putchar('\n');
}

static void print_table(const struct snapshot *snapshot, const struct kind *kind)
{
    const struct record *const end = snapshot->records + snapshot->record_count;
    int widths[COLUMNS_MAX] = {0};
    size_t count = 0;
    for (const struct record *record = snapshot->records; record != end; record++) {
        if (!is_a(record, kind))
            continue;
        count++;
        for (size_t i = 0; kind->columns[i] != NULL; i++) {
            const size_t heading = strlen(kind->columns[i]);
            const size_t value = strlen(text_of(record, kind->columns[i]));
            const int width = (int)(value > heading ? value : heading);
            widths[i] = width > widths[i] ? width : widths[i];
        }
    }
    if (count == 0)
        return;
    printf("\n%s: %zu\n", kind->plural, count);
    print_row(kind, NULL, widths);
    for (const struct record *record = snapshot->records; record != end; record++) {
        if (!is_a(record, kind))
            continue;
        print_row(kind, record, widths);
        if (record_find(record, "cause") != NULL)
            printf("%*s%s\n", INDENT, "", text_of(record, "cause"));
        print_counters(record);
    }
}

static void print_tables(const struct snapshot *snapshot, pid_t pid)
{
    printf("process %d: %s, with rdmaproxy %s\n", pid, text_of(snapshot->records, "name"),
           text_of(snapshot->records, "version"));
    for (const struct kind *kind = kinds; kind != KINDS_END; kind++)
        print_table(snapshot, kind);
}

/* ---- JSON ---- */

static void write_fields(struct json *json, const struct record *record, bool counters)
{
    for (size_t i = 0; i < record->field_count; i++) {
        const struct field *field = &record->fields[i];
        if (is_counter(field) != counters)
            continue;
        if (field->type == RP__STAT_TEXT)
            json_string(json, field->name, field->text);
        else
            json_uint(json, field->name, field->number);
    }
}

static void print_json(const struct snapshot *snapshot, pid_t pid)
{
    struct json json = json_begin(stdout);
    json_int(&json, "pid", pid);
    write_fields(&json, snapshot->records, false);
    for (const struct kind *kind = kinds; kind != KINDS_END; kind++) {
        json_array(&json, kind->plural);
        for (size_t i = 0; i < snapshot->record_count; i++) {
            if (!is_a(&snapshot->records[i], kind))
                continue;
            json_object(&json, NULL);
            if (snapshot->records[i].copy != 0)
                json_uint(&json, "copy", snapshot->records[i].copy);
            write_fields(&json, &snapshot->records[i], false);
            if (kind->identity != NULL) {
                json_object(&json, "counters");
                write_fields(&json, &snapshot->records[i], true);
                json_close(&json);
            }
            json_close(&json);
        }
        json_close(&json);
    }
    json_end(&json);
}

/* ---- Prometheus ---- */

struct sample {
    const struct record *record;
    const struct field *field; /* null for the record's `info` metric */
};

static bool is_listed(const char *names, const char *name)
{
    const size_t length = strlen(name);
    for (const char *at = strstr(names, name); at != NULL; at = strstr(at + 1, name))
        if (at[-1] == ' ' && at[length] == ' ')
            return true;
    return false;
}

static const char *family_of(const struct sample *sample)
{
    return sample->field != NULL ? sample->field->name : "info";
}

/* The format wants each metric's samples together. */
static int compare_samples(const void *one, const void *other)
{
    const struct sample *a = one;
    const struct sample *b = other;
    const int order = strcmp(family_of(a), family_of(b));
    return order != 0 ? order : (a->record > b->record) - (a->record < b->record);
}

static void print_metric_name(const struct kind *kind, const struct sample *sample)
{
    printf("rdmaproxy_%s_", kind->name);
    for (const char *at = family_of(sample); *at != '\0'; at++)
        putchar(*at == '.' ? '_' : *at);
    if (sample->field != NULL && sample->field->type == RP__STAT_COUNTER)
        fputs("_total", stdout);
}

static void print_family(const struct kind *kind, const struct sample *sample)
{
    const bool grows = sample->field != NULL && sample->field->type == RP__STAT_COUNTER;
    fputs("# HELP ", stdout);
    print_metric_name(kind, sample);
    printf(" The %s of each %s; see rdmaproxy(1).\n# TYPE ", family_of(sample), kind->name);
    print_metric_name(kind, sample);
    puts(grows ? " counter" : " gauge");
}

static void print_labels(const struct record *record, const char *names)
{
    for (size_t i = 0; i < record->field_count; i++) {
        const struct field *field = &record->fields[i];
        if (!is_listed(names, field->name))
            continue;
        printf(",%s=\"", field->name);
        for (const char *at = field->text; *at != '\0'; at++) {
            if (*at == '"' || *at == '\\')
                putchar('\\');
            putchar(*at);
        }
        putchar('"');
    }
}

static size_t gather_samples(const struct snapshot *snapshot, const struct kind *kind,
                             struct sample *samples)
{
    size_t count = 0;
    for (size_t r = 0; r < snapshot->record_count; r++) {
        const struct record *record = &snapshot->records[r];
        if (!is_a(record, kind))
            continue;
        samples[count++] = (struct sample){record, NULL};
        for (size_t i = 0; i < record->field_count; i++) {
            const struct field *field = &record->fields[i];
            if (field->type != RP__STAT_TEXT && !is_listed(kind->identity, field->name) &&
                !is_listed(kind->details, field->name))
                samples[count++] = (struct sample){record, field};
        }
    }
    return count;
}

static void print_metrics_of(const struct snapshot *snapshot, const struct kind *kind, pid_t pid,
                             struct sample *samples)
{
    const size_t count = gather_samples(snapshot, kind, samples);
    qsort(samples, count, sizeof(*samples), compare_samples);
    for (const struct sample *sample = samples; sample != samples + count; sample++) {
        if (sample == samples || strcmp(family_of(sample), family_of(sample - 1)) != 0)
            print_family(kind, sample);
        print_metric_name(kind, sample);
        printf("{pid=\"%d\"", pid);
        if (sample->record->copy != 0)
            printf(",copy=\"%u\"", sample->record->copy);
        print_labels(sample->record, kind->identity);
        if (sample->field == NULL)
            print_labels(sample->record, kind->details);
        printf("} %s\n", sample->field != NULL ? sample->field->text : "1");
    }
}

static int print_metrics(const struct snapshot *snapshot, pid_t pid)
{
    size_t most = 1;
    for (size_t i = 0; i < snapshot->record_count; i++)
        most += 1 + snapshot->records[i].field_count;
    struct sample *samples = calloc(most, sizeof(*samples));
    if (samples == NULL)
        return cli_fail("no memory for %zu samples", most);
    /* A further copy of the library repeats the first record, which describes the process. */
    print_metrics_of(&(struct snapshot){.records = snapshot->records, .record_count = 1},
                     &process_kind, pid, samples);
    for (const struct kind *kind = kinds; kind != KINDS_END; kind++)
        if (kind->identity != NULL)
            print_metrics_of(snapshot, kind, pid, samples);
    free(samples);
    return CLI_DONE;
}

int stat_process(pid_t pid, enum stat_format format)
{
    struct snapshot snapshot;
    int result = snapshot_fetch(pid, &snapshot);
    if (result == CLI_DONE && format == STAT_PROMETHEUS)
        result = print_metrics(&snapshot, pid);
    else if (result == CLI_DONE)
        (format == STAT_JSON ? print_json : print_tables)(&snapshot, pid);
    snapshot_free(&snapshot);
    return result;
}
