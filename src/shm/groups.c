/* Multicast with no directory to keep: a group is a fixed set of socket names, each member binds a
 * free one, and a sender tries them all. The kernel holds all the state. */
#include "shm/shm.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sleep.h"

#define MEMBERS_MAX 64

static rp_status name_member(const char *fabric, const rp_gid *group, int slot,
                             struct shm_name *name)
{
    char leaf[2 * sizeof group->bytes + 16];
    uint64_t halves[2];
    memcpy(halves, group->bytes, sizeof halves);
    snprintf(leaf, sizeof leaf, "%016" PRIx64 "%016" PRIx64 ".%d", be64toh(halves[0]),
             be64toh(halves[1]), slot);
    return rp__shm_name_in_fabric(fabric, leaf, name);
}

static rp_status bind_free_slot(struct shm_socket *socket, const char *fabric, const rp_gid *group)
{
    const int on = 1;
    if (setsockopt(socket->base.fd, SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0)
        return rp__fail_errno(errno, "cannot join a multicast group");
    for (int slot = 0; slot < MEMBERS_MAX; slot++) {
        rp_status status = name_member(fabric, group, slot, &socket->name);
        if (status == RP_OK)
            status = rp__shm_bind(socket, rp__shm_opens_files_to_all());
        if (status != RP_ERR_ADDRESS_IN_USE)
            return status;
    }
    return rp_fail(RP_ERR_LIMIT, "cannot join a multicast group: it has %d members, the limit",
                   MEMBERS_MAX);
}

static rp_status join(const char *fabric, const rp_gid *group, struct rp__link_socket **member)
{
    struct shm_socket *socket = NULL;
    rp_status status = rp__shm_socket_new(SOCK_DGRAM, &socket);
    if (status != RP_OK)
        return status;
    status = bind_free_slot(socket, fabric, group);
    if (status == RP_OK)
        *member = &socket->base;
    else
        rp__shm_close(&socket->base);
    return status;
}

static void send_to_group(const char *fabric, const rp_gid *group, const uint8_t *bytes,
                          size_t length)
{
    rp__cancel_defer(); /* the caller is posting, and holds locks */
    int fd = rp__fd_adopt(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    struct shm_name name;
    for (int slot = 0; fd >= 0 && slot < MEMBERS_MAX; slot++)
        if (name_member(fabric, group, slot, &name) == RP_OK)
            sendto(fd, bytes, length, MSG_NOSIGNAL, (const struct sockaddr *)&name.address,
                   name.length);
    rp__fd_close(&fd);
    rp__cancel_allow();
}

const struct rp__link_groups rp__shm_groups = {.join = join, .send = send_to_group};
