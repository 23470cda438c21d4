/* The names of sockets, and the files behind them when `shm_dir` is set. Processes take turns to
 * change that folder by locking it with flock(). */
#include "shm/shm.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "config/settings.h"

#define FOLDER_LOCK_TRIES 200

rp_status rp__shm_name_of_path(const char *path, struct shm_name *name)
{
    *name = (struct shm_name){.address.sun_family = AF_UNIX, .length = sizeof name->address};
    const size_t length = strlen(path);
    if (length == 0 || length >= sizeof name->address.sun_path)
        return rp_fail(RP_ERR_BAD_ADDRESS,
                       "cannot use the socket \"%s\": a socket's path has 1 to %zu bytes; choose "
                       "a shorter folder",
                       path, sizeof name->address.sun_path - 1);
    memcpy(name->address.sun_path, path, length);
    return RP_OK;
}

rp_status rp__shm_name_in_fabric(const char *fabric, const char *leaf, struct shm_name *name)
{
    char folder[PATH_MAX];
    char path[PATH_MAX + 2 * RP_NAME_MAX];
    rp__setting_text(RP__SETTING_SHM_DIR, folder, sizeof folder);
    const bool abstract = folder[0] == '\0';
    snprintf(path, sizeof path, "%s/%s.%s", abstract ? "@rdmaproxy" : folder, fabric, leaf);
    const rp_status status = rp__shm_name_of_path(path, name);
    if (status == RP_OK && abstract) {
        name->address.sun_path[0] = '\0';
        name->length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(path));
    }
    return status;
}

/* Connects a datagram socket, which disturbs no listener. Returns 0 or an errno value. */
static int probe_name(const struct shm_name *name)
{
    const int probe = rp__fd_adopt(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (probe < 0)
        return errno;
    const int error =
        connect(probe, (const struct sockaddr *)&name->address, name->length) == 0 ? 0 : errno;
    close(probe);
    return error;
}

bool rp__shm_is_bound(const struct shm_name *name)
{
    const int error = probe_name(name);
    return error == 0 || error == EPROTOTYPE || error == EACCES;
}

static bool is_abandoned(const struct shm_name *name)
{
    struct stat file;
    return lstat(name->address.sun_path, &file) == 0 && S_ISSOCK(file.st_mode) &&
           probe_name(name) == ECONNREFUSED;
}

bool rp__shm_opens_files_to_all(void)
{
    return rp__setting(RP__SETTING_SHM_ANY_USER) != 0 || geteuid() == 0;
}

/* Without the lock, two processes that take over one dead socket could each remove the file that
 * the other has just bound. Holders keep it for a few system calls, but one may be stopped, so the
 * wait is bounded. */
static int lock_folder_of(const char *path)
{
    char folder[sizeof((struct sockaddr_un *)NULL)->sun_path + 1] = ".";
    const char *slash = strrchr(path, '/');
    if (slash != NULL)
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path + 1), path);
    const int fd = rp__fd_adopt(open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    for (int i = 0; fd >= 0 && i < FOLDER_LOCK_TRIES && flock(fd, LOCK_EX | LOCK_NB) != 0; i++)
        usleep(1000);
    return fd;
}

static void unlock_folder(int fd)
{
    if (fd < 0)
        return;
    flock(fd, LOCK_UN);
    close(fd);
}

static int bind_name(const struct shm_socket *socket)
{
    const struct sockaddr *address = (const struct sockaddr *)&socket->name.address;
    return bind(socket->base.fd, address, socket->name.length) == 0 ? 0 : errno;
}

rp_status rp__shm_bind(struct shm_socket *socket, bool open_to_all)
{
    const char *path = socket->name.address.sun_path;
    const bool is_file = shm_name_is_file(&socket->name);
    const int folder = is_file ? lock_folder_of(path) : -1;
    int error = bind_name(socket);
    if (error == EADDRINUSE && is_file && is_abandoned(&socket->name) && unlink(path) == 0)
        error = bind_name(socket);
    unlock_folder(folder);
    if (error == EADDRINUSE)
        return RP_ERR_ADDRESS_IN_USE;
    if (error == ENOENT)
        return rp_fail(RP_ERR_NOT_FOUND,
                       "cannot create the socket \"%s\": its folder does not exist; create it",
                       path);
    if (error != 0)
        return rp__fail_errno(error, "cannot create the socket \"%s\"", is_file ? path : path + 1);
    socket->owns_file = is_file;
    if (is_file && open_to_all)
        chmod(path, 0666);
    return RP_OK;
}

void rp__shm_sweep_folder(const char *fabric)
{
    char path[PATH_MAX];
    rp__setting_text(RP__SETTING_SHM_DIR, path, sizeof path);
    DIR *folder = path[0] == '\0' ? NULL : opendir(path);
    if (folder == NULL)
        return;
    const size_t prefix = strlen(fabric);
    const bool locked = flock(dirfd(folder), LOCK_EX | LOCK_NB) == 0;
    for (const struct dirent *entry; locked && (entry = readdir(folder)) != NULL;) {
        struct shm_name name;
        if (strncmp(entry->d_name, fabric, prefix) == 0 && entry->d_name[prefix] == '.' &&
            rp__shm_name_in_fabric(fabric, entry->d_name + prefix + 1, &name) == RP_OK &&
            is_abandoned(&name))
            unlink(name.address.sun_path);
    }
    flock(dirfd(folder), LOCK_UN);
    closedir(folder);
}
