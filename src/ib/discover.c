/* Finding verbs devices, and explaining their absence. */
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>

#include "base/mutex.h"
#include "base/thread.h"
#include "ib/ib.h"

#define SOFT_ROCE_CURE "`rdma link add rxe0 type rxe netdev INTERFACE` makes one in software"

/* libibverbs holds a lock for this. Our threads list in the background, and a child forked
 * meanwhile would inherit it locked and hang in opening a device. So fork() waits. */
static struct ibv_device **get_device_list(void)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static struct rp__fork_hook hook = {.mutex = &mutex};
    rp__on_fork(&hook);
    rp__mutex_take(&mutex);
    struct ibv_device **list = rp__rdma.ibv_get_device_list(NULL);
    pthread_mutex_unlock(&mutex);
    return list;
}

static bool any_file_matches(const char *pattern)
{
    glob_t found = {0};
    const bool any = glob(pattern, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return any;
}

/* libibverbs gives an empty list for several reasons, which the file system tells apart. */
static rp_status explain_absence(void)
{
    if (!any_file_matches("/sys/class/infiniband"))
        return rp_fail(RP_ERR_NO_DEVICE,
                       "the kernel has no RDMA support loaded; load the adapter's "
                       "driver, or with no adapter " SOFT_ROCE_CURE);
    if (!any_file_matches("/sys/class/infiniband/*"))
        return rp_fail(RP_ERR_NO_DEVICE, "the kernel has no RDMA adapter; load its driver, or with "
                                         "no adapter " SOFT_ROCE_CURE);
    if (!any_file_matches("/sys/class/infiniband_verbs/uverbs*"))
        return rp_fail(RP_ERR_NO_DEVICE, "the kernel has an adapter but does not offer it to "
                                         "programs; run `modprobe ib_uverbs`");
    if (!any_file_matches("/dev/infiniband/uverbs*"))
        return rp_fail(RP_ERR_NO_DEVICE,
                       "the kernel has an adapter but /dev/infiniband is missing; give a container "
                       "`--device /dev/infiniband`, or borrow the adapter through rdmaproxyd");
    return rp_fail(RP_ERR_NO_DEVICE, "the kernel has an adapter but libibverbs has no provider for "
                                     "it; install ibverbs-providers, or the vendor's package");
}

/* Null, with the error message set, if there are no devices. */
static struct ibv_device **list_devices(rp_status *status)
{
    *status = rp__ib_load_verbs();
    if (*status != RP_OK)
        return NULL;
    struct ibv_device **list = get_device_list();
    if (list != NULL && list[0] != NULL)
        return list;
    if (list != NULL)
        rp__rdma.ibv_free_device_list(list);
    if (list != NULL || errno == ENOSYS)
        *status = explain_absence();
    else
        *status = rp__fail_errno(rp__ib_errno(-1), "cannot list the verbs devices");
    return NULL;
}

static struct ibv_device *find_by_name(struct ibv_device **list, const char *name)
{
    for (; *list != NULL; list++)
        if (strcmp(rp__rdma.ibv_get_device_name(*list), name) == 0)
            return *list;
    return NULL;
}

static struct ibv_context *open_device(struct ibv_device *device)
{
    struct ib_stdio_placeholders stdio = rp__ib_hold_stdio();
    struct ibv_context *context = rp__rdma.ibv_open_device(device);
    rp__ib_release_stdio(&stdio);
    return context;
}

/* A device that cannot be opened has none, so that it never becomes the default. */
static uint32_t count_active_ports(struct ibv_device *device)
{
    struct ibv_context *context = open_device(device);
    if (context == NULL)
        return 0;
    uint32_t active = 0;
    struct ibv_device_attr attr;
    if (rp__rdma.ibv_query_device(context, &attr) == 0) {
        for (uint32_t port = 1; port <= attr.phys_port_cnt; port++) {
            struct ibv_port_attr state;
            if (rp__ib_query_port(context, port, &state, NULL) == 0 &&
                state.state >= IBV_PORT_ACTIVE)
                active++;
        }
    }
    rp__rdma.ibv_close_device(context);
    return active;
}

static int list_entries(rp_device_entry *entries, int max, bool with_ports)
{
    rp_status status = RP_OK;
    struct ibv_device **list = list_devices(&status);
    if (list == NULL)
        return status;
    int count = 0;
    for (; list[count] != NULL; count++) {
        if (count >= max)
            continue;
        rp_device_entry *entry = &entries[count];
        *entry = (rp_device_entry){.backend = "ib"};
        const enum ibv_transport_type transport = list[count]->transport_type;
        if (transport != IBV_TRANSPORT_IB && transport != IBV_TRANSPORT_IWARP)
            entry->flags = RP_DEVICE_NO_RC;
        if (with_ports)
            entry->active_ports = count_active_ports(list[count]);
        snprintf(entry->name, sizeof entry->name, "%s", rp__rdma.ibv_get_device_name(list[count]));
    }
    rp__rdma.ibv_free_device_list(list);
    return count;
}

int rp__ib_list(rp_device_entry *entries, int max)
{
    return list_entries(entries, max, true);
}

int rp__ib_list_names(rp_device_entry *entries, int max)
{
    return list_entries(entries, max, false);
}

/* With `same`, a newcomer that took the name does not count. */
static bool is_listed(const char *name, const struct ibv_device *same)
{
    struct ibv_device **list = get_device_list();
    if (list == NULL)
        return same != NULL && errno != ENOSYS; /* a failure to look proves no departure */
    bool listed = same == NULL && find_by_name(list, name) != NULL;
    for (struct ibv_device **entry = list; *entry != NULL; entry++)
        listed |= *entry == same;
    rp__rdma.ibv_free_device_list(list);
    return listed;
}

bool rp__ib_claims(const char *name)
{
    return rp__ib_load_verbs() == RP_OK && is_listed(name, NULL);
}

/* libibverbs hands out the same pointer for a device as long as a context holds it. */
bool rp__ib_still_present(const struct ib_device *device)
{
    return is_listed(NULL, device->verbs->device);
}

static rp_status fail_open(const struct ibv_device *device, const char *name)
{
    const int error = rp__ib_errno(-1);
    if (error == EACCES || error == EPERM)
        return rp_fail(RP_ERR_PERMISSION,
                       "cannot open %s: /dev/infiniband/%s is not open to this user; change its "
                       "mode, or borrow the adapter through rdmaproxyd",
                       name, device->dev_name);
    return rp__fail_errno(error, "cannot open %s through /dev/infiniband/%s", name,
                          device->dev_name);
}

rp_status rp__ib_open_context(const char *name, struct ibv_context **context)
{
    rp_status status = RP_OK;
    struct ibv_device **list = list_devices(&status);
    if (list == NULL)
        return rp_fail(status, "cannot open %s: %s", name, rp_last_error());
    struct ibv_device *device = find_by_name(list, name);
    if (device == NULL)
        status = rp_fail(RP_ERR_NO_DEVICE, "cannot open %s: it has just been removed", name);
    else if ((*context = open_device(device)) == NULL)
        status = fail_open(device, name);
    rp__rdma.ibv_free_device_list(list);
    return status;
}
