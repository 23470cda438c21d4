#include "config/log_mask.h"

#include "base/quantity.h"

#define CATEGORY_ROW(name, value, text) {name, #name, text},

static const struct category {
    rp_log_category bit;
    const char *name;
    const char *word;
} categories[] = {RP_LOG_CATEGORY_LIST(CATEGORY_ROW)};

static const struct category *find_category(rp_log_category bit)
{
    static const struct category unknown = {RP_LOG_ERROR, "unknown", "unknown"};
    for (size_t i = 0; i < RP__COUNT(categories); i++) {
        if (categories[i].bit == bit)
            return &categories[i];
    }
    return &unknown;
}

const char *rp_log_category_name(rp_log_category category)
{
    return find_category(category)->name;
}

const char *rp__log_category_word(rp_log_category category)
{
    return find_category(category)->word;
}

static bool add_word(struct rp__span word, uint32_t *mask)
{
    uint64_t number = 0;
    if (rp__quantity_parse(RP__MEASURE_NUMBER, word, &number)) {
        *mask |= (uint32_t)number & RP__LOG_ALL;
        /* By long habit, 0xffff and its like mean everything. */
        return number <= RP__LOG_ALL || (number & (number + 1)) == 0;
    }
    if (rp__span_is(word, "all")) {
        *mask = RP__LOG_ALL;
        return true;
    }
    for (size_t i = 0; i < RP__COUNT(categories); i++) {
        if (rp__span_is(word, categories[i].word)) {
            *mask |= (uint32_t)categories[i].bit;
            return true;
        }
    }
    return word.length == 0 || rp__span_is(word, "none") || rp__span_is(word, "off");
}

bool rp__log_mask_parse(struct rp__span text, uint32_t *mask)
{
    *mask = 0;
    while (text.length != 0) {
        if (!add_word(rp__span_trim(rp__span_cut(&text, ",|+ \t")), mask))
            return false;
    }
    return true;
}

void rp__log_mask_write(struct rp__writer *writer, uint32_t mask)
{
    const char *separator = "";
    if (mask == 0)
        rp__write(writer, "0");
    for (size_t i = 0; i < RP__COUNT(categories); i++) {
        if ((mask & (uint32_t)categories[i].bit) != 0) {
            rp__write(writer, "%s%s", separator, categories[i].word);
            separator = ",";
        }
    }
}
