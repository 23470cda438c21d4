#include "perf_rpc.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "perf_pattern.h"

#define BATCH 64

struct caller {
    rp_channel *channel;
    uint64_t calls; /* that have arrived */
};

struct perf_rpc {
    int epoll_fd; /* -1 on the ready list */
    struct caller callers[];
};

static rp_status epoll_failed(void)
{
    rp_fail(RP_ERR_SYSTEM, "cannot use epoll: %s", strerror(errno));
    return RP_ERR_SYSTEM;
}

static rp_status watch(const struct perf_rpc *rpc, struct caller *caller)
{
    if (rpc->epoll_fd < 0)
        return rp_channel_watch(caller->channel, RP_READY_IN, caller);

    struct epoll_event event = {.events = EPOLLIN, .data.ptr = caller};
    const int fd = rp_channel_fd(caller->channel);

    if (fd < 0)
        return (rp_status)fd;
    return epoll_ctl(rpc->epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0 ? RP_OK : epoll_failed();
}

rp_status perf_rpc_connect(struct perf_hub *side, const char *path)
{
    struct perf_rpc *rpc = calloc(1, sizeof(*rpc) + side->plan.qps * sizeof(*rpc->callers));
    struct rlimit files;

    if (rpc == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for %u connections", side->plan.qps);
    side->rpc = rpc;
    rpc->epoll_fd = side->plan.descriptors ? epoll_create1(EPOLL_CLOEXEC) : -1;
    if (side->plan.descriptors && rpc->epoll_fd < 0)
        return epoll_failed();
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    for (struct caller *caller = rpc->callers; caller < rpc->callers + side->plan.qps; caller++) {
        PERF_TRY(side->acceptor != NULL
                     ? rp_channel_accept(side->acceptor, &caller->channel, side->timeout_ms)
                     : rp_channel_connect(side->hub, path, &caller->channel, side->timeout_ms));
        PERF_TRY(watch(rpc, caller));
    }
    return RP_OK;
}

static int wait_for_callers(const struct perf_hub *side, rp_ready ready[BATCH])
{
    if (side->rpc->epoll_fd < 0)
        return rp_hub_wait_ready(side->hub, ready, BATCH, side->timeout_ms);

    struct epoll_event events[BATCH];
    int count;

    while ((count = epoll_wait(side->rpc->epoll_fd, events, BATCH, side->timeout_ms)) < 0) {
        if (errno != EINTR)
            return epoll_failed();
    }
    for (int i = 0; i < count; i++)
        ready[i].context = events[i].data.ptr;
    return count;
}

static struct perf_pattern pattern_of(const struct perf_hub *side, const struct caller *caller)
{
    return (struct perf_pattern){caller->calls, (uint32_t)(caller - side->rpc->callers), false};
}

static rp_status call(const struct perf_hub *side, const struct caller *caller)
{
    if (side->plan.verify)
        perf_pattern_fill(pattern_of(side, caller), side->source, side->plan.size);
    return rp_channel_send(caller->channel, side->source, side->plan.size, side->timeout_ms);
}

/* Takes a request and echoes it, or takes an answer. */
static rp_status take(const struct perf_hub *side, struct caller *caller)
{
    const uint32_t size = side->plan.size;
    const int length = rp_channel_recv(caller->channel, side->sink, size, 0);

    if (length < 0)
        return (rp_status)length;
    if ((uint32_t)length != size)
        return rp_fail(RP_ERR_PROTOCOL, "%d bytes arrived, not %u", length, size);
    if (side->plan.verify)
        PERF_TRY(perf_pattern_check(pattern_of(side, caller), side->sink, size));
    caller->calls++;
    if (side->acceptor == NULL)
        return RP_OK;
    return rp_channel_send(caller->channel, side->sink, size, side->timeout_ms);
}

rp_status perf_rpc_run(struct perf_hub *side, uint64_t count)
{
    uint64_t to_call = side->acceptor == NULL ? count : 0;
    rp_ready ready[BATCH];

    for (uint32_t i = 0; i < side->plan.qps && to_call > 0; i++, to_call--)
        PERF_TRY(call(side, &side->rpc->callers[i]));
    while (count > 0) {
        const int found = wait_for_callers(side, ready);

        if (found <= 0)
            return found < 0 ? (rp_status)found : rp_fail(RP_ERR_TIMEOUT, "the peer is silent");
        for (int i = 0; i < found; i++, count--) {
            PERF_TRY(take(side, ready[i].context));
            if (to_call > 0) {
                PERF_TRY(call(side, ready[i].context));
                to_call--;
            }
        }
    }
    return RP_OK;
}

void perf_rpc_close(struct perf_hub *side)
{
    if (side->rpc == NULL)
        return;
    for (uint32_t i = 0; i < side->plan.qps; i++)
        rp_channel_close(side->rpc->callers[i].channel, 0);
    if (side->rpc->epoll_fd >= 0)
        close(side->rpc->epoll_fd);
    free(side->rpc);
}
