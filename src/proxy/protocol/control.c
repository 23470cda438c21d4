#include "proxy/protocol/control.h"

#include <stdio.h>
#include <string.h>

#include "base/api.h"
#include "base/wait.h"
#include "config/settings.h"

#define DIAL_RETRY_NS RP__NS_PER_MS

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
    struct rp__countdown limit;
    rp__countdown_start(&limit, control->timeout_ns, rp__now_ns());
    rp_status status;
    while ((status = link->finish_dial(control->socket)) == RP_ERR_AGAIN &&
           !rp__countdown_expired(&limit, rp__now_ns()))
        rp__pause(DIAL_RETRY_NS);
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

void rp__control_time_out(struct rp__control *control, uint64_t waited_ns)
{
    rp__control_end(control, rp_fail(RP_ERR_TIMEOUT,
                                     "the daemon gave no answer in %.3g s; see whether it is "
                                     "stopped, or raise stall_timeout",
                                     (double)waited_ns / (double)RP__NS_PER_S));
}

void rp__control_reject(struct rp__control *control, const struct rp__wire_message *message)
{
    rp__control_end(control,
                    rp_fail(RP_ERR_PROTOCOL,
                            "it sent a message of type %u and %u bytes, as no rdmaproxyd would",
                            message->type, message->length));
}

rp_status rp__control_fail_lost(const struct rp__control *control)
{
    return rp_fail(RP_ERR_DEVICE_LOST, "lost the proxy daemon at \"%.100s\": %s", control->address,
                   control->ending.text);
}

/* A hang-up is left for the reader to find, after any RP__PROXY_HANGUP that explains it. */
rp_status rp__control_send(struct rp__control *control, const struct rp__proxy_call *call, int fd)
{
    if (control->ending.status != RP_OK)
        return rp__control_fail_lost(control);
    const rp_status status = rp__wire_send(&control->wire, RP__PROXY_CALL, call, sizeof(*call), fd);
    return status == RP_ERR_DISCONNECTED ? RP_OK : status;
}

bool rp__control_receive(struct rp__control *control, struct rp__wire_message *message)
{
    if (control->ending.status != RP_OK)
        return false;
    rp_status status = rp__wire_receive(&control->wire, message);
    if (status == RP_ERR_DISCONNECTED)
        status = rp_fail(RP_ERR_DEVICE_LOST, "the daemon died or closed the connection");
    else if (status == RP_OK && message->type == RP__PROXY_HANGUP)
        status = read_failure(message);
    if (status != RP_OK && status != RP_ERR_AGAIN)
        rp__control_end(control, status);
    return status == RP_OK;
}

rp_status rp__control_decode(struct rp__control *control, const struct rp__wire_message *message,
                             struct rp__proxy_reply *reply)
{
    if (message->type == RP__PROXY_FAILURE)
        return read_failure(message);
    if (message->type == RP__PROXY_REPLY && message->length == sizeof(*reply)) {
        memcpy(reply, message->body, sizeof(*reply));
        return RP_OK;
    }
    rp__control_reject(control, message);
    return rp__control_fail_lost(control);
}

/* False if the connection ends first. */
static bool await_answer(struct rp__control *control, struct rp__wire_message *message)
{
    struct rp__countdown limit;
    rp__countdown_start(&limit, control->timeout_ns, rp__now_ns());
    for (;;) {
        const bool unsent = rp__wire_flush(&control->wire) == RP_ERR_AGAIN;
        const bool late = rp__countdown_expired(&limit, rp__now_ns());
        while (rp__control_receive(control, message)) {
            if (message->type != RP__PROXY_NOTICE && message->type != RP__PROXY_WAKEUP)
                return true;
        }
        if (late)
            rp__control_time_out(control, control->timeout_ns);
        if (control->ending.status != RP_OK)
            return false;
        const uint64_t retry_ns = unsent ? rp__wire_retry_ns(&control->wire) : 0;
        struct pollfd socket = {control->socket->fd,
                                unsent && retry_ns == 0 ? POLLIN | POLLOUT : POLLIN, 0};
        rp__poll(&socket, 1, retry_ns != 0 ? rp__now_ns() + retry_ns : rp__countdown_due(&limit));
    }
}

rp_status rp__control_call(struct rp__control *control, const struct rp__proxy_call *call, int fd,
                           struct rp__proxy_reply *reply)
{
    struct rp__wire_message message;
    const rp_status sent = rp__control_send(control, call, fd);
    if (sent != RP_OK && sent != RP_ERR_AGAIN)
        return sent;
    return await_answer(control, &message) ? rp__control_decode(control, &message, reply)
                                           : rp__control_fail_lost(control);
}

static void greet(struct rp__control *control)
{
    const struct rp__proxy_greeting ours = {RP__PROXY_MAGIC, RP__PROXY_VERSION};
    struct rp__proxy_greeting theirs = {0};
    struct rp__wire_message message;
    rp__wire_send(&control->wire, RP__PROXY_GREETING, &ours, sizeof(ours), -1);
    if (!await_answer(control, &message))
        return;
    if (message.type == RP__PROXY_GREETING && message.length >= sizeof(theirs))
        memcpy(&theirs, message.body, sizeof(theirs));
    if (theirs.magic != ours.magic)
        rp__control_reject(control, &message);
    else if (theirs.version != ours.version)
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
    control->ending.status = RP_OK;
    rp_status status = dial(control);
    if (status != RP_OK)
        return fail_unreachable(control, status);
    /* No limit: only a few calls for each object can wait for a stopped daemon. */
    rp__wire_init(&control->wire, control->socket, SIZE_MAX);
    greet(control);
    status = rp__control_explain(control, RP_OK);
    if (status != RP_OK)
        rp__control_close(control);
    return status;
}

void rp__control_close(struct rp__control *control)
{
    rp__wire_destroy(&control->wire);
    control->socket->link->close(control->socket);
}
