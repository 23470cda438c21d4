/* The library's settings. This is the only place that declares them.
 *
 * A row is X(ID, name, type, default, least, most, help). The type is BOOLEAN, NUMBER, SIZE
 * (bytes), TIME (nanoseconds), TEXT (the bounds are on its length), LOG_MASK or FAULTS. The default
 * is written as in a settings file. A NUMBER, SIZE or TIME whose default is "auto" also takes that
 * word. Settings files outlive releases: never remove a name or narrow a range. */
#ifndef RP_CONFIG_SETTING_LIST_H
#define RP_CONFIG_SETTING_LIST_H

#define RP__LIBRARY_SETTINGS(X)                                                                  \
    X(DEVICE, "device", TEXT, "", 0, RP_NAME_MAX - 1, "the device opened when none is named")    \
    X(LOG, "log", LOG_MASK, "0", 0, 0, "the categories that are logged")                         \
    X(LOG_FILE, "log_file", TEXT, "stderr", 1, RP_SETTING_VALUE_MAX - 1,                         \
      "where lines go: stderr, stdout, syslog or a file to append to")                           \
    X(LOG_RATE_LIMIT, "log_rate_limit", NUMBER, "1000", 0, 1000000000,                           \
      "lines a second from one log statement; 0 for no limit")                                   \
    X(FAULTS, "faults", FAULTS, "", 0, 0, "faults to inject into software devices")              \
    X(SHM_DIR, "shm_dir", TEXT, "", 0, RP_SETTING_VALUE_MAX - 1,                                 \
      "the folder in which shm peers meet, for containers")                                      \
    X(PROXY, "proxy", TEXT, "", 0, RP_SETTING_VALUE_MAX - 1, "the proxy daemon's socket")        \
    X(CONNECT_TIMEOUT, "connect_timeout", TIME, "10s", RP__NS_PER_MS, 86400 * RP__NS_PER_S,      \
      "how long connecting or accepting may take")                                               \
    X(ACK_TIMEOUT, "ack_timeout", TIME, "67ms", RP__NS_PER_US, 3600 * RP__NS_PER_S,              \
      "how long a QP waits for its peer's answer, per try")                                      \
    X(RNR_DELAY, "rnr_delay", TIME, "10ms", RP__NS_PER_US, 655360 * RP__NS_PER_US,               \
      "how long a peer waits before it retries when a QP has no receive")                        \
    X(WAIT_SPIN, "wait_spin", TIME, "50us", 0, 10 * RP__NS_PER_S,                                \
      "how long a wait for completions polls before it sleeps")                                  \
    X(GID_INDEX, "gid_index", NUMBER, "auto", 0, 255, "the GID that a verbs device sends from")  \
    X(TRAFFIC_CLASS, "traffic_class", NUMBER, "0", 0, 255,                                       \
      "the traffic class of connected QPs; on RoCE, the DSCP times 4")                           \
    X(SERVICE_LEVEL, "service_level", NUMBER, "0", 0, 15, "the service level of connected QPs")  \
    X(RELAXED_ORDERING, "relaxed_ordering", BOOLEAN, "off", 0, 1,                                \
      "let adapters reorder their PCIe accesses to every region")                                \
    X(SHM_CROSS_PROCESS_COPY, "shm_cross_process_copy", BOOLEAN, "on", 0, 1,                     \
      "reach a peer's registered memory with process_vm_readv where that is allowed")            \
    X(SHM_ANY_USER, "shm_any_user", BOOLEAN, "off", 0, 1, "accept shm peers of other users")     \
    X(SHM_HUGE_PAGES, "shm_huge_pages", BOOLEAN, "on", 0, 1, "use huge pages for large regions") \
    X(STALL_TIMEOUT, "stall_timeout", TIME, "10s", RP__NS_PER_MS, 86400 * RP__NS_PER_S,          \
      "how long to wait for a software device's peer, or the proxy daemon, that is stopped")

/* Other names for settings, from mpxyd.conf: X(name, ID, the unit of a bare number). */
#define RP__LIBRARY_ALIASES(X) X("log_level", LOG, "")

#endif
