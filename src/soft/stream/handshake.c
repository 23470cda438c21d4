#include "soft/stream/handshake.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include "base/api.h"
#include "base/random.h"
#include "config/settings.h"
#include "soft/requester.h"
#include "soft/stream/endpoint.h"
#include "soft/stream/progress.h"

#define KEY_LEAST 16U
#define KEY_MOST 1024U
#define PENDING_MAX 1024U
#define CONNECTIONS_MAX 16384U
#define EVICTION_TRIES 16U
#define HELLO_SIZE ((uint32_t)sizeof(struct stream_hello))

enum role { DIALLER, ACCEPTOR };

static struct stream_admission *admission_of(const struct stream_peer *peer)
{
    return &stream_device_of(peer->soft.device)->admission;
}

static enum role role_of(const struct stream_peer *peer)
{
    return peer->soft.socket->dialled ? DIALLER : ACCEPTOR;
}

/* Moves the connection to the end of a list, or with null takes it out of any. */
static void set_stage(struct stream_identity *identity, struct stream_stage *stage)
{
    if (identity->stage != NULL)
        identity->stage->count--;
    rp__list_remove(&identity->stage_node);
    identity->stage = stage;
    if (stage == NULL)
        return;
    rp__list_append(&stage->connections, &identity->stage_node);
    stage->count++;
}

static struct stream_peer *oldest_at(const struct stream_stage *stage)
{
    return RP__CONTAINER(stage->connections.next, struct stream_peer, identity.stage_node);
}

static uint64_t descriptor_limit(void)
{
    struct rlimit descriptors = {0};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return descriptors.rlim_cur;
}

/* ---- Settings ---- */

/* Blanks around the secret are left out, so that it does not matter how an editor saved it. */
static rp_status read_key(const char *path, struct rp__digest *key)
{
    char text[KEY_MOST + 1];
    int fd = rp__fd_adopt(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    const ssize_t length = fd < 0 ? -1 : read(fd, text, sizeof text);
    rp__fd_close(&fd);
    if (length < 0)
        return rp_fail(RP_ERR_CONFIG, "cannot read tcp_key_file %s: %s", path,
                       rp__errno_text(errno).text);
    struct rp__span secret = {text, (size_t)length};
    rp__span_take(&secret, "\xef\xbb\xbf");
    secret = rp__span_trim(secret);
    *key = rp__sha256(secret.at, secret.length);
    explicit_bzero(text, sizeof text);
    if (secret.length < KEY_LEAST || length > KEY_MOST)
        return rp_fail(RP_ERR_CONFIG,
                       "tcp_key_file %s must hold %u to %u bytes; make one with `head -c 32 "
                       "/dev/urandom | base64`",
                       path, KEY_LEAST, KEY_MOST);
    return RP_OK;
}

rp_status rp__stream_admission_open(struct stream_admission *admission)
{
    rp__list_init(&admission->silent.connections);
    rp__list_init(&admission->proving.connections);
    rp__list_init(&admission->admitted.connections);
    /* Strangers must leave most of the process's descriptors alone. */
    admission->pending_limit = (uint32_t)RP__MIN(descriptor_limit() / 4 + 1, PENDING_MAX);

    char text[RP_SETTING_VALUE_MAX];
    rp__setting_text(RP__SETTING_TCP_ALLOW, text, sizeof text);
    rp__networks_parse(rp__span_of(text), &admission->allowed);
    rp__setting_text(RP__SETTING_TCP_KEY_FILE, text, sizeof text);
    admission->has_key = text[0] != '\0';
    if (admission->has_key)
        RP__TRY(read_key(text, &admission->key));
    return rp__random_secret(&admission->token_secret, sizeof admission->token_secret);
}

/* ---- Sending ---- */

/* A new socket has room for the whole handshake, so RP_ERR_AGAIN means it is still connecting. */
static rp_status send_bytes(const struct stream_peer *peer, void *bytes, size_t length)
{
    const int sent = stream_network(peer)->send_vector(peer->soft.socket,
                                                       &(struct iovec){bytes, length}, 1, false);
    if (sent >= 0 && (size_t)sent != length)
        return rp__fail_errno(ENOBUFS, "cannot greet %s", rp__stream_address(peer).text);
    return sent < 0 ? (rp_status)sent : RP_OK;
}

static struct rp__digest token_for(const struct stream_peer *peer, const rp_gid *name)
{
    return rp__hmac_sha256(&admission_of(peer)->token_secret, name, sizeof *name);
}

/* The name by which this device would find the peer, if the peer is who it says. */
static rp_gid claimed_name(const struct stream_peer *peer)
{
    const struct stream_hello *hello = stream_peer_hello(peer);
    rp_gid name = hello->gid;
    struct rp__link_address unused;
    rp__stream_locate(peer->soft.device, &name, le16toh(hello->lid), &unused);
    return name;
}

static rp_status send_hello(struct stream_peer *peer, enum stream_verdict verdict)
{
    struct stream_identity *identity = &peer->identity;
    struct stream_hello *hello = &identity->hellos[role_of(peer)];
    *hello = (struct stream_hello){.version = htole32(STREAM_VERSION),
                                   .verdict = (uint8_t)verdict,
                                   .has_key = admission_of(peer)->has_key};
    memcpy(hello->magic, STREAM_MAGIC, sizeof hello->magic);
    if (verdict == STREAM_WELCOME) {
        hello->gid = peer->soft.device->gid;
        hello->lid = htole16(peer->soft.device->lid);
        RP__TRY(rp__random_secret(hello->nonce, sizeof hello->nonce));
    }
    identity->by_endpoint = role_of(peer) == DIALLER && !peer->soft.dialled_by_address;
    if (identity->by_endpoint) {
        hello->token = token_for(peer, &peer->soft.gid);
    } else if (role_of(peer) == ACCEPTOR && verdict == STREAM_WELCOME) {
        const rp_gid name = claimed_name(peer);
        const struct rp__digest token = token_for(peer, &name);
        hello->token = rp__sha256(&token, sizeof token);
    }
    RP__TRY(send_bytes(peer, hello, sizeof *hello));
    identity->hello_sent = true;
    return RP_OK;
}

/* It covers both hellos, and so both nonces, and the role, so that it cannot be sent back. */
static struct rp__digest proof_of(const struct stream_peer *peer, enum role role)
{
    uint8_t transcript[1 + sizeof peer->identity.hellos] = {(uint8_t)role};
    memcpy(transcript + 1, peer->identity.hellos, sizeof peer->identity.hellos);
    return rp__hmac_sha256(&admission_of(peer)->key, transcript, sizeof transcript);
}

/* ---- Receiving ---- */

/* Reads on until `received` is `end`, and never past it. `bytes` is where `start` goes. */
static rp_status receive_up_to(struct stream_peer *peer, void *bytes, uint32_t start, uint32_t end)
{
    uint32_t *received = &peer->identity.received;
    struct iovec rest = {(uint8_t *)bytes + (*received - start), end - *received};
    const int got = stream_network(peer)->recv_vector(peer->soft.socket, &rest, 1);
    if (got == 0)
        return rp_fail(RP_ERR_DISCONNECTED, "the peer at %s hung up during the handshake",
                       rp__stream_address(peer).text);
    if (got < 0)
        return (rp_status)got;
    *received += (uint32_t)got;
    return *received == end ? RP_OK : RP_ERR_AGAIN;
}

/* Another version's hello may have another length, so its start is judged as soon as it is here. */
static rp_status check_version(struct stream_peer *peer)
{
    const struct stream_hello *hello = stream_peer_hello(peer);
    if (memcmp(hello->magic, STREAM_MAGIC, RP__MIN(peer->identity.received, sizeof hello->magic)) !=
        0)
        return rp_fail(RP_ERR_PROTOCOL, "the program at %s is not an rdmaproxy tcp device",
                       rp__stream_address(peer).text);
    if (peer->identity.received < offsetof(struct stream_hello, verdict) ||
        le32toh(hello->version) == STREAM_VERSION)
        return RP_OK;
    if (role_of(peer) == ACCEPTOR)
        send_hello(peer, STREAM_NOT_ALLOWED);
    return rp_fail(RP_ERR_PROTOCOL,
                   "the peer at %s speaks version %u of the tcp device's protocol and this process "
                   "version %u; build both with the same release",
                   rp__stream_address(peer).text, le32toh(hello->version), STREAM_VERSION);
}

static rp_status check_hello(const struct stream_peer *peer)
{
    const struct stream_hello *hello = stream_peer_hello(peer);
    const struct stream_address_text address = rp__stream_address(peer);
    if (hello->verdict == STREAM_FULL)
        return rp_fail(RP_ERR_LIMIT, "the peer at %s has as many connections as it takes",
                       address.text);
    if (hello->verdict != STREAM_WELCOME)
        return rp_fail(RP_ERR_PERMISSION,
                       "the peer at %s does not allow this host; add it to tcp_allow there",
                       address.text);
    if ((hello->has_key != 0) != admission_of(peer)->has_key)
        return rp_fail(RP_ERR_PERMISSION,
                       "the peer at %s has %s and this process has %s; give both the same "
                       "tcp_key_file",
                       address.text, hello->has_key != 0 ? "a key" : "no key",
                       hello->has_key != 0 ? "none" : "one");
    const rp_gid name = claimed_name(peer);
    if (peer->identity.by_endpoint && memcmp(&name, &peer->soft.gid, sizeof name) != 0)
        return rp_fail(RP_ERR_UNREACHABLE, "another device has taken the peer's place at %s",
                       address.text);
    return RP_OK;
}

/* The dialler proves the key first, so that a stranger is sent nothing to try guesses against. */
static rp_status take_hello(struct stream_peer *peer)
{
    struct stream_identity *identity = &peer->identity;
    const rp_status status = receive_up_to(peer, &identity->hellos[!role_of(peer)], 0, HELLO_SIZE);
    if (status == RP_OK || status == RP_ERR_AGAIN)
        RP__TRY(check_version(peer));
    RP__TRY(status);
    if (role_of(peer) == ACCEPTOR) {
        set_stage(identity, &admission_of(peer)->proving);
        RP__TRY(send_hello(peer, STREAM_WELCOME));
    }
    RP__TRY(check_hello(peer));
    if (role_of(peer) == ACCEPTOR || !admission_of(peer)->has_key)
        return RP_OK;
    struct rp__digest proof = proof_of(peer, DIALLER);
    return send_bytes(peer, &proof, sizeof proof);
}

static rp_status take_proof(struct stream_peer *peer)
{
    struct rp__digest *shown = &peer->identity.proof;
    RP__TRY(receive_up_to(peer, shown, HELLO_SIZE, HELLO_SIZE + sizeof *shown));
    const struct rp__digest expected = proof_of(peer, !role_of(peer));
    const bool proved = rp__digest_equal(shown, &expected);
    struct rp__digest answer = proved ? proof_of(peer, ACCEPTOR) : (struct rp__digest){{0}};
    const rp_status sent =
        role_of(peer) == ACCEPTOR ? send_bytes(peer, &answer, sizeof answer) : RP_OK;
    return proved ? sent
                  : rp_fail(RP_ERR_PERMISSION,
                            "the peer at %s has another key; give both the same tcp_key_file",
                            rp__stream_address(peer).text);
}

static rp_status open_connection(struct stream_peer *peer)
{
    struct stream_device *device = stream_device_of(peer->soft.device);
    const struct rp__digest *token = &stream_peer_hello(peer)->token;
    rp__stream_end_handshake(peer);
    if (role_of(peer) == ACCEPTOR)
        set_stage(&peer->identity, &device->admission.admitted);
    peer->identity.token_hash =
        role_of(peer) == DIALLER ? *token : rp__sha256(token, sizeof *token);
    if (!peer->identity.by_endpoint) {
        const rp_gid name = rp__stream_connection_name(&device->soft);
        rp__soft_peer_set_gid(&peer->soft, &name);
    }
    const struct soft_hold held = stream_visit(device);
    const rp_status status = rp__stream_add_connection(peer);
    RP__LIST_EACH (node, &peer->qps) {
        struct soft_qp *qp = &RP__CONTAINER(node, struct stream_qp, peer_node)->soft;
        qp->tx.attached = peer->open;
        rp__soft_start_requests(qp);
    }
    rp__stream_flush(device);
    soft_unlock(held);
    return status == RP_OK ? rp__soft_peer_ready(&peer->soft) : status;
}

static rp_status step(struct stream_peer *peer)
{
    if (role_of(peer) == DIALLER && !peer->identity.hello_sent) {
        /* A peer that has already refused us and hung up has left its reason to be read. */
        const rp_status status = send_hello(peer, STREAM_WELCOME);
        if (status != RP_ERR_DISCONNECTED)
            RP__TRY(status);
        rp__loop_rewatch(peer->soft.device->base.loop, &peer->soft.stream, EPOLLIN);
    }
    if (peer->identity.received < HELLO_SIZE)
        RP__TRY(take_hello(peer));
    if (admission_of(peer)->has_key)
        RP__TRY(take_proof(peer));
    return open_connection(peer);
}

static void on_socket(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct stream_peer *peer = RP__CONTAINER(watch, struct stream_peer, soft.stream);
    const rp_status status = step(peer);
    if (status != RP_OK && status != RP_ERR_AGAIN)
        rp__soft_peer_drop(&peer->soft, status, rp_last_error());
}

static void on_timeout(struct rp__timer *timer)
{
    struct stream_peer *peer = RP__CONTAINER(timer, struct stream_peer, soft.retry);
    const rp_status status =
        rp_fail(RP_ERR_TIMEOUT, "the peer at %s did not answer within connect_timeout; %s",
                rp__stream_address(peer).text,
                peer->identity.hello_sent ? "its process is stopped, or is no rdmaproxy tcp device"
                                          : "its host is down, or a firewall drops the port");
    rp__soft_peer_drop(&peer->soft, status, rp_last_error());
}

/* ---- Starting and ending ---- */

/* Whether a QP or a request for one depends on an accepted connection. Its sender's datagrams do
 * not count, because they may be lost and it dials again. */
static bool is_in_use(const struct stream_peer *peer)
{
    if (!rp__list_empty(&peer->qps) || !rp__list_empty(&peer->soft.cm_qps) ||
        !rp__list_empty(&peer->soft.conn_requests))
        return true;
    RP__LIST_EACH (node, &peer->soft.device->peers) {
        const struct stream_peer *own = RP__CONTAINER(node, struct stream_peer, soft.node);
        if (!rp__list_empty(&own->qps) && rp__stream_is_same_device(own, peer))
            return true;
    }
    return false;
}

/* Descriptors are given out lowest first, so a high one that is open shows a shortage. */
static bool is_short_of_descriptors(void)
{
    return fcntl((int)RP__MIN(descriptor_limit() / 8 * 7, INT32_MAX), F_GETFD) >= 0;
}

/* Without a key anybody can finish the handshake and then stay, so an unused connection makes room
 * when room runs out. It is left alone until then, because it may be a real peer's whose QPs are
 * not connected here yet. */
static void make_room(struct stream_device *device)
{
    struct stream_stage *admitted = &device->admission.admitted;
    if (device->progress.connection_count < CONNECTIONS_MAX && !is_short_of_descriptors())
        return;
    for (uint32_t i = 0; i < RP__MIN(admitted->count, EVICTION_TRIES); i++) {
        struct stream_peer *oldest = oldest_at(admitted);
        if (!is_in_use(oldest)) {
            rp__soft_peer_drop(&oldest->soft, RP_ERR_LIMIT,
                               "an unused connection had to make room");
            return;
        }
        set_stage(&oldest->identity, admitted);
    }
}

static rp_status admit(struct stream_peer *peer)
{
    struct stream_admission *admission = admission_of(peer);
    const struct rp__link_ip *ip = &stream_network(peer)->remote_address(peer->soft.socket)->ip;
    if (admission->allowed.count != 0 &&
        !rp__networks_contain(&admission->allowed, (int)ip->family, ip->bytes)) {
        send_hello(peer, STREAM_NOT_ALLOWED);
        return rp_fail(RP_ERR_PERMISSION, "%s is outside tcp_allow", rp__stream_address(peer).text);
    }
    struct stream_device *device = stream_device_of(peer->soft.device);
    make_room(device);
    if (device->progress.connection_count >= CONNECTIONS_MAX) {
        send_hello(peer, STREAM_FULL);
        return rp_fail(RP_ERR_PERMISSION,
                       "%s is one more than the %u connections that a device takes",
                       rp__stream_address(peer).text, CONNECTIONS_MAX);
    }
    /* The oldest connection of the longer list makes room. Strangers that stall at one step then
     * cannot take all the room of the other, through which a real peer has to pass as well. */
    if (admission->silent.count + admission->proving.count == admission->pending_limit) {
        const struct stream_stage *longer = admission->silent.count > admission->proving.count
                                                ? &admission->silent
                                                : &admission->proving;
        rp__soft_peer_drop(&oldest_at(longer)->soft, RP_ERR_LIMIT,
                           "too many handshakes are pending");
    }
    set_stage(&peer->identity, &admission->silent);
    return RP_OK;
}

rp_status rp__stream_greet(struct soft_peer *soft)
{
    struct stream_peer *peer = (struct stream_peer *)soft;
    struct rp__loop *loop = soft->device->base.loop;
    if (role_of(peer) == ACCEPTOR)
        RP__TRY(admit(peer));
    soft->stream.ready = on_socket;
    RP__TRY(rp__loop_watch(loop, &soft->stream, role_of(peer) == DIALLER ? EPOLLOUT : EPOLLIN));
    soft->retry.fire = on_timeout;
    rp__timer_start_countdown(loop, &soft->retry, rp__setting(RP__SETTING_CONNECT_TIMEOUT));
    return RP_OK;
}

void rp__stream_end_handshake(struct stream_peer *peer)
{
    set_stage(&peer->identity, NULL);
    rp__timer_stop(&peer->soft.retry);
    if (peer->soft.stream.ready != NULL)
        rp__loop_unwatch(peer->soft.device->base.loop, &peer->soft.stream);
    peer->soft.stream.ready = NULL;
}
