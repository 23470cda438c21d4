/* The first exchange on a connection: who the peer is, and whether its memory can be reached. */
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "soft/peer.h"
#include "soft/reach.h"
#include "soft/window.h"

bool rp__soft_user_welcome(const struct soft_device *device, const struct rp__link_socket *socket)
{
    return device->any_user || !socket->has_credentials || socket->uid == geteuid();
}

rp_status rp__soft_greet(struct soft_peer *peer)
{
    struct soft_device *device = peer->device;
    if (!rp__soft_user_welcome(device, peer->socket)) {
        rp__wire_send(&peer->wire, SOFT_UNWELCOME, NULL, 0, -1);
        return rp_fail(RP_ERR_PERMISSION,
                       "the peer runs as uid %u and this process as %u; run both as one user, or "
                       "set shm_any_user in both",
                       peer->socket->uid, geteuid());
    }
    const int pidfd =
        peer->socket->has_credentials ? (int)syscall(SYS_pidfd_open, getpid(), 0) : -1;
    const struct soft_hello hello = {
        .magic = SOFT_MAGIC,
        .version = SOFT_VERSION,
        .gid = device->gid,
        .probe_address = device->cross_process_copy ? (uintptr_t)&device->probe_word : 0,
        .probe_value = device->probe_word,
        .has_pidfd = pidfd >= 0,
    };
    rp__soft_peer_send(peer, SOFT_HELLO, &hello, sizeof hello, pidfd);
    if (pidfd >= 0)
        close(pidfd);
    peer->state = SOFT_PEER_GREETING;
    return rp__soft_share_segment(peer, device->board_segment);
}

/* Tries the real peer in both directions, since Yama, seccomp and namespaces can each refuse. */
static bool can_reach_process(struct soft_peer *peer, const struct soft_hello *hello)
{
    const struct rp__link *link = peer->device->link;
    uint64_t word = 0;
    return peer->device->cross_process_copy && hello->probe_address != 0 &&
           link->read_process(peer->socket, hello->probe_address, (uint8_t *)&word, sizeof word) ==
               RP_OK &&
           word == hello->probe_value &&
           link->write_process(peer->socket, hello->probe_address, (uint8_t *)&word, sizeof word) ==
               RP_OK;
}

static void watch_process(struct soft_peer *peer)
{
    peer->process.fd = rp__wire_take_fd(&peer->wire);
    if (peer->process.fd >= 0 &&
        rp__loop_watch(peer->device->base.loop, &peer->process, EPOLLIN) != RP_OK) {
        close(peer->process.fd);
        peer->process.fd = -1;
    }
}

rp_status rp__soft_on_hello(struct soft_peer *peer, const struct rp__wire_message *message)
{
    struct soft_hello hello = {0};
    memcpy(&hello, message->body, RP__MIN(message->length, sizeof hello));
    if (message->type == SOFT_UNWELCOME)
        return rp_fail(RP_ERR_PERMISSION, "the peer accepts only its own user; run both as one "
                                          "user, or set shm_any_user in both");
    if (message->type != SOFT_HELLO || hello.magic != SOFT_MAGIC)
        return rp_fail(RP_ERR_PROTOCOL, "the peer is not a software device");
    if (hello.version != SOFT_VERSION || message->length != sizeof hello)
        return rp_fail(RP_ERR_PROTOCOL,
                       "the peer speaks version %u of the software device's protocol and this "
                       "process version %u; build both with the same release",
                       hello.version, SOFT_VERSION);
    if (!soft_gid_equal(&peer->gid, &(rp_gid){{0}}) && !soft_gid_equal(&peer->gid, &hello.gid))
        return rp_fail(RP_ERR_UNREACHABLE, "another device has taken the peer's place");
    peer->gid = hello.gid;
    peer->lane_tag = soft_lane_tag(&hello.gid);
    peer->state = SOFT_PEER_GREETED;
    if (hello.has_pidfd != 0)
        watch_process(peer);
    if (can_reach_process(peer, &hello)) {
        peer->we_reach_process = true;
        rp__soft_peer_send(peer, SOFT_CAN_READ, NULL, 0, -1);
    }
    RP_LOG(peer->we_reach_process ? RP_LOG_INFO : RP_LOG_PERF,
           "%s: met process %d; its registered memory is %s", peer->device->base.info.name,
           peer->socket->pid,
           peer->we_reach_process ? "copied directly" : "staged through shared memory");
    return RP_OK;
}
