#include "scif/pair.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const struct rp__link *const scif = &rp__scif_link;
static struct rp__scif_library as_loaded;

int load_stand_in(void **state)
{
    (void)state;
    char fabric[32];
    snprintf(fabric, sizeof(fabric), "test-%d", getpid());
    setenv("SCIF_STAND_IN_FABRIC", fabric, 1);
    unsetenv("SCIF_STAND_IN_NODE");
    if (rp__scif_load() != RP_OK) {
        print_error("%s\n", rp_last_error());
        return -1;
    }
    as_loaded = rp__scif;
    return 0;
}

rp_status await_dial(struct rp__link_socket *socket)
{
    rp_status status = scif->finish_dial(socket);
    for (int ms = 0; status == RP_ERR_AGAIN && ms < TIMEOUT_MS; ms++) {
        poll(NULL, 0, 1);
        status = scif->finish_dial(socket);
    }
    return status;
}

void await_events(int fd, short events)
{
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = events}, 1, TIMEOUT_MS), 1);
}

int open_pair(void **state)
{
    struct pair *pair = calloc(1, sizeof(*pair));
    *state = pair;
    if (pair == NULL)
        return -1;
    assert_int_equal(scif->listen(&pair->address, &pair->listener), RP_OK);
    setenv("SCIF_STAND_IN_NODE", "1", 1);
    assert_int_equal(scif->dial(&pair->address, &pair->card), RP_OK);
    assert_int_equal(scif->finish_dial(pair->card), RP_ERR_AGAIN);
    unsetenv("SCIF_STAND_IN_NODE");
    await_events(pair->listener->fd, POLLIN);
    assert_int_equal(scif->accept(pair->listener, &pair->host), RP_OK);
    assert_int_equal(await_dial(pair->card), RP_OK);

    assert_int_equal(rp__segment_create("test", SEGMENT_SIZE, &pair->segment), RP_OK);
    assert_int_equal(scif->memory->share(pair->host, &pair->segment, &pair->ticket), RP_OK);
    assert_int_equal(scif->memory->map(pair->card, &pair->ticket, SEGMENT_SIZE, &pair->mapping),
                     RP_OK);
    return 0;
}

void close_end(struct rp__link_socket **socket)
{
    if (*socket != NULL)
        scif->close(*socket);
    *socket = NULL;
}

int close_pair(void **state)
{
    struct pair *pair = *state;
    rp__scif = as_loaded; /* a test may have put its own functions in the table */
    if (pair->mapping.base != NULL)
        scif->memory->unmap(&pair->mapping);
    close_end(&pair->card);
    close_end(&pair->host);
    close_end(&pair->listener);
    rp__segment_destroy(&pair->segment);
    free(pair);
    return 0;
}
