/** @file
 * Hubs: what channels and streams share.
 *
 * A hub opens one or more devices. On each it keeps one CQ and one buffer pool for all its
 * channels. Its threads answer peers, keep channels alive and move them to another path, so none of
 * that depends on the application making calls. One lock guards a hub. Nothing waits for a peer or
 * a device under it, but busy threads do best with a hub each.
 */
#ifndef RDMAPROXY_HUB_H
#define RDMAPROXY_HUB_H

#include <rdmaproxy/counters.h>

RP_BEGIN_DECLS

#define RP_HUB_DEVICES_MAX 4   /**< The most devices in a hub. */
#define RP_HUB_PATHS_MAX 16    /**< The most pairs of device and address in a list of paths. */
#define RP_HUB_WINDOW_MAX 1024 /**< The largest credit window. */
#define RP_HUB_FRAME_SIZE 8192 /**< The bytes that one credit carries. */
#define RP_HUB_SPIN_NONE (-1)  /**< Sleep at once. */

typedef struct rp_hub rp_hub; /**< The devices, queues and threads behind channels and streams. */

/** How a hub and its channels behave. */
typedef struct rp_hub_attr {
    uint32_t size;
    uint32_t flags; /**< None yet. */
    /** Channels and streams at one time. Default 256, or what the devices' queues can hold. */
    uint32_t max_channels;
    /** Frames that a peer may send ahead, from 1. The smaller of the two sides' holds. Default 32.
     */
    uint32_t window;
    /** Messages and writes of at least this size go by RDMA, with no copy. Default: 32 KiB in hub
     *  memory, and 256 KiB elsewhere, where each needs a registration. */
    uint32_t zero_copy_threshold;
    /** A path that is silent for this long has failed. From 8. Default 5000. */
    uint32_t keepalive_ms;
    /** A channel that has no path for this long has failed. Default 10000. */
    uint32_t failover_ms;
    /** How long a blocking call polls before it sleeps, or RP_HUB_SPIN_NONE. Default 50. */
    int32_t spin_us;
    /** As in rp_qp_tuning, for what this hub's channels send. Default: the settings. */
    int16_t traffic_class;
    int16_t service_level; /**< Likewise. */
} rp_hub_attr;

#define RP_HUB_EVENT_LIST(X)                                                     \
    X(RP_HUB_PATH_DOWN, 0, "a channel lost its path and is looking for another") \
    X(RP_HUB_PATH_UP, 1, "a channel has resumed")                                \
    X(RP_HUB_CHANNEL_FAILED, 2, "a channel has failed for good")                 \
    X(RP_HUB_DEVICE_DOWN, 3, "a device was lost")                                \
    X(RP_HUB_DEVICE_UP, 4, "a lost device is in use again")

/** What happened. Later releases may add types: ignore those you do not know. */
typedef enum rp_hub_event_type { RP_HUB_EVENT_LIST(RP_ENUMERATOR) } rp_hub_event_type;

/** A copy of one event. Events only inform: nothing has to be done about them. */
typedef struct rp_hub_event {
    rp_hub_event_type type;
    uint32_t dropped;    /**< Events lost just before this one; a hub keeps the latest 64. */
    uint64_t channel_id; /**< As in rp_channel_info; 0 for a device. */
    uint64_t reserved[4];
    char device_name[RP_NAME_MAX];
    char text[RP_TEXT_MAX]; /**< A message for people. */
} rp_hub_event;

#define RP_READY_IN 0x1U  /**< A receive or an accept would get somewhere. */
#define RP_READY_OUT 0x2U /**< A send would get somewhere. */

/** A channel, a stream or an acceptor that is ready. */
typedef struct rp_ready {
    void *context;   /**< As given to the call that watches it. */
    uint32_t events; /**< RP_READY_ bits, of those that are watched. */
    uint32_t reserved;
} rp_ready;

/**
 * Opens a hub on `devices`, a list of names with commas between; null means the default device.
 * A name may be followed by `@` and the local IP address to dial from. A device that is lost later
 * is opened again when it returns.
 *
 * The caller closes the hub. Control call. Errors: those of rp_device_open(); RP_ERR_LIMIT;
 * RP_ERR_UNSUPPORTED without RP_CAP_RC, or for an address without RP_CAP_SOURCE_ADDRESS.
 */
RP_API rp_status rp_hub_open(const char *devices, const rp_hub_attr *attr, rp_hub **hub);

/**
 * Frees a hub, and gives up on closed channels that were still delivering. Control call.
 * Errors: RP_ERR_BUSY, counting the channels, listeners and memory left, or while a stopped
 * peer or daemon still holds its memory; the call can then be repeated.
 */
RP_API rp_status rp_hub_close(rp_hub *hub);

/**
 * Allocates zeroed *hub memory*. Sending from it and receiving into it need no registration, so it
 * is the fastest kind. A peer that is sent part of it gets a key that can read all of it.
 *
 * The caller frees it with rp_hub_free(). Control call. Errors: those of rp_mr_alloc().
 */
RP_API rp_status rp_hub_alloc(rp_hub *hub, size_t length, void **memory);

/**
 * Makes the caller's writable memory hub memory, until rp_hub_free(). The caller keeps it mapped.
 * Control call. Errors: those of rp_mr_register(); RP_ERR_BUSY if it overlaps hub memory.
 */
RP_API rp_status rp_hub_register(rp_hub *hub, void *memory, size_t length);

/**
 * Undoes rp_hub_alloc() or rp_hub_register(). Control call.
 * Errors: RP_ERR_NOT_FOUND; RP_ERR_BUSY while a transfer uses it, or as for rp_mr_destroy().
 */
RP_API rp_status rp_hub_free(rp_hub *hub, void *memory);

/**
 * Stores up to `max` of the watched channels, streams and acceptors that are ready, and returns how
 * many, or 0 at the timeout. Each is listed for as long as it stays ready, in turn with the others.
 * The calling thread polls the devices itself, for `spin_us` before it sleeps.
 * Thread-safe; blocks up to the timeout. Errors: RP_ERR_CANCELED.
 */
RP_API int rp_hub_wait_ready(rp_hub *hub, rp_ready *ready, int max, int timeout_ms);

/**
 * A descriptor that turns readable when something watched is ready, and stays so until
 * rp_hub_wait_ready() finds nothing. Poll it by level. The hub owns it. Control call.
 * Errors: the common ones.
 */
RP_API int rp_hub_ready_fd(rp_hub *hub);

/**
 * Takes the oldest event. Thread-safe; blocks up to the timeout.
 * Errors: RP_ERR_TIMEOUT, or RP_ERR_AGAIN with timeout 0.
 */
RP_API rp_status rp_hub_wait_event(rp_hub *hub, rp_hub_event *event, int timeout_ms);

/** A descriptor that is readable while an event waits. Control call. Errors: the common ones. */
RP_API int rp_hub_fd(rp_hub *hub);

/**
 * Like rp_device_counters(), for the hub: the traffic of all its channels and streams, closed ones
 * included, and its events. rp_channel_query() has one channel's. Control call.
 */
RP_API int rp_hub_counters(rp_hub *hub, rp_counter *counters, int max);

/**
 * Describes each device and channel, with its credits and the contents of its queues. Like
 * `snprintf`, it returns the full length and writes what fits. Control call.
 */
RP_API int rp_hub_dump(rp_hub *hub, char *text, size_t size);

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_hub_event_name(rp_hub_event_type type);

RP_END_DECLS

#endif
