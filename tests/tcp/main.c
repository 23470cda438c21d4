#include <stdlib.h>

#include "guards.h"

static void add_cases(void)
{
    add_admission_cases();
    add_frame_cases();
    add_acknowledgement_cases();
    add_transfer_cases();
    add_disclosure_cases();
}

int main(int argc, char **argv)
{
    static const struct suite suite = {"tcp", NULL, add_cases};
    setenv("RDMAPROXY_DEVICE", "tcp", 0);
    setenv("RDMAPROXY_TCP_INTERFACE", "lo", 1);
    setenv("RP_TEST_HOST", "127.0.0.1", 1);
    /* Every peer that is dropped logs a warning. */
    setenv("RDMAPROXY_LOG_FILE", "/dev/null", 0);
    return suite_main(&suite, argc, argv);
}
