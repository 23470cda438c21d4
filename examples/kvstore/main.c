/* See kvstore.h for how it works.
 *
 *     kvstore serve 127.0.0.1:7471 &
 *     printf 'put colour green\nget colour\n' | kvstore connect 127.0.0.1:7471
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kvstore.h"

void die(const char *why)
{
    fprintf(stderr, "kvstore: %s\n", why);
    exit(1);
}

int check(int result)
{
    if (result < 0)
        die(rp_last_error());
    return result;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc == 3 && strcmp(argv[1], "serve") == 0) {
        run_server(argv[2]);
    } else if (argc == 3 && strcmp(argv[1], "connect") == 0) {
        run_client(argv[2]);
    } else {
        fputs("Usage: kvstore serve HOST:PORT\n"
              "       kvstore connect HOST:PORT   reads lines of 'put KEY VALUE' and 'get KEY'\n",
              stderr);
        return 2;
    }
    return 0;
}
