/* What the files of the SCIF link share. link/link.h has the contracts.
 *
 * Control messages use the endpoint's stream, which holds 4095 bytes, so partial sends are usual.
 * Each side registers its segments as windows, which the peer maps. A card's memory is
 * write-combining, so a store fence goes before and after each store that publishes. Short copies
 * go through the mapping. Longer ones use DMA and then wait for a fence, because DMA is ordered
 * with nothing else; the sizes that divide the two are estimates. Windows are unmapped before an
 * endpoint is closed, since a live mapping would hide the close from the peer.
 *
 * The MPSS 3.8.6 driver makes four further demands:
 * - It runs a node's non-blocking connects one at a time, so each dial blocks on its own thread.
 * - It wakes epoll for room to send only if EPOLLOUT was asked for when the endpoint was added, so
 *   the event loop adds every descriptor with EPOLLOUT and then narrows the events.
 * - It cannot pin a mapping for DMA, so memory.c copies from and to mappings with the processor.
 * - It reports POLLERR for a listener that is not polled for input, so a paused listener is taken
 *   out of epoll. */
#ifndef RP_SCIF_SCIF_H
#define RP_SCIF_SCIF_H

#include "link/link.h"
#include "scif/library.h"

rp_status rp__scif_listen(struct rp__link_address *address, struct rp__link_socket **listener);
rp_status rp__scif_accept(struct rp__link_socket *listener, struct rp__link_socket **socket);
rp_status rp__scif_dial(const struct rp__link_address *address, struct rp__link_socket **socket);
rp_status rp__scif_finish_dial(struct rp__link_socket *base);
void rp__scif_close(struct rp__link_socket *base);
int rp__scif_send(struct rp__link_socket *socket, const uint8_t *bytes, size_t length, int fd);
int rp__scif_recv(struct rp__link_socket *socket, uint8_t *bytes, size_t length, int *fd);

/* For a call on a connected endpoint; `step` follows "cannot". */
rp_status rp__scif_fail(const struct rp__link_socket *socket, int error, const char *step);

rp_status rp__scif_share(struct rp__link_socket *socket, const struct rp__segment *segment,
                         struct rp__link_ticket *ticket);
void rp__scif_unshare(struct rp__link_socket *socket, uint64_t token, size_t size);
rp_status rp__scif_map(struct rp__link_socket *socket, const struct rp__link_ticket *ticket,
                       size_t size, struct rp__link_mapping *mapping);
void rp__scif_unmap(struct rp__link_mapping *mapping);
rp_status rp__scif_write(const struct rp__link_mapping *mapping, size_t offset,
                         const uint8_t *source, size_t length);
rp_status rp__scif_read(const struct rp__link_mapping *mapping, size_t offset, uint8_t *destination,
                        size_t length);
void rp__scif_flush(void);

#endif
