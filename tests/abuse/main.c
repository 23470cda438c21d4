#include <stdio.h>
#include <stdlib.h>

#include "abuse.h"

static void run_case(const void *argument)
{
    const struct abuse_case *test = argument;
    test->run();
}

static void add_cases(void)
{
    static const struct {
        const char *name;
        const struct abuse_case *cases;
    } areas[] = {
        {"failure", failure_cases}, {"death", death_cases}, {"confinement", confinement_cases},
        {"limit", limit_cases},     {"host", host_cases},   {"thread", thread_cases},
        {"soak", soak_cases},
    };
    for (size_t i = 0; i < COUNT_OF(areas); i++) {
        for (const struct abuse_case *test = areas[i].cases; test->name != NULL; test++) {
            char name[96];
            snprintf(name, sizeof name, "%s.%s", areas[i].name, test->name);
            suite_add(name, run_case, test);
        }
    }
}

int main(int argc, char **argv)
{
    static const struct suite suite = {"abuse", NULL, add_cases};
    setenv("RDMAPROXY_DEVICE", "shm", 1);
    setenv("RP_TEST_HOST", "127.0.0.1", 1);
    return suite_main(&suite, argc, argv);
}
