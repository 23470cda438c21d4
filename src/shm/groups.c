/* Multicast with no directory to keep: a group is a fixed set of socket names, each member binds a
 * free one, and a sender tries those that may be bound. The kernel holds all the state. */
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
#define VACANCIES_TRIED 2
#define SEARCH_PERIOD_NS (10 * RP__NS_PER_MS)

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

/* False if nobody has the slot. */
static bool send_to_slot(int fd, const char *fabric, const rp_gid *group, int slot,
                         const uint8_t *bytes, size_t length)
{
    struct shm_name name;
    return name_member(fabric, group, slot, &name) == RP_OK &&
           (sendto(fd, bytes, length, MSG_NOSIGNAL, (const struct sockaddr *)&name.address,
                   name.length) >= 0 ||
            (errno != ECONNREFUSED && errno != ENOENT));
}

/* A new member takes the lowest free slot, so the first vacancies show whether anybody has joined.
 * Only if several have joined and left again can one be missed, until the next full search. */
static void send_to_group(const char *fabric, const rp_gid *group, struct rp__link_members *members,
                          const uint8_t *bytes, size_t length)
{
    const uint64_t now_ns = rp__now_ns();
    const bool expired = now_ns >= members->expires_ns;
    const uint64_t candidates = expired ? UINT64_MAX : members->present;
    uint64_t present = 0;
    int vacancies = 0;
    rp__cancel_defer(); /* the caller is posting, and holds locks */
    int fd = rp__fd_adopt(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    for (int slot = 0; fd >= 0 && slot < MEMBERS_MAX; slot++) {
        const uint64_t bit = UINT64_C(1) << slot;
        if ((candidates & bit) == 0 && vacancies == VACANCIES_TRIED)
            continue;
        if (send_to_slot(fd, fabric, group, slot, bytes, length))
            present |= bit;
        else
            vacancies += (candidates & bit) == 0;
    }
    if (fd >= 0)
        members->present = present;
    if (fd >= 0 && expired)
        members->expires_ns = now_ns + SEARCH_PERIOD_NS;
    rp__fd_close(&fd);
    rp__cancel_allow();
}

const struct rp__link_groups rp__shm_groups = {.join = join, .send = send_to_group};
