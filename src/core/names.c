/* The names and texts of enumerators, generated from the lists in the public headers. */
#include <rdmaproxy/rdmaproxy.h>

#include "core/names.h"

#define NAME_CASE(name, value, text) \
    case name:                       \
        return #name;

#define TEXT_CASE(name, value, text) \
    case name:                       \
        return text;

#define LOOK_UP(LIST, CASE, key) \
    switch ((int)(key)) {        \
        LIST(CASE)               \
    default:                     \
        return "unknown";        \
    }

const char *rp_cap_name(rp_cap cap)
{
    LOOK_UP(RP_CAP_LIST, NAME_CASE, cap)
}

const char *rp__cap_text(rp_cap cap)
{
    LOOK_UP(RP_CAP_LIST, TEXT_CASE, cap)
}

const char *rp_port_state_name(rp_port_state state)
{
    LOOK_UP(RP_PORT_STATE_LIST, NAME_CASE, state)
}

const char *rp_link_layer_name(rp_link_layer layer)
{
    LOOK_UP(RP_LINK_LAYER_LIST, NAME_CASE, layer)
}

const char *rp_gid_type_name(rp_gid_type type)
{
    LOOK_UP(RP_GID_TYPE_LIST, NAME_CASE, type)
}

const char *rp_access_name(rp_access access)
{
    LOOK_UP(RP_ACCESS_LIST, NAME_CASE, access)
}

const char *rp_arm_name(rp_arm arm)
{
    LOOK_UP(RP_ARM_LIST, NAME_CASE, arm)
}

const char *rp_qp_type_name(rp_qp_type type)
{
    LOOK_UP(RP_QP_TYPE_LIST, NAME_CASE, type)
}

const char *rp_qp_state_name(rp_qp_state state)
{
    LOOK_UP(RP_QP_STATE_LIST, NAME_CASE, state)
}

const char *rp_opcode_name(rp_opcode opcode)
{
    LOOK_UP(RP_OPCODE_LIST, NAME_CASE, opcode)
}

const char *rp__opcode_text(rp_opcode opcode)
{
    LOOK_UP(RP_OPCODE_LIST, TEXT_CASE, opcode)
}

const char *rp_wc_opcode_name(rp_wc_opcode opcode)
{
    LOOK_UP(RP_WC_OPCODE_LIST, NAME_CASE, opcode)
}

const char *rp_wc_status_name(rp_wc_status status)
{
    LOOK_UP(RP_WC_STATUS_LIST, NAME_CASE, status)
}

const char *rp_wc_status_text(rp_wc_status status)
{
    LOOK_UP(RP_WC_STATUS_LIST, TEXT_CASE, status)
}

const char *rp_conn_state_name(rp_conn_state state)
{
    LOOK_UP(RP_CONN_STATE_LIST, NAME_CASE, state)
}

const char *rp_event_type_name(rp_event_type type)
{
    LOOK_UP(RP_EVENT_TYPE_LIST, NAME_CASE, type)
}

const char *rp__event_type_text(rp_event_type type)
{
    LOOK_UP(RP_EVENT_TYPE_LIST, TEXT_CASE, type)
}

const char *rp_event_class_name(rp_event_class event_class)
{
    LOOK_UP(RP_EVENT_CLASS_LIST, NAME_CASE, event_class)
}
