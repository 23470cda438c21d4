/* PDs, memory that the daemon shares with a client, and the regions bound to it. */
#include <fcntl.h>
#include <inttypes.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "proxy/server/handlers.h"

#define TMPFS_MAGIC 0x01021994 /* from <linux/magic.h>, which a musl system may lack */
/* Keeps rounding to pages from overflowing; quotas refuse far less. */
#define MEMORY_SIZE_MAX (UINT64_C(1) << 60)
/* Each further region on the same memory is mapped and pinned again, for this part of its length.
 */
#define REBINDING_SHARE 64
#define REMOTE_ACCESS (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_ATOMIC)

rp_status rp__serve_pd_create(struct rp__session *session, struct served_object *object,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)call;
    RP__TRY(rp__object_add(session, RP__PROXY_PD, 0, &reply->handle, &object));
    return rp_pd_create(session->device, &object->pd);
}

rp_status rp__memory_share(struct rp__session *session, struct shared_memory *memory, size_t size,
                           struct rp__proxy_reply *reply)
{
    struct rp__link_ticket ticket;
    RP__TRY(rp__segment_create("rdmaproxy", size, &memory->segment));
    RP__TRY(session->socket->link->memory->share(session->socket, &memory->segment, &ticket));
    memory->shared = true;
    memory->token = ticket.token;
    reply->token = ticket.token;
    reply->has_descriptor = ticket.fd >= 0;
    session->reply_fd = ticket.fd;
    return RP_OK;
}

void rp__memory_free(struct rp__session *session, struct shared_memory *memory)
{
    if (memory->shared)
        session->socket->link->memory->unshare(session->socket, memory->token,
                                               memory->segment.size);
    if (memory->segment.base != NULL)
        rp__segment_destroy(&memory->segment);
    else if (memory->segment.fd >= 0)
        close(memory->segment.fd);
    *memory = (struct shared_memory){.segment.fd = -1};
}

static rp_status add_memory(struct rp__session *session, uint64_t size, uint32_t *handle,
                            struct served_object **memory)
{
    if (size == 0 || size > MEMORY_SIZE_MAX) {
        rp_fail(RP_ERR_LIMIT, "cannot share %" PRIu64 " bytes of memory", size);
        return RP_ERR_LIMIT;
    }
    const uint64_t pages = rp__align_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    RP__TRY(rp__object_add(session, RP__PROXY_MEMORY, pages, handle, memory));
    (*memory)->memory.segment.fd = -1;
    return RP_OK;
}

rp_status rp__serve_memory_create(struct rp__session *session, struct served_object *object,
                                  const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    RP__TRY(add_memory(session, call->memory_size, &reply->handle, &object));
    return rp__memory_share(session, &object->memory, call->memory_size, reply);
}

/* Regions may cover `size` bytes from `start`. rp_mr_import() checks the file's seals and length.
 */
static rp_status adopt(struct rp__session *session, int fd, uint64_t start, uint64_t size,
                       uint32_t *handle)
{
    /* Touching a hole in a huge-page file raises SIGBUS once the system has no such pages left. */
    struct statfs filesystem;
    /* Seals first: asking a remote filesystem about itself could block for good. */
    if (fcntl(fd, F_GET_SEALS) < 0 || fstatfs(fd, &filesystem) != 0 ||
        filesystem.f_type != TMPFS_MAGIC) {
        rp_fail(RP_ERR_BAD_MEMORY, "the proxy imports only ordinary memfds, not MFD_HUGETLB");
        return RP_ERR_BAD_MEMORY;
    }
    if (start > MEMORY_SIZE_MAX)
        return rp_fail(RP_ERR_LIMIT, "cannot share memory at offset %" PRIu64 " of a file", start);
    struct served_object *memory = NULL;
    RP__TRY(add_memory(session, size, handle, &memory));
    memory->memory.segment = (struct rp__segment){.size = size, .fd = fd, .start = start};
    return RP_OK;
}

rp_status rp__serve_memory_adopt(struct rp__session *session, struct served_object *object,
                                 const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)object;
    const int fd = rp__wire_take_fd(&session->wire);
    if (fd < 0)
        return rp_fail(RP_ERR_INVALID, "the memory's descriptor did not arrive");
    const rp_status status = adopt(session, fd, session->revision != 0 ? call->memory_start : 0,
                                   call->memory_size, &reply->handle);
    if (status != RP_OK)
        close(fd);
    return status;
}

/* Only peers need the device to know the client's address, since the daemon translates SGEs. Where
 * the device ignores an iova, they must use the daemon's address, and the client is told it. */
static rp_status import(const struct rp__session *session, rp_pd *pd,
                        const struct rp__segment *file, const struct rp__proxy_call *call,
                        struct served_mr *mr)
{
    const bool remote = (call->mr.access & REMOTE_ACCESS) != 0;
    const bool has_iova = (session->caps & RP_CAP_IOVA) != 0;
    if (remote && !has_iova && session->revision == 0)
        return rp_fail(
            RP_ERR_UNSUPPORTED,
            "cannot give a region remote rights: %s ignores the iova, and this "
            "program's library is too old to work without one; link it with the daemon's release",
            session->device_name);
    const rp_status status =
        rp_mr_import(pd, file->fd, file->start + call->mr.offset, call->mr.length,
                     remote && has_iova ? call->mr.iova : 0, call->mr.access, &mr->real);
    mr->length = call->mr.length;
    mr->iova = call->mr.iova;
    mr->real_addr = rp_mr_addr(mr->real);
    mr->remote_addr = remote ? mr->real_addr : mr->iova;
    mr->real_lkey = rp_mr_lkey(mr->real);
    return status;
}

rp_status rp__serve_mr_create(struct rp__session *session, struct served_object *pd,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    struct served_object *memory = rp__find(session, RP__PROXY_MEMORY, call->mr.memory);
    if (memory == NULL)
        return RP_ERR_INVALID;
    const struct rp__segment *segment = &memory->memory.segment;
    /* An iova of 0 would make the daemon's own address the region's. */
    if (call->mr.iova == 0 || call->mr.offset > segment->size ||
        call->mr.length > segment->size - call->mr.offset)
        return rp_fail(RP_ERR_INVALID, "a region has no address, or lies outside its memory");
    struct served_object *region = NULL;
    const uint64_t bytes = memory->memory.regions != 0 ? call->mr.length / REBINDING_SHARE : 0;
    RP__TRY(rp__object_add(session, RP__PROXY_MR, bytes, &reply->handle, &region));
    RP__TRY(import(session, pd->pd, segment, call, &region->mr));
    region->mr.memory = memory;
    memory->memory.regions++;
    reply->mr.lkey = region->handle;
    reply->mr.rkey = rp_mr_rkey(region->mr.real);
    reply->mr.remote_addr = region->mr.remote_addr;
    return RP_OK;
}
