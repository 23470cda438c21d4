/* The log mask as text. */
#ifndef RP_CONFIG_LOG_MASK_H
#define RP_CONFIG_LOG_MASK_H

#include <rdmaproxy/log.h>

#include "base/text.h"

#define RP__LOG_BIT(name, value, text) | (value##U)
#define RP__LOG_ALL (0U RP_LOG_CATEGORY_LIST(RP__LOG_BIT))

/* Takes numbers and names in any mix, such as "0x2", "cm,data" or "all". */
bool rp__log_mask_parse(struct rp__span text, uint32_t *mask);
void rp__log_mask_write(struct rp__writer *writer, uint32_t mask);
/* The category as lines and masks spell it. */
const char *rp__log_category_word(rp_log_category category);

#endif
