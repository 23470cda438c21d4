#include "ib/loader.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

struct ib_symbol {
    const char *name; /* null at the end of a list */
    size_t offset;    /* in struct rp__rdma */
};

struct rp__rdma rp__rdma;

/* Empty once the library has been loaded. */
static char verbs_problem[RP_TEXT_MAX];
static char cm_problem[RP_TEXT_MAX];

/* dlsym() gives a symbol's default version, which is the one that the headers declare. Looking in
 * the library's own handle passes over any preloaded library with the same calls. */
static void load(const char *file, const struct ib_symbol *symbols, char problem[RP_TEXT_MAX])
{
    void *library = dlopen(file, RTLD_NOW);
    if (library == NULL) {
        snprintf(problem, RP_TEXT_MAX, "%s cannot be loaded; install rdma-core (%s)", file,
                 dlerror());
        return;
    }
    for (const struct ib_symbol *symbol = symbols; symbol->name != NULL; symbol++) {
        void *address = dlsym(library, symbol->name);
        if (address == NULL)
            snprintf(problem, RP_TEXT_MAX, "%s lacks %s; install rdma-core 35 or later", file,
                     symbol->name);
        memcpy((char *)&rp__rdma + symbol->offset, &address, sizeof address);
    }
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

int rp__ib_query_port(struct ibv_context *context, uint32_t port, struct ibv_port_attr *attr)
{
    /* The exported call fills in only the fields of the first release. */
    *attr = (struct ibv_port_attr){0};
    const struct verbs_context *extended = verbs_get_ctx_op(context, query_port);
    if (extended != NULL)
        return extended->query_port(context, (uint8_t)port, attr, sizeof *attr);
    return rp__rdma.ibv_query_port(context, (uint8_t)port, (struct _compat_ibv_port_attr *)attr);
}
