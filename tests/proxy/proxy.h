/* Each case starts a daemon of its own. Its clients are further processes, and this process is
 * their remote peer, on plain `shm`. RP_TEST_PROXY_LINK=scif has the clients come in over SCIF. */
#ifndef RP_TESTS_PROXY_H
#define RP_TESTS_PROXY_H

#include "support/pair.h"
#include "support/suite.h"

struct proxy_case {
    const char *name;
    void (*run)(void);
};
#define CASE(function)      \
    {                       \
#function, function \
    }

extern const struct proxy_case parts_cases[], staging_cases[], life_cases[], trust_cases[],
    isolation_cases[], limits_cases[];

/* `settings` are the lines of its settings file. It is stopped, and must exit cleanly, after the
 * case. */
void daemon_start(const char *settings);
/* The same under a limit, which is an option of prlimit(1). */
void daemon_start_under(const char *limit, const char *settings);
void daemon_stop(void);
void daemon_kill(void);
void daemon_signal(int signal);
pid_t daemon_pid(void);
/* As a client names it, and the path of its Unix socket. */
const char *daemon_address(void);
const char *daemon_socket(void);
bool over_scif(void);

/* Of the daemon, or summed over its clients, as rp_proxy_stat() has it. */
uint64_t daemon_counter(const char *name);
void await_counter(const char *name, uint64_t value);

struct footprint {
    uint64_t descriptors;
    uint64_t threads;
    uint64_t shared_mappings;
    uint64_t resident_kib;
};
struct footprint daemon_footprint(void);

/* A process with `proxy:shm` open. */
struct side *client_spawn(void);
struct side *client_spawn_impatient(const char *stall_timeout);

/* The requester is a client and the responder is this process, or the other way round. */
struct pair client_requests(struct side *client, rp_opcode opcode, enum memory_kind kind,
                            size_t size, rp_qp_attr attr);
struct pair client_responds(struct side *client, enum memory_kind kind, size_t size,
                            rp_qp_attr attr);

/* `--visit DAEMON SEED`: a client that does a little of everything until it is killed. */
#define VISITOR_OPTION "--visit"
_Noreturn void visit(uint64_t seed);

#endif
