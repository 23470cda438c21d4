/* Protection domains and memory regions. Owns the mappings of imported files; a region's fields are
 * fixed once it is made. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/api.h"
#include "base/fd.h"
#include "config/settings.h"
#include "core/device.h"
#include "core/mapping.h"
#include "core/qp.h"
#include "core/remap.h"

#define KNOWN_ACCESS                                                   \
    (RP__REMOTE_ACCESS | RP_ACCESS_LOCAL_WRITE | RP_ACCESS_ON_DEMAND | \
     RP_ACCESS_RELAXED_ORDERING | RP_ACCESS_BIND)
#define NEEDS_LOCAL_WRITE (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)

static rp_status start_pd(struct rp__object *object)
{
    return RP__OP_IF_ANY(object->device, pd_create, RP__HANDLE(object, rp_pd));
}

static rp_status create_pd(rp_device *device, rp_pd **pd)
{
    RP__REQUIRE(device);
    RP__REQUIRE(pd);
    const rp_pd model = {.object = {.device = device, .kind = RP__KIND_PD}};
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model.object, start_pd, &made));
    *pd = RP__HANDLE(made, rp_pd);
    return RP_OK;
}

rp_status rp_pd_create(rp_device *device, rp_pd **pd)
{
    return RP__CONTROL(create_pd(device, pd));
}

static rp_status destroy_pd(struct rp__object *object)
{
    RP__VOID_OP_IF_ANY(object->device, pd_destroy, RP__HANDLE(object, rp_pd));
    return RP_OK;
}

rp_status rp_pd_destroy(rp_pd *pd)
{
    return RP__CONTROL(pd == NULL ? RP_OK : rp__object_destroy(&pd->object, destroy_pd));
}

rp_device *rp_pd_device(const rp_pd *pd)
{
    return pd != NULL ? pd->object.device : NULL;
}

static rp_status check_region(const rp_pd *pd, size_t length, uint32_t access, rp_mr *const *mr)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(mr);
    const rp_device_info *info = &pd->object.device->info;
    if ((access & ~KNOWN_ACCESS) != 0)
        return rp_fail(RP_ERR_INVALID, "cannot make a region: access 0x%x has unknown bits",
                       access);
    if ((access & NEEDS_LOCAL_WRITE) != 0 && (access & RP_ACCESS_LOCAL_WRITE) == 0)
        return rp_fail(RP_ERR_ACCESS,
                       "cannot make a region with remote %s but no local write; add "
                       "RP_ACCESS_LOCAL_WRITE",
                       (access & RP_ACCESS_REMOTE_WRITE) != 0 ? "write" : "atomic");
    if ((access & RP_ACCESS_BIND) != 0)
        RP__TRY(rp__device_check_cap(pd->object.device, RP_CAP_WINDOWS));
    if ((access & RP_ACCESS_ON_DEMAND) != 0)
        RP__TRY(rp__device_check_cap(pd->object.device, RP_CAP_ON_DEMAND));
    if (length == 0)
        return rp_fail(RP_ERR_INVALID, "cannot make a region of length 0; a request without data "
                                       "needs no region");
    /* Some adapters claim no limit at all, but rounding up to pages must not wrap. */
    const uint64_t limit = RP__MIN(info->max_mr_size, (uint64_t)PTRDIFF_MAX);
    if (length > limit)
        return rp_fail(RP_ERR_LIMIT, "cannot make a region of %s: %s allows up to %s",
                       rp__size_text(length).text, info->name, rp__size_text(limit).text);
    return RP_OK;
}

static rp_status start_region(struct rp__object *object)
{
    rp_mr *mr = RP__HANDLE(object, rp_mr);
    switch (mr->origin) {
    case RP__MR_ALLOCATED:
        return RP__OP(object->device, mr_alloc, mr);
    case RP__MR_REGISTERED:
        return RP__OP(object->device, mr_register, mr);
    case RP__MR_IMPORTED:
        return RP__OP(object->device, mr_import, mr, mr->core.fd);
    default:
        return RP__OP(object->device, mr_register_dmabuf, mr, mr->core.fd);
    }
}

/* `model` has every field but the object header and the keys. */
static rp_status create_region(rp_mr *model, rp_mr **mr)
{
    rp_device *device = model->pd->object.device;
    model->object = (struct rp__object){.device = device, .kind = RP__KIND_MR};
    if (rp__setting(RP__SETTING_RELAXED_ORDERING) != 0)
        model->access |= RP_ACCESS_RELAXED_ORDERING;
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model->object, start_region, &made));
    *mr = RP__HANDLE(made, rp_mr);
    RP_LOG(RP_LOG_MEM, "made %s at %p on %s: access 0x%x, lkey 0x%x", rp__object_name(made).text,
           (void *)(*mr)->data, device->info.name, (*mr)->access, (*mr)->lkey);
    return RP_OK;
}

static rp_status allocate_region(rp_pd *pd, size_t length, uint32_t access, rp_mr **mr)
{
    RP__TRY(check_region(pd, length, access, mr));
    rp_mr model = {.pd = pd, .origin = RP__MR_ALLOCATED, .access = access, .length = length};
    return create_region(&model, mr);
}

rp_status rp_mr_alloc(rp_pd *pd, size_t length, uint32_t access, rp_mr **mr)
{
    return RP__CONTROL(allocate_region(pd, length, access, mr));
}

static rp_status check_iova(uint64_t offset, size_t length, uint64_t iova)
{
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    if (iova % page != offset % page || length > UINT64_MAX - iova)
        return rp_fail(
            RP_ERR_INVALID,
            "cannot register %s at iova 0x%" PRIx64
            ": the range must not wrap, and must start as far into a page as its memory does",
            rp__size_text(length).text, iova);
    return RP_OK;
}

/* Makes a region on the caller's pages, by importing them if they are, or can be put, in a file. */
static rp_status claim_and_create(rp_mr *model, bool may_move, rp_mr **mr)
{
    const rp_device *device = model->pd->object.device;
    const bool reaches_private = (device->info.caps & RP_CAP_REMOTE_REGISTERED) != 0;
    struct rp__page_file file = {.fd = -1};
    if (may_move && (device->info.caps & RP_CAP_MR_IMPORT) != 0 &&
        (device->peers_map_imports || !reaches_private))
        RP__TRY(rp__pages_share(model->data, model->length, &file, &model->core.claim));
    if (file.fd >= 0) {
        model->origin = RP__MR_IMPORTED;
        model->in_place = true;
        model->core.fd = file.fd;
        model->file_offset = file.offset;
    } else if (reaches_private) {
        RP__TRY(rp__pages_pin(model->data, model->length, &model->core.claim));
    }
    const rp_status status = create_region(model, mr);
    rp__fd_close(&file.fd);
    if (status == RP_OK)
        return RP_OK;
    const struct rp__saved_error error = rp__save_error();
    rp__pages_release(model->core.claim);
    return rp_fail(status, "%s", error.text);
}

static rp_status register_region(rp_pd *pd, void *addr, size_t length, uint64_t iova,
                                 uint32_t access, rp_mr **mr)
{
    const bool may_move = (access & RP_ACCESS_MOVE_PAGES) != 0;
    access &= ~RP_ACCESS_MOVE_PAGES;
    RP__TRY(check_region(pd, length, access, mr));
    RP__REQUIRE(addr);
    if (iova != (uintptr_t)addr) {
        RP__TRY(check_iova((uintptr_t)addr, length, iova));
        RP__TRY(rp__device_check_cap(pd->object.device, RP_CAP_IOVA));
    }
    const struct rp__mapping_flaw flaw = rp__mapping_check(addr, length, access);
    const bool ask_driver = flaw.unreadable && pd->object.device->driver_judges_memory;
    if (flaw.what != NULL && !ask_driver)
        return rp_fail(RP_ERR_BAD_MEMORY, "cannot register %s at %p: the page at 0x%" PRIxPTR " %s",
                       rp__size_text(length).text, addr, flaw.at, flaw.what);
    rp_mr model = {.pd = pd,
                   .origin = RP__MR_REGISTERED,
                   .access = access,
                   .data = addr,
                   .addr = iova,
                   .length = length,
                   .cpu_unreadable = ask_driver};
    const rp_status status = claim_and_create(&model, may_move && !ask_driver, mr);
    if (status == RP_ERR_BAD_MEMORY && ask_driver)
        return rp_fail(status,
                       "cannot register %s at %p: the page at 0x%" PRIxPTR
                       " %s, and the driver of %s does not know it as a device's memory; for a "
                       "GPU's, load its peer-memory module or use rp_mr_register_dmabuf",
                       rp__size_text(length).text, addr, flaw.at, flaw.what,
                       pd->object.device->info.name);
    return status;
}

rp_status rp_mr_register(rp_pd *pd, void *addr, size_t length, uint32_t access, rp_mr **mr)
{
    return RP__CONTROL(register_region(pd, addr, length, (uintptr_t)addr, access, mr));
}

rp_status rp_mr_register_iova(rp_pd *pd, void *addr, size_t length, uint64_t iova, uint32_t access,
                              rp_mr **mr)
{
    return RP__CONTROL(register_region(pd, addr, length, iova, access, mr));
}

/* The seal is read first: only after it does the size mean anything. */
static rp_status map_sealed_file(int fd, rp_mr *model)
{
    const int seals = fcntl(fd, F_GET_SEALS);
    struct stat file;
    if (fstat(fd, &file) != 0)
        return rp__fail_errno(errno, "cannot import descriptor %d", fd);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0)
        return rp_fail(RP_ERR_BAD_MEMORY,
                       "cannot import descriptor %d: its file could shrink; make it with "
                       "memfd_create(MFD_ALLOW_SEALING) and add F_SEAL_SHRINK",
                       fd);
    const uint64_t size = (uint64_t)file.st_size;
    if (model->file_offset > size || model->length > size - model->file_offset)
        return rp_fail(
            RP_ERR_BAD_MEMORY,
            "cannot import %s at offset %" PRIu64 " of descriptor %d: its file has only %s",
            rp__size_text(model->length).text, model->file_offset, fd, rp__size_text(size).text);

    /* A file of huge pages is mapped and unmapped in those. */
    const uint64_t page = RP__MAX((uint64_t)file.st_blksize, (uint64_t)sysconf(_SC_PAGESIZE));
    const size_t lead = model->file_offset % page;
    const off_t start = (off_t)(model->file_offset - lead);
    const size_t length = rp__align_up(lead + model->length, page);
    uint8_t *data = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, start);
    if (data == MAP_FAILED && (errno == EACCES || errno == EPERM)) {
        if ((model->access & RP_ACCESS_LOCAL_WRITE) != 0)
            return rp_fail(RP_ERR_BAD_MEMORY,
                           "cannot import descriptor %d: it is read-only; leave out "
                           "RP_ACCESS_LOCAL_WRITE",
                           fd);
        data = mmap(NULL, length, PROT_READ, MAP_SHARED, fd, start);
    }
    if (data == MAP_FAILED)
        return rp__fail_errno(errno, "cannot map %s of descriptor %d", rp__size_text(length).text,
                              fd);
    model->data = data + lead;
    model->core.mapping = data;
    model->core.mapped_length = length;
    return RP_OK;
}

static rp_status import_region(rp_pd *pd, int fd, uint64_t offset, size_t length, uint64_t iova,
                               uint32_t access, rp_mr **mr)
{
    RP__TRY(check_region(pd, length, access, mr));
    RP__TRY(rp__device_check_cap(pd->object.device, RP_CAP_MR_IMPORT));
    if (iova != 0) {
        RP__TRY(check_iova(offset, length, iova));
        RP__TRY(rp__device_check_cap(pd->object.device, RP_CAP_IOVA));
    }
    rp_mr model = {.pd = pd,
                   .origin = RP__MR_IMPORTED,
                   .access = access,
                   .length = length,
                   .file_offset = offset,
                   .core.fd = fd};
    RP__TRY(map_sealed_file(fd, &model));
    model.addr = iova != 0 ? iova : (uintptr_t)model.data;
    const rp_status status = create_region(&model, mr);
    if (status != RP_OK)
        munmap(model.core.mapping, model.core.mapped_length);
    return status;
}

rp_status rp_mr_import(rp_pd *pd, int fd, uint64_t offset, size_t length, uint64_t iova,
                       uint32_t access, rp_mr **mr)
{
    return RP__CONTROL(import_region(pd, fd, offset, length, iova, access, mr));
}

static rp_status register_dmabuf(rp_pd *pd, int fd, uint64_t offset, size_t length, uint64_t iova,
                                 uint32_t access, rp_mr **mr)
{
    RP__TRY(check_region(pd, length, access, mr));
    RP__TRY(rp__device_check_cap(pd->object.device, RP_CAP_DMABUF));
    RP__TRY(check_iova(offset, length, iova));
    rp_mr model = {.pd = pd,
                   .origin = RP__MR_DMABUF,
                   .access = access,
                   .addr = iova,
                   .length = length,
                   .file_offset = offset,
                   .core.fd = fd,
                   .cpu_unreadable = true};
    return create_region(&model, mr);
}

rp_status rp_mr_register_dmabuf(rp_pd *pd, int fd, uint64_t offset, size_t length, uint64_t iova,
                                uint32_t access, rp_mr **mr)
{
    return RP__CONTROL(register_dmabuf(pd, fd, offset, length, iova, access, mr));
}

static rp_status destroy_region(struct rp__object *object)
{
    rp_mr *mr = RP__HANDLE(object, rp_mr);
    RP__TRY(RP__OP_IF_ANY(object->device, mr_destroy, mr));
    if (mr->core.mapping != NULL || mr->core.claim != NULL) {
        rp__device_unlock(object->device);
        if (mr->core.mapping != NULL)
            munmap(mr->core.mapping, mr->core.mapped_length);
        rp__pages_release(mr->core.claim);
        rp__device_relock(object->device);
    }
    RP_LOG(RP_LOG_MEM, "destroyed %s on %s", rp__object_name(object).text,
           object->device->info.name);
    return RP_OK;
}

rp_status rp_mr_destroy(rp_mr *mr)
{
    return RP__CONTROL(mr == NULL ? RP_OK : rp__object_destroy(&mr->object, destroy_region));
}

void *rp_mr_data(const rp_mr *mr)
{
    return mr != NULL ? mr->data : NULL;
}

uint64_t rp_mr_addr(const rp_mr *mr)
{
    return mr != NULL ? mr->addr : 0;
}

size_t rp_mr_length(const rp_mr *mr)
{
    return mr != NULL ? mr->length : 0;
}

uint32_t rp_mr_lkey(const rp_mr *mr)
{
    return mr != NULL ? mr->lkey : 0;
}

uint32_t rp_mr_rkey(const rp_mr *mr)
{
    return mr != NULL ? mr->rkey : 0;
}

rp_sge rp_mr_sge(const rp_mr *mr, size_t offset, uint32_t length)
{
    return mr != NULL ? (rp_sge){mr->addr + offset, length, mr->lkey} : (rp_sge){0};
}
