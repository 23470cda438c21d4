/* Protection domains and memory regions. The device's mutex is released while the driver pins and
 * unpins pages, which takes as long as the region is large. */
#include <errno.h>
#include <sys/mman.h>

#include "ib/ib.h"

#define REMOTE_RIGHTS (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_ATOMIC)

#define SAME_RIGHT(name) ((int)RP_ACCESS_##name == IBV_ACCESS_##name)
_Static_assert(SAME_RIGHT(LOCAL_WRITE) && SAME_RIGHT(REMOTE_WRITE) && SAME_RIGHT(REMOTE_READ) &&
                   SAME_RIGHT(REMOTE_ATOMIC) && SAME_RIGHT(ON_DEMAND) &&
                   SAME_RIGHT(RELAXED_ORDERING) && RP_ACCESS_BIND == IBV_ACCESS_MW_BIND,
               "rights are numbered as in verbs");

rp_status rp__ib_pd_create(rp_pd *pd)
{
    ib_pd(pd)->verbs = rp__rdma.ibv_alloc_pd(ib_device_of(&pd->object)->verbs);
    if (ib_pd(pd)->verbs == NULL)
        return rp__fail_errno(rp__ib_errno(-1), "cannot create a PD on %s",
                              pd->object.device->info.name);
    return RP_OK;
}

static void destroy_guard(const rp_pd *pd, struct ibv_mr *guard)
{
    void *page = guard->addr;
    rp__ib_released(pd->object.device, rp__rdma.ibv_dereg_mr(guard), "a region");
    munmap(page, 1);
}

void rp__ib_pd_destroy(rp_pd *pd)
{
    rp__ib_await_abandoned(&pd->object);
    if (ib_pd(pd)->guard != NULL)
        destroy_guard(pd, ib_pd(pd)->guard);
    rp__ib_released(pd->object.device, rp__rdma.ibv_dealloc_pd(ib_pd(pd)->verbs), "a PD");
}

/* No key is invalid on every adapter, but every adapter refuses a range outside its region. */
rp_status rp__ib_faulting_sge(struct ib_pd *pd, uint32_t length, struct ibv_sge *sge)
{
    static const char step[] = "cannot report that an SGE lies outside its region";
    if (pd->guard == NULL) {
        void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page == MAP_FAILED)
            return rp__fail_errno(errno, step);
        struct ibv_mr *guard = rp__rdma.ibv_reg_mr_iova2(pd->verbs, page, 1, (uintptr_t)page, 0);
        if (guard == NULL) {
            const rp_status status = rp__ib_fail_locking(1, step);
            munmap(page, 1);
            return status;
        }
        struct ibv_mr *none = NULL;
        if (!atomic_compare_exchange_strong(&pd->guard, &none, guard))
            destroy_guard(&pd->handle, guard); /* another queue's post made one first */
    }
    const struct ibv_mr *guard = pd->guard;
    /* Aligned, so that an atomic fails for its range like any other request. */
    *sge = (struct ibv_sge){(uintptr_t)guard->addr + sizeof(uint64_t), length, guard->lkey};
    return RP_OK;
}

static rp_status fail_registration(const rp_mr *mr, int fd)
{
    const int error = rp__ib_errno(-1);
    const char *name = mr->object.device->info.name;
    const struct rp__size_text size = rp__size_text(mr->length);
    if (mr->origin == RP__MR_DMABUF && (error == EBADF || error == EINVAL))
        return rp_fail(RP_ERR_BAD_MEMORY,
                       "cannot register %s of descriptor %d: it is not a dma-buf that %s can use, "
                       "or it is too short",
                       size.text, fd, name);
    /* Core has checked that the range is mapped. */
    if (error == EFAULT)
        return rp_fail(RP_ERR_BAD_MEMORY,
                       "cannot register %s at %p: the driver of %s cannot pin it; drivers refuse "
                       "many shared mappings of files, read-only ones above all, so map the file "
                       "with MAP_PRIVATE or copy the data",
                       size.text, (void *)mr->data, name);
    errno = error;
    return rp__ib_fail_locking(mr->length, "cannot register %s on %s", size.text, name);
}

/* Drivers refuse the rights for operations that their device lacks, though no peer could use them.
 */
static uint32_t verbs_access(const rp_mr *mr)
{
    const uint64_t caps = mr->object.device->info.caps;
    if ((caps & RP_CAP_RC) == 0)
        return mr->access & ~(uint32_t)REMOTE_RIGHTS;
    return (caps & RP_CAP_ATOMIC) != 0 ? mr->access
                                       : mr->access & ~(uint32_t)RP_ACCESS_REMOTE_ATOMIC;
}

/* Returns 0 or an errno. What has been deregistered stays so. */
static int deregister(struct ib_mr *mr)
{
    struct ibv_mr **both[] = {&mr->at_iova, &mr->verbs};
    for (size_t i = 0; i < 2; i++) {
        const int error = *both[i] != NULL ? rp__ib_errno(rp__rdma.ibv_dereg_mr(*both[i])) : 0;
        /* A lost device refuses every call, and reaches no memory either. */
        if (error != 0 && !atomic_load(&mr->handle.object.device->lost))
            return error;
        *both[i] = NULL;
    }
    return 0;
}

static rp_status register_with_provider(struct ib_mr *mr, int fd)
{
    const rp_mr *handle = &mr->handle;
    struct ibv_pd *pd = ib_pd(handle->pd)->verbs;
    const uint32_t access = verbs_access(handle);
    if (handle->origin == RP__MR_DMABUF) {
        mr->verbs = rp__rdma.ibv_reg_dmabuf_mr(pd, handle->file_offset, handle->length,
                                               handle->addr, fd, (int)access);
        return mr->verbs != NULL ? RP_OK : fail_registration(handle, fd);
    }
    const uint64_t here = (uintptr_t)handle->data;
    const bool peers_use_iova =
        handle->addr != here && (access & (REMOTE_RIGHTS | RP_ACCESS_BIND)) != 0;
    uint32_t only_at_iova = peers_use_iova ? REMOTE_RIGHTS : 0;
    /* On iWARP the answer to a read is a remote write under the local key. */
    if ((handle->object.device->info.caps & RP_CAP_READ_TO_LOCAL) == 0)
        only_at_iova &= ~(uint32_t)RP_ACCESS_REMOTE_WRITE;
    mr->verbs =
        rp__rdma.ibv_reg_mr_iova2(pd, handle->data, handle->length, here, access & ~only_at_iova);
    if (mr->verbs != NULL && peers_use_iova)
        mr->at_iova =
            rp__rdma.ibv_reg_mr_iova2(pd, handle->data, handle->length, handle->addr, access);
    if (mr->verbs == NULL || (peers_use_iova && mr->at_iova == NULL))
        return fail_registration(handle, fd);
    return RP_OK;
}

rp_status rp__ib_mr_register_fd(rp_mr *handle, int fd)
{
    struct ib_mr *mr = ib_mr(handle);
    rp_device *device = handle->object.device;
    rp__device_unlock(device);
    rp_status status = register_with_provider(mr, fd);
    rp__device_relock(device);
    if (status == RP_OK) {
        handle->rkey = (mr->at_iova != NULL ? mr->at_iova : mr->verbs)->rkey;
        status = rp__ib_keys_add(&ib_device(device)->keys, handle, mr->verbs->lkey,
                                 handle->origin == RP__MR_DMABUF ? handle->addr
                                                                 : (uintptr_t)handle->data);
    }
    if (status != RP_OK) {
        rp__device_unlock(device);
        rp__ib_released(device, deregister(mr), "a region");
        rp__device_relock(device);
    }
    return status;
}

rp_status rp__ib_mr_register(rp_mr *mr)
{
    return rp__ib_mr_register_fd(mr, -1);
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
    rp_device *device = mr->object.device;
    rp__ib_keys_remove(&ib_device(device)->keys, mr);
    rp__device_unlock(device);
    const int error = deregister(ib_mr(mr));
    if (error == 0 && mr->origin == RP__MR_ALLOCATED)
        munmap(mr->data, mr->length);
    rp__device_relock(device);
    if (error != 0)
        return rp__fail_errno(error, "cannot deregister %s on %s", rp__size_text(mr->length).text,
                              device->info.name);
    return RP_OK;
}

rp_status rp__ib_mw_create(rp_mw *mw)
{
    struct ibv_mw *verbs = ibv_alloc_mw(ib_pd(mw->pd)->verbs,
                                        mw->type == RP_MW_TYPE_1 ? IBV_MW_TYPE_1 : IBV_MW_TYPE_2);
    if (verbs == NULL)
        return rp__fail_errno(rp__ib_errno(-1), "cannot create a window on %s",
                              mw->object.device->info.name);
    ib_mw(mw)->verbs = verbs;
    mw->rkey = verbs->rkey;
    return RP_OK;
}

rp_status rp__ib_mw_destroy(rp_mw *mw)
{
    const int error = rp__ib_errno(ibv_dealloc_mw(ib_mw(mw)->verbs));
    if (error != 0 && !atomic_load(&mw->object.device->lost))
        return rp__fail_errno(error, "cannot destroy a window on %s", mw->object.device->info.name);
    return RP_OK;
}
