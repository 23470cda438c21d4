/* The libc calls that the layer intercepts. Each passes on everything but a few fixed names.
 *
 * dlopen() of libibverbs or librdmacm gives the layer, for programs that look their symbols up on a
 * handle. stat() and access() show the device's node, since UCX skips a device that has none. */
#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device.h"

#define DEVICE_NODE "/dev/infiniband/" LAYER_DEVICE_NAME
#define ANY_CHARACTER_DEVICE "/dev/null"

/* The names are given to the assembler only, since libc's headers may declare, rename or inline
 * them in their own ways. */
void *hook_dlopen(const char *name, int flags) __asm__("dlopen");
int hook_access(const char *path, int mode) __asm__("access");
int hook_stat(const char *path, struct stat *status) __asm__("stat");
int hook_stat64(const char *path, struct stat *status) __asm__("stat64");
int hook_xstat(int version, const char *path, struct stat *status) __asm__("__xstat");
int hook_xstat64(int version, const char *path, struct stat *status) __asm__("__xstat64");

typedef void *dlopen_function(const char *name, int flags);

static RP__NOINLINE dlopen_function *next_dlopen(void)
{
    const union {
        void *address;
        dlopen_function *function;
    } next = {dlsym(RTLD_NEXT, "dlopen")};
    return next.function;
}

/* Kept out of line, because a local whose address is taken would prevent hook_dlopen's tail call.
 */
static RP__NOINLINE const char *library_for(const char *name)
{
    static const char anchor;
    const char *slash = name != NULL ? strrchr(name, '/') : NULL;
    const char *file = slash != NULL ? slash + 1 : name;
    Dl_info layer;
    if (file == NULL || (strncmp(file, "libibverbs.so", strlen("libibverbs.so")) != 0 &&
                         strncmp(file, "librdmacm.so", strlen("librdmacm.so")) != 0))
        return name;
    if (layer_is_opening())
        return "libibverbs, which a program under `rdmaproxy run` cannot reach";
    return dladdr(&anchor, &layer) != 0 ? layer.dli_fname : name;
}

/* dlopen() searches the RUNPATH of the object that its return address lies in, so this must end in
 * a tail call. */
void *hook_dlopen(const char *name, int flags)
{
    return next_dlopen()(library_for(name), flags);
}

static const char *path_for(const char *path)
{
    return path != NULL && strcmp(path, DEVICE_NODE) == 0 ? ANY_CHARACTER_DEVICE : path;
}

int hook_access(const char *path, int mode)
{
    return faccessat(AT_FDCWD, path_for(path), mode, 0);
}

/* A 64-bit system has one struct stat, so its four names all mean the same call. */
int hook_stat(const char *path, struct stat *status)
{
    return fstatat(AT_FDCWD, path_for(path), status, 0);
}

int hook_stat64(const char *path, struct stat *status)
{
    return hook_stat(path, status);
}

/* Programs built against a glibc before 2.33 call these two instead. */
int hook_xstat(int version, const char *path, struct stat *status)
{
    (void)version;
    return hook_stat(path, status);
}

int hook_xstat64(int version, const char *path, struct stat *status)
{
    return hook_xstat(version, path, status);
}
