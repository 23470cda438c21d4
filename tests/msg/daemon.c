#include "daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "party.h"

static char folder[32];

pid_t daemon_start(const char *faults)
{
    if (strcmp(side_here()->info.name, "shm") != 0 || getenv("RP_BUILD") == NULL)
        skip_because("it needs RDMAPROXY_DEVICE=shm, and RP_BUILD to find the daemon");
    char program[512];
    char socket[64];
    char variable[128];
    int output[2];
    snprintf(folder, sizeof folder, "/tmp/rdmaproxy-test.XXXXXX");
    expect(mkdtemp(folder) != NULL);
    snprintf(socket, sizeof socket, "%s/socket", folder);
    snprintf(program, sizeof program, "%s/bin/rdmaproxyd", getenv("RP_BUILD"));
    snprintf(variable, sizeof variable, "RDMAPROXY_FAULTS=%s", faults != NULL ? faults : "");
    expect(pipe2(output, O_CLOEXEC) == 0);
    const pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setpgid(0, 0); /* see spawn_stoppable() */
        dup2(output[1], STDOUT_FILENO);
        execlp("env", "env", variable, program, "--socket", socket, "--device", "shm1",
               (char *)NULL);
        _exit(1);
    }
    close(output[1]);
    char line[512] = "";
    expect(polls(output[0], POLLIN, PATIENCE_MS) && read(output[0], line, sizeof line - 1) > 0);
    close(output[0]);
    expect(strstr(line, "ready") != NULL);
    expect_ok(rp_setting_set("proxy", socket));
    return pid;
}

void daemon_clean_up(void)
{
    char path[64];
    expect_ok(rp_setting_set("proxy", NULL));
    snprintf(path, sizeof path, "%s/socket", folder);
    unlink(path);
    snprintf(path, sizeof path, "%s/socket.lock", folder);
    unlink(path);
    expect(rmdir(folder) == 0);
}

void process_stop(pid_t pid)
{
    expect(kill(pid, SIGSTOP) == 0 && waitpid(pid, NULL, WUNTRACED) == pid);
}

void process_continue(pid_t pid)
{
    expect(kill(pid, SIGCONT) == 0);
}

void process_kill(pid_t pid)
{
    expect(kill(pid, SIGKILL) == 0 && waitpid(pid, NULL, 0) == pid);
}
