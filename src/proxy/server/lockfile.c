#include "proxy/server/lockfile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

#define PID_TEXT_MAX 16

static rp_status refuse_second(const char *path, int fd)
{
    char pid[PID_TEXT_MAX] = "";
    if (pread(fd, pid, sizeof(pid) - 1, 0) < 0)
        pid[0] = '\0';
    pid[strspn(pid, "0123456789")] = '\0';
    return rp_fail(RP_ERR_ADDRESS_IN_USE,
                   "another rdmaproxyd (pid %s) is already running and holds \"%s\"; stop it, or "
                   "choose another socket",
                   pid[0] != '\0' ? pid : "unknown", path);
}

/* RP_ERR_AGAIN if the last holder removed the file while it was being locked here. */
static rp_status lock_and_sign(const char *path, int fd)
{
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return errno == EWOULDBLOCK ? refuse_second(path, fd)
                                    : rp__fail_errno(errno, "cannot lock \"%s\"", path);
    struct stat file;
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size >= PID_TEXT_MAX ||
        file.st_nlink > 1)
        return rp_fail(RP_ERR_CONFIG, "\"%s\" is not a lock file; move it, or choose another path",
                       path);
    if (file.st_nlink == 0)
        return RP_ERR_AGAIN;
    if (ftruncate(fd, 0) != 0 || dprintf(fd, "%d\n", getpid()) < 0)
        return rp__fail_errno(errno, "cannot write \"%s\"", path);
    return RP_OK;
}

rp_status rp__lock_file_take(const char *path, int *fd)
{
    rp_status status = RP_ERR_AGAIN;
    while (status == RP_ERR_AGAIN) {
        /* Whoever can read the file can lock it, and so keep the daemon from starting. */
        const int opened = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (opened < 0)
            return rp__fail_errno(errno, "cannot create the lock file \"%s\"", path);
        status = lock_and_sign(path, opened);
        if (status == RP_OK)
            *fd = opened;
        else
            close(opened);
    }
    return status;
}

void rp__lock_file_release(const char *path, int fd)
{
    if (fd < 0)
        return;
    unlink(path);
    close(fd);
}
