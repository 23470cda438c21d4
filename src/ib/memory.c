/* Protection domains and memory regions. */
#include <errno.h>
#include <sys/mman.h>

#include "ib/ib.h"

#define SAME_RIGHT(name) ((int)RP_ACCESS_##name == IBV_ACCESS_##name)
_Static_assert(SAME_RIGHT(LOCAL_WRITE) && SAME_RIGHT(REMOTE_WRITE) && SAME_RIGHT(REMOTE_READ) &&
                   SAME_RIGHT(REMOTE_ATOMIC),
               "rights are numbered as in verbs");

rp_status rp__ib_pd_create(rp_pd *pd)
{
    ib_pd(pd)->verbs = rp__rdma.ibv_alloc_pd(ib_device_of(&pd->object)->verbs);
    if (ib_pd(pd)->verbs == NULL)
        return rp__fail_errno(rp__ib_errno(-1), "cannot create a PD on %s",
                              pd->object.device->info.name);
    return RP_OK;
}

void rp__ib_pd_destroy(rp_pd *pd)
{
    rp__ib_released(pd->object.device, rp__rdma.ibv_dealloc_pd(ib_pd(pd)->verbs), "a PD");
}

static rp_status fail_registration(const rp_mr *mr)
{
    const int error = rp__ib_errno(-1);
    const struct rp__size_text size = rp__size_text(mr->length);
    if (error == EFAULT)
        return rp_fail(RP_ERR_BAD_MEMORY, "cannot register %s at %p: not all of it is mapped%s",
                       size.text, (void *)mr->data,
                       (mr->access & RP_ACCESS_LOCAL_WRITE) != 0 ? " and writable" : "");
    errno = error;
    return rp__ib_fail_locking(mr->length, "cannot register %s on %s", size.text,
                               mr->object.device->info.name);
}

rp_status rp__ib_mr_register(rp_mr *mr)
{
    struct ibv_mr *verbs =
        rp__rdma.ibv_reg_mr_iova2(ib_pd(mr->pd)->verbs, mr->data, mr->length, mr->addr, mr->access);
    if (verbs == NULL)
        return fail_registration(mr);
    ib_mr(mr)->verbs = verbs;
    mr->lkey = verbs->lkey;
    mr->rkey = verbs->rkey;
    return RP_OK;
}

rp_status rp__ib_mr_import(rp_mr *mr, int fd)
{
    (void)fd;
    return rp__ib_mr_register(mr);
}

rp_status rp__ib_mr_alloc(rp_mr *mr)
{
    void *data = mmap(NULL, mr->length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return rp__fail_errno(errno, "cannot allocate %s", rp__size_text(mr->length).text);
    /* Huge pages spare the adapter's translation cache. */
    madvise(data, mr->length, MADV_HUGEPAGE);
    mr->data = data;
    mr->addr = (uintptr_t)data;
    const rp_status status = rp__ib_mr_register(mr);
    if (status != RP_OK)
        munmap(data, mr->length);
    return status;
}

rp_status rp__ib_mr_destroy(rp_mr *mr)
{
    const int result = rp__rdma.ibv_dereg_mr(ib_mr(mr)->verbs);
    /* A lost device refuses every call, and reaches no memory either. */
    if (result != 0 && !atomic_load(&mr->object.device->lost))
        return rp__fail_errno(rp__ib_errno(result), "cannot deregister %s on %s",
                              rp__size_text(mr->length).text, mr->object.device->info.name);
    if (mr->origin == RP__MR_ALLOCATED)
        munmap(mr->data, mr->length);
    return RP_OK;
}
