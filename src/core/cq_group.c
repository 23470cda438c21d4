/* Many CQs behind one descriptor: an epoll set of theirs. Owns each group, under its own mutex. */
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/api.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "core/cq.h"
#include "core/device.h"

#define BATCH_MAX 64

struct rp_cq_group {
    pthread_mutex_t mutex; /* nests inside a device's */
    uint32_t fork_generation;
    int epoll_fd;
    size_t member_count;
    /* Members to report once whatever their descriptors say: new ones, and those that failed. */
    struct rp__list notices;
    struct rp__flag has_notices;
};

static rp_status check_process(const rp_cq_group *group)
{
    if (group->fork_generation != rp__fork_generation())
        return rp_fail(RP_ERR_STATE,
                       "the CQ group belongs to the parent process; create another after fork()");
    return RP_OK;
}

static void free_group(rp_cq_group *group)
{
    rp__flag_close(&group->has_notices);
    rp__fd_close(&group->epoll_fd);
    pthread_mutex_destroy(&group->mutex);
    free(group);
}

static rp_status create_group(rp_cq_group **group)
{
    RP__REQUIRE(group);
    rp_cq_group *made = calloc(1, sizeof(*made));
    if (made == NULL)
        return rp__fail_errno(ENOMEM, "cannot allocate a CQ group");
    rp__mutex_init(&made->mutex);
    made->fork_generation = rp__fork_generation();
    rp__list_init(&made->notices);
    const rp_status status = rp__flag_open_in_epoll(&made->has_notices, &made->epoll_fd);
    if (status == RP_OK)
        *group = made;
    else
        free_group(made);
    return status;
}

rp_status rp_cq_group_create(rp_cq_group **group)
{
    return RP__CONTROL(create_group(group));
}

static rp_status destroy_group(rp_cq_group *group)
{
    if (group == NULL)
        return RP_OK;
    RP__TRY(check_process(group));
    rp__mutex_take(&group->mutex);
    const size_t members = group->member_count;
    pthread_mutex_unlock(&group->mutex);
    if (members != 0)
        return rp_fail(RP_ERR_BUSY,
                       "cannot destroy the CQ group: it still has %zu CQ%s; remove or destroy "
                       "its members first",
                       members, members == 1 ? "" : "s");
    free_group(group);
    return RP_OK;
}

rp_status rp_cq_group_destroy(rp_cq_group *group)
{
    return RP__CONTROL(destroy_group(group));
}

static void give_notice(rp_cq_group *group, rp_cq *cq)
{
    if (!rp__list_linked(&cq->core.notice))
        rp__list_append(&group->notices, &cq->core.notice);
    rp__flag_set(&group->has_notices, true);
}

static void withdraw_notice(rp_cq_group *group, rp_cq *cq)
{
    rp__list_remove(&cq->core.notice);
    rp__flag_set(&group->has_notices, !rp__list_empty(&group->notices));
}

void rp__cq_tell_group(rp_cq *cq)
{
    rp_cq_group *group = cq->core.group;
    if (group == NULL)
        return;
    rp__mutex_take(&group->mutex);
    give_notice(group, cq);
    pthread_mutex_unlock(&group->mutex);
}

static rp_status join_group(rp_cq_group *group, rp_cq *cq)
{
    if (cq->core.group != NULL)
        return rp_fail(RP_ERR_BUSY, "cannot add CQ %u: it is in %s group already", cq->object.id,
                       cq->core.group == group ? "this" : "another");
    const int fd = rp__cq_open_fd(cq);
    if (fd < 0)
        return fd;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = cq};
    rp_status status = RP_OK;
    rp__mutex_take(&group->mutex);
    if (epoll_ctl(group->epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0) {
        cq->core.fd_shared = true;
        cq->core.group = group;
        group->member_count++;
        give_notice(group, cq);
    } else {
        status = rp__fail_errno(errno, "cannot add CQ %u to the group", cq->object.id);
    }
    pthread_mutex_unlock(&group->mutex);
    return status;
}

static rp_status add_member(rp_cq_group *group, rp_cq *cq)
{
    RP__REQUIRE(group);
    RP__REQUIRE(cq);
    RP__TRY(check_process(group));
    RP__TRY(rp__device_enter(cq->object.device));
    return rp__device_leave(cq->object.device, join_group(group, cq));
}

rp_status rp_cq_group_add(rp_cq_group *group, rp_cq *cq)
{
    return RP__CONTROL(add_member(group, cq));
}

void rp__cq_leave_group(rp_cq *cq)
{
    rp_cq_group *group = cq->core.group;
    if (group == NULL)
        return;
    cq->core.group = NULL;
    rp__mutex_take(&group->mutex);
    epoll_ctl(group->epoll_fd, EPOLL_CTL_DEL, cq->core.fd, NULL);
    withdraw_notice(group, cq);
    group->member_count--;
    pthread_mutex_unlock(&group->mutex);
}

static rp_status remove_member(rp_cq_group *group, rp_cq *cq)
{
    RP__REQUIRE(group);
    RP__REQUIRE(cq);
    RP__TRY(rp__device_enter_any(cq->object.device));
    rp_status status = RP_OK;
    if (cq->core.group == group)
        rp__cq_leave_group(cq);
    else
        status = rp_fail(RP_ERR_NOT_FOUND, "cannot remove CQ %u: it is not in this group",
                         cq->object.id);
    return rp__device_leave(cq->object.device, status);
}

rp_status rp_cq_group_remove(rp_cq_group *group, rp_cq *cq)
{
    return RP__CONTROL(remove_member(group, cq));
}

int rp_cq_group_fd(const rp_cq_group *group)
{
    RP__REQUIRE(group);
    return group->epoll_fd;
}

/* Reads the epoll set under the group's mutex, so that a CQ that is being removed is never
 * reported. */
static int collect_ready(rp_cq_group *group, rp_cq **ready, int max)
{
    struct epoll_event events[BATCH_MAX];
    int count = 0;
    rp__mutex_take(&group->mutex);
    const int found = epoll_wait(group->epoll_fd, events, RP__MIN(max, BATCH_MAX), 0);
    for (int i = 0; i < found; i++) {
        rp_cq *cq = events[i].data.ptr;
        if (cq == NULL)
            continue;
        withdraw_notice(group, cq);
        ready[count++] = cq;
    }
    for (; count < max && !rp__list_empty(&group->notices); count++) {
        ready[count] = RP__CONTAINER(group->notices.next, rp_cq, core.notice);
        withdraw_notice(group, ready[count]);
    }
    pthread_mutex_unlock(&group->mutex);
    return count;
}

static int wait_for_members(rp_cq_group *group, rp_cq **ready, int max, int timeout_ms)
{
    RP__REQUIRE(group);
    RP__REQUIRE(ready);
    RP__TRY(rp__check_timeout(timeout_ms));
    RP__TRY(check_process(group));
    if (max < 1)
        return rp_fail(RP_ERR_INVALID, "cannot wait for at most %d CQs", max);
    const uint64_t deadline = rp__deadline(timeout_ms);
    for (;;) {
        const int count = collect_ready(group, ready, max);
        if (count != 0 || rp__timeout_until(deadline) == 0)
            return count;
        struct pollfd set = {.fd = group->epoll_fd, .events = POLLIN};
        const rp_status status = rp__sleep_on_fds(&set, 1, deadline, NULL, NULL);
        if (status != RP_OK && status != RP_ERR_TIMEOUT)
            return status;
    }
}

int rp_cq_group_wait(rp_cq_group *group, rp_cq **ready, int max, int timeout_ms)
{
    return RP__CONTROL(wait_for_members(group, ready, max, timeout_ms));
}
