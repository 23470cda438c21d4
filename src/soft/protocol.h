/* The control messages that two software devices exchange over a link's byte stream, whatever their
 * transport. A change to these, or to a transport's own, needs a new SOFT_VERSION. */
#ifndef RP_SOFT_PROTOCOL_H
#define RP_SOFT_PROTOCOL_H

#include <rdmaproxy/rdmaproxy.h>

#include "link/address.h"

#define SOFT_MAGIC 0x74667372U
#define SOFT_VERSION 5U
#define SOFT_MTU 4096U

enum soft_message_type {
    SOFT_HELLO = 1,  /* soft_hello */
    SOFT_UNWELCOME,  /* no body: the sender does not accept this user */
    SOFT_CM_REQUEST, /* soft_cm_message, as are the next four */
    SOFT_CM_ACCEPT,
    SOFT_CM_REJECT,
    SOFT_CM_READY,
    SOFT_CM_DISCONNECT,
    SOFT_DATAGRAM,                /* soft_datagram, cut to its data's length */
    SOFT_GOODBYE,                 /* no body: the hang-up that follows is deliberate */
    SOFT_TRANSPORT_MESSAGES = 16, /* a transport numbers its own from here */
};

struct soft_hello {
    uint32_t magic; /* these two lead in every version */
    uint32_t version;
    rp_gid gid;
};

/* What a transport tells the peer about a QP that has entered RTR. */
struct soft_qp_description {
    uint64_t words[3];
};

enum soft_reject_reason { SOFT_REJECT_NO_LISTENER, SOFT_REJECT_BY_LISTENER };

/* The QP that a request or an acceptance offers. Its number differs from `from_qp` if that QP only
 * stands in for it. */
struct soft_cm_offer {
    uint32_t qp_num;
    uint32_t psn;
    uint8_t reads_in_flight;
    uint8_t reads_issued;
    int8_t retries;
    int8_t rnr_retries;
    uint32_t unused;
};

struct soft_cm_message {
    uint32_t token; /* chosen by the connecting side */
    uint32_t from_qp;
    uint32_t to_qp;
    uint16_t port;
    uint8_t reason; /* a soft_reject_reason */
    uint8_t data_length;
    struct rp__link_ip from_ip; /* these two in a request */
    struct rp__link_ip to_ip;
    uint8_t data[RP_ACCEPT_DATA_MAX];
    uint32_t has_description;
    struct soft_qp_description description;
    struct soft_cm_offer offer;
};

struct soft_datagram {
    rp_gid from;
    rp_gid to;
    uint32_t from_qp;
    uint32_t to_qp;
    uint32_t qkey;
    uint32_t imm;
    uint16_t length;
    uint8_t opcode;
    uint8_t solicited;
    uint8_t data[SOFT_MTU];
};

#endif
