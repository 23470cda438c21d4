/* The meanings of enumerators that only error messages need. */
#ifndef RP_CORE_NAMES_H
#define RP_CORE_NAMES_H

#include <rdmaproxy/device.h>
#include <rdmaproxy/event.h>
#include <rdmaproxy/work.h>

const char *rp__cap_text(rp_cap cap);
const char *rp__opcode_text(rp_opcode opcode);
const char *rp__event_type_text(rp_event_type type);

#endif
