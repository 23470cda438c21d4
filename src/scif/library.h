/* libscif.so.0, bound at run time. The declarations follow its user-space ABI, which MPSS 3 and
 * MPSS 4 share; the kernel's header of the same name describes another. The table of
 * functions is written once, under pthread_once(). */
#ifndef RP_SCIF_LIBRARY_H
#define RP_SCIF_LIBRARY_H

#include <sys/types.h>

#include <rdmaproxy/status.h>

#define SCIF_PROT_READ 1
#define SCIF_PROT_WRITE 2
#define SCIF_FENCE_INIT_SELF 1
#define SCIF_RMA_USECPU 1
#define SCIF_ADMIN_PORT_END 1024

struct scif_port_id {
    uint16_t node;
    uint16_t port;
};

/* An endpoint is a file descriptor. Failure is -1, in whatever type, and errno. */
#define RP__SCIF_CALLS(X)                                                                         \
    X(int, open, (void))                                                                          \
    X(int, close, (int endpoint))                                                                 \
    X(int, bind, (int endpoint, uint16_t port))                                                   \
    X(int, listen, (int endpoint, int backlog))                                                   \
    X(int, connect, (int endpoint, struct scif_port_id *peer))                                    \
    X(int, accept, (int endpoint, struct scif_port_id *peer, int *accepted, int flags))           \
    X(int, send, (int endpoint, void *bytes, int length, int flags))                              \
    X(int, recv, (int endpoint, void *bytes, int length, int flags))                              \
    X(off_t, register, (int endpoint, void *addr, size_t length, off_t at, int prot, int flags))  \
    X(int, unregister, (int endpoint, off_t offset, size_t length))                               \
    X(void *, mmap, (void *addr, size_t length, int prot, int flags, int endpoint, off_t offset)) \
    X(int, munmap, (void *addr, size_t length))                                                   \
    X(int, vreadfrom, (int endpoint, void *addr, size_t length, off_t offset, int flags))         \
    X(int, vwriteto, (int endpoint, void *addr, size_t length, off_t offset, int flags))          \
    X(int, fence_mark, (int endpoint, int flags, int *mark))                                      \
    X(int, fence_wait, (int endpoint, int mark))                                                  \
    X(int, get_nodeIDs, (uint16_t * nodes, int length, uint16_t *self))

#define RP__SCIF_POINTER(result, name, parameters) result(*scif_##name) parameters;

struct rp__scif_library {
    RP__SCIF_CALLS(RP__SCIF_POINTER)
};

/* Valid once rp__scif_load() has succeeded; the library is never unloaded. */
extern struct rp__scif_library rp__scif;

/* Thread-safe. Errors: RP_ERR_NO_DEVICE, saying what is missing. */
rp_status rp__scif_load(void);
/* For an errno value from scif_open or scif_get_nodeIDs. */
rp_status rp__scif_fail_driver(int error);

#endif
