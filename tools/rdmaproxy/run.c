/* `rdmaproxy run`: starts an unmodified verbs program with librdmaproxy-verbs.so preloaded. The
 * program replaces this process, so its exit status and signals need no passing on. With --check it
 * replaces a child instead, since somebody has to see whether any process reported an error. */
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdmaproxy/rdmaproxy.h>

#include "commands.h"
#include "common/cli.h"

#define LAYER_FILE "librdmaproxy-verbs.so"
#define DEFAULT_PATH "/usr/local/bin:/usr/bin:/bin"

/* As env(1) has them, so that they differ from the program's own. */
enum { CANNOT_SET_UP = 125, CANNOT_RUN = 126, NOT_FOUND = 127 };
enum { MISTAKES_FOUND = 123 };

struct run_options {
    const char *device;
    const char *faults;
    bool move_pages;
    bool check;
};

static void print_help(void)
{
    fputs(
        "Usage: rdmaproxy run [OPTION]... [--] PROGRAM [ARG]...\n"
        "Runs a program written for libibverbs and librdmacm on one of rdmaproxy's devices.\n"
        "The program and its children see one verbs device, rp0.\n\n"
        "  -d, --device NAME   default: $RDMAPROXY_DEVICE, else shm\n"
        "      --check         report mistakes such as reusing a buffer before its completion\n"
        "      --faults SPEC   inject faults, such as 'port_down,after=2s'\n"
        "      --move-pages    move registered memory onto shared memory, which is faster\n"
        "  -h, --help          print this text\n\n"
        "Exit status: the program's own; 125 if the device or the library cannot be used,\n"
        "126 if the program cannot run on it, 127 if the program is not found.\n"
        "With --check, 123 if the program succeeded but one of its processes reported an error.\n",
        stdout);
}

/* The library lies where the installation put it, relative to this program. */
static bool find_layer(char layer[PATH_MAX])
{
    char path[2 * PATH_MAX];

    if (realpath("/proc/self/exe", layer) == NULL) {
        cli_fail("cannot tell where this program is installed: %s", strerror(errno));
        return false;
    }
    *strrchr(layer, '/') = '\0';
    snprintf(path, sizeof(path), "%s/%s/" LAYER_FILE, layer, RP_BIN_TO_LIB);
    if (realpath(path, layer) == NULL)
        cli_fail("cannot use %s: %s; it is built when rdma-core's headers are installed", path,
                 strerror(errno));
    else if (strpbrk(layer, " :") != NULL)
        cli_fail("cannot preload %s: LD_PRELOAD takes no path with a space or a colon", layer);
    else
        return true;
    return false;
}

/* Reports a wrong name, setting or fault once, here, and not from inside each process. */
static bool device_is_usable(const char *name, bool check)
{
    rp_device_info info = {.size = sizeof(info)};
    rp_device *device;

    if (rp_device_open(name, NULL, &device) != RP_OK) {
        cli_fail("%s", rp_last_error());
        return false;
    }
    rp_device_query(device, &info);
    rp_device_close(device);
    if (check && strcmp(info.backend, "proxy") == 0) {
        cli_fail("--check needs a software device, such as shm, and %s is the daemon's", name);
        return false;
    }
    if (strcmp(info.backend, "ib") != 0)
        return true;
    cli_fail("%s is an adapter, which the program can use without `run`; -d proxy:%s reaches it "
             "through the daemon",
             name, name);
    return false;
}

static bool find_program(const char *name, char path[PATH_MAX])
{
    const char *setting = getenv("PATH");
    const char *folders = setting != NULL ? setting : DEFAULT_PATH;
    struct stat status;

    if (strchr(name, '/') != NULL)
        return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX;
    for (size_t length;; folders += length + 1) {
        length = strcspn(folders, ":");
        snprintf(path, PATH_MAX, "%.*s%s%s", (int)length, folders, length != 0 ? "/" : "./", name);
        if (access(path, X_OK) == 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode))
            return true;
        if (folders[length] == '\0')
            return false;
    }
}

/* Why the loader would ignore LD_PRELOAD for this file, or null. A script is left to its
 * interpreter. */
static const char *preload_obstacle(int fd)
{
    struct stat status;
    Elf64_Ehdr header;
    Elf64_Phdr segment;

    if (fstat(fd, &status) != 0 || pread(fd, &header, sizeof(header), 0) != sizeof(header) ||
        memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
        return NULL;
    if (((status.st_mode & S_ISUID) != 0 && status.st_uid != getuid()) ||
        ((status.st_mode & S_ISGID) != 0 && status.st_gid != getgid()))
        return "it is set-user-ID or set-group-ID";
    if (header.e_ident[EI_CLASS] != ELFCLASS64)
        return "it is a 32-bit program";
    for (size_t i = 0; i < header.e_phnum; i++) {
        const off_t offset = (off_t)(header.e_phoff + i * sizeof(segment));

        if (pread(fd, &segment, sizeof(segment), offset) == sizeof(segment) &&
            segment.p_type == PT_INTERP)
            return NULL;
    }
    return "it is linked statically; link it to libibverbs.so";
}

static bool can_preload(const char *path)
{
    const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    const char *obstacle = fd >= 0 ? preload_obstacle(fd) : NULL;

    if (fd >= 0)
        close(fd);
    if (obstacle != NULL)
        cli_fail("cannot preload " LAYER_FILE " into %s, because %s", path, obstacle);
    return obstacle == NULL;
}

/* Adds to a variable that holds a list separated by colons. */
static bool append_to(const char *variable, const char *item)
{
    const char *others = getenv(variable);
    char *list;

    if (asprintf(&list, "%s%s%s", others != NULL ? others : "", others != NULL ? ":" : "", item) <
        0)
        return false;

    const bool set = setenv(variable, list, 1) == 0;

    free(list);
    return set;
}

/* AddressSanitizer's runtime would refuse to be loaded after the layer, which does it no harm. */
static bool ask_for_checks(void)
{
    return setenv("RDMAPROXY_CHECK", "on", 1) == 0 &&
           append_to("ASAN_OPTIONS", "verify_asan_link_order=0");
}

/* Returns only if the program cannot run. */
static int become(char **command)
{
    char program[PATH_MAX];

    errno = ENOENT;
    if (find_program(command[0], program)) {
        if (!can_preload(program))
            return CANNOT_RUN;
        execvp(program, command);
    }

    const int error = errno;

    cli_fail("cannot run %s: %s", command[0], strerror(error));
    return error == ENOENT ? NOT_FOUND : CANNOT_RUN;
}

/* Passes on the signals that other processes send. The terminal's reach the child by themselves. */
static int await_child(pid_t child, const sigset_t *signals)
{
    int status = 0;

    while (waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t signal;

        if (sigwaitinfo(signals, &signal) > 0 && signal.si_code <= 0)
            kill(child, signal.si_signo);
    }
    return status;
}

static int end_by_signal(int number)
{
    sigset_t only;

    /* Only the program's core dump is of use. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    signal(number, SIG_DFL);
    sigemptyset(&only);
    sigaddset(&only, number);
    raise(number);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    return 128 + number;
}

/* Returns a wait status, or -1 with errno set. */
static int run_child(char **command)
{
    const pid_t parent = getpid();
    sigset_t signals;
    sigset_t before;

    sigfillset(&signals);
    sigdelset(&signals, SIGTSTP);
    sigdelset(&signals, SIGTTIN);
    sigdelset(&signals, SIGTTOU);
    sigprocmask(SIG_BLOCK, &signals, &before);

    void (*const on_child)(int) = signal(SIGCHLD, SIG_DFL);
    const pid_t child = fork();

    if (child != 0)
        return child > 0 ? await_child(child, &signals) : -1;
    /* SIGKILL cannot be passed on. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, NULL);
    _exit(getppid() == parent ? become(command) : CANNOT_RUN);
}

/* Every process appends its errors to one file, a line for each. */
static int run_checked(char **command)
{
    const char *folder = getenv("TMPDIR");
    char path[RP_SETTING_VALUE_MAX];
    const int length = snprintf(path, sizeof(path), "%s/rdmaproxy-check.XXXXXX",
                                folder != NULL && folder[0] == '/' ? folder : "/tmp");
    const int fd = length < (int)sizeof(path) ? mkostemp(path, O_CLOEXEC) : -1;
    unsigned errors = 0;
    char byte;

    if (fd < 0) {
        cli_fail("cannot create %s: %s; set TMPDIR to a short, writable folder", path,
                 strerror(length < (int)sizeof(path) ? errno : ENAMETOOLONG));
        return CANNOT_SET_UP;
    }

    const int status = setenv("RDMAPROXY_CHECK_FILE", path, 1) == 0 ? run_child(command) : -1;

    if (status < 0)
        cli_fail("cannot start %s: %s", command[0], strerror(errno));
    unlink(path);
    while (read(fd, &byte, 1) == 1)
        errors += byte == '\n';
    close(fd);
    if (errors != 0)
        cli_fail("--check found %u error%s", errors, errors == 1 ? "" : "s");
    if (status < 0)
        return CANNOT_SET_UP;
    if (WIFSIGNALED(status))
        return end_by_signal(WTERMSIG(status));
    return WEXITSTATUS(status) == 0 && errors != 0 ? MISTAKES_FOUND : WEXITSTATUS(status);
}

static int start(const struct run_options *options, char **command)
{
    char layer[PATH_MAX];

    if (!find_layer(layer))
        return CANNOT_SET_UP;
    /* The layer is preloaded last, since a sanitizer's runtime insists on being first. */
    if (setenv("RDMAPROXY_DEVICE", options->device, 1) != 0 || !append_to("LD_PRELOAD", layer) ||
        (options->move_pages && setenv("RDMAPROXY_MOVE_PAGES", "on", 1) != 0) ||
        (options->check && !ask_for_checks()) ||
        (options->faults != NULL && setenv("RDMAPROXY_FAULTS", options->faults, 1) != 0)) {
        cli_fail("cannot set the environment: %s", strerror(errno));
        return CANNOT_SET_UP;
    }
    if (!device_is_usable(options->device, options->check))
        return CANNOT_SET_UP;
    return options->check ? run_checked(command) : become(command);
}

int run_main(int argc, char **argv)
{
    enum { CHECK = 256, FAULTS, MOVE_PAGES };
    static const struct option names[] = {{"device", required_argument, NULL, 'd'},
                                          {"check", no_argument, NULL, CHECK},
                                          {"faults", required_argument, NULL, FAULTS},
                                          {"move-pages", no_argument, NULL, MOVE_PAGES},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    struct run_options options = {.device = getenv("RDMAPROXY_DEVICE")};

    for (int option; (option = getopt_long(argc, argv, "+:d:h", names, NULL)) != -1;) {
        if (option == 'd') {
            options.device = optarg;
        } else if (option == CHECK) {
            options.check = true;
        } else if (option == FAULTS) {
            options.faults = optarg;
        } else if (option == MOVE_PAGES) {
            options.move_pages = true;
        } else if (option == 'h') {
            print_help();
            return CLI_DONE;
        } else {
            return cli_bad_option(option, argv);
        }
    }
    if (optind == argc)
        return cli_usage("name a program to run");
    if (options.device == NULL || options.device[0] == '\0')
        options.device = "shm";
    return start(&options, argv + optind);
}
