#include "scif/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

#define SONAME "libscif.so.0"
#define SYMBOL_ROW(result, name, parameters) \
    {"scif_" #name, offsetof(struct rp__scif_library, scif_##name)},

_Static_assert(sizeof(off_t) == sizeof(int64_t), "SCIF offsets have 64 bits");

struct rp__scif_library rp__scif;

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static char load_problem[RP_TEXT_MAX];

static void load(void)
{
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {RP__SCIF_CALLS(SYMBOL_ROW)};

    void *library = dlopen(SONAME, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        snprintf(
            load_problem, sizeof(load_problem),
            "the SCIF library is missing (%s); install Intel MPSS, or add the folder of " SONAME
            " to LD_LIBRARY_PATH",
            dlerror());
        return;
    }
    for (size_t i = 0; i < RP__COUNT(symbols); i++) {
        const void *function = dlsym(library, symbols[i].name);
        if (function == NULL) {
            snprintf(load_problem, sizeof(load_problem),
                     SONAME " has no function %s; install the library of MPSS 3 or 4",
                     symbols[i].name);
            dlclose(library);
            return;
        }
        memcpy((char *)&rp__scif + symbols[i].offset, &function, sizeof(function));
    }
}

rp_status rp__scif_load(void)
{
    pthread_once(&load_once, load);
    return load_problem[0] == '\0' ? RP_OK : rp__fail_static(RP_ERR_NO_DEVICE, load_problem);
}

rp_status rp__scif_fail_driver(int error)
{
    switch (error) {
    case ENOENT:
    case ENODEV:
        return rp_fail(RP_ERR_NO_DEVICE, "the SCIF driver is missing: " SONAME
                                         " finds no /dev/mic/scif or /dev/scif; "
                                         "load the `mic` or `scif` module");
    case EACCES:
    case EPERM:
        return rp_fail(RP_ERR_PERMISSION,
                       "cannot open the SCIF device node: permission denied; give "
                       "/dev/mic/scif or /dev/scif mode 0666 in a udev rule");
    case ENXIO:
    case ENOTTY:
        return rp_fail(RP_ERR_NO_DEVICE, "the SCIF driver and " SONAME " are of different "
                                         "releases; install both from one MPSS");
    default:
        return rp__fail_errno(error, "cannot open a SCIF endpoint");
    }
}
