/* Reads faults from text. docs/testing-without-hardware.md defines the form. */
#include "soft/fault/spec.h"

#include <string.h>

#include "base/api.h"
#include "base/quantity.h"

#define WORD(name, value, text) {#name, name},
#define VOCABULARY(what, prefix, words)       \
    {                                         \
        what, prefix, words, RP__COUNT(words) \
    }

struct word {
    const char *name;
    int value;
};

/* Words are enumerators, in any letter case and with or without their prefix. */
struct vocabulary {
    const char *what;
    const char *prefix;
    const struct word *words;
    size_t count;
};

enum key { AFTER, FOR, NTH, EVERY, PROBABILITY, SEED, TIMES, OP, STATUS };

static const struct word kind_words[] = {RP_FAULT_KIND_LIST(WORD)};
static const struct word event_words[] = {RP_EVENT_TYPE_LIST(WORD)};
static const struct word completion_words[] = {RP_WC_STATUS_LIST(WORD)};
static const struct word status_words[] = {RP_STATUS_LIST(WORD)};
static const struct word opcode_words[] = {RP_OPCODE_LIST(WORD)};
/* The numbers of the RP_FAULT_ON_ bits. */
static const struct word object_words[] = {
    {"pd", 0}, {"mr", 1}, {"cq", 2}, {"qp", 3}, {"srq", 4}, {"ah", 5}, {"listener", 6},
};
static const struct word key_words[] = {
    {"after", AFTER},
    {"for", FOR},
    {"nth", NTH},
    {"every", EVERY},
    {"probability", PROBABILITY},
    {"seed", SEED},
    {"times", TIMES},
    {"op", OP},
    {"status", STATUS},
};

static const struct vocabulary kinds = VOCABULARY("fault", "RP_FAULT_", kind_words);
static const struct vocabulary events = VOCABULARY("event", "RP_EVENT_", event_words);
static const struct vocabulary completions =
    VOCABULARY("completion status", "RP_WC_", completion_words);
static const struct vocabulary statuses = VOCABULARY("status", "RP_ERR_", status_words);
static const struct vocabulary opcodes = VOCABULARY("opcode", "RP_OP_", opcode_words);
static const struct vocabulary objects = VOCABULARY("kind of object", "", object_words);
static const struct vocabulary keys = VOCABULARY("option", "", key_words);

static rp_status read_word(const struct vocabulary *vocabulary, struct rp__span text, int *value)
{
    text = rp__span_trim(text);
    rp__span_take(&text, vocabulary->prefix);
    struct rp__nearest nearest = {.wanted = text};
    for (size_t i = 0; i < vocabulary->count; i++) {
        struct rp__span name = rp__span_of(vocabulary->words[i].name);
        if (!rp__span_take(&name, vocabulary->prefix))
            continue; /* RP_OK is no error */
        if (rp__span_is(text, name.at)) {
            *value = vocabulary->words[i].value;
            return RP_OK;
        }
        rp__nearest_offer(&nearest, name.at);
    }
    char meant[64];
    struct rp__writer writer = rp__writer_on(meant, sizeof(meant));
    rp__write_lower(&writer, nearest.word);
    return rp_fail(RP_ERR_CONFIG, "there is no %s \"%.*s\"; the nearest is %s", vocabulary->what,
                   RP__SPAN_SHOWN(text), meant);
}

/* Words joined by '+', as one bit each. */
static rp_status read_bits(const struct vocabulary *vocabulary, struct rp__span text,
                           uint32_t *bits)
{
    do {
        int bit = 0;
        RP__TRY(read_word(vocabulary, rp__span_cut(&text, "+"), &bit));
        *bits |= 1U << bit;
    } while (text.length != 0);
    return RP_OK;
}

static rp_status read_number(struct rp__span text, uint64_t least, uint64_t *number)
{
    if (rp__quantity_parse(RP__MEASURE_NUMBER, text, number) && *number >= least)
        return RP_OK;
    return rp_fail(RP_ERR_CONFIG, "expected a whole number from %d up, not \"%.*s\"", (int)least,
                   RP__SPAN_SHOWN(text));
}

static rp_status read_time(struct rp__span text, uint64_t *us)
{
    uint64_t ns = 0;
    if (!rp__quantity_parse(RP__MEASURE_NS, text, &ns))
        return rp_fail(RP_ERR_CONFIG, "expected a time with a unit, such as 50ms, not \"%.*s\"",
                       RP__SPAN_SHOWN(text));
    *us = ns / RP__NS_PER_US + (ns % RP__NS_PER_US != 0);
    return RP_OK;
}

static rp_status read_probability(struct rp__span text, double *probability)
{
    uint64_t parts = 0;
    if (!rp__quantity_parse(RP__MEASURE_FRACTION, text, &parts) || parts == 0)
        return rp_fail(RP_ERR_CONFIG,
                       "expected a probability above 0, such as 0.01 or 1%%, not \"%.*s\"",
                       RP__SPAN_SHOWN(text));
    *probability = (double)parts / (double)RP__FRACTION_ONE;
    return RP_OK;
}

static rp_status read_event(struct rp__span text, rp_fault *fault)
{
    uint64_t code = 0;
    int word = 0;
    if (rp__quantity_parse(RP__MEASURE_NUMBER, text, &code) && code <= UINT32_MAX) {
        /* The verbs events have the numbers that verbs gives them. */
        fault->event = code <= RP_EVENT_WQ_FATAL ? (rp_event_type)code : RP_EVENT_UNKNOWN;
        fault->code = code <= RP_EVENT_WQ_FATAL ? 0 : (uint32_t)code;
        return RP_OK;
    }
    if (text.length == 0)
        return rp_fail(RP_ERR_CONFIG, "name the event, as in event=qp_fatal");
    RP__TRY(read_word(&events, text, &word));
    fault->event = (rp_event_type)word;
    return RP_OK;
}

static rp_status read_argument(struct rp__span text, rp_fault *fault)
{
    int word = 0;
    if (fault->kind == RP_FAULT_EVENT)
        return read_event(text, fault);
    if (fault->kind == RP_FAULT_DELAY_COMPLETIONS || fault->kind == RP_FAULT_DELAY_READS)
        return read_time(text, &fault->delay_us);
    if (text.length == 0)
        return RP_OK;
    if (fault->kind == RP_FAULT_FAIL_CREATE)
        return read_bits(&objects, text, &fault->objects);
    if (fault->kind != RP_FAULT_FAIL_WORK)
        return rp_fail(RP_ERR_CONFIG, "this fault takes no argument");
    RP__TRY(read_word(&completions, text, &word));
    fault->work_status = (rp_wc_status)word;
    return word != RP_WC_SUCCESS ? RP_OK : rp_fail(RP_ERR_CONFIG, "success is not a failure");
}

static rp_status read_option(struct rp__span text, rp_fault *fault)
{
    int word = 0;
    RP__TRY(read_word(&keys, rp__span_cut(&text, "="), &word));
    text = rp__span_trim(text);
    switch ((enum key)word) {
    case AFTER:
        return read_time(text, &fault->after_us);
    case FOR:
        RP__TRY(read_time(text, &fault->duration_us));
        return fault->duration_us != 0 ? RP_OK : rp_fail(RP_ERR_CONFIG, "\"for\" cannot be 0");
    case NTH:
        return read_number(text, 1, &fault->nth);
    case EVERY:
        return read_number(text, 1, &fault->every);
    case PROBABILITY:
        return read_probability(text, &fault->probability);
    case SEED:
        return read_number(text, 0, &fault->seed);
    case TIMES:
        return read_number(text, 1, &fault->times);
    case OP:
        return read_bits(&opcodes, text, &fault->opcodes);
    case STATUS:
        break;
    }
    if (fault->kind == RP_FAULT_FAIL_WORK)
        return read_argument(text, fault);
    RP__TRY(read_word(&statuses, text, &word));
    fault->create_status = (rp_status)word;
    return RP_OK;
}

static rp_status read_spec(struct rp__span text, struct rp__fault_spec *spec)
{
    *spec = (struct rp__fault_spec){.fault.size = sizeof(rp_fault)};
    struct rp__span argument = rp__span_cut(&text, ",");
    struct rp__span kind = rp__span_cut(&argument, "=");
    const char *colon = memrchr(kind.at, ':', kind.length);
    if (colon != NULL) {
        const size_t length = (size_t)(colon - kind.at);
        const struct rp__span device = rp__span_trim((struct rp__span){kind.at, length});
        memcpy(spec->device, device.at, RP__MIN(device.length, RP_NAME_MAX - 1));
        RP__TRY(rp__fault_check_device(spec->device));
        kind = rp__span_skip(kind, length + 1);
    }
    int word = 0;
    RP__TRY(read_word(&kinds, kind, &word));
    spec->fault.kind = (rp_fault_kind)word;
    RP__TRY(read_argument(rp__span_trim(argument), &spec->fault));
    while (text.length != 0)
        RP__TRY(read_option(rp__span_cut(&text, ","), &spec->fault));
    return rp__fault_check(&spec->fault);
}

rp_status rp__fault_specs_parse(struct rp__span text, struct rp__fault_specs *specs)
{
    specs->count = 0;
    while (text.length != 0) {
        const struct rp__span one = rp__span_trim(rp__span_cut(&text, ";"));
        if (one.length == 0)
            continue;
        if (specs->count == RP__FAULT_SPECS_MAX)
            return rp_fail(RP_ERR_CONFIG, "there can be %d faults at most", RP__FAULT_SPECS_MAX);
        if (read_spec(one, &specs->specs[specs->count]) != RP_OK)
            return rp_fail(RP_ERR_CONFIG, "in \"%.*s\": %s", RP__SPAN_SHOWN(one), rp_last_error());
        specs->count++;
    }
    return RP_OK;
}
