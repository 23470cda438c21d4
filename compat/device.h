/* The one device of a process, `rp0`, and the contexts that a program opens on it. */
#ifndef RP_COMPAT_DEVICE_H
#define RP_COMPAT_DEVICE_H

#include "object.h"

#define LAYER_DEVICE_NAME "rp0"
#define LAYER_PORT 1 /* the library's default port, whatever its number there */

/* Every context shares one opening, which lasts as long as the process: a LID or a GID that one
 * context reports must still lead here after that context is closed. Constant once it is made. */
struct layer_device {
    rp_device *rp;
    rp_device_info info;
    bool moves_pages; /* `rdmaproxy run --move-pages` */
    rp_pd *pd;        /* for the layer's own use */
    struct rp__list contexts;
};

struct layer_context {
    struct layer_object object;
    struct layer_device *device;
    struct rp__list children;
    struct layer_queue async_events;
    struct verbs_context verbs;
};

/* Opens the device on first use. Null, with errno set, after saying why on the log. */
struct layer_device *layer_device(void);
/* True on a thread that is inside that opening, which must not find the layer as its libibverbs. */
bool layer_is_opening(void);

static inline bool layer_has(const struct layer_device *device, rp_cap cap)
{
    return (device->info.caps & cap) != 0;
}

static inline struct layer_context *layer_context_of(struct ibv_context *context)
{
    return RP__CONTAINER(context, struct layer_context, verbs.context);
}

/* What the library hands back with an object's events. */
struct layer_event_target {
    struct layer_object *object;
    struct layer_context *context;
    /* Takes a QP's connection events, and null once the QP is destroyed. It is called under the
     * mutex, which it may release and take again. It may itself be null. */
    void (*on_connection)(struct layer_event_target *target, const rp_event *event,
                          const rp_conn_info *info);
};

/* For a destroy: drops the object's queued async events, and waits for the taken ones. */
void layer_forget_events(const struct layer_event_target *target, const char *call);

/* Fills in the parts of a verbs address from the library's. */
void layer_ah_attr_from(const rp_ah_attr *from, struct ibv_ah_attr *to);

#endif
