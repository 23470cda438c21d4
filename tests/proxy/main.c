#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proxy.h"

static void run_case(const void *argument)
{
    const struct proxy_case *test = argument;
    test->run();
    suite_step("releasing its objects");
    sides_clear();
    suite_step("stopping the daemon");
    daemon_stop();
}

static void add_cases(void)
{
    static const struct {
        const char *name;
        const struct proxy_case *cases;
    } areas[] = {
        {"parts", parts_cases}, {"staging", staging_cases},     {"life", life_cases},
        {"trust", trust_cases}, {"isolation", isolation_cases}, {"limits", limits_cases},
    };
    for (size_t i = 0; i < COUNT_OF(areas); i++) {
        for (const struct proxy_case *test = areas[i].cases; test->name != NULL; test++) {
            char name[96];
            snprintf(name, sizeof name, "%s.%s", areas[i].name, test->name);
            suite_add(name, run_case, test);
        }
    }
}

int main(int argc, char **argv)
{
    static const struct suite suite = {"proxy", NULL, add_cases};
    setenv("RDMAPROXY_DEVICE", "shm", 1);
    setenv("RP_TEST_HOST", "127.0.0.1", 1);
    unsetenv("RDMAPROXY_PROXY");
    if (argc == 4 && strcmp(argv[1], VISITOR_OPTION) == 0) {
        setenv("RDMAPROXY_PROXY", argv[2], 1);
        visit(strtoull(argv[3], NULL, 10));
    }
    const int status = suite_main(&suite, argc, argv);
    daemon_kill();
    return status;
}
