#include "proxy/protocol/control.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "base/wait.h"
#include "config/settings.h"

#define QUEUE_LIMIT ((size_t)64 << 10)
#define DIAL_RETRY_NS RP__NS_PER_MS
/* Pinning takes time in proportion to the size; no working machine is slower than this. */
#define NS_PER_BYTE_PINNED 50

enum { NOTHING = 0 };

static _Atomic bool forbidden;

struct rp__proxy_call *rp__proxy_prepare(struct rp__proxy_call *call, enum rp__proxy_op op,
                                         uint32_t handle)
{
    memset(call, 0, sizeof(*call));
    call->op = op;
    call->handle = handle;
    return call;
}

static rp_status parse_address(const char *text, const struct rp__link **link,
                               struct rp__link_address *address)
{
    *link = &rp__shm_link;
    *address = (struct rp__link_address){.path = text};
    if (strncmp(text, RP__PROXY_SCIF_PREFIX, strlen(RP__PROXY_SCIF_PREFIX)) != 0)
        return RP_OK;
    *link = &rp__scif_link;
    struct rp__address parsed;
    uint32_t own_node = 0;
    if (rp__address_parse(text + strlen(RP__PROXY_SCIF_PREFIX), false, &parsed) != RP_OK ||
        parsed.host[strspn(parsed.host, "0123456789")] != '\0')
        return rp_fail(RP_ERR_CONFIG, "RDMAPROXY_PROXY is a socket's path, or scif:NODE:PORT");
    RP__TRY(rp__scif_link.probe(&own_node));
    RP__TRY(rp__scif_link.look_up(NULL, &parsed));
    *address = (struct rp__link_address){.node = parsed.node, .port = parsed.port};
    return RP_OK;
}

static rp_status dial(struct rp__control *control)
{
    const struct rp__link *link = NULL;
    struct rp__link_address address;
    RP__TRY(parse_address(control->address, &link, &address));
    RP__TRY(link->dial(&address, &control->socket));
    const uint64_t deadline = rp__now_ns() + control->timeout_ns;
    rp_status status;
    while ((status = link->finish_dial(control->socket)) == RP_ERR_AGAIN &&
           rp__now_ns() < deadline) {
        const struct timespec pause = rp__timespec(DIAL_RETRY_NS);
        nanosleep(&pause, NULL);
    }
    if (status == RP_OK)
        return RP_OK;
    link->close(control->socket);
    return status == RP_ERR_AGAIN ? rp_fail(RP_ERR_TIMEOUT, "it accepts no connections") : status;
}

void rp__control_end(struct rp__control *control, rp_status status)
{
    if (control->ending.status != RP_OK)
        return;
    control->ending.status = status;
    snprintf(control->ending.text, sizeof(control->ending.text), "%s", rp_last_error());
    rp__wire_send(&control->wire, RP__PROXY_LEAVE, NULL, 0, -1);
}

static rp_status read_failure(const struct rp__wire_message *message)
{
    struct rp__proxy_failure failure = {0};
    memcpy(&failure, message->body, RP__MIN(message->length, sizeof(failure)));
    return rp_fail(failure.status < 0 ? (rp_status)failure.status : RP_ERR_PROTOCOL, "%.*s",
                   RP_TEXT_MAX - 1, failure.text);
}

static rp_status queue_notice(struct rp__control *control, const struct rp__wire_message *message)
{
    struct rp__queued_notice *queued = malloc(sizeof(*queued));
    if (queued == NULL)
        return rp__fail_errno(ENOMEM, "cannot keep an event from the daemon");
    memcpy(&queued->notice, message->body, sizeof(queued->notice));
    queued->notice.text[RP_TEXT_MAX - 1] = '\0';
    rp__list_append(&control->notices, &queued->node);
    return RP_OK;
}

/* Deals with what needs nobody to be waiting for it. Returns the type of any other message. */
static uint32_t next_answer(struct rp__control *control, struct rp__wire_message *message)
{
    while (control->ending.status == RP_OK) {
        rp_status status = rp__wire_receive(&control->wire, message);
        if (status == RP_ERR_AGAIN)
            break;
        if (status == RP_ERR_DISCONNECTED)
            status = rp_fail(RP_ERR_DEVICE_LOST, "the daemon died or closed the connection");
        else if (status == RP_OK && message->type == RP__PROXY_WAKEUP)
            control->woken = true;
        else if (status == RP_OK && message->type == RP__PROXY_DISMISSAL)
            status = read_failure(message);
        else if (status == RP_OK && message->type == RP__PROXY_NOTICE &&
                 message->length == sizeof(struct rp__proxy_notice))
            status = queue_notice(control, message);
        else if (status == RP_OK)
            return message->type != NOTHING ? message->type : UINT32_MAX;
        if (status != RP_OK)
            rp__control_end(control, status);
    }
    return NOTHING;
}

static void end_in_confusion(struct rp__control *control, const struct rp__wire_message *message)
{
    rp__control_end(control,
                    rp_fail(RP_ERR_PROTOCOL,
                            "it sent a message of type %u and %u bytes, as no rdmaproxyd would",
                            message->type, message->length));
}

void rp__control_receive(struct rp__control *control)
{
    struct rp__wire_message message;
    if (next_answer(control, &message) != NOTHING)
        end_in_confusion(control, &message);
}

/* A failure to send is left for the reading to find, after any dismissal that explains it. */
static uint32_t await_answer(struct rp__control *control, uint64_t timeout_ns,
                             struct rp__wire_message *message)
{
    const uint64_t deadline = rp__now_ns() + timeout_ns;
    for (;;) {
        const bool unsent = rp__wire_flush(&control->wire) == RP_ERR_AGAIN;
        const bool late = rp__now_ns() >= deadline;
        const uint32_t type = next_answer(control, message);
        if (type == NOTHING && late)
            rp__control_end(control,
                            rp_fail(RP_ERR_TIMEOUT,
                                    "the daemon gave no answer in %.3g s; see whether it is "
                                    "stopped, or raise stall_timeout",
                                    (double)timeout_ns / (double)RP__NS_PER_S));
        if (type != NOTHING || control->ending.status != RP_OK)
            return type;
        struct pollfd socket = {control->socket->fd, unsent ? POLLIN | POLLOUT : POLLIN, 0};
        poll(&socket, 1, rp__timeout_until(deadline));
    }
}

static rp_status fail_dead(const struct rp__control *control)
{
    return rp_fail(RP_ERR_DEVICE_LOST, "lost the proxy daemon at \"%.100s\": %s", control->address,
                   control->ending.text);
}

rp_status rp__control_call(struct rp__control *control, const struct rp__proxy_call *call, int fd,
                           struct rp__proxy_reply *reply)
{
    if (control->ending.status != RP_OK)
        return fail_dead(control);
    const rp_status sent = rp__wire_send(&control->wire, RP__PROXY_CALL, call, sizeof(*call), fd);
    if (sent != RP_OK && sent != RP_ERR_AGAIN && sent != RP_ERR_DISCONNECTED)
        return sent;
    const uint64_t pinned = call->op == RP__PROXY_MR_CREATE ? call->mr.length : 0;
    struct rp__wire_message message;
    const uint32_t type =
        await_answer(control, control->timeout_ns + pinned * NS_PER_BYTE_PINNED, &message);
    if (type == RP__PROXY_FAILURE)
        return read_failure(&message);
    if (type == RP__PROXY_REPLY && message.length == sizeof(*reply)) {
        memcpy(reply, message.body, sizeof(*reply));
        return RP_OK;
    }
    if (type != NOTHING)
        end_in_confusion(control, &message);
    return fail_dead(control);
}

static void greet(struct rp__control *control)
{
    const struct rp__proxy_greeting ours = {RP__PROXY_MAGIC, RP__PROXY_VERSION};
    struct rp__proxy_greeting theirs = {0};
    struct rp__wire_message message;
    rp__wire_send(&control->wire, RP__PROXY_GREETING, &ours, sizeof(ours), -1);
    const uint32_t type = await_answer(control, control->timeout_ns, &message);
    if (type == RP__PROXY_GREETING && message.length >= sizeof(theirs))
        memcpy(&theirs, message.body, sizeof(theirs));
    if (type != NOTHING && theirs.magic != ours.magic)
        end_in_confusion(control, &message);
    else if (type != NOTHING && theirs.version != ours.version)
        rp__control_end(control,
                        rp_fail(RP_ERR_PROTOCOL,
                                "the daemon speaks protocol version %u and this library version "
                                "%u; use the same release for both",
                                theirs.version, ours.version));
}

rp_status rp__control_explain(const struct rp__control *control, rp_status status)
{
    if (control->ending.status == RP_OK)
        return status;
    return rp_fail((rp_status)control->ending.status,
                   "cannot use the proxy daemon at \"%.100s\": %s", control->address,
                   control->ending.text);
}

static rp_status fail_unreachable(const struct rp__control *control, rp_status status)
{
    const char *cure = "";
    if (status == RP_ERR_REFUSED)
        cure = "; start rdmaproxyd, or name its socket in RDMAPROXY_PROXY";
    else if (status == RP_ERR_PERMISSION)
        cure = "; see the daemon's socket_mode and allow_users";
    return rp_fail(status == RP_ERR_REFUSED ? RP_ERR_NO_DEVICE : status,
                   "cannot reach the proxy daemon at \"%.100s\": %s%s", control->address,
                   rp_last_error(), cure);
}

void rp__control_forbid(void)
{
    forbidden = true;
}

rp_status rp__control_open(struct rp__control *control)
{
    if (forbidden) {
        rp_fail(RP_ERR_NO_DEVICE, "a daemon lends only its own host's devices");
        return RP_ERR_NO_DEVICE;
    }
    rp__setting_text(RP__SETTING_PROXY, control->address, sizeof(control->address));
    if (control->address[0] == '\0')
        snprintf(control->address, sizeof(control->address), RP__PROXY_DEFAULT_SOCKET);
    control->timeout_ns = rp__setting(RP__SETTING_STALL_TIMEOUT);
    control->woken = false;
    control->ending.status = RP_OK;
    rp__list_init(&control->notices);
    rp_status status = dial(control);
    if (status != RP_OK)
        return fail_unreachable(control, status);
    rp__wire_init(&control->wire, control->socket, QUEUE_LIMIT);
    greet(control);
    status = rp__control_explain(control, RP_OK);
    if (status != RP_OK)
        rp__control_close(control);
    return status;
}

void rp__control_close(struct rp__control *control)
{
    RP__LIST_EACH (node, &control->notices)
        free(RP__CONTAINER(node, struct rp__queued_notice, node));
    rp__wire_destroy(&control->wire);
    control->socket->link->close(control->socket);
}
