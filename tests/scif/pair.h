/* Two connected ends of the SCIF link, on nodes 0 and 1, and memory that one shares. */
#ifndef TESTS_SCIF_PAIR_H
#define TESTS_SCIF_PAIR_H

#include <setjmp.h>
#include <stdarg.h>

#include "link/link.h"
#include "scif/library.h"

#include <cmocka.h>

#define SEGMENT_SIZE ((size_t)256 << 10)
/* Less than the 30 s after which the driver gives up a connect. */
#define TIMEOUT_MS 20000

struct pair {
    struct rp__link_socket *listener;
    struct rp__link_address address;
    struct rp__link_socket *host; /* accepted; shares `segment` */
    struct rp__link_socket *card; /* dialled; has it in `mapping` */
    struct rp__segment segment;
    struct rp__link_ticket ticket;
    struct rp__link_mapping mapping;
};

/* For cmocka. The first is a group's setup: it loads the library on a fabric of its own. */
int load_stand_in(void **state);
int open_pair(void **state);
int close_pair(void **state);

/* Repeats `finish_dial` while it says to. */
rp_status await_dial(struct rp__link_socket *socket);
void await_events(int fd, short events);
void close_end(struct rp__link_socket **socket);

#define PAIR_TEST(test) cmocka_unit_test_setup_teardown(test, open_pair, close_pair)

#endif
