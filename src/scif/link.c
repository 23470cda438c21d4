/* The SCIF link's table, and its node numbers. Nothing here has state. */
#include "scif/scif.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"

#define NODES_MAX 256
#define NODE_DIGITS_MAX 5

struct node_list {
    uint16_t self;
    int count;
    uint16_t online[NODES_MAX];
};

static rp_status list_nodes(struct node_list *nodes)
{
    RP__TRY(rp__scif_load());
    nodes->count = rp__scif.scif_get_nodeIDs(nodes->online, NODES_MAX, &nodes->self);
    return nodes->count >= 0 ? RP_OK : rp__scif_fail_driver(errno);
}

static rp_status probe(uint32_t *node)
{
    struct node_list nodes = {0};
    RP__TRY(list_nodes(&nodes));
    *node = nodes.self;
    return RP_OK;
}

static bool is_online(const struct node_list *nodes, unsigned long node)
{
    for (int i = 0; i < RP__MIN(nodes->count, NODES_MAX); i++) {
        if (nodes->online[i] == node)
            return true;
    }
    return false;
}

static rp_status look_up(const char *fabric, struct rp__address *address)
{
    (void)fabric;
    struct node_list nodes = {0};
    RP__TRY(list_nodes(&nodes));
    const char *host = address->host;
    /* So that a program which talks to its own host runs here unchanged. */
    if (host[0] == '\0' || strcmp(host, "localhost") == 0) {
        address->node = nodes.self;
        return RP_OK;
    }
    const size_t digits = strspn(host, "0123456789");
    if (host[digits] != '\0' || digits > NODE_DIGITS_MAX)
        return rp_fail(RP_ERR_BAD_ADDRESS,
                       "cannot use host \"%s\" on scif: it takes a node number, 0 for the host and "
                       "N+1 for card micN",
                       host);
    const unsigned long node = strtoul(host, NULL, 10);
    if (address->passive && node != nodes.self)
        return rp_fail(RP_ERR_UNREACHABLE, "cannot listen on SCIF node %lu: this is node %u", node,
                       nodes.self);
    if (!is_online(&nodes, node))
        return rp_fail(RP_ERR_UNREACHABLE,
                       "cannot reach SCIF node %lu: it is not online; check it with `micctrl -s`",
                       node);
    address->node = (uint32_t)node;
    return RP_OK;
}

static const struct rp__link_memory memory = {
    .coherent = false,
    .arena_size = (size_t)4 << 20,
    .share = rp__scif_share,
    .unshare = rp__scif_unshare,
    .map = rp__scif_map,
    .unmap = rp__scif_unmap,
    .write = rp__scif_write,
    .read = rp__scif_read,
    .flush = rp__scif_flush,
};

const struct rp__link rp__scif_link = {
    .name = "scif",
    .layer = RP_LINK_SCIF,
    .memory = &memory,
    .probe = probe,
    .look_up = look_up,
    .listen = rp__scif_listen,
    .accept = rp__scif_accept,
    .dial = rp__scif_dial,
    .finish_dial = rp__scif_finish_dial,
    .close = rp__scif_close,
    .send = rp__scif_send,
    .recv = rp__scif_recv,
};
