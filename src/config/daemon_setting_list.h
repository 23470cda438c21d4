/* The proxy daemon's settings, in the form that setting_list.h describes. */
#ifndef RP_CONFIG_DAEMON_SETTING_LIST_H
#define RP_CONFIG_DAEMON_SETTING_LIST_H

#define RP__DAEMON_TEXT_MAX (RP_SETTING_VALUE_MAX - 1)

#define RP__DAEMON_SETTINGS(X)                                                                     \
    X(SERVE_DEVICES, "serve_devices", TEXT, "", 0, RP__DAEMON_TEXT_MAX,                            \
      "the devices that the daemon lends, with commas between; empty for all")                     \
    X(SOCKET_MODE, "socket_mode", TEXT, "auto", 1, 4,                                              \
      "the socket's permissions in octal; auto is 0600, or 0666 with an allow-list")               \
    X(SOCKET_GROUP, "socket_group", TEXT, "", 0, 255, "the group that owns the socket")            \
    X(ALLOW_USERS, "allow_users", TEXT, "", 0, RP__DAEMON_TEXT_MAX,                                \
      "users admitted besides the daemon's own, by name or number")                                \
    X(ALLOW_GROUPS, "allow_groups", TEXT, "", 0, RP__DAEMON_TEXT_MAX,                              \
      "groups whose members are admitted, by name or number")                                      \
    X(SCIF_PORT, "scif_port", NUMBER, "0", 0, 65535, "the SCIF port to serve as well; 0 for none") \
    X(ALLOW_NODES, "allow_nodes", TEXT, "", 0, RP__DAEMON_TEXT_MAX,                                \
      "the SCIF nodes admitted; empty for all but the daemon's own")                               \
    X(LOCK_FILE, "lock_file", TEXT, "", 0, RP__DAEMON_TEXT_MAX,                                    \
      "a file to lock and to hold the daemon's pid, besides the one beside the socket")            \
    X(WORKERS, "workers", NUMBER, "1", 1, 256, "threads that carry the clients' work")             \
    X(WORKER_SPIN, "worker_spin", TIME, "100us", 0, 10 * RP__NS_PER_S,                             \
      "how long a worker polls a quiet client before it lets it sleep")                            \
    X(WORKER_CPUS, "worker_cpus", TEXT, "", 0, RP__DAEMON_TEXT_MAX,                                \
      "the CPUs to pin workers to, such as 2,4-7")                                                 \
    X(WORKER_AFFINITY, "worker_affinity", NUMBER, "auto", 0, 2,                                    \
      "0 unpinned, 1 a CPU each, 2 all on one; auto is 1 if worker_cpus is set, else 0")           \
    X(WORKER_FIRST_CPU, "worker_first_cpu", NUMBER, "0", 0, 1023,                                  \
      "the lowest CPU that a worker is pinned to")                                                 \
    X(POST_BATCH, "post_batch", NUMBER, "32", 1, 65536,                                            \
      "requests taken from one client before the next has its turn")                               \
    X(COMPLETION_BATCH, "completion_batch", NUMBER, "32", 1, 65536,                                \
      "completions taken from one CQ before the next has its turn")                                \
    X(MAX_CLIENTS, "max_clients", NUMBER, "1024", 1, 1000000, "clients served at once")            \
    X(MAX_CLIENTS_PER_USER, "max_clients_per_user", NUMBER, "512", 1, 1000000,                     \
      "clients served at once for one user or SCIF node")                                          \
    X(CLIENT_MEMORY, "client_memory", SIZE, "auto", 1 << 20, UINT64_C(1) << 50,                    \
      "one client's regions, staging pools and queues; auto is a quarter of the RAM")              \
    X(CLIENT_OBJECTS, "client_objects", NUMBER, "65536", 8, 1000000, "objects of one client")      \
    X(CLIENT_CONNECTIONS, "client_connections", NUMBER, "16384", 0, 1000000,                       \
      "one client's listeners, unanswered requests and connected QPs")                             \
    X(CLIENT_TIMEOUT, "client_timeout", TIME, "30s", RP__NS_PER_MS, 86400 * RP__NS_PER_S,          \
      "how long a client may take to open a device, finish a message or empty its socket")         \
    X(MAX_MESSAGE, "max_message", SIZE, "auto", 4096, UINT64_C(1) << 31,                           \
      "the longest request of a client; auto is the device's limit")                               \
    X(STAGING_POOL, "staging_pool", SIZE, "8MiB", 64 << 10, UINT64_C(1) << 32,                     \
      "room for staging registered memory, per PD and direction")                                  \
    X(STAGING_SEGMENT, "staging_segment", SIZE, "256KiB", 256, 1 << 30,                            \
      "the pieces that staged reads and writes are cut into")                                      \
    X(STAGING_SEGMENTS, "staging_segments", NUMBER, "8", 1, 4096,                                  \
      "segments that one QP has in flight")                                                        \
    X(INLINE_THRESHOLD, "inline_threshold", SIZE, "256", 0, 1024,                                  \
      "registered data up to this size travels inside its request")                                \
    X(WRITE_SIGNAL_RATE, "write_signal_rate", NUMBER, "1", 1, 4096,                                \
      "segments of a staged write for each completion asked of the device")                        \
    X(READ_SIGNAL_RATE, "read_signal_rate", NUMBER, "1", 1, 4096,                                  \
      "segments of a staged read for each completion asked of the device")                         \
    X(EAGER_COMPLETION, "eager_completion", BOOLEAN, "off", 0, 1,                                  \
      "complete a staged send or write once it is copied, before the peer has it")                 \
    X(LOG_CLIENT_COUNTERS, "log_client_counters", BOOLEAN, "off", 0, 1,                            \
      "log each client's counters when it leaves")

/* The options of mpxyd.conf that mean something here. Its other options draw one notice. */
#define RP__DAEMON_ALIASES(X)                          \
    X("scif_port_id", SCIF_PORT, "")                   \
    X("mcm_affinity", WORKER_AFFINITY, "")             \
    X("mcm_affinity_base_mic", WORKER_FIRST_CPU, "")   \
    X("mcm_wr_max", POST_BATCH, "")                    \
    X("mcm_wc_max", COMPLETION_BATCH, "")              \
    X("max_message_mb", MAX_MESSAGE, "MiB")            \
    X("buffer_pool_mb", STAGING_POOL, "MiB")           \
    X("buffer_segment_size", STAGING_SEGMENT, "")      \
    X("mcm_rr_max_pending", STAGING_SEGMENTS, "")      \
    X("buffer_inline_threshold", INLINE_THRESHOLD, "") \
    X("mcm_rw_signal_rate", WRITE_SIGNAL_RATE, "")     \
    X("mcm_rr_signal_rate", READ_SIGNAL_RATE, "")      \
    X("mcm_eager_completion", EAGER_COMPLETION, "")    \
    X("mcm_counters", LOG_CLIENT_COUNTERS, "")

#endif
