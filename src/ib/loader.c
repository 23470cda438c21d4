#include "ib/loader.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"

struct ib_symbol {
    const char *name; /* null at the end of a list */
    size_t offset;    /* in struct rp__rdma */
};

struct rp__rdma rp__rdma;

/* Empty once the library has been loaded. */
static char verbs_problem[RP_TEXT_MAX];
static char cm_problem[RP_TEXT_MAX];
static bool cm_is_private;

/* Stores a function's address in `*pointer`. dlsym() gives its default version, which is the one
 * that the headers declare, and passes over a preloaded library with the same calls. */
static bool find(void *library, const char *name, void *pointer)
{
    void *address = dlsym(library, name);
    memcpy(pointer, &address, sizeof address);
    return address != NULL;
}

static void load(const char *file, const struct ib_symbol *symbols, char problem[RP_TEXT_MAX])
{
    void *library = dlopen(file, RTLD_NOW);
    if (library == NULL) {
        snprintf(problem, RP_TEXT_MAX, "%s cannot be loaded; install rdma-core (%s)", file,
                 dlerror());
        return;
    }
    for (const struct ib_symbol *symbol = symbols; symbol->name != NULL; symbol++)
        if (!find(library, symbol->name, (char *)&rp__rdma + symbol->offset))
            snprintf(problem, RP_TEXT_MAX, "%s lacks %s; install rdma-core 35 or later", file,
                     symbol->name);
}

#define SYMBOL(name) {#name, offsetof(struct rp__rdma, name)},

static void load_verbs(void)
{
    static const struct ib_symbol symbols[] = {IB_VERBS_CALLS(SYMBOL){NULL, 0}};
    load("libibverbs.so.1", symbols, verbs_problem);
}

static void load_cm(void)
{
    static const struct ib_symbol symbols[] = {IB_CM_CALLS(SYMBOL){NULL, 0}};
    cm_is_private = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_NOLOAD) == NULL;
    load("librdmacm.so.1", symbols, cm_problem);
}

rp_status rp__ib_load_verbs(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_verbs);
    return verbs_problem[0] == '\0' ? RP_OK : rp_fail(RP_ERR_NO_DEVICE, "%s", verbs_problem);
}

rp_status rp__ib_load_cm(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const rp_status status = rp__ib_load_verbs();
    if (status != RP_OK)
        return status;
    pthread_once(&once, load_cm);
    return cm_problem[0] == '\0' ? RP_OK : rp_fail(RP_ERR_UNSUPPORTED, "%s", cm_problem);
}

bool rp__ib_cm_is_private(void)
{
    return cm_is_private;
}

/* Reading and writing an O_PATH descriptor fail with EBADF, as they do on a closed one. */
struct ib_stdio_placeholders rp__ib_hold_stdio(void)
{
    struct ib_stdio_placeholders held = {{-1, -1, -1}};
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            held.fds[fd] = open("/", O_PATH | O_CLOEXEC);
    return held;
}

void rp__ib_release_stdio(struct ib_stdio_placeholders *held)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        rp__fd_close(&held->fds[fd]);
}

/* libmlx5 is the provider itself, so libibverbs has loaded it if the device is mlx5's. */
ib_mlx5_create_qp_fn *rp__ib_mlx5_create_qp(struct ibv_device *device)
{
    void *library = dlopen("libmlx5.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (library == NULL)
        return NULL;
    __typeof__(mlx5dv_is_supported) *is_supported = NULL;
    ib_mlx5_create_qp_fn *create_qp = NULL;
    find(library, "mlx5dv_is_supported", &is_supported);
    find(library, "mlx5dv_create_qp", &create_qp);
    dlclose(library);
    return is_supported != NULL && is_supported(device) ? create_qp : NULL;
}

int rp__ib_query_port(struct ibv_context *context, uint32_t port, struct ibv_port_attr *attr,
                      uint32_t *speed)
{
    /* Newer headers end the struct with active_speed_ex. The library fills in as much as it has. */
    union {
        struct ibv_port_attr attr;
        struct {
            uint8_t older[offsetof(struct ibv_port_attr, port_cap_flags2) + sizeof(uint16_t)];
            uint32_t active_speed_ex;
        };
    } all;
    memset(&all, 0, sizeof all);
    const struct verbs_context *extended = __extension__ verbs_get_ctx_op(context, query_port);
    const int result = extended != NULL
                           ? extended->query_port(context, (uint8_t)port, &all.attr, sizeof all)
                           : rp__rdma.ibv_query_port(context, (uint8_t)port,
                                                     (struct _compat_ibv_port_attr *)&all.attr);
    *attr = all.attr;
    if (speed != NULL)
        *speed = all.active_speed_ex != 0 ? all.active_speed_ex : attr->active_speed;
    return result;
}

int rp__ib_query_device(struct ibv_context *context, struct ibv_device_attr_ex *attr)
{
    memset(attr, 0, sizeof *attr);
    const struct verbs_context *extended = __extension__ verbs_get_ctx_op(context, query_device_ex);
    if (extended != NULL && extended->query_device_ex(context, NULL, attr, sizeof *attr) == 0)
        return 0;
    return rp__rdma.ibv_query_device(context, &attr->orig_attr);
}
