#include "proxy/client/calls.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/api.h"
#include "base/sleep.h"

/* Pinning takes time in proportion to the size; no working machine is slower than this. */
#define NS_PER_BYTE_PINNED 50
#define ANSWER_MARGIN_NS (100 * RP__NS_PER_MS)

void rp__proxy_wake_service(struct proxy_device *device)
{
    rp__cancel_defer();
    eventfd_write(device->wakeup.fd, 1);
    rp__cancel_allow();
}

void rp__proxy_send_doorbell(struct proxy_device *device)
{
    rp__cancel_defer();
    if (rp__wire_send(&device->control.wire, RP__PROXY_DOORBELL, NULL, 0, -1) == RP_ERR_AGAIN)
        rp__proxy_wake_service(device);
    rp__cancel_allow();
}

static rp_status send_call(struct proxy_device *device, const struct rp__proxy_call *call, int fd)
{
    const rp_status status = rp__control_send(&device->control, call, fd);
    if (status == RP_ERR_AGAIN)
        rp__proxy_wake_service(device);
    else if (status != RP_OK)
        return status;
    if (device->calls_sent++ == device->calls_answered) {
        device->waiting_since_ns = rp__now_ns();
        device->bytes_to_pin = 0;
    }
    if (call->op == RP__PROXY_MR_CREATE)
        device->bytes_to_pin += call->mr.length;
    return RP_OK;
}

static void expect_answer(struct proxy_device *device, struct pending_call *pending,
                          answer_handler *handler, void *subject)
{
    rp__list_remove(&pending->node);
    *pending =
        (struct pending_call){.number = device->calls_sent, .handler = handler, .subject = subject};
    rp__list_append(&device->pending_calls, &pending->node);
}

rp_status rp__proxy_send(struct proxy_device *device, const struct rp__proxy_call *call,
                         struct pending_call *pending, answer_handler *handler, void *subject)
{
    RP__TRY(send_call(device, call, -1));
    if (pending != NULL)
        expect_answer(device, pending, handler, subject);
    return RP_OK;
}

void rp__proxy_destroy(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle)
{
    const struct rp__saved_error cause = rp__save_error(); /* the caller may be cleaning up */
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, RP__PROXY_DESTROY, handle)->number = kind;
    if (send_call(device, &call, -1) != RP_OK)
        rp_fail(RP_OK, "%s", cause.text);
}

static void count_answer(struct proxy_device *device, rp_status status,
                         const struct rp__proxy_reply *reply)
{
    device->calls_answered++;
    device->waiting_since_ns = rp__now_ns();
    if (!rp__list_empty(&device->pending_calls)) {
        struct pending_call *oldest =
            RP__CONTAINER(device->pending_calls.next, struct pending_call, node);
        if (oldest->number == device->calls_answered) {
            rp__list_remove(&oldest->node);
            oldest->handler(oldest->subject, status, reply);
        }
    }
    pthread_cond_broadcast(&device->answered);
}

void rp__proxy_on_answer(struct proxy_device *device, const struct rp__wire_message *message)
{
    struct rp__proxy_reply reply = {0};
    if (device->calls_answered == device->calls_sent)
        rp__control_reject(&device->control, message);
    else
        count_answer(device, rp__control_decode(&device->control, message, &reply), &reply);
}

void rp__proxy_fail_calls(struct proxy_device *device)
{
    while (device->calls_answered != device->calls_sent)
        count_answer(device, rp__control_fail_lost(&device->control), &(struct rp__proxy_reply){0});
    pthread_cond_broadcast(&device->answered);
}

struct awaited {
    const struct proxy_device *device;
    uint64_t calls;
};

/* Once the connection has ended, it waits for the device's thread to have flushed the work. */
static bool is_over(const void *subject)
{
    const struct awaited *awaited = subject;
    const struct proxy_device *device = awaited->device;
    return device->control.ending.status == RP_OK ? device->calls_answered >= awaited->calls
                                                  : device->base.lost;
}

void rp__proxy_await(struct proxy_device *device)
{
    const struct awaited awaited = {device, device->calls_sent};
    const uint64_t timeout_ns =
        device->control.timeout_ns + device->bytes_to_pin * NS_PER_BYTE_PINNED;
    rp__loop_spin_until(device->base.loop, is_over, &awaited);
    struct rp__countdown limit;
    for (uint64_t answered = UINT64_MAX; !is_over(&awaited);) {
        if (answered != device->calls_answered)
            rp__countdown_start(&limit, timeout_ns, rp__now_ns());
        answered = device->calls_answered;
        const bool late = rp__countdown_expired(&limit, rp__now_ns());
        if (late) {
            rp__control_time_out(&device->control, timeout_ns);
            rp__proxy_wake_service(device);
        }
        rp__cond_wait(&device->answered, &device->base.mutex,
                      late ? RP__NEVER : rp__countdown_due(&limit));
    }
}

void rp__proxy_await_until(struct proxy_device *device, uint64_t deadline_ns)
{
    const struct awaited awaited = {device, device->calls_sent};
    const uint64_t until = RP__MAX(deadline_ns, device->waiting_since_ns + ANSWER_MARGIN_NS);
    while (!is_over(&awaited) && rp__cond_wait(&device->answered, &device->base.mutex, until))
        continue;
}

/* Carries the outcome from the thread that takes the answer to the one that waits for it. */
struct waiter {
    answer_handler *handler;
    void *subject;
    rp_status status;
    struct rp__saved_error error;
};

static rp_status on_awaited_answer(void *subject, rp_status status,
                                   const struct rp__proxy_reply *reply)
{
    struct waiter *waiter = subject;
    waiter->status = waiter->handler(waiter->subject, status, reply);
    if (waiter->status != RP_OK)
        waiter->error = rp__save_error();
    return waiter->status;
}

rp_status rp__proxy_call_with(struct proxy_device *device, const struct rp__proxy_call *call,
                              int fd, answer_handler *handler, void *subject)
{
    struct waiter waiter = {.handler = handler, .subject = subject};
    struct pending_call pending = {0};
    RP__TRY(send_call(device, call, fd));
    expect_answer(device, &pending, on_awaited_answer, &waiter);
    rp__proxy_await(device);
    return waiter.status == RP_OK ? RP_OK : rp_fail(waiter.status, "%s", waiter.error.text);
}

static rp_status copy_reply(void *copy, rp_status status, const struct rp__proxy_reply *reply)
{
    if (copy != NULL)
        *(struct rp__proxy_reply *)copy = *reply;
    return status;
}

rp_status rp__proxy_call(struct proxy_device *device, const struct rp__proxy_call *call,
                         struct rp__proxy_reply *reply)
{
    return rp__proxy_call_with(device, call, -1, copy_reply, reply);
}

rp_status rp__proxy_map(struct proxy_device *device, const struct rp__proxy_reply *reply,
                        size_t size, struct rp__link_mapping *mapping)
{
    struct rp__link_socket *socket = device->control.socket;
    const struct rp__link_ticket ticket = {
        .token = reply->token,
        .fd = reply->has_descriptor ? rp__wire_take_fd(&device->control.wire) : -1,
    };
    const size_t pages = rp__align_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    const rp_status status = socket->link->memory->map(socket, &ticket, pages, mapping);
    if (ticket.fd >= 0)
        close(ticket.fd);
    return status;
}

rp_status rp__proxy_mirror(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle,
                           void *item)
{
    rp__lock_visit(&device->lock);
    const rp_status status = rp__handles_mirror(&device->mirrors[kind], item, handle);
    rp__unlock(&device->lock, NULL);
    if (status != RP_OK)
        rp__proxy_destroy(device, kind, handle);
    return status;
}
