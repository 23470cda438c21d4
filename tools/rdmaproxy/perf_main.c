/* `rdmaproxy perf`: takes the role of client, of listener, or of both in two processes. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "commands.h"
#include "common/cli.h"
#include "common/json.h"
#include "perf_roles.h"

/* What a peer of our own tells us when it has started. It fits one atomic write to a pipe. */
struct peer_report {
    rp_status status;
    char text[RP_TEXT_MAX]; /* its address, or why it has none */
};

static int exit_code(rp_status status)
{
    return status == RP_OK ? CLI_DONE : cli_fail("%s", rp_last_error());
}

static uint64_t new_token(void)
{
    uint64_t token;

    if (getrandom(&token, sizeof(token), GRND_NONBLOCK) != sizeof(token))
        token = perf_now_ns();
    return token | 1;
}

/* Pins first, so that the device's threads and memory follow. */
static rp_status open_on_cpu(struct perf_session *session, const struct perf_options *options,
                             int cpu)
{
    if (cpu != PERF_ANY_CPU) {
        cpu_set_t cpus;

        CPU_ZERO(&cpus);
        CPU_SET((size_t)cpu, &cpus);
        if (sched_setaffinity(0, sizeof(cpus), &cpus) != 0)
            return rp_fail(RP_ERR_INVALID, "cannot run on CPU %d: it is absent or not allowed",
                           cpu);
    }
    session->timeout_ns = options->timeout_ns;
    return perf_session_open(session, options->device);
}

static int run_client(const struct perf_options *options, const char *address, uint64_t token)
{
    struct perf_session session = {.address = address, .token = token};
    rp_status status = open_on_cpu(&session, options, options->client_cpu);

    if (status == RP_OK)
        status = perf_session_join(&session, session.qp);
    if (status == RP_OK)
        status = perf_client_run(&session, options);

    const int code = exit_code(status);

    perf_session_close(&session);
    return code;
}

static rp_status serve_client(struct perf_session *session)
{
    PERF_TRY(perf_session_join(session, session->qp));
    return perf_listener_run(session);
}

static void announce(const struct perf_session *session, bool as_json)
{
    const char *address = rp_listener_address(session->listener);

    if (as_json) {
        struct json json = json_begin(stdout);

        json_string(&json, "listening", address);
        json_string(&json, "device", rp_device_name(session->device));
        json_end(&json);
    } else {
        printf("listening on %s (%s)\n", address, rp_device_name(session->device));
        fflush(stdout);
    }
}

static int run_listener(const struct perf_options *options)
{
    struct perf_session session = {0};
    rp_status status = open_on_cpu(&session, options, options->listener_cpu);

    if (status == RP_OK)
        status = rp_listen(session.device, options->listen, NULL, &session.listener);
    if (status == RP_OK) {
        announce(&session, options->json);
        status = serve_client(&session);
    }

    const int code = exit_code(status);

    perf_session_close(&session);
    return code;
}

static rp_status listen_locally(struct perf_session *session)
{
    char host[RP_ADDRESS_MAX];
    char address[RP_ADDRESS_MAX + sizeof(":0")];

    PERF_TRY(rp_port_host(session->device, 0, host));
    snprintf(address, sizeof(address), "%s:0", host);
    return rp_listen(session->device, address, NULL, &session->listener);
}

/* Prints nothing: its failures reach the user through the client. */
static int run_own_peer(const struct perf_options *options, uint64_t token, int report_fd)
{
    struct perf_session session = {.token = token};
    struct peer_report report = {open_on_cpu(&session, options, options->listener_cpu), ""};

    if (report.status == RP_OK)
        report.status = listen_locally(&session);
    snprintf(report.text, sizeof(report.text), "%s",
             report.status == RP_OK ? rp_listener_address(session.listener) : rp_last_error());

    const bool served = write(report_fd, &report, sizeof(report)) == sizeof(report) &&
                        report.status == RP_OK && serve_client(&session) == RP_OK;

    perf_session_close(&session);
    return served ? CLI_DONE : CLI_FAILED;
}

static bool becomes_readable(int fd, uint64_t timeout_ns)
{
    struct pollfd waiter = {.fd = fd, .events = POLLIN};

    return poll(&waiter, 1, (int)(timeout_ns / 1000000)) == 1;
}

static int run_against_own_peer(const struct perf_options *options, uint64_t token, pid_t peer,
                                int report_fd)
{
    struct peer_report report;
    int code;
    int peer_status = 0;

    if (!becomes_readable(report_fd, options->timeout_ns) ||
        read(report_fd, &report, sizeof(report)) != sizeof(report))
        code = cli_fail("the peer process did not start");
    else if (report.status != RP_OK)
        code = cli_fail("%s", report.text);
    else
        code = run_client(options, report.text, token);

    /* The pipe closes when the peer exits. */
    if (code != CLI_DONE || !becomes_readable(report_fd, options->timeout_ns))
        kill(peer, SIGKILL);
    waitpid(peer, &peer_status, 0);
    if (code == CLI_DONE && peer_status != 0)
        return cli_fail("the peer process did not end cleanly");
    return code;
}

/* Left alone, the scheduler wakes one side on the other's CPU, where they take turns to spin. */
static void choose_cpus(struct perf_options *options)
{
    const int here = sched_getcpu();
    cpu_set_t allowed;

    if (here < 0 || sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        return;
    for (int distance = 1; distance < CPU_SETSIZE; distance++) {
        const int other = (here + distance) % CPU_SETSIZE;

        if (CPU_ISSET((size_t)other, &allowed)) {
            options->client_cpu = here;
            options->listener_cpu = other;
            return;
        }
    }
}

static int run_both(const struct perf_options *options)
{
    const uint64_t token = new_token();
    const pid_t parent = getpid();
    int report_fds[2];

    if (pipe2(report_fds, O_CLOEXEC) != 0)
        return cli_fail("cannot make a pipe to the peer process: %s", strerror(errno));

    const pid_t peer = fork();

    if (peer == 0) {
        close(report_fds[0]);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        exit(getppid() == parent ? run_own_peer(options, token, report_fds[1]) : CLI_FAILED);
    }
    if (peer < 0)
        return cli_fail("cannot start the peer process: %s", strerror(errno));
    close(report_fds[1]);

    const int code = run_against_own_peer(options, token, peer, report_fds[0]);

    close(report_fds[0]);
    return code;
}

int perf_main(int argc, char **argv)
{
    struct perf_options options;

    if (perf_options_parse(argc, argv, &options) != CLI_DONE)
        return CLI_USAGE;
    if (options.help) {
        perf_options_print_help();
        return CLI_DONE;
    }
    if (options.listen != NULL)
        return run_listener(&options);
    if (options.connect != NULL)
        return run_client(&options, options.connect, new_token());
    if (options.client_cpu == PERF_ANY_CPU && !options.unpinned)
        choose_cpus(&options);
    return run_both(&options);
}
