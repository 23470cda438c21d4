/* Channels and streams between two processes, on $RDMAPROXY_DEVICE. */
#include "party.h"

static void add_cases(void)
{
    add_channel_cases();
    add_fast_path_cases();
    add_flow_cases();
    add_reclaim_cases();
    add_timeout_cases();
    add_failover_cases();
    add_protocol_cases();
    add_server_cases();
    add_stream_cases();
    add_thread_cases();
    add_isolation_cases();
}

int main(int argc, char **argv)
{
    return suite_main(&(struct suite){.name = "messaging", .add_cases = add_cases}, argc, argv);
}
