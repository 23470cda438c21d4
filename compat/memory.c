#include "memory.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | LAYER_REMOTE_RIGHTS)
#define KNOWN_ACCESS                                                           \
    (RIGHTS | IBV_ACCESS_MW_BIND | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | \
     IBV_ACCESS_OPTIONAL_RANGE)

_Static_assert((int)RP_ACCESS_REMOTE_ATOMIC == IBV_ACCESS_REMOTE_ATOMIC &&
                   RP_ACCESS_ON_DEMAND == IBV_ACCESS_ON_DEMAND &&
                   RP_ACCESS_RELAXED_ORDERING == IBV_ACCESS_RELAXED_ORDERING,
               "the library's access bits are those of verbs");

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context_handle)
{
    struct layer_context *context = LAYER_FIND(layer_context, context_handle, LAYER_CONTEXT);
    struct layer_pd *pd = context != NULL ? calloc(1, sizeof(*pd)) : NULL;
    if (pd == NULL)
        return NULL;
    pd->verbs.context = context_handle;
    if (layer_result(rp_pd_create(context->device->rp, &pd->rp)) == 0 &&
        layer_register(&pd->object, LAYER_PD, &pd->verbs, &context->children))
        return &pd->verbs;
    rp_pd_destroy(pd->rp);
    free(pd);
    return NULL;
}

int ibv_dealloc_pd(struct ibv_pd *pd_handle)
{
    struct layer_pd *pd = LAYER_FIND(layer_pd, pd_handle, LAYER_PD);
    const int error = pd != NULL ? layer_result(rp_pd_destroy(pd->rp)) : EINVAL;
    if (error == 0)
        layer_retire(&pd->object);
    return error;
}

/* The memory of a region: an address, or a range of a dma-buf. */
struct range {
    void *addr;
    size_t length;
    uint64_t iova;
    int dmabuf_fd; /* -1 for ordinary memory */
    uint64_t dmabuf_offset;
};

static rp_status register_memory(rp_pd *pd, struct range range, uint32_t access, rp_mr **mr)
{
    return range.iova == (uintptr_t)range.addr
               ? rp_mr_register(pd, range.addr, range.length, access, mr)
               : rp_mr_register_iova(pd, range.addr, range.length, range.iova, access, mr);
}

static int register_range(const struct layer_pd *pd, struct range range, unsigned access,
                          rp_mr **mr)
{
    static uint8_t placeholder;
    const struct layer_device *device = layer_context_of(pd->verbs.context)->device;
    uint32_t bits = access & (RIGHTS | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_RELAXED_ORDERING);
    if ((access & ~(unsigned)KNOWN_ACCESS) != 0)
        return layer_refuse(EINVAL, "the access flags 0x%x include unknown ones", access);
    if ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0 &&
        (access & IBV_ACCESS_LOCAL_WRITE) == 0)
        return layer_refuse(EINVAL, "remote write and atomic access need local write too");
    if (!layer_has(device, RP_CAP_ATOMIC))
        bits &= ~(uint32_t)RP_ACCESS_REMOTE_ATOMIC;
    if (layer_has(device, RP_CAP_WINDOWS) && (access & IBV_ACCESS_MW_BIND) != 0)
        bits |= RP_ACCESS_BIND;
    if (range.dmabuf_fd >= 0)
        return layer_result(rp_mr_register_dmabuf(pd->rp, range.dmabuf_fd, range.dmabuf_offset,
                                                  range.length, range.iova, bits, mr));
    /* An empty region only needs keys that give access to nothing. */
    if (range.length == 0)
        return layer_result(rp_mr_register(pd->rp, &placeholder, 1, 0, mr));
    /* Where peers cannot reach ordinary memory its pages must move. Elsewhere that is only faster.
     */
    if ((bits & LAYER_REMOTE_RIGHTS) != 0 && !layer_has(device, RP_CAP_REMOTE_REGISTERED))
        return layer_result(register_memory(pd->rp, range, bits | RP_ACCESS_MOVE_PAGES, mr));
    if (device->moves_pages) {
        if (register_memory(pd->rp, range, bits | RP_ACCESS_MOVE_PAGES, mr) == RP_OK)
            return 0;
        RP_LOG(RP_LOG_PERF, "a region's pages stay where they are: %s", rp_last_error());
    }
    return layer_result(register_memory(pd->rp, range, bits, mr));
}

static void describe(struct layer_mr *mr, struct ibv_pd *pd, struct range range, unsigned access)
{
    mr->access = access;
    mr->verbs = (struct ibv_mr){.context = pd->context,
                                .pd = pd,
                                .addr = range.addr,
                                .length = range.length,
                                .lkey = rp_mr_lkey(mr->rp),
                                .rkey = rp_mr_rkey(mr->rp)};
}

static struct ibv_mr *create_region(struct ibv_pd *handle, struct range range, unsigned access)
{
    const struct layer_pd *pd = LAYER_FIND(layer_pd, handle, LAYER_PD);
    struct layer_mr *mr = pd != NULL ? calloc(1, sizeof(*mr)) : NULL;
    if (mr == NULL)
        return NULL;
    if (register_range(pd, range, access, &mr->rp) == 0) {
        describe(mr, handle, range, access);
        if (layer_register(&mr->object, LAYER_MR, &mr->verbs,
                           &layer_context_of(handle->context)->children))
            return &mr->verbs;
        rp_mr_destroy(mr->rp);
    }
    free(mr);
    return NULL;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access)
{
    const uint64_t first = (access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : iova;
    return create_region(pd, (struct range){addr, length, first, -1, 0},
                         access & ~(unsigned)IBV_ACCESS_ZERO_BASED);
}

struct ibv_mr *(ibv_reg_mr_iova)(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                 int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, iova, (unsigned)access);
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    const struct layer_pd *known = LAYER_FIND(layer_pd, pd, LAYER_PD);
    if (known != NULL && fd < 0) {
        /* Programs probe for support with no descriptor, and tell these two errors apart. */
        const uint64_t caps = layer_context_of(pd->context)->device->info.caps;
        errno = (caps & RP_CAP_DMABUF) != 0 ? EBADF : EOPNOTSUPP;
        return NULL;
    }
    return create_region(pd, (struct range){NULL, length, iova, fd, offset}, (unsigned)access);
}

/* Newer releases let the provider allocate a buffer. Ordinary memory serves, and its address is its
 * handle. Only the assembler gets the names, since older headers lack them and their types. */
void *buffer_alloc(struct ibv_pd *pd, size_t size, void **buffer) __asm__("ibv_alloc_buf");
void buffer_free(void *buffer) __asm__("ibv_free_buf");
struct ibv_mr *buffer_register(struct ibv_pd *pd, void *buffer, void *addr, size_t length,
                               int access) __asm__("ibv_reg_buf_mr");

void *buffer_alloc(struct ibv_pd *pd, size_t size, void **buffer)
{
    if (layer_find(buffer != NULL ? pd : NULL, LAYER_PD) == NULL ||
        layer_minus_one(posix_memalign(buffer, (size_t)sysconf(_SC_PAGESIZE), size)) != 0)
        return NULL;
    return memset(*buffer, 0, size);
}

void buffer_free(void *buffer)
{
    free(buffer);
}

struct ibv_mr *buffer_register(struct ibv_pd *pd, void *buffer, void *addr, size_t length,
                               int access)
{
    (void)buffer;
    return (ibv_reg_mr)(pd, addr, length, access);
}

/* The new region is made before the old one goes, so a failure leaves the old one usable. */
int ibv_rereg_mr(struct ibv_mr *mr_handle, int flags, struct ibv_pd *new_pd, void *addr,
                 size_t length, int new_access)
{
    struct layer_mr *mr = LAYER_FIND(layer_mr, mr_handle, LAYER_MR);
    if (mr == NULL || flags == 0 || (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) != 0) {
        errno = EINVAL;
        return IBV_REREG_MR_ERR_INPUT;
    }
    const bool moves = (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
    const unsigned access =
        (flags & IBV_REREG_MR_CHANGE_ACCESS) != 0 ? (unsigned)new_access : mr->access;
    struct layer_pd *pd = LAYER_FIND(
        layer_pd, (flags & IBV_REREG_MR_CHANGE_PD) != 0 ? new_pd : mr_handle->pd, LAYER_PD);
    const struct range range = {moves ? addr : mr_handle->addr, moves ? length : mr_handle->length,
                                moves ? (uintptr_t)addr : rp_mr_addr(mr->rp), -1, 0};
    rp_mr *fresh = NULL;
    if (pd == NULL || register_range(pd, range, access, &fresh) != 0)
        return IBV_REREG_MR_ERR_INPUT;
    if (layer_result(rp_mr_destroy(mr->rp)) != 0) {
        rp_mr_destroy(fresh);
        return IBV_REREG_MR_ERR_CMD;
    }
    mr->rp = fresh;
    describe(mr, &pd->verbs, range, access);
    return 0;
}

int ibv_dereg_mr(struct ibv_mr *mr_handle)
{
    struct layer_mr *mr = LAYER_FIND(layer_mr, mr_handle, LAYER_MR);
    const int error = mr != NULL ? layer_result(rp_mr_destroy(mr->rp)) : EINVAL;
    if (error == 0)
        layer_retire(&mr->object);
    return error;
}

struct ibv_mw *layer_alloc_mw(struct ibv_pd *handle, enum ibv_mw_type type)
{
    const struct layer_pd *pd = LAYER_FIND(layer_pd, handle, LAYER_PD);
    struct layer_mw *mw = pd != NULL ? calloc(1, sizeof(*mw)) : NULL;
    if (mw == NULL)
        return NULL;
    if (layer_result(rp_mw_create(pd->rp, (rp_mw_type)type, &mw->rp)) == 0) {
        mw->verbs = (struct ibv_mw){
            .context = handle->context, .pd = handle, .rkey = rp_mw_rkey(mw->rp), .type = type};
        if (layer_register(&mw->object, LAYER_MW, &mw->verbs,
                           &layer_context_of(handle->context)->children))
            return &mw->verbs;
        rp_mw_destroy(mw->rp);
    }
    free(mw);
    return NULL;
}

int layer_dealloc_mw(struct ibv_mw *handle)
{
    struct layer_mw *mw = LAYER_FIND(layer_mw, handle, LAYER_MW);
    const int error = mw != NULL ? layer_result(rp_mw_destroy(mw->rp)) : EINVAL;
    if (error == 0)
        layer_retire(&mw->object);
    return error;
}

int layer_ah_attr_to(const struct layer_device *device, const struct ibv_ah_attr *from,
                     rp_ah_attr *to)
{
    rp_port_info port = {.size = sizeof(port)};
    const rp_status status = rp_port_query(device->rp, 0, &port);
    if (status != RP_OK)
        return layer_failed(status);
    if (from->port_num != LAYER_PORT)
        return layer_refuse(EINVAL, "the address names port %u; the only port is 1",
                            from->port_num);
    if (!from->is_global && port.lid == 0)
        return layer_refuse(EINVAL, "the port has no LID, so an address needs is_global and a GID");
    if (from->is_global && from->grh.sgid_index >= port.gid_count)
        return layer_refuse(EINVAL, "the address names GID %u, and the port has %u",
                            from->grh.sgid_index, port.gid_count);
    *to = (rp_ah_attr){.size = sizeof(*to), .lid = from->dlid, .service_level = from->sl};
    if (from->is_global) {
        memcpy(&to->gid, &from->grh.dgid, sizeof(to->gid));
        to->traffic_class = from->grh.traffic_class;
        to->hop_limit = from->grh.hop_limit;
        to->flow_label = from->grh.flow_label & 0xfffff;
    }
    return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd_handle, struct ibv_ah_attr *attr)
{
    const struct layer_pd *pd = LAYER_FIND(layer_pd, attr != NULL ? pd_handle : NULL, LAYER_PD);
    struct layer_ah *ah = pd != NULL ? calloc(1, sizeof(*ah)) : NULL;
    rp_ah_attr address;
    if (ah == NULL)
        return NULL;
    struct layer_context *context = layer_context_of(pd_handle->context);
    ah->verbs = (struct ibv_ah){.context = pd_handle->context, .pd = pd_handle};
    if (layer_ah_attr_to(context->device, attr, &address) == 0 &&
        layer_result(rp_ah_create(pd->rp, &address, &ah->rp)) == 0 &&
        layer_register(&ah->object, LAYER_AH, &ah->verbs, &context->children))
        return &ah->verbs;
    rp_ah_destroy(ah->rp);
    free(ah);
    return NULL;
}

int ibv_destroy_ah(struct ibv_ah *ah_handle)
{
    struct layer_ah *ah = LAYER_FIND(layer_ah, ah_handle, LAYER_AH);
    const int error = ah != NULL ? layer_result(rp_ah_destroy(ah->rp)) : EINVAL;
    if (error == 0)
        layer_retire(&ah->object);
    return error;
}

int ibv_init_ah_from_wc(struct ibv_context *context_handle, uint8_t port, struct ibv_wc *wc,
                        struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
    const struct layer_context *context = LAYER_FIND(layer_context, context_handle, LAYER_CONTEXT);
    if (context == NULL || port != LAYER_PORT || wc == NULL || attr == NULL)
        return layer_minus_one(EINVAL);
    if ((wc->wc_flags & IBV_WC_GRH) == 0) {
        *attr = (struct ibv_ah_attr){.dlid = wc->slid, .sl = wc->sl, .port_num = port};
        return 0;
    }
    const rp_wc arrival = {.opcode = RP_WC_RECV,
                           .flags = RP_WC_HAS_GRH,
                           .source_lid = wc->slid,
                           .service_level = wc->sl};
    rp_ah_attr address = {.size = sizeof(address)};
    rp_ah *reply;
    const rp_status status =
        rp_ah_create_reply(context->device->pd, &arrival, (const uint8_t *)grh, 0, &reply);
    if (status != RP_OK)
        return layer_minus_one(layer_failed(status));
    rp_ah_query(reply, &address);
    rp_ah_destroy(reply);
    layer_ah_attr_from(&address, attr);
    return 0;
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
                                     uint8_t port)
{
    struct ibv_ah_attr attr = {0};
    if (layer_find(pd, LAYER_PD) == NULL ||
        ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr) != 0)
        return NULL;
    return ibv_create_ah(pd, &attr);
}
