#include "snapshot.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "common/cli.h"

#define ANSWER_TIMEOUT_S 10
#define SNAPSHOT_BYTES_MAX (1L << 30)
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789_."

struct target {
    pid_t pid;
    long own_pid; /* as the process knows it, in its own PID namespace */
    char state;
    int answers;
    FILE *text; /* collects the snapshots */
};

struct proc_path {
    char text[64];
};

static struct proc_path proc_path(pid_t pid, const char *file)
{
    struct proc_path path;
    snprintf(path.text, sizeof(path.text), "/proc/%d/%s", pid, file);
    return path;
}

static int check_running(struct target *target)
{
    FILE *status = fopen(proc_path(target->pid, "status").text, "re");
    if (status == NULL)
        return errno == ENOENT ? cli_fail("there is no process %d", target->pid)
                               : cli_fail("cannot examine process %d: %s", target->pid,
                                          rp__errno_text(errno).text);
    char line[256];
    while (fgets(line, sizeof(line), status) != NULL) {
        if (strncmp(line, "State:\t", strlen("State:\t")) == 0)
            target->state = line[strlen("State:\t")];
        else if (strncmp(line, "NSpid:\t", strlen("NSpid:\t")) == 0)
            target->own_pid = strtol(strrchr(line, '\t'), NULL, 10);
    }
    fclose(status);
    if (target->state == 'T' || target->state == 't')
        return cli_fail("process %d is stopped%s, so it cannot answer; let it continue",
                        target->pid, target->state == 't' ? " by a debugger" : "");
    return target->state == 'Z' ? cli_fail("process %d has ended", target->pid) : CLI_DONE;
}

/* An abstract socket can be reached only from its own network namespace. If the namespace cannot
 * even be examined, the process is another user's, and will say so itself. */
static int join_network(pid_t pid)
{
    const int fd = open(proc_path(pid, "ns/net").text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return CLI_DONE;
    struct stat theirs;
    struct stat ours;
    const bool joined = fstat(fd, &theirs) != 0 || stat("/proc/self/ns/net", &ours) != 0 ||
                        theirs.st_ino == ours.st_ino || setns(fd, CLONE_NEWNET) == 0;
    close(fd);
    return joined ? CLI_DONE
                  : cli_fail("process %d is in another network namespace; run this command in its "
                             "container, or as root",
                             pid);
}

static int fail_unanswered(struct target *target)
{
    if (check_running(target) != CLI_DONE)
        return CLI_FAILED;
    return cli_fail("process %d did not answer in %d s; it may be frozen, or out of descriptors",
                    target->pid, ANSWER_TIMEOUT_S);
}

/* Only a memfd has seals, and reading one cannot block. */
static int copy_snapshot(struct target *target, int fd)
{
    struct stat file;
    if (fcntl(fd, F_GET_SEALS) < 0 || fstat(fd, &file) != 0 || file.st_size > SNAPSHOT_BYTES_MAX)
        return cli_fail("process %d sent something that is no snapshot", target->pid);
    char block[BUFSIZ];
    ssize_t got = 0;
    for (off_t at = 0; at < file.st_size && (got = pread(fd, block, sizeof(block), at)) > 0;
         at += got)
        fwrite(block, 1, (size_t)got, target->text);
    return CLI_DONE;
}

static int take_answer(struct target *target, int connection)
{
    int32_t error = 0;
    int fd = -1;
    union {
        struct cmsghdr header;
        uint8_t bytes[CMSG_SPACE(sizeof(fd))];
    } control = {.bytes = {0}};
    struct iovec body = {&error, sizeof(error)};
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    const ssize_t length = recvmsg(connection, &message, MSG_CMSG_CLOEXEC);
    if (length < 0 && errno == EAGAIN)
        return fail_unanswered(target);
    if (length != sizeof(error))
        return cli_fail("process %d closed its last device before it answered", target->pid);
    if (error == EACCES)
        return cli_fail("process %d answers only its own user and root", target->pid);
    if (error != 0)
        return cli_fail("process %d cannot take a snapshot: %s", target->pid,
                        rp__errno_text(error).text);
    if (control.header.cmsg_type == SCM_RIGHTS)
        memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
    target->answers++;
    const int result = copy_snapshot(target, fd);
    if (fd >= 0)
        close(fd);
    return result;
}

/* Anybody can make a socket with a likely name, so one that is not the target's is passed over. */
static int ask(struct target *target, const char *name)
{
    const struct timeval timeout = {.tv_sec = ANSWER_TIMEOUT_S};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const size_t length = RP__MIN(strcspn(name, "\n"), sizeof(address.sun_path) - 1);
    memcpy(address.sun_path + 1, name, length);
    const int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return cli_fail("cannot make a socket: %s", rp__errno_text(errno).text);
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
    struct ucred owner;
    socklen_t size = sizeof(owner);
    int result = CLI_DONE;
    if (connect(connection, (struct sockaddr *)&address,
                (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)) != 0)
        result = errno == EAGAIN ? fail_unanswered(target) : CLI_DONE;
    else if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &owner, &size) == 0 &&
             owner.pid == target->pid)
        result = take_answer(target, connection);
    close(connection);
    return result;
}

/* A process has a socket for each copy of the library in it. */
static int ask_each_socket(struct target *target)
{
    FILE *sockets = fopen(proc_path(target->pid, "net/unix").text, "re");
    if (sockets == NULL)
        return cli_fail("cannot list the sockets of process %d: %s", target->pid,
                        rp__errno_text(errno).text);
    char wanted[64];
    snprintf(wanted, sizeof(wanted), " @" RP__STAT_SOCKET_PREFIX "%ld/", target->own_pid);
    char line[256];
    int result = CLI_DONE;
    while (result == CLI_DONE && fgets(line, sizeof(line), sockets) != NULL) {
        const char *name = strstr(line, wanted);
        /* The flags and the type of a listening SOCK_SEQPACKET socket. */
        if (name != NULL && strstr(line, " 00010000 0005 ") != NULL)
            result = ask(target, name + strlen(" @"));
    }
    fclose(sockets);
    if (result == CLI_DONE && target->answers == 0)
        return cli_fail("process %d has no rdmaproxy device open, or its `stat` setting is off",
                        target->pid);
    return result;
}

/* ---- Parsing ---- */

/* An honest process has escaped its text already, so whatever is left to escape is dropped. */
static bool is_printable(const char *text)
{
    char copy[4 * RP_TEXT_MAX];
    rp__copy_printable(copy, sizeof(copy), text);
    return strcmp(copy, text) == 0;
}

static bool parse_field(char *text, struct field *field)
{
    const size_t name_length = strspn(text, NAME_CHARACTERS);
    const enum rp__stat_type type = (enum rp__stat_type)text[name_length];
    if (name_length == 0 ||
        (type != RP__STAT_TEXT && type != RP__STAT_NUMBER && type != RP__STAT_COUNTER))
        return false;
    text[name_length] = '\0';
    *field = (struct field){.name = text, .type = type, .text = text + name_length + 1};
    if (type == RP__STAT_TEXT)
        return is_printable(field->text);
    field->number = strtoull(field->text, NULL, 10);
    return field->text[0] != '\0' && field->text[strspn(field->text, "0123456789")] == '\0';
}

static size_t occurrences(const char *text, char wanted)
{
    size_t count = 0;
    for (; *text != '\0'; text++)
        count += *text == wanted;
    return count;
}

static int parse(struct snapshot *snapshot)
{
    snapshot->records = calloc(occurrences(snapshot->text, '\n') + 1, sizeof(struct record));
    snapshot->fields = calloc(occurrences(snapshot->text, '\t') + 1, sizeof(struct field));
    if (snapshot->records == NULL || snapshot->fields == NULL)
        return cli_fail("no memory for the snapshot");
    struct field *next = snapshot->fields;
    unsigned copies = 0;
    for (char *rest = snapshot->text; rest != NULL;) {
        char *line = strsep(&rest, "\n");
        struct record *record = &snapshot->records[snapshot->record_count++];
        record->kind = strsep(&line, "\t");
        copies += strcmp(record->kind, "process") == 0;
        record->copy = copies - 1;
        record->fields = next;
        while (line != NULL)
            next += parse_field(strsep(&line, "\t"), next);
        record->field_count = (size_t)(next - record->fields);
    }
    return CLI_DONE;
}

int snapshot_fetch(pid_t pid, struct snapshot *snapshot)
{
    *snapshot = (struct snapshot){0};
    struct target target = {.pid = pid, .own_pid = pid};
    if (check_running(&target) != CLI_DONE || join_network(pid) != CLI_DONE)
        return CLI_FAILED;
    size_t length = 0;
    target.text = open_memstream(&snapshot->text, &length);
    if (target.text == NULL)
        return cli_fail("no memory for the snapshot");
    const int result = ask_each_socket(&target);
    const bool whole = !ferror(target.text);
    if (fclose(target.text) != 0 || !whole)
        return cli_fail("no memory for the snapshot");
    return result == CLI_DONE ? parse(snapshot) : result;
}

void snapshot_free(struct snapshot *snapshot)
{
    free(snapshot->records);
    free(snapshot->fields);
    free(snapshot->text);
}

const struct field *record_find(const struct record *record, const char *name)
{
    for (size_t i = 0; i < record->field_count; i++)
        if (strcmp(record->fields[i].name, name) == 0)
            return &record->fields[i];
    return NULL;
}
