/* CQs, extended CQs and completion channels. */
#ifndef RP_COMPAT_CQ_H
#define RP_COMPAT_CQ_H

#include "device.h"

struct layer_cq {
    struct layer_object object;
    struct layer_event_target target;
    rp_cq *rp;
    /* Under the layer's mutex. */
    enum { LAYER_UNARMED, LAYER_ARMED_SOLICITED, LAYER_ARMED_ANY } armed;
    struct layer_event fired; /* in the channel's queue while `fired_count` is above 0 */
    uint32_t fired_count;
    /* From ibv_start_poll() to ibv_end_poll(), under `extended.mutex`. */
    struct ibv_wc current;
    union {
        struct ibv_cq verbs;
        struct ibv_cq_ex extended;
    };
};

/* Operations of a context. */
struct ibv_cq_ex *layer_create_cq_ex(struct ibv_context *handle, struct ibv_cq_init_attr_ex *attr);
int layer_poll_cq(struct ibv_cq *handle, int max, struct ibv_wc *wcs);
int layer_req_notify_cq(struct ibv_cq *handle, int solicited_only);

#endif
